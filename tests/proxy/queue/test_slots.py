"""How `outlen serve` finds a backend's slots, and gets them back."""

import json
import time

import pytest

from support.proxy import QUICK_PROBES, THREE_SLOTS, Backend, Running, chat, ollama_line, until

SHORT, LONG = "s", "l" * 200


def test_slots_are_the_backends_own(toy):
    with Backend(pages=THREE_SLOTS) as told, Backend() as untold:
        with Running("serve", "--backend", told.url, "--model", toy) as proxy:
            until(lambda: proxy.metric("outlen_slots_limit") == 3, "the backend's three slots")
        with Running("serve", "--backend", untold.url, "--model", toy) as proxy:
            pending = [proxy.send("/api/chat", chat(SHORT)) for _ in range(2)]
            seen = [untold.next().start().write(ollama_line("a")) for _ in pending]
            until(lambda: proxy.metric("outlen_slots_limit") == len(seen))


def test_slots_are_found_later_when_the_backend_is_silent_at_the_start(toy):
    with Backend(pages=THREE_SLOTS) as backend:
        backend.hung = True
        with Running("serve", "--backend", backend.url, "--model", toy, constants=QUICK_PROBES) as proxy:
            assert proxy.metric("outlen_slots_limit") == 1
            backend.hung = False
            until(lambda: proxy.metric("outlen_slots_limit") == 3, "the backend's three slots")


LLAMA_SWAP = {
    "/api/version": {"version": "200", "commit": "0000000", "build_date": "2026-01-01"},
    "/v1/models": {"data": [{"id": "m", "owned_by": "llama-swap"}]},
}


def test_llama_swaps_notices_are_no_output_and_a_trial_that_it_refuses_waits_again(toy, tmp_path):
    def event(delta, **more):
        return b"data: %b\n\n" % json.dumps({"choices": [{"delta": delta, **more}]}).encode()

    file, body = tmp_path / "traces.jsonl", chat(LONG, stream=True, max_completion_tokens=8)
    with (
        Backend(pages=LLAMA_SWAP) as backend,
        Running("serve", "--backend", backend.url, "--model", toy, "--record", file, traces=file) as proxy,
    ):
        pending = [proxy.send("/v1/chat/completions", body) for _ in range(2)]
        first = backend.next().start().write(event({"reasoning_content": "Loading"}))
        backend.next().reply({"error": "Too many requests"}, 429)
        until(lambda: proxy.metric("outlen_retries_total") == proxy.metric("outlen_queue_depth") == 1)
        first.write(event({"content": "Hi"}, finish_reason="stop")).end()
        backend.next().reply(event({"reasoning_content": "Hm"}, index=0) + event({}, finish_reason="stop"))
        assert {each.answer().status for each in pending} == {200}
        assert [(each["max_tokens"], each.get("thinking")) for each in proxy.traces(2)] == [(8, None), (8, True)]


def test_an_answer_that_stalls_gives_up_its_slot(toy, tmp_path):
    file = tmp_path / "traces.jsonl"
    options = ("--model", toy, "--slots", 1, "--stall-timeout", 0.2, "--record", file)
    with (
        Backend() as backend,
        Running("serve", "--backend", backend.url, *options, traces=file, constants=QUICK_PROBES) as proxy,
    ):
        stalled, seen = proxy.send("/api/chat", chat("stalls")), backend.next()
        waiting = proxy.enqueue("/api/chat", chat(SHORT))
        seen.start().write(ollama_line("a"))
        with pytest.raises(Exception, match=r"IncompleteRead|reset"):
            stalled.answer()
        seen.wait_for_disconnect()
        backend.next().finish()
        assert waiting.answer().status == 200
        assert [trace.get("error") for trace in proxy.traces(2)] == ["the answer stalled", None]


def test_the_wait_of_a_request_that_was_sent_early_is_noted_where_the_backend_gives_no_timings(toy, tmp_path):
    file, answer = tmp_path / "traces.jsonl", {"choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}]}
    options = ("--model", toy, "--max-overtake", 2, "--record", file)
    with Backend() as backend, Running("serve", "--backend", backend.url, *options, traces=file) as proxy:
        pending = [proxy.send("/v1/chat/completions", chat(SHORT, stream=False)) for _ in range(2)]
        first, trial = backend.next(), backend.next()
        time.sleep(0.2)
        first.reply(answer)
        proxy.traces(1)
        trial.reply(answer)
        assert {each.answer().status for each in pending} == {200}
        inside_ms = [trace["queue_ms"] - trace["held_ms"] for trace in proxy.traces(2)]
        assert inside_ms[0] < 1 and inside_ms[1] > 190
