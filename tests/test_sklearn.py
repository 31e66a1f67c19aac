import json
import os
import pickle
import random
from pathlib import Path

import joblib
import numpy as np
import onnx
import pandas as pd
import pytest
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import get_scorer, log_loss, roc_auc_score
from sklearn.model_selection import GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC
from sklearn.utils import estimator_checks

import outlen
from outlen.evaluation.metrics import kendall_tau
from outlen.model.graph.builder import OPSETS
from outlen.sklearn import LengthClassifier, LengthRegressor, Lexical19
from support.training import THINGS, traffic

QUICK = {"base": None, "held_out": 0}


def columns(rows):
    return [row["prompt"] for row in rows], np.array([row["output_tokens"] for row in rows])


def by_verb(count, seed=0, verbs=(("Define", 50), ("Explain", 400), ("Write", 1500))):
    rng = random.Random(seed)
    picked = rng.choices(verbs, k=count)
    prompts = [f"{verb} {' '.join(rng.sample(THINGS, rng.randint(3, 8)))}" for verb, _ in picked]
    return prompts, np.array([round(tokens * rng.lognormvariate(0, 0.25)) for _, tokens in picked])


# scikit-learn's other checks feed an estimator numbers.
@pytest.mark.parametrize(
    "check",
    [
        "check_estimator_cloneable",
        "check_estimator_repr",
        "check_estimator_tags_renamed",
        "check_valid_tag_types",
        "check_mixin_order",
        "check_no_attributes_set_in_init",
        "check_do_not_raise_errors_in_init_or_set_params",
        "check_parameters_default_constructible",
        "check_get_params_invariance",
        "check_set_params",
    ],
)
def test_scikit_learns_checks(check):
    for estimator in (Lexical19(), LengthRegressor(), LengthClassifier()):
        getattr(estimator_checks, check)(type(estimator).__name__, estimator)


def test_the_features_have_names_and_are_the_same_from_any_container():
    prompts = ["Why?", "Write code, briefly."]
    wanted = [list(outlen.features.extract(prompt)) for prompt in prompts]
    messages = [[{"role": "system", "content": "List"}, {"role": "user", "content": prompt}] for prompt in prompts]
    frame = pd.DataFrame({"prompt": prompts, "model": "a"}, index=[7, 3])
    bodies = [{"messages": one} for one in messages]
    for given in (prompts, np.array(prompts), frame["prompt"], frame[["prompt"]], frame, messages, bodies):
        assert Lexical19().transform(given).tolist() == wanted
    table = make_column_transformer((Lexical19(), "prompt")).set_output(transform="pandas").fit_transform(frame)
    assert list(table.index) == [7, 3] and table["lexical19__verb_why"].tolist() == [1, 0]


