"""The records that gateways, tracing tools and load tests keep of calls: LiteLLM, Langfuse, LangSmith and GuideLLM.

Each is read as a plain row. Their other fields are keys, costs, people and copies of the texts, so none is kept.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from outlen.importing import values
from outlen.importing.columns import map_columns
from outlen.importing.exchange import NO_PROMPT, BadRow, LoggedExchange, known
from outlen.importing.logs import chats, plain
from outlen.protocols.values import as_dict, dicts, first

_STEPS = ("GENERATION", "SPAN", "EVENT", "AGENT", "TOOL", "CHAIN", "RETRIEVER", "EVALUATOR", "EMBEDDING", "GUARDRAIL")
_GENERATION = re.compile("GENERATION|llm|completion|responses|messages|generate_content")
_LITELLM_NO_PROMPT = (
    f"{NO_PROMPT}, since LiteLLM logged none. Set `store_prompts_in_spend_logs: true`, and not "
    "`turn_off_message_logging`"
)
_ASKED = ("messages", "proxy_server_request", "request_args", "input", "inputs", "prompt")


def is_record(row: dict[str, Any]) -> bool:
    """Whether a row is the record of a call or of another step, or holds several."""
    if ("call_type" in row and "startTime" in row) or ("run_type" in row and "inputs" in row):
        return True
    if row.get("type") in _STEPS:
        is_call = row["type"] == "GENERATION" and "input" in row
        return "prompt" not in row and (is_call or not row.keys().isdisjoint(("traceId", "trace_id", "usageDetails")))
    return ("htmlPath" in row and "observations" in row) or bool(_nested(row))


def _nested(row: dict[str, Any]) -> list[dict[str, Any]]:
    """The steps of a Langfuse trace, or the requests of a GuideLLM report, which lists them by their outcome."""
    trace = as_dict(row.get("trace")) or row
    shared = {"trace": trace, "traceId": trace.get("id")}
    steps = [shared | step for step in dicts(row.get("observations")) if step.get("type") in _STEPS]
    return ([step for step in steps if step["type"] == "GENERATION"] or steps[:1]) + [
        {"error": as_dict(call.get("info")).get("error") if outcome == "errored" else None}
        | call
        | {"status": outcome, "latency_s": call.get("request_latency")}
        for run in dicts(row.get("benchmarks")) or [row]
        for outcome in ("successful", "errored", "incomplete")
        for call in dicts(as_dict(run.get("requests")).get(outcome))
    ]


def exchanges(row: dict[str, Any], chosen: Mapping[str, str]) -> Iterator[LoggedExchange | BadRow]:
    """An exchange for each call of an LLM in a row that `is_record`."""
    for call in _nested(row) or [row]:
        kind = first(call, "call_type", "run_type", "type")
        if "observations" in call and not kind:
            yield BadRow("a Langfuse trace without its steps. Export the observations of type GENERATION")
        elif kind and not _GENERATION.search(str(kind)):
            yield BadRow("a step that is not an LLM call", str(kind)[:40])
        elif str(call.get("cache_hit")).lower() == "true":
            yield BadRow("answered from LiteLLM's cache")
        else:
            cells = _cells(call)
            for found in plain.exchanges(cells, map_columns(cells, chosen), every_answer=False):
                yield _completed(call, found)


def _cells(call: dict[str, Any]) -> dict[str, Any]:
    """The record as a plain row, with one request and one usage. These tools write {} where they have none."""
    cells = {
        name: value for name, value in call.items() if value not in ("{}", {}, []) and name not in ("model_id", "date")
    }
    requests = [values.embedded(cells[name]) for name in _ASKED if cells.get(name)]
    asked = first(cells, *_ASKED)
    body = next((item for item in requests if isinstance(item, dict)), None)
    if body and "messages" in cells:
        asked = body | {"messages": asked}
    elif isinstance(values.embedded(asked), str):
        asked = {"prompt": asked}
    return {name: value for name, value in cells.items() if name not in _ASKED} | {
        "request": asked,
        "usage": first(cells, "usageDetails", "usage_details", "usage"),
        "generated_tokens": cells.get("outputUsage"),
    }


def _completed(call: dict[str, Any], found: LoggedExchange | BadRow) -> LoggedExchange | BadRow:
    """The exchange with what these tools keep beside the bodies: settings, a level of severity and three times."""
    if isinstance(found, BadRow) or found.get("prompt") in (None, "redacted-by-litellm"):
        return BadRow(_LITELLM_NO_PROMPT if "call_type" in call else f"{NO_PROMPT} in the call. Export its input too")
    found.pop("extra", None)
    found.pop("is_cell", None)
    found.pop("unread", None)
    settings = first(call | as_dict(call.get("extra")), "modelParameters", "model_parameters", "invocation_params")
    start = first(call, "startTime", "request_start_time", "start_time")
    latency = _elapsed_ms(start, first(call, "endTime", "end_time"))
    ttft = _elapsed_ms(start, first(call, "completionStartTime", "completion_start_time", "first_token_time"))
    is_streamed = call.get("stream") is True or "call_type" not in call
    session = first(as_dict(call.get("trace")), "sessionId", "session_id")
    if "run_type" in call:  # LangSmith's session is a whole project
        found.pop("group", None)
    if call.get("level") == "ERROR":
        found |= known(status="error", error=first(call, "statusMessage", "status_message"))
    trace = None if "call_type" in call else first(call, "traceId", "trace_id")
    return (
        chats.option_fields(as_dict(values.embedded(settings)))
        | known(group=session or trace, status="ok")
        | found
        | known(time=start, latency_ms=latency, ttft_ms=ttft if is_streamed else None)
    )


def _elapsed_ms(start: Any, end: Any) -> float | None:
    """The time between two cells, or None unless both are times."""
    with suppress(ValueError):
        elapsed = values.moment(end, values.Locale()) - values.moment(start, values.Locale())
        return round(elapsed.total_seconds() * 1e3, 3)
    return None
