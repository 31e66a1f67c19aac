import subprocess
import sys

import pytest

from outlen.traces.record import Trace
from support.evaluation import mark_trained, toy_traces, write_traces
from support.toy import toy_version

SMALL = ("--requests", 1500, "--seeds", 2)


@pytest.fixture
def model(tmp_path):
    return toy_version(tmp_path / "toy")


@pytest.fixture
def simulate(cli, model, tmp_path):
    def run(*flags, traces=None):
        return cli("simulate", model, write_traces(tmp_path / "traces.jsonl", traces or toy_traces()), *flags)

    return run


def test_the_command_meets_pollaczek_khinchine_and_ranks_the_policies(simulate):
    traces = toy_traces(noise=0.5)
    found = simulate(
        "--load", 0.6, "--tokens-per-second", 50, "--requests", 8000, "--seeds", 3, "--json", traces=traces
    ).json
    times = [trace.output_tokens / 50 for trace in traces]
    wait = {name: policy["mean_wait_s"] for name, policy in found["policies"].items()}
    assert wait["fcfs"] == pytest.approx(0.6 * sum(t * t for t in times) / sum(times) / (2 * 0.4), rel=0.08)
    assert wait["oracle"] < wait["predicted"] < wait["fcfs"]
    assert wait["prompt_length"] == pytest.approx(wait["predicted"], rel=0.02)  # which is all that the toy reads
    gains = found["policies"]["predicted"]["gains"]
    assert gains["share_of_oracle"] == pytest.approx(
        (wait["fcfs"] - wait["predicted"]) / (wait["fcfs"] - wait["oracle"])
    )
    assert gains["short_p50_change"] < 0 < gains["long_p99_change"]
    savings = {row["ageing"]: wait["fcfs"] - row["mean_wait_s"] for row in found["ageing"]}
    best = found["recommended_ageing"]
    assert savings[best] >= 0.85 * savings[0] > max(saving for ageing, saving in savings.items() if ageing > best)


def test_the_summary_reads_well_and_repeats(simulate):
    first = simulate(*SMALL, "--replicas", 2).out
    for words in ("P99", "one for each replica", "The price for long requests", "outlen serve --ageing"):
        assert words in first
    assert first == simulate(*SMALL, "--replicas", 2).out != simulate(*SMALL, "--replicas", 2, "--seed", 1).out


def test_one_shared_queue_beats_one_each(simulate):
    found = simulate(*SMALL, "--slots", 3, "--json").json
    assert found["policies"]["fcfs"]["mean_wait_s"] < found["separate_queues"]["fcfs"]["mean_wait_s"]


def test_it_says_when_ordering_cannot_matter(simulate):
    assert "load is too low" in simulate(*SMALL, "--load", 0.1).out
    assert "too alike" in simulate(*SMALL, traces=toy_traces(output_tokens=100)).out
    assert "load is too low" in simulate("--burst", 2, "--slots", 4).out
    assert "waits grow" in simulate("--requests", 100, "--load", 1.5, "--seeds", 2).err
    assert "the queue only grows" in simulate("--requests", 100, "--load", 50, "--seeds", 6).out


def test_it_says_where_service_times_came_from(simulate):
    def timed(gap_s, queued_s=0):
        return toy_traces(
            20,
            output_tokens=20,
            generation_ms=10_000,
            latency_ms=lambda n: 10_000 + 1000 * queued_s * n,
            time=lambda n: f"2026-01-02T00:{gap_s * n // 60:02}:{gap_s * n % 60:02}Z",
        )

    alone = simulate(*SMALL, "--tokens-per-second", 60, traces=timed(10))
    assert "measured in the traces, at 2.0 tokens a second" in alone.out
    assert "Add --ignore-timings" in alone.err
    together = simulate(*SMALL, traces=timed(1)).out
    assert "tokens at 30 a second" in together and "about 10 at a time" in together and "only 20 traces" in together
    assert "measured in the traces, at 2.0" in simulate(*SMALL, "--slots", 10, traces=timed(1)).out
    for in_turn in (timed(10), timed(0, queued_s=10)):
        assert simulate(*SMALL, "--json", traces=in_turn).json["setup"]["overlapped"] is False
    stated = simulate(*SMALL, "--ignore-timings", "--tokens-per-second", 60, traces=timed(1))
    assert "tokens at 60 a second" in stated.out and "at a time" not in stated.out and "--ignore" not in stated.err
    assert "for 20 rows; else" in simulate(*SMALL, traces=timed(10) + toy_traces(5)).out


def test_the_bundled_samples_timings_are_not_taken_for_lone_requests(cli):
    setup = cli("simulate", "bundled/general", "--domain", "recipes", "--burst", 5, "--json").json["setup"]
    assert (setup["measured_rows"], setup["tokens_per_second"]) == (0, 30)
    assert setup["measured_concurrency"] >= 12 and setup["mean_service_s"] < 20


