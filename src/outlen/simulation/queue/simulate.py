"""How much less would people wait? Replay traces through a queue under each policy."""

from dataclasses import dataclass, replace

import numpy as np

from outlen.common.classes import LABELS
from outlen.errors import OutlenError
from outlen.evaluation.metrics import Floats, Ints
from outlen.evaluation.predictions import Predictions
from outlen.scheduling.chains import Role
from outlen.scheduling.policy import ARRIVAL_ORDER, DEFAULT_AGEING, DEFAULT_MAX_QUEUE, SERVE_DEFAULTS, Policy
from outlen.simulation.queue.queueing import Timeline, run_queue
from outlen.simulation.queue.workload import TraceCosts, class_shares, draw_requests, find_costs, mean_service
from outlen.simulation.records import (
    AgeingResult,
    ArrivalKind,
    Estimate,
    Gains,
    PolicyResult,
    QueueSetup,
    QueueStats,
    Simulation,
    TimeStats,
    mean_over_seeds,
    ratio_over_seeds,
)

DEFAULT_LOAD = 0.8
AGEINGS = (0.0, 0.01, 0.03, 0.1, 0.3, 1.0)
KEEP_GAIN = 0.85
"""The recommended ageing is the strongest that keeps this share of the saving in mean wait."""
WORTHWHILE = 0.1
"""Ordering matters when the oracle takes at least this share off the mean latency."""


@dataclass(frozen=True, kw_only=True)
class Scenario:
    """Arrivals are Poisson, unless `burst`, `times` or `own_times` is set. docs/simulating.md has the defaults."""

    load: float | None = None
    burst: int | None = None
    times: Floats | None = None  # recorded arrivals in seconds; the requests are drawn from the traces
    own_times: bool = False  # each trace arrives at its own `time`
    mix: tuple[float, float, float] | None = None
    requests: int | None = None  # for each seed
    replicas: int = 1
    slots: int = 1  # for each replica
    policy: Policy = SERVE_DEFAULTS
    tokens_per_second: float | None = None
    ignore_timings: bool = False
    seeds: int | None = None
    seed: int = 0

    @property
    def total_slots(self) -> int:
        return self.replicas * self.slots


@dataclass(frozen=True)
class _Traffic:
    """One seed's requests. Every policy gets the same, so that their differences are not chance."""

    arrivals: Floats
    rows: Ints  # of the workload


_BySeed = dict[str, dict[str, Floats]]  # [class or "all"][statistic] -> a value for each seed that had such requests


