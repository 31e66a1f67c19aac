"""What `outlen simulate` finds, as means over seeds with their intervals. The fields are the keys of its JSON."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np

from outlen.common.display import number
from outlen.evaluation.metrics import Floats
from outlen.evaluation.predictions import Subject

Interval = list[float] | None
Estimate = tuple[float | None, Interval]
ArrivalKind = Literal["poisson", "burst", "recorded", "traces"]

# Student's t at 97.5% by degrees of freedom. It is near linear in 1/df, and SciPy is not in the base install.
_T = {math.inf: 1.960, 30: 2.042, 10: 2.228, 6: 2.447, 5: 2.571, 4: 2.776, 3: 3.182, 2: 4.303, 1: 12.706}


def mean_over_seeds(
    values: Sequence[float] | Floats, lowest: float = -math.inf, highest: float = math.inf
) -> tuple[float, Interval]:
    """The mean and its 95% interval, kept between `lowest` and `highest`. One seed gives no interval."""
    mean = float(np.mean(values))
    if len(values) < 2:
        return mean, None
    t = np.interp(1 / (len(values) - 1), [1 / df for df in _T], list(_T.values()))
    half = float(t * np.std(values, ddof=1) / math.sqrt(len(values)))
    return mean, [max(mean - half, lowest), min(mean + half, highest)]


def ratio_over_seeds(top: Floats, bottom: Floats) -> Estimate:
    """The ratio of two means, paired by seed, and its 95% interval. None unless the bottom is positive."""
    if not len(bottom) or bottom.mean() <= 1e-9:
        return None, None
    ratio = top.mean() / bottom.mean()
    return mean_over_seeds(ratio + (top - ratio * bottom) / bottom.mean())


@dataclass(frozen=True, kw_only=True)
class SeedMeans:
    """A record whose figures are means over seeds."""

    intervals: dict[str, Interval]  # 95%, by the name of the field

    @classmethod
    def of(cls, estimates: Mapping[str, Estimate], **other_fields: Any) -> Self:
        """Build the record from each field's mean and interval."""
        means = {name: mean for name, (mean, _) in estimates.items()}
        intervals = {name: interval for name, (_, interval) in estimates.items()}
        return cls(**means, **other_fields, intervals=intervals)

    def ranged(self, name: str, spec: str) -> str:
        """A field as text, with its interval if it has one: "58% (39 to 76)"."""
        text, interval = number(getattr(self, name), spec), self.intervals[name]
        if interval is None:
            return text
        low, high = (number(end, spec).rstrip("%") for end in interval)
        return text if low == high else f"{text} ({low} to {high})"


@dataclass(frozen=True, kw_only=True)
class TimeStats(SeedMeans):
    """A wait is time in the queue, and a latency runs from arrival to the last token."""

    mean_wait_s: float
    mean_latency_s: float
    p50_wait_s: float
    p50_latency_s: float
    p95_wait_s: float
    p95_latency_s: float
    p99_wait_s: float
    p99_latency_s: float
    max_wait_s: float
    max_latency_s: float


@dataclass(frozen=True, kw_only=True)
class QueueStats(TimeStats):
    classes: dict[str, TimeStats | None]  # by actual class; None if it had no requests


@dataclass(frozen=True, kw_only=True)
class Gains(SeedMeans):
    """Changes from first come first served, as fractions: -0.6 is 60% lower."""

    share_of_oracle: float | None
    mean_wait_change: float | None
    short_p50_change: float | None
    long_mean_change: float | None
    long_p99_change: float | None


@dataclass(frozen=True, kw_only=True)
class PolicyResult(QueueStats):
    gains: Gains


@dataclass(frozen=True, kw_only=True)
class AgeingResult(PolicyResult):
    ageing: float


@dataclass(frozen=True, kw_only=True)
class QueueSetup:
    arrivals: ArrivalKind
    load: float | None
    requests: int
    seeds: int
    replicas: int
    slots: int
    ageing: float
    max_overtake_s: float
    job_rows: int  # traces that are a job's requests, which go after people's
    mix: list[float] | None
    mean_service_s: float
    measured_rows: int  # whose own timings are used
    unmeasured_rows: int
    measured_tokens_per_second: float | None
    measured_concurrency: int  # how many requests typically ran at once when the traces were timed
    overlapped: bool  # whether that is more than one
    tokens_per_second: float  # for the unmeasured rows
    prefill_tokens_per_second: float | None  # None unless the prompt cache is modelled


@dataclass(frozen=True, kw_only=True)
class Simulation(Subject):
    setup: QueueSetup
    policies: dict[str, PolicyResult]
    separate_queues: dict[str, QueueStats] | None
    ordering_matters: bool
    ageing: list[AgeingResult]
    recommended_ageing: float
    notes: list[str]


@dataclass(frozen=True, kw_only=True)
class RuleResult(SeedMeans):
    """An admission rule's figures. `EngineStats` explains them."""

    efficiency: float
    tokens_per_step: float
    evictions_per_request: float
    wasted_share: float
    reread_per_token: float
    change_from_optimistic: float
    paced: bool


@dataclass(frozen=True, kw_only=True)
class KvSetup:
    kv_tokens: int
    max_tokens: int
    equal_prompt_tokens: int
    equal_output_tokens: int
    seeds: int


@dataclass(frozen=True, kw_only=True)
class KvSimulation(Subject):
    setup: KvSetup
    kv: dict[str, dict[str, RuleResult]]  # by workload, then by admission rule
    notes: list[str]