def test_cross_validation_with_groups_writes_nothing(tmp_path, monkeypatch):
    (empty := tmp_path / "empty").mkdir()
    monkeypatch.setenv("OUTLEN_HOME", str(empty))
    monkeypatch.chdir(empty)
    X, y = columns(traffic(400))
    how = {"groups": np.arange(400) // 2, "cv": GroupKFold(2), "error_score": "raise"}
    assert cross_val_score(make_pipeline(LengthRegressor(**QUICK)), X, y, **how).min() > 0.6
    assert cross_val_score(LengthClassifier(**QUICK), pd.Series(X), y, **how).min() > 0.9
    assert os.listdir() == []


def test_a_fitted_estimator_pickles_saves_and_publishes(tmp_path):
    X, y = columns(traffic(120))
    fitted = LengthClassifier(base=None, variant="text").fit(X, y, groups=np.arange(120) // 4)
    asked = ["zib barana", "zob barana", "zub barana"]
    assert fitted.predict(asked).tolist() == ["short", "medium", "long"]
    assert (fitted.classes_[fitted.predict_proba(asked).argmax(axis=1)] == fitted.predict(asked)).all()
    assert fitted.score(asked, [10, 900, 900]) == fitted.score(asked, ["short", "long", "long"]) == 2 / 3
    seen = np.reshape(fitted.model_.trained_on(X), (-1, 4))
    assert (seen.all(axis=1) == seen.any(axis=1)).all() and not seen.all()

    assert not any(prompt.encode() in pickle.dumps(fitted) for prompt in X[:20])
    joblib.dump(fitted, tmp_path / "fitted.joblib")
    published = joblib.load(tmp_path / "fitted.joblib").publish("asks")
    assert (published.ref, published.warnings) == ("asks:1", ())
    assert outlen.load("asks").predict_many(asked) == fitted.model_.predict_many(asked)
    assert outlen.evaluate(fitted, traffic(40, seed=1)).metrics.tau > 0.5
    with pytest.raises(NotFittedError):
        clone(fitted).predict(asked)


def test_scikit_learns_metrics_read_the_probabilities_rightly():
    fitted, (X, y) = LengthClassifier(**QUICK).fit(*columns(traffic(200))), columns(traffic(200, 1))
    labels, chances = np.select([y < 200, y < 800], ["short", "medium"], "long"), fitted.predict_proba(X)
    assert roc_auc_score(labels, chances, multi_class="ovr") > 0.99
    assert -get_scorer("neg_log_loss")(fitted, X, labels) == log_loss(labels, chances) < 0.15


def test_a_frame_of_traces_brings_its_llms_and_y_is_the_only_target():
    rows = traffic(80, model="small") + traffic(80, 1, {"zib": 200, "zob": 1600, "zub": 6000}, model="big")
    frame = pd.DataFrame(rows)
    fitted = LengthRegressor(**QUICK).fit(frame.assign(output_tokens=7), frame["output_tokens"])
    small, big = fitted.predict(pd.DataFrame({"prompt": "zob barana", "model": ["small", "big"]}))
    assert (small, big) == pytest.approx((400, 1600), rel=0.3)


@pytest.mark.parametrize(
    "learner",
    [
        RandomForestRegressor(8, min_samples_leaf=5, random_state=0),
        RandomForestClassifier(8, random_state=0),
        make_pipeline(Lexical19(), StandardScaler(), LogisticRegression()),
    ],
)
def test_another_learner_is_published_and_scored_like_any_model(cli, learner):
    fitted = LengthRegressor(learner).fit(*by_verb(200))
    published = fitted.publish("verbs")
    model, (X, y) = outlen.load("verbs"), by_verb(300, seed=1)
    said = model.predict_many(X)
    expected = [one.expected_tokens for one in said]
    assert model.variant == "lexical19" and expected == fitted.predict(X).tolist()
    assert kendall_tau(expected, y) > 0.55 and np.mean(expected) == pytest.approx(y.mean(), rel=0.1)
    assert 0.8 < np.mean(y <= [one.p90_tokens for one in said]) < 0.97
    assert [model.predict(f"{verb} barana kolipi").label for verb in ("Define", "Write")] == ["short", "long"]
    assert model.manifest.metrics["lexical19"]["tau"] > 0.5 > model.manifest.metrics["prompt_length"]["tau"]
    graph = onnx.load(published.files["lexical19"])
    onnx.checker.check_model(graph, full_check=True)
    assert {opset.domain: opset.version for opset in graph.opset_import} == OPSETS
    assert cli("zoo", "verify", "verbs").code == cli("zoo", "show", "verbs").code == 0


def test_a_classifier_that_never_saw_one_class_keeps_the_others_in_place():
    X, y = by_verb(80, verbs=(("Define", 50), ("Write", 3000)))
    fitted = LengthClassifier(LogisticRegression(), held_out=0).fit(X, y)
    assert fitted.predict(["Define barana", "Write barana"]).tolist() == ["short", "long"]
    assert [one.publish("same").new for one in (fitted, clone(fitted).fit(X, y))] == [True, False]


def test_another_learner_takes_a_cut_off_answer_as_a_lower_bound():
    X, y = by_verb(120, verbs=(("Explain", 1000),))
    cut = np.arange(120) % 2 == 0
    frame = pd.DataFrame({"prompt": X, "finish_reason": np.where(cut, "length", "stop")})
    fitted = LengthRegressor(Ridge(), held_out=0).fit(frame, np.where(cut, 50, y))
    assert fitted.predict(X).mean() == pytest.approx(1000, rel=0.15)
    assert fitted.manifest_.data.class_shares[0] == 0


class Unconvertible(RegressorMixin, BaseEstimator):
    def fit(self, X, y):
        return self

    def predict(self, X):
        return X[:, 0]


def test_a_few_disagreements_are_a_warning(monkeypatch):
    X, y = by_verb(60)
    predict = Ridge.predict
    monkeypatch.setattr(Ridge, "predict", lambda self, X: predict(self, X) + (np.arange(len(X)) == 0))
    assert "on 1 of 60 prompts" in " ".join(LengthRegressor(Ridge(), held_out=0).fit(X, y).manifest_.warnings)


def test_a_learner_that_cannot_be_converted_faithfully_is_refused(monkeypatch):
    X, y = by_verb(60)
    for learner, cause in ((LinearSVC(), "predict_proba"), (Unconvertible(), "skl2onnx cannot convert")):
        with pytest.raises(outlen.OutlenError, match=cause):
            LengthRegressor(learner).fit(X, y)
    monkeypatch.setattr(Ridge, "predict", lambda self, X: X @ self.coef_)  # the ONNX file will add the intercept
    with pytest.raises(outlen.OutlenError, match="disagrees with scikit-learn"):
        LengthRegressor(Ridge()).fit(X, y)


@pytest.mark.parametrize(
    ("X", "y", "cause"),
    [
        ("Why?", [1], "Put it in a list"),
        (["Why?", None], [1, 2], "Row 1 of X"),
        (np.zeros((2, 19)), [1, 2], "give a learner"),
        (["Why?", "How?"], [1], "each of the 2 rows"),
        (["Why?", "How?"], [1, np.nan], "Row 1 of y"),
        (["Why?", "How?"], ["short", "long"], "not its class"),
        (pd.DataFrame({"prompt": ["Why?", None], "model": "a"}), [1, 2], "2 rows gave 1"),
    ],
)
def test_bad_input_names_its_cause(X, y, cause):
    with pytest.raises(ValueError, match=cause):
        LengthRegressor().fit(X, y)


def test_the_example_notebook_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("outlen.training.run.track", lambda *_: None)  # slow, and tested with the command
    monkeypatch.setattr("outlen.training.run.write_run_report", lambda *_: None)
    cells = json.loads((Path(__file__).parents[1] / "examples" / "train.ipynb").read_text())["cells"]
    names = {}
    for cell in cells:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
    assert names["result"].comparisons and names["result"]._repr_html_()
    assert outlen.load("my-recipes").manifest.metrics and outlen.load("my-forest").variant == "lexical19"
