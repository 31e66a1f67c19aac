"""Made-up requests and altered copies of real ones, which teach plain things that public traces seldom show.

A copy keeps its original's LLM and source. A made-up request is labelled as an obedient, typical LLM would answer it.
"""

import functools
import math
import random
import re
import tomllib
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any

from msgspec.structs import asdict, replace

from outlen.errors import UsageError
from outlen.model.feature_sets import EFFORTS
from outlen.protocols.requests.shape import EMPTY, Turn, advance
from outlen.traces.record import Trace
from outlen.training.settings import TrainOptions

AUGMENTED = "augmented"
"""The source of made-up requests."""

_TOKENS_A_WORD, _CHARS_A_TOKEN = 1.3, 4.3
_WORD_COUNTS = (10, 15, 20, 25, 30, 40, 50, 75, 100, 150, 200, 250, 300, 400, 500, 600, 800, 1000)
_LONG_WORD_COUNTS = (1200, 1500, 2000, 2500, 3000, 4000, 5000)
# Stated sizes, and the tokens that they come to.
_SIZES = {
    **{f"{n} words": _TOKENS_A_WORD * n + 5 for n in _WORD_COUNTS},
    **{"one sentence": 32, "a single sentence": 32, "two sentences": 58, "3 sentences": 85, "five sentences": 130},
    **{"one paragraph": 130, "two paragraphs": 240, "5 paragraphs": 560, "280 characters": 65, "one line": 20},
    **{"one word": 3, "five words": 9, "4 lines": 50, "2 pages": 1100, "5 pages": 2600},
}
# Each effort's factor on the thinking, and the tokens of each kind of background call. These are estimates.
_EFFORTS = {"minimal": 0.08, "low": 0.3, "medium": 1, "high": 2.4, "xhigh": 3.5, "max": 4.5}
_BACKGROUND = {"emoji": 4, "title": 15, "autocomplete": 18, "tags": 28, "query": 36, "tool_choice": 40}
_BACKGROUND |= {"follow_up": 70, "image_prompt": 110, "compaction": 550, "completion": 45}


@functools.cache
def _wordings() -> dict[str, Any]:
    return tomllib.loads(resources.files(__package__).joinpath("augmentation.toml").read_text("utf-8"))


