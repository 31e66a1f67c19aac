"""One generation request on its way through the proxy."""

import time
from dataclasses import dataclass, field
from typing import Any

from outlen.backends.replies import Reply, ReplyParser
from outlen.request.protocols import Protocol, is_streamed
from outlen.scheduling.rates import Timing
from outlen.traces.record import now


@dataclass(eq=False)
class Call:
    """Moments are on the `time.monotonic` clock."""

    protocol: Protocol
    request: dict[str, Any] | None  # None when the body is not a JSON object; the backend will say what is wrong
    size: int = 0
    chat_id: str | None = None
    secrets: tuple[str, ...] = field(default=(), repr=False)  # a backend may repeat the client's key in an error

    arrival: str = field(default_factory=now)
    arrived: float = field(default_factory=time.monotonic)
    sent: float | None = None  # of the last attempt
    first_output: float | None = None
    heard: float | None = None  # the latest bytes of the reply
    ended: float | None = None
    queued_s: float | None = None  # in our own queue

    http_status: int | None = None
    reply: Reply = field(default_factory=lambda: Reply("cancelled"))
    notes: dict[str, Any] = field(default_factory=dict)  # further fields for its trace
    _parser: ReplyParser | None = None

    def answered(self, http_status: int) -> None:
        self.http_status, self._parser = http_status, ReplyParser(self.protocol, http_status)

    def feed(self, chunk: bytes) -> None:
        self.heard = time.monotonic()
        if self._parser and self._parser.feed(chunk) and self.first_output is None:
            self.first_output = self.heard

    def finish(self, *, cancelled: bool = False, error: str | None = None) -> None:
        """The first word on how it ended stands."""
        if self.ended is None:
            self.ended = time.monotonic()
            parser, self._parser = self._parser or ReplyParser(self.protocol), None
            self.reply = parser.finish(cancelled=cancelled, error=error)

    def timing(self, context_tokens: float) -> Timing | None:
        """None unless it ended with a whole answer. `context_tokens` stands in for a count that the server left out."""
        reply = self.reply
        if reply.status != "ok" or not reply.output_tokens or self.sent is None or self.ended is None:
            return None
        # A tool call can come in one piece at the end, which says nothing of when the prefill ended.
        streamed = is_streamed(self.protocol, self.request or {}) and reply.finish_reason != "tool_calls"
        first = self.first_output - self.sent if streamed and self.first_output is not None else None
        parts = ((ms or 0) / 1000 for ms in (reply.prefill_ms, reply.generation_ms, reply.load_ms))
        return Timing(reply.prompt_tokens or context_tokens, reply.output_tokens, self.ended - self.sent, first, *parts)
