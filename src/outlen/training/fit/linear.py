"""The linear part of a score, with the out-of-fold values that everything later is stacked on."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.optimize import lsq_linear
from scipy.sparse.linalg import LinearOperator, cg
from threadpoolctl import ThreadpoolController  # type: ignore[import-untyped]

from outlen.evaluation.metrics import Flags, Floats, Ints
from outlen.model.graph.reader import Words
from outlen.training.data.examples import Examples
from outlen.training.fit.terms import Terms

USUAL_STRENGTH = 0.6
STRENGTHS = (0.15, USUAL_STRENGTH, 1.8)
"""How far word weights may stray from zero. Cross-validation picks one."""
# Prior variances of the weights on standardised columns, as shares of the noise's variance.
_SHAPE_VARIANCE, _WIDE_VARIANCE, _FREE = 0.006, 0.05, 10.0
_TRUST, _TRUST_VARIANCE = 0.8, 0.1  # the prior on the share of a base's score that carries over
# A factor on the shape columns' variances beside a base, which has weighed them already. A looser correction scores
# no better on like traffic, and worse once the traffic drifts.
_CORRECTION = 0.25
_LEAST_SPREAD = 0.15  # or standardising would blow up a nearly constant column
_TOLERANCE = 5e-3  # of the solver; a tighter one changes no tau
_MOST_STEPS = 200
# A cap on a column's sum of squares, which tightens its prior. The cap grows with the examples, or words would take
# over what counts and cues explain, and those alone carry over to new wordings.
_MOST_ENERGY, _ENERGY_EACH = (100, 2000), 0.05
_MOST_ENTRIES = 60_000_000  # in the matrix of one fit, at 8 bytes each; beyond that it is fitted on a sample
_THREADS = ThreadpoolController()


@dataclass(frozen=True)
class WordInput:
    """One text of a request whose words get weights."""

    name: str  # of the graph's input
    terms: Terms
    gate: Floats  # each example's factor on its word scores
    prior: float  # a factor on the prior variance of the weights


@dataclass(frozen=True)
class Inputs:
    """What one variant knows about each example. Its features are the word scores, and then `shape`."""

    shape: Floats  # [examples, columns], on a log scale
    length: int  # the column of the prompt's size
    words: Sequence[WordInput] = ()
    wide_prior: Sequence[int] = ()  # other columns that are known to matter a lot
    rising: Sequence[int] = ()  # columns whose weights may not be negative
    summed: int = 0  # if not 0, the sum of this many of the first word scores is a feature too, for the trees

    @property
    def views(self) -> int:
        return sum(one.terms.views for one in self.words)

    def features(self, views: Floats) -> Floats:
        total = [views[:, : self.summed].sum(axis=1)] if self.summed else []
        return np.column_stack([views, *total, self.shape]).astype(np.float32)

    def weights(self, coefficients: Floats) -> Floats:
        """The weights on all features, given those on `shape`."""
        on_total = [0.0] if self.summed else []
        return np.concatenate([np.ones(self.views), on_total, coefficients])


@dataclass(frozen=True)
class Nuisance:
    """Columns that may explain part of the target, but are left out of the result."""

    columns: sparse.csr_array
    variance: float = _FREE  # the prior on their weights


@dataclass(frozen=True)
class Linear:
    """A fitted linear part: its weights, and its out-of-fold values for each example."""

    words: dict[str, Words]
    coefficients: Floats  # on the shape columns
    trust: float  # the weight on the base's score
    strength: float
    # Out of fold, and without the base's part:
    views: Floats  # [examples, word scores]
    score: Floats
    fold_trust: Floats  # for each example, the trust of the fit that left its fold out
    shifts: Floats  # [folds, examples]: how the whole score moves when that fold, too, is not fitted on


@dataclass(frozen=True)
class _Weights:
    words: list[Floats]  # for each WordInput
    dense: Floats  # on the standardised shape columns, the constant and the base's score


@dataclass(frozen=True)
class _Design:
    """A regression's matrix. Ridge has one penalty, so each column is multiplied by its prior's standard deviation."""

    terms: sparse.csr_array  # each text's terms, and then the nuisance columns
    columns: Floats  # each text's word-vector directions, and then the dense columns
    term_ends: Ints  # where each text's part of those two ends
    column_ends: Ints
    deviations: Floats  # the factor on each dense column


@dataclass(frozen=True)
class _OutOfFold:
    """What each example gets from a fit that left its fold out."""

    views: Floats
    score: Floats  # without the base's part
    trust: Floats


def fit_linear(
    inputs: Inputs,
    examples: Examples,
    target: Floats,
    *,
    base: Floats | None = None,
    base_weights: Floats | None = None,
    nuisance: Nuisance | None = None,
    strengths: Sequence[float] = STRENGTHS,
    nested: bool = False,
) -> Linear:
    """Fit `target` by ridge regression, on top of the `base` score if there is one.

    `base_weights` are the base's on the shape columns: a rising column's correction may undo its weight, but no more.
    Without `nested`, the shifts are 0.
    """
    if not inputs.words:
        strengths = [USUAL_STRENGTH]
    regression = _Regression(inputs, examples, target, base, base_weights, nuisance)
    strength, out_of_fold = _choose_strength(regression, strengths)
    shifts: Floats = np.zeros((examples.fold_count, len(target)))
    if nested and examples.fold_count > 2:
        shifts = _nested_shifts(regression, strength, out_of_fold)
    return _fit_on_all(regression, strength, out_of_fold, shifts)


class _Regression:
    """One ridge problem, which can be solved on any part of the examples."""

    def __init__(
        self,
        inputs: Inputs,
        examples: Examples,
        target: Floats,
        base: Floats | None,
        base_weights: Floats | None,
        nuisance: Nuisance | None,
    ) -> None:
        self.inputs = inputs
        self.examples = examples
        self.target = target
        self.nuisance = nuisance or Nuisance(sparse.csr_array((len(target), 0)))
        self.has_base = base is not None
        self.base_score = np.zeros(len(target)) if base is None else base
        self.base_weights = np.zeros(inputs.shape.shape[1]) if base_weights is None else base_weights
        self.dense, self.variance, self.spread = _dense(inputs, base)
        self.residual = target - _TRUST * self.base_score
        self.residual -= np.average(self.residual, weights=examples.weight)

    def solve(self, rows: Flags, strengths: Sequence[float]) -> list[_Weights]:
        """The weights that fit these examples, for each strength."""
        weight = self.examples.weight * rows
        fitted = _sample(self.inputs, self.dense.shape[1], weight)
        design = self._design(fitted, weight[fitted])
        target = (self.residual[fitted] * np.sqrt(weight[fitted])).astype(np.float32)
        found = []
        # BLAS adds in another order with more threads, and training must be repeatable.
        with _THREADS.limit(limits=1):
            for strength in strengths:
                on_terms, on_columns = _ridge(design.terms, design.columns, target, 1 / strength)
                *directions, dense = np.split(on_columns, design.column_ends)
                if self.inputs.rising:
                    errors = (target - design.terms @ on_terms - design.columns @ on_columns) * np.sqrt(weight[fitted])
                    dense = self._bounded(dense, design.deviations, fitted, weight[fitted], errors, strength)
                parts = zip(self.inputs.words, np.split(on_terms, design.term_ends), directions, strict=False)
                words = [np.concatenate(weights) * one.prior**0.5 for one, *weights in parts]
                found.append(_Weights(words, dense * design.deviations))
        return found

    def _bounded(
        self, dense: Floats, deviations: Floats, rows: Ints, weight: Floats, errors: Floats, strength: float
    ) -> Floats:
        """The dense weights, fitted again beside the same word weights so that no rising column lowers the score.

        `errors` are those of the whole fit, times `weight`. The base's trust stays, unless it is negative.
        """
        dense, rising, free = dense.astype(float), list(self.inputs.rising), len(dense) - self.has_base
        step, trust = np.zeros(len(dense)), self.trust(_Weights([], dense * deviations))
        if trust < 0:
            step[-1], trust = -trust * self.spread[-1] / deviations[-1], 0.0
        least = np.full(free, -np.inf)
        least[rising] = -trust * (self.base_weights * self.spread[: free - 1])[rising] / deviations[rising]
        if (dense[:free] >= least).all() and not step.any():
            return dense
        columns = self.dense[rows] * deviations
        gram = columns.T @ (columns * weight[:, None]) + np.eye(len(dense)) / strength
        slope = columns.T @ errors - dense / strength - gram @ step
        root = np.linalg.cholesky(gram[:free, :free])
        bounds = (least - dense[:free], np.inf)
        step[:free] = lsq_linear(root.T, np.linalg.solve(root, slope[:free]), bounds, method="bvls").x
        return np.asarray(dense + step)

    def _design(self, rows: Ints, weight: Floats) -> _Design:
        """The weighted matrix of these examples."""
        root = np.sqrt(weight)
        energy = np.einsum("r,rc->c", weight, self.dense[rows] ** 2)
        most = np.clip(_ENERGY_EACH * weight.sum(), *_MOST_ENERGY)
        deviations = np.sqrt(np.minimum(self.variance / USUAL_STRENGTH, most / (energy + 1e-9)))
        terms, columns = [], []
        for one in self.inputs.words:
            texts, factors = one.terms.of_example[rows], (root * one.gate[rows] * one.prior**0.5).astype(np.float32)
            terms.append(_scale_rows(one.terms.matrix[texts], factors))
            columns.append(one.terms.directions[texts] * factors[:, None])
        term_ends, column_ends = (np.cumsum([part.shape[1] for part in parts], dtype=int) for parts in (terms, columns))
        columns.append((self.dense[rows] * deviations * root[:, None]).astype(np.float32))
        nuisance = self.nuisance.columns[rows]
        free = np.minimum(self.nuisance.variance, most / (nuisance.power(2).T @ weight + 1e-9))
        terms.append(_scale_rows((nuisance @ sparse.diags_array(free**0.5)).astype(np.float32), root))
        return _Design(sparse.hstack(terms, format="csr"), np.hstack(columns), term_ends, column_ends, deviations)

    def trust(self, weights: _Weights) -> float:
        """The weight on the base's score."""
        if not self.has_base:
            return 0.0
        return _TRUST + float(weights.dense[-1] / self.spread[-1])

    def predict(self, weights: _Weights, rows: Flags) -> tuple[Floats, Floats]:
        """These examples' word scores, and their score without the base's part."""
        tables = zip(self.inputs.words, weights.words, strict=True)
        found = [one.terms.view_scores(rows, w) * one.gate[rows, None] for one, w in tables]
        views = np.hstack([np.zeros((rows.sum(), 0)), *found])
        columns = self.inputs.shape.shape[1] + 1  # with the constant
        score = views.sum(axis=1) + np.einsum("rc,c->r", self.dense[rows, :columns], weights.dense[:columns])
        # The base's column was centred, so a fold's own trust must not shift its scores as a whole.
        return views, score - self.trust(weights) * self.base_score.mean()


