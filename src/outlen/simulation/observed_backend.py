"""What the times of requests show of the backend: who waited how long, and how many requests it serves at once.

This is read from the times and not from the `slots` of a trace, since older traces have none, replicas come and go,
and a backend may have fewer slots than `serve` was told.
"""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from outlen.evaluation.metrics import Floats, Ints
from outlen.simulation.observed_visits import Visits, by_llm

NOISE_S = 0.02
"""A shorter wait is the clocks' rounding, or a backend's bookkeeping."""


@dataclass(frozen=True)
class Lane:
    """Requests that wait for the same slots. A spell is a stretch of time in which the lane is never empty."""

    rows: Ints
    slots: Ints  # for each row, those of its spell; 0 if nobody in the spell waited
    moments: Floats
    stalled: Floats  # by each moment, the seconds in which requests waited and none was served
    misfit_s: float  # slot-seconds that contradict `slots`: spare while a request waited, or used beyond them


def whole_waits(visits: Visits) -> Floats:
    """Every request's wait, worked out where it was not recorded.

    A backend that reports no waits is taken to serve in arrival order: a request starts once fewer earlier ones are
    left than there are slots. One that got an answer while n earlier ones were left shows that there are over n.
    """
    wait, latency, arrived = visits["wait"].copy(), visits["latency"], visits["arrived"]
    if (unknown := np.isnan(wait)).any():
        answered, ends = np.fmin(visits["first_output"], latency), arrived + latency
        moments = np.where(visits["status"] == "ok", arrived + answered + NOISE_S, np.inf)
        lanes, slots = [np.arange(len(visits))], _slots_shown(arrived, ends, moments)
        if len(llms := by_llm(visits)) > 1:
            each = max(_slots_shown(arrived[rows], ends[rows], moments[rows]) for rows in llms)
            if each < slots:  # requests overtake only those for other LLMs
                lanes, slots = llms, each
        starts = np.empty(len(visits))
        for rows in lanes:
            starts[rows] = [left[-slots] if len(left) >= slots else 0 for left in _earlier(arrived[rows], ends[rows])]
        wait[unknown] = np.clip(starts - arrived, 0, answered)[unknown]
    return np.asarray(np.minimum(wait, latency))


def _slots_shown(arrived: Floats, ends: Floats, answered: Floats) -> int:
    pairs = zip(_earlier(arrived, ends), answered.tolist(), strict=True)
    beside = [len(left) - bisect.bisect(left, moment) for left, moment in pairs]
    return 1 + int(np.quantile(beside, 0.99, method="higher"))  # a rare request may skip the queue


def _earlier(arrived: Floats, ends: Floats) -> Iterator[list[float]]:
    """For each request, the sorted ends of those that were still there when it arrived."""
    left: list[float] = []
    for now, end in zip(arrived.tolist(), ends.tolist(), strict=True):
        del left[: bisect.bisect(left, now)]
        yield left
        bisect.insort(left, end)


def find_lanes(visits: Visits, wait: Floats) -> list[Lane]:
    """One lane for all, or one for each LLM, as Ollama has when they fit in memory together: whichever fits better."""
    times = visits["arrived"], visits["arrived"] + wait, visits["arrived"] + visits["latency"]
    shared = _lane(np.arange(len(visits)), *times)
    if len(llms := by_llm(visits)) == 1:
        return [shared]
    apart = [_lane(rows, *(column[rows] for column in times)) for rows in llms]
    return apart if sum(lane.misfit_s for lane in apart) < shared.misfit_s else [shared]


def _lane(rows: Ints, arrived: Floats, started: Floats, ended: Floats) -> Lane:
    opens = np.append(True, arrived[1:] >= np.maximum.accumulate(ended)[:-1])
    spells = np.cumsum(opens) - 1
    moments = np.concatenate([arrived, started, ended])
    order = np.argsort(moments, kind="stable")
    moments, kind, spell = moments[order], order // len(rows), np.tile(spells, 3)[order]
    seconds = np.diff(moments, append=moments[-1])
    running = np.cumsum(np.array([0, 1, -1], np.int32)[kind], dtype=np.int32)
    waited_on = np.cumsum(np.array([1, -1, 0], np.int32)[kind], dtype=np.int32) > 0

    # Bisect for the fewest slots that were exceeded no longer than they would have kept a request waiting needlessly.
    low, high = np.ones(spells[-1] + 1, np.int64), np.full(spells[-1] + 1, max(running.max(), 1))
    while (low < high).any():
        middle = (low + high) // 2
        against = np.where(running > middle[spell], seconds, -seconds * (waited_on & (running > 0)))
        enough = np.bincount(spell, against) <= 0
        low, high = np.where(enough, low, middle + 1), np.where(enough, middle, high)

    spare = low[spell] - running
    misfit = float(seconds @ np.where(spare < 0, -spare, spare * waited_on))
    queued = np.bincount(spells, started - arrived > NOISE_S) > 0
    stalled = np.append(0.0, np.cumsum(seconds * (waited_on & (running == 0)))[:-1])
    return Lane(rows, (low * queued)[spells], moments, stalled, misfit)


def busy_shares(started: Floats, ended: Floats) -> tuple[float | None, float | None]:
    """The share of the time in which something was being served: over all, and in the busiest hour if there are two."""
    order = np.argsort(started)
    started, reach = started[order], np.maximum.accumulate(ended[order])
    fresh = reach - np.maximum(started, np.append(started[0], reach[:-1]))  # what each adds to the time covered
    span, covered = reach[-1] - started[0], np.cumsum(fresh)
    if span < 7200:
        return float(covered[-1] / span) if span else None, None
    moments, totals = np.c_[reach - fresh, reach].ravel(), np.c_[covered - fresh, covered].ravel()
    hours = covered - np.interp(reach - 3600, moments, totals)
    return float(covered[-1] / span), float(hours.max() / 3600)
