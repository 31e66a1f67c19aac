import gc
import math
import random
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from msgspec.structs import replace

import outlen
from outlen.common.classes import class_of
from outlen.errors import UsageError
from outlen.evaluation.metrics import kendall_tau
from outlen.protocols.requests.parser import parse
from outlen.protocols.requests.shape import shape_of
from outlen.traces.record import Trace
from support.toy import toy_version

LENGTHS = {"blorp": 40, "snarf": 150, "quux": 500, "zonk": 1500}
FLAT = {"quux": 500}


@pytest.fixture(scope="module")
def general():
    return outlen.load("bundled/general")


@pytest.fixture
def learner(general):
    return outlen.Learner(general)


def traffic(count, seed=0, lengths=LENGTHS, **fields):
    """Requests whose length depends on a word that no model knows."""
    rng = random.Random(seed)
    for _ in range(count):
        word = rng.choice(list(lengths))
        body = {"prompt": f"Handle ticket {rng.randrange(10**6)} of the type {word} please", **fields}
        yield body, round(lengths[word] * rng.lognormvariate(0, 0.4))


def play(learner, answers, cap=math.inf, **options):
    said, lengths = [], []
    for body, tokens in answers:
        said.append(learner.predict(body, **options))
        lengths.append(tokens)
        learner.learn(body, min(tokens, cap), tokens > cap, **options)
    return said, np.array(lengths)


def means(said):
    return np.array([one.expected_tokens for one in said])


def tau(said, lengths):
    return kendall_tau(means(said), lengths)


@pytest.mark.parametrize(
    "options", [{}, {"max_tokens": 50}, {"max_tokens": 500}, {"llm": "qwen3:8b"}, {"thinking": True}]
)
def test_before_any_answer_it_is_the_model(general, learner, options):
    ours, theirs = (one.predict("Write a long story about a fox", **options) for one in (learner, general))
    assert (ours.label, ours.expected_tokens, ours.p90_tokens) == (
        theirs.label,
        theirs.expected_tokens,
        theirs.p90_tokens,
    )
    assert ours.probabilities == pytest.approx(theirs.probabilities, abs=1e-6)


def test_it_learns_the_order_and_the_whole_prediction_is_calibrated(learner):
    assert tau(*play(learner, traffic(50))) > 0.2
    play(learner, traffic(150, 1))
    said, lengths = play(learner, traffic(600, 2))
    assert tau(said, lengths) > 0.65
    assert means(said).sum() / lengths.sum() == pytest.approx(1, abs=0.15)
    assert 0.85 <= np.mean([one.p90_tokens for one in said] >= lengths) <= 0.95
    classes, chances = np.array(list(map(class_of, lengths))), np.array([one.probabilities for one in said])
    assert chances.sum(axis=1) == pytest.approx(1)
    assert chances.mean(axis=0) == pytest.approx(np.bincount(classes) / len(classes), abs=0.05)
    assert {one.label for one in said} == {"short", "medium", "long"}
    capped = learner.predict("Handle ticket 1 of the type zonk please", max_tokens=300)
    assert (capped.expected_tokens, capped.p90_tokens, capped.probabilities[2], capped.label) == (300, 300, 0, "medium")


def test_it_reads_the_last_tool_result(learner):
    def step(body):
        call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
        result = {"role": "tool", "tool_call_id": "1", "content": body["prompt"].ljust(60)}
        return {"messages": [{"role": "user", "content": "Go"}, {"role": "assistant", "tool_calls": [call]}, result]}

    said, lengths = play(learner, ((step(body), tokens) for body, tokens in traffic(300)))
    assert tau(said[200:], lengths[200:]) > 0.6


def test_programs_that_disagree_are_learnt_apart(learner):
    opposite = dict(zip(LENGTHS, reversed(LENGTHS.values()), strict=True))
    pairs = zip(traffic(300, system="You sort mail."), traffic(300, 1, opposite, system="You fix bugs."), strict=True)
    said, lengths = play(learner, (answer for pair in pairs for answer in pair))
    assert tau(said[400::2], lengths[400::2]) > 0.6 and tau(said[401::2], lengths[401::2]) > 0.6


@pytest.mark.parametrize("factor", [2, 0.5, 20])
def test_it_follows_a_change_of_level(learner, factor):
    play(learner, traffic(300))
    before = learner.scale()
    said, lengths = play(learner, ((body, tokens * factor) for body, tokens in traffic(200, 1)))
    assert means(said)[75:].sum() / lengths[75:].sum() == pytest.approx(1, abs=0.2)
    assert learner.scale() / before == pytest.approx(factor, rel=0.35)
    assert tau(said[75:], lengths[75:]) > 0.6


