import json
import subprocess
from dataclasses import replace

import msgspec
import numpy as np
import onnx
import pytest

import outlen
from outlen.common.home import bundled
from outlen.model.feature_sets import feed
from outlen.model.graph.reader import MOST_TERMS, VIEWS, Words, quantised
from outlen.protocols.requests.shape import Shape
from outlen.training.fit.base import read_ranker
from outlen.training.fit.trees import Forest, TreeSettings, fit_classifier, fit_regressor
from outlen.zoo.version import read_manifest
from support import real
from support.training import traffic

ON_OLD_RUNTIME = """
import json, sys, numpy as np, onnxruntime as ort
assert ort.__version__.startswith("1.17."), ort.__version__
for file, cases in json.load(sys.stdin).items():
    session = ort.InferenceSession(file)
    for feed, outputs in cases:
        got = session.run(list(outputs), {name: np.array(*tensor) for name, tensor in feed.items()})
        for value, (name, wanted) in zip(got, outputs.items()):
            np.testing.assert_allclose(value[0], wanted, rtol=1e-3, err_msg=f"{file}: {name}")
    print(len(cases))
"""


def test_the_files_have_clairvoyants_tensors_and_standard_operators(trained):
    run = trained(traffic(100))
    for name, tensor in (
        ("lexical19", "float_input"),
        ("text", "utf8"),
        ("request", "utf8 system tools last_tools counts"),
    ):
        model = onnx.load(run.path / f"{name}.onnx")
        onnx.checker.check_model(model, full_check=True)
        assert [item.name for item in model.graph.input] == tensor.split()
        assert [item.name for item in model.graph.output] == ["label", "probabilities", "expected_tokens", "p90_tokens"]
        assert {node.domain for node in model.graph.node} == {"", "ai.onnx.ml"}
        assert json.loads({item.key: item.value for item in model.metadata_props}["thresholds"]) == [200, 800]


@pytest.mark.real
def test_new_and_bundled_models_give_their_vectors_on_onnxruntime_1_17(trained):
    python = real.setting("OUTLEN_TEST_OLD_PYTHON")
    folders = [trained(traffic(100), base="general").path, *bundled("zoo").glob("*/[0-9]*")]
    cases = {}
    for folder in folders:
        rows = json.loads((folder / "vectors.json").read_bytes())["vectors"]
        for name, spec in read_manifest(folder).variants.items():
            found = cases[str(folder / spec.file)] = []
            for row in rows:
                shape = msgspec.convert(row.get("shape") or {"prompt": row["prompt"]}, Shape)
                if not (shape.model or shape.max_tokens or shape.thinking):  # those are applied outside the graph
                    inputs = feed(spec, shape)
                    found.append(({key: (a.tolist(), a.dtype.name) for key, a in inputs.items()}, row[name]))
    result = subprocess.run([python, "-c", ON_OLD_RUNTIME], input=json.dumps(cases), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert [int(count) > 5 for count in result.stdout.split()] == [True] * len(cases)


def test_a_file_that_disagrees_with_xgboost_is_refused(trained, monkeypatch, home):
    convert = Forest.of_booster
    # As when a converter misreads the trees: XGBoost still gives the true values.
    monkeypatch.setattr(Forest, "of_booster", lambda b, n: replace(convert(b, n).scaled(0.9), booster=b))
    with pytest.raises(outlen.OutlenError, match="disagrees with XGBoost"):
        trained(traffic(200))
    assert not list(home.rglob("*.onnx"))


def test_trees_survive_export_even_on_their_thresholds():
    rng = np.random.default_rng(0)
    features = np.log1p(rng.integers(0, 9, (300, 4))).astype(np.float32)
    given = (features, features[:, 0] * features[:, 1], np.ones(300), TreeSettings(), 0)
    score = Forest.of_booster(fit_regressor(*given), 1)
    classes = Forest.of_booster(fit_classifier(features, (features[:, 2] > 1) * 2, *given[2:]), 3)
    wanted, joined = np.hstack([score.predict(features), classes.predict(features)]), classes.after([score])
    for nudged in (features, np.nextafter(features, -9), np.nextafter(features, 9)):
        assert joined.predict(nudged) == pytest.approx(wanted, abs=1e-5)
    assert joined.first_target().predict(features) == pytest.approx(wanted[:, :1], abs=1e-5)
    assert classes.after([]).first_target() is None


@pytest.mark.parametrize("variant", ["text", "lexical19"])
def test_the_score_read_back_from_a_base_orders_as_the_base_does(variant):
    model, prompts = outlen.load("general", variant), [row["prompt"] + " why?" * n for n, row in enumerate(traffic(30))]
    ranker = read_ranker((model.path / f"{variant}.onnx").read_bytes())
    expected = np.array([model.predict(prompt).expected_tokens for prompt in prompts])
    assert (np.diff(expected[np.argsort(ranker.score(ranker.features(prompts)))]) > -1e-2).all()


def test_the_largest_word_table_fits_in_2_mb():
    general = (outlen.load("general").path / "text.onnx").read_bytes()
    words = read_ranker(general).words["utf8"]
    rng = np.random.default_rng(0)
    keys = np.unique(rng.choice(words.keys, 2 * MOST_TERMS) + np.arange(2 * MOST_TERMS))
    kept = quantised(Words(keys, rng.normal(size=(len(keys), len(VIEWS))).astype(np.float32)))[0]
    assert len(kept) == MOST_TERMS
    assert len(general) + 16 * (MOST_TERMS - len(words.keys)) < 2_000_000
