"""All that has been learnt of a model's errors, and the corrected prediction. It sees only hashes and numbers.

An answer's log length is the model's prediction, plus a level for each group that the request belongs to, plus the
regression's correction as far as that is trusted. The groups are all traffic, the request's LLM, its context, that
pair of LLM and context, and its client.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from outlen.common.classes import Thresholds
from outlen.model.adapting.calibration import MOST_ERROR, SKEW, Level, Spread, Trust, clip, share_error
from outlen.model.adapting.ridge import Ridge
from outlen.model.adapting.words import ENTRY, mix

FIRST_ANSWERS = 50
_OFFSET = 8  # tokens added before taking a logarithm, so that 1 against 3 is no great error
_SETS, _WAYS = 2048, 4  # a group's key chooses a set, which keeps the few that were last used
_GROSS = 0.9  # an error in level is held back whole up to this, and not at all from twice this
_CENTRE_ANSWERS, _TRUST_ANSWERS, _MEAN_ANSWERS = 20, 25, 60
_INHERITED_ANSWERS = 3  # what a new group's mean correction, which is a wider group's, counts for
_HANDOVER_ANSWERS, _FEWEST_TO_HAND_OVER = 40, 10
_OWN_SPREAD_ANSWERS = 50  # from then on, no other client's answers bear on a client's mean and p90
_WILD = 2.5  # a variance of log length beyond that of any ordinary traffic
_MOST_BEYOND_CUT = 1.2  # in log length, so about 3.3 times
_OUTLIER = 1.5  # a larger error counts as this, for trust
_PREDICTED = 0.45  # the value of the model's prediction as a feature
_RATIO_DECAY = 0.973  # a half-life of 25 answers


def log_length(tokens: float) -> float:
    """The scale on which errors are measured."""
    return math.log(tokens + _OFFSET)


def _tokens_of(length: float) -> float:
    """The inverse of `log_length`. Under one token it stays above 0, and keeps the order."""
    shifted = math.exp(min(length, 20))
    return max(shifted - _OFFSET, shifted / (_OFFSET + 1))


class Features(NamedTuple):
    """A request as the correction sees it."""

    hashed: bytes
    sizes: Sequence[float]
    llm: int
    context: int
    client: int  # differs between one client's contexts
    predicted: float  # the model's mean, as a log length
    p90_lead: float  # the model's p90 less that


@dataclass(slots=True)
class _Fit:
    """What is known of the present model's errors in one group."""

    level: Level = field(default_factory=Level)
    centre: float = 0.0  # the mean of its first predictions
    mean_correction: float = 0.0  # which is taken off each correction, since the level holds it
    corrections: int = 0
    handover: int = 0  # for so many more answers, the level moves with the mean correction
    actual: float = 0.0  # these two are fading sums of tokens
    predicted: float = 0.0


@dataclass(slots=True)
class _Group:
    """What is known of one group of requests. Only `fit` is lost with a change of model."""

    spread: Spread = field(default_factory=Spread)
    fit: _Fit = field(default_factory=_Fit)
    trust: Trust = field(default_factory=Trust)
    answers: int = 0
    centre: Any = 0.0  # the mean of the first requests' sizes


class _Estimate(NamedTuple):
    entries: NDArray[Any]
    correction: float  # the regression's prediction less the model's
    centred: float  # that, less its mean
    plain: float  # the model's median, with the levels
    median: float
    lag: float  # how far the served levels are behind
    spread: Spread


