"""From the score and the classifier's margins to the four outputs, fitted on out-of-fold values."""

from collections.abc import Callable

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from outlen.common.classes import Thresholds
from outlen.evaluation.metrics import Floats, Ints
from outlen.model.graph.parameters import Heads

_LEAST_SLOPE = 0.02  # in log tokens for each standard deviation of the score; above zero, so that no order is lost
_REACH = 6.0  # standard deviations; beyond them the outputs level off
_RAREST = 0.05  # a class that is rarer counts as this common, or the slightest chance of it would win the label
# The quantiles of the score at which the curves may bend, by how many examples it takes to afford them.
_BENDS = {0: [0.5], 300: [0.25, 0.5, 0.75], 5000: [0.02, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.98]}
_ENDS = (0.005, 0.995)  # beyond these quantiles there are too few examples to give a slope
_BEYOND = 0.3  # the share of a slope that is carried on beyond them, since a wild score is more often wrong than right
# Each loss is scaled to be about a log-likelihood, so that the priors below weigh the same against both.
_GAMMA_SHAPE = 3  # lengths scatter by about 0.6 of their mean, and 1 / 0.6² is about 3
_PINBALL_SCALE = 8  # the mean pinball loss at the 90th percentile is about 1/8 of a log unit
_SMOOTHING = 0.02  # log tokens; rounds the pinball loss's corner, which L-BFGS cannot cross
_STIFFNESS = 8  # neighbouring slopes are expected to differ by 1/8, and the classifier to move p90 by as little
_FIRST_SLOPE = 0.2  # where the search starts; a typical result
_DEPARTURE = 0.3  # in the class odds, how far a piece may leave the common slope, against that slope's own prior
_LEAST_SCATTER = 0.3  # an interquartile range in log tokens; less would make a small scale flip the probabilities


def classes_of(lengths: Floats, thresholds: Thresholds) -> Ints:
    """Each length's class: 0 for short, 1 for medium and 2 for long."""
    return np.searchsorted(thresholds, lengths, side="right")


def fit_heads(raw: Floats, lengths: Floats, weight: Floats, thresholds: Thresholds) -> Heads:
    """Calibrate the four outputs.

    `raw` is [rows, 4]: the score, then the three margins. `weight` adds up to about the number of examples.
    """
    into, offset, combine, pieces = _basis(raw, weight.sum())
    basis = np.maximum(raw @ into + offset, 0) @ combine  # columns: 1, the score's pieces, two margin contrasts
    classes, logs = classes_of(lengths, thresholds), np.log(lengths)
    typical = np.average(lengths, weights=weight)

    def gamma(predicted: Floats) -> tuple[Floats, Floats]:
        # Its minimum is the mean, whatever the distribution, and it takes short answers as seriously as long ones.
        ratio = np.exp(np.minimum(logs - predicted, 30))  # a trial step must not overflow
        return _GAMMA_SHAPE * (ratio + predicted), _GAMMA_SHAPE * (1 - ratio)

    def pinball(predicted: Floats) -> tuple[Floats, Floats]:
        over = predicted - logs
        loss = _SMOOTHING * np.logaddexp(0, over / _SMOOTHING) - 0.9 * over
        return _PINBALL_SCALE * loss, _PINBALL_SCALE * (expit(over / _SMOOTHING) - 0.9)

    # The mean depends on the score alone, so that it orders requests exactly as the score does.
    mean = np.append(_rising(basis[:, : 1 + pieces], pieces, weight, gamma, np.log(typical)), [0, 0])
    p90 = _rising(basis, pieces, weight, pinball, float(np.quantile(logs, 0.9)))
    shares = np.bincount(classes, weight, 3) / weight.sum()
    # A logistic distribution with the errors' interquartile range says how the odds move when lengths are scaled.
    low, high = np.quantile(logs - basis @ mean, [0.25, 0.75])
    odds_power = round(2 * np.log(3) / max(high - low, _LEAST_SCATTER), 3)
    logits = _logits(basis, pieces, classes, weight)
    # Short and long weigh the same, so that neither is ever the label while the other is likelier.
    shares[[0, 2]] = shares[[0, 2]].mean()
    label_weights = np.round(1 / np.maximum(shares, _RAREST), 4)
    return Heads(into, offset, combine @ logits, combine @ mean, combine @ p90, label_weights, float(odds_power))


