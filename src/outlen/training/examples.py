"""The training rows, arranged by prompt."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from outlen.evaluation.metrics import kendall_tau
from outlen.traces.record import Trace, prompt_key
from outlen.training.arrays import Flags, Floats, Ints
from outlen.training.split import folds, numbered


@dataclass(frozen=True)
class Examples:
    """One example is a distinct prompt with all its answers. Every array but `of_row` has an entry for each."""

    traces: Sequence[Trace]
    of_row: Ints
    prompts: list[str]
    weight: Floats
    fold: Ints
    scored: Flags  # False where a score would flatter: the base was trained on it, or its label is an estimate

    @property
    def fold_count(self) -> int:
        return int(self.fold.max()) + 1

    def splits(self) -> Iterator[tuple[Flags, Flags]]:
        """The examples to fit on and to predict, for each fold."""
        return ((self.fold != fold, self.fold == fold) for fold in range(self.fold_count))

    def mean(self, of_rows: Floats) -> Floats:
        return np.bincount(self.of_row, of_rows) / np.bincount(self.of_row)

    def tau(self, predicted: Floats, target: Floats) -> float:
        return kendall_tau(predicted[self.scored], target[self.scored])


def arrange(
    traces: Sequence[Trace], family: Ints, scored: Flags, source_weights: Mapping[str, float], seed: int
) -> Examples:
    of_row = numbered([prompt_key(trace.prompt) for trace in traces])
    first = np.unique(of_row, return_index=True)[1]
    answers = np.bincount(of_row, [max(1, len(trace.samples or ())) for trace in traces])
    # More answers make a quieter label, but they are still about one prompt.
    weight = answers / (0.3 + 0.7 * answers) * [source_weights.get(traces[row].source or "", 1.0) for row in first]
    prompts = [traces[row].prompt for row in first]
    return Examples(traces, of_row, prompts, weight, folds(family[first], scored[first], seed), scored[first])
