"""What a request costs: each LLM's speed, and the part of a prompt that a backend has cached."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field

from cachetools import FIFOCache

from outlen.protocols.requests.shape import Request

CHARS_PER_TOKEN = 4
TEMPLATE_TOKENS = 20
MAX_LLMS = 64
_DECAY = 0.9  # about the last ten replies count
_WARM_LOAD_S = 0.5  # Ollama reports a load time of up to a few tenths of a second for a model that was loaded


@dataclass(frozen=True)
class Speed:
    """How fast an LLM reads, writes and loads. The defaults are those of a small model on modest hardware."""

    prefill_tokens_per_s: float = 500.0
    output_tokens_per_s: float = 30.0
    load_s: float = 5.0

    def seconds(self, context_tokens: float, output_tokens: float) -> float:
        """How long it takes to read a context and write an answer, once it is loaded."""
        return context_tokens / self.prefill_tokens_per_s + output_tokens / self.output_tokens_per_s


@dataclass(frozen=True)
class AnswerTiming:
    """What one finished answer took, in seconds. The parts are the server's own figures, or 0 where it gives none."""

    context_tokens: float
    output_tokens: int
    total_s: float
    first_output_s: float | None = None  # only where it marks the end of the prefill
    prefill_s: float = 0.0
    output_s: float = 0.0
    load_s: float = 0.0
    cached_tokens: float | None = field(default=None, kw_only=True)  # of the context, where the server tells


class _DecayingRatio:
    """Seconds per unit, as a ratio of decaying sums, so that a long reply counts for more than a short one."""

    def __init__(self, seconds: float, weight: float) -> None:
        self._seconds, self._units = seconds * weight, weight

    def add(self, seconds: float, units: float) -> None:
        if seconds > 0 and units > 0:
            self._seconds, self._units = self._seconds * _DECAY + seconds, self._units * _DECAY + units

    @property
    def value(self) -> float:
        return self._seconds / self._units


class _SpeedEstimate:
    def __init__(self, default: Speed) -> None:
        self.prefill = _DecayingRatio(1 / default.prefill_tokens_per_s, weight=50)
        self.output = _DecayingRatio(1 / default.output_tokens_per_s, weight=2)
        self.load = _DecayingRatio(default.load_s, weight=0.1)
        self.update_speed()

    def update_speed(self) -> None:
        self.speed = Speed(1 / self.prefill.value, 1 / self.output.value, self.load.value)


class Rates:
    """The speed of each LLM, learnt from its replies."""

    def __init__(self, default: Speed | None = None) -> None:
        self._default = default or Speed()
        # Of the LLMs that answered last. Their names are the clients' own, so there must be a limit.
        self._by_llm: FIFOCache[str, _SpeedEstimate] = FIFOCache(MAX_LLMS)
        # For an LLM that has not answered yet, this machine's speed beats the default.
        self._overall = _SpeedEstimate(self._default)

    def speed(self, llm: str) -> Speed:
        """The LLM's own speed, or that of all LLMs together until it has answered."""
        return self._by_llm.get(llm, self._overall).speed

    def known(self) -> dict[str, Speed]:
        """The speed of each LLM that has answered."""
        return {llm: estimate.speed for llm, estimate in self._by_llm.items()}

    def learn(self, llm: str, timing: AnswerTiming, *, swapped: bool) -> None:
        """Update the LLM's speed from one answer. `swapped` says that it had to be loaded first."""
        uncached = max(timing.context_tokens - (timing.cached_tokens or 0), 0)
        load_s, prefill_s, output_s = _phases(timing, self.speed(llm), uncached, swapped)
        own = self._by_llm[llm] = self._by_llm.get(llm) or _SpeedEstimate(self._default)
        for estimate in (own, self._overall):
            if uncached >= timing.context_tokens / 2:  # the time for a few new tokens is mostly overhead
                estimate.prefill.add(prefill_s, uncached)
            estimate.output.add(output_s, timing.output_tokens)
            if swapped or load_s > _WARM_LOAD_S:
                estimate.load.add(load_s, 1)
            estimate.update_speed()


def _phases(timing: AnswerTiming, speed: Speed, uncached_tokens: float, swapped: bool) -> tuple[float, float, float]:
    """The seconds of load, prefill and output: the server's own figures, or else a split of what the proxy saw."""
    expected_prefill_s = speed.seconds(uncached_tokens, 0)
    if not timing.output_s and timing.first_output_s is not None:
        output_s = timing.total_s - timing.first_output_s
        if swapped:
            return timing.first_output_s - expected_prefill_s, 0, output_s
        return 0, timing.first_output_s, output_s
    if not timing.output_s and not swapped:
        share = expected_prefill_s / speed.seconds(uncached_tokens, timing.output_tokens)
        return timing.load_s, timing.total_s * share, timing.total_s * (1 - share)
    return timing.load_s, timing.prefill_s, timing.output_s


