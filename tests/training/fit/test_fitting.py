"""Each step of a fit has an effect that can be seen from outside, and what must have none has none."""

import os
import random
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

import outlen
from outlen.evaluation.metrics import kendall_tau
from outlen.traces.record import from_dict
from outlen.training import run
from outlen.training.data.examples import arrange
from outlen.training.fit import fitting
from outlen.training.fit.choice import Hyperparameters
from outlen.training.fit.tuning import has_stalled, held_out_gain
from outlen.training.settings import TrainOptions
from outlen.training.version import fit_version
from support.training import THINGS, save, traffic


def fit(rows, **options):
    return fit_version([from_dict(row) for row in rows], TrainOptions(**{"base": None, "trials": 0} | options))


def graphs(trained):
    return {variant.file: trained.files[variant.file] for variant in trained.manifest.variants.values()}


def crossed(count, seed):
    """Long when exactly one of two features is set, so no weighted sum can order them. Every answer is medium."""
    rng, rows = random.Random(seed), []
    for _ in range(count):
        question, code = rng.random() < 0.5, rng.random() < 0.5
        words = " ".join(rng.sample(THINGS, rng.randint(3, 12)))
        prompt = f"{words} {'script' if code else 'scrimp'}{'?' if question else '.'}"
        rows.append({"prompt": prompt, "output_tokens": round((650 if question != code else 260) + rng.gauss(0, 15))})
    return rows


def tau_on(model, rows):
    return kendall_tau(
        [model.predict(row["prompt"]).expected_tokens for row in rows], [r["output_tokens"] for r in rows]
    )


def twisted(count, seed):
    """Longer prompts get longer answers or shorter ones, by `crossed`. The default trees are too weak to learn it."""
    return [
        row | {"output_tokens": 500 + (len(row["prompt"]) - 60) * (5 if row["output_tokens"] > 450 else -5)}
        for row in crossed(count, seed)
    ]


def test_the_best_trial_is_used_when_it_gains():
    tuned, fresh = fit(twisted(400, 0), trials=5), twisted(300, 1)
    training = tuned.manifest.training
    assert training["tuning"]["used"]
    best = max(tuned.trials, key=lambda trial: trial["tau"])["settings"]
    assert (best["rate"], best["leaf_weight"]) == tuple(
        training["params"]["request"][k] for k in ("rate", "leaf_weight")
    )
    assert tau_on(tuned.model("request"), fresh) > tau_on(fit(twisted(400, 0)).model("request"), fresh) + 0.02


def test_a_search_that_is_not_gaining_stops_early_and_changes_no_file():
    trained = fit(traffic(150), trials=20)
    assert len(trained.trials) < 20 and not trained.manifest.training["tuning"]["used"]
    assert graphs(trained) == graphs(fit(traffic(150)))


@pytest.mark.parametrize(
    ("taus", "stalled"),
    [([0.3, 0.2], False), ([0.3, 0.2, 0.305], True), ([0.3, 0.32, 0.2], False), ([0.3, 0.32, 0.2, 0.2], True)],
)
def test_only_a_clear_gain_keeps_a_search_going(taus, stalled):
    assert has_stalled(taus, patience=2, margin=0.01) == stalled


def test_the_best_of_many_equal_trials_shows_no_gain_and_a_better_one_shows_its_own():
    searches, sizes = np.random.default_rng(0).normal(0.4, 0.02, (300, 21, 5)), np.ones(5)
    assert np.mean([taus.mean(axis=1).max() - taus[0].mean() for taus in searches]) > 0.015
    assert np.mean([held_out_gain(taus, sizes) for taus in searches]) == pytest.approx(0, abs=0.003)
    searches[:, 7] += 0.1
    assert np.mean([held_out_gain(taus, sizes) for taus in searches]) == pytest.approx(0.1, abs=0.003)


def test_a_blend_scores_between_its_parts_and_regularisation_shrinks_the_words(monkeypatch):
    validations, cross_validate = [], fitting.CrossValidation
    monkeypatch.setattr(
        fitting, "CrossValidation", lambda *a: validations.append(cross_validate(*a)) or validations[-1]
    )
    fit(traffic(100), base="code:2")
    validation, requests = validations[0], validations[0].examples.requests

    def scores(**chosen):
        ranker = validation.start(Hyperparameters(**chosen)).ranker
        return ranker.linear_score(ranker.features(requests))

    adapted, scratch = scores(base_weight=1), scores(base_weight=0)
    assert np.abs(adapted - scratch).max() > 0.1
    assert scores(base_weight=0.25) == pytest.approx(
        0.25 * adapted + 0.75 * scratch, abs=5e-3
    )  # word weights are bytes
    assert (
        scores(base_weight=0, regularisation=2).std() < scratch.std() < scores(base_weight=0, regularisation=0.5).std()
    )


