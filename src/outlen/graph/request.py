"""The features of request.onnx: four texts and the conversation's counts, joined and then mixed.

    raw      = [prompt's features, its cues, system prompt's features, its cues, two tool scores, asinh(counts), flags]
    features = (raw @ value_weights + value_offsets) * clip(raw @ gate_weights + gate_offsets, 0, 1)

A gate lets one linear score treat kinds of request apart. After a tool result, for one, the question says little.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

from outlen.graph import reader
from outlen.graph.builder import Graph
from outlen.graph.reader import Reading, Words, cues, quantised
from outlen.graph.tokens import INPUT, term_keys, terms_of, token_keys
from outlen.zoo.manifest import Tensor
from outlen.zoo.request_inputs import COUNTS

INPUTS = (
    INPUT,
    Tensor("system", "uint8", ("S",)),
    Tensor("tools", "uint8", ("O",)),
    Tensor("last_tools", "uint8", ("C",)),
    Tensor("counts", "float32", (1, len(COUNTS))),
)
CUES = tuple(cues()["cues"])
_CUE_VIEWS = (0.0, 1.5, 1.0, 1.0)  # an instruction stands near an end of its text, and most often at the start

RAW_NAMES = (
    *reader.FEATURE_NAMES,
    *(f"cue: {cue}" for cue in CUES),
    *(f"system {name}" for name in reader.FEATURE_NAMES),
    *(f"system cue: {cue}" for cue in CUES),
    "tools offered",
    "tools last called",
    *COUNTS,
    *(f"has {name}" for name in COUNTS),
)

Sum = Mapping[str, float]
"""Weights on RAW_NAMES. The one on "" is a constant."""


@dataclass(frozen=True)
class Feature:
    value: Sum
    gate: Sum = field(default_factory=lambda: {"": 1})


def _features() -> dict[str, Feature]:
    views = reader.FEATURE_NAMES[: len(reader.VIEWS)]
    found = {name: Feature({name: 1}, {"": 1, "has last_results": -0.75}) for name in views}
    found |= {f"system {name}": Feature({f"system {name}": 1}) for name in views}
    return found | {name: Feature({name: 1}) for name in RAW_NAMES if name not in found}


FEATURES = _features()
FEATURE_NAMES = tuple(FEATURES)


@functools.cache
def mixing() -> dict[str, NDArray[np.float32]]:
    """The four constants that turn `raw` into the features, by their names in the graph."""
    found: dict[str, NDArray[np.float32]] = {}
    for part in ("value", "gate"):
        matrix = np.zeros((1 + len(RAW_NAMES), len(FEATURES)), np.float32)
        for column, feature in enumerate(FEATURES.values()):
            for name, weight in getattr(feature, part).items():
                matrix[("", *RAW_NAMES).index(name), column] = weight
        found |= {f"{part}_weights": matrix[1:], f"{part}_offsets": matrix[0]}
    return found


@functools.cache
def _cue_table() -> tuple[dict[int, int], NDArray[np.float32]]:
    lists = [[term.replace("_", " ") for term in terms.split()] for terms in cues()["cues"].values()]
    keys = term_keys(term for terms in lists for term in terms)
    rows = {key: row for row, key in enumerate(dict.fromkeys(keys.values()), 1)}
    table = np.zeros((1 + len(rows), len(CUES)), np.float32)
    for column, terms in enumerate(lists):
        table[[rows[keys[term]] for term in terms], column] = 1
    return rows, table


def read_cues(g: Graph, reading: Reading, name: str) -> str:
    """float [1, len(CUES)]: from 0 to 1, how much attention each kind of instruction gets."""
    rows, table = _cue_table()
    halves = g.halves(g.look_up(reading.terms, rows, name=f"{name}_rows"))
    found = g.op("Add", *(g.op("Gather", g.constant(table, name="cue_table"), half) for half in halves))
    attention = g.op("MatMul", g.constant([_CUE_VIEWS], name="cue_views"), reading.attention)
    return g.op("Min", g.op("MatMul", attention, found), g.constant(1), name=name)


NO_NAMES = Words(np.zeros(0, np.int64), np.zeros((0, 1), np.float32))


def read_names(g: Graph, words: Words = NO_NAMES, text: str = INPUT.name) -> Reading:
    """One score for a list of names, in whatever order: the sum of its terms' weights over the root of its tokens."""
    terms = terms_of(g, token_keys(g, g.op("Shape", text), text))
    keys, weights, steps = quantised(words)
    # LabelEncoder needs an entry, and no term has the key -1.
    rows = g.look_up(terms, {key: row for row, key in enumerate(keys.tolist(), 1)} or {-1: 0}, name=f"{text}_rows")
    table = g.constant(np.vstack([[0], weights]), np.int8, f"{text}_weights")
    table = g.op("Mul", g.op("Cast", table, to=TensorProto.FLOAT), g.constant(steps, name=f"{text}_steps"))
    tokens = g.op("Div", g.op("Shape", terms), g.ints(2))
    gains = g.op("Pow", g.op("Cast", tokens, to=TensorProto.FLOAT), g.constant([[-0.5]]))
    score = g.op("Mul", g.op("ReduceSum", g.op("Gather", table, rows)), gains, name=f"{text}_score")
    return Reading(terms, g.op("Expand", g.constant([[1]]), tokens), gains, score, score)


def read_request(g: Graph, words: Mapping[str, Words]) -> str:
    """Add the nodes from the inputs to the features. `words` is by the name of the input."""
    prompt = reader.read(g, words["utf8"], "utf8", "word", "prompt_features")
    system = reader.read(g, words["system"], "system", "system", "system_features")
    raw = g.op(
        "Concat",
        prompt.features,
        read_cues(g, prompt, "prompt_cues"),
        system.features,
        read_cues(g, system, "system_cues"),
        *(read_names(g, words[text], text).features for text in ("tools", "last_tools")),
        g.op("Asinh", "counts"),
        g.op("Min", "counts", g.constant(1)),
        axis=1,
        name="raw",
    )
    values, gates = (
        g.op("Gemm", raw, *(g.constant(mixing()[name], name=name) for name in (f"{part}_weights", f"{part}_offsets")))
        for part in ("value", "gate")
    )
    return g.op("Mul", values, g.op("Clip", gates, g.constant(0), g.constant(1)), name="features")
