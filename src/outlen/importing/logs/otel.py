"""Spans of LLM calls, by OpenTelemetry's GenAI conventions, OpenInference's or MLflow's.

They may come as OTLP (also Tempo's), or as Jaeger, the SDK's console exporter, Phoenix or MLflow write them.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from outlen.common.jsontext import loads
from outlen.importing import values
from outlen.importing.exchange import LoggedExchange, Message, known
from outlen.importing.logs import chats
from outlen.importing.logs.bodies import answer_text, reply_fields, usage_fields
from outlen.protocols.requests.messages import as_list
from outlen.protocols.values import as_dict, dicts, first, without_none

_EVENT = re.compile(r"gen_ai\.(system|user|assistant|tool)\.message")
# LiteLLM gives its own functions' names, with an "a" if they are asynchronous.
_GENERATION = re.compile(
    r"None|a?(?:chat|(?:text_)?completion|responses|generate_content(?:_stream)?|nthropic_messages)"
)
_SPAN_IDS = ("spanId", "spanID", "span_id", "context.span_id")
_ATTRIBUTES = {
    "model": "gen_ai.response.model gen_ai.request.model llm.model_name",
    "group": "gen_ai.conversation.id session.id",
    "max_tokens": "gen_ai.request.max_tokens",
    "output_tokens": "gen_ai.usage.output_tokens gen_ai.usage.completion_tokens llm.token_count.completion",
    "prompt_tokens": "gen_ai.usage.input_tokens gen_ai.usage.prompt_tokens llm.token_count.prompt",
    "total_tokens": "gen_ai.usage.total_tokens llm.usage.total_tokens llm.token_count.total",
    "reasoning_tokens": """gen_ai.usage.reasoning.output_tokens gen_ai.usage.reasoning_tokens
        llm.token_count.completion_details.reasoning""",
    "error": "error.type",
}
_SCOPES = ("scopeSpans", "instrumentationLibrarySpans")


@dataclass(frozen=True)
class Span:
    trace: str
    id: str | None
    parent: str
    start: float | None  # seconds since the epoch
    stop: float | None
    failed: bool
    attributes: dict[str, Any]
    events: list[dict[str, Any]]


def is_otel(row: dict[str, Any]) -> bool:
    """Whether a row is a span, or holds some."""
    if "prompt" not in row and ("spans" in row or "spans" in as_dict(row.get("data")) or "context.span_id" in row):
        return True
    if "attributes" in row or "tags" in row:
        return any(name in row for name in _SPAN_IDS) or "span_id" in as_dict(row.get("context"))
    return any(isinstance(row.get(name), list) for name in ("resourceSpans", *_SCOPES))


def _plain(value: Any) -> Any:
    """OTLP wraps each value in an object that names its type."""
    if not isinstance(value, dict) or len(value) != 1:
        return value
    ((kind, inner),) = value.items()
    if kind == "arrayValue":
        return [_plain(item) for item in dicts(as_dict(inner).get("values"))]
    if kind == "kvlistValue":
        return _attributes(as_dict(inner).get("values"))
    return inner if kind.endswith("Value") else value


def _attributes(value: Any) -> dict[str, Any]:
    value = values.embedded(value)
    return as_dict(value) or {str(item.get("key")): _plain(item.get("value")) for item in dicts(value)}


def _flat(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """OpenInference's dotted names, from the nested form in which Phoenix exports them."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flat(item, f"{name}.{key}" if name else str(key))
    elif value not in (None, ""):
        yield name, value


