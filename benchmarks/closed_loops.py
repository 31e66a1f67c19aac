"""Workloads in which each request waits for an earlier answer, on a simulated clock, so that hours take seconds.

People read an answer before they ask again, and each chat draws a front end's background calls. An agent takes a step
a second after the last, and a batch worker at once. Each client draws from a generator of its own, so that it sends
the same requests direct and through the queue. A prediction is off by a factor of two, as a rule.
"""

import itertools
import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime

import msgspec
import numpy as np
from virtual import Ask, Deployment

from outlen.protocols.requests.shape import Shape
from outlen.scheduling.cost import Speed
from outlen.traces.record import Trace

SPEED = Speed(prefill_tokens_per_s=2000, output_tokens_per_s=40, load_s=4)
HOURS = 4.0
EPOCH = 1_767_225_600  # when the traces begin
FOR_PEOPLE = ("chat", "background", "completion")

Client = Iterator[Ask]


def words(name: str, tokens: float) -> str:
    """Text of which a longer one with the same name is a continuation."""
    return (f"{name} " * int(tokens * 4 / len(name)))[: int(tokens * 4)]


@dataclass
class Office:
    """Makes the clients of one run.

    Tasks that begin before `until` are timed. Everybody carries on until the last of those has ended, since a task
    that had the backend to itself would be quick in any order.
    """

    backend: Deployment
    seed: int
    until: float
    shared: bool = False  # whether all have one key
    error: float = 0.7  # the standard deviation of a length's logarithm about its prediction
    _numbers: Iterator[int] = field(default_factory=itertools.count)
    _timed: set[str] = field(default_factory=set)  # the tasks that are under way

    @property
    def closed(self) -> bool:
        return self.backend.now > self.until and not self._timed

    def task(self, name: str, requests: Client) -> Client:
        """Send a task's requests."""
        for step, ask in enumerate(requests):
            if self.closed:
                return
            if not step and ask.at <= self.until:
                self._timed.add(name)
            ask.task = name if name in self._timed else None
            yield ask
        self._timed.discard(name)

    def add(self, count: int, client: Callable[..., Client], **settings: object) -> None:
        for _ in range(count):
            name = f"{client.__name__}{next(self._numbers)}"
            self.backend.spawn(client(name, random.Random(f"{self.seed} {name}"), **settings))

    def ask(self, rng: random.Random, after: float, tokens: float, client: str, **fields: object) -> Ask:
        """A request whose answer is expected to have this many tokens."""
        actual = max(tokens * rng.lognormvariate(-(self.error**2) / 2, self.error), 2)
        rate, client = SPEED.output_tokens_per_s, "all" if self.shared else client
        return Ask(self.backend.now + after, min(actual, 4000) / rate, predicted=tokens / rate, client=client, **fields)

    def person(self, name: str, rng: random.Random, pause_s: float = 240) -> Client:
        """Chats through a front end that has one key for all."""
        for conversation in (f"{name}.{number}" for number in itertools.count()):
            context, after = 30.0, rng.expovariate(1 / pause_s)
            for turn in range(rng.randint(1, 5)):
                if self.closed:
                    return
                shape = Shape(prompt="", earlier_answers=turn)
                fields = {"text": words(conversation, context), "shape": shape, "conversation": conversation}
                yield (chat := self.ask(rng, after, rng.lognormvariate(5.6, 0.7), "front end", part="chat", **fields))
                tokens = chat.seconds * SPEED.output_tokens_per_s
                kinds = ("follow_up", "title", "tags") if turn == 0 else ("follow_up",)
                self.backend.spawn(self._background(random.Random(rng.random()), kinds, conversation, tokens))
                context += tokens + 30
                after = 8 + tokens / 10 + rng.expovariate(2 / pause_s)

    def _background(self, rng: random.Random, kinds: tuple[str, ...], conversation: str, quoted: float) -> Client:
        for kind in kinds:
            text, shape = words(kind, 200) + words(conversation, quoted), Shape(prompt="", kind=kind)
            tokens = 60 if kind == "follow_up" else 15
            yield self.ask(rng, 0.05, tokens, "front end", part="background", text=text, shape=shape, streamed=False)

    def agent(self, name: str, rng: random.Random, llm: str = "a", pause_s: float = 240, step_s: float = 1) -> Client:
        def steps(task: str, pause: float) -> Client:
            for step in range(25):
                shape = Shape(prompt="", system="agent", model=llm, earlier_answers=step, last_results=min(step, 1))
                fields = {"text": words(task, 2000 + 200 * step), "shape": shape, "conversation": task, "llm": llm}
                yield self.ask(rng, step_s if step else pause, 100, name, part="agent", **fields)

        for task in (f"{name}.{number}" for number in itertools.count()):
            if self.closed:
                return
            yield from self.task(task, steps(task, 10 + rng.expovariate(1 / pause_s)))

    def worker(self, name: str, rng: random.Random, tokens: float = 15, part: str = "batch") -> Client:
        """Works through tasks of 50 rows."""

        def rows(first: int) -> Client:
            for text in (words(part, 60) + f"{name} {row}" for row in range(first, first + 50)):
                yield self.ask(rng, 0.01, tokens, part, part=part, text=text, conversation=text, streamed=False)

        for number in itertools.count():
            if self.closed:
                return
            yield from self.task(f"{name}.{number}", rows(50 * number))

    def retrieval(self, name: str, rng: random.Random, pause_s: float = 90) -> Client:
        """An app that answers a person's question from passages that it found."""
        while not self.closed:
            text, shape = words(f"passage{rng.random()}", 3000), Shape(prompt="", system="retrieval")
            after = 10 + rng.expovariate(1 / pause_s)
            yield self.ask(rng, after, 150, "retrieval", part="chat", text=text, shape=shape, conversation=text)

    def editor(self, name: str, rng: random.Random) -> Client:
        """Asks for a completion at each pause in typing, and hangs up at the next keystroke."""
        while not self.closed:
            at, shape = self.backend.now + rng.expovariate(1 / 120), Shape(prompt="", kind="completion", max_tokens=64)
            for _ in range(20):
                gives_up = at + 0.1 + rng.expovariate(1 / 2)
                fields = {"text": words(name, 600), "shape": shape, "gives_up": gives_up}
                yield self.ask(rng, at - self.backend.now, 12, name, part="completion", **fields)
                at = gives_up + 0.3


