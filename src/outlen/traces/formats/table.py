"""Rows from CSV and TSV, as people and spreadsheets save them."""

import csv
import itertools
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from outlen.common import limits
from outlen.errors import OutlenError
from outlen.traces.formats import Bad, Unusable, spreadsheet, values
from outlen.traces.formats.columns import Plan, listed, plain, plan
from outlen.traces.formats.source import PIECE, Source

_TITLE_LINES = 50
_TOTALS = frozenset({"total", "totals", "grandtotal", "sum", "summe", "gesamt"})

Records = Iterator[tuple[int, list[str] | Bad]]


@dataclass(frozen=True)
class Header:
    line: int
    delimiter: str
    names: list[str]
    spaced: bool  # as in "prompt, output_tokens"
    plan: Plan


def find_header(source: Source) -> Header | None:
    """The line and the delimiter that give the most known names, so that a title above the header does no harm."""
    candidates = []
    lines = ((number, line) for number, line in enumerate(source.head(), 1) if line.strip(" \t\r\n,;|"))
    for number, line in itertools.islice(lines, _TITLE_LINES):
        for delimiter in ",\t;|":
            if len(line) > 2**16 or (delimiter != "," and delimiter not in line):
                continue
            with suppress(csv.Error):
                names = [name.strip() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
                found = plan(names, source.options.columns)
                candidates.append(Header(number, delimiter, names, delimiter + " " in line, found))
        if any(header.plan.has_prompt and header.plan.has_length for header in candidates):
            break

    def merit(header: Header) -> tuple[bool, int, int]:
        known = len(header.plan.fields)
        return header.plan.has_prompt, known, min(2, sum(map(bool, header.names)))

    return max(candidates, key=merit, default=None)


def table_rows(source: Source, need_lengths: bool) -> Iterator[tuple[int, Any]]:
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_RECORD))
    if not (header := find_header(source)):
        raise Unusable(f"{source.name} has no header row. Add one, such as prompt,output_tokens.")
    _check(source, header, need_lengths)
    records = _records(source, header)
    sample: list[tuple[int, list[str] | Bad]] = []
    size = 0
    for record in records:
        sample.append(record)
        size += sum(map(len, record[1])) if isinstance(record[1], list) else 0
        if len(sample) >= 2000 or size > 8 * PIECE:
            break
    source.locale = _locale(source, header, [cells for _, cells in sample if isinstance(cells, list)])

    names, fields = header.names, header.plan.fields
    for number, cells in itertools.chain(sample, records):
        if isinstance(cells, Bad):
            yield number, cells
        elif any(map(str.strip, cells[len(names) :])):
            yield number, Bad(f"more cells than the header has; put quotes around text with {header.delimiter!r} in it")
        elif any(map(str.strip, cells)) and not _repeats(cells, names):
            row = dict(itertools.zip_longest(names, cells[: len(names)], fillvalue=""))
            if _is_total(cells, row, fields):
                yield number, Bad("a row of totals")
            elif "format_version" in fields:
                yield number, spreadsheet.decode(row)
            else:
                # Line ends inside a cell are the saving program's, like those between rows.
                yield number, {name: _unix(cell) if "\r" in cell else cell for name, cell in row.items()}