def estimate_tokens(characters: int) -> float:
    """Estimate the tokens in a context of this many characters, with its chat template."""
    return TEMPLATE_TOKENS + characters / CHARS_PER_TOKEN


REMEMBERED = 32

Prefix = tuple[int, ...]
"""Hashes of ever longer beginnings of a prompt. Two prompts agree for as long as their hashes do."""


def _block_ends() -> list[int]:
    """Blocks grow with the prompt, so a few hundred hashes place any shared beginning to within 3%."""
    ends = [0]
    while ends[-1] < 2**31:
        ends.append(ends[-1] + max(128, ends[-1] // 32))
    return ends


_ENDS = _block_ends()


def prefix_of(request: Request) -> Prefix:
    """Hash a request, in the order that chat templates write it. The hashes hold only within one process."""
    parts = [request.system, *(f"{tool.name}{tool.description}{tool.parameters}" for tool in request.tools)]
    for turn in request.turns:
        parts += [turn.text, *(call.name + call.arguments for call in turn.calls)]
    return prefix_of_text("".join(parts))


def prefix_of_text(text: str) -> Prefix:
    """Hash ever longer beginnings of a text."""
    hashes, chained = [], 0
    for block in range(1, bisect_right(_ENDS, len(text))):
        chained = hash((chained, text[_ENDS[block - 1] : _ENDS[block]]))
        hashes.append(chained)
    return tuple(hashes)


def shared_tokens(one: Prefix, other: Prefix) -> float:
    """About how many tokens two prompts have in common at their start."""
    if not (one and other and one[0] == other[0]):
        return 0.0
    blocks = bisect_left(range(min(len(one), len(other))), True, key=lambda block: one[block] != other[block])
    return _ENDS[blocks] / CHARS_PER_TOKEN


class PromptCache:
    """The prompts that one LLM on one replica has read lately, and how many of them it is thought to have kept.

    Ollama keeps one for each slot, and other servers many more. Supposing too few only makes requests for one document
    go together, while supposing too many has documents evict each other. So it takes a reply to show more.
    """

    def __init__(self) -> None:
        self._recent: list[Prefix] = []  # latest first
        self._proven_size = 0

    def kept(self, slots: int) -> Sequence[Prefix]:
        """The prompts that the backend is thought to have cached, latest first."""
        return self._recent[: max(slots, self._proven_size)]

    def best_match(self, prefix: Prefix) -> tuple[float, int]:
        """The most tokens shared with a recent prompt, kept or not, and how many prompts have been read since."""
        start = prefix[:1]  # most differ there, and this is on the way to each request's first token
        matches = [shared_tokens(prefix, other) if other[:1] == start else 0.0 for other in self._recent]
        return (max(matches), matches.index(max(matches))) if matches else (0.0, 0)

    def add(self, prefix: Prefix) -> None:
        """Note that a prompt was read. It takes the place of one that it continues, or else of the oldest."""
        shared, age = self.best_match(prefix)
        if shared and shared >= 0.8 * shared_tokens(self._recent[age], self._recent[age]):
            del self._recent[age]
        self._recent = [prefix, *self._recent[: REMEMBERED - 1]]

    def learn(self, age: int, was_kept: bool) -> None:
        """Note whether a prompt was still cached after `age` others had been read."""
        self._proven_size = max(self._proven_size, age + 1) if was_kept else min(self._proven_size, age)

    def clear(self) -> None:
        self._recent = []

    def at_risk(self, slots: int, waiting: Sequence[Prefix]) -> tuple[Prefix, float, int] | None:
        """What evicting the next prompt would cost those that wait: the prompt of the one that has most to lose, the
        tokens that it can reuse now, and how many are like it."""
        kept = self.kept(slots)
        if len(kept) < min(max(slots, self._proven_size), REMEMBERED):
            return None
        *others, last = kept
        needs = [
            (tokens, prefix)
            for prefix in waiting
            if (tokens := shared_tokens(prefix, last)) > 0 and tokens > cached_tokens(prefix, others)
        ]
        if not needs:
            return None
        most, prefix = max(needs, key=lambda need: need[0])
        return prefix, most, sum(tokens > most / 2 for tokens, _ in needs)


def cached_tokens(prefix: Prefix, kept: Sequence[Prefix]) -> float:
    """How many tokens of a prompt need not be read again, given the prompts that are kept."""
    return max([shared_tokens(prefix, other) for other in kept], default=0.0) if prefix else 0.0
