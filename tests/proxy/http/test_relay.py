"""What passes between a client and the backend, and what is refused."""

import asyncio
import gzip
import http.client
import socket

import aiohttp
import pytest
from aiohttp import web

from outlen.proxy.http.relay import MAX_REQUEST_BYTES
from support.proxy import Backend, Running, assert_nothing_recorded, chat, exchange, recording


def test_a_connection_closed_under_a_request_is_tried_once_more(proxy, backend):
    pending = proxy.send("/api/chat", chat("Soup?"))
    backend.next().drop()
    backend.next().finish()
    assert pending.answer().status == 200
    assert [trace["status"] for trace in proxy.traces(1)] == ["ok"]


@pytest.mark.parametrize("body", [b"{broken", b"[1]", b"", b"\xff\xfe"])
def test_a_request_that_cannot_be_parsed_is_for_the_backend_to_judge(proxy, backend, body):
    assert exchange(proxy, backend, body).body == body
    assert_nothing_recorded(proxy, backend)


def test_an_upload_streams_through(proxy, backend):
    client = http.client.HTTPConnection("127.0.0.1", proxy.port)
    client.putrequest("POST", "/api/blobs/sha256:1")
    client.putheader("Content-Length", MAX_REQUEST_BYTES + 5)
    client.endheaders(b"start")
    seen = backend.next()
    assert seen.file.read(5) == b"start" and seen.headers["Content-Length"] == str(MAX_REQUEST_BYTES + 5)
    for _ in range(MAX_REQUEST_BYTES // 2**16):
        client.send(bytes(2**16))
        assert seen.file.read(2**16) == bytes(2**16)
    seen._body = b""
    seen.reply(b"", 201)
    assert client.getresponse().status == 201
    assert_nothing_recorded(proxy, backend)


def test_other_routes_keep_their_encoding_cookies_and_redirects(proxy, backend):
    packed = gzip.compress(b"hello")
    pending = proxy.send("/metrics", iter([packed]), {"Content-Encoding": "gzip", "Accept-Encoding": "gzip"}, "PUT")
    seen = backend.next()
    assert (seen.method, seen.body, seen.headers["Accept-Encoding"]) == ("PUT", packed, "gzip")
    seen.reply(packed, 307, {"Content-Encoding": "gzip", "Location": "/other", "Set-Cookie": "a=1"})
    answer = pending.answer()
    assert (answer.status, answer.body, answer.headers["Set-Cookie"]) == (307, packed, "a=1")
    assert "Cookie" not in exchange(proxy, backend, None, path="/health").headers


def test_headers_that_are_not_utf8_do_not_fail_a_request(proxy, backend):
    seen = exchange(proxy, backend, chat("Soup?"), {"X-Name": b"Zo\xeb", "X-Other": "Zoë".encode()})
    assert seen.headers["X-Name"].startswith("Zo") and seen.headers["X-Other"].encode("latin-1") == "Zoë".encode()


def test_head_keeps_its_length(proxy, backend):
    pending = proxy.send("/", method="HEAD")
    backend.next().reply(b"", headers={"Content-Length": 17})
    assert pending.answer().headers["Content-Length"] == "17"


def test_curl_is_told_to_continue(proxy, backend):
    with socket.create_connection(("127.0.0.1", proxy.port)) as client, client.makefile("rb") as lines:
        client.sendall(
            b"POST /api/create HTTP/1.1\r\nHost: localhost\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n"
        )
        assert lines.readline() + lines.readline() == b"HTTP/1.1 100 Continue\r\n\r\n"
        client.sendall(b"{}")
        backend.next().reply(b"ok")
        assert lines.readline().startswith(b"HTTP/1.1 200")


def test_a_foreign_host_gets_a_403_that_names_the_flag(proxy, backend):
    answer = proxy.send("/api/chat", chat("Soup?"), {"Host": "page.example:80"}).answer()
    assert answer.status == 403 and "--allow-host page.example" in answer.json["error"]
    assert_nothing_recorded(proxy, backend)


def test_it_forwards_only_to_its_backend(proxy, backend):
    with Backend() as other:
        address = f"127.0.0.1:{other.port}"
        assert exchange(proxy, backend, None, path=f"http://{address}/x?y").path == "/x?y"
        assert exchange(proxy, backend, None, path=f"//{address}/x").path.endswith(f"/{address}/x")
        assert proxy.send(address, method="CONNECT").answer().status == 400
        assert proxy.get("/a/%2e%2e/b").status == 400
        upgrade = {"Connection": "Upgrade", "Upgrade": "websocket"}
        for method, path, headers, status in (("POST", "/api/chat", {}, 307), ("GET", "/socket", upgrade, 502)):
            pending = proxy.send(path, None, headers, method)
            backend.next().reply(b"", 307, {"Location": f"{other.url}/x"})
            assert pending.answer().status == status
        assert other.idle


def test_an_oversized_request_is_refused_before_it_is_sent(proxy, backend):
    answer = proxy.send("/v1/completions", None, {"Content-Length": MAX_REQUEST_BYTES + 1}).answer()
    assert answer.status == 413 and "64 MiB" in answer.json["error"]["message"]
    undeclared = (bytes(2**20) for _ in range(MAX_REQUEST_BYTES // 2**20 + 1))
    assert proxy.send("/v1/completions", undeclared).answer().status == 413


@pytest.mark.parametrize("depth", [101, 100_000])
def test_deep_nesting_is_refused(proxy, backend, depth):
    answer = proxy.send("/api/chat", b'{"a":' + b"[" * depth + b"]" * depth + b"}").answer()
    assert answer.status == 400 and "100 levels" in answer.json["error"]


def test_a_websocket_passes_through(tmp_path):
    async def shout(request):
        if request.path != "/v1/realtime":
            return web.Response(status=404)
        peer = web.WebSocketResponse(protocols=["loud"])
        await peer.prepare(request)
        await peer.send_str((await peer.receive_str()).upper())
        await peer.close(code=4001)
        return peer

    async def talk(port, listener):
        runner = web.ServerRunner(web.Server(shout))
        await runner.setup()
        await web.SockSite(runner, listener).start()
        try:
            async with aiohttp.ClientSession(f"http://127.0.0.1:{port}") as session:
                async with session.ws_connect("/v1/realtime", protocols=["loud"]) as peer:
                    await peer.send_str("hi")
                    assert (peer.protocol, await peer.receive_str(), (await peer.receive()).data) == (
                        "loud",
                        "HI",
                        4001,
                    )
                with pytest.raises(aiohttp.WSServerHandshakeError, match="404"):
                    await session.ws_connect("/other")
        finally:
            await runner.cleanup()

    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        with Running("collect-traces", "--backend", f"127.0.0.1:{listener.getsockname()[1]}") as proxy:
            asyncio.run(talk(proxy.port, listener))


@pytest.mark.parametrize(("method", "status"), [("HEAD", 200), ("OPTIONS", 204), ("GET", 304)])
def test_any_number_of_replies_with_no_body_pass(tmp_path, method, status):
    with recording(tmp_path) as (proxy, backend):
        for _ in range(4):
            pending = proxy.send("/page", method=method)
            backend.next().reply(b"", status, {"Content-Length": "0"})
            assert pending.answer().status == status
