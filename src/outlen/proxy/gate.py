"""What decides where a call goes, and when. Recording uses this one; `serve` puts a queue in its place."""

from aiohttp import web

from outlen.proxy.call import Call
from outlen.proxy.replicas import Pool, Replica


class Gate:
    """Lets every call straight through to the one backend, and has no routes of its own."""

    queues = False

    def __init__(self, pool: Pool) -> None:
        self.pool = pool

    async def run(self) -> None:
        """Work to do in the background, until cancelled."""

    def own_route(self, request: web.BaseRequest) -> web.Response | tuple[Replica, str] | None:
        """An answer, or the replica and path that the request is really for, or None for an ordinary request."""
        return None

    async def admit(self, call: Call) -> Replica:
        """Wait for a slot. Called again after a failed attempt, to give that slot up for another."""
        return self.pool.replicas[0]

    def leave(self, call: Call) -> None:
        """Called once, however the call ended."""
