"""Talking to one backend: warming it up, trying again when that can help, and stopping when nothing will."""

import asyncio
import random
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any

import aiohttp

from outlen.errors import OutlenError
from outlen.protocols.client.discover import Backend, discover, refusal, unreachable
from outlen.protocols.client.sending import Address, SendAttempt, open_session, send
from outlen.protocols.client.writing import Chat
from outlen.protocols.requests.shape import Request, Turn

FIRST_WAIT_S = 0.5
LONGEST_WAIT_S = 300
_BUSY = frozenset({408, 429, 500, 502, 503, 504, 529})
_NO_ROUTE = (404, 405, 501)
_HELLO = Chat(Request((Turn("user", "Hello"),), max_tokens=8))

Notify = Callable[[str], None]


@dataclass
class Connection:
    """An open session with a backend. `notify` gets messages for the user."""

    session: aiohttp.ClientSession
    backend: Backend
    timeout_s: float
    retries: int
    notify: Notify

    async def send(self, body: Mapping[str, Any], attempt: SendAttempt | None = None) -> SendAttempt:
        """Send a request once."""
        return await send(self.session, self.backend.chat_url, self.backend.protocol, body, self.timeout_s, attempt)

    async def send_with_retries(self, body: Mapping[str, Any]) -> SendAttempt:
        """Send a request, and again while the server is busy. Returns the last attempt, timed without our waits."""
        for number in range(self.retries + 1):
            attempt = await self.send(body)
            is_busy = attempt.reply.status == "error" and (attempt.unreachable or attempt.http_status in _BUSY)
            asked_s = attempt.retry_after_s or 0
            if not is_busy or number == self.retries or asked_s > LONGEST_WAIT_S:
                break
            wait_s = max(asked_s, min(30, FIRST_WAIT_S * 2**number) * random.uniform(1, 1.25))
            self.notify(
                self.backend.address.scrub(f"A request failed ({attempt.reply.error}). Trying again in {wait_s:.1f} s.")
            )
            await asyncio.sleep(wait_s)
        return attempt

    def check_fatal(self, attempt: SendAttempt) -> None:
        """Raise OutlenError if the next request would fail in the same way."""
        if attempt.reply.status != "error":
            return
        backend, address = self.backend, self.backend.address
        status, error = attempt.http_status, attempt.reply.error
        message = refusal(address, status)
        if attempt.unreachable and status is None:
            message = unreachable(address, error)
        elif status == 404:
            advice = backend.model_advice()
            message = f"{backend.chat_url} does not serve the model {backend.model!r} ({error}). {advice}"
        elif status in _BUSY and (attempt.retry_after_s or 0) > LONGEST_WAIT_S:
            message = f"{address.url} asks for a wait of {attempt.retry_after_s:.0f} s ({error}). Try again after that."
        if message:
            raise OutlenError(address.scrub(message))

    async def warm_up(self) -> None:
        """Load the LLM, so that no measured request pays for that, and prove that it is the one that answers.

        `backend` changes to the route that exists, and to leave out any request field that was refused.
        Raises OutlenError if the backend cannot be used.
        """
        self.notify(f"Warming up {self.backend.describe()}.")
        while True:
            attempt = await self.send_with_retries(self.backend.chat_request(_HELLO))
            adapted = await self._adapted_backend(attempt)
            if adapted == self.backend:
                break
            self.backend = adapted
        self.check_fatal(attempt)
        self._check_warm_up(attempt)

    async def _adapted_backend(self, attempt: SendAttempt) -> Backend:
        """The backend, changed to get round whatever made this attempt fail, if anything can."""
        backend, error = self.backend, attempt.reply.error or ""
        other = backend.fallback
        if other and attempt.http_status in _NO_ROUTE:
            tried = await send(self.session, other.chat_url, other.protocol, other.chat_request(_HELLO), self.timeout_s)
            if tried.http_status not in _NO_ROUTE:
                return other
        if attempt.http_status in (400, 422):
            if "stream_options" in error:
                backend = replace(backend, ask_usage=False)
            if "max_completion_tokens" in error:
                backend = replace(backend, cap_field="max_completion_tokens")
        return backend

    def _check_warm_up(self, attempt: SendAttempt) -> None:
        backend, reply, scrub = self.backend, attempt.reply, self.backend.address.scrub
        if reply.status != "error":
            # llama-server and LM Studio answer to any name with whatever they have loaded.
            if not backend.is_listed and reply.model in backend.listed and backend.model not in reply.model:
                raise OutlenError(
                    f"{backend.address.url} has no model {backend.model!r}, and answered with {reply.model!r}. "
                    + backend.model_advice()
                )
        elif attempt.http_status in (400, 422) and backend.is_listed:
            # Some servers have a smallest cap, or want a system prompt.
            self.notify(scrub(f"The warm-up was refused ({reply.error}). Going on without one."))
        elif attempt.timed_out:
            advice = "If it is busy or slow to load, raise --timeout."
            raise OutlenError(f"{backend.describe()} gave {reply.error}. {advice}")
        else:
            advice = "See the server's log." if backend.is_listed else backend.model_advice()
            raise OutlenError(scrub(f"{backend.describe()} failed a warm-up ({reply.error}). {advice}"))


@asynccontextmanager
async def connect(
    address: Address, model: str | None, timeout_s: float, notify: Notify, retries: int = 3
) -> AsyncIterator[Connection]:
    """Open a session, and find out what is at the address. Raises what `discover` raises."""
    async with open_session(address) as session:
        yield Connection(session, await discover(session, address, model), timeout_s, retries, notify)
