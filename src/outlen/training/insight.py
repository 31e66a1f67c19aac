"""Two things for the report: what a model looks at, and whether more traces would help it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from outlen.training.choice import Candidate, CrossValidation
from outlen.training.linear import Inputs, fit_linear

_SHARES = (0.125, 0.25, 0.5, 1.0)


def importance(winner: Candidate, names: Sequence[str]) -> dict[str, float]:
    """Each feature's share of how far the score moves when one feature at a time is shuffled."""
    rng = np.random.default_rng(0)
    features = winner.features[rng.permutation(len(winner.features))[:1000]]
    shuffled = np.tile(features, (len(names), 1, 1))
    for column in range(len(names)):
        shuffled[column, :, column] = rng.permutation(features[:, column])
    scores = winner.scorer.score(np.vstack([features, *shuffled])).reshape(-1, len(features))
    moves = np.abs(scores[1:] - scores[0]).mean(axis=1)
    return {name: round(float(move / max(moves.sum(), 1e-9)), 4) for name, move in zip(names, moves, strict=True)}


def learning_curve(inputs: Inputs, validation: CrossValidation, winner: Candidate) -> list[dict[str, float]]:
    """Cross-validated tau of the word weights, without new trees, when they are fitted on part of the prompts."""
    examples = validation.examples
    base = next((c.score for c in validation.ready if c.method == "rescale" and winner.method != "scratch"), None)
    draw = np.random.default_rng(validation.seed).permutation(len(examples.prompts)) / len(examples.prompts)
    points = []
    for share in _SHARES:
        rows = round(share * len(examples.traces) * (1 - 1 / examples.fold_count))
        if rows >= 10:
            part = replace(examples, weight=examples.weight * (draw < share))
            fit = fit_linear(inputs, part, validation.target, base=base, strengths=(winner.strength or 0.6,))
            score = fit.score + (0 if base is None else fit.trusts * base)
            points.append({"rows": rows, "tau": round(examples.tau(score, validation.target), 4)})
    return points
