"""Who gets the backend's login, and who sees details of the deployment."""

import pytest

from outlen.proxy.backends import replicas
from support.proxy import Backend, Running, chat, served

ELSEWHERE = {"X-Forwarded-For": "192.0.2.7"}
LLM = "/home/alice/models/tiny.gguf"
LOGIN = "Basic bWU6aHVudGVyMg=="


def with_login(backend):
    return backend.url.replace("//", "//me:hunter2@")


def bearer(key):
    return ELSEWHERE | {"Authorization": f"Bearer {key}"}


def sees_details(proxy, backend, headers):
    """Every route that shows details must agree."""
    address = f"127.0.0.1:{backend.port}".encode()
    health, page, metrics = (proxy.get(path, headers) for path in ("/health", "/outlen/", "/metrics"))
    prediction = proxy.send("/outlen/predict", chat("Why?"), headers).answer().json
    assert health.status == 200 and b"outlen_queue_depth" in metrics.body and prediction["expected_tokens"] > 0
    (seen,) = {
        *(address in each.body for each in (health, page, metrics)),
        health.json != {"status": "ok"},
        page.status != 403,
        b'name="toy"' in metrics.body,
        "model" in prediction,
        b"numbered from" in proxy.get("/outlen/replicas/7/metrics", headers).body,
    }
    return seen


def answered(proxy, backend, status, headers, path="/api/chat", method="POST"):
    """The Authorization header that the backend got."""
    pending = proxy.send(path, chat("Soup?"), headers, method)
    seen = backend.next()
    seen.reply({}, status)
    assert pending.answer().status == status
    return seen.headers["Authorization"]


@pytest.mark.parametrize("command", ["serve", "collect-traces"])
@pytest.mark.parametrize("flags", [(), ("--share-login",)])
def test_clients_get_the_login_only_when_it_is_shared(command, flags):
    with Backend() as backend, Running(command, "--backend", with_login(backend), *flags) as proxy:
        routes = [("/api/delete", "DELETE"), ("/api/chat", "POST"), ("/outlen/replicas/0/api/delete", "DELETE")]
        assert {answered(proxy, backend, 200, {}, *route) for route in routes} == {LOGIN if flags else None}
        assert answered(proxy, backend, 200, bearer("mine")) == "Bearer mine"
        assert backend.probed_as == {LOGIN} and "hunter2" not in proxy.log


def test_sharing_needs_a_login(cli):
    result = cli("serve", "--backend", "http://127.0.0.1:1", "--share-login")
    assert result.code == 2 and "user:password@" in result.err


def test_before_a_backend_that_demands_a_key_details_are_for_this_machine_and_accepted_keys(toy):
    pages = {"/v1/models": {"data": [{"id": LLM, "owned_by": "llamacpp"}]}, "/props": 401}
    with Backend(pages=pages) as backend, Running("serve", "--backend", backend.url, "--model", toy) as proxy:
        assert sees_details(proxy, backend, {})
        assert not any(sees_details(proxy, backend, headers) for headers in (ELSEWHERE, bearer("good")))
        answered(proxy, backend, 200, bearer("guess"), "/v1/models", "GET")  # which needs no key
        served(proxy, backend, headers=bearer("good"))
        assert sees_details(proxy, backend, bearer("good"))
        assert not any(sees_details(proxy, backend, headers) for headers in (ELSEWHERE, bearer("guess")))
        answered(proxy, backend, 401, bearer("good"))
        assert not sees_details(proxy, backend, bearer("good"))


def test_a_backend_that_refuses_no_probe_is_judged_by_its_clients(toy):
    with Backend() as backend, Running("serve", "--backend", backend.url, "--model", toy) as proxy:
        assert sees_details(proxy, backend, ELSEWHERE)
        served(proxy, backend, headers=bearer("good"))
        assert not sees_details(proxy, backend, ELSEWHERE)
        served(proxy, backend, headers=bearer("ollama"))
        answered(proxy, backend, 403, {"Origin": "http://page.example"})
        assert sees_details(proxy, backend, ELSEWHERE)
        answered(proxy, backend, 401, {})
        assert not sees_details(proxy, backend, ELSEWHERE)


def test_a_shared_login_vouches_for_nobody(toy):
    headers = ELSEWHERE | {"X-Api-Key": "guess"}
    with (
        Backend() as backend,
        Running("serve", "--backend", with_login(backend), "--share-login", "--model", toy) as proxy,
    ):
        served(proxy, backend, headers=headers)
        assert not sees_details(proxy, backend, headers)


def test_an_llm_is_shown_without_its_path(toy):
    with Backend() as backend:
        backend.loaded = [LLM]
        with Running("serve", "--backend", backend.url, "--model", toy) as proxy:
            served(proxy, backend, chat("Soup?", LLM), eval_duration=10**8)
            running = proxy.send("/api/chat", chat("Stew?", LLM))
            backend.next()
            for path in ("/health", "/outlen/"):
                body = proxy.get(path).body
                assert b"tiny.gguf" in body and b"alice" not in body
            running.leave()


def test_an_error_names_a_guarded_backend_only_to_this_machine():
    with Backend() as backend, Running("collect-traces", "--backend", with_login(backend)) as proxy:
        backend.die()
        for path in ("/api/chat", "/api/show"):
            here, elsewhere = (proxy.send(path, chat("Soup?"), headers).answer() for headers in ({}, ELSEWHERE))
            assert here.status == elsewhere.status == 502 and backend.url in here.json["error"]
            assert elsewhere.json == {"error": "outlen got no answer from its backend. Try again later."}


PAGE = {"Origin": "http://page.example"}


ALLOWED = {"Access-Control-Allow-Origin": "http://page.example"}


def test_no_prompt_is_stored_from_a_client_that_the_backend_has_not_let_in(start):
    proxy, backend = start()
    good, bad, new = ({"Authorization": f"Bearer {key}"} for key in ("good", "bad", "new"))
    served(proxy, backend, chat("accepted"), good)
    pending = proxy.send("/api/chat", chat("refused"), bad)
    backend.next().reply(b"", 401)
    assert pending.answer().status == 401
    proxy.gate.full = True
    for headers in (bad, good | PAGE, new, good):
        pending = proxy.send("/api/chat", chat("full"), headers)
        if "Origin" in headers:
            backend.next().reply(b"", 403)
        assert pending.answer().status == 429
    assert [trace.prompt for trace in proxy.traces(3)] == ["accepted", "[not stored]", "full"]


def test_a_page_that_the_backend_allows_can_read_the_proxys_errors(start, monkeypatch):
    proxy, backend = start()
    proxy.gate.full = True
    for page, verdict in ((PAGE, ALLOWED), ({"Origin": "http://other.example"}, {})):
        for first in (True, False):
            pending = proxy.send("/api/chat", chat("Soup?"), page)
            if first:
                seen = backend.next()
                assert (seen.method, seen.headers["Origin"]) == ("OPTIONS", page["Origin"])
                seen.reply(b"", 200 if verdict else 403, verdict)
            assert pending.answer().headers["Access-Control-Allow-Origin"] == verdict.get("Access-Control-Allow-Origin")
    monkeypatch.setattr(replicas, "OUTAGE_S", 0)
    proxy.gate.full = False
    backend.die()
    for method, status in (("OPTIONS", 204), ("POST", 502)):
        answer = proxy.send("/api/chat", chat("Soup?"), PAGE, method).answer()
        assert (answer.status, answer.headers["Access-Control-Allow-Origin"]) == (status, PAGE["Origin"])
