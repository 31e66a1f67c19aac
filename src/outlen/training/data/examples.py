"""The training rows, arranged by request."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import msgspec
import numpy as np

from outlen.evaluation.metrics import Flags, Floats, Ints, kendall_tau
from outlen.model import feature_sets
from outlen.protocols.requests.llm_names import never_thinks
from outlen.protocols.requests.shape import Shape
from outlen.traces.grouping import request_key
from outlen.traces.record import Trace
from outlen.training.data.split import folds, numbered, source_folds
from outlen.training.recipes.augmentation import AUGMENTED, augment
from outlen.training.settings import TrainOptions
from outlen.zoo.manifest import Scales

_OUT_OF_CONTEXT = 0.01  # the weight of a prompt whose answer depended on things that a variant does not read


@dataclass(frozen=True)
class Examples:
    """One example is a distinct request with all its answers. Every array but `of_row` has an entry for each."""

    traces: Sequence[Trace]
    of_row: Ints
    requests: list[Shape]  # each asks for thinking if its LLM would think unasked
    family: Ints  # always the real conversation, however the folds are made: word weights are counted by it
    weight: Floats
    fold: Ints
    scored: Flags  # False where a score would flatter: the base was trained on it, or its label is an estimate
    calibrated: Flags  # the scored ones and the augmented ones, which alone may show the shortest and longest answers
    for_trees: Flags  # those, and the altered copies of scored ones: see `tree_weight`
    outdated: Flags  # replayed under a setting that a later replay changed
    source: Ints | None = None  # if folds leave whole sources out; tau is then the mean within them

    @property
    def by_source(self) -> bool:
        return self.source is not None

    @property
    def fold_count(self) -> int:
        return int(self.fold.max()) + 1

    @property
    def margin(self) -> float:
        """The gain in tau below which a difference is as likely to be chance, so the safer choice stays."""
        return float(0.15 / np.sqrt(self.scored.sum()))

    @property
    def tree_weight(self) -> Floats:
        """Each example's weight for the trees.

        Trees that are meant for other traffic must not learn a few heavy conversations by heart. Nor do they get
        estimated lengths, which follow the words so closely that the trees would overrate words.
        """
        return np.minimum(self.weight, 1) * self.for_trees if self.by_source else self.weight

    def splits(self) -> Iterator[tuple[Flags, Flags]]:
        """The examples to fit on and to predict, for each fold."""
        return ((self.fold != fold, self.fold == fold) for fold in range(self.fold_count))

    def mean(self, of_rows: Floats) -> Floats:
        """Each example's mean of a value that is given for each row."""
        return np.bincount(self.of_row, of_rows) / np.bincount(self.of_row)

    def tau(self, predicted: Floats, target: Floats) -> float:
        """Kendall's tau on the scored examples, or its mean within sources if folds leave whole sources out."""
        if self.source is None:
            return kendall_tau(predicted[self.scored], target[self.scored])
        # The made-up requests count as one more source, or nothing would be chosen for what only they show.
        parts = [self.calibrated & (self.source == source) for source in np.unique(self.source[self.calibrated])]
        taus = [kendall_tau(predicted[part], target[part]) for part in parts]
        # A large source is measured better, but is still only one kind of traffic.
        return float(np.average(taus, weights=np.sqrt([self.weight[part].sum() for part in parts])))

    def source_levels(self, residual: Floats) -> Floats:
        """The part of an out-of-fold residual that only says that the example's whole source was left out.

        The final model has seen every source. Trees or a calibration that made up for this part would do it twice.
        """
        if self.source is None:
            return np.zeros(len(residual))
        weight = self.weight * self.scored
        levels = np.bincount(self.source, weight * residual) / (np.bincount(self.source, weight) + 1e-9)
        usual = np.average(residual, weights=self.weight)
        return np.asarray(np.where(np.bincount(self.source, weight) > 0, levels - usual, 0)[self.source])

    def for_prompts(self) -> "Examples":
        """The examples, reweighted for a variant that reads only the prompt.

        On a user's own traffic, a prompt's usual context is worth learning. On other traffic it would mislead, and so
        would an earlier replay's setting.
        """
        current = ~self.outdated
        examples = replace(
            self, weight=self.weight * current, scored=self.scored & current, calibrated=self.calibrated & current
        )
        if not self.by_source:
            return examples
        context = [bool(r.system or r.tools or r.previous_answer_chars or any(_options(r))) for r in self.requests]
        return replace(examples, weight=examples.weight * np.where(context, _OUT_OF_CONTEXT, 1))


