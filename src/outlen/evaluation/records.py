"""The parts of an evaluation. Their fields are the keys of `outlen evaluate --json`."""

from dataclasses import dataclass

from outlen.evaluation.metrics import Interval, Metrics

Intervals = dict[str, Interval | None]
"""95% intervals, by the name of the field. None where the rows can't support one."""


@dataclass(frozen=True, kw_only=True)
class Estimates(Metrics):
    """A model's metrics, with its gains over prompt length."""

    tau_gain: float | None
    tau_within_llm_gain: float | None
    intervals: Intervals


@dataclass(frozen=True)
class Baseline:
    tau: float | None
    tau_within_llm: float | None
    pair_accuracy: float | None
    intervals: Intervals


@dataclass(frozen=True, kw_only=True)
class Part(Metrics):
    """The rows of one LLM, source or kind."""

    name: str | None
    mean_tokens: float
    prompt_length_tau: float | None


@dataclass(frozen=True)
class Breakdown:
    values: int
    parts: list[Part]  # largest first
    unscored_rows: int  # of values with too few rows
    within_tau: float | None
    within_prompt_length_tau: float | None


@dataclass(frozen=True)
class Recent:
    """The newest traces, from a moment at which the predictions got worse."""

    since: str
    metrics: Estimates
    before: Estimates
    changes: list[str]


@dataclass(frozen=True)
class Verdict:
    """Each answer is None when the traces can't tell."""

    better_than_prompt_length: bool | None
    drifted: bool | None
    retrain: bool | None
    lines: list[str]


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