def _ridge(terms: sparse.csr_array, columns: Floats, target: Floats, penalty: float) -> tuple[Floats, Floats]:
    """The weights of a ridge regression on many sparse `terms` and a few hundred dense `columns`.

    The columns overlap so much that an iterative solver would spend most of its steps on them. So they are solved
    exactly, and conjugate gradients fit the terms to what the columns leave.
    """
    inverse = np.linalg.inv(columns.T @ columns + penalty * np.eye(columns.shape[1]))

    def on_columns(values: Floats) -> Floats:
        return np.asarray(inverse @ (values @ columns), np.float32)

    def gradient(values: Floats) -> Floats:
        return np.asarray(terms.T @ (values - columns @ on_columns(values)))

    size = terms.shape[1]
    normal = LinearOperator((size, size), lambda step: gradient(terms @ step) + penalty * step, dtype=np.float32)
    diagonal = (penalty + np.bincount(terms.indices, terms.data**2, size)).astype(np.float32)
    on_terms, _ = cg(normal, gradient(target), rtol=_TOLERANCE, maxiter=_MOST_STEPS, M=sparse.diags_array(1 / diagonal))
    return on_terms, on_columns(target - terms @ on_terms)


def _choose_strength(regression: _Regression, strengths: Sequence[float]) -> tuple[float, _OutOfFold]:
    """Cross-validate each strength. Returns the best, and its out-of-fold values."""
    examples, count = regression.examples, len(regression.target)
    tried = {
        strength: _OutOfFold(np.zeros((count, regression.inputs.views)), np.zeros(count), np.zeros(count))
        for strength in strengths
    }
    for fit_on, held in examples.splits():
        for strength, weights in zip(strengths, regression.solve(fit_on, strengths), strict=True):
            values = tried[strength]
            values.views[held], values.score[held] = regression.predict(weights, held)
            values.trust[held] = regression.trust(weights)

    def merit(strength: float) -> float:
        values = tried[strength]
        tau = examples.tau(values.score + values.trust * regression.base_score, regression.target)
        if regression.has_base:  # stay near the base unless straying clearly pays
            tau -= examples.margin * np.log(strength)
        return tau

    best = max(strengths, key=merit)
    return best, tried[best]


