"""Run requests through `serve`'s queue on a simulated clock, for `simulate` and `waits` alike."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from outlen.evaluation.metrics import Floats, Ints
from outlen.scheduling.chains import Chains, Link, Role
from outlen.scheduling.cost import Prefix, Rates, Speed
from outlen.scheduling.dispatcher import Dispatcher
from outlen.scheduling.lanes import ReplicaState, Ticket
from outlen.scheduling.policy import DEFAULT_MAX_QUEUE, SERVE_DEFAULTS, Policy, Priority, Queue
from outlen.traces.record import Trace


@dataclass(frozen=True)
class Sharing:
    """What the prompt cache needs to know of each request."""

    prefixes: list[Prefix]  # only as far as another trace shares them, so a trace that is drawn twice is no hit
    context: Floats  # tokens
    tokens_per_second: float  # of prefill, uncached

    def of(self, rows: Ints) -> "Sharing":
        return replace(self, prefixes=[self.prefixes[row] for row in rows], context=self.context[rows])


class Timeline(NamedTuple):
    """When each request arrives and ends, and how long it waits for its answer to begin."""

    arrived: Floats
    wait: Floats
    ended: Floats

    @property
    def service(self) -> Floats:
        return self.ended - self.arrived - self.wait


def role_named(name: str | None) -> Role:
    """The role that a trace names. Any other name, or none, means a person."""
    return Role.__members__.get(name or "", Role.person)


def priority_named(name: str | None) -> Priority:
    """The priority that a trace names. Any other name, or none, means normal."""
    return Priority.__members__.get(name or "", Priority.normal)


def links_of(traces: Sequence[Trace], first: int = 0) -> list[Link]:
    """Link traces as `serve` would have, from their times. A link's id is its position, counted from `first`."""
    events = []
    for row, trace in enumerate(traces):
        if (arrived := trace.timestamp) is not None and trace.latency_ms is not None:
            # Times are rounded, so an end is put a little early, lest it come after the request that it set off.
            events += [(arrived, False, row), (arrived + max(trace.latency_ms - 5, 0) / 1000, True, row)]
    chains, links = Chains(), [Link(f"row {first + row}") for row in range(len(traces))]
    for now, is_end, row in sorted(events):
        trace = traces[row]
        if is_end:
            chains.end(links[row], now, answered=trace.status == "ok")
        else:
            links[row] = chains.arrive(links[row].id, now, trace.client, trace, conversation=trace.group)
    return links


class _PlainSlots:
    """Stands in for the dispatcher where there is no prompt cache to weigh, and is many times as fast."""

    def __init__(self, policy: Policy, slots: int) -> None:
        self.queue: Queue[Ticket] = Queue(policy)
        self.add = self.queue.add
        self._slots = self._free = slots

    def dispatch(self, now: float) -> list[Ticket]:
        if not (self._free and self.queue.waiting):
            return []
        self._free -= 1
        self.queue.start(ticket := self.queue.choose(self.queue.waiting, self._slots), now)
        return [ticket]

    def close(self, ticket: Ticket, now: float) -> None:
        self._free += 1
        self.queue.end(ticket, now, self.queue.waiting, self._slots)


def run_queue(
    after: Floats,
    service: Floats,
    expected: Floats,
    slots: int = 1,
    policy: Policy = SERVE_DEFAULTS,
    *,
    replicas: int = 1,
    links: Sequence[Link] | None = None,
    priorities: Sequence[Priority] | None = None,
    follows: Ints | None = None,
    patience: Floats | None = None,
    sharing: Sharing | None = None,
) -> Timeline:
    """Serve requests that take `service` seconds, and are `expected` to take others. None is interrupted.

    A request arrives `after` seconds from the end of the earlier row that it `follows`, or from 0 if that is -1.
    Its client leaves `patience` seconds later, and from then on it takes no time. With `sharing`, the seconds are
    those of output alone, and each slot keeps its last prompt, as on Ollama.

    As in `serve`, one that finds a free slot takes it, even if a shorter one arrives an instant later. Those that find
    the queue full wait their turn to join it, as clients that try again after a 429 would.
    """
    dispatcher: Dispatcher | _PlainSlots = _PlainSlots(policy, replicas * slots)
    if sharing:
        rates = Rates(Speed(sharing.tokens_per_second, output_tokens_per_s=1))  # so that a token stands for a second
        dispatcher = Dispatcher(policy, [ReplicaState(number, slots) for number in range(replicas)], rates)
    arrived, service_s, expected_s = after.tolist(), service.tolist(), expected.tolist()
    links, priorities = links or [Link()] * len(after), priorities or [Priority.normal] * len(after)
    started, ended = arrived.copy(), arrived.copy()
    followers: dict[int, list[int]] = {}
    for row, before in enumerate([-1] * len(after) if follows is None else follows.tolist()):
        followers.setdefault(before, []).append(row)
    coming = sorted((arrived[row], row) for row in followers.get(-1, ()))  # a heap
    running: list[tuple[float, int, Ticket]] = []  # a heap, by when each ends
    waiting: dict[Ticket, int] = {}  # each one's row
    now = -math.inf
    while coming or running:
        if running and (not coming or running[0][0] <= coming[0][0] or len(waiting) >= DEFAULT_MAX_QUEUE):
            now, row, ticket = heapq.heappop(running)
            dispatcher.close(ticket, now)
            for follower in followers.get(row, ()):
                arrived[follower] += now
                heapq.heappush(coming, (arrived[follower], follower))
        else:
            moment, row = heapq.heappop(coming)
            now, ticket = max(now, moment), Ticket(moment, links[row], priorities[row], expected_s[row])
            if sharing:
                ticket.context_tokens, ticket.prefix = float(sharing.context[row]), sharing.prefixes[row]
                ticket.expected_tokens = expected_s[row]
            dispatcher.add(ticket)
            waiting[ticket] = row
        for ticket in dispatcher.dispatch(now):
            row = waiting.pop(ticket)
            ends = now + service_s[row]
            if sharing and ticket.run:
                ends += (ticket.context_tokens - ticket.run.cached_tokens) / sharing.tokens_per_second
            if patience is not None:
                ends = min(ends, max(now, ticket.arrived + patience[row]))
            started[row], ended[row] = now, ends
            heapq.heappush(running, (ends, row, ticket))
    return Timeline(np.array(arrived), np.subtract(started, arrived), np.array(ended))
