"""What a replay tries again, what it records as failed, and what ends it."""

import time
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest

from outlen.protocols.client.sending import retry_after
from support import real
from support.backends import capture, drop, hang, read_rows, status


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
