"""How well predictions match answers. Needs only numpy.

A cut-off ("censored") answer is a lower bound. Each metric uses what that bound settles and leaves out the rest.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from outlen.common.classes import LABELS, THRESHOLDS, Thresholds

Floats = NDArray[np.float64]
Ints = NDArray[np.intp]
Flags = NDArray[np.bool_]

RESAMPLES = 300
RESAMPLE_ROWS = 4000
"""Larger data is resampled at about this size, and the spread is scaled down to match."""


def kendall_tau(predicted: ArrayLike, actual: ArrayLike, censored: ArrayLike | None = None) -> float:
    """Kendall's tau-b over all rows, in O(n log n). 0 when either side is constant.

    A pair is left out when its shorter answer was cut off, since the true order is unknown. So when every cut-off
    answer stopped at one cap, this is the plain tau-b of the recorded lengths.
    """
    return tau_or_none(predicted, actual, censored) or 0.0


def tau_or_none(predicted: ArrayLike, actual: ArrayLike, censored: ArrayLike | None = None) -> float | None:
    x, y = np.asarray(predicted, float), np.asarray(actual, float)
    n = len(y)
    if n < 2:
        return None
    order = np.argsort(-y, kind="stable")
    y, cut = -y[order], _flags(censored, n)[order]
    _, ranks, ties = np.unique(x[order], return_inverse=True, return_counts=True)
    longer = np.searchsorted(y, y)  # for each row, how many answers are longer: they are the rows before it
    below, level = _count_in_prefix(ranks, longer)
    ordered = int(longer[~cut].sum())
    agreement = int((longer - level - 2 * below)[~cut].sum())
    predicted_apart = (n * (n - 1) - int((ties * (ties - 1)).sum())) // 2 - int((longer - level)[cut].sum())
    return agreement / math.sqrt(ordered * predicted_apart) if ordered and predicted_apart else None


def _count_in_prefix(ranks: Ints, ends: Ints) -> tuple[Ints, Ints]:
    """For each i, how many of ranks[:ends[i]] are below ranks[i], and how many equal it (a wavelet matrix).

    SciPy's tau gives only the total, and cut-off answers need the count for each row.
    """
    starts, below, values = np.zeros_like(ends), np.zeros_like(ends), ranks
    zeros = np.zeros(len(ranks) + 1, np.intp)
    for bit in reversed(range(int(ranks.max()).bit_length())):
        clear = (values & (1 << bit)) == 0
        np.cumsum(clear, out=zeros[1:])
        low, high, is_set = zeros[starts], zeros[ends], (ranks >> bit) & 1
        below += is_set * (high - low)
        starts = low + is_set * (zeros[-1] + starts - 2 * low)
        ends = high + is_set * (zeros[-1] + ends - 2 * high)
        values = np.concatenate([values.compress(clear), values.compress(~clear)])
    return below, ends - starts


def known_classes(actual: ArrayLike, censored: ArrayLike | None = None, thresholds: Thresholds = THRESHOLDS) -> Ints:
    """0, 1 or 2 for each answer, or -1 for one that was cut off before it became long."""
    classes = np.searchsorted(thresholds, np.asarray(actual, float), side="right")
    return np.where(_flags(censored, len(classes)) & (classes < 2), -1, classes)


def pair_accuracy(predicted: Floats, classes: Ints) -> float | None:
    """The share of (short, long) pairs put in the right order. A tie counts half."""
    short, long = np.sort(predicted[classes == 0]), predicted[classes == 2]
    if not len(short) or not len(long):
        return None
    halves = np.searchsorted(short, long, side="left").sum() + np.searchsorted(short, long, side="right").sum()
    return float(halves) / (2 * len(short) * len(long))


def calibration(probabilities: Floats, happened: Flags, bins: int = 10) -> list[dict[str, float]]:
    """For each band of predicted probability that has rows: the mean prediction, and how often it came true."""
    band = np.clip((probabilities * bins).astype(int), 0, bins - 1)
    return [
        {"predicted": float(probabilities[at].mean()), "observed": float(happened[at].mean()), "rows": int(at.sum())}
        for at in (band == b for b in np.unique(band))
    ]


def score(
    actual: ArrayLike,
    expected: ArrayLike,
    *,
    censored: ArrayLike | None = None,
    probabilities: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    p90: ArrayLike | None = None,
    thresholds: Thresholds = THRESHOLDS,
) -> dict[str, Any]:
    """Every metric, safe for JSON, with None where one is undefined. docs/evaluating.md defines them.

    `labels` are 0, 1 or 2, and default to the likeliest class. With none of `probabilities`, `labels` and `p90`,
    `expected` may be any sort key, such as the prompt's length; its errors in tokens then mean nothing.
    """
    y, x = np.asarray(actual, float), np.asarray(expected, float)
    cut = _flags(censored, len(y))
    classes = known_classes(y, cut, thresholds)
    known = classes >= 0
    errors = np.abs(x - y)[~cut]
    result: dict[str, Any] = {
        "rows": len(y),
        "censored_rows": int(cut.sum()),
        "class_rows": np.bincount(classes[known], minlength=3).tolist(),
        "tau": tau_or_none(x, y, cut),
        "pair_accuracy": pair_accuracy(x, classes),
        "mae_tokens": _mean(errors),
        "median_error_tokens": float(np.median(errors)) if len(errors) else None,
        "bias_tokens": _mean((x - y)[~cut]),
        **dict.fromkeys(("accuracy", "balanced_accuracy", "confusion", "log_loss", "calibration_error")),
        "p90_coverage": None,
    }
    if probabilities is not None:
        chances = np.asarray(probabilities, float).reshape(len(y), 3)
        labels = chances.argmax(axis=1) if labels is None else labels
        if known.any():
            chances, truth = chances[known], classes[known]
            result["log_loss"] = _mean(-np.log(np.maximum(chances[np.arange(len(truth)), truth], 1e-7)))
            bands = [band for c in range(3) for band in calibration(chances[:, c], truth == c)]
            gaps = sum(band["rows"] * abs(band["predicted"] - band["observed"]) for band in bands)
            result["calibration_error"] = gaps / chances.size
    if labels is not None and known.any():
        cells = 3 * classes[known] + np.asarray(labels, np.intp)[known]
        confusion = np.bincount(cells, minlength=9).reshape(len(LABELS), -1)
        totals = confusion.sum(axis=1)
        result["confusion"] = confusion.tolist()  # [actual][predicted]
        result["accuracy"] = float(confusion.trace() / totals.sum())
        result["balanced_accuracy"] = _mean(confusion.diagonal()[totals > 0] / totals[totals > 0])
    if p90 is not None:
        covered = y <= np.asarray(p90, float)
        result["p90_coverage"] = _mean(covered[~(cut & covered)])
    return result


def tau_interval(
    predicted: ArrayLike,
    actual: ArrayLike,
    groups: Sequence[Hashable] | NDArray[Any] | None = None,
    seed: int = 0,
    censored: ArrayLike | None = None,
) -> tuple[float, float]:
    """A 95% bootstrap interval of `kendall_tau`. Rows of one group are drawn together."""
    x, y = np.asarray(predicted, float), np.asarray(actual, float)
    cut = _flags(censored, len(y))
    found = bootstrap(lambda rows: {"tau": tau_or_none(x[rows], y[rows], cut[rows])}, len(y), groups, seed)
    low, high = found["tau"] or (-1.0, 1.0)
    return max(low, -1.0), min(high, 1.0)


def bootstrap(
    measure: Callable[[Ints], dict[str, float | None]],
    rows: int,
    groups: Sequence[Hashable] | NDArray[Any] | None = None,
    seed: int = 0,
    resamples: int = RESAMPLES,
) -> dict[str, tuple[float, float] | None]:
    """95% percentile intervals of whatever `measure(row numbers)` returns. None where the data can't support one."""
    whole = measure(np.arange(rows))
    numbers: dict[Hashable, int] = {}
    codes = np.array([numbers.setdefault(g, len(numbers)) for g in (range(rows) if groups is None else groups)])
    if len(numbers) < 2:
        return dict.fromkeys(whole)
    drawn = min(len(numbers), max(50, len(numbers) * RESAMPLE_ROWS // rows))
    results = [measure(picked) for picked in _resamples(codes, drawn, resamples, seed)]
    intervals: dict[str, tuple[float, float] | None] = dict.fromkeys(whole)
    for name, value in whole.items():
        values = [found for result in results if (found := result[name]) is not None]
        if value is not None and len(values) >= resamples / 2:
            low, high = value + (np.percentile(values, [2.5, 97.5]) - value) * math.sqrt(drawn / len(numbers))
            intervals[name] = (float(low), float(high))
    return intervals


def _resamples(codes: Ints, drawn: int, count: int, seed: int) -> Iterator[Ints]:
    rng = np.random.default_rng(seed)
    by_group, sizes = np.argsort(codes, kind="stable"), np.bincount(codes)
    firsts = np.cumsum(sizes) - sizes
    for _ in range(count):
        picked = rng.integers(len(sizes), size=drawn)
        ends = np.cumsum(sizes[picked])
        yield by_group[np.repeat(firsts[picked] - ends + sizes[picked], sizes[picked]) + np.arange(ends[-1])]


def _flags(censored: ArrayLike | None, rows: int) -> Flags:
    return np.zeros(rows, bool) if censored is None else np.asarray(censored, bool)


def _mean(values: NDArray[Any]) -> float | None:
    return float(values.mean()) if len(values) else None