@dataclass(frozen=True)
class Mix:
    """Who uses a backend. Each entry of `clients` is how many, the name of a method of `Office`, and its settings."""

    clients: tuple[tuple[int, str, dict[str, object]], ...]
    slots: int = 1
    shared: bool = False
    error: float = 0.7
    timed: bool = True  # whether replies give the backend's own timings


_TEAM = ((8, "person", {}), (2, "agent", {}), (1, "retrieval", {}))
MIXES = {
    "team": Mix(_TEAM),
    "team as one client": Mix(_TEAM, shared=True),
    "batch as one client": Mix(((4, "person", {"pause_s": 600}), (2, "worker", {})), shared=True),
    "batch with its own key": Mix(((10, "person", {"pause_s": 600}), (4, "worker", {}))),
    "swapped agent": Mix(((6, "person", {}), (1, "agent", {"llm": "b"}))),
    "four slots": Mix(((30, "person", {}), (6, "agent", {}), (4, "worker", {"tokens": 100})), slots=4),
    "editors": Mix(((4, "person", {}), (3, "editor", {}), (1, "agent", {}))),
    "editors on four slots": Mix(((16, "person", {}), (6, "editor", {}), (6, "worker", {"tokens": 60})), slots=4),
    "four slots without timings": Mix(((20, "person", {}), (10, "worker", {"tokens": 60})), slots=4, timed=False),
    "people alone": Mix(((10, "person", {}),)),
    "small crowd": Mix(((12, "person", {}), (1, "agent", {}))),
    "crowd": Mix(((16, "person", {}), (1, "agent", {}))),
    "unlike jobs": Mix(
        (
            (4, "person", {}),
            (2, "worker", {}),
            (1, "worker", {"tokens": 400, "part": "essays"}),
            (1, "agent", {"step_s": 8}),
        )
    ),
    "many workers": Mix(((6, "person", {}), (32, "worker", {"tokens": 150}))),
    "poor predictions": Mix(_TEAM, error=1.2),
    "crowd alone": Mix(((20, "person", {}),)),
    "crowd with good predictions": Mix(((16, "person", {}),), error=0.4),
    "quick people and a batch": Mix(((5, "person", {"pause_s": 60}), (4, "worker", {"tokens": 150}))),
    "editors and a batch": Mix(((3, "person", {}), (4, "editor", {}), (4, "worker", {"tokens": 60}))),
}


