"""`bench load`: the same requests one at a time and then overlapping, and the waits of each class in both."""

import asyncio
import itertools
import random
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace

from outlen.bench.measuring import (
    UNKNOWN,
    BenchOptions,
    Distribution,
    Phase,
    RequestRecord,
    Setup,
    describe_setup,
    distribution,
    draw,
    make_request,
)
from outlen.common.classes import LABELS, THRESHOLDS, class_of
from outlen.common.display import plural
from outlen.errors import OutlenError
from outlen.importing.read import PromptRow
from outlen.protocols.client.connection import Connection, Notify, connect
from outlen.protocols.client.sending import Address

BURST_GAP_S = 0.002  # enough for requests to leave in order
_LATE_S = 0.1


@dataclass(frozen=True, kw_only=True)
class LoadOptions(BenchOptions):
    requests: int
    arrivals: str  # burst or poisson
    rate: float | None = None  # requests a second; otherwise `load` sets it
    load: float = 0.8


class ClassResult(Struct, frozen=True):
    requests: int
    ok: int
    error: int
    timeout: int
    cancelled: int
    latency_s: Distribution
    ttft_s: Distribution
    output_tokens: Distribution


class PhaseResult(Struct, frozen=True):
    duration_s: float
    tokens_per_s: float | None
    cached_prompt_tokens: int | None
    classes: dict[str, ClassResult]  # with "all"
    requests: list[RequestRecord]


class LoadSetup(Setup, frozen=True):
    requests: int
    rate_per_s: float | None
    thresholds: tuple[int, ...]


class LoadResult(Struct, frozen=True, kw_only=True):
    """The contents of result.json."""

    format_version: int = 1
    interrupted: bool
    workload: LoadSetup
    phases: dict[str, PhaseResult]
    warnings: list[str]

    def title(self, phase: str) -> str:
        if phase == "serial":
            return "One at a time"
        rate = self.workload.rate_per_s
        return "In one burst" if rate is None else f"Poisson, {rate:.3g} a second"


class LoadTest:
    """One load test. It keeps its phases as it goes, so a test that stops early still has a result."""

    def __init__(self, rows: Sequence[PromptRow], options: LoadOptions) -> None:
        self.options = options
        self.rows = draw(rows, options.requests, options.seed)
        self.phases: dict[str, Phase] = {}
        self.rate: float | None = None  # of Poisson arrivals
        self.ended = 0  # requests, in both phases

    async def run(self, address: Address, notify: Notify, on_progress: Callable[[], None]) -> None:
        """Send both phases, and call `on_progress` as each request ends. Nothing is retried.

        Raises OutlenError if the backend cannot be used, or no request succeeds even alone.
        """
        options = self.options

        def count_ended(_task: object = None) -> None:
            self.ended += 1
            on_progress()

        async with connect(address, options.model, options.timeout, notify) as connection:
            await connection.warm_up()

            notify(f"Sending {options.requests:,} requests one at a time.")
            bodies = self._bodies(connection)
            serial = self.phases["serial"] = Phase(connection)
            for index, body in enumerate(bodies):
                connection.check_fatal(await serial.send(index, body))
                count_ended()

            times = self._arrival_times(serial.records(), notify)
            bodies = self._bodies(connection)
            overlapping = self.phases["overlapping"] = Phase(connection)
            async with asyncio.TaskGroup() as group:
                for index, (body, due_s) in enumerate(zip(bodies, times, strict=True)):
                    await asyncio.sleep(max(0, overlapping.started + due_s - time.perf_counter()))
                    group.create_task(overlapping.send(index, body, due_s)).add_done_callback(count_ended)

    def _bodies(self, connection: Connection) -> list[dict[str, Any]]:
        return [make_request(connection.backend, row, index, self.options) for index, row in enumerate(self.rows)]

    def _arrival_times(self, serial: Sequence[RequestRecord], notify: Notify) -> list[float]:
        """When to send each overlapping request, given how long they took one at a time."""
        options = self.options
        latencies = [record.latency_s for record in serial if record.latency_s is not None]
        if not latencies:
            error = serial[-1].error
            why = f"failed ({error}). Look in the server's log." if error else "timed out. Raise --timeout."
            raise OutlenError(f"No request succeeded even alone. The last one {why}")
        if options.arrivals == "burst":
            notify("Sending them again in one burst.")
            return [index * BURST_GAP_S for index in range(options.requests)]
        self.rate = options.rate or options.load * len(latencies) / sum(latencies)
        notify(f"Sending them again at random times, {self.rate:.3g} a second.")
        return poisson_times(options.requests, self.rate, options.seed)

    def result(self, interrupted: bool) -> LoadResult:
        """The figures so far. The first phase must have begun."""
        phases = {name: phase.records() for name, phase in self.phases.items()}
        # A request keeps the class of the answer that it got alone, so both phases compare the same requests.
        alone = [record for record in phases["serial"] if record.status == "ok" and record.output_tokens is not None]
        classes = {record.index: LABELS[class_of(record.output_tokens or 0)] for record in alone}
        backend = self.phases["serial"].connection.backend
        workload = describe_setup(backend, self.options, self.options.arrivals, self.rows, phases["serial"])
        return LoadResult(
            interrupted=interrupted,
            workload=LoadSetup(
                **asdict(workload), requests=self.options.requests, rate_per_s=self.rate, thresholds=THRESHOLDS
            ),
            phases={name: _phase_result(records, classes) for name, records in phases.items()},
            warnings=_warnings([record for records in phases.values() for record in records], alone),
        )


