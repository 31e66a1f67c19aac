"""Replaying prompts against a backend, one trace for each answer."""

import asyncio
import functools
import hashlib
import json
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from outlen.errors import OutlenError
from outlen.importing.read import PromptRow
from outlen.protocols.client.connection import Connection, Notify
from outlen.protocols.client.sending import SendAttempt
from outlen.protocols.client.writing import Chat, media_of
from outlen.protocols.requests.routes import OLLAMA_CHAT
from outlen.protocols.requests.shape import Shape, shape_of
from outlen.traces.exchange import make_trace
from outlen.traces.masking import mask_field
from outlen.traces.record import Trace

DEFAULT_MAX_TOKENS = 4096
FAILURES_IN_A_ROW = 10
_GOLDEN_RATIO = (1 + 5**0.5) / 2
_NO_ROOM = re.compile(r"context|too large|max_model_len|max_total_tokens", re.IGNORECASE)


@dataclass(frozen=True)
class ReplayJob:
    """One request to send, and the keys by which a later run knows that it was answered."""

    chat: Chat
    key: str  # equal for requests whose answers are samples of the same thing
    group: str | None
    resume_keys: tuple[str, ...]  # the key under each degree of masking, from the least


def chat_of(row: PromptRow, system: str | None, max_tokens: int) -> Chat:
    """What to send for a row. `system` replaces the row's own system prompt."""
    turns = list(row.request.turns)
    while len(turns) > 1 and turns[-1].role == "assistant":  # a logged answer is not part of the request
        turns.pop()
    system = row.request.system if system is None else system
    request = msgspec.structs.replace(row.request, turns=tuple(turns), system=system, max_tokens=max_tokens)
    return Chat(request, media_of(row.messages or ()), row.schema)


def make_jobs(
    rows: Iterable[PromptRow], model: str, system: str | None, max_tokens: int | None, redact: bool = False
) -> list[ReplayJob]:
    """A job for each row. `system` and `max_tokens` replace the rows' own."""
    jobs = []
    for row in rows:
        cap = max_tokens or row.logged.max_tokens or DEFAULT_MAX_TOKENS
        # The key is made from the masked text, or it would confirm a guess at what was masked.
        typed = _key_messages(row, system)
        forms = (typed, mask_field("", typed, personal=False), mask_field("", typed, personal=True))
        plain, masked, redacted = (_replay_key(model, messages, cap, _key_thinking(row)) for messages in forms)
        key = redacted if redact else masked
        jobs.append(ReplayJob(chat_of(row, system, cap), key, row.logged.group, (plain, masked, redacted)))
    return jobs


def _key_messages(row: PromptRow, system: str | None) -> list[dict[str, Any]]:
    """The messages as `_replay_key` takes them."""
    messages = list(row.messages or [{"role": "user", "content": row.prompt}])
    while len(messages) > 1 and messages[-1].get("role") == "assistant":
        messages.pop()
    rest = [message for message in messages if message.get("role") not in ("system", "developer")]
    if system is not None or len(rest) == len(messages):
        system = row.logged.system if system is None else system
        messages = [{"role": "system", "content": system}, *rest] if system else rest
    return messages


def _key_thinking(row: PromptRow) -> object:
    """The thinking setting as `_replay_key` takes it: the switch, with any effort and budget."""
    effort, budget = row.request.thinking_effort, row.request.thinking_budget
    return [row.logged.thinking, effort, budget] if effort or budget else row.logged.thinking


def _replay_key(model: str, messages: list[dict[str, Any]], cap: int, thinking: object) -> str:
    """Hash a request. Traces store the hash, so its recipe must never change. It has no address: servers move."""
    identity = json.dumps([model.removesuffix(":latest"), messages, cap, thinking], sort_keys=True).encode()
    return hashlib.blake2b(identity, digest_size=12).hexdigest()


def _sample_of(key: str, shape: Shape) -> Hashable:
    """What an answer is a sample of: its key, and the tools and output format that the key leaves out."""
    return key, shape.tools, shape.answer_format


def spread_out(jobs: Sequence[ReplayJob]) -> list[ReplayJob]:
    """The jobs in an order whose first N, for any N, lie evenly over the original one.

    Steps of the golden ratio never fall into step with a file's own pattern, as taking every tenth row can.
    """
    return [jobs[at] for at in sorted(range(len(jobs)), key=lambda at: at * _GOLDEN_RATIO % 1)]


