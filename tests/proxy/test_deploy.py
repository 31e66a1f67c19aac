"""The command lines in examples/deploy, run on loopback in front of a fake backend."""

import re
from pathlib import Path

import pytest

from support.proxy import Backend, Running, chat

DEPLOY = Path(__file__).parents[2] / "examples" / "deploy"


@pytest.mark.parametrize(
    ("proxy_file", "client_file"), [("compose.yaml", "compose.yaml"), ("outlen.service", "open-webui.conf")]
)
def test_open_webui_is_let_in_and_recorded(home, proxy_file, client_file):
    text = (DEPLOY / proxy_file).read_text().replace("\\\n", "")
    backend_url, port, options = re.search(r"serve --backend (\S+) --listen \S+:(\d+)((?:\s+--.*)+)", text).groups()
    host = re.search(r"OLLAMA_BASE_URL[:=] ?http://(\S+)", (DEPLOY / client_file).read_text())[1]
    assert host.endswith(f":{port}") and backend_url.endswith(":11434")
    file = home / "traces" / "chat" / "learn.jsonl"
    with (
        Backend() as backend,
        Running("serve", "--backend", backend.url, *options.split(), traces=file) as proxy,
    ):
        pending = proxy.send("/api/chat", chat("Mail cook@example.org"), {"Host": host})
        backend.next().finish()
        assert pending.answer().status == 200
        assert proxy.traces(1)[0]["prompt"] == "Mail [email]"
