"""`serve --learn`: deciding when to refresh, and following what the refreshes promote."""

import statistics
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Protocol, Self

from outlen.common.display import plural
from outlen.errors import OutlenError, needs_extra
from outlen.evaluation.drift import level_moved, order_fell
from outlen.evaluation.metrics import kendall_tau
from outlen.learning.adapting import Scored, predicted_by
from outlen.learning.attempts import RefreshAttempt, read_state
from outlen.learning.background import MAX_BYTES, RETAIN_DAYS, learn_file, run_child
from outlen.learning.refresh import RefreshOptions, starting_model
from outlen.model.following import Follower
from outlen.model.verify import load_checked
from outlen.traces.store import domain_files
from outlen.zoo.aliases import PRODUCTION
from outlen.zoo.index import Ref
from outlen.zoo.resolve import Found, resolve_in, writable_zoo

POLL_S, REST_S = 0.5, 3.0
RETRY_S, MAX_RETRY_S = 30.0, 3600.0
LOOK_EVERY_S = 15.0  # at traces that others add
DAY_S = 86400.0

DRIFT_ANSWERS = 100
# Wider than the margins of `evaluate`, since these figures are checked after every answer and have no intervals.
DRIFT_FACTOR = 1.5
DRIFT_TAU = 0.2
_OUTLIER = 20  # a looping answer counts as this many times the median, and no more
_TRAINING_LIBRARIES = ("xgboost", "sklearn", "onnx", "onnxmltools", "optuna", "mlflow")


class OperatorLog(Protocol):
    """The server's log. A `topic` lets it hold back a warning that repeats."""

    def note(self, message: str) -> None: ...

    def warn(self, topic: str, message: str) -> None: ...


class RecordedFile(Protocol):
    """Where the server records, and how many traces it has written there that a model can learn from."""

    path: Path
    usable: int


@dataclass(frozen=True)
class LearningStatus:
    """What `/health` and the status page show of learning."""

    domain: str
    model: str  # in use
    variant: str
    refreshing: bool  # a child is running, or about to
    due_in: int | None  # further traces before the next attempt; None while paused, and after a failure
    obstacle: str  # a rollback, another deployment, or traces that cannot be trained on; empty if there is none
    last: RefreshAttempt | None  # the latest that trained or failed, even before this server started

    def sentences(self) -> list[str]:
        """The status in words."""
        lines = []
        if self.obstacle:
            lines.append(self.obstacle)
        elif self.refreshing:
            lines.append("A model is being trained now.")
        elif self.due_in:
            lines.append(f"The next training starts after {plural(self.due_in, 'more answer')}.")
        if self.last:
            lines.append(f"It last trained at {self.last.time[:16].replace('T', ' ')} UTC. {self.last.describe()}")
        return lines


@dataclass
class _DriftWatch:
    """Whether an LLM's lengths have moved, or the model's order has got worse, since each was first steady."""

    scales: dict[str, float] = field(default_factory=dict)
    tau: float | None = None
    seen: Scored | None = None
    found: bool = False

    def check(self, latest: Sequence[Scored]) -> bool:
        """Whether it has drifted, now or earlier."""
        if self.found or not latest or latest[-1] is self.seen:
            return self.found
        self.seen, latest = latest[-1], latest[-2 * DRIFT_ANSWERS :]
        for llm, now in _scales(latest):
            first = self.scales.setdefault(llm, now)
            self.found |= level_moved(first, now, DRIFT_FACTOR)
        if len(latest) >= 2 * DRIFT_ANSWERS:
            tau = kendall_tau(*zip(*[(one.own, one.tokens, one.cut_off) for one in latest], strict=True))
            if self.tau is None:
                self.tau = tau
            self.found |= order_fell(self.tau, tau, DRIFT_TAU)
        return self.found


def _scales(latest: Sequence[Scored]) -> Iterator[tuple[str, float]]:
    """For each LLM with enough answers, their length over the model's predictions."""
    for llm in {one.llm for one in latest}:
        # An answer that was cut off short of its prediction shows neither too much nor too little.
        own = [one for one in latest if one.llm == llm and not (one.cut_off and one.tokens < one.own)][-DRIFT_ANSWERS:]
        if len(own) >= DRIFT_ANSWERS // 2:
            most = _OUTLIER * statistics.median(one.tokens for one in own)
            yield llm, max(sum(min(one.tokens, most) for one in own), 1) / max(sum(one.own for one in own), 1)


def check_can_train() -> None:
    """Raise OutlenError now if the `train` extra is missing, which would make every refresh fail."""
    with needs_extra("train"):
        for library in _TRAINING_LIBRARIES:  # found but not loaded: they are large, and only the child uses them
            if not (spec := find_spec(library)) or not spec.origin:
                raise ModuleNotFoundError(name=library)


