"""benchmarks/three_conditions.py, with toy predictors."""

import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

from outlen.errors import OutlenError
from outlen.traces.record import Trace
from support import real
from support.backends import fake_backend
from support.toy import toy_version

script = SimpleNamespace(**runpy.run_path(Path(__file__).parents[2] / "benchmarks" / "three_conditions.py"))


def run(url, model, folder, prompts, *flags):
    rows = [{"prompt": prompt, "output_tokens": tokens} for prompt, tokens in prompts.items()]
    (folder / "traces.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    backwards, right = toy_version(folder / "a", slope=-1, offset=1000), toy_version(folder / "b", slope=1)
    files = ("--traces", folder / "traces.jsonl", "--out", folder / "out.json", "--burst", len(rows))
    arguments = ("--backend", url, "--model", model, "--general", backwards, "--recipes", right, *files, *flags)
    script.main([str(argument) for argument in arguments])
    return json.loads((folder / "out.json").read_text())


def test_only_prompts_that_are_new_to_both_models_are_used():
    groups = {"a": None, "b": "twins", "c": "twins", "d": None, "D ": None}
    traces = [Trace(prompt=prompt, group=group, output_tokens=9) for prompt, group in groups.items()]
    traces.append(Trace(prompt="e", status="error"))
    models = [SimpleNamespace(trained_on=lambda prompts, x=x: [p == x for p in prompts]) for x in "ab"]
    assert [trace.prompt for trace in script.held_out(traces, models)] == ["d"]


def test_a_burst_is_half_short_and_half_long():
    traces = [Trace(prompt=str(n), output_tokens=n) for n in (199, 200, 799, 800, 900)]
    traces.append(Trace(prompt="cut", output_tokens=5, finish_reason="length"))
    assert [trace.output_tokens for trace in script.choose_burst(traces[:4], 2, 0)] == [199, 800]
    with pytest.raises(OutlenError, match="Only 1 short and 2 long"):
        script.choose_burst(traces, 4, 0)


def test_changes_are_paired_within_runs():
    runs = [{"direct": {"short": d, "long": 1}, "recipes": {"short": r, "long": None}} for d, r in ((8, 2), (20, 10))]
    summary = script.compare(runs)["recipes"]
    assert summary["short"]["change"]["runs"] == [-0.75, -0.5] and summary["long"]["p50_s"] is None


def test_the_ideal_order():
    records = [SimpleNamespace(index=i, arrival_s=i / 10, end_s=end) for i, end in enumerate((10, 30, 31))]
    assert script.ideal_p50(records, ["long", "long", "short"]) == pytest.approx({"short": 10.8, "long": 20.45})


def test_each_condition_gets_the_same_requests_and_serve_reorders_them(tmp_path, capsys):
    prompts = {letter * size: size for letter, size in zip("abcd", (150, 160, 810, 820), strict=True)}
    with fake_backend(slots=1, token_s=0.001) as server:
        result = run(server.url, "tiny", tmp_path, prompts, "--runs", 1, "--gap", 0.01, "--ageing", 0, "--seed", 0)
    sent = [json.dumps(body) for body in server.requests if "seed" in body["options"]]
    assert len(sent) == 12 and set(sent[:4]) == set(sent[4:8]) == set(sent[8:])
    assert result["runs"][0]["recorded_tokens"][0] > 800  # so the rest are all queued before it ends
    sizes = [len(prompt) for prompt in server.prompts]
    assert sizes[5:8] == sorted(sizes[5:8], reverse=True) and sizes[9:] == sorted(sizes[9:])
    short = {name: classes["short"]["p50_s"]["median"] for name, classes in result["summary"].items()}
    assert result["complete"] and short["recipes"] < short["general"]
    assert "same length in all three: 4" in capsys.readouterr().out


@pytest.mark.real
def test_on_real_ollama(tmp_path):
    prompts = {"Name a soup.": 10, "Plan a week of dinners in detail.": 900}
    result = run(real.setting("OUTLEN_TEST_OLLAMA"), "smol", tmp_path, prompts, "--runs", 1, "--max-tokens", 3)
    assert result["runs"][0]["checks"]["finished in all three"] == 2
    assert result["workload"]["server"] == "Ollama"
