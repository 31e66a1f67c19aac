"""The predictions that `serve` orders its queue by."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager

from outlen.backends.replies import Reply
from outlen.inference.following import Follower, follow
from outlen.inference.model import Model, Prediction
from outlen.proxy.notices import Notices
from outlen.proxy.options import ServeOptions
from outlen.proxy.recorder import Recorder
from outlen.request.shape import Shape

FOLLOW_EVERY_S = 5.0


class Predicting:
    """`predict` and `observe` run on the event loop, for every request, so they must be quick and never raise."""

    def __init__(self, follower: Follower, notices: Notices) -> None:
        self._follower, self._notices = follower, notices

    @property
    def model(self) -> Model:
        return self._follower.model

    def predict(self, shape: Shape) -> Prediction | None:
        """None when there is nothing to go by, and the request then gets a middle rank."""
        if not shape.context_chars:
            return None
        try:
            prediction = self.model.predict(shape)
            if 0 <= prediction.expected_tokens < math.inf:
                return prediction
            why = "an impossible length"
        except Exception as error:  # ONNX Runtime's errors share no other base
            why = type(error).__name__
        self._notices.warn("predict", f"A prediction failed ({why}), so its request got a middle rank.")
        return None

    def observe(self, shape: Shape, prediction: Prediction | None, reply: Reply) -> None:
        """Called once for each request that joined the queue, however it ended."""

    async def run(self) -> None:
        """Work to do in the background, until cancelled."""


@contextmanager
def open_predicting(options: ServeOptions, recorder: Recorder | None, notices: Notices) -> Iterator[Predicting]:
    """Entered before the event loop and the recorder start, and left after they have ended."""
    model = options.model or "general"
    with (
        _library_log(notices),
        follow(model, zoo=options.zoo, variant=options.variant, interval=FOLLOW_EVERY_S) as follower,
    ):
        yield Predicting(follower, notices)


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
