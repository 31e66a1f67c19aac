"""What the queue is told of a request."""

import pytest

from outlen.protocols.requests.routes import OLLAMA_CHAT
from outlen.protocols.requests.shape import Request
from outlen.proxy.call import Call
from outlen.scheduling.cost import shared_tokens


@pytest.mark.parametrize(("server", "cached"), [("llama.cpp", True), ("ollama", False)])
def test_a_billing_line_spoils_the_prompt_cache_only_where_the_backend_reads_it(server, cached):
    calls = {stamp: Call(OLLAMA_CHAT, servers=[server]) for stamp in ("1a2b3", "4c5d6")}
    for stamp, call in calls.items():
        system = f"x-anthropic-billing-header: cc_version=9.0.1; cch={stamp};\n" + "Be brief. " * 100
        call.note_request(Request(system=system), {})
    assert (shared_tokens(*(call.prefix for call in calls.values())) > 200) == cached
