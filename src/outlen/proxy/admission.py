"""One queue for all replicas: who gets the next free slot."""

import asyncio
import math
import time
from dataclasses import dataclass
from functools import partial

from outlen.proxy.replicas import Pool, Replica
from outlen.scheduling.policy import Queue
from outlen.scheduling.rates import Rates, Speed


@dataclass(eq=False)
class Ticket:
    llm: str
    context_tokens: float
    expected_tokens: float
    arrived: float
    waited_s: float = 0.0
    replica: Replica | None = None  # while it holds a slot
    swapped: bool = False  # whether that slot began with a load
    started: float = 0.0
    granted: asyncio.Future[None] | None = None


def _reluctance(replica: Replica, llm: str) -> tuple[bool, int, bool, float]:
    """Above all evict no model. Then prefer the least busy replica, a warm one, and the one whose turn it is."""
    cold = replica.needs_load(llm)
    return cold and bool(replica.loaded), replica.active, cold, replica.started


class Admission:
    def __init__(self, pool: Pool, rates: Rates, *, slots: int, ageing: float, reorder: bool = True) -> None:
        self._pool, self._rates, self.slots, self._reorder = pool, rates, slots, reorder
        self._queue: Queue[Ticket] = Queue(ageing if reorder else 1)
        self._running: set[Ticket] = set()
        self._ranked_at: dict[str, Speed] = {}  # for each LLM that is waiting

    def __len__(self) -> int:
        return len(self._queue)

    def free(self) -> list[Replica]:
        return [replica for replica in self._pool.usable() if replica.active < self.slots]

    def waiting_tokens(self) -> list[float]:
        return [ticket.expected_tokens for ticket in self._queue]

    async def acquire(self, ticket: Ticket) -> Replica:
        """Wait for a slot. Whatever happens, `release` must follow. A retry keeps its age."""
        self._vacate(ticket)
        began = time.monotonic()
        ticket.granted = asyncio.get_running_loop().create_future()
        self._push(ticket)
        self.dispatch()
        try:
            await ticket.granted
        finally:
            ticket.waited_s += time.monotonic() - began
        assert ticket.replica is not None
        return ticket.replica

    def release(self, ticket: Ticket) -> None:
        self._queue.remove(ticket)
        self._vacate(ticket)
        # Ranks made at different speeds would not be comparable, as when the first reply replaces the defaults.
        if any(speed.differs(self._rates.speed(llm)) for llm, speed in self._ranked_at.items()):
            waiting, self._queue, self._ranked_at = list(self._queue), Queue(self._queue.ageing), {}
            for each in waiting:
                self._push(each)
        self.dispatch()

    def dispatch(self) -> None:
        """Fill every free slot."""
        while self._queue and (free := self.free()):
            llms = self._waiting_llms()
            offers = []
            for replica in free:
                swap_s = partial(self._swap_s, replica, llms)
                ticket = self._queue.peek(swap_s)
                assert ticket is not None  # the oldest request's LLM is always on offer
                offers.append((_reluctance(replica, ticket.llm), replica, swap_s))
            _, replica, swap_s = min(offers, key=lambda offer: offer[0])
            ticket = self._queue.pop(swap_s)
            assert ticket is not None and ticket.granted is not None
            if not ticket.granted.cancelled():
                self._occupy(ticket, replica)
                ticket.granted.set_result(None)
        if not self._queue:
            self._ranked_at.clear()

    def next_free_s(self) -> float:
        """When a slot, and so a place in the queue, is expected to come free."""
        now = time.monotonic()
        return min((each.started + self._seconds(each) - now for each in self._running), default=0.0)

    def _seconds(self, ticket: Ticket) -> float:
        return self._rates.speed(ticket.llm).seconds(ticket.context_tokens, ticket.expected_tokens)

    def _push(self, ticket: Ticket) -> None:
        if not self._reorder:
            self._queue.push(ticket, 0.0, ticket.arrived)
            return
        speed = self._ranked_at.setdefault(ticket.llm, self._rates.speed(ticket.llm))
        expected_s = speed.seconds(ticket.context_tokens, ticket.expected_tokens)
        self._queue.push(ticket, expected_s, ticket.arrived, ticket.llm)

    def _waiting_llms(self) -> list[str]:
        """The LLM of the oldest request comes first."""
        llms = list(dict.fromkeys(each.llm for each in sorted(self._queue, key=lambda each: each.arrived)))
        self._ranked_at = {llm: speed for llm, speed in self._ranked_at.items() if llm in llms}
        return llms

    def _swap_s(self, replica: Replica, llms: list[str], llm: object) -> float:
        """A load is made only for the LLM of the oldest request, which arrival order would load next too.

        So a replica's loads are a subsequence of those that first come first served would make, never more.
        """
        if not isinstance(llm, str) or not replica.needs_load(llm):
            return 0.0
        if llm != llms[0]:
            return math.inf
        # Whatever it evicts must be loaded again for the requests that are waiting for it.
        return sum(self._rates.speed(each).load_s for each in llms if each == llm or each in replica.loaded)

    def _occupy(self, ticket: Ticket, replica: Replica) -> None:
        ticket.replica, ticket.swapped = replica, replica.needs_load(ticket.llm)
        ticket.started = replica.started = time.monotonic()
        self._running.add(ticket)
        replica.active += 1
        if ticket.swapped:
            # Assume that it holds one model at a time, until Ollama says that it holds more.
            replica.loaded = {ticket.llm}
            replica.loads += 1
            replica.loading += 1

    def _vacate(self, ticket: Ticket) -> None:
        if replica := ticket.replica:
            replica.active -= 1
            replica.loading -= ticket.swapped
            ticket.replica = None
            self._running.discard(ticket)
