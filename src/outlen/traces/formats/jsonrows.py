"""Rows from JSONL, and from JSON documents of any size."""

import json
import re
from collections.abc import Iterator
from typing import Any

from outlen.common import limits
from outlen.common.jsontext import TooDeep, check_depth, loads, well_formed
from outlen.errors import OutlenError
from outlen.traces.formats import Bad
from outlen.traces.formats.chats import is_message
from outlen.traces.formats.columns import plan
from outlen.traces.formats.source import PIECE, Source

Rows = Iterator[tuple[int, Any]]

_WRAPPERS = frozenset({"data", "rows", "records", "results", "items", "traces", "logs", "batches", "resourceSpans"})
# Between items, hand-edited and pasted files have spare commas, comments and Markdown fences.
_GAP = re.compile(r"(?:[\s,\ufeff]++|//[^\r\n]*+(?=[\r\n])|```[a-z]*+|/\*[^*]*+\*/)*+")
_HALF_PAIR = re.compile(r"\\u[dD][89a-fA-F]")
_CUT_OFF = "cut off, as by a crash"
_decode = json.JSONDecoder(strict=False).raw_decode


def json_rows(source: Source) -> Rows:
    lines = [line for line in source.head() if line.strip()]
    if _is_jsonl(lines, source.suffix):
        return _line_rows(source)
    if len(lines) == 1:
        source.unit = "item"
        return enumerate((row for _, row in _Document(source).rows()), 1)
    return _Document(source).rows()


def _is_jsonl(lines: list[str], suffix: str) -> bool:
    start = lines[0].strip() if lines else ""
    if start.startswith("["):
        return len(lines) > 1 and start.endswith("]") and lines[1].startswith(("[", "{"))
    if start == "{" or (start.startswith("{") and start.endswith(("[", "{")) and len(lines) > 1):
        return False
    if suffix in (".jsonl", ".ndjson") or start.startswith('{"format_version"'):
        return True
    return len(lines) > 1 and all(line.startswith(("{", '"', "\ufeff")) and len(line) < PIECE for line in lines[1:3])


def _line_rows(source: Source) -> Rows:
    for number, line in source.lines():
        if text := line.strip(" \t\r\n\0\x1a\x1e\ufeff").removesuffix(","):
            try:
                value = loads(text[:-2] + "}" if text.endswith(",}") else text)
            except TooDeep as error:
                yield number, Bad(str(error))
            except ValueError as error:
                is_cut = line[-1] not in "\r\n" or (text[0] == "{" and text[-1] != "}" and _ran_out(error, text))
                yield number, Bad(_CUT_OFF) if is_cut else Bad("not valid JSON", getattr(error, "msg", None))
            else:
                if type(value) is dict and "prompt" in value and type(value["prompt"]) is str:
                    yield number, value
                else:
                    yield from ((number, row) for row in _unwrap(value, source))


def _ran_out(error: ValueError, text: str) -> bool:
    """Whether more text could have made it valid."""
    if not isinstance(error, json.JSONDecodeError):
        return False
    return error.msg.startswith("Unterminated string") or len(text) - error.pos < 10


def _unwrap(value: Any, source: Source) -> list[Any]:
    """The rows in a value: itself, a list of them, a list under some name, or one of pandas' layouts."""
    if isinstance(value, list):
        return [{"messages": value}] if value and is_message(value[0]) else value
    if not isinstance(value, dict) or not value or any(name in value for name in ("spans", "scopeSpans", "history")):
        return [value]
    parts = list(value.values())
    if isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):
        names = list(map(str, value["columns"]))
        return [dict(zip(names, row, strict=False)) if isinstance(row, list) else row for row in value["data"]]
    found = plan(value, source.options.columns) if any(isinstance(part, list | dict) for part in parts) else None
    if found and "prompt" in found.fields:
        column = value[found.fields["prompt"]]
        if isinstance(column, dict) and all(isinstance(part, dict) for part in parts):
            return [{name: part.get(key) for name, part in value.items()} for key in column]
        is_texts = isinstance(column, list) and all(isinstance(item, str | None) for item in column)
        if is_texts and all(isinstance(part, list) and len(part) == len(column) for part in parts):
            return [dict(zip(value, row, strict=True)) for row in zip(*parts, strict=True)]
    elif found and not found.has_prompt:
        if all(isinstance(part, dict) and plan(part, source.options.columns).has_prompt for part in parts):
            return parts
        lists = [name for name, part in value.items() if isinstance(part, list) and part and isinstance(part[0], dict)]
        if len(lists) == 1 and (lists[0] in _WRAPPERS or plan(value[lists[0]][0], source.options.columns).has_prompt):
            return list(value[lists[0]])
    return [value]