def _llm_attributes(row: dict[str, Any]) -> dict[str, Any] | None:
    """A span's attributes, if it stands for a generation."""
    attributes = _attributes(first(row, "attributes", "tags"))
    if "mlflow.spanType" in attributes:
        decoded = {}
        for name, value in attributes.items():  # each is JSON, unless the export has decoded it
            decoded[name] = value
            with suppress(ValueError):
                decoded[name] = loads(value) if isinstance(value, str) else value
        return decoded if decoded["mlflow.spanType"] in ("LLM", "CHAT_MODEL") else None
    for name, value in row.items():  # Phoenix's table has a column for each
        if name.startswith("attributes."):
            attributes[name.removeprefix("attributes.")] = (
                values.embedded(value) if name.endswith(("messages", "tools")) else value
            )
    nested = as_dict(as_dict(attributes.get("openinference")).get("span"))
    kind = attributes.get("openinference.span.kind") or nested.get("kind")
    if not kind and "gen_ai.request.model" not in attributes:
        kind = row.get("span_kind")
    if kind:
        return dict(_flat(attributes, "")) | {"openinference.span.kind": kind} if kind == "LLM" else None
    marks = ("gen_ai.usage.", "gen_ai.request.model", "gen_ai.prompt", "gen_ai.input.")
    is_generation = _GENERATION.fullmatch(str(first(attributes, "gen_ai.operation.name", "llm.request.type")))
    return attributes if is_generation and any(name.startswith(marks) for name in attributes) else None


def _seconds(value: Any) -> float | None:
    with suppress(ValueError):
        return values.moment(value, values.Locale()).timestamp()
    return None


def llm_spans(row: dict[str, Any]) -> Iterator[Span]:
    """The spans in a row that stand for a generation. Those of agents, tools and HTTP calls are passed over."""
    row = as_dict(values.embedded(row.get("trace"))) or row  # MLflow's table has each trace whole, as JSON
    holder = as_dict(row.get("data")) or row
    nested = [
        item for name in ("resourceSpans", *_SCOPES, "spans") for item in dicts(values.embedded(holder.get(name)))
    ]
    for item in nested:
        yield from llm_spans(item)
    if not nested and (attributes := _llm_attributes(row)) is not None:
        yield _span(row, attributes)


def _span(row: dict[str, Any], attributes: dict[str, Any]) -> Span:
    events = [
        {"event": event.get("name")} | _attributes(first(event, "attributes", "fields"))
        for event in dicts(first(row, "events", "logs"))
        if not str(event.get("name")).startswith("mlflow.")  # one for each chunk of a stream
    ]
    ids = row | as_dict(row.get("context"))
    parents = [reference.get("spanID") for reference in dicts(row.get("references"))]
    start = _seconds(first(row, "startTimeUnixNano", "start_time_unix_nano", "startTime", "start_time"))
    stop = _seconds(first(row, "endTimeUnixNano", "end_time_unix_nano", "endTime", "end_time"))
    if start and not stop:
        with suppress(ValueError):
            stop = start + values.number(row.get("duration"), ".") / 1e6
    status = first(as_dict(row.get("status")), "code", "status_code") or first(
        row | attributes, "otel.status_code", "status_code"
    )
    span_id = first(ids, *_SPAN_IDS)
    return Span(
        trace=str(first(ids, "traceId", "traceID", "trace_id", "context.trace_id")),
        id=None if span_id is None else str(span_id),
        parent=str(first(row, "parentSpanId", "parent_span_id", "parent_id") or (parents[0] if parents else "")),
        start=start,
        stop=stop,
        failed=status in (2, "STATUS_CODE_ERROR", "ERROR") or "error.type" in attributes,
        attributes=attributes,
        events=events,
    )


def _numbered(attributes: dict[str, Any], prefix: str) -> list[dict[str, Any]]:
    """The list whose items are spelled as prefix.0.role, prefix.0.content, prefix.1.role and so on."""
    items: dict[int, dict[str, Any]] = {}
    for name, value in attributes.items():
        if name.startswith(prefix) and (match := re.fullmatch(r"\.([0-9]{1,6})\.(.+)", name[len(prefix) :])):
            member = re.sub(r"^(?:message|tool_call\.function|message_content|function)\.", "", match[2])
            items.setdefault(int(match[1]), {})[member] = value
    return [items[number] for number in sorted(items)]


def _message(item: dict[str, Any], role: str) -> Message:
    content = item.get("content")
    content = values.embedded(content) if str(content).startswith('[{"type"') else content
    return without_none(
        role=item.get("role") or role,
        content=content or _numbered(item, "contents") or None,
        tool_calls=_numbered(item, "tool_calls") or None,
        finish_reason=item.get("finish_reason"),
    )