def test_a_cut_off_answer_is_a_lower_bound(general, learner):
    said, lengths = play(learner, traffic(500, lengths=FLAT), cap=450)
    assert means(said)[300:].mean() == pytest.approx(lengths.mean(), rel=0.15)
    assert 0.85 <= np.mean([one.p90_tokens for one in said[300:]] >= lengths[300:]) <= 0.97

    cancelled, capped = outlen.Learner(general), outlen.Learner(general)
    for _ in range(100):
        cancelled.learn("Write a long story", 3, cut_off=True)
        capped.learn({"prompt": "Write a long story", "max_tokens": 16}, 16)
    assert cancelled.predict("Write a long story") == capped.predict("Write a long story")
    assert cancelled.predict("Write a long story") == general.predict("Write a long story")


def test_answers_that_are_all_cut_off_do_not_run_away(learner):
    for _ in range(1000):
        learner.learn("Explain how vaccines work.", 3000, cut_off=True)
    said = learner.predict("Explain how vaccines work.")
    assert 3000 < said.expected_tokens < 5 * 3000 and said.p90_tokens < 20 * 3000


def test_a_failure_or_a_dictated_length_teaches_nothing(general, learner):
    benchmark = {"prompt": "Why?", "ignore_eos": True, "max_tokens": 900}
    learner.learn("Why?", None)
    learner.learn(Trace(prompt="Why?", status="error", extra={"a": []}), 0)
    learner.learn(benchmark, 900)
    learner.learn({"prompt": "Why?", "n": 3}, 900)
    assert learner.answers == 0
    play(learner, traffic(60))
    assert learner.predict(benchmark) == general.predict(benchmark)
    assert learner.predict({"prompt": "Handle ticket 1 of the type blorp", "min_tokens": 700}).expected_tokens >= 700


@pytest.mark.parametrize("tokens", [-1, math.nan, math.inf, "12", True])
def test_a_wrong_count_is_refused(learner, tokens):
    with pytest.raises(UsageError, match="output_tokens must be"):
        learner.learn("Why?", tokens)


def test_wrong_arguments_are_refused(learner):
    with pytest.raises(UsageError, match="Load one first"):
        outlen.Learner("general")
    with pytest.raises(UsageError, match="max_tokens must be"):
        learner.predict("Why?", max_tokens="many")


def test_one_clients_wild_answers_do_not_spoil_the_others_order(learner):
    rng, said, lengths = random.Random(0), [], []
    for (body, tokens), (other, _) in zip(traffic(300), traffic(300, 1), strict=True):
        learner.learn(other, rng.choice([0, 10**6]), client="odd")
        said += play(learner, [(body, tokens)], client="honest")[0]
        lengths.append(tokens)
    assert tau(said[100:], lengths[100:]) > 0.6


def test_what_no_longer_holds_is_soon_not_trusted(tmp_path):
    model = outlen.load(toy_version(tmp_path / "toy", slope=1))
    learner, rng = outlen.Learner(model), random.Random(0)
    play(learner, traffic(1000))
    bodies = [body["prompt"] + " " * rng.randrange(900) for body, _ in traffic(200, 1)]
    said, lengths = play(learner, ((body, round(len(body) * rng.lognormvariate(0, 0.3))) for body in bodies))
    assert tau(said[100:], lengths[100:]) > tau(model.predict_many(bodies[100:]), lengths[100:]) - 0.05


def test_a_change_of_model_brings_no_dip_and_a_better_model_is_used(tmp_path):
    def sized(count, seed):
        rng = random.Random(seed)
        for body, tokens in traffic(count, seed):
            yield body | {"prompt": body["prompt"].ljust(size := rng.randrange(50, 60))}, tokens * size / 55

    with outlen.follow(toy_version(tmp_path / "old", slope=0, offset=3000), interval=None) as follower:
        learner = outlen.Learner(follower)
        play(learner, sized(300, 0))
        follower.model = outlen.load(toy_version(tmp_path / "new", slope=8))
        said, lengths = play(learner, sized(50, 1))
    assert learner.model is follower.model and tau(said, lengths) > 0.6
    assert means(said).sum() / lengths.sum() == pytest.approx(1, abs=0.25)
    assert learner.scale() == pytest.approx(lengths.mean() / 440, rel=0.3)


def test_after_a_change_of_model_the_old_one_no_longer_counts(tmp_path, monkeypatch):
    def padded(count, seed):
        rng = random.Random(seed)
        for body, tokens in traffic(count, seed):
            yield body | {"prompt": body["prompt"].ljust(rng.randrange(50, 900))}, tokens

    new, runs = outlen.load(toy_version(tmp_path / "new", slope=0, offset=400)), []
    for name, slope, offset in (("rising", 3, 0), ("falling", -1, 1000)):
        with outlen.follow(toy_version(tmp_path / name, slope=slope, offset=offset), interval=None) as follower:
            learner = outlen.Learner(follower)
            play(learner, padded(200, 0))
            monkeypatch.setattr(follower.model, "predict", None)
            follower.model = new
            runs.append(means(play(learner, padded(30, 1))[0]))
    assert runs[0] == pytest.approx(runs[1], rel=0.25)


