"""What `bench features` and `bench predict` share: prompts of any size, and timing calls side by side."""

import random
import tomllib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib import resources
from time import perf_counter_ns
from typing import Any

import numpy as np

from outlen.common.home import bundled
from outlen.importing.read import read_prompts
from outlen.model.lexical.reference import well_formed

DISTINCT = 200
"""Different prompts of each size. One prompt, repeated, would be learnt by the processor's branch predictor."""
_MOST_TURNS = 25


def built_in() -> dict[str, list[str]]:
    """Prompts of each kind of text. The English ones are the recipes pack."""
    english = [row.prompt for row in read_prompts(bundled("datasets") / "recipes" / "prompts.jsonl")]
    others = tomllib.loads(resources.files(__package__).joinpath("texts.toml").read_text("utf-8"))
    return {"english": english} | {name: text.splitlines() for name, text in others.items()}


def sized_prompts(pieces: Sequence[str], size: int) -> list[bytes]:
    """Prompts of `size` bytes of UTF-8, each joined from random pieces."""
    rng = random.Random(size)
    encoded = [well_formed(piece).encode()[:size] + b"\n" for piece in pieces]
    prompts = []
    for _ in range(max(1, min(DISTINCT, 2**26 // size))):
        joined = bytearray()
        while len(joined) < size:
            joined += rng.choice(encoded)
        prompts.append(joined[:size].decode(errors="ignore").encode().ljust(size))
    return prompts


def timed(call: Callable[[Any], object], prepare: Callable[[Any], Any] | None = None) -> Callable[[Any], int]:
    """A function that gives the nanoseconds of one call, with the clock's own cost. `prepare` is not timed."""

    def nanoseconds(argument: Any) -> int:
        if prepare:
            argument = prepare(argument)
        start = perf_counter_ns()
        call(argument)
        return max(1, perf_counter_ns() - start)

    return nanoseconds


@dataclass
class Case:
    """One thing to time."""

    name: str
    size: int  # of an argument, in bytes
    nanoseconds: Callable[[Any], int]  # makes one call, with each of `arguments` in turn
    arguments: Sequence[Any]
    times: list[int] = field(default_factory=list)

    def microseconds(self, percentile: float) -> float:
        return float(np.percentile(self.times, percentile)) / 1000


def take_turns(cases: Sequence[Case], seconds: float) -> None:
    """Time the cases for about `seconds` in all. Their turns are short, so a change in the machine's speed hits all."""
    turns = min(_MOST_TURNS, 1 + int(20 * seconds))
    for case in [*cases] * turns:
        case.nanoseconds(case.arguments[0])  # so that the turn starts warm
        deadline = perf_counter_ns() + seconds * 1e9 / turns / len(cases)
        while True:
            case.times.append(case.nanoseconds(case.arguments[len(case.times) % len(case.arguments)]))
            if perf_counter_ns() >= deadline:
                break
