"""The page at /outlen/: what `serve` is doing now, and what `outlen waits` would say of its latest requests."""

import asyncio
import base64
import hashlib
import math
import time
from collections import deque
from collections.abc import Callable, Iterable
from importlib import resources

from aiohttp import web

import outlen
from outlen.learning.adapting import AdaptingStatus
from outlen.learning.retrainer import LearningStatus
from outlen.proxy.outcomes import Outcome
from outlen.proxy.queue.predicting import Predicting
from outlen.proxy.queue.snapshot import WINDOW, Finished, RequestView, Snapshot
from outlen.proxy.status import sections
from outlen.report.pages import STYLE, render
from outlen.simulation.waits.observed import accuracies, compare
from outlen.simulation.waits.records import Accuracy, Visit, WaitComparison, gather, id_number, label, llm_label

_SCRIPT = resources.files(__package__).joinpath("status.js").read_text("utf-8")
_REST = 20  # a result is used again for this many times as long as it took, so each costs 5% of a core at most
_MAX_PAGE_AGE_S = 2.0  # the first rendering also compiles the templates, and must not be kept for long


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


HEADERS = {
    "Content-Security-Policy": f"default-src 'none'; style-src {_hash(STYLE)}; script-src {_hash(_SCRIPT)}; "
    "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


class Status:
    """Keeps the latest requests, and serves the page."""

    def __init__(
        self,
        snapshot: Callable[[], Snapshot],
        outcomes: Iterable[Outcome],
        predicting: Predicting,
        config_problem: Callable[[], str | None],
    ) -> None:
        self._snapshot, self._predicting, self._config_problem = snapshot, predicting, config_problem
        self._outcomes = outcomes
        self._started = time.time()
        self._visits: deque[Visit] = deque(maxlen=WINDOW)
        self._page: asyncio.Task[bytes] | None = None
        self._waits: WaitComparison | None = None
        self._scores: list[Accuracy] = []
        # The verdict takes much longer than the rest, and must not keep news of a failure off the page.
        self._page_fresh_until = self._verdict_fresh_until = 0.0

    def add(self, finished: Finished) -> None:
        """Keep a request that has ended."""
        visit = _visit(finished.request, finished.status, finished.latency_s, finished.backend_queue_s)
        self._visits.append(visit if finished.output_tokens is None else visit._replace(tokens=finished.output_tokens))

    async def page(self, request: web.BaseRequest) -> web.Response:
        """Answer /outlen/."""
        if self._page is None or (self._page.done() and time.monotonic() >= self._page_fresh_until):
            state = self._snapshot(), self._predicting.adapting(), self._predicting.learning(), list(self._visits)
            self._page = asyncio.create_task(asyncio.to_thread(self._render, *state, list(self._outcomes)))
        # Viewers share the work, so one who leaves must not cancel it.
        body = await asyncio.shield(self._page)
        return web.Response(body=body, content_type="text/html", charset="utf-8", headers=HEADERS)

    def _judge(self, snapshot: Snapshot, finished: list[Visit]) -> None:
        """Work out the verdict and the scores. Those who still wait count, once any request has been answered."""
        began = time.thread_time()
        self._waits, self._scores = None, []
        if any(visit.status != "error" for visit in finished):
            waiting = (_visit(each, "waiting", each.held_s) for each in snapshot.waiting)
            running = (_visit(each, "running", each.held_s + (each.running_s or 0)) for each in snapshot.running)
            visits = gather([*finished, *waiting, *running])
            self._waits, self._scores = compare(visits, "shadow" if snapshot.shadow else "serve"), accuracies(visits)
        self._verdict_fresh_until = time.monotonic() + _REST * (time.thread_time() - began)

    def _render(
        self,
        snapshot: Snapshot,
        adapting: AdaptingStatus | None,
        learning: LearningStatus | None,
        finished: list[Visit],
        outcomes: list[Outcome],
    ) -> bytes:
        now = time.time()
        if time.monotonic() >= self._verdict_fresh_until:
            self._judge(snapshot, finished)
        began, proxying = time.thread_time(), bool(snapshot.replicas)
        up, failing = sections.up(snapshot, self._started), sections.failing(outcomes, now, self._config_problem())
        trouble = next((each.answer[0] for each in (up, failing) if each.tone in ("bad", "doubt")), None)
        body = render(
            "status.html",
            package=__package__,
            script=_SCRIPT,
            title=trouble or "outlen",
            time=sections.clock(now),
            sections={
                "up": up,
                "failing": failing if proxying else None,
                "verdict": sections.better_off(self._waits, failing) if proxying else None,
                "queue": sections.queue(snapshot) if proxying else None,
                "predictions": sections.predictions(snapshot, self._scores, adapting, learning),
                "details": sections.details(self._waits) if self._waits else None,
                "backends": sections.backends(snapshot) if proxying else None,
            },
            footer=f"This is outlen {outlen.__version__}. The page covers the last {WINDOW:,} requests since it "
            "started. For a longer period, record with `--domain D` and run `outlen waits`.",
        )
        self._page_fresh_until = time.monotonic() + min(_REST * (time.thread_time() - began), _MAX_PAGE_AGE_S)
        return body


def _visit(request: RequestView, status: str, latency_s: float, backend_queue_s: float = 0.0) -> Visit:
    return Visit(
        arrived=request.arrived,
        latency=latency_s,
        wait=request.held_s + backend_queue_s,
        held=request.held_s,
        tokens=math.nan,
        predicted=math.nan if request.predicted_tokens is None else request.predicted_tokens,
        mode="",
        status=status,
        llm=llm_label(request.llm),
        client=label(request.client),
        priority=request.priority,
        predictor=request.predictor,
        id=id_number(request.id),
        follows=id_number(request.follows),
        served_as=request.served_as,
        completion=request.kind == "completion",
        expected=request.expected_s,
    )
