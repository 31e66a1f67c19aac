"""The gate of `outlen serve`: predict, wait for a slot, learn from the reply, and tell what is going on."""

import math
import random
import statistics
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace

from outlen.model.model import Prediction
from outlen.protocols.requests.llm_names import public_name
from outlen.proxy.backends.replicas import Pool, Replica
from outlen.proxy.call import Call
from outlen.proxy.http.failover import Gate
from outlen.proxy.notices import Notices
from outlen.proxy.options import ServeOptions
from outlen.proxy.queue.clients import Client, Clients
from outlen.proxy.queue.predicting import Predicting
from outlen.proxy.queue.snapshot import Counts, Finished, ReplicaView, RequestView, Snapshot
from outlen.proxy.queue.waiting_room import QueueFull, WaitingRoom
from outlen.scheduling.chains import Chains
from outlen.scheduling.lanes import Ticket

_TYPICAL_TOKENS = 300.0


@dataclass
class _Admitted:
    ticket: Ticket
    client: Client
    prediction: Prediction | None
    turned_away: bool = False


class Scheduler(Gate):
    """Queues calls by their predicted cost. Each that ends is passed to the functions in `on_finished`."""

    queues = True

    def __init__(
        self,
        pool: Pool,
        predicting: Predicting,
        clients: Clients,
        options: ServeOptions,
        notices: Notices,
    ) -> None:
        super().__init__(pool)
        self._predicting, self._clients, self._options, self._notices = predicting, clients, options, notices
        self.on_finished: list[Callable[[Finished], None]] = []
        self._room = WaitingRoom(pool, options.policy, options.slots, options.max_queue)
        self.counts = Counts()
        self._chains = Chains()
        self._admitted: dict[Call, _Admitted] = {}
        self._recent: deque[float] = deque(maxlen=256)  # predicted tokens

    async def run(self) -> None:
        await self.pool.watch(self._options.stall_timeout, self._room.dispatch)

    def check_room(self, size: int) -> None:
        try:
            self._room.check_room(size)
        except QueueFull:
            self._count_rejection()
            raise

    async def admit(self, call: Call) -> Replica:
        if admitted := self._admitted.get(call):
            self.counts.retries += 1
        else:
            admitted = self._admitted[call] = self._predict_and_ticket(call)
        try:
            return await self._room.acquire(admitted.ticket, call)
        except QueueFull:
            admitted.turned_away = True
            self._count_rejection()
            raise

    def take_back(self, call: Call) -> bool:
        run = self._admitted[call].ticket.run
        return run is not None and run.replica.refused(run, time.monotonic())

    def began(self, call: Call) -> None:
        self._room.began(self._admitted[call].ticket)

    def leave(self, call: Call) -> None:
        if (admitted := self._admitted.pop(call, None)) is None:
            self.counts.ended["error"] += 1
            return
        ticket, prediction, view = admitted.ticket, admitted.prediction, _view(call, admitted)
        if call.reply.queue_ms is None and ticket.run and ticket.run.backend_wait_s:
            # It was sent early. Unless that wait is noted, `waits` takes it for work, which flatters outlen.
            call.reply = replace(call.reply, queue_ms=ticket.run.backend_wait_s * 1000)
        reply = call.reply
        slots = ticket.run.replica.slots(ticket.run.lane) if ticket.run else 0
        self._chains.end(ticket.link, time.monotonic(), answered=reply.status == "ok")
        self._room.release(ticket)
        call.trace_fields |= {"id": view.id, "client": admitted.client.label, "priority": view.priority}
        if admitted.client.name:
            call.trace_fields["client_name"] = admitted.client.name
        call.trace_fields |= {"served_as": view.served_as, "follows": view.follows}
        if admitted.turned_away:
            return
        call.trace_fields |= {"held_ms": round(view.held_s * 1000, 1), "expected_s": round(ticket.cost_s, 3)}
        if view.replica is not None:
            call.trace_fields |= {"replica": view.replica, "slots": slots}
        if self._options.shadow:
            call.trace_fields["shadow"] = True
        self.counts.ended[reply.status] += 1
        if call.readable:
            self._predicting.observe(call.shape, prediction, reply)
        latency_s, queued_s = time.monotonic() - call.arrived, (reply.queue_ms or 0) / 1000
        finished = Finished(view, latency_s, queued_s, reply.status, reply.output_tokens)
        for listener in self.on_finished:
            listener(finished)

    def snapshot(self) -> Snapshot:
        """The state of the replicas and the queue now."""
        model = self._predicting.model
        reasons = self._room.reasons()
        views = [
            _view(call, each, reasons.get(each.ticket)) for call, each in self._admitted.items() if not each.turned_away
        ]
        replicas = (
            ReplicaView(
                each.url,
                each.up,
                each.server,
                len(state.running()),
                state.most_slots(),
                tuple(sorted(map(public_name, state.residency.loaded))),
            )
            for each, state in zip(self.pool.replicas, self._room.states, strict=True)
        )
        return Snapshot(
            model.found.ref,
            model.variant,
            self._options.shadow,
            tuple(replicas),
            waiting=tuple(view for view in views if view.replica is None),
            running=tuple(view for view in views if view.replica is not None),
            speeds={public_name(llm): speed for llm, speed in self._room.rates.known().items()},
        )

    def _count_rejection(self) -> None:
        self.counts.ended["rejected"] += 1
        self._notices.warn("full", "The queue is full, so requests get 429. Add a replica, or raise --max-queue.")

    def _predict_and_ticket(self, call: Call) -> _Admitted:
        client = self._clients.identify(call.headers, call.user, call.peer)
        link = self._chains.arrive(
            f"{random.getrandbits(128):032x}",  # like a UUID, without its system call
            call.arrived,
            client.label,
            call.shape,
            streamed=call.streamed,
            conversation=call.opening,
            declared=client.role,
        )
        prediction = self._predicting.predict(call.shape, call.turns, client.label) if call.readable else None
        call.forget_text()
        if prediction:
            tokens = prediction.expected_tokens
            self._recent.append(tokens)
            call.trace_fields |= {
                "predicted_tokens": round(tokens, 1),
                "predicted_label": prediction.label,
                "predicted_by": self._predicting.model.found.ref,
            }
        else:
            tokens = min(self._middle_tokens(), call.shape.max_tokens or math.inf)
            self.counts.failed_predictions += 1
        ticket = Ticket(
            call.arrived,
            link,
            client.priority,
            llm=call.llm,
            context_tokens=call.context_tokens,
            expected_tokens=tokens,
            prefix=call.prefix,
            load_options=call.load_options,
        )
        return _Admitted(ticket, client, prediction)

    def _middle_tokens(self) -> float:
        """The length to suppose for a request that has no prediction."""
        known = [ticket.expected_tokens for ticket in self._room.waiting] or self._recent
        if known:
            return statistics.median(known)
        return self._predicting.model.manifest.data.median_tokens or _TYPICAL_TOKENS


def _view(call: Call, admitted: _Admitted, reason: str | None = None) -> RequestView:
    ticket, prediction, run, now = admitted.ticket, admitted.prediction, admitted.ticket.run, time.monotonic()
    return RequestView(
        admitted.client.name or admitted.client.label,
        ticket.priority.name,
        public_name(ticket.llm),
        prediction.expected_tokens if prediction else None,
        prediction.label if prediction else None,
        held_s=(call.queued_s or 0.0) if run else now - ticket.arrived,
        running_s=now - run.started if run else None,
        replica=run.replica.number if run else None,
        arrived=time.time() - (now - ticket.arrived),
        predictor=call.trace_fields.get("predicted_by", ""),
        expected_s=ticket.cost_s,
        id=ticket.link.id,
        follows=ticket.link.follows,
        served_as=ticket.link.role.name,
        kind=call.shape.kind or "chat",
        reason=reason,
    )
