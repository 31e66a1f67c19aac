"""`outlen.Learner`: a model whose predictions are corrected after each answer."""

import math
import operator
import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from numbers import Real

from cachetools import FIFOCache

from outlen.common.classes import LABELS
from outlen.errors import OutlenError, UsageError
from outlen.model.adapting import Correction
from outlen.model.adapting.correction import FIRST_ANSWERS, Features, log_length
from outlen.model.adapting.features import context_of, hashed_features, key_of, sizes_of
from outlen.model.following import Follower
from outlen.model.model import Model, Predictable, Prediction
from outlen.model.shapes import as_parsed
from outlen.protocols.requests.llm_names import llm_key
from outlen.protocols.requests.shape import Shape, Turn, shape_of
from outlen.traces.record import Trace

_LLM_SALT, _MOST_TOKENS = 1, 2**31
_fields_of = operator.attrgetter(*Shape.__struct_fields__)  # a trace has others, which may have no hash
_MOST_AWAITED = 2048
_MODEL_ANSWERS = 20  # the model's own probabilities fade out over so many answers


@dataclass(slots=True)
class Encoded:
    """A request without its text, to predict from now and to learn from when its answer has come."""

    features: Features
    model: Model
    own: Prediction  # the model's, before the cap unless the answer runs on to that
    least: float  # the request's limits on the length
    most: float
    dictated: bool  # whether the request sets the length, so that there is nothing to correct
    teaches: bool


