"""The trace of one request and its reply, for replay and the proxy alike."""

import uuid
from collections.abc import Mapping
from typing import Any

from msgspec.structs import asdict

from outlen.protocols.replies.parser import Reply
from outlen.protocols.requests.llm_names import llm_key
from outlen.protocols.requests.routes import Protocol, is_streamed, read_request
from outlen.protocols.requests.shape import Request, shape_of
from outlen.traces.record import THINKING_ASKED, Trace


def make_trace(
    protocol: Protocol,
    body: Mapping[str, Any],
    reply: Reply,
    *,
    request: Request | None = None,
    held_ms: float | None = None,
    behind_ms: float = 0.0,
    **fields: Any,
) -> Trace:
    """The trace of one exchange. `fields` adds or overrides what only the caller knows, such as `latency_ms`.

    `request` is the body as already read. `held_ms` is the time in outlen's queue, and `behind_ms` the time for which
    earlier requests were still running on the backend.
    """
    asked = asdict(shape_of(request or read_request(protocol, body)))
    reason, cap, queue_ms = reply.finish_reason, asked["max_tokens"], reply.queue_ms
    # Local servers call a cut-off response "completed", and LM Studio's own API gives no reason.
    if protocol.dialect in ("responses", "lmstudio") and cap and (reply.output_tokens or 0) >= cap:
        reason = "length"
    # What Ollama does not account for is taken as waiting, but it also holds the seconds spent compiling a grammar.
    if queue_ms and asked["answer_format"]:
        queue_ms = min(queue_ms, behind_ms)
    # A cap that the server did not apply says nothing about the answer.
    if cap and reason != "length" and reply.count_source != "estimate" and (reply.output_tokens or 0) > cap:
        asked["max_tokens"] = None
    if reply.model and llm_key(reply.model) != llm_key(asked["model"] or ""):
        asked["model_asked"] = asked["model"] or ""
    if reply.thinking or asked["thinking"]:
        asked["thinking_asked"] = THINKING_ASKED[asked["thinking"]]
    values = {
        **asked,
        "id": uuid.uuid4().hex,
        "kind": asked["kind"] or "chat",
        "model": reply.model or asked["model"],
        "thinking": reply.thinking or asked["thinking"],
        "status": reply.status,
        "error": reply.error or ("several answers share one count, so it is left out" if reply.several else None),
        "finish_reason": reason,
        "output_tokens": reply.output_tokens,
        "count_source": reply.count_source,
        "prompt_tokens": reply.prompt_tokens,
        "cached_tokens": reply.cached_tokens,
        "queue_ms": queue_ms if held_ms is None else held_ms + (queue_ms or 0),
        **{name: getattr(reply, name) for name in ("load_ms", "prefill_ms", "generation_ms")},
        **fields,
    }
    if not (is_streamed(protocol, body) and reply.streamed):
        values["ttft_ms"] = None
    for name, value in values.items():
        if isinstance(value, float):
            values[name] = round(value, 3)
        elif isinstance(value, str) and not value.isascii():  # JSON can spell half a surrogate pair; UTF-8 cannot
            values[name] = value.encode("utf-8", "replace").decode()
    return Trace(**values)
