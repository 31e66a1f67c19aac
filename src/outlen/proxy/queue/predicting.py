"""The predictions that `serve` orders its queue by, and that `POST /outlen/predict` gives."""

import logging
import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from aiohttp import web

from outlen.common.display import plural
from outlen.common.home import DEFAULT_MODEL
from outlen.errors import UsageError
from outlen.learning.adapting import AdaptingStatus, Scored, predicted_by, rebuild
from outlen.learning.background import learn_file
from outlen.learning.refresh import RefreshOptions
from outlen.learning.retrainer import LearningStatus, Retrainer, check_can_train, follow_learnt
from outlen.model.adapting.learner import Encoded, Learner
from outlen.model.following import Follower, follow
from outlen.model.model import Model, Prediction
from outlen.model.shapes import as_shape
from outlen.protocols.replies.parser import Reply
from outlen.protocols.requests.llm_names import llm_key, public_name
from outlen.protocols.requests.shape import Shape, Turn
from outlen.proxy.http.access import Access
from outlen.proxy.http.intake import Uploads, off_loop_if_large, parse_json
from outlen.proxy.http.relay import Refusal
from outlen.proxy.notices import Notices
from outlen.proxy.options import ServeOptions
from outlen.proxy.recording.recorder import Recorder
from outlen.traces.record import Trace
from outlen.zoo.aliases import PRODUCTION
from outlen.zoo.resolve import given

FOLLOW_EVERY_S = 5.0
_MAX_NOTICES = 100
_SCORED = 500


@dataclass(frozen=True, slots=True)
class _Adapted(Prediction):
    """A learner's prediction, with what it needs to learn from the answer. That holds no text."""

    request: Encoded = field(repr=False)


class Predicting:
    """The predictor in use, the learner that corrects it, and with `--learn` the retrainer that replaces it.

    `predict` and `observe` run on the event loop, for every request, so they must be quick and never raise.
    """

    def __init__(
        self,
        follower: Follower,
        notices: Notices,
        latest: deque[Scored],
        learner: Learner | None,
        retrainer: Retrainer | None,
    ) -> None:
        self._follower, self._notices, self._learner, self._retrainer = follower, notices, learner, retrainer
        self._llms: set[str] = set()
        self._latest = latest

    @property
    def model(self) -> Model:
        return self._follower.model

    def learning(self) -> LearningStatus | None:
        """How retraining is going, or None without `--learn`."""
        return self._retrainer.status() if self._retrainer else None

    def adapting(self) -> AdaptingStatus | None:
        """How the learner is doing, or None with `--no-adapt`."""
        return AdaptingStatus(self._learner.answers, predicted_by(self.model, self._latest)) if self._learner else None

    def predict(self, shape: Shape, turns: Sequence[Turn] = (), client: str | None = None) -> Prediction | None:
        """Predict a request's length. None means that there is nothing to go by, and it gets a middle rank."""
        if not shape.context_chars:
            return None
        try:
            if self._learner:
                request = self._learner.encode(shape, turns, client)
                said = self._learner.predict_encoded(request)
                return _Adapted(said.label, said.probabilities, said.expected_tokens, said.p90_tokens, request)
            prediction = self.model.predict(shape)
            if 0 <= prediction.expected_tokens < math.inf:
                return prediction
            why = "an impossible length"
        except Exception as error:  # ONNX Runtime's errors share no other base
            why = type(error).__name__
        self._notices.warn("predict", f"A prediction failed ({why}), so its request got a middle rank.")
        return None

    def predict_for_anyone(self, body: bytes) -> Prediction:
        """A prediction with the learnt level alone, since the rest would show what others have asked.

        Any thread may call it. Raises `Refusal` for a body that holds no request.
        """
        learner = self._learner if self._learner and self._learner.answers else None
        if learner is None:
            with suppress(UsageError):  # `_read_shape` says what is wrong with it
                return self.model.predict_json(body)
        shape = _read_shape(body)
        return self.model.predict(shape, scale=learner.scale(shape.llm) if learner and not shape.ignore_eos else 1.0)

    def observe(self, shape: Shape, prediction: Prediction | None, reply: Reply) -> None:
        """Learn from a reply. Called once for each request that joined the queue, however it ended."""
        answer = Trace(
            prompt="", status=reply.status, output_tokens=reply.output_tokens, finish_reason=reply.finish_reason
        )
        if prediction is None or not answer.usable or not reply.generated or reply.several:
            return
        if shape.llm:  # only now, so that a mistyped name gets no notice
            self._warn_if_unknown(shape.llm)
        tokens, own, model = answer.output_tokens or 0, prediction.expected_tokens, self.model
        if self._learner and isinstance(prediction, _Adapted):
            self._learner.learn_encoded(prediction.request, tokens, answer.censored)
            own, model = min(prediction.request.own.expected_tokens, prediction.request.most), prediction.request.model
        llm = llm_key(shape.llm or "")
        self._latest.append(Scored(prediction.expected_tokens, own, tokens, answer.censored, llm, model.found.ref))

    def _warn_if_unknown(self, llm: str) -> None:
        if (key := llm_key(llm)) in self._llms or len(self._llms) >= _MAX_NOTICES:
            return
        self._llms.add(key)
        if not self.model.knows_llm(llm):
            remedy = "Its level is learnt from its answers." if self._learner else "Without --no-adapt, it is learnt."
            self._notices.note(
                f"{self.model.found.ref} knows nothing of the LLM {public_name(llm)[:100]!r}, so predicted lengths may "
                f"be too high or too low throughout. {remedy}"
            )