class Learner:
    """Corrects a model after each answer, so that it fits your traffic. Any number of threads may share one.

    It holds hashes and numbers for the latest few thousand answers, in memory only.

    Args:
        model: What `outlen.load` or `outlen.follow` returns. When a follower changes its model, the old one no
            longer counts, and what the answers showed is kept.

    Raises:
        UsageError: `model` is neither.
    """

    def __init__(self, model: Model | Follower) -> None:
        if not isinstance(model, Model | Follower):
            raise UsageError(
                f"A Learner takes a model, and this is of type {type(model).__name__}. "
                'Load one first: outlen.Learner(outlen.load("general")).'
            )
        self._source = model
        self._current = self.model
        self._correction = Correction()
        self._awaited: FIFOCache[Hashable, Encoded] = FIFOCache(_MOST_AWAITED)
        self._lock = threading.Lock()

    def __repr__(self) -> str:
        return f"<outlen.Learner over {self.model.found.describe()}, answers learnt: {self.answers}>"

    @property
    def model(self) -> Model:
        """The model that is being corrected."""
        return self._source.model if isinstance(self._source, Follower) else self._source

    @property
    def answers(self) -> int:
        """How many answers it has learnt from."""
        return self._correction.answers()

    def predict(
        self,
        request: Predictable,
        *,
        max_tokens: int | None = None,
        llm: str | None = None,
        thinking: bool | None = None,
        client: str | None = None,
    ) -> Prediction:
        """Predict the length of one answer.

        Args:
            request: As in `Model.predict`.
            max_tokens: As in `Model.predict`.
            llm: As in `Model.predict`.
            thinking: As in `Model.predict`.
            client: Any name for who is asking. One client's odd answers then do little to the others' predictions.

        Returns:
            The corrected prediction. Before the first answer, it is the model's own.

        Raises:
            UsageError: As in `Model.predict`.
        """
        shape, turns = self._read(request, max_tokens, llm, thinking)
        encoded = self.encode(shape, turns, client)
        self.keep(_hash_of(shape, client), encoded)  # so that `learn` need not read it again
        return self.predict_encoded(encoded)

    def learn(
        self,
        request: Predictable,
        output_tokens: float | None,
        cut_off: bool = False,
        *,
        llm: str | None = None,
        thinking: bool | None = None,
        client: str | None = None,
    ) -> None:
        """Learn from one answer. The request need not have been predicted.

        Args:
            request: As in `predict`.
            output_tokens: The answer's length, with any thinking. None is a failure, which teaches nothing.
            cut_off: Whether a cap or a cancellation ended it. If it is as long as the request's cap, it counts as so.
            llm: As in `predict`.
            thinking: As in `predict`.
            client: As in `predict`.

        Raises:
            UsageError: `output_tokens` is not a count, or as in `predict`.
        """
        if output_tokens is None or (isinstance(request, Trace) and request.status == "error"):
            return
        is_number = type(output_tokens) is int or (isinstance(output_tokens, Real) and type(output_tokens) is not bool)
        if not (is_number and 0 <= output_tokens < _MOST_TOKENS):
            raise UsageError("output_tokens must be the answer's number of tokens, or None if the request failed.")
        shape, turns = self._read(request, None, llm, thinking)
        encoded = self.take(_hash_of(shape, client))
        if encoded is None or encoded.model is not self.model:
            encoded = self.encode(shape, turns, client)
        self.learn_encoded(encoded, float(output_tokens), cut_off)

    def scale(self, llm: str | None = None) -> float:
        """How many times longer than the model predicts an LLM's latest answers were, for `Model.predict(scale=...)`.

        Unlike `predict`, it gives no sign of what anyone has asked, so it is safe to show to other clients.

        Args:
            llm: The LLM's name. By default, the figure is for requests that name no LLM.

        Returns:
            The factor, which is above 1 if the answers were longer than predicted.
        """
        self._follow()
        with self._lock:
            return self._correction.scale(_key_of_llm(llm))

    def encode(self, shape: Shape, turns: Sequence[Turn] = (), client: str | None = None) -> Encoded:
        """Read a request. This and the methods after it are for a caller that keeps no text while it waits."""
        model = self._follow()
        dictated, choices = bool(shape.ignore_eos), shape.n_choices or 1
        own = model.predict(shape, max_tokens=None if dictated else 0)
        if not (0 <= own.expected_tokens < math.inf and 0 <= own.p90_tokens < math.inf):
            raise OutlenError(f"{model.found.ref} predicted an impossible length. Train or pull it again.")
        predicted, context = log_length(own.expected_tokens), context_of(shape)
        features = Features(
            hashed_features(shape, turns),
            sizes_of(shape),
            _key_of_llm(shape.llm),
            context,
            key_of(f"client {client}", context),
            predicted,
            log_length(own.p90_tokens) - predicted,
        )
        least, most = (shape.min_tokens or 0) * choices, (shape.max_tokens or math.inf) * choices
        return Encoded(features, model, own, least, most, dictated, teaches=not dictated and choices == 1)

    def keep(self, key: Hashable, request: Encoded) -> None:
        """Hold a request until its answer comes. If too many never get one, the oldest are dropped."""
        with self._lock:
            self._awaited[key] = request

    def take(self, key: Hashable) -> Encoded | None:
        """Give back a request that `keep` holds."""
        with self._lock:
            return self._awaited.pop(key, None)

    def predict_encoded(self, request: Encoded) -> Prediction:
        """`predict`, for what `encode` returned."""
        own, model = request.own, request.model
        if request.dictated:
            return own
        with self._lock:
            answers = self._correction.answers()
            mean, p90, not_short, long = self._correction.predict(request.features, model.manifest.thresholds)
        if not answers:
            if request.most == math.inf:
                return own
            mean, p90 = own.expected_tokens, own.p90_tokens
        if answers < _MODEL_ANSWERS:
            share = 1 - answers / _MODEL_ANSWERS
            not_short += share * (1 - own.probabilities[0] - not_short)
            long += share * (own.probabilities[2] - long)
        return _within_limits(request, mean, p90, not_short, long)

    def learn_encoded(self, request: Encoded, output_tokens: float, cut_off: bool) -> None:
        """`learn`, for what `encode` returned. An answer that was awaited across a change of model teaches nothing."""
        with self._lock:
            if request.teaches and request.model is self._current:
                # A server that let an answer pass its cap did not apply the cap.
                self._correction.learn(request.features, output_tokens, cut_off or output_tokens == request.most)

    def _read(
        self, request: Predictable, cap: int | None, llm: str | None, thinking: bool | None
    ) -> tuple[Shape, Sequence[Turn]]:
        """A request's shape and turns, with whatever the caller gave in place of its own settings."""
        parsed = as_parsed(request)
        shape, turns = (parsed, ()) if isinstance(parsed, Shape) else (shape_of(parsed), parsed.turns)
        if cap is not None or llm is not None or thinking is not None:
            self.model.predict_many((), max_tokens=cap, llm=llm, thinking=thinking)  # only to check them
            fields = dict(zip(Shape.__struct_fields__, _fields_of(shape), strict=True))
            fields["max_tokens"] = shape.max_tokens if cap is None else max(int(cap), 0)
            fields["model"] = shape.llm if llm is None else llm
            fields["thinking"] = shape.wants_thinking if thinking is None else bool(thinking)
            shape = Shape(**fields)
        return shape, turns

    def _follow(self) -> Model:
        """The model in use. If it is a new one, the correction is told first."""
        with self._lock:
            if (model := self.model) is not self._current:
                self._current = model
                if self._correction.answers() < FIRST_ANSWERS:  # too few to do without the model
                    self._correction = Correction()
                else:
                    self._correction.change_model()
            return model


def _hash_of(shape: Shape, client: str | None) -> int:
    """What tells one awaited request from another."""
    return hash((shape if type(shape) is Shape else (_fields_of(shape), shape.llm, shape.wants_thinking), client))


def _key_of_llm(llm: str | None) -> int:
    return key_of(llm_key(llm or ""), _LLM_SALT)


def _within_limits(request: Encoded, mean: float, p90: float, not_short: float, long: float) -> Prediction:
    """The prediction for an answer that has at least and at most what its request allows."""
    least, most, manifest = request.least, request.most, request.model.manifest
    if least or most < math.inf:
        mean, p90 = min(max(mean, least), most), min(max(p90, least), most)
        not_short, long = (
            chance if least < threshold <= most else float(most >= threshold)
            for chance, threshold in zip((not_short, long), manifest.thresholds, strict=True)
        )
    chances = 1 - not_short, max(not_short - long, 0.0), long
    weights = manifest.variants[request.model.variant].label_weights
    votes = [chances[0] * weights[0], chances[1] * weights[1], chances[2] * weights[2]]
    return Prediction(LABELS[votes.index(max(votes))], chances, mean, p90)
