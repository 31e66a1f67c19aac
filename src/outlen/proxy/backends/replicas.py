"""The backends behind the proxy: reaching them, and knowing which are alive."""

import asyncio
import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import aiohttp
from cachetools import LRUCache
from yarl import URL

from outlen.errors import UsageError
from outlen.protocols.client.sending import (
    CONNECT_TIMEOUT_S,
    USER_AGENT,
    describe_failure,
    json_object,
    parse_address,
    read_some,
)
from outlen.proxy.backends.probe import BackendFacts
from outlen.proxy.call import Call
from outlen.proxy.notices import Notices

PROBE_EVERY_S = 2.0
PROBE_DOWN_EVERY_S = 0.25  # requests may be waiting for it
PROBE_TIMEOUT_S = 5.0
SILENT_PROBES = 3  # one slow answer from a machine under load does not make it dead
OUTAGE_S = 30.0  # how long requests wait when no replica is alive: enough for a restart and a model's load
FAILURES_TO_EJECT = 3
EJECT_S = 30.0
FIRST_BYTE_STALLS = 3  # a load, a prefill and all of an answer that is not streamed come before the first byte
UNAVAILABLE = (502, 503, 504)
MAX_HEADER_BYTES = 64 * 1024
_REMEMBERED_RESPONSES = 50_000


@dataclass(eq=False)
class Replica(BackendFacts):
    """One backend: its address, its health and the calls that it has."""

    url: str  # safe to print
    login: str | None = field(default=None, repr=False)  # from a user:password@ in --backend
    shares_login: bool = False  # with clients that send no Authorization; else only outlen's own probes use it
    refused_probe: bool = False  # with 401 or 403
    alive: bool = True  # as far as probes and connections tell
    failures: int = 0  # requests in a row that it failed and another replica served
    ejected_until: float = -math.inf
    unavailable: tuple[float, float] | None = None  # the first and the latest of its 503s in a row
    wants_usage: bool = True  # whether to add `include_usage` to streams
    calls: dict[Call, asyncio.Timeout] = field(default_factory=dict)  # those that it has, each with a way to end it

    def __post_init__(self) -> None:
        self._base = str(URL(self.url)).rstrip("/")

    @property
    def up(self) -> bool:
        """Whether it is alive and has not been ejected for failing requests."""
        return self.alive and time.monotonic() >= self.ejected_until

    @property
    def may_demand_key(self) -> bool:
        """Whether it has a login, has refused a probe, or has yet to answer one."""
        return bool(self.login) or self.refused_probe or self.server is None

    @property
    def own_headers(self) -> dict[str, str]:
        """The headers of the requests that outlen makes itself."""
        headers = {"User-Agent": USER_AGENT}
        if self.login:
            headers["Authorization"] = self.login
        return headers

    def target(self, raw_path: str) -> URL:
        """The URL of a path on it. `raw_path` starts with a slash, so nothing in it can name another host."""
        return URL(self._base + raw_path, encoded=True)

    def note_headers(self, headers: Mapping[str, str]) -> None:
        """Learn from a reply's headers whether streams need `include_usage`."""
        # llama-server always counts in `timings`, and asking for usage would move those into the hidden chunk.
        if headers.get("Server", "").startswith("llama.cpp"):
            self.wants_usage = False

    def cut_off(self, silent_s: float, unanswered_s: float) -> None:
        """End each answer that has stood still for `silent_s`, and each call that has had none for `unanswered_s`."""
        now = time.monotonic()
        for call, timeout in self.calls.items():
            overdue = now - call.heard > silent_s if call.heard else now - (call.sent or now) > unanswered_s
            if overdue and not timeout.expired():
                timeout.reschedule(0)

    def ended(self, call: Call) -> None:
        """Note that a call has ended. Those sent after it may have been waiting for it until now."""
        for other in self.calls:
            if call.sent and other.sent and other.sent > call.sent:
                other.behind_s = time.monotonic() - other.sent


