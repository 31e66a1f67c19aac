import json
from dataclasses import asdict

import pytest

import outlen
from support.proxy import Backend, Running, chat, until
from support.toy import toy_version

BODIES = [
    chat("Plan a week of dinners", "llama3.1:8b", max_tokens=50),
    {"instructions": "Answer in one word.", "input": "Is it raining?"},
    {"prompt": ""},
    {"prompt": "Go on", "output_tokens": 9, "turn": 4, "previous_answer_chars": 6000, "context_chars": 20000},
    [{"role": "user", "content": "Why?"}],
]


@pytest.fixture(scope="module")
def alone():
    with Running("serve", "--model", "bundled/general:1") as proxy:
        yield proxy


@pytest.mark.parametrize("body", BODIES)
def test_with_no_backend_it_gives_what_python_gives(alone, body):
    wanted = asdict(outlen.load("bundled/general:1").predict(body)) | {"model": "bundled/general:1"}
    got = alone.send("/outlen/predict", json.dumps(body)).answer().json
    assert got | {"probabilities": tuple(got["probabilities"])} == wanted


@pytest.mark.parametrize(("body", "cause"), [(b"{", "not plain JSON"), (b'{"text": "secret"}', "no 'messages'")])
def test_a_bad_body_is_told_what_to_send(alone, body, cause):
    answer = alone.send("/outlen/predict", body).answer()
    assert answer.status == 400 and cause in answer.json["error"]["message"] and b"secret" not in answer.body


def test_beside_a_backend_nothing_is_forwarded_or_recorded(tmp_path):
    file = tmp_path / "traces.jsonl"
    with Backend() as backend, Running("serve", "--backend", backend.url, "--record", file) as proxy:
        assert proxy.send("/outlen/predict", chat("Why?")).answer().json["expected_tokens"] > 0
        assert proxy.send("/outlen/predict", chat("Why?"), {"Host": "elsewhere.example"}).answer().status == 403
        proxy.terminate()
        assert backend.idle and proxy.result()["recorded"] == 0


def test_the_default_is_the_bundled_model_whatever_zoo_is_set(tmp_path):
    with Running("serve", "--zoo", tmp_path) as proxy:
        assert proxy.get("/health").json["model"].startswith("bundled/general:")


def test_it_follows_an_alias(cli, tmp_path):
    zoo = tmp_path / "zoo"
    for slope in (1, 2):
        assert cli("publish", toy_version(tmp_path / str(slope), slope=slope), "--zoo", zoo).code == 0
    assert cli("zoo", "promote", "toy:1", "live", "--zoo", zoo).code == 0
    with (
        Backend() as backend,
        Running(
            "serve",
            "--backend",
            backend.url,
            "--model",
            "toy@live",
            "--zoo",
            zoo,
            "--no-adapt",
            constants={"proxy.queue.predicting.FOLLOW_EVERY_S": 0.1},
        ) as proxy,
    ):
        for version, total in ((1, 5), (2, 15)):
            until(lambda version=version: proxy.metric("outlen_model_info", version=str(version)))
            pending = proxy.send("/api/chat", chat("12345"))
            backend.next().finish()
            pending.answer()
            assert proxy.metric("outlen_predicted_tokens_total") == total
            assert cli("zoo", "promote", "toy:2", "live", "--zoo", zoo).code == 0
        assert "Now predicting with toy:2" in proxy.log
