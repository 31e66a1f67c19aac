"""A deployment's latest traces, and which of them to learn from and to compare on."""

import heapq
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from outlen.importing.context import ReadOptions
from outlen.importing.read import ReadReport, iter_traces
from outlen.importing.select import LeftOut, drop_superseded, in_period
from outlen.model.model import Model
from outlen.traces.grouping import families
from outlen.traces.record import CLOCK_SKEW_S, Trace
from outlen.traces.store import domain_files
from outlen.zoo.hashes import find_overlap

WINDOW = 10_000
"""Older traces are not learnt from, which bounds the time and memory of a refresh."""
MIN_COMPARED = 20
_COMPARED_SHARE, _USUAL_COMPARED, _MOST_COMPARED = 0.15, 40, 500


@dataclass(frozen=True)
class Mark:
    """A place in a domain's traces. Undated ones are never pruned, so their number serves as their time."""

    time: float = 0.0
    undated: int = 0
    total: int = 0  # to notice older traces that were imported later

    @property
    def in_future(self) -> bool:
        """Whether a wrong clock set it, so that it cannot tell what is new."""
        return self.time > time.time() + CLOCK_SKEW_S


class _Position(NamedTuple):
    """Where a trace stands in the order of arrival. Undated traces sort before all others."""

    dated: bool
    value: float  # its time, or else its number among the undated


@dataclass(frozen=True)
class RecentTraces:
    """The newest usable traces, the oldest first."""

    traces: list[Trace]
    positions: list[_Position]
    total: int  # with those that were too old to keep

    def mark(self, end: int | None = None) -> Mark:
        """The place of the last trace before `end`."""
        positions = self.positions[:end]
        return Mark(
            time=max((value for dated, value in positions if dated), default=0.0),
            undated=int(max((value for dated, value in positions if not dated), default=0)),
            total=self.total,
        )

    def after(self, mark: Mark) -> list[bool]:
        """For each trace, whether it came after the mark."""
        return [value > (mark.time if dated else mark.undated) for dated, value in self.positions]

    def new_since(self, mark: Mark) -> int:
        """How many traces arrived, or were imported, after the mark."""
        return max(sum(self.after(mark)), self.total - mark.total)


def read_recent(
    domain: str,
    since: str | None = None,
    until: str | None = None,
    file: str | None = None,
    say: Callable[[str], None] = lambda _: None,
) -> RecentTraces:
    """Read a domain's newest traces, and `say` what was left out. `file` is a server's `--record` file.

    It never reads a bundled sample, which is not this deployment's traffic.
    """
    report = ReadReport()
    traces = _domain_traces(domain, file, report)
    left_out: LeftOut = []
    if since or until:
        traces = in_period(traces, ReadOptions(since=since, until=until), left_out)
    recent = latest(drop_superseded(traces, report))
    for line in (*report.lines(), *(sentence for sentence, _ in left_out)):
        say(line)
    return recent


def _domain_traces(domain: str, file: str | None, report: ReadReport) -> Iterator[Trace]:
    """All in the domain's folder, then those in the server's `--record` file that no other domain has marked."""
    recorded = Path(file).resolve() if file else None
    if own := [path for path in dict.fromkeys(map(Path.resolve, domain_files(domain))) if path != recorded]:
        yield from iter_traces(own, None, report)
    if recorded and recorded.is_file() and recorded.stat().st_size:
        for trace in iter_traces([recorded], None, report):
            if not trace.domain or trace.domain.casefold() == domain.casefold():
                yield trace


def latest(traces: Iterable[Trace]) -> RecentTraces:
    """Keep the newest `WINDOW` usable traces of a stream, in bounded memory."""
    undated = total = 0
    kept: list[tuple[_Position, int, Trace]] = []
    for total, trace in enumerate((trace for trace in traces if trace.usable), 1):
        arrival = trace.timestamp
        if arrival is None:
            undated += 1
            position = _Position(False, undated)
        else:
            position = _Position(True, arrival)
        # An agent repeats its system prompt with every request, so the window holds one copy of it.
        system = sys.intern(trace.system) if trace.system else trace.system
        heapq.heappush(kept, (position, total, replace(trace, system=system, extra=None)))
        if len(kept) > WINDOW:
            heapq.heappop(kept)
    kept.sort()
    return RecentTraces([trace for *_, trace in kept], [position for position, *_ in kept], total)


@dataclass(frozen=True)
class RefreshRows:
    """The traces that a candidate is trained on, and the later ones that it is compared on."""

    training: list[Trace]
    compared: list[Trace]
    learnt_until: Mark


def split(recent: RecentTraces, present: Model) -> RefreshRows:
    """Compare on the newest traces that the present model has not learnt from, and train on what came before.

    A conversation that began about then is kept out of training whole. One that began long before, or a request that
    keeps coming back, is the deployment's steady traffic: it is split by time, as it is when a model is served.
    """
    rows, fresh = recent.traces, _unseen(recent, present)
    unseen = [at for at in range(len(rows) * 2 // 3, len(rows)) if fresh[at]]
    # Half of what is new is left to learn from, or a recent change could never be learnt.
    size = min(int(_COMPARED_SHARE * len(rows)), _MOST_COMPARED, sum(fresh) // 2)
    size = max(size, min(_USUAL_COMPARED, len(rows) // 5), MIN_COMPARED)
    compared = unseen[-size:]
    end = compared[0] if compared else len(rows)
    family = families(rows)
    steady = set(family[: max(end - len(compared), 0)])
    held = {family[at] for at in compared} - steady
    training = [rows[at] for at in range(end) if family[at] not in held]
    return RefreshRows(training, [rows[at] for at in compared], recent.mark(end))


def _unseen(recent: RecentTraces, model: Model) -> Sequence[bool]:
    """Which traces the model has not learnt from. A later answer is new, even to a request that it knows."""
    manifest = model.manifest
    if "refresh" in manifest.training:  # only a refresh notes where its learning ended
        mark = Mark(**manifest.training["refresh"])
        if not mark.in_future:
            return recent.after(mark)
    created = Trace(prompt="", time=manifest.created).timestamp or math.inf
    later = recent.after(Mark(created, sys.maxsize))
    seen = find_overlap(model.found, recent.traces).seen
    return [is_later or not was_seen for is_later, was_seen in zip(later, seen, strict=True)]