def first_prompts(jobs: Sequence[ReplayJob], limit: int) -> list[ReplayJob]:
    """The first `limit` rows' jobs, with each of their samples."""
    chosen = set(list(dict.fromkeys(map(id, jobs)))[:limit])  # a row's samples are one object
    return [job for job in jobs if id(job) in chosen]


def unanswered_jobs(jobs: Sequence[ReplayJob], samples: int, earlier: Iterable[Trace], domain: str) -> list[ReplayJob]:
    """The jobs without an answer yet. Each prompt goes once before any goes twice, so a part of a run is useful."""
    done: Counter[Hashable] = Counter()
    failed = set()
    for trace in earlier:
        if trace.domain == domain and trace.replay_key:
            if trace.status == "ok":
                done[_sample_of(trace.replay_key, trace)] += 1
            else:
                failed.add(trace.replay_key)
    left = []
    for job in list(jobs) * samples:
        shape = shape_of(job.chat.request)
        for key in job.resume_keys:
            if done[_sample_of(key, shape)]:
                done[_sample_of(key, shape)] -= 1
                break
        else:
            left.append(job)
    # Prompts that failed before go last, or a run of bad ones would stop every attempt at the same place.
    return sorted(left, key=lambda job: not failed.isdisjoint(job.resume_keys))


async def replay(
    connection: Connection, jobs: Sequence[ReplayJob], record: Callable[[Trace], None], domain: str, concurrency: int
) -> None:
    """Send the jobs, and call `record` as each ends. Raises OutlenError when going on would only add failures."""
    queue = iter(jobs)
    failures = 0
    notify_once = functools.cache(connection.notify)

    async def work() -> None:
        nonlocal failures
        for job in queue:
            body, attempt = await _ask(connection, job.chat, notify_once)
            trace = _trace_of(connection, job, body, attempt, domain)
            record(trace)
            connection.check_fatal(attempt)
            # A 400 is about its prompt, and costs the server nothing.
            if attempt.http_status not in (400, 413, 422):
                failures = failures + 1 if trace.status == "error" else 0
            if failures >= FAILURES_IN_A_ROW:
                advice = "Raise --timeout, or see" if attempt.timed_out else "See"
                raise OutlenError(
                    f"{failures} requests failed in a row (the last: {trace.error}). {advice} the server's log."
                )

    workers = [asyncio.create_task(work()) for _ in range(min(concurrency, len(jobs)))]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
        await asyncio.gather(*workers, return_exceptions=True)


async def _ask(connection: Connection, chat: Chat, notify: Notify) -> tuple[dict[str, Any], SendAttempt]:
    """Send a chat, and again without any setting that the server refuses and the answer can do without."""
    body = connection.backend.chat_request(chat)
    attempt = await connection.send_with_retries(body)
    error = attempt.reply.error or ""
    if attempt.first_output is not None or attempt.http_status not in (200, 400, 422):
        return body, attempt
    # A cap that does not fit could never be reached: the context ends the answer first.
    if chat.request.max_tokens and connection.backend.protocol is not OLLAMA_CHAT and _NO_ROOM.search(error):
        notify("The server has no room for the cap (--max-tokens), so its own limit is used where needed.")
        request = msgspec.structs.replace(chat.request, max_tokens=None)
    elif any(name in error and name in body for name in ("chat_template_kwargs", "reasoning_effort")):
        notify("The server refuses the thinking switch, so the LLM decides whether to think.")
        request = msgspec.structs.replace(chat.request, thinking=None)
    else:
        return body, attempt
    return await _ask(connection, replace(chat, request=request), notify)


def _trace_of(connection: Connection, job: ReplayJob, body: dict[str, Any], attempt: SendAttempt, domain: str) -> Trace:
    error = attempt.reply.error
    if attempt.reply.status == "cancelled":
        error = f"cut off after {connection.timeout_s:g} s"
    elif error:
        error = connection.backend.address.scrub(error)
    return make_trace(
        connection.backend.protocol,
        body,
        attempt.reply,
        time=attempt.time,
        origin="replay",
        domain=domain,
        group=job.group,
        error=error,
        latency_ms=attempt.latency_ms,
        ttft_ms=attempt.ttft_ms,
        replay_key=job.key,
    )
