"""One queue for all replicas: what each waiting request would cost on each, and who gets the next free slot.

It has no clock and no sockets, so the proxy and the simulator run the same code.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from outlen.scheduling.cost import AnswerTiming, Rates, cached_tokens, shared_tokens
from outlen.scheduling.lanes import Admission, ReplicaState, Ticket
from outlen.scheduling.policy import Policy, Queue


class Reason(StrEnum):
    """Why a request is waiting. The values are for people to read."""

    down = "no backend is up for it"
    priority = "a higher priority goes first"
    people = "people go first"
    swap = "its LLM must be loaded"
    shorter = "shorter requests go first"
    earlier = "earlier requests go first"
    slot = "it is next for a slot"


@dataclass(frozen=True)
class _Opening:
    """The terms on which a replica could start a request for one LLM now."""

    admission: Admission = Admission.free_slot
    victims: Sequence[str] = ()  # the LLMs that it would evict


@dataclass(frozen=True)
class _Bid:
    """A replica's offer to start one request now."""

    rank: tuple[float, ...]  # the lowest bid wins
    replica: ReplicaState
    ticket: Ticket
    cost_s: float
    admission: Admission


class Dispatcher:
    """Gives free slots to waiting requests.

    Add a ticket, call `dispatch` whenever anything has changed, and `close` the ticket however it ends.
    """

    def __init__(self, policy: Policy, replicas: Sequence[ReplicaState], rates: Rates) -> None:
        self.replicas, self.rates = replicas, rates
        self.queue: Queue[Ticket] = Queue(policy)

    def add(self, ticket: Ticket) -> None:
        """Queue a new request."""
        ticket.cost_s = self.rates.speed(ticket.llm).seconds(ticket.context_tokens, ticket.expected_tokens)
        self.queue.add(ticket)

    def dispatch(self, now: float) -> list[Ticket]:
        """Fill every free slot, and return the tickets that got one."""
        started = []
        while self.queue.waiting:
            bids = [bid for replica in self.replicas if (bid := self._bid(replica, now))]
            if not bids:
                break
            bid = min(bids, key=lambda bid: bid.rank)
            bid.ticket.cost_s = bid.cost_s
            self.queue.start(bid.ticket, now)
            bid.replica.start(bid.ticket, now, bid.admission)
            started.append(bid.ticket)
        return started

    def next_trial(self, now: float) -> float:
        """When to call `dispatch` again if nothing else happens."""
        lanes = (lane for replica in self.replicas for lane in replica.lanes.values())
        return min((lane.slot_count.next_trial(now) for lane in lanes), default=math.inf)

    def reasons(self) -> dict[Ticket, Reason]:
        """Why each waiting request is waiting."""
        waiting = self.queue.waiting
        first = self.queue.choose(waiting, self._slots()) if waiting else None
        return {ticket: self._reason(ticket, first) for ticket in waiting} if first else {}

    def _reason(self, ticket: Ticket, first: Ticket) -> Reason:
        usable = [each for each in self.replicas if ticket.may_use is None or ticket.may_use(each.number)]
        if not usable:
            return Reason.down
        if self.queue.policy.reorder and first.tier < ticket.tier:
            return Reason.priority if first.priority < ticket.priority else Reason.people
        if all(each.needs_load(ticket.llm) or each.needs_reload(ticket) for each in usable):
            return Reason.swap
        if ticket is first:
            return Reason.slot
        return Reason.shorter if first.arrived > ticket.arrived else Reason.earlier

    def retry(self, ticket: Ticket, now: float) -> None:
        """Put a request whose replica failed back in the queue. It keeps its age."""
        self._vacate(ticket, now, None)
        self.queue.put_back(ticket)

    def close(self, ticket: Ticket, now: float, timing: AnswerTiming | None = None) -> None:
        """Remove a request, waiting or running. `timing` is that of its answer, if it got a whole one."""
        if ticket.run:
            self._vacate(ticket, now, timing)
        else:
            self.queue.waiting.remove(ticket)

    def _vacate(self, ticket: Ticket, now: float, timing: AnswerTiming | None) -> None:
        assert ticket.run is not None
        replica = ticket.run.replica
        # The other loaded LLMs have slots of their own, so their requests did not wait for this one.
        beside = set(replica.residency.loaded) - {ticket.llm} if replica.swaps else set()
        rivals = (other for other in self.queue.waiting if other.llm not in beside)
        self.queue.end(ticket, now, rivals, self._slots())
        replica.end(ticket, now, timing, self.rates)

    def _slots(self) -> int:
        return sum(replica.most_slots() for replica in self.replicas)

    def _bid(self, replica: ReplicaState, now: float) -> _Bid | None:
        """Choose the request that this replica would start now, if any."""
        waiting = self.queue.waiting
        openings = {llm: found for llm in {each.llm for each in waiting} if (found := _opening(replica, llm, now))}
        if not openings:
            return None
        waiting = [each for each in waiting if each.may_use is None or each.may_use(replica.number)]
        if waiting and any(opening.victims for opening in openings.values()):
            # Only the LLM of the oldest request may evict another, which arrival order would load next too. So the
            # loads are a subsequence of those that it would make, unless a client is let in ahead of its turn.
            due = {waiting[0].llm}
            if self.queue.policy.reorder:
                due.add(min(waiting, key=lambda each: each.tier).llm)
            openings = {llm: opening for llm, opening in openings.items() if not opening.victims or llm in due}
        offered = [each for each in waiting if each.llm in openings and not self._waits_for_cache(each, replica, now)]
        offered = _without_early_reloads(replica, offered)
        self._price(replica, offered, openings)
        while offered:
            ticket = self.queue.choose(offered, self._slots())
            opening = openings[ticket.llm]
            if replica.needs_reload(ticket) and replica.lane(ticket.llm).running:
                offered = [each for each in offered if each.llm != ticket.llm]  # it is next, once the lane is empty
                continue
            if opening.admission is Admission.trial or not any(replica.lane(llm).running for llm in opening.victims):
                return self._offer(replica, ticket, opening)
            # It is next, so let the LLMs that it evicts finish what they have.
            offered = [each for each in offered if each.llm != ticket.llm and each.llm not in opening.victims]
        return None

    def _offer(self, replica: ReplicaState, ticket: Ticket, opening: _Opening) -> _Bid:
        """Rank a bid: by a sure slot, then by evicting no LLM, then by ending soonest, then by a familiar prompt."""
        rank: tuple[float, ...] = ()
        if len(self.replicas) > 1:
            lane, active = replica.lane(ticket.llm), len(replica.running())
            crowding_s = self.rates.speed(ticket.llm).seconds(0, ticket.expected_tokens) * active / replica.slots(lane)
            shared = lane.cache.best_match(ticket.prefix)[0]
            rank = opening.admission, bool(opening.victims), ticket.cost_s + crowding_s, -shared, replica.last_used
        return _Bid(rank, replica, ticket, ticket.cost_s, opening.admission)

    def _waits_for_cache(self, ticket: Ticket, here: ReplicaState, now: float) -> bool:
        """Whether a busy replica that has its prompt cached should be free before this one could have read it."""
        if not (ticket.prefix and self.queue.policy.reorder):
            return False
        for other in self.replicas:
            if other is not here and (cached := other.cached(ticket)):
                saved_s = self.rates.speed(ticket.llm).seconds(cached - here.cached(ticket), 0)
                lane = other.lane(ticket.llm)
                ends = [each.run.started + each.cost_s for each in lane.running if each.run]
                # Predictions err, so the time that it has waited counts too, and ends the wait.
                deadline = ticket.arrived + min(saved_s, self.queue.policy.max_overtake_s)
                if len(ends) >= other.slots(lane) and max(min(ends), now) < deadline:
                    return ticket.may_use is None or ticket.may_use(other.number)
        return False

    def _price(self, replica: ReplicaState, offered: Sequence[Ticket], openings: dict[str, _Opening]) -> None:
        """Set each offered request's cost and harm on this replica.

        The cost is the load, the prefill that is not cached, and the output. The harm is what others then repeat.
        """
        for llm, opening in openings.items():
            speed, lane = self.rates.speed(llm), replica.lane(llm)
            tickets = [each for each in offered if each.llm == llm]
            load_s = reload_s = 0.0
            at_risk = None
            if replica.needs_load(llm):
                wanted = {each.llm for each in self.queue.waiting}.intersection(opening.victims)
                load_s, reload_s = speed.load_s, sum(self.rates.speed(other).load_s for other in wanted)
            elif len(offered) > 1:
                at_risk = lane.cache.at_risk(replica.slots(lane), [each.prefix for each in tickets])
            staying = lane.cache.kept(replica.slots(lane))[:-1]
            for ticket in tickets:
                harm_s = reload_s
                if at_risk:
                    # Reading it again would delay all that wait, to hasten this one past the few that need it.
                    prefix, tokens, users = at_risk
                    left = max(shared_tokens(prefix, ticket.prefix), cached_tokens(prefix, staying))
                    harm_s = speed.seconds(max(tokens - left, 0), 0) * max((len(offered) - 1) / users, 1)
                own_s = speed.seconds(ticket.context_tokens - replica.cached(ticket), ticket.expected_tokens)
                if not load_s and replica.needs_reload(ticket):
                    own_s += speed.load_s
                self.queue.price(ticket, load_s + own_s, harm_s)


