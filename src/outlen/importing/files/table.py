"""Rows from CSV and TSV, as people and spreadsheets save them."""

import csv
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from outlen.common import jsontext
from outlen.errors import OutlenError
from outlen.importing import values
from outlen.importing.columns import ColumnMap, listed, map_columns, plain
from outlen.importing.exchange import CUT_OFF, ONE_MESSAGE, BadRow, UnusableFile
from outlen.importing.files import spreadsheet
from outlen.importing.files.source import FENCE, PIECE, FileSource

_TITLE_LINES = 50
_TOTAL = re.compile(r"(?i:[ :]*(?:totals?|grandtotal|sum|summe|gesamt)[ :]*$)")


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    spaced: bool  # as in "prompt, output_tokens"
    columns: ColumnMap


def find_header(source: FileSource) -> Header | None:
    """The line and the delimiter that give the most known names, so that a title above the header does no harm."""
    found = []
    lines = ((n, line) for n, line in enumerate(source.head(), 1) if line.strip(" \t\r\n,;|") and len(line) < 2**16)
    for number, line in itertools.islice(lines, _TITLE_LINES):
        for mark in ",\t;|":
            names = [name.strip() for name in next(csv.reader([line], delimiter=mark, skipinitialspace=True))]
            found.append(Header(number, mark, names, mark + " " in line, map_columns(names, source.options.columns)))
        if any(header.columns.has_prompt and header.columns.has_length for header in found):
            break
    return max(
        found, key=lambda h: (h.columns.has_prompt, max(1, len(h.columns.fields)), any(h.names[1:])), default=None
    )


def table_rows(source: FileSource, need_lengths: bool) -> Iterator[tuple[int, Any]]:
    """Each row as a dict, or a `BadRow`, with its line. This also sets the source's locale."""
    csv.field_size_limit(max(csv.field_size_limit(), jsontext.MAX_RECORD))
    if not (header := find_header(source)):
        raise UnusableFile(f"{source.name} has no header row. Add one, such as prompt,output_tokens.")
    _check_header(source.name, header, need_lengths)
    sample: list[tuple[int, Any]] = []
    is_fenced = any(map(FENCE.fullmatch, source.head()[: header.line]))
    rows, size = _without_fences(_rows(source, header), is_fenced), 0
    while len(sample) < 2000 and size < 8 * PIECE and (item := next(rows, None)):
        sample.append(item)
        size += len(str(item))
    source.locale = _locale([row for _, row in sample if isinstance(row, dict)], header, source.options.decimal)
    return itertools.chain(sample, rows)


def _without_fences(rows: Iterator[tuple[int, Any]], is_fenced: bool) -> Iterator[tuple[int, Any]]:
    """If the table was pasted in a Markdown fence, what follows the closing one is prose, up to the next fence."""
    is_outside = False
    for number, row in rows:
        if row is FENCE:
            is_outside = is_fenced and not is_outside
        else:
            yield number, BadRow("text outside the Markdown fence") if is_outside else row


def _check_header(file: str, header: Header, need_lengths: bool) -> None:
    """Refuse a table whose columns cannot give what is needed, before any row is read."""
    names, found, columns = header.names, header.columns, f"Its columns are {listed(header.names)}."
    if found.missing:
        raise UnusableFile(f"{file} has no column named {found.missing[0]!r}. {columns} Name one of those.")
    if "spans" in names or any(name.startswith("attributes") for name in names):  # a tracing tool's table
        return
    if need_lengths and plain(found.speaker or "") == "role" and not found.has_length:
        raise UnusableFile(f"{file} has {ONE_MESSAGE}.")
    if not found.has_prompt:
        raise UnusableFile(
            f"{file} has no prompts, and outlen predicts from their text. {columns} If one of them holds "
            "the prompts, name it with --prompt-column. If that line is data, add a header row"
            + ("." if need_lengths else ", or pass --format text for one prompt a line.")
        )
    if need_lengths and not found.has_length and found.fields.keys().isdisjoint(("messages", "request")):
        raise UnusableFile(
            f"{file} has no token counts and no answers under names that outlen knows. {columns} Name the counts with "
            "--tokens-column or the answers with --column answer=NAME. To get answers for prompts, use "
            "`outlen collect-traces --prompts`."
        )
    for field in ("prompt", "output_tokens"):
        name = found.fields.get(field, "")
        alike = [other for other in names if name and plain(other) == plain(name)]
        if len(alike) > 1 and (field not in found.chosen or alike.count(name) > 1):
            raise OutlenError(f"{file} has {len(alike)} columns named {name!r}. Rename all but the right one.")


def _locale(rows: list[dict[str, Any]], header: Header, decimal: str | None) -> values.Locale:
    """The decimal mark and the order of dates that a table's first rows show."""

    def cells(*ends: str) -> list[str]:
        names = [name for field, name in header.columns.fields.items() if field.endswith(ends)]
        return [str(row.get(name)) for row in rows for name in names]

    numbers, counts = cells("put_tokens", "prompt_tokens", "_ms", "_s"), cells("put_tokens", "prompt_tokens")
    if decimal is None and header.delimiter == ",":
        decimal = values.decimal_mark(numbers) or "."
    elif decimal is None:
        decimal = values.decimal_mark(numbers, counts)
    return values.Locale(decimal, values.day_first(cells("time")))


