"""Backends that fail, restart and hang."""

import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from aiohttp import web

from outlen.proxy.backends import replicas
from support.backends import fake_backend
from support.proxy import VLLM_PAGES, Backend, Running, chat, ollama_line, served, until
from support.toy import toy_version


def test_a_replica_that_fails_what_others_serve_is_left_out_and_tried_again_later(start):
    proxy, bad, good = start(2)

    def fails_over():
        pending = proxy.send("/api/chat", chat("Soup?"))
        bad.next().reply({"error": "CUDA error"}, 500)
        good.next().finish()
        assert pending.answer().status == 200

    for _ in range(replicas.FAILURES_TO_EJECT):
        assert proxy.up() == [True, True]
        fails_over()
    probes = len(bad.probed)
    until(lambda: len(bad.probed) > probes + 1)  # which it passes
    served(proxy, good)
    assert proxy.up() == [False, True] and "HTTP 500" in proxy.log[0]
    proxy.pool.replicas[0].ejected_until = 0
    fails_over()
    assert proxy.up() == [False, True]


def test_a_request_that_fails_everywhere_takes_no_replica_out(start):
    proxy, *backends = start(3)
    for _ in range(replicas.FAILURES_TO_EJECT + 1):
        pending = proxy.send("/api/chat", chat("Poison"))
        for backend in backends:
            backend.next().reply({"error": "bad template"}, 500)
        assert pending.answer().json == {"error": "bad template"}
    assert proxy.up() == [True] * 3


def test_requests_wait_out_a_restart_but_not_a_long_outage(start, monkeypatch):
    proxy, backend = start()
    running, _ = proxy.send("/api/chat", chat("running")), backend.next()
    backend.die()
    waiting = proxy.send("/api/chat", chat("waiting"))
    until(lambda: proxy.up() == [False] and len(set(proxy.gate.admitted)) == 2)
    with Backend(backend.port) as again:
        for _ in range(2):
            again.next().finish()
        assert running.answer().status == waiting.answer().status == 200
        monkeypatch.setattr(replicas, "OUTAGE_S", 0.2)
    assert proxy.send("/api/chat", chat("late")).answer().status == 502


@pytest.mark.parametrize("probe_says_so", [True, False])
def test_requests_wait_while_the_backend_loads(start, probe_says_so):
    proxy, backend = start(pages=dict(VLLM_PAGES))
    pending, seen = proxy.send("/api/chat", chat("Soup?")), backend.next()
    if probe_says_so:
        backend.pages["/v1/models"] = 503
    seen.reply({"error": "Loading model"}, 503)
    if probe_says_so:
        until(lambda: proxy.up() == [False])
        backend.pages = VLLM_PAGES
    else:
        for _ in range(5):
            backend.next().reply({"error": "Loading model"}, 503)
    backend.next().finish()
    assert pending.answer().status == 200


def test_busy_is_no_outage(start):
    proxy, one, two = start(2)
    pending = proxy.send("/api/chat", chat("Soup?"))
    for backend in (one, two):
        backend.next().reply({"error": "server busy, please try again"}, 503)
    assert pending.answer().status == 503
    for _ in range(replicas.FAILURES_TO_EJECT):
        pending = proxy.send("/api/chat", chat("Soup?"))
        one.next().reply({"error": "The request queue is full."}, 503)
        two.next().finish()
        assert pending.answer().status == 200
    assert proxy.up() == [True, True] and proxy.log == []


def test_a_cloud_model_takes_no_slot_and_its_failure_is_not_the_replicas(start):
    tags = {"models": [{"name": "mine:latest", "remote_host": "https://cloud.example"}, {"name": "m:latest"}]}
    proxy, one, two = start(2, {"/api/version": {"version": "0"}, "/api/tags": tags})
    for model in ("gpt-oss:120b-cloud", "glm:cloud", "mine"):
        pending = proxy.send("/api/chat", chat("Soup?", model))
        one.next().reply({"error": "upstream"}, 502)
        assert pending.answer().status == 502
    assert proxy.gate.admitted == [] and proxy.up() == [True, True] and two.idle
    served(proxy, one)
    assert len(proxy.gate.admitted) == 1 and len(proxy.traces(4)) == 4