@pytest.mark.parametrize(("text", "default"), [(0.39, "request"), (0.405, "request"), (0.42, "text")])
def test_the_request_variant_wins_a_near_tie(text, default):
    traces = [from_dict(row) for row in traffic(200)]
    examples = arrange(traces, np.arange(200), np.ones(200, bool), TrainOptions())
    assert fitting._default_variant({"request": 0.4, "text": text, "lexical19": 0.1}, examples) == default


def test_trees_learn_what_a_weighted_sum_cannot():
    model, fresh = fit(crossed(400, 0), trials=5).model("lexical19"), crossed(200, 1)
    said = [model.predict(row["prompt"]).expected_tokens for row in fresh]
    assert kendall_tau(said, [row["output_tokens"] for row in fresh]) > 0.4  # the best possible is 0.5


def test_importance_names_the_features_that_decide_the_length():
    shares = fit(crossed(400, 0)).manifest.training["importance"]["lexical19"]
    assert shares["ends_with_question"] + shares["has_code_keyword"] > 0.8
    assert sum(shares.values()) == pytest.approx(1, abs=0.01)


def test_the_learning_curve_rises_while_there_are_words_left_to_learn():
    asks = {f"q{thing}": 40 * 1.07**n for n, thing in enumerate(THINGS[:60])}
    curve = fit(traffic(500, asks=asks, noise=0.1)).manifest.training["learning_curve"]
    rows = [point["rows"] for point in curve]
    assert len(rows) >= 3 and rows == sorted(set(rows))
    assert curve[-1]["tau"] > curve[0]["tau"] + 0.15


def test_augmentation_teaches_stated_lengths():
    trained = fit(traffic(400, asks={"zob": 400, "zub": 1200}), augmentation={"limited": 250})
    brief, full = (trained.model("text").predict(f"zub barana kolipi{end}") for end in (" Answer in 20 words.", ""))
    assert brief.expected_tokens < full.expected_tokens / 4


def test_augmentation_teaches_that_the_question_decides_and_not_its_context():
    rng = random.Random(0)
    documents = [{"prompt": " ".join(rng.choices(THINGS, k=700)), "output_tokens": 30} for _ in range(60)]
    model = fit(traffic(400, asks={"zib": 300, "zub": 1500}) + documents, augmentation={"wrapped": 300}).model("text")
    context = " ".join(rng.choices(THINGS, k=400))
    said = model.predict(
        f"Context information is below.\n\nContext:\n{context}\n\nQuestion: zub barana kolipi\nAnswer:"
    )
    assert said.expected_tokens > 1200  # without the copies, about 300


def test_held_out_answers_have_no_effect_on_the_model():
    start = datetime(2026, 3, 1, tzinfo=UTC)
    rows = [row | {"time": (start + timedelta(minutes=n)).isoformat()} for n, row in enumerate(traffic(200))]
    first = fit(rows, trials=2)
    held = {trace.prompt for trace in first.held_out}
    assert len(held) == 40
    assert first.model().trained_on(row["prompt"] for row in rows) == [row["prompt"] not in held for row in rows]

    opposite = [r | {"output_tokens": 75_000 // r["output_tokens"]} if r["prompt"] in held else r for r in rows]
    second = fit(opposite, trials=2)
    assert graphs(second) == graphs(first)
    assert second.manifest.metrics["text"]["tau"] < -0.4 < 0.4 < first.manifest.metrics["text"]["tau"]


def test_a_fit_writes_nothing_and_can_learn_from_every_row(tmp_path, monkeypatch):
    for name in ("OUTLEN_HOME", "TMPDIR"):
        monkeypatch.setenv(name, str(tmp_path / "empty"))
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    rows = traffic(60)
    trained = fit(rows, held_out=0)
    assert os.listdir() == []
    assert (trained.manifest.metrics, trained.manifest.data.train_rows) == ({}, 60)
    assert all(trained.model().trained_on(row["prompt"] for row in rows))
    assert outlen.load(run.save(trained, tmp_path / "saved")).predict("zub") == trained.model().predict("zub")


@pytest.mark.parametrize("given", ["home", "out"])
def test_a_place_that_cannot_be_written_is_refused_before_any_work(cli, tmp_path, monkeypatch, given):
    monkeypatch.setattr(run, "fit_version", lambda *_: pytest.fail("It began to fit."))
    blocked = tmp_path / "blocked"
    blocked.touch()  # stops root too, as permissions would not
    if given == "home":
        monkeypatch.setenv("OUTLEN_HOME", str(blocked / "home"))
    flags = ["--out", blocked / "model"] if given == "out" else []
    result = cli("train", save(tmp_path / "traces.jsonl", traffic(60)), *flags)
    assert result.code == 1
    assert f"{blocked} is not a writable folder" in result.err
