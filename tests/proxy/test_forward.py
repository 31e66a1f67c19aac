"""Where the proxy sends each kind of request, and what it learns from the request."""

import gzip
import json

import pytest

from outlen.proxy import notices
from outlen.proxy.http.intake import zstd
from outlen.proxy.http.relay import MAX_REQUEST_BYTES
from support.proxy import VLLM_PAGES, chat, served

SSE = {"Content-Type": "text/event-stream"}


def test_a_response_is_continued_fetched_and_cancelled_where_it_was_made(start):
    proxy, one, two = start(2, VLLM_PAGES)
    first = proxy.send("/v1/responses", {"input": "Soup?", "stream": True})
    one.next().reply({"error": "busy"}, 503)
    created = b'data: {"type":"response.created","response":{"id":"resp_1","status":"in_progress"}}\n\n'
    stream = two.next().start(headers=SSE).write(created)
    with first.response() as response:
        response.readline()
        for method, path, body in (
            ("POST", "/v1/responses/resp_1/cancel", None),
            ("GET", "/v1/responses/resp_1?stream=false", None),
            ("POST", "/v1/responses", {"input": "More", "previous_response_id": "resp_1"}),
            ("POST", "/v1/responses", {"input": "More", "previous_response_id": "resp_2"}),
        ):
            pending = proxy.send(path, body, method=method)
            two.next().reply({"id": "resp_2", "status": "completed"})
            assert pending.answer().status == 200 and one.idle
    stream.end()
    first.leave()


def test_a_response_from_before_a_restart_is_looked_for(start):
    proxy, one, two = start(2, VLLM_PAGES)
    for method, path, body in (
        ("GET", "/v1/responses/r", None),
        ("POST", "/v1/responses", {"previous_response_id": "r"}),
    ):
        pending = proxy.send(path, body, method=method)
        one.next().reply({"error": "not found"}, 404)
        two.next().reply({"id": "other", "status": "completed"})
        assert pending.answer().status == 200


@pytest.mark.parametrize(("encoding", "pack"), [("gzip", gzip.compress), ("zstd", zstd.compress)], ids=["gzip", "zstd"])
def test_a_compressed_body_is_queued_and_traced_up_to_a_limit(start, encoding, pack):
    proxy, backend = start()
    headers, packed = {"Content-Encoding": encoding}, pack(json.dumps(chat("Soup?")).encode())
    seen = served(proxy, backend, packed, headers)
    assert (seen.body, seen.headers["Content-Encoding"]) == (packed, encoding)
    assert proxy.gate.admitted[0].shape.context_chars == 5 and proxy.traces(1)[0].prompt == "Soup?"

    seen = served(proxy, backend, pack(json.dumps(chat("?", stream=True)).encode()), headers, "/v1/chat/completions")
    assert seen.json["stream_options"] == {"include_usage": True} and "Content-Encoding" not in seen.headers
    assert served(proxy, backend, packed[:-9], headers).body == packed[:-9]
    assert proxy.send("/api/chat", pack(bytes(MAX_REQUEST_BYTES + 1)), headers).answer().status == 413


def test_other_spellings_are_queued_and_traced(start):
    proxy, backend = start()
    served(proxy, backend, {"Model": "m", "Messages": [{"Role": "user", "Content": "one"}]})
    assert served(proxy, backend, chat("two"), path="/ollama//api/chat").path == "/ollama//api/chat"
    served(proxy, backend, {"text": "three"}, path="/generate")
    served(proxy, backend, {"duration": "30d"}, path="/key/generate")
    assert len(proxy.gate.admitted) == 3 and [trace.prompt for trace in proxy.traces(3)] == ["one", "two", "three"]


def test_an_unknown_route_that_keeps_taking_long_is_named_once(start, monkeypatch):
    monkeypatch.setattr(notices, "SLOW_S", 0)
    proxy, backend = start()
    for path in ["/v2/talk?key=secret", "/api/pull"] * 5:
        served(proxy, backend, path=path)
    (warning,) = proxy.log
    assert "'/v2/talk'" in warning


@pytest.mark.parametrize(
    ("pages", "path", "options", "cap"),
    [
        (None, "/v1/chat/completions", {"max_completion_tokens": 5}, None),
        (None, "/v1/chat/completions", {"max_completion_tokens": 5, "max_tokens": 9}, 9),
        (VLLM_PAGES, "/v1/chat/completions", {"max_completion_tokens": 5, "max_tokens": 9}, 5),
        (VLLM_PAGES, "/v1/chat/completions", {"n_predict": 5, "options": {"num_predict": 5}}, None),
        (None, "/api/chat", {"max_tokens": 5}, None),
        (None, "/api/chat", {"options": {"num_predict": 50.0}}, 50),
    ],
)
def test_only_the_cap_that_the_backend_obeys_counts(start, pages, path, options, cap):
    proxy, backend = start(pages=pages)
    served(proxy, backend, chat("Soup?", **options), path=path)
    assert proxy.gate.admitted[0].shape.max_tokens == proxy.traces(1)[0].max_tokens == cap
