"""Time feature extraction by prompt size, beside a plain regular-expression version."""

import gc
import math
import random
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter_ns

from outlen.features import extract, reference

BUDGET_US = 100.0
SIZES = (64, 256, 1024, 4096, 8192, 16384, 65536)
DISTINCT = 200
"""Different prompts of each size. One prompt, repeated, would be learnt by the processor's branch predictor."""

_CODE = re.compile(rf"(?<![^\W_])(?:{'|'.join(reference.CODE_KEYWORDS)})(?![^\W_])")
_FORMAT = re.compile("|".join(reference.FORMAT_KEYWORDS))
_PHRASE = re.compile(reference.LENGTH_PHRASE.pattern, re.ASCII | re.VERBOSE)
_VERB = re.compile(rf"\b(?:{'|'.join(form for forms in reference.VERB_RANKING for form in forms)})\b", re.ASCII)


def baseline(text: str) -> list[int]:
    """What one would write with `re`: lower-case once, then one precompiled search for each feature.

    It skips the definition's rarest corners, such as U+0130, which only makes it faster.
    """
    lowered = text.lower()
    verbs = set(_VERB.findall(lowered))
    verb = next((forms[0] for forms in reference.VERB_RANKING if not verbs.isdisjoint(forms)), "other")
    return [
        len(text.encode("utf-8", "surrogatepass")) // 4,
        int(_CODE.search(lowered) is not None),
        int(_PHRASE.search(lowered) is not None),
        int(text.rstrip().endswith("?")),
        int(_FORMAT.search(lowered) is not None),
        sum(map(lowered.count, reference.CLAUSE_MARKS)),
        *[int(verb == column) for column in reference.VERB_COLUMNS],
    ]


@dataclass(frozen=True)
class Timing:
    p50_us: float
    p99_us: float
    mb_per_s: float
    calls: int


@dataclass(frozen=True)
class Row:
    text: str
    bytes: int
    outlen: Timing
    baseline: Timing
    speedup: float
    """The ratio of the two p50."""
    within_budget: bool


def sized_prompts(pieces: Sequence[str], size: int, count: int = DISTINCT) -> list[str]:
    """Prompts of `size` UTF-8 bytes (or up to 3 fewer), each joined from random pieces."""
    rng = random.Random(size)
    encoded = [reference.well_formed(piece).encode()[:size] + b"\n" for piece in pieces]
    prompts = []
    for _ in range(count):
        joined = bytearray()
        while len(joined) < size:
            joined += rng.choice(encoded)
        prompts.append(joined[:size].decode(errors="ignore"))
    return prompts


def time_calls(function: Callable[[str], object], prompts: Sequence[str], calls: int, seconds: float) -> Timing:
    """Time up to `calls` calls one by one, stopping early after `seconds`. The clock's own cost is left in."""
    sizes = [len(prompt.encode()) for prompt in prompts]
    function(prompts[-1])
    times = []
    collecting = gc.isenabled()
    gc.disable()
    try:
        deadline = perf_counter_ns() + seconds * 1e9
        for call in range(calls):
            prompt = prompts[call % len(prompts)]
            start = perf_counter_ns()
            function(prompt)
            end = perf_counter_ns()
            times.append(max(1, end - start))
            if end > deadline and call >= 20:
                break
    finally:
        if collecting:
            gc.enable()
    total_bytes = sum(sizes[call % len(sizes)] for call in range(len(times)))
    times.sort()
    p50, p99 = (times[math.ceil(share * len(times)) - 1] / 1000 for share in (0.5, 0.99))
    return Timing(p50, p99, 1000 * total_bytes / sum(times), len(times))


def run(texts: Mapping[str, Sequence[str]], sizes: Sequence[int], calls: int, seconds: float = 0.5) -> Iterator[Row]:
    for name, pieces in texts.items():
        for size in sizes:
            prompts = sized_prompts(pieces, size, min(DISTINCT, calls))
            ours = time_calls(extract, prompts, calls, seconds)
            plain = time_calls(baseline, prompts, min(calls, len(prompts)), seconds)
            yield Row(name, size, ours, plain, plain.p50_us / ours.p50_us, ours.p99_us < BUDGET_US)