def follow_learnt(options: RefreshOptions, notices: OperatorLog, interval: float) -> Follower:
    """Follow D@production, and use the starting model while there is none. A bad one never stops the server."""
    store, ref = writable_zoo(options.zoo), Ref(options.domain, alias=PRODUCTION)
    first = cache(lambda: starting_model(options))

    def learnt() -> Found:
        promoted = PRODUCTION in store.index(missing_ok=True).listing(ref.name).aliases
        return resolve_in(store, ref) if promoted else first()

    try:
        try:
            initial = resolve_in(store, ref)  # from the cache, if the zoo is down
        except OutlenError:
            initial = learnt()
        load_checked(initial, options.variant)
    except OutlenError as error:
        initial = first()
        notices.warn("learnt", f"Starting without {ref}. {error}")
    pending = [initial]
    return Follower(lambda: pending.pop() if pending else learnt(), options.variant, interval)


class Retrainer:
    """Refreshes in the background while it is entered, whenever the traces have grown or predictions have drifted.

    The server keeps its latest answers in `answers`. `status` belongs to the event loop, and the rest to a thread.
    """

    def __init__(
        self,
        options: RefreshOptions,
        follower: Follower,
        notices: OperatorLog,
        recorder: RecordedFile,
        answers: deque[Scored],
    ) -> None:
        self._options, self._follower, self._notices, self._recorder = options, follower, notices, recorder
        self._store, self._answers = writable_zoo(options.zoo), answers
        self._last = read_state(options.domain).last
        self._obstacle, self._running = "", True
        self._due_at: int | None = 0  # in usable traces that this server has written
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._keep_learning, name="outlen-learn", daemon=True)

    def __enter__(self) -> Self:
        domain = self._options.domain
        self._notices.note(f"Learning: a better model becomes {domain}@{PRODUCTION} and takes over by itself.")
        if self._options.trim:
            self._notices.note(
                f"Traces in {learn_file(domain).name} are kept for {RETAIN_DAYS} days, up to {MAX_BYTES >> 30} GiB. "
                "--retain AGE replaces both limits."
            )
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self._thread.join(10)

    def status(self) -> LearningStatus:
        """What it is doing now, and what it did last."""
        due_at, running, model = self._due_at, self._running, self._follower.model
        due_in = None if due_at is None else max(due_at - self._recorder.usable, 0)
        return LearningStatus(
            domain=self._options.domain,
            model=model.found.ref,
            variant=model.variant,
            refreshing=running or due_in == 0,
            due_in=due_in,
            obstacle=self._obstacle,
            last=self._last,
        )

    def _keep_learning(self) -> None:
        retry_s, early = RETRY_S, False
        while not self._stopping.is_set():
            self._running = True
            written, others, began = self._recorder.usable, self._outside_changes(), time.monotonic()
            attempt = run_child(replace(self._options, early=early), self._stopping, self._notices.note)
            if self._stopping.is_set():
                return
            self._follower.refresh()
            self._report(attempt)
            self._due_at = written + attempt.due_in if attempt.due_in else None
            self._running = False
            if attempt.outcome == "failed":
                self._stopping.wait(retry_s)
                retry_s = min(2 * retry_s, MAX_RETRY_S)
            else:
                retry_s = RETRY_S
                early = self._wait(others, time.monotonic() - began, attempt.outcome == "waiting")

    def _report(self, attempt: RefreshAttempt) -> None:
        """Log an attempt, and keep it for `status`. An obstacle is logged only when it is new."""
        if attempt.warnings:
            self._notices.warn("learn", " ".join(attempt.warnings))
        stuck = attempt.outcome == "paused" or (attempt.outcome == "waiting" and attempt.unfit)
        if attempt.outcome == "failed":
            self._notices.warn("refresh", f"{attempt.describe()} Serving goes on, and it will be tried again.")
        elif attempt.outcome in ("promoted", "kept") or (stuck and attempt.reason != self._obstacle):
            self._notices.note(attempt.describe())
        self._obstacle = attempt.reason if stuck else ""
        if attempt.outcome not in ("waiting", "paused"):
            self._last = attempt

    def _wait(self, others: object, took_s: float, found_too_few: bool) -> bool:
        """Wait until there is cause to refresh again. Returns whether fewer new traces than usual will do."""
        ended = looked = time.monotonic()
        written, drift = self._recorder.usable, _DriftWatch()
        # Some usable traces cannot be trained on, and a flood of them must not start one child after another.
        while not self._stopping.wait(REST_S if found_too_few else POLL_S):
            now = time.monotonic()
            if self._due_at is not None and self._recorder.usable >= self._due_at:
                return False
            if now - ended > DAY_S:
                return True
            drifted = self._due_at and drift.check(predicted_by(self._follower.model, self._answers))
            # Growth slows down by itself. These two do not, so they leave the machine alone for as long as it took.
            if now - ended < min(took_s, MAX_RETRY_S):
                continue
            if drifted and self._recorder.usable >= written + DRIFT_ANSWERS:
                return True
            if now - looked > LOOK_EVERY_S:
                looked = now
                if self._outside_changes() != others:
                    return False
        return False

    def _outside_changes(self) -> object:
        """A value that changes when someone else adds traces, or moves or resumes the alias."""
        domain = self._options.domain
        with suppress(OSError, OutlenError):
            history = self._store.index(missing_ok=True).listing(domain).history
            sizes = [(file, file.stat().st_size) for file in domain_files(domain) if file != self._recorder.path]
            return sizes, [move for move in history if move.action != "refresh"][-1:]
        return None
