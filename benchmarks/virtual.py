"""The dispatcher in front of Ollama-like servers, on a simulated clock. Each has its own queue, cache and LLMs."""

import bisect
import heapq
import itertools
import math
import random
from dataclasses import dataclass

from outlen.protocols.requests.shape import EMPTY, Shape
from outlen.scheduling.chains import Chains
from outlen.scheduling.cost import AnswerTiming, Rates, Speed, prefix_of_text
from outlen.scheduling.dispatcher import Dispatcher
from outlen.scheduling.lanes import ReplicaState, Ticket
from outlen.scheduling.policy import SERVE_DEFAULTS, Priority

SPEED = Speed(prefill_tokens_per_s=100, output_tokens_per_s=100, load_s=3)


@dataclass(eq=False)
class Ask:
    at: float
    seconds: float  # of output
    text: str = ""
    llm: str = "a"
    client: object = ""
    priority: Priority = Priority.normal
    predicted: float | None = None
    shape: Shape = EMPTY
    streamed: bool = True
    conversation: object = None
    options: tuple = ()  # a change has the LLM loaded anew
    gives_up: float = math.inf  # when its client hangs up
    part: str = ""  # what it truly is, such as chat, title or agent
    task: str | None = None  # the job's task that it belongs to
    then: object = None  # makes the next request, if any, given the time at which this one ends
    started = first = ended = sent = replica = slots = link = ticket = load_s = prefill_s = None
    cancelled = timed = False
    backend_wait_s = 0.0  # as the dispatcher saw it

    @property
    def wait(self):
        return self.started - self.at


def common_length(one, other):
    return bisect.bisect_left(range(len(one)), True, key=lambda end: one[: end + 1] != other[: end + 1])


class Server:
    def __init__(self, parallel, fit, keeps, loaded, speed):
        self.parallel, self.fit, self.keeps, self.loaded = parallel, fit, keeps or parallel, list(loaded)
        self.queue, self.running, self.cache, self.options, self.loads, self.prefilled = [], [], {}, {}, 0, 0
        self.speed = speed

    def starts(self):
        """In order. One that needs a load holds up the rest until an LLM is idle."""
        for ask in list(self.queue):
            load_s = 0
            if ask.llm not in self.loaded or ask.options != self.options.get(ask.llm, ()):
                idle = [llm for llm in self.loaded if all(each.llm != llm for each in self.running)]
                if ask.llm in self.loaded:
                    idle = [llm for llm in idle if llm == ask.llm]
                if ask.llm in self.loaded or len(self.loaded) >= self.fit:
                    if not idle:
                        return
                    self.loaded.remove(idle[0])
                self.loaded.append(ask.llm)
                self.loads, load_s = self.loads + 1, self.speed.load_s
                self.cache[ask.llm], self.options[ask.llm] = [], ask.options
            if sum(each.llm == ask.llm for each in self.running) < self.parallel:
                kept = self.cache.setdefault(ask.llm, [])
                cached = max((common_length(ask.text, text) for text in kept), default=0)
                kept[:] = [ask.text, *(text for text in kept if text[:500] != ask.text[:500])][: self.keeps]
                self.prefilled += (len(ask.text) - cached) / 4
                self.queue.remove(ask)
                self.running.append(ask)
                yield ask, load_s, self.speed.seconds((len(ask.text) - cached) / 4, 0)


