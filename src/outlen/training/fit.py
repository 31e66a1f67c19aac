"""From training examples to both variants, fitted and calibrated."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import optuna

from outlen import features as lexical
from outlen.common.classes import Thresholds
from outlen.graph.reader import FEATURE_NAMES, SHAPE_NAMES
from outlen.training.arrays import Floats
from outlen.training.base import Base
from outlen.training.choice import Candidate, CrossValidation, cross_validate
from outlen.training.encoder import word_vectors
from outlen.training.examples import Examples
from outlen.training.export import Fitted
from outlen.training.heads import classes_of, fit_heads
from outlen.training.insight import importance, learning_curve
from outlen.training.labels import make_labels
from outlen.training.linear import Inputs
from outlen.training.scorer import lexical_features
from outlen.training.settings import TrainOptions
from outlen.training.terms import read_terms
from outlen.training.trees import Forest, TreeSettings, fit_classifier, margins
from outlen.training.tuning import tune
from outlen.zoo.manifest import Scales

_MOST_ROWS = 30_000  # for the classifier and the calibration, which have few parameters
_NAMES = {"text": FEATURE_NAMES, "lexical19": lexical.NAMES}


@dataclass(frozen=True)
class Fit:
    variants: dict[str, Fitted]
    default_variant: str
    scales: Scales
    facts: dict[str, Any]  # for the manifest
    trials: list[dict[str, Any]]


def _inputs(examples: Examples, encoder: str | None) -> dict[str, Inputs]:
    terms = read_terms(examples.prompts, examples.family, word_vectors(encoder) if encoder else None)
    stated = [column for column, name in enumerate(SHAPE_NAMES) if name.startswith("state")]
    return {
        "text": Inputs(terms.shape, SHAPE_NAMES.index("prompt bytes"), terms, stated),
        "lexical19": Inputs(lexical_features(examples.prompts), lexical.NAMES.index("prompt_token_len")),
    }


def fit(
    examples: Examples, base: Base | None, study: optuna.Study, settings: TrainOptions, say: Callable[[str], None]
) -> Fit:
    say("Reading the prompts")
    inputs = _inputs(examples, settings.encoder)
    say("Fitting word weights")
    labels = make_labels(examples, inputs["text"], settings.seed)
    validations = {
        name: cross_validate(given, examples, labels.target, base.scorers[name] if base else None, settings.seed)
        for name, given in inputs.items()
    }
    tuned = tune(study, validations, settings, say)

    say("Choosing and calibrating")
    winners, taus = {}, {}
    for name, validation in validations.items():
        winners[name], taus[name] = validation.pick(tuned.best[name])
    variants = {
        name: _calibrated(name, validations[name], winner, labels.lengths, tuned.best[name], settings.thresholds)
        for name, winner in winners.items()
    }
    default = max(winners, key=lambda name: taus[name][winners[name].method])
    facts = {
        "method": winners[default].method,
        "methods": {name: winner.method for name, winner in winners.items()},
        "cross_validation": {name: {m: round(tau, 4) for m, tau in found.items()} for name, found in taus.items()},
        "params": {name: asdict(tuned.best[name]) | {"word_strength": winners[name].strength} for name in winners},
        "importance": {name: importance(winner, _NAMES[name]) for name, winner in winners.items()},
        "learning_curve": learning_curve(inputs["text"], validations["text"], winners["text"]),
    }
    return Fit(variants, default, labels.scales, facts, tuned.trials)


def _calibrated(
    name: str,
    validation: CrossValidation,
    winner: Candidate,
    lengths: Floats,
    trees: TreeSettings,
    thresholds: Thresholds,
) -> Fitted:
    examples = validation.examples
    rows = np.flatnonzero(examples.scored[examples.of_row])
    rows = np.sort(np.random.default_rng(validation.seed).permutation(rows)[:_MOST_ROWS])
    of_row, lengths = examples.of_row[rows], lengths[rows]
    weight = examples.weight[of_row] / np.bincount(of_row)[of_row]
    features, classes = winner.features[of_row], classes_of(lengths, thresholds)

    out_of_fold = np.zeros((len(rows), 3))
    for fit_on, held in examples.splits():
        fit_on, held = fit_on[of_row], held[of_row]
        booster = fit_classifier(features[fit_on], classes[fit_on], weight[fit_on], trees, validation.seed)
        out_of_fold[held] = margins(booster, features, held)
    heads = fit_heads(np.column_stack([winner.score[of_row], out_of_fold]), lengths, weight, thresholds)
    classifier = Forest.of_booster(fit_classifier(features, classes, weight, trees, validation.seed), 3)
    return Fitted(name, winner.scorer, classifier, heads)
