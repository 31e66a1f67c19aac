"""Backends that fail, restart and hang, and clients that stop half way. The proxy runs in a thread,."""

import asyncio
import gzip
import json
import math
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest
from aiohttp import web

from outlen.proxy import dispatch, notices, relay, replicas
from outlen.proxy.forward import Proxy
from outlen.proxy.gate import Gate
from outlen.proxy.guard import host_guard
from outlen.proxy.intake import zstd
from outlen.proxy.notices import Notices
from outlen.proxy.recorder import Recorder
from outlen.proxy.relay import MAX_REQUEST_BYTES, Refusal
from outlen.proxy.replicas import Pool, Replica
from outlen.request.record import Request, ToolCall, Turn
from outlen.request.shape import shape_of
from outlen.traces.read import read_traces
from support.backends import fake_backend
from support.conversations import FORMS, SCHEMA
from support.proxy import Backend, Pending, Running, chat, ollama_line, recording, until
from support.toy import toy_version

PAGE = {"Origin": "http://page.example"}
ALLOWED = {"Access-Control-Allow-Origin": "http://page.example"}
SSE = {"Content-Type": "text/event-stream"}
VLLM = {"/v1/models": {"data": [{"id": "m", "owned_by": "vllm"}]}}


class FirstUsable(Gate):
    """A queue with no policy: any number of slots, and always the first replica that the pool offers."""

    queues, full, room = True, False, math.inf

    def check_room(self, size):
        if size > self.room:
            raise Refusal(429, "queue_full", "Full.", 1)

    async def admit(self, call):
        self.admitted.append(call)
        if self.full:
            raise Refusal(429, "queue_full", "Full.", 1)
        while not (usable := self.pool.usable(call)):
            await asyncio.sleep(0.01)
        return usable[0]


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setattr(replicas, "PROBE_EVERY_S", 0.1)
    monkeypatch.setattr(replicas, "PROBE_DOWN_EVERY_S", 0.02)
    monkeypatch.setattr(dispatch, "_UNAVAILABLE_PAUSE_S", 0.01)

    @contextmanager
    def running(backends, stall_s):
        it, ready = SimpleNamespace(log=[], loop=None), threading.Event()
        said, file = Notices(it.log.append, it.log.append), tmp_path / "traces.jsonl"

        async def main(recorder):
            it.pool = Pool([Replica(backend.url) for backend in backends], said)
            it.gate, it.loop, it.stop = FirstUsable(it.pool), asyncio.get_running_loop(), asyncio.Event()
            it.gate.admitted = []
            await asyncio.gather(*map(it.pool.probe, it.pool.replicas))
            watching = asyncio.create_task(it.pool.watch(stall_s, lambda: None))
            handle = Proxy(it.gate, host_guard("127.0.0.1"), said, recorder).handle
            server = web.Server(handle, handler_cancellation=True, auto_decompress=False)
            runner = web.ServerRunner(server, shutdown_timeout=0.1)
            await runner.setup()
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            it.port = runner.addresses[0][1]
            ready.set()
            await it.stop.wait()
            watching.cancel()
            await runner.cleanup()
            await it.pool.close()

        def traces(count):
            until(lambda: recorder.written >= count, f"{count} traces")
            return list(read_traces(file))

        it.send = lambda path, body=None, headers=None, method="POST": Pending(it.port, method, path, body, headers)
        it.up, it.traces = lambda: [replica.up for replica in it.pool.replicas], traces
        with Recorder(file, said, domain=None) as recorder:
            thread = threading.Thread(target=lambda: asyncio.run(main(recorder)))
            thread.start()
            assert ready.wait(60)
            try:
                yield it
            finally:
                it.loop.call_soon_threadsafe(it.stop.set)
                thread.join()

    with ExitStack() as stack:

        def start(count=1, pages=None, stall_s=600):
            backends = [stack.enter_context(Backend(pages=pages)) for _ in range(count)]
            return stack.enter_context(running(backends, stall_s)), *backends

        yield start


