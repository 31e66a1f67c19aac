"""The ways to build a score from the user's examples, and picking one by cross-validation."""

from dataclasses import dataclass, replace

import numpy as np

from outlen.graph.reader import NO_WORDS, VIEWS
from outlen.training.arrays import Flags, Floats
from outlen.training.examples import Examples
from outlen.training.linear import Inputs, Linear, fit_linear
from outlen.training.scorer import Scorer, merged
from outlen.training.trees import Forest, TreeSettings, fit_regressor, margins

METHODS = ("adapt", "rescale", "scratch", "length")


@dataclass(frozen=True)
class Candidate:
    method: str
    scorer: Scorer
    # Out of fold, for every example:
    features: Floats
    score: Floats
    strength: float | None = None


@dataclass(frozen=True)
class CrossValidation:
    """One variant's candidates, before any new trees."""

    examples: Examples
    target: Floats
    ready: list[Candidate]
    linear: list[Candidate]  # those that new trees may improve, the best first
    seed: int

    def tau(self, candidate: Candidate) -> float:
        return self.examples.tau(candidate.score, self.target)

    def with_trees(self, start: Candidate, settings: TreeSettings, rows: Flags | None = None) -> Floats:
        """Out-of-fold scores, with trees fitted to what `start` gets wrong. `rows` limits what they are fitted on."""
        score = start.score.copy()
        for fit, held in self.examples.splits():
            fit &= True if rows is None else rows
            booster = fit_regressor(*self._residuals(start, fit), settings, self.seed)
            score[held] += margins(booster, start.features, held)
        return score

    def _residuals(self, start: Candidate, rows: Flags | slice) -> tuple[Floats, Floats, Floats]:
        residual = self.target - start.score
        residual -= np.average(residual, weights=self.examples.weight)
        return start.features[rows], residual[rows], self.examples.weight[rows]

    def pick(self, settings: TreeSettings) -> tuple[Candidate, dict[str, float]]:
        """The winner, and each method's cross-validated tau."""
        # A gain below this is as likely to be luck, so the safer choice keeps its place.
        margin = 0.15 / np.sqrt(self.examples.scored.sum())
        best = {c.method: c for c in sorted([*self.ready, *self.linear], key=self.tau)}
        grown = {}
        for start in self.linear:
            candidate = replace(start, score=self.with_trees(start, settings))
            if self.tau(candidate) > self.tau(best[start.method]) + margin / 4:
                best[start.method], grown[start.method] = candidate, start
        taus = {method: self.tau(best[method]) for method in METHODS if method in best}
        # Prompt length is a safeguard for narrow domains. It can't tell one kind of traffic from another.
        bonus = {"length": -np.inf if self.examples.by_source else 2 * margin, "adapt": margin}
        winner = best[max(taus, key=lambda method: taus[method] + bonus.get(method, 0))]
        if winner.method in grown:
            booster = fit_regressor(*self._residuals(grown[winner.method], slice(None)), settings, self.seed)
            winner = replace(winner, scorer=replace(winner.scorer, trees=Forest.of_booster(booster, 1)))
        return winner, taus


def cross_validate(
    inputs: Inputs, examples: Examples, target: Floats, base: Scorer | None, seed: int
) -> CrossValidation:
    ready = [_length(inputs, examples, target)]
    linear = [_from_linear("scratch", inputs, fit_linear(inputs, examples, target))]
    if base:
        features = base.features(examples.prompts)
        ready.append(Candidate("rescale", base, features, base.score(features)))
        fit = fit_linear(inputs, examples, target, base=ready[-1].score)
        linear.append(_adapted(_from_linear("adapt", inputs, fit), fit, base, features))
        if base.trees:
            # The base's trees know things, such as stated lengths, that a few hundred examples can't teach again.
            adapted = linear[-1]
            score = adapted.score + fit.trusts * base.trees.predict(adapted.features)[:, 0]
            scorer = replace(adapted.scorer, trees=base.trees.scaled(fit.trust))
            ready.append(replace(adapted, scorer=scorer, score=score))
    linear.sort(key=lambda candidate: -examples.tau(candidate.score, target))
    return CrossValidation(examples, target, ready, linear, seed)


def _from_linear(method: str, inputs: Inputs, fit: Linear) -> Candidate:
    scorer = Scorer(fit.words, np.concatenate([np.ones(fit.views.shape[1]), fit.coefficients]), None)
    return Candidate(method, scorer, np.hstack([fit.views, inputs.shape]), fit.score, fit.strength)


def _adapted(correction: Candidate, fit: Linear, base: Scorer, base_features: Floats) -> Candidate:
    views = fit.views.shape[1]
    linear, features = correction.scorer.linear.copy(), correction.features.copy()
    linear[views:] += fit.trust * base.linear[views:]
    features[:, :views] += fit.trusts[:, None] * base_features[:, :views]
    words = merged(base.words, fit.trust, fit.words) if base.words and fit.words else None
    score = correction.score + fit.trusts * base.linear_score(base_features)
    return replace(correction, scorer=Scorer(words, linear, None), features=features, score=score)


def _length(inputs: Inputs, examples: Examples, target: Floats) -> Candidate:
    size = inputs.shape[:, inputs.length]
    # On some traffic longer prompts get shorter answers, but it takes evidence to believe that.
    sign = -1 if examples.tau(size, target) < -1.5 / np.sqrt(examples.scored.sum()) else 1
    coefficients = np.zeros(inputs.shape.shape[1])
    coefficients[inputs.length] = sign * 0.1 / max(float(size.std()), 0.1)
    words = NO_WORDS if inputs.terms else None
    views = np.zeros((len(size), len(VIEWS) if inputs.terms else 0))
    fit = Linear(words, coefficients, 0.0, 0.0, views, size * coefficients[inputs.length], np.zeros(len(size)))
    return replace(_from_linear("length", inputs, fit), strength=None)
