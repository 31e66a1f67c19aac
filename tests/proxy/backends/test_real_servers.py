"""The proxy between the official clients and real servers."""

import os
import signal
import subprocess
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice

import pytest

from support.proxy import Running, chat, until
from support.real import free_port, setting
from support.toy import toy_version

# The openai client calls /v1/completions deprecated.
pytestmark = [pytest.mark.real, pytest.mark.filterwarnings("ignore:deprecated")]

STORY = "Write a long story about a dragon. Once upon a"
MESSAGES = [{"role": "user", "content": STORY}]
CAP = 3


@pytest.fixture(scope="module", params=["OLLAMA", "LLAMA"])
def shared(request, tmp_path_factory):
    file = tmp_path_factory.mktemp("real") / "traces.jsonl"
    backend = setting(f"OUTLEN_TEST_{request.param}")
    with Running("collect-traces", "--backend", backend, "--out", file, traces=file) as proxy:
        proxy.is_ollama = request.param == "OLLAMA"
        yield proxy


@pytest.fixture
def proxy(shared):
    shared.file.write_text("")
    return shared


@pytest.fixture
def client(proxy):
    import openai

    with openai.OpenAI(base_url=f"{proxy.url}/v1", api_key="not-a-real-key", max_retries=0) as client:
        yield client


def assert_counted(proxy, count):
    traces = proxy.traces(count)
    found = [(t["prompt"], t["status"], t["output_tokens"], t["finish_reason"], t["model"]) for t in traces]
    assert found == [(STORY, "ok", CAP, "length", "smol")] * count
    assert "estimate" not in {trace["count_source"] for trace in traces}
    return traces


def test_the_openai_client(proxy, client):
    common = {"model": "smol", "temperature": 0}
    assert any("smol" in model.id for model in client.models.list())
    for create, given in (
        (client.chat.completions.create, {"messages": MESSAGES}),
        (client.completions.create, {"prompt": STORY}),
    ):
        assert create(**common, **given, max_tokens=CAP).usage.completion_tokens == CAP
        chunks = list(create(**common, **given, max_tokens=CAP, stream=True))
        assert [chunk.choices[0].finish_reason for chunk in chunks][-1] == "length"
        assert proxy.is_ollama or chunks[-1].timings["predicted_n"] == CAP
    counted = {"stream": True, "stream_options": {"include_usage": True}}
    *_, last = client.chat.completions.create(**common, messages=MESSAGES, max_tokens=CAP, **counted)
    assert last.usage.completion_tokens == CAP
    assert client.responses.create(**common, input=STORY, max_output_tokens=CAP).output_text
    *_, last = client.responses.create(**common, input=STORY, max_output_tokens=CAP, stream=True)
    assert last.response.usage.output_tokens == CAP
    assert sum("ttft_ms" in trace for trace in assert_counted(proxy, 7)) == 4
    assert "not-a-real-key" not in proxy.file.read_text()


def test_the_messages_route(proxy):
    for stream in (False, True):
        answer = proxy.send("/v1/messages", chat(STORY, "smol", max_tokens=CAP, stream=stream, temperature=0)).answer()
        assert b"max_tokens" in answer.body
    assert_counted(proxy, 2)


def test_the_servers_own_api(proxy):
    if not proxy.is_ollama:
        for stream in (False, True):
            body = {"prompt": STORY, "n_predict": CAP, "stream": stream, "ignore_eos": True}
            assert proxy.send("/completion", body).answer().status == 200
        assert_counted(proxy, 2)
        return
    import ollama

    client, options = ollama.Client(proxy.url), {"num_predict": CAP, "temperature": 0}
    assert "smol:latest" in [model.model for model in client.list().models]
    assert client.generate("smol").done_reason == "load"
    for create, given in ((client.chat, MESSAGES), (client.generate, STORY)):
        assert create("smol", given, options=options).eval_count == CAP
        assert list(create("smol", given, options=options, stream=True))[-1].eval_count == CAP
    assert all(trace["generation_ms"] > 0 for trace in assert_counted(proxy, 4))
    with pytest.raises(ollama.ResponseError, match="not found"):
        client.chat("absent", MESSAGES)
    assert proxy.traces(5)[-1]["error"].startswith("HTTP 404")
    # Ollama's own judgement of web pages still holds.
    for origin, status in (("http://page.example", 403), ("http://localhost:3000", 200)):
        assert proxy.get("/api/tags", {"Origin": origin}).status == status


def test_a_stream_that_the_client_closes(proxy, client):
    with client.chat.completions.create(
        model="smol", messages=MESSAGES, max_tokens=500, temperature=0, stream=True
    ) as stream:
        assert len(list(islice(stream, 3))) == 3
    (trace,) = proxy.traces(1)
    assert trace["status"] == "cancelled" and 0 < trace["output_tokens"] < 500


