"""Whether predictions have got worse, or the traffic has changed.

The rule is `level_moved` or `order_fell`: a change counts when it is both large enough to matter and beyond sampling
error. `change_point` finds when it came. `evaluate`, `refresh` and `serve --learn` all decide by these three.
"""

import math
from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np

from outlen.evaluation.comparison import Scorecard, estimate, judge_gain
from outlen.evaluation.metrics import RESAMPLES, Flags, Floats, Interval, Ints, Metrics
from outlen.evaluation.predictions import Predictions
from outlen.traces.grouping import MIN_REQUESTS

TAU_DROP = 0.05
LENGTH_FACTOR = 1.3
COVERAGE_DROP = 0.1
CLASS_SHIFT = 0.15
PROMPT_FACTOR = 2.0
# Every moment is tried, so the usual 2 would raise an alarm on most steady traffic.
_STANDARD_ERRORS = 3.75
_FEWEST_FAMILIES = 5  # on each side of a change point
_PAUSE_S = 600  # between two replays


@dataclass(frozen=True)
class RecentChange:
    """The newest traces, from a moment at which the predictions got worse."""

    since: str
    metrics: Scorecard
    before: Scorecard
    changes: list[str]


def level_moved(before: float, now: float, factor: float = LENGTH_FACTOR, interval: Interval | None = None) -> bool:
    """Whether a length, or a ratio of lengths, grew or shrank by over `factor`. `interval` is that of `now`."""
    if interval and interval[0] <= before <= interval[1]:
        return False
    return not before / factor <= now <= before * factor


def order_fell(before: float, now: float, drop: float = TAU_DROP, error: float = 0.0) -> bool:
    """Whether tau fell by over `drop`, and by more than the sampling `error` of the difference."""
    gain = now - before
    return judge_gain(gain, drop, (gain - error, gain + error)) == "worse"


def ranks(values: Floats) -> Floats:
    """Each value's place in the sorted order. Ties share the middle of their places."""
    ordered = np.sort(values)
    return (np.searchsorted(ordered, values, "left") + np.searchsorted(ordered, values, "right")) / 2


def change_point(
    signal: Floats, family: Ints, may_begin: Flags | None = None, standard_errors: float = _STANDARD_ERRORS
) -> int:
    """The row at which the mean of `signal` changes most, or 0 if that change is within `standard_errors`.

    `family` numbers each row's family, and `may_begin` flags the rows at which a change may come.
    """
    n = len(signal)
    splits = np.arange(n) if may_begin is None else np.flatnonzero(may_begin)
    splits = splits[(splits >= _fewest_rows(family)) & (splits <= n - _fewest_rows(family[::-1]))]
    if not len(splits):
        return 0
    sums = np.cumsum(signal - signal.mean())[splits - 1]
    split = int(splits[(np.abs(sums) / np.sqrt(splits * (n - splits))).argmax()])
    before, after = np.split(signal, [split])
    shares = np.concatenate([(before.mean() - before) / len(before), (after - after.mean()) / len(after)])
    # The rows of one conversation err together, so the error is summed by family.
    error = max(np.linalg.norm(np.bincount(family, shares)), signal.std() * math.sqrt(n / len(before) / len(after)))
    return split if abs(after.mean() - before.mean()) > standard_errors * error else 0


def _fewest_rows(family: Ints) -> int:
    """How many of the first rows it takes to make one side of a change."""
    firsts = np.sort(np.unique(family, return_index=True)[1])
    return max(MIN_REQUESTS, firsts[_FEWEST_FAMILIES - 1] + 1) if len(firsts) >= _FEWEST_FAMILIES else len(family)


def recent_change(
    predictions: Predictions, family: Ints, seed: int = 0, resamples: int = RESAMPLES
) -> RecentChange | None:
    """Find the last moment at which the level of the errors, or else the order, got worse. None if there is none.

    Figures for the whole period would hide a change near its end.
    """
    times = np.array([trace.timestamp or np.nan for trace in predictions.traces])
    rows = np.argsort(times, kind="stable")[: np.isfinite(times).sum()]
    if len(rows) < 2 * MIN_REQUESTS:
        return None
    # Within one replay, time only follows the order of its file of prompts.
    replayed = np.array([predictions.traces[row].origin == "replay" for row in rows])
    may_begin = np.diff(times[rows], prepend=-np.inf) > np.where(replayed, _PAUSE_S, 0)
    for signal in _signals(predictions, rows):
        split = 0
        while step := change_point(signal[split:], family[rows[split:]], may_begin[split:]):
            split += step
        parts = np.split(rows, [split])
        if not split or not _may_be_worse(*(predictions.metrics(part, probabilities=False) for part in parts)):
            continue
        before, after = (estimate(predictions, part, family, seed, resamples)[0] for part in parts)
        if changes := _changes(before, after):
            since = datetime.fromtimestamp(math.floor(times[rows[split]]), UTC)
            return RecentChange(f"{since:%Y-%m-%dT%H:%M:%SZ}", after, before, changes)
    return None


