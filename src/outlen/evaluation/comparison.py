"""Two models on the same rows. Both are scored on each resample, so luck that they share cancels out."""

import math

import numpy as np

from outlen.evaluation.metrics import RESAMPLES, Ints, Metrics, bootstrap
from outlen.evaluation.predictions import Predictions
from outlen.evaluation.records import Comparison, Difference
from outlen.traces.grouping import MIN_FAMILIES, families


def difference(first: Predictions, second: Predictions, seed: int = 0, resamples: int = RESAMPLES) -> Difference:
    """`first` minus `second`, which come from one call of `predict_alike`."""

    def statistics(rows: Ints) -> dict[str, float | None]:
        ours, theirs = (_figures(one.metrics(rows, probabilities=False)) for one in (first, second))
        return {name: None if a is None or (b := theirs[name]) is None else a - b for name, a in ours.items()}

    found, family = statistics(np.arange(len(first.traces))), families(first.traces)
    # A handful of families can agree by chance, and would give a narrow interval.
    enough = max(family) + 1 >= MIN_FAMILIES
    intervals = bootstrap(statistics, len(family), family, seed, resamples) if enough else dict.fromkeys(found)
    return Difference(
        found["tau"] or 0.0, found["tau_within_llm"], found["mae_tokens"], found["level_error"], intervals
    )


def _figures(metrics: Metrics) -> dict[str, float | None]:
    return {
        "tau": metrics.tau or 0.0,  # a model that predicts the same for all is a coin
        "tau_within_llm": metrics.tau_within_llm,
        "mae_tokens": metrics.mae_tokens,
        "level_error": abs(math.log(metrics.length_ratio)) if metrics.length_ratio else None,
    }


def compare(first: Predictions, other: Predictions, seed: int = 0, resamples: int = RESAMPLES) -> Comparison:
    found = difference(first, other, seed, resamples)
    name = "tau" if found.tau_within_llm is None else "tau_within_llm"
    ends, rival = found.intervals[name], f"{other.subject.model} ({other.subject.variant})"
    better = None if not ends or ends[0] <= 0 <= ends[1] else ends[0] > 0
    opening = {True: "Orders better than", False: "Orders worse than", None: "No clear difference in order from"}
    line = (
        f"{opening[better]} {rival}: tau{' within each LLM' * (name != 'tau')} differs by {getattr(found, name):+.3f} "
        + (f"({ends[0]:+.3f} to {ends[1]:+.3f})." if ends else "on too few independent prompts for an interval.")
    )
    return Comparison(other.subject.model, other.subject.variant, other.metrics(), found, better, line)
