"""Ages and moments as people type them: `--since 7d`, `--until 2026-03-14`."""

import re
import time
from datetime import UTC, date, datetime, timedelta

from outlen.errors import UsageError

Moment = str | date | timedelta | float
"""An age, a date or a time. A number is seconds since the epoch."""

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_AGE = re.compile(r"([0-9]{1,9}(?:\.[0-9]+)?) ?([smhdw])")


def parse_age(text: str) -> float:
    """Seconds in an age such as "30d"."""
    match = _AGE.fullmatch(text.strip())
    if not match:
        raise UsageError(f"{text!r} is not an age. Give a number and one of s, m (minutes), h, d or w, such as 30d.")
    return float(match[1]) * _UNITS[match[2]]


def period(since: Moment | None, until: Moment | None) -> tuple[float, float]:
    """Seconds since the epoch: the first is in the period and the second is not. A date counts as its whole day."""
    start = float("-inf") if since is None else _seconds(since, "--since", end_of_day=False)
    end = float("inf") if until is None else _seconds(until, "--until", end_of_day=True)
    if start >= end:
        raise UsageError(f"--since {since} is not before --until {until}, so no trace could match. Swap them.")
    return start, end


def _seconds(moment: Moment, flag: str, end_of_day: bool) -> float:
    if isinstance(moment, int | float):
        return moment
    if isinstance(moment, timedelta):
        return time.time() - moment.total_seconds()
    text = moment.isoformat() if isinstance(moment, date) else str(moment).strip()
    if _AGE.fullmatch(text):
        return time.time() - parse_age(text)
    try:
        found = datetime.fromisoformat(text if text.isascii() and "-" in text else "")
        # Traces are in UTC, and so is every date that outlen prints.
        found = found if found.tzinfo else found.replace(tzinfo=UTC)
        if end_of_day and len(text) <= len("2026-03-14"):
            found += timedelta(days=1)
        return found.timestamp()
    except (ValueError, OverflowError):
        raise UsageError(
            f"{flag} {text!r} is not an age, a date or a time. Give one such as 7d, 2026-03-14 or 2026-03-14T09:30."
        ) from None


def now() -> str:
    """The present moment, as `Trace.time` spells it."""
    return datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
