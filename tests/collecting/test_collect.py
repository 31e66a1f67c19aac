"""`collect-traces --prompts` against a scripted server."""

import hashlib
import json
import time
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest
from aiohttp import web

from outlen.collecting.jobs import make_jobs
from outlen.importing.read import PromptRow
from outlen.protocols.client import connection
from outlen.protocols.client.sending import parse_address, retry_after
from outlen.traces.record import Trace
from outlen.traces.store import TraceWriter
from support import real
from support.backends import capture, drop, fake_backend, hang, read_rows, status


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(connection, "FIRST_WAIT_S", 0.001)


@pytest.fixture
def server():
    with fake_backend() as backend:
        yield backend


@pytest.fixture
def out(home):
    return home / "traces" / "general" / "traces.jsonl"


@pytest.fixture
def collect(cli, tmp_path, server):
    def run(prompts, *flags, url=None):
        file = tmp_path / "prompts.jsonl"
        file.write_text("".join(json.dumps({"prompt": p} if isinstance(p, str) else p) + "\n" for p in prompts))
        server.requests.clear()
        backend = () if "--backend" in flags else ("--backend", url or server.url)
        return cli("collect-traces", *backend, "--prompts", file, *flags)

    return run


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


def test_resume_counts_samples_and_repeated_prompts(collect, server):
    collect(["a", "b", "a"])
    assert server.prompts == ["a", "b", "a"]
    assert collect(["b", "a", "a"], "--json").json["resumed"] == 3
    assert server.requests == []
    collect(["a", "b", "a", "A"], "--samples", 2)
    assert server.prompts == ["A", "a", "b", "a", "A"]


@pytest.mark.parametrize("flags", [("--model", "other"), ("--system", "s"), ("--max-tokens", 9), ("--domain", "d")])
def test_other_settings_are_another_run(collect, server, tmp_path, flags):
    collect(["a"], "--out", tmp_path / "t.jsonl")
    for expected in (["a"], []):
        assert collect(["a"], "--out", tmp_path / "t.jsonl", *flags).code == 0
        assert server.prompts == expected


def test_resume_survives_a_torn_line_redaction_and_another_spelling(collect, server, out):
    prompts = ["mail cook@example.com", "b"]
    collect(prompts, "--redact")
    assert server.prompts == prompts and "cook@" not in out.read_text()
    out.write_bytes(out.read_bytes()[:-5])
    collect(prompts, "--redact", "--model", "tiny", url=server.url + "/api/chat")
    assert server.prompts == ["b"]
    assert json.loads(out.read_text().splitlines()[-1])["prompt"] == "b"


def test_the_stored_key_never_changes():
    row = PromptRow("safe internal temp chicken")
    assert make_jobs([row], "smol", None, 5)[0].key == "94e99912df923d567eaa0202"


@pytest.mark.parametrize("name", ["ollama_api_chat_runner_crash", "ollama_api_generate_repeat_abort_stream"])
def test_a_failure_behind_200_is_kept_and_retried_next_time(collect, server, out, name):
    server.faults["a"] = [capture(name)]
    assert "retry the 1 that failed" in collect(["a", "b"]).out
    collect(["a", "b"])
    assert [(row["prompt"], row["status"]) for row in read_rows(out)] == [("a", "error"), ("b", "ok"), ("a", "ok")]


def test_retries_are_bounded_and_honour_retry_after(collect, server, out):
    server.faults = {"a": [status(429, headers={"Retry-After": "1"}), drop], "b": [status(503)] * 9, "c": [status(400)]}
    started = time.monotonic()
    assert collect(["a", "b", "c"], "--retries", 2).code == 0
    assert time.monotonic() - started >= 1
    assert server.prompts == list("aaabbbc")
    assert [row["status"] for row in read_rows(out)] == ["ok", "error", "error"]


def test_retry_after_forms():
    date = format_datetime(datetime.now(UTC) + timedelta(hours=1), usegmt=True)
    assert 3000 < retry_after(date) <= 3600
    assert [retry_after(text) for text in ("2", "-1", "soon", None)] == [2, 0, None, None]


