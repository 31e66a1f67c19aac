"""Decoding JSON as clients and logs really write it, within stated limits."""

import json
import re
from typing import Any

import msgspec

MAX_RECORD = 64 * 2**20
"""Characters in one line, one CSV row or one item of a JSON list."""
MAX_DEPTH = 100
"""Levels of nesting in JSON."""
MAX_VALUES = 2_000_000
"""Keys and values in a request's JSON: room for a context of a million token ids. docs/recording.md states it."""
PADDING = " \t\r\n\0\x1a\x1e\ufeff"
"""What may stand around a line's value."""

_SURROGATE = re.compile("[\ud800-\udfff]")
_PIECE = 2**18
_decode = msgspec.json.Decoder().decode
_encode = msgspec.json.Encoder().encode


class TooDeep(ValueError):
    def __init__(self) -> None:
        super().__init__(f"nested more than {MAX_DEPTH} levels deep")


class TooManyValues(ValueError):
    def __init__(self) -> None:
        super().__init__(f"more than {MAX_VALUES:,} JSON keys and values")


def well_formed(value: Any) -> Any:
    """The same value, with U+FFFD for each lone surrogate, which UTF-8 cannot hold."""
    if isinstance(value, str):
        return _SURROGATE.sub("\ufffd", value)
    if isinstance(value, dict):
        return {well_formed(key): well_formed(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [well_formed(item) for item in value]
    return value


def _check_depth(value: Any) -> None:
    """Raise TooDeep if lists and objects are nested more than `MAX_DEPTH` levels."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        level = [item for item in level if isinstance(item, dict | list)]
        if not level:
            return
        level = [inner for item in level for inner in (item.values() if isinstance(item, dict) else item)]
    raise TooDeep


def loads(text: str | bytes) -> Any:
    """Decode JSON, allowing control characters, NaN and broken surrogates. Raises ValueError."""
    try:
        try:
            value = _decode(text)
        except (msgspec.DecodeError, UnicodeError):
            value = well_formed(json.loads(text, strict=False))
    except RecursionError:
        raise TooDeep from None
    # The searches for one bracket are much quicker than the counts, which most lines of a log then skip.
    if not isinstance(text, str) or (("[" in text or text.rfind("{") > 0) and sum(map(text.count, "{[")) > MAX_DEPTH):
        _check_depth(value)
    return value


def loads_line(line: str) -> Any:
    """`loads` for a line of JSON Lines, allowing what editors and crashes leave around it, and a comma at its end."""
    try:
        return loads(line)
    except ValueError:
        text = line.strip(PADDING).removesuffix(",")
        return loads(text[:-2] + "}" if text.endswith(",}") else text)


def loads_request(body: bytes) -> Any:
    """`loads` for what a client sent. Raises TooManyValues before anything is built: each `[],` takes 70 bytes."""
    if len(body) > MAX_VALUES:
        _check_values(body)
    return loads(body)


def _check_values(body: bytes) -> None:
    """Count the marks that come before a key or a value, leaving out those inside strings."""
    is_utf8 = b"\0" not in body[:4]  # in UTF-16 a string's end cannot be told from its bytes, so every mark counts
    marks = quotes = 0
    escaped = False  # the piece before ended in the middle of an escape
    for start in range(0, len(body), _PIECE):
        piece = body[start + escaped : start + _PIECE]
        if is_utf8:
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
            escaped = piece.endswith(b"\\")
            parts = piece.split(b'"')
            piece = b"".join(parts[quotes % 2 :: 2])
            quotes += len(parts) - 1
        marks += sum(map(piece.count, b"[{,:"))
        if max(marks, quotes // 2) > MAX_VALUES:
            raise TooManyValues


def dumps(value: Any) -> bytes:
    """Compact JSON in UTF-8, with U+FFFD for each lone surrogate."""
    try:
        return _encode(value)
    except UnicodeEncodeError:
        return _encode(well_formed(value))