def poisson_times(count: int, rate: float, seed: int) -> list[float]:
    """The times of random arrivals at `rate` a second, from zero."""
    rng = random.Random(seed)
    return list(itertools.accumulate((rng.expovariate(rate) for _ in range(count - 1)), initial=0.0))


def _phase_result(records: Sequence[RequestRecord], classes: Mapping[int, str]) -> PhaseResult:
    records = [replace(record, label=classes.get(record.index, UNKNOWN)) for record in records]
    duration = max((record.end_s for record in records), default=0.0)
    tokens = sum(record.output_tokens or 0 for record in records if record.status == "ok")
    groups = {label: [record for record in records if record.label == label] for label in (*LABELS, UNKNOWN)}
    cached = [record.cached_tokens for record in records if record.cached_tokens is not None]
    return PhaseResult(
        duration_s=duration,
        tokens_per_s=round(tokens / duration, 3) if duration else None,
        cached_prompt_tokens=sum(cached) if cached else None,
        classes={label: _summarise(group) for label, group in {**groups, "all": records}.items() if group},
        requests=records,
    )


def _summarise(records: Sequence[RequestRecord]) -> ClassResult:
    statuses = Counter(record.status for record in records)
    return ClassResult(
        requests=len(records),
        ok=statuses["ok"],
        error=statuses["error"],
        timeout=statuses["timeout"],
        cancelled=statuses["cancelled"],
        latency_s=distribution([record.latency_s for record in records]),
        ttft_s=distribution([record.ttft_s for record in records]),
        output_tokens=distribution([record.output_tokens or 0 for record in records if record.status == "ok"]),
    )


def _warnings(records: Sequence[RequestRecord], alone: Sequence[RequestRecord]) -> list[str]:
    problems = Counter("timed out" if r.status == "timeout" else r.error for r in records if r.status != "ok")
    warnings = [f"{plural(n, 'request')} did not finish: {why or 'interrupted'}" for why, n in problems.most_common(3)]
    late = max((record.arrival_s - record.scheduled_s for record in records), default=0)
    if late > _LATE_S:
        warnings.append(f"This machine was busy, and sent requests up to {late:.2f} s late. Test from an idle one.")
    cut = sum(record.finish_reason == "length" and (record.output_tokens or 0) < THRESHOLDS[1] for record in alone)
    if cut:
        warnings.append(f"The cap ended {plural(cut, 'answer')}, whose class may thus be too low. Raise --max-tokens.")
    return warnings
