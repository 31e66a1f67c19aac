"""Time feature extraction by prompt size, beside a plain regular-expression version."""

import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice

from outlen.bench.timing import Case, built_in, sized_prompts, take_turns, timed
from outlen.model.lexical import extract, reference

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
class CallTimes:
    p50_us: float
    p99_us: float
    mb_per_s: float
    calls: int


@dataclass(frozen=True)
class FeatureTiming:
    text: str
    bytes: int  # of a prompt, or their mean if they differ
    outlen: CallTimes
    baseline: CallTimes
    speedup: float  # the ratio of the two medians


def run(given: Sequence[str] | None, sizes: Sequence[int], seconds: float) -> Iterator[FeatureTiming]:
    """Time the `given` prompts, or else each built-in kind of text, at each size and for about `seconds` each."""
    if given:
        shuffled = random.Random(0).sample(given, len(given))  # the slow baseline may get through only a few
        yield _measure("as given", [reference.well_formed(prompt).encode() for prompt in shuffled], seconds)
    for name, pieces in ({"input": given} if given else built_in()).items():
        for size in sizes:
            yield _measure(name, sized_prompts(pieces, size), seconds)


def _measure(name: str, prompts: Sequence[bytes], seconds: float) -> FeatureTiming:
    size = round(sum(map(len, prompts)) / len(prompts))
    # Each call gets a new str, as when a server has just parsed a request, so nothing can be cached on it.
    cases = [Case(name, size, timed(function, bytes.decode), prompts) for function in (extract, baseline)]
    take_turns(cases, seconds)
    ours, plain = map(_call_times, cases)
    return FeatureTiming(name, size, ours, plain, plain.p50_us / ours.p50_us)


def _call_times(case: Case) -> CallTimes:
    size = sum(map(len, islice(cycle(case.arguments), len(case.times))))
    return CallTimes(case.microseconds(50), case.microseconds(99), 1000 * size / sum(case.times), len(case.times))
