"""How much less would people wait? Replay traces through a queue under each policy."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from outlen.common.classes import LABELS
from outlen.errors import OutlenError
from outlen.evaluation.metrics import Floats, Ints
from outlen.evaluation.predictions import Predictions
from outlen.scheduling.policy import DEFAULT_AGEING
from outlen.simulation.queueing import mean_over_seeds, ratio_over_seeds, separate_waits, waits
from outlen.simulation.workload import Workload, build_workload, class_weights, draw_requests, mean_service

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
    ageing: float = 0.0
    tokens_per_second: float | None = None
    ignore_timings: bool = False
    seeds: int | None = None
    seed: int = 0


@dataclass(frozen=True)
class _Run:
    arrivals: Floats
    rows: Ints


_Stats = dict[str, dict[str, Floats]]  # [class or "all"][statistic] -> a value for each seed that had such requests


def simulate(predictions: Predictions, scenario: Scenario, sweep_ageing: bool = True) -> dict[str, Any]:
    """The result of `outlen simulate --json`."""
    work = build_workload(predictions, scenario.tokens_per_second, scenario.ignore_timings)
    runs, setup, notes = _plan(predictions, work, scenario)
    servers = scenario.replicas * scenario.slots

    def shared(policy: str, ageing: float) -> _Stats:
        return _measure(work, runs, policy, partial(waits, slots=servers, ageing=ageing))

    stats = {policy: shared(policy, scenario.ageing) for policy in work.beliefs}
    result: dict[str, Any] = {
        **predictions.about,
        "setup": setup,
        "policies": {policy: _summary(stats[policy]) | _gains(stats[policy], stats) for policy in stats},
        "separate_queues": None,
        "ageing": [],
        "notes": [*predictions.notes, *notes],
    }
    if servers > 1:
        queues = scenario.replicas if scenario.replicas > 1 else scenario.slots
        dealt = partial(separate_waits, queues=queues, slots=servers // queues, ageing=scenario.ageing)
        result["separate_queues"] = {policy: _summary(_measure(work, runs, policy, dealt)) for policy in stats}
    fcfs, oracle = result["policies"]["fcfs"], result["policies"]["oracle"]
    result["ordering_matters"] = fcfs["mean_wait_s"] - oracle["mean_wait_s"] >= WORTHWHILE * fcfs["mean_latency_s"]
    if sweep_ageing and result["ordering_matters"] and not scenario.burst:  # a burst ages all at once
        for ageing in sorted({*AGEINGS, scenario.ageing}):
            aged = stats["predicted"] if ageing == scenario.ageing else shared("predicted", ageing)
            result["ageing"].append({"ageing": ageing, **_summary(aged), **_gains(aged, stats)})
    result["recommended_ageing"] = _recommend(result)
    return result


def _plan(predictions: Predictions, work: Workload, scenario: Scenario) -> tuple[list[_Run], dict[str, Any], list[str]]:
    """The same requests and arrivals are used for every policy, so that their differences are not luck."""
    shares = None if scenario.mix is None else class_weights(work, scenario.mix)
    servers, service_s = scenario.replicas * scenario.slots, mean_service(work, shares)
    count = scenario.burst or scenario.requests or (20_000 if scenario.times is None else len(scenario.times))
    rngs = np.random.default_rng(scenario.seed).spawn(scenario.seeds or min(max(200_000 // count, 3), 200))
    load, notes = scenario.load, []
    if scenario.burst:
        kind, load = "burst", None
        runs = [_Run(np.zeros(scenario.burst), draw_requests(work, scenario.burst, shares, rng)) for rng in rngs]
    elif scenario.own_times:
        stamps = np.array([trace.timestamp for trace in predictions.traces], float)
        timed = int(np.isfinite(stamps).sum())
        if timed < len(stamps):
            notes.append(f"Left out {len(stamps) - timed:,} rows that have no arrival time.")
        if any(predictions.about["left_out"].values()):
            notes.append("The rows that were left out do not arrive, so the load is lower than it really was.")
        rows = np.argsort(stamps, kind="stable")[:timed][: scenario.requests]
        arrivals, load = _at_load(stamps[rows], work.service[rows].sum() / servers, load)
        kind, runs = "traces", [_Run(arrivals, rows)]
    elif scenario.times is not None:
        times = np.sort(scenario.times)[: scenario.requests]
        arrivals, load = _at_load(times, len(times) * service_s / servers, load)
        kind, runs = "recorded", [_Run(arrivals, draw_requests(work, len(times), shares, rng)) for rng in rngs]
    else:
        kind, load = "poisson", load or DEFAULT_LOAD
        gap = service_s / (servers * load)
        runs = [_Run(rng.exponential(gap, count).cumsum(), draw_requests(work, count, shares, rng)) for rng in rngs]
    if load is not None and load >= 1:
        notes.append(
            f"At load {load:,.2f} work arrives faster than it can be done, so waits grow for as long as the run lasts. "
            "Add --replicas or --slots, or pass a --load under 1."
        )
    if scenario.tokens_per_second and work.measured_rows == len(work.service):
        notes.append("Every trace has timings, so --tokens-per-second changes nothing. Add --ignore-timings to use it.")
    setup = {
        "arrivals": kind,
        "load": load,
        "requests": len(runs[0].rows),
        "seeds": len(runs),
        "replicas": scenario.replicas,
        "slots": scenario.slots,
        "ageing": scenario.ageing,
        "mix": None if shares is None else shares.tolist(),
        "mean_service_s": service_s,
        "measured_rows": work.measured_rows,
        "measured_tokens_per_second": work.measured_tokens_per_second,
        "overlapped": work.overlapped,
        "tokens_per_second": work.tokens_per_second,
    }
    return runs, setup, notes


def _at_load(times: Floats, busy_s: float, load: float | None) -> tuple[Floats, float]:
    """Recorded times, stretched to the wanted load if there is one, and the load that they then make."""
    if len(times) < 2 or times[-1] == times[0]:
        raise OutlenError(
            "Recorded arrivals need at least two different times. Leave out --arrivals for Poisson arrivals, "
            "or use --burst N."
        )
    recorded = float(busy_s / (times[-1] - times[0]))
    return (times - times[0]) * (recorded / (load or recorded)), load or recorded


def _measure(
    work: Workload, runs: list[_Run], policy: str, queue: Callable[[Floats, Floats, Floats], Floats]
) -> _Stats:
    found: dict[str, list[list[float]]] = {}
    for run in runs:
        service, classes = work.service[run.rows], work.classes[run.rows]
        wait = queue(run.arrivals, service, work.beliefs[policy][run.rows])
        both = np.stack([wait, wait + service])
        for name, times in (("all", both), *((label, both[:, classes == c]) for c, label in enumerate(LABELS))):
            if times.size:
                tails = np.percentile(times, [50, 95, 99, 100], axis=1)
                found.setdefault(name, []).append([*times.mean(axis=1), *tails.ravel()])
    names = [f"{stat}_{time}_s" for stat in ("mean", "p50", "p95", "p99", "max") for time in ("wait", "latency")]
    return {name: dict(zip(names, np.array(values).T, strict=True)) for name, values in found.items()}


def _summary(stats: _Stats) -> dict[str, Any]:
    def average(values: dict[str, Floats]) -> dict[str, Any]:
        pairs = {name: mean_over_seeds(seeds) for name, seeds in values.items()}
        intervals = {name: pair and [max(pair[0], 0.0), pair[1]] for name, (_, pair) in pairs.items()}
        return {name: mean for name, (mean, _) in pairs.items()} | {"intervals": intervals}

    return average(stats["all"]) | {
        "classes": {name: average(stats[name]) if name in stats else None for name in LABELS}
    }


def _gains(own: _Stats, stats: dict[str, _Stats]) -> dict[str, Any]:
    """Changes from first come first served, as fractions: -0.6 is 60% lower."""
    fcfs = stats["fcfs"]

    def change(name: str, statistic: str) -> tuple[float | None, list[float] | None]:
        if name not in own:
            return None, None
        return ratio_over_seeds(own[name][statistic] - fcfs[name][statistic], fcfs[name][statistic])

    before, after, best = (s["all"]["mean_wait_s"] for s in (fcfs, own, stats["oracle"]))
    pairs = {
        "share_of_oracle": ratio_over_seeds(before - after, before - best),
        "mean_wait_change": change("all", "mean_wait_s"),
        "short_p50_change": change("short", "p50_latency_s"),
        "long_mean_change": change("long", "mean_latency_s"),
        "long_p99_change": change("long", "p99_latency_s"),
    }
    gains: dict[str, Any] = {name: value for name, (value, _) in pairs.items()}
    return {"gains": gains | {"intervals": {name: interval for name, (_, interval) in pairs.items()}}}


def _recommend(result: dict[str, Any]) -> float:
    savings = {row["ageing"]: -(row["gains"]["mean_wait_change"] or 0.0) for row in result["ageing"]}
    if savings.get(0.0, 0.0) <= 0:
        return DEFAULT_AGEING
    # Never 0, which would let a long request starve.
    kept = [ageing for ageing, saving in savings.items() if ageing and saving >= KEEP_GAIN * savings[0.0]]
    return float(max(kept, default=AGEINGS[1]))
