"""What is recorded."""

import http.client
import json
import socket
import stat
import sys
import time

import pytest

from outlen.protocols.requests.shape import Request, ToolCall, Turn, shape_of
from outlen.traces.store import append, locked
from support.conversations import FORMS, SCHEMA
from support.proxy import (
    Backend,
    Running,
    assert_nothing_recorded,
    chat,
    exchange,
    ollama_line,
    recording,
    served,
    until,
)
from support.real import free_port

SSE = {"Content-Type": "text/event-stream"}
TOKEN = b'data: {"choices":[{"index":0,"delta":{"content":"Hi"}}]}\n\n'
FINISH = b'data: {"choices":[{"index":0,"delta":{},"finish_reason":"stop"}]}\n\n'
USAGE = b'data: {"choices":[],"usage":{"prompt_tokens":3,"completion_tokens":7}}\n\n'
DONE = b"data: [DONE]\n\n"
KEY = "plainlookingsecret"


def test_each_chunk_reaches_the_client_before_the_next_exists(proxy, backend):
    raw = b'{ "model":"m",\n "messages":[{"role":"user","content":"Soup?"}] }'
    pending = proxy.send("/api/chat?x=%2F", raw, {"Host": "outlen:1", "Origin": "http://page.example", "X-Mine": "1"})
    seen = backend.next()
    assert (seen.path, seen.body) == ("/api/chat?x=%2F", raw)
    assert seen.headers["Host"] == f"127.0.0.1:{backend.port}"
    assert (seen.headers["Origin"], seen.headers["X-Mine"]) == ("http://page.example", "1")
    assert "User-Agent" not in seen.headers and "Content-Type" not in seen.headers
    seen.start(headers={"X-Theirs": "2"})
    response = pending.response()
    assert response.headers["X-Theirs"] == "2"
    line = ollama_line("é")
    for chunk in (line[:9], line[9:], ollama_line(done_reason="stop", eval_count=9, eval_duration=5_000_000)):
        seen.write(chunk)
        assert response.read(len(chunk)) == chunk
    seen.end()
    assert response.read() == b""
    (trace,) = proxy.traces(1)
    wanted = {"prompt": "Soup?", "output_tokens": 9, "status": "ok", "origin": "live", "domain": "chat", "kind": "chat"}
    assert wanted.items() <= trace.items()
    assert 0 < trace["ttft_ms"] <= trace["latency_ms"] and trace["generation_ms"] == 5


@pytest.mark.parametrize("asked", [False, True])
def test_the_usage_chunk_is_seen_only_by_a_client_that_asked(proxy, backend, asked):
    pending = proxy.send("/v1/chat/completions", chat("Soup?", stream=True, stream_options={"include_usage": asked}))
    seen = backend.next()
    assert seen.json["stream_options"] == {"include_usage": True}
    whole = TOKEN + FINISH + USAGE + DONE
    seen.reply(whole, headers=SSE | {"Content-Length": len(whole)})
    assert pending.answer().body == (whole if asked else TOKEN + FINISH + DONE)
    assert proxy.traces(1)[0]["output_tokens"] == 7


def test_a_backend_that_refuses_include_usage_still_serves(tmp_path):
    with recording(tmp_path) as (proxy, backend):
        pending = proxy.send("/v1/chat/completions", chat("Soup?", stream=True))
        backend.next().reply({"error": "no such model"}, 400)
        assert pending.answer().json == {"error": "no such model"}
        for first in (True, False):
            pending = proxy.send("/v1/chat/completions", chat("Soup?", stream=True))
            if first:
                backend.next().reply({"error": "unknown field stream_options"}, 400)
            seen = backend.next()
            assert "stream_options" not in seen.json
            seen.reply(TOKEN + FINISH + DONE, headers=SSE)
            assert pending.answer().body == TOKEN + FINISH + DONE
        assert proxy.traces(3)[-1]["count_source"] == "estimate"


@pytest.mark.parametrize("tokens", [0, 3])
def test_a_disconnect_reaches_the_backend_and_is_recorded(proxy, backend, tokens):
    pending = proxy.send("/api/chat", chat("Soup?"))
    seen = backend.next()
    if tokens:
        seen.start().write(ollama_line("a") * tokens)
        response = pending.response()
        response.read(len(ollama_line("a")) * tokens)
        response.close()
    pending.leave()
    seen.wait_for_disconnect()
    (trace,) = proxy.traces(1)
    assert (trace["status"], trace.get("output_tokens", 0)) == ("cancelled", tokens)


