"""What the scheduler tells of itself, for /health, /metrics and the status page. None of it holds a prompt or a key."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from outlen.scheduling.cost import Speed

WINDOW = 2000
"""The status page covers this many requests, which bounds its memory and its work."""


@dataclass(frozen=True)
class RequestView:
    """A request that has joined the queue. Its LLM is the client's own text, so escape it."""

    client: str  # its name, or else its label
    priority: str  # high, normal or low
    llm: str
    predicted_tokens: float | None
    predicted_label: str | None
    held_s: float  # in outlen's own queue, so far
    running_s: float | None  # None while it waits
    replica: int | None
    arrived: float  # seconds since the epoch
    predictor: str  # the model that predicted it, which need not be the one in use now
    expected_s: float  # on the backend
    id: str  # that of its trace
    follows: str | None  # the id of the request whose answer it waited for
    served_as: str  # person, background or job
    kind: str  # chat, title, completion, ...
    reason: str | None  # why it is waiting; None once it runs


@dataclass(frozen=True)
class Finished:
    """A request that joined the queue, and has ended."""

    request: RequestView  # `running_s` is None if it never left the queue
    latency_s: float
    backend_queue_s: float  # what it then waited inside the backend, where that tells
    status: str  # ok, error or cancelled
    output_tokens: int | None


@dataclass(frozen=True)
class ReplicaView:
    url: str  # safe to print
    up: bool
    server: str | None
    active: int
    slots: int  # for each loaded LLM
    loaded: tuple[str, ...]


@dataclass
class Counts:
    """Totals since the start."""

    ended: Counter[str] = field(default_factory=Counter)  # requests, by status: ok, error, cancelled or rejected
    retries: int = 0
    failed_predictions: int = 0


@dataclass(frozen=True)
class Snapshot:
    """The replicas and the queue at one moment."""

    model: str  # the predictor, as name:version
    variant: str
    shadow: bool
    replicas: tuple[ReplicaView, ...]
    waiting: tuple[RequestView, ...]  # oldest first
    running: tuple[RequestView, ...]
    speeds: dict[str, Speed]  # by LLM

    @property
    def status(self) -> Literal["ok", "degraded", "down"]:
        up = sum(replica.up for replica in self.replicas)
        if up == len(self.replicas):
            return "ok"
        return "degraded" if up else "down"
