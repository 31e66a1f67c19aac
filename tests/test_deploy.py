"""The files in examples/deploy, run on loopback in front of a fake backend."""

import http.client
import json
import re
import tomllib
from pathlib import Path

import pytest

from support.proxy import Backend, Running, chat, ollama_line
from support.real import free_port
from support.zoo import nginx_with

DEPLOY = Path(__file__).parents[1] / "examples" / "deploy"
CONFIG = DEPLOY / "config" / "outlen.toml"


@pytest.mark.parametrize(
    ("proxy_file", "client_file"), [("compose.yaml", "compose.yaml"), ("outlen.service", "open-webui.conf")]
)
def test_open_webui_is_let_in_and_recorded(home, proxy_file, client_file):
    words = re.search(r"serve --config /etc/outlen/outlen.toml((?:\s+--.*)*)", (DEPLOY / proxy_file).read_text())[
        1
    ].split()
    flags = dict(zip(words[::2], words[1::2], strict=True))
    in_file, client = tomllib.loads(CONFIG.read_text()), (DEPLOY / client_file).read_text()
    host = re.search(r"OLLAMA_BASE_URL[:=] ?http://(\S+)", client)[1]
    assert flags.pop("--listen", in_file["listen"]).split(":")[1] == host.split(":")[1]
    assert flags.pop("--backend", in_file["backend"]).endswith(":11434")
    assert re.search(r'ENABLE_FORWARD_USER_INFO_HEADERS(=true|: "true")', client)
    file, rest = home / "traces" / "chat" / "learn.jsonl", [word for pair in flags.items() for word in pair]
    with (
        Backend() as backend,
        Running("serve", "--config", CONFIG, "--backend", backend.url, *rest, traces=file) as proxy,
    ):
        pending = proxy.send("/api/chat", chat("Mail cook@example.org", user="nightly-report"), {"Host": host})
        backend.next().finish()
        assert pending.answer().status == 200
        trace = proxy.traces(1)[0]
        assert (trace["prompt"], trace["client_name"], trace["priority"]) == ("Mail [email]", "nightly-report", "low")


@pytest.mark.real
def test_callers_behind_nginx_are_told_apart_and_get_their_streams(home, tmp_path):
    file, port = home / "traces" / "chat" / "learn.jsonl", free_port()
    flags = ("--config", CONFIG, "--backend")
    with (
        Backend() as backend,
        Running("serve", *flags, backend.url, "--priority", "address:127.0.0.2=high", traces=file) as proxy,
    ):
        server = (DEPLOY / "nginx.conf").read_text().replace(":8080", f":{port}").replace(":11435", f":{proxy.port}")
        server = server.replace("location / {", "location = / { return 204; }\nlocation / {")  # asked if it is up
        with nginx_with(server, port, tmp_path / "nginx"):
            for caller, headers in [(2, {}), (3, {}), (3, {"X-Forwarded-For": "127.0.0.2"})]:
                connection = http.client.HTTPConnection("127.0.0.1", port, 30, (f"127.0.0.{caller}", 0))
                body = json.dumps(chat("Hello", images=["A" * 2**21]))
                connection.request("POST", "/api/chat", body, {"Host": "llm.example.org", **headers})
                seen = backend.next().start().write(ollama_line("Hi"))
                response = connection.getresponse()
                assert response.readline() == ollama_line("Hi")
                seen.write(ollama_line(done_reason="stop", eval_count=1)).end()
                response.read()
                connection.close()
        one, two, again = proxy.traces(3)
    assert [trace["priority"] for trace in (one, two, again)] == ["high", "normal", "normal"]
    for field in ("client", "group"):
        assert one[field] != two[field] == again[field]
