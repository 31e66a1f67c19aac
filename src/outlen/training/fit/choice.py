"""The ways to build a score from the user's examples, picking one by cross-validation, and describing the winner."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from scipy import sparse
from xgboost import Booster

from outlen.evaluation.comparison import judge_gain
from outlen.evaluation.metrics import Flags, Floats
from outlen.model.graph.reader import Words
from outlen.training.data.examples import Examples
from outlen.training.fit.linear import USUAL_STRENGTH, Inputs, Linear, Nuisance, fit_linear
from outlen.training.fit.trees import Forest, TreeSettings, fit_regressor, margins
from outlen.training.fit.variants import FeatureSet, Ranker, merged
from outlen.zoo.manifest import CurvePoint

_MOST_BASE_TREES = 130  # to keep under new ones. Models that adapt one another would otherwise grow without end.
_CURVE_SHARES = (0.125, 0.25, 0.5)  # of the examples, for the learning curve
# The prior on a source's offset. A wider one orders requests within a source better, but those of mixed sources worse.
_SOURCE_VARIANCE = 0.003
METHODS = ("adapt", "rescale", "scratch", "length")
"""Correct the base, only recalibrate it, fit without it, or order by the prompt's length."""


@dataclass(frozen=True)
class Hyperparameters:
    """What tuning searches."""

    regularisation: float = 1.0  # a factor on the ridge penalty that cross-validation picked
    base_weight: float = 1.0  # the adapted score's share in a blend with the one from scratch
    trees: TreeSettings = field(default_factory=TreeSettings)


@dataclass(frozen=True)
class Candidate:
    """One method's ranker, fitted on all examples, with the out-of-fold values to judge it by."""

    method: str
    ranker: Ranker
    # Out of fold, for every example:
    features: Floats
    score: Floats
    strength: float | None = None
    shifts: Floats | None = None  # see Linear
    base_weight: float | None = None  # if it is a blend


@dataclass(frozen=True)
class Choice:
    """One variant's winner, and each method's cross-validated tau."""

    winner: Candidate
    taus: dict[str, float]
    trees: TreeSettings

    @property
    def tau(self) -> float:
        return self.taus[self.winner.method]


