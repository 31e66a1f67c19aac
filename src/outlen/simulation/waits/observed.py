"""Is it helping? What people waited and how long jobs took, beside what the other order would have given them."""

import math
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime, timedelta
from typing import get_args

import numpy as np
from numpy.typing import ArrayLike

from outlen.common.classes import LABELS, THRESHOLDS
from outlen.errors import OutlenError
from outlen.evaluation.metrics import Flags, Floats, Ints, tau_or_none
from outlen.simulation.queue.queueing import Timeline
from outlen.simulation.waits.backend import LoadTimes, SlotPool, busy_shares, find_loads, find_pools, infer_waits
from outlen.simulation.waits.records import (
    NOISE_S,
    UNMARKED,
    Accuracy,
    BackendUse,
    Cause,
    JobTimes,
    LongWait,
    Mode,
    TraceVisits,
    Visits,
    WaitComparison,
    WaitGroup,
    Waits,
    WaitStats,
    WaitVerdict,
    by_llm,
    counted,
    gather,
    members,
    numbered,
    unfinished,
)
from outlen.simulation.waits.replay import (
    Replay,
    expected_seconds,
    find_jobs,
    followed_rows,
    gave_up,
    job_spans,
    unseen_loss,
)
from outlen.traces.record import Trace

FEW = 20
"""Fewer requests than this get figures, but no verdict."""
MATTERS = 0.03
"""A change counts when it is this share of a request's whole time, or of a job's."""
CHANCE = 2.0
"""A change can be told from chance when it is this many standard deviations of the replays' results."""
_BIAS = 0.1  # the share by which all replays of chains can be off together, since a real backend is not a plain queue
_BRIEF_S = 2.0  # `serve` may send the next request early while a job's that is this brief runs
_REPLAYS, _REPLAYED_ROWS = 9, 50_000  # many requests leave little to chance, so they are replayed fewer times
WORST = 5
ACCURACY_ROWS = 1000
_PREDICTORS = 3
_LARGEST, _HARDEST_HIT = 8, 4  # of many clients or LLMs, these are listed
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def waits_in_traces(
    traces: Iterable[Trace], model: str, zoo: str | None = None, variant: str | None = None, *, one_domain: bool = False
) -> Waits:
    """The result of `outlen waits`. `model` predicts for the traces that `serve` did not write.

    `one_domain` keeps only the latest request's domain, as the requests of two deployments never shared a queue.
    """
    reader = TraceVisits(model, zoo, variant)
    visits = gather(reader(traces))
    if reader.names:
        visits["client"] = [reader.names.get(client, client) for client in visits["client"]]
    if one_domain and len(visits):
        others = visits["domain"] != visits["domain"][-1]
        if others.any():
            reader.left_out["other_domains"] = int(others.sum())
            visits = visits[~others]
    unmarked = visits["mode"] == UNMARKED
    if unmarked.any():
        visits["mode"][unmarked] = "serve" if _reordered(visits[unmarked]) else "shadow"
    found = []
    for mode in get_args(Mode):
        in_mode = visits["mode"] == mode
        if (in_mode & (visits["status"] != "error")).any():
            found.append(compare(visits if in_mode.all() else visits[in_mode], mode))  # a selection is a copy
    if not found:
        raise OutlenError(_nothing_to_read(reader.left_out, failed=len(visits)))
    found.sort(key=lambda each: (each.verdict != "too_few", each.last), reverse=True)
    return Waits(found, dict(reader.left_out), bool(unmarked.any()), reader.flattered)


def _nothing_to_read(left_out: dict[str, int], failed: int) -> str:
    if failed or set(left_out) == {"refused"}:
        return "Every request in these traces failed before it was answered. `outlen traces` shows why."
    why = "were replayed from a file of prompts" if "replayed" in left_out else "have no `time` and `latency_ms`"
    return (
        f"These traces {why}, so they hold nobody's waits. Record some with `outlen serve --backend URL --shadow "
        "--domain D`, or see what a queue would do with these by `outlen simulate MODEL FILE`."
    )


