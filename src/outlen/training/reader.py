"""The second part of text.onnx: from tokens to the features that the trees see.

Training runs these same nodes to get its features, so the two cannot drift apart.
"""

import functools
import tomllib
from dataclasses import dataclass
from importlib import resources
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

from outlen.training.graph import Graph
from outlen.training.tokens import EDGE, INPUT, PAIR_FACTOR, term_keys, token_keys
from outlen.zoo.manifest import Window

READER = "1"
"""Names the tokens and features below. A model can be adapted only by code that reads text as it does."""
WINDOW = Window(head=16384, tail=16384, words=EDGE)
"""Words are read only near the ends, but the prompt's size counts much further."""

VIEWS = ("question", "opening", "last part", "ending")
"""Every term has a weight in each view:

question   everything after the last "Question:" or the like, or else the whole text, evenly
opening    fades from the start of the text
last part  fades from the start of the question, or else of the last paragraph
ending     fades backwards from the end

After a long template, the opening and the last part change places. The question is then read as if it stood alone.
"""
_COUNTED = {
    "line breaks": ["\n", "\n\n", "\n\n\n"],
    "question marks": ["?", "??", "???", "？", "؟"],
    "full stops": [".", "。", "!", "！"],
    "commas": [",", "，", "、", ";"],
    "colons": [":", "："],
    "quotes": ['"', '"""', "“", "”", "«", "「"],
    "code marks": [*"{}()[]=_<>`\\", "```", "==", "__", "))", ">>>"],
}
_COLUMNS = (*VIEWS, "tokens", *_COUNTED, "numbers", "stated length", "stated items")
_DIGITS = (*range(101), *range(110, 1000, 10), *range(1000, 5000, 100), *range(5000, 10001, 1000))
_COUNTS = (
    *((name, "question") for name in ("tokens", *_COUNTED, "numbers")),
    ("tokens", "last part"),
    *((name, view) for name in ("question marks", "line breaks", "colons") for view in ("opening", "ending")),
    ("stated length", "question"),
    ("stated items", "question"),
    ("stated length", "opening"),
)
# Some counts come again with a ceiling, so that the linear part can bend: no stated length is not a tiny one.
_CEILINGS = {
    "states a length": ("stated length", 1),
    "stated length, to 300": ("stated length", 300),
    "states a number of items": ("stated items", 1),
    "tokens, to 12": ("tokens", 12),
    "tokens, to 60": ("tokens", 60),
}
SHAPE_NAMES = (
    *(name if view == "question" else f"{name} ({view})" for name, view in _COUNTS),
    *_CEILINGS,
    "prompt bytes",
)
FEATURE_NAMES = (*(f"words ({view})" for view in VIEWS), *SHAPE_NAMES)

MOST_TERMS = 100_000
"""A term takes about 16 bytes of the file, which stays under 2 MB."""

_SETTLED = 4  # a marker among the last few tokens, as in a closing "Answer:", starts nothing
_TEMPLATE = 45  # tokens before the question that make a template long
_MOST_TOKENS = 2 * EDGE + 16


@dataclass(frozen=True)
class Words:
    """Learned weights of terms, which are tokens and pairs of tokens."""

    keys: NDArray[np.int64]
    weights: NDArray[np.float32]  # [terms, views]


@dataclass(frozen=True)
class Reading:
    """Tensor names."""

    terms: str  # int64 [2, tokens]: each token's key, and its pair's with the token before
    attention: str  # float [views, tokens]: how much each token counts in each view
    gains: str  # float [1, views]: a factor on each view's sum
    shape: str  # float [1, len(SHAPE_NAMES)], each as log(1 + x)


@functools.cache
def cues() -> dict[str, Any]:
    return tomllib.loads(resources.files(__package__).joinpath("cues.toml").read_text("utf-8"))


@functools.cache
def _numbers() -> dict[int, float]:
    """The value of each token that is a number worth knowing."""
    values = {word: float(value) for value, words in cues()["numbers"].items() for word in words.split()}
    values |= {str(number): float(number) for number in _DIGITS}
    return {key: values[term] for term, key in term_keys(values).items()}


@functools.cache
def _marks() -> tuple[dict[int, int], dict[int, int], NDArray[np.float32]]:
    """Row numbers for tokens and for pairs, and the rows: what each term means for the columns in _COLUMNS."""
    rows: dict[str, dict[str, float]] = {"": {"question": 1, "opening": 1, "last part": 1}}

    def mark(terms: list[str], values: dict[str, float]) -> None:
        for term in terms:
            rows.setdefault(term, {}).update(values)

    for name, terms in _COUNTED.items():
        mark(terms, {name: 1})
    mark(["\n\n", "\n\n\n"], {"last part": 1})
    mark([str(number) for number in _DIGITS], {"numbers": 1})
    for words, size in cues()["units"].items():
        mark(words.split(), {"stated length": size})
    mark(cues()["marks"]["items"].split(), {"stated items": 1})
    # These are pairs. They come last, so that their row wins over their second token's.
    tokens = len(rows)
    mark(cues()["marks"]["question"], {"question": 2, "last part": 2})

    table = np.array([[row.get(name, name == "tokens") for name in _COLUMNS] for row in [{}, *rows.values()]])
    numbered = [(key, row) for row, key in enumerate(term_keys(rows).values(), 1)]
    return dict(numbered[:tokens]), dict(numbered[tokens:]), table.astype(np.float32)


