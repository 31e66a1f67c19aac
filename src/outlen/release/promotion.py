"""Deciding whether a version may take over an alias, and moving it."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from outlen.common.home import BUNDLED, check_name
from outlen.errors import OutlenError, UsageError
from outlen.evaluation.comparison import difference, judge_gain
from outlen.evaluation.metrics import kendall_tau, tau_or_none
from outlen.evaluation.predictions import predict_alike, predict_traces, unseen_rows
from outlen.model.model import Model
from outlen.model.verify import verify
from outlen.release.mirror import mirror, should_mirror
from outlen.traces.record import Trace
from outlen.zoo.aliases import move_alias, roll_back
from outlen.zoo.index import Ref, parse_ref, pick
from outlen.zoo.resolve import Found, Location, as_folder, given, resolve_in, writable_zoo
from outlen.zoo.stores.store import Unreachable, WritableStore

if TYPE_CHECKING:
    from outlen.release.registry import Registered

MIN_ROWS = 20
TIMED_PROMPTS = 500


@dataclass(frozen=True)
class Requirements:
    """What a candidate must meet on some traces before it is promoted."""

    traces: Sequence[Trace]
    latency_budget_ms: float  # for the 99th percentile of its predictions
    variant: str | None = None  # None: each model's default
    tolerance: float = 0.0  # how much lower the candidate's tau may be


@dataclass(frozen=True)
class TimedScore:
    """One model's tau and prediction time."""

    model: str
    variant: str
    tau: float
    p99_ms: float


@dataclass(frozen=True)
class GateResult:
    """The candidate beside the present model and prompt length, on the same rows."""

    rows: int
    trained_on_rows: int
    prompt_length_tau: float
    candidate: TimedScore
    present: TimedScore | None
    gain_interval: tuple[float, float] | None  # of the candidate's tau minus the present one's


@dataclass(frozen=True)
class Promotion:
    """What `promote` did. Its fields are the keys of `outlen zoo promote --json`."""

    name: str
    version: int
    alias: str
    previous: int | None
    promoted: bool
    objections: list[str]  # with `promoted`, those that were overridden
    warnings: list[str]
    comparison: GateResult | None
    zoo: str
    mlflow: "Registered | None" = None


@dataclass(frozen=True)
class Rollback:
    """What `rollback` did. Its fields are the keys of `outlen zoo rollback --json`."""

    name: str
    alias: str
    version: int | None  # None: the alias is gone, as it was before the first refresh
    previous: int | None
    warnings: list[str]
    zoo: str
    mlflow: "Registered | None"


def find_candidate(model: str, zoo: Location) -> tuple[WritableStore, Found]:
    """Find a published version, and check that it is whole and works. Not even force promotes any other."""
    _refuse_bundled(model)
    if as_folder(model) and ("/" in model or "\\" in model):
        raise UsageError(
            f"{model} is a folder, and an alias points at a published version. Publish it, then give name:N."
        )
    ref, store = parse_ref(model), writable_zoo(zoo)
    if not given(zoo) and ref.name not in store.index(missing_ok=True).models:
        raise OutlenError(
            f"There is no model {ref.name!r} in your zoo. Publish it first, or give --zoo. "
            f"For a bundled model: outlen zoo pull {BUNDLED}{ref.name} --out DIR, then outlen publish DIR"
        )
    found = _resolve_online(store, ref)
    verify(found)
    return store, found


def _refuse_bundled(model: str) -> None:
    if model.startswith(BUNDLED):
        raise UsageError(
            f"{model} is a bundled model, and those have no aliases to move. To give it one, put it in a zoo of your "
            f"own: outlen zoo pull {model.partition('@')[0]} --out DIR, then outlen publish DIR --name NAME"
        )


def _resolve_online(store: WritableStore, ref: Ref) -> Found:
    if (found := resolve_in(store, ref)).offline:
        raise Unreachable(found.offline)
    return found


def promote(
    store: WritableStore,
    candidate: Found,
    alias: str,
    gate: Requirements | None = None,
    force: bool = False,
    register: bool | None = None,
) -> Promotion:
    """Point an alias at a version, unless it fails the `gate` and `force` is off.

    `register` says whether to move it in MLflow too. With None, it does if the name was registered.
    """
    name, version = candidate.manifest.name, candidate.manifest.version or 0
    previous = store.index().listing(name).aliases.get(check_name(alias, "alias"))
    comparison, objections, warnings = None, list[str](), list[str]()
    mirrored = _should_mirror(store, name, alias, register, warnings)
    if gate is not None:
        try:
            present = None if previous in (None, version) else _resolve_online(store, Ref(name, previous))
            comparison = _compare(candidate, present, gate, warnings)
            objections = _objections(comparison, gate)
        except (Unreachable, UsageError):
            raise
        except OutlenError as error:
            objections = [f"The comparison could not be made. {error}"]
        if objections and not force:
            return Promotion(name, version, alias, previous, False, objections, warnings, comparison, store.location)
    reason = f"Forced: {' '.join(objections)}" if objections else ""
    previous, caveats = move_alias(
        store, name, version, alias, (previous,) if gate and not force else None, reason=reason, forced=force
    )
    registered = mirror(store, name, alias, version) if mirrored else None
    return Promotion(
        name, version, alias, previous, True, objections, warnings + caveats, comparison, store.location, registered
    )


