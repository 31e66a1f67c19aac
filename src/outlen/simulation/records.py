"""What `outlen simulate` finds. The fields are the keys of its JSON."""

from dataclasses import dataclass
from typing import Literal

from outlen.evaluation.predictions import Subject

Interval = list[float] | None


@dataclass(frozen=True, kw_only=True)
class Estimates:
    """Means over seeds."""

    intervals: dict[str, Interval]  # 95%, by the name of the field


@dataclass(frozen=True, kw_only=True)
class Times(Estimates):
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
class Summary(Times):
    classes: dict[str, Times | None]  # by actual class; None if it had no requests


@dataclass(frozen=True, kw_only=True)
class Gains(Estimates):
    """Changes from first come first served, as fractions: -0.6 is 60% lower."""

    share_of_oracle: float | None
    mean_wait_change: float | None
    short_p50_change: float | None
    long_mean_change: float | None
    long_p99_change: float | None


@dataclass(frozen=True, kw_only=True)
class Outcome(Summary):
    gains: Gains


@dataclass(frozen=True, kw_only=True)
class AgedOutcome(Outcome):
    ageing: float


@dataclass(frozen=True, kw_only=True)
class Setup:
    arrivals: Literal["poisson", "burst", "recorded", "traces"]
    load: float | None
    requests: int
    seeds: int
    replicas: int
    slots: int
    ageing: float
    max_overtake_s: float
    clients: int
    mix: list[float] | None
    mean_service_s: float
    measured_rows: int
    measured_tokens_per_second: float | None
    overlapped: bool
    tokens_per_second: float
    prefill_tokens_per_second: float | None  # None unless the prompt cache is modelled


@dataclass(frozen=True, kw_only=True)
class Simulation(Subject):
    setup: Setup
    policies: dict[str, Outcome]
    separate_queues: dict[str, Summary] | None
    ordering_matters: bool
    ageing: list[AgedOutcome]
    recommended_ageing: float
    notes: list[str]


@dataclass(frozen=True, kw_only=True)
class RuleOutcome(Estimates):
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
    kv: dict[str, dict[str, RuleOutcome]]  # by workload, then by admission rule
    notes: list[str]
