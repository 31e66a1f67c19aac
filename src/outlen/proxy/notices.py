"""Messages for the operator."""

import time
from collections.abc import Callable
from contextlib import suppress

from cachetools import LRUCache

QUIET_S = 60
SLOW_S = 2.0
SLOW_TIMES = 3
_SLOW_BY_NATURE = ("/api/pull", "/api/push", "/api/create", "/api/blobs/", "/models/load")


class Notices:
    """The operator's log.

    A fault that repeats with every request must not flood it, and a broken log must not fail a request.
    """

    def __init__(self, note: Callable[[str], None], warn: Callable[[str], None]) -> None:
        self._note, self._warn = note, warn
        self._topics: dict[str, tuple[float, int]] = {}
        self._slow: LRUCache[str, int] = LRUCache(1024)  # how often each path has been

    def note(self, message: str) -> None:
        """Log a message."""
        with suppress(OSError, SystemExit):  # rich exits when the pipe to the log has closed
            self._note(message)

    def warn(self, topic: str, message: str) -> None:
        """Log a warning, at most once a minute on a topic. Topics are constants, never a client's text."""
        quiet_until, missed = self._topics.get(topic, (0.0, 0))
        if time.monotonic() < quiet_until:
            self._topics[topic] = quiet_until, missed + 1
            return
        self._topics[topic] = time.monotonic() + QUIET_S, 0
        if missed:
            message += f" ({missed} more like this since the last report.)"
        with suppress(OSError, SystemExit):
            self._warn(message)

    def passed_through(self, raw_path: str, seconds: float) -> None:
        """Warn, once, of a route that keeps taking long: it may generate text in a form that outlen does not know."""
        path = raw_path.partition("?")[0][:200]
        if seconds < SLOW_S or any(name in path for name in _SLOW_BY_NATURE):
            return
        self._slow[path] = self._slow.get(path, 0) + 1
        if self._slow[path] == SLOW_TIMES:
            self.note(
                f"Warning: POST {path!a} keeps taking over {SLOW_S:g} s. outlen does not know that route, so it is "
                "neither queued nor recorded. If it generates text, use one that docs/recording.md lists."
            )
