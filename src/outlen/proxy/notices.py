"""Messages for the operator."""

import time
from collections.abc import Callable
from contextlib import suppress

QUIET_S = 60


class Notices:
    """A fault that repeats with every request must not flood the log, and a broken log must not fail a request."""

    def __init__(self, note: Callable[[str], None], warn: Callable[[str], None]) -> None:
        self._note, self._warn = note, warn
        self._topics: dict[str, tuple[float, int]] = {}

    def note(self, message: str) -> None:
        with suppress(OSError, SystemExit):  # rich exits when the pipe to the log has closed
            self._note(message)

    def warn(self, topic: str, message: str) -> None:
        """At most one message a minute on a topic. Topics are constants, never a client's text."""
        quiet_until, missed = self._topics.get(topic, (0.0, 0))
        if time.monotonic() < quiet_until:
            self._topics[topic] = quiet_until, missed + 1
            return
        self._topics[topic] = time.monotonic() + QUIET_S, 0
        with suppress(OSError, SystemExit):
            self._warn(message + (f" ({missed} more like this since the last report.)" if missed else ""))
