"""From training examples to every variant, fitted and calibrated."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass

import numpy as np
import optuna

from outlen.common.classes import Thresholds
from outlen.evaluation.comparison import judge_gain
from outlen.evaluation.metrics import Floats
from outlen.model.graph.parameters import Heads, Parameters
from outlen.training.data.examples import Examples
from outlen.training.fit.base import Base
from outlen.training.fit.choice import Candidate, Choice, CrossValidation, importance, learning_curve
from outlen.training.fit.heads import classes_of, fit_heads
from outlen.training.fit.labels import make_labels
from outlen.training.fit.linear import STRENGTHS, USUAL_STRENGTH
from outlen.training.fit.trees import Forest, TreeSettings, fit_classifier, margins
from outlen.training.fit.tuning import Search, Trial, tune
from outlen.training.fit.variants import REQUEST, TRAINED, Corpus, Ranker, request_inputs
from outlen.training.recipes.encoder import word_vectors
from outlen.training.settings import TrainOptions
from outlen.zoo.manifest import Scales, Training, Tuning

_MOST_TO_SEARCH = 50_000  # examples; with more, trying each word strength takes minutes
_MOST_ROWS = 30_000  # for the classifier and the calibration, which have few parameters


@dataclass(frozen=True)
class Fitted:
    """One variant as fitting leaves it."""

    ranker: Ranker
    classifier: Forest
    heads: Heads

    def parameters(self) -> Parameters:
        """What its ONNX file and its weights file are both written from."""
        linear = np.outer(self.ranker.linear, [1, 0, 0, 0])  # the classes' margins have no linear part
        return Parameters(self.ranker.words, linear, self.classifier.after(self.ranker.trees).attributes, self.heads)


@dataclass(frozen=True)
class Fit:
    """Every variant, fitted but not yet exported."""

    variants: dict[str, Fitted]
    default_variant: str
    scales: Scales
    choices: Training  # what cross-validation chose, for the manifest
    trials: list[Trial]

    @property
    def keeps_base(self) -> bool:
        """Whether any variant holds the base's weights, and so inherits its credits and what it was trained on."""
        return any(method in ("adapt", "rescale") for method in self.choices["methods"].values())


def fit(
    examples: Examples,
    base: Base | None,
    known: Scales,
    study: optuna.Study,
    settings: TrainOptions,
    say: Callable[[str], None],
) -> Fit:
    """Cross-validate, tune, choose and calibrate each variant. `known` is what is known of thinking beforehand."""
    say("Reading the requests")
    corpus = Corpus(examples.requests, examples.family, word_vectors(settings.encoder) if settings.encoder else None)
    inputs = {one: one.inputs(corpus) for one in TRAINED}
    say("Fitting word weights")
    labels = make_labels(examples, request_inputs(corpus, thinks=False), known, settings)
    validations = {
        one.variant: CrossValidation(
            one,
            inputs[one],
            examples if one.whole_request else examples.for_prompts(),
            labels.target,
            base.rankers[one.variant] if base else None,
            settings.seed,
            _word_strengths(examples, settings),
        )
        for one in TRAINED
    }
    chosen = {name: one.pick(_usual_trees(one, settings)) for name, one in validations.items()}
    trials: list[Trial] = []
    tuning = Training()
    if settings.trials:
        search = tune(study, validations[REQUEST.variant], chosen[REQUEST.variant], settings, say)
        chosen, summary = _tuned(validations, chosen, search)
        trials, tuning = search.trials, Training(tuning=summary)

    say("Calibrating")
    variants = {
        name: _calibrated(validations[name], choice.winner, labels.lengths, choice.trees, settings.thresholds)
        for name, choice in chosen.items()
    }
    default = _default_variant({name: choice.tau for name, choice in chosen.items()}, examples)
    return Fit(variants, default, labels.scales, _describe(validations, chosen, default) | tuning, trials)


def _usual_trees(validation: CrossValidation, settings: TrainOptions) -> TreeSettings:
    if settings.linear_share and validation.feature_set.whole_request:
        return TreeSettings(linear_share=settings.linear_share)
    return TreeSettings()


def _tuned(
    validations: Mapping[str, CrossValidation], untuned: dict[str, Choice], search: Search
) -> tuple[dict[str, Choice], Tuning]:
    """Each variant's choice after a search on the request variant. The others follow it where they gain too."""
    if search.best is None:
        return untuned, search.summary
    tuned = {name: one.challenge(untuned[name], search.best) for name, one in validations.items()}
    if tuned[REQUEST.variant] is untuned[REQUEST.variant]:
        return untuned, search.summary | {"used": False}
    return tuned, search.summary


def _describe(validations: Mapping[str, CrossValidation], chosen: Mapping[str, Choice], default: str) -> Training:
    """What cross-validation chose, for the manifest."""
    winners = {name: choice.winner for name, choice in chosen.items()}
    curve_of = default if validations[default].inputs.words else REQUEST.variant
    return Training(
        method=winners[default].method,
        methods={name: winner.method for name, winner in winners.items()},
        cross_validation={name: {m: round(tau, 4) for m, tau in one.taus.items()} for name, one in chosen.items()},
        params={name: _params(validations[name], choice) for name, choice in chosen.items()},
        importance={name: importance(winner, winner.ranker.feature_set.names) for name, winner in winners.items()},
        learning_curve=learning_curve(validations[curve_of], winners[curve_of]),
    )


def _params(validation: CrossValidation, choice: Choice) -> dict[str, int | float | None]:
    params = asdict(validation.sized(choice.trees)) | {"word_strength": choice.winner.strength}
    if choice.winner.base_weight:
        params["base_weight"] = choice.winner.base_weight
    return params


def _word_strengths(examples: Examples, settings: TrainOptions) -> Sequence[float]:
    if settings.word_strength:
        return [settings.word_strength]
    if len(examples.requests) > _MOST_TO_SEARCH:
        return [USUAL_STRENGTH]
    return STRENGTHS


def _default_variant(taus: Mapping[str, float], examples: Examples) -> str:
    """The request variant, which reads all that the others do, unless another is clearly better."""
    if examples.outdated.any():  # it alone tells replays' settings apart
        return REQUEST.variant
    best = max(taus, key=taus.__getitem__)
    if judge_gain(taus[best] - taus[REQUEST.variant], examples.margin) == "better":
        return best
    return REQUEST.variant


def _calibrated(
    validation: CrossValidation,
    winner: Candidate,
    lengths: Floats,
    trees: TreeSettings,
    thresholds: Thresholds,
) -> Fitted:
    """Add the classifier to the winning ranker, and fit the four outputs on their out-of-fold values."""
    examples = validation.examples
    rows = np.flatnonzero(examples.calibrated[examples.of_row])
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
    return Fitted(winner.ranker, classifier, heads)
