"""Rows from JSONL and from JSON documents of any size, in whichever layout they hold them."""

import itertools
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from outlen.common import jsontext
from outlen.common.jsontext import PADDING, TooDeep, loads, loads_line
from outlen.errors import OutlenError
from outlen.importing.columns import map_columns
from outlen.importing.exchange import CUT_OFF, BadRow
from outlen.importing.files.source import FENCE, PIECE, FileSource
from outlen.importing.logs.chats import is_message
from outlen.protocols.values import as_dict, dicts

Rows = Iterator[tuple[int, Any]]

# Between items, hand-edited and pasted files have spare commas, comments and Markdown fences.
_GAP = re.compile(r"(?:[\s,\ufeff]++|//[^\r\n]*+(?=[\r\n])|```[a-z]*+|/\*[^*]*+\*/)*+")
_LIST = re.compile(r'"(\w+)"\s*:\s*\[')
_INVALID = "not valid JSON. Mend the line, or remove it"
_REOPENED = '{"": 0'  # stands for the outer object so far, so that its members after the list can be decoded
_decode = json.JSONDecoder(strict=False).raw_decode


def json_rows(source: FileSource) -> Rows:
    """Each row with its line; or, if the whole document is one line, with its number."""
    start, *more = [line for line in source.head() if line.strip()] or [""]
    is_jsonl = _is_jsonl(start.strip(), more, source.suffix)
    rows = _lines(source) if is_jsonl else _document(source)
    if is_jsonl or more:
        return rows
    source.unit = "item"
    return enumerate((row for _, row in rows), 1)


def _is_jsonl(start: str, more: list[str], suffix: str) -> bool:
    """Whether a file with this first line, and these after it, has one value on each."""
    if start.startswith("["):
        return bool(more) and start.endswith("]") and more[0].startswith(("[", "{"))
    if more and start.endswith(("[", "{")):
        return False
    if suffix in (".jsonl", ".ndjson") or start.startswith('{"format_version"'):
        return True
    return bool(more) and all(line.startswith(("{", '"', "\ufeff")) and len(line) < PIECE for line in more[:2])


def _lines(source: FileSource) -> Rows:
    chosen = source.options.columns
    for number, line in source.lines():
        try:
            value = loads_line(line)
        except ValueError as error:
            text = line.strip(PADDING + ",")
            if not text or FENCE.fullmatch(text):
                continue
            is_cut = line[-1] not in "\r\n" or (text[0] == "{" and text[-1] != "}" and _ran_out(error))
            value = BadRow(CUT_OFF) if is_cut else BadRow(_INVALID, getattr(error, "msg", str(error)))
        for row in _rows_in(value, chosen):
            yield number, row


def _ran_out(error: Exception) -> bool:
    """Whether more text could have made it valid."""
    return isinstance(error, json.JSONDecodeError) and ("Unterminated" in error.msg or len(error.doc) - error.pos < 10)


def _list_start(text: str, at: int, source: FileSource) -> int | None:
    """Where the items begin, if the document is a list of rows or an object around one."""
    for match in itertools.islice(_LIST.finditer(text, at), 50) if text.startswith("{", at) else ():
        with suppress(ValueError):  # only a list of the outer object's own can be closed so
            if _is_wrapper(loads(text[at : match.end()] + "]}"), match[1], source.options.columns):
                return match.end()
    return at + 1 if text.startswith("[", at) and not _opens_conversation(text, at) else None


def _read_on(source: FileSource, unread: str, line: int) -> tuple[str, bool]:
    """More of the text for an item that is not complete yet, and whether that is all."""
    if len(unread) > jsontext.MAX_RECORD:
        raise source.too_long(line, "JSON item") from None
    # At least double it, so that decoding a long item again and again stays linear.
    parts, wanted = [unread], min(max(PIECE, len(unread)), jsontext.MAX_RECORD + 1 - len(unread))
    for piece in source.pieces:
        parts.append(piece)
        wanted -= len(piece)
        if wanted <= 0:
            return "".join(parts), False
    return "".join(parts), True


