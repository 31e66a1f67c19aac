"""Which traces belong together, and which are held out."""

from collections.abc import Hashable, Sequence

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from outlen.traces.record import Trace
from outlen.training.arrays import Flags, Ints

_FEWEST_HELD_OUT = 40  # rows, as long as that is no more than a fifth


def numbered(values: Sequence[Hashable]) -> Ints:
    """Equal values get equal numbers, counted from 0 in order of appearance."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(value, len(numbers)) for value in values], np.intp)


def families(traces: Sequence[Trace], keys: Sequence[int]) -> Ints:
    """A number for each trace, shared by those linked through a `group` or the same prompt, however indirectly."""
    prompts = numbered(keys)
    groups = numbered([trace.group or row for row, trace in enumerate(traces)]) + len(traces)
    links = coo_array((np.ones(len(traces), bool), (prompts, groups)), shape=(2 * len(traces),) * 2)
    return numbered(connected_components(links, directed=False)[1][prompts].tolist())


def hold_out(traces: Sequence[Trace], family: Ints, eligible: Flags, share: float, seed: int) -> tuple[Flags, str]:
    """The rows to score on, as whole families of eligible rows, and how they were chosen.

    Live traffic drifts, so its latest families are held out. A replay's times say nothing about its prompts.
    """
    sizes = np.bincount(family)
    order = np.random.default_rng(seed).permutation(len(sizes))
    times = np.array([np.nan if t.origin == "replay" else t.timestamp or np.nan for t in traces])
    by_time = bool(np.isfinite(times).mean() > 0.5 and np.nanmax(times) > np.nanmin(times))
    if by_time:
        begun = np.full(len(sizes), np.inf)
        np.minimum.at(begun, family, np.nan_to_num(times, nan=-np.inf))
        order = order[np.argsort(-begun[order], kind="stable")]

    rows = int(eligible.sum())
    wanted = max(share * rows, min(_FEWEST_HELD_OUT, rows / 5))
    barred = np.bincount(family, ~eligible) > 0
    held, taken = np.zeros(len(sizes), bool), 0
    for number in order:
        # One huge family would be most of the score, and be missed in training.
        if taken < wanted and not barred[number] and taken + sizes[number] <= 1.5 * wanted:
            held[number] = True
            taken += sizes[number]
    return held[family], "time" if by_time else "grouped"


def folds(family: Ints, scored: Flags, seed: int) -> Ints:
    """A cross-validation fold for each example. Families stay whole, and every fold gets scored examples."""
    count = 5 if len(family) < 20_000 else 3
    present, inverse = np.unique(family, return_inverse=True)
    shuffled = np.random.default_rng(seed).permutation(len(present))
    order = shuffled[np.argsort(-np.bincount(inverse, scored)[shuffled], kind="stable")]
    fold = np.empty(len(present), np.intp)
    fold[order] = np.arange(len(present)) % count
    return fold[inverse]
