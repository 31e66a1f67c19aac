"""The flat weights file that features/outlen.h loads. It holds the tables of one ONNX variant.

All is little-endian. After `MAGIC` come two uint32: the format, and the CRC-32 of the rest. The rest is arrays, in the
order of the fields below. Each has two uint32, its rows and columns, then its cells, then padding to 8 bytes.
Format 1 lacks the fields that have a default.
"""

import struct
import zlib
from collections.abc import Iterator
from dataclasses import MISSING, dataclass, field, fields
from typing import Annotated, Any, TypeVar, get_args

import numpy as np
from numpy.typing import NDArray

from outlen.errors import OutlenError

MAGIC, FORMAT = b"OUTLENW\0", 2
TERM = np.dtype([("key_low", "<u4"), ("key_high", "<u2"), ("meaning", "<u2"), ("weights", "i1", 4)])
NODE = np.dtype([("value", "<f4"), ("route", "<u4")])
TREE = np.dtype([("root", "<u4"), ("depth", "<u4"), ("target", "<u4")])
ENTRY = np.dtype([("index", "<u4"), ("weight", "<f4")])
FEATURE_BITS = 10
"""A node's route is its left child, shifted by this, plus its feature. A leaf is its own left child."""
UNIT_AFTER, UNIT_BEFORE, COMMON = 1, -1, 2
"""A meaning's role: a unit that stands after or before its number, or a word of a tool's name that tells nothing."""
STATED_KEY = 1
"""The key of every number that stands beside a unit. No token has it."""

Floats = Annotated[NDArray[np.float32], "<f4", 1]
Matrix = Annotated[NDArray[np.float32], "<f4", 2]
Doubles = Annotated[NDArray[np.float64], "<f8", 1]
Indices = Annotated[NDArray[np.uint32], "<u4", 1]
Strings = Annotated[NDArray[np.uint8], "u1", 1]  # each ended by a NUL
_PAIR = struct.Struct("<II")


def _absent() -> NDArray[Any]:
    return np.zeros(0, np.uint8)


@dataclass(frozen=True)
class TextTables:
    """How one text becomes raw features: four word scores, its counts and its cues. See model/graph/reader.py."""

    edge: Indices  # [1]: bytes read at each end
    pilots: Annotated[NDArray[np.uint16], "<u2", 1]  # see `slots_of`
    terms: Annotated[NDArray[Any], TERM, 1]
    steps: Floats  # [views]: the unit of a term's weights
    base: Floats  # [marks]: those that every token has
    # [meanings]: a token's value as a number. Meaning 0 is none at all. With `roles`, a value below 1 is no number,
    # and tells whether the next one describes something, as `numbers` in graph/reader.py explains.
    numbers: Floats
    marks: Annotated[NDArray[Any], ENTRY, 2]  # [meanings, a few]
    strengths: Annotated[NDArray[np.uint16], "<u2", 2]  # [meanings, views]: as an anchor
    moved: Annotated[NDArray[np.uint16], "<u2", 2]  # [views, places]: where an anchor then stands
    curves: Matrix  # [views, 2 * places]: attention, with the anchor in the middle
    powers: Floats  # [views]: a word score is multiplied by the first pick to this power
    ceilings: Floats  # [counts]
    picks: Indices  # [1 + counts]: into the sums [plain or times a number, mark, view], and then the size
    cue_views: Matrix  # [cues, views]: the cues are the last marks, summed over the views with these weights
    # [meanings]. With these, digits are read as numbers; without, only `numbers` has values.
    roles: Annotated[NDArray[np.int8], "i1", 1] = field(default_factory=_absent)


