"""The gate of `outlen serve`: predict, wait for a slot, learn from the reply."""

import asyncio
import math
import re
import statistics
import time
from collections import deque
from collections.abc import Callable
from dataclasses import asdict, dataclass

from aiohttp import web

from outlen.inference.model import Prediction
from outlen.proxy.admission import Admission, Ticket
from outlen.proxy.call import Call
from outlen.proxy.gate import Gate, Handler
from outlen.proxy.metrics import CONTENT_TYPE, Metrics
from outlen.proxy.notices import Notices
from outlen.proxy.options import ServeOptions
from outlen.proxy.predicting import Predicting
from outlen.proxy.recorder import Recorder
from outlen.proxy.relay import Refusal
from outlen.proxy.replicas import Pool, Replica
from outlen.proxy.snapshot import Finished, ReplicaView, RequestView, Snapshot
from outlen.request.protocols import protocol_for
from outlen.request.shape import Shape
from outlen.scheduling.rates import Rates

_REPLICA_ROUTE = re.compile(r"/outlen/replicas/([0-9]{1,6})(/.*)")
_TYPICAL_TOKENS = 300.0


@dataclass(frozen=True)
class _Admitted:
    ticket: Ticket
    shape: Shape
    prediction: Prediction | None


class Scheduler(Gate):
    queues = True

    def __init__(
        self, pool: Pool, predicting: Predicting, settings: ServeOptions, notices: Notices, recorder: Recorder | None
    ) -> None:
        super().__init__(pool)
        self._predicting, self._settings, self._notices = predicting, settings, notices
        self.routes: dict[tuple[str, str], Handler] = {}  # the proxy's own, by method and path; GET covers HEAD
        self.on_finished: list[Callable[[Finished], None]] = []
        self._rates = Rates()
        self._admission = Admission(
            pool, self._rates, slots=settings.slots, ageing=settings.ageing, reorder=not settings.shadow
        )
        self._metrics = Metrics(pool, self._admission, predicting, recorder)
        self._admitted: dict[Call, _Admitted] = {}
        self._recent: deque[float] = deque(maxlen=256)  # predicted tokens

    async def run(self) -> None:
        await asyncio.gather(self._predicting.run(), self.pool.watch(self._settings.stall_s, self._admission.dispatch))

    async def admit(self, call: Call) -> Replica:
        if call in self._admitted:
            self._metrics.retries.inc()
        elif len(self._admission) >= self._settings.max_queue and not self._admission.free():
            wait_s = min(max(math.ceil(self._admission.next_free_s()), 1), 60)
            message = f"The queue is full ({len(self._admission)} waiting). Try again in {wait_s} s."
            self._notices.warn("full", "The queue is full, so requests get 429. Add a replica, or raise --max-queue.")
            raise Refusal(429, "queue_full", message, wait_s)
        else:
            self._admitted[call] = self._assess(call)
        return await self._admission.acquire(self._admitted[call].ticket)

    def leave(self, call: Call) -> None:
        if call not in self._admitted:
            self._metrics.rejections.inc()
            self._metrics.requests.labels("rejected").inc()
            return
        admitted = self._admitted.pop(call)
        ticket, prediction, view = admitted.ticket, admitted.prediction, self._view(admitted)
        call.queued_s, slots = ticket.waited_s, self._settings.slots
        call.notes |= {"client": view.client, "priority": view.priority, "held_ms": round(view.held_s * 1000, 1)}
        if view.replica is not None:
            call.notes |= {"replica": view.replica, "slots": slots}
        if self._settings.shadow:
            call.notes["shadow"] = True
        try:
            self._rates.learn(ticket.llm, call.timing(ticket.context_tokens), swapped=ticket.swapped)
        finally:
            self._admission.release(ticket)
        self._metrics.requests.labels(call.reply.status).inc()
        self._metrics.waited(prediction, ticket.waited_s)
        self._metrics.compare(prediction, call.reply)
        self._predicting.observe(admitted.shape, prediction, call.reply)
        reply, latency_s = call.reply, time.monotonic() - call.arrived
        finished = Finished(
            view,
            time.time() - latency_s,
            latency_s,
            (reply.queue_ms or 0) / 1000,
            reply.status,
            reply.output_tokens,
            slots,
        )
        for listener in self.on_finished:
            listener(finished)

    def snapshot(self) -> Snapshot:
        model, views = self._predicting.model, [self._view(each) for each in self._admitted.values()]
        return Snapshot(
            model.found.ref,
            model.variant,
            self._settings.shadow,
            tuple(
                ReplicaView(
                    each.url, each.up, each.server, each.active, self._settings.slots, tuple(sorted(each.loaded))
                )
                for each in self.pool.replicas
            ),
            waiting=tuple(view for view in views if view.replica is None),
            running=tuple(view for view in views if view.replica is not None),
            speeds=self._rates.known(),
        )

    def _view(self, admitted: _Admitted) -> RequestView:
        ticket, prediction, now = admitted.ticket, admitted.prediction, time.monotonic()
        return RequestView(
            "local",
            "normal",
            ticket.llm,
            prediction.expected_tokens if prediction else None,
            prediction.label if prediction else None,
            held_s=ticket.waited_s if ticket.replica else now - ticket.arrived,
            running_s=now - ticket.started if ticket.replica else None,
            replica=self.pool.replicas.index(ticket.replica) if ticket.replica else None,
        )

    def _assess(self, call: Call) -> _Admitted:
        prediction = self._predicting.predict(call.shape)
        call.forget_text()
        asked = call.shape
        if prediction:
            tokens = prediction.expected_tokens
            self._recent.append(tokens)
            call.notes |= {
                "predicted_tokens": round(tokens, 1),
                "predicted_label": prediction.label,
                "predicted_by": self._predicting.model.found.ref,
            }
        else:
            tokens = min(self._middle_tokens(), asked.max_tokens or math.inf)
            self._metrics.failed_predictions.inc()
        return _Admitted(Ticket(call.llm, call.context_tokens, tokens, call.arrived), asked, prediction)

    def _middle_tokens(self) -> float:
        known = self._admission.waiting_tokens() or self._recent
        return (
            statistics.median(known) if known else self._predicting.model.manifest.data.median_tokens or _TYPICAL_TOKENS
        )

    def own_route(self, request: web.BaseRequest) -> Handler | web.Response | tuple[Replica, str] | None:
        if handler := self.routes.get(("GET" if request.method == "HEAD" else request.method, request.path)):
            return handler
        if request.method in ("GET", "HEAD"):
            if request.path == "/metrics":
                return web.Response(body=self._metrics.render(), headers={"Content-Type": CONTENT_TYPE})
            if request.path == "/health":
                return self._health()
        if not self.pool.replicas:
            raise Refusal(404, "no_backend", "outlen was started without --backend, so it only predicts lengths.")
        match = _REPLICA_ROUTE.fullmatch(request.raw_path)
        if match is None:
            return None
        replicas, number = self.pool.replicas, int(match[1])
        if number >= len(replicas):
            raise Refusal(404, "no_such_replica", f"The replicas are numbered from 0 to {len(replicas) - 1}.")
        if protocol_for("/" + request.path.split("/", 4)[4]):
            raise Refusal(400, "must_queue", "Generation goes through the queue. Leave out /outlen/replicas/N.")
        return replicas[number], match[2]

    def _health(self) -> web.Response:
        replicas, model = self.pool.replicas, self._predicting.model
        up = sum(replica.up for replica in replicas)
        report = {
            "status": "ok" if up == len(replicas) else "degraded" if up else "down",
            "model": model.found.ref,
            "variant": model.variant,
            "shadow": self._settings.shadow,
            "queue_depth": len(self._admission),
            "replicas": [
                {"url": each.url, "up": each.up, "slots_active": each.active, "slots_total": self._settings.slots}
                for each in replicas
            ],
            "speeds": {
                llm: {name: round(value, 2) for name, value in asdict(speed).items()}
                for llm, speed in self._rates.known().items()
            },
        }
        return web.json_response(report, status=200 if up or not replicas else 503)
