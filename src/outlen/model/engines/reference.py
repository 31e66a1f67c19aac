"""What both engines compute, in NumPy. It is slow, and serves to check them and to explain a prediction."""

import itertools
import re
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from outlen.common.classes import LABELS
from outlen.model.engines.weights import COMMON, FEATURE_BITS, STATED_KEY, TextTables, Weights, slots_of
from outlen.model.feature_sets import COUNTS, Feed
from outlen.model.prediction import Prediction

Vector = NDArray[np.float64]
_BEFORE, _AFTER = b" " + b"\xfe" * 6, b"\xff" * 2
_PAIR_FACTOR, _SETTLED = 37, 4
TEXTS = ("utf8", "system", "tools", "last_tools")
NUMBER_BYTES = 7
# A separator is one of thousands if three digits follow it, as far as they can be seen.
_NUMBER = re.compile(rb"[,.]?(\d(?:\d|[,.](?=\d{3}|\d{1,2}\Z))*)([,.](?!\d))?")


@dataclass(frozen=True)
class Reading:
    """What the engine makes of one text."""

    tokens: list[bytes]  # each with the spaces after it, from the one before the first that is scored
    scores: Vector  # [tokens, 2, views]: what each token and its pair add to each word score
    raw: Vector
    keys: NDArray[np.uint64]  # [tokens]
    roles: NDArray[np.int8]  # [tokens]
    in_question: Vector  # [tokens]: the attention of the first view


def number_at(data: bytes) -> float:
    """The whole number that the first NUMBER_BYTES of `data` start with, or 0. One that fills them is just huge.

    It is negative if a comma or a stop follows it, as in a date or a numbered list.
    """
    found = _NUMBER.match(data[:NUMBER_BYTES].ljust(NUMBER_BYTES))
    if not found:
        return 0.0
    value = float(found[1].translate(None, b",."))
    if found.end(1) == NUMBER_BYTES:
        return 1000 * value
    return -value if found[2] else value


def _next_two(values: Vector, step: int) -> Vector:
    """For each place, the sum of the two values before it, or after it if `step` is -1."""
    padded = np.pad(values, 2)
    return np.asarray(np.roll(padded, step) + np.roll(padded, 2 * step))[2:-2]


def _look_up(tables: TextTables, keys: NDArray[np.uint64]) -> tuple[NDArray[np.uint16], NDArray[np.int8]]:
    """The meanings [tokens, 2] and the weights [tokens, 2, views] of each token from the third on, and of its pair."""
    terms = np.column_stack([keys[2:], keys[1:-1] * np.uint64(_PAIR_FACTOR) + keys[2:]])
    found = tables.terms[slots_of(terms, tables.pilots, len(tables.terms))]
    known = found["key_low"] + (found["key_high"].astype(np.uint64) << np.uint64(32)) == terms
    return found["meaning"] * known, found["weights"] * known[..., None]


def read(codes: NDArray[np.int16], tables: TextTables, text: bytes) -> Reading:
    """Compute one text's raw features, as graph/tokens.py and graph/reader.py do in ONNX."""
    edge = int(tables.edge[0])
    window = _BEFORE + text[:edge] + text[edge:][-edge:] + _AFTER
    data = np.frombuffer(window, np.uint8)
    pairs = codes[data[1:], data[:-1]].astype(np.int64)
    starts = np.flatnonzero(pairs < 0)
    keys = np.add.reduceat(pairs**2, starts)[:-1].astype(np.uint64)

    meanings, weights = _look_up(tables, keys)
    count, size = len(meanings), len(text)
    numbers = tables.numbers[meanings].sum(axis=1, dtype=float)
    times, roles = _next_two(numbers, 1), np.zeros(count, np.int8)
    if tables.roles.size:
        roles = tables.roles[meanings].sum(axis=1)
    if tables.roles.size and len(tables.ceilings):  # a list of names has no counts, and so states nothing
        digits = np.array([number_at(window[start + 1 :]) for start in starts[2:-1]])
        positive = np.maximum(numbers, 0)
        describes = np.pad(numbers[:-1], (1, 0)) + np.pad(positive[:-2], (2, 0)) < 0
        digits, numbers = np.where(describes, 0, [digits, np.floor(positive)])
        times = np.where(roles < 0, _next_two(np.abs(digits), -1), _next_two(np.maximum(digits, 0) + numbers, 1))
        units_beside = _next_two((roles > 0).astype(float), -1) + _next_two((roles < 0).astype(float), 1)
        stated = (digits != 0) & (units_beside > 0)
        keys[2:][stated] = STATED_KEY
        meanings, weights = _look_up(tables, keys)
        size -= np.diff(starts[2:])[stated].sum()
    marks, entries = np.tile(tables.base.astype(float), (count, 1)), tables.marks[meanings]
    np.add.at(marks, (np.arange(count)[:, None, None], entries["index"]), entries["weight"])

    views, places = np.arange(len(tables.steps)), tables.moved.shape[1]
    strengths = tables.strengths[meanings[:-_SETTLED]].sum(axis=1)
    anchors = tables.moved[views, len(strengths) - 1 - strengths[::-1].argmax(axis=0)].astype(int)
    attention = tables.curves[views, places + np.arange(count)[:, None] - anchors]

    sums, timed = marks.T @ attention, marks.T @ (attention * times[:, None])
    picked = np.concatenate([sums.ravel(), timed.ravel(), [size]])[tables.picks]
    scores = weights * (tables.steps * attention * picked[0] ** tables.powers)[:, None]
    counts = np.arcsinh(np.minimum(picked[1:], tables.ceilings))
    cues = np.minimum((sums[len(sums) - len(tables.cue_views) :] * tables.cue_views).sum(axis=1), 1)
    tokens = [window[start + 1 : end + 1] for start, end in itertools.pairwise(starts[1:])]
    raw = np.concatenate([scores.sum(axis=(0, 1)), counts, cues])
    return Reading(tokens, scores, raw, keys[2:], roles, attention[:, 0])


