"""How well predictions match answers. Needs only numpy.

A cut-off ("censored") answer is a lower bound. Each metric uses what that bound settles and leaves out the rest.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from outlen.common.classes import LABELS, THRESHOLDS, Thresholds

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Flags = NDArray[np.bool_]
Interval = tuple[float, float]
Keys = Sequence[Hashable] | NDArray[Any]

RESAMPLES = 300
RESAMPLE_ROWS = 4000
"""Larger data is resampled at about this size, and the spread is scaled down to match."""


@dataclass(frozen=True, kw_only=True)
class Metrics:
    """docs/evaluating.md defines them. None where the rows, or what the model outputs, leave one undefined."""

    rows: int
    censored_rows: int
    class_rows: list[int]
    tau: float | None
    tau_within_llm: float | None  # None unless the rows mix LLMs or thinking settings
    pair_accuracy: float | None
    mae_tokens: float | None = None
    median_error_tokens: float | None = None
    bias_tokens: float | None = None
    length_ratio: float | None = None
    accuracy: float | None = None
    balanced_accuracy: float | None = None
    confusion: list[list[int]] | None = None  # [actual][predicted]
    log_loss: float | None = None
    calibration_error: float | None = None
    p90_coverage: float | None = None


@dataclass(frozen=True)
class Band:
    """Rows given about the same probability: its mean, and how often it came true."""

    predicted: float
    observed: float
    rows: int


def kendall_tau(predicted: ArrayLike, actual: ArrayLike, censored: ArrayLike | None = None) -> float:
    """Kendall's tau-b over all rows, in O(n log n). 0 when either side is constant.

    A pair is left out when its shorter answer was cut off, since the true order is unknown. So when every cut-off
    answer stopped at one cap, this is the plain tau-b of the recorded lengths.
    """
    return tau_or_none(predicted, actual, censored) or 0.0


def tau_or_none(predicted: ArrayLike, actual: ArrayLike, censored: ArrayLike | None = None) -> float | None:
    """Like `kendall_tau`, but None when either side has no order."""
    y = np.asarray(actual, float)
    if len(y) < 2:
        return None
    (agreement,), (ordered,), (apart,) = _pairs(predicted, y, np.zeros(len(y), np.intp), censored)
    return float(agreement / math.sqrt(ordered * apart)) if ordered and apart else None


def tau_within(
    predicted: ArrayLike, actual: ArrayLike, strata: ArrayLike, censored: ArrayLike | None = None
) -> float | None:
    """The mean of each stratum's tau, weighted by rows. `strata` holds names or numbers, such as each row's LLM.

    A stratum whose answers have no order is left out. One whose predictions have none counts as a coin.
    """
    stratum = np.unique(np.asarray(strata), return_inverse=True)[1]
    if len(stratum) < 2:
        return None
    agreement, ordered, apart = _pairs(predicted, np.asarray(actual, float), stratum, censored)
    taus, weights = agreement / np.sqrt(np.maximum(ordered * apart, 1)), np.bincount(stratum) * (ordered > 0)
    return float(np.average(taus, weights=weights)) if weights.any() else None


def _pairs(predicted: ArrayLike, y: Floats, stratum: Ints, censored: ArrayLike | None) -> Floats:
    """For each stratum: concordant minus discordant pairs, pairs of known order, and pairs predicted apart."""
    # Each stratum gets its own range of ranks, above those before it, so that one pass counts them all.
    n = len(y)
    by_length = stratum * n + np.unique(-y, return_inverse=True)[1]
    order = np.argsort(by_length)
    by_length, stratum, cut = by_length[order], stratum[order], _flags(censored, n)[order]
    ranks = np.unique(np.asarray(predicted, float)[order], return_inverse=True)[1]
    if stratum[-1]:
        ranks = np.unique(stratum * n + ranks, return_inverse=True)[1]
    ties = np.bincount(ranks)
    starts, ends = np.searchsorted(stratum, stratum), np.searchsorted(by_length, by_length)
    below, level = _count_in_prefix(ranks, ends)
    longer, below = ends - starts, below - starts  # for each row: longer answers, and those of them predicted shorter
    apart = (np.bincount(stratum)[stratum] - ties[ranks]) / 2 - (longer - level) * cut
    agreement, ordered = (longer - level - 2 * below) * ~cut, longer * ~cut
    return np.array([np.bincount(stratum, counts) for counts in (agreement, ordered, apart)], float)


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


def calibration(probabilities: Floats, happened: Flags, bins: int = 10) -> list[Band]:
    """Group rows into equal bands of probability, and say how often the event happened in each."""
    band = np.clip((probabilities * bins).astype(int), 0, bins - 1)
    return [
        Band(float(probabilities[at].mean()), float(happened[at].mean()), int(at.sum()))
        for at in (band == b for b in np.unique(band))
    ]


def length_ratio(actual: Floats, expected: Floats, censored: Flags) -> float | None:
    """Actual tokens over expected ones. A cut-off answer can show that a prediction was too low, never too high."""
    total = np.where(censored, np.maximum(actual, expected), actual).sum()
    return float(total / expected.sum()) if expected.sum() > 0 else None


def measure(
    actual: ArrayLike,
    expected: ArrayLike,
    *,
    censored: ArrayLike | None = None,
    probabilities: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    p90: ArrayLike | None = None,
    llms: ArrayLike | None = None,
    thresholds: Thresholds = THRESHOLDS,
    in_tokens: bool = True,
) -> Metrics:
    """Compute every metric that the given outputs allow.

    Without `in_tokens`, `expected` may be any sort key, such as the prompt's length. `labels` are 0, 1 or 2, and
    default to the likeliest class. `llms` is what `predictions.llms_of` returns.
    """
    y, x = np.asarray(actual, float), np.asarray(expected, float)
    cut = _flags(censored, len(y))
    classes = known_classes(y, cut, thresholds)
    known = classes >= 0
    covered = None if p90 is None else y <= np.asarray(p90, float)
    found = Metrics(
        rows=len(y),
        censored_rows=int(cut.sum()),
        class_rows=np.bincount(classes[known], minlength=3).tolist(),
        tau=tau_or_none(x, y, cut),
        tau_within_llm=None if llms is None else tau_within(x, y, llms, cut),
        pair_accuracy=pair_accuracy(x, classes),
        length_ratio=length_ratio(y, x, cut) if in_tokens else None,
        p90_coverage=None if covered is None else _mean(covered[~(cut & covered)]),
    )
    if in_tokens and len(errors := (x - y)[~cut]):
        sizes = np.abs(errors)
        found = replace(
            found, mae_tokens=_mean(sizes), median_error_tokens=float(np.median(sizes)), bias_tokens=_mean(errors)
        )
    if probabilities is not None and known.any():
        chances = np.asarray(probabilities, float).reshape(len(y), 3)
        labels = chances.argmax(axis=1) if labels is None else labels
        chances, truth = chances[known], classes[known]
        bands = [band for c in range(3) for band in calibration(chances[:, c], truth == c)]
        found = replace(
            found,
            log_loss=_mean(-np.log(np.maximum(chances[np.arange(len(truth)), truth], 1e-7))),
            calibration_error=sum(band.rows * abs(band.predicted - band.observed) for band in bands) / chances.size,
        )
    if labels is not None and known.any():
        cells = 3 * classes[known] + np.asarray(labels, np.intp)[known]
        confusion = np.bincount(cells, minlength=9).reshape(len(LABELS), -1)
        totals = confusion.sum(axis=1)
        found = replace(
            found,
            confusion=confusion.tolist(),
            accuracy=float(confusion.trace() / totals.sum()),
            balanced_accuracy=_mean(confusion.diagonal()[totals > 0] / totals[totals > 0]),
        )
    return found


def tau_interval(
    predicted: ArrayLike,
    actual: ArrayLike,
    groups: Keys | None = None,
    seed: int = 0,
    censored: ArrayLike | None = None,
) -> Interval:
    """A 95% bootstrap interval of `kendall_tau`. Rows of one group are drawn together."""
    x, y = np.asarray(predicted, float), np.asarray(actual, float)
    cut = _flags(censored, len(y))
    found = bootstrap(lambda rows: {"tau": tau_or_none(x[rows], y[rows], cut[rows])}, len(y), groups, seed)
    low, high = found["tau"] or (-1.0, 1.0)
    return max(low, -1.0), min(high, 1.0)


def bootstrap(
    statistics: Callable[[Ints], dict[str, float | None]],
    rows: int,
    groups: Keys | None = None,
    seed: int = 0,
    resamples: int = RESAMPLES,
) -> dict[str, Interval | None]:
    """95% percentile intervals of what `statistics(row numbers)` returns. None where the data can't support one."""
    whole = statistics(np.arange(rows))
    numbers: dict[Hashable, int] = {}
    codes = np.array([numbers.setdefault(g, len(numbers)) for g in (range(rows) if groups is None else groups)])
    if len(numbers) < 2:
        return dict.fromkeys(whole)
    drawn = min(len(numbers), max(50, len(numbers) * RESAMPLE_ROWS // rows))
    results = [statistics(picked) for picked in _resamples(codes, drawn, resamples, seed)]
    intervals: dict[str, Interval | None] = dict.fromkeys(whole)
    for name, value in whole.items():
        values = [found for result in results if (found := result[name]) is not None]
        if value is not None and len(values) >= resamples / 2:
            low, high = value + (np.percentile(values, [2.5, 97.5]) - value) * math.sqrt(drawn / len(numbers))
            intervals[name] = (float(low), float(high))
    return intervals


def _resamples(codes: Ints, drawn: int, count: int, seed: int) -> Iterator[Ints]:
    """Yield the row numbers of `count` resamples, each of `drawn` whole groups. `codes` is each row's group."""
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