def parse_replicas(backends: Sequence[str], share_login: bool = False) -> list[Replica]:
    """Make a replica of each value of --backend."""
    replicas: list[Replica] = []
    for address in map(parse_address, backends):
        # Clients add /v1 themselves. And a key from the environment is never lent to them: they send their own.
        url, given = address.url.removesuffix("/v1"), address.authorization or ""
        if any(replica.url == url for replica in replicas):
            raise UsageError(f"--backend {url} is given twice. To send it more requests at once, raise --slots.")
        replicas.append(Replica(url, given if given.startswith("Basic ") else None, share_login))
    if share_login and not any(replica.login for replica in replicas):
        raise UsageError("--share-login needs a login to share. Put user:password@ in --backend, or leave it out.")
    return replicas


async def _refuse_redirect(_session: object, _context: object, hop: aiohttp.TraceRequestRedirectParams) -> None:
    """A WebSocket handshake has no `allow_redirects`, and nothing but the backend may be contacted."""
    hop.response.close()
    raise aiohttp.WSServerHandshakeError(hop.response.request_info, (), status=hop.response.status)


def _backend_session(*, reuse: bool) -> aiohttp.ClientSession:
    """A client that adds nothing, decodes nothing and remembers no cookie."""
    # Idle connections are dropped before the 5 s after which llama-server and vLLM drop them.
    pool: dict[str, Any] = {"keepalive_timeout": 3} if reuse else {"force_close": True}
    redirects = aiohttp.TraceConfig()
    redirects.on_request_redirect.append(_refuse_redirect)
    return aiohttp.ClientSession(
        trace_configs=None if reuse else [redirects],
        connector=aiohttp.TCPConnector(limit=0, **pool),
        # No read time-out: a stream's headers come only with its first token, after any queue and model load.
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_TIMEOUT_S),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        max_field_size=MAX_HEADER_BYTES,
    )


class _ProbeUnavailable(Exception):
    """A probe got 502, 503 or 504."""


