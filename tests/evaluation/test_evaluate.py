import dataclasses

import numpy as np
import onnx
import pytest
from msgspec.structs import replace
from onnx import parser
from onnxmltools import convert_xgboost
from onnxmltools.convert.common.data_types import FloatTensorType
from scipy.stats import kendalltau
from xgboost import XGBClassifier

from outlen.common.classes import class_of
from outlen.evaluation.assess import assess
from outlen.evaluation.predictions import open_model, predict_traces
from outlen.evaluation.verdict import give_verdict
from outlen.model import lexical
from outlen.traces.record import Trace
from outlen.zoo.manifest import Data, Scales
from support.evaluation import mark_trained, toy_traces, write_traces
from support.toy import toy_version


@pytest.fixture
def evaluate(tmp_path):
    def run(traces, **toy):
        folder = toy_version(tmp_path / f"toy{len(list(tmp_path.iterdir()))}", **toy)
        return dataclasses.asdict(assess(predict_traces(open_model(folder), traces), resamples=60))

    return run


def answers(result):
    return tuple(result["verdict"][name] for name in ("better_than_prompt_length", "drifted", "retrain"))


def inverted(count=250, factor=1.0):
    """Long prompts get short answers, as the toy with a slope of -10 and an offset of 1,400 predicts."""
    return [
        replace(t, output_tokens=int(factor * (1400 - 10 * len(t.prompt)) + t.output_tokens % 40))
        for t in toy_traces(count)
    ]


INVERTED = {"slope": -10, "offset": 1400}


def test_the_command_scores_what_is_usable_and_unseen(cli, tmp_path):
    traces, model = toy_traces(120), toy_version(tmp_path / "toy")
    mark_trained(model, [replace(trace, prompt=f" {trace.prompt.upper()}") for trace in traces[:20]])
    file = write_traces(tmp_path / "t.jsonl", [*traces, Trace(prompt="failed", status="error", output_tokens=3)])
    found = cli("evaluate", model, file, "--json").json
    expected, actual = np.array([(10 * len(trace.prompt), trace.output_tokens) for trace in traces[20:]]).T
    metrics = found["metrics"]
    assert found["left_out"] == {"failed": 1, "trained_on": 20}
    assert metrics["tau"] == pytest.approx(kendalltau(expected, actual)[0])
    assert metrics["mae_tokens"] == pytest.approx(np.abs(expected - actual).mean())
    assert metrics["p90_coverage"] == pytest.approx((actual <= 2 * expected).mean())
    assert metrics["intervals"]["tau"][0] < metrics["tau"] < metrics["intervals"]["tau"][1]
    assert cli("evaluate", model / "text.onnx", file, "--json").json == found  # a version's file is not bare


def test_verdicts(evaluate):
    promise = {"text": {"tau": 0.9, "tau_interval": [0.88, 0.92]}}
    assert answers(evaluate(inverted(), **INVERTED, metrics=promise)) == (True, False, False)
    assert answers(evaluate(toy_traces())) == (False, False, True)
    assert answers(evaluate(toy_traces(60))) == (None, False, None)
    assert answers(evaluate(toy_traces(10))) == answers(evaluate(toy_traces(group="one"))) == (None, None, None)
    assert answers(evaluate(toy_traces(), slope=0, offset=450))[0] is False

    longer = evaluate(inverted(factor=3), **INVERTED)
    assert answers(longer) == (True, True, True)
    assert "times as long" in longer["verdict"]["lines"][1] and "covers only" in longer["verdict"]["lines"][1]
    assert "Tau fell from 0.90" in evaluate(toy_traces(noise=0.6), metrics=promise)["verdict"]["lines"][1]
    moved = evaluate(inverted(), **INVERTED, data=Data(class_shares=(0.8, 0.1, 0.1), median_prompt_bytes=900))
    assert answers(moved) == (True, True, False)
    assert "80/10/10%" in moved["verdict"]["lines"][1] and "900" in moved["verdict"]["lines"][1]


def test_a_mixture_is_unmasked(evaluate):
    rng = np.random.default_rng(0)
    traces = [
        Trace(
            prompt=f"{n}".ljust(size + rng.integers(9), "z"), output_tokens=10 * size + int(rng.integers(99)), kind=kind
        )
        for kind, size in (("title", 5), ("chat", 90))
        for n in range(100)
    ]
    found = evaluate([*traces, Trace(prompt="rare", output_tokens=5, kind="tags")])
    kinds = found["breakdown"]["kind"]
    assert found["metrics"]["tau"] > 0.4 and abs(kinds["within_tau"]) < 0.15
    assert ([part["name"] for part in kinds["parts"]], kinds["unscored_rows"]) == (["title", "chat"], 1)
    assert "mixture flatters" in found["verdict"]["lines"][-1]


def test_a_cap_does_not_leak_into_the_scores(evaluate):
    traces = toy_traces(100, noise=2)
    capped = [replace(trace, max_tokens=trace.output_tokens) for trace in traces]
    assert evaluate(capped)["metrics"] == evaluate(traces)["metrics"]


def test_a_tight_cap_is_not_mistaken_for_drift(evaluate):
    capped = [
        replace(t, output_tokens=300, finish_reason="length") if t.output_tokens > 300 else t for t in toy_traces()
    ]
    assert evaluate(capped)["verdict"]["drifted"] is False


