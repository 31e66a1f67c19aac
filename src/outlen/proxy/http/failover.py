"""Finding a replica that answers. Nothing has reached the client yet, so this is the one place that retries."""

import asyncio
import io
import math
import time
from dataclasses import dataclass

import aiohttp
from aiohttp import web

from outlen.protocols.client.sending import describe_failure
from outlen.proxy.backends.replicas import OUTAGE_S, UNAVAILABLE, Pool, Replica
from outlen.proxy.call import Call
from outlen.proxy.http.access import Access
from outlen.proxy.http.intake import decompress, off_loop_if_large
from outlen.proxy.http.relay import Handler, Refusal, headers_for, next_chunk, with_usage
from outlen.proxy.notices import Notices

BROKEN = (aiohttp.ClientError, TimeoutError)
NOT_SENT = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)
_UNAVAILABLE_PAUSE_S = 0.5


class Gate:
    """Decides where a call goes, and when.

    This one lets every call straight through to the one backend, for recording. `serve` puts a queue in its place.
    """

    queues = False

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.access = Access(pool)
        self.routes: dict[tuple[str, str], Handler] = {}  # the proxy's own, by method and path; GET covers HEAD

    async def run(self) -> None:
        """Work to do in the background, until cancelled."""

    def check_room(self, size: int) -> None:
        """Raise `Refusal` if a request of this many bytes would be turned away, to spare reading it."""

    async def admit(self, call: Call) -> Replica:
        """Wait for a slot. Called again after a failed attempt, to give that slot up for another."""
        return self.pool.replicas[0]

    def take_back(self, call: Call) -> bool:
        """Called when a backend has no room for it. True if it was sent without a sure slot, and should wait again."""
        return False

    def began(self, call: Call) -> None:
        """Called when the first output of its reply has come."""

    def leave(self, call: Call) -> None:
        """Called once, however the call ended."""


@dataclass(frozen=True)
class Answer:
    """A replica's reply, none of which has reached the client yet."""

    replica: Replica
    upstream: aiohttp.ClientResponse
    first: bytes = b""  # what has been read of its body
    added_usage: bool = False  # whether it holds a usage chunk that only we asked for

    @property
    def busy(self) -> bool:
        """Whether the backend is well, and only asks for fewer requests."""
        if self.upstream.status == 429:
            return True
        return self.upstream.status == 503 and any(word in self.first.lower() for word in (b"busy", b"queue"))


def unreachable(replica: Replica, why: str) -> Refusal:
    """The error for a client whose request no replica answered."""
    message = f"outlen got no answer from {replica.url}: {why}. Check that it is running."
    return Refusal(
        502, "backend_unreachable", message, public="outlen got no answer from its backend. Try again later."
    )


class _Silent(Exception):
    """The replica is alive, but this request hangs."""


