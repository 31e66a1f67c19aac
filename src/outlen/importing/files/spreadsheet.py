"""Traces as CSV that a spreadsheet shows as it is, and that reads back the same."""

import csv
import functools
import io
import re
from typing import Any

from outlen.common.jsontext import dumps
from outlen.importing.columns import plain
from outlen.importing.values import embedded
from outlen.protocols.values import as_dict
from outlen.traces.record import FIRST_FIELDS

# These never change, so any release can add to any release's file. Newer fields go in `extra`.
_COLUMNS = ("format_version", *FIRST_FIELDS, "extra")
# The byte-order mark tells Excel that this is UTF-8.
HEADER = ("\ufeff" + ",".join(_COLUMNS) + "\r\n").encode()

# What a spreadsheet would run as a formula or turn into a number, a date or a flag; and our own escape.
_NOT_TEXT = re.compile(
    r"['\t\r\n\ufeff]|\s*+(?:[=+@＝＋－＠-]|#[A-Z]|(?:true|false)\s*$|[$€£(.]*+[0-9][0-9\s.,/:%)eapm+-]*+$)",
    re.IGNORECASE,
)


def _cell(value: Any) -> Any:
    if isinstance(value, bool | list | tuple | dict):
        return dumps(value).decode()
    if isinstance(value, str) and (not value or _NOT_TEXT.match(value)):
        return "'" + value
    return value


def encode(row: dict[str, Any]) -> bytes:
    """The record for a trace's JSON object, which is used up."""
    line = io.StringIO()
    # All text is quoted, so a spreadsheet that splits on semicolons or tabs finds no cell boundary inside it.
    writer = csv.writer(line, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow([*(_cell(row.pop(name, None)) for name in _COLUMNS[:-1]), _cell(row or None)])
    return line.getvalue().encode("utf-8", "replace")


@functools.lru_cache(256)
def _own_name(name: str) -> str:
    return next((own for own in _COLUMNS if plain(own) == plain(name)), name)


def decode(cells: dict[str, str]) -> dict[str, Any]:
    """Undo `encode`, for a file that has a `format_version` column."""
    row = {_own_name(name): cell.removeprefix("'") for name, cell in cells.items() if name and cell}
    return as_dict(embedded(row.pop("extra", None))) | row
