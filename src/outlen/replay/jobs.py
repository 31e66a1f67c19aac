"""Replaying prompts against a backend, one trace for each answer."""

import asyncio
import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import aiohttp

from outlen.backends.discover import Backend
from outlen.backends.replies import make_trace
from outlen.backends.retries import Notify, check_fatal, send_with_retries
from outlen.errors import OutlenError
from outlen.traces.read import PromptRow
from outlen.traces.record import Trace

DEFAULT_MAX_TOKENS = 4096
FAILURES_IN_A_ROW = 10
KEY_FIELD = "replay_key"


@dataclass(frozen=True)
class Job:
    messages: list[dict[str, Any]]
    max_tokens: int
    thinking: bool | None
    key: str  # equal for requests whose answers are samples of the same thing
    group: str | None


def row_messages(row: PromptRow, system: str | None = None) -> list[dict[str, Any]]:
    """What to send for a row. `system` replaces the row's own system prompt."""
    messages = [dict(message) for message in row.messages or [{"role": "user", "content": row.prompt}]]
    while len(messages) > 1 and messages[-1].get("role") == "assistant":  # a logged answer is not part of the request
        messages.pop()
    rest = [message for message in messages if message.get("role") not in ("system", "developer")]
    if system is None and len(rest) < len(messages):
        return messages
    system = row.system if system is None else system
    return [{"role": "system", "content": system}, *rest] if system else rest


def make_jobs(rows: Iterable[PromptRow], model: str, system: str | None, max_tokens: int | None) -> list[Job]:
    jobs = []
    for row in rows:
        messages, cap = row_messages(row, system), max_tokens or row.max_tokens or DEFAULT_MAX_TOKENS
        # Stored in traces, so its recipe must never change. The address is left out: servers move.
        identity = json.dumps([model.removesuffix(":latest"), messages, cap, row.thinking], sort_keys=True).encode()
        key = hashlib.blake2b(identity, digest_size=12).hexdigest()
        jobs.append(Job(messages, cap, row.thinking, key, row.group))
    return jobs


def remaining(jobs: Sequence[Job], samples: int, earlier: Iterable[Trace], domain: str) -> list[Job]:
    """The jobs without an answer yet. Each prompt goes once before any goes twice, so a part of a run is useful."""
    done: Counter[str] = Counter()
    failed = set()
    for trace in earlier:
        if trace.domain == domain and isinstance(key := (trace.extra or {}).get(KEY_FIELD), str):
            if trace.status == "ok":
                done[key] += 1
            else:
                failed.add(key)
    left = []
    for job in list(jobs) * samples:
        if done[job.key]:
            done[job.key] -= 1
        else:
            left.append(job)
    # Prompts that failed before go last, or a run of bad ones would stop every attempt at the same place.
    return sorted(left, key=lambda job: job.key in failed)


async def replay(
    session: aiohttp.ClientSession,
    backend: Backend,
    jobs: Sequence[Job],
    record: Callable[[Trace], None],
    *,
    domain: str,
    concurrency: int,
    timeout_s: float,
    retries: int,
    notify: Notify,
) -> None:
    """Call `record` as each request ends. Raises OutlenError when going on would only add failures."""
    failures = 0

    async def work(queue: Iterator[Job]) -> None:
        nonlocal failures
        for job in queue:
            request = backend.chat_request(job.messages, job.max_tokens, thinking=job.thinking)
            exchange = await send_with_retries(session, backend, request, timeout_s, retries, notify)
            error = exchange.reply.error and backend.address.scrub(exchange.reply.error)
            trace = make_trace(
                backend.protocol,
                request,
                exchange.reply,
                time=exchange.time,
                origin="replay",
                domain=domain,
                group=job.group,
                error=f"cut off after {timeout_s:g} s" if exchange.reply.status == "cancelled" else error,
                latency_ms=exchange.latency_ms,
                ttft_ms=exchange.ttft_ms,
                extra={KEY_FIELD: job.key},
            )
            record(trace)
            check_fatal(backend, exchange)
            # A 400 is about its prompt, and costs the server nothing.
            if exchange.http_status not in (400, 413, 422):
                failures = failures + 1 if trace.status == "error" else 0
            if failures >= FAILURES_IN_A_ROW:
                advice = "Raise --timeout, or see" if exchange.timed_out else "See"
                raise OutlenError(f"{failures} requests failed in a row; the last: {error}. {advice} the server's log.")

    queue = iter(jobs)
    workers = [asyncio.create_task(work(queue)) for _ in range(min(concurrency, len(jobs)))]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
        await asyncio.gather(*workers, return_exceptions=True)
