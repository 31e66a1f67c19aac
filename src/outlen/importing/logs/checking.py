"""Exchanges to traces: each value is checked, and nothing doubtful is used in silence."""

import hashlib
import re
import unicodedata
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from outlen.errors import OutlenError
from outlen.importing import values
from outlen.importing.context import RowSource
from outlen.importing.counting import TokenCounter
from outlen.importing.exchange import NO_PROMPT, BadRow, LoggedExchange
from outlen.importing.logs import extras
from outlen.importing.values import Locale
from outlen.protocols.replies.state import ABORTED, FINISH_REASONS, with_reasoning
from outlen.protocols.requests.messages import content_text
from outlen.protocols.requests.parser import parse
from outlen.protocols.requests.questions import kind_of, question_in, turns_thinking_off
from outlen.protocols.requests.shape import Count, Shape
from outlen.protocols.values import first
from outlen.traces.masking import mask_text
from outlen.traces.record import (
    LATER_FIELDS,
    LOG_FIELDS,
    NOTE_FIELDS,
    THINKING_ASKED,
    Millis,
    Trace,
    fields_of_type,
    take_fields,
)

_STATUSES = {
    **dict.fromkeys(("ok", "success", "succeeded", "successful", "completed", "complete", "done", "finished"), "ok"),
    **dict.fromkeys(("error", "errored", "failure", "failed", "fail", "timeout", "expired"), "error"),
    # 499 is nginx's code for a client that left, and -3 is Helicone's. Its other negative codes are failures.
    **dict.fromkeys(("499", "-3", "incomplete", "pending", "running", "in_progress", "streaming"), "cancelled"),
    "true": "ok",  # in a column named `success`
    "false": "error",
}
_FAILURE = re.compile(
    r"(?<!no.)(?:err|fail|rate.?limit|time.{0,2}out|denied|refused|reject|exception|unavailable|blocked|^-[0-9])"
    r"|deadline|exhausted|throttl|overload"
)
_CANCELLED = re.compile(r"cancel|abort|interrupt|disconnect|client.?closed")
_NOT_GENERATION = re.compile(
    r"(?:^|[/:])(?:embed(?:dings?|Content)?|moderations|rerank|(?:de)?tokenize|count_?[tT]okens|audio/\w+|images/generations)/?(?:$|\?)"
)
_UTC = re.compile(  # days past the 28th need a calendar
    r"(2\d{3}-(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8]))[ T]((?:[01]\d|2[0-3]):[0-5]\d:[0-5]\d)"
    r"(?:\.(\d+))?(?:Z|\+00:00)?",
    re.ASCII,
)
_NOTES = frozenset(NOTE_FIELDS)
_OUTCOMES = frozenset({"status", "finish_reason", "error", "cancelled", "timed_out"})
_OTHER_COUNTS = frozenset({"total_tokens", "reasoning_tokens", "thought"})
_UNKNOWN = "unknown"  # a status that is none of a trace's three
_UNKNOWN_STATUS = (
    "the status does not say whether the request succeeded. Write ok, error or cancelled, or name another column with "
    "--column status=NAME. If the column means something else, pass --column status=-"
)
_REMEMBERED = 10_000
_ERROR_CHARS = 300  # some servers quote the whole request


def _status(value: Any, locale: Locale) -> str:
    word = unicodedata.normalize("NFKC", values.text(value)[:100]).lower().strip().removesuffix(".0").rstrip(".")
    with suppress(ValueError):  # a code, however a spreadsheet spells it
        word = str(values.count(value, locale.decimal))
    if word in _STATUSES:
        return _STATUSES[word]
    if code := re.fullmatch(r"([1-5])[0-9]{2}(?: [a-z ]+)?", word):
        return "ok" if code[1] == "2" else "error"
    if _CANCELLED.search(word):
        return "cancelled"
    if _FAILURE.search(word):
        return "error"
    return _UNKNOWN


def _finish_reason(value: Any, _: Locale) -> str:
    word = values.text(value).strip().lower()
    return FINISH_REASONS.get(word, word)


def _error(value: Any, _: Locale) -> str | None:
    if not value or str(value).lower() in ("false", "0"):
        return None
    if isinstance(value, dict):
        value = first(value, "message", "code", "type") or "error"
    return str(value)[:_ERROR_CHARS]


def _millis(value: Any, locale: Locale, scale: float = 1) -> float:
    result = values.number(value, locale.decimal, "ms" if scale == 1 else "s") * scale
    if not result <= 1e12:
        raise ValueError("is too large")
    return result


