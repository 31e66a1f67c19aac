"""The linear part of a score, with the out-of-fold values that everything later is stacked on."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from outlen.graph.reader import VIEWS, Words
from outlen.training.arrays import Floats
from outlen.training.examples import Examples
from outlen.training.ridge import solve
from outlen.training.terms import Terms

STRENGTHS = (0.15, 0.6, 1.8)
"""How far word weights may stray from zero. Cross-validation picks one."""
_SHAPE_VARIANCE, _TELLING_VARIANCE, _FREE = 0.006, 0.05, 10.0
_TRUST, _TRUST_VARIANCE = 0.9, 0.02  # the prior on the share of a base's score that carries over


@dataclass(frozen=True)
class Inputs:
    """What one variant knows about each example."""

    shape: Floats  # [examples, columns], on a log scale
    length: int  # the column of the prompt's size
    terms: Terms | None = None
    telling: Sequence[int] = ()  # other columns that are known to matter a lot


@dataclass(frozen=True)
class Linear:
    words: Words | None
    coefficients: Floats  # on the shape columns
    trust: float  # on the base's score
    strength: float
    # Out of fold, and without the base's part:
    views: Floats  # [examples, views], with no columns for lexical19
    score: Floats
    trusts: Floats


def fit_linear(
    inputs: Inputs,
    examples: Examples,
    target: Floats,
    *,
    base: Floats | None = None,
    nuisance: Floats | None = None,
    strengths: Sequence[float] = STRENGTHS,
) -> Linear:
    """Fit `target`, on top of the `base` score if there is one.

    `nuisance` columns may explain part of the target, but are left out of the result.
    """
    strengths = strengths if inputs.terms else strengths[:1]
    dense, variance, spread = _dense(inputs, base, nuisance)
    start = np.zeros(len(target)) if base is None else base
    rest = target - _TRUST * start
    rest -= np.average(rest, weights=examples.weight)
    masks = np.column_stack([*(fit for fit, _ in examples.splits()), np.ones(len(target))])
    weights = np.tile(masks * examples.weight[:, None], len(strengths))
    words, others = solve(inputs.terms, dense, variance, rest, weights, np.repeat(strengths, masks.shape[1]))
    columns = inputs.shape.shape[1]
    # The columns were centred, so a fold's own trust must not shift its scores as a whole.
    trusts = _TRUST + others[columns + 1] / spread[-1] if base is not None else np.zeros(weights.shape[1])

    def result(first: int, strength: float) -> Linear:
        fit, final = first + examples.fold, first + examples.fold_count
        views = np.zeros((len(target), len(VIEWS) if inputs.terms else 0))
        if inputs.terms:
            for fold, (_, held) in enumerate(examples.splits()):
                views[held] = inputs.terms.view_scores(held, words[:, first + fold])
        score = views.sum(axis=1) + (dense[:, : columns + 1] * others[: columns + 1, fit].T).sum(axis=1)
        coefficients = others[:columns, final] / spread[:columns]
        # On the final model's footing: it has no intercept, and its columns are not centred.
        score += inputs.shape.mean(axis=0) @ coefficients - others[columns, final]
        score += (trusts[final] - trusts[fit]) * start.mean()
        found = inputs.terms.words(words[:, final]) if inputs.terms else None
        return Linear(found, coefficients, float(trusts[final]), strength, views, score, trusts[fit])

    fits = [result(at * masks.shape[1], strength) for at, strength in enumerate(strengths)]
    return max(fits, key=lambda fit: examples.tau(fit.score + fit.trusts * start, target))


def _dense(inputs: Inputs, base: Floats | None, nuisance: Floats | None) -> tuple[Floats, Floats, Floats]:
    """The standardised columns (shape, a constant, the base's score, nuisance), their priors, and the divisors."""
    spread = np.maximum(inputs.shape.std(axis=0), 0.15)  # a floor, or a nearly constant column would be blown up
    columns = [(inputs.shape - inputs.shape.mean(axis=0)) / spread, np.ones(len(inputs.shape))]
    variance = [*np.full(len(spread), _SHAPE_VARIANCE), _FREE]
    for column in (inputs.length, *inputs.telling):
        variance[column] = _TELLING_VARIANCE
    if base is not None:
        spread = np.append(spread, max(float(base.std()), 0.02))
        columns.append((base - base.mean()) / spread[-1])
        variance.append(_TRUST_VARIANCE)
    if nuisance is not None:
        columns.append(nuisance - nuisance.mean(axis=0))
        variance += [_FREE] * nuisance.shape[1]
    return np.column_stack(columns), np.array(variance), spread
