"""What the times of requests show of the backend: when it started each, how many it serves at once, how busy it is.

This is read from the times and not from the `slots` of a trace, since older traces have none, replicas come and go,
and a backend may have fewer slots than `serve` was told.
"""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from outlen.evaluation.metrics import Floats, Ints, kendall_tau
from outlen.simulation.waits.records import NOISE_S, Visits, by_llm, counted

_RARE = 0.01  # the share of requests that may contradict a number of slots, as those that skip the queue do


@dataclass(frozen=True)
class SlotPool:
    """Requests that wait for the same slots. A spell is a stretch of time in which the pool is never empty."""

    rows: Ints
    slots: Ints  # for each row, those of its spell; 0 if nothing shows how many there were
    moments: Floats  # every arrival, start and end, in order
    stalled: Floats  # by each moment, the seconds in which requests waited and none was served
    misfit_s: float  # slot-seconds that contradict `slots`: spare while a request waited, or used beyond them


@dataclass(frozen=True)
class LoadTimes:
    """The seconds that each request spends loading its LLM."""

    seen: Floats
    in_order: Floats  # in arrival order


def infer_waits(visits: Visits) -> Floats:
    """Every request's wait. Of the readings that fit, it takes the one in which time served goes best with length."""
    known, latency, arrived = visits["wait"], visits["latency"], visits["arrived"]
    answered, ok = np.fmin(visits["first_output"], latency), counted(visits)
    answered_by = np.where(ok, arrived + answered + NOISE_S, np.inf)
    stated = np.minimum(known, latency)
    # Where the backend reports no wait, `serve` knows only its own part, and a request that it sent early waited on.
    partial = np.isnan(known) | (known < visits["held"] + NOISE_S)

    def waits_until(starts: Floats, otherwise: Floats) -> Floats:
        return np.where(partial & ~np.isnan(starts), np.fmax(np.clip(starts - arrived, 0, answered), stated), otherwise)

    def fit(wait: Floats) -> float:
        """Tau after Fisher's transform, which makes its standard error about 2 / (3 sqrt(n)) at any level."""
        return float(np.arctanh(0.999 * kendall_tau(visits["tokens"][ok], (latency - wait)[ok])))

    first, margin = stated, 2 / np.sqrt(max(ok.sum(), 1))  # stated waits give way only to three standard errors
    if np.isnan(known).any():
        first, margin = np.where(np.isnan(known), waits_until(_starts_in_order(visits, answered_by), stated), stated), 0
    one_slot = [waits_until(starts, first) for starts in _starts_on_one_slot(visits, answered_by)]
    best = max(one_slot, key=fit, default=first)
    return best if fit(best) > fit(first) + margin else first


def _layouts(visits: Visits) -> list[list[Ints]]:
    """The ways in which requests may share slots: all together, or each LLM's apart."""
    shared: list[Ints] = [np.arange(len(visits))]
    llms = by_llm(visits)
    return [shared, llms] if len(llms) > 1 else [shared]


def _starts_in_order(visits: Visits, answered: Floats) -> Floats:
    """The starts in arrival order, on the fewest slots that explain who overtook whom."""
    arrived, ends, layouts = visits["arrived"], visits["arrived"] + visits["latency"], _layouts(visits)
    shown = [max(_slots_shown(arrived[rows], ends[rows], answered[rows]) for rows in pools) for pools in layouts]
    slots, starts = min(shown), np.empty(len(visits))
    for rows in layouts[shown.index(slots)]:
        starts[rows] = [left[-slots] if len(left) >= slots else 0 for left in _earlier(arrived[rows], ends[rows])]
    return starts


def _starts_on_one_slot(visits: Visits, answered: Floats) -> Iterator[Floats]:
    """For each layout that the answers allow, the starts if each request began when the one that ended before it did.

    Ollama has one slot by default, yet lets requests overtake their near neighbours. One that never ran gets NaN.
    """
    ends, ran = visits["arrived"] + visits["latency"], np.isfinite(answered) | (visits["tokens"] > 0)
    for pools in _layouts(visits):
        starts = np.where(ran, 0.0, np.nan)
        for rows in pools:
            by_end = rows[ran[rows]][np.argsort(ends[rows][ran[rows]])]
            starts[by_end[1:]] = ends[by_end[:-1]]
        if (starts > answered).mean() <= _RARE:  # else answers were seen to stream side by side
            yield starts


def _slots_shown(arrived: Floats, ends: Floats, answered: Floats) -> int:
    """The fewest slots that fit: an answer while n earlier requests were still there shows more than n."""
    pairs = zip(_earlier(arrived, ends), answered.tolist(), strict=True)
    beside = [len(left) - bisect.bisect(left, moment) for left, moment in pairs]
    return 1 + int(np.quantile(beside, 1 - _RARE, method="higher"))


