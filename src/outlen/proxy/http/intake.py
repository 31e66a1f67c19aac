"""From a client's request to a `Call`, with limits on its unpacked size and on what it holds."""

import asyncio
import gzip
import io
import sys
import zlib
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from aiohttp import web

from outlen.common.jsontext import TooDeep, TooManyValues, dumps, loads_request
from outlen.protocols.requests.routes import (
    Protocol,
    Server,
    fields_in_path,
    fold_keys,
    generates,
    has_question,
    is_streamed,
    read_request,
)
from outlen.protocols.requests.shape import shape_of
from outlen.proxy.call import Call
from outlen.proxy.http.relay import MAX_REQUEST_BYTES, Refusal, invite_body
from outlen.scheduling.cost import estimate_tokens

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

UPLOAD_IDLE_S = 30.0
_STOPPING_IDLE_S = 2.0
_SMALL_BYTES = 64 * 1024
_MAX_NAME = 256
_PARSED_AT_ONCE = 256 * 1024  # bytes
_PARSER = ThreadPoolExecutor(1, "outlen-parser")  # one, so that only one large body is unpacked at a time

T = TypeVar("T")


class Uploads:
    """The request bodies that are on their way in."""

    def __init__(self, check_room: Callable[[int], None] = lambda size: None) -> None:
        self._check_room = check_room
        self._idle_s = UPLOAD_IDLE_S
        self._waits: set[asyncio.Timeout] = set()
        self._held = 0  # bytes

    def hurry(self) -> None:
        """Shorten the time that an upload may stand still, so that it cannot hold up a shutdown."""
        self._idle_s = _STOPPING_IDLE_S
        for wait in self._waits:
            if not wait.expired():
                wait.reschedule(asyncio.get_running_loop().time() + self._idle_s)

    async def chunks(self, request: web.BaseRequest) -> AsyncIterator[bytes]:
        """A request's body as it comes. Raises `Refusal` if it stands still."""
        while not request.content.at_eof():
            wait = asyncio.timeout(self._idle_s)
            try:
                async with wait:
                    self._waits.add(wait)
                    chunk = await request.content.readany()
            except TimeoutError:
                raise Refusal(408, "request_timeout", "The rest of the request did not come. Send it again.") from None
            finally:
                self._waits.discard(wait)
            yield chunk

    async def read(self, request: web.BaseRequest) -> bytes:
        """The whole body. Large ones count against the queue's limit while they come in, or a burst would pass it."""
        declared, body = request.content_length or 0, io.BytesIO()
        if request.content.is_eof() and 0 < declared <= _SMALL_BYTES:  # it came with the headers
            return request.content.read_nowait()
        self._check(declared, 0)
        invite_body(request)
        try:
            async for chunk in self.chunks(request):
                self._held += body.write(chunk)
                self._check(max(declared, body.tell()), body.tell())
        finally:
            self._held -= body.tell()
        return body.getvalue()

    async def parse(self, work: Callable[[], T], body: bytes, headers: Mapping[str, str]) -> T:
        """Do `work` on a body, which goes on counting against the queue's limit while it waits for its turn."""
        self._held += len(body)
        try:
            return await off_loop_if_large(work, body, headers)
        finally:
            self._held -= len(body)

    def _check(self, size: int, received: int) -> None:
        if size > MAX_REQUEST_BYTES:
            raise _too_large()
        if size > _SMALL_BYTES:
            self._check_room(self._held + size - received)


def _too_large() -> Refusal:
    limit = MAX_REQUEST_BYTES // 2**20
    return Refusal(413, "request_too_large", f"outlen takes generation requests of up to {limit} MiB. Send less.")


async def off_loop_if_large(work: Callable[[], T], body: bytes, headers: Mapping[str, str]) -> T:
    """Do `work` on a body: in a thread if it is large or compressed, so that other streams go on."""
    if len(body) <= _PARSED_AT_ONCE and "Content-Encoding" not in headers:
        return work()
    return await asyncio.get_running_loop().run_in_executor(_PARSER, work)


def decompress(body: bytes, encoding: str) -> bytes:
    """Unpack a body. What cannot be unpacked comes back as it is, for the backend to judge."""
    try:
        if encoding in ("gzip", "x-gzip"):
            body = gzip.GzipFile(fileobj=io.BytesIO(body)).read(MAX_REQUEST_BYTES + 1)
        elif encoding == "zstd":
            body = zstd.ZstdFile(io.BytesIO(body)).read(MAX_REQUEST_BYTES + 1)
        elif encoding == "deflate":
            body = zlib.decompressobj().decompress(body, MAX_REQUEST_BYTES + 1)
    except (OSError, EOFError, zlib.error, zstd.ZstdError):
        return body
    if len(body) > MAX_REQUEST_BYTES:
        raise _too_large()
    return body


def parse_json(body: bytes) -> Any:
    """Parse a body. Raises `Refusal` for one that is past a limit, and `ValueError` for one that is not JSON."""
    try:
        return loads_request(body)
    except TooDeep as error:
        raise Refusal(
            400, "request_too_deep", f"The request is {error}, outlen's limit. Nest it less deeply."
        ) from None
    except TooManyValues as error:
        raise Refusal(413, "request_too_large", f"The request holds {error}, outlen's limit. Send less.") from None


def decode(call: Call) -> dict[str, Any] | None:
    """A call's parsed body, or None if that is not a JSON object."""
    try:
        body = parse_json(decompress(call.body, call.encoding))
    except ValueError:
        return None
    return fold_keys(body) | dict(call.path_fields) if isinstance(body, dict) else None


def make_call(
    request: web.BaseRequest, protocol: Protocol, raw: bytes, servers: Collection[Server | None]
) -> Call | None:
    """Read a request into a `Call`, or return None if it turns out to generate nothing."""
    call = Call(protocol, raw, request.headers, request.query, servers, path_fields=fields_in_path(request.path))
    body = decode(call)
    if body is None:
        call.readable = False
        return call
    if not generates(protocol, body):
        return None
    asked = read_request(protocol, body, servers)
    call.readable = has_question(protocol, body, asked)
    call.shape, call.streamed = shape_of(asked), is_streamed(protocol, body)
    call.note_request(asked, body)
    # The definitions of tools are part of the context, and often most of it.
    characters = (call.shape.context_chars or 0) + (len(dumps(asked.tools)) if asked.tools else 0)
    call.context_tokens = estimate_tokens(characters)
    if isinstance(tokens := body.get("context") or body.get("input_ids"), list):  # on Ollama's and SGLang's /generate
        call.context_tokens += len(tokens)
    metadata = body.get("metadata")
    call.user = _name(body, "user") or _name(body, "safety_identifier") or _name(metadata, "user_id")
    call.previous_response_id = _name(body, "previous_response_id")
    return call


def _name(fields: object, key: str) -> str | None:
    value = fields.get(key) if isinstance(fields, Mapping) else None
    if value and isinstance(value, str):
        return value[:_MAX_NAME]
    return None
