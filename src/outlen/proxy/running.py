"""Listening, until a signal says to finish what is in flight and stop."""

import asyncio
import errno
import ipaddress
import logging
import signal
import sys
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress

from aiohttp import web
from yarl import URL

from outlen.common.display import plural
from outlen.errors import OutlenError, UsageError
from outlen.proxy.backends.replicas import MAX_HEADER_BYTES, Pool, Replica, parse_replicas
from outlen.proxy.forward import Proxy
from outlen.proxy.http.failover import Gate
from outlen.proxy.http.guard import host_guard, parse_listen, parse_proxies
from outlen.proxy.notices import Notices
from outlen.proxy.options import ServeOptions
from outlen.proxy.outcomes import Outcome
from outlen.proxy.queue.clients import Clients, load_secret
from outlen.proxy.queue.snapshot import WINDOW
from outlen.proxy.recording.recorder import Recorder

DRAIN_S = 300
IDLE_CONNECTION_S = 75  # also for half-sent headers; above the 60 s for which load balancers keep a connection
_THIS_MACHINE = {"localhost", "127.0.0.1", "::1", "0.0.0.0", "::"}


class Listener:
    """The proxy that `serve` and `collect-traces --listen` both run."""

    def __init__(self, options: ServeOptions, notices: Notices) -> None:
        """Check the options before anything is written, and then open the file of traces if there is to be one."""
        self._notices = notices
        self._host, self._port = host, port = parse_listen(options.listen)
        self._replicas = parse_replicas(options.backend, options.share_login)
        for url in (URL(replica.url) for replica in self._replicas):
            if url.port == port and (url.host == host or {url.host, host} <= _THIS_MACHINE):
                raise UsageError(f"--listen and --backend are both {host}:{port}. Give the proxy a port of its own.")
        self._guard, self._proxies = host_guard(host, options.allow_host), parse_proxies(options.trust_proxy)
        self.clients = Clients(load_secret(notices), options.priority, options.allow_high)
        self.recorder = Recorder(options, notices, self.clients.label) if options.records else None
        self.outcomes: deque[Outcome] = deque(maxlen=WINDOW)  # oldest first
        self.ended: dict[str, int] = {}  # once it has stopped: the generation requests, by how they ended

    def run(self, make_gate: Callable[[Pool], Gate] = Gate) -> None:
        """Serve until SIGTERM or Ctrl-C. A second signal cuts off the requests in flight."""
        _allow_more_connections()
        with self.recorder or nullcontext():
            asyncio.run(self._serve(make_gate))

    async def _serve(self, make_gate: Callable[[Pool], Gate]) -> None:
        signals, notices = _catch_signals(), self._notices
        pool = Pool(self._replicas, notices)
        gate = make_gate(pool)
        proxy = Proxy(gate, self._guard, notices, self.recorder, self._proxies, self.outcomes.append)
        server = web.Server(
            proxy.handle,
            handler_cancellation=True,  # how a client's disconnect reaches the queue and the backend
            auto_decompress=False,
            keepalive_timeout=IDLE_CONNECTION_S,
            access_log=None,
            logger=_quiet_logger(notices),
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
        )
        await asyncio.gather(*(pool.probe(replica, timeout_s=2) for replica in pool.replicas))
        runner = web.ServerRunner(server, shutdown_timeout=1)
        await runner.setup()
        background = asyncio.create_task(gate.run())
        try:
            site = await self._listen(runner)
            url = _announce(self._host, runner.addresses, pool.replicas, notices)
            if gate.queues and pool.replicas:
                notices.note(f"The status page is at {url}/outlen/")
            await signals.get()
            # aiohttp's own shutdown stops reading from every connection, which would strand an upload.
            proxy.drain()
            stopped = asyncio.create_task(site.stop())
            await self._drain(proxy, signals)
            stopped.cancel()
        finally:
            background.cancel()
            await runner.cleanup()
            await pool.close()
        self.ended = proxy.ended

    async def _listen(self, runner: web.ServerRunner) -> web.TCPSite:
        site = web.TCPSite(runner, self._host, self._port, backlog=1024)
        try:
            await site.start()
        except OSError as error:
            reasons = {errno.EADDRINUSE: "the port is in use", errno.EACCES: "that port needs privileges"}
            why = reasons.get(error.errno or 0, "that is not an address of this machine")
            raise OutlenError(f"Cannot listen on {self._host}:{self._port}: {why}. Choose another --listen.") from None
        return site

    async def _drain(self, proxy: Proxy, signals: asyncio.Queue[None]) -> None:
        if not proxy.in_flight:
            return
        count = plural(len(proxy.in_flight), "request")
        self._notices.note(f"Stopping after the {count} in flight. To cut that short, press Ctrl-C again.")
        waits = [asyncio.ensure_future(signals.get()), asyncio.ensure_future(asyncio.wait(set(proxy.in_flight)))]
        await asyncio.wait(waits, timeout=DRAIN_S, return_when=asyncio.FIRST_COMPLETED)
        left = [*waits, *proxy.in_flight]
        for task in left:
            task.cancel()
        await asyncio.wait(left)


def _announce(host: str, bound: Sequence[tuple[str, int]], replicas: Sequence[Replica], notices: Notices) -> URL:
    url = URL.build(scheme="http", host=host, port=bound[0][1])
    if not all(ipaddress.ip_address(address[0]).is_loopback for address in bound):
        notices.warn(
            "wide",
            f"{host} can be reached from the network, and outlen asks for no password: anyone who can connect can use "
            "the backend. Listen on 127.0.0.1, or use a firewall. Clients that come by name need --allow-host.",
        )
    behind = f" for {', '.join(replica.url for replica in replicas)}" if replicas else ""
    notices.note(f"Listening on {url}{behind}. Ctrl-C stops it.")
    return url


def _catch_signals() -> asyncio.Queue[None]:
    loop = asyncio.get_running_loop()
    signals: asyncio.Queue[None] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM):
        if sys.platform == "win32":
            signal.signal(number, lambda *_: loop.call_soon_threadsafe(signals.put_nowait, None))
        else:
            loop.add_signal_handler(number, signals.put_nowait, None)
    return signals


def _allow_more_connections() -> None:
    """Raise the limit on open files. Each stream takes two, and macOS starts a process with 256."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 10240 if hard == resource.RLIM_INFINITY else min(hard, 10240)
        if 0 <= soft < wanted:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _quiet_logger(notices: Notices) -> logging.Logger:
    """A logger for aiohttp that gives only an error's type. Its own reports may quote a credential."""

    class Brief(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            cause = record.exc_info[0].__name__ if record.exc_info and record.exc_info[0] else "no cause given"
            notices.warn("http", f"Could not handle a request ({cause}). Check that clients speak plain HTTP/1.1.")

    logger = logging.Logger("outlen.proxy", logging.WARNING)
    logger.addHandler(Brief())
    return logger