def arrange(
    traces: Sequence[Trace],
    family: Ints,
    scored: Flags,
    settings: TrainOptions,
    stretch: Ints | None = None,
    outdated: Flags | None = None,
    habits: Scales | None = None,
) -> Examples:
    """Merge rows into examples, and deal them into folds: by family, or by `stretch` of time if that is given.

    `habits` tells which LLMs think unasked.
    """
    if outdated is None:
        outdated = np.zeros(len(traces), bool)
    # An augmented row joins the family and stretch of a real one, and is never scored itself.
    augmented = augment(traces, settings)
    original = np.array([*range(len(traces)), *(row for row, _ in augmented)], np.intp)
    is_real = np.arange(len(original)) < len(traces)
    traces = [*traces, *(trace for _, trace in augmented)]
    family, original_scored = family[original], scored[original]
    scored, outdated = original_scored & is_real, outdated[original] & is_real

    requests = [_as_fed(trace, habits or Scales(), settings) for trace in traces]
    of_row = numbered([(request_key(one), one.max_tokens, *_options(one)) for one in requests])
    block = family
    if stretch is not None:
        block = stretch[original]
        # A family joins all who sent the same request, so a button that many people press would count as one.
        family = numbered([trace.group or number for trace, number in zip(traces, family.tolist(), strict=True)])
        of_row = numbered(list(zip(of_row.tolist(), block.tolist(), strict=True)))

    first = np.unique(of_row, return_index=True)[1]  # each example's first row, which stands for it
    sources = [traces[row].source or "" for row in first]
    if settings.leave_sources_out:
        fold, source = source_folds(block[first], scored[first], sources), numbered(sources)
    else:
        fold, source = folds(block[first], scored[first], settings.seed), None
    calibrated = scored[first] | np.array([name == AUGMENTED for name in sources])
    return Examples(
        traces=traces,
        of_row=of_row,
        requests=[requests[row] for row in first],
        family=family[first],
        weight=_answer_weights(traces, of_row) * [settings.source_weights.get(name, 1.0) for name in sources],
        fold=fold,
        scored=scored[first],
        calibrated=calibrated,
        for_trees=calibrated | original_scored[first],
        outdated=np.bincount(of_row, ~outdated) == 0,
        source=source,
    )


def _as_fed(trace: Trace, habits: Scales, settings: TrainOptions) -> Trace:
    """The trace with what `Model.predict` works out before it feeds a graph: its kind, and whether the LLM thinks."""
    if trace.wants_thinking is None and habits.thinks(trace.llm, None) and not never_thinks(trace.llm or ""):
        trace = msgspec.structs.replace(trace, thinking=True, thinking_asked="on")
    if trace.source in settings.atypical_sources:  # a benchmark runs an LLM at one effort, which its scale then holds
        trace = msgspec.structs.replace(trace, thinking_effort=None)
    return feature_sets.with_kind(trace)


def _options(request: Shape) -> list[int]:
    """The counts that are settings of a request, and not sizes."""
    return feature_sets.counts(request)[feature_sets.COUNTS.index("must_call_tool") :]


def _answer_weights(traces: Sequence[Trace], of_row: Ints) -> Floats:
    """Each example's weight by its number of answers: 1 for one, levelling off near 1.4.

    More answers make a quieter label, but they are still about one request.
    """
    answers = np.bincount(of_row, [max(1, len(trace.samples or ())) for trace in traces])
    return answers / (0.3 + 0.7 * answers)
