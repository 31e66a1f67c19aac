import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from outlen.model.graph.reader import FEATURE_NAMES, NO_WORDS, VIEWS
from outlen.model.graph.tokens import term_keys
from outlen.training.fit.terms import read_terms
from outlen.training.fit.variants import TEXT
from support.training import traffic


def text_features(words, prompts):
    return TEXT.features({"utf8": words}, prompts)


def counts(prompt):
    return dict(zip(FEATURE_NAMES, np.sinh(text_features(NO_WORDS, [prompt])[0]), strict=True))


@pytest.mark.parametrize(
    ("one", "other"),
    [("Hello", "hELLO "), ("РУССКИЙ", "русский"), ("Été", "été"), ("用python", "用 Python")],
)
def test_case_and_spacing_are_ignored(one, other):
    assert len(set(term_keys([one, other]).values())) == 1


def test_different_terms_get_different_keys():
    words = {word for row in traffic(300) for word in row["prompt"].split()} | {"form", "from", "кто", "кот", "ток"}
    words |= {"a b", "b a", "12", "21", *map(chr, range(0x4E00, 0x6E00)), *map(chr, range(0xAC00, 0xB400))}
    assert len(set(term_keys(words).values())) == len(words)


def test_the_keys_of_this_reader_never_change():
    # A published model can be a base only while they hold. To change them, add a READER and keep reading this one.
    assert term_keys(["hello", "напиши", "用python"]) == {
        "hello": 1390333635,
        "напиши": 4813786882,
        "用python": 47197342743,
    }


@pytest.mark.parametrize(
    ("prompt", "length", "items"),
    [
        ("Explain tides in 50 words", 65, 0),
        ("A 500-word essay, please", 650, 0),
        ("List 20 great ideas in two sentences", 50, 20),
        ("Schreibe 100 Wörter", 130, 0),
        ("Напишите 3 абзаца", 270, 0),
        ("写一篇800字的文章", 640, 0),
        ("Sum it up within 141 words", 183.3, 0),
        ("A 3,000-word essay", 3900, 0),
        ("Schreibe 2.500 Wörter", 3250, 0),
        ("A 2k-word story", 2600, 0),
        ("A two hundred-word note", 260, 0),
        ("For part 3, 500 words", 650, 0),
        ("A 1775-word essay", 2307.5, 0),
        ("Write 11,234 words", 14604.2, 0),
        ("Un essai de 2 500 mots", 3250, 0),
        ("A 3 thousand-word essay", 3900, 0),
        ("Write 2.5 pages", 1000, 0),
        ("An essay (word count: 3000).", 3900, 0),
        ("137 baby names", 0, 137),
        ("In 1950, the words changed", 0, 0),
        ("In other words, it was 1950", 0, 0),
        ("A book of 300 pages.\n\nQuestion: who wrote it, and when?", 0, 0),
        ("I have 500 rows in Excel", 0, 0),
        ("My script has 2000 lines", 0, 0),
        ("Here is my 2000-word essay", 0, 0),
        ("I have a 2,000-word essay", 0, 0),
        ("There are twelve chapters", 0, 0),
        ("Summarise this 3000 word essay in one sentence", 25, 0),
        ("Summarise this in 50 words", 65, 0),
        ("It must have 500 words", 650, 0),
        ("It should be 500 words", 650, 0),
        ("A story that has 500 words", 650, 0),
        ("A story that has about 500 words", 650, 0),
        ("Could I have 500 words on owls?", 650, 0),
        ("The word count is 3000", 3900, 0),
        ("What are five ways to save?", 0, 5),
        ("Can I get ideas?", 0, 0),
    ],
)
def test_stated_sizes_are_read(prompt, length, items):
    found = counts(prompt)
    assert (found["stated length"], found["stated items"]) == pytest.approx((length, items), rel=1e-4)


@given(st.binary(max_size=1500) | st.sampled_from([b"", b"\xfe" * 2000, b"\xff", b"a." * 3000, b"\n" * 5000]))
def test_any_bytes_give_finite_features(data):
    assert np.isfinite(text_features(NO_WORDS, [data])).all()


def test_training_sees_the_scores_that_the_graph_computes():
    prompts = [row["prompt"] for row in traffic(60)] + ["", "zib\n\nQuestion: explain zob barana kolipi", "zub " * 900]
    terms = read_terms(prompts, np.arange(len(prompts)))
    weights = np.random.default_rng(0).choice([-1.0, 1.0], terms.matrix.shape[1]).astype(np.float32)
    in_graph = text_features(terms.words(weights), prompts)
    assert in_graph[:, len(VIEWS) :] == pytest.approx(terms.shape[terms.of_example])
    assert in_graph[:, : len(VIEWS)] == pytest.approx(
        terms.view_scores(np.ones(len(prompts), bool), weights), abs=0.1, rel=0.03
    )


def test_a_term_needs_three_unrelated_prompts_behind_it():
    terms = read_terms(["twice thrice", "twice twice, thrice", "thrice!", "twice more"], np.array([0, 1, 2, 0]))
    assert [key in terms.keys for key in term_keys(["twice", "thrice"]).values()] == [False, True]
