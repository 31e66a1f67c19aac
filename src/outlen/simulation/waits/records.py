"""Requests as a queue saw them, and the figures of `outlen waits`, whose fields are the keys of its JSON."""

import math
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from outlen.evaluation.metrics import Flags, Ints
from outlen.model.model import Model, load
from outlen.protocols.requests.llm_names import public_name, served_name
from outlen.scheduling.cost import MAX_LLMS
from outlen.simulation.queue.queueing import links_of
from outlen.traces.record import Trace, field_value

Mode = Literal["serve", "shadow", "recorded"]
"""How requests came through: reordered by `serve`, in arrival order with `--shadow`, or only recorded."""
UNMARKED = "unmarked"  # from the first release's `serve`, which did not note whether --shadow was on

NOISE_S = 0.02
"""A shorter wait is the clocks' rounding, or a backend's bookkeeping."""
MAX_LABEL = 80
_LATEST = 2**33  # the year 2242; logs write the year 1, 1970 or 9999 for "no time"
_LINKED_TOGETHER = 10_000  # traces that do not name their chains are held this many at a time, to find them
_CHECKED_PROMPTS = 1000  # enough to tell whether the model was trained on these traces


class Visit(NamedTuple):
    """One request's way through the queue. Durations are in seconds, and what is unknown is NaN."""

    arrived: float  # since the epoch
    latency: float
    wait: float  # in all queues
    held: float  # in outlen's own
    tokens: float
    predicted: float  # tokens
    mode: str
    status: str  # a trace's, or on the status page `waiting` or `running`
    llm: str
    client: str
    priority: str
    predictor: str
    id: int  # see `id_number`
    follows: int  # the id of the request whose answer it waited for
    served_as: str  # person, background or job
    completion: bool  # an editor's
    cut_off: bool = False
    first_output: float = math.nan
    prefill: float = math.nan
    expected: float = math.nan  # what `serve` ranked it by
    domain: str = ""


Visits = NDArray[np.void]
"""A column for each field of `Visit`, in order of arrival."""
_COLUMNS = np.dtype([(name, object if kind is str else kind) for name, kind in Visit.__annotations__.items()])


def gather(visits: Iterable[Visit]) -> Visits:
    """Put visits into columns, in order of arrival."""
    rows: Visits = np.fromiter(visits, _COLUMNS)
    return rows[np.argsort(rows["arrived"], kind="stable")]


def label(name: object) -> str:
    """A name as a visit holds it: short, and stored once however many requests bear it."""
    return "" if name is None else sys.intern(str(name)[:MAX_LABEL])


def id_number(text: str | None) -> int:
    """A request's id as a visit holds it. 0 stands for none."""
    return hash(text) if text else 0


def llm_label(name: str | None) -> str:
    """The label of an LLM, under the name that may be shown."""
    return label(public_name(served_name(name)))


def counted(visits: Visits) -> Flags:
    """Which requests were answered, with a known number of tokens."""
    return np.asarray((visits["status"] == "ok") & (visits["tokens"] >= 0))


def unfinished(visits: Visits) -> Flags:
    """Which requests are still waiting or running. Their times are those so far."""
    return np.asarray((visits["status"] == "waiting") | (visits["status"] == "running"))


def numbered(labels: NDArray[Any]) -> tuple[Ints, list[str]]:
    """Each label's number, and the labels in that order."""
    numbers = {name: number for number, name in enumerate(dict.fromkeys(labels))}
    return np.fromiter(map(numbers.__getitem__, labels), np.int64, len(labels)), list(numbers)


def members(numbers: Ints) -> list[Ints]:
    """The rows that bear each number."""
    return np.split(np.argsort(numbers, kind="stable"), np.cumsum(np.bincount(numbers))[:-1])


def by_llm(visits: Visits) -> list[Ints]:
    """Each LLM's rows. Clients can send any number of names, so the rarest count as one."""
    numbers = numbered(visits["llm"])[0]
    ranks = np.argsort(np.argsort(-np.bincount(numbers), kind="stable"))
    return members(np.minimum(ranks, MAX_LLMS)[numbers])


