"""Making live traffic fit to learn from: it repeats itself, and its level of length changes."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from outlen.evaluation.metrics import Floats
from outlen.inference.model import Model
from outlen.request.llm_names import llm_key
from outlen.traces.grouping import MIN_FAMILIES, MIN_REQUESTS, Census, request_key
from outlen.traces.record import Trace

_MIN_SPREAD = 100
_STRETCHES = MIN_REQUESTS
_MARKS = "\x01\x02\x03\x04\x05\x06"  # in no word, and not spacing; two of them tell the stretches apart
_MIN_SIDE = 30  # answers before and after a change of level
_MIN_CHANGE = math.log(1.3)
_MIN_T = 6.0  # high, since it is the best of many splits and a conversation's answers are alike


def by_time(rows: Sequence[Trace]) -> list[Trace]:
    """Where traffic is repetitive, let each stretch of time count as a conversation of its own.

    Training validates on requests and conversations that it has not seen. That refuses one long conversation, and
    learns nothing of a request that comes all day, though what follows is known to be more of the same.
    """
    if len(rows) < _MIN_SPREAD:
        return list(rows)
    stretches = [at * _STRETCHES // len(rows) for at in range(len(rows))]
    keys = [request_key(row) for row in rows]
    recurring = len(set(zip(stretches, keys, strict=True))) >= 3 * len(set(keys))
    if not recurring and Census(rows).sufficiency().families >= 3 * MIN_FAMILIES:
        return list(rows)
    first: dict[int, int] = {}
    spread = []
    for row, key, stretch in zip(rows, keys, stretches, strict=True):
        prompt = row.prompt if first.setdefault(key, stretch) == stretch else _marked(row.prompt, stretch)
        spread.append(replace(row, group=f"stretch {stretch}", prompt=prompt))
    return spread


def _marked(prompt: str, stretch: int) -> str:
    """Another prompt as to identity, with the same words, start and end."""
    at = prompt.find(" ", len(prompt) // 2)
    at = len(prompt) if at < 0 else at
    return prompt[:at] + "".join(_MARKS[digit] for digit in divmod(stretch, len(_MARKS))) + prompt[at:]


def at_latest_level(rows: Sequence[Trace], fitted: Model) -> list[Trace] | None:
    """The rows, with earlier answers rescaled to the level of the latest ones. None if the level never changed.

    `fitted` has learnt from these very rows, so a step in its errors is one that nothing in the requests explains:
    the LLM behind a name was replaced, say. Unscaled, weeks of old answers would outvote the new ones.
    """
    actual = np.array([row.output_tokens for row in rows], float)
    errors = np.log1p(actual) - np.log1p([one.expected_tokens for one in fitted.predict_many(rows)])
    finished = np.array([not row.censored for row in rows])
    names = [llm_key(row.llm or "") for row in rows]
    counts = Counter(names)
    llms = np.array([name if counts[name] >= 4 * _MIN_SIDE else "" for name in names])
    shift = np.zeros(len(rows))
    for own in (llms == llm for llm in np.unique(llms)):
        at = np.flatnonzero(own & finished)
        for _ in range(3):
            if step := _step(errors[at] + shift[at]):
                shift[own & (np.arange(len(rows)) < at[step[0]])] += step[1]
    if not shift.any():
        return None
    return [
        replace(row, output_tokens=round(tokens), samples=None) if moved else row
        for row, tokens, moved in zip(rows, (actual * np.exp(shift)).tolist(), shift, strict=True)
    ]


def _step(errors: Floats) -> tuple[int, float] | None:
    """Where the mean changes most clearly, and by how much, if that is too large and too clear to be chance."""
    before = np.arange(_MIN_SIDE, len(errors) - _MIN_SIDE + 1)
    if not len(before):
        return None
    after, sums = len(errors) - before, np.cumsum(errors)
    change = (sums[-1] - sums[before - 1]) / after - sums[before - 1] / before
    clarity = np.abs(change) / np.sqrt(1 / before + 1 / after)
    best = int(clarity.argmax())
    if abs(change[best]) < _MIN_CHANGE or clarity[best] < _MIN_T * errors.std():
        return None
    return int(before[best]), float(change[best])
