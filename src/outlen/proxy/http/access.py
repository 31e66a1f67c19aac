"""Whom the backend lets in, and so who may see details of the deployment.

The backend alone judges keys, so outlen remembers its verdicts for the times it is not asked.
"""

import asyncio
from collections.abc import Mapping
from contextlib import suppress

import aiohttp
from aiohttp import web
from cachetools import LRUCache

from outlen.proxy.backends.replicas import Pool, Replica
from outlen.proxy.call import CREDENTIALS, KEY_HEADERS, Call
from outlen.proxy.http.relay import Handler, Refusal

_REMEMBERED = 4096
_PREFLIGHT_TIMEOUT_S = 1.0
_ALLOW = "Access-Control-Allow-"
_BEFORE_ANY_CHECK = (None, 429, 502, 503, 504)  # no answer, or one that a server gives before it looks at a key
_FORWARDED = ("Forwarded", "X-Forwarded-For", "X-Real-IP")
# Client libraries insist on a key, and the servers' own examples give everyone the same one.
_PLACEHOLDERS = frozenset({"bearer", "ollama", "empty", "none", "lm-studio", "not-needed", "sk-no-key-required"})


def api_key(headers: Mapping[str, str]) -> str:
    """The key that a request bears, or "" if it has none or a placeholder."""
    name = next((name for name in KEY_HEADERS if headers.get(name)), "")
    key = headers.get(name, "").strip()
    if name == "Authorization" and key:
        key = key.split(maxsplit=1)[-1]  # without its scheme, such as Bearer
    return "" if key.lower() in _PLACEHOLDERS else key


def is_loopback(peer: str) -> bool:
    """Whether a client's address is this machine's loopback."""
    return peer.removeprefix("::ffff:") in ("127.0.0.1", "::1")


class Access:
    """What the backend has said of keys and of web pages."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._accepted: LRUCache[int, bool] = LRUCache(_REMEMBERED)  # by a hash of the client's origin and keys
        self._keys: LRUCache[int, bool] = LRUCache(_REMEMBERED)  # likewise, by a hash of the key alone
        self._keyless: bool | None = None  # whether it serves a request with no key; None until one is answered
        self._cors: LRUCache[str, dict[str, str]] = LRUCache(_REMEMBERED)  # by origin; empty for one that is refused

    def note_cors(self, request: web.BaseRequest, upstream: aiohttp.ClientResponse) -> None:
        """Note what any reply of the backend says of the page that asked."""
        origin = request.headers.get("Origin")
        if origin and (request.method == "OPTIONS" or f"{_ALLOW}Origin" in upstream.headers):
            if allowed := _cors_headers(upstream.headers):
                self._cors[origin] = self._cors.get(origin, {}) | allowed
            else:
                self._cors[origin] = {}

    def note_status(self, call: Call, replica: Replica) -> None:
        """Note the status that a generation request got."""
        status = call.http_status or 0
        if not (200 <= status < 300 or status in (401, 403)):
            return
        accepted = self._accepted[_client(call)] = status < 300
        on_our_login = replica.shares_login and replica.login and "Authorization" not in call.headers
        for_its_origin = status == 403 and "Origin" in call.headers
        if on_our_login or for_its_origin or replica.is_remote(call.llm):
            return  # the status says nothing of the client's key
        if key := api_key(call.headers):
            self._keys[hash(key)] = accepted
        else:
            self._keyless = accepted

    def sees_details(self, request: web.BaseRequest) -> bool:
        """Whether this request may be told of backends' addresses, LLMs, clients and the predictor.

        This machine may, and so may a key that the backend has accepted. Others may if the backend demands no key.
        """
        if _is_from_this_machine(request) or self._keys.get(hash(api_key(request.headers))):
            return True
        if any(replica.may_demand_key for replica in self._pool.replicas):
            return False
        if self._keyless is None:  # some servers let anyone list their LLMs, and want a key only to generate
            return not self._keys
        return self._keyless

    def restricted(self, handler: Handler) -> Handler:
        """The same route, for those who may see details. Others get 403."""

        async def checked(request: web.BaseRequest) -> web.StreamResponse:
            if not self.sees_details(request):
                message = "Open this on the machine that runs outlen, or send a key that the backend has accepted."
                raise Refusal(403, "details_not_allowed", message)
            return await handler(request)

        return checked

    def accepts(self, call: Call) -> bool | None:
        """Whether the backend lets this call's client in, or None if it has never said."""
        if call.http_status in _BEFORE_ANY_CHECK:
            return self._accepted.get(_client(call))
        return call.http_status not in (401, 403)

    async def with_cors(self, request: web.BaseRequest, response: web.Response, path: str) -> web.Response:
        """Add CORS headers to one of outlen's own errors, so that a page which the backend allows can read it."""
        origin = request.headers.get("Origin")
        if not origin:
            return response
        if origin not in self._cors:
            await self._preflight(origin, path)
        allowed = self._cors.get(origin)
        if not allowed:
            return response
        if request.method == "OPTIONS":  # if this fails, the browser never sends the request that gets the error
            response = web.Response(status=204)
        response.headers.update(allowed | {"Access-Control-Expose-Headers": "Retry-After", "Vary": "Origin"})
        return response

    async def _preflight(self, origin: str, path: str) -> None:
        """Ask a replica whether it allows pages of this origin."""
        replica = next((each for each in self._pool.replicas if each.up), None)
        if replica is None:
            return
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST", **replica.own_headers}
        with suppress(aiohttp.ClientError, TimeoutError):
            async with (
                asyncio.timeout(_PREFLIGHT_TIMEOUT_S),
                self._pool.session.options(replica.target(path), headers=headers, allow_redirects=False) as reply,
            ):
                self._cors[origin] = _cors_headers(reply.headers)


def _is_from_this_machine(request: web.BaseRequest) -> bool:
    """Whether the client runs here. A request that a local reverse proxy has passed on does not count."""
    peer, own = request.remote or "", request.get_extra_info("sockname") or (None,)
    return (is_loopback(peer) or peer == own[0]) and not any(name in request.headers for name in _FORWARDED)


def _cors_headers(headers: Mapping[str, str]) -> dict[str, str]:
    names = [_ALLOW + name for name in ("Origin", "Credentials", "Methods", "Headers")]
    return {name: headers[name] for name in names if name in headers} if headers.get(names[0]) else {}


def _client(call: Call) -> int:
    return hash((*(call.headers.get(name) for name in ("Origin", *CREDENTIALS)), call.secrets))
