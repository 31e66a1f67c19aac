"""The order in which `outlen serve` lets requests through."""

import uuid

import pytest

from support.proxy import Backend, Running, chat, ollama_line, until

SHORT, MEDIUM, LONG = "s", "m" * 40, "l" * 200


def served_order(proxy, backend, bodies):
    """Queue the bodies behind a request that holds the slot, and give their indexes as the backend gets them."""
    user = {"X-OpenWebUI-User-Id": uuid.uuid4().hex}  # or these would be links after the last test's answers
    pending, holder = [proxy.send("/api/chat", chat("holder"), user)], backend.next()
    pending += [proxy.enqueue("/api/chat", body, user) for body in bodies]
    order = []
    for _ in bodies:
        assert backend.idle
        holder.finish(eval_duration=10**8)
        holder = backend.next()
        order.append(bodies.index(holder.json))
    holder.finish(eval_duration=10**8)
    assert {each.answer().status for each in pending} == {200}
    return order


def test_shortest_first_and_a_middle_rank_without_a_prediction(proxy, backend):
    failures = proxy.metric("outlen_prediction_failures_total")
    assert served_order(proxy, backend, [chat(LONG), chat(SHORT), chat(""), chat(MEDIUM)]) == [1, 3, 2, 0]
    assert proxy.metric("outlen_prediction_failures_total") == failures + 1


def test_a_long_context_and_a_token_cap_both_count(proxy, backend):
    history = chat(SHORT)
    history["messages"].insert(0, {"role": "system", "content": "x" * 100_000})
    capped = chat(LONG, options={"num_predict": 5})
    continued = chat(SHORT, context=[1] * 50_000)
    assert served_order(proxy, backend, [continued, history, chat(MEDIUM), capped]) == [3, 2, 1, 0]


def test_a_full_queue_answers_429_and_a_client_that_leaves_frees_its_place(proxy, backend):
    running, holder = proxy.send("/api/chat", chat("holder")), backend.next()
    waiting = [proxy.enqueue("/api/chat", chat(f"leaves {number}")) for number in range(4)]
    rejected = proxy.send("/v1/chat/completions", chat(SHORT)).answer()
    assert rejected.status == 429 and 1 <= int(rejected.headers["Retry-After"]) <= 60
    assert (proxy.metric("outlen_rejections_total"), proxy.metric("outlen_queue_depth")) == (1, 4)
    assert proxy.metric("outlen_slots_active", replica=backend.url) == proxy.metric("outlen_slots_limit") == 1
    for each in waiting:
        each.leave()
    until(lambda: proxy.metric("outlen_queue_depth") == 0)
    holder.finish()
    assert running.answer().status == 200
    left = until(lambda: [trace for trace in proxy.traces() if trace["prompt"].startswith("leaves")][3:])
    assert left[0]["status"] == "cancelled" and left[0]["queue_ms"] > 0


def test_streams_stay_streams_and_other_routes_skip_the_queue(proxy, backend):
    running = proxy.send("/api/chat", chat("holder"))
    holder = backend.next().start().write(ollama_line("a"))
    response = running.response()
    assert response.readline() == ollama_line("a")
    for path, body in (("/api/embed", {"input": "a"}), ("/api/generate", {"model": "m"}), ("/metrics", {})):
        pending = proxy.send(path, body)
        backend.next().reply(b"ok")
        assert pending.answer().body == b"ok"
    waiting = proxy.enqueue("/api/chat", chat(SHORT))
    response.close()
    running.leave()
    holder.wait_for_disconnect()
    backend.next().finish()
    assert waiting.answer().status == 200


def test_the_backends_own_health_and_metrics_can_be_reached(proxy, backend):
    for path in ("/metrics", "/health?full=1"):
        pending = proxy.send(f"/outlen/replicas/0{path}", method="GET")
        seen = backend.next()
        seen.reply(b"theirs")
        assert (seen.path, pending.answer().body) == (path, b"theirs")
    assert proxy.get("/outlen/replicas/1/health").status == 404
    assert proxy.send("/outlen/replicas/0/api/chat", chat(SHORT)).answer().status == 400
    assert proxy.get("/metrics", {"Host": "page.example"}).status == 403


def test_traces_and_metrics_compare_the_prediction_with_the_answer(proxy, backend):
    def totals():
        names = ("predicted_tokens_total", "actual_tokens_total", "queue_wait_seconds_count")
        mistakes = proxy.metric("outlen_answers_total", predicted="short", actual="long")
        return [*(proxy.metric(f"outlen_{name}") for name in names), mistakes]

    before = totals()
    pending = proxy.send("/api/chat", chat("compare", model="name-from-a-client"))
    backend.next().finish(900, eval_duration=9 * 10**9)
    pending.answer()
    assert [after - earlier for after, earlier in zip(totals(), before, strict=True)] == [70, 900, 1, 1]
    assert b"name-from-a-client" not in proxy.get("/metrics").body
    assert proxy.get("/health").json["speeds"]["name-from-a-client"]["output_tokens_per_s"] == pytest.approx(100, 0.01)
    (trace,) = until(lambda: [trace for trace in proxy.traces() if trace["prompt"] == "compare"])
    assert (trace["predicted_tokens"], trace["output_tokens"], trace["generation_ms"]) == (70, 900, 9000)
    assert trace["queue_ms"] < trace["latency_ms"]