def _cap(value: Any, locale: Locale) -> int | None:
    is_unlimited = str(value).lower() in ("-1", "-2", "-1.0", "inf", "infinity")
    return None if is_unlimited else values.count(value, locale.decimal) or None


def _tools(value: Any, locale: Locale) -> int:
    value = values.embedded(value)
    return len(value) if isinstance(value, list) else values.count(value, locale.decimal)


def _items(value: Any) -> list[Any]:
    if not isinstance(value := values.embedded(value), list):
        raise ValueError("is not a list")
    return value


def _time(value: Any, locale: Locale) -> str:
    if type(value) is str and (match := _UTC.fullmatch(value)):  # as most logs spell it
        return f"{match[1]}T{match[2]}.{(match[3] or '').ljust(3, '0')[:3]}Z"
    return values.moment(value, locale).isoformat("T", "milliseconds")[:-6] + "Z"


def _names(value: Any, _: Locale) -> tuple[str, ...]:
    # A tuple is from a parsed request, and is shared by the steps of a conversation.
    return value if type(value) is tuple else tuple(map(values.text, _items(value)))


def _thinking_asked(value: Any, _: Locale) -> str:
    if value not in THINKING_ASKED.values():
        raise ValueError("is not on, off or default")
    return str(value)


_COUNTS = ("total_tokens", "reasoning_tokens", *fields_of_type(Count | None))
_LABELS = tuple(name for name in fields_of_type(str | None) if name not in _NOTES)
_PARSERS: dict[str, Callable[[Any, Locale], Any]] = {
    **dict.fromkeys(_LABELS, lambda value, _: values.text(value).strip()),
    **dict.fromkeys(_COUNTS, lambda value, locale: values.count(value, locale.decimal)),
    **dict.fromkeys(fields_of_type(Millis | None), _millis),
    "latency_s": lambda value, locale: round(_millis(value, locale, 1e3), 6),
    "finish_reason": _finish_reason,
    "system": lambda value, _: content_text(value) or None,
    **dict.fromkeys(fields_of_type(bool | None), lambda value, _: values.flag(value)),
    **dict.fromkeys(fields_of_type(tuple[str, ...] | None), _names),
    **dict.fromkeys(("cancelled", "timed_out"), lambda value, _: values.is_flag(value) and values.flag(value)),
    "thinking_asked": _thinking_asked,
    "time": _time,
    "status": _status,
    "error": _error,
    "max_tokens": _cap,
    "tools": _tools,
    "samples": lambda value, locale: tuple(values.count(item, locale.decimal) for item in _items(value)),
}
_ALL = frozenset(_PARSERS)
_ON_ARRIVAL = _ALL & {*Shape.__struct_fields__, "group", "origin", "model_asked", "thinking_asked"}


def _parsed(cells: Mapping[str, Any], source: RowSource, place: int, with_answer: bool) -> dict[str, Any]:
    """The prompt and the other fields, with their proper types. Those of the answer are read only if asked for."""
    prompt, names = cells.get("prompt"), _ALL if with_answer else _ON_ARRIVAL
    fields: dict[str, Any] = {"prompt": prompt if type(prompt) is str else _prompt(prompt)}
    for name, cell in cells.items():
        if name not in names:
            continue
        seen = source.parsed[name] if type(cell) is str or type(cell) is int else None
        if seen and cell in seen:
            fields[name] = seen[cell]
            continue
        try:
            if not values.is_blank(cell) and (value := _PARSERS[name](cell, source.locale)) is not None:
                fields[name] = value
                if seen is not None and len(seen) < _REMEMBERED and len(str(cell)) < 100:
                    seen[cell] = value
        except ValueError as error:
            if name in LATER_FIELDS and not isinstance(error, values.Ambiguous):
                fields.setdefault("extra", {})[name] = cell  # the user's own, by chance under a name of ours
            else:
                _reject(name, cell, error, source, place)
    return fields


def respelled_trace(row: dict[str, Any], source: RowSource, place: int, with_answer: bool) -> Trace:
    """The trace of a row that outlen wrote, and that has since been through CSV, pandas or an editor."""
    extra = {name: row.pop(name) for name in list(row) if name not in (*LOG_FIELDS, "format_version")}
    texts = {name: row.pop(name) for name in _LABELS if isinstance(row.get(name), str)}  # even "none" is text here
    fields = _parsed(row, source, place, with_answer) | texts
    if fields.get("status") == _UNKNOWN:
        raise BadRow(_UNKNOWN_STATUS, _shown(row["status"]))
    extra |= fields.pop("extra", {})
    return Trace(**fields | take_fields(extra, _NOTES), extra=extra or None)


