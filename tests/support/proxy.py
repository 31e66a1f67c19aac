"""The proxy as a real process, and a backend that does on demand what real ones do only by accident."""

import http.client
import json
import queue
import re
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from support.forked import Forked

PATIENCE_S = 45


def until(condition, what="the condition"):
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)
    return value


def chat(text, model="m", **more):
    return {"model": model, "messages": [{"role": "user", "content": text}], **more}


def ollama_line(text="", **final):
    line = {"model": "m", "message": {"role": "assistant", "content": text}, "done": bool(final), **final}
    return json.dumps(line).encode() + b"\n"


@dataclass
class Answer:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class Pending:
    """A request that has been sent. The test decides when to read its answer, or to leave."""

    def __init__(self, port, method, path, body=None, headers=None):
        self.connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE_S)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        self.connection.request(method, path, data, headers or {})

    def response(self):
        return self.connection.getresponse()

    def answer(self):
        try:
            response = self.response()
            return Answer(response.status, response.headers, response.read())
        finally:
            self.leave()

    def leave(self):
        self.connection.close()


class Running:
    """`outlen ...` in a process of its own, on a port of the system's choosing.

    With `env` or `python`, a new interpreter runs it, which takes ten times as long to start. Without them,
    `constants` can shorten a wait, as in {"proxy.config.POLL_S": 0.05}.
    """

    def __init__(self, *args, traces=None, listen="127.0.0.1:0", env=None, python=None, constants=None):
        self.file = traces
        self._out, self._log = tempfile.NamedTemporaryFile(), tempfile.NamedTemporaryFile()  # noqa: SIM115
        args = [*map(str, args), "--listen", listen, "--json"]
        if env or python:
            command = [python or sys.executable, "-m", "outlen", *args]
            self.process = subprocess.Popen(command, stdout=self._out, stderr=self._log, env=env)
        else:
            self.process = Forked(args, self._out, self._log, constants or {})

    def __enter__(self):
        def listening():
            assert self.process.poll() is None, self.log
            return re.search(r"Listening on (http://\S+:(\d+))[ .]", self.log)

        try:
            match = until(listening, "the proxy to listen")
        except BaseException:
            self.process.kill()
            raise
        self.url, self.port = match[1], int(match[2])
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self._out.close()
        log = self.log
        self._log.close()
        assert "Traceback" not in log, log
        assert "Could not handle" not in log or getattr(self, "expects_bad_http", False), log

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def terminate(self):
        self.process.send_signal(signal.SIGTERM)

    def result(self):
        assert self.process.wait(PATIENCE_S) == 0, self.log
        return json.loads(Path(self._out.name).read_text())

    def send(self, path, body=None, headers=None, method="POST"):
        return Pending(self.port, method, path, body, headers)

    def get(self, path, headers=None):
        return self.send(path, None, headers, "GET").answer()

    def traces(self, count=0):
        """Wait until the file has this many."""

        def read():
            rows = [json.loads(line) for line in self.file.read_text().split("\n")[:-1]]
            return len(rows) >= count and (rows,)

        return until(read, f"{count} traces")[0]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics").body.decode())
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        assert samples, f"no metric {name}"
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def enqueue(self, path, body, headers=None):
        """Send a request, and wait until it is in the queue."""
        depth = self.get("/health").json["queue_depth"]
        pending = self.send(path, body, headers)
        until(lambda: self.get("/health").json["queue_depth"] > depth, "the request to be queued")
        return pending