class TraceVisits:
    """Turns traces into visits. Those that `serve` never saw get a prediction here, from `model`."""

    def __init__(self, model: str, zoo: str | None = None, variant: str | None = None) -> None:
        self._wanted = model, zoo, variant
        self._model: Model | None = None
        self._prompts: list[str] = []
        self.left_out: Counter[str] = Counter()
        self.names: dict[str, str] = {}  # of clients, by label: the latest that each was given

    def __call__(self, traces: Iterable[Trace]) -> Iterator[Visit]:
        timed = self._timed(traces)
        earlier: list[Trace] = []  # linked again with each batch, so that no chain breaks between two
        first = 0  # the position of the first of those
        while batch := list(islice(timed, _LINKED_TOGETHER)):
            yield from (visit for trace, visit in batch if trace.served_as)
            visits = [visit for trace, visit in batch if not trace.served_as]
            unlinked = earlier + [trace for trace, _ in batch if not trace.served_as]
            for visit, link in zip(visits, links_of(unlinked, first)[len(earlier) :], strict=True):
                yield visit._replace(id=id_number(link.id), follows=id_number(link.follows), served_as=link.role.name)
            earlier = unlinked[-_LINKED_TOGETHER // 10 :]
            first += len(unlinked) - len(earlier)

    def _timed(self, traces: Iterable[Trace]) -> Iterator[tuple[Trace, Visit]]:
        for trace in traces:
            arrived = trace.timestamp
            served = trace.held_ms is not None or trace.predicted_by is not None
            if trace.origin == "replay":
                self.left_out["replayed"] += 1
            elif arrived is None or not 0 < arrived < _LATEST or trace.latency_ms is None:
                self.left_out["untimed"] += 1
            elif trace.status == "error" and not served and not trace.output_tokens:
                self.left_out["refused"] += 1
            else:
                yield trace, self._visit(trace, arrived, trace.latency_ms, served)

    def _visit(self, trace: Trace, arrived: float, latency_ms: float, served: bool) -> Visit:
        if served:
            mode, predicted, predictor = _served_mode(trace), _number(trace.predicted_tokens), trace.predicted_by
        else:
            mode = "recorded"
            predicted, predictor = self._predict(trace)
        client = label(field_value(trace, "client"))  # a log may number its clients
        if trace.client_name:
            self.names[client] = label(trace.client_name)
        return Visit(
            arrived=arrived,
            latency=latency_ms / 1000,
            wait=_wait_ms(trace, latency_ms) / 1000,
            held=_number(trace.held_ms) / 1000,
            tokens=_number(trace.output_tokens),
            predicted=predicted,
            mode=mode,
            status=trace.status,
            llm=llm_label(trace.model),
            client=client,
            priority=label(trace.priority),
            predictor=label(predictor),
            id=id_number(trace.id),
            follows=id_number(trace.follows),
            served_as=label(trace.served_as),
            completion=trace.kind == "completion",
            cut_off=trace.censored,
            first_output=_number(trace.ttft_ms) / 1000,
            prefill=_number(trace.prefill_ms) / 1000,
            expected=_number(trace.expected_s),
            domain=label(trace.domain),
        )

    @property
    def flattered(self) -> bool:
        """Whether the model has learnt from many of the prompts that it was asked about."""
        return self._model is not None and np.mean(self._model.trained_on(self._prompts)).item() > 0.2

    def _predict(self, trace: Trace) -> tuple[float, str]:
        if self._model is None:
            name, zoo, variant = self._wanted
            self._model = load(name, zoo=zoo, variant=variant)
        if len(self._prompts) < _CHECKED_PROMPTS:
            self._prompts.append(trace.prompt)
        return self._model.predict(trace).expected_tokens, self._model.found.ref


def _served_mode(trace: Trace) -> str:
    if trace.shadow:
        return "shadow"
    return UNMARKED if trace.held_ms is None else "serve"


def _wait_ms(trace: Trace, latency_ms: float) -> float:
    if trace.queue_ms is not None:
        return trace.queue_ms
    if trace.generation_ms is None or trace.prefill_ms is None:
        return math.nan
    return max(latency_ms - trace.generation_ms - trace.prefill_ms - (trace.load_ms or 0), 0)  # as from llama-server


def _number(value: float | None) -> float:
    """The value, or NaN if it is missing or no real duration or count."""
    return float(value) if value is not None and 0 <= value <= 1e12 else math.nan


WaitVerdict = Literal["helps", "nothing", "harms", "cannot_tell", "too_few"]
"""`nothing`: the difference is too small to matter. `cannot_tell`: chance could have made it, or hidden one."""
Cause = Literal["no_queue", "queue_in_backend", "client_rules", "little_to_gain", "poor_predictions"]


@dataclass(frozen=True)
class WaitStats:
    mean_s: float
    p50_s: float
    p95_s: float
    max_s: float


@dataclass(frozen=True)
class WaitGroup:
    """Waits in both orders. In the mode `serve`, `outlen` was measured; otherwise `arrival_order` was."""

    name: str
    requests: int
    outlen: WaitStats
    arrival_order: WaitStats


@dataclass(frozen=True)
class JobTimes:
    """The time from a job's first request to its last answer. Each group's `requests` counts whole jobs."""

    verdict: WaitVerdict
    all: WaitGroup
    by_client: list[WaitGroup]


@dataclass(frozen=True)
class LongWait:
    time: str
    client: str
    llm: str
    status: str
    output_tokens: float | None
    predicted_tokens: float | None
    outlen_s: float
    arrival_order_s: float


@dataclass(frozen=True)
class Accuracy:
    """Of one predictor, on the newest answers that it predicted."""

    predictor: str
    answers: int
    tau: float | None
    length_ratio: float | None  # actual over predicted tokens


@dataclass(frozen=True)
class BackendUse:
    busy_share: float | None  # of the time
    busiest_hour_share: float | None
    waited_share: float  # of the requests
    inside_share: float | None  # of all waiting, that which came after outlen had passed the request on
    slots: int | None  # the usual number, over all replicas, when requests waited
    slots_for_each_llm: bool
    misfit_share: float  # of the time served, how much those slots do not explain
    loading_share: float  # of the time served, that spent changing between LLMs
    waits_inferred: bool  # mostly worked out from when answers ended, since the backend reports none


@dataclass(frozen=True)
class WaitComparison:
    """The waits with outlen beside those in arrival order, for the requests of one mode. Failures are no waits."""

    mode: Mode
    first: str
    last: str
    verdict: WaitVerdict  # on people's mean wait
    cause: Cause | None  # why it does not help them
    people: WaitGroup | None
    jobs: JobTimes | None
    saved_s: float  # over all requests; negative is harm
    mean_service_s: float
    best_mean_wait_s: float | None  # people's, with perfect predictions; worked out only where it does not help
    gained: int  # requests
    paid: int
    most_paid_s: float
    cancelled: int
    gave_up: int  # of those, before their turn came
    failed: int
    unfinished: int  # still waiting or running; only the status page has these
    all: WaitGroup
    by_role: list[WaitGroup]  # people, background calls and jobs
    by_class: list[WaitGroup]
    by_client: list[WaitGroup]
    by_llm: list[WaitGroup]
    by_day: list[WaitGroup]  # in UTC
    worst: list[LongWait]
    backend: BackendUse
    accuracy: Accuracy | None


@dataclass(frozen=True)
class Waits:
    """The result of `outlen waits`."""

    comparisons: list[WaitComparison]  # one for each mode in the traces, the latest first
    left_out: dict[str, int]  # replayed, untimed, refused or other_domains
    mode_inferred: bool  # some traces do not say whether --shadow was on
    trained_on: bool  # the predictor has learnt from the recorded traces, which flatters it