def _signals(predictions: Predictions, rows: Ints) -> list[Floats]:
    """For each row, how much longer its answer was than predicted, and how far it is from its place in the order."""
    actual, key = predictions.actual[rows], predictions.key[rows]
    misplaced = np.abs(ranks(actual) - ranks(key))
    if predictions.expected is None:
        return [misplaced]
    actual = np.where(predictions.censored[rows], np.maximum(actual, key), actual)
    return [ranks((actual + 1) / (key + 1)), misplaced]  # ranks, so that one looping answer is not a change


def _may_be_worse(before: Metrics, after: Metrics) -> bool:
    """Apply the rule without intervals, which take seconds. With many rows, the smallest step is a change point."""
    return level_moved(1.0, after.length_ratio or 1.0) or order_fell(before.tau or 0.0, after.tau or 0.0)


def _changes(before: Scorecard, after: Scorecard) -> list[str]:
    found, then, now = [], before.length_ratio, after.length_ratio
    # Answers that move towards their predictions are no reason to retrain.
    if then and now and _is_off(after, 1.0) and _is_off(after, then) and (now > 1) == (now > then):
        found.append(f"Answers are {now:.2f} times as long as predicted, against {then:.2f} before.")
    old, new = before.intervals["tau"], after.intervals["tau"]
    # The split was chosen for its large difference, so the nearest ends of the two intervals are compared.
    if old and new and order_fell(old[0], new[1]):
        found.append(f"Tau is {after.tau:.2f}, against {before.tau:.2f} before.")
    return found


def _is_off(metrics: Scorecard, level: float) -> bool:
    """Whether actual over expected tokens is surely far from `level`."""
    ratio, interval = metrics.length_ratio, metrics.intervals["length_ratio"]
    return ratio is not None and interval is not None and level_moved(level, ratio, interval=interval)


def degradation(metrics: Scorecard, predictions: Predictions) -> list[str]:
    """A sentence for each way in which the predictions are worse than the manifest promised."""
    promised = predictions.manifest.metrics.get(predictions.subject.variant, {}) if predictions.manifest else {}
    found = []
    before, ends = promised.get("tau"), metrics.intervals["tau"]
    if before is not None and metrics.tau is not None and ends:
        # Both figures are estimates, so their errors add.
        error = math.hypot(ends[1] - metrics.tau, before - (promised.get("tau_interval") or [before])[0])
        if order_fell(before, metrics.tau, error=error):
            found.append(f"Tau fell from {before:.2f} to {metrics.tau:.2f}.")
    if _is_off(metrics, 1.0):
        found.append(f"Answers are {metrics.length_ratio:.2f} times as long as predicted.")
    ends = metrics.intervals["p90_coverage"]
    if predictions.p90 is not None and metrics.p90_coverage is not None and ends:
        # Under a tight cap, only the answers that p90 missed are decidable, which says nothing about the model.
        decidable = (predictions.censored & (predictions.actual <= predictions.p90)).mean() < 0.25
        if decidable and metrics.p90_coverage < 0.9 - COVERAGE_DROP and ends[1] < 0.85:
            found.append(f"p90_tokens covers only {metrics.p90_coverage:.0%} of answers.")
    return found


def traffic_changes(metrics: Scorecard, groups: int, predictions: Predictions) -> list[str]:
    """A sentence for each way in which the traffic is unlike the training data. The model may cope with them."""
    if predictions.manifest is None:
        return []
    data, found = predictions.manifest.data, []
    counts = np.array(metrics.class_rows)
    if sum(data.class_shares) and counts.sum() >= 0.9 * metrics.rows:
        shares = counts / counts.sum()
        if np.abs(shares - data.class_shares).max() > max(CLASS_SHIFT, 1.25 / math.sqrt(groups)):
            then, now = ("/".join(f"{100 * share:.0f}" for share in values) for values in (data.class_shares, shares))
            found.append(f"The short/medium/long mix went from {then}% to {now}%.")
    before = data.median_prompt_bytes
    margin = min(0.5, 1 / math.sqrt(groups))  # a 95% interval of the median
    low, median, high = np.quantile(predictions.prompt_bytes, [0.5 - margin, 0.5, 0.5 + margin])
    if before and level_moved(before, median, PROMPT_FACTOR, (low, high)):
        found.append(f"The median prompt went from {before:,.0f} to {median:,.0f} bytes.")
    return found