def _reordered(visits: Visits) -> bool:
    """Whether requests began before earlier ones for the same LLM more often than retries would explain."""
    visits = visits[visits["status"] == "ok"]
    overtook, started = 0, visits["arrived"] + np.nan_to_num(visits["wait"])
    for rows in by_llm(visits):
        overtook += int((np.maximum.accumulate(started[rows]) - started[rows] > NOISE_S).sum())
    return bool(overtook > 0.01 * (visits["wait"] > NOISE_S).sum())


def compare(visits: Visits, mode: Mode) -> WaitComparison:
    """Set the measured waits beside the estimated ones of the other order. Some request must not have failed."""
    queued = infer_waits(visits)
    pools, follows = find_pools(visits, queued), followed_rows(visits)
    expected, loads = expected_seconds(visits, queued), find_loads(visits, queued, pools)
    replay = Replay(visits, queued, expected, follows, find_jobs(visits, follows), pools, loads)
    backend = _backend(visits, queued, pools, loads)
    # A failed request takes its turn in the replay, but nobody got an answer by waiting for it.
    kept = visits["status"] != "error"
    roles = np.select([replay.jobs >= 0, visits["served_as"] == "background"], [2, 1], 0)
    people = kept & (roles == 0)
    timelines = _timelines(replay, mode)
    measured, service = timelines[0], timelines[0].service

    wait = _in_both_orders(mode, measured.wait, timelines[1].wait)
    verdict, cause, best = _judge_people(replay, mode, timelines, people, backend)
    shown, waits = visits[kept], wait[:, kept]
    extra = waits[0] - waits[1]
    noticed = np.abs(extra) > np.maximum(MATTERS * (waits[1] + service[kept]), NOISE_S)
    days, day_numbers = np.unique(shown["arrived"] // 86400, return_inverse=True)
    return WaitComparison(
        mode=mode,
        first=_time(visits["arrived"][0]),
        last=_time(visits["arrived"][-1]),
        verdict=verdict,
        cause=cause,
        people=_group("people", wait[:, people]) if people.any() else None,
        jobs=_judge_jobs(replay, mode, timelines, people) if (replay.jobs[kept] >= 0).any() else None,
        saved_s=-float(extra.sum()),
        mean_service_s=float(service[kept].mean()),
        best_mean_wait_s=best,
        gained=int((noticed & (extra < 0)).sum()),
        paid=int((noticed & (extra > 0)).sum()),
        most_paid_s=float(extra[noticed].max(initial=0)),
        cancelled=int((visits["status"] == "cancelled").sum()),
        gave_up=int(gave_up(visits, queued).sum()),
        failed=int((~kept).sum()),
        unfinished=int(unfinished(visits).sum()),
        all=_group("all", waits),
        by_role=_groups(waits, roles[kept], ["people", "background calls", "jobs"]),
        by_class=_by_class(shown, waits),
        by_client=_notable_groups(waits, *numbered(shown["client"])),
        by_llm=_notable_groups(waits, *numbered(shown["llm"])),
        by_day=_groups(waits, day_numbers, [_time(day * 86400)[:10] for day in days]),
        worst=[
            _long_wait(shown[row], *waits[:, row].tolist())
            for row in np.argsort(-measured.wait[kept], kind="stable")[:WORST]
            if measured.wait[kept][row] > NOISE_S
        ],
        backend=backend,
        accuracy=next(iter(accuracies(visits)), None),
    )


def _timelines(replay: Replay, mode: Mode) -> list[Timeline]:
    """What happened, then the other order with the clients' pauses as they were, then with slightly different ones."""
    ranks, count = None if mode == "serve" else replay.expected, 1
    if (replay.follows >= 0).any():  # else there are no pauses to vary
        count = min(max(_REPLAYED_ROWS // len(replay.visits), 2), _REPLAYS)
    return [replay.measured(), *(replay.run(ranks, seed=seed) for seed in range(count))]


def _in_both_orders(mode: Mode, measured: ArrayLike, estimated: ArrayLike) -> Floats:
    """A row of seconds with outlen and a row in arrival order, which is what groups and verdicts are made from."""
    rows = np.stack(np.broadcast_arrays(measured, estimated))
    return rows if mode == "serve" else rows[::-1]


def _mean_waits(mode: Mode, timelines: Sequence[Timeline], rows: Flags) -> Floats:
    """These requests' mean wait in both orders, with a column for each replay."""
    measured, *estimated = (each.wait[rows].mean() for each in timelines)
    return _in_both_orders(mode, measured, estimated)


def _verdict(times: Floats, matters: float, unseen_s: float) -> WaitVerdict:
    """Judge a time in both orders, with a column for each replay. The first is the one that is shown.

    The verdict must hold both with and without a loss of `unseen_s`, which no replay can show.
    """
    gains = times[1] - times[0]
    chance, bias = (CHANCE * gains.std(ddof=1), _BIAS * times.min()) if len(gains) > 1 else (0.0, 0.0)
    least, most = sorted((gains.mean(), gains.mean() - unseen_s))
    if least > max(matters, chance + bias) and gains[0] > 0:
        return "helps"
    if most < -max(matters, chance + bias) and gains[0] < 0:
        return "harms"
    return "nothing" if max(-least, most) + chance <= matters else "cannot_tell"


def _judge_people(
    replay: Replay, mode: Mode, timelines: Sequence[Timeline], people: Flags, backend: BackendUse
) -> tuple[WaitVerdict, Cause | None, float | None]:
    """The verdict on people's mean wait. Where outlen does not help, also why, and that with perfect predictions."""
    if people.sum() < FEW:
        return "too_few", None, None
    waits, service = _mean_waits(mode, timelines, people), replay.visits["latency"] - replay.queued
    with_outlen, in_order = waits[:, 0]
    matters = max(MATTERS * (in_order + service[people].mean()), NOISE_S / 10)
    # The replay sends no request early. Where `serve` would, a person waits for one more of a batch's.
    brief = service[(replay.jobs >= 0) & (service < _BRIEF_S)]
    verdict = _verdict(waits, matters, 0.0 if mode == "serve" else brief @ brief / max(service.sum(), NOISE_S))
    if verdict == "helps" or (verdict == "cannot_tell" and in_order > 2 * matters):
        return verdict, None, None
    best = float(replay.run(service, priorities=False).wait[people].mean())
    if in_order <= 2 * matters and verdict != "harms":
        return verdict, "no_queue", best
    if mode == "serve" and (backend.inside_share or 0) > 0.5:
        return verdict, "queue_in_backend", best
    if len(set(replay.visits["priority"])) > 1:
        unranked = replay.run(replay.expected, priorities=False).wait[people].mean()
        if unranked + matters < with_outlen:
            return verdict, "client_rules", best
    return verdict, "little_to_gain" if in_order - best <= 2 * matters else "poor_predictions", best


def _judge_jobs(replay: Replay, mode: Mode, timelines: Sequence[Timeline], people: Flags) -> JobTimes:
    """The verdict on jobs' total times. It must hold whether or not people who are answered sooner ask more."""
    jobs, loss = replay.jobs, 0.0
    if (readers := people & ~replay.visits["completion"]).any():
        with_outlen, in_order = _mean_waits(mode, timelines, readers).mean(axis=1)
        loss = unseen_loss(replay, readers, in_order - with_outlen)
    measured, *estimated = (last - first for first, last in (job_spans(each, jobs) for each in timelines))
    times = _in_both_orders(mode, measured, estimated[0])
    means = _in_both_orders(mode, measured.mean(), np.mean(estimated, axis=1))
    verdict = _verdict(means, MATTERS * means[1, 0], loss * means[1, 0])
    clients = np.empty(len(measured), object)
    clients[jobs[jobs >= 0]] = replay.visits["client"][jobs >= 0]
    return JobTimes(
        verdict if (jobs >= 0).sum() >= FEW else "too_few",
        _group("all", times),
        _notable_groups(times, *numbered(clients)),
    )


def _backend(visits: Visits, wait: Floats, pools: Sequence[SlotPool], loads: LoadTimes | None) -> BackendUse:
    slots, served = np.concatenate([pool.slots for pool in pools]), float((visits["latency"] - wait).sum())
    inside = np.maximum(wait - visits["held"], 0)
    known = ~np.isnan(inside)
    busy, busiest_hour = busy_shares(visits["arrived"] + wait, visits["arrived"] + visits["latency"])
    return BackendUse(
        busy_share=busy,
        busiest_hour_share=busiest_hour,
        waited_share=float((wait > NOISE_S).mean()),
        inside_share=float(inside[known].sum() / wait[known].sum()) if wait[known].any() else None,
        slots=int(np.bincount(slots[slots > 0]).argmax()) if slots.any() else None,
        slots_for_each_llm=len(pools) > 1,
        misfit_share=sum(pool.misfit_s for pool in pools) / served if served else 0.0,
        loading_share=float(loads.seen.sum()) / served if loads else 0.0,
        waits_inferred=bool(np.isnan(visits["wait"]).mean() > 0.5),
    )


def accuracies(visits: Visits) -> list[Accuracy]:
    """Score each predictor on the newest answers that it predicted. The one that predicted last comes first."""
    scored = np.flatnonzero(counted(visits) & (visits["predicted"] >= 0))
    predictors = visits["predictor"][scored]
    latest = list(dict.fromkeys(predictors[::-1]))[:_PREDICTORS]
    return [_accuracy(visits[scored[predictors == name][-ACCURACY_ROWS:]], name) for name in latest]


def _accuracy(rows: Visits, predictor: str) -> Accuracy:
    # An answer cut off by its cap counts as it stands in the ratio, since the prediction is capped too.
    predicted = float(rows["predicted"].sum())
    ratio = float(rows["tokens"].sum()) / predicted if predicted else None
    return Accuracy(predictor, len(rows), tau_or_none(rows["predicted"], rows["tokens"], rows["cut_off"]), ratio)


def _group(name: str, waits: Floats) -> WaitGroup:
    figures = np.vstack([waits.mean(axis=1), np.percentile(waits, [50, 95, 100], axis=1)]).T.tolist()
    return WaitGroup(name, waits.shape[1], WaitStats(*figures[0]), WaitStats(*figures[1]))


def _groups(waits: Floats, numbers: Ints, names: Sequence[str]) -> list[WaitGroup]:
    return [_group(names[at], waits[:, rows]) for at, rows in enumerate(members(numbers)) if len(rows)]


def _by_class(visits: Visits, waits: Floats) -> list[WaitGroup]:
    names = [*LABELS, "unfinished", "uncounted"]
    # Long answers are the last to be served, so leaving out those still to come would flatter their class.
    tokens = np.where(unfinished(visits), visits["predicted"], visits["tokens"])
    classes = np.searchsorted(THRESHOLDS, tokens, "right")
    classes[np.isnan(tokens)] = names.index("uncounted")
    classes[visits["status"] == "cancelled"] = names.index("unfinished")
    return _groups(waits, classes, names)


def _notable_groups(waits: Floats, numbers: Ints, names: Sequence[str]) -> list[WaitGroup]:
    """The largest groups, and those that paid most, however small: one person beside a batch job must not vanish."""
    kept = np.argsort(-np.bincount(numbers), kind="stable")
    if len(kept) > _LARGEST + _HARDEST_HIT:
        rest, paid = kept[_LARGEST:], np.bincount(numbers, waits[0] - waits[1])
        kept = np.append(kept[:_LARGEST], rest[np.argsort(-paid[rest], kind="stable")[:_HARDEST_HIT]])
    places = np.full(len(names), len(kept))
    places[kept] = np.arange(len(kept))
    shown = [names[number] or "(not given)" for number in kept]
    return _groups(waits, places[numbers], [*shown, f"({len(names) - len(kept):,} more)"])


def _long_wait(visit: np.void, outlen: float, in_order: float) -> LongWait:
    tokens, predicted = (None if math.isnan(visit[name]) else float(visit[name]) for name in ("tokens", "predicted"))
    arrived = _time(visit["arrived"])
    return LongWait(arrived, visit["client"], visit["llm"], visit["status"], tokens, predicted, outlen, in_order)


def _time(seconds: float) -> str:
    return (_EPOCH + timedelta(seconds=seconds)).isoformat(timespec="milliseconds").replace("+00:00", "Z")
