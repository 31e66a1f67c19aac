"""A backend's address and credentials, and sending it one timed request."""

import asyncio
import base64
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import unquote, urlsplit

import aiohttp

import outlen
from outlen.common.jsontext import loads
from outlen.common.times import now
from outlen.errors import UsageError
from outlen.protocols.replies.parser import Reply, ReplyParser
from outlen.protocols.requests.routes import Protocol
from outlen.protocols.values import as_dict

CONNECT_TIMEOUT_S = 10
USER_AGENT = f"outlen/{outlen.__version__}"
_PROBE_BYTES = 8 * 2**20
_OPENAI = ("https", "api.openai.com")


@dataclass(frozen=True)
class Address:
    """Where a backend is, and the Authorization header to send it."""

    url: str  # without credentials or a final slash, so safe to print
    authorization: str | None = field(default=None, repr=False)

    @property
    def is_openai(self) -> bool:
        return urlsplit(self.url)[:2] == _OPENAI

    def scrub(self, text: str) -> str:
        """Take the key out of a text. Some servers repeat it in their error messages."""
        return text.replace(self.authorization.partition(" ")[2], "[key]") if self.authorization else text


def parse_address(text: str) -> Address:
    """Read a --backend, even a bare host:port or a whole route's address, and find its credentials.

    Raises UsageError if the address or the API key is malformed.
    """
    text = text.strip()
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
        valid = parts.scheme in ("http", "https") and parts.port != 0 and (parts.hostname or "").encode("idna")
    except ValueError:
        valid = False
    if not valid or parts.query or " " in text:
        raise UsageError(
            "--backend is not an http(s) address without a query. Give one such as http://localhost:11434."
        )
    path = parts.path.rstrip("/")
    for route in ("/chat/completions", "/completions", "/completion", "/api/chat", "/api/generate"):
        path = path.removesuffix(route)
    host = parts.netloc.rpartition("@")[2]
    url = f"{parts.scheme}://{host}{path}"
    if parts.username is not None:
        pair = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
        return Address(url, f"Basic {base64.b64encode(pair.encode()).decode()}")
    key = _api_key(is_openai=(parts.scheme, host) == _OPENAI)
    return Address(url, f"Bearer {key}" if key else None)


def _api_key(is_openai: bool) -> str:
    key = os.environ.get("OUTLEN_API_KEY", "").strip()
    # Many shells have OPENAI_API_KEY set for other tools. No other host may ever see it.
    if not key and is_openai:
        key = os.environ.get("OPENAI_API_KEY", "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UsageError("The API key holds a line break or a non-ASCII character. Set OUTLEN_API_KEY again.")
    return key


@dataclass
class SendAttempt:
    """One request's history, on the `time.perf_counter` clock. It stays true if the task that fills it is cancelled."""

    time: str = field(default_factory=now)
    sent: float = field(default_factory=lambda: time.perf_counter())
    first_output: float | None = None
    ended: float | None = None
    http_status: int | None = None
    retry_after_s: float | None = None
    timed_out: bool = False
    unreachable: bool = False  # the connection failed or broke
    reused: bool = False  # it went over a kept-alive connection
    reply: Reply = field(default_factory=lambda: Reply("cancelled"))

    @property
    def latency_ms(self) -> float | None:
        return None if self.ended is None else (self.ended - self.sent) * 1000

    @property
    def ttft_ms(self) -> float | None:
        return None if self.first_output is None else (self.first_output - self.sent) * 1000


def open_session(address: Address) -> aiohttp.ClientSession:
    """An HTTP session that sends the credentials, keeps no cookies and notes when a connection is reused."""

    async def on_reuse(_session: object, context: Any, _event: object) -> None:
        if context.trace_request_ctx:
            context.trace_request_ctx["attempt"].reused = True

    tracing = aiohttp.TraceConfig()
    tracing.on_connection_reuseconn.append(on_reuse)
    headers = {"User-Agent": USER_AGENT, "Accept-Encoding": "identity"}
    if address.authorization:
        headers["Authorization"] = address.authorization
    return aiohttp.ClientSession(
        headers=headers,
        connector=aiohttp.TCPConnector(limit=0),
        # No read time-out: a stream's headers come only with its first token, after any queue and model load.
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_TIMEOUT_S),
        cookie_jar=aiohttp.DummyCookieJar(),
        trace_configs=[tracing],
    )


