"""The second part of text.onnx: from tokens to the features that the trees see.

Training runs these same nodes to get its features, so the two cannot drift apart. A node costs about a
microsecond however little it does, so their number sets the speed.
"""

import functools
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import resources
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

from outlen.model.engines.weights import STATED_KEY, UNIT_AFTER, UNIT_BEFORE
from outlen.model.graph.builder import Graph
from outlen.model.graph.tokens import EDGE, INPUT, LEADING, Tokens, read_digits, term_keys, terms_of, tokenize
from outlen.zoo.manifest import Window

WINDOW = Window(head=16384, tail=16384, words=EDGE)
"""Words are read only near the ends, but the prompt's size counts much further."""

VIEWS = ("question", "opening", "last part", "ending")
"""Every term has a weight in each view:

question   everything after the last "Question:" or the like, or else the whole text, evenly
opening    fades from the start of the text
last part  fades from the start of the question, or else of the last paragraph
ending     fades backwards from the end

After a long template, the opening too fades from the start of the question, which is then read as if it stood alone.
"""
_COUNTED = {
    "line breaks": ["\n", "\n\n", "\n\n\n"],
    "question marks": ["?", "??", "???", "？", "؟"],
    "stops and commas": [".", "。", "!", "！", ",", "，", "、", ";"],
    "colons": [":", "："],
    "quotes": ['"', '"""', "“", "”", "«", "「"],
    "code marks": [*"{}()[]=_<>`\\", "```", "==", "__", "))", ">>>"],
}
# The column that anchors each view. All tokens count alike, so "tokens" anchors the ending at the last one.
_ANCHORS = ("question", "question", "last part", "tokens")
COLUMNS = (*_ANCHORS[1:], *_COUNTED, "numbers", "stated length", "stated items", "stated range")
ANCHOR_COLUMNS = [COLUMNS.index(name) for name in _ANCHORS]
_DIGITS = (*range(101), *range(110, 1000, 10), *range(1000, 5000, 100), *range(5000, 10001, 1000))
_COUNTS = (
    *((name, "question") for name in ("tokens", *_COUNTED, "numbers")),
    ("tokens", "last part"),
    *((name, view) for name in ("question marks", "line breaks", "colons") for view in ("opening", "ending")),
    ("stated length", "question"),
    ("stated items", "question"),
    ("stated length", "opening"),
)
_MOST = 30_000  # of any count
SIZE = ("bytes", "question")
"""Stands for the text's size among the sums."""
# A new one goes at the end, since a base's features are known by their places.
SHAPES = {
    **{name if view == "question" else f"{name} ({view})": (name, view, _MOST) for name, view in _COUNTS},
    # Some counts come again with a ceiling, so that the linear part can bend: no stated length is not a tiny one.
    "states a length": ("stated length", "question", 1),
    "stated length, to 300": ("stated length", "question", 300),
    "states a number of items": ("stated items", "question", 1),
    "tokens, to 12": ("tokens", "question", 12),
    "tokens, to 60": ("tokens", "question", 60),
    "prompt bytes": (*SIZE, WINDOW.head + WINDOW.tail),
    "stated range": ("stated range", "question", _MOST),
}
"""The counts of a text, by name: the column that each sums, the view, and a ceiling."""
SHAPE_NAMES = tuple(SHAPES)
FEATURE_NAMES = (*(f"words ({view})" for view in VIEWS), *SHAPE_NAMES)
STATED = tuple(name for name in SHAPE_NAMES if name.startswith("stated"))
"""The features that grow with a stated number. Nothing else does, and no score may fall as one of them rises."""

# Each view's word score is multiplied by this sum, to that view's power. So the even view is divided by the square
# root of its token count, and long prompts don't get extreme scores.
GAIN_COUNT, GAIN_POWERS = ("tokens", "question"), (-0.5, 0, 0, 0)

MOST_TERMS = 90_000
"""A term takes about 16 bytes of the file, which stays under 2 MB."""

