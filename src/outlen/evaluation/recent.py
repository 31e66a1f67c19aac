"""Whether the predictions got worse at some moment. Figures for the whole period would hide a change near its end."""

import math
from datetime import UTC, datetime

import numpy as np

from outlen.evaluation.estimates import estimate
from outlen.evaluation.metrics import RESAMPLES, Flags, Floats, Ints, Metrics
from outlen.evaluation.predictions import Predictions
from outlen.evaluation.records import Estimates, Recent
from outlen.evaluation.verdict import LENGTH_FACTOR, TAU_DROP, is_off
from outlen.traces.grouping import MIN_REQUESTS

# In standard errors. Every moment is tried, so the usual 2 would raise an alarm on most steady traffic.
_SURPRISE = 3.75
_FEWEST_FAMILIES = 5  # on each side
_PAUSE_S = 600  # between two replays


def recent_change(predictions: Predictions, family: Ints, seed: int = 0, resamples: int = RESAMPLES) -> Recent | None:
    """Finds the last change point in the level of the errors, then in the order, and reports one that does harm."""
    times = np.array([trace.timestamp or np.nan for trace in predictions.traces])
    rows = np.argsort(times, kind="stable")[: np.isfinite(times).sum()]
    if len(rows) < 2 * MIN_REQUESTS:
        return None
    # Within one replay, time only follows the order of its file of prompts.
    replayed = np.array([predictions.traces[row].origin == "replay" for row in rows])
    may_begin = np.diff(times[rows], prepend=-np.inf) > np.where(replayed, _PAUSE_S, 0)
    for signal in _signals(predictions, rows):
        split = 0
        while step := change_point(signal[split:], may_begin[split:], family[rows[split:]]):
            split += step
        parts = np.split(rows, [split])
        if not split or not _matters(*(predictions.metrics(part, probabilities=False) for part in parts)):
            continue
        before, after = (estimate(predictions, part, family, seed, resamples)[0] for part in parts)
        if changes := _changes(before, after):
            since = datetime.fromtimestamp(math.floor(times[rows[split]]), UTC)
            return Recent(f"{since:%Y-%m-%dT%H:%M:%SZ}", after, before, changes)
    return None


def _signals(predictions: Predictions, rows: Ints) -> list[Floats]:
    """For each row, how much longer its answer was than predicted, and how far it is from its place in the order."""
    actual, key = predictions.actual[rows], predictions.key[rows]
    misplaced = np.abs(ranks(actual) - ranks(key))
    if predictions.expected is None:
        return [misplaced]
    actual = np.where(predictions.censored[rows], np.maximum(actual, key), actual)
    return [ranks((actual + 1) / (key + 1)), misplaced]  # ranks, so that one looping answer is not a change


def ranks(values: Floats) -> Floats:
    ordered = np.sort(values)
    return (np.searchsorted(ordered, values, "left") + np.searchsorted(ordered, values, "right")) / 2


def change_point(
    signal: Floats, may_begin: Flags | None = None, family: Ints | None = None, surprise: float = _SURPRISE
) -> int:
    """Where the means before and after differ most, or 0 if that difference is no surprise."""
    n = len(signal)
    splits = np.arange(n) if may_begin is None else np.flatnonzero(may_begin)
    family = np.arange(n) if family is None else family
    splits = splits[(splits >= _fewest_rows(family)) & (splits <= n - _fewest_rows(family[::-1]))]
    if not len(splits):
        return 0
    sums = np.cumsum(signal - signal.mean())[splits - 1]
    split = int(splits[(np.abs(sums) / np.sqrt(splits * (n - splits))).argmax()])
    before, after = np.split(signal, [split])
    shares = np.concatenate([(before.mean() - before) / len(before), (after - after.mean()) / len(after)])
    # The rows of one conversation err together, so the error is summed by family.
    error = max(np.linalg.norm(np.bincount(family, shares)), signal.std() * math.sqrt(n / len(before) / len(after)))
    return split if abs(after.mean() - before.mean()) > surprise * error else 0


def _fewest_rows(family: Ints) -> int:
    """How many of the first rows it takes to make one side of a change."""
    firsts = np.sort(np.unique(family, return_index=True)[1])
    return max(MIN_REQUESTS, firsts[_FEWEST_FAMILIES - 1] + 1) if len(firsts) >= _FEWEST_FAMILIES else len(family)


def _matters(before: Metrics, after: Metrics) -> bool:
    """Many rows make the smallest change a surprise, and intervals take seconds."""
    is_level = 1 / LENGTH_FACTOR <= (after.length_ratio or 1) <= LENGTH_FACTOR
    return not is_level or (before.tau or 0) - (after.tau or 0) > TAU_DROP


def _changes(before: Estimates, after: Estimates) -> list[str]:
    found, then, now = [], before.length_ratio, after.length_ratio
    # Answers that move towards their predictions are no reason to retrain.
    if then and now and is_off(after, 1.0) and is_off(after, then) and (now > 1) == (now > then):
        found.append(f"Answers are {now:.2f} times as long as predicted, against {then:.2f} before.")
    old, new = before.intervals["tau"], after.intervals["tau"]
    if old and new and before.tau is not None and after.tau is not None and old[0] - new[1] > TAU_DROP:
        found.append(f"Tau is {after.tau:.2f}, against {before.tau:.2f} before.")
    return found
