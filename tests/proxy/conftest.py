"""`start` runs a proxy in a thread, where a test can see and set its state. `proxy` is `collect-traces --listen`."""

import asyncio
import math
import threading
import uuid
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest
from aiohttp import web

from outlen.importing.read import iter_traces
from outlen.proxy.backends import replicas
from outlen.proxy.backends.replicas import Pool, Replica
from outlen.proxy.forward import Proxy
from outlen.proxy.http import failover
from outlen.proxy.http.failover import Gate
from outlen.proxy.http.guard import host_guard
from outlen.proxy.http.relay import Refusal
from outlen.proxy.notices import Notices
from outlen.proxy.options import ServeOptions
from outlen.proxy.recording.recorder import Recorder
from support.proxy import Backend, Pending, chat, exchange, recording, until
from support.toy import toy_version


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
    monkeypatch.setattr(failover, "_UNAVAILABLE_PAUSE_S", 0.01)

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
            return list(iter_traces(file))

        it.send = lambda path, body=None, headers=None, method="POST": Pending(it.port, method, path, body, headers)
        it.up, it.traces = lambda: [replica.up for replica in it.pool.replicas], traces
        with Recorder(
            ServeOptions(["unused"], record=file), Notices(print, it.log.append), lambda call: ""
        ) as recorder:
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


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with recording(tmp_path_factory.mktemp("proxy"), "--domain", "chat", "--allow-host", "outlen") as both:
        yield both


@pytest.fixture
def backend(shared):
    yield shared[1]
    assert shared[1].idle


@pytest.fixture
def proxy(shared):
    # Traces are written in order, so once this one is in, none from an earlier test is still to come.
    marker = uuid.uuid4().hex
    exchange(*shared, chat(marker))
    until(lambda: marker in shared[0].file.read_text())
    shared[0].file.write_text("")
    return shared[0]


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    return toy_version(tmp_path_factory.mktemp("model") / "toy")
