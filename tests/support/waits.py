"""Traces of a queue whose waits in both orders are known."""

from datetime import UTC, datetime

import numpy as np

from outlen.scheduling.policy import ARRIVAL_ORDER
from outlen.simulation.queue.queueing import run_queue
from outlen.traces.record import Trace

START = 1_780_000_000
RATE = 50  # tokens a second


def waits(*args, **settings):
    return run_queue(*args, **settings).wait


class Day:
    """`predict` turns the true lengths into predicted ones. `writer` is the client who gets the long answers."""

    def __init__(
        self,
        count=400,
        load=0.9,
        slots=1,
        seed=0,
        predict=lambda tokens: tokens,
        lengths=(30, 300, 1200),
        writer="asker",
    ):
        rng = np.random.default_rng(seed)
        self.tokens = rng.choice(lengths, count, p=[0.6, 0.25, 0.15]) + rng.integers(0, 20, count)
        self.service, self.predicted, self.slots = self.tokens / RATE, predict(self.tokens), slots
        self.arrivals = rng.exponential(self.service.mean() / slots / load, count).cumsum().round(3)
        self.clients = np.where(self.tokens > 1000, writer, "asker").tolist()
        self.in_order = waits(self.arrivals, self.service, np.zeros(count), slots, ARRIVAL_ORDER)
        self.reordered = waits(self.arrivals, self.service, self.predicted / RATE, slots)

    def traces(self, mode, start=0, old=False, **fields):
        """As `serve` writes them, with or without --shadow, or as `collect-traces --listen` does."""
        found = []
        for n, wait in enumerate(self.reordered if mode == "serve" else self.in_order):
            notes = {"predicted_tokens": float(self.predicted[n]), "predicted_by": "toy:1"}
            if not old:
                notes |= {"held_ms": float(wait * 1000), "client": self.clients[n], "priority": "normal"}
                notes |= {"served_as": "person"}
                notes |= {"shadow": True} if mode == "shadow" else {}
            own = {
                "prompt": "secret " + "q" * int(self.tokens[n] // 10),
                "max_tokens": 10_000 + n,  # no two are alike, so none is taken for a link of a chain
                "time": stamp(start + self.arrivals[n]),
                "origin": "live",
                "model": "m",
                "output_tokens": int(self.tokens[n]),
                "queue_ms": float(wait * 1000),
                "latency_ms": float((wait + self.service[n]) * 1000),
            }
            if mode != "recorded":
                own |= notes
            found.append(Trace(**own | fields))
        return found


UNSERVED = dict.fromkeys(("held_ms", "predicted_tokens", "predicted_by", "shadow", "client", "priority", "served_as"))
"""The fields that make a trace one that `serve` never saw."""


def stamp(seconds):
    return datetime.fromtimestamp(START + seconds, UTC).isoformat(timespec="milliseconds")


def visit(arrived, wait, service, tokens=100, shadow=False, **fields):
    notes = {"held_ms": wait * 1000, "predicted_tokens": tokens, "predicted_by": "toy:1", "shadow": shadow}
    own = {"prompt": "secret", "served_as": "person", "time": stamp(arrived), "output_tokens": tokens, **notes}
    return Trace(**own | {"queue_ms": wait * 1000, "latency_ms": (wait + service) * 1000} | fields)
