"""The request variant learns from what surrounds the prompt, and training uses only what was known on arrival."""

import random

import numpy as np
import pytest
from msgspec.structs import replace

from outlen.evaluation.metrics import kendall_tau
from outlen.protocols.requests.shape import Shape
from outlen.traces.record import Trace, from_dict
from outlen.training.fit.base import open_base, read_ranker
from outlen.training.fit.variants import REQUEST, Corpus
from outlen.training.recipes.augmentation import KINDS, augment
from outlen.training.settings import TrainOptions
from outlen.training.version import fit_version
from support.training import THINGS, traffic

AFTER = {"find_order": 30, "read_file": 900, "run_tests": 200}


def fit(rows, **options):
    traces = [row if isinstance(row, Trace) else from_dict(row) for row in rows]
    return fit_version(traces, TrainOptions(**{"base": None, "trials": 0} | options))


def mixed(count, seed):
    """Agents, chats and a classifier. In none of them does the prompt say anything about the length."""
    rng, traces = random.Random(seed), []
    for number in range(count):
        common = {"prompt": " ".join(rng.sample(THINGS, 5)), "group": f"{seed}/{number}"}
        for step in range(1, 4):
            size = rng.randint(100, 4000)
            history = {"earlier_answers": step, "previous_answer_chars": size, "earlier_answer_chars": size * step}
            if number % 3 == 0:
                tool = rng.choice(list(AFTER))
                fields = {"tools": 3, "tool_names": tuple(AFTER), "last_tools": (tool,), "last_results": 1, **history}
                tokens = AFTER[tool]
            elif number % 3 == 1:
                fields, tokens = {"prompt": "continue", "turn": step + 1, **history}, size / 4
            else:
                system, tokens = rng.choice([("Mode zib is on.", 8), ("Mode zub is on.", 600)])
                fields = {"system": system, "prompt": " ".join(rng.sample(THINGS, 5))}
            traces.append(Trace(**common | fields, output_tokens=round(tokens * rng.lognormvariate(0, 0.15))))
    return traces


@pytest.fixture(scope="module")
def trained():
    return fit(mixed(240, 0))


@pytest.mark.parametrize("telling", ["last_tools", "turn", "system"])
def test_the_request_variant_reads_what_the_prompt_does_not_say(trained, telling):
    fresh = [trace for trace in mixed(120, 1) if getattr(trace, telling)]

    def tau(variant):
        said = trained.model(variant).predict_many(fresh)
        return kendall_tau([one.expected_tokens for one in said], [trace.output_tokens for trace in fresh])

    assert trained.manifest.default_variant == "request"
    assert tau("request") > 0.4 > 0.2 > tau("text")


def test_a_prompt_that_recurs_is_still_scored_after_another_history(trained):
    assert sum(trace.prompt == "continue" for trace in trained.held_out) > 10
    assert not any(trained.model().trained_on(trained.held_out))
    assert sum(trained.model().trained_on(mixed(240, 0))) == trained.manifest.data.train_rows


def test_a_string_is_a_request_with_one_message(trained):
    prompt = "barana kolipi sudovu"
    assert trained.model().predict(prompt) == trained.model().predict([{"role": "user", "content": prompt}])


def test_training_sees_the_features_that_the_graph_computes():
    requests = [*mixed(30, 0), Shape(prompt="Translate: zib", system="Reply with one word.", answer_format="json")]
    requests = [replace(one, earlier_tool_calls=one.last_results) for one in requests]
    inputs, rng = REQUEST.inputs(Corpus(requests, np.arange(len(requests)))), np.random.default_rng(0)
    words, views = {}, []
    for one in inputs.words:
        weights = rng.choice([-1.0, 1.0], one.terms.matrix.shape[1]).astype(np.float32)
        words[one.name] = one.terms.words(weights)
        views.append(one.terms.view_scores(np.ones(len(requests), bool), weights) * one.gate[:, None])
    assert all(np.abs(view).max() > 0.1 for view in views)
    # The graph holds word weights in 8 bits.
    assert REQUEST.features(words, requests) == pytest.approx(inputs.features(np.hstack(views)), abs=0.05)


def test_the_ranker_read_back_from_a_file_orders_as_the_file_does(trained):
    ranker, fresh = read_ranker(trained.files["request.onnx"]), mixed(30, 2)
    expected = np.array([one.expected_tokens for one in trained.model().predict_many(fresh)])
    assert (np.diff(expected[np.argsort(ranker.score(ranker.features(fresh)))]) > -1e-2).all()