def _without_early_reloads(replica: ReplicaState, offered: list[Ticket]) -> list[Ticket]:
    """Keep the requests with the load options that their LLM has, or that its oldest request asks for.

    Arrival order would load those next too, so there are no more reloads than it makes.
    """
    due = {each.llm: each.load_options for each in reversed(offered)}
    loaded = {llm: replica.lane(llm).load_options for llm in due if not replica.needs_load(llm)}
    return [each for each in offered if each.load_options in (due[each.llm], loaded.get(each.llm))]


def _opening(replica: ReplicaState, llm: str, now: float) -> _Opening | None:
    """The terms on which a replica could start a request for this LLM now, or None if it could not."""
    lane, residency = replica.lane(llm), replica.residency
    if len(lane.running) >= replica.slots(lane):
        if replica.told_slots is not None or replica.needs_load(llm) or now < replica.sure_slots_until:
            return None
        if lane.slot_count.may_try(len(lane.running), now):
            return _Opening(Admission.trial)
        return _Opening(Admission.pipelined) if replica.should_pipeline(lane) else None
    if not replica.needs_load(llm):
        return _Opening()
    victims = residency.victims(llm)
    lanes = [replica.lane(victim) for victim in victims]
    if any(each.running for each in lanes):
        if residency.is_evicting(llm):
            return None  # it may well stay loaded, which the load under way is about to show
        settled = all(replica.had_begun(each.run, now, now) for each in replica.running() if each.run)
        if settled and residency.might_fit(llm, now) and now >= replica.sure_slots_until:
            return _Opening(Admission.trial, victims)
        if any(len(each.running) >= replica.slots(each) for each in lanes):
            return None
    return _Opening(victims=victims)
