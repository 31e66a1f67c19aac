"""A vLLM priority for each request, from a model that is followed. Nothing here may fail a request or a start-up."""

import contextlib
import logging
import os
import threading
from collections.abc import Mapping
from typing import Any

from outlen import hints
from outlen.common.home import DEFAULT_MODEL
from outlen.model.adapting.learner import Learner
from outlen.model.following import Follower, follow
from outlen.protocols.requests.parser import as_request
from outlen.protocols.requests.shape import shape_of

log = logging.getLogger("outlen")

RETRY_S = 30.0
# No priority at all counts as 0, which would put the request before every other.
_TYPICAL_TOKENS = 300


class Priorities:
    """Turns requests into priorities.

    `model` defaults to `$OUTLEN_MODEL`, or else `bundled/general`. It may be an alias, in `$OUTLEN_ZOO`.
    """

    def __init__(self, model: str | None = None) -> None:
        self._name = model or os.environ.get("OUTLEN_MODEL") or DEFAULT_MODEL
        self._follower: Follower | None = None
        self._learner: Learner | None = None
        self._reported: set[str] = set()
        self._load()

    def _load(self) -> None:
        try:
            self._follower = follow(self._name, interval=RETRY_S)
            self._learner = Learner(self._follower)
        except Exception as error:
            self.warn(f"outlen cannot load {self._name}, so requests keep their order until it can. {error}")
            retry = threading.Timer(RETRY_S, self._load)
            retry.daemon = True
            retry.start()

    def of(self, body: Mapping[str, Any] | None, call_id: str | None = None, client: str | None = None) -> int:
        """A request's priority, or a middle one if it cannot be predicted. With a `call_id`, it adapts: see `ended`."""
        try:
            if self._learner and body and call_id:
                request = as_request(body)
                encoded = self._learner.encode(shape_of(request), request.turns, client)
                self._learner.keep(call_id, encoded)
                return int(hints.vllm(self._learner.predict_encoded(encoded))["priority"])
            if self._follower and body:
                return int(hints.vllm(self._follower.predict(body))["priority"])
        except Exception as error:  # its message could quote a prompt
            self.warn(f"An outlen prediction failed ({type(error).__name__}). Such requests get a middle priority.")
        return int(hints.vllm(_TYPICAL_TOKENS)["priority"])

    def ended(self, call_id: str | None, output_tokens: int | None = None, cut_off: bool = False) -> None:
        """Learn from a call's answer, or with no `output_tokens` just forget the call."""
        if self._learner and (encoded := self._learner.take(call_id)) and output_tokens:
            self._learner.learn_encoded(encoded, output_tokens, cut_off)

    def of_json(self, raw: bytes) -> int | None:
        """The same from a body's bytes, which are not decoded. None leaves it to `of`, which reports what is wrong."""
        with contextlib.suppress(Exception):
            if self._follower:
                return int(hints.vllm(self._follower.predict_json(raw))["priority"])
        return None

    def warn(self, message: str) -> None:
        """Log a warning, the first time only."""
        if message not in self._reported:
            self._reported.add(message)
            log.warning(message)
