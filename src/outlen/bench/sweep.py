"""Raising concurrency until throughput levels off."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from msgspec import Struct
from msgspec.structs import asdict

from outlen.bench.measuring import (
    BenchOptions,
    Phase,
    RequestRecord,
    Setup,
    describe_setup,
    distribution,
    draw,
    make_request,
)
from outlen.errors import OutlenError
from outlen.importing.read import PromptRow
from outlen.protocols.client.connection import Connection, Notify, connect
from outlen.protocols.client.sending import Address

PLATEAU = 0.9  # the knee is the lowest concurrency that gets this share of the best throughput
ROUNDS = 2  # a level lasts at least this many requests for each connection
BUSY_CPU = 0.8
BUSY_LAG = 0.2
_TICK_S = 0.05


@dataclass(frozen=True, kw_only=True)
class SweepOptions(BenchOptions):
    max_concurrency: int
    seconds: float  # the least time at each level


@dataclass(frozen=True)
class ConcurrencyResult:
    """What was measured at one concurrency."""

    concurrency: int
    tokens_per_s: float
    requests: int
    failed: int = 0
    error: str | None = None
    latency_p50_s: float | None = None
    ttft_p50_s: float | None = None
    new_connections: int = 0
    client_cpu: float = 0  # the share of a core that the client used
    client_lag: float = 0  # the share of the time that the client was behind its own timer

    @property
    def client_bound(self) -> bool:
        return self.client_cpu > BUSY_CPU or self.client_lag > BUSY_LAG


class SlotAdvice(Struct, frozen=True):
    """The value for `serve --slots`, and how far to trust it."""

    slots: int
    levelled_off: bool
    client_bound: bool
    warnings: list[str]


class SweepSetup(Setup, frozen=True):
    seconds: float


class SweepResult(SlotAdvice, frozen=True):
    workload: SweepSetup
    levels: list[ConcurrencyResult]
    format_version: int = 1


def knee(levels: Sequence[ConcurrencyResult]) -> int | None:
    """The lowest concurrency that gets nearly the best throughput, or None if requests failed at every level."""
    good = [level for level in levels if not level.failed]
    best = max((level.tokens_per_s for level in good), default=0)
    return min((level.concurrency for level in good if level.tokens_per_s >= PLATEAU * best), default=None)


async def search(measure: Callable[[int], Awaitable[ConcurrencyResult]], most: int) -> list[ConcurrencyResult]:
    """Measure the levels that are needed to find the knee, and return them in order of concurrency.

    It doubles until two levels past the knee gain nothing, or requests fail. Then it bisects, as slots need not be 2^n.
    """
    levels: list[ConcurrencyResult] = []
    concurrency = 1
    while True:
        levels.append(await measure(concurrency))
        found = knee(levels) or 0
        past_knee = sum(level.concurrency > found for level in levels)
        if levels[-1].failed or concurrency == most or past_knee >= 2:
            break
        concurrency = min(most, 2 * concurrency)
    while between := _next_bisection(levels):
        levels.append(await measure(between))
        levels.sort(key=lambda level: level.concurrency)
    return levels


def _next_bisection(levels: Sequence[ConcurrencyResult]) -> int | None:
    """The concurrency halfway across a wide gap beside the knee, if there is one. `levels` is in order."""
    found = knee(levels)
    if found is None:
        return None
    above = next((level for level in levels if level.concurrency > found), None)
    if above and above.failed and _far_apart(found, above.concurrency):
        return (found + above.concurrency) // 2
    below = max((level.concurrency for level in levels if level.concurrency < found), default=0)
    return (below + found) // 2 if _far_apart(below, found) else None


def _far_apart(low: int, high: int) -> bool:
    return high - low > max(1, high // 8)  # finer steps would only measure noise


def tokens_by(records: Sequence[RequestRecord], moment_s: float) -> float:
    """Tokens generated up to a moment. The drain after it runs at a falling concurrency, so it must not count."""
    total = 0.0
    for record in records:
        start = record.end_s if record.first_output_s is None else record.first_output_s
        if record.status == "ok" and start <= moment_s:
            share = 1 if record.end_s <= moment_s else (moment_s - start) / (record.end_s - start)
            total += share * (record.output_tokens or 0)
    return total


async def measure_level(
    connection: Connection, rows: Sequence[PromptRow], options: SweepOptions, concurrency: int
) -> tuple[ConcurrencyResult, list[RequestRecord]]:
    """Keep `concurrency` requests running, each followed at once by the next, until the level has had its time."""
    phase, cpu_start = Phase(connection), time.thread_time()
    queue = enumerate(itertools.cycle(rows))  # every level starts with the same prompts
    finished, lag_s = 0, 0.0
    window_s: float | None = None  # how long the level ran at full concurrency; setting it ends the level

    async def work() -> None:
        nonlocal finished, window_s
        while window_s is None:
            index, row = next(queue)
            attempt = await phase.send(index, make_request(connection.backend, row, index, options))
            finished += 1
            elapsed = time.perf_counter() - phase.started
            enough = elapsed >= options.seconds and finished >= ROUNDS * concurrency
            if window_s is None and (enough or attempt.reply.status != "ok"):
                window_s = elapsed

    async def watch_lag() -> None:
        nonlocal lag_s
        while window_s is None:
            before = time.perf_counter()
            await asyncio.sleep(_TICK_S)
            lag_s += max(0, time.perf_counter() - before - _TICK_S)

    await asyncio.gather(watch_lag(), *(work() for _ in range(concurrency)))
    assert window_s is not None
    wall_s, cpu_s = time.perf_counter() - phase.started, time.thread_time() - cpu_start
    records = phase.records()
    failures = [record.error or record.status for record in records if record.status != "ok"]
    level = ConcurrencyResult(
        concurrency=concurrency,
        tokens_per_s=round(tokens_by(records, window_s) / window_s, 2),
        requests=len(records),
        failed=len(failures),
        error=failures[0] if failures else None,
        latency_p50_s=distribution([record.latency_s for record in records]).p50,
        ttft_p50_s=distribution([record.ttft_s for record in records]).p50,
        new_connections=sum(not attempt.reused for _, _, attempt in phase.sent),
        client_cpu=round(cpu_s / wall_s, 3),
        client_lag=round(lag_s / wall_s, 3),
    )
    return level, records


async def find_slots(address: Address, rows: Sequence[PromptRow], options: SweepOptions, notify: Notify) -> SweepResult:
    """Find the concurrency at which throughput levels off. Raises OutlenError if a request fails even alone."""
    rows = draw(rows, len(rows), options.seed)
    records: list[RequestRecord] = []
    async with connect(address, options.model, options.timeout, notify) as connection:
        await connection.warm_up()

        async def measure(concurrency: int) -> ConcurrencyResult:
            level, seen = await measure_level(connection, rows, options, concurrency)
            records.extend(seen)
            failed = f", {level.failed} failed" if level.failed else ""
            notify(f"{concurrency} at once: {level.tokens_per_s:,.1f} tokens/s{failed}")
            return level

        levels = await search(measure, options.max_concurrency)
    found = knee(levels)
    if found is None:
        raise OutlenError(f"A request failed even alone ({levels[0].error}). Check the prompts and the server's log.")
    rows_sent = rows[: max(level.requests for level in levels)]
    workload = describe_setup(connection.backend, options, "closed loop", rows_sent, records)
    return SweepResult(
        **asdict(advise(levels, found)),
        workload=SweepSetup(**asdict(workload), seconds=options.seconds),
        levels=levels,
    )


def advise(levels: Sequence[ConcurrencyResult], found: int) -> SlotAdvice:
    """Recommend the knee `found`, with a warning for each reason to doubt it. `levels` is in order."""
    bound = [level for level in levels if level.client_bound]
    warnings = []
    # A level just past the knee would look flat on any curve.
    flat = any(not level.failed and level.concurrency >= 1.5 * found for level in levels)
    failing = next((level for level in levels if level.failed), None)
    if not (flat or failing):
        warnings.append(f"Throughput had not levelled off at {found}. Raise --max-concurrency to see where it does.")
    if failing:
        warnings.append(f"Requests failed at {failing.concurrency} at once: {failing.error}")
    if bound:
        warnings.append(
            f"The client was the bottleneck at {', '.join(str(level.concurrency) for level in bound)} at once: it used "
            f"up to {max(level.client_cpu for level in bound):.0%} of a core and ran late up to "
            f"{max(level.client_lag for level in bound):.0%} of the time. The server may take more; "
            "run the sweep from another machine."
        )
    return SlotAdvice(found, flat, bool(bound), warnings)