def test_a_connection_that_the_server_closed_costs_no_retry(collect, server, out):
    server.faults["a"] = [drop]
    assert "Trying again" not in collect(["a"], "--retries", 0).err
    assert [row["status"] for row in read_rows(out)] == ["ok"]


def test_time_outs(collect, server, out):
    server.faults = {"a": [hang(3)], "b": [hang()]}
    collect(["a", "b", "c"], "--timeout", 2, "--concurrency", 3)
    rows = {row["prompt"]: (row["status"], row.get("output_tokens")) for row in read_rows(out)}
    assert rows == {"a": ("cancelled", 3), "b": ("error", None), "c": ("ok", 1)}


@pytest.mark.parametrize(
    ("fault", "advice"),
    [
        (status(401), "OUTLEN_API_KEY"),
        (status(404), "ollama pull tiny"),
        (status(429, headers={"Retry-After": "86400"}), "86400 s"),
    ],
)
def test_a_lasting_fault_ends_the_run_at_once(collect, server, fault, advice):
    server.faults["b"] = [fault]
    result = collect(["a", "b", "c"])
    assert (result.code, server.prompts) == (1, ["a", "b"])
    assert advice in result.err and "1 of 3 answers are saved" in result.err


def test_failures_in_a_row_end_the_run_but_do_not_block_the_next(collect, server):
    bad = [f"bad {n}" for n in range(10)]
    server.faults = {prompt: [capture("ollama_api_chat_runner_crash")] * 2 for prompt in bad}
    assert "10 requests failed in a row" in collect([*bad, "good"]).err
    assert server.prompts == bad
    collect([*bad, "good"])
    assert server.prompts[0] == "good"


def test_nothing_collected_is_a_failure(collect, server):
    server.faults["a"] = [status(400, "too long \x1b[2J")]
    result = collect(["a"])
    assert result.code == 1 and "too long" in result.err and "\x1b" not in result.err


def test_a_dead_backend_leaves_no_file(collect, out):
    result = collect(["a"], url=f"127.0.0.1:{real.free_port()}")
    assert result.code == 1 and "ollama serve" in result.err and not out.exists()


def test_a_web_page_is_not_a_backend(collect, server):
    server.intercept = lambda request: web.Response(text="<html>Welcome</html>")
    assert "Check the address" in collect(["a"]).err
    assert "failed a warm-up" in collect(["a"], "--model", "tiny").err


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_redirects_are_not_followed(collect, server, method):
    with fake_backend() as other:
        moved = {"status": 307, "headers": {"Location": other.url + "/api/chat"}}
        server.intercept = lambda request: web.Response(**moved) if request.method == method else None
        result = collect(["a"])
    assert result.code == 1 and "redirects" in result.err and other.headers == []


@pytest.mark.parametrize(
    ("routes", "flags", "source"),
    [
        (["/api/chat"], ["--model", "tiny"], "eval_count"),
        (["/api/chat", "/api/tags"], [], "eval_count"),
        (["/api/chat", "/api/version"], ["--model", "tiny"], "eval_count"),
        (["/v1/chat/completions"], ["--model", "tiny"], "usage.completion_tokens"),
        (["/v1/chat/completions", "/api/tags"], [], "usage.completion_tokens"),
    ],
)
def test_a_server_with_little_but_the_route_that_generates(collect, server, out, routes, flags, source):
    server.intercept = lambda request: None if request.path in routes else web.Response(status=404)
    assert collect(["abc"], *flags).code == 0
    assert [(row["output_tokens"], row["count_source"]) for row in read_rows(out)] == [(3, source)]


def test_out_never_spoils_a_file_of_another_kind(collect, tmp_path):
    notes = tmp_path / "notes.txt"
    notes.write_text("Soup?\n")
    assert collect(["a"], "--out", notes).code == 2 and notes.read_text() == "Soup?\n"