def served(proxy, backend, body=None, headers=None, path="/api/chat", **final):
    pending = proxy.send(path, body or chat("Soup?"), headers)
    seen = backend.next()
    seen.finish(**final)
    assert pending.answer().status == 200
    return seen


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
    proxy, backend = start(pages=dict(VLLM))
    pending, seen = proxy.send("/api/chat", chat("Soup?")), backend.next()
    if probe_says_so:
        backend.pages["/v1/models"] = 503
    seen.reply({"error": "Loading model"}, 503)
    if probe_says_so:
        until(lambda: proxy.up() == [False])
        backend.pages = VLLM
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


HALF = b"POST %b HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{"


@pytest.mark.parametrize("path", [b"/api/chat", b"/api/embed"])
def test_a_half_sent_request_times_out(start, monkeypatch, path):
    monkeypatch.setattr(relay, "UPLOAD_IDLE_S", 0.1)
    proxy, _ = start()
    with socket.create_connection(("127.0.0.1", proxy.port), 60) as client:
        client.sendall(HALF % path)
        assert b" 408 " in client.recv(100)


def test_a_half_sent_request_does_not_hold_up_sigterm(tmp_path):
    with recording(tmp_path) as (proxy, backend), socket.create_connection(("127.0.0.1", proxy.port)) as client:
        client.sendall(HALF % b"/api/chat")
        served(proxy, backend)
        proxy.terminate()
        assert proxy.process.wait(relay.UPLOAD_IDLE_S * 0.8) == 0


def test_uploads_under_way_count_against_the_queues_bytes(start):
    proxy, backend = start()
    proxy.gate.room, head = 300_000, (HALF % b"/api/chat").replace(b"99", b"200000")
    body = chat("x" * 200_000)

    def refused():
        with socket.create_connection(("127.0.0.1", proxy.port), 0.2) as second:
            second.sendall(head)
            try:
                return b" 429 " in second.recv(100)
            except TimeoutError:
                return False

    with socket.create_connection(("127.0.0.1", proxy.port)) as first:
        first.sendall(head + bytes(150_000))
        until(refused)
    until(lambda: not refused())
    assert served(proxy, backend, body).json == body


def test_a_response_is_continued_fetched_and_cancelled_where_it_was_made(start):
    proxy, one, two = start(2, VLLM)
    first = proxy.send("/v1/responses", {"input": "Soup?", "stream": True})
    one.next().reply({"error": "busy"}, 503)
    created = b'data: {"type":"response.created","response":{"id":"resp_1","status":"in_progress"}}\n\n'
    stream = two.next().start(headers=SSE).write(created)
    with first.response() as response:
        response.readline()
        for method, path, body in (
            ("POST", "/v1/responses/resp_1/cancel", None),
            ("GET", "/v1/responses/resp_1?stream=false", None),
            ("POST", "/v1/responses", {"input": "More", "previous_response_id": "resp_1"}),
            ("POST", "/v1/responses", {"input": "More", "previous_response_id": "resp_2"}),
        ):
            pending = proxy.send(path, body, method=method)
            two.next().reply({"id": "resp_2", "status": "completed"})
            assert pending.answer().status == 200 and one.idle
    stream.end()
    first.leave()


def test_a_response_from_before_a_restart_is_looked_for(start):
    proxy, one, two = start(2, VLLM)
    for method, path, body in (
        ("GET", "/v1/responses/r", None),
        ("POST", "/v1/responses", {"previous_response_id": "r"}),
    ):
        pending = proxy.send(path, body, method=method)
        one.next().reply({"error": "not found"}, 404)
        two.next().reply({"id": "other", "status": "completed"})
        assert pending.answer().status == 200


