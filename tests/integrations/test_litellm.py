"""The hook inside a real LiteLLM proxy, in front of a backend that shows what it was sent."""

import json
import os
import subprocess
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest

import outlen
from support.proxy import Backend, Pending, chat, until
from support.real import free_port, setting

pytestmark = pytest.mark.real
# Each stops a download at start-up.
LOCAL = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES")
HEADERS = {"Authorization": "Bearer sk-only-for-this-test", "Content-Type": "application/json"}
REPLY = {
    "id": "1",
    "model": "smol",
    "choices": [{"index": 0, "message": {"role": "assistant", "content": "Hi"}, "text": "Hi", "finish_reason": "stop"}],
    "usage": {"prompt_tokens": 1, "completion_tokens": 0, "total_tokens": 1},  # so that the hook learns nothing
}


@pytest.fixture(scope="module")
def litellm(tmp_path_factory):
    command, folder, port = setting("OUTLEN_TEST_LITELLM"), tmp_path_factory.mktemp("litellm"), free_port()

    def ready():
        assert process.poll() is None, (folder / "log").read_text()
        with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health/liveliness", timeout=5):
            return True

    with Backend() as backend, (folder / "log").open("w") as log:
        models = [
            {"model_name": name, "litellm_params": {"model": llm, "api_base": f"{backend.url}/v1", "api_key": "none"}}
            for name, llm in {"local": "hosted_vllm/smol", "cloud": "openai/gpt", "marked": "openai/smol"}.items()
        ]
        models[-1]["model_info"] = {"outlen": True}
        config = {
            "model_list": models,
            "litellm_settings": {"callbacks": "outlen.integrations.litellm.hook"},
            "router_settings": {"num_retries": 0, "disable_cooldowns": True, "fallbacks": [{"local": ["cloud"]}]},
            "general_settings": {"master_key": "sk-only-for-this-test"},
        }
        (folder / "config.yaml").write_text(json.dumps(config))
        env = os.environ | {f"LITELLM_LOCAL_{name}": "True" for name in LOCAL}
        env |= {"PYTHONPATH": str(Path(outlen.__file__).parents[1]), "OUTLEN_HOME": str(folder)}
        arguments = [command, "--config", "config.yaml", "--host", "127.0.0.1", "--port", str(port)]
        with subprocess.Popen(arguments, cwd=folder, env=env, stdout=log, stderr=log) as process:
            try:
                until(ready, "LiteLLM")
                yield port, backend
            finally:
                process.kill()


def next_call(backend):
    while (seen := backend.next()).method == "GET":  # LiteLLM asks for the models' details now and then
        seen.drop()
    return seen


def usage(tokens):
    return {"prompt_tokens": 1, "completion_tokens": tokens, "total_tokens": tokens + 1}


def sent(litellm, body, path="/v1/chat/completions", statuses=(200,), reply=REPLY):
    port, backend = litellm
    pending, bodies = Pending(port, "POST", path, body, HEADERS), []
    for status in statuses:
        seen = next_call(backend)
        bodies.append(seen.json)
        seen.reply(reply, status)
    assert pending.answer().status == 200
    return bodies


@pytest.mark.parametrize("name", ["local", "marked"])
@pytest.mark.parametrize("text", ["What is 2+2?", "Write a long essay about the sea"])
def test_vllm_gets_the_predicted_priority(litellm, name, text):
    prediction, before = outlen.load("general").predict(text), time.time()
    for path, body in (
        ("/v1/chat/completions", chat(text, name)),
        ("/v1/completions", {"model": name, "prompt": text}),
    ):
        (got,) = sent(litellm, body, path)
        low, high = (outlen.hints.vllm(prediction, now=now)["priority"] for now in (before, time.time()))
        assert low <= got["priority"] <= high


def test_anthropics_route_gets_a_priority_too(litellm):
    (got,) = sent(litellm, chat("Why?", "local", max_tokens=100), "/v1/messages")
    assert got["priority"] >= outlen.hints.vllm(0, now=time.time() - 600)["priority"]


@pytest.mark.parametrize("own", [{"priority": 7}, {"extra_body": {"priority": 7}}])
def test_a_clients_own_priority_arrives(litellm, own):
    assert sent(litellm, chat("Why?", "local", **own))[0]["priority"] == 7


def test_other_providers_get_no_priority_even_as_a_fallback(litellm):
    first, fallback = sent(litellm, chat("Why?", "local"), statuses=(500, 200))
    assert "priority" in first and "priority" not in fallback and fallback["model"] == "gpt"


def test_it_learns_from_answers_but_not_from_a_fallbacks(litellm):
    def ask(text, tokens, statuses=(200,)):
        """The priority that it got, less that of an answer of no length."""
        reply = REPLY | {"usage": usage(tokens)}
        now = time.time()
        got = sent(litellm, chat(text, "local"), statuses=statuses, reply=reply)[0]
        return got["priority"] - outlen.hints.vllm(0, now=now)["priority"]

    def lead():
        return ask("Say blorp", 0) - ask("Write a long essay about the sea", 0)

    for _ in range(8):
        ask("Say blorp", 9000, statuses=(500, 200))
        ask("Write a long essay about the sea", 5, statuses=(500, 200))
    assert lead() < 0
    for _ in range(20):
        ask("Say blorp", 9000)
        ask("Write a long essay about the sea", 5)
    assert lead() > 0


def streamed(litellm, body, tokens, finish_reason):
    """The priority that a streamed call got, less that of an answer of no length. With no reason, the client leaves."""
    port, backend = litellm
    now, pending = time.time(), Pending(port, "POST", "/v1/chat/completions", body | {"stream": True}, HEADERS)
    seen = next_call(backend).start(headers={"Content-Type": "text/event-stream"})

    def write(**event):
        seen.write(f"data: {json.dumps({'id': '1', 'model': 'smol', **event})}\n\n".encode())

    for word in ("Hi", " there"):
        write(choices=[{"index": 0, "delta": {"role": "assistant", "content": word}}])
    if finish_reason:
        write(choices=[{"index": 0, "delta": {}, "finish_reason": finish_reason}])
        if seen.json.get("stream_options", {}).get("include_usage"):  # as vLLM does
            write(choices=[], usage=usage(tokens))
        seen.write(b"data: [DONE]\n\n").end()
        assert b" there" in pending.answer().body
    else:
        with pending.response() as response:
            assert b"Hi" in response.readline()
        pending.leave()
        seen.wait_for_disconnect()
    return seen.json["priority"] - outlen.hints.vllm(0, now=now)["priority"]


@pytest.mark.parametrize("options", [{}, {"stream_options": {"include_usage": True}}], ids=["plain", "usage"])
def test_a_streamed_answer_teaches_its_length_unless_it_ends_early(litellm, options):
    body = chat("Name a fruit", "local", user=f"user {len(options)}", **options)
    body["messages"].insert(0, {"role": "system", "content": f"You are program {len(options)}."})

    def after(times, tokens, finish_reason="stop"):
        return [streamed(litellm, body, tokens, finish_reason) for _ in range(times)][-1]

    assert after(30, 5) < 100
    assert (long := after(30, 6000)) > 2000
    assert after(15, 5, "length") > 0.8 * long
    assert after(15, 5, None) > 0.8 * long
