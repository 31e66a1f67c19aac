"""The queue policy, shared by `simulate` and `serve`: shortest expected time first, with continuous ageing.

A waiting request's rank is `expected_s - ageing * seconds waited`, lowest first. Every request ages at the same rate,
so the order of two never changes, and a heap on `expected_s + ageing * arrival` holds it. Hence the bound on a wait:
nothing that arrives more than `expected_s / ageing` seconds after a request is served before it (a swap that it
needs counts as part of `expected_s`). Requests that arrive together age together, so a burst stays sorted, where a
promotion time-out would return it to arrival order.
"""

import heapq
import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Generic, TypeVar

DEFAULT_AGEING = 0.03
"""About 33 seconds of waiting make up for one of expected work. docs/simulating.md measures the alternatives."""

Item = TypeVar("Item", bound=Hashable)
_Entry = tuple[float, int, Item]


class Queue(Generic[Item]):
    """Waiting items, which must be hashable and distinct. Ties go in order of arrival. Not thread-safe.

    For first come first served, push everything with `expected_s=0`.
    """

    def __init__(self, ageing: float = DEFAULT_AGEING) -> None:
        if not 0 <= ageing < math.inf:
            raise ValueError(f"ageing must be a finite number, 0 or more, not {ageing}")
        self.ageing = ageing
        self._heaps: dict[Hashable, list[_Entry[Item]]] = {}
        self._waiting: dict[Item, int] = {}  # an entry is live while its ticket is here
        self._tickets = itertools.count()
        self._removed = 0

    def __len__(self) -> int:
        return len(self._waiting)

    def __contains__(self, item: object) -> bool:
        return item in self._waiting

    def __iter__(self) -> Iterator[Item]:
        """A snapshot of the waiting items, in the order that they were pushed."""
        return iter(list(self._waiting))

    def push(self, item: Item, expected_s: float, now: float, llm: Hashable = None) -> None:
        """`now` is the arrival, in seconds on any steady clock. Push a retry with its first arrival to keep its age."""
        rank = expected_s + self.ageing * now
        if not math.isfinite(rank):
            raise ValueError(f"expected_s and now must be finite, not {expected_s} and {now}")
        if item in self._waiting:
            raise ValueError("the item is already waiting")
        ticket = self._waiting[item] = next(self._tickets)
        heapq.heappush(self._heaps.setdefault(llm, []), (rank, ticket, item))

    def pop(self, swap_s: Callable[[Hashable], float] | None = None) -> Item | None:
        """Take the next item, or None when there is none that the caller can serve.

        `swap_s(llm)` is the extra time that the free replica needs for that LLM: 0 when it is loaded, the cost of a
        swap when it is not, and infinity when the replica must not take it.
        """
        heap = self._best(swap_s)
        if heap is None:
            return None
        item = heapq.heappop(heap)[2]
        del self._waiting[item]
        return item

    def peek(self, swap_s: Callable[[Hashable], float] | None = None) -> Item | None:
        """What `pop` would return."""
        heap = self._best(swap_s)
        return None if heap is None else heap[0][2]

    def remove(self, item: Item) -> bool:
        """Drop a waiting item, and say whether it was there."""
        if self._waiting.pop(item, None) is None:
            return False
        self._removed += 1
        # Dead entries leave when they reach the top. Sweep too, or a stalled queue would keep every one alive.
        if self._removed > len(self._waiting):
            live = {llm: sorted(filter(self._is_live, heap)) for llm, heap in self._heaps.items()}
            self._heaps, self._removed = {llm: heap for llm, heap in live.items() if heap}, 0
        return True

    def _is_live(self, entry: _Entry[Item]) -> bool:
        return self._waiting.get(entry[2]) == entry[1]

    def _best(self, swap_s: Callable[[Hashable], float] | None) -> list[_Entry[Item]] | None:
        best, lowest = None, (math.inf, -1)
        for llm, heap in list(self._heaps.items()):
            while heap and not self._is_live(heap[0]):
                heapq.heappop(heap)
            if not heap:
                del self._heaps[llm]
            elif (rank := (heap[0][0] + (swap_s(llm) if swap_s else 0.0), heap[0][1])) < lowest:
                best, lowest = heap, rank
        return best