@pytest.mark.parametrize("command", ["serve", "collect-traces"])
def test_the_ollama_command_again_and_again(command, tmp_path):
    with Running(command, "--backend", setting("OUTLEN_TEST_OLLAMA")) as proxy:

        def ollama(*args):
            env = os.environ | {"OLLAMA_HOST": proxy.url, "HOME": str(tmp_path)}
            program = [setting("OUTLEN_TEST_OLLAMA_BIN"), *args]
            return subprocess.check_output(program, env=env, stdin=subprocess.DEVNULL, text=True, timeout=120)

        # A copy with a cap, since a model this small may never stop.
        short = {"model": f"brief-{proxy.port}", "from": "smol", "parameters": {"num_predict": CAP, "temperature": 0}}
        assert b"success" in proxy.send("/api/create", short).answer().body
        try:
            for _ in range(3):
                assert "smol:latest" in ollama("list")
                assert "architecture" in ollama("show", "smol")
                assert ollama("run", short["model"], STORY).strip()
        finally:
            ollama("rm", short["model"])
        proxy.terminate()
        assert proxy.result()["ok"] == 3


@contextmanager
def llama_server(port, *models):
    def ready():
        assert process.poll() is None, "llama-server did not start"
        with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5):
            return True

    command = [
        setting("OUTLEN_TEST_LLAMA_BIN"),
        *(models or ("-m", setting("OUTLEN_TEST_GGUF"))),
        "--host",
        "127.0.0.1",
        "--offline",
    ]
    command += ["--port", str(port), "--threads", "1", "--parallel", "1", "--ctx-size", "512", "--no-warmup"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, process_group=0) as process:
        try:
            until(ready, "llama-server")
            yield process
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)  # a router's models are processes of their own


def test_two_replicas_with_one_killed_under_load_and_brought_back(tmp_path):
    ports, file = [free_port(), free_port()], tmp_path / "traces.jsonl"
    urls = [f"http://127.0.0.1:{port}" for port in ports]

    def request(tokens):
        return {"prompt": STORY, "n_predict": tokens, "ignore_eos": True}

    with ExitStack() as stack:
        first, second = (stack.enter_context(llama_server(port)) for port in ports)
        options = ("--model", toy_version(tmp_path / "toy"), "--record", file)
        proxy = stack.enter_context(Running("serve", "--backend", *urls, *options, traces=file))

        def both_busy():
            return [proxy.metric("outlen_slots_active", replica=url) for url in urls] == [1, 1]

        pending = [proxy.send("/completion", request(16)) for _ in range(2)]
        pending += [proxy.send("/completion", request(CAP)) for _ in range(6)]
        until(both_busy, "both replicas to be busy")
        first.kill()
        assert [each.answer().json["tokens_predicted"] for each in pending] == [16] * 2 + [CAP] * 6
        assert proxy.metric("outlen_retries_total") >= 1
        assert [replica["up"] for replica in proxy.get("/health").json["replicas"]] == [False, True]

        stack.enter_context(llama_server(ports[0]))
        until(lambda: proxy.get("/health").json["status"] == "ok", "the replica to come back")
        second.kill()
        assert proxy.send("/completion", request(CAP)).answer().json["tokens_predicted"] == CAP
        traces = proxy.traces(9)
        assert [trace["status"] for trace in traces] == ["ok"] * 9
        assert max(trace["queue_ms"] for trace in traces) > 10


@pytest.mark.parametrize("shared", ["OLLAMA"], indirect=True)
def test_what_ollama_accepts_is_recorded_as_it_ran(proxy):
    capitals = {"Model": "smol", "Messages": [{"Role": "user", "Content": STORY}], "Options": {"num_predict": 3.0}}
    ignored = chat("Say hi.", "smol", max_completion_tokens=1, max_tokens=CAP)
    schema = chat("Say yes.", "smol", format={"enum": ["yes"]}, options={"num_predict": 9})
    for path, body in (("/api/chat", capitals), ("/v1/chat/completions", ignored), ("/api/chat", schema)):
        assert proxy.send(path, body).answer().status == 200
    first, second, third = proxy.traces(3)
    assert first["prompt"] == STORY and third["queue_ms"] == 0
    assert [(trace["max_tokens"], trace["output_tokens"]) for trace in (first, second)] == [(CAP, CAP)] * 2


@pytest.mark.parametrize("shared", ["LLAMA"], indirect=True)
def test_llama_servers_cached_tokens_are_recorded(proxy):
    for _ in range(2):
        proxy.send("/v1/chat/completions", chat(STORY, max_tokens=1)).answer()
    again = proxy.traces(2)[1]
    assert again["prompt_tokens"] / 2 < again["cached_tokens"] <= again["prompt_tokens"]


def test_a_router_changes_models_no_more_often_than_arrival_order_would(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.gguf").symlink_to(setting("OUTLEN_TEST_GGUF"))
    port, file = free_port(), tmp_path / "traces.jsonl"
    options = ("--backend", f"127.0.0.1:{port}", "--model", toy_version(tmp_path / "toy"), "--record", file)
    with (
        llama_server(port, "--models-dir", tmp_path, "--models-max", "1"),
        Running("serve", *options, traces=file) as proxy,
    ):
        pending = [proxy.send("/completion", {"model": "a", "prompt": STORY, "n_predict": 60, "ignore_eos": True})]
        until(lambda: proxy.metric("outlen_slots_active"))
        # By length alone, the two models would take turns.
        for model, cap in zip("aaabbb", (1, 3, 5, 2, 4, 6), strict=True):
            pending.append(proxy.enqueue("/completion", {"model": model, "prompt": STORY, "n_predict": cap}))
        assert {each.answer().status for each in pending} == {200}
        assert [trace["model"][0] for trace in proxy.traces(7)] == list("aaaabbb")