def run(mix: Mix, seed: int, *, direct: bool, hours: float = HOURS) -> list[Ask]:
    """Every request of one run, in the order of their links' ids. The queue is told neither slots nor speeds."""
    backend = Deployment(
        parallel=mix.slots, timed=mix.timed, direct=direct, speed=SPEED, believed=Speed(), setup_s=0.02
    )
    office = Office(backend, seed, hours * 3600, mix.shared, mix.error)
    for count, name, settings in mix.clients:
        office.add(count, getattr(office, name), **settings)
    return backend.run().asks


def measure(asks: list[Ask]) -> dict[str, list[float]]:
    """By part, the seconds that people waited, or that each of a job's tasks took.

    A chat's wait is to its first token, and any other's to its end, or until its client hung up.
    """
    found, tasks = defaultdict(list), defaultdict(list)
    for ask in asks:
        if ask.task:
            tasks[ask.task].append(ask)
        elif ask.part in FOR_PEOPLE:
            found[ask.part].append((ask.first if ask.part == "chat" else ask.ended) - ask.at)
    for steps in tasks.values():
        found[steps[0].part].append(steps[-1].ended - steps[0].at)
    return found


@dataclass(frozen=True)
class Comparison:
    """One statistic of one part of a mix, in seconds."""

    part: str
    statistic: str
    direct: float
    served: float

    @property
    def kept(self) -> bool:
        return self.served <= 1.1 * self.direct + (0.2 if self.part in FOR_PEOPLE else 0)


def compare(mix: Mix, seeds: range, hours: float = HOURS) -> list[Comparison]:
    """People's mean and p95, and the mean time of jobs' tasks, over the runs of all seeds together.

    A mix with a batch has many times the requests and the tasks in an hour, so it is run on every fourth seed.
    """
    if any(name == "worker" for _, name, _ in mix.clients):
        seeds = seeds[::4]
    sides = [[measure(run(mix, seed, direct=direct, hours=hours)) for seed in seeds] for direct in (True, False)]
    found = []
    for part in sorted(sides[0][0], key=lambda part: (*FOR_PEOPLE, part).index(part)):
        pooled = [np.concatenate([each[part] for each in side]) for side in sides]
        found.append(Comparison(part, "mean", *(float(side.mean()) for side in pooled)))
        if part in FOR_PEOPLE:
            found.append(Comparison(part, "p95", *(float(np.percentile(side, 95)) for side in pooled)))
    return found


def trace_of(ask: Ask) -> Trace:
    """What `serve` would have recorded of a request, or `collect-traces` of one that went direct."""
    started = ask.ended if ask.started is None else ask.started
    first = ask.ended if ask.first is None else min(ask.first, ask.ended)
    fields = {
        "id": ask.link.id,
        "time": datetime.fromtimestamp(EPOCH + ask.at, UTC).isoformat(timespec="milliseconds"),
        "origin": "live",
        "model": ask.llm,
        "group": str(hash(ask.conversation)),
        "kind": ask.shape.kind or "chat",
        "status": "cancelled" if ask.cancelled else "ok",
        "output_tokens": round((ask.ended - first) * SPEED.output_tokens_per_s),
        "latency_ms": (ask.ended - ask.at) * 1000,
        "ttft_ms": (first - ask.at) * 1000 if ask.streamed and first < ask.ended else None,
    }
    if ask.timed:
        seconds = {"queue": started - ask.at, "load": ask.load_s, "prefill": ask.prefill_s, "generation": ask.seconds}
        fields |= {f"{name}_ms": value * 1000 for name, value in seconds.items()}
    if ask.ticket:
        held_ms = ((ask.ended if ask.sent is None else ask.sent) - ask.at) * 1000
        fields |= {"client": ask.client, "priority": "normal", "served_as": ask.link.role.name}
        fields |= {"follows": ask.link.follows, "held_ms": held_ms}
        fields.setdefault("queue_ms", held_ms + ask.backend_wait_s * 1000)
        fields |= {"predicted_tokens": ask.ticket.expected_tokens, "expected_s": ask.ticket.cost_s}
        fields |= {"replica": ask.replica, "slots": ask.slots}
    return Trace(**msgspec.structs.asdict(ask.shape) | fields)