class _Writer:
    """Draws wordings and real prompts. `row` is that of the last prompt drawn, whose family the result must join."""

    def __init__(self, traces: Sequence[Trace], seed: int) -> None:
        self.rng, self.row, self._traces = random.Random(seed), 0, traces
        lone = {t.prompt: row for row, t in enumerate(traces) if not (t.system or t.previous_answer_chars or t.tools)}
        rows = [row for row in lone.values() if not traces[row].wants_thinking]
        self._short = [row for row in rows if len(traces[row].prompt) < 300]
        self._long = [row for row in rows if len(traces[row].prompt) > 3000]
        self._open = [
            row
            for row in self._short
            if re.fullmatch(r"[A-Za-z ,.?']+", traces[row].prompt) and (traces[row].output_tokens or 0) > 300
        ]

    def _draw(self, rows: list[int], what: str) -> Trace:
        if not rows:
            raise UsageError(f"This augmentation needs {what}, and the traces have none. Take it out of the recipe.")
        self.row = self.rng.choice(rows)
        return self._traces[self.row]

    def short(self) -> Trace:
        return self._draw(self._short, "prompts under 300 characters")

    def open_ended(self) -> Trace:
        return self._draw(self._open, "short English prompts with answers over 300 tokens")

    def passage(self, least: int, most: int) -> str:
        """Text of a size that is even on a log scale. Long prompts stand in for documents."""
        size = self.size(least, most)
        if size < 600 and self.rng.random() < 0.5:
            return " ".join(self.short().prompt for _ in range(1 + size // 80))[:size]
        text = self._draw(self._long, "prompts over 3,000 characters").prompt[400:]
        return text[self.rng.randrange(max(len(text) - size, 1)) :][:size]

    def size(self, least: int, most: int) -> int:
        return round(math.exp(self.rng.uniform(math.log(least), math.log(most))))

    def fill(self, template: str, **given: object) -> str:
        return re.sub(r"{(\w+)}", lambda m: str(given[m[1]]) if m[1] in given else self.say(m[1], **given), template)

    def say(self, kind: str, **given: object) -> str:
        return self.fill(self.rng.choice(_wordings()[kind]), **given)

    def system(self, instruction: str = "") -> str:
        """A persona and some rules, with the instruction at one end."""
        parts = [self.say("persona"), *(self.say("rule") for _ in range(self.rng.choice([0, 0, 0, 1, 2, 4, 12, 40])))]
        if instruction:
            parts = self.rng.choice([[instruction], [*parts, instruction], [parts[0], instruction, *parts[1:]]])
        return " ".join(parts)

    def sometimes_system(self) -> str | None:
        return self.system() if self.rng.random() < 0.25 else None

    def tools(self, *needed: str) -> dict[str, Any]:
        names = {*needed, *self.rng.sample(list(_wordings()["tools"]), self.rng.choice([1, 1, 2, 4, 8]))}
        return {"tools": len(names), "tool_names": tuple(sorted(names))}

    def idle_tools(self) -> dict[str, Any]:
        """From one tool to dozens, as a front end offers with every chat."""
        names = {self.say("tool_name") for _ in range(self.rng.choice([1, 2, 3, 5, 8, 15, 25, 40]))}
        if self.rng.random() < 0.4:
            names |= set(self.tools()["tool_names"])
        return {"tools": len(names), "tool_names": tuple(self.rng.sample(sorted(names), len(names)))}

    def made_up(self, prompt: str, tokens: float, **fields: Any) -> Trace:
        scattered = round(tokens * self.rng.lognormvariate(0, 0.15))
        return Trace(**{**fields, "prompt": prompt}, output_tokens=max(scattered, 1), source=AUGMENTED)


def _tokens(text: str) -> float:
    return len(text.encode("utf-8", "replace")) / _CHARS_A_TOKEN


def _scaled(trace: Trace, factor: float, **fields: Any) -> Trace:
    return replace(trace, output_tokens=round((trace.output_tokens or 0) * factor), samples=None, **fields)


def _wrapped(w: _Writer) -> Trace:
    """A real question beside retrieved text, which leaves its answer's length as it was."""
    context, original = w.say("context", text=w.passage(1000, 4000)), w.short()
    context_first = w.rng.random() < 0.8
    question = w.say("question", prompt=original.prompt)
    parts = [context, question] if context_first else [question, context]
    return replace(original, prompt="\n\n".join([w.say("retrieval"), *parts]).lstrip())


def _limited(w: _Writer) -> Trace:
    """A real open-ended prompt that states the answer's size, or a prompt with the size of something else."""
    if w.rng.random() < 0.25:
        owned, original = w.say("owned", n=w.rng.choice([*_LONG_WORD_COUNTS, w.size(20, 5000)])), w.short()
        if w.rng.random() < 0.3:
            return w.made_up(f"{owned} {w.say('about_it')}", 50)
        return replace(original, prompt=f"{owned} {original.prompt}")
    if w.rng.random() < 0.4:
        words = w.rng.choice([w.rng.choice(_LONG_WORD_COUNTS), w.size(700, 3000)])
        return w.made_up(w.say("at_length", prompt=w.open_ended().prompt, n=words), _TOKENS_A_WORD * words)
    size, tokens = w.rng.choice(list(_SIZES.items()))
    return w.made_up(w.say("limit", prompt=w.open_ended().prompt, size=size), tokens)


def _stated(w: _Writer) -> Trace:
    """A request to write something of a stated size."""
    w.short()  # only to have a family to join
    if w.rng.random() < 0.2:
        size, tokens = w.rng.choice(list(_SIZES.items())[len(_WORD_COUNTS) :])
        return w.made_up(w.say("write_size", size=size), tokens, system=w.sometimes_system())
    round_number = w.rng.choice([*_WORD_COUNTS, *_LONG_WORD_COUNTS * 2])
    words = w.rng.choice([round_number, round_number, w.size(10, 3000), w.size(700, 5000)])
    prompt = w.say("write_words", n=w.rng.choice([words, words, f"{words:,}"]))
    return w.made_up(prompt, words * (0.8 if "字" in prompt else _TOKENS_A_WORD) + 5, system=w.sometimes_system())


def _persona(w: _Writer) -> Trace:
    """A real prompt with a system prompt, which leaves its answer's length as it was."""
    return replace(w.short(), system=w.system())


def _needless_tools(w: _Writer) -> Trace:
    """A prompt with tools that it has no use for, which leave its answer's length as it was."""
    original = w.short() if w.rng.random() < 0.85 else _stated(w)
    return replace(original, system=w.sometimes_system(), **w.idle_tools())


def _listing(w: _Writer) -> Trace:
    """A request for a number of items, or to count."""
    w.short()  # only to have a family to join
    count = w.rng.choice([3, 5, 10, 15, 20, 25, 30, 50, 100, 100, w.size(2, 50), w.size(30, 150), w.size(30, 150)])
    kind, each = w.rng.choice([("short_items", 9), ("long_items", 45), ("long_items", 45), ("explained_items", 22)])
    if w.rng.random() < 0.25:
        count = w.size(5, 1000)
        return w.made_up(w.say("counting", n=count), 3.5 * count + 12, system=w.sometimes_system())
    # The more items an LLM is asked for, the less it says of each.
    tokens = 35 + each * count * min(1, (10 / count) ** (0.3 if kind == "long_items" else 0))
    return w.made_up(w.say("listing", n=count, items=w.say(kind)), tokens, system=w.sometimes_system())


def _styled(w: _Writer) -> Trace:
    """A real prompt whose system prompt asks for brief or thorough answers."""
    original, kind = w.short(), w.rng.choice(["brief", "thorough", "system_limit", "system_limit"])
    size, most = w.rng.choice([(size, tokens) for size, tokens in _SIZES.items() if tokens < 300])
    within_limit = min(0.8, 0.85 * most / max(original.output_tokens or 0, 1))
    factor = {"brief": 0.4, "thorough": 1.5, "system_limit": within_limit}[kind]
    return _scaled(original, factor, system=w.system(w.say(kind, size=size)))


def _labelling(w: _Writer) -> Trace:
    """A request for only a label."""
    text = w.short().prompt if w.rng.random() < 0.65 else w.passage(40, 3000)
    ask = w.fill(w.rng.choice(["{label_task} {label_only}", "{label_task} {label_only}", "{label_only}"]))
    if w.rng.random() < 0.7:
        return w.made_up(text, 3, system=ask if w.rng.random() < 0.6 else w.system(ask))
    return w.made_up(w.say("around", ask=ask.rstrip("."), text=text), 3, system=w.sometimes_system())


def _rewriting(w: _Writer) -> Trace:
    """A request to rewrite or translate a text, whose answer is about as long as the text."""
    text, kind = w.passage(15, 8000), w.rng.random()
    if kind < 0.25:
        return w.made_up(text, 1.15 * _tokens(text) + 2, system=w.say("system_rewrite"))
    if kind < 0.4:
        return w.made_up(w.say("translation", text=text), 1.15 * _tokens(text) + 2, system=w.sometimes_system())
    prompt = w.say("around", ask=w.say("rewrite"), text=text)
    return w.made_up(prompt, 1.15 * _tokens(text) + 10, system=w.sometimes_system())


def _summarising(w: _Writer) -> Trace:
    text, ask = w.passage(400, 12000), w.say("summarise")
    tokens = 6 * math.sqrt(_tokens(text))  # 60 tokens for a paragraph, and 300 for five pages
    if w.rng.random() < 0.25:
        words = w.size(15, 400)
        ask, tokens = w.say("summary_limit", ask=ask, n=words), min(1.2 * words + 5, 1.5 * tokens)
    if w.rng.random() < 0.3:
        return w.made_up(text, tokens, system=w.system(f"{ask}."))
    return w.made_up(w.say("around", ask=ask, text=text), tokens, system=w.sometimes_system())


def _greeting(w: _Writer) -> Trace:
    w.short()  # only to have a family to join
    return w.made_up(
        w.say(w.rng.choice(["greeting"] * 2 + ["small_talk", "thanks", "sum"])), 22, system=w.sometimes_system()
    )


def _following_up(w: _Writer) -> Trace:
    """A short message that refers to the last answer."""
    previous, turns = w.size(30, 1500), []
    for _ in range(w.rng.choice([1, 1, 2, 4])):
        size = previous * _CHARS_A_TOKEN * w.rng.lognormvariate(0, 0.4)
        turns += [Turn("user", w.short().prompt), Turn("assistant", " " * round(size))]
    last = len(turns[-1].text) / _CHARS_A_TOKEN
    outcomes = {"thanks": 25, "go_on": last, "shorter": 0.4 * last, "longer": 1.3 * last + 150, "redo": 1.1 * last}
    kind, tokens = w.rng.choice(list(outcomes.items()))
    shape = advance(EMPTY, [*turns, Turn("user", w.say(kind))])
    return w.made_up(tokens=tokens, **asdict(replace(shape, system=w.sometimes_system())))


def _calling(w: _Writer) -> Trace:
    """A request that a tool call answers. The call is the tool's name, and arguments that repeat the request."""
    names = w.rng.choices(list(_wordings()["tools"]), k=w.rng.choice([1, 1, 1, 1, 2, 3]))
    first, *others = (w.fill(w.rng.choice(_wordings()["tools"][name])) for name in names)
    prompt = first + "".join(w.say("also") + more[0].lower() + more[1:] for more in others)
    forced = w.rng.random() < 0.25
    other = w.short()
    if w.rng.random() < 0.65 and (forced or (other.output_tokens or 0) < 400):  # a plain question is looked up
        prompt, names = other.prompt, names[:1]
        if not forced:  # by a tool that is named for its subject
            subject = sorted(re.findall(r"[a-z]+", prompt.lower()), key=len)[-w.rng.choice([1, 2, 3]) :]
            names = ["_".join([w.say("tool_verb"), *subject])]
    fields = w.tools(*names) | {"must_call_tool": forced or None, "system": w.sometimes_system()}
    return w.made_up(prompt, 10 + 22 * len(names) + 0.6 * _tokens(prompt), **fields)


def _formatted(w: _Writer) -> Trace:
    """A request for JSON, which leaves out the prose around an answer."""
    answer_format = w.rng.choice(["json", "schema"])
    if w.rng.random() < 0.5:
        return _scaled(w.short(), 0.5, answer_format=answer_format, system=w.sometimes_system())
    text, ask = w.passage(60, 4000), w.say("extract")
    prompt, system = (text, f"{ask}.") if w.rng.random() < 0.5 else (w.say("around", ask=ask, text=text), None)
    return w.made_up(prompt, 20 + 4 * math.sqrt(_tokens(text)), system=system, answer_format=answer_format)


def _thinking(w: _Writer) -> Trace:
    """Another request, to an LLM that thinks first. Measured thinking adds about 500 tokens to an ordinary answer."""
    writers = [_greeting, _labelling, _following_up, _calling, _rewriting, _listing, _limited, *[_stated] * 4]
    writer = w.rng.choice([*writers, *[None] * 9])
    original = writer(w) if writer else w.short()
    answer, fields = original.output_tokens or 0, dict[str, Any]()
    thought = 420 + 0.2 * answer
    if writer in (_greeting, _labelling, _following_up, _calling):
        thought = 90 + 1.5 * min(answer, 250)
    if w.rng.random() < 0.5:
        fields["thinking_effort"] = effort = w.rng.choice([*EFFORTS, "low", "high"])
        thought *= _EFFORTS[effort]
    elif w.rng.random() < 0.45:
        fields["thinking_budget"] = budget = w.size(64, 32768)
        thought = min(thought * (budget / 4096) ** 0.35, 0.9 * budget)
    return _scaled(original, 1 + thought / max(answer, 1), thinking=True, **fields)


def _background(w: _Writer) -> Trace:
    """A front end's call about a chat, or an editor's completion."""
    kind, tokens = w.rng.choice([*_BACKGROUND.items(), *[("completion", _BACKGROUND["completion"])] * 2])
    fields: dict[str, Any] = {"answer_format": w.rng.choice([None, None, None, "json"]), "system": w.sometimes_system()}
    if w.rng.random() < 0.15:
        fields |= {"thinking": True}
        tokens += 250
    return w.made_up(w.passage(10 if kind == "completion" else 200, 8000), tokens, kind=kind, **fields)


def _constrained(w: _Writer) -> Trace:
    """A real prompt with a verbosity, or whose answer a line break stops."""
    original = w.short()
    if w.rng.random() < 0.4:
        return w.made_up(w.rng.choice([original.prompt, w.passage(20, 4000)]), 25, one_line=True)
    verbosity, factor = w.rng.choice([("low", 0.55), ("medium", 1), ("high", 1.6)])
    return _scaled(original, factor, verbosity=verbosity)


KINDS: dict[str, Callable[[_Writer], Trace]] = {
    "wrapped": _wrapped,
    "limited": _limited,
    "stated": _stated,
    "persona": _persona,
    "styled": _styled,
    "labelling": _labelling,
    "rewriting": _rewriting,
    "summarising": _summarising,
    "greeting": _greeting,
    "following_up": _following_up,
    "calling": _calling,
    "formatted": _formatted,
    "needless_tools": _needless_tools,
    "listing": _listing,
    "thinking": _thinking,
    "background": _background,
    "constrained": _constrained,
}


def augment(traces: Sequence[Trace], settings: TrainOptions) -> list[tuple[int, Trace]]:
    """New traces, each with the row of the real one whose family it joins."""
    counts = settings.augmentation
    if unknown := set(counts) - set(KINDS):
        raise UsageError(f"There is no augmentation {min(unknown)!r}. Use {', '.join(KINDS)}.")
    if not any(counts.values()):
        return []
    writer, made = _Writer(traces, settings.seed), []
    for kind, count in counts.items():
        for _ in range(count):
            trace = KINDS[kind](writer)
            made.append((writer.row, trace))
    return made
