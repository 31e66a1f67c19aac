"""One generation request on its way through the proxy."""

import re
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from outlen.common.times import now
from outlen.protocols.replies.parser import Reply, ReplyParser
from outlen.protocols.requests.llm_names import served_name
from outlen.protocols.requests.routes import Protocol, Server, fold_keys
from outlen.protocols.requests.shape import EMPTY, Request, Shape, Turn
from outlen.protocols.values import as_dict
from outlen.scheduling.cost import AnswerTiming, Prefix, prefix_of

KEY_HEADERS = ("Authorization", "X-Api-Key", "Api-Key", "X-Goog-Api-Key")
CREDENTIALS = (*KEY_HEADERS, "Cookie")
_SHORTEST_SECRET = 8
_LAST_TURNS = 16
# Ollama loads an LLM anew when one of these changes.
_LOAD_OPTIONS = ("num_ctx", "num_batch", "num_gpu", "main_gpu", "use_mmap", "num_thread")
# A coding agent opens its system prompt with a line that changes in each request. llama-server's cache ignores it.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:(?: ?\w+=[^;\s]*;)*")
# llama-swap reports a load as reasoning, in events that lack the id, index and model of an LLM's own.
_LOAD_NOTICE = re.compile(rb'data: \{"choices": ?\[\{"delta": ?\{"reasoning_content": ?"(?:[^"\\]|\\.)*"\}\}\]\}')


@dataclass(eq=False)
class Call:
    """A request, its progress and its reply. Moments are on the `time.monotonic` clock.

    Hundreds may wait, so it holds the body's bytes and a few facts, and never the parsed body.
    """

    protocol: Protocol
    body: bytes = field(default=b"", repr=False)  # as the client sent it
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    query: Mapping[str, str] = field(default_factory=dict, repr=False)
    servers: Collection[Server | None] = ()  # the kinds of backend that it may go to, which read a body differently
    peer: str | None = None  # the client's address
    path_fields: Mapping[str, Any] = field(default_factory=dict)  # what the path says in place of the body

    readable: bool = True  # False when no question is found in the body; the backend will say if that is wrong
    shape: Shape = EMPTY  # its cap is the one that the backend obeys
    turns: tuple[Turn, ...] = field(default=(), repr=False)  # the last few, whose words the learner reads
    streamed: bool = False
    context_tokens: float = 0.0  # an estimate
    prefix: Prefix = ()
    opening: int = 0  # a hash of its conversation's first message
    load_options: tuple[tuple[str, float], ...] = ()
    user: str | None = None
    previous_response_id: str | None = None

    pinned: str | None = None  # the URL of the replica that holds the response which it continues
    failed_on: set[str] = field(default_factory=set)  # the URLs of those on which it has failed

    arrival: str = field(default_factory=now)
    arrived: float = field(default_factory=time.monotonic)
    sent: float | None = None  # of the last attempt
    first_output: float | None = None
    heard: float | None = None  # the latest bytes of the reply
    ended: float | None = None
    queued_s: float | None = None  # in our own queue
    behind_s: float = 0.0  # from being sent until the last earlier call on its replica ended

    load_notices: bool = False  # whether its replica may open a stream with them
    http_status: int | None = None
    reply: Reply = field(default_factory=lambda: Reply("cancelled"))
    trace_fields: dict[str, Any] = field(default_factory=dict)  # the queue's own fields of `Trace`
    _parser: ReplyParser | None = None

    @property
    def llm(self) -> str:
        return served_name(self.shape.llm)

    @property
    def encoding(self) -> str:
        return self.headers.get("Content-Encoding", "").strip().lower()

    @property
    def secrets(self) -> tuple[str, ...]:
        """Whatever in its headers and query may be a key, which a backend may repeat in an error."""
        values = [self.headers[name].rpartition(" ")[2] for name in CREDENTIALS if name in self.headers]
        return tuple(value for value in (*values, *self.query.values()) if len(value) >= _SHORTEST_SECRET)

    @property
    def size(self) -> int:
        """Roughly the bytes that it holds."""
        return len(self.body) + len(self.shape.prompt) + len(self.shape.system or "")

    @property
    def stored_id(self) -> str | None:
        """The id by which a later request can continue the reply, if its protocol has that. The first event tells."""
        if self.protocol.dialect not in ("responses", "lmstudio"):
            return None
        return self._parser.id if self._parser else self.reply.id

    def note_request(self, request: Request, body: Mapping[str, Any]) -> None:
        """Keep what the queue needs to know of the request beyond its shape."""
        self.turns = request.turns[-_LAST_TURNS:]
        self.opening = hash(request.turns[0].text) if request.turns else 0
        if set(self.servers) == {"llama.cpp"}:
            request = msgspec.structs.replace(request, system=_BILLING_LINE.sub("", request.system))
        self.prefix = prefix_of(request)
        if self.protocol.dialect == "ollama":
            options = fold_keys(as_dict(body.get("options")))
            self.load_options = tuple(
                (name, options[name]) for name in _LOAD_OPTIONS if isinstance(options.get(name), int | float)
            )

    def forget_text(self) -> None:
        """Drop the parsed text. Once it has been predicted from, it is only a second copy of the body."""
        self.turns = ()
        self.shape = msgspec.structs.replace(self.shape, prompt="", system=None)

    def answered(self, http_status: int) -> None:
        """Begin reading a reply with this status."""
        self.http_status, self._parser = http_status, ReplyParser(self.protocol, http_status)

    def feed(self, chunk: bytes) -> bool:
        """Read a chunk of the reply, and return whether it brought the first output."""
        self.heard = time.monotonic()
        if self.load_notices and self.first_output is None:
            chunk = _LOAD_NOTICE.sub(b"", chunk)
        if self._parser and self._parser.feed(chunk) and self.first_output is None:
            self.first_output = self.heard
            return True
        return False

    def finish(self, *, cancelled: bool = False, error: str | None = None) -> None:
        """Settle how it ended. Later calls change nothing."""
        if self.ended is None:
            self.ended = time.monotonic()
            parser, self._parser = self._parser or ReplyParser(self.protocol), None
            self.reply = parser.finish(cancelled=cancelled, error=error)

    def timing(self, context_tokens: float) -> AnswerTiming | None:
        """What a whole answer took, or None without one. `context_tokens` stands in for a missing count."""
        reply = self.reply
        if reply.status != "ok" or not reply.output_tokens or self.sent is None or self.ended is None:
            return None
        # A tool call can come in one piece at the end, which says nothing of when the prefill ended.
        streamed = self.streamed and reply.finish_reason != "tool_calls"
        return AnswerTiming(
            reply.prompt_tokens or context_tokens,
            reply.output_tokens,
            total_s=self.ended - self.sent,
            first_output_s=self.first_output - self.sent if streamed and self.first_output is not None else None,
            prefill_s=(reply.prefill_ms or 0) / 1000,
            output_s=(reply.generation_ms or 0) / 1000,
            load_s=(reply.load_ms or 0) / 1000,
            cached_tokens=reply.cached_tokens,
        )
