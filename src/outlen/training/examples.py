"""The training rows, arranged by prompt."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from outlen.evaluation.metrics import kendall_tau
from outlen.traces.record import Trace, prompt_key
from outlen.training.arrays import Flags, Floats, Ints
from outlen.training.augmentation import limited, wrapped
from outlen.training.settings import TrainOptions
from outlen.training.split import folds, numbered, source_folds


@dataclass(frozen=True)
class Examples:
    """One example is a distinct prompt with all its answers. Every array but `of_row` has an entry for each."""

    traces: Sequence[Trace]
    of_row: Ints
    prompts: list[str]
    family: Ints
    weight: Floats
    fold: Ints
    scored: Flags  # False where a score would flatter: the base was trained on it, or its label is an estimate
    atypical: Flags  # of a source that says little about how verbose an LLM usually is
    by_source: bool = False  # each fold is a source, and tau is the mean within them

    @property
    def fold_count(self) -> int:
        return int(self.fold.max()) + 1

    def splits(self) -> Iterator[tuple[Flags, Flags]]:
        """The examples to fit on and to predict, for each fold."""
        return ((self.fold != fold, self.fold == fold) for fold in range(self.fold_count))

    def mean(self, of_rows: Floats) -> Floats:
        return np.bincount(self.of_row, of_rows) / np.bincount(self.of_row)

    def tau(self, predicted: Floats, target: Floats) -> float:
        if self.by_source:
            parts = [held & self.scored for _, held in self.splits()]
            taus = [kendall_tau(predicted[part], target[part]) for part in parts]
            return float(np.average(taus, weights=[self.weight[part].sum() for part in parts]))
        return kendall_tau(predicted[self.scored], target[self.scored])


def arrange(traces: Sequence[Trace], family: Ints, scored: Flags, settings: TrainOptions) -> Examples:
    asked = ((wrapped, settings.wrapped_prompts), (limited, settings.limited_prompts))
    copies = [pair for make, count in asked if count for pair in make(traces, count, settings.seed).items()]
    traces = [*traces, *(copy for _, copy in copies)]
    family = np.append(family, family[[row for row, _ in copies]])
    scored = np.append(scored, np.zeros(len(copies), bool))

    of_row = numbered([prompt_key(trace.prompt) for trace in traces])
    first = np.unique(of_row, return_index=True)[1]
    family, scored, sources = family[first], scored[first], [traces[row].source or "" for row in first]
    answers = np.bincount(of_row, [max(1, len(trace.samples or ())) for trace in traces])
    # More answers make a quieter label, but they are still about one prompt.
    weight = answers / (0.3 + 0.7 * answers) * [settings.source_weights.get(source, 1.0) for source in sources]
    fold = source_folds(family, scored, sources) if settings.leave_sources_out else folds(family, scored, settings.seed)
    prompts = [traces[row].prompt for row in first]
    atypical = np.array([source in settings.atypical_sources for source in sources], bool)
    return Examples(traces, of_row, prompts, family, weight, fold, scored, atypical, settings.leave_sources_out)
