"""What a replay stores, and the usage that it refuses."""

import json

import pytest

from outlen.traces.record import Trace
from outlen.traces.store import TraceWriter
from support.backends import read_rows, status


def test_records_the_backends_numbers_and_says_what_is_missing(collect, server, out):
    result = collect([{"prompt": "abc", "group": "g"}, "x" * 900], "--system", "Be brief.")
    assert "Collect at least 28 more" in result.out and "Next:" not in result.out
    assert "1 short, 0 medium, 1 long" in result.out
    first, second = read_rows(out)
    expected = {
        "origin": "replay",
        "model": "tiny:latest",
        "kind": "chat",
        "group": "g",
        "prompt": "abc",
        "system": "Be brief.",
    }
    assert first.items() >= (expected | {"output_tokens": 3, "count_source": "eval_count"}).items()
    assert 0 < first["ttft_ms"] <= first["latency_ms"] and first["id"] != second["id"]
    assert len(server.requests) == 3 and server.most_active == 1


def test_a_pack_names_the_domain_and_keeps_its_groups(cli, server, home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "recipes").mkdir()
    result = cli("collect-traces", "--backend", server.url, "--prompts", "recipes", "--concurrency", 4, "--json").json
    rows = read_rows(home / "traces" / "recipes" / "traces.jsonl")
    assert result["collected"] == len(rows) >= 600 and any("group" in row for row in rows)
    assert result["next"] == "outlen train --domain recipes"
    assert 1 < server.most_active <= 4


def test_out_never_spoils_a_file_of_another_kind(collect, tmp_path):
    notes = tmp_path / "notes.txt"
    notes.write_text("Soup?\n")
    assert collect(["a"], "--out", notes).code == 2 and notes.read_text() == "Soup?\n"


def test_conversations_are_sent_whole(collect, server, out):
    texts = {"system": "old", "user": "one", "assistant": "two"}
    messages = [{"role": role, "content": text} for role, text in texts.items()]
    messages += [{"role": "user", "content": [{"type": "text", "text": "three"}]}, messages[-1]]
    collect([{"messages": messages, "max_tokens": 4}], "--system", "new")
    assert [message["content"] for message in server.requests[-1]["messages"]] == ["new", "one", "two", "three"]
    assert read_rows(out)[0].items() >= {"prompt": "three", "turn": 2, "max_tokens": 4}.items()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--listen", "127.0.0.1:0"), "Give one of"),
        (("--retain", "30d"), "only with --listen"),
        (("--allow-host", "web"), "only with --listen"),
        (("--domain", "../x"), "not a valid domain"),
        (("--out", "t.csv"), "JSON Lines"),
        (("--out", "prompts.jsonl"), "same file"),
        (("--backend", "ftp://localhost"), "http(s) address"),
        (("--backend", "localhost:port"), "http(s) address"),
        (("--samples", 0), "--samples"),
        (("--timeout", "nan"), "--timeout"),
    ],
)
def test_wrong_usage(collect, server, flags, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = collect(["a"], *flags)
    assert result.code == 2 and message in result.err and server.headers == []


def test_missing_prompts(cli, collect, server):
    assert "Give one of" in cli("collect-traces", "--backend", server.url).err
    assert "recipes" in cli("collect-traces", "--backend", server.url, "--prompts", "nope").err
    assert collect([]).code == 1


def test_listen_hands_its_flags_to_the_proxy(cli, server, monkeypatch):
    calls = []
    monkeypatch.setattr("outlen.cli.serve.record_live", lambda options, as_json: calls.append(options))
    command = ("collect-traces", "--backend", server.url, "--listen", "127.0.0.1:0")
    assert "--samples works only with --prompts" in cli(*command, "--samples", 2).err
    assert cli(*command, "--allow-host", "a", "--allow-host", "b", "--redact", "--retain", "30d").code == 0
    (options,) = calls
    assert (options.backend, options.listen, options.allow_host) == ([server.url], "127.0.0.1:0", ["a", "b"])
    assert (options.redact, options.retain, options.share_login, options.domain) == (True, "30d", False, None)


@pytest.mark.parametrize(("flags", "left"), [((), "[key] cook@example.org"), (("--redact",), "[key] [email]")])
def test_the_prompt_the_system_prompt_and_the_error_are_masked(collect, server, out, flags, left):
    text = "sk-proj-" + "a1B2" * 8 + " cook@example.org"
    server.faults[text] = [status(400, f"cannot read {text}")]
    result = collect([text, "b"], "--system", text, *flags)
    assert server.prompts == [text, "b"]
    row = read_rows(out)[0]
    assert (row["prompt"], row["system"]) == (left, left) and row["error"].endswith(f"cannot read {left}")
    assert "a1B2" not in out.read_text() + result.err


def test_a_part_of_a_text_is_never_sent(cli, collect, server, tmp_path):
    TraceWriter(stored := tmp_path / "t.jsonl").write_many([Trace(prompt="long " * 400, output_tokens=1)] * 2)
    orphan = json.loads(stored.read_text().splitlines()[1])
    assert "Left out 2 rows" in collect([orphan, "[not stored]", "b"]).err
    assert server.prompts == ["b"]
    stored.write_text(json.dumps(orphan))
    cli("import", stored, "--out", tmp_path / "t.csv")
    assert "only parts" in cli("collect-traces", "--backend", server.url, "--prompts", tmp_path / "t.csv").err
