"""Finding a replica that answers. Nothing has reached the client yet, so this is the one place that retries."""

import asyncio
import io
import time
from dataclasses import dataclass

import aiohttp
from aiohttp import web

from outlen.backends.client import describe_failure
from outlen.proxy.call import Call
from outlen.proxy.gate import Gate
from outlen.proxy.notices import Notices
from outlen.proxy.relay import Refusal, headers_for
from outlen.proxy.replicas import UNAVAILABLE, Pool, Replica
from outlen.proxy.usage import with_usage

BROKEN = (aiohttp.ClientError, TimeoutError)


@dataclass(frozen=True)
class Outgoing:
    request: web.BaseRequest
    call: Call
    path: str
    body: bytes


@dataclass(frozen=True)
class Answer:
    replica: Replica
    upstream: aiohttp.ClientResponse
    first: bytes = b""  # what has been read of its body
    added_usage: bool = False  # whether it holds a usage chunk that only we asked for


async def dispatch(gate: Gate, outgoing: Outgoing, notices: Notices) -> Answer:
    pool, why = gate.pool, ""
    # One try more than there are replicas, since a retry can land on the same one just after it has come back.
    for tries_left in reversed(range(len(pool.replicas) + 1)):
        replica = await gate.admit(outgoing.call)
        outgoing.call.sent = time.monotonic()
        deadline = asyncio.timeout(None)  # set only if the replica is found to hang
        try:
            async with deadline:
                replica.unanswered.add(deadline)
                answer = await _ask(pool, replica, outgoing, notices)
        except BROKEN as failure:
            why = describe_failure(failure)
            pool.mark_down(replica, why)
            if pool.has_other(replica):
                continue
            break
        finally:
            replica.unanswered.discard(deadline)
        if answer.upstream.status not in UNAVAILABLE:
            pool.mark_up(replica)
        elif tries_left and pool.has_other(replica):
            answer.upstream.close()
            pool.mark_down(replica, f"it answers HTTP {answer.upstream.status}")
            continue
        return answer
    raise unreachable(replica, why)


def unreachable(replica: Replica, why: str) -> Refusal:
    return Refusal(502, "backend_unreachable", f"outlen got no answer from {replica.url}: {why}. Is it running?")


async def _ask(pool: Pool, replica: Replica, outgoing: Outgoing, notices: Notices) -> Answer:
    call, counted = outgoing.call, None
    if call.request and call.protocol.dialect == "openai" and replica.wants_usage:
        counted = with_usage(outgoing.body, call.request)
    upstream = await _post(pool, replica, outgoing, counted or outgoing.body)
    suspect = counted is not None and upstream.status in (400, 422)
    first = b""
    try:
        # Some servers send headers at once. Holding them until the first chunk keeps a retry possible.
        while (suspect or len(pool.replicas) > 1) and not first and not upstream.content.at_eof():
            first = (await upstream.content.readchunk())[0]
    except BaseException:
        upstream.close()
        raise
    if suspect and (b"stream_options" in first or b"include_usage" in first):
        upstream.close()
        upstream = await _post(pool, replica, outgoing, outgoing.body)
        if upstream.ok:
            replica.takes_usage = False
            notices.warn("usage", f"{replica.url} refuses include_usage, so its streamed counts are estimates.")
        return Answer(replica, upstream)
    return Answer(replica, upstream, first, added_usage=counted is not None)


async def _post(pool: Pool, replica: Replica, outgoing: Outgoing, body: bytes) -> aiohttp.ClientResponse:
    headers = headers_for(outgoing.request, replica)
    headers["Accept-Encoding"] = "identity"  # a compressed reply could be neither read nor filtered
    headers["Content-Length"] = str(len(body))

    async def send(session: aiohttp.ClientSession) -> aiohttp.ClientResponse:
        # aiohttp writes a file in pieces, and bytes all at once, which would stall every other stream.
        data = body if len(body) < 2**20 else io.BytesIO(body)
        upstream = await session.post(replica.target(outgoing.path), headers=headers, data=data, allow_redirects=False)
        replica.notice(upstream.headers)
        return upstream

    try:
        return await send(pool.session)
    except aiohttp.ClientConnectorError:
        raise
    except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, ConnectionError):
        # A kept connection may have been closed just as we took it: llama-server does so after every stream.
        return await send(pool.fresh_session)
