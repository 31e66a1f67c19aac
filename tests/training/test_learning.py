import json
import random

import numpy as np
import pytest

import outlen
from outlen.common.home import bundled
from outlen.evaluation.metrics import kendall_tau
from support.training import ASKS, THINGS, mean_expected, traffic


def tau_on(model, rows):
    return kendall_tau([model.predict(r["prompt"]).expected_tokens for r in rows], [r["output_tokens"] for r in rows])


def test_the_text_variant_learns_what_the_19_features_cannot_see(trained):
    run = trained(traffic(400))
    model, fresh = outlen.load(run, "text"), traffic(300, seed=1)
    assert run.manifest.default_variant != "lexical19"
    assert tau_on(model, fresh) > 0.55 > 0.15 > tau_on(outlen.load(run, "lexical19"), fresh)
    assert [model.predict(f"{ask} barana kolipi").label for ask in ASKS] == ["short", "medium", "long"]


@pytest.mark.parametrize("asks", [("甲乙", "丙丁"), ("가나", "다라"), ("Жук", "Кот")])
def test_other_scripts_get_features_of_their_own(trained, asks):
    model = outlen.load(trained(traffic(150, asks=dict(zip(asks, (50, 1500), strict=True)))))
    assert [model.predict(f"{ask.upper()} barana kolipi").label for ask in asks] == ["short", "long"]


def test_the_outputs_are_calibrated_and_the_label_is_not_always_medium(trained):
    # 70% medium, and a signal so weak that medium is the likeliest class of every prompt.
    asks = {"zib": 300, "zob": 400, "zub": 530}
    model, fresh = outlen.load(trained(traffic(1500, asks=asks, noise=0.62))), traffic(4000, 1, asks, noise=0.62)
    said = [model.predict(row["prompt"]) for row in fresh]
    actual = np.array([row["output_tokens"] for row in fresh])
    shares = np.bincount(np.searchsorted([200, 800], actual, "right")) / len(actual)
    assert shares[1] == pytest.approx(0.7, abs=0.03)
    assert np.mean([p.probabilities for p in said], axis=0) == pytest.approx(shares, abs=0.04)
    assert np.mean([p.expected_tokens for p in said]) == pytest.approx(actual.mean(), rel=0.06)
    assert 0.46 < np.mean(actual <= [p.median_tokens for p in said]) < 0.54  # 62% are within the mean
    assert 0.87 < np.mean(actual <= [p.p90_tokens for p in said]) < 0.93
    by_label = [actual[[p.label == label for p in said]] for label in ("short", "long")]
    assert min(map(len, by_label)) > 0.1 * len(said)
    assert by_label[1].mean() > 1.4 * by_label[0].mean()


def test_cut_off_answers_are_lower_bounds(trained):
    asks = {"zib": 100, "zob": 600}
    rows = traffic(600, asks=asks, noise=0.5)
    capped = [r | {"output_tokens": 600, "finish_reason": "length"} if r["output_tokens"] >= 600 else r for r in rows]
    cancelled = [row | {"output_tokens": 3, "status": "cancelled"} for row in traffic(100, 1, {"zob": 600})]
    run = trained(capped + cancelled)
    # The true mean is 680. Read as lengths, the recorded counts average 385.
    assert mean_expected(outlen.load(run), traffic(50, 2, {"zob": 1})) == pytest.approx(680, rel=0.15)
    assert any("token cap hides the long class" in warning for warning in run.manifest.warnings)


def test_each_llm_and_the_thinking_flag_get_a_scale(trained):
    asks = {"zib": 100, "zob": 400}
    rows = traffic(200, 0, asks, model="small")
    for seed, factor, fields in (
        (1, 2, {"model": "big", "thinking": False}),
        (2, 6, {"model": "big", "thinking": True}),
    ):
        rows += traffic(200, seed, {ask: tokens * factor for ask, tokens in asks.items()}, **fields)
    model, fresh = outlen.load(trained(rows)), traffic(50, 3, {"zob": 1})
    for options, tokens in (
        ({"llm": "small"}, 400),
        ({"llm": "big", "thinking": False}, 800),
        ({"llm": "big", "thinking": True}, 2400),
    ):
        assert mean_expected(model, fresh, **options) == pytest.approx(tokens * 1.03, rel=0.15)
    request = {"model": "big:latest", "think": True, "messages": [{"role": "user", "content": "zob barana kolipi"}]}
    assert model.predict(request).label == "long"
    assert model.predict(request | {"model": "small", "think": None}).label == "medium"


def test_the_choice_does_not_lose_to_prompt_length(trained):
    def rows(seed):
        rng = random.Random(seed)
        # Far beyond the words that the text variant reads.
        prompts = [" ".join(rng.choices(THINGS, k=rng.randint(200, 2000))) for _ in range(150)]
        return [{"prompt": p, "output_tokens": round(len(p) / 10 * rng.lognormvariate(0, 0.1))} for p in prompts]

    run, fresh = trained(rows(0), base="general"), rows(1)
    by_length = kendall_tau([len(r["prompt"]) for r in fresh], [r["output_tokens"] for r in fresh])
    for variant in ("text", "lexical19"):
        assert tau_on(outlen.load(run, variant), fresh) > by_length - 0.01


