"""The score that orders requests: a linear part plus trees. Every other output is calibrated from it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from outlen import features as lexical
from outlen.graph.reader import Words
from outlen.training.arrays import Floats
from outlen.training.terms import text_features
from outlen.training.trees import Forest


@dataclass(frozen=True)
class Scorer:
    words: Words | None  # None for lexical19
    linear: Floats  # on the features; for text, the views come first and have weight 1
    trees: Forest | None

    def features(self, prompts: Sequence[str]) -> Floats:
        return text_features(self.words, prompts) if self.words else lexical_features(prompts)

    def linear_score(self, features: Floats) -> Floats:
        return np.asarray(np.einsum("rc,c->r", features, self.linear))

    def score(self, features: Floats) -> Floats:
        return self.linear_score(features) + (self.trees.predict(features)[:, 0] if self.trees else 0)


def lexical_features(prompts: Sequence[str]) -> Floats:
    return np.log1p(lexical.matrix(prompts))


def merged(base: Words, trust: float, correction: Words) -> Words:
    """One table for a base and its correction, so that an adapted model does no more work than the base."""
    keys = np.union1d(base.keys, correction.keys)
    weights = np.zeros((len(keys), base.weights.shape[1]), np.float32)
    weights[np.searchsorted(keys, base.keys)] += trust * base.weights
    weights[np.searchsorted(keys, correction.keys)] += correction.weights
    return Words(keys, weights)
