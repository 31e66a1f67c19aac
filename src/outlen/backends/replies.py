"""The reply parser that replay, the proxy and the load test share, and the trace that comes of a reply.

parser = ReplyParser(protocol, http_status)
for chunk in chunks:
    if parser.feed(chunk) and first_output is None:
        first_output = clock()
trace = make_trace(protocol, body, parser.finish(), origin="live", latency_ms=..., ttft_ms=...)
"""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from msgspec.structs import asdict

from outlen.backends.dialects import Tally, read_event
from outlen.backends.framing import DONE, MAX_EVENT_BYTES, Framer
from outlen.request.llm_names import llm_key
from outlen.request.protocols import Protocol, is_streamed, read_request
from outlen.request.record import Request
from outlen.request.shape import shape_of
from outlen.traces.kinds import kind_of
from outlen.traces.record import FINISH_REASONS, Trace

_ABORTED = ("abort", "error", "repetition")
_CHARS_PER_TOKEN = 4
_HEAD_BYTES = 200


@dataclass(frozen=True)
class Reply:
    status: Literal["ok", "error", "cancelled"]
    error: str | None = None
    finish_reason: str | None = None  # stop, length, tool_calls, or the server's own word
    output_tokens: int | None = None
    count_source: str | None = None
    prompt_tokens: int | None = None  # cached ones included
    cached_tokens: int | None = None
    model: str | None = None
    id: str | None = None  # the server's name for the reply, which `previous_response_id` refers to
    text: str = ""  # the answer without its reasoning, up to MAX_TEXT_CHARS
    thinking: bool = False  # whether any reasoning was seen
    several: bool = False  # several choices, whose count describes none of them reliably
    streamed: bool = True  # some servers answer in one piece whatever they were asked
    queue_ms: float | None = None
    load_ms: float | None = None
    prefill_ms: float | None = None
    generation_ms: float | None = None

    @property
    def generated(self) -> bool:
        """False for Ollama's replies to loading or unloading a model, which should not be recorded."""
        return self.finish_reason not in ("load", "unload")


class ReplyParser:
    """Takes a body in arbitrary chunks. Its memory is bounded, and no input makes it raise."""

    def __init__(self, protocol: Protocol, http_status: int = 200) -> None:
        self._dialect = protocol.dialect
        self._http_status = http_status
        self._framer = Framer()
        self._tally = Tally()
        self._events = 0
        self._head = b""

    @property
    def id(self) -> str | None:
        return self._tally.id

    def feed(self, chunk: bytes) -> bool:
        """Whether text, reasoning or a tool call has been seen yet. The first True marks the first token."""
        self._head += chunk[: _HEAD_BYTES - len(self._head)]
        self._read(self._framer.feed(chunk))
        return self._tally.outputs > 0

    def finish(self, *, cancelled: bool = False, error: str | None = None) -> Reply:
        """Sum up. `cancelled`: the client left. `error`: the connection failed. Neither undoes a finished answer."""
        self._read(self._framer.close())
        tally = self._tally
        reason = FINISH_REASONS.get(tally.finish_reason or "", tally.finish_reason)
        if reason == "stop" and tally.called_tool and self._dialect in ("ollama", "openai"):
            reason = "tool_calls"  # Ollama's own API says "stop", as does vLLM for a tool that was asked for by name
        finished = tally.closed or reason is not None
        problem = self._reported_problem()
        if not (problem or finished or cancelled):
            problem = error or self._unfinished()
        tokens, source = (None, None) if problem or tally.several else self._count(finished)
        times = tally.timings
        parts = [times.get(name) for name in ("load", "prefill", "generation")]
        return Reply(
            status="error" if problem else "ok" if finished else "cancelled",
            error=problem,
            finish_reason=reason,
            output_tokens=tokens,
            count_source=source,
            prompt_tokens=tally.prompt_tokens,
            cached_tokens=tally.cached_tokens,
            model=tally.model,
            id=tally.id,
            text="".join(tally.text),
            thinking=tally.thinking,
            several=tally.several,
            streamed=self._streamed(),
            # Ollama's total includes the wait for a slot, and its three parts do not.
            queue_ms=max(0.0, times["total"] - sum(filter(None, parts))) if "total" in times else None,
            load_ms=parts[0],
            prefill_ms=parts[1],
            generation_ms=parts[2],
        )

    def _read(self, events: list[dict[str, Any]]) -> None:
        for event in events:
            if event is DONE:
                self._tally.closed |= self._events > 0
            else:
                self._events += 1
                read_event(self._dialect, self._tally, event)

    def _reported_problem(self) -> str | None:
        tally = self._tally
        if not 200 <= self._http_status < 300:
            detail = tally.error or " ".join(self._head.decode("utf-8", "replace").split())
            return f"HTTP {self._http_status}: {detail}" if detail else f"HTTP {self._http_status}"
        if tally.finish_reason in _ABORTED:
            return tally.error or f"the server gave up on the answer ({tally.finish_reason})"
        return tally.error

    def _unfinished(self) -> str:
        if self._framer.overflowed:
            return f"the reply has a part of over {MAX_EVENT_BYTES // 2**20} MiB, which is too large to read"
        if self._tally.outputs:
            return "the reply ended without a finish reason: the model crashed, or was stopped for repeating itself"
        return "the reply holds no answer that outlen can read"

    def _streamed(self) -> bool:
        return self._framer.events or self._events > 1 or (self._dialect == "ollama" and not self._tally.closed)

    def _count(self, finished: bool) -> tuple[int | None, str | None]:
        tally = self._tally
        if tally.output_tokens is not None:
            return tally.output_tokens, tally.count_source
        if not (self._streamed() and tally.outputs):
            return None, None
        # A chunk is usually one token, and never less. Servers that batch tokens show it in the chunks' size.
        by_size = tally.output_chars // _CHARS_PER_TOKEN
        return by_size if finished and by_size > 2 * tally.outputs else tally.outputs, "estimate"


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
    if reply.cached_tokens is not None:
        fields["extra"] = {**(fields.get("extra") or {}), "cached_tokens": reply.cached_tokens}
    # A cap that the server did not apply says nothing about the answer.
    if cap and reason != "length" and reply.count_source != "estimate" and (reply.output_tokens or 0) > cap:
        asked["max_tokens"] = None
    if reply.model and llm_key(reply.model) != llm_key(asked["model"] or ""):
        asked["model_asked"] = asked["model"] or ""
    if reply.thinking or asked["thinking"]:
        asked["thinking_asked"] = {True: "on", False: "off", None: "default"}[asked["thinking"]]
    values = {
        **asked,
        "id": uuid.uuid4().hex,
        "kind": kind_of(asked["prompt"], asked["system"]),
        "model": reply.model or asked["model"],
        "thinking": reply.thinking or asked["thinking"],
        "status": reply.status,
        "error": reply.error or ("several answers share one count, so it is left out" if reply.several else None),
        "finish_reason": reason,
        "output_tokens": reply.output_tokens,
        "count_source": reply.count_source,
        "prompt_tokens": reply.prompt_tokens,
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
