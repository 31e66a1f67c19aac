"""`bench load` and `bench sweep`."""

import asyncio
import json
import signal
import statistics
import subprocess
import sys
import time

import numpy as np
import pytest

from outlen.bench import sweep
from outlen.bench.load import poisson_times
from outlen.bench.measuring import Distribution, distribution
from outlen.protocols.replies.parser import ReplyParser
from support import real
from support.backends import fake_backend, hang, status, wait_for

PROMPTS = ["secret", "b" * 20, "c" * 300, "d" * 900]


@pytest.fixture
def prompts(tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS) + "\n")
    return tmp_path / "prompts.txt"


@pytest.fixture
def load(cli, prompts, tmp_path):
    def run(url, *flags):
        return cli("bench", "load", "--backend", url, "--prompts", prompts, "--out", tmp_path, "--requests", 4, *flags)

    return run


def fine(server):
    async def handler(request):
        return await server.answer(request, await request.json(), 900)

    return handler


def test_the_same_requests_go_alone_and_then_together(load, tmp_path):
    with fake_backend(slots=1, token_s=0.0003) as server:
        result = load(server.url, "--hardware", "one GPU", "--json").json
    sent = [json.dumps(request) for request in server.requests[1:]]
    assert sorted(sent[:4]) == sorted(sent[4:]) and server.most_active > 1
    serial, burst = (result["phases"][name] for name in ("serial", "overlapping"))
    assert all(a["end_s"] <= b["arrival_s"] for a, b in zip(serial["requests"], serial["requests"][1:], strict=False))
    assert all(r["arrival_s"] < r["first_output_s"] <= r["end_s"] for r in burst["requests"])
    assert {name: row["ok"] for name, row in burst["classes"].items()} == {"short": 2, "medium": 1, "long": 1, "all": 4}
    workload = result["workload"]
    assert (workload["model"], workload["versions"]["server"], workload["max_tokens"]) == ("tiny:latest", "0.0.1", 1024)
    assert (workload["input_chars"]["max"], workload["hardware"]["server"]) == (900, "one GPU")
    assert workload["prompts_could_be_cached"]
    saved = (tmp_path / "result.json").read_text()
    assert json.loads(saved)["phases"] == result["phases"] and "secret" not in saved
    assert (tmp_path / "timeline.png").read_bytes().startswith(b"\x89PNG")


def test_requests_that_never_finish_are_kept_in_their_class(load, tmp_path):
    with fake_backend() as server:
        server.faults = {PROMPTS[3]: [fine(server), hang(2)], PROMPTS[2]: [status(500), status(429)]}
        result = load(server.url, "--timeout", 2)
    assert result.code == 0 and "never" in result.out and "HTTP 429" in result.err
    burst = json.loads((tmp_path / "result.json").read_text())["phases"]["overlapping"]
    lost = {r["class"]: (r["status"], r["first_output_s"] is None) for r in burst["requests"] if r["status"] != "ok"}
    assert lost == {"long": ("timeout", False), "unknown": ("error", True)}
    assert burst["classes"]["all"]["latency_s"]["p95"] is None


def test_ctrl_c_keeps_what_was_measured(prompts, tmp_path):
    with fake_backend() as server:
        server.faults = {prompt: [fine(server), hang()] for prompt in PROMPTS}
        flags = ["--backend", server.url, "--prompts", prompts, "--requests", "4", "--out", tmp_path]
        with subprocess.Popen([sys.executable, "-m", "outlen", "bench", "load", *flags]) as process:
            try:
                wait_for(lambda: len(server.prompts) == 8)
            finally:
                process.send_signal(signal.SIGINT)
    result = json.loads((tmp_path / "result.json").read_text())
    assert process.returncode == 1 and result["interrupted"]
    assert [request["status"] for request in result["phases"]["overlapping"]["requests"]] == ["cancelled"] * 4


