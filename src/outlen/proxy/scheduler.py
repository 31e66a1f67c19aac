"""The gate of `outlen serve`: predict, wait for a slot, learn from the reply."""

import asyncio
import math
import re
import statistics
from collections import deque
from dataclasses import asdict, dataclass

from aiohttp import web

from outlen.common.jsontext import dumps
from outlen.inference.following import Follower
from outlen.inference.model import Model, Prediction
from outlen.proxy.admission import Admission, Ticket
from outlen.proxy.call import Call
from outlen.proxy.gate import Gate
from outlen.proxy.metrics import CONTENT_TYPE, Metrics
from outlen.proxy.notices import Notices
from outlen.proxy.recorder import Recorder
from outlen.proxy.relay import Refusal
from outlen.proxy.replicas import PROBE_EVERY_S, Pool, Replica
from outlen.request.llm_names import served_name
from outlen.request.parser import parse
from outlen.request.protocols import protocol_for
from outlen.request.shape import Shape, shape_of
from outlen.scheduling.rates import Rates, context_tokens

_REPLICA_ROUTE = re.compile(r"/outlen/replicas/([0-9]{1,6})(/.*)")
_TYPICAL_TOKENS = 300.0


@dataclass(frozen=True)
class ServeOptions:
    slots: int
    max_queue: int
    ageing: float
    shadow: bool
    stall_s: float


class Scheduler(Gate):
    queues = True

    def __init__(
        self, pool: Pool, *, follower: Follower, settings: ServeOptions, notices: Notices, recorder: Recorder | None
    ) -> None:
        super().__init__(pool)
        self._follower, self._settings, self._notices = follower, settings, notices
        self._rates = Rates()
        self._admission = Admission(
            pool, self._rates, slots=settings.slots, ageing=settings.ageing, reorder=not settings.shadow
        )
        self._metrics = Metrics(pool, self._admission, follower, recorder)
        self._admitted: dict[Call, tuple[Ticket, Prediction | None]] = {}
        self._recent: deque[float] = deque(maxlen=256)  # predicted tokens

    async def run(self) -> None:
        await asyncio.gather(*map(self._watch, self.pool.replicas))

    async def _watch(self, replica: Replica) -> None:
        while True:
            await self.pool.check(replica)
            replica.cut_stalled(self._settings.stall_s)
            self._admission.dispatch()
            await asyncio.sleep(PROBE_EVERY_S)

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
        return await self._admission.acquire(self._admitted[call][0])

    def leave(self, call: Call) -> None:
        if call not in self._admitted:
            self._metrics.rejections.inc()
            self._metrics.requests.labels("rejected").inc()
            return
        ticket, prediction = self._admitted.pop(call)
        call.queued_s = ticket.waited_s
        try:
            self._rates.learn(ticket.llm, call.timing(ticket.context_tokens), swapped=ticket.swapped)
        finally:
            self._admission.release(ticket)
        self._metrics.requests.labels(call.reply.status).inc()
        self._metrics.waited(prediction, ticket.waited_s)
        self._metrics.compare(prediction, call.reply)

    def _assess(self, call: Call) -> tuple[Ticket, Prediction | None]:
        request, model = call.request or {}, self._follower.model
        asked = shape_of(parse(request))
        prediction = self._predict(model, asked) if asked.context_chars else None
        if prediction:
            tokens = prediction.expected_tokens
            self._recent.append(tokens)
            call.notes = {"predicted_tokens": round(tokens, 1), "predicted_by": model.found.ref}
        else:
            tokens = min(self._middle_tokens(), asked.max_tokens or math.inf)
            self._metrics.failed_predictions.inc()
        # The definitions of tools are part of the context, and often most of it.
        characters = (asked.context_chars or 0) + (len(dumps(request.get("tools"))) if asked.tools else 0)
        earlier = request.get("context")  # the tokens of earlier turns, on Ollama's /api/generate
        context = context_tokens(characters) + (len(earlier) if isinstance(earlier, list) else 0)
        return Ticket(served_name(asked.llm), context, tokens, call.arrived), prediction

    def _predict(self, model: Model, asked: Shape) -> Prediction | None:
        try:
            prediction = model.predict(asked)
            if 0 <= prediction.expected_tokens < math.inf:
                return prediction
            why = "an impossible length"
        except Exception as error:  # ONNX Runtime's errors share no other base
            why = type(error).__name__
        self._notices.warn("predict", f"A prediction failed ({why}), so its request got a middle rank.")
        return None

    def _middle_tokens(self) -> float:
        known = self._admission.waiting_tokens() or self._recent
        return (
            statistics.median(known) if known else self._follower.model.manifest.data.median_tokens or _TYPICAL_TOKENS
        )

    def own_route(self, request: web.BaseRequest) -> web.Response | tuple[Replica, str] | None:
        if request.method in ("GET", "HEAD"):
            if request.path == "/metrics":
                return web.Response(body=self._metrics.render(), headers={"Content-Type": CONTENT_TYPE})
            if request.path == "/health":
                return self._health()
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
        replicas, model = self.pool.replicas, self._follower.model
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
        return web.json_response(report, status=200 if up else 503)
