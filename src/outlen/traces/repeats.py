"""Storing once the long texts that rows repeat, as an agent's steps do its system prompt, its task and its tools.

A repeat keeps the text's two ends and its size, which are all that models read of it, so the line is of use alone. It
names the whole by its hash. The whole is at most `REACH` bytes back, so a reader remembers only that much.
"""

import functools
import hashlib
import itertools
from collections.abc import Callable, Iterable
from typing import Any

from cachetools import FIFOCache

from outlen.common.jsontext import dumps
from outlen.protocols.values import as_dict
from outlen.traces.record import FORMAT_VERSION

SHARING_VERSION = 2
"""The `format_version` of a row with `REFERENCES`."""
REFERENCES = "text_refs"
REACH = 8 * 2**20
GAP = "[the middle of this text was not stored: "
"""Marks a text that was made up to size, since the row that held it whole is gone."""

_SIZES = "text_bytes"
_MOST_BYTES = 2**16  # of a text that is made up to size: models count no further
_END = 256  # characters: models read at most this many bytes at each end of a text
_MOST_NAMES = 16
LONG = 3 * _END
"""A text of more characters than this is worth sharing."""
_SHARED: tuple[str, ...] = ("prompt", "system", "tool_names")

Text = str | tuple[str, ...]


def _references(row: dict[str, Any]) -> dict[str, Any]:
    """The hashes of the texts that a row repeats. In a row of version 1, `text_refs` is the user's own field."""
    return as_dict(row.get(REFERENCES)) if row.get("format_version") == SHARING_VERSION else {}


def _long_texts(row: dict[str, Any]) -> list[tuple[str, Text]]:
    """The fields that a row has whole and that are long enough to share, with their values."""
    found: list[tuple[str, Text]] = []
    for name in _SHARED:
        value = row.get(name)
        if type(value) is str:
            if len(value) > LONG:
                found.append((name, value))
        elif value and isinstance(value, (list, tuple)) and len(value) > _MOST_NAMES and {*map(type, value)} == {str}:
            found.append((name, tuple(value)))
    return found and [(name, text) for name, text in found if name not in _references(row)]


def _digest(spelled: bytes) -> str:
    return hashlib.blake2b(spelled, digest_size=12).hexdigest()


def _size(text: str) -> int:
    return len(text.encode("utf-8", "replace"))


def _ends(text: Text) -> Text:
    """The start and the end of a text or of a list of names: all that models read."""
    if isinstance(text, str):
        return text[:_END] + text[-_END:]

    def needed(names: Iterable[str]) -> int:
        return 1 + sum(size <= _END for size in itertools.accumulate(len(name) + 1 for name in names))

    head = needed(text)
    return text[:head] + text[head:][-needed(reversed(text)) :]


def _charge(entry: tuple[Any, ...]) -> int:
    """What a remembered text counts for: its bytes, which are the entry's last item. Any text must fit."""
    return min(int(entry[-1]), REACH)


class Repeats:
    """The writer's side: where in one file it has put each long text."""

    def __init__(self) -> None:
        self._written: FIFOCache[Text, tuple[int, str, int]] = FIFOCache(REACH, _charge)  # offset, hash and bytes

    def forget(self, holds: Callable[[int, bytes], bool], rows: list[dict[str, Any]]) -> None:
        """Forget those of these rows' texts that are no longer where they were put, as after a prune."""
        for text in {text for row in rows for _, text in _long_texts(row)}:
            if text in self._written and not holds(self._written[text][0], dumps(text)):
                del self._written[text]

    def line(self, row: dict[str, Any], offset: int) -> bytes:
        """The line to write at `offset`, with a reference in place of each text that is within reach."""
        repeats = {
            name: text
            for name, text in _long_texts(row)
            if text in self._written and 0 < offset - self._written[text][0] <= REACH and _ends(text) != text
        }
        if repeats and REFERENCES not in row:
            references = {name: self._written[text][1] for name, text in repeats.items()}
            row = row | {"format_version": SHARING_VERSION, REFERENCES: references}
            row |= {name: _ends(text) for name, text in repeats.items()}
            if sizes := {name: _size(text) for name, text in repeats.items() if isinstance(text, str)}:
                row[_SIZES] = sizes
        line = dumps(row) + b"\n"
        self.note(row, line, offset)
        return line

    def note(self, row: dict[str, Any], line: bytes, offset: int) -> None:
        """Remember the whole texts of a line that is written at `offset`."""
        for _, text in _long_texts(row):
            spelled = dumps(text)
            self._written[text] = offset + max(0, line.find(spelled)), _digest(spelled), len(spelled)


class Originals:
    """The reader's side: the long texts of the last rows, by their hashes."""

    def __init__(self) -> None:
        # Twice the reach, for a file that was respelled or had rows put in.
        self._texts: FIFOCache[str, tuple[Text, int]] = FIFOCache(2 * REACH, _charge)

    def restore(self, row: dict[str, Any]) -> bool:
        """Put whole texts in place of a row's references. Give it every row in turn.

        Returns False if a text was not found. Its reference then stays, for `pad` or for writing the row again.
        """
        texts, missing = _long_texts(row), {}
        if _references(row):
            for name, key in row.pop(REFERENCES).items():
                if name in _SHARED and str(key) in self._texts:
                    row[name] = self._texts[key][0]
                else:
                    missing[name] = key
            if missing:
                row[REFERENCES] = missing
            else:
                row["format_version"] = FORMAT_VERSION
                row.pop(_SIZES, None)
        for name, text in texts:
            spelled = dumps(text)
            key = _digest(spelled)
            # Rows share one string, even where the file has it twice.
            self._texts[key] = entry = self._texts.get(key, (text, len(spelled)))
            row[name] = entry[0]
        return not missing


def pad(row: dict[str, Any]) -> None:
    """Make up to size the texts that `restore` did not find, so that the row predicts and trains the same."""
    missing = row.pop(REFERENCES)
    names = [name for name in _SHARED if name in missing and isinstance(row.get(name), str)]
    for name, size in _whole_sizes(row, names).items():
        row[name] = _padded(row[name], str(missing[name]), min(size, _MOST_BYTES))
    row.pop(_SIZES, None)
    row["clipped"] = True


@functools.lru_cache(256)  # so that rows share one string
def _padded(ends: str, key: str, size: int) -> str:
    gap = f"\n{GAP}{key}]".ljust(size - _size(ends) - 1)  # the hash keeps apart texts that differ only in the middle
    return f"{ends[:_END]}{gap}\n{ends[_END:]}"


def _whole_sizes(row: dict[str, Any], names: list[str]) -> dict[str, int]:
    """The bytes in each named text. Where a row does not say, they share what is left of its `context_chars`."""

    def count(fields: Any, name: str) -> int:
        return fields[name] if isinstance(fields, dict) and type(fields.get(name)) is int else 0

    others = sum(count(row, name) for name in ("previous_prompt_chars", "earlier_answer_chars", "last_result_chars"))
    present = sum(len(row[name]) for name in ("prompt", "system") if isinstance(row.get(name), str))
    left = count(row, "context_chars") - others - present
    return {name: count(row.get(_SIZES), name) or _size(row[name]) + left // len(names) for name in names}