def test_a_client_that_leaves_at_done_has_had_its_answer(proxy, backend):
    pending = proxy.send("/v1/chat/completions", chat("Soup?", stream=True))
    seen = backend.next().start(headers=SSE).write(TOKEN + FINISH + USAGE + DONE)
    with pending.response() as response:
        response.read(len(TOKEN + FINISH + DONE))
    pending.leave()
    seen.wait_for_disconnect()
    assert proxy.traces(1)[0]["status"] == "ok"


def test_a_broken_stream_stays_broken(proxy, backend):
    pending = proxy.send("/api/chat", chat("Soup?"))
    seen = backend.next().start().write(ollama_line("a"))
    response = pending.response()
    assert response.readline() == ollama_line("a")
    seen.drop()
    with pytest.raises(http.client.IncompleteRead):
        response.read()
    assert proxy.traces(1)[0]["status"] == "error"


def test_a_reply_that_cannot_be_parsed_is_served_and_logged(proxy, backend):
    pending = proxy.send("/v1/messages", chat("Soup?"))
    backend.next().reply(b"\xff\x00 not JSON")
    assert pending.answer().body == b"\xff\x00 not JSON"
    assert proxy.traces(1)[0]["status"] == "error"
    assert "has no length" in proxy.log


@pytest.mark.parametrize(
    "body",
    [
        {"messages": 5, "model": [], "tools": 1, "options": 2},
        {"messages": [1, {"role": [], "content": {}}, {"role": "user", "content": [None, {"text": 1}]}]},
    ],
)
def test_a_request_with_no_prompt_is_served_but_not_recorded(proxy, backend, body):
    exchange(proxy, backend, body)
    assert_nothing_recorded(proxy, backend)


def test_an_odd_request_is_served_and_recorded(proxy, backend):
    pending = proxy.send("/v1/chat/completions", chat("half an emoji \ud83d", stream=True, max_tokens=10**30))
    backend.next().reply(TOKEN + FINISH + DONE, headers=SSE)
    assert pending.answer().status == 200
    assert proxy.traces(1)[0]["status"] == "ok"


@pytest.mark.parametrize("status", [400, 500])
def test_credentials_and_images_are_passed_on_but_never_written(proxy, backend, status):
    image = "iVBORw0KGgo" * 9
    parts = [
        {"type": "text", "text": f"What is ![it](data:image/png;base64,{image})?"},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{image}"}},
    ]
    pending = proxy.send(f"/v1/chat/completions?key={KEY}2", chat(parts), {"Authorization": f"Bearer {KEY}"})
    seen = backend.next()
    assert seen.headers["Authorization"] == f"Bearer {KEY}" and seen.prompt == parts
    seen.reply({"error": f"I dislike {KEY}"}, status)
    assert pending.answer().status == status
    (trace,) = proxy.traces(1)
    assert trace["prompt"] == "What is ![it]([file])?" and trace["error"].startswith(f"HTTP {status}")
    assert KEY not in proxy.file.read_text() + proxy.log and "iVBOR" not in proxy.file.read_text()


def test_malformed_http_is_not_quoted_in_the_log(tmp_path):
    with recording(tmp_path) as (proxy, _), socket.create_connection(("127.0.0.1", proxy.port)) as client:
        proxy.expects_bad_http = True
        for line in (b"GET / HTTP/1.1\r\nHost: localhost\r\n", f"Authorization: Bearer {KEY}\x00\r\n\r\n".encode()):
            client.sendall(line)
        assert b" 400 " in client.recv(100)
        assert KEY not in proxy.log


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX modes")
def test_the_file_is_private(proxy):
    assert stat.S_IMODE(proxy.file.stat().st_mode) == 0o600
    assert stat.S_IMODE(proxy.file.parent.stat().st_mode) == 0o700


