"""What `bench load` and `bench sweep` share: timed requests, their figures, and a description of the workload.

The fields of the Structs here are keys of the commands' JSON.
"""

import itertools
import math
import os
import platform
import random
import statistics
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct

import outlen
from outlen.collecting.jobs import chat_of
from outlen.common.times import now
from outlen.importing.read import PromptRow
from outlen.protocols.client.connection import Connection
from outlen.protocols.client.discover import Backend
from outlen.protocols.client.sending import SendAttempt
from outlen.protocols.requests.llm_names import public_name
from outlen.protocols.requests.shape import shape_of

UNKNOWN = "unknown"


@dataclass(frozen=True, kw_only=True)
class BenchOptions:
    """The options that both commands have."""

    model: str | None = None
    max_tokens: int
    timeout: float  # seconds
    seed: int
    unique: bool  # whether each request is tagged, so that no prompt is cached
    hardware: str | None = None  # the server's, in the user's words


def draw(rows: Sequence[PromptRow], count: int, seed: int) -> list[PromptRow]:
    """Choose `count` rows at random. A row repeats only when there are too few."""
    chosen = random.Random(seed).sample(rows, min(count, len(rows)))
    return list(itertools.islice(itertools.cycle(chosen), count))


def make_request(backend: Backend, row: PromptRow, index: int, options: BenchOptions) -> dict[str, Any]:
    """The body of the request with this index, which also fixes its sampling seed."""
    chat = chat_of(row, None, options.max_tokens)
    if options.unique and chat.request.turns:
        # A cache matches from the start. The system prompt stays shared, as it is in real traffic.
        first, *rest = chat.request.turns
        first = msgspec.structs.replace(first, text=f"[{uuid.uuid4().hex[:6]}] {first.text}")
        chat = replace(chat, request=msgspec.structs.replace(chat.request, turns=(first, *rest)))
    return backend.chat_request(chat, options.seed + index)


class RequestRecord(Struct, frozen=True):
    """One request, without its text. Times are seconds from the start of its phase."""

    index: int
    scheduled_s: float
    arrival_s: float
    first_output_s: float | None
    end_s: float
    status: str  # ok, error, timeout or cancelled
    error: str | None
    http_status: int | None
    finish_reason: str | None
    output_tokens: int | None
    count_source: str | None
    prompt_tokens: int | None
    cached_tokens: int | None
    label: str = msgspec.field(name="class", default=UNKNOWN)  # short, medium or long

    @property
    def latency_s(self) -> float | None:
        return self.end_s - self.arrival_s if self.status == "ok" else None

    @property
    def ttft_s(self) -> float | None:
        if self.first_output_s is None:
            return self.latency_s  # an empty answer has no first output, but the wait for it is over when it ends
        return self.first_output_s - self.arrival_s


@dataclass
class Phase:
    """Requests that are timed together. They are entered as they leave, so an interrupted phase has them all."""

    connection: Connection
    started: float = field(default_factory=time.perf_counter)
    sent: list[tuple[int, float, SendAttempt]] = field(default_factory=list)  # each with its index and scheduled time

    async def send(self, index: int, body: Mapping[str, Any], scheduled_s: float | None = None) -> SendAttempt:
        attempt = SendAttempt()
        if scheduled_s is None:
            scheduled_s = attempt.sent - self.started
        self.sent.append((index, scheduled_s, attempt))
        return await self.connection.send(body, attempt)

    def records(self) -> list[RequestRecord]:
        return [self._record(*entry) for entry in self.sent]

    def _record(self, index: int, scheduled_s: float, attempt: SendAttempt) -> RequestRecord:
        reply = attempt.reply
        return RequestRecord(
            index=index,
            scheduled_s=round(scheduled_s, 6),
            arrival_s=self._since_start(attempt.sent),
            first_output_s=None if attempt.first_output is None else self._since_start(attempt.first_output),
            end_s=self._since_start(attempt.ended or time.perf_counter()),
            status="timeout" if attempt.timed_out and reply.status != "ok" else reply.status,
            error=self.connection.backend.address.scrub(reply.error) if reply.error else None,
            http_status=attempt.http_status,
            finish_reason=reply.finish_reason,
            output_tokens=reply.output_tokens,
            count_source=reply.count_source,
            prompt_tokens=reply.prompt_tokens,
            cached_tokens=reply.cached_tokens,
        )

    def _since_start(self, moment: float) -> float:
        return round(moment - self.started, 6)


class Distribution(Struct, frozen=True):
    """None is a figure that depends on a request which never got there."""

    mean: float | None
    p50: float | None
    p95: float | None
    p99: float | None
    max: float | None


def distribution(values: Sequence[float | None]) -> Distribution:
    """The mean and percentiles. None, a request that never got there, ranks last, so failing cannot look fast."""
    known = sorted(value for value in values if value is not None)

    def percentile(share: float) -> float | None:
        position = share * (len(values) - 1)
        low, high = math.floor(position), math.ceil(position)
        if not known or high >= len(known):
            return None
        return round(known[low] + (known[high] - known[low]) * (position - low), 6)

    mean = round(statistics.fmean(known), 6) if known and len(known) == len(values) else None
    return Distribution(mean, *map(percentile, (0.5, 0.95, 0.99, 1)))


class Versions(Struct, frozen=True):
    server: str | None
    outlen: str
    python: str


class Machine(Struct, frozen=True):
    cpu: str
    cores: int | None
    memory_gib: float | None
    system: str


class Hardware(Struct, frozen=True):
    client: Machine
    server: str | None  # in the user's words
    loopback: bool


class Setup(Struct, frozen=True):
    """All that is needed to repeat a test, or to judge whether two can be compared."""

    time: str
    backend: str
    server: str
    model: str
    route: str
    versions: Versions
    hardware: Hardware
    distinct_prompts: int
    input_chars: Distribution
    input_tokens: Distribution
    max_tokens: int
    timeout_s: float
    arrivals: str
    seed: int
    prompts_could_be_cached: bool


def describe_setup(
    backend: Backend, options: BenchOptions, arrivals: str, rows: Sequence[PromptRow], records: Sequence[RequestRecord]
) -> Setup:
    """Describe a test that sent these rows, and got these records."""
    loopback = urlsplit(backend.address.url).hostname in ("localhost", "127.0.0.1", "::1")
    return Setup(
        time=now(),
        backend=backend.address.url,
        server=backend.server_name,
        model=public_name(backend.model),
        route=backend.protocol.path,
        versions=Versions(backend.version, outlen.__version__, platform.python_version()),
        hardware=Hardware(_this_machine(), options.hardware, loopback),
        distinct_prompts=len({row.prompt for row in rows}),
        input_chars=distribution([shape_of(row.request).context_chars or 0 for row in rows]),
        input_tokens=distribution([record.prompt_tokens for record in records if record.prompt_tokens]),
        max_tokens=options.max_tokens,
        timeout_s=options.timeout,
        arrivals=arrivals,
        seed=options.seed,
        prompts_could_be_cached=not options.unique,
    )


def _this_machine() -> Machine:
    cpu, memory_gib = platform.processor() or platform.machine(), None
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        cpu = next(line for line in lines if line.startswith("model name")).partition(":")[2].strip()
    with suppress(AttributeError, ValueError, OSError):  # no sysconf on Windows
        memory_gib = round(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30, 1)
    return Machine(cpu, os.cpu_count(), memory_gib, platform.system())
