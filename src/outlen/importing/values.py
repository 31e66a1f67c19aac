"""Numbers, times and flags as files spell them."""

import ast
import re
import unicodedata
import warnings
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Any, NamedTuple

from outlen.common.jsontext import loads, well_formed

_BLANKS = frozenset({"", "na", "n/a", "#n/a", "nan", "nat", "<na>", "null", "none", "\\n", "-", "–", "—"})
_PLAIN = re.compile(r"[+-]?(?:[0-9]+[.,]?[0-9]*|[.,][0-9]+)(?:[eE][+-]?[0-9]{1,3})?")
_GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}([., '’])[0-9]{3}(?:\1[0-9]{3})*(?:(?!\1)[.,][0-9]+)?")
_EITHER = re.compile(r"[+-]?[1-9][0-9]{0,2}([.,])([0-9]{3})")
_DATE = re.compile(r"\s*([0-9]{1,2})([./-])([0-9]{1,2})\2[0-9]")
_ZONE = re.compile(r"(?:GMT|UTC)(?=[+-])|\(.*")  # dateutil would take GMT+1 for an hour behind, as POSIX does
_FLAGS = dict.fromkeys(("true", "t", "yes", "y", "on", "1"), True) | dict.fromkeys(
    ("false", "f", "no", "n", "off", "0"), False
)
# NumPy prints no commas between objects, and names its nested arrays. Quoted text is matched only to be passed over.
_NUMPY = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")|(?<=\})(\s+)(?=\{)|array(?=\()|,\s+dtype=\w+""")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
# The zones that e-mail and HTTP dates may name, in hours. Other abbreviations stand for several.
_ZONES = {"UTC": 0, "GMT": 0, "EDT": -4, "EST": -5, "CDT": -5, "CST": -6, "MDT": -6, "MST": -7, "PDT": -7, "PST": -8}


class Locale(NamedTuple):
    decimal: str | None = "."  # None, here and below, is for what the file leaves open
    day_first: bool | None = None


class Ambiguous(ValueError):
    """A number such as 1.000, in a file that does not show its decimal mark."""


def is_blank(value: Any) -> bool:
    """Whether a value that should be a number, a time or a flag is missing. Never used on a prompt."""
    if isinstance(value, str):
        return len(value) < 16 and value.strip().lower() in _BLANKS
    return value is None or value != value


def number(value: Any, decimal: str | None, unit: str = "") -> float:
    """A number that is not negative, or ValueError. It may be followed by `unit`, as in "412 tokens"."""
    if isinstance(value, str) and len(value) < 50:
        if decimal == "." and value.replace(".", "", 1).isdecimal():
            return float(value)
        text = unicodedata.normalize("NFKC", value).strip().lower().removesuffix(unit).strip()
        if (either := _EITHER.fullmatch(text)) and decimal is None:
            raise Ambiguous
        if (grouped := _GROUPED.fullmatch(text)) and not (either and either[1] == decimal):
            text = text.replace(grouped[1], "")
        value = float(text.replace(",", ".")) if _PLAIN.fullmatch(text) else None
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal):
        raise ValueError("is not a number")
    if value < 0:
        raise ValueError("is negative")
    return float(min(value, 1e30))


def count(value: Any, decimal: str | None) -> int:
    """A whole number that a trace can hold. Raises ValueError."""
    result = number(value, decimal, "tokens")
    if result >= 2**31:
        raise ValueError("is too large")
    if not result.is_integer():
        raise ValueError("is not a whole number")
    return int(result)


def decimal_mark(numbers: Iterable[str], counts: Iterable[str] = ()) -> str | None:
    """The decimal mark that these cells show. Counts are whole, so the mark in a count of 1.234 is not one."""
    texts = [text for text in map(str.strip, numbers) if len(text) < 50 and not _EITHER.fullmatch(text)]
    ungrouped = (text.replace(m[1], "") if (m := _GROUPED.fullmatch(text)) else text for text in texts)
    marks = {".", ","} & set("".join(filter(_PLAIN.fullmatch, ungrouped)))
    if not marks:
        matches = (_EITHER.fullmatch(text.strip()) for text in counts)
        marks = {"." if match[1] == "," else "," for match in matches if match and match[2] != "000"}
    return marks.pop() if len(marks) == 1 else None


def day_first(dates: Iterable[str]) -> bool | None:
    """Whether these dates put the day before the month, if one of them shows it."""
    orders = {int(m[1]) > 12 for text in dates if (m := _DATE.match(text)) and max(int(m[1]), int(m[3])) > 12}
    return orders.pop() if len(orders) == 1 else None


def moment(value: Any, locale: Locale) -> datetime:
    """A time in UTC, which is also assumed where no zone is given."""
    text = value.isoformat() if isinstance(value, date) else str(value)[:80].strip()
    numeric = _DATE.match(text)
    order = numeric and (numeric[2] == "." or locale.day_first)
    if numeric and order is None and int(numeric[1]) != int(numeric[3]) and day_first([text]) is None:
        raise ValueError("could have the day or the month first. Write it as YYYY-MM-DD")
    try:
        if _PLAIN.fullmatch(text) and not (len(text) == 8 and text.isdigit()):
            amount = number(text, locale.decimal or ".")
            if 36526 <= amount < 73051:  # a spreadsheet's day number, for the years 2000 to 2099
                return _EPOCH + timedelta(milliseconds=round((amount - 25569) * 86_400_000))
            return _EPOCH + timedelta(0, min(amount / per for per in (1, 1e3, 1e6, 1e9) if 1e8 <= amount / per < 1e11))
        try:
            found = datetime.fromisoformat(text)
        except ValueError:
            from dateutil import parser

            found = parser.parse(_ZONE.sub("", text), default=datetime.min, dayfirst=bool(order), tzinfos=_offset)
        if found.year > 1:  # or else the text has none
            return found.astimezone(UTC) if found.tzinfo else datetime.combine(found, found.time(), UTC)
    except (ValueError, OverflowError, KeyError):
        pass
    raise ValueError("is not a date")


def _offset(name: str | None, offset: int | None) -> int | None:
    return _ZONES[name] * 3600 if name and offset is None else offset


def is_flag(value: Any) -> bool:
    return str(value).strip().lower().removesuffix(".0") in _FLAGS


def flag(value: Any) -> bool:
    if not is_flag(value):
        raise ValueError("is not true or false")
    return _FLAGS[str(value).strip().lower().removesuffix(".0")]


def text(value: Any) -> str:
    """A label, such as an id, which some files hold as a number."""
    if isinstance(value, (dict, list, bytes)):
        raise ValueError("is not text")
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def embedded(value: Any) -> Any:
    """A list or object that a cell holds as text: JSON, or Python's spelling, which pandas writes."""
    if isinstance(value, str) and value.startswith(('"{', '"[')):  # a logger may encode JSON twice
        with suppress(ValueError):
            return inner if isinstance(inner := embedded(loads(value)), dict | list) else value
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        with suppress(ValueError):
            return loads(value)
        with (
            suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError),
            warnings.catch_warnings(action="ignore"),
        ):
            if len(value) < 2**20 and value.rstrip().endswith(("]", "}")):
                spelled = _NUMPY.sub(lambda match: match[1] or ("," if match[2] else ""), value.strip())
                return well_formed(ast.literal_eval(spelled))
    return value