_SETTLED = 4  # a marker among the last few tokens, as in a closing "Answer:", starts nothing
_START = LEADING - 3  # the last token before the text, once two are dropped for having too few before them
_TEMPLATE = 45  # tokens before the question that make a template long
_MOST_TOKENS = 2 * EDGE + 16


@dataclass(frozen=True)
class Words:
    """Learned weights of terms, which are tokens and pairs of tokens."""

    keys: NDArray[np.int64]
    weights: NDArray[np.float32]  # [terms, views]


NO_WORDS = Words(np.zeros(0, np.int64), np.zeros((0, len(VIEWS)), np.float32))


@dataclass(frozen=True)
class TextNodes:
    """The names of the tensors that reading one text gives."""

    terms: str  # int64 [2 * tokens]: each token's key, and then its pair's with the token before
    attention: str  # float [views, tokens]: how much each token counts in each view
    gains: str  # float [1, views]: a factor on each view's sum
    shape: str  # float [1, len(SHAPE_NAMES)], each as asinh(x), which is a logarithm that starts at zero
    features: str  # float [1, len(FEATURE_NAMES)]


@functools.cache
def cues() -> dict[str, Any]:
    """The word lists in cues.toml."""
    return tomllib.loads(resources.files(__package__).joinpath("cues.toml").read_text("utf-8"))


@functools.cache
def numbers() -> dict[int, float]:
    """The values of numbers that are not just digits, by key. A pair's value is added to those of its two tokens.

    A value below 1 is no number. A negative one says that the next token describes something, unless a positive one in
    the same place or the place before outweighs it.
    """
    words = {word: float(value) for value, words in cues()["numbers"].items() for word in words.split()}
    few = {word: value for word, value in words.items() if 1 < value < 10} | {str(n): n for n in range(1, 31)}
    values = words | {f"{a} {b}": (few[a] - 1) * words[b] for a in few for b in words if words[b] >= 100}
    values |= {f"{number}k": 1000.0 * number for number in range(1, 31)}
    values |= {f"{a} {b:03}": 999.0 * a for a in range(1, 21) for b in range(0, 1000, 50)}  # as in "2 500 mots"
    for kind, value in (("terms", -0.25), ("asking", 0.5)):
        values |= {term.replace("_", " "): value for term in cues()["describing"][kind].split()}
    return {key: values[term] for term, key in term_keys(values).items()}


def _sizes(table: str) -> dict[str, dict[str, float]]:
    """The terms in one of cues.toml's tables of units, and each one's value in the stated columns."""
    return {
        term.replace("_", " "): {f"stated {column}": size}
        for column, lists in cues()[table].items()
        for terms, size in lists.items()
        for term in terms.split()
    }


@functools.cache
def units() -> dict[int, float]:
    """By key, whether a unit stands after its number ("50 words") or before it ("word count: 50")."""
    sides = dict.fromkeys(_sizes("units"), UNIT_AFTER) | dict.fromkeys(_sizes("units_before"), UNIT_BEFORE)
    return {key: sides[term] for term, key in term_keys(sides).items()}


@functools.cache
def marks() -> tuple[list[int], NDArray[np.float32]]:
    """The keys of the terms that have a fixed meaning, and their values in COLUMNS."""
    rows: dict[str, dict[str, float]] = {"": {"question": 1, "last part": 1}}

    def mark(terms: list[str], values: dict[str, float]) -> None:
        for term in terms:
            rows.setdefault(term, {}).update(values)

    for name, terms in _COUNTED.items():
        mark(terms, {name: 1})
    mark(["\n\n", "\n\n\n"], {"last part": 1})
    mark([f"{number}{end}" for number in _DIGITS for end in ("", ".")], {"numbers": 1})
    for term, sizes in (_sizes("units") | _sizes("units_before")).items():
        mark([term], sizes)
    mark(cues()["marks"]["question"], {"question": 2, "last part": 2})
    by_key = {key: [rows[term].get(name, 0) for name in COLUMNS] for term, key in term_keys(rows).items()}
    return list(by_key), np.array(list(by_key.values()), np.float32)