class CrossValidation:
    """One variant's candidates, before any new trees. Without a `base`, only "scratch" and "length" compete."""

    def __init__(
        self,
        feature_set: FeatureSet,
        inputs: Inputs,
        examples: Examples,
        target: Floats,
        base: Ranker | None,
        seed: int,
        strengths: Sequence[float],
    ) -> None:
        self.feature_set, self.inputs, self.examples, self.target = feature_set, inputs, examples, target
        self.seed = seed
        self._refit = functools.cache(self._start_at)
        self.ready = {"length": _length(feature_set, inputs, examples, target)}  # by method; these compete as they are
        self.starts = {"scratch": self._scratch(strengths)}  # and these may be improved by new trees
        if base:
            features = base.features(examples.requests)
            self.ready["rescale"] = Candidate("rescale", base, features, base.score(features))
            self.ready["adapt"], self.starts["adapt"] = self._adapt(strengths)

    def _scratch(self, strengths: Sequence[float]) -> Candidate:
        offsets = _source_offsets(self.examples)
        fit = fit_linear(self.inputs, self.examples, self.target, nuisance=offsets, strengths=strengths, nested=True)
        return self._levelled(_from_linear("scratch", self.feature_set, self.inputs, fit))

    def _adapt(self, strengths: Sequence[float]) -> tuple[Candidate, Candidate]:
        """The corrected base with all its trees, and the start for new trees."""
        rescaled, inputs = self.ready["rescale"], self.inputs
        base, score = rescaled.ranker, rescaled.score
        weights = base.linear[-inputs.shape.shape[1] :]
        fit = fit_linear(
            inputs, self.examples, self.target, base=score, base_weights=weights, strengths=strengths, nested=True
        )
        adapted = _adapted(_from_linear("adapt", self.feature_set, inputs, fit), fit, base, rescaled.features)
        # The base's trees know things, such as stated lengths, that a few hundred examples can't teach again.
        ranker = replace(adapted.ranker, trees=tuple(forest.scaled(fit.trust) for forest in base.trees))
        whole = replace(
            adapted, ranker=ranker, score=adapted.score + fit.fold_trust * base.tree_score(adapted.features)
        )
        keep_trees = self.feature_set.whole_request and sum(forest.count for forest in base.trees) <= _MOST_BASE_TREES
        return whole, self._levelled(whole if keep_trees else adapted)

    def _start_at(self, method: str, strength: float) -> Candidate:
        return self._scratch([strength]) if method == "scratch" else self._adapt([strength])[1]

    def _levelled(self, start: Candidate) -> Candidate:
        return replace(start, score=start.score + self.examples.source_levels(self.target - start.score))

    def tau(self, candidate: Candidate) -> float:
        return self.examples.tau(candidate.score, self.target)

    def sized(self, settings: TreeSettings) -> TreeSettings:
        """A trial's settings, as they apply to this variant."""
        return settings.for_requests() if self.feature_set.whole_request else settings

    def start(self, chosen: Hyperparameters) -> Candidate:
        """The candidate that these hyperparameters give, before any new trees."""

        def regularised(method: str) -> Candidate:
            if chosen.regularisation == 1 or not self.inputs.words:
                return self.starts[method]
            return self._refit(method, (self.starts[method].strength or USUAL_STRENGTH) / chosen.regularisation)

        if "adapt" not in self.starts or chosen.base_weight == 0:
            return regularised("scratch")
        if chosen.base_weight == 1:
            return regularised("adapt")
        return _blend(regularised("adapt"), regularised("scratch"), chosen.base_weight)

    def with_trees(self, start: Candidate, settings: TreeSettings, rows: Flags | None = None) -> Floats:
        """Out-of-fold scores, with trees fitted to what `start` gets wrong. `rows` limits what they are fitted on."""
        score = start.score.copy()
        for fold, (fit, held) in enumerate(self.examples.splits()):
            if rows is not None:
                fit &= rows
            # The other folds' scores were fitted on this one. Trees would learn to undo that, and so seem to do harm.
            nested = start.score if start.shifts is None else start.score + start.shifts[fold]
            score[held] += margins(self._grow(replace(start, score=nested), settings, fit), start.features, held)
        return score

    def _grow(self, start: Candidate, settings: TreeSettings, rows: Flags | slice = slice(None)) -> Booster:
        # Only the order of scores matters, so enlarging the target is the same as shrinking the linear part.
        residual = self.target / settings.linear_share - start.score
        residual -= self.examples.source_levels(self.target - start.score)
        residual -= np.average(residual, weights=self.examples.weight)
        weight = self.examples.tree_weight[rows]
        rising = [name in self.feature_set.rising for name in self.feature_set.names]
        return fit_regressor(start.features[rows], residual[rows], weight, self.sized(settings), self.seed, rising)

    def _add_trees(self, start: Candidate, settings: TreeSettings) -> Ranker:
        trees = Forest.of_booster(self._grow(start, settings), 1)
        return replace(start.ranker, trees=(*start.ranker.trees, trees))

    def pick(self, settings: TreeSettings, rows: Flags | None = None) -> Choice:
        """Choose a method without tuning. `rows` limits what the folds' trees are fitted on."""
        margin = self.examples.margin
        best = {c.method: c for c in sorted([*self.ready.values(), *self.starts.values()], key=self.tau)}
        grown = {}
        for start in self.starts.values():
            candidate = replace(start, score=self.with_trees(start, settings, rows))
            if judge_gain(self.tau(candidate) - self.tau(best[start.method]), margin / 4) == "better":
                best[start.method], grown[start.method] = candidate, start
        taus = {method: self.tau(best[method]) for method in METHODS if method in best}
        winner = best[self._best_method(taus)]
        if winner.method in grown:
            winner = replace(winner, ranker=self._add_trees(grown[winner.method], settings))
        return Choice(winner, taus, settings)

    def challenge(self, untuned: Choice, tuned: Hyperparameters) -> Choice:
        """The choice with these hyperparameters if it cross-validates better, and else `untuned`."""
        start = self.start(tuned)
        candidate = replace(start, score=self.with_trees(start, tuned.trees))
        taus = untuned.taus | {start.method: self.tau(candidate)}
        gain = judge_gain(taus[start.method] - untuned.tau, self.examples.margin / 2)
        if gain != "better" or self._best_method(taus) != start.method:
            return untuned
        return Choice(replace(candidate, ranker=self._add_trees(start, tuned.trees)), taus, tuned.trees)

    def _best_method(self, taus: dict[str, float]) -> str:
        """The method with the best tau, where a near-tie goes to the safer one."""
        margin = self.examples.margin
        bonus = {"adapt": margin, "rescale": 0.0, "scratch": 0.0, "length": 2 * margin}
        if self.examples.by_source:  # prompt length safeguards a narrow domain, but can't tell kinds of traffic apart
            bonus["length"] = -np.inf
        if "adapt" in taus:  # it can all but ignore its base, and knows more of traffic that has yet to come
            bonus["scratch"] = -2 * margin
        return max(taus, key=lambda method: taus[method] + bonus[method])


def _source_offsets(examples: Examples) -> Nuisance | None:
    """An offset for each source, in a model that is meant for other traffic.

    Without one, a source's usual length is credited to its words, which then mislead on other sources. Made-up requests
    get none, since they are there to teach how long such answers are.
    """
    if examples.source is None:
        return None
    real = np.flatnonzero(examples.scored | ~examples.calibrated)
    cells = np.ones(len(real)), (real, examples.source[real])
    return Nuisance(sparse.csr_array(cells, (len(examples.source), examples.source.max() + 1)), _SOURCE_VARIANCE)


