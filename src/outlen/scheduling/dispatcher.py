"""One queue for all replicas: what each waiting request would cost on each, and who gets the next free slot.

It has no clock and no sockets, so the proxy and the simulator run the same code.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from outlen.scheduling.cache import cached_tokens, shared_tokens
from outlen.scheduling.lanes import ReplicaState, Room, Ticket
from outlen.scheduling.policy import Policy, Queue
from outlen.scheduling.rates import Rates, Timing


@dataclass(frozen=True)
class _Opening:
    """The terms on which a replica could start a request for one LLM now."""

    room: Room = Room.free
    victims: Sequence[str] = ()  # the LLMs that it would evict


@dataclass(frozen=True)
class _Bid:
    reluctance: tuple[float, ...]
    replica: ReplicaState
    ticket: Ticket
    cost_s: float
    room: Room


class Dispatcher:
    """Add a ticket, call `dispatch` whenever anything has changed, and `close` the ticket however it ends."""

    def __init__(self, policy: Policy, replicas: Sequence[ReplicaState], rates: Rates) -> None:
        self.replicas, self.rates = replicas, rates
        self.queue: Queue[Ticket] = Queue(policy)

    def add(self, ticket: Ticket) -> None:
        ticket.cost_s = self.rates.speed(ticket.llm).seconds(ticket.context_tokens, ticket.expected_tokens)
        self.queue.add(ticket, self._slots())

    def dispatch(self, now: float) -> list[Ticket]:
        """Fill every free slot, and return the tickets that got one."""
        started = []
        while self.queue.waiting and (bids := [bid for each in self.replicas if (bid := self._bid(each, now))]):
            bid = min(bids, key=lambda bid: bid.reluctance)
            bid.ticket.cost_s = bid.cost_s
            self.queue.start(bid.ticket)
            bid.replica.start(bid.ticket, now, bid.room)
            started.append(bid.ticket)
        return started

    def next_trial(self, now: float) -> float:
        """When to call `dispatch` again if nothing else happens."""
        lanes = (lane for replica in self.replicas for lane in replica.lanes.values())
        return min((lane.learnt.next_trial(now) for lane in lanes), default=math.inf)

    def retry(self, ticket: Ticket, now: float) -> None:
        """Its replica failed. It keeps its age."""
        self._vacate(ticket, now, None)
        self.queue.put_back(ticket)

    def close(self, ticket: Ticket, now: float, timing: Timing | None = None) -> None:
        if ticket.run:
            self._vacate(ticket, now, timing)
        else:
            self.queue.waiting.remove(ticket)
        self.queue.close(ticket)

    def _vacate(self, ticket: Ticket, now: float, timing: Timing | None) -> None:
        assert ticket.run is not None
        replica = ticket.run.replica
        beside = (
            set(replica.residency.loaded) - {ticket.llm} if replica.swaps else set()
        )  # they have slots of their own
        rivals = (other for other in self.queue.waiting if other.llm not in beside)
        self.queue.end(ticket, now, rivals, self._slots())
        replica.end(ticket, now, timing, self.rates)

    def _slots(self) -> int:
        return sum(replica.most_slots() for replica in self.replicas)

    def _bid(self, replica: ReplicaState, now: float) -> _Bid | None:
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
                due.add(min(waiting, key=lambda each: each.account.tier).llm)
            openings = {llm: opening for llm, opening in openings.items() if not opening.victims or llm in due}
        offered = [each for each in waiting if each.llm in openings and not self._awaits_home(each, replica, now)]
        self._price(replica, offered, openings)
        while offered:
            ticket = self.queue.choose(offered, self._slots(), now)
            opening = openings[ticket.llm]
            if opening.room is Room.unknown or not any(replica.lane(llm).running for llm in opening.victims):
                return self._offer(replica, ticket, opening)
            # It is next, so let the LLMs that it evicts finish what they have.
            offered = [each for each in offered if each.llm != ticket.llm and each.llm not in opening.victims]
        return None

    def _offer(self, replica: ReplicaState, ticket: Ticket, opening: _Opening) -> _Bid:
        """Above all take a sure slot and evict no LLM. Then go where it ends soonest, then to where it has been."""
        reluctance: tuple[float, ...] = ()
        if len(self.replicas) > 1:
            lane, active = replica.lane(ticket.llm), len(replica.running())
            crowding_s = self.rates.speed(ticket.llm).seconds(0, ticket.expected_tokens) * active / replica.slots(lane)
            familiar = lane.cache.best_match(ticket.prefix)[0]
            reluctance = opening.room, bool(opening.victims), ticket.cost_s + crowding_s, -familiar, replica.used
        return _Bid(reluctance, replica, ticket, ticket.cost_s, opening.room)

    def _awaits_home(self, ticket: Ticket, here: ReplicaState, now: float) -> bool:
        """Whether a busy replica that has its prompt cached should be free before this one could have read it."""
        if not (ticket.prefix and self.queue.policy.reorder):
            return False
        for home in self.replicas:
            if home is not here and (cached := home.cached(ticket)):
                saved_s = self.rates.speed(ticket.llm).seconds(cached - here.cached(ticket), 0)
                lane = home.lane(ticket.llm)
                ends = [other.run.started + other.cost_s for other in lane.running if other.run]
                # Predictions err, so the time that it has waited counts too, and ends the wait.
                deadline = ticket.arrived + min(saved_s, self.queue.policy.max_overtake_s)
                if len(ends) >= home.slots(lane) and max(min(ends), now) < deadline:
                    return ticket.may_use is None or ticket.may_use(home.number)
        return False

    def _price(self, replica: ReplicaState, offered: Sequence[Ticket], openings: dict[str, _Opening]) -> None:
        """The cost is the load, the prefill that is not cached, and the output. The harm is what others then repeat."""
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
                self.queue.price(ticket, load_s + own_s, harm_s)


def _opening(replica: ReplicaState, llm: str, now: float) -> _Opening | None:
    lane, residency = replica.lane(llm), replica.residency
    if len(lane.running) >= replica.slots(lane):
        if replica.told_slots is not None or replica.needs_load(llm):
            return None
        if lane.learnt.may_try(len(lane.running), now):
            return _Opening(Room.unknown)
        return _Opening(Room.taken) if replica.should_send_ahead(lane) else None
    if not replica.needs_load(llm):
        return _Opening()
    victims = residency.victims(llm)
    lanes = [replica.lane(victim) for victim in victims]
    if any(each.running for each in lanes):
        if residency.is_evicting(llm):
            return None  # it may well stay loaded, which the load under way is about to show
        if residency.might_fit(llm, now):
            return _Opening(Room.unknown, victims)
        if any(len(each.running) >= replica.slots(each) for each in lanes):
            return None
    return _Opening(victims=victims)