def test_a_request_that_hangs_before_its_first_byte_is_cut_off(start):
    proxy, backend = start(stall_s=0.1)
    pending = proxy.send("/api/chat", chat("Soup?"))
    backend.next().wait_for_disconnect()
    answer = pending.answer()
    assert answer.status == 504 and "--stall-timeout" in answer.json["error"] and proxy.up() == [True]
    pending = proxy.send("/api/chat", chat("Only headers"))
    backend.next().start().wait_for_disconnect()
    pending.leave()
    assert proxy.traces(2)[1].error == "the answer stalled"


def test_a_hung_replica_frees_its_requests_and_loses_only_answers_that_stand_still(start, monkeypatch):
    proxy, hung, healthy = start(2)
    moving, stream = proxy.send("/api/chat", chat("moving")), hung.next().start().write(ollama_line("a"))
    response = moving.response()
    proxy.gate.admitted[0].heard = math.inf
    stalled, still = proxy.send("/api/chat", chat("stalled")), hung.next().start().write(ollama_line("a"))
    unbegun, _ = proxy.send("/api/chat", chat("unbegun")), hung.next()
    until(lambda: proxy.gate.admitted[1].heard)
    proxy.gate.admitted[0].heard = math.inf
    monkeypatch.setattr(replicas, "PROBE_TIMEOUT_S", 0.2)
    hung.hung = True
    healthy.next().finish()
    still.wait_for_disconnect()
    stalled.leave()
    stream.write(ollama_line(done_reason="stop")).end()
    assert unbegun.answer().status == 200 and b"stop" in response.read() and proxy.up() == [False, True]
    moving.leave()


def test_serve_loses_no_request_to_a_replica_that_fails_them_all(tmp_path):
    with fake_backend(token_s=0.002) as one, fake_backend() as bad, fake_backend(token_s=0.002) as two:
        failed = []
        bad.intercept = lambda request: (
            failed.append(1) or web.json_response({"error": "CUDA"}, status=500) if request.method == "POST" else None
        )
        flags = ("--backend", one.url, bad.url, two.url, "--slots", 1, "--model", toy_version(tmp_path / "toy"))
        with Running("serve", *flags) as proxy, ThreadPoolExecutor(8) as clients:
            statuses = clients.map(lambda n: proxy.send("/api/chat", chat(f"Soup {n}?")).answer().status, range(96))
            assert list(statuses) == [200] * 96 and 0 < len(failed) < 30
            assert proxy.get("/health").json["status"] == "degraded"


SHORT, LONG = "s", "l" * 200


def test_replicas_share_a_queue_and_a_failure_is_retried_only_before_the_first_byte(toy):
    with ExitStack() as stack:
        one, two = stack.enter_context(Backend()), stack.enter_context(Backend())
        proxy = stack.enter_context(Running("serve", "--backend", one.url, two.url, "--model", toy, "--slots", 3))
        pending, seen = [], []
        for number, backend in enumerate([one, two] * 3):
            pending.append(proxy.send("/api/chat", chat(str(number))))
            seen.append(backend.next())
        waiting = proxy.enqueue("/api/chat", chat(LONG))
        seen[0].start().write(ollama_line("a"))
        seen[2].start()  # headers alone have not reached the client
        begun = pending[0].response()
        assert begun.readline() == ollama_line("a")
        one.die()
        with pytest.raises(Exception, match="IncompleteRead"):
            begun.read()
        until(lambda: proxy.metric("outlen_queue_depth") == 3)
        assert proxy.get("/health").json["status"] == "degraded"
        assert (proxy.metric("outlen_replica_up", replica=one.url), proxy.metric("outlen_retries_total")) == (0, 2)

        listing = proxy.send("/api/tags", method="GET")
        two.next().reply(b"ok")
        assert listing.answer().body == b"ok"

        one = stack.enter_context(Backend(one.port))
        retried = [one.next() for _ in range(3)]
        assert {each.prompt for each in retried} == {"2", "4", LONG}
        for each in (*retried[1:], *seen[1::2]):
            each.finish()
        retried[0].reply({"error": "Loading model"}, 503)
        two.next().finish()
        assert {each.answer().status for each in (*pending[1:], waiting)} == {200}

        one.die()
        two.die()
        until(lambda: proxy.get("/health").status == 503)
        assert proxy.metric("outlen_slots_active") == 0