def test_choosing_the_model(collect, server):
    server.models = ["one", "nomic-embed-text"]
    assert collect(["a"], "--json").json["model"] == "one:latest"
    server.models = ["one", "two"]
    result = collect(["a"])
    assert result.code == 2 and "one:latest, two:latest" in result.err
    server.models = []
    assert "ollama pull" in collect(["a"]).err


def test_an_openai_server_that_refuses_some_fields(collect, server, out):
    server.ollama = False
    server.faults["Hello"] = [status(422, "stream_options: not permitted"), status(400, "use max_completion_tokens")]
    assert "marked as estimates" in collect(["abc"], "--max-tokens", 9).err
    assert server.requests[-1].keys() == {"model", "messages", "stream", "max_completion_tokens"}
    assert read_rows(out)[0]["count_source"] == "estimate"


def test_conversations_are_sent_whole(collect, server, out):
    texts = {"system": "old", "user": "one", "assistant": "two"}
    messages = [{"role": role, "content": text} for role, text in texts.items()]
    messages += [{"role": "user", "content": [{"type": "text", "text": "three"}]}, messages[-1]]
    collect([{"messages": messages, "max_tokens": 4}], "--system", "new")
    assert [message["content"] for message in server.requests[-1]["messages"]] == ["new", "one", "two", "three"]
    assert read_rows(out)[0].items() >= {"prompt": "three", "turn": 2, "max_tokens": 4}.items()


def test_the_key_is_sent_but_never_shown_or_stored(collect, server, out, monkeypatch):
    monkeypatch.setenv("OUTLEN_API_KEY", "s3cret")
    server.faults["a"] = [status(500, "bad s3cret"), status(400, "bad s3cret")]
    result = collect(["a", "b"])
    assert {headers["Authorization"] for headers in server.headers} == {"Bearer s3cret"}
    assert "bad [key]" in result.err and "s3cret" not in result.err + result.out + out.read_text()


def test_which_host_gets_which_credentials(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "theirs")
    assert parse_address("https://api.openai.com/v1").authorization == "Bearer theirs"
    for url in ("http://api.openai.com/v1", "https://api.openai.com.example", "localhost:11434"):
        assert parse_address(url).authorization is None
    basic = parse_address("http://me:p%40ss@localhost:1/v1/chat/completions")
    assert (basic.url, basic.authorization) == ("http://localhost:1/v1", "Basic bWU6cEBzcw==")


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


def test_a_cap_that_the_context_has_no_room_for_gives_way_to_the_servers_limit(collect, server, out):
    server.ollama = False
    server.faults["abc"] = [status(400, "Requested token count exceeds the model's maximum context length of 4096")]
    assert "--max-tokens" in collect(["abc"]).err
    assert ["max_tokens" in body for body in server.requests[1:]] == [True, False]
    assert [(row["status"], row["output_tokens"], row.get("max_tokens")) for row in read_rows(out)] == [("ok", 3, None)]


def test_the_thinking_switch_is_sent_or_said_to_be_dropped(collect, server, out):
    server.ollama = False
    server.faults["b"] = [status(422, "chat_template_kwargs: not permitted")]
    said = collect([{"prompt": prompt, "thinking": False} for prompt in "ab"]).err
    assert server.requests[1]["chat_template_kwargs"] == {"enable_thinking": False}
    assert "may ignore" in said and "refuses the thinking switch" in said
    assert [(row["status"], row.get("thinking")) for row in read_rows(out)] == [("ok", False), ("ok", None)]


def test_a_refused_warm_up_does_not_end_the_run(collect, server):
    server.faults["Hello"] = [status(400, "the cap must be at least 16")]
    result = collect(["a"], "--json")
    assert result.json["collected"] == 1 and "at least 16" in result.err


def test_an_answer_without_tools_does_not_stand_for_one_with_them(collect, server):
    collect(["a"])
    for expected in (["a"], []):
        collect([{"prompt": "a", "tools": [{"function": {"name": "look"}}]}])
        assert server.prompts == expected


