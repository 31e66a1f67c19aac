"""Finding the slots of a real Ollama, which does not tell them."""

import pytest

from support.backends import own_ollama
from support.proxy import Running, chat
from support.real import free_port
from support.toy import toy_version

pytestmark = pytest.mark.real


def test_a_request_is_not_held_while_ollama_has_a_slot_for_it(tmp_path, monkeypatch):
    def story(tokens):
        options = {"num_predict": tokens, "temperature": 0, "num_thread": 1}
        return chat("Write a very long story about a dragon, in ten chapters.", "smol", options=options)

    monkeypatch.setenv("OLLAMA_NUM_PARALLEL", "2")
    port = free_port()
    options = ("--backend", f"127.0.0.1:{port}", "--model", toy_version(tmp_path / "toy"))
    with own_ollama(tmp_path, port), Running("serve", *options) as proxy:
        long = proxy.send("/api/chat", story(2000))
        with long.response() as response:
            response.readline()
            assert proxy.send("/api/chat", story(3)).answer().status == 200
            assert (proxy.metric("outlen_slots_limit"), proxy.metric("outlen_requests_total")) == (2, 1)
        long.leave()
