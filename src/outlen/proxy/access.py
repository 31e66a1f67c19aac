"""Whom the backend lets in. It alone decides that, so outlen remembers its verdicts for the times it is not asked."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress

import aiohttp
from aiohttp import web

from outlen.proxy.call import Call
from outlen.proxy.intake import CREDENTIALS
from outlen.proxy.recent import Recent
from outlen.proxy.replicas import Pool

_REMEMBERED = 4096
_PREFLIGHT_TIMEOUT_S = 1.0
_ALLOW = "Access-Control-Allow-"
_BEFORE_ANY_CHECK = (None, 429, 502, 503, 504)  # no answer, or one that a server gives before it looks at a key


class Access:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._accepted: Recent[int, bool] = Recent(_REMEMBERED)  # by a hash of the client's origin and keys
        self._cors: Recent[str, dict[str, str]] = Recent(_REMEMBERED)  # by origin; empty for one that is refused

    def saw(self, request: web.BaseRequest, upstream: aiohttp.ClientResponse) -> None:
        """Note what any reply of the backend says of the page that asked."""
        origin = request.headers.get("Origin")
        if origin and (request.method == "OPTIONS" or f"{_ALLOW}Origin" in upstream.headers):
            self._cors[origin] = self._cors.get(origin, {}) | allowed if (allowed := _allowed(upstream.headers)) else {}

    def judged(self, call: Call) -> None:
        """Note the status that a generation request got."""
        status = call.http_status or 0
        if 200 <= status < 300 or status in (401, 403):
            self._accepted[_client(call)] = status < 300

    def accepts(self, call: Call) -> bool | None:
        """Whether the backend lets this call's client in, or None if it has never said."""
        if call.http_status in _BEFORE_ANY_CHECK:
            return self._accepted.get(_client(call))
        return call.http_status not in (401, 403)

    async def let_page_read(self, request: web.BaseRequest, response: web.Response, path: str) -> web.Response:
        """One of outlen's own errors, such that a page which the backend allows can read it."""
        origin = request.headers.get("Origin")
        if origin and origin not in self._cors:
            await self._preflight(origin, path)
        if not (origin and (allowed := self._cors.get(origin))):
            return response
        if request.method == "OPTIONS":  # if this fails, the browser never sends the request that gets the error
            response = web.Response(status=204)
        response.headers.update(allowed | {"Access-Control-Expose-Headers": "Retry-After", "Vary": "Origin"})
        return response

    async def _preflight(self, origin: str, path: str) -> None:
        for replica in [each for each in self._pool.replicas if each.up][:1]:
            headers = {"Origin": origin, "Access-Control-Request-Method": "POST", **replica.own_headers}
            with suppress(aiohttp.ClientError, TimeoutError):
                async with (
                    asyncio.timeout(_PREFLIGHT_TIMEOUT_S),
                    self._pool.session.options(replica.target(path), headers=headers, allow_redirects=False) as reply,
                ):
                    self._cors[origin] = _allowed(reply.headers)


def _allowed(headers: Mapping[str, str]) -> dict[str, str]:
    names = [_ALLOW + name for name in ("Origin", "Credentials", "Methods", "Headers")]
    return {name: headers[name] for name in names if name in headers} if headers.get(names[0]) else {}


def _client(call: Call) -> int:
    return hash((*(call.headers.get(name) for name in ("Origin", *CREDENTIALS)), call.secrets))