def read_all(weights: Weights, feed: Feed) -> tuple[list[Reading], Vector]:
    """Each text's reading, and all raw features, from the inputs of the ONNX file."""
    texts = zip(weights.texts, TEXTS, strict=False)
    readings = [read(weights.codes, tables, feed[name].tobytes()) for tables, name in texts]
    counts = feed["counts"][0] if weights.counts[0] else np.zeros(0)
    raw = np.concatenate([*(one.raw for one in readings), np.arcsinh(counts), np.minimum(counts, 1)])
    if weights.tool_use.size:
        raw = np.append(raw, tool_use(weights, readings, raw) if counts[COUNTS.index("tools")] > 0 else 0)
    return readings, raw


def tool_use(weights: Weights, readings: list[Reading], raw: Vector) -> float:
    """From 0 to 1, how far a request looks like using one of its tools.

    It is a sum over the other raw features and, in its own place, the words that the question shares with the tools'
    names. Those are divided by the root of the names' tokens, since with many tools some word is shared by chance.
    """
    prompt, names = readings[0], readings[TEXTS.index("tools")]
    shared = prompt.in_question @ np.isin(prompt.keys, names.keys[names.roles != COMMON]) / np.sqrt(len(names.keys))
    return float(np.clip(np.append(raw, shared)[weights.tool_use["index"]] @ weights.tool_use["weight"], 0, 1))


def mixed(weights: Weights, raw: Vector) -> Vector:
    """The features, for raw ones in the last axis."""
    sizes = np.diff(weights.ends, prepend=0)
    matrix = np.zeros((raw.shape[-1] + 1, len(sizes)))
    matrix[weights.entries["index"], np.repeat(np.arange(len(sizes)), sizes)] = weights.entries["weight"]
    sums = raw @ matrix[:-1] + matrix[-1]
    return np.asarray(sums[..., ::2] * np.where(sizes[1::2], sums[..., 1::2].clip(0, 1), 1))


def walk(weights: Weights, features: Vector) -> tuple[Vector, float]:
    """[rows, 4]: the score and the three margins. Also how near a feature came to a threshold on the way."""
    padded, nearest = np.column_stack([features, np.full(len(features), -np.inf)]), np.inf
    at = np.tile(weights.trees["root"], (len(features), 1))
    for _ in range(weights.trees["depth"].max(initial=0)):
        left, feature = np.divmod(weights.nodes["route"][at], 1 << FEATURE_BITS)
        gaps = np.take_along_axis(padded, feature, axis=1) - weights.nodes["value"][at]
        at, nearest = left + (gaps >= 0), min(nearest, np.abs(gaps).min())
    leaves = weights.nodes["value"][at] @ np.eye(weights.linear.shape[1])[weights.trees["target"]]
    return features @ weights.linear + leaves, float(nearest)


def predict(weights: Weights, feed: Feed) -> tuple[Prediction, float]:
    """The prediction before any scale or cap, and the distance to the nearest threshold."""
    margins, nearest = walk(weights, mixed(weights, read_all(weights, feed)[1])[None])
    return calibrated(weights, margins[0]), nearest


def calibrated(weights: Weights, margins: Vector) -> Prediction:
    """The four outputs for a score and its three margins."""
    outputs = np.maximum(weights.into @ margins + weights.offset, 0) @ weights.heads
    odds, (mean, p90) = np.exp(outputs[:3] - outputs[:3].max()), np.exp(outputs[3:]).tolist()
    short, medium, long = (odds / odds.sum()).tolist()
    return Prediction(LABELS[np.argmax(odds * weights.label_weights)], (short, medium, long), mean, max(mean, p90))
