"""The running estimates around the regression: levels, trust, and the spread of answers. Errors are in log length."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

SKEW = 0.25
"""How far a model's mean lies above its median, until answers say otherwise."""
MOST_ERROR = 3.0
"""A looping answer counts as this far out, and no further."""
_FIRST_VARIANCE, _LEAST_VARIANCE, _VARIANCE_ANSWERS = 0.6, 0.01, 40  # of an answer
_PRIOR, _WANDER = 0.009, 0.8e-5  # the variance of a level at first, and what each answer adds to it
_DRIFT_RATE = 0.05
_DRIFT_LIMIT = 8 * _DRIFT_RATE / (2 - _DRIFT_RATE)  # eight times the variance that chance gives a drift
_DOUBT = 0.4  # a level's variance once it has drifted, as a share of an answer's
_MOVING_ANSWERS = 100  # after a drift, the level is served as it is estimated for so long
_SLACK, _SETTLING = 0.13, 0.002  # how far the served level may lag, in deviations, and how quickly it catches up
_RECENT_DECAY, _LASTING_DECAY = 0.975, 0.997  # half-lives of 27 and 230 answers
_MOST_TRUST = 1.3  # it may pass 1, since the regression shrinks what it finds
_MOST_RISE = 0.2  # what one answer may add to the mean


def clip(value: float, low: float, high: float) -> float:
    """The nearest number within these bounds."""
    return min(max(value, low), high)


def _variance_with(variance: float, error: float, answers: int) -> float:
    return variance + (error * error + _LEAST_VARIANCE - variance) / min(answers + 5, _VARIANCE_ANSWERS)


@dataclass(slots=True)
class Level:
    """What one group of requests, such as an LLM's, adds to the log length.

    Each swing of a level upsets the order of the requests before and after it. So the level that is served follows
    the estimate slowly, unless the two are far apart or the errors have drifted.
    """

    value: float = 0.0
    served: float = 0.0
    variance: float = _PRIOR
    drift: float = 0.0  # the mean of its latest errors, in standard deviations
    noise: float = _FIRST_VARIANCE  # the variance of its errors
    answers: int = 0
    moving_until: int = 0  # in answers

    def shift(self, by: float) -> None:
        """Move it by an amount that is known, and so needs no settling."""
        self.value += by
        self.served += by


def share_error(levels: Sequence[Level], error: float) -> None:
    """A Kalman filter's step for levels that add up, given from the widest group's to the narrowest's."""
    noise = levels[-1].noise
    deviation = math.sqrt(noise)
    error = clip(error, -2 * deviation, 2 * deviation)
    for level in levels:
        level.answers += 1
        level.drift += _DRIFT_RATE * (error / deviation - level.drift)
        level.variance += _WANDER
        level.noise = _variance_with(level.noise, error - level.drift * deviation, level.answers)
    # A drift is put down to the narrowest group that shows it, so that one client cannot move everyone's level.
    if drifted := [level for level in levels if level.drift**2 > _DRIFT_LIMIT]:
        drifted[-1].variance = max(drifted[-1].variance, _DOUBT * min(noise, _FIRST_VARIANCE))
        drifted[-1].moving_until = drifted[-1].answers + _MOVING_ANSWERS
        for level in levels:
            level.drift /= 2
            level.served = level.value
    total = noise + sum(level.variance for level in levels)
    for level in levels:
        gain = level.variance / total
        level.value += gain * error
        level.variance *= 1 - gain
        slack = 0.0 if level.answers < level.moving_until else _SLACK * deviation
        level.served = level.value + clip((level.served - level.value) * (1 - _SETTLING / noise), -slack, slack)