def checked(exchange: LoggedExchange, source: RowSource, place: int, with_answer: bool) -> dict[str, Any]:
    """The fields that an exchange states. Raises BadRow if it has no prompt, or is no generation."""
    if "route" in exchange and _NOT_GENERATION.search(str(exchange["route"])):
        raise BadRow("not a text generation")
    if "no_prompt" in exchange:
        raise exchange["no_prompt"]
    fields = _parsed(exchange, source, place, with_answer)
    if "sent" in exchange:
        return fields
    # Do for a prompt in a cell what the parser does for a body: find the question, and whether the LLM may think.
    text = fields["prompt"]
    if (question := question_in(text)) is not text:
        fields["prompt"] = question or text
        fields.setdefault("context_chars", len(text) + len(fields.get("system") or ""))
        if turns_thinking_off(text):
            fields["thinking"] = False
    if "thinking_effort" in fields or "thinking_budget" in fields:
        effort, budget = fields.pop("thinking_effort", None), fields.pop("thinking_budget", None)
        request = parse({"think": fields.get("thinking"), "reasoning_effort": effort, "thinking_budget": budget})
        fields |= {name: getattr(request, name) for name in ("thinking", "thinking_effort", "thinking_budget")}
    return fields


def _prompt(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode("utf-8", "replace")
    if not (isinstance(value, str) or type(value) in (int, float)) or value != value:
        raise BadRow(NO_PROMPT)
    return values.text(value)


def _reject(name: str, value: Any, error: ValueError, source: RowSource, place: int) -> None:
    """Report a value that cannot be parsed. Without its count the row is lost, and an ambiguous one stops the file."""
    reason = f"{name} {error}"
    if isinstance(error, values.Ambiguous):
        if not name.endswith(("_ms", "_s")):
            raise OutlenError(
                f"{source.name}, {source.unit} {place}: {name} is {value.strip()}, and nothing in the file shows "
                "whether that mark is for decimals or thousands. Pass --decimal '.' or --decimal ','."
            ) from None
        reason = f"{name} may have a decimal mark or a thousands mark. To say which, pass --decimal"
    elif name == "output_tokens":
        raise BadRow(
            f"the token count {error}. Correct it, or name another column with --tokens-column", _shown(value)
        ) from None
    source.report.drop(source.name, place, reason, _shown(value), source.unit)


def _shown(value: Any) -> str:
    spelled = mask_text(repr(value)[:1000])
    return spelled if len(spelled) <= 30 else spelled[:27] + "..."


def to_trace(counter: TokenCounter, exchange: LoggedExchange, source: RowSource, place: int) -> Trace:
    """The trace of an exchange. Raises BadRow if it has no prompt or no length."""
    if "several" in exchange:  # the count is the sum of several choices
        exchange.pop("output_tokens", None)
    fields = checked(exchange, source, place, with_answer=True)
    if not (fields["prompt"].strip() or fields.get("context_chars")):
        raise BadRow("an empty prompt")
    if "kind" not in fields:
        fields["kind"] = kind_of(fields["prompt"], fields.get("system"))
    if "latency_s" in fields:
        fields.setdefault("latency_ms", fields.pop("latency_s"))
    if not _OUTCOMES.isdisjoint(fields):
        _settle_status(fields, exchange)
    if not (fields.get("output_tokens") and _OTHER_COUNTS.isdisjoint(exchange)):
        _settle_length(fields, exchange, source, counter)
    if ("max_tokens" in fields or "ignore_eos" in fields) and _was_cut_off(fields):
        fields["finish_reason"] = "length"
    if "extra" in exchange or "extra" in fields:
        extra = extras.kept(exchange.get("extra", {}) | fields.get("extra", {}), exchange, source)
        fields |= take_fields(extra, _NOTES)
        fields["extra"] = extra or None
    return Trace(**fields)


def _settle_status(fields: dict[str, Any], exchange: LoggedExchange) -> None:
    """Bring the status into line with the error and the finish reason. An unknown one needs one of those."""
    for flag, meaning in (("cancelled", "cancelled"), ("timed_out", "error")):
        if fields.pop(flag, False) and fields.get("status") != "error":
            fields["status"] = meaning
    status, reason = fields.get("status", "ok"), fields.get("finish_reason")
    if status in ("ok", _UNKNOWN) and (fields.get("error") or reason in ABORTED):
        fields["status"] = "error"
    elif status == _UNKNOWN:
        if not (reason or "conversation" in exchange):
            raise BadRow(_UNKNOWN_STATUS, _shown(exchange["status"]))
        fields["status"] = "ok"
    elif status == "cancelled" and reason == "length":  # some logs call an answer that reached its cap incomplete
        fields["status"] = "ok"


def _settle_length(fields: dict[str, Any], exchange: LoggedExchange, source: RowSource, counter: TokenCounter) -> None:
    """Add the reasoning to the answer's count, or work out a count that is missing."""
    total, reasoning = fields.pop("total_tokens", None), fields.pop("reasoning_tokens", None)
    if fields.get("output_tokens") == 0 and exchange.get("answer"):  # loggers write 0 where they have no count
        del fields["output_tokens"]
    if reasoning and "output_tokens" in fields:
        count, asked = fields["output_tokens"], fields.get("prompt_tokens")
        fields["output_tokens"] = min(with_reasoning(count, reasoning, asked, total), 2**31 - 1)
    if (reasoning or "thought" in exchange) and "thinking_asked" not in fields:
        fields |= {"thinking": True, "thinking_asked": THINKING_ASKED[fields.get("thinking")]}
    if "output_tokens" not in fields and fields.get("status") != "error":
        fields |= _length(exchange, fields, total, source, counter)
    has_outcome = "status" in fields or "finish_reason" in fields or "conversation" in exchange
    if fields.get("output_tokens") == 0 and not has_outcome:
        raise BadRow("0 tokens, and nothing says whether the request failed. Name the column with --column status=NAME")


def _was_cut_off(fields: dict[str, Any]) -> bool:
    """Whether the cap ended an answer. Many logs keep no reason, and local servers may call it completed."""
    if fields.get("status", "ok") != "ok" or fields.get("finish_reason", "stop") != "stop":
        return False
    is_at_cap = fields.get("output_tokens") == fields.get("max_tokens") and fields.get("count_source") != "estimate"
    return is_at_cap or bool(fields.get("ignore_eos"))


def _length(
    exchange: LoggedExchange, fields: dict[str, Any], total: int | None, source: RowSource, counter: TokenCounter
) -> dict[str, Any]:
    """The fields that give the length of an answer with no count: from the total, or else from its text."""
    asked = fields.get("prompt_tokens")
    answer = exchange.get("answer")
    if total is not None and asked is not None and total >= asked + bool(answer) and "several" not in exchange:
        return {"output_tokens": total - asked, "count_source": "total_tokens"}
    if answer:
        _check_measurable(exchange, source)
        method = "tokenizer" if source.options.tokenizer else "estimate"
        source.report.estimated += method == "estimate"
        # The answer is not stored. This id lets a second import know it again, whatever counts it then.
        derived_id = hashlib.blake2b(f"{fields['prompt']}\0{answer}".encode(), digest_size=8).hexdigest()
        return {"output_tokens": counter(answer), "count_source": method, "id": fields.get("id", derived_id)}
    if "several" in exchange:
        raise BadRow("several answers share one count, and their text was not logged. Log one answer a request")
    if fields.get("status") == "cancelled":
        return {}
    _name_counts(exchange, source)
    advice = "no token count and no answer. If they have unusual names, use --tokens-column or --column"
    raise BadRow(exchange.get("no_length", advice))


def _check_measurable(exchange: LoggedExchange, source: RowSource) -> None:
    """Refuse to measure an answer's text where the row seems to hold the true count, unless the user named it."""
    if "answer" in source.options.columns or "conversation" in exchange or "several" in exchange:
        return
    otherwise = "To measure the answers' text instead, name them with --column answer=NAME"
    if "is_cell" in exchange:
        is_number = exchange["answer"].strip().removesuffix(".0").isdecimal()
        source.text_answers += -1 if is_number else 1
        if is_number and source.text_answers < 0:  # among texts, "42" is an answer
            raise BadRow(f"the answer is a bare number. If it is a count, name it with --tokens-column. {otherwise}")
    if not source.options.tokenizer and _name_counts(exchange, source):
        raise BadRow(f"the row seems to have a token count, under a name that outlen does not know. {otherwise}")


def _name_counts(exchange: LoggedExchange, source: RowSource) -> bool:
    """Report the cells that may be the answer's count, and return whether one is likely to."""
    cells = extras.leaves(exchange.get("unread") or exchange.get("extra", {}))
    counts = {path: value for path, _, value in cells if extras.may_be_count(path, value)}
    if len(source.report.possible_counts) < 10:
        source.report.possible_counts |= dict.fromkeys(list(counts)[:10])
    return any(map(extras.is_likely_count, counts, counts.values()))
