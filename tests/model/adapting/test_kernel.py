import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outlen.model.adapting import correction, words
from outlen.model.adapting.correction import Features, log_length
from outlen.model.adapting.ridge import MAX_ENTRIES, MAX_EXAMPLES

kernel = pytest.importorskip("outlen.model.adapting._kernel")

BORDERS = "@AZ[`az{/09: \t\r\n\0\xbf\xc0\u0dff\u0e00\u1dff\u1e00\u1fff\u2000\ud800\U0001f600"
pieces = st.text(st.sampled_from(BORDERS) | st.characters(), max_size=12)
texts = st.lists(st.tuples(pieces, st.integers(1, 60)), max_size=6).map(lambda parts: "".join(a * n for a, n in parts))
variances = st.floats(0, 2)


@given(st.lists(st.tuples(st.integers(0, 2**32 - 1), variances, variances, texts), max_size=4))
def test_words_hash_as_they_are_defined(blocks):
    assert kernel.hash_words(blocks) == words.hash_words(blocks)


def features(rng, size=8):
    text = " ".join(rng.choices(["list", "poem", "why", "code", "one", "story", "?"], k=size))
    # The clients all fall in one set, so that they push each other out.
    groups = rng.randrange(1, 4), rng.getrandbits(1) * 0xDEADBEEF + 9, 4096 * rng.choice([1] * 12 + [2, 3, 4, 5, 6])
    predicted = log_length(rng.uniform(1, 900))
    sizes = [rng.random() for _ in range(8)]
    return text, Features(kernel.hash_words([(1, 0.7, 0.2, text)]), sizes, *groups, predicted, 0.6)


def assert_same_through(requests, rng):
    both = kernel.Correction(), correction.Correction()
    for at, (text, request) in enumerate(requests):
        fast, defined = ((*one.predict(request, (200, 800)), one.scale(request.llm), one.answers()) for one in both)
        assert fast == pytest.approx(defined, rel=1e-3, abs=1e-4), at
        usual = (30 + 200 * text.count("story")) * (1 if at < 120 else 5) * rng.lognormvariate(0, 0.4)
        tokens, cut_off = rng.choice([usual] * 20 + [0, 2**31]), rng.random() < 0.15
        for one in both:
            one.learn(request, tokens, cut_off)
            if at in (80, 150):
                one.change_model()


@pytest.mark.parametrize("seed", range(4))
def test_it_learns_as_it_is_defined(seed):
    rng = random.Random(seed)
    assert_same_through([features(rng) for _ in range(200)], rng)


def test_both_forget_the_same_examples():
    rng = random.Random(0)
    requests = [features(rng) for _ in range(60)]
    padding = bytes(8 * MAX_ENTRIES)  # entries with the value 0, which push out all that came before
    requests[40] = requests[40][0], requests[40][1]._replace(hashed=padding)
    assert_same_through(requests, rng)


def test_an_example_is_forgotten_once_the_memory_is_full():
    rng, learnt = random.Random(0), kernel.Correction()
    plain = features(rng)[1]._replace(hashed=b"")
    marked = plain._replace(hashed=kernel.hash_words([(1, 1.0, 0.0, "rare")]))

    def lead_after(answers):
        for at in range(answers):
            other = plain._replace(hashed=kernel.hash_words([(1, 1.0, 0.0, "ab"[at % 2])]))
            learnt.learn(other, (100, 400)[at % 2], False)
        return learnt.predict(marked, (200, 800))[0] / learnt.predict(plain, (200, 800))[0]

    for _ in range(5):
        learnt.learn(marked, 3000, False)
    assert lead_after(MAX_EXAMPLES - 5) > 2
    assert lead_after(5) == pytest.approx(1, abs=1e-3)
