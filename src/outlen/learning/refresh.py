"""One turn of the loop: train on a domain's recent traces, compare, and promote what is better."""

import shlex
import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING

from outlen.common.display import plural
from outlen.common.home import DEFAULT_MODEL, check_name, private_dir
from outlen.common.times import now, period
from outlen.errors import OutlenError, UsageError, needs_extra
from outlen.learning.attempts import (
    RefreshAttempt,
    State,
    deployment_id,
    log_attempt,
    read_state,
    state_dir,
    write_state,
)
from outlen.learning.judging import judge
from outlen.learning.recent import MIN_COMPARED, WINDOW, Mark, RecentTraces, RefreshRows, read_recent, split
from outlen.model.model import Model
from outlen.model.verify import load_checked
from outlen.release import mirror, publishing
from outlen.traces.grouping import ENOUGH_REQUESTS
from outlen.traces.store import GENERAL, domain_files, locked
from outlen.training.data.split import sufficiency
from outlen.zoo import aliases
from outlen.zoo.aliases import PRODUCTION
from outlen.zoo.hashes import keep_hashes
from outlen.zoo.index import Move, Ref
from outlen.zoo.resolve import Found, resolve, resolve_in, writable_zoo
from outlen.zoo.stores.folder import Folder, clear_partial, write_files
from outlen.zoo.stores.store import Unreachable, WritableStore

if TYPE_CHECKING:
    from outlen.training.version import Trained

MIN_NEW = 20
MIN_FREE_BYTES = 256 << 20
"""Below this nothing is trained, so that what room is left goes to the traces."""
_KEPT_MARKS = 8
_CANDIDATE = "candidate"


@dataclass(frozen=True, kw_only=True)
class RefreshOptions:
    """The options of `outlen refresh`, and those that a learning server adds."""

    domain: str
    zoo: str | None = None
    since: str | None = None
    until: str | None = None
    trials: int = 0
    resume: bool = False
    take_over: bool = False
    # A learning server sets the rest.
    learning: bool = False  # wait until the traces have grown
    adapt: bool = False  # the server corrects a model's level by itself, so judge with that
    early: bool = False  # predictions have drifted or a day has passed, so less growth will do
    start: str = DEFAULT_MODEL  # what is in use until the first promotion
    variant: str | None = None
    file: str | None = None  # of traces, beside the domain's own
    trim: bool = False  # the user gave no file or age, so `background.trim` bounds what is recorded

    def __post_init__(self) -> None:
        if check_name(self.domain, "domain").lower() == GENERAL:
            raise UsageError(f"'{GENERAL}' stands for every domain. Name this deployment's own, such as --domain chat.")
        period(self.since, self.until)


def starting_model(options: RefreshOptions) -> Found:
    """The model that is in use while the domain has none in production."""
    return resolve(options.start, options.zoo)


def refresh(options: RefreshOptions, say: Callable[[str], None] = lambda _: None) -> RefreshAttempt:
    """Train on the domain's recent traces, promote the result if it is better, and return what happened.

    `say` is given progress lines. A second refresh of the domain waits for the first, and then finds nothing new.
    Raises OutlenError if the traces, the zoo or the starting model cannot be read.
    """
    store = writable_zoo(options.zoo)
    with locked(private_dir(state_dir(options.domain)) / "lock"):
        _clear_leftovers(options.domain, store)
        if options.take_over:
            aliases.take_over(store, options.domain, PRODUCTION, deployment_id(options.domain))
        elif options.resume:
            aliases.end_rollback(store, options.domain, PRODUCTION)
        return _Refresh(options, store, say).run()


def _clear_leftovers(domain: str, store: WritableStore) -> None:
    """Delete what a killed refresh left half written, in each place under the lock that its writers hold."""
    shutil.rmtree(state_dir(domain) / _CANDIDATE, ignore_errors=True)
    clear_partial(state_dir(domain))
    if isinstance(store, Folder) and store.root.is_dir():
        with store.writing():  # which clears the zoo's own
            pass


