"""How long a request will take on an LLM, learnt from that LLM's replies."""

from collections import OrderedDict
from dataclasses import dataclass, field

CHARS_PER_TOKEN = 4
TEMPLATE_TOKENS = 20
MAX_LLMS = 64
_DECAY = 0.9  # about the last ten replies count
_WARM_LOAD_S = 0.5  # Ollama reports a load time of up to a few tenths of a second for a model that was loaded


@dataclass(frozen=True)
class Speed:
    """The defaults are those of a small model on modest hardware."""

    prefill_tokens_per_s: float = 500.0
    output_tokens_per_s: float = 30.0
    load_s: float = 5.0

    def seconds(self, context_tokens: float, output_tokens: float) -> float:
        return context_tokens / self.prefill_tokens_per_s + output_tokens / self.output_tokens_per_s


@dataclass(frozen=True)
class Timing:
    """What one finished answer took, in seconds. The parts are the server's own figures, or 0 where it gives none."""

    context_tokens: float
    output_tokens: int
    total_s: float
    first_output_s: float | None = None  # only where it marks the end of the prefill
    prefill_s: float = 0.0
    output_s: float = 0.0
    load_s: float = 0.0
    cached_tokens: float | None = field(default=None, kw_only=True)  # of the context, where the server tells


class _Ratio:
    """Seconds per unit, as a ratio of decaying sums, so that a long reply counts for more than a short one."""

    def __init__(self, seconds: float, weight: float) -> None:
        self._seconds, self._units = seconds * weight, weight

    def add(self, seconds: float, units: float) -> None:
        if seconds > 0 and units > 0:
            self._seconds, self._units = self._seconds * _DECAY + seconds, self._units * _DECAY + units

    @property
    def value(self) -> float:
        return self._seconds / self._units


class _Learner:
    def __init__(self, default: Speed) -> None:
        self.prefill = _Ratio(1 / default.prefill_tokens_per_s, weight=50)
        self.output = _Ratio(1 / default.output_tokens_per_s, weight=2)
        self.load = _Ratio(default.load_s, weight=0.1)

    @property
    def speed(self) -> Speed:
        return Speed(1 / self.prefill.value, 1 / self.output.value, self.load.value)


class Rates:
    def __init__(self, default: Speed | None = None) -> None:
        self._default = default or Speed()
        self._learners: OrderedDict[str, _Learner] = OrderedDict()
        self._any = _Learner(
            self._default
        )  # for an LLM that has not answered yet, this machine's speed beats the default

    def speed(self, llm: str) -> Speed:
        return self._learners.get(llm, self._any).speed

    def known(self) -> dict[str, Speed]:
        return {llm: learner.speed for llm, learner in self._learners.items()}

    def learn(self, llm: str, timing: Timing, *, swapped: bool) -> None:
        """Prefer the server's own timings. Without them, split what the proxy saw."""
        known, context = self.speed(llm), max(timing.context_tokens - (timing.cached_tokens or 0), 0)
        prefill_s, output_s, load_s = timing.prefill_s, timing.output_s, timing.load_s
        if not output_s:
            if (before := timing.first_output_s) is not None:
                output_s = timing.total_s - before
                load_s, prefill_s = (before - known.seconds(context, 0), 0) if swapped else (0, before)
            elif not swapped:
                share = known.seconds(context, 0) / known.seconds(context, timing.output_tokens)
                prefill_s, output_s = timing.total_s * share, timing.total_s * (1 - share)
        learner = self._learners.setdefault(llm, _Learner(self._default))
        self._learners.move_to_end(llm)
        if len(self._learners) > MAX_LLMS:
            self._learners.popitem(last=False)
        for each in (learner, self._any):
            if context >= timing.context_tokens / 2:  # the time for a few new tokens is mostly overhead
                each.prefill.add(prefill_s, context)
            each.output.add(output_s, timing.output_tokens)
            if swapped or load_s > _WARM_LOAD_S:
                each.load.add(load_s, 1)


def context_tokens(characters: int) -> float:
    return TEMPLATE_TOKENS + characters / CHARS_PER_TOKEN