class Correction:
    """What `Learner` holds. Only one thread may use it at a time."""

    def __init__(self) -> None:
        self._ridge, self._all = Ridge(), _Group()
        self._sets: defaultdict[int, dict[int, _Group]] = defaultdict(dict)
        self._held = 0.0

    def answers(self) -> int:
        """How many it has learnt from."""
        return self._all.answers

    def change_model(self) -> None:
        """Forget all that the old model predicted, and keep what the answers showed.

        The regression knows each pair's lengths, so its corrections tell the new model's level sooner than answers do.
        """
        for group in self._groups():
            group.fit = _Fit()
        for (llm, context), level in self._ridge.forget_model().items():
            if (pair := self._find(mix(llm, context))) and pair.answers >= _FEWEST_TO_HAND_OVER:
                pair.fit.level.shift(level + SKEW)
                pair.fit.handover = _HANDOVER_ANSWERS

    def scale(self, llm: int, /) -> float:
        """An LLM's latest answers over the model's own predictions for them, or else those of all traffic."""
        for group in (self._find(llm), self._all):
            if group and (fit := group.fit).predicted:
                # At first, the model's own level counts for four answers.
                prior = 4 * _RATIO_DECAY**fit.level.answers * fit.predicted / fit.level.answers
                return (fit.actual + prior) / (fit.predicted + prior)
        return 1.0

    def predict(self, request: Features, thresholds: Thresholds, /) -> tuple[float, float, float, float]:
        """The mean and the p90 in tokens, and the probability of reaching each threshold."""
        found = self._estimate(request)
        median, spread = found.median - self._held, found.spread
        mean = median + math.log(spread.mean_ratio) - found.lag
        p90 = mean + max(found.lag + request.p90_lead + spread.p90_shift, 0)
        not_short, long = (spread.chance_above(log_length(threshold) - median) for threshold in thresholds)
        return _tokens_of(mean), _tokens_of(p90), not_short, long

    def learn(self, request: Features, tokens: float, cut_off: bool, /) -> None:
        """Learn from an answer. One that was cut off counts as the mean of those that would have got so far."""
        found = self._estimate(request)
        error = drawn = log_length(tokens) - found.median
        if cut_off:
            if found.spread.chance_above(error) > 0.9:  # nearly any answer would have, so it says nothing
                return
            # The spread needs one of the possible lengths, since their mean would make it too narrow.
            error, drawn = found.spread.beyond(error, (mix(self._all.answers, 3) + 1) / 2**32)
            # Without a limit, a server that cuts off every answer would raise each guess above the last.
            most = max(log_length(tokens), request.predicted) + _MOST_BEYOND_CUT - found.median
            error, drawn = min(error, most), min(drawn, most)
        length = found.median + error

        self._all.answers += 1
        llm, context = (self._count_in(key, self._all) for key in (request.llm, request.context))
        pair, client = (self._count_in(key, context) for key in (mix(request.llm, request.context), request.client))
        groups = self._all, llm, context, pair, client
        share_error([group.fit.level for group in groups], error)
        noise = client.fit.level.noise
        weight = min(_WILD / noise, 1) ** 4  # a client whose answers are wild teaches the others little
        for group in groups:
            group.trust.learn(found.centred, found.median - found.plain + clip(error, -_OUTLIER, _OUTLIER))
            if group.answers <= _CENTRE_ANSWERS:
                group.centre += (np.array(request.sizes) - group.centre) / group.answers
            _learn_means(group.fit, request.predicted, found.correction, found.median + min(drawn, MOST_ERROR), weight)

        for group in (self._all, context):
            group.spread.learn(found.median, drawn, request.p90_lead, weight)
        if client.answers <= _OWN_SPREAD_ANSWERS and weight == 1:
            client.spread = replace(context.spread)
        else:
            client.spread.learn(found.median, drawn, request.p90_lead, 1)
        self._ridge.learn(
            found.entries, request.context, request.llm, request.client, request.predicted, length, max(noise, 1)
        )
        self._held = self._common_level() if self._all.answers < FIRST_ANSWERS else 0.0

    def _estimate(self, request: Features) -> _Estimate:
        keys = request.llm, request.context, mix(request.llm, request.context), request.client
        llm, context, pair, client = map(self._find, keys)
        groups = [group for group in (self._all, llm, context, pair, client) if group]
        usual = context or self._all
        entries = _entries(request, usual)
        correction = self._ridge.predict(entries, request.context, request.predicted) - request.predicted

        plain = request.predicted - SKEW + sum(group.fit.level.value for group in groups)
        lag = sum(group.fit.level.value - group.fit.level.served for group in groups)
        fit, centred = (pair or usual).fit, 0.0
        if fit.corrections:
            centred = correction - fit.mean_correction
        elif fit.handover:
            plain += correction
        trust = 1.0
        for group in groups:
            trust = group.trust.given(trust)
        trust *= self._all.answers / (self._all.answers + _TRUST_ANSWERS)
        spread = client.spread if client and client.answers >= _OWN_SPREAD_ANSWERS else usual.spread
        return _Estimate(entries, correction, centred, plain, plain + trust * centred, lag, spread)

    def _common_level(self) -> float:
        """The part of the mean level that is held back during the first answers.

        A level that all requests share does nothing for their order, and while it swings, it puts those that were
        predicted later ahead of those that already wait.
        """
        mean = sum(group.fit.level.served * group.answers for group in self._groups()) / self._all.answers
        mean += math.log(self._all.spread.mean_ratio) - SKEW
        return mean * clip(2 - abs(mean) / _GROSS, 0, 1)

    def _groups(self) -> Iterator[_Group]:
        yield self._all
        for groups in self._sets.values():
            yield from groups.values()

    def _find(self, key: int) -> _Group | None:
        return self._sets[key % _SETS].get(key)

    def _count_in(self, key: int, wider: _Group) -> _Group:
        """Count an answer in a group. A new one starts from what is known of a wider one."""
        groups = self._sets[key % _SETS]
        if (group := groups.pop(key, None)) is None:
            group = _Group(replace(wider.spread))
            group.fit.mean_correction = wider.fit.mean_correction
            group.fit.corrections = min(wider.fit.corrections, _INHERITED_ANSWERS)
        groups[key] = group
        if len(groups) > _WAYS:
            del groups[next(iter(groups))]
        group.answers += 1
        return group


def _entries(request: Features, usual: _Group) -> NDArray[Any]:
    """A request's features: the model's prediction and the sizes, less their usual values, and then the hashed ones."""
    predicted = request.predicted - usual.fit.centre if usual.fit.level.answers else 0.0
    sizes = np.subtract(request.sizes, usual.centre if usual.answers else request.sizes)
    dense = [(mix(column, 2), value) for column, value in enumerate((_PREDICTED * predicted, *sizes))]
    return np.concatenate([np.array(dense, ENTRY), np.frombuffer(request.hashed, ENTRY)])


def _learn_means(fit: _Fit, predicted: float, correction: float, length: float, weight: float) -> None:
    """Add one answer to a group's running means."""
    if fit.level.answers <= _CENTRE_ANSWERS:
        fit.centre += (predicted - fit.centre) / fit.level.answers
    fit.corrections += 1
    change = (correction - fit.mean_correction) / min(fit.corrections, _MEAN_ANSWERS)
    fit.mean_correction += change
    if fit.handover:
        fit.handover -= 1
        fit.level.shift(change)
    fit.actual = fit.actual * _RATIO_DECAY**weight + weight * _tokens_of(length)
    fit.predicted = fit.predicted * _RATIO_DECAY**weight + weight * _tokens_of(predicted)
