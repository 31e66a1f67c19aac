"""Which LLMs a server that swaps them has loaded, and which it would evict to load another."""

import math
from collections.abc import Collection
from itertools import combinations

_RETEST_AFTER_S = 600.0  # memory may have come free, or the other LLM may only have timed out
_MAX_PAIRS = 4096


class Residency:
    """Ollama loads as many LLMs as fit, so which fit together is learnt pair by pair, from what it was seen to do."""

    def __init__(self) -> None:
        self.loaded: list[str] = []  # least recently used first
        self.max_loaded: int | None = None  # where the server tells
        self._together: set[frozenset[str]] = set()
        self._apart: dict[frozenset[str], float] = {}  # and when that was seen
        self._loading: dict[str, list[str]] = {}  # loads under way, each with the LLMs that it is thought to evict
        self._unchecked: set[frozenset[str]] = set()  # pairs that the next list of loaded LLMs will settle
        self._changed = -math.inf

    def victims(self, llm: str) -> list[str]:
        if self.max_loaded is not None:
            return self.loaded[: max(len(self.loaded) + 1 - self.max_loaded, 0)]
        return [other for other in self.loaded if frozenset((llm, other)) not in self._together]

    def might_fit(self, llm: str, now: float) -> bool:
        """Whether it has yet to be seen that `llm` evicts its victims."""
        since = now - _RETEST_AFTER_S
        return self.max_loaded is None and all(
            self._apart.get(frozenset((llm, other)), since) <= since for other in self.victims(llm)
        )

    def is_evicting(self, llm: str) -> bool:
        return any(llm in victims for victims in self._loading.values())

    def use(self, llm: str, now: float) -> None:
        """A request for `llm` has been sent."""
        if llm not in self.loaded:
            victims = self._loading[llm] = self.victims(llm)
            self._unchecked = {frozenset((llm, other)) for other in self.loaded}
            self.loaded, self._changed = [other for other in self.loaded if other not in victims], now
        self.loaded = [*(other for other in self.loaded if other != llm), llm]

    def answered(self, llm: str, beside: Collection[str], after: Collection[str], now: float) -> None:
        """`llm` began to answer `beside` some LLMs that were answering, and only `after` others had finished."""
        if (victims := self._loading.pop(llm, None)) is not None:
            self._changed = now
            for other in victims:
                if other in beside or other in after:
                    self._note(frozenset((llm, other)), other in beside, now)
                if other in beside and other not in self.loaded:
                    self.loaded.insert(0, other)

    def failed(self, llm: str) -> None:
        """Most likely there is no such LLM, and nothing was evicted."""
        if (victims := self._loading.pop(llm, None)) is not None:
            self.loaded = list(dict.fromkeys([*victims, *(other for other in self.loaded if other != llm)]))
            self._unchecked = set()

    def told(self, resident: Collection[str], asked: float) -> None:
        """The server's own list. While a load is under way, Ollama still lists the LLM that it is about to evict."""
        if asked <= self._changed or any(llm not in resident for llm in self._loading):
            return
        for pair in self._unchecked:
            self._note(pair, False, asked)
        for pair in map(frozenset, combinations(resident, 2)):
            self._note(pair, True, asked)
        self.loaded = [*(llm for llm in resident if llm not in self.loaded), *(x for x in self.loaded if x in resident)]
        self._loading, self._unchecked, self._changed = {}, set(), asked

    def _note(self, pair: frozenset[str], fit: bool, now: float) -> None:
        if len(self._together) + len(self._apart) > _MAX_PAIRS:
            self._together, self._apart = set(), {}
        if fit:
            self._together.add(pair)
            self._apart.pop(pair, None)
        else:
            self._together.discard(pair)
            self._apart[pair] = now