def test_poisson_with_unique_prompts_and_no_matplotlib(load, monkeypatch):
    monkeypatch.delitem(sys.modules, "outlen.bench.load_plot", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with fake_backend(ollama=False) as server:
        result = load(server.url, "--rate", 50, "--unique", "--json")
    requests = result.json["phases"]["overlapping"]["requests"]
    assert [r["scheduled_s"] for r in requests] == pytest.approx(poisson_times(4, 50, 0), abs=1e-5)
    assert all(r["arrival_s"] >= r["scheduled_s"] - 0.002 for r in requests)
    assert len({prompt[:8] for prompt in server.prompts}) == 8
    assert not result.json["workload"]["prompts_could_be_cached"] and ".[evaluate]" in result.err


@pytest.mark.parametrize(
    "flags", [("--arrivals", "x"), ("--rate", 1, "--load", 1), ("--arrivals", "burst", "--rate", 1), ("--rate", "nan")]
)
def test_wrong_usage(load, flags):
    assert load(f"127.0.0.1:{real.free_port()}", *flags).code == 2


def test_poisson_gaps_are_exponential():
    gaps = np.diff(poisson_times(5000, 4, seed=1))
    assert (statistics.fmean(gaps), statistics.stdev(gaps)) == pytest.approx((0.25, 0.25), rel=0.05)


def test_percentiles_agree_with_numpy_and_rank_the_unfinished_last():
    values = [5, 1, 9, 2.5, 7, 30]
    figures = distribution(values)
    assert [figures.p50, figures.p95, figures.p99] == pytest.approx(np.percentile(values, [50, 95, 99]))
    assert distribution([1, 2, 3, None, None]) == Distribution(None, 3, None, None, None)


def search(throughput, most=64, fails_above=999):
    async def measure(n):
        return sweep.ConcurrencyResult(n, throughput(n), requests=n, failed=int(n > fails_above), error="HTTP 429")

    levels = asyncio.run(sweep.search(measure, most))
    assert len({level.concurrency for level in levels}) == len(levels) <= 12
    return sweep.advise(levels, sweep.knee(levels))


@pytest.mark.parametrize("slots", [1, 2, 3, 4, 6, 7])
def test_the_knee_is_the_number_of_slots(slots):
    found = search(lambda n: 10 * min(n, slots) + 0.01 * n)
    assert (found.slots, found.levelled_off, found.warnings) == (slots, True, [])


def test_no_knee_is_claimed_without_a_plateau():
    rising = search(lambda n: n, most=8)
    assert not rising.levelled_off and "--max-concurrency" in rising.warnings[0]
    assert not search(lambda n: n, most=17).levelled_off
    refused = search(lambda n: n, fails_above=5)
    assert refused.slots == 5 and "failed at 6" in refused.warnings[0]


def test_a_sweep_finds_a_servers_slots_over_kept_alive_connections(cli, prompts):
    with fake_backend(slots=2, token_s=0.05) as server:
        flags = ("--prompts", prompts, "--seconds", 0, "--max-tokens", 8, "--max-concurrency", 4, "--json")
        result = cli("bench", "sweep", "--backend", server.url, *flags).json
    one, two, *_, four = (level["tokens_per_s"] for level in result["levels"])
    assert 0 < one <= 20 and max(two, four) <= 44  # each slot makes 20 tokens a second
    assert result["slots"] >= 2 and len(server.peers) == 4 < len(server.requests)


def test_a_slow_client_is_reported(cli, prompts, monkeypatch):
    feed = ReplyParser.feed
    monkeypatch.setattr(ReplyParser, "feed", lambda parser, chunk: time.sleep(0.15) or feed(parser, chunk))
    with fake_backend() as server:
        flags = ("--prompts", prompts, "--seconds", 0.5, "--max-concurrency", 1)
        result = cli("bench", "sweep", "--backend", server.url, *flags)
    assert "The client was the bottleneck" in result.err and "--slots 1" in result.out


@pytest.mark.real
@pytest.mark.parametrize("server", ["OLLAMA", "LLAMA"])
def test_real_servers(cli, server):
    flags = ("--backend", real.setting(f"OUTLEN_TEST_{server}"), "--model", "smol", "--max-tokens", 3, "--json")
    result = cli("bench", "load", *flags, "--requests", 2, "--load", 2).json
    assert [phase["classes"]["short"]["ok"] for phase in result["phases"].values()] == [2, 2]
    assert result["workload"]["versions"]["server"] and result["workload"]["rate_per_s"] > 0
    levels = cli("bench", "sweep", *flags, "--seconds", 0, "--max-concurrency", 2).json["levels"]
    assert [(level["failed"], level["tokens_per_s"] > 0) for level in levels] == [(0, True)] * 2
