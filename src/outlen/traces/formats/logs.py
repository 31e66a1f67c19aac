"""Rows to exchanges: plain columns, a stored request with its reply, and LiteLLM's logs."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import asdict

from outlen.request.messages import content_text
from outlen.request.parser import parse
from outlen.request.shape import shape_of
from outlen.traces.formats import Bad, Exchange, as_dict, chats, dicts, first, known, values
from outlen.traces.formats.columns import Plan, listed
from outlen.traces.formats.replies import answer_text, is_reply, reply_fields, usage_fields

NO_PROMPT = "no prompt"
_LITELLM_NO_PROMPT = (
    f"{NO_PROMPT}: LiteLLM logged none. It keeps them with `store_prompts_in_spend_logs: true`, "
    "unless `turn_off_message_logging` is set"
)
_NOT_KEPT = re.compile(
    r"api.?key|authorization|passw|secret|cookie|credential|headers$|(?:^|access.?|auth.?|bearer.?|refresh.?)token$"
    r"|^images?$",
    re.IGNORECASE,
)
_OPTIONS = ("model", "max_tokens", "thinking", "answer_format", "tools", "tool_names", "must_call_tool")
_REPLY_PARTS = ("choices", "message", "context")


def body_fields(body: dict[str, Any]) -> Exchange:
    """From the body of a request."""
    asked = values.embedded(body.get("messages")) or first(body, "contents", "prompt", "input")
    system = first(body, "system", "instructions") or as_dict(body.get("config")).get("system_instruction")
    if isinstance(asked, list) and len(asked) == 1 and isinstance(asked[0], str):
        asked = asked[0]
    messages = [{"role": "user", "content": asked}] if isinstance(asked, str) else dicts(asked)
    fields = chats.request_fields(messages, system) if messages else {}
    fields.pop("answer", None)  # the start of an answer that the client wrote
    return fields | _settings(body)


def _settings(body: dict[str, Any]) -> Exchange:
    request = parse(body | {"messages": [], "tools": values.embedded(body.get("tools"))})
    options = {name: value for name, value in asdict(shape_of(request)).items() if name in _OPTIONS}
    exported = first(body, "max_tokens", "max_completion_tokens")  # it may have become "64"
    return known(max_tokens=exported, offered=request.tools or None) | known(**options)


def _kept(value: Any) -> Any:
    """An unknown field's value, without credentials and images."""
    if isinstance(value, dict):
        return {str(key): _kept(item) for key, item in value.items() if not _NOT_KEPT.search(str(key)[:200])}
    if isinstance(value, list | tuple):
        return [_kept(item) for item in value]
    if isinstance(value, bytes | set):
        return None
    return value if isinstance(value, str | int | float | None) else msgspec.to_builtins(value, enc_hook=str)


def _dig(value: Any, path: list[str]) -> Any:
    for step in path:
        value = values.embedded(value)
        is_index = isinstance(value, list) and step.isdecimal() and int(step) < len(value)
        value = value[int(step)] if is_index else as_dict(value).get(step)
    return value