def test_a_batch_job_that_fills_the_queue_shuts_nobody_out(proxy, backend):
    def send(text, key, **headers):
        depth = proxy.metric("outlen_queue_depth")
        pending = proxy.send("/api/chat", chat(text), {"Authorization": f"Bearer {key}", **headers})
        until(lambda: proxy.metric("outlen_queue_depth") == min(depth + 1, 4))
        return pending

    running, holder = proxy.send("/api/chat", chat("holder")), backend.next()
    batch = [send(f"b{number}", "batch-key", **{"X-Outlen-Priority": "low"}) for number in range(4)]
    person = send(LONG + "person", "person-key")
    assert batch.pop().answer().status == 429
    order = []
    for _ in range(4):
        holder.finish()
        order.append((holder := backend.next()).prompt)
    holder.finish()
    assert order == [LONG + "person", "b0", "b1", "b2"]
    assert {each.answer().status for each in (running, person, *batch)} == {200}
    traces = until(lambda: (found := {each["prompt"]: each for each in proxy.traces()}).get("b2") and found)
    own, other = traces[LONG + "person"], traces["b2"]
    assert (own["priority"], other["priority"], own["replica"], own["slots"]) == ("normal", "low", 0, 1)
    assert traces["b0"]["client"] == other["client"] != own["client"] and 0 < own["held_ms"] <= own["queue_ms"] + 0.1
    assert "person-key" not in proxy.file.read_text()
    assert proxy.send("/api/chat", chat(SHORT), {"X-Outlen-Priority": "urgent"}).answer().status == 400


def test_a_chain_becomes_a_job_and_a_person_behind_the_same_key_passes_it(proxy, backend):
    key, turns = {"Authorization": "Bearer one-for-all"}, [{"role": "user", "content": "chain"}]
    for _ in range(2):
        pending = proxy.send("/api/chat", {"model": "m", "messages": turns}, key)
        backend.next().finish()
        pending.answer()
        turns += [{"role": "assistant", "content": "Hi"}, {"role": "tool", "content": "42"}]
    running, holder = proxy.send("/api/chat", chat("holder")), backend.next()
    pending = [proxy.send("/api/chat", body, key) for body in ({"model": "m", "messages": turns}, chat(LONG))]
    until(lambda: proxy.metric("outlen_queue_depth") == 2)
    holder.finish()
    (first := backend.next()).finish()
    backend.next().finish()
    assert first.prompt == LONG and {each.answer().status for each in (running, *pending)} == {200}
    steps = until(lambda: (found := [each for each in proxy.traces() if each["prompt"] == "chain"])[2:] and found)
    assert [each["served_as"] for each in steps] == ["person", "person", "job"]
    assert [each.get("follows") for each in steps] == [None, steps[0]["id"], steps[1]["id"]]


def test_requests_with_one_context_size_are_served_together(proxy, backend):
    larger = {"options": {"num_ctx": 2048}}
    bodies = [chat(MEDIUM), chat(SHORT, **larger), chat(LONG), chat(MEDIUM, **larger)]
    assert served_order(proxy, backend, bodies) == [0, 1, 3, 2]


def test_shadow_keeps_arrival_order_and_sigterm_serves_the_queue(toy):
    with (
        Backend() as backend,
        Running("serve", "--backend", backend.url, "--model", toy, "--shadow", "--slots", 1, "--no-adapt") as proxy,
    ):
        assert served_order(proxy, backend, [chat(LONG), chat(MEDIUM), chat(SHORT)]) == [0, 1, 2]
        assert proxy.metric("outlen_predicted_tokens_total") == 10 * len("holder" + LONG + MEDIUM + SHORT)
        running, holder = proxy.send("/api/chat", chat(SHORT)), backend.next()
        waiting = proxy.enqueue("/api/chat", chat(SHORT))
        proxy.terminate()
        until(lambda: "Stopping" in proxy.log)
        holder.finish()
        backend.next().finish()
        assert running.answer().status == waiting.answer().status == 200
        assert proxy.result() == {"requests": 6, "ok": 6, "error": 0, "cancelled": 0}


def test_infill_waits_its_turn_and_leaves_no_trace(proxy, backend):
    before = len(proxy.traces())
    holder, held = proxy.send("/api/chat", chat("holder")), backend.next()
    pending = proxy.enqueue("/infill", {"input_prefix": "def f(", "input_suffix": "):"})
    held.finish()
    backend.next().reply({"content": "x", "stop": True, "tokens_predicted": 1})
    assert (holder.answer().status, pending.answer().json["content"]) == (200, "x")
    last = proxy.send("/api/chat", chat("last"))
    backend.next().finish()
    last.answer()
    until(lambda: any(trace["prompt"] == "last" for trace in proxy.traces()))
    assert not any("def f(" in trace["prompt"] for trace in proxy.traces()[before:])
