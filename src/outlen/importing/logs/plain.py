"""Rows to exchanges: plain columns, and the requests, replies and conversations that are nested in them."""

import itertools
import re
from collections.abc import Callable, Iterable
from typing import Any, cast

from outlen.importing import values
from outlen.importing.columns import (
    OPTIONS,
    PROMPT_HOLDERS,
    SETTINGS,
    USER_FLAGS,
    ColumnMap,
    listed,
    map_columns,
    plain,
)
from outlen.importing.exchange import NO_PROMPT, ONE_MESSAGE, UNKNOWN_LAYOUT, BadRow, LoggedExchange, known
from outlen.importing.logs import bodies, chats, extras
from outlen.protocols.requests.messages import ROLES, content_text
from outlen.protocols.values import as_dict, dicts, first, without_none

_DEPTH = 4  # of a body in a row
_INDEX = re.compile(r"-?[0-9]{1,9}")
_REPLY_PARTS = ("choices", "message", "context")
_PER_ANSWER = ("output_tokens", "answer", "finish_reason", "status", "latency_ms", "prompt_tokens")
_TEXTS = (*PROMPT_HOLDERS, "answer")


def exchanges(row: dict[str, Any], columns: ColumnMap, every_answer: bool) -> Iterable[LoggedExchange | BadRow]:
    """A row's exchange. With `every_answer`, one for each answer in a stored conversation or a list of samples."""
    found: LoggedExchange = _cells(row, columns)
    if columns.is_flat and _is_simple(found):
        if "answer" in found:
            found["is_cell"] = True
        return (found,)
    try:
        _check_speaker(row, columns, every_answer)
        extra = found.get("extra", {})
        if columns.fields.get("prompt") == "instruction" and isinstance(extra.get("input"), str):  # Alpaca's layout
            found["prompt"] = f"{found.get('prompt', '')}\n\n{extra.pop('input')}"
        elif isinstance(found.get("prompt"), dict) and "input" in extra:  # the Responses API's stored template
            found["prompt"] = extra.pop("input")
        found = _with_bodies(found, row, columns)
        samples = _samples(found, columns) if every_answer else [found]
        return itertools.chain.from_iterable([_answers(sample, row, columns, every_answer) for sample in samples])
    except BadRow as bad:
        return [bad]


def _cells(row: dict[str, Any], columns: ColumnMap) -> Any:
    """The cells that are not empty, under their fields' names or in `extra`."""
    cells, extra = {}, {}
    for field, name in columns.fields.items():
        value = row[name] if name in row else _dig(row, name.split("."))
        if value is not None and value != "":
            cells[field] = value
    for name in columns.extras:
        if (value := row[name]) is not None and value != "":
            extra[name] = value
    if extra:
        cells["extra"] = extra
    if columns.count_source and not values.is_blank(cells.get("output_tokens")):
        cells.setdefault("count_source", columns.count_source)
    return cells


def _dig(value: Any, path: Iterable[str]) -> Any:
    """Follow a name such as `stats.tokens` or `answers.0` into nested values."""
    for step in path:
        value = values.embedded(value)
        if isinstance(value, list) and _INDEX.fullmatch(step) and -len(value) <= int(step) < len(value):
            value = value[int(step)]
        else:
            value = as_dict(value).get(step)
    return value


def _is_simple(found: LoggedExchange) -> bool:
    """Whether no cell has anything nested in it, as in most rows of most logs."""
    prompt = found.get("prompt")
    if type(prompt) is not str or prompt[0] in "[{" or type(found.get("output_tokens")) is list:
        return False
    if "answer" in found and not bodies.is_plain_answer(found["answer"]):
        return False
    return "extra" not in found or dict not in map(type, found["extra"].values())