class _Refresh:
    """The steps of one refresh, which holds the domain's lock."""

    def __init__(self, options: RefreshOptions, store: WritableStore, say: Callable[[str], None]) -> None:
        self.options, self.store, self.say = options, store, say
        self.domain, self.started = options.domain, time.time()
        self.alias = f"{self.domain}@{PRODUCTION}"
        self.forced = options.resume or options.take_over
        self.listing = store.index(missing_ok=True).listing(self.domain)  # as it was before training
        self.present, self.load_error = self._load_present()

    def run(self) -> RefreshAttempt:
        """Train, unless it is paused or too little is new."""
        options = self.options
        if reason := self._why_paused():
            return RefreshAttempt(self.domain, "paused", reason, self.present.found.ref)
        if not options.learning and not domain_files(self.domain):
            raise OutlenError(
                f"There are no traces for '{self.domain}'. Record some with `outlen serve --domain {self.domain} ...`, "
                f"or add them with `outlen import FILE --domain {self.domain}`."
            )

        recent = read_recent(self.domain, options.since, options.until, options.file, self.say)
        marks = read_state(self.domain).marks
        choice = repr((self.store.location, options.since, options.until, options.file))
        attempt = RefreshAttempt(self.domain, "waiting", "", self.present.found.ref, len(recent.traces))
        if too_soon := _too_soon(options, recent, None if self.forced else marks.get(choice)):
            reason, due_in = too_soon
            return replace(attempt, reason=reason, due_in=due_in)
        rows = split(recent, self.present)
        if reason := _why_unfit(rows, self.present):
            return replace(attempt, reason=reason, unfit=True, due_in=max(MIN_NEW, len(recent.traces) // 10))

        with needs_extra("train"):
            import outlen.learning.candidate  # noqa: F401
        marks = dict(list(marks.items())[-_KEPT_MARKS:])
        attempt = replace(attempt, trained_on=len(rows.training))
        try:
            attempt = self._train_and_promote(attempt, rows)
            marks[choice] = recent.mark()
            attempt = replace(attempt, due_in=_growth(recent.mark()))
        except (OutlenError, OSError) as error:
            attempt = replace(attempt, outcome="failed", reason=str(error))
        except Exception as error:  # a bug, whose message could quote a prompt
            self._record(replace(attempt, outcome="failed", reason=type(error).__name__), marks)
            raise
        return self._record(attempt, marks)

    def _load_present(self) -> tuple[Model, OutlenError | None]:
        """The model in production. Failing that, the starting model, and the error if one would not load."""
        load_error = None
        if version := self.listing.aliases.get(PRODUCTION):
            try:
                return load_checked(resolve_in(self.store, Ref(self.domain, version)), self.options.variant), None
            except Unreachable:
                raise
            except OutlenError as error:
                load_error = error
        return load_checked(starting_model(self.options), self.options.variant), load_error

    def _why_paused(self) -> str | None:
        """Why this deployment must leave the alias alone, and the command that ends that. None if it may move it."""
        if aliases.owner(self.listing, PRODUCTION) not in (None, deployment_id(self.domain)):
            return (
                f"Another deployment refreshes {self.alias} in this zoo, and the two would overwrite each other. Give "
                f"this one a --domain of its own. If it replaces the other, run: {self._command('--take-over')}"
            )
        if back := aliases.rolled_back(self.listing, PRODUCTION):
            return f"{self.alias} was rolled back on {back.time[:10]}, so it stays until: {self._command('--resume')}"
        # It may work well elsewhere, as in a scheduler that has already loaded it, so it is not replaced unasked.
        if self.load_error and not self.forced:
            return (
                f"{self.alias} cannot be loaded, so no new model can be compared with it. {self.load_error} "
                f"To replace it all the same, run: {self._command('--resume')}"
            )
        return None

    def _command(self, flag: str) -> str:
        zoo = ["--zoo", self.options.zoo] if self.options.zoo else []
        return shlex.join(["outlen", "refresh", "--domain", self.domain, flag, *zoo])

    def _train_and_promote(self, attempt: RefreshAttempt, rows: RefreshRows) -> RefreshAttempt:
        """Train a candidate and compare it with the present model. If it wins, publish it and move the alias."""
        trained = self._train(rows)
        earlier = rows.training if self.options.adapt else None
        judgement = judge(trained.model(self.options.variant), self.present, rows.compared, earlier)
        attempt = replace(attempt, outcome="kept", reason=judgement.describe(), comparison=judgement)
        if not judgement.wins:
            return attempt

        warnings: list[str] = []
        try:
            mirrored = mirror.should_mirror(self.store, self.domain, PRODUCTION, None, warnings)
        except OutlenError as error:
            raise OutlenError(
                f"{error}\n{self.domain} is registered in MLflow, so the alias was not moved. Refresh again once "
                "MLflow can be reached."
            ) from error
        new = self._publish(trained, rows)
        try:
            warnings += self._move_alias(new.version, attempt.reason)
        except aliases.MovedMeanwhile:
            reason = f"Someone moved {self.alias} meanwhile, so {new.ref} is published but not promoted."
            return replace(attempt, reason=reason, model=None)
        if mirrored:
            try:
                mirror.mirror(self.store, self.domain, PRODUCTION, new.version)
            except OutlenError as error:  # the alias has moved all the same
                warnings.append(str(error))
        judgement = replace(judgement, candidate=replace(judgement.candidate, model=new.ref))
        return replace(attempt, outcome="promoted", model=new.ref, comparison=judgement, warnings=tuple(warnings))

    def _train(self, rows: RefreshRows) -> "Trained":
        from outlen.learning.candidate import train_candidate
        from outlen.training.settings import TrainOptions

        folder = state_dir(self.domain)
        if (free := shutil.disk_usage(folder).free) < MIN_FREE_BYTES:
            raise OutlenError(f"Only {free >> 20} MiB are free in {folder}. Training waits for {MIN_FREE_BYTES >> 20}.")
        rival = self.present.found.ref
        self.say(f"Training on {len(rows.training):,} traces, to compare with {rival} on {len(rows.compared):,}")
        settings = TrainOptions(
            domain=self.domain,
            zoo=self.options.zoo,
            trials=self.options.trials,
            thresholds=self.present.manifest.thresholds,
            description=f"Learnt from the recorded traffic of {self.domain}.",
        )
        return train_candidate(rows.training, settings, self.say)

    def _publish(self, trained: "Trained", rows: RefreshRows) -> publishing.Publication:
        from outlen.learning.candidate import scored_files

        folder = state_dir(self.domain) / _CANDIDATE
        try:
            if trained.hashes:  # they stay in this home, which can then leave the trained rows out of scores
                keep_hashes(trained.manifest, trained.hashes.own, trained.hashes.inherited)
            write_files(folder, scored_files(trained, rows))
            return publishing.publish(folder, zoo=self.options.zoo)
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _move_alias(self, version: int, reason: str) -> Sequence[str]:
        """Point the alias at a version and return any warnings. Raises MovedMeanwhile if someone else moved it."""
        previous, present = self.listing.aliases.get(PRODUCTION), self.present.found
        # A model in a folder is on this machine alone, so no follower could go back to it.
        start = present.ref if previous is None and present.zoo else ""
        deployment = deployment_id(self.domain)
        move = Move(PRODUCTION, version, previous, "refresh", now(), reason, deployment, starting_model=start)
        return aliases.move_if_unchanged(self.store, self.domain, move, self.listing)

    def _record(self, attempt: RefreshAttempt, marks: dict[str, Mark]) -> RefreshAttempt:
        """Save the state and log to MLflow. A failure is a warning, since it must not hide what the alias did."""
        try:
            write_state(self.domain, State(attempt, marks))
        except OSError as error:
            attempt = replace(attempt, warnings=(*attempt.warnings, f"The attempt could not be noted down: {error}"))
        self.say("Logging to MLflow")
        tags = {"outcome": attempt.outcome, "reason": attempt.reason, "model": attempt.model or ""}
        params = {name: getattr(self.options, name) for name in ("domain", "since", "until", "trials", "learning")}
        numbers = {"traces": attempt.traces, "trained_on": attempt.trained_on}
        if attempt.comparison:
            numbers |= asdict(attempt.comparison)
        try:
            return replace(attempt, mlflow_run=log_attempt(self.domain, tags, params, numbers, self.started))
        except OutlenError as error:
            return replace(attempt, warnings=(*attempt.warnings, f"Logging the attempt to MLflow failed. {error}"))


def _growth(mark: Mark) -> int:
    """How many new traces a server waits for: a quarter more, so that training takes a shrinking share of the CPU."""
    return max(ENOUGH_REQUESTS // 2, min(mark.total, WINDOW) // 4)


def _too_soon(options: RefreshOptions, recent: RecentTraces, mark: Mark | None) -> tuple[str, int] | None:
    """Why not to train yet, and how many more traces it takes."""
    if options.learning and (missing := ENOUGH_REQUESTS - len(recent.traces)) > 0:
        return f"Learning starts at {ENOUGH_REQUESTS} usable traces, and there are {len(recent.traces)}.", missing
    if not recent.traces:
        when = f" since {options.since}" if options.since else ""
        when += f" until {options.until}" if options.until else ""
        return f"No trace with an answer length has arrived{when}.", 0
    if mark is None or mark.in_future:
        return None
    new = recent.new_since(mark)
    wanted = _growth(mark) if options.learning else MIN_NEW
    enough = ENOUGH_REQUESTS // 4 if options.early else wanted
    if new >= enough:
        return None
    if not new:
        return "Nothing is new since the last attempt.", wanted
    return f"Only {plural(new, 'trace')} arrived since the last attempt, and the next takes {wanted:,}.", wanted - new


def _why_unfit(rows: RefreshRows, present: Model) -> str | None:
    """Why these traces cannot be compared or trained on. None if they can."""
    if len(rows.compared) < MIN_COMPARED:
        return (
            f"A comparison takes {MIN_COMPARED} of the newest traces that {present.found.ref} has not learnt from, "
            f"and there are {len(rows.compared)}. Record more."
        )
    if refusal := sufficiency(rows.training, "time").refusal:
        return f"The newest {len(rows.compared)} traces are set aside to compare on. {refusal}"
    return None