class Sender:
    """Sends one call to the replicas."""

    def __init__(self, gate: Gate, notices: Notices, request: web.BaseRequest, call: Call, path: str) -> None:
        self._gate, self._pool, self._notices = gate, gate.pool, notices
        self._request, self._call, self._path = request, call, path
        self._failed: dict[Replica, str] = {}  # with the reason for each
        self._give_up_at = math.inf
        # A request may be what crashes its backend, so it is sent only once more than there are replicas.
        self._breaks_left = len(gate.pool.replicas)

    async def send(self, remote: Replica | None = None) -> Answer:
        """The first answer that is not a replica's own failure, or the last failure when nothing is left to try.

        A call for a cloud model goes to `remote`, once. It needs no slot, and its failures are not that replica's.
        """
        while True:
            replica = remote or await self._gate.admit(self._call)
            try:
                answer = await self._attempt(replica)
            except BROKEN as failure:
                if remote or not self._retry_after_break(replica, failure):
                    raise unreachable(replica, describe_failure(failure)) from None
            except _Silent:
                self._failed[replica] = "no answer"
                self._call.failed_on.add(replica.url)
                if remote or not self._pool.has_untried(self._call):
                    raise self._timed_out(replica) from None
            else:
                is_final = False
                try:
                    if is_final := remote is not None or await self._is_final(answer):
                        return answer
                finally:
                    if not is_final:
                        answer.upstream.close()

    def _retry_after_break(self, replica: Replica, failure: Exception) -> bool:
        """Take out a replica whose connection failed, and return whether to try again."""
        pool, out_of_time = self._pool, self._out_of_time()
        pool.mark_down(replica, describe_failure(failure))
        if out_of_time or not isinstance(failure, NOT_SENT):
            self._breaks_left -= 1
        return self._breaks_left >= 0 and (pool.in_outage() or any(each.alive for each in pool.replicas))

    def _out_of_time(self) -> bool:
        """Whether the call has been failing for longer than an outage lasts. Asking first starts the clock."""
        self._give_up_at = min(self._give_up_at, time.monotonic() + OUTAGE_S)
        return time.monotonic() > self._give_up_at

    async def _is_final(self, answer: Answer) -> bool:
        """Note what an answer shows of its replica, and return whether it is the one for the client."""
        pool, call, replica, status = self._pool, self._call, answer.replica, answer.upstream.status
        if status not in UNAVAILABLE:
            pool.mark_up(replica)
            replica.unavailable = None
        if answer.busy and self._gate.take_back(call):
            return False
        if status < 400:
            pool.served(replica, self._failed)
        # After a restart of outlen, only the replicas know which of them holds a response.
        held_elsewhere = status in (400, 404) and call.previous_response_id and not call.pinned
        if status < 500 and not held_elsewhere:
            return True
        out_of_time = self._out_of_time()
        call.failed_on.add(replica.url)
        if status >= 500 and not answer.busy:
            self._failed[replica] = f"HTTP {status}"
        if pool.has_untried(call):
            return False
        return out_of_time or not await self._is_short_outage(answer)

    async def _is_short_outage(self, answer: Answer) -> bool:
        """Whether an error should pass soon. "Busy" does not count: it is for the client to hear, and to slow down."""
        pool, replica, status, now = self._pool, answer.replica, answer.upstream.status, time.monotonic()
        if not pool.watched or status not in UNAVAILABLE or answer.busy:
            return False
        await pool.probe(replica)
        if not replica.alive:
            return pool.in_outage()
        # Some servers list their models while they load one, so the probe passes and only the 503s tell.
        first, latest = replica.unavailable or (now, now)
        since = first if now - latest < OUTAGE_S else now
        replica.unavailable = since, now
        if status != 503 or now - since > OUTAGE_S:
            return False
        await asyncio.sleep(_UNAVAILABLE_PAUSE_S)
        return True

    def _timed_out(self, replica: Replica) -> Refusal:
        cause = f"{replica.url} sent nothing for three times --stall-timeout, so the request was cut off."
        message = f"{cause} Look in its log, or raise --stall-timeout."
        self._notices.warn("silent", message)
        return Refusal(504, "backend_timeout", message, public="The backend did not answer in time. Try again later.")

    async def _attempt(self, replica: Replica) -> Answer:
        """Ask one replica, within the time allowed for a first byte."""
        call = self._call
        call.sent, call.behind_s, call.load_notices = time.monotonic(), 0.0, replica.announces_loads
        timeout = replica.calls[call] = asyncio.timeout(None)  # `Replica.cut_off` sets it
        try:
            async with timeout:
                return await self._ask(replica)
        except TimeoutError:
            if timeout.expired() and replica.alive:
                raise _Silent from None
            raise
        finally:
            del replica.calls[call]

    async def _ask(self, replica: Replica) -> Answer:
        """Send the call, asking a stream for its token count. If that is refused, send it again as it came."""
        call, changed = self._call, None
        if call.streamed and call.protocol.dialect == "openai" and replica.wants_usage:
            changed = await off_loop_if_large(
                lambda: with_usage(decompress(call.body, call.encoding)), call.body, call.headers
            )
        upstream = await self._post(replica, changed or call.body)
        may_refuse_usage = changed is not None and upstream.status in (400, 422)
        first = b""
        if may_refuse_usage or upstream.status >= 500 or len(self._pool.replicas) > 1:
            # Some servers send headers at once. Holding them until the first chunk keeps a retry possible.
            first = await next_chunk(upstream)
        if may_refuse_usage and (b"stream_options" in first or b"include_usage" in first):
            upstream.close()
            upstream = await self._post(replica, call.body)
            if upstream.ok:
                replica.wants_usage = False
                message = f"{replica.url} refuses include_usage, so its streamed counts are estimates."
                self._notices.warn("usage", message)
            return Answer(replica, upstream)
        return Answer(replica, upstream, first, added_usage=changed is not None)

    async def _post(self, replica: Replica, body: bytes) -> aiohttp.ClientResponse:
        url, headers = replica.target(self._path), headers_for(self._request, replica)
        headers["Accept-Encoding"] = "identity"  # a compressed reply could be neither read nor filtered
        headers["Content-Length"] = str(len(body))
        if body is not self._call.body:
            headers.popall("Content-Encoding", None)

        async def post(session: aiohttp.ClientSession) -> aiohttp.ClientResponse:
            # aiohttp writes a file in pieces, and bytes all at once, which would stall every other stream.
            data = body if len(body) < 2**20 else io.BytesIO(body)
            upstream = await session.post(url, headers=headers, data=data, allow_redirects=False)
            replica.note_headers(upstream.headers)
            return upstream

        try:
            return await post(self._pool.session)
        except aiohttp.ClientConnectorError:
            raise
        except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, ConnectionError):
            # A kept connection may have been closed just as we took it: llama-server does so after every stream.
            return await post(self._pool.fresh_session)
