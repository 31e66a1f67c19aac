"""Whether a model is better than chance, than prompt length or than another model.

`judge_gain` is the rule. `evaluate`, `train`, `zoo rank`, `zoo promote` and `refresh` all decide by it, each with its
own margin. Rivals are scored on the same resamples, so luck that they share cancels out.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from outlen.evaluation.metrics import RESAMPLES, Interval, Ints, Metrics, bootstrap
from outlen.evaluation.predictions import Predictions
from outlen.traces.grouping import MIN_FAMILIES, families

TAU_GAIN = 0.02
"""A smaller lead in tau is not worth telling a user about."""
_TAUS = ("tau", "tau_within_llm")
_ORDERING = (*_TAUS, "pair_accuracy")
_OTHERS = ("mae_tokens", "median_error_tokens", "bias_tokens", "balanced_accuracy", "p90_coverage", "length_ratio")

Change = Literal["better", "same", "worse"]
Intervals = dict[str, Interval | None]
"""95% intervals, by the name of the field. None where the rows can't support one."""


@dataclass(frozen=True, kw_only=True)
class Scorecard(Metrics):
    """A model's metrics, with its gains over prompt length."""

    tau_gain: float | None
    tau_within_llm_gain: float | None
    intervals: Intervals


@dataclass(frozen=True)
class Baseline:
    """What ordering by the prompt's length scores."""

    tau: float | None
    tau_within_llm: float | None
    pair_accuracy: float | None
    intervals: Intervals


@dataclass(frozen=True)
class Difference:
    """One model's figures minus another's, on the same rows."""

    tau: float
    tau_within_llm: float | None
    mae_tokens: float | None
    level_error: float | None  # how far the log of actual over expected tokens is from 0
    intervals: Intervals


@dataclass(frozen=True)
class Comparison:
    """Another model, on the rows of an evaluation."""

    model: str
    variant: str
    metrics: Metrics
    difference: Difference  # the evaluated model minus this one
    better: bool | None  # whether the evaluated model orders the rows better; None if that may be chance
    line: str


def judge_gain(gain: float, margin: float = 0.0, interval: Interval | None = None) -> Change:
    """Say whether a gain in some score counts. It must exceed `margin`, and its `interval` must exclude 0.

    Without an interval, the gain is taken as exact.
    """
    low, high = interval or (gain, gain)
    if gain > margin and low > 0:
        return "better"
    if gain < -margin and high < 0:
        return "worse"
    return "same"


def deciding_tau(metrics: Metrics | Difference) -> tuple[str, str]:
    """The name of the tau to judge by, and the words that a sentence adds for it.

    A model is told each row's LLM and prompt length is not, so a mixture of LLMs is judged within each.
    """
    if metrics.tau_within_llm is None:
        return "tau", ""
    return "tau_within_llm", " within each LLM"


def estimate(
    predictions: Predictions, rows: Ints, family: Ints, seed: int = 0, resamples: int = RESAMPLES
) -> tuple[Scorecard, Baseline]:
    """Score the model and prompt length on `rows`, with intervals. `family` covers every row of `predictions`."""

    def statistics(drawn: Ints) -> dict[str, float | None]:
        own = predictions.metrics(rows[drawn], probabilities=False)
        length = predictions.prompt_length_metrics(rows[drawn])
        found = {name: getattr(own, name) for name in (*_ORDERING, *_OTHERS)} | _gains(own, length)
        return found | {f"baseline_{name}": getattr(length, name) for name in _ORDERING}

    intervals = bootstrap(statistics, len(rows), family[rows], seed, resamples)
    own, length = predictions.metrics(rows), predictions.prompt_length_metrics(rows)
    theirs = {name: intervals.pop(f"baseline_{name}") for name in _ORDERING}
    baseline = Baseline(length.tau, length.tau_within_llm, length.pair_accuracy, theirs)
    return Scorecard(**vars(own), **_gains(own, length), intervals=intervals), baseline


def _gains(own: Metrics, length: Metrics) -> dict[str, Any]:
    """The model's lead over prompt length. A baseline with no order to offer is as good as a coin."""
    return {f"{name}_gain": _minus(getattr(own, name), getattr(length, name) or 0.0) for name in _TAUS}


def _minus(ours: float | None, theirs: float | None) -> float | None:
    if ours is None or theirs is None:
        return None
    return ours - theirs


def difference(first: Predictions, second: Predictions, seed: int = 0, resamples: int = RESAMPLES) -> Difference:
    """The figures of `first` minus those of `second`. Both must come from one call of `predict_alike`."""

    def statistics(rows: Ints) -> dict[str, float | None]:
        ours, theirs = (_figures(one.metrics(rows, probabilities=False)) for one in (first, second))
        return {name: _minus(ours[name], theirs[name]) for name in ours}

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
    """Say whether `first` orders the rows better than `other`, beyond sampling error."""
    found = difference(first, other, seed, resamples)
    name, within = deciding_tau(found)
    gain, interval = getattr(found, name), found.intervals[name]
    if interval:
        change, spread = judge_gain(gain, interval=interval), f"({interval[0]:+.3f} to {interval[1]:+.3f})"
    else:
        change, spread = "same", "on too few independent prompts for an interval"
    opening = {
        "better": "Orders better than",
        "worse": "Orders worse than",
        "same": "No clear difference in order from",
    }
    rival = other.subject
    line = f"{opening[change]} {rival.model} ({rival.variant}): tau{within} differs by {gain:+.3f} {spread}."
    better = None if change == "same" else change == "better"
    return Comparison(rival.model, rival.variant, other.metrics(), found, better, line)
