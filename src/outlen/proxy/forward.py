"""The proxy: what happens to each request. Recording and serving differ only in their `Gate`."""

import asyncio
from collections.abc import Sequence
from typing import Any

import aiohttp
from aiohttp import web

from outlen.backends.client import describe_failure
from outlen.common.jsontext import TooDeep, loads
from outlen.proxy.call import Call
from outlen.proxy.conversations import CHAT_ID_HEADER
from outlen.proxy.dispatch import BROKEN, Answer, Outgoing, dispatch, unreachable
from outlen.proxy.gate import Gate
from outlen.proxy.guard import HostGuard, refusal
from outlen.proxy.notices import Notices
from outlen.proxy.recorder import Recorder, safe_error
from outlen.proxy.relay import Refusal, headers_for, invite_body, read_body, relay, relay_websocket
from outlen.proxy.replicas import Replica
from outlen.request.protocols import Protocol, protocol_for

_CREDENTIALS = ("Authorization", "X-Api-Key", "Api-Key", "Cookie")


class Proxy:
    def __init__(self, gate: Gate, guard: HostGuard, notices: Notices, recorder: Recorder | None) -> None:
        self._gate, self._pool, self._guard = gate, gate.pool, guard
        self._notices, self._recorder = notices, recorder
        self.draining = False
        self.ended = {"ok": 0, "error": 0, "cancelled": 0}  # generation requests
        self.in_flight: set[asyncio.Task[Any]] = set()

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        task = asyncio.current_task()
        assert task is not None
        self.in_flight.add(task)
        try:
            return await self._route(request)
        except Refusal as refused:
            response = refused.response(request.path)
            if self.draining or refused.status == 413:
                response.force_close()
            return response
        except ConnectionError:
            return web.Response(status=499)  # the client has gone, so nobody reads this
        finally:
            self.in_flight.discard(task)

    async def _route(self, request: web.BaseRequest) -> web.StreamResponse:
        host = request.headers.get("Host", "")
        own = request.get_extra_info("sockname") or ("",)
        if not self._guard.allows(host, own[0]):
            self._notices.warn("host", f"Refused a request. {refusal(host)}")
            raise Refusal(403, "host_not_allowed", refusal(host))
        if self.draining:
            raise Refusal(503, "shutting_down", "outlen is shutting down. Try again shortly.", retry_after_s=5)
        # Of `GET http://elsewhere/x`, only the path counts.
        path = request.raw_path if request.raw_path.startswith("/") else request.rel_url.raw_path_qs
        if request.method == "CONNECT" or not path.startswith("/") or ".." in request.path.split("/"):
            raise Refusal(400, "bad_path", "outlen forwards only plain paths, and only to its backend.")
        match self._gate.own_route(request):
            case web.Response() as response:
                return response
            case (replica, inner_path):
                return await self._pass(request, [replica], inner_path)
        protocol = protocol_for(request.path) if request.method == "POST" else None
        if protocol is None or not (protocol.recorded or self._gate.queues):
            return await self._pass(request, self._pool.usable(), path)
        return await self._generate(request, protocol, path)

    async def _pass(
        self, request: web.BaseRequest, replicas: Sequence[Replica], path: str, body: bytes | None = None
    ) -> web.StreamResponse:
        """A route that generates nothing: no queue, no trace and no limit on size."""
        streamed = body is None and request.body_exists
        session = self._pool.fresh_session if request.body_exists else self._pool.session
        if streamed:
            invite_body(request)
        for replica in replicas:
            try:
                if request.headers.get("Upgrade", "").lower() == "websocket":
                    return await relay_websocket(request, self._pool.fresh_session, replica, path)
                upstream = await session.request(
                    request.method,
                    replica.target(path),
                    headers=headers_for(request, replica),
                    data=request.content.iter_any() if streamed else body,
                    allow_redirects=False,
                )
            except BROKEN as failure:
                why = describe_failure(failure)
                # Once it has been sent, a request such as a delete must not go to another replica.
                if not isinstance(failure, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
                    break
                self._pool.mark_down(replica, why)
            else:
                async with upstream:
                    replica.notice(upstream.headers)
                    return (await relay(request, upstream))[0]
        raise unreachable(replica, why)

    async def _generate(self, request: web.BaseRequest, protocol: Protocol, path: str) -> web.StreamResponse:
        raw = await read_body(request)
        parsed = _parse(raw)
        if parsed is not None and protocol.dialect == "ollama" and not parsed.get(protocol.prompt_field):
            return await self._pass(request, self._pool.usable(), path, raw)  # loads or unloads a model
        call = Call(protocol, parsed, len(raw), request.headers.get(CHAT_ID_HEADER), _secrets(request))
        try:
            answer = await dispatch(self._gate, Outgoing(request, call, path, raw), self._notices)
            return await self._deliver(request, call, answer)
        except Refusal as refused:
            call.finish(error=f"HTTP {refused.status}: {refused}")
            raise
        finally:
            call.finish(cancelled=True)
            self.ended[call.reply.status] += 1
            self._gate.leave(call)
            self._record(request, call)

    async def _deliver(self, request: web.BaseRequest, call: Call, answer: Answer) -> web.StreamResponse:
        replica, deadline = answer.replica, asyncio.timeout(None)  # set only if the answer stalls
        try:
            # Leaving early closes the connection, which stops the generation.
            async with answer.upstream as upstream, deadline:
                replica.answering[deadline] = call
                call.answered(upstream.status)
                response, broken = await relay(
                    request, upstream, first=answer.first, watch=call.feed, hide_usage=answer.added_usage
                )
        except TimeoutError:
            self._notices.warn("stall", f"An answer from {replica.url} stalled, and was cut off to free its slot.")
            call.finish(error="the answer stalled")
            if request.transport:
                request.transport.abort()  # close() would wait for a client that may be the one that stalled
            raise ConnectionResetError from None
        finally:
            replica.answering.pop(deadline, None)
        if broken:
            self._pool.mark_down(replica, "it broke off an answer")
        call.finish(error="the connection to the backend broke" if broken else None)
        return response

    def _record(self, request: web.BaseRequest, call: Call) -> None:
        if not call.protocol.recorded:
            return
        status, error = call.http_status, call.reply.error
        if status == 200 and error:
            self._notices.warn("reply", f"A reply on {call.protocol.path} has no length: {safe_error(call, error)}.")
        # A web page that the backend turned away must not get to write to the trace file.
        if self._recorder is None or not call.reply.generated or (status == 403 and "Origin" in request.headers):
            return
        if call.request is None:
            self._notices.warn("request", f"A request to {call.protocol.path} is not a JSON object: it has no trace.")
        else:
            self._recorder.add(call)


def _parse(raw: bytes) -> dict[str, Any] | None:
    try:
        parsed = loads(raw)
    except TooDeep as error:
        raise Refusal(400, "request_too_deep", f"The request is {error}, which is more than outlen takes.") from None
    except ValueError:
        return None
    return parsed if isinstance(parsed, dict) else None


def _secrets(request: web.BaseRequest) -> tuple[str, ...]:
    values = [request.headers.get(name, "").rpartition(" ")[2] for name in _CREDENTIALS]
    return tuple(value for value in (*values, *request.query.values()) if len(value) >= 8)
