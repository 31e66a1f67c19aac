"""A replica as the scheduler sees it: a lane of slots for each loaded LLM, and what its replies have shown."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from enum import IntEnum

from outlen.scheduling.capacity import Residency, SlotCount
from outlen.scheduling.chains import Role
from outlen.scheduling.cost import MAX_LLMS, AnswerTiming, Prefix, PromptCache, Rates, cached_tokens
from outlen.scheduling.policy import Entry

_SETUP_S = 0.1  # what Ollama spends on a request before it needs a slot, until its replies tell
_REFUSED_PAUSE_S = 30.0
_SETUP_MATTERS = 0.03  # as a share of a request's time


class Admission(IntEnum):
    """The grounds on which a request is sent to a backend, best first."""

    free_slot = 0
    trial = 1  # to find out whether there is room
    pipelined = 2  # ahead of its slot, so that the backend can set it up meanwhile


@dataclass(eq=False, slots=True, kw_only=True)
class Ticket(Entry):
    """A request, by what its cost depends on."""

    llm: str = ""
    context_tokens: float = 0.0
    expected_tokens: float = 0.0
    prefix: Prefix = ()
    load_options: Hashable = ()  # settings that its LLM must be loaded with, such as the size of the context
    may_use: Callable[[int], bool] | None = None  # takes a replica's number; None allows all
    run: "Placement | None" = None  # while it holds a slot


@dataclass(eq=False)
class Lane:
    """The slots and the prompt cache of one LLM on one replica."""

    slot_count: SlotCount
    cache: PromptCache = field(default_factory=PromptCache)
    running: list[Ticket] = field(default_factory=list)
    load_options: Hashable = None  # those of the last request, if there was one
    fastest: float = 0.0  # tokens a second, of any whole reply
    setup_s: float = _SETUP_S
    last_held_s: float = math.inf  # how long the latest request held a slot


@dataclass(eq=False)
class Placement:
    """A request's stay on a replica, with what was known when it was sent."""

    replica: "ReplicaState"
    lane: Lane
    started: float
    ahead: list["Placement"]  # those on the replica when it was sent, until it is seen to have begun
    position: int  # how many were then in its lane, itself included
    admission: Admission
    loads: bool  # whether its LLM had to be loaded
    cached_tokens: float  # as supposed
    match: tuple[float, int]  # see PromptCache.best_match
    llm: str
    began: float = math.inf  # by when it was seen to have its slot
    entered: float = -math.inf  # when a slot last came free while it waited in the backend
    ended: float = math.inf

    @property
    def backend_wait_s(self) -> float:
        """How long it waited for a slot inside the backend, as far as the ends of other requests show."""
        return max(min(self.entered, self.began) - self.started, 0.0)