def _earlier(arrived: Floats, ends: Floats) -> Iterator[list[float]]:
    """For each request, the sorted ends of those that were still there when it arrived."""
    left: list[float] = []
    for now, end in zip(arrived.tolist(), ends.tolist(), strict=True):
        del left[: bisect.bisect(left, now)]
        yield left
        bisect.insort(left, end)


def find_pools(visits: Visits, wait: Floats) -> list[SlotPool]:
    """One pool for all, or one for each LLM, as Ollama has when they fit in memory together: whichever fits better."""
    times = visits["arrived"], visits["arrived"] + wait, visits["arrived"] + visits["latency"]
    shared = _pool(np.arange(len(visits)), *times)
    if len(llms := by_llm(visits)) == 1:
        return [shared]
    apart = [_pool(rows, *(column[rows] for column in times)) for rows in llms]
    return apart if sum(pool.misfit_s for pool in apart) < shared.misfit_s else [shared]


def _pool(rows: Ints, arrived: Floats, started: Floats, ended: Floats) -> SlotPool:
    """Find the slots of each spell, by following how many requests ran and waited from one moment to the next."""
    opens_spell = np.append(True, arrived[1:] >= np.maximum.accumulate(ended)[:-1])
    spells = np.cumsum(opens_spell) - 1
    moments = np.concatenate([arrived, started, ended])
    order = np.argsort(moments, kind="stable")
    moments, spell = moments[order], np.tile(spells, 3)[order]
    event = order // len(rows)  # 0 for an arrival, 1 for a start, 2 for an end
    seconds = np.diff(moments, append=moments[-1])
    running = np.cumsum(np.array([0, 1, -1], np.int32)[event], dtype=np.int32)
    waited_on = np.cumsum(np.array([1, -1, 0], np.int32)[event], dtype=np.int32) > 0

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
    # A spell in which nobody waited had the slots of the last one in which somebody did, unless it used more.
    shown = low[np.maximum.accumulate(np.where(queued, np.arange(len(low)), queued.argmax()))]
    stalled = np.append(0.0, np.cumsum(seconds * (waited_on & (running == 0)))[:-1])
    return SlotPool(rows, np.where(queued.any() & (low <= shown), shown, 0)[spells], moments, stalled, misfit)


def find_loads(visits: Visits, wait: Floats, pools: Sequence[SlotPool]) -> LoadTimes | None:
    """The cost of changing LLMs, if they share one slot and a request takes clearly longer after another LLM's."""
    llms, service = by_llm(visits), visits["latency"] - wait
    if len(pools) > 1 or len(llms) == 1 or pools[0].slots.max() != 1:
        return None
    ran = np.flatnonzero((service > NOISE_S) & (visits["status"] != "error"))
    cost = np.zeros(len(visits))

    def changes(order: Ints) -> Floats:
        """1 for each request that follows another LLM's in this order."""
        changed = np.zeros(len(visits))
        changed[order[1:]] = visits["llm"][order[1:]] != visits["llm"][order[:-1]]
        return changed

    seen = changes(ran[np.argsort((visits["arrived"] + wait)[ran], kind="stable")])
    ok = counted(visits)
    for rows in llms:
        own = rows[ok[rows]]
        cost[rows] = _change_cost(seen[own], visits["tokens"][own], service[own])
    return LoadTimes(np.minimum(cost * seen, service), cost * changes(ran)) if cost.any() else None


def _change_cost(changed: Floats, tokens: Floats, service: Floats) -> float:
    """The seconds that a change adds, by least squares, or 0 unless that is three standard errors."""
    if min(changed.sum(), len(changed) - changed.sum()) < 3:
        return 0.0
    terms = np.c_[changed, tokens, np.ones(len(changed))]
    inverse = np.linalg.pinv(terms)
    weights = inverse @ service
    error = np.std(service - terms @ weights, ddof=3) * np.linalg.norm(inverse[0])
    return float(weights[0]) if weights[0] > max(3 * error, NOISE_S) else 0.0


def busy_shares(started: Floats, ended: Floats) -> tuple[float | None, float | None]:
    """The share of the time in which something was being served: over all, and in the busiest hour if there are two."""
    order = np.argsort(started)
    started, reach = started[order], np.maximum.accumulate(ended[order])
    fresh = reach - np.maximum(started, np.append(started[0], reach[:-1]))  # what each adds to the time covered
    span, covered = reach[-1] - started[0], np.cumsum(fresh)
    if not span:
        return None, None
    if span < 2 * 3600:
        return float(covered[-1] / span), None
    moments, totals = np.c_[reach - fresh, reach].ravel(), np.c_[covered - fresh, covered].ravel()
    hours = covered - np.interp(reach - 3600, moments, totals)
    return float(covered[-1] / span), float(hours.max() / 3600)