def simulate(predictions: Predictions, scenario: Scenario, sweep_ageing: bool = True) -> Simulation:
    """Compare the policies on the same traffic. `sweep_ageing` also tries other rates of ageing, where they matter."""
    costs = find_costs(
        predictions, scenario.total_slots, scenario.tokens_per_second, scenario.ignore_timings, scenario.own_times
    )
    traffic, setup = _draw_traffic(costs, scenario)
    stats = {policy: _measure(costs, traffic, policy, scenario) for policy in costs.expected}
    policies = {policy: _policy_result(own, stats) for policy, own in stats.items()}

    separate = None
    if scenario.total_slots > 1:
        queues = scenario.replicas if scenario.replicas > 1 else scenario.slots
        each = replace(scenario, replicas=1, slots=scenario.total_slots // queues)
        separate = {policy: _average(_measure(costs, traffic, policy, each, queues)) for policy in stats}

    fcfs, oracle = policies["fcfs"], policies["oracle"]
    matters = fcfs.mean_latency_s - oracle.mean_latency_s >= WORTHWHILE * fcfs.mean_latency_s
    aged = []
    if sweep_ageing and matters and setup.load is not None and setup.load < 1:  # a burst ages all at once
        for ageing in sorted({*AGEINGS, scenario.policy.ageing}):
            tried = replace(scenario, policy=replace(scenario.policy, ageing=ageing))
            own = (
                stats["predicted"] if ageing == scenario.policy.ageing else _measure(costs, traffic, "predicted", tried)
            )
            aged.append(AgeingResult(**vars(_policy_result(own, stats)), ageing=ageing))
    return Simulation(
        **vars(predictions.subject),
        setup=setup,
        policies=policies,
        separate_queues=separate,
        ordering_matters=matters,
        ageing=aged,
        recommended_ageing=_recommend(aged),
        notes=[*predictions.notes, *_notes(predictions, costs, scenario, setup)],
    )


def _draw_traffic(costs: TraceCosts, scenario: Scenario) -> tuple[list[_Traffic], QueueSetup]:
    """Each seed's traffic, and the scenario with its defaults filled in."""
    shares = None if scenario.mix is None else class_shares(costs, scenario.mix)
    slots, service_s = scenario.total_slots, mean_service(costs, shares)
    count, seeds = _size(costs, scenario)
    rngs = np.random.default_rng(scenario.seed).spawn(seeds)
    kind: ArrivalKind
    if scenario.burst:
        kind, load = "burst", None
        traffic = [_Traffic(np.zeros(count), draw_requests(costs, count, shares, rng)) for rng in rngs]
    elif scenario.own_times:
        stamps = np.array([trace.timestamp for trace in costs.traces], float)
        rows = np.argsort(stamps, kind="stable")[: np.isfinite(stamps).sum()][: scenario.requests]
        arrivals, load = _at_load(stamps[rows], costs.service[rows].sum() / slots, scenario.load)
        kind, traffic = "traces", [_Traffic(arrivals, rows)]
    elif scenario.times is not None:
        times = np.sort(scenario.times)[:count]
        arrivals, load = _at_load(times, len(times) * service_s / slots, scenario.load)
        kind, traffic = "recorded", [_Traffic(arrivals, draw_requests(costs, len(times), shares, rng)) for rng in rngs]
    else:
        kind, load = "poisson", scenario.load or DEFAULT_LOAD
        gap = service_s / (slots * load)
        traffic = [
            _Traffic(rng.exponential(gap, count).cumsum(), draw_requests(costs, count, shares, rng)) for rng in rngs
        ]
    return traffic, QueueSetup(
        arrivals=kind,
        load=load,
        requests=len(traffic[0].rows),
        seeds=len(traffic),
        replicas=scenario.replicas,
        slots=scenario.slots,
        ageing=scenario.policy.ageing,
        max_overtake_s=scenario.policy.max_overtake_s,
        job_rows=sum(link.role is Role.job for link in costs.links),
        mix=None if shares is None else shares.tolist(),
        mean_service_s=service_s,
        measured_rows=costs.measured_rows,
        unmeasured_rows=len(costs.traces) - costs.measured_rows,
        measured_tokens_per_second=costs.measured_tokens_per_second,
        measured_concurrency=costs.measured_concurrency,
        overlapped=costs.measured_concurrency > 1,
        tokens_per_second=costs.tokens_per_second,
        prefill_tokens_per_second=costs.sharing.tokens_per_second if costs.sharing else None,
    )


def _size(costs: TraceCosts, scenario: Scenario) -> tuple[int, int]:
    """How many requests each seed has, and how many seeds there are."""
    # Each choice looks at every waiting request, and with a cache at its prompt, so such runs are shorter by default.
    if costs.sharing or (scenario.load or 0) >= 1 or (scenario.burst or 0) > 100:
        count, in_all = 2000, 6000
    else:
        count, in_all = 20_000, 100_000
    if scenario.burst:
        count = scenario.burst
    elif scenario.requests:
        count = scenario.requests
    elif scenario.times is not None:
        count = len(scenario.times)
    return count, scenario.seeds or min(max(in_all // count, 3), 200)


def _notes(predictions: Predictions, costs: TraceCosts, scenario: Scenario, setup: QueueSetup) -> list[str]:
    notes = []
    if scenario.burst and scenario.burst > DEFAULT_MAX_QUEUE + scenario.total_slots:
        notes.append(f"As in `serve`, {DEFAULT_MAX_QUEUE} requests wait at a time. The rest join as room is made.")
    if scenario.own_times:
        if undated := sum(trace.timestamp is None for trace in costs.traces):
            notes.append(f"Left out {undated:,} rows that have no arrival time.")
        if predictions.trained_traces:
            notes.append(
                "The rows that the model was trained on still arrive, so that the load is the real one. "
                "Each has the prediction of an unseen row of about its length."
            )
        if predictions.subject.left_out.failed:
            notes.append("Rows that failed or have no answer length do not arrive, so the real load may be higher.")
    if setup.load is not None and setup.load >= 1:
        notes.append(
            f"At load {setup.load:,.2f} work arrives faster than it can be done, so waits grow for as long as the run "
            "lasts. Add --replicas or --slots, or pass a --load under 1."
        )
    if scenario.tokens_per_second and not setup.unmeasured_rows:
        notes.append("Every trace has timings, so --tokens-per-second changes nothing. Add --ignore-timings to use it.")
    return notes


def _at_load(times: Floats, busy_s: float, load: float | None) -> tuple[Floats, float]:
    """Recorded times, stretched to the wanted load if there is one, and the load that they then make."""
    if len(times) < 2 or times[-1] == times[0]:
        raise OutlenError(
            "Recorded arrivals need at least two different times. Leave out --arrivals for Poisson arrivals, "
            "or use --burst N."
        )
    recorded = float(busy_s / (times[-1] - times[0]))
    if load is None:
        return times - times[0], recorded
    return (times - times[0]) * (recorded / load), load


def _serve(costs: TraceCosts, arrivals: Floats, rows: Ints, order: str, scenario: Scenario) -> Timeline:
    """Serve these rows in the order of that name."""
    return run_queue(
        arrivals,
        (costs.generation if costs.sharing else costs.service)[rows],
        costs.expected[order][rows],
        scenario.slots,
        ARRIVAL_ORDER if order == "fcfs" else scenario.policy,
        replicas=scenario.replicas,
        links=[costs.links[row] for row in rows],
        priorities=[costs.priorities[row] for row in rows],
        sharing=costs.sharing and costs.sharing.of(rows),
    )


def _measure(costs: TraceCosts, traffic: list[_Traffic], policy: str, scenario: Scenario, queues: int = 1) -> _BySeed:
    """Run each seed's traffic. Requests are dealt in turn to `queues` queues, each with the scenario's slots."""
    found: dict[str, list[dict[str, float]]] = {}
    for seed in traffic:
        wait, service = np.empty((2, len(seed.rows)))
        for first in range(min(queues, len(seed.rows))):
            dealt = slice(first, None, queues)
            served = _serve(costs, seed.arrivals[dealt], seed.rows[dealt], policy, scenario)
            wait[dealt], service[dealt] = served.wait, served.service
        found.setdefault("all", []).append(_statistics(wait, service))
        for index, label in enumerate(LABELS):
            in_class = costs.classes[seed.rows] == index
            if in_class.any():
                found.setdefault(label, []).append(_statistics(wait[in_class], service[in_class]))
    return {
        group: {name: np.array([seed[name] for seed in seeds]) for name in seeds[0]} for group, seeds in found.items()
    }


def _statistics(wait: Floats, service: Floats) -> dict[str, float]:
    """The fields of `TimeStats` for one seed."""
    times = np.stack([wait, wait + service])
    figures = [times.mean(axis=1), *np.percentile(times, [50, 95, 99, 100], axis=1)]
    found = {}
    for name, (of_wait, of_latency) in zip(("mean", "p50", "p95", "p99", "max"), figures, strict=True):
        found[f"{name}_wait_s"], found[f"{name}_latency_s"] = of_wait, of_latency
    return found


def _average(stats: _BySeed) -> QueueStats:
    def estimates(group: str) -> dict[str, Estimate]:
        return {name: mean_over_seeds(seeds, lowest=0.0) for name, seeds in stats[group].items()}

    classes = {label: TimeStats.of(estimates(label)) if label in stats else None for label in LABELS}
    return QueueStats.of(estimates("all"), classes=classes)


def _policy_result(own: _BySeed, stats: dict[str, _BySeed]) -> PolicyResult:
    """One policy's figures, with its gains over first come first served. `stats` has every policy's."""
    fcfs = stats["fcfs"]

    def change(group: str, statistic: str) -> Estimate:
        if group not in own:
            return None, None
        return ratio_over_seeds(own[group][statistic] - fcfs[group][statistic], fcfs[group][statistic])

    before, after, best = (policy["all"]["mean_wait_s"] for policy in (fcfs, own, stats["oracle"]))
    gains = {
        "share_of_oracle": ratio_over_seeds(before - after, before - best),
        "mean_wait_change": change("all", "mean_wait_s"),
        "short_p50_change": change("short", "p50_latency_s"),
        "long_mean_change": change("long", "mean_latency_s"),
        "long_p99_change": change("long", "p99_latency_s"),
    }
    return PolicyResult(**vars(_average(own)), gains=Gains.of(gains))


def _recommend(aged: list[AgeingResult]) -> float:
    """The strongest ageing that keeps `KEEP_GAIN` of what is saved without any."""
    savings = {row.ageing: -(row.gains.mean_wait_change or 0.0) for row in aged}
    if savings.get(0.0, 0.0) <= 0:
        return DEFAULT_AGEING
    kept = [ageing for ageing, saving in savings.items() if ageing and saving >= KEEP_GAIN * savings[0.0]]
    return float(max(kept, default=DEFAULT_AGEING))
