"""Scores on the held-out rows, beside those of other models and the baselines."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from itertools import compress
from typing import Any, cast

import numpy as np
import xgboost

from outlen.common.classes import LABELS, Thresholds
from outlen.evaluation.metrics import Floats, Ints, measure, tau_interval
from outlen.evaluation.predictions import llms_of
from outlen.model import lexical
from outlen.model.model import Model
from outlen.traces.record import Trace
from outlen.training.data.split import Split
from outlen.training.fit.heads import classes_of
from outlen.zoo.hashes import find_overlap
from outlen.zoo.manifest import Scores
from outlen.zoo.resolve import Found

_MOST_ROWS = 50_000  # for the paper recipe, whose 900 trees would otherwise take longer than the model


def paper_recipe(features: Floats, classes: Ints) -> xgboost.Booster:
    """Clairvoyant's model: 300 rounds of three trees on the 19 features. It orders a queue by P(long)."""
    settings = {"objective": "multi:softprob", "num_class": 3, "max_depth": 6, "eta": 0.1, "nthread": 1}
    return xgboost.train(settings, xgboost.DMatrix(features, label=classes, nthread=1), 300)


def _scored(held: Sequence[Trace], family: Ints, key: Floats, thresholds: Thresholds, **more: Any) -> Scores:
    """The metrics of ordering `held` by `key`, with tau's interval. `more` holds the other outputs, if any."""
    actual, cut = [trace.output_tokens or 0 for trace in held], [trace.censored for trace in held]
    found = measure(
        actual, key, censored=cut, llms=llms_of(held), thresholds=thresholds, in_tokens="p90" in more, **more
    )
    interval = None if found.tau is None else list(tau_interval(key, actual, family, censored=cut))
    return cast(Scores, asdict(found) | {"tau_interval": interval})


def model_scores(model: Model, held: Sequence[Trace], family: Ints, thresholds: Thresholds) -> Scores:
    """A model's metrics on the `held` rows, as a manifest stores them."""
    said = model.predict_many(held, max_tokens=0)  # a cut-off answer is its cap, so clamping would flatter
    more: dict[str, Any] = {"p90": [p.p90_tokens for p in said]}
    if model.manifest.thresholds == thresholds:
        more |= {"probabilities": [p.probabilities for p in said], "labels": [LABELS.index(p.label) for p in said]}
    return _scored(held, family, np.array([p.expected_tokens for p in said]), thresholds, **more)


def reference_scores(
    references: Mapping[str, Found], split: Split, thresholds: Thresholds, notes: list[str]
) -> dict[str, Scores]:
    """Other models' metrics on the held-out rows that they were not trained on. `notes` is told of any left out."""
    held, family = split.where(split.tested), split.block[split.tested]
    scores = {}
    for key, found in references.items():
        overlap = find_overlap(found, held)
        new = ~(overlap.seen & overlap.exact)  # what dates can tell, the choice of rows to score has allowed for
        if new.sum() >= max(5, len(held) / 10):
            scores[key] = model_scores(Model(found), list(compress(held, new)), family[new], thresholds)
        if not new.all():
            outcome = "its score leaves those out" if key in scores else "it has no score here"
            notes.append(
                f"{found.ref} was trained on {(~new).sum():,} of the {len(held):,} held-out rows, so {outcome}."
            )
    return scores


def baseline_scores(split: Split, thresholds: Thresholds) -> dict[str, Scores]:
    """The metrics of prompt length, and of the paper's recipe fitted on the same training rows."""
    held, family = split.where(split.tested), split.block[split.tested]
    training = split.where(~split.held & split.measured)
    training = training[:: 1 + len(training) // _MOST_ROWS]
    classes = classes_of(np.array([trace.output_tokens for trace in training], float), thresholds)
    paper = paper_recipe(lexical.matrix(trace.prompt for trace in training), classes)
    chances = paper.predict(xgboost.DMatrix(lexical.matrix(trace.prompt for trace in held), nthread=1))
    sizes = np.array([len(trace.prompt.encode("utf-8", "replace")) for trace in held], float)
    return {
        "prompt_length": _scored(held, family, sizes, thresholds),
        "paper_recipe": _scored(held, family, chances[:, 2], thresholds, probabilities=chances),
    }