def _nested_shifts(regression: _Regression, strength: float, out_of_fold: _OutOfFold) -> Floats:
    """`Linear.shifts`, from a fit that leaves out each pair of folds."""
    examples = regression.examples
    shifts = np.zeros((examples.fold_count, len(regression.target)))
    for pair in itertools.combinations(range(examples.fold_count), 2):
        (weights,) = regression.solve(~np.isin(examples.fold, pair), [strength])
        for unseen, fold in itertools.permutations(pair):
            rows = examples.fold == fold
            _, score = regression.predict(weights, rows)
            more_trust = regression.trust(weights) - out_of_fold.trust[rows]
            shifts[unseen, rows] = score - out_of_fold.score[rows] + more_trust * regression.base_score[rows]
    return shifts


def _fit_on_all(regression: _Regression, strength: float, out_of_fold: _OutOfFold, shifts: Floats) -> Linear:
    """Fit the final weights, for columns that are not standardised."""
    inputs, columns = regression.inputs, regression.inputs.shape.shape[1]
    (final,) = regression.solve(np.ones(len(regression.target), bool), [strength])
    coefficients = final.dense[:columns] / regression.spread[:columns]
    trust = regression.trust(final)
    # The final model has no intercept and its columns are not centred, so the out-of-fold scores move to match it.
    score = out_of_fold.score + (inputs.shape.mean(axis=0, dtype=float) @ coefficients - final.dense[columns])
    score += trust * regression.base_score.mean()
    words = {one.name: one.terms.words(w) for one, w in zip(inputs.words, final.words, strict=True)}
    return Linear(words, coefficients, trust, strength, out_of_fold.views, score, out_of_fold.trust, shifts)