class _End(Exception):
    pass


class _Document:
    """Walks the outer list or object, and gives each item to the standard decoder. One item is in memory at a time."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.text, self.at, self.line = "", 0, 1
        self.size = 0  # of the last value

    def rows(self) -> Rows:
        try:
            while mark := self._peek():
                yield from self._list() if mark == "[" else self._object() if mark == "{" else self._single()
        except _End:
            yield self.line, Bad(_CUT_OFF)

    def _single(self) -> Rows:
        yield self.line, self._value()

    def _list(self) -> Rows:
        self._move(self.at + 1)
        line, messages = self.line, []
        while self._peek() != "]":
            place, item = self.line, self._value()
            if is_message(item):
                messages.append(item)
            else:
                yield place, {"messages": item} if isinstance(item, list) and item and is_message(item[0]) else item
        self._move(self.at + 1)
        if messages:
            yield line, {"messages": messages}

    def _object(self) -> Rows:
        self._move(self.at + 1)
        line, streamed, size = self.line, False, 0
        members: dict[str, Any] = {}
        while (mark := self._peek()) != "}":
            if mark not in ('"', ""):
                raise self._invalid("Expecting a name in double quotes", self.at)
            name = self._value()
            if (mark := self._peek()) != ":":
                raise self._invalid("Expecting ':'", self.at) if mark else _End
            self._move(self.at + 1)
            is_wrapper = name in _WRAPPERS and "columns" not in members
            if self._peek() == "[" and is_wrapper and not plan(members, self.source.options.columns).has_prompt:
                streamed = True
                yield from self._list()
            else:
                members[name] = self._value()
                if (size := size + len(name) + self.size) > limits.MAX_RECORD:
                    raise self.source.too_long(line, "JSON object")
        self._move(self.at + 1)
        if not streamed:
            yield from ((line, row) for row in _unwrap(members, self.source))

    def _move(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def _more(self) -> bool:
        """At least double what is unread, so that decoding a long item again and again stays linear."""
        parts = [self.text[self.at :]]
        if len(parts[0]) > limits.MAX_RECORD:
            raise self.source.too_long(self.line, "JSON item")
        wanted = min(max(PIECE, len(parts[0])), limits.MAX_RECORD + 1 - len(parts[0]))
        for piece in self.source.pieces():
            parts.append(piece)
            if (wanted := wanted - len(piece)) <= 0:
                break
        if len(parts) > 1:
            self.text, self.at = "".join(parts), 0
        return len(parts) > 1

    def _peek(self) -> str:
        while True:
            if gap := _GAP.match(self.text, self.at):
                self._move(gap.end())
            if self.at < len(self.text) or not self._more():
                return self.text[self.at : self.at + 1]

    def _value(self) -> Any:
        while True:
            try:
                value, end = _decode(self.text, self.at)
                if end == len(self.text) and self._more():  # a number could go on
                    continue
                check_depth(value)
            except (RecursionError, TooDeep):
                raise OutlenError(f"{self.source.name}: the item at line {self.line} is {TooDeep()}.") from None
            except ValueError as error:
                if not _ran_out(error, self.text):
                    raise self._invalid(getattr(error, "msg", "Bad number"), getattr(error, "pos", self.at)) from None
                if not self._more():
                    raise _End from None
            else:
                value = well_formed(value) if _HALF_PAIR.search(self.text, self.at, end) else value
                self.size = end - self.at
                self._move(end)
                return value

    def _invalid(self, problem: str, position: int) -> OutlenError:
        line = self.line + self.text.count("\n", self.at, position)
        return OutlenError(
            f"{self.source.name} is not valid JSON at line {line}: {problem}. Fix it, or export it again."
        )
