"""Moving bytes between a client and a backend, as they come.

The one change is to OpenAI-style streams, which are asked for their token count without the client seeing it.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable
from typing import Any

import aiohttp
import msgspec
from aiohttp import web
from multidict import CIMultiDict, CIMultiDictProxy

from outlen.common.jsontext import MAX_RECORD
from outlen.proxy.backends.replicas import Replica

MAX_REQUEST_BYTES = MAX_RECORD
_HOP_BY_HOP = frozenset(
    ("connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "proxy-connection", "te", "trailer")
) | {"transfer-encoding", "upgrade", "host", "expect"}

_HAS_CHOICE = re.compile(rb'"choices"\s*:\s*\[\s*\{')
_LONGEST_USAGE_LINE = 64 * 1024
# What asking adds to every other event: null by OpenAI's protocol, and zeros on Ollama's /v1/completions. Quotes are
# escaped inside a JSON string, so no text of an answer can look like one of these.
_COMPACT = (b',"usage":null', b',"usage":{"prompt_tokens":0,"completion_tokens":0,"total_tokens":0}')
_PLACEHOLDERS = (*_COMPACT, *(text.replace(b",", b", ").replace(b":", b": ") for text in _COMPACT))
_STARTS = frozenset(text[:end] for text in _PLACEHOLDERS for end in range(1, len(text)))
_LONGEST_START = max(map(len, _STARTS))

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]
"""Answers one of the proxy's own routes. It may read the body, and may raise `Refusal`."""


