"""Ridge regression over the latest answers, fitted by dual coordinate ascent in bounded memory."""

import statistics
from collections import defaultdict, deque
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from outlen.model.adapting.calibration import clip
from outlen.model.adapting.words import ENTRY, mix

MAX_EXAMPLES, MAX_ENTRIES = 5000, 3 * 2**20
_WEIGHTS = 2**18
_STEPS = 10  # on earlier examples, for each new one
_PERIOD = 50  # answers that share an intercept of their own
_INTERCEPTS, _REFIT_PASSES, _LEVEL_EXAMPLES = 5, 4, 200
_MOST_PULL = 0.6  # of one answer on the weights


@dataclass(slots=True)
class _Example:
    entries: NDArray[Any]  # the first is the model's prediction, and the last are the intercepts
    context: int
    llm: int
    length: float
    start: float  # the log length that the weights add to
    noise: float
    dual: float = 0.0  # the multiple of its entries that the weights hold


class Ridge:
    """Predicts a log length, apart from its level. It starts from the model's prediction until `forget_model`.

    Each feature has one weight for all traffic and one for the request's context, so that programs which share a server
    learn from each other only where they agree.
    """

    def __init__(self) -> None:
        self._weights = np.zeros(_WEIGHTS, np.float32)
        self._examples: deque[_Example] = deque()
        self._entries = self._learnt = 0
        self._start = 0.0  # if not 0, it stands in for the model's prediction

    def predict(self, entries: NDArray[Any], context: int, predicted: float) -> float:
        """The log length that these features explain. `predicted` is the model's."""
        slots, values = _unpack(entries, context)
        return (self._start or predicted) + float(self._weights[slots] @ values)

    def learn(
        self, entries: NDArray[Any], context: int, llm: int, client: int, predicted: float, length: float, noise: float
    ) -> None:
        """Fit one more example, and forget the oldest if there are too many. The more `noise`, the less it counts."""
        self._learnt += 1
        # These take up the level and its changes, which would otherwise be put down to words. `predict` gets none.
        period = mix(self._learnt // _PERIOD, 1)
        intercepts = np.array([(0, 0.7), (llm, 0.35), (client, 0.25), (period, 0.22), (period ^ llm, 0.11)], ENTRY)
        entries = np.concatenate([entries, intercepts])
        self._examples.append(_Example(entries, context, llm, length, self._start or predicted, noise))
        self._entries += len(entries)
        # The square favours newer examples, which have had fewer steps.
        ages = [(mix(self._learnt, step) >> 16) ** 2 * len(self._examples) >> 32 for step in range(1, _STEPS + 1)]
        for age in (0, *ages):
            self._step(self._examples[-1 - age])
        while len(self._examples) > MAX_EXAMPLES or self._entries > MAX_ENTRIES:
            oldest = self._examples.popleft()
            self._set_dual(oldest, 0.0)
            self._entries -= len(oldest.entries)

    def forget_model(self) -> dict[tuple[int, int], float]:
        """Fit the kept examples again as if there had been no model. Returns the level for each LLM and context.

        Their texts are gone, so another model cannot predict them. Its weight is learnt from the examples to come.
        """
        self._weights[:] = 0
        self._start = sum(one.length for one in self._examples) / max(len(self._examples), 1)
        for one in self._examples:
            one.entries["value"][0], one.start, one.dual = 0.0, self._start, 0.0
        for _ in range(_REFIT_PASSES):
            for one in self._examples:
                self._step(one)
        errors = defaultdict(list)
        for one in self._examples:
            errors[one.llm, one.context].append(one.length - self.predict(one.entries[:-_INTERCEPTS], one.context, 0))
        return {key: statistics.fmean(values[-_LEVEL_EXAMPLES:]) for key, values in errors.items()}

    def _step(self, one: _Example) -> None:
        slots, values = _unpack(one.entries, one.context)
        left = one.length - one.start - float(self._weights[slots] @ values)
        dual = one.dual + (left - one.noise * one.dual) / (one.noise + float(values @ values))
        self._set_dual(one, clip(dual, -_MOST_PULL / one.noise, _MOST_PULL / one.noise))

    def _set_dual(self, example: _Example, dual: float) -> None:
        slots, values = _unpack(example.entries, example.context)
        np.add.at(self._weights, slots, ((dual - example.dual) * values).astype(np.float32))
        example.dual = dual


def _unpack(entries: NDArray[Any], context: int) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """The places of the entries' weights, and the value that goes with each."""
    keys, values = entries["key"].astype(np.intp), entries["value"]
    return np.concatenate([keys, keys ^ context]) % _WEIGHTS, np.concatenate([values, values], dtype=float)
