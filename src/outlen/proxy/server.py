"""Putting `serve` together: the proxy, its queue, its predictions and its own routes."""

from functools import partial

from outlen.proxy.backends.replicas import Pool
from outlen.proxy.config import ConfigFile, following
from outlen.proxy.http.failover import Gate
from outlen.proxy.notices import Notices
from outlen.proxy.options import ServeOptions
from outlen.proxy.queue.predicting import open_predicting, predict_route, recording_for
from outlen.proxy.queue.scheduler import Scheduler
from outlen.proxy.running import Listener
from outlen.proxy.status.metrics import Monitoring
from outlen.proxy.status.page import Status


def serve(options: ServeOptions, notices: Notices, config: ConfigFile | None = None) -> Listener:
    """Run the proxy with its queue, until SIGTERM or Ctrl-C."""
    listener = Listener(recording_for(options), notices)
    clients, recorder = listener.clients, listener.recorder
    with following(config, clients, notices), open_predicting(options, recorder, notices) as predicting:
        model = predicting.model
        notices.note(f"Predicting with {model.found.describe()} ({model.variant}); {_describe_order(options)}.")

        def make_gate(pool: Pool) -> Gate:
            scheduler = Scheduler(pool, predicting, clients, options, notices)
            status = Status(scheduler.snapshot, listener.outcomes, predicting, lambda: clients.problem)
            monitoring = Monitoring(scheduler, predicting, recorder)
            scheduler.on_finished = [monitoring.add, status.add]
            scheduler.routes = {
                ("GET", "/outlen"): scheduler.access.restricted(status.page),
                ("GET", "/outlen/"): scheduler.access.restricted(status.page),
                ("GET", "/metrics"): monitoring.metrics,
                ("GET", "/health"): monitoring.health,
                ("POST", "/outlen/predict"): partial(predict_route, predicting, scheduler.access),
            }
            return scheduler

        listener.run(make_gate)
    return listener


def _describe_order(options: ServeOptions) -> str:
    if not options.backend:
        return "with no --backend, only /outlen/predict and /health are served"
    if options.shadow:
        return "serving in arrival order (--shadow)"
    return f"serving the shortest first, with --max-overtake {options.max_overtake:g}"
