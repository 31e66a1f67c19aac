"""The backends behind the proxy: reaching them, and knowing which are alive."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import aiohttp
from yarl import URL

from outlen.backends.address import parse_address
from outlen.backends.client import CONNECT_TIMEOUT_S, describe_failure, json_object, read_some
from outlen.errors import UsageError
from outlen.proxy.call import Call
from outlen.proxy.notices import Notices
from outlen.request.llm_names import served_name

PROBE_EVERY_S = 2.0
PROBE_TIMEOUT_S = 5.0
SILENT_PROBES = 3  # one slow answer from a machine under load does not make it dead
UNAVAILABLE = (502, 503, 504)
MAX_HEADER_BYTES = 64 * 1024


@dataclass(eq=False)
class Replica:
    url: str  # safe to print
    login: str | None = field(default=None, repr=False)  # from a user:password@ in --backend
    up: bool = True
    server: str | None = None  # "ollama", "llama.cpp" or "other", once it has answered
    takes_usage: bool = True  # until it refuses `stream_options`
    active: int = 0
    started: float = 0.0  # when it was last given a request
    loaded: set[str] = field(default_factory=set)  # the LLMs that it can serve without a load
    loads: int = 0  # how many we have caused
    loading: int = 0  # active requests that began with one
    unanswered: set[asyncio.Timeout] = field(default_factory=set)  # requests that can still go elsewhere
    answering: dict[asyncio.Timeout, Call] = field(default_factory=dict)  # and those that cannot

    def target(self, raw_path: str) -> URL:
        """`raw_path` starts with a slash, so nothing in it can name another host."""
        return URL(self._base + raw_path, encoded=True)

    def __post_init__(self) -> None:
        self._base = str(URL(self.url)).rstrip("/")

    @property
    def wants_usage(self) -> bool:
        # llama-server always counts in `timings`, and asking for usage would move those into the hidden chunk.
        return self.takes_usage and self.server != "llama.cpp"

    def notice(self, headers: Mapping[str, str]) -> None:
        if headers.get("Server", "").startswith("llama.cpp"):
            self.server = "llama.cpp"

    def cut_stalled(self, silent_s: float) -> None:
        """End the answers that began and then stood still. Before its first byte, an answer may take any time."""
        for deadline, call in self.answering.items():
            if call.heard is not None and time.monotonic() - call.heard > silent_s and not deadline.expired():
                deadline.reschedule(0)

    def needs_load(self, llm: str) -> bool:
        """llama-server answers to any name with its one model. Of any other server, assume that it swaps."""
        return self.server != "llama.cpp" and bool(llm) and llm not in self.loaded


def parse_replicas(backends: Sequence[str]) -> list[Replica]:
    replicas: list[Replica] = []
    for address in map(parse_address, backends):
        # Clients add /v1 themselves. And a key from the environment is never lent to them: they send their own.
        url, given = address.url.removesuffix("/v1"), address.authorization or ""
        if any(replica.url == url for replica in replicas):
            raise UsageError(f"--backend {url} is given twice. To send it more requests at once, raise --slots.")
        replicas.append(Replica(url, given if given.startswith("Basic ") else None))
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


class Pool:
    """Make it inside the event loop."""

    def __init__(self, replicas: Sequence[Replica], notices: Notices) -> None:
        self.replicas, self._notices = replicas, notices
        self.session = _backend_session(reuse=True)
        self.fresh_session = _backend_session(reuse=False)  # for a request that could not be sent twice

    async def close(self) -> None:
        await self.session.close()
        await self.fresh_session.close()

    def usable(self) -> Sequence[Replica]:
        """With none alive, try them all: clients get a prompt error, or an answer as soon as one is back."""
        return [replica for replica in self.replicas if replica.up] or self.replicas

    def has_other(self, replica: Replica) -> bool:
        return any(other.up and other is not replica for other in self.replicas)

    def mark_down(self, replica: Replica, why: str) -> None:
        if replica.up:
            replica.up, replica.loaded = False, set()
            self._notices.warn(f"down {replica.url}", f"The backend {replica.url} is down: {why}.")

    def mark_up(self, replica: Replica) -> None:
        if not replica.up:
            replica.up = True
            self._notices.note(f"The backend {replica.url} is back.")

    async def probe(self, replica: Replica, timeout_s: float = PROBE_TIMEOUT_S) -> bool:
        """Learn whether it is alive, what it is and what it has loaded. False when it does not answer in time."""
        path = {None: "/api/version", "ollama": "/api/ps"}.get(replica.server, "/health")
        settled = None if replica.loading else replica.loads
        try:
            async with asyncio.timeout(timeout_s):
                status, answer = await self._get(replica, path)
        except TimeoutError:
            return False
        except aiohttp.ClientError as failure:
            self.mark_down(replica, describe_failure(failure))
            return True
        if status in UNAVAILABLE:
            self.mark_down(replica, f"it answers HTTP {status}")
            return True
        self.mark_up(replica)
        if replica.server is None:
            replica.server = "ollama" if "version" in answer else "other"
            if replica.server == "ollama":
                return await self.probe(replica, timeout_s)
        # While a load is under way, Ollama still lists the model that it is about to evict.
        if path == "/api/ps" and settled == replica.loads and isinstance(models := answer.get("models"), list):
            replica.loaded = {served_name(model.get("name")) for model in models if isinstance(model, dict)}
        return True

    async def check(self, replica: Replica) -> None:
        """Probe it. If it hangs, take it out, and free its requests, since their clients can be served elsewhere."""
        for _ in range(SILENT_PROBES):
            if await self.probe(replica, PROBE_TIMEOUT_S):
                return
        self.mark_down(replica, "it has stopped answering")
        if self.has_other(replica):
            replica.cut_stalled(SILENT_PROBES * PROBE_TIMEOUT_S)
            for deadline in replica.unanswered:
                if not deadline.expired():
                    deadline.reschedule(0)

    async def _get(self, replica: Replica, path: str) -> tuple[int, dict[str, Any]]:
        headers = {"Authorization": replica.login} if replica.login else None
        async with self.fresh_session.get(replica.target(path), headers=headers, allow_redirects=False) as response:
            replica.notice(response.headers)
            return response.status, json_object(response.status, await read_some(response))