def _basis(raw: Floats, examples: float) -> tuple[Floats, Floats, Floats, int]:
    """The hidden layer, and the matrix that turns it into: 1, rising pieces of the score, and two margin contrasts."""
    centre, spread = float(raw[:, 0].mean()), max(float(raw[:, 0].std()), 0.02)
    z = (raw[:, 0] - centre) / spread
    inner = np.quantile(z, _BENDS[max(least for least in _BENDS if least <= examples)])
    low, high = np.quantile(z, _ENDS)
    knots = np.concatenate([[min(-_REACH, low - 1), low], inner, [high, max(_REACH, high + 1)]])
    pieces, contrasts = len(knots) - 1, np.array([[0, 1, -1, 0], [0, 0, -1, 1]]).T
    into = np.column_stack([np.zeros(4), np.outer([1 / spread, 0, 0, 0], np.ones(len(knots))), contrasts, -contrasts])
    offset = np.concatenate([[1], -centre / spread - knots, np.zeros(4)])

    combine = np.zeros((len(offset), 1 + pieces + 2))
    combine[0, 0] = 1
    for piece in range(pieces):
        combine[1 + piece : 3 + piece, 1 + piece] = 1, -1
    combine[-4:, -2:] = np.vstack([np.eye(2), -np.eye(2)])
    combine[:, [1, pieces]] *= _BEYOND
    combine[0, 1:] -= (np.maximum(raw @ into + offset, 0) @ combine[:, 1:]).mean(axis=0)
    return into, offset, combine, pieces


def _rising(
    basis: Floats, pieces: int, weight: Floats, loss: Callable[[Floats], tuple[Floats, Floats]], level: float
) -> Floats:
    """Weights that minimise `loss`, with slopes that are positive and, without evidence, alike."""
    columns = np.eye(basis.shape[1])
    penalised = np.vstack([np.diff(columns[1 : 1 + pieces], axis=0), columns[1 + pieces :]])
    penalised = np.vstack([_STIFFNESS * penalised, columns[1:]])

    def objective(theta: Floats) -> tuple[float, Floats]:
        values, slopes = loss(np.einsum("rc,c->r", basis, theta))
        excess = penalised @ theta
        gradient = np.einsum("rc,r->c", basis, weight * slopes) + penalised.T @ excess
        return ((weight * values).sum() + excess @ excess / 2) / weight.sum(), gradient / weight.sum()

    rising = [0 < at <= pieces for at in range(basis.shape[1])]
    start = np.where(rising, _FIRST_SLOPE, columns[0] * level)
    bounds = [(_LEAST_SLOPE if slope else None, None) for slope in rising]
    return np.asarray(minimize(objective, start, jac=True, bounds=bounds, method="L-BFGS-B").x)


def _logits(basis: Floats, pieces: int, classes: Ints, weight: Floats) -> Floats:
    """Multinomial calibration, as [basis columns, 3]."""
    # One common slope, lightly penalised, and each piece's departure from it, more heavily.
    inputs = np.eye(basis.shape[1])[:, 1:] * _DEPARTURE
    inputs = np.column_stack([inputs, [0 < at <= pieces for at in range(basis.shape[1])]])
    # Half an imagined answer of each class keeps a missing class possible, and unlikely.
    rows = np.vstack([basis @ inputs, np.zeros((3, inputs.shape[1]))])
    # Slopes of about 0.7 in log odds a standard deviation are usual, so their prior variance is 0.5. Scaling the
    # weights by it is the same as setting the penalty, whose argument scikit-learn 1.10 renamed.
    weights = 0.5 * np.array([*weight, 0.5, 0.5, 0.5])
    fit = LogisticRegression(max_iter=500).fit(rows, [*classes, 0, 1, 2], weights)
    logits = inputs @ fit.coef_.T
    logits[0] = fit.intercept_
    return np.asarray(logits)