def curves() -> NDArray[np.float32]:
    """Attention by distance from each view's anchor. Negative distances index from the end."""
    distance = np.concatenate([np.arange(_MOST_TOKENS), np.arange(-_MOST_TOKENS, 0)])

    def fade(steps: NDArray[np.int64], pace: int) -> NDArray[np.float64]:
        return np.where((steps >= 0) & (steps < 3 * pace), np.exp(-np.abs(steps) / pace), 0)

    onwards = fade(distance - 1, 16)
    return np.array([distance > 0, onwards, onwards, fade(_SETTLED - distance, 12)], np.float32)


def moved_anchors() -> NDArray[Any]:
    """[views, places]: where a view's anchor stands, by where its strongest mark is."""
    moved = np.tile(np.arange(_MOST_TOKENS), (len(VIEWS), 1))
    moved[VIEWS.index("opening"), _START:_TEMPLATE] = _START
    return moved


def times_number(column: str) -> bool:
    """Whether a column's sum is of its marks times the number beside each, as in "50 words"."""
    return column.startswith("stated")


def quantised(words: Words) -> tuple[NDArray[np.int64], NDArray[np.int8], NDArray[np.float32]]:
    """Keys, weights in whole steps, and each view's step. The terms with the least weight are dropped."""
    steps = (np.abs(words.weights).max(axis=0, initial=1e-9) / 127).astype(np.float32)
    table = np.rint(words.weights / steps).astype(np.int8)
    size = np.abs(table * steps).sum(axis=1)
    kept = np.sort(np.argsort(-size, kind="stable")[: min(MOST_TERMS, np.count_nonzero(size))])
    return words.keys[kept], table[kept], steps


def _meanings(g: Graph, terms: str, words: Words, table_name: str) -> str:
    """float [tokens, columns]: COLUMNS and then the word weights, for each token and its pair together."""
    marked, mark_values = marks()
    keys, weights, steps = quantised(words)
    rows = {key: row for row, key in enumerate(dict.fromkeys([*marked, *keys.tolist()]), 1)}  # 0 is for unknown terms
    placed = np.zeros((1 + len(rows), len(VIEWS)), np.int8)
    placed[[rows[key] for key in keys.tolist()]] = weights

    # The file holds the parts. A runtime joins them once, when it loads.
    padded = g.op("Pad", g.constant(mark_values), g.ints(1, 0, len(rows) - len(marked), 0))
    halves_of_one = [0.5 if name == "tokens" else 0 for name in COLUMNS]  # a token and its pair count as one
    fixed = g.op("Add", padded, g.constant(halves_of_one))
    learned = g.op("Cast", g.constant(placed, np.int8, f"{table_name}_weights"), to=TensorProto.FLOAT)
    table = g.op("Concat", fixed, g.op("Mul", learned, g.constant(steps, name=f"{table_name}_steps")), axis=1)
    halves = g.halves(g.look_up(terms, rows, name=f"{table_name}_rows"))
    return g.op("Add", *(g.op("Gather", table, half) for half in halves))  # one Gather and ReduceSum is far slower


def _attention(g: Graph, meanings: str) -> str:
    """float [views, tokens]. Each view is anchored at the last of its strongest marks."""
    candidates = g.op("Slice", meanings, g.ints(0, 0), g.ints(-_SETTLED, len(set(_ANCHORS))))
    strongest = g.op("ArgMax", candidates, axis=0, keepdims=0, select_last_index=1)
    of_views = g.op("Gather", strongest, g.constant([[column] for column in ANCHOR_COLUMNS], np.int64))
    anchors = g.op("GatherElements", g.constant(moved_anchors(), np.int32), of_views, axis=1)
    positions = g.op("Slice", g.constant(np.arange(_MOST_TOKENS), np.int32), g.ints(0), g.op("Shape", meanings, end=1))
    return g.op("GatherElements", g.constant(curves()), g.op("Sub", positions, anchors), axis=1)