def _check_speaker(row: dict[str, Any], columns: ColumnMap, every_answer: bool) -> None:
    """Refuse a row that is one message, if its text would pass for a prompt, or its answer is in another row."""
    name = columns.fields.get("prompt", "")
    path = name.split(".") if name in columns.nested else []
    holders = [as_dict(_dig(row, path[:end])) for end in range(1, len(path))]
    if columns.speaker:
        cell = row[columns.speaker]
        if plain(columns.speaker) in USER_FLAGS and values.is_flag(cell):
            cell = "user" if values.flag(cell) else "assistant"
        holders.append({"role": cell})
    role = next((role for role in map(chats.speaker, reversed(holders)) if role in ROLES), None)
    if role and every_answer and columns.speaker and not columns.has_length:
        raise BadRow(ONE_MESSAGE)
    if role in ("assistant", "tool", "system"):
        raise BadRow("not a user's message, so it is no prompt", f"its role is {role}")


def _with_bodies(found: LoggedExchange, row: dict[str, Any], columns: ColumnMap) -> LoggedExchange:
    """Put the request's body and the server's reply in their places, wherever the row has them."""
    cells, extra = cast(dict[str, Any], found), found.pop("extra", {})
    names = {field: columns.fields[field] for field in _TEXTS if field in cells and columns.fields[field] in row}
    # The columns that should hold them are searched first. Texts, and what the user named, stay as they are.
    nested = {name: row[name] for field, name in names.items() if field != "messages"} | extra
    has_text = isinstance(values.embedded(cells.get("prompt")), str | list) or "messages" in cells
    wanted: list[tuple[str, Callable[[str, Any], bool]]] = []
    if not has_text and "prompt" not in columns.chosen:
        wanted.append(("request", bodies.is_request))
    if "choices" in row or "eval_count" in row or "candidates" in row:  # the row is itself a reply
        extra = {name: value for name, value in extra.items() if name not in _REPLY_PARTS}
        cells = {**bodies.reply_fields(row if bodies.is_reply("", row) else None), **cells}
    elif not isinstance(values.embedded(cells.get("answer", {})), str | int | float) and "answer" not in columns.chosen:
        wanted.append(("answer", bodies.is_reply))
    if has_text:
        nested.pop(names.get("prompt", ""), None)
    # Deep in the other columns of a row that has its own texts, a reply may be another call's, such as a judge's.
    depth = 1 if has_text and "answer" not in cells else _DEPTH
    for field, is_wanted in wanted:
        if hit := bodies.find(nested, is_wanted, depth):
            column, body, beside = hit
            extra.pop(column, None)
            for other in [other for other, name in names.items() if name == column]:
                del cells[other], names[other]
            lifted = map_columns(beside, {}).fields.items()
            cells = without_none(**{key: beside[name] for key, name in lifted if key not in _TEXTS}) | cells
            cells[field] = body
    is_cell = isinstance(cells.get("answer"), (str, int, float))
    texts = [name for field, name in names.items() if field != "answer"]
    unread = {name: row[name] for name in row if name not in texts}
    return cast(LoggedExchange, cells) | known(extra=extra or None, unread=unread, is_cell=is_cell or None)


def _samples(found: LoggedExchange, columns: ColumnMap) -> list[LoggedExchange]:
    """An exchange for each answer, where a row has several to one prompt in lists side by side."""
    if not isinstance(values.embedded(found.get("output_tokens")), list) and not isinstance(found.get("answer"), list):
        return [found]
    cells = {name: values.embedded(found.get(name)) for name in _PER_ANSWER}
    lists = {name: cell for name, cell in cells.items() if isinstance(cell, list)}
    sizes = set(map(len, lists.values()))
    if len(lists) > 1 and len(sizes) == 1 and sizes != {0}:
        if "output_tokens" not in lists:
            found.pop("output_tokens", None)  # of them all
        samples = []
        for number, items in enumerate(zip(*lists.values(), strict=True)):
            sample = found | cast(LoggedExchange, dict(zip(lists, items, strict=True)))
            if "id" in found and sizes != {1}:
                sample["id"] = f"{found['id']}:{number}"
            samples.append(sample)
        return samples
    texts = [item for item in lists.get("answer", ()) if isinstance(item, str)]
    if len(texts) > 1 and "output_tokens" not in columns.chosen:
        name = columns.fields.get("answer", "NAME")
        raise BadRow(
            "the answer is a list of texts, which may be several answers or the pieces of one. For the first, pass "
            f"--column answer={name}.0. For pieces, name their count with --tokens-column"
        )
    return [found]