class Pool:
    """All replicas, their health and the connections to them. Make it inside the event loop."""

    def __init__(self, replicas: Sequence[Replica], notices: Notices) -> None:
        self.replicas, self._notices = replicas, notices
        self.session = _backend_session(reuse=True)
        self.fresh_session = _backend_session(reuse=False)  # for a request that could not be sent twice
        self.responses: LRUCache[str, str] = LRUCache(_REMEMBERED_RESPONSES)  # the URL that holds each, by id
        self.watched = False  # only then is a replica's return noticed, so that a call can wait for it
        self._outage_until = -math.inf
        self._identified: set[Replica] = set()  # since they were last down
        self._went_down = {replica: asyncio.Event() for replica in replicas}

    async def close(self) -> None:
        await self.session.close()
        await self.fresh_session.close()

    def usable(self, call: Call | None = None) -> Sequence[Replica]:
        """Where a call may go now. Nowhere during a short outage; after it, anywhere, so as to fail promptly."""
        alive = [each for each in self.replicas if each.alive]
        if not alive:
            return [] if self.in_outage() else self.replicas
        healthy = [each for each in alive if each.up] or alive
        if call is None:
            return healthy
        if pinned := [each for each in alive if each.url == call.pinned]:
            return pinned
        return [each for each in healthy if each.url not in call.failed_on] or healthy

    def in_outage(self) -> bool:
        """Whether no replica is alive, and that is recent enough to wait out."""
        waits = self.watched and time.monotonic() < self._outage_until
        return waits and not any(each.alive for each in self.replicas)

    def has_untried(self, call: Call) -> bool:
        """Whether there is a replica left on which the call has not failed."""
        return any(each.alive and each.url not in call.failed_on for each in self.usable(call))

    def note_response(self, call: Call, replica: Replica) -> None:
        """Remember which replica holds a call's response, for the requests that continue, fetch or cancel it."""
        if len(self.replicas) > 1 and call.stored_id:
            self.responses[call.stored_id] = replica.url

    def mark_down(self, replica: Replica, why: str, *, starting: bool = False) -> None:
        """Stop using a replica until it answers again. `starting` says that it is loading, not missing."""
        if not replica.alive:
            return
        replica.alive, replica.resident = False, None
        if replica.server or starting:  # an address that has never answered is more likely wrong than restarting
            self._outage_until = time.monotonic() + OUTAGE_S
        self._identified.discard(replica)
        self._went_down[replica].set()
        self._notices.warn(
            f"down {replica.url}", f"The backend {replica.url} is down: {why}. Check that it is running."
        )

    def mark_up(self, replica: Replica) -> None:
        """Use a replica again."""
        if not replica.alive:
            replica.alive = True
            self._notices.note(f"The backend {replica.url} is back.")

    def served(self, replica: Replica, failed: Mapping[Replica, str]) -> None:
        """Note that `replica` served a request, and count it against those that `failed` it.

        A request that no replica serves counts against none, as the fault is its own.
        """
        replica.failures = 0
        for other, why in failed.items():
            if other is not replica:
                other.failures += 1
            if other.failures >= FAILURES_TO_EJECT and other.up:
                other.ejected_until = time.monotonic() + EJECT_S
                message = f"The backend {other.url} fails requests that others serve ({why}), so it is left out"
                self._notices.warn(f"eject {other.url}", f"{message} for {EJECT_S:g} s at a time. Look in its log.")

    async def watch(self, stall_s: float, changed: Callable[[], None]) -> None:
        """Probe the replicas and cut off what hangs, until cancelled. `changed` is called when `usable` may differ."""

        async def watch_one(replica: Replica) -> None:
            while True:
                await self.check(replica)
                replica.cut_off(stall_s, FIRST_BYTE_STALLS * stall_s)
                changed()
                self._went_down[replica].clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(PROBE_EVERY_S - PROBE_DOWN_EVERY_S if replica.alive else 0):
                        await self._went_down[replica].wait()
                await asyncio.sleep(PROBE_DOWN_EVERY_S)

        self.watched = True
        await asyncio.gather(*map(watch_one, self.replicas))

    async def probe(self, replica: Replica, timeout_s: float = PROBE_TIMEOUT_S) -> bool:
        """Learn whether it is alive, what it is and what it has loaded. False when it does not answer in time."""
        get = partial(self._get, replica)
        try:
            async with asyncio.timeout(timeout_s):
                if replica not in self._identified:
                    await replica.identify(get)
                    self._identified.add(replica)
                await replica.refresh(get)
        except TimeoutError:
            return False
        except aiohttp.ClientError as failure:
            self.mark_down(replica, describe_failure(failure))
        except _ProbeUnavailable as failure:
            self.mark_down(replica, f"it answers HTTP {failure}", starting=True)
        else:
            self.mark_up(replica)
        return True

    async def check(self, replica: Replica) -> None:
        """Probe it. If it hangs, take it out, and free its requests, since their clients can be served elsewhere."""
        for _ in range(SILENT_PROBES):
            if await self.probe(replica, PROBE_TIMEOUT_S):
                return
        self.mark_down(replica, "it has stopped answering")
        if any(other.alive for other in self.replicas):
            replica.cut_off(SILENT_PROBES * PROBE_TIMEOUT_S, unanswered_s=0)

    async def _get(self, replica: Replica, path: str) -> dict[str, Any]:
        url, headers = replica.target(path), replica.own_headers
        async with self.fresh_session.get(url, headers=headers, allow_redirects=False) as response:
            if response.status in UNAVAILABLE:
                raise _ProbeUnavailable(response.status)
            replica.note_headers(response.headers)
            replica.refused_probe |= response.status in (401, 403)
            return json_object(response.status, await read_some(response))