def recording_for(options: ServeOptions) -> ServeOptions:
    """Told neither a file nor an age, `--learn` records to a file of its own, so that it prunes nobody else's."""
    if options.learn and options.domain and options.record is None and options.retain is None:
        return replace(options, record=learn_file(options.domain))
    return options


def _refresh_options(options: ServeOptions) -> RefreshOptions:
    """The options of the server's refreshes."""
    domain = options.domain or ""
    is_learnt = options.model in (domain, f"{domain}@{PRODUCTION}")  # which cannot be what it starts from
    return RefreshOptions(
        domain=domain,
        zoo=given(options.zoo),
        learning=True,
        adapt=options.adapt,
        start=options.model if options.model and not is_learnt else DEFAULT_MODEL,
        variant=options.variant,
        file=str(options.record.absolute()) if options.record else None,
        trim=options.record is None and options.retain is None,
    )


@contextmanager
def open_predicting(options: ServeOptions, recorder: Recorder | None, notices: Notices) -> Iterator[Predicting]:
    """Load and follow the predictor. Enter this before the event loop and the recorder start, and leave it after."""
    with _library_log(notices), ExitStack() as stack:
        retrainer, latest = None, deque[Scored](maxlen=_SCORED)
        if options.learn and recorder:
            check_can_train()
            learning = _refresh_options(options)
            follower = stack.enter_context(follow_learnt(learning, notices, FOLLOW_EVERY_S))
            retrainer = Retrainer(learning, follower, notices, recorder, latest)
        else:
            model = options.model or DEFAULT_MODEL
            follower = follow(model, zoo=options.zoo, variant=options.variant, interval=FOLLOW_EVERY_S)
            stack.enter_context(follower)
        learner = Learner(follower) if options.adapt else None
        if learner and recorder and recorder.path.is_file():
            _rebuild(learner, recorder.path, options.domain, notices)
        if retrainer:
            stack.enter_context(retrainer)
        yield Predicting(follower, notices, latest, learner, retrainer)


def _rebuild(learner: Learner, file: Path, domain: str | None, notices: Notices) -> None:
    try:
        rebuild(learner, file, domain)
    except Exception as error:  # serving does not depend on it, and the message could quote a prompt
        notices.warn("rebuild", f"Could not learn from all the traces in {file} ({type(error).__name__}).")
    if learner.answers:
        notices.note(f"Adapted to the newest {plural(learner.answers, 'answer')} in {file}")


@contextmanager
def _library_log(notices: Notices) -> Iterator[None]:
    """Show what `follow` logs: each change of model, and why one was refused."""

    class ToNotices(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            notices.note(("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())

    logger, handler = logging.getLogger("outlen"), ToNotices()
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


async def predict_route(predicting: Predicting, access: Access, request: web.BaseRequest) -> web.Response:
    """Answer with the prediction for a request's body. Nothing is queued, forwarded or recorded."""
    raw = await Uploads().read(request)
    prediction = await off_loop_if_large(lambda: predicting.predict_for_anyone(raw), raw, request.headers)
    details = {"model": predicting.model.found.ref} if access.sees_details(request) else {}
    return web.json_response(asdict(prediction) | details)


def _read_shape(raw: bytes) -> Shape:
    example = 'Send what you would send to the LLM, such as {"prompt": "Why?"}.'
    try:
        body = parse_json(raw)
    except ValueError:
        raise Refusal(400, "not_json", f"The body is not plain JSON. {example}") from None
    try:
        return as_shape(body)
    except UsageError:
        raise Refusal(400, "no_prompt", f"The body has no 'messages', 'prompt' or 'input'. {example}") from None