class _Lines:
    """Feeds lines to the CSV parser, and remembers those of the row in hand, so that they can be read again."""

    def __init__(self, source: FileSource, skip: int) -> None:
        self._source, self._lines = source, itertools.islice(source.lines(), skip, None)
        self._again: list[tuple[int, str]] = []
        self.taken: list[tuple[int, str]] = []  # with their numbers

    def __iter__(self) -> Iterator[str]:
        size = 0  # of the row's lines after its first, with what it costs to keep each
        while item := self._again.pop() if self._again else next(self._lines, None):
            size = size + len(item[1]) + 64 if self.taken else 0
            if size > jsontext.MAX_RECORD:
                raise self._source.too_long(self.taken[0][0], "row (is a closing quote missing?)")
            self.taken.append(item)
            yield item[1]

    def drop_first(self) -> None:
        """Give up on the row's first line, and read its other lines again."""
        self._again += reversed(self.taken[1:])
        self.taken.clear()


def _rows(source: FileSource, header: Header) -> Iterator[tuple[int, Any]]:
    """The rows below the header, going on after each one whose quotes are wrong."""
    lines, width, reread = _Lines(source, skip=header.line), len(header.names), 0
    while True:
        try:
            yield from _strict_rows(source, header, lines)
            return
        except csv.Error as error:
            is_open = "end of data" in str(error)
        (number, line), *rest = lines.taken
        last_number = lines.taken[-1][0]
        fits_unquoted = all(len(_split(text, header)) == width for _, text in lines.taken[:2])
        if fits_unquoted and (not is_open or (rest and width > 1)):
            yield from _row(source, header, number, _split(line, header))  # the quote is text
        elif is_open:
            yield number, BadRow("cut off, or a quote is never closed. Check its quotes", f"up to line {last_number}")
            return
        else:
            yield number, BadRow('a stray quote. Inside quotes, write one as ""')
        reread += len(rest)
        if reread > 10 * last_number:
            raise OutlenError(f"{source.name} has unbalanced quotes from line {number}. Export it again.")
        lines.drop_first()


def _strict_rows(source: FileSource, header: Header, lines: _Lines) -> Iterator[tuple[int, Any]]:
    """Rows up to the first csv.Error. A lenient parser would let a stray quote swallow the rows after it in silence."""
    names, width, taken = header.names, len(header.names), lines.taken
    is_foreign = "format_version" not in header.columns.fields
    # A first cell that is blank, or may start a row of totals or the header again.
    unusual = re.compile(rf'{_TOTAL.pattern}|[\s\ufeff"]*+(?:{re.escape(names[0])}|```|~~~)?[\s"]*+$')
    for cells in csv.reader(lines, delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True):
        number, last = taken[0][0], taken[-1][1]
        is_full = len(cells) == width > 1 and len(taken) == 1 and last[-1] == "\n"
        if is_full and is_foreign and not unusual.match(cells[0]):  # nearly every row
            yield number, dict(zip(names, cells, strict=False))
        else:
            if width == 1 and len(taken) == 1 and len(cells) > 1:  # in a single column, a comma is text
                cells = _split(last, header)
            yield from _row(source, header, number, cells, is_whole=last[-1] in "\r\n")
        taken.clear()


def _split(line: str, header: Header) -> list[str]:
    """The cells of a line that was written without quoting."""
    text = line.rstrip("\r\n")
    return text.split(header.delimiter) if len(header.names) > 1 else [text]


def _row(
    source: FileSource, header: Header, number: int, cells: list[str], is_whole: bool = True
) -> Iterator[tuple[int, Any]]:
    """The row for cells that need a closer look: a dict, a `BadRow`, `FENCE`, or none at all."""
    names, fields = header.names, header.columns.fields
    row = dict(itertools.zip_longest(names, cells[: len(names)], fillvalue=""))
    if not "".join(cells).strip(" \t\r\n\x1a\0") or [cell.strip(' \ufeff"') for cell in cells] == names:
        return  # joined files have their header again
    if FENCE.fullmatch("".join(cells)):
        yield number, FENCE
    elif "".join(cells[len(names) :]).strip():
        yield number, BadRow(f"more cells than the header has. Put quotes around text with {header.delimiter!r} in it")
    elif not is_whole and (len(cells) < len(names) or source.cut_off):
        yield number, BadRow(CUT_OFF)
    elif _TOTAL.match(cells[0]) and row.get(fields.get("prompt", ""), "") in ("", cells[0]):
        yield number, BadRow("a row of totals")
    elif "format_version" in fields:
        yield number, spreadsheet.decode(row)
    else:
        if not is_whole and names[-1] == fields.get("output_tokens"):
            source.note(
                f"line {number} has no line end. If the file was cut there, its count may lack digits. Check it."
            )
        # Line ends inside a cell are the saving program's, like those between rows.
        yield number, {name: cell.replace("\r\n", "\n").replace("\r", "\n") for name, cell in row.items()}