def test_turns_are_linked_and_background_calls_marked(proxy, backend):
    second = chat("Soup?")
    second["messages"] += [{"role": "assistant", "content": "Hi"}, {"role": "user", "content": "Which?"}]
    tags = "### Task:\nGenerate 1-3 broad tags\n<chat_history>\nUSER: Which?\nASSISTANT: Hi\n</chat_history>"
    for count, body in enumerate((chat("Soup?"), second, chat(tags), chat("Cake?")), 1):
        exchange(proxy, backend, body)
        traces = proxy.traces(count)
    assert [(trace["kind"], trace["turn"]) for trace in traces] == [("chat", 1), ("chat", 2), ("tags", 1), ("chat", 1)]
    assert traces[0]["group"] == traces[1]["group"] == traces[2]["group"] != traces[3]["group"]


def test_loading_a_model_is_not_a_trace(proxy, backend):
    exchange(proxy, backend, {"model": "m", "keep_alive": 0}, path="/api/generate")
    assert_nothing_recorded(proxy, backend)


def test_a_page_that_the_backend_refuses_leaves_no_trace(proxy, backend):
    pending = proxy.send("/api/chat", chat("Soup?"), {"Origin": "http://page.example", "Connection": "Origin"})
    seen = backend.next()
    assert seen.headers["Origin"] == "http://page.example"
    seen.reply(b"", 403)
    assert pending.answer().status == 403
    assert_nothing_recorded(proxy, backend)


def test_a_prompt_of_several_megabytes_is_recorded_whole(proxy, backend):
    assert len(exchange(proxy, backend, chat("word " * 2**20)).prompt) == 5 * 2**20
    assert len(proxy.traces(1)[0]["prompt"]) == 5 * 2**20


def test_200_streams_at_once_and_a_second_collector_lose_nothing(proxy, backend):
    with Running("collect-traces", "--backend", backend.url, "--out", proxy.file) as second:
        pending = [(proxy, second)[n % 11 == 0].send("/api/chat", chat(f"{n} " * 500)) for n in range(220)]
        streams = [backend.next().start().write(ollama_line("a")) for _ in pending]
        for seen in streams:
            seen.write(ollama_line(done_reason="stop", eval_count=int(seen.prompt.split()[0]) + 1)).end()
        assert {each.answer().status for each in pending} == {200}
        counts = {int(trace["prompt"].split()[0]): trace["output_tokens"] for trace in proxy.traces(220)}
    assert counts == {n: n + 1 for n in range(220)}


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_is_logged_once_and_recording_resumes(tmp_path):
    with recording(tmp_path) as (proxy, backend):
        proxy.file.unlink()
        proxy.file.symlink_to("/dev/full")
        for _ in range(3):
            exchange(proxy, backend, chat("lost"))
        until(lambda: "No space left" in proxy.log)
        proxy.file.unlink()
        exchange(proxy, backend, chat("kept"))
        proxy.terminate()
        result = proxy.result()
        assert result["ok"] == result["recorded"] + result["lost"] == 4 and result["lost"] > 0
        assert proxy.traces()[-1]["prompt"] == "kept" and proxy.log.count("No space left") == 1


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX locks")
def test_a_stalled_file_does_not_delay_answers(proxy, backend):
    with locked(proxy.file):
        for _ in range(3):
            exchange(proxy, backend, chat("Soup?"))
        assert proxy.traces() == []
    assert len(proxy.traces(3)) == 3


def test_redact_and_retain(tmp_path):
    file = tmp_path / "private" / "traces.jsonl"
    file.parent.mkdir()
    old = json.dumps({"time": "2020-01-01T00:00:00Z", "origin": "live", "prompt": "old", "output_tokens": 1}) + "\n"
    file.write_text(old)
    with recording(tmp_path, "--redact", "--retain", "30s") as (proxy, backend):
        assert proxy.traces() == []
        body = chat("Mail cook@example.org")
        body["messages"].insert(0, {"role": "system", "content": "Ring +44 20 7946 0958"})
        assert exchange(proxy, backend, body).json == body
        (trace,) = proxy.traces(1)
        assert (trace["prompt"], trace["system"]) == ("Mail [email]", "Ring [phone]")
        append(file, old.encode())
        until(lambda: proxy.traces() == [trace], "the next prune")


