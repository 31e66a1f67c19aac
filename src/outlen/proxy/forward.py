"""The proxy: what happens to each request. Recording and serving differ only in their `Gate`."""

import asyncio
import re
import time
from collections.abc import Callable, Sequence
from typing import Any

from aiohttp import web

from outlen.protocols.client.sending import describe_failure
from outlen.protocols.requests.routes import Protocol, protocol_for
from outlen.proxy.backends.replicas import Replica
from outlen.proxy.call import Call
from outlen.proxy.http.failover import BROKEN, NOT_SENT, Answer, Gate, Sender, unreachable
from outlen.proxy.http.guard import HostGuard, Network, client_address, is_within, refusal
from outlen.proxy.http.intake import Uploads, make_call
from outlen.proxy.http.relay import Refusal, headers_for, invite_body, relay, relay_websocket
from outlen.proxy.notices import Notices
from outlen.proxy.outcomes import Outcome, failure_cause, refusal_cause
from outlen.proxy.recording.recorder import Recorder, safe_error

_REPLICA_ROUTE = re.compile(r"/outlen/replicas/([0-9]{1,6})(/.*)")
_RESPONSE_ROUTE = re.compile(r"/responses/([^/]+)")


class Proxy:
    """Checks each request, and then answers it itself, passes it through, or treats it as a generation."""

    def __init__(
        self,
        gate: Gate,
        guard: HostGuard,
        notices: Notices,
        recorder: Recorder | None,
        proxies: Sequence[Network] = (),
        on_outcome: Callable[[Outcome], None] = lambda outcome: None,
    ) -> None:
        self._gate, self._pool, self._guard = gate, gate.pool, guard
        self._proxies, self._told_of_proxy = proxies, False
        self._notices, self._recorder, self._on_outcome = notices, recorder, on_outcome
        self._uploads, self._access = Uploads(gate.check_room), gate.access
        self._draining = False
        self.ended = {"ok": 0, "error": 0, "cancelled": 0}  # generation requests
        self.in_flight: set[asyncio.Task[Any]] = set()

    def drain(self) -> None:
        """Take no new request."""
        self._draining = True
        self._uploads.hurry()

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        """Answer one request."""
        task = asyncio.current_task()
        assert task is not None
        self.in_flight.add(task)
        try:
            return await self._route(request)
        except Refusal as refused:
            # A front end that is refused by its host name cannot list the LLMs, and so never asks for an answer.
            if refused.code == "host_not_allowed" or (self._pool.replicas and protocol_for(request.path)):
                self._on_outcome(Outcome(time.time(), refusal_cause(refused)))
            response = refused.response(request.path, details=self._access.sees_details(request))
            if refused.code not in ("host_not_allowed", "bad_path"):
                response = await self._access.with_cors(request, response, _path(request))
            if self._draining or refused.status in (408, 413):
                response.force_close()
            return response
        except ConnectionError:
            return web.Response(status=499)  # the client has gone, so nobody reads this
        finally:
            self.in_flight.discard(task)

    async def _route(self, request: web.BaseRequest) -> web.StreamResponse:
        self._check(request)
        method = "GET" if request.method == "HEAD" else request.method
        if handler := self._gate.routes.get((method, request.path)):
            return await handler(request)
        if not self._pool.replicas:
            raise Refusal(404, "no_backend", "outlen was started without --backend, so only /outlen/predict is served.")
        if self._gate.queues and (match := _REPLICA_ROUTE.fullmatch(request.raw_path)):
            return await self._pass_to_replica(request, int(match[1]), match[2])
        path = _path(request)
        protocol = protocol_for(request.path) if request.method == "POST" else None
        if protocol and (protocol.recorded or self._gate.queues):
            return await self._generate(request, protocol, path)
        began = time.monotonic()
        response = await self._pass_through(request, path)
        if request.method == "POST" and response.status == 200 and not protocol:
            self._notices.passed_through(path, time.monotonic() - began)
        return response

    def _check(self, request: web.BaseRequest) -> None:
        """Refuse a request with a wrong host or path, and any request during a shutdown."""
        host = request.headers.get("Host", "")
        own = request.get_extra_info("sockname") or ("",)
        if not self._guard.allows(host, own[0]):
            self._notices.warn("host", f"Refused a request. {refusal(host)}")
            raise Refusal(403, "host_not_allowed", refusal(host))
        if request.method == "CONNECT" or not _path(request).startswith("/") or ".." in request.path.split("/"):
            raise Refusal(
                400, "bad_path", "outlen forwards only to its backend. Send a plain path, with no '..' in it."
            )
        if self._draining:
            raise Refusal(503, "shutting_down", "outlen is shutting down. Try again shortly.", retry_after_s=5)

    def _client_address(self, request: web.BaseRequest) -> str:
        """The caller's address, or that of the client behind it if it is a trusted proxy."""
        peer, forwarded_for = request.remote or "", request.headers.getall("X-Forwarded-For", ())
        if not forwarded_for:
            return peer
        if not self._told_of_proxy and not is_within(peer, self._proxies):
            self._told_of_proxy = True
            self._notices.note(
                f"{peer} sends X-Forwarded-For, which is ignored, so its callers share one address. "
                f"If it is your reverse proxy, add --trust-proxy {peer}"
            )
        return client_address(peer, forwarded_for, self._proxies)

    async def _pass_to_replica(self, request: web.BaseRequest, number: int, path: str) -> web.StreamResponse:
        """Answer /outlen/replicas/N/PATH from that one replica."""
        replicas = self._pool.replicas
        if number >= len(replicas):
            message = f"The replicas are numbered from 0 to {len(replicas) - 1}."
            raise Refusal(404, "no_such_replica", message, public="There is no such replica. Check the number.")
        if protocol_for("/" + request.path.split("/", 4)[4]):
            raise Refusal(400, "must_queue", "Generation goes through the queue. Leave out /outlen/replicas/N.")
        return await self._pass_through(request, path, [replicas[number]])

    async def _pass_through(
        self, request: web.BaseRequest, path: str, replicas: Sequence[Replica] = (), body: bytes | None = None
    ) -> web.StreamResponse:
        """Forward a request that generates nothing: no queue, no trace and no limit on size."""
        stored = _RESPONSE_ROUTE.search(request.path) if len(self._pool.replicas) > 1 and not replicas else None
        replicas = replicas or self._pool.usable() or self._pool.replicas
        if stored:  # any replica may hold it; the one known to is asked first
            replicas = sorted(self._pool.replicas, key=lambda each: each.url != self._pool.responses.get(stored[1]))
            body = await self._uploads.read(request) or None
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
                    data=self._uploads.chunks(request) if streamed else body,
                    allow_redirects=False,
                )
            except BROKEN as failure:
                if isinstance(failure.__cause__, Refusal):  # it was the upload that stood still
                    raise failure.__cause__ from None
                why = describe_failure(failure)
                # Once it has been sent, a request such as a delete must not go to another replica.
                if not isinstance(failure, NOT_SENT):
                    break
                self._pool.mark_down(replica, why)
            else:
                async with upstream:
                    if stored and upstream.status == 404 and replica is not replicas[-1]:
                        continue
                    replica.note_headers(upstream.headers)
                    self._access.note_cors(request, upstream)
                    return (await relay(request, upstream))[0]
        raise unreachable(replica, why)

    async def _generate(self, request: web.BaseRequest, protocol: Protocol, path: str) -> web.StreamResponse:
        """Take a generation request through the gate, to a replica and back, and record it."""
        pool, raw = self._pool, await self._uploads.read(request)
        servers = {replica.server for replica in pool.replicas}
        call = await self._uploads.parse(lambda: make_call(request, protocol, raw, servers), raw, request.headers)
        if call is None:
            return await self._pass_through(request, path, body=raw)
        call.peer = self._client_address(request)
        if call.previous_response_id:
            call.pinned = pool.responses.get(call.previous_response_id)
        remote = next((each for each in pool.replicas if each.is_remote(call.llm) and each in pool.usable()), None)
        is_refused = False
        try:
            answer = await Sender(self._gate, self._notices, request, call, path).send(remote)
            return await self._deliver(request, call, answer, queued=not remote)
        except Refusal as refused:
            is_refused = True
            call.finish(error=f"HTTP {refused.status}: {refused}")
            raise
        finally:
            call.finish(cancelled=True)
            self.ended[call.reply.status] += 1
            if not is_refused:
                self._on_outcome(Outcome(time.time(), failure_cause(call)))
            if not remote:
                self._gate.leave(call)
            self._record(call)

    async def _deliver(self, request: web.BaseRequest, call: Call, answer: Answer, queued: bool) -> web.StreamResponse:
        """Relay an answer to the client, reading it on the way, and cut it off if it stalls."""
        replica, timeout = answer.replica, asyncio.timeout(None)  # `Replica.cut_off` sets it

        def watch(chunk: bytes) -> None:
            if call.feed(chunk) and queued:
                self._gate.began(call)
            self._pool.note_response(call, replica)  # a client may cancel it while it streams

        try:
            # Leaving early closes the connection, which stops the generation.
            async with answer.upstream as upstream, timeout:
                replica.calls[call] = timeout
                call.answered(upstream.status)
                self._access.note_cors(request, upstream)
                # This need not delay a first token that has come with the headers.
                asyncio.get_running_loop().call_soon(self._access.note_status, call, replica)
                response, broken = await relay(
                    request, upstream, first=answer.first, watch=watch, hide_usage=answer.added_usage
                )
        except TimeoutError:
            cause = f"An answer from {replica.url} stalled, and was cut off to free its slot."
            self._notices.warn("stall", f"{cause} Look in the backend's log, or raise --stall-timeout.")
            call.finish(error="the answer stalled")
            if request.transport:
                request.transport.abort()  # close() would wait for a client that may be the one that stalled
            raise ConnectionResetError from None
        finally:
            replica.calls.pop(call, None)
            replica.ended(call)
        if broken and queued:
            self._pool.mark_down(replica, "it broke off an answer")
        call.finish(error="the connection to the backend broke" if broken else None)
        self._pool.note_response(call, replica)
        return response

    def _record(self, call: Call) -> None:
        if not call.protocol.recorded:
            return
        if call.http_status == 200 and (error := call.reply.error):
            cause = f"A reply on {call.protocol.path} has no length: {safe_error(call, error)}."
            self._notices.warn("reply", f"{cause} Nothing is learnt from it. Look in the backend's log.")
        if self._recorder is None or not call.reply.generated:
            return
        # Whoever the backend turns away must not get to write to the trace file, and any web page can send a request.
        accepted = self._access.accepts(call)
        if accepted is False or (accepted is None and "Origin" in call.headers):
            return
        if call.readable:
            self._recorder.add(call, with_text=bool(accepted))
        else:
            self._notices.warn(
                "request", f"A request to {call.protocol.path} was not recorded, as it is not JSON with a text prompt."
            )


def _path(request: web.BaseRequest) -> str:
    """A request's path and query. Of `GET http://elsewhere/x`, the host is dropped."""
    return request.raw_path if request.raw_path.startswith("/") else request.rel_url.raw_path_qs