class Deployment:
    """`slots` is what the dispatcher is told, and `parallel` what is true. `direct` sends every request on at once."""

    def __init__(self, policy=SERVE_DEFAULTS, slots=None, parallel=1, fit=1, keeps=None, loaded="a", replicas=1, **how):
        self.speed = how.get("speed", SPEED)
        self.servers = [Server(parallel, fit, keeps, loaded, self.speed) for _ in range(replicas)]
        self.states = [ReplicaState(number, slots) for number in range(replicas)]
        self.dispatcher = Dispatcher(policy, self.states, Rates(how.get("believed", self.speed)))
        self.direct, self.replies, self.asks = how.get("direct"), how.get("replies", "streamed"), []
        self.setup_s = how.get("setup_s", 0)  # spent on each request before it joins the server's queue
        self.timed = how.get("timed", self.replies != "untimed")  # whether replies give the server's own timings
        self._chains = Chains()
        self._rng = random.Random(0)
        self._events, self._order, self._tickets, self.now = [], itertools.count(), {}, 0.0
        for state in self.states:
            state.swaps, state.residency.max_loaded = True, how.get("max_loaded")
        if how.get("lists", True):  # its loaded LLMs
            self._probe()

    def spawn(self, client):
        """Run a generator of requests. Each is sent at its `at`, and the generator goes on when it has ended."""

        def resume(now=None):
            if ask := next(client, None):
                ask.then = resume
            return ask

        if first := resume():
            self._send(first)

    def worker(self, count, seconds, at=0.0, **fields):
        """Sends `count` requests, each as soon as the last is answered."""
        self.spawn(Ask(max(at, self.now) + 0.01, seconds, **fields) for _ in range(count))

    def run(self, asks=()):
        for ask in asks:
            self._send(ask)
        while self._events:
            self.now, _, event = heapq.heappop(self._events)
            event()
            for ticket in self.dispatcher.dispatch(self.now):
                self._forward(self._tickets[ticket], ticket.run.replica.number)
            for server in self.servers:
                for started in server.starts():
                    self._start(*started)
            if (trial := self.dispatcher.next_trial(self.now)) < min([math.inf, *(e[0] for e in self._events[:1])]):
                self._at(trial, lambda: None)
        assert all(ask.ended for ask in self.asks) and not self.dispatcher.queue.waiting
        return self

    @property
    def mean_latency(self):
        return sum(ask.ended - ask.at for ask in self.asks) / len(self.asks)

    def _at(self, moment, event):
        heapq.heappush(self._events, (moment, next(self._order), event))

    def _probe(self):
        for state, server in zip(self.states, self.servers, strict=True):
            if not any(ask.first > self.now for ask in server.running):
                state.residency.told(server.loaded, self.now)
        if self._events or not self.now:
            self._at(self.now + 2, self._probe)

    def _send(self, ask):
        def arrive():
            sent = {"streamed": ask.streamed, "conversation": ask.conversation}
            ask.link = self._chains.arrive(str(number), ask.at, ask.client, ask.shape, **sent)
            if self.direct:
                return self._forward(ask, 0)
            tokens = (ask.predicted or ask.seconds) * self.speed.output_tokens_per_s
            sizes = {"context_tokens": len(ask.text) / 4, "expected_tokens": tokens, "prefix": prefix_of_text(ask.text)}
            ask.ticket = Ticket(ask.at, ask.link, ask.priority, llm=ask.llm, load_options=ask.options, **sizes)
            self._tickets[ask.ticket] = ask
            self.dispatcher.add(ask.ticket)

        number = len(self.asks)
        self.asks.append(ask)
        self._at(ask.at, arrive)
        if ask.gives_up < math.inf:
            self._at(ask.gives_up, lambda: self._end(ask, None))

    def _forward(self, ask, number):
        def join():
            if not ask.ended:
                self.servers[number].queue.append(ask)

        ask.sent, ask.replica, ask.slots = self.now, number, self.states[number].most_slots()
        self._at(self.now + self.setup_s * self._rng.uniform(0.5, 1.5), join)

    def _start(self, ask, load_s, prefill_s):
        def begin():
            if not ask.ended:
                ask.ticket.run.replica.first_output(ask.ticket.run, self.now)

        ask.started, ask.first = self.now, self.now + load_s + prefill_s
        ask.load_s, ask.prefill_s = load_s, prefill_s
        streamed = self.replies == "streamed" and ask.streamed
        if streamed and not self.direct:
            self._at(ask.first + 0.01, begin)
        parts = (prefill_s, ask.seconds, load_s) if self.timed else (0, 0, 0)
        tokens, ends = round(ask.seconds * self.speed.output_tokens_per_s), ask.first + ask.seconds
        first_s = ask.first - ask.sent if streamed else None
        timing = AnswerTiming(len(ask.text) / 4, tokens, ends - ask.sent, first_s, *parts)
        self._at(ends, lambda: self._end(ask, timing))

    def _end(self, ask, timing):
        """End a request with its answer, or without `timing` because its client hung up."""
        if ask.ended:
            return
        ask.ended, ask.cancelled = self.now, timing is None
        for server in self.servers:
            server.queue = [each for each in server.queue if each is not ask]
            server.running = [each for each in server.running if each is not ask]
        self._chains.end(ask.link, self.now, answered=not ask.cancelled)
        ask.timed = self.timed and not ask.cancelled
        if not self.direct:
            if ask.ticket.run:
                ask.backend_wait_s = ask.ticket.run.backend_wait_s
            self.dispatcher.close(ask.ticket, self.now, timing)
        if following := ask.then and ask.then(self.now):
            self._send(following)
