"""Storing once the long texts that rows repeat, as an agent's steps do its system prompt, its task and its tools.

A repeat keeps only the text's two ends, so that the line is of use alone, and names the whole by its hash. The whole is
in an earlier row, never more than `REACH` bytes back, so a reader remembers only that much.
"""

import hashlib
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from outlen.common.jsontext import dumps
from outlen.traces.record import Trace

SHARING_VERSION = 2
"""The `format_version` of a row with `REFERENCES`."""
REFERENCES = "text_refs"
REACH = 8 * 2**20

_END = 256  # characters: models read at most this many bytes at each end of a text
_NAMES = 8
_SHARED = ("prompt", "system", "tool_names")

Text = str | tuple[str, ...]


def is_long(trace: Trace) -> bool:
    """A quick test: False means that nothing in it is worth sharing."""
    return len(trace.prompt) > 3 * _END or trace.system is not None or trace.tool_names is not None


def _long_texts(row: dict[str, Any]) -> list[tuple[str, Text]]:
    found: list[tuple[str, Text]] = []
    for name in _SHARED:
        value = row.get(name)
        if type(value) is str:
            if len(value) > 3 * _END:
                found.append((name, value))
        elif isinstance(value, (list, tuple)) and len(value) > 2 * _NAMES and all(type(item) is str for item in value):
            found.append((name, tuple(value)))
    return found


def _digest(spelled: bytes) -> str:
    return hashlib.blake2b(spelled, digest_size=12).hexdigest()


class Repeats:
    """The writer's side: where in one file it has put each long text."""

    def __init__(self) -> None:
        self._written: OrderedDict[Text, tuple[int, str]] = OrderedDict()  # its offset and its hash

    def forget(self, holds: Callable[[int, bytes], bool], rows: list[dict[str, Any]]) -> None:
        """Forget those of these rows' texts that are no longer where they were put, as after a prune."""
        for text in {text for row in rows for _, text in _long_texts(row)}:
            if text in self._written and not holds(self._written[text][0], dumps(text)):
                del self._written[text]

    def line(self, row: dict[str, Any], offset: int, whole: bytes | None = None) -> bytes:
        """The line to write at `offset`. `whole`, if given, is that line, and only its texts are noted."""
        texts, written = _long_texts(row), self._written
        if not texts:
            return whole or dumps(row) + b"\n"
        near = range(offset - REACH, offset)
        while written and next(iter(written.values()))[0] not in near:
            written.popitem(last=False)
        repeats = {name: text for name, text in texts if text in written and written[text][0] in near}
        if whole or REFERENCES in row:
            repeats = {}
        elif repeats:
            row = row | {
                "format_version": SHARING_VERSION,
                REFERENCES: {name: written[text][1] for name, text in repeats.items()},
            }
            row |= {
                name: text[:_END] + text[-_END:] if isinstance(text, str) else text[:_NAMES]
                for name, text in repeats.items()
            }
        line = whole or dumps(row) + b"\n"
        for name, text in texts:
            if name not in repeats:
                spelled = dumps(text)
                written.pop(text, None)
                written[text] = offset + max(0, line.find(spelled)), _digest(spelled)
        return line


class Originals:
    """The reader's side: the long texts of the last rows."""

    def __init__(self) -> None:
        self._texts: OrderedDict[str, tuple[Text, int]] = OrderedDict()
        self._size = 0

    def restore(self, row: dict[str, Any]) -> bool:
        """Give it every row in turn. False if a text was not found: its excerpt and its reference then stay."""
        missing, texts = {}, _long_texts(row)
        if isinstance(row.get(REFERENCES), dict) and row.get("format_version") == SHARING_VERSION:
            for name, key in row.pop(REFERENCES).items():
                if name in _SHARED and isinstance(key, str) and key in self._texts:
                    row[name] = self._texts[key][0]
                else:
                    missing[name] = key
            row |= {REFERENCES: missing} if missing else {"format_version": 1}
        while self._size > 2 * REACH:  # twice, for a file that was respelled or had rows put in
            self._size -= self._texts.popitem(last=False)[1][1]
        for name, text in texts:
            spelled = dumps(text)
            key = _digest(spelled)
            text, size = self._texts.pop(key, (text, 0))  # rows share one string, even where the file has it twice
            row[name], self._texts[key] = text, (text, len(spelled))
            self._size += len(spelled) - size
        return not missing