def _curves() -> NDArray[np.float32]:
    """Attention by distance from each view's anchor. Negative distances index from the end."""
    distance = np.concatenate([np.arange(_MOST_TOKENS), np.arange(-_MOST_TOKENS, 0)])

    def fade(steps: NDArray[np.int64], pace: int) -> NDArray[np.float64]:
        return np.where((steps >= 0) & (steps < 3 * pace), np.exp(-np.abs(steps) / pace), 0)

    onwards = fade(distance - 1, 16)
    return np.array([distance > 0, onwards, onwards, fade(_SETTLED - distance, 12)], np.float32)


def read(g: Graph) -> Reading:
    """Add the nodes that need no training."""
    size = g.op("Shape", INPUT.name)
    keys = token_keys(g, size)
    previous, tokens = g.cut(keys, 1, -1, axis=1), g.cut(keys, 2, axis=1)
    pairs = g.op("Add", g.op("Mul", previous, g.ints(PAIR_FACTOR)), tokens)
    of_tokens, of_pairs, table = _marks()
    rows = g.op("Max", g.look_up(tokens, of_tokens), g.look_up(pairs, of_pairs))
    marks = g.op("Gather", g.constant(table), g.op("Reshape", rows, g.ints(-1)))

    # Each view is anchored at the last of its strongest marks.
    candidates = g.op("Slice", marks, g.ints(0, 0), g.ints(-_SETTLED, len(VIEWS)))
    anchors = g.op("ArgMax", candidates, axis=0, keepdims=0, select_last_index=1)
    orders = np.where(np.arange(_MOST_TOKENS)[:, None] > _TEMPLATE, [0, 0, 1, 3], [0, 1, 2, 3])[..., None]
    order = g.op("Gather", g.constant(orders, np.int32), g.op("Gather", anchors, g.constant(0, np.int64)))
    positions = g.op("Slice", g.constant(np.arange(_MOST_TOKENS), np.int64), g.ints(0), g.op("Shape", marks, end=1))
    distances = g.op("Sub", positions, g.op("Gather", anchors, order))
    attention = g.op("GatherElements", g.constant(_curves()), distances, axis=1)

    # A unit counts as many times as the number one or two tokens before it says: "50 words", "20 quick ideas".
    numbers: dict[str, Any] = {
        "keys_int64s": list(_numbers()),
        "values_floats": list(_numbers().values()),
        "default_float": 0.0,
    }
    values = g.op("LabelEncoder", keys, **numbers)
    times = g.op("Add", g.cut(values, 1, -1, axis=1), g.cut(values, 0, -2, axis=1))
    counts = g.op("MatMul", g.op("Concat", attention, g.op("Mul", attention, times), axis=0), marks)
    counts = g.op("Concat", g.op("Reshape", counts, g.ints(-1)), g.op("Cast", size, to=TensorProto.FLOAT), axis=0)
    picked = [*_COUNTS, *((name, "question") for name, _ in _CEILINGS.values())]
    cells = [(VIEWS.index(view) + len(VIEWS) * name.startswith("stated"), name) for name, view in picked]
    wanted = [*(row * len(_COLUMNS) + _COLUMNS.index(name) for row, name in cells), 2 * len(VIEWS) * len(_COLUMNS)]
    ceilings = [*[10_000] * len(_COUNTS), *(most for _, most in _CEILINGS.values()), WINDOW.head + WINDOW.tail]
    raw = g.op("Min", g.op("Gather", counts, g.constant([wanted], np.int64)), g.constant(ceilings))
    shape = g.op("Log", g.op("Add", raw, g.constant(1)))

    # The even view is divided by the square root of its token count, so that long prompts don't get extreme scores.
    powers = np.zeros((len(SHAPE_NAMES), len(VIEWS)))
    powers[SHAPE_NAMES.index("tokens"), 0] = -0.5
    gains = g.op("Exp", g.op("MatMul", shape, g.constant(powers)))
    return Reading(g.op("Concat", tokens, pairs, axis=0), attention, gains, shape)


def quantised(words: Words) -> tuple[NDArray[np.int64], NDArray[np.int8], NDArray[np.float32]]:
    """Keys, weights in whole steps, and each view's step. The terms with the least weight are dropped."""
    steps = (np.abs(words.weights).max(axis=0, initial=1e-9) / 127).astype(np.float32)
    table = np.rint(words.weights / steps).astype(np.int8)
    size = np.abs(table * steps).sum(axis=1)
    kept = np.sort(np.argsort(-size, kind="stable")[: min(MOST_TERMS, np.count_nonzero(size))])
    return words.keys[kept], table[kept], steps


def add_features(g: Graph, words: Words, name: str) -> str:
    """Add the nodes from the input to float [1, len(FEATURE_NAMES)]."""
    reading = read(g)
    keys, table, steps = quantised(words)
    rows = g.look_up(reading.terms, {key: row for row, key in enumerate(keys.tolist(), 1)}, name="word_rows")
    table = np.vstack([np.zeros((1, len(VIEWS)), np.int8), table])  # row 0 is for unknown terms
    weights = g.op("Cast", g.op("Gather", g.constant(table, np.int8, "word_weights"), rows), to=TensorProto.FLOAT)
    # This gives every view's attention with every view's weights. Only the matching ones are wanted.
    crossed = g.op("Reshape", g.op("MatMul", reading.attention, weights), g.ints(1, -1))
    matching = np.tile(np.eye(len(VIEWS))[:, None] * np.diag(steps), (2, 1, 1)).reshape(-1, len(VIEWS))
    scores = g.op("Mul", g.op("MatMul", crossed, g.constant(matching, name="word_steps")), reading.gains)
    return g.op("Concat", scores, reading.shape, axis=1, name=name)