def test_the_llm_and_the_thinking_flag_reach_the_model(evaluate):
    traces = toy_traces(50, noise=0, factor=6, model="wordy", thinking=True)
    found = evaluate(traces, scales=Scales(llm={"wordy": 2}, thinking_on=3))
    assert found["metrics"]["length_ratio"] == pytest.approx(1)


def test_a_sure_but_tiny_gain_is_not_better_than_prompt_length(tmp_path):
    predictions = predict_traces(open_model(str(toy_version(tmp_path / "toy"))), toy_traces())
    result = assess(predictions, resamples=60)
    for gain, better in ((0.005, False), (0.05, True)):
        intervals = result.metrics.intervals | {"tau_gain": (gain / 2, gain * 2)}
        metrics = dataclasses.replace(result.metrics, tau_gain=gain, intervals=intervals)
        verdict = give_verdict(predictions, metrics, result.baselines["prompt_length"], result.groups, {}, None)
        assert verdict.better_than_prompt_length is better


def test_an_exported_file_brings_its_thresholds_and_feature_set(cli, tmp_path):
    graph, file = onnx.load(toy_version(tmp_path / "toy") / "lexical19.onnx"), tmp_path / "predictor.onnx"
    traces = write_traces(tmp_path / "t.jsonl", toy_traces(20))

    def evaluated(**metadata):
        onnx.helper.set_model_props(graph, metadata)
        onnx.save(graph, file)
        return cli("evaluate", file, traces, "--json")

    assert evaluated(thresholds="[50,100]", feature_set="lexical19/1").json["thresholds"] == [50, 100]
    assert evaluated(thresholds="someone else's").json["thresholds"] == [200, 800]
    assert "Upgrade outlen" in evaluated(feature_set="lexical19/2").err


def test_a_clairvoyant_file_is_ordered_by_its_probability_of_long(cli, tmp_path):
    traces = toy_traces(100)
    table, actual = lexical.matrix([trace.prompt for trace in traces]), [trace.output_tokens for trace in traces]
    trees = XGBClassifier(n_estimators=5, n_jobs=1).fit(table, [class_of(tokens) for tokens in actual])
    graph = convert_xgboost(trees, initial_types=[("float_input", FloatTensorType([None, 19]))])
    (bare := tmp_path / "predictor.onnx").write_bytes(graph.SerializeToString())
    file = write_traces(tmp_path / "t.jsonl", traces)
    found = cli("evaluate", bare, file, "--json", "--report", tmp_path / "r.html").json
    assert found["metrics"]["tau"] == pytest.approx(kendalltau(trees.predict_proba(table)[:, 2], actual)[0], abs=0.01)
    assert found["metrics"]["mae_tokens"] is found["verdict"]["drifted"] is None
    assert "predictor.onnx" in (tmp_path / "r.html").read_text()
    assert (
        cli("simulate", bare, file, "--burst", 30, "--json").json["policies"]["predicted"]["gains"]["share_of_oracle"]
        > 0.5
    )


def bare_file(path, signature, body):
    header = '<ir_version: 8, opset_import: ["" : 17, "ai.onnx.ml" : 3]>'
    path.write_bytes(parser.parse_model(f"{header} bare {signature} {{ {body} }}").SerializeToString())
    return path


def test_a_zipmap_with_a_fixed_batch_is_understood(tmp_path):
    file = bare_file(
        tmp_path / "m.onnx",
        "(float[1, 19] x) => (seq(map(int64, float)) output_probability)",
        """p = Constant<value = float[1, 3] {0.125, 0.25, 0.625}>()
        output_probability = ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1, 2]>(p)""",
    )
    predictions = predict_traces(open_model(str(file)), toy_traces(2))
    assert (predictions.key.tolist(), predictions.labels.tolist()) == ([0.625] * 2, [2] * 2)


@pytest.mark.parametrize(
    ("signature", "output", "message"),
    [
        ("(float[N, 7] x) => (float[N, 7] probabilities)", "probabilities", "shape [N, 19]"),
        ("(float[N, 19] x) => (float[N, 19] y)", "y", "named 'probabilities'"),
        ("(float[N, 19] x) => (float[N, 19] probabilities)", "probabilities", "three classes"),
    ],
)
def test_another_kind_of_model_is_refused(cli, tmp_path, signature, output, message):
    file = bare_file(tmp_path / "m.onnx", signature, f"{output} = Identity(x)")
    found = cli("evaluate", file, write_traces(tmp_path / "t.jsonl", toy_traces(3)))
    assert found.code == 1 and message in found.err


def test_mistakes_are_explained_and_cost_nothing(cli, tmp_path):
    model, file = toy_version(tmp_path / "toy"), write_traces(tmp_path / "t.jsonl", toy_traces(3))
    before = file.read_text()
    assert cli("evaluate", model).code == cli("evaluate", model, file, "--show-prompts").code == 2
    assert cli("evaluate", model, file, "--report", file).code == 2 and file.read_text() == before
    assert "missing.onnx" in cli("evaluate", tmp_path / "missing.onnx", file).err
    assert "ONNX Runtime" in cli("evaluate", file, file).err
    assert "has an answer length" in cli("evaluate", model, write_traces(file, toy_traces(3, status="error"))).err


def test_names_in_traces_cannot_drive_the_terminal(cli, tmp_path):
    traces = toy_traces(60, source=lambda n: "\x1b[2J[red]" if n % 2 else "plain")
    found = cli("evaluate", toy_version(tmp_path / "toy"), write_traces(tmp_path / "t.jsonl", traces))
    assert "\\x1b[2J[red]" in found.out and "\x1b" not in found.out