def exchanges(row: dict[str, Any], plan: Plan, every_answer: bool) -> Iterable[Exchange | Bad]:
    """One exchange; or, for a stored conversation and `every_answer`, one for each answer in it."""
    found = {field: value for field, name in plan.fields.items() if (value := row[name]) is not None and value != ""}
    found |= known(**{field: _dig(row, path) for field, path in plan.paths.items()})
    if plan.count_source and not values.is_blank(found.get("output_tokens")):
        found.setdefault("count_source", plan.count_source)
    if "call_type" in row and "startTime" in row:
        return [_litellm(row, found)]

    row_is_reply = "choices" in row or "eval_count" in row
    extra = {name: row[name] for name in plan.extras if row[name] is not None and row[name] != ""}
    if plan.fields.get("prompt") == "instruction" and isinstance(extra.get("input"), str):  # Alpaca's layout
        found["prompt"] = f"{found.get('prompt', '')}\n\n{extra.pop('input')}"
    if row_is_reply:
        extra = {name: value for name, value in extra.items() if name not in _REPLY_PARTS}
        found = reply_fields(row) | found
    if extra and (extra := _kept(extra)):
        found["extra"] = extra
    if "options" in extra or "reasoning_effort" in extra or "chat_template_kwargs" in extra:
        found = _settings(row) | found

    if isinstance(offered := values.embedded(found.get("tools")), list):
        found = _settings({"tools": offered}) | found
    messages = _expand(found)
    has_length = "answer" in found or not values.is_blank(found.get("output_tokens"))
    # In a log of requests, a row may just lack its count. The answers in its history have rows of their own.
    is_request = (
        "output_tokens" in plan.fields and bool(messages) and chats.message(messages[-1])["role"] != "assistant"
    )
    is_transcript = messages and not (has_length or is_request or "status" in found or "error" in found)
    if is_transcript and (every_answer or any(item.get("output_tokens") is not None for item in messages)):
        return chats.transcript(messages, found)
    if messages:
        found = chats.request_fields(messages, found.pop("system", None)) | found
    if "prompt" not in found:
        if "prompt" in plan.fields and row[plan.fields["prompt"]] == "":
            found["prompt"] = ""
        elif plan.missing or not plan.has_prompt:
            hint = f"no field named {plan.missing[0]!r}" if plan.missing else "name its field with --prompt-column"
            return [Bad(f"{NO_PROMPT}; {hint}", f"the fields are {listed(row)}")]
    return [found]


def _expand(found: Exchange) -> list[dict[str, Any]]:
    """Replace nested values with the fields that they hold, and return the messages. The row's own fields win."""
    inner: Exchange = {}
    if "request" in found:
        request = values.embedded(found.pop("request"))
        inner |= body_fields(request) if isinstance(request, dict) else known(prompt=request)
    if "answer" in found:
        answer = found.pop("answer")
        is_json = isinstance(answer, str) and answer.startswith("{")
        if is_reply(reply := values.embedded(answer) if is_json else answer):
            inner |= reply_fields(reply)
        elif isinstance(answer, dict | list):
            inner |= known(answer=(answer_text(answer) if isinstance(answer, dict) else content_text(answer)) or None)
        elif not (isinstance(answer, float) and values.is_blank(answer)):
            inner["answer"] = str(answer)
    if "usage" in found:
        inner |= usage_fields({"usage": values.embedded(found.pop("usage"))})
    if values.is_blank(found.get("output_tokens")) or "several" in inner:
        found.pop("output_tokens", None)
    messages = dicts(values.embedded(found.pop("messages", None)))
    if isinstance(prompt := found.get("prompt"), list | dict):
        del found["prompt"]
        if isinstance(prompt, dict):
            inner |= body_fields(prompt)
        elif any(map(chats.is_message, prompt)):
            messages = messages or dicts(prompt)
        elif text := content_text(prompt):
            found["prompt"] = text
    for name, value in inner.items():
        found.setdefault(name, value)
    return messages


def _litellm(row: dict[str, Any], found: Exchange) -> Exchange | Bad:
    """A standard logging payload or a spend log. Its other fields are keys, costs and people, so none is kept."""
    call = str(row["call_type"])
    if call and not re.search("completion|responses|messages|generate_content", call):
        return Bad("not a text generation", f"call_type {call[:40]}")
    if str(row.get("cache_hit")).lower() == "true":
        return Bad("answered from LiteLLM's cache")
    if found.get("answer") == "{}":
        del found["answer"]
    if (asked := values.embedded(found.get("messages"))) and isinstance(asked, str):
        found["prompt"] = asked
    if messages := _expand(found):
        found |= chats.request_fields(messages) | known(answer=found.get("answer"))
    if found.get("prompt") in (None, "redacted-by-litellm"):
        return Bad(_LITELLM_NO_PROMPT)
    with suppress(ValueError):
        start = values.moment(row["startTime"], values.Locale())
        for field, name in (("latency_ms", "endTime"), ("ttft_ms", "completionStartTime")):
            if field == "latency_ms" or row.get("stream") is True:
                found[field] = round((values.moment(row.get(name), values.Locale()) - start).total_seconds() * 1e3, 3)
    return _settings(as_dict(values.embedded(row.get("model_parameters")))) | found