class Refusal(Exception):
    """An answer from the proxy itself. A message that gives details of the deployment has a `public` one beside it."""

    def __init__(
        self, status: int, code: str, message: str, retry_after_s: int | None = None, *, public: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.retry_after_s = status, code, retry_after_s
        self._public = public or message

    def response(self, path: str, *, details: bool) -> web.Response:
        """The error in the shape that the route's own clients know how to show."""
        message = str(self) if details else self._public
        detail = {"message": message, "type": self.code, "code": self.code}
        body = {"error": message} if path.startswith("/api/") else {"type": "error", "error": detail}
        headers = None if self.retry_after_s is None else {"Retry-After": str(self.retry_after_s)}
        return web.json_response(body, status=self.status, headers=headers)


def _end_to_end(headers: CIMultiDictProxy[str]) -> CIMultiDict[str]:
    """The headers that are not about one connection. Origin stays whatever is said, as the backend must judge it."""
    kept = headers.copy()
    for name in (*_HOP_BY_HOP, *headers.get("Connection", "").lower().replace(",", " ").split()):
        if name in kept and name not in ("origin", "content-length"):
            del kept[name]
    return kept


def headers_for(request: web.BaseRequest, replica: Replica) -> CIMultiDict[str]:
    """A client's headers, as they go to a replica."""
    headers = _end_to_end(request.headers)
    if replica.login and replica.shares_login:
        headers.setdefault("Authorization", replica.login)
    return headers


def invite_body(request: web.BaseRequest) -> None:
    """Send "100 Continue" if the client expects it. curl waits for that before it sends a large body."""
    if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")


async def next_chunk(upstream: aiohttp.ClientResponse) -> bytes:
    """The next chunk of a reply, or b"" at its end. It keeps the backend's boundaries, which some clients rely on."""
    try:
        # Not iter_chunks(): replies with no body share one reader, whose iterator ends only once in a process.
        while not upstream.content.at_eof():
            if chunk := (await upstream.content.readchunk())[0]:
                return chunk
    except BaseException:
        upstream.close()
        raise
    return b""


async def relay(
    request: web.BaseRequest,
    upstream: aiohttp.ClientResponse,
    *,
    first: bytes = b"",
    watch: Callable[[bytes], None] | None = None,
    hide_usage: bool = False,
) -> tuple[web.StreamResponse, bool]:
    """Send the reply on, starting with the part of it already read, and say whether the backend's side broke.

    A client that leaves cancels this, or makes it raise ConnectionError. The caller then closes `upstream`.
    """
    response = web.StreamResponse(status=upstream.status, reason=upstream.reason, headers=_end_to_end(upstream.headers))
    plain_events = upstream.content_type == "text/event-stream" and "Content-Encoding" not in upstream.headers
    hider = UsageHider() if hide_usage and plain_events else None
    if hider:
        response.headers.popall("Content-Length", None)
    await response.prepare(request)
    broken = False
    while True:
        try:
            chunk, first = first or await next_chunk(upstream), b""
        except (aiohttp.ClientError, OSError):
            chunk, broken = b"", True
        if not chunk:
            break
        try:
            wanted = hider.feed(chunk) if hider else chunk
            if wanted:
                await response.write(wanted)
        finally:
            if watch:  # afterwards, so that parsing does not delay the chunk
                watch(chunk)
    if hider and (rest := hider.close()):
        await response.write(rest)
    if broken and request.transport:
        request.transport.close()  # a clean end would pass half an answer off as a whole one
    return response, broken


async def relay_websocket(
    request: web.BaseRequest, session: aiohttp.ClientSession, replica: Replica, raw_path: str
) -> web.StreamResponse:
    """Open a WebSocket to the replica, and pass messages both ways until one side closes."""
    headers = headers_for(request, replica)
    offered = [name.strip() for name in headers.get("Sec-WebSocket-Protocol", "").split(",") if name.strip()]
    for name in ("Key", "Version", "Extensions", "Protocol"):
        headers.popall(f"Sec-WebSocket-{name}", None)
    try:
        backend = await session.ws_connect(
            replica.target(raw_path), headers=headers, protocols=offered, max_msg_size=MAX_REQUEST_BYTES
        )
    except aiohttp.WSServerHandshakeError as refused:
        status = refused.status if refused.status >= 400 else 502
        raise Refusal(status, "backend_refused", "The backend refused the WebSocket. Check its path and key.") from None
    async with backend:
        client = web.WebSocketResponse(
            protocols=[backend.protocol] if backend.protocol else [], max_msg_size=MAX_REQUEST_BYTES
        )
        await client.prepare(request)
        await asyncio.gather(_pump(client, backend), _pump(backend, client), return_exceptions=True)
    return client


_Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


async def _pump(source: _Socket, sink: _Socket) -> None:
    try:
        async for message in source:
            if message.type is aiohttp.WSMsgType.TEXT:
                await sink.send_str(message.data)
            elif message.type is aiohttp.WSMsgType.BINARY:
                await sink.send_bytes(message.data)
    finally:
        code = source.close_code
        await sink.close(code=code if code and code not in (1005, 1006) else aiohttp.WSCloseCode.GOING_AWAY)


def with_usage(raw: bytes) -> bytes | None:
    """A stream's body with `include_usage` on and every other value as it was written, or None to leave it alone."""
    try:
        fields = msgspec.json.decode(raw, type=dict[str, msgspec.Raw])
        name = next((name for name in fields if name.lower() == "stream_options"), "stream_options")
        options = msgspec.json.decode(fields.get(name, b"null"), type=dict[str, Any] | None) or {}
        if options.get("include_usage"):
            return None
        return msgspec.json.encode({**fields, name: {**options, "include_usage": True}})
    except (msgspec.MsgspecError, UnicodeError):
        return None


def _is_usage(line: bytes) -> bool:
    if not line.startswith(b"data:") or b'"usage"' not in line:
        return False
    try:
        event = msgspec.json.decode(line[5:])
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return False
    return isinstance(event, dict) and bool(event.get("usage")) and not event.get("choices") and "error" not in event


class UsageHider:
    """Takes out of a stream what `include_usage` put in: the `choices: []` event, and the others' empty `usage`.

    Only bytes that could still turn out to be one of those are ever held back, and never those of a whole line.
    """

    def __init__(self) -> None:
        self._held = b""  # the start of a line
        self._tail = b""  # the start of a placeholder
        self._passing = False  # in the middle of a line that is known to be wanted
        self._dropped = False  # the blank line that ends the hidden event is still to come

    def feed(self, chunk: bytes) -> bytes:
        """Take a chunk of the stream, and return what the client should get now."""
        *lines, rest = (self._held + chunk).split(b"\n")
        kept = []
        for line in lines:
            hide = not self._passing and _is_usage(line)
            if not hide and not (self._dropped and not line.strip()):
                kept.append(line + b"\n")
            self._passing, self._dropped = False, hide
        self._held = rest
        if rest and (self._passing or self._wanted(rest)):
            kept.append(rest)
            self._held, self._passing, self._dropped = b"", True, False
        return self._without_placeholders(b"".join(kept))

    def close(self) -> bytes:
        """Return what is still held back, at the end of the stream."""
        return self._without_placeholders(b"" if _is_usage(self._held) else self._held) + self._tail

    def _without_placeholders(self, data: bytes) -> bytes:
        data = self._tail + data
        for placeholder in _PLACEHOLDERS:
            data = data.replace(placeholder, b"")
        places = () if data.endswith(b"\n") else range(max(0, len(data) - _LONGEST_START), len(data))
        end = next((place for place in places if data[place:] in _STARTS), len(data))
        self._tail = data[end:]
        return data[:end]

    def _wanted(self, start: bytes) -> bool:
        if self._dropped and start == b"\r":
            return False
        return not b"data:".startswith(start[:5]) or len(start) > _LONGEST_USAGE_LINE or bool(_HAS_CHOICE.search(start))
