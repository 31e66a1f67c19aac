"""The learner inside a real `serve`."""

import re
from collections import deque

import pytest

import outlen
from outlen.learning import adapting
from outlen.protocols.replies.parser import Reply
from outlen.protocols.requests.shape import Shape
from outlen.proxy.notices import Notices
from outlen.proxy.queue.predicting import Predicting
from outlen.traces.record import NOT_STORED, Trace
from outlen.traces.store import TraceWriter
from support.proxy import Backend, Running, chat
from support.toy import toy_version

SHORT, LONG = "Say blorp", "Say snarf"


@pytest.fixture
def toy(tmp_path):
    return toy_version(tmp_path / "toy")


def ask(proxy, backend, body, tokens, status=200):
    """What the queue predicted for it."""
    before, pending = len(proxy.traces()), proxy.send("/v1/chat/completions", body)
    choice = {"index": 0, "message": {"role": "assistant", "content": "Hi"}, "finish_reason": "stop"}
    backend.next().reply({"choices": [choice], "usage": {"prompt_tokens": 1, "completion_tokens": tokens}}, status)
    pending.answer()
    return proxy.traces(before + 1)[-1]["predicted_tokens"]


def serving(backend, toy, file, *flags):
    return Running("serve", "--backend", backend.url, "--model", toy, "--record", file, *flags, traces=file)


def after_tool(result):
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    body = chat("Look it up")
    body["messages"] += [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": result}]
    return body


def test_it_adapts_shows_its_gain_keeps_prompts_private_and_survives_a_restart(toy, tmp_path):
    file = tmp_path / "traces.jsonl"
    with Backend() as backend:
        with serving(backend, toy, file) as proxy:
            ask(proxy, backend, chat(SHORT), 9000, status=400)
            assert ask(proxy, backend, chat(SHORT + " now"), 40) == 130
            for _ in range(15):
                short, long = ask(proxy, backend, chat(SHORT), 40), ask(proxy, backend, chat(LONG), 1200)
                found, missing = (ask(proxy, backend, after_tool(word), n) for word, n in (("yes", 900), ("nil", 30)))
            assert long > 4 * short and found > 4 * missing

            page = proxy.get("/outlen/").body.decode()
            taus = re.search(r"learnt from 61 so far. On the last 61, tau was (\S+), and (\S+) for the model", page)
            assert float(taus[1]) > 0.4 > 0.1 > float(taus[2])

            asked, other, never = (proxy.send("/outlen/predict", chat(x)).answer().json for x in (SHORT, LONG, "x" * 9))
            assert asked == other == never and never["expected_tokens"] > 3 * 90

        with serving(backend, toy, file) as proxy:
            assert "Adapted to the newest 61 answers" in proxy.log
            assert ask(proxy, backend, chat(LONG), 1200) > 4 * ask(proxy, backend, chat(SHORT), 40)


@pytest.mark.parametrize("in_file", [True, False])
def test_it_can_be_turned_off(toy, tmp_path, in_file):
    file, config = tmp_path / "traces.jsonl", tmp_path / "outlen.toml"
    TraceWriter(file).write_many([Trace(prompt=LONG, output_tokens=1200)] * 60)
    config.write_text("adapt = false\n")
    with (
        Backend() as backend,
        serving(backend, toy, file, *(["--config", config] if in_file else ["--no-adapt"])) as proxy,
    ):
        assert [ask(proxy, backend, chat(LONG), 1200) for _ in range(3)] == [90] * 3
        assert proxy.send("/outlen/predict", chat(LONG)).answer().json["expected_tokens"] == 90


def test_the_gain_is_shown_when_a_cap_leaves_the_model_no_order():
    latest = [adapting.Scored(tokens, 48, tokens, False, "", "toy") for tokens in (5, 9, 20)]
    assert adapting.AdaptingStatus(3, latest).taus() == (1, 0)


def test_the_gain_that_is_shown_is_the_present_models(toy):
    shape, reply = Shape(prompt=LONG, context_chars=9), Reply("ok", output_tokens=50)
    with outlen.follow(toy, interval=None) as follower:
        predicting = Predicting(follower, Notices(print, print), deque(), outlen.Learner(follower), None)
        predicting.observe(shape, predicting.predict(shape), reply)
        awaited = predicting.predict(shape)
        follower.model = outlen.load("bundled/general")
        for prediction in (awaited, predicting.predict(shape)):
            predicting.observe(shape, prediction, reply)
        assert [one.model for one in predicting.adapting().latest] == [follower.model.found.ref]


def test_a_rebuild_reads_only_the_good_traces_at_the_end(toy, tmp_path, monkeypatch):
    file, learner = tmp_path / "traces.jsonl", outlen.Learner(outlen.load(toy))
    writer, good = TraceWriter(file), Trace(prompt=LONG, system="Be kind. " * 200, output_tokens=50, domain="Chat")
    writer.write_many([good, Trace(prompt="x" * 20_000, output_tokens=50)])
    with file.open("ab") as raw:
        raw.write(b'{"prompt": "cut\n[]\n\xff\n{"prompt": 1}\n\n')
    passed_over = [
        Trace(prompt=LONG, output_tokens=50, domain="other"),
        Trace(prompt=NOT_STORED, output_tokens=50),
        Trace(prompt=LONG, status="error"),
    ]
    writer.write_many([good, *passed_over, good])
    monkeypatch.setattr(adapting, "_TAIL_BYTES", 10_000)
    adapting.rebuild(learner, file, "chat")
    assert learner.answers == 2