def _stated_numbers(g: Graph, tokens: Tokens, terms: str, side: str) -> tuple[str, str, str]:
    """The terms again, the number beside each token that has a `side` in `units`, and the bytes that those take.

    Among the terms every stated number looks alike, and its bytes are not counted, so it acts only through its value.
    """
    digits, widths = read_digits(g, tokens)
    spelled, zero = g.value_of(terms, numbers()), g.constant(0)
    positive = g.op("Relu", spelled)
    describes = g.op("Less", g.op("Add", g.shifted(spelled, 1), g.shifted(positive, 2)), zero)
    digits, spelled = (g.op("Where", describes, zero, values) for values in (digits, g.op("Floor", positive)))
    magnitudes = g.op("Abs", digits)

    def next_two(values: str, step: int) -> str:
        return g.op("Add", g.shifted(values, step), g.shifted(values, 2 * step))

    # A number may stand two tokens from its unit: "20 quick ideas". One that ends a clause belongs to no later unit.
    earlier = next_two(g.op("Add", g.op("Relu", digits), spelled), 1)
    times = g.op("Where", g.op("Less", side, zero), next_two(magnitudes, -1), earlier)
    near = g.op("Add", next_two(g.op("Relu", side), -1), next_two(g.op("Relu", g.op("Neg", side)), 1))
    stated = g.op("Greater", g.op("Mul", magnitudes, near), zero)
    keys = g.op("Where", stated, g.ints(STATED_KEY), g.cut(tokens.keys, 2))
    masked = terms_of(g, g.op("Concat", g.cut(tokens.keys, 0, 2), keys, axis=0))
    return masked, times, g.op("ReduceSum", g.op("Where", stated, widths, zero))


def read(
    g: Graph, words: Words = NO_WORDS, text: str = INPUT.name, table_name: str = "word", name: str = "features"
) -> TextNodes:
    """Add the nodes from the input `text` to the features, which are called `name`."""
    size = g.op("Shape", text)
    tokens = tokenize(g, size, text)
    plain = terms_of(g, tokens.keys)
    side = g.value_of(plain, units())
    terms, times, stated_bytes = g.if_any(
        side,
        lambda: _stated_numbers(g, tokens, plain, side),
        lambda: [g.op("Identity", same) for same in (plain, side, g.constant([0]))],
    )
    meanings = _meanings(g, terms, words, table_name)
    attention = _attention(g, meanings)

    # Everything is summed twice: plainly, and times the number beside it.
    twice = g.op("Concat", attention, g.op("Mul", attention, times), axis=0)
    sums = g.op("Reshape", g.op("MatMul", twice, meanings), g.ints(-1))
    sums = g.op("Concat", sums, g.op("Sub", g.op("Cast", size, to=TensorProto.FLOAT), stated_bytes), axis=0)
    columns = (*COLUMNS, *FEATURE_NAMES[: len(VIEWS)])

    def place(column: str, view: str) -> int:
        if (column, view) == SIZE:
            return -1
        row = VIEWS.index(view) + (len(VIEWS) if times_number(column) else 0)
        return row * len(columns) + columns.index(column)

    def pick(cells: Iterable[tuple[str, str]]) -> str:
        """The sums of these columns in these views."""
        return g.op("Gather", sums, g.constant([[place(*cell) for cell in cells]], np.int64))

    counts = pick((column, view) for column, view, _ in SHAPES.values())
    shape = g.op("Asinh", g.op("Min", counts, g.constant([most for _, _, most in SHAPES.values()])))
    gains = g.op("Pow", pick([GAIN_COUNT]), g.constant(GAIN_POWERS))
    scores = g.op("Mul", pick(zip(FEATURE_NAMES, VIEWS, strict=False)), gains)
    return TextNodes(terms, attention, gains, shape, g.op("Concat", scores, shape, axis=1, name=name))