def test_a_low_cap_is_named_first_and_the_next_run_replaces_its_answers(collect, cli, server):
    prompts = [f"{number} " + "x" * 300 for number in range(40)]
    low = collect(prompts, "--max-tokens", 100)
    assert low.err.index("The cap is 100 tokens") < low.err.index("Warming up")
    assert "0 short, 0 medium, 0 long, 40 cut off" in low.out
    assert "--max-tokens 4096" in low.out and "outlen train" not in low.out
    assert collect(prompts, "--max-tokens", 100, "--json").json["next"] is None
    shown = cli("traces")
    assert shown.code == 0 and "Not enough to train on" in shown.out
    assert collect(prompts).out.endswith("Next: outlen train\n")
    summary = cli("traces", "--json").json
    assert (summary["usable"], summary["cut_off"], summary["classes"]["medium"]) == (40, 0, 40)


@pytest.mark.parametrize(("flags", "left"), [((), "[key] cook@example.org"), (("--redact",), "[key] [email]")])
def test_the_prompt_the_system_prompt_and_the_error_are_masked(collect, server, out, flags, left):
    text = "sk-proj-" + "a1B2" * 8 + " cook@example.org"
    server.faults[text] = [status(400, f"cannot read {text}")]
    result = collect([text, "b"], "--system", text, *flags)
    assert server.prompts == [text, "b"]
    row = read_rows(out)[0]
    assert (row["prompt"], row["system"]) == (left, left) and row["error"].endswith(f"cannot read {left}")
    assert "a1B2" not in out.read_text() + result.err


def test_a_stored_key_confirms_no_secret_and_every_earlier_key_resumes(collect, server, out):
    def key(text, redact=False):
        return make_jobs([PromptRow(text)], "tiny", None, None, redact)[0].key

    assert key("password: hunter22") == key("password: hunter23")
    assert key("Ring 415-555-0132", True) == key("Ring 415-555-0133", True) != key("Ring 415-555-0133")
    typed = json.dumps(["tiny", [{"content": "password: hunter22", "role": "user"}], 4096, None]).encode()
    stored_key = hashlib.blake2b(typed, digest_size=12).hexdigest()
    TraceWriter(out).write(Trace(prompt="password: hunter22", output_tokens=1, domain="general", replay_key=stored_key))
    prompts = ["password: hunter22", "password: hunter23", "password: hunter24", "Ring 415-555-0132"]
    collect(prompts, "--redact")
    assert server.prompts == prompts[1:]
    assert collect(prompts, "--json").json["resumed"] == 4


def test_a_part_of_a_text_is_never_sent(cli, collect, server, tmp_path):
    TraceWriter(stored := tmp_path / "t.jsonl").write_many([Trace(prompt="long " * 400, output_tokens=1)] * 2)
    orphan = json.loads(stored.read_text().splitlines()[1])
    assert "Left out 2 rows" in collect([orphan, "[not stored]", "b"]).err
    assert server.prompts == ["b"]
    stored.write_text(json.dumps(orphan))
    cli("import", stored, "--out", tmp_path / "t.csv")
    assert "only parts" in cli("collect-traces", "--backend", server.url, "--prompts", tmp_path / "t.csv").err


def test_a_limit_takes_an_even_spread_and_later_runs_go_on(collect, server):
    prompts, sent = [str(number) for number in range(200)], []
    for _ in range(2):
        result = collect(prompts, "--limit", 20, "--json").json
        sent += map(int, server.prompts)
        assert (result["collected"], result["deferred"]) == (20, 200 - len(sent)) and "--limit" in result["advice"]
        for part in (lambda number: number // 50, lambda number: number % 4):
            assert all(abs(list(map(part, sent)).count(one) - len(sent) / 4) <= 2 for one in range(4))
    collect(prompts)
    assert sorted([*sent, *map(int, server.prompts)]) == list(range(200))


def test_a_limit_counts_prompts_and_not_their_samples(collect, server):
    collect(list("abcdef"), "--limit", 2, "--samples", 3)
    assert (len(server.prompts), len(set(server.prompts))) == (6, 2)