def _document(source: FileSource) -> Rows:
    """The standard decoder takes the outer list's items one at a time, so that only one is in memory."""
    text, at, line, is_all, is_first = "", 0, 1, False, True
    closer = None  # while in the outer list: what makes a whole value of all that follows it
    while True:
        start = _GAP.match(text, at).end()  # type: ignore[union-attr]
        line, at = line + text.count("\n", at, start), start
        if is_all and at == len(text) and closer is None:
            return
        if closer is not None and text.startswith("]", at):
            text, at, closer = closer + text[at + 1 :], 0, None
            continue
        if is_first and (end := _list_start(text, at, source)):
            closer = _REOPENED if text[at] == "{" else ""
            is_first = False
        else:
            try:
                end = _decode(text, at)[1]
                if end == len(text) and not is_all:  # a number could go on
                    raise json.JSONDecodeError("", text, end)
                if not text.startswith(_REOPENED, at):
                    value = loads(text[at:end])  # which also mends broken text, and checks the depth
                    yield from zip(itertools.repeat(line), _rows_in(value, source.options.columns))
                is_first = False
            except (RecursionError, TooDeep):
                raise OutlenError(f"{source.name}: the item at line {line} is {TooDeep()}. Remove it.") from None
            except ValueError as error:
                if not _ran_out(error):
                    line += text.count("\n", at, getattr(error, "pos", at))
                    problem = getattr(error, "msg", "Bad number")
                    raise OutlenError(f"{source.name} is not valid JSON at line {line} ({problem}). Mend it.") from None
                if is_all:
                    yield line, BadRow(CUT_OFF)
                    return
                text, is_all = _read_on(source, text[at:], line)
                at = end = 0
        line, at = line + text.count("\n", at, end), end


_WRAPPERS = frozenset(
    {"data", "rows", "records", "results", "items", "traces", "logs", "batches", "resourceSpans", "benchmarks"}
)
_WHOLE = ("spans", "scopeSpans", "chat", "history", "mapping", "observations")  # these have readers of their own


def _is_wrapper(members: dict[str, Any], name: str, chosen: Mapping[str, str]) -> bool:
    """Whether the list under `name` is the file's rows, and the other members only describe it."""
    return name in _WRAPPERS and "columns" not in members and not map_columns(members, chosen).has_prompt


def _opens_conversation(text: str, at: int) -> bool:
    """Whether the list that starts here is of messages, and so is one row."""
    with suppress(ValueError, RecursionError):
        return is_message(_decode(text[at + 1 :].lstrip())[0])
    return False


def _rows_in(value: Any, chosen: Mapping[str, str]) -> list[Any]:
    """The rows in one JSON value: itself, its items, one of pandas' layouts, or a list under some name."""
    if type(value) is dict and type(value.get("prompt")) is str:
        return [value]
    if isinstance(value, list):
        return [{"messages": value}] if value and is_message(value[0]) else value
    if not isinstance(value, dict) or not any(isinstance(part, list | dict) for part in value.values()):
        return [value]
    if entries := dicts(as_dict(value.get("log")).get("entries")):  # HAR, as browsers save their traffic
        return [entry | {"time": entry.get("startedDateTime"), "latency_ms": entry.get("time")} for entry in entries]
    parts = list(value.values())
    if isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):
        names = list(map(str, value["columns"]))
        return [dict(zip(names, row, strict=False)) if isinstance(row, list) else row for row in value["data"]]
    found = map_columns(value, chosen)
    column = value.get(found.fields.get("prompt", "spans"))
    if isinstance(column, dict) and all(as_dict(part).keys() == column.keys() for part in parts):
        return [{name: part.get(key) for name, part in value.items()} for key in column]
    is_texts = isinstance(column, list) and all(isinstance(item, str | None) for item in column)
    if is_texts and all(isinstance(part, list) and len(part) == len(column or ()) for part in parts):
        return [dict(zip(value, row, strict=True)) for row in zip(*parts, strict=True)]
    if not found.has_prompt and not any(name in value for name in _WHOLE):
        if all(isinstance(part, dict) and map_columns(part, chosen).has_prompt for part in parts):
            return parts
        lists = [name for name, part in value.items() if isinstance(part, list) and part and isinstance(part[0], dict)]
        if len(lists) == 1 and (lists[0] in _WRAPPERS or map_columns(value[lists[0]][0], chosen).has_prompt):
            return list(value[lists[0]])
    return [value]