class Seen:
    """A request at the backend. The test writes the reply itself, piece by piece."""

    def __init__(self, handler):
        self.method, self.path, self.headers = handler.command, handler.path, handler.headers
        self.file, self._socket = handler.rfile, handler.connection
        self.done = threading.Event()
        self._body = None

    def read_chunk(self):
        chunk = self.file.read(int(self.file.readline(), 16))
        self.file.readline()
        return chunk

    @property
    def body(self):
        if self._body is None:
            chunked = self.headers["Transfer-Encoding"] == "chunked"
            size = int(self.headers["Content-Length"] or 0)
            self._body = b"".join(iter(self.read_chunk, b"")) if chunked else self.file.read(size)
        return self._body

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def prompt(self):
        return self.json["messages"][-1]["content"]

    def start(self, status=200, headers=None):
        self.body  # noqa: B018  (closing on unread bytes would reset the connection)
        fields = {"Content-Type": "application/json", **(headers or {}), "Connection": "close"}
        self._chunked = "Content-Length" not in fields
        fields |= {"Transfer-Encoding": "chunked"} if self._chunked else {}
        lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        self._socket.sendall(f"HTTP/1.1 {status} Whatever\r\n{lines}\r\n".encode())
        return self

    def write(self, chunk):
        if chunk:
            self._socket.sendall(b"%x\r\n%b\r\n" % (len(chunk), chunk) if self._chunked else chunk)
        return self

    def end(self):
        if self._chunked:
            self._socket.sendall(b"0\r\n\r\n")
        self.done.set()

    def reply(self, body, status=200, headers=None):
        # The proxy hangs up as soon as it sees an error that it will retry.
        with suppress(ConnectionError) if status >= 400 else nullcontext():
            self.start(status, headers).write(json.dumps(body).encode() if isinstance(body, dict) else body).end()
        self.done.set()

    def finish(self, tokens=5, **more):
        self.reply(ollama_line("Hi") + ollama_line(done_reason="stop", eval_count=tokens, **more))

    def drop(self):
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self.done.set()

    def wait_for_disconnect(self):
        self.body  # noqa: B018
        assert select.select([self._socket], [], [], PATIENCE_S)[0], "the backend was never told"
        assert self._socket.recv(1) == b""
        self.done.set()


class Backend:
    """Answers the proxy's health checks as Ollama would, and hands every other request to the test."""

    def __init__(self, port=0, pages=None):
        """`pages` makes it another kind of server: it maps a path to a reply or a status, and the rest are 404."""
        self.loaded, self.hung, self.pages, self.probed = ["m"], False, pages, []
        self.probed_as = set()  # the probes' Authorization headers
        self._requests, self._all = queue.Queue(), []
        backend = self

        class Handler(BaseHTTPRequestHandler):
            def any_method(self):
                seen = Seen(self)
                backend._all.append(seen)
                if not self.headers.get("User-Agent", "").startswith("outlen/") or self.command == "OPTIONS":
                    backend._requests.put(seen)
                elif not backend.hung:
                    backend.probed.append(self.path)
                    backend.probed_as.add(self.headers["Authorization"])
                    ollama = {"version": "0", "models": [{"name": f"{name}:latest"} for name in backend.loaded]}
                    page = ollama if backend.pages is None else backend.pages.get(self.path, 404)
                    with suppress(OSError):
                        seen.reply(*((b"", page) if isinstance(page, int) else (page,)))
                    return
                seen.done.wait()

            do_GET = do_POST = do_PUT = do_DELETE = do_HEAD = do_OPTIONS = any_method

        class Server(ThreadingHTTPServer):
            request_queue_size = 512

        self._server = Server(("127.0.0.1", port), Handler)
        self.port = self._server.server_port
        self.url = f"http://127.0.0.1:{self.port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def next(self):
        return self._requests.get(timeout=PATIENCE_S)

    @property
    def idle(self):
        return self._requests.empty()

    def die(self):
        self._server.shutdown()
        self._server.server_close()
        for seen in self._all:
            seen.drop()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.die()


@contextmanager
def recording(folder, *args, backend=None):
    """`collect-traces --listen` in front of a fake backend."""
    file = folder / "private" / "traces.jsonl"
    with (
        backend or Backend() as fake,
        Running("collect-traces", "--backend", fake.url, "--out", file, *args, traces=file) as proxy,
    ):
        yield proxy, fake


VLLM_PAGES = {"/v1/models": {"data": [{"id": "m", "owned_by": "vllm"}]}}


def served(proxy, backend, body=None, headers=None, path="/api/chat", **final):
    pending = proxy.send(path, body or chat("Soup?"), headers)
    seen = backend.next()
    seen.finish(**final)
    assert pending.answer().status == 200
    return seen


def exchange(proxy, backend, body, headers=None, path="/api/chat"):
    pending = proxy.send(path, body, headers)
    seen = backend.next()
    seen.finish()
    assert pending.answer().status == 200
    return seen


def assert_nothing_recorded(proxy, backend):
    exchange(proxy, backend, chat("marker"))
    assert [trace["prompt"] for trace in proxy.traces(1)] == ["marker"]


THREE_SLOTS = {"/v1/models": {"data": [{"id": "m", "owned_by": "llamacpp"}]}, "/props": {"total_slots": 3}}


QUICK_PROBES = {"proxy.backends.replicas.PROBE_EVERY_S": 0.3, "proxy.backends.replicas.PROBE_TIMEOUT_S": 1}
