"""The queue's limit in bytes."""

import asyncio

import pytest

from outlen.protocols.requests.routes import OLLAMA_CHAT
from outlen.proxy.backends.replicas import Pool, Replica
from outlen.proxy.call import Call
from outlen.proxy.notices import Notices
from outlen.proxy.queue import waiting_room
from outlen.scheduling.lanes import Ticket
from outlen.scheduling.policy import SERVE_DEFAULTS

NOTICES = Notices(print, print)


def test_the_queue_has_a_limit_in_bytes(monkeypatch):
    monkeypatch.setattr(waiting_room, "MAX_QUEUE_BYTES", 2500)

    async def main():
        pool = Pool([Replica("http://127.0.0.1")], NOTICES)
        room, tickets = waiting_room.WaitingRoom(pool, SERVE_DEFAULTS, 1, 512), [Ticket(at) for at in range(4)]
        tasks = [asyncio.create_task(room.acquire(each, Call(OLLAMA_CHAT, b"x" * 1000))) for each in tickets]
        with pytest.raises(waiting_room.QueueFull):
            await tasks[3]
        room.check_room(500)
        with pytest.raises(waiting_room.QueueFull):
            room.check_room(501)
        tasks[1].cancel()  # its client leaves just as its turn comes
        for each in tickets[:2]:
            room.release(each)
        await tasks[2]
        room.check_room(2500)
        await pool.close()

    asyncio.run(main())