def test_adapting_keeps_what_the_base_knew_and_adds_to_it(trained):
    # Too many words to learn from 100 rows, and one that the base has never seen.
    known = ASKS | {f"q{thing}": 50 * 1.09**n for n, thing in enumerate(THINGS[:40])}
    old = traffic(1200, asks=known)
    base = trained(old, domain="first")
    longer = {ask: 2 * tokens for ask, tokens in known.items()} | {"zeb": 20}
    run = trained(traffic(120, 1, longer, shares=[1] * len(known) + [10]), base=base, domain="second")
    model = outlen.load(run)
    assert run.manifest.training["method"] == "adapt"
    assert set(run.manifest.training["cross_validation"]["text"]) == {"adapt", "rescale", "scratch", "length"}
    assert set(run.manifest.metrics) == {*run.manifest.variants, "base", "general", "prompt_length", "paper_recipe"}
    assert mean_expected(model, traffic(30, 2, {"zub": 1})) > 1.3 * mean_expected(
        outlen.load(base), traffic(30, 2, {"zub": 1})
    )
    assert mean_expected(model, traffic(30, 2, {"zeb": 1})) < mean_expected(model, traffic(30, 2, {"zob": 1})) / 2
    # Nothing that the base saw may ever be scored, by this run or by `evaluate`.
    prompts = [row["prompt"] for row in old]
    assert model.trained_on(prompts) == outlen.load(base).trained_on(prompts)


def test_a_few_noisy_rows_usually_leave_the_bases_order_of_other_traffic_alone(trained):
    pack = [
        json.loads(line)["prompt"] for line in (bundled("datasets") / "recipes/prompts.jsonl").open(encoding="utf-8")
    ]
    base, rng = outlen.load("general"), random.Random(0)

    def answers(prompts, noise):
        said = base.predict_many(prompts)
        lengths = [round(one.expected_tokens * rng.lognormvariate(0, noise)) for one in said]
        return [{"prompt": prompt, "output_tokens": n} for prompt, n in zip(prompts, lengths, strict=True)]

    pack.sort(key=len)
    runs = [trained(answers(pack[:150], 0.6), base="general") for _ in range(5)]
    assert np.median([tau_on(outlen.load(run), answers(pack[-200:], 0)) for run in runs]) > 0.85


def test_rows_that_the_base_saw_are_never_scored(trained):
    old = traffic(200)
    base = trained(old)
    seen = [row for row in old if outlen.load(base).trained_on([row["prompt"]])[0]]
    run = trained(seen + traffic(100, 1), base=base)
    assert run.manifest.training["overlap_with_base"] == len(seen)
    assert run.manifest.metrics["base"]["rows"] == run.manifest.data.test_rows == 20
    assert any(f"{len(seen)} of these" in note for note in run.notes)

    again = trained(seen, base=base)
    assert again.manifest.training["base"] is None
    assert "base" not in again.manifest.metrics


def test_a_conversation_that_opens_like_one_of_the_bases_is_still_scored(trained):
    old = traffic(100)
    base = trained(old)
    opening = next(row for row in old if outlen.load(base).trained_on([row["prompt"]])[0])
    later = [row | {"group": f"chat{n // 2}"} for n, row in enumerate(traffic(120, 1))]
    run = trained(later + [opening | {"group": f"chat{n}"} for n in range(60)], base=base)
    assert run.manifest.training["base"] is not None
    assert run.manifest.metrics["base"]["rows"] == run.manifest.data.test_rows >= 20


def test_noise_is_reported_as_noise(trained):
    run = trained(traffic(300, asks={"zib": 400}, noise=0.8), base="general")
    assert any("cannot be told from chance" in warning for warning in run.manifest.warnings)
    said = [outlen.load(run).predict(p).expected_tokens for p in ("Hi", "Write a long essay", "zib barana kolipi")]
    assert max(said) < 2 * min(said)


@pytest.mark.parametrize(
    "rows", [traffic(32, asks={"zib": 50}), traffic(40, asks={"zib": 7}, noise=0), traffic(35, asks={"zub": 5000})]
)
def test_a_few_dozen_rows_of_one_class_give_three_columns_and_warnings(trained, rows):
    run = trained(rows, base="general", trials=2)
    assert sum("class is missing" in warning for warning in run.manifest.warnings) == 2
    assert any("a rough model" in warning for warning in run.manifest.warnings)
    for variant in ("text", "lexical19"):
        said = outlen.load(run, variant).predict(rows[0]["prompt"])
        assert said.label == ("short" if rows[0]["output_tokens"] < 200 else "long")
        assert min(said.probabilities) > 0
        assert sum(said.probabilities) == pytest.approx(1, abs=1e-5)
        assert said.expected_tokens == pytest.approx(np.mean([row["output_tokens"] for row in rows]), rel=0.5)


def test_the_same_data_and_seed_give_the_same_files(trained):
    def files(run):
        return [
            (run.path / name).read_bytes() for name in ("request.onnx", "text.onnx", "lexical19.onnx", "vectors.json")
        ]

    rows = traffic(120)
    first = trained(rows, trials=2, base="code:1")
    assert files(first) == files(trained(rows[::-1], trials=2, base="code:1"))
    assert files(first) != files(trained(rows, trials=2, base="code:1", seed=1))


def test_a_stock_turn_does_not_chain_conversations_together(trained):
    rows = [row | {"group": f"chat{n // 2}"} for n, row in enumerate(traffic(500))]
    thanks = [{"prompt": "Thanks!", "output_tokens": 20, "group": f"chat{n}"} for n in range(250)]
    run = trained(rows + thanks, base="general")
    data, seen = run.manifest.data, outlen.load(run).trained_on(row["prompt"] for row in rows)
    assert not run.manifest.warnings
    assert seen[::2] == seen[1::2]
    assert data.test_rows + data.train_rows == 750 and 100 < data.test_rows < 125


def test_the_folders_in_an_llms_name_are_not_published(trained):
    run = trained(traffic(40, model="/srv/private-folder/smol.gguf"))
    assert run.manifest.source_llms == tuple(run.manifest.scales.llm) == ("smol.gguf",)