def _dense(inputs: Inputs, base: Floats | None) -> tuple[Floats, Floats, Floats]:
    """The standardised columns (shape, a constant, the base's score), their prior variances, and the divisors."""
    shape = inputs.shape.astype(float)
    spread = np.maximum(shape.std(axis=0), _LEAST_SPREAD)
    columns = [(shape - shape.mean(axis=0)) / spread * (np.ptp(shape, axis=0) > 0), np.ones(len(shape))]
    variance = np.append(np.full(len(spread), _SHAPE_VARIANCE), _FREE)
    variance[list(inputs.wide_prior)] = _WIDE_VARIANCE
    if base is not None:
        variance[:-1] *= _CORRECTION
        spread = np.append(spread, max(float(base.std()), 0.02))
        columns.append((base - base.mean()) / spread[-1])
        variance = np.append(variance, _TRUST_VARIANCE)
    variance[inputs.length] = _WIDE_VARIANCE
    return np.column_stack(columns).astype(np.float32), variance, spread


def _sample(inputs: Inputs, dense_columns: int, weight: Floats) -> Ints:
    """The examples that have a weight, or a random part of them if their matrix would be too large."""
    entries = dense_columns + sum(one.terms.entries * (one.gate > 0) for one in inputs.words)
    share = _MOST_ENTRIES / max(float(np.sum(entries * (weight > 0))), 1)
    return np.flatnonzero((weight > 0) & (np.random.default_rng(0).random(len(weight)) < share))


def _scale_rows(matrix: sparse.csr_array, factors: Floats) -> sparse.csr_array:
    """Multiply each row by its factor, in place, since the matrix may take gigabytes."""
    matrix.data *= np.repeat(factors.astype(np.float32), np.diff(matrix.indptr))
    matrix.eliminate_zeros()
    return matrix
