"""Which traces are held out, and which go in each fold."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from outlen.errors import OutlenError
from outlen.evaluation.metrics import Flags, Ints
from outlen.traces.grouping import MIN_FAMILIES, MIN_FINISHED, Census, Sufficiency, families, request_key
from outlen.traces.record import Trace
from outlen.training.settings import SplitPolicy, TrainOptions

_FOLDS = 5
_FEWEST_HELD_OUT = 40  # rows, as long as that is no more than a fifth
_STRETCHES = 30
_FEWEST_TO_STRETCH = 100  # rows


@dataclass(frozen=True)
class Split:
    """The usable rows, and what each is used for. Every array has an entry for each row."""

    rows: Sequence[Trace]
    block: Ints  # rows with the same number stay on one side: a family, or a stretch of time
    measured: Flags  # False where the length is only an estimate
    scored: Flags  # the measured rows that the base was not trained on
    held: Flags  # not learned from
    kind: str  # "grouped" or "time"

    @property
    def tested(self) -> Flags:
        return self.held & self.scored

    def where(self, flags: Flags) -> list[Trace]:
        return list(compress(self.rows, flags))


def split_rows(rows: Sequence[Trace], block: Ints, measured: Flags, scored: Flags, settings: TrainOptions) -> Split:
    """Hold out the share of the scored rows that `settings` asks for."""
    if not settings.held_out:
        return Split(rows, block, measured, scored, np.zeros(len(rows), bool), "grouped")
    held, kind = hold_out(rows, block, scored, settings.held_out, settings.seed)
    return Split(rows, block, measured, scored, held, kind)


def numbered(values: Sequence[Hashable]) -> Ints:
    """Equal values get equal numbers, counted from 0 in order of appearance."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(value, len(numbers)) for value in values], np.intp)


def stretches(traces: Sequence[Trace], policy: SplitPolicy) -> Ints | None:
    """Each trace's stretch of time, if splits should keep those whole. None if they should keep families whole.

    Under the "time" policy, repetitive traffic is cut into stretches. A split by family would refuse one long
    conversation, and learn nothing of a request that comes all day, though what follows is more of the same.
    """
    if policy != "time" or len(traces) < _FEWEST_TO_STRETCH:
        return None
    stretch = np.arange(len(traces)) * _STRETCHES // len(traces)
    keys = [request_key(trace) for trace in traces]
    recurring = len(set(zip(stretch.tolist(), keys, strict=True))) >= 3 * len(set(keys))
    return stretch if recurring or len(set(families(traces))) < 3 * MIN_FAMILIES else None


def sufficiency(traces: Sequence[Trace], policy: SplitPolicy) -> Sufficiency:
    """Whether these usable traces are enough to train on. In a split by time, a repeated request counts each time."""
    finished = sum(bool(trace.output_tokens) and not trace.censored for trace in traces)
    if finished >= MIN_FINISHED and stretches(traces, policy) is not None:
        return Sufficiency(len(traces), len(traces), None)
    return Census(traces).sufficiency()


def hold_out(traces: Sequence[Trace], family: Ints, eligible: Flags, share: float, seed: int) -> tuple[Flags, str]:
    """The rows not to learn from, as whole families with about `share` of the eligible rows, and how they were chosen.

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
    sizes = np.bincount(family, eligible)
    held, taken = np.zeros(len(sizes), bool), 0
    families_left = np.count_nonzero(sizes) // 3
    for number in order:
        if not families_left or taken >= wanted:
            break
        # One huge family would be most of the score, and be missed in training.
        if 0 < sizes[number] <= 1.5 * wanted - taken:
            held[number] = True
            taken += sizes[number]
            families_left -= 1
    return held[family], "time" if by_time else "grouped"


def folds(family: Ints, scored: Flags, seed: int) -> Ints:
    """A cross-validation fold for each example. Families stay whole, and every fold gets scored examples."""
    count = _FOLDS if len(family) < 20_000 else 3
    present, inverse = np.unique(family, return_inverse=True)
    shuffled = np.random.default_rng(seed).permutation(len(present))
    order = shuffled[np.argsort(-np.bincount(inverse, scored)[shuffled], kind="stable")]
    fold = np.empty(len(present), np.intp)
    fold[order] = np.arange(len(present)) % count
    return fold[inverse]


def source_folds(family: Ints, scored: Flags, sources: Sequence[str]) -> Ints:
    """Folds of whole sources, dealt out in the order of their names. So are the families with no scored example."""
    source = np.unique(list(compress(sources, scored)), return_inverse=True)[1] % _FOLDS
    if source.max() == 0:
        raise OutlenError("leave_sources_out needs traces of at least two sources. Set `source`, or drop the setting.")
    fold = np.arange(family.max() + 1) % (source.max() + 1)
    fold[family[scored]] = source
    return numbered(fold[family].tolist())