def _messages(attributes: dict[str, Any], older_name: str, side: str) -> list[dict[str, Any]]:
    """The messages of the input or the output, be they one attribute or many numbered ones."""
    whole = values.embedded(first(attributes, f"gen_ai.{side}.messages", f"gen_ai.{older_name}"))
    role = "user" if side == "input" else "assistant"
    if isinstance(whole, str):
        return [{"role": role, "content": whole}]
    numbered = _numbered(attributes, f"gen_ai.{older_name}") or _numbered(attributes, f"llm.{side}_messages")
    return dicts(whole) or dicts(as_dict(whole).get("messages")) or [_message(item, role) for item in numbered]


def _read_events(span: Span) -> tuple[dict[str, Any], list[Message], list[Message]]:
    """The attributes, the request's messages and the answers. Older conventions put all three in events."""
    attributes, asked, answers = dict(span.attributes), [], []
    for event in span.events:
        content = values.embedded(event.get("gen_ai.event.content"))
        body = as_dict(content) or event | without_none(content=content)
        if match := _EVENT.fullmatch(str(event["event"])):
            asked.append({"role": match[1], "content": body.get("content")})
        elif event["event"] == "gen_ai.choice":
            said = values.embedded(body.get("message"))
            answers.append((as_dict(said) or {"content": said}) | without_none(finish_reason=body.get("finish_reason")))
        else:
            attributes = event | attributes
    return attributes, asked, answers


def span_fields(span: Span) -> LoggedExchange:
    """The exchange that a span stands for, by whichever conventions it follows."""
    attributes, asked, answers = _read_events(span)
    answers = _messages(attributes, "completion", "output") or answers
    reasons = values.embedded(first(attributes, "gen_ai.response.finish_reasons", "llm.finish_reason"))
    reasons = as_list(reasons) if reasons else [answer.get("finish_reason") for answer in answers]
    return (
        known(group=span.trace if span.id else None, several=max(len(answers), len(reasons)) > 1 or None)
        | _request_fields(attributes, _messages(attributes, "prompt", "input") or asked)
        | usage_fields(attributes.get("mlflow.chat.tokenUsage"))
        | reply_fields(first(attributes, "mlflow.spanOutputs", "output.value"))
        | known(**{field: first(attributes, *names.split()) for field, names in _ATTRIBUTES.items()})
        | known(
            id=span.id,
            time=span.start,
            latency_ms=round((span.stop - span.start) * 1e3, 3) if span.start and span.stop else None,
            status="error" if span.failed else "ok",
            count_source=next((name for name in _ATTRIBUTES["output_tokens"].split() if name in attributes), None),
            finish_reason=reasons[0] if reasons else None,
            answer=answer_text(chats.message({"role": "assistant"} | answers[0])) if answers else None,
        )
    )


def _request_fields(attributes: dict[str, Any], messages: list[Message]) -> LoggedExchange:
    """The request, from its parts among the attributes, or from its whole body if that is there too."""
    system = values.embedded(attributes.get("gen_ai.system_instructions"))
    tools = [values.embedded(tool.get("tool.json_schema")) for tool in _numbered(attributes, "llm.tools")]
    tools = tools or _numbered(attributes, "llm.request.functions")
    body = as_dict(values.embedded(attributes.get("llm.invocation_parameters"))) | without_none(
        input=messages or first(attributes, "llm.prompts.0.prompt.text", "llm.prompts.0"),
        system=[part.get("content") for part in dicts(system)] or system,
        tools=first(attributes, "gen_ai.tool.definitions", "mlflow.chat.tools") or tools or None,
        model=attributes.get("mlflow.llm.model"),
        n=attributes.get("gen_ai.request.choice.count"),
    )
    fields = chats.body_fields(body)
    whole = chats.asked_fields(first(attributes, "mlflow.spanInputs", "input.value", "gcp.vertex.agent.llm_request"))
    # The SDK keeps only 128 attributes of a span by default, so the body has more of a long conversation.
    is_better = "prompt" in whole and ("prompt" not in fields or len(list(whole["sent"])) >= len(messages) > 0)
    return fields | whole if is_better else fields
