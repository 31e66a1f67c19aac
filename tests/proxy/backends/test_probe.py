"""What the proxy learns by asking a backend."""

import pytest

from support.proxy import until

LLAMA = {"/v1/models": {"data": [{"id": "m", "owned_by": "llamacpp"}]}, "/props": {"total_slots": 4}}


@pytest.mark.parametrize(
    ("pages", "facts", "repeated"),
    [
        (None, ("ollama", True, None, {"m"}), "/api/ps"),
        (LLAMA, ("llama.cpp", False, 4, None), "/v1/models"),
        (LLAMA | {"/props": 401}, ("llama.cpp", False, None, None), "/v1/models"),
        ({"/v1/models": {"data": [{"owned_by": "sglang"}]}}, ("sglang", False, None, None), "/v1/models"),
        ({"/v1/models": {"data": [{"owned_by": "llama-swap"}]}}, ("other", True, None, None), "/api/version"),
        ({"/v1/models": 401}, ("other", True, None, None), "/api/version"),
    ],
)
def test_what_a_server_tells_and_what_asking_costs_it(start, pages, facts, repeated):
    proxy, backend = start(pages=pages)
    (replica,), asked = proxy.pool.replicas, len(backend.probed)
    until(lambda: len(backend.probed) >= asked + 2)
    assert (replica.server, replica.swaps, replica.slots, replica.resident) == facts and replica.up
    assert set(backend.probed[asked:]) == {repeated} and "/health" not in backend.probed