@pytest.mark.parametrize(("encoding", "pack"), [("gzip", gzip.compress), ("zstd", zstd.compress)], ids=["gzip", "zstd"])
def test_a_compressed_body_is_queued_and_traced_up_to_a_limit(start, encoding, pack):
    proxy, backend = start()
    headers, packed = {"Content-Encoding": encoding}, pack(json.dumps(chat("Soup?")).encode())
    seen = served(proxy, backend, packed, headers)
    assert (seen.body, seen.headers["Content-Encoding"]) == (packed, encoding)
    assert proxy.gate.admitted[0].shape.context_chars == 5 and proxy.traces(1)[0].prompt == "Soup?"

    seen = served(proxy, backend, pack(json.dumps(chat("?", stream=True)).encode()), headers, "/v1/chat/completions")
    assert seen.json["stream_options"] == {"include_usage": True} and "Content-Encoding" not in seen.headers
    assert served(proxy, backend, packed[:-9], headers).body == packed[:-9]
    assert proxy.send("/api/chat", pack(bytes(MAX_REQUEST_BYTES + 1)), headers).answer().status == 413


def test_other_spellings_are_queued_and_traced(start):
    proxy, backend = start()
    served(proxy, backend, {"Model": "m", "Messages": [{"Role": "user", "Content": "one"}]})
    assert served(proxy, backend, chat("two"), path="/ollama//api/chat").path == "/ollama//api/chat"
    served(proxy, backend, {"text": "three"}, path="/generate")
    served(proxy, backend, {"duration": "30d"}, path="/key/generate")
    assert len(proxy.gate.admitted) == 3 and [trace.prompt for trace in proxy.traces(3)] == ["one", "two", "three"]


def test_an_unknown_route_that_keeps_taking_long_is_named_once(start, monkeypatch):
    monkeypatch.setattr(notices, "SLOW_S", 0)
    proxy, backend = start()
    for path in ["/v2/talk?key=secret", "/api/pull"] * 5:
        served(proxy, backend, path=path)
    (warning,) = proxy.log
    assert "'/v2/talk'" in warning


@pytest.mark.parametrize(
    ("pages", "path", "options", "cap"),
    [
        (None, "/v1/chat/completions", {"max_completion_tokens": 5}, None),
        (None, "/v1/chat/completions", {"max_completion_tokens": 5, "max_tokens": 9}, 9),
        (VLLM, "/v1/chat/completions", {"max_completion_tokens": 5, "max_tokens": 9}, 5),
        (VLLM, "/v1/chat/completions", {"n_predict": 5, "options": {"num_predict": 5}}, None),
        (None, "/api/chat", {"max_tokens": 5}, None),
        (None, "/api/chat", {"options": {"num_predict": 50.0}}, 50),
    ],
)
def test_only_the_cap_that_the_backend_obeys_counts(start, pages, path, options, cap):
    proxy, backend = start(pages=pages)
    served(proxy, backend, chat("Soup?", **options), path=path)
    assert proxy.gate.admitted[0].shape.max_tokens == proxy.traces(1)[0].max_tokens == cap


def test_no_prompt_is_stored_from_a_client_that_the_backend_has_not_let_in(start):
    proxy, backend = start()
    good, bad, new = ({"Authorization": f"Bearer {key}"} for key in ("good", "bad", "new"))
    served(proxy, backend, chat("accepted"), good)
    pending = proxy.send("/api/chat", chat("refused"), bad)
    backend.next().reply(b"", 401)
    assert pending.answer().status == 401
    proxy.gate.full = True
    for headers in (bad, good | PAGE, new, good):
        pending = proxy.send("/api/chat", chat("full"), headers)
        if "Origin" in headers:
            backend.next().reply(b"", 403)
        assert pending.answer().status == 429
    assert [trace.prompt for trace in proxy.traces(3)] == ["accepted", "[not stored]", "full"]