def _from_linear(method: str, feature_set: FeatureSet, inputs: Inputs, fit: Linear) -> Candidate:
    ranker = Ranker(feature_set, fit.words, inputs.weights(fit.coefficients))
    return Candidate(method, ranker, inputs.features(fit.views), fit.score, fit.strength, fit.shifts)


def _adapted(correction: Candidate, fit: Linear, base: Ranker, base_features: Floats) -> Candidate:
    """The base's linear part, with the correction folded in."""
    linear, features = correction.ranker.linear.copy(), correction.features.copy()
    scores = len(linear) - len(fit.coefficients)
    linear[scores:] += fit.trust * base.linear[scores:]
    features[:, :scores] += fit.fold_trust[:, None] * base_features[:, :scores]
    words = {name: merged(base.words[name], fit.trust, table) for name, table in fit.words.items()}
    score = correction.score + fit.fold_trust * base.linear_score(base_features)
    return replace(correction, ranker=Ranker(base.feature_set, words, linear), features=features, score=score)


def _blend(adapted: Candidate, scratch: Candidate, weight: float) -> Candidate:
    """The weighted mean of two starts, as one ranker."""

    def mean(first: Floats, second: Floats) -> Floats:
        return weight * first + (1 - weight) * second

    words = {
        name: merged(adapted.ranker.words[name], weight, Words(table.keys, (1 - weight) * table.weights))
        for name, table in scratch.ranker.words.items()
    }
    trees = tuple(forest.scaled(weight) for forest in adapted.ranker.trees)
    ranker = Ranker(adapted.ranker.feature_set, words, mean(adapted.ranker.linear, scratch.ranker.linear), trees)
    assert adapted.shifts is not None and scratch.shifts is not None
    return replace(
        adapted,
        ranker=ranker,
        features=mean(adapted.features, scratch.features),
        score=mean(adapted.score, scratch.score),
        shifts=mean(adapted.shifts, scratch.shifts),
        base_weight=weight,
    )


def _length(feature_set: FeatureSet, inputs: Inputs, examples: Examples, target: Floats) -> Candidate:
    size = inputs.shape[:, inputs.length].astype(float)
    # On some traffic longer prompts get shorter answers, but it takes evidence to believe that.
    sign = -1 if examples.tau(size, target) < -1.5 / np.sqrt(examples.scored.sum()) else 1
    coefficients = np.zeros(inputs.shape.shape[1])
    coefficients[inputs.length] = sign * 0.1 / max(float(size.std()), 0.1)
    ranker = Ranker(feature_set, feature_set.no_words, inputs.weights(coefficients))
    features = inputs.features(np.zeros((len(size), inputs.views)))
    return Candidate("length", ranker, features, size * coefficients[inputs.length])


def importance(winner: Candidate, names: Sequence[str]) -> dict[str, float]:
    """Each feature's share of how far the score moves when one feature at a time is shuffled."""
    rng = np.random.default_rng(0)
    features = winner.features[rng.permutation(len(winner.features))[:1000]]
    shuffled = np.tile(features, (len(names), 1, 1))
    for column in range(len(names)):
        shuffled[column, :, column] = rng.permutation(features[:, column])
    scores = winner.ranker.score(np.vstack([features, *shuffled])).reshape(-1, len(features))
    moves = np.abs(scores[1:] - scores[0]).mean(axis=1)
    return {name: round(float(move / max(moves.sum(), 1e-9)), 4) for name, move in zip(names, moves, strict=True)}


def learning_curve(validation: CrossValidation, winner: Candidate) -> list[CurvePoint]:
    """Cross-validated tau of the linear part, without new trees, when it is fitted on part of the examples."""
    examples = validation.examples
    if "rescale" in validation.ready and winner.method != "scratch":
        base, whole = validation.ready["rescale"].score, validation.ready["adapt"]
    else:
        base, whole = None, validation.starts["scratch"]
    draw = np.random.default_rng(validation.seed).permutation(len(examples.requests)) / len(examples.requests)
    rows = len(examples.traces) * (1 - 1 / examples.fold_count)
    scores = {}
    for share in _CURVE_SHARES:
        if share * rows >= 10:
            part = replace(examples, weight=examples.weight * (draw < share))
            strengths = [whole.strength or USUAL_STRENGTH]
            fit = fit_linear(validation.inputs, part, validation.target, base=base, strengths=strengths)
            scores[share] = fit.score if base is None else fit.score + fit.fold_trust * base
    return [
        CurvePoint(rows=round(share * rows), tau=round(examples.tau(score, validation.target), 4))
        for share, score in (scores | {1.0: whole.score}).items()
    ]