def test_retain_deletes_only_what_the_domain_recorded(home, backend, tmp_path):
    def old(origin):
        row = {"time": "2020-01-01T00:00:00Z", "origin": origin, "prompt": "old", "output_tokens": 1}
        return (json.dumps(row) + "\n").encode()

    folder, others = home / "traces" / "chat", old("replay") + old("import") + old(None)
    spared = [folder / "imported.jsonl", home / "traces" / "other" / "traces.jsonl", tmp_path / "elsewhere.jsonl"]
    for file in spared:
        append(file, old("live"))
    (folder / "link.jsonl").symlink_to(spared[-1])
    append(folder / "earlier.jsonl", old("live") + others)
    with Running("collect-traces", "--backend", backend.url, "--domain", "chat", "--retain", "30d") as proxy:
        assert (folder / "earlier.jsonl").read_bytes() == others
        assert [file.read_bytes() for file in spared] == [old("live")] * 3
        assert "Deleted 1 old trace from" in proxy.log and "link.jsonl is a link" in proxy.log


def test_keys_are_masked_without_being_asked(tmp_path):
    with recording(tmp_path) as (proxy, backend):
        body = chat("Why does postgres://app:hunter22@db fail for cook@example.org?")
        body["messages"].insert(0, {"role": "system", "content": "Use sk-proj-" + "a1B2" * 8})
        assert exchange(proxy, backend, body).json == body
        (trace,) = proxy.traces(1)
        assert trace["prompt"] == "Why does postgres://app:[key]@db fail for cook@example.org?"
        assert trace["system"] == "Use [key]"


def test_a_dead_backend_gives_502_until_it_is_there(home, monkeypatch):
    monkeypatch.setenv("OUTLEN_API_KEY", KEY)
    port, file = free_port(), home / "traces" / "general" / "traces.jsonl"
    with Running("collect-traces", "--backend", f"127.0.0.1:{port}/v1", traces=file) as proxy:
        assert "is down" in proxy.log and "reached from the network" not in proxy.log
        answer = proxy.send("/v1/chat/completions", chat("Soup?")).answer()
        assert answer.status == proxy.get("/api/tags").status == 502
        assert f"127.0.0.1:{port}" in answer.json["error"]["message"]
        with Backend(port) as backend:
            seen = exchange(proxy, backend, chat("Soup?"))
            assert seen.path == "/api/chat" and "Authorization" not in seen.headers
        assert [trace["status"] for trace in proxy.traces(2)] == ["error", "ok"]


def test_compiling_a_grammar_is_not_waiting(start):
    proxy, backend = start()
    slow = {"total_duration": 3000 * 10**9, "eval_duration": 10**9}
    served(proxy, backend, chat("idle", format=SCHEMA), **slow)
    first, ahead = proxy.send("/api/chat", chat("ahead")), backend.next()
    second, behind = proxy.send("/api/chat", chat("behind", format=SCHEMA)), backend.next()
    time.sleep(0.05)
    for pending, seen in ((first, ahead), (second, behind)):
        seen.finish(**slow)
        pending.answer()
    idle, plain, waited = proxy.traces(3)
    assert (idle.queue_ms, plain.queue_ms) == (0, 2_999_000) and 50 <= waited.queue_ms <= waited.latency_ms


@pytest.mark.parametrize("protocol", FORMS, ids=lambda protocol: protocol.path)
def test_an_agents_steps_share_a_group_and_its_tasks_do_not(start, protocol):
    proxy, backend = start()
    step = (Turn("assistant", "", (ToolCall("look"),)), Turn("tool", "42\n<note>A reminder</note>"))
    talks = [
        (
            Turn("user", "<cwd>/home</cwd>"),
            Turn("user", task),
            *step * 2,
            Turn("assistant", "Ok"),
            Turn("user", "Go on"),
            *step,
        )
        for task in ("Fix it", "Test it")
    ]
    asked = [Request(turns[:end], "Be an agent.", max_tokens=99) for end in (2, 4, 6, 8, 10) for turns in talks]
    for request in asked:
        served(proxy, backend, FORMS[protocol](request), path=protocol.path)
    traces = proxy.traces(len(asked))
    groups = [trace.group for trace in traces]
    assert groups == groups[:2] * 5 and groups[0] != groups[1]
    assert [(each.prompt, each.tool_steps) for each in traces] == [
        (s.prompt, s.tool_steps) for s in map(shape_of, asked)
    ]
