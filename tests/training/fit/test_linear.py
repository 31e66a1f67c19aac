"""The ridge regression: its solver, and the offsets of sources."""

import random

import numpy as np
import pytest
from scipy import sparse

from outlen.traces.record import Trace
from outlen.training.data.examples import arrange
from outlen.training.fit import choice
from outlen.training.fit.linear import _ridge
from outlen.training.fit.variants import TEXT, Corpus
from outlen.training.settings import TrainOptions


@pytest.mark.parametrize("terms", [0, 300])
def test_the_solver_finds_the_exact_solution(terms):
    rng = np.random.default_rng(0)
    words = (rng.random((200, terms)) < 0.03).astype(np.float32)
    columns = (rng.normal(size=(200, 1)) + 0.1 * rng.normal(size=(200, 20))).astype(np.float32)  # nearly one column
    target, whole = rng.normal(size=200).astype(np.float32), np.hstack([words, columns]).astype(float)
    exact = np.linalg.solve(whole.T @ whole + 2 * np.eye(terms + 20), whole.T @ target)
    assert np.concatenate(_ridge(sparse.csr_array(words), columns, target, 2)) == pytest.approx(exact, abs=0.02)


def test_a_sources_usual_length_is_not_all_credited_to_its_words(monkeypatch):
    rng, levels = random.Random(0), {"alpha": 0.2, "bravo": 0.8, "delta": 0.5}
    traces = [
        Trace(prompt=f"{rng.choice([name, 'plain'])} {number}", output_tokens=100, source=name)
        for number, name in enumerate(list(levels) * 200)
    ]
    examples = arrange(traces, np.arange(600), np.ones(600, bool), TrainOptions(leave_sources_out=True))
    inputs = TEXT.inputs(Corpus(examples.requests, examples.family))
    target = np.array([levels[trace.source] for trace in traces])

    def gap():
        ranker = choice.CrossValidation(TEXT, inputs, examples, target, None, 0, [0.6]).starts["scratch"].ranker
        alpha, bravo = ranker.score(ranker.features([Trace(prompt="alpha 1"), Trace(prompt="bravo 1")]))
        return bravo - alpha

    with_offsets = gap()
    monkeypatch.setattr(choice, "_source_offsets", lambda _: None)
    assert 0 < with_offsets < 0.9 * gap()