def _answers(
    found: LoggedExchange, row: dict[str, Any], columns: ColumnMap, every_answer: bool
) -> Iterable[LoggedExchange | BadRow]:
    """The exchanges of one sample: its request, or each answer of its conversation."""
    found, messages = _unnested(found, columns)
    # In a plain table, a column such as `format` need not be one of a request's options.
    is_body = bool(messages) or "options" in row or ("suffix" in row and "model" in row)
    settings = {name: value for name, value in row.items() if is_body or name in OPTIONS}
    if nested := as_dict(values.embedded(first(row, *SETTINGS))):  # only a cap is surely the request's there
        settings = without_none(max_tokens=chats.option_fields(nested).get("max_tokens")) | settings
    if not (values.is_blank(found.get("thinking")) or values.is_flag(found["thinking"])):
        setting = found.pop("thinking")  # an effort or an object, for the parser to read
        settings["thinking" if as_dict(setting) else "think"] = setting
    if isinstance(tools := values.embedded(found.get("tools")), list):
        settings["tools"] = tools
    if messages and _is_transcript(found, messages, columns, every_answer):
        options = chats.option_fields(settings) if len(settings) > 1 else {}
        return chats.transcript(messages, options | known(system=row.get("instructions")) | found)
    if messages or (is_body and "sent" not in found and isinstance(found.get("prompt"), str)):
        asked = {"messages": messages or [{"role": "user", "content": found.pop("prompt")}]}
        found = chats.body_fields(settings | asked | {"system": found.pop("system", None)}, ends_in_reply=True) | found
    elif settings:
        found = chats.option_fields(settings) | found
    if "prompt" not in found and "prompt" in columns.fields and row.get(columns.fields["prompt"]) == "":
        found["prompt"] = ""
    elif "prompt" not in found:
        found["no_prompt"] = _why_no_prompt(row, columns, every_answer)
    return [found]


def _is_transcript(
    found: LoggedExchange, messages: list[dict[str, Any]], columns: ColumnMap, every_answer: bool
) -> bool:
    """Whether each answer among the messages is an exchange. If not, they are the history of one request."""
    has_length = "answer" in found or not values.is_blank(found.get("output_tokens"))
    counted = [item.get("output_tokens") is not None for item in messages]
    if any(counted) and (counted[-1] or not has_length):  # then a count of the row's own is their sum
        return True
    # In a log of requests, a row may just lack its count. The answers in its history have rows of their own.
    is_request = "output_tokens" in columns.fields and chats.message(messages[-1])["role"] != "assistant"
    return every_answer and not (has_length or is_request or "status" in found or "error" in found)


