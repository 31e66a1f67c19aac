"""Optuna's search for hyperparameters that beat the defaults, alone or in a study that several machines share."""

import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any, TypedDict

import numpy as np
import optuna
import sqlalchemy
from optuna.trial import TrialState

from outlen.errors import OutlenError, UsageError, needs_extra
from outlen.evaluation.comparison import judge_gain
from outlen.evaluation.metrics import Floats
from outlen.training.fit.choice import Choice, CrossValidation, Hyperparameters
from outlen.training.fit.trees import BUDGET, TreeSettings
from outlen.training.settings import TrainOptions
from outlen.zoo.manifest import Tuning

# The most that a trial fits on. A sample favours trees that are too weak, so a model for others
# to start from gets all.
_MOST_EXAMPLES = 15_000
_DONE = (TrialState.COMPLETE,)
_FIRST = (
    Hyperparameters(trees=TreeSettings(linear_share=0.5)),  # trees that relearn half of the linear part
    Hyperparameters(base_weight=0.5, trees=TreeSettings(rounds=40, rate=0.03)),  # a cautious blend
)
_RANDOM_TRIALS = 4  # with the first ones, before the sampler goes by their results
_LEAST_PATIENCE = 5
_SEARCH = "2"  # changes whenever the trials of an earlier search could not be read or compared


class Trial(TypedDict):
    number: int
    settings: dict[str, Any]  # as `_flat` gives them
    tau: float  # the mean of `fold_taus`, by the folds' sizes
    fold_taus: list[float]
    started: float
    ended: float


@dataclass(frozen=True)
class Search:
    """A finished search. `best` is the best trial's hyperparameters if they clearly gain."""

    best: Hyperparameters | None
    trials: list[Trial]
    summary: Tuning


@contextmanager
def _storage_errors(url: str | None) -> Iterator[None]:
    """Turn a database's error into an OutlenError that shows no password."""
    try:
        yield
    except (sqlalchemy.exc.SQLAlchemyError, optuna.exceptions.StorageInternalError) as error:
        reason = str(getattr(error, "orig", None) or error.__cause__ or error).strip().partition("\n")[0]
        shown = sqlalchemy.make_url(url or "sqlite://").set(query={}).render_as_string(hide_password=True)
        raise OutlenError(
            f"The study's storage {shown} failed: {reason} Check the address, and that the database is running. "
            "Finished trials are kept, and the same command resumes."
        ) from error


def open_study(settings: TrainOptions, fingerprint: str) -> optuna.Study:
    """A study in memory, or the shared one in `settings.storage`.

    `fingerprint` covers all that makes two trials' scores comparable. A shared study with another one is refused.
    """
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    if not settings.storage:
        sampler = optuna.samplers.TPESampler(seed=settings.seed, n_startup_trials=_RANDOM_TRIALS)
        return optuna.create_study(direction="maximize", sampler=sampler)
    url, fingerprint = _database_url(settings.storage), f"{fingerprint}/{_SEARCH}"
    with _storage_errors(settings.storage):
        study = _create_or_join(_connect(url), settings.study)
        if _is_blank(study):
            study.set_user_attr("fingerprint", fingerprint)
        theirs = study.user_attrs.get("fingerprint")
        if theirs != fingerprint:
            raise OutlenError(
                f"The study {settings.study!r} was started on different data: its fingerprint is {theirs}, and this "
                f"run's is {fingerprint}. Give every worker the same traces, --base, --seed and release of outlen, "
                "or name another --study."
            )
    return study


def _database_url(storage: str) -> str:
    """Check --storage, and name the driver that the `postgres` extra installs."""
    try:
        url = sqlalchemy.make_url(storage)
    except (sqlalchemy.exc.ArgumentError, ValueError):
        raise UsageError(
            "--storage is a database URL, such as postgresql://user@host/db or sqlite:///study.db"
        ) from None
    if url.drivername in ("postgres", "postgresql"):
        with needs_extra("postgres"):
            import psycopg  # noqa: F401
        url = url.set(drivername="postgresql+psycopg")
    return url.render_as_string(hide_password=False)


def _create_or_join(storage: optuna.storages.RDBStorage, name: str | None) -> optuna.Study:
    sampler = optuna.samplers.TPESampler()  # unseeded, or every worker would try the same settings
    try:
        return optuna.create_study(storage=storage, direction="maximize", study_name=name, sampler=sampler)
    except optuna.exceptions.DuplicatedStudyError:
        study = optuna.load_study(storage=storage, study_name=name, sampler=sampler)
    for _ in range(50):  # whoever created it is about to give it a fingerprint, unless they were killed first
        if not _is_blank(study):
            break
        time.sleep(0.2)
    return study


def _is_blank(study: optuna.Study) -> bool:
    return "fingerprint" not in study.user_attrs and not study.get_trials()


def _connect(url: str) -> optuna.storages.RDBStorage:
    def connect() -> optuna.storages.RDBStorage:
        try:
            # The heartbeat lets the others mark a killed worker's trial as failed.
            with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
                return optuna.storages.RDBStorage(url, heartbeat_interval=5, grace_period=60)
        except ImportError as error:
            raise OutlenError(
                f"The driver for --storage is missing ({error.__cause__ or error}). Install it."
            ) from error

    for _ in range(3):
        try:
            return connect()
        except (sqlalchemy.exc.DBAPIError, optuna.exceptions.StorageInternalError, RuntimeError, AssertionError):
            time.sleep(0.5)  # workers that start together race to create the tables
    return connect()