def test_the_sum_holds_when_a_few_answers_are_very_long(learner):
    answers = [
        (body, tokens * (60 if at % 50 == 49 else 1)) for at, (body, tokens) in enumerate(traffic(1500, 0, FLAT))
    ]
    said, lengths = play(learner, answers)
    assert means(said)[500:].sum() / lengths[500:].sum() == pytest.approx(1, abs=0.15)


def test_one_clients_endless_answers_leave_a_new_clients_level_alone(learner):
    play(learner, traffic(200, 0, FLAT), client="honest")
    before = learner.predict("Handle ticket 1 of the type quux please", client="new").expected_tokens
    for answer in traffic(150, 1, FLAT):
        learner.learn(answer[0], 30_000, client="odd")
        play(learner, [answer], client="honest")
    assert learner.predict("Handle ticket 1 of the type quux please", client="new").expected_tokens < 1.5 * before


@pytest.mark.parametrize("lengths", [(1, 100_000), (100_000,), (*[300] * 19, 100_000), (1,)])
def test_a_burst_of_one_clients_odd_answers_leaves_anothers_lengths_alone(learner, lengths):
    play(learner, traffic(380), client="honest")
    rng, scale = random.Random(0), learner.scale()
    play(learner, ((body, rng.choice(lengths)) for body, _ in traffic(300, 1)), client="odd")
    if len(lengths) == 2:
        assert learner.scale() < 3 * scale
    said, actual = play(learner, traffic(100, 2), client="honest")
    # Answers that are always endless look like a true change in what these words mean.
    assert 0.7 < means(said).sum() / actual.sum() < (2 if lengths == (100_000,) else 1.35)
    assert tau(said, actual) > 0.4


def test_the_sum_holds_when_all_answers_are_wild(learner):
    rng = random.Random(0)
    said, lengths = play(learner, ((body, rng.choice([10, 2000])) for body, _ in traffic(700)))
    assert means(said)[200:].sum() / lengths[200:].sum() == pytest.approx(1, abs=0.2)


def test_the_scale_is_each_llms_own_and_shows_nothing_of_the_text(general, learner):
    for llm, factor in [("tiny:latest", 0.25), ("big", 3)] * 60:
        learner.learn("Why?", factor * general.predict("Why?").expected_tokens, llm=llm)
    assert (learner.scale("tiny"), learner.scale("big")) == pytest.approx((0.25, 3), rel=0.1)


def test_threads_share_one(learner):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda seed: play(learner, traffic(150, seed)), range(4)))
    assert learner.answers == 600 and tau(*play(learner, traffic(100, 9))) > 0.6


def reachable_texts(value):
    seen, pending = set(), [value]
    while pending:
        one = pending.pop()
        if id(one) not in seen and not isinstance(one, type | outlen.Model):
            seen.add(id(one))
            pending += gc.get_referents(one)
            if isinstance(one, str | bytes):
                yield one if isinstance(one, bytes) else one.encode()


def test_it_holds_no_text_and_little_memory_whatever_is_sent(general):
    pytest.importorskip("outlen.model.adapting._kernel")  # too slow without
    rng = random.Random(0)
    text = "secret " + "".join(chr(rng.randrange(0x4E00, 0x9000)) for _ in range(600))
    call = {"id": "1", "type": "function", "function": {"name": "secret", "arguments": f'{{"a": "{text}"}}'}}
    turns = [{"role": "user", "content": text}, {"role": "assistant", "content": text, "tool_calls": [call]}]
    turns.append({"role": "tool", "tool_call_id": "1", "content": text})
    request = parse({"messages": turns})
    shape = shape_of(request)
    tracemalloc.start()
    learner = outlen.Learner(general)
    for at in range(3200):
        named = replace(shape, model=f"secret{at}", system=f"secret {at}")
        learner.keep(at, encoded := learner.encode(named, request.turns, client=f"secret{at}"))
        learner.learn_encoded(encoded, at, False)
    learner.predict({"messages": turns}, client="secret")
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert 30 * 2**20 < held < 50 * 2**20
    assert not any(b"secret" in one for one in reachable_texts(learner))


def test_it_works_without_the_compiled_code():
    script = """
import sys
sys.modules["outlen.model.adapting._kernel"] = None
import outlen
learner = outlen.Learner(outlen.load("bundled/general"))
for _ in range(200):
    learner.learn("Why?", 2000)
print(learner.predict("Why?").expected_tokens)
"""
    assert float(subprocess.check_output([sys.executable, "-c", script])) == pytest.approx(2000, rel=0.1)