@dataclass(slots=True)
class Trust:
    """The share of the regression's corrections that has come true, both lately and over a longer time."""

    products: float = 0.0
    squares: float = 0.0
    lasting_products: float = 0.0
    lasting_squares: float = 0.0

    def given(self, prior: float) -> float:
        """It is `prior` while there is little to go by. It is lost quickly, and a lucky run cannot raise it far."""
        recent = (self.products + prior) / (self.squares + 1)
        lasting = (self.lasting_products + prior) / (self.lasting_squares + 1)
        return clip(min(recent, lasting), 0, _MOST_TRUST)

    def learn(self, correction: float, error: float) -> None:
        """Note a correction beside the error that it was meant to remove."""
        product, square = correction * error, correction * correction
        self.products = self.products * _RECENT_DECAY + product
        self.squares = self.squares * _RECENT_DECAY + square
        self.lasting_products = self.lasting_products * _LASTING_DECAY + product
        self.lasting_squares = self.lasting_squares * _LASTING_DECAY + square


@dataclass(slots=True)
class Spread:
    """How answers lie around their predicted median. The mean and the p90 are tracked, and the rest is logistic."""

    answers: int = 0
    variance: float = _FIRST_VARIANCE
    mean_ratio: float = math.exp(SKEW)
    bias: float = 0.0  # the mean of the latest relative errors in the mean,
    squares: float = 0.0  # and of their squares
    run: float = 0.0  # the mean of the last few errors
    usual_tokens: float = 0.0  # the mean of the latest medians
    p90_shift: float = 0.0  # on top of the model's own distance from the mean to the p90

    def learn(self, median: float, error: float, p90_lead: float, weight: float) -> None:
        """Note an error. `p90_lead` is the model's log of its p90 over its mean, and `weight` is at most 1."""
        self.answers += 1
        clipped = clip(error, -MOST_ERROR, MOST_ERROR)
        self.variance = _variance_with(self.variance, clipped, self.answers)
        # A run of large errors is a change of level, and says little of the spread.
        steady = 1 / (1 + (self.run**2 / (0.4 * self.variance)) ** 2)
        self.run += 0.25 * (clipped - self.run)

        beyond = error > math.log(self.mean_ratio) + p90_lead + self.p90_shift
        step = max(3 / (self.answers + 10), 0.03) * (0.9 if beyond else -0.1)
        self.p90_shift = clip(self.p90_shift + steady * step, -MOST_ERROR, MOST_ERROR)

        miss = math.exp(error) / self.mean_ratio - 1
        self.bias += _DRIFT_RATE * (min(miss, 8) - self.bias)
        self.squares += _DRIFT_RATE * (min(miss, 8) ** 2 - self.squares)
        # The mean moves slowly, unless its errors keep falling on one side. Where answers vary much, that is usual.
        prior = 200 * min(self.variance, 1 / self.variance)  # SKEW is a fair guess only for an ordinary variance
        rate = 1 / min(self.answers + prior, 400)
        if self.variance < 0.5:
            rate = max(rate, 0.2 * (self.bias**2 / (self.squares + 1e-4)) ** 3)
        # It is a sum that must come out right, so long answers count for more.
        self.usual_tokens += (math.exp(median) - self.usual_tokens) / min(self.answers, 50)
        rate *= steady * min(math.exp(median) / self.usual_tokens, 4)
        # A few very long answers can hold much of that sum. So the step is limited, and the answer is not.
        self.mean_ratio *= 1 + weight * clip(rate * miss, -0.5, _MOST_RISE)

    @property
    def _width(self) -> float:
        return 0.55 * math.sqrt(self.variance)

    def chance_above(self, error: float) -> float:
        """The probability of an error of at least this."""
        return 0.5 - 0.5 * math.tanh(error / self._width / 2)

    def beyond(self, bound: float, draw: float) -> tuple[float, float]:
        """Of the errors that are at least `bound`: their mean, and the value that the share `draw` of them pass."""
        tail = max(self.chance_above(bound), 1e-6)
        drawn = self._width * math.log(1 / (tail * draw) - 1)
        return bound - self._width * math.log1p(-tail) / tail, max(drawn, bound)