class ReplicaState:
    """What runs on one replica, and what has been learnt of it."""

    def __init__(self, number: int, slots: int | None, trial_pause_s: float = 1.0) -> None:
        self.number = number
        self.told_slots = slots  # for each loaded LLM; None has them learnt
        self.swaps = False  # if not, one lane serves every name
        self.residency = Residency()
        self.lanes: dict[str, Lane] = {}
        self.last_used = -math.inf
        self.sure_slots_until = -math.inf  # until then it gets no trial, and nothing ahead of its slot
        self._trial_pause_s = trial_pause_s

    def lane(self, llm: str) -> Lane:
        """An LLM's lane. A request that names no LLM is taken to be for the one used last."""
        name = llm if self.swaps else ""
        if self.swaps and not llm and self.residency.loaded:
            name = self.residency.loaded[-1]
        if name not in self.lanes:
            if len(self.lanes) >= MAX_LLMS:  # the names are the clients' own
                self.lanes = {k: v for k, v in self.lanes.items() if v.running or k in self.residency.loaded}
            self.lanes[name] = Lane(SlotCount(self._trial_pause_s))
        return self.lanes[name]

    def slots(self, lane: Lane) -> int:
        return self.told_slots or lane.slot_count.count

    def most_slots(self) -> int:
        """The slots of its widest lane."""
        return self.told_slots or max([lane.slot_count.count for lane in self.lanes.values()], default=1)

    def running(self) -> list[Ticket]:
        """The requests in all of its lanes."""
        return [ticket for lane in self.lanes.values() for ticket in lane.running]

    def needs_load(self, llm: str) -> bool:
        return self.swaps and bool(llm) and llm not in self.residency.loaded

    def needs_reload(self, ticket: Ticket) -> bool:
        """Whether its LLM was last used with other load options."""
        return self.swaps and self.lane(ticket.llm).load_options not in (None, ticket.load_options)

    def cached(self, ticket: Ticket) -> float:
        """How many of a request's tokens it is thought to have cached."""
        if not ticket.prefix or self.needs_load(ticket.llm) or self.needs_reload(ticket):
            return 0.0
        lane = self.lane(ticket.llm)
        return min(cached_tokens(ticket.prefix, lane.cache.kept(self.slots(lane))), ticket.context_tokens)

    def should_pipeline(self, lane: Lane) -> bool:
        """Whether to send a request before its slot is free.

        Ollama sets a request up while it waits for a slot. Holding each until a slot is free would leave the slot
        idle for that long, which adds a fifth to a batch job's short requests.
        """
        if self.told_slots is not None or len(lane.running) >= 2 * lane.slot_count.count:
            return False
        brief_s = min(lane.setup_s / _SETUP_MATTERS, 2 * self._trial_pause_s)
        links = (each.link for each in lane.running)
        return lane.last_held_s < brief_s and any(link.role is Role.job or link.number for link in links)

    def start(self, ticket: Ticket, now: float, admission: Admission) -> None:
        """Give a request a slot."""
        lane, loads = self.lane(ticket.llm), self.needs_load(ticket.llm) or self.needs_reload(ticket)
        if loads:
            lane.cache.clear()
        ticket.run = Placement(
            self,
            lane,
            now,
            ahead=[other.run for other in self.running() if other.run],
            position=len(lane.running) + 1,
            admission=admission,
            loads=loads,
            cached_tokens=self.cached(ticket),
            match=lane.cache.best_match(ticket.prefix),
            llm=ticket.llm,
        )
        lane.running.append(ticket)
        lane.load_options = ticket.load_options
        lane.cache.add(ticket.prefix)
        if self.swaps and ticket.llm:
            self.residency.use(ticket.llm, now)
        self.last_used = now

    def refused(self, run: Placement, now: float) -> bool:
        """Note that the backend had no room for a request. Return whether that was sent without a sure slot."""
        if run.admission is Admission.free_slot:
            return False
        self.sure_slots_until = now + _REFUSED_PAUSE_S
        return True

    def first_output(self, run: Placement, now: float) -> None:
        """Note that an answer has begun, which shows what runs beside it."""
        # One that was pipelined begins just as another ends, and the proxy may hear of the two in either order.
        if run.admission is not Admission.pipelined:
            self._learn_capacity(run, now, now)

    def had_begun(self, run: Placement, by: float, later_sent: float) -> bool:
        """Whether a request had its slot `by` some time, as against one sent later, which can pass it in its setup."""
        return run.began <= by or run.started <= later_sent - self._doubt_s(run.lane)

    def _doubt_s(self, lane: Lane) -> float:
        """How far apart two events must be for the proxy to be sure of their order in the backend."""
        return max(self._trial_pause_s / 2, 3 * lane.setup_s)

    def _learn_capacity(self, run: Placement, by: float, now: float) -> None:
        """Learn of slots and loaded LLMs from what was still running `by` the time that an answer had begun."""
        if run.began < math.inf:
            return
        beside = [other for other in run.ahead if other.ended > by and self.had_begun(other, by, run.started)]
        run.lane.slot_count.learn(run.position, 1 + sum(other.lane is run.lane for other in beside), now)
        after = {other.llm for other in run.ahead if other.ended <= by}
        self.residency.answered(run.llm, {other.llm for other in beside}, after, now)
        run.began, run.ahead = by, []

    def end(self, ticket: Ticket, now: float, timing: AnswerTiming | None, rates: Rates) -> None:
        """Free a request's slot, and learn from it. `timing` is None unless it ended with a whole answer."""
        run = ticket.run
        assert run is not None
        lane = run.lane
        if timing:
            self._learn_capacity(run, max(now - _least_output_s(timing, lane, self._doubt_s(lane)), run.started), now)
            _learn_speed(ticket, run, timing, rates)
        elif run.loads and run.began == math.inf:
            self.residency.failed(ticket.llm)
        without_slot = [each.run for each in lane.running[self.slots(lane) :] if each.run]
        if any(each.admission is Admission.trial for each in without_slot):
            lane.slot_count.pause(now)
        if ticket.link.role is not Role.background and not ticket.link.completion:  # which are brief, but no batch
            lane.last_held_s = now - max(run.started, run.entered)
        for each in without_slot:  # the slot is for the first, unless another has passed it in its setup
            each.entered = now
        lane.running.remove(ticket)
        run.ended, run.ahead, ticket.run = now, [], None


def _least_output_s(timing: AnswerTiming, lane: Lane, doubt_s: float) -> float:
    """How long an answer was surely being written: as timed, less `doubt_s`, or half of what the fastest would take."""
    if timed_s := timing.output_s or (timing.first_output_s and timing.total_s - timing.first_output_s):
        return max(timed_s - doubt_s, timed_s / 2)
    return timing.output_tokens / lane.fastest / 2 if lane.fastest else 0.0


def _learn_speed(ticket: Ticket, run: Placement, timing: AnswerTiming, rates: Rates) -> None:
    lane, waited = run.lane, run.admission is not Admission.free_slot
    if not (run.loads or waited):
        lane.fastest = max(lane.fastest, timing.output_tokens / max(timing.total_s, 1e-6))
        if timing.output_s:
            lane.setup_s += (timing.total_s - timing.prefill_s - timing.output_s - lane.setup_s) / 4
    if timing.output_s or not waited:  # the proxy's own clock would count a wait inside the backend
        rates.learn(ticket.llm, _with_cache(ticket, run, timing, rates), swapped=run.loads)


def _with_cache(ticket: Ticket, run: Placement, timing: AnswerTiming, rates: Rates) -> AnswerTiming:
    """Learn whether the cache still had the prompt, and fill in the cached tokens where the server does not tell."""
    shared, age = run.match
    share, told = min(shared / max(ticket.context_tokens, 1), 1.0), timing.cached_tokens
    prefill_s, hit = timing.prefill_s or timing.first_output_s, run.cached_tokens > 0
    if share >= 0.5:  # less would be too little to tell a hit by its time
        if told is not None:
            hit = told > share * timing.context_tokens / 2
            run.lane.cache.learn(age, hit)
        elif prefill_s:
            hit = prefill_s < rates.speed(ticket.llm).seconds(timing.context_tokens * (1 - share / 2), 0)
            run.lane.cache.learn(age, hit)
    if told is not None:
        return timing
    return replace(timing, cached_tokens=share * timing.context_tokens if hit else 0.0)