def rollback(name: str, alias: str, zoo: Location = None, register: bool | None = None) -> Rollback:
    """Undo an alias's latest promotion. Called again, it undoes the one before."""
    _refuse_bundled(name)
    store, warnings = writable_zoo(zoo), list[str]()
    ref = Ref(check_name(name, "model name"), alias=check_name(alias, "alias"))
    pick(store.index(missing_ok=True), ref, store.label)  # raises if there is no such alias
    mirrored = _should_mirror(store, name, alias, register, warnings)
    move, caveats = roll_back(store, name, alias, lambda version: verify(_resolve_online(store, Ref(name, version))))
    registered = mirror(store, name, alias, move.version) if mirrored else None
    return Rollback(name, alias, move.version, move.previous, warnings + caveats, store.location, registered)


def _should_mirror(store: WritableStore, name: str, alias: str, register: bool | None, warnings: list[str]) -> bool:
    try:
        return should_mirror(store, name, alias, register, warnings)
    except OutlenError as error:
        raise OutlenError(
            f"{error}\nThe alias was not moved. To move it in the zoo alone, add --no-register."
        ) from error


def _objections(comparison: GateResult, gate: Requirements) -> list[str]:
    """A sentence for each requirement that the candidate fails."""
    new, old, objections = comparison.candidate, comparison.present, []
    if old and judge_gain(new.tau - old.tau, gate.tolerance) == "worse":
        objections.append(
            f"{new.model} is worse than {old.model} on these traces: tau {new.tau:.3f} against {old.tau:.3f}."
        )
    if new.p99_ms > gate.latency_budget_ms:
        objections.append(
            f"{new.model} is over the latency budget: p99 {new.p99_ms:.3f} ms against {gate.latency_budget_ms:g} ms."
        )
    return objections


def _compare(candidate: Found, present: Found | None, gate: Requirements, warnings: list[str]) -> GateResult:
    """Score both on the same rows: those that neither was trained on."""
    models = [Model(found, gate.variant) for found in (candidate, present) if found]
    unseen = unseen_rows(models, [trace for trace in gate.traces if trace.usable], strict=True)
    rows, trained = unseen.rows, len(unseen.trained)
    warnings += unseen.notes
    if len(rows) < MIN_ROWS:
        raise OutlenError(
            f"It needs {MIN_ROWS} traces with an answer length that no model in it was trained on, and has "
            f"{len(rows)} ({trained:,} were trained on, or predate a model). Give newer traces."
        )
    predictions = predict_alike(models, rows)
    actual, censored = predictions[0].actual, predictions[0].censored
    if tau_or_none(actual, actual, censored) is None:
        raise OutlenError("No answer in these traces is known to be shorter than another. Give other traces.")
    scores = [
        TimedScore(model.found.ref, model.variant, kendall_tau(one.key, actual, censored), p99_ms(model, rows))
        for model, one in zip(models, predictions, strict=True)
    ]
    length_tau = kendall_tau(predictions[0].prompt_bytes, actual, censored)
    if judge_gain(scores[0].tau - length_tau) != "better":
        warnings.append(f"{candidate.ref} does not beat prompt length on these traces.")
    if present is None:
        return GateResult(len(rows), trained, length_tau, scores[0], None, None)
    if gate.variant is None:
        warnings += _worse_variants(candidate, present, rows, {s.variant for s in scores})
    interval = difference(predictions[0], predictions[1]).intervals["tau"]
    return GateResult(len(rows), trained, length_tau, scores[0], scores[1], interval)


def _worse_variants(candidate: Found, present: Found, rows: Sequence[Trace], compared: set[str]) -> list[str]:
    """Warn of a loss on each variant that the gate did not judge, since a scheduler may be fixed on that one."""
    warnings = []
    for variant in candidate.manifest.variants:
        if variant in present.manifest.variants and compared != {variant}:
            pair = (predict_traces(Model(found, variant), rows) for found in (candidate, present))
            new, old = (kendall_tau(one.key, one.actual, one.censored) for one in pair)
            if judge_gain(new - old) == "worse":
                warnings.append(
                    f"For schedulers on the {variant} variant, {candidate.ref} is worse: tau {new:.3f} against "
                    f"{old:.3f}. To judge by that variant, add --variant {variant}"
                )
    return warnings


def p99_ms(model: Model, rows: Sequence[Trace]) -> float:
    """The p99 time of one prediction. Each counts at its best of five, so that a busy machine fails no fast model."""

    def seconds(row: Trace) -> float:
        start = time.perf_counter()
        model.predict(row)
        return time.perf_counter() - start

    timed = rows[:: math.ceil(len(rows) / TIMED_PROMPTS)]
    tries = [[seconds(row) for row in timed] for _ in range(5)]
    return float(np.percentile(np.min(tries, axis=0), 99)) * 1000
