"""Numbers, times and flags as files spell them."""

import ast
import math
import re
import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from email.utils import parsedate_to_datetime
from typing import Any

from outlen.common.jsontext import loads, well_formed

_BLANKS = frozenset({"", "na", "n/a", "#n/a", "nan", "nat", "<na>", "null", "none", "\\n", "-", "–", "—"})
_PLAIN = re.compile(r"[+-]?(?:[0-9]+[.,]?[0-9]*|[.,][0-9]+)(?:[eE][+-]?[0-9]{1,3})?")
_GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}([., '’\u00a0\u202f\u2009])[0-9]{3}(?:\1[0-9]{3})*(?:(?!\1)([.,])[0-9]+)?")
_EITHER = re.compile(r"[+-]?[1-9][0-9]{0,2}([.,])([0-9]{3})")
_DATE = re.compile(r"([0-9]{1,4})([./-])([0-9]{1,2})\2([0-9]{1,4})(?:,? +|T|$)(.*)")
_CLOCK = re.compile(r"(?:([0-9]{1,2}):([0-9]{2})(?::([0-9]{2}(?:[.,][0-9]+)?))?)? ?([AP]M)? ?(Z|[+-][0-9:]{2,5})?")
_WORDY_DATES = ("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d-%b-%Y", "%d-%b-%y")
_WIDE = {0x2212: "-"} | {code: chr(code - 0xFEE0) for code in range(0xFF0B, 0xFF1A)}
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


@dataclass(frozen=True)
class Locale:
    """A file's conventions. None is for one that the file leaves open."""

    decimal: str | None = "."
    day_first: bool | None = None


class Ambiguous(ValueError):
    """A number such as 1.000, in a file that does not show its decimal mark."""


def is_blank(value: Any) -> bool:
    """Whether a value that should be a number, a time or a flag is missing. Never used on a prompt."""
    if isinstance(value, str):
        return len(value) < 16 and value.strip().lower() in _BLANKS
    return value is None or (isinstance(value, float) and math.isnan(value))


def number(value: Any, decimal: str | None) -> float:
    if isinstance(value, str):
        result = _spelled_number(_ascii(value.strip()), decimal)
    elif isinstance(value, int | float | Decimal) and not isinstance(value, bool):
        result = float(min(max(value, -1e30), 1e30))
    else:
        raise ValueError("is not a number")
    if result < 0:
        raise ValueError("is negative")
    return result


def _ascii(text: str) -> str:
    return text if text.isascii() else text[:40].translate(_WIDE)


def without_unit(value: Any, unit: str) -> Any:
    """Drops the column's own unit, as in "412 tokens". Any other unit stays, and so is reported."""
    return value.strip().lower().removesuffix(unit) if isinstance(value, str) else value


def _spelled_number(text: str, decimal: str | None) -> float:
    if len(text) < 40:
        if either := _EITHER.fullmatch(text):
            if decimal is None:
                raise Ambiguous
            return float(text.replace(either[1], "." if either[1] == decimal else ""))
        if _PLAIN.fullmatch(text):
            return float(text.replace(",", "."))
        if grouped := _GROUPED.fullmatch(text):
            return float(text.replace(grouped[1], "").replace(",", "."))
    raise ValueError("is not a number")


def count(value: Any, decimal: str | None) -> int:
    result = value if type(value) is int and value >= 0 else number(value, decimal)
    if result >= 2**31:
        raise ValueError("is too large")
    if result != int(result):
        raise ValueError("is not a whole number")
    return int(result)


def decimal_mark(numbers: Iterable[str], counts: Iterable[str] = ()) -> str | None:
    """The decimal mark that these cells show. Counts are whole, so the mark in a count of 1.234 is not one."""
    marks = set()
    for text in map(str.strip, numbers):
        if len(text) < 40 and not _EITHER.fullmatch(text):
            if _PLAIN.fullmatch(text):
                marks |= {".", ","} & set(text)
            elif (grouped := _GROUPED.fullmatch(text)) and grouped[2]:
                marks.add(grouped[2])
    if not marks:
        matches = (_EITHER.fullmatch(text.strip()) for text in counts)
        marks = {"." if match[1] == "," else "," for match in matches if match and match[2] != "000"}
    return marks.pop() if len(marks) == 1 else None


def day_first(dates: Iterable[str]) -> bool | None:
    """Whether these dates put the day before the month, if one of them shows it."""
    pairs = [(int(m[1]), int(m[3])) for text in dates if (m := _DATE.match(text.strip())) and len(m[1]) < 3]
    orders = {one > 12 for one, two in pairs if max(one, two) > 12}
    return orders.pop() if len(orders) == 1 else None


def moment(value: Any, locale: Locale) -> datetime:
    """A time in UTC, which is also assumed where no zone is given."""
    try:
        found = _moment(value, locale)
        return found.astimezone(UTC) if found.tzinfo else found.replace(tzinfo=UTC)
    except OverflowError:
        raise ValueError("is not a date") from None


def _moment(value: Any, locale: Locale) -> datetime:
    if isinstance(value, date):
        return datetime.fromisoformat(value.isoformat())
    if not isinstance(value, str):
        return _counted_moment(number(value, None))
    text = " ".join(value[:80].upper().split()).removesuffix(" UTC")
    if _PLAIN.fullmatch(text) and not (len(text) == 8 and text.isdigit()):
        return _counted_moment(number(text, locale.decimal or "."))
    with suppress(ValueError):
        return datetime.fromisoformat(text)
    if match := _DATE.fullmatch(text):
        return _on(_numeric_date(match, locale), match[5])
    words = text.replace(",", " ").split()
    for pattern in _WORDY_DATES:
        size = pattern.count(" ") + 1
        with suppress(ValueError):
            return _on(datetime.strptime(" ".join(words[:size]), pattern), " ".join(words[size:]))
    with suppress(ValueError):
        return parsedate_to_datetime(text)
    raise ValueError("is not a date")


def _counted_moment(amount: float) -> datetime:
    if 36526 <= amount < 73051:  # a spreadsheet's day number, for the years 2000 to 2099
        return _EPOCH + timedelta(milliseconds=round((amount - 25569) * 86_400_000))
    for per_second in (1, 1e3, 1e6, 1e9):
        if 1e8 <= amount / per_second < 1e11:
            return _EPOCH + timedelta(seconds=amount / per_second)
    raise ValueError("is not a date")


def _numeric_date(match: re.Match[str], locale: Locale) -> datetime:
    one, two, three = int(match[1]), int(match[3]), int(match[4])
    if len(match[1]) == 4:
        year, month, day = one, two, three
    else:
        order = one > 12 if max(one, two) > 12 or one == two else match[2] == "." or locale.day_first
        if order is None:
            raise ValueError("could have the day or the month first; write it as YYYY-MM-DD")
        year, month, day = three + 2000 * (three < 100), *((two, one) if order else (one, two))
    try:
        return datetime(year, month, day)
    except ValueError:
        raise ValueError("is not a date") from None


def _on(day: datetime, clock: str) -> datetime:
    if match := _CLOCK.fullmatch(clock):
        hour = int(match[1] or 0)
        hour = hour % 12 + 12 * (match[4] == "PM") if match[4] else hour
        with suppress(ValueError):
            return datetime.fromisoformat(
                f"{day.date()}T{hour:02}:{match[2] or '00'}:{match[3] or '00'}{match[5] or ''}"
            )
    raise ValueError("is not a date")


def flag(value: Any) -> bool:
    spelled = str(value).strip().lower()
    if spelled in ("true", "t", "yes", "y", "on", "1", "1.0"):
        return True
    if spelled in ("false", "f", "no", "n", "off", "0", "0.0"):
        return False
    raise ValueError("is not true or false")


def text(value: Any) -> str:
    """A label, such as an id, which some files hold as a number."""
    if isinstance(value, dict | list | bytes):
        raise ValueError("is not text")
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def embedded(value: Any) -> Any:
    """A list or object that a cell holds as text: JSON, or Python's spelling, which pandas writes."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        with suppress(ValueError):
            return loads(value)
        if len(value) < 2**20:
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return well_formed(ast.literal_eval(value.strip()))
    return value
