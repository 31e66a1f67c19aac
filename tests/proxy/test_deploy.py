"""The command lines in examples/deploy, run on loopback in front of a fake backend."""

import re
from pathlib import Path

import pytest

from support.proxy import Backend, Running, chat
from support.toy import toy_version

DEPLOY = Path(__file__).parents[2] / "examples" / "deploy"


@pytest.mark.parametrize(
    ("proxy_file", "client_file", "command"),
    [("compose.yaml", "compose.yaml", "collect-traces"), ("outlen.service", "open-webui.conf", "serve")],
)
def test_open_webui_is_let_in_and_recorded(home, tmp_path, proxy_file, client_file, command):
    text = (DEPLOY / proxy_file).read_text().replace("\\\n", "")
    backend_url, port, options = re.search(
        r"collect-traces --backend (\S+) --listen \S+:(\d+)((?:\s+--.*)+)", text
    ).groups()
    host = re.search(r"OLLAMA_BASE_URL[:=] ?http://(\S+)", (DEPLOY / client_file).read_text())[1]
    assert host.endswith(f":{port}") and backend_url.endswith(":11434")
    model = ["--model", toy_version(tmp_path / "toy")] if command == "serve" else []
    file = home / "traces" / "chat" / "traces.jsonl"
    with (
        Backend() as backend,
        Running(command, "--backend", backend.url, *options.split(), *model, traces=file) as proxy,
    ):
        pending = proxy.send("/api/chat", chat("Mail cook@example.org"), {"Host": host})
        backend.next().finish()
        assert pending.answer().status == 200
        assert proxy.traces(1)[0]["prompt"] == "Mail [email]"