@dataclass(frozen=True)
class Weights:
    """A whole weights file."""

    codes: Annotated[NDArray[np.int16], "<i2", 2]  # [byte, byte before]
    texts: tuple[TextTables, ...]  # after an array that holds their number
    counts: Indices  # [1]: how many of the conversation's are read. Raw features end with their asinh and their flags.
    raw_names: Strings
    # A feature is a sum over raw ones and a last 1, times a second sum clipped to [0, 1] unless that one is empty.
    entries: Annotated[NDArray[Any], ENTRY, 1]
    ends: Indices  # [2 * features]: of each sum's entries
    nodes: Annotated[NDArray[Any], NODE, 1]
    trees: Annotated[NDArray[Any], TREE, 1]
    linear: Matrix  # [features, 4]: the score, then three classes' margins
    into: Matrix  # [hidden, 4]
    offset: Floats
    heads: Matrix  # [hidden, 5]: three logits, then the logarithms of the mean and the 90th percentile
    label_weights: Doubles
    thresholds: Doubles
    odds_power: Doubles
    thinking: Doubles  # the scales for off and on, and the tokens that it adds
    llm_scales: Doubles
    llm_keys: Strings
    thinks: Indices  # 1 if the LLMs whose keys start so think unasked
    thinker_keys: Strings  # the longest first
    # With these, texts are tidied: sorted pairs of characters, as first << 16 | second, and what each becomes.
    pairs: Indices = field(default_factory=_absent)
    composed: Indices = field(default_factory=_absent)
    # With these there is a last raw feature, how far the request looks like using a tool: see `reference.tool_use`.
    tool_use: Annotated[NDArray[Any], ENTRY, 1] = field(default_factory=_absent)


Tables = TypeVar("Tables", TextTables, Weights)


def slots_of(keys: NDArray[np.uint64], pilots: NDArray[np.uint16], slots: int) -> NDArray[np.uint64]:
    """Each key's slot under a perfect hash: each bucket's pilot was chosen to send its keys to slots of their own."""
    return piloted(keys, pilots[buckets_of(keys, len(pilots))], slots)


def buckets_of(keys: NDArray[np.uint64], buckets: int) -> NDArray[np.uint64]:
    """The bucket that each key falls in."""
    return _within(keys * np.uint64(0x9E3779B97F4A7C15), buckets)


def piloted(keys: NDArray[np.uint64], pilot: Any, slots: int) -> NDArray[np.uint64]:
    """The slot that each key goes to with this pilot."""
    return _within((keys * np.uint64(0x9E3779B97F4A7C15) ^ pilot) * np.uint64(0xD6E8FEB86659FD93), slots)


def _within(hashes: NDArray[np.uint64], end: int) -> NDArray[np.uint64]:
    return (hashes >> np.uint64(32)) * np.uint64(end) >> np.uint64(32)


def to_strings(names: list[str]) -> NDArray[np.uint8]:
    """Names as an array of bytes, each ended by a NUL."""
    return np.frombuffer("".join(name.replace("\0", "") + "\0" for name in names).encode(), np.uint8)


def from_strings(data: NDArray[np.uint8]) -> list[str]:
    """The names that `to_strings` was given."""
    return data.tobytes().decode(errors="replace").split("\0")[:-1]


def encode(weights: Weights) -> bytes:
    """The bytes of a weights file."""

    def arrays(tables: TextTables | Weights) -> Iterator[NDArray[Any]]:
        for one in fields(tables):
            value = getattr(tables, one.name)
            if one.name == "texts":
                yield np.array([len(value)], "<u4")
                yield from (array for text in value for array in arrays(text))
            else:
                yield np.asarray(value, get_args(one.type)[1])

    parts = (_PAIR.pack(*np.atleast_2d(a).shape) + a.tobytes() + bytes(-a.nbytes % 8) for a in arrays(weights))
    body = b"".join(parts)
    return MAGIC + _PAIR.pack(FORMAT, zlib.crc32(body)) + body


def decode(data: bytes) -> Weights:
    """The tables in a weights file. Raises OutlenError if it is damaged or of a later format."""
    at = len(MAGIC) + _PAIR.size

    def array(dtype: Any, dimensions: int) -> NDArray[Any]:
        nonlocal at
        rows, columns = _PAIR.unpack_from(data, at)
        cells = np.frombuffer(data, dtype, rows * columns, at + _PAIR.size)
        at += _PAIR.size + cells.nbytes + -cells.nbytes % 8
        return cells.reshape(rows, columns) if dimensions == 2 else cells

    def tables(kind: type[Tables]) -> Tables:
        values: list[Any] = [
            tuple(tables(TextTables) for _ in range(array("<u4", 1)[0]))
            if one.name == "texts"
            else array(*get_args(one.type)[1:])
            for one in fields(kind)
            if one.default_factory is MISSING or number > 1
        ]
        return kind(*values)

    checksum = zlib.crc32(data[at:])
    number = {MAGIC + _PAIR.pack(known, checksum): known for known in range(1, FORMAT + 1)}.get(data[:at], 0)
    if not number:
        raise OutlenError("This weights file is damaged, or newer than this outlen. Upgrade, or pull the model again.")
    return tables(Weights)
