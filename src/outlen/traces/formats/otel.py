"""OpenTelemetry's GenAI spans, as OTLP (also Tempo's), Jaeger and the SDK's console exporter write them."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from outlen.traces.formats import Exchange, as_dict, chats, dicts, first, known, values
from outlen.traces.formats.logs import body_fields
from outlen.traces.formats.replies import answer_text

_NUMBERED = re.compile(r"gen_ai\.(prompt|completion)\.([0-9]{1,6})\.(?:tool_calls\.([0-9]{1,6})\.)?(\w+)")
_TOOL = re.compile(r"llm\.request\.functions\.[0-9]+\.name")
_EVENT = re.compile(r"gen_ai\.(system|user|assistant|tool)\.message")
_GENERATIONS = (None, "chat", "completion", "text_completion", "generate_content")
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
    if "attributes" in row or "tags" in row:
        return any(name in row for name in ("spanId", "spanID", "span_id")) or "span_id" in as_dict(row.get("context"))
    return any(isinstance(row.get(name), list) for name in ("resourceSpans", *_SCOPES)) or (
        "spans" in row and "prompt" not in row
    )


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


def _seconds(value: Any) -> float | None:
    with suppress(ValueError):
        return values.moment(value, values.Locale()).timestamp()
    return None


def llm_spans(row: dict[str, Any]) -> Iterator[Span]:
    """The spans in a row that stand for a generation. Those of agents, tools and HTTP calls are passed over."""
    if nested := [item for name in ("resourceSpans", *_SCOPES, "spans") for item in dicts(row.get(name))]:
        for item in nested:
            yield from llm_spans(item)
        return
    attributes = _attributes(first(row, "attributes", "tags"))
    if first(attributes, "gen_ai.operation.name", "llm.request.type") not in _GENERATIONS or not any(
        name.startswith(("gen_ai.usage.", "gen_ai.request.model", "gen_ai.prompt", "gen_ai.input."))
        for name in attributes
    ):
        return
    events = [
        {"event": event.get("name")} | _attributes(first(event, "attributes", "fields"))
        for event in dicts(first(row, "events", "logs"))
    ]
    ids = row | as_dict(row.get("context"))
    parents = [reference.get("spanID") for reference in dicts(row.get("references"))]
    start = _seconds(first(row, "startTimeUnixNano", "startTime", "start_time"))
    stop = _seconds(first(row, "endTimeUnixNano", "endTime", "end_time"))
    if start and not stop:
        with suppress(ValueError):
            stop = start + values.number(row.get("duration"), ".") / 1e6
    status = first(as_dict(row.get("status")), "code", "status_code") or attributes.get("otel.status_code")
    span_id = first(ids, "spanId", "spanID", "span_id")
    yield Span(
        trace=str(first(ids, "traceId", "traceID", "trace_id")),
        id=None if span_id is None else str(span_id),
        parent=str(first(row, "parentSpanId", "parent_span_id", "parent_id") or (parents[0] if parents else "")),
        start=start,
        stop=stop,
        failed=status in (2, "STATUS_CODE_ERROR", "ERROR") or "error.type" in attributes,
        attributes=attributes,
        events=events,
    )


def _numbered(attributes: dict[str, Any], side: str) -> list[dict[str, Any]]:
    """Messages spelled as gen_ai.prompt.0.role and so on."""
    messages: dict[int, dict[str, Any]] = defaultdict(lambda: {"role": "user" if side == "prompt" else "assistant"})
    calls: dict[int, dict[str, dict[str, Any]]] = defaultdict(lambda: defaultdict(dict))
    for name, value in attributes.items():
        if (match := _NUMBERED.fullmatch(name)) and match[1] == side:
            said = messages[int(match[2])]
            if match[3]:
                calls[int(match[2])][match[3]][match[4]] = value
            else:
                is_parts = match[4] == "content" and str(value).startswith('[{"type"')
                said[match[4]] = values.embedded(value) if is_parts else value
    return [messages[n] | known(tool_calls=list(calls[n].values()) or None) for n in sorted(messages)]


def _messages(attributes: dict[str, Any], side: str, name: str) -> list[dict[str, Any]]:
    whole = values.embedded(first(attributes, name, f"gen_ai.{side}"))
    if isinstance(whole, str):
        return [{"role": "user" if side == "prompt" else "assistant", "content": whole}]
    return dicts(whole) or dicts(as_dict(whole).get("messages")) or _numbered(attributes, side)


def span_fields(span: Span) -> Exchange:
    attributes, asked, answers = dict(span.attributes), [], []
    for event in span.events:
        content = values.embedded(event.get("gen_ai.event.content"))
        body = as_dict(content) or event | known(content=content)
        if match := _EVENT.fullmatch(str(event["event"])):
            asked.append({"role": match[1], "content": body.get("content")})
        elif event["event"] == "gen_ai.choice":
            said = values.embedded(body.get("message"))
            answers.append((as_dict(said) or {"content": said}) | known(finish_reason=body.get("finish_reason")))
        else:
            attributes = event | attributes
    asked = _messages(attributes, "prompt", "gen_ai.input.messages") or asked
    answers = _messages(attributes, "completion", "gen_ai.output.messages") or answers
    system = values.embedded(attributes.get("gen_ai.system_instructions"))
    if asked:
        fields = chats.request_fields(asked, [part.get("content") for part in dicts(system)] or system)
        fields.pop("answer", None)
    else:  # Google's agent kit
        fields = body_fields(as_dict(values.embedded(attributes.get("gcp.vertex.agent.llm_request"))))
    reasons = values.embedded(attributes.get("gen_ai.response.finish_reasons"))
    reason = reasons[0] if isinstance(reasons, list) and reasons else reasons or None
    counts = ("gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens")
    count_source = next((name for name in counts if attributes.get(name) is not None and len(answers) < 2), None)
    return fields | known(
        id=span.id,
        time=span.start,
        latency_ms=round((span.stop - span.start) * 1e3, 3) if span.start and span.stop else None,
        model=first(attributes, "gen_ai.response.model", "gen_ai.request.model"),
        group=first(attributes, "gen_ai.conversation.id", "session.id") or (span.trace if span.id else None),
        status="error" if span.failed else "ok",
        error=attributes.get("error.type"),
        output_tokens=attributes[count_source] if count_source else None,
        count_source=count_source,
        prompt_tokens=first(attributes, "gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens"),
        max_tokens=attributes.get("gen_ai.request.max_tokens"),
        finish_reason=reason or (answers[0].get("finish_reason") if answers else None),
        answer=answer_text(chats.message({"role": "assistant"} | answers[0])) if answers else None,
        tools=attributes.get("gen_ai.tool.definitions")
        or sum(1 for name in attributes if _TOOL.fullmatch(name))
        or None,
    )
