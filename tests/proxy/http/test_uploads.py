"""Clients that stop half way through a request."""

import socket

import pytest

from outlen.proxy.http import intake
from support.proxy import chat, recording, served, until

HALF = b"POST %b HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{"


@pytest.mark.parametrize("path", [b"/api/chat", b"/api/embed"])
def test_a_half_sent_request_times_out(start, monkeypatch, path):
    monkeypatch.setattr(intake, "UPLOAD_IDLE_S", 0.1)
    proxy, _ = start()
    with socket.create_connection(("127.0.0.1", proxy.port), 60) as client:
        client.sendall(HALF % path)
        assert b" 408 " in client.recv(100)


def test_a_half_sent_request_does_not_hold_up_sigterm(tmp_path):
    with recording(tmp_path) as (proxy, backend), socket.create_connection(("127.0.0.1", proxy.port)) as client:
        client.sendall(HALF % b"/api/chat")
        served(proxy, backend)
        proxy.terminate()
        assert proxy.process.wait(intake.UPLOAD_IDLE_S * 0.8) == 0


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