def test_a_page_that_the_backend_allows_can_read_the_proxys_errors(start, monkeypatch):
    proxy, backend = start()
    proxy.gate.full = True
    for page, verdict in ((PAGE, ALLOWED), ({"Origin": "http://other.example"}, {})):
        for first in (True, False):
            pending = proxy.send("/api/chat", chat("Soup?"), page)
            if first:
                seen = backend.next()
                assert (seen.method, seen.headers["Origin"]) == ("OPTIONS", page["Origin"])
                seen.reply(b"", 200 if verdict else 403, verdict)
            assert pending.answer().headers["Access-Control-Allow-Origin"] == verdict.get("Access-Control-Allow-Origin")
    monkeypatch.setattr(replicas, "OUTAGE_S", 0)
    proxy.gate.full = False
    backend.die()
    for method, status in (("OPTIONS", 204), ("POST", 502)):
        answer = proxy.send("/api/chat", chat("Soup?"), PAGE, method).answer()
        assert (answer.status, answer.headers["Access-Control-Allow-Origin"]) == (status, PAGE["Origin"])


def test_compiling_a_grammar_is_not_waiting(start):
    proxy, backend = start()
    slow = {"total_duration": 3000 * 10**9, "eval_duration": 10**9}
    served(proxy, backend, chat("idle", format=SCHEMA), **slow)
    first, ahead = proxy.send("/api/chat", chat("ahead")), backend.next()
    second, behind = proxy.send("/api/chat", chat("behind", format=SCHEMA)), backend.next()
    time.sleep(0.05)
    for pending, seen in ((first, ahead), (second, behind)):
        seen.finish(**slow)
        pending.answer()
    idle, plain, waited = proxy.traces(3)
    assert (idle.queue_ms, plain.queue_ms) == (0, 2_999_000) and 50 <= waited.queue_ms <= waited.latency_ms


@pytest.mark.parametrize("protocol", FORMS, ids=lambda protocol: protocol.path)
def test_an_agents_steps_share_a_group_and_its_tasks_do_not(start, protocol):
    proxy, backend = start()
    step = (Turn("assistant", "", (ToolCall("look"),)), Turn("tool", "42\nA reminder"))
    talks = [
        (
            Turn("user", "<cwd>/home</cwd>"),
            Turn("user", task),
            *step * 2,
            Turn("assistant", "Ok"),
            Turn("user", "Go on"),
            *step,
        )
        for task in ("Fix it", "Test it")
    ]
    asked = [Request(turns[:end], "Be an agent.", max_tokens=99) for end in (2, 4, 6, 8, 10) for turns in talks]
    for request in asked:
        served(proxy, backend, FORMS[protocol](request), path=protocol.path)
    traces = proxy.traces(len(asked))
    groups = [trace.group for trace in traces]
    assert groups == groups[:2] * 5 and groups[0] != groups[1]
    assert [(each.prompt, each.tool_steps) for each in traces] == [
        (s.prompt, s.tool_steps) for s in map(shape_of, asked)
    ]


LLAMA = {"/v1/models": {"data": [{"id": "m", "owned_by": "llamacpp"}]}, "/props": {"total_slots": 4}}


@pytest.mark.parametrize(
    ("pages", "facts", "repeated"),
    [
        (None, ("ollama", True, None, {"m"}), "/api/ps"),
        (LLAMA, ("llama.cpp", False, 4, None), "/v1/models"),
        (LLAMA | {"/props": 401}, ("llama.cpp", False, None, None), "/v1/models"),
        ({"/v1/models": {"data": [{"owned_by": "sglang"}]}}, ("sglang", False, None, None), "/v1/models"),
        ({"/v1/models": {"data": [{"owned_by": "llama-swap"}]}}, ("other", True, None, None), "/api/version"),
        ({"/v1/models": 401}, ("other", True, None, None), "/api/version"),
    ],
)
def test_what_a_server_tells_and_what_asking_costs_it(start, pages, facts, repeated):
    proxy, backend = start(pages=pages)
    (replica,), asked = proxy.pool.replicas, len(backend.probed)
    until(lambda: len(backend.probed) >= asked + 2)
    assert (replica.server, replica.swaps, replica.slots, replica.resident) == facts and replica.up
    assert set(backend.probed[asked:]) == {repeated} and "/health" not in backend.probed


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