def _why_no_prompt(row: dict[str, Any], columns: ColumnMap, needs_length: bool) -> BadRow:
    """The reason, with the flags that would read the row if there are any."""
    fields = f"the fields are {listed(row)}"
    if columns.missing:
        return BadRow(f"{NO_PROMPT}, since no field is named {columns.missing[0]!r}. Name another", fields)
    leaves = list(itertools.islice(extras.leaves(row), 1000))
    texts = {role: path for path, role, _ in reversed(leaves) if path.endswith(("text", "content", "value"))}
    counts = [path for path, role, value in leaves if role == "assistant" and extras.is_likely_count(path, value)]
    if "user" in texts and (counts or "assistant" in texts or not needs_length):
        flags = f"--prompt-column {texts['user']}"
        if needs_length:
            flags += f" --tokens-column {counts[0]}" if counts else f" --column answer={texts['assistant']}"
        return BadRow(f"{UNKNOWN_LAYOUT}. To read each row's first exchange, add the options in brackets", flags)
    if "user" in texts or "assistant" in texts:
        return BadRow(ONE_MESSAGE)
    if columns.has_prompt and not any(as_dict(values.embedded(row.get(name))) for name in columns.fields.values()):
        return BadRow(NO_PROMPT)
    if any("." in path for path, _, _ in leaves):
        advice = "If a row has a prompt and its count, name them, as in --prompt-column a.b --tokens-column a.c"
        return BadRow(f"{UNKNOWN_LAYOUT}. {advice}", f"the fields are {listed(path for path, _, _ in leaves)}")
    return BadRow(f"{NO_PROMPT}. Name its field with --prompt-column", fields)


def _unnested(cells: LoggedExchange, columns: ColumnMap) -> tuple[LoggedExchange, list[dict[str, Any]]]:
    """The exchange with each nested cell replaced by the fields in it, and its messages."""
    found, inner = cells.copy(), LoggedExchange()
    if "request" in found:
        request = found.pop("request")
        if isinstance(values.embedded(request), dict | list):
            inner |= chats.asked_fields(request)
        else:
            inner["prompt"] = request
    if "answer" in found:
        answer = found.pop("answer")
        inner |= bodies.reply_fields(answer)
        if inner.get("answer") != str(answer):
            found.pop("is_cell", None)
    if "usage" in found:
        inner |= bodies.usage_fields(found.pop("usage"))
    listed_messages = values.embedded(found.pop("messages", None))
    messages = dicts(listed_messages)
    if not any(chats.message(item)["role"] or "type" in item for item in messages):
        messages = []
    if isinstance(listed_messages, str) and found.keys().isdisjoint(PROMPT_HOLDERS) and "prompt" not in inner:
        raise BadRow("the messages are not a list in JSON. If they are a plain prompt, name it with --prompt-column")
    # A table holds a conversation as JSON text. Taken for a prompt, it would store every earlier turn.
    cell = found.get("prompt")
    prompt = values.embedded(cell)
    if isinstance(prompt, list) and chats.are_turns(prompt) and (prompt is cell or _all_said(prompt)):
        del found["prompt"]
        messages = messages or dicts(prompt)
    elif isinstance(cell, dict) and messages:  # an option, such as the Responses API's `text`
        del found["prompt"]
    elif isinstance(cell, dict) or chats.are_turns(dicts(as_dict(prompt).get("messages"))):
        inner |= chats.asked_fields(found.pop("prompt"))
    elif isinstance(cell, list):
        if len(cell) > 1 and not all(isinstance(part, dict) and "type" in part for part in cell):
            raise BadRow(
                "the prompt is a list that does not say who spoke. Name one item, as in --prompt-column NAME.-1"
            )
        found["prompt"] = content_text(cell)
    return _merged(inner, found, "output_tokens" in columns.chosen), messages


def _merged(inner: LoggedExchange, own: LoggedExchange, is_count_named: bool) -> LoggedExchange:
    """A row's own cells win over what is nested in them, but for two things that a gateway cannot know.

    Its count is 0 where it had none, or may lack the reasoning. Its status was sent before a stream broke off.
    """
    count = own.get("output_tokens")
    is_partial = "output_tokens" in inner and (count in (0, "0") or "thought" in inner)
    if values.is_blank(count) or (is_partial and not is_count_named):
        own.pop("output_tokens", None)
        own.pop("count_source", None)
    return inner | own | known(status=inner.get("status"))


def _all_said(items: list[Any]) -> bool:
    """Tells turns from a prompt that is itself a JSON list, such as one of books with an `author`."""
    return all(isinstance(item, dict) for item in items) and any(
        chats.message(item)["role"] == "user" for item in items
    )