def _unix(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _repeats(cells: list[str], names: list[str]) -> bool:
    """Joined files have their header again, perhaps after a byte-order mark."""
    return names[0] in cells[0] and [cell.strip(' \ufeff"') for cell in cells] == names


def _is_total(cells: list[str], row: dict[str, str], fields: dict[str, str]) -> bool:
    return cells[0].strip(" :").lower() in _TOTALS and row.get(fields.get("prompt", ""), "") in ("", cells[0])


def _check(source: Source, header: Header, need_lengths: bool) -> None:
    columns = f"Its columns are: {listed(header.names)}."
    if header.plan.missing:
        raise Unusable(f"{source.name} has no column named {header.plan.missing[0]!r}. {columns}")
    if not header.plan.has_prompt:
        raise Unusable(
            f"{source.name} has no prompts, and outlen predicts from their text. {columns} If one of them holds "
            "the prompts, name it with --prompt-column. If that line is data, add a header row"
            + ("." if need_lengths else ", or pass --format text for one prompt a line.")
        )
    if need_lengths and not header.plan.has_length and header.plan.fields.keys().isdisjoint(("messages", "request")):
        raise Unusable(
            f"{source.name} has no token counts and no answers. {columns} Name the counts with --tokens-column or "
            "the answers with --column answer=NAME. To get answers for prompts, use `outlen collect-traces --prompts`."
        )
    for field in ("prompt", "output_tokens"):
        name = header.plan.fields.get(field)
        alike = [other for other in header.names if name and plain(other) == plain(name)]
        if len(alike) > 1 and (field not in source.options.columns or alike.count(name or "") > 1):
            raise OutlenError(f"{source.name} has {len(alike)} columns named {name!r}. Rename all but the right one.")


def _locale(source: Source, header: Header, sample: list[list[str]]) -> values.Locale:
    def cells(*fields: str) -> list[str]:
        places = [header.names.index(header.plan.fields[field]) for field in fields if field in header.plan.fields]
        return [row[place] for row in sample for place in places if place < len(row)]

    counts = cells("output_tokens", "prompt_tokens")
    numbers = counts + cells(*(field for field in header.plan.fields if field.endswith(("_ms", "_s"))))
    if header.delimiter == ",":
        decimal: str | None = values.decimal_mark(numbers) or "."
    else:
        decimal = values.decimal_mark(numbers, counts)
    return values.Locale(source.options.decimal or decimal, values.day_first(cells("time")))


def _records(source: Source, header: Header) -> Records:
    """Parsed strictly, because a lenient parser lets one stray quote swallow the rows after it in silence."""
    lines = itertools.islice(source.lines(), header.line, None)
    again: deque[tuple[int, str]] = deque()
    taken: list[tuple[int, str]] = []
    size = reread = 0
    width, delimiter = len(header.names), header.delimiter

    def feed() -> Iterator[str]:
        nonlocal size
        while item := again.popleft() if again else next(lines, None):
            taken.append(item)
            if (size := size + len(item[1]) + 64 * (len(taken) > 1)) > limits.MAX_RECORD:
                raise source.too_long(taken[0][0], "row (is a closing quote missing?)")
            yield item[1]

    def split(line: str) -> list[str]:
        return [line.rstrip("\r\n")] if width == 1 else line.rstrip("\r\n").split(delimiter)

    while True:
        try:
            for cells in csv.reader(feed(), delimiter=delimiter, skipinitialspace=header.spaced, strict=True):
                number, last = taken[0][0], taken[-1][1]
                if width == 1 and len(taken) == 1 and len(cells) > 1:
                    cells = split(last)
                yield number, cells if last[-1] in "\r\n" else _last_record(source, header, number, cells)
                taken.clear()
                size = 0
            return
        except csv.Error as error:
            (number, line), rest = taken[0], taken[1:]
            is_open = "end of data" in str(error)
            if (
                (rest or not is_open)
                and all(len(split(text)) == width for _, text in taken[:2])
                and not (is_open and width == 1)
            ):
                yield number, split(line)  # written without quoting, so the quote is part of the text
            elif is_open:
                yield number, Bad("cut off, or a quote is never closed", f"it runs to line {taken[-1][0]}")
                return
            else:
                yield number, Bad('a stray quote; inside quotes, write one as ""')
            if (reread := reread + len(rest)) > 10 * taken[-1][0]:
                raise OutlenError(f"{source.name} has unbalanced quotes from line {number}. Export it again.") from None
            again.extendleft(reversed(rest))
            taken.clear()
            size = 0


def _last_record(source: Source, header: Header, number: int, cells: list[str]) -> list[str] | Bad:
    """A row without a line end: many programs write one, and so does a crash."""
    if not "".join(cells).strip(" \t\x1a\0"):
        return []
    if len(cells) < len(header.names) or source.cut_off:
        return Bad("cut off, as by a crash")
    if header.names[-1] == header.plan.fields.get("output_tokens"):
        source.note(f"line {number} has no line end. If the file was cut off there, its count may be missing digits.")
    return cells