def _suggest(trial: optuna.Trial, has_base: bool, settings: TrainOptions) -> Hyperparameters:
    """A trial's hyperparameters. Those that a recipe fixes are not searched."""
    depth = trial.suggest_int("depth", 3, 5)
    trees = TreeSettings(
        depth=depth,
        rounds=min(trial.suggest_int("rounds", 40, 100), BUDGET // depth),
        rate=trial.suggest_float("rate", 0.02, 0.2, log=True),
        leaf_weight=trial.suggest_float("leaf_weight", 2, 40, log=True),
        column_share=trial.suggest_float("column_share", 0.25, 1, log=True),
        linear_share=settings.linear_share or min(trial.suggest_float("linear_share", 0.3, 1.3), 1.0),
    )
    # Each new value costs a ridge regression for every pair of folds, so there are few.
    regularisation = 1.0 if settings.word_strength else trial.suggest_categorical("regularisation", (0.5, 1.0, 2.0))
    base_weight = trial.suggest_float("base_weight", 0, 1, step=0.25) if has_base else 0.0
    return Hyperparameters(float(regularisation), base_weight, trees)


def _flat(chosen: Hyperparameters) -> dict[str, Any]:
    return {"regularisation": chosen.regularisation, "base_weight": chosen.base_weight, **asdict(chosen.trees)}


def _nested(regularisation: float, base_weight: float, **trees: Any) -> Hyperparameters:
    return Hyperparameters(regularisation, base_weight, TreeSettings(**trees))


def tune(
    study: optuna.Study,
    validation: CrossValidation,
    untuned: Choice,
    settings: TrainOptions,
    say: Callable[[str], None],
) -> Search:
    """Run trials until they stop gaining on `untuned`, or the study has `settings.trials` finished ones.

    A shared study runs them all, whoever runs them: it was set up for a long search.
    """
    examples, has_base = validation.examples, "adapt" in untuned.taus
    share = 1 if settings.leave_sources_out else _MOST_EXAMPLES / len(validation.target)
    rows = np.random.default_rng(settings.seed).random(len(validation.target)) < share
    if not rows.all():  # the defaults must compete on the same sample
        untuned = validation.pick(untuned.trees, rows)
    sizes = np.bincount(examples.fold, examples.scored).astype(float)
    defaults = _fold_taus(validation, untuned.winner.score)
    default_tau = float(np.average(defaults, weights=sizes))

    def finished() -> list[Trial]:
        return [trial.user_attrs["result"] for trial in study.get_trials(deepcopy=False, states=_DONE)]

    def objective(trial: optuna.Trial) -> float:
        say(f"Tuning: trial {len(finished()) + 1} of at most {settings.trials}")
        started, chosen = time.time(), _suggest(trial, has_base, settings)
        taus = _fold_taus(validation, validation.with_trees(validation.start(chosen), chosen.trees, rows))
        tau = float(np.average(taus, weights=sizes))
        result = Trial(
            number=trial.number, settings=_flat(chosen), tau=tau, fold_taus=taus, started=started, ended=time.time()
        )
        trial.set_user_attr("result", result)
        return tau

    patience = settings.trials if settings.storage else max(_LEAST_PATIENCE, settings.trials // 4)
    with _storage_errors(settings.storage):
        if not study.get_trials():
            for first in _FIRST:
                study.enqueue_trial(_flat(first), skip_if_exists=True)
        while len(trials := finished()) < settings.trials:
            if has_stalled([default_tau, *(trial["tau"] for trial in trials)], patience, examples.margin):
                break
            study.optimize(objective, n_trials=1)

    best = max(trials, key=lambda trial: trial["tau"])
    gain = held_out_gain(np.array([defaults, *(trial["fold_taus"] for trial in trials)]), sizes)
    used = judge_gain(gain, examples.margin) == "better"
    summary = Tuning(default_tau=round(default_tau, 4), best_tau=round(best["tau"], 4), gain=round(gain, 4), used=used)
    return Search(_nested(**best["settings"]) if used else None, trials, summary)


def _fold_taus(validation: CrossValidation, score: Floats) -> list[float]:
    examples = validation.examples
    folds = (
        replace(examples, scored=examples.scored & held, calibrated=examples.calibrated & held)
        for _, held in examples.splits()
    )
    return [fold.tau(score, validation.target) for fold in folds]


def has_stalled(taus: Sequence[float], patience: int, margin: float) -> bool:
    """Whether the last `patience` taus gained no more than `margin` on the best before them."""
    return len(taus) > patience and judge_gain(max(taus) - max(taus[:-patience]), margin) != "better"


def held_out_gain(taus: Floats, sizes: Floats) -> float:
    """What choosing the best row of `taus` [settings, folds] gains over always taking the first.

    The best of many trials is partly luck. So each fold scores the row that the other folds would have chosen.
    """
    weighted = taus * sizes
    chosen = (weighted.sum(axis=1, keepdims=True) - weighted).argmax(axis=0)
    return float(np.average(taus[chosen, np.arange(len(sizes))] - taus[0], weights=sizes))
