"""Finding out what a backend is, and sending it only what it accepts."""

import pytest
from aiohttp import web

from outlen.protocols.client.sending import parse_address
from support.backends import fake_backend, read_rows, status


def test_a_web_page_is_not_a_backend(collect, server):
    server.intercept = lambda request: web.Response(text="<html>Welcome</html>")
    assert "Check the address" in collect(["a"]).err
    assert "failed a warm-up" in collect(["a"], "--model", "tiny").err


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_redirects_are_not_followed(collect, server, method):
    with fake_backend() as other:
        moved = {"status": 307, "headers": {"Location": other.url + "/api/chat"}}
        server.intercept = lambda request: web.Response(**moved) if request.method == method else None
        result = collect(["a"])
    assert result.code == 1 and "redirects" in result.err and other.headers == []


@pytest.mark.parametrize(
    ("routes", "flags", "source"),
    [
        (["/api/chat"], ["--model", "tiny"], "eval_count"),
        (["/api/chat", "/api/tags"], [], "eval_count"),
        (["/api/chat", "/api/version"], ["--model", "tiny"], "eval_count"),
        (["/v1/chat/completions"], ["--model", "tiny"], "usage.completion_tokens"),
        (["/v1/chat/completions", "/api/tags"], [], "usage.completion_tokens"),
    ],
)
def test_a_server_with_little_but_the_route_that_generates(collect, server, out, routes, flags, source):
    server.intercept = lambda request: None if request.path in routes else web.Response(status=404)
    assert collect(["abc"], *flags).code == 0
    assert [(row["output_tokens"], row["count_source"]) for row in read_rows(out)] == [(3, source)]


def test_choosing_the_model(collect, server):
    server.models = ["one", "nomic-embed-text"]
    assert collect(["a"], "--json").json["model"] == "one:latest"
    server.models = ["one", "two"]
    result = collect(["a"])
    assert result.code == 2 and "one:latest, two:latest" in result.err
    server.models = []
    assert "ollama pull" in collect(["a"]).err


def test_an_openai_server_that_refuses_some_fields(collect, server, out):
    server.ollama = False
    server.faults["Hello"] = [status(422, "stream_options: not permitted"), status(400, "use max_completion_tokens")]
    assert "marked as estimates" in collect(["abc"], "--max-tokens", 9).err
    assert server.requests[-1].keys() == {"model", "messages", "stream", "max_completion_tokens"}
    assert read_rows(out)[0]["count_source"] == "estimate"


def test_the_key_is_sent_but_never_shown_or_stored(collect, server, out, monkeypatch):
    monkeypatch.setenv("OUTLEN_API_KEY", "s3cret")
    server.faults["a"] = [status(500, "bad s3cret"), status(400, "bad s3cret")]
    result = collect(["a", "b"])
    assert {headers["Authorization"] for headers in server.headers} == {"Bearer s3cret"}
    assert "bad [key]" in result.err and "s3cret" not in result.err + result.out + out.read_text()


def test_which_host_gets_which_credentials(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "theirs")
    assert parse_address("https://api.openai.com/v1").authorization == "Bearer theirs"
    for url in ("http://api.openai.com/v1", "https://api.openai.com.example", "localhost:11434"):
        assert parse_address(url).authorization is None
    basic = parse_address("http://me:p%40ss@localhost:1/v1/chat/completions")
    assert (basic.url, basic.authorization) == ("http://localhost:1/v1", "Basic bWU6cEBzcw==")


def test_a_cap_that_the_context_has_no_room_for_gives_way_to_the_servers_limit(collect, server, out):
    server.ollama = False
    server.faults["abc"] = [status(400, "Requested token count exceeds the model's maximum context length of 4096")]
    assert "--max-tokens" in collect(["abc"]).err
    assert ["max_tokens" in body for body in server.requests[1:]] == [True, False]
    assert [(row["status"], row["output_tokens"], row.get("max_tokens")) for row in read_rows(out)] == [("ok", 3, None)]


def test_the_thinking_switch_is_sent_or_said_to_be_dropped(collect, server, out):
    server.ollama = False
    server.faults["b"] = [status(422, "chat_template_kwargs: not permitted")]
    said = collect([{"prompt": prompt, "thinking": False} for prompt in "ab"]).err
    assert server.requests[1]["chat_template_kwargs"] == {"enable_thinking": False}
    assert "may ignore" in said and "refuses the thinking switch" in said
    assert [(row["status"], row.get("thinking")) for row in read_rows(out)] == [("ok", False), ("ok", None)]


def test_a_refused_warm_up_does_not_end_the_run(collect, server):
    server.faults["Hello"] = [status(400, "the cap must be at least 16")]
    result = collect(["a"], "--json")
    assert result.json["collected"] == 1 and "at least 16" in result.err