async def send(
    session: aiohttp.ClientSession,
    url: str,
    protocol: Protocol,
    request: Mapping[str, Any],
    timeout_s: float,
    attempt: SendAttempt | None = None,
) -> SendAttempt:
    """Send one request, and time its reply. A failure is described in the result, not raised.

    Pass an `attempt` to fill if it is still wanted after this task is cancelled.
    """
    attempt = attempt or SendAttempt()
    parser, error, cancelled = ReplyParser(protocol), None, True
    try:
        async with asyncio.timeout(timeout_s), await _post(session, url, request, attempt) as response:
            attempt.http_status = response.status
            attempt.retry_after_s = retry_after(response.headers.get("Retry-After"))
            parser = ReplyParser(protocol, response.status)
            async for chunk in response.content.iter_any():
                if parser.feed(chunk) and attempt.first_output is None:
                    attempt.first_output = time.perf_counter()
        cancelled = False
    except aiohttp.ClientError as failure:
        attempt.unreachable, cancelled, error = True, False, describe_failure(failure)
    except TimeoutError:
        # An answer that had begun is at least as long as what came.
        attempt.timed_out, cancelled = True, attempt.first_output is not None
        error = f"no answer within {timeout_s:g} s"
    finally:
        attempt.ended = time.perf_counter()
        attempt.reply = parser.finish(cancelled=cancelled, error=error)
    return attempt


async def _post(
    session: aiohttp.ClientSession, url: str, request: Mapping[str, Any], attempt: SendAttempt
) -> aiohttp.ClientResponse:
    while True:
        attempt.reused = False
        try:
            return await session.post(url, json=request, allow_redirects=False, trace_request_ctx={"attempt": attempt})
        except aiohttp.ClientConnectionError:
            # llama-server promises keep-alive, then closes the connection after a stream. That is no failure.
            if not attempt.reused:
                raise


async def read_some(response: aiohttp.ClientResponse) -> bytes:
    """Read a body up to a limit, so that whatever is at that address cannot fill the memory."""
    body = bytearray()
    while len(body) < _PROBE_BYTES and (chunk := await response.content.readany()):
        body += chunk
    return bytes(body)


def json_object(status: int, body: bytes) -> dict[str, Any]:
    """The JSON object in the body of a successful reply, or else an empty one."""
    try:
        return as_dict(loads(body)) if status == 200 else {}
    except ValueError:
        return {}


def describe_failure(failure: Exception) -> str:
    """Why a connection failed, in words that fit after a colon."""
    if isinstance(failure, aiohttp.ClientSSLError):
        return f"the TLS handshake failed ({failure.os_error})"
    if isinstance(failure, aiohttp.ClientConnectorError):
        refused = isinstance(failure.os_error, ConnectionRefusedError)
        return "the connection was refused" if refused else f"could not connect ({failure.strerror})"
    if isinstance(failure, TimeoutError):
        return "the connection timed out"
    if isinstance(failure, aiohttp.ClientResponseError):
        return "the reply is not HTTP"
    return "the connection broke"


def retry_after(header: str | None) -> float | None:
    """The wait that a Retry-After header asks for, given in seconds or as a date."""
    if not header:
        return None
    try:
        return max(0.0, float(header))
    except ValueError:
        try:
            return max(0.0, (parsedate_to_datetime(header) - datetime.now(UTC)).total_seconds())
        except (ValueError, TypeError):
            return None
