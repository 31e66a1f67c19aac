"""`outlen serve` with one slot. The toy model expects ten tokens for each byte of the prompt."""

import pytest

from support.proxy import Backend, Running, until


@pytest.fixture(scope="module")
def shared(toy):
    file = toy.parent / "traces.jsonl"
    options = ("--model", toy, "--slots", 1, "--max-queue", 4, "--ageing", 0, "--max-overtake", 9999, "--record", file)
    with Backend() as backend, Running("serve", "--backend", backend.url, "--no-adapt", *options, traces=file) as proxy:
        yield proxy, backend


@pytest.fixture
def proxy(shared):
    yield shared[0]
    until(lambda: shared[0].metric("outlen_slots_active") == 0, "the slots to be given back")