def test_a_base_with_no_request_variant_lends_its_text_variant():
    rankers = open_base(TrainOptions(base="general:1")).rankers
    prompts = [Shape(prompt=p) for p in ("Hi", "Write a long essay on tides", "List 20 ideas")]
    request, text = (rankers[name].score(rankers[name].features(prompts)) for name in ("request", "text"))
    assert request == pytest.approx(text, abs=1e-4)


def test_no_label_is_the_less_likely_of_short_and_long(trained):
    for variant in trained.manifest.variants:
        for said in trained.model(variant).predict_many(mixed(60, 3)):
            short, _, long = said.probabilities
            assert said.label != ("long" if short > long else "short")
        weights = trained.manifest.variants[variant].label_weights
        assert weights[0] == weights[2]


def test_thinking_adds_tokens_and_an_llm_that_thinks_unasked_is_known_to():
    live = {"model": "ponder:8b", "origin": "live"}
    rows = traffic(200, 0, {"zib": 60, "zob": 400}, thinking=False, **live)
    rows += traffic(200, 1, {"zib": 660, "zob": 1000}, thinking=True, thinking_asked="default", **live)
    model = fit(rows).model()
    for ask, plain in (("zib", 60), ("zob", 400)):
        body = {"model": "ponder:8b", "messages": [{"role": "user", "content": f"{ask} barana kolipi sudovu"}]}
        assert model.predict(body).expected_tokens == pytest.approx(plain + 600, rel=0.15)
        assert model.predict(body | {"think": False}).expected_tokens == pytest.approx(plain, rel=0.3)


@pytest.mark.parametrize("base", [None, "bundled/general"])
def test_effort_is_learnt(base):
    rows = [
        row
        for effort, tokens in (("low", 150), ("high", 3000))
        for row in traffic(60, 0, {"zib": tokens}, thinking=True, thinking_effort=effort, model="gpt-oss:20b")
    ]
    model = fit(rows, base=base).model()
    low, high = (model.predict({"prompt": "Is 391 prime?", "think": one}).expected_tokens for one in ("low", "high"))
    assert high > 5 * low


def test_more_words_never_predict_fewer_even_if_the_traces_say_so():
    rng = random.Random(0)
    sizes = [rng.randrange(10, 3000) for _ in range(150)]
    rows = [
        {"prompt": f"{' '.join(rng.sample(THINGS, 3))} in {size} words", "output_tokens": min(size, 3100 - size)}
        for size in sizes
    ]
    trained = fit(rows)
    for variant in ("request", "text"):
        said = trained.model(variant).predict_many([f"zib in {size} words" for size in range(1, 12_000, 13)])
        lengths = np.array([one.expected_tokens for one in said])
        assert (np.diff(lengths) > -1e-3).all() and lengths[-1] > 1.2 * lengths[0]


@pytest.mark.parametrize(("rows", "loops"), [(200, [40_960]), (150, [131_072] * 2)])
def test_answers_that_loop_are_counted_and_do_not_spoil_the_rest(rows, loops):
    asks = {"zib": 150, "zob": 400}
    clean, fresh = [from_dict(row) for row in traffic(rows, 0, asks, noise=0.5)], traffic(300, 1, asks, noise=0.5)
    looping = [replace(trace, output_tokens=tokens) for trace, tokens in zip(clean, loops, strict=False)]

    def error(trained):
        return np.mean([abs(trained.model().predict(r["prompt"]).expected_tokens - r["output_tokens"]) for r in fresh])

    spoilt = fit(looping + clean[len(loops) :], held_out=0)
    assert error(spoilt) < 1.1 * error(fit(clean, held_out=0))
    assert any(w.startswith(f"{len(loops)} answer") and "loops" in w for w in spoilt.manifest.warnings)


def test_every_augmentation_fills_its_wordings():
    traces = [from_dict(row) for row in traffic(50, asks={"zob": 500})] + [Trace(prompt="zib " * 2000, output_tokens=9)]
    made = [trace for _, trace in augment(traces, TrainOptions(augmentation=dict.fromkeys(KINDS, 100)))]
    assert len(made) == 100 * len(KINDS)
    assert all(trace.usable and "{" not in trace.prompt + (trace.system or "") for trace in made)