def test_a_misleading_model_is_not_praised(simulate):
    traces = [Trace(prompt="a" * size, output_tokens=1000 // size) for size in range(1, 50)]
    assert "does not clearly shorten" in simulate(*SMALL, traces=traces).out


def test_a_burst_has_exactly_the_mix_that_was_asked_for(simulate):
    traces = [Trace(prompt="a" * (tokens // 10), output_tokens=tokens) for tokens in (30, 300, 900)]
    found = simulate("--burst", 100, "--mix", "1:0:1", "--seeds", 9, "--json", traces=traces).json
    predicted = found["policies"]["predicted"]
    assert predicted["classes"]["medium"] is None
    assert predicted["max_latency_s"] == 50 * 1 + 50 * 30
    assert 25.5 <= predicted["classes"]["short"]["p50_latency_s"] <= 25.5 + 30
    assert "have none" in simulate("--burst", 9, "--mix", "1:0:1", traces=traces[:2]).err


def test_traces_replay_at_their_own_times_with_their_measured_service(simulate):
    def row(second, size, **timings):
        return Trace(prompt="a" * size, output_tokens=100, time=f"2026-01-01T00:00:{second:02}Z", **timings)

    traces = [row(1, 50, latency_ms=9000, ttft_ms=1000), row(0, 9, generation_ms=8000, prefill_ms=2000), row(2, 5)]
    traces.append(Trace(prompt="undated", output_tokens=5))
    flags = ("--arrivals", "traces", "--tokens-per-second", 100, "--json")
    found = simulate(*flags, traces=traces)
    assert found.json["policies"]["fcfs"]["mean_wait_s"] == pytest.approx((0 + 9 + 16) / 3)
    assert found.json["policies"]["predicted"]["mean_wait_s"] == pytest.approx((0 + 10 + 8) / 3)
    assert "no arrival time" in found.err
    assert simulate(*flags, "--ignore-timings", traces=traces).json["policies"]["fcfs"]["mean_wait_s"] == 0


def questions(names):
    """Recorded direct, a second apart: 20 s to read a document, or next to nothing if the last request had it."""
    return [
        Trace(
            prompt=f"Notes on {name}. " * 600 + "?" * (number * 7 % 5) * 10 + str(number),
            output_tokens=100,
            max_tokens=100,
            generation_ms=2000,
            prefill_ms=50 if number and names[number - 1] == name else 20_000,
            time=f"2026-01-01T00:00:{number:02}Z",
        )
        for number, name in enumerate(names)
    ]


def test_the_prompt_cache_is_modelled(simulate):
    flags = ("--arrivals", "traces", "--json")
    grouped, mixed = (simulate(*flags, traces=questions(names)).json for names in ("aaaabbbbcccc", "abc" * 4))
    assert grouped["setup"]["prefill_tokens_per_second"] == pytest.approx(91, 0.02)
    # Arrival order reads each document once in one case, and for every question in the other.
    assert grouped["policies"]["fcfs"]["max_latency_s"] == pytest.approx(3 * 20 + 12 * 2 - 11, abs=8)
    assert mixed["policies"]["fcfs"]["max_latency_s"] == pytest.approx(12 * 22 - 11, abs=2)
    assert grouped["policies"]["predicted"]["gains"]["mean_wait_change"] == pytest.approx(0, abs=0.02)
    assert mixed["policies"]["predicted"]["gains"]["mean_wait_change"] < -0.5
    assert "the cache is modelled" in simulate("--requests", 200, "--slots", 2, traces=questions("abc" * 4)).out


def test_the_bound_and_jobs_are_modelled(simulate):
    def longest(*flags, **notes):
        def row(second, size, **fields):
            moment = f"2026-01-01T00:{second // 60:02}:{second % 60:02}Z"
            return Trace(prompt="a" * size, output_tokens=10 * size, generation_ms=1000 * size, time=moment, **fields)

        flood = [row(max(second - 3, 0), 1, **notes) for second in range(200)]
        found = simulate("--arrivals", "traces", "--json", *flags, traces=[*flood, row(9, 10)]).json
        return found["policies"]["predicted"]["max_wait_s"]

    assert 20 < longest() < 30 and longest("--max-overtake", 1000) > 150
    assert longest(served_as="job") < 15  # which is then the flood's wait, behind the person


def test_recorded_arrivals_are_stretched_only_when_a_load_is_given(simulate, tmp_path):
    (tmp_path / "times.csv").write_text("time\n" + "".join(f"{second}\n" for second in range(100)))
    flags, traces = ("--arrivals", tmp_path / "times.csv", "--seeds", 2, "--json"), toy_traces(output_tokens=60)
    recorded, stretched = simulate(*flags, traces=traces).json, simulate(*flags, "--load", 0.5, traces=traces).json
    assert (recorded["setup"]["load"], recorded["policies"]["fcfs"]["mean_wait_s"]) == pytest.approx((200 / 99, 49.5))
    assert (stretched["setup"]["load"], stretched["policies"]["fcfs"]["mean_wait_s"]) == (0.5, 0)


def test_rows_that_were_trained_on_are_left_out(simulate, model):
    mark_trained(model, toy_traces()[:100])
    found = simulate(*SMALL, "--json")
    assert found.json["rows"] == 200 and "Left out 100 of 300" in found.err
    none_left = simulate(traces=toy_traces()[:100])
    assert none_left.code == 1 and "--keep-trained" in none_left.err
    assert simulate(*SMALL, "--json", "--keep-trained").json["rows"] == 300


def test_rows_that_were_trained_on_still_load_the_queue_but_do_not_flatter_the_model(simulate, model):
    def row(number):  # the toy is right about the even rows, and has the odd ones the wrong way round
        long = number % 4 < 2
        size = 90 if long == (number % 2 == 0) else 3
        moment = f"2026-01-01T00:{number // 6:02}:{number % 6 * 10:02}Z"
        return Trace(prompt=f"{number:03}" + "a" * size, output_tokens=900 if long else 30, time=moment)

    traces = [row(number) for number in range(120)]
    flags = ("--arrivals", "traces", "--max-overtake", 1e6, "--json")
    whole = simulate(*flags, traces=traces).json
    mark_trained(model, traces[::2])
    found = simulate(*flags, traces=traces).json
    assert (found["rows"], found["setup"]["requests"]) == (60, 120)
    assert found["setup"]["load"] == pytest.approx(60 * 31 / 1190)
    assert found["policies"]["fcfs"] == whole["policies"]["fcfs"]
    assert found["policies"]["predicted"]["mean_wait_s"] > 1.2 * whole["policies"]["predicted"]["mean_wait_s"]


def test_arrivals_that_may_be_milliseconds_need_their_unit(simulate, tmp_path):
    (tmp_path / "times.jsonl").write_text("".join(f'{{"timestamp": {1250 * n}}}\n' for n in range(32)))
    flags = ("--arrivals", tmp_path / "times.jsonl", "--seeds", 2, "--json")
    refused = simulate(*flags)
    assert refused.code == 1 and "--arrivals-unit ms" in refused.err
    found = simulate(*flags, "--arrivals-unit", "ms", traces=toy_traces(output_tokens=30))
    assert "32 arrivals over 38.75 s" in found.err and found.json["setup"]["load"] == pytest.approx(32 / 38.75)
    assert "over 38,750 s" in simulate(*flags, "--arrivals-unit", "s").err


def test_kv_mode_compares_the_four_rules_and_copes_with_a_tiny_cache(simulate):
    flags = ("--requests", 200, "--seeds", 2, "--kv-tokens")
    assert list(simulate(*flags, 8000, "--json").json["kv"]["traces"]) == ["optimistic", "max_tokens", "p90", "oracle"]
    tiny = simulate(*flags, 20)
    assert "Optimistic admission loses" in tiny.out and "alone fill the cache" in tiny.err and "Cut " in tiny.err
    assert "Raise --kv-tokens" in simulate(*flags, 1).err
    assert "not of bytes" in simulate(*flags, 10**9).err


@pytest.mark.parametrize(
    "flags",
    [
        "--load 0",
        "--load nan",
        "--ageing -1",
        "--max-overtake nan",
        "--tokens-per-second inf",
        "--mix 1:1",
        "--mix 0:0:0",
        "--slots 0",
        "--burst 5 --load 0.5",
        "--kv-tokens 900 --slots 2",
        "--max-tokens 5",
        "--arrivals-unit ms",
        "--arrivals traces --mix 1:0:1",
    ],
)
def test_wrong_usage_names_the_flag(simulate, flags):
    found = simulate(*flags.split())
    assert found.code == 2 and flags.split()[0] in found.err


@pytest.mark.parametrize(
    ("command", "words"),
    [("simulate --burst 9", "oracle"), ("evaluate", "tau-b"), ("evaluate --report r.html", ".[evaluate]")],
)
def test_only_the_report_needs_an_extra(model, tmp_path, command, words):
    extras = ["scipy", "sklearn", "matplotlib", "jinja2", "pyarrow", "pandas", "ijson", "aiohttp", "onnx", "xgboost"]
    code = f"import sys; sys.modules.update(dict.fromkeys({extras})); from outlen.cli import main; main()"
    arguments = [*command.split(), model, write_traces(tmp_path / "traces.jsonl", toy_traces(40))]
    done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, cwd=tmp_path)
    assert words in done.stdout + done.stderr and done.returncode == ("--report" in command), done.stderr
