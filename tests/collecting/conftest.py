"""A scripted server, and `collect-traces --prompts` against it."""

import json

import pytest

from outlen.protocols.client import connection
from support.backends import fake_backend


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(connection, "FIRST_WAIT_S", 0.001)


@pytest.fixture
def server():
    with fake_backend() as backend:
        yield backend


@pytest.fixture
def out(home):
    return home / "traces" / "general" / "traces.jsonl"


@pytest.fixture
def collect(cli, tmp_path, server):
    def run(prompts, *flags, url=None):
        file = tmp_path / "prompts.jsonl"
        file.write_text("".join(json.dumps({"prompt": p} if isinstance(p, str) else p) + "\n" for p in prompts))
        server.requests.clear()
        backend = () if "--backend" in flags else ("--backend", url or server.url)
        return cli("collect-traces", *backend, "--prompts", file, *flags)

    return run
