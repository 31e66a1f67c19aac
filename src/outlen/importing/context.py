"""What goes with every row that is read: the user's options, the report for the user, and the row's source."""

import shlex
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from outlen.common import jsontext
from outlen.common.display import plural
from outlen.common.times import Moment, period
from outlen.errors import OutlenError, UsageError
from outlen.importing.columns import NAMES
from outlen.importing.values import Locale


@dataclass(frozen=True)
class ReadOptions:
    """What a user can say about a file when it cannot be told from the file itself."""

    columns: Mapping[str, str] = field(default_factory=dict)  # a trace's field -> the file's name for it
    tokenizer: str | None = None
    encoding: str | None = None
    decimal: str | None = None
    format: str | None = None
    keep: Collection[str] = ()  # columns to keep although they may hold an answer's text
    since: Moment | None = None  # these two apply where traces are chosen, as in `select_traces`
    until: Moment | None = None

    def __post_init__(self) -> None:
        period(self.since, self.until)
        for name in self.columns:
            if name not in NAMES:
                raise UsageError(f"In --column, {name!r} is not a field. Use one of {', '.join(NAMES)}.")
        if self.decimal not in (None, ".", ","):
            raise UsageError(f"{self.decimal!r} is not a decimal mark. Give --decimal '.' or ','.")
        if self.format not in (None, "csv", "tsv", "json", "jsonl", "parquet", "text"):
            raise UsageError(f"{self.format!r} is not a format. Give --format csv, tsv, json, jsonl, parquet or text.")
        try:
            "a".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise UsageError(f"{self.encoding!r} is not an encoding. Try cp1252, cp1251, shift_jis or gbk.") from None


_PLACES = 10  # kept for each reason, so that a million bad rows take no memory


@dataclass
class Problem:
    """One reason why rows or values of a file were left out, and the first places where it applied."""

    file: str
    reason: str  # the cause, and after a full stop what to do
    unit: str  # line, or for a file without lines, item or row
    example: str | None
    count: int = 0
    places: list[int] = field(default_factory=list)

    def describe(self, action: str) -> str:
        """The places, what was done, the cause with its example, and the advice."""
        places = ", ".join(map(str, self.places)) + (", ..." if len(self.places) == _PLACES < self.count else "")
        unit = f"{self.unit}s" if len(self.places) > 1 else self.unit
        cause, stop, advice = self.reason.partition(". ")
        if self.example:
            cause += f" (first: {self.example})" if self.count > 1 else f" ({self.example})"
        return f"{self.file}, {unit} {places}: {action}: {cause}{stop}{advice}."


Problems = dict[tuple[str, str], Problem]


def _add(problems: Problems, file: str, place: int, reason: str, example: str | None, unit: str) -> None:
    problem = problems.setdefault((file, reason), Problem(file, reason, unit, example))
    problem.count += 1
    if len(problem.places) < _PLACES and place not in problem.places:
        problem.places.append(place)


@dataclass
class ReadReport:
    """What reading found: how many rows were read and skipped, why, and where."""

    read: int = 0
    skipped: int = 0
    estimated: int = 0  # lengths that were estimated from the text
    notes: dict[str, None] = field(default_factory=dict)
    possible_counts: dict[str, None] = field(default_factory=dict)  # columns of the rows whose count was not found
    withheld: dict[str, None] = field(default_factory=dict)  # columns that may hold an answer's text
    skipped_rows: Problems = field(default_factory=dict)
    dropped_values: Problems = field(default_factory=dict)

    def skip(self, file: str, place: int, reason: str, example: str | None = None, unit: str = "line") -> None:
        """Count a row that could not be read."""
        self.skipped += 1
        _add(self.skipped_rows, file, place, reason, example, unit)

    def drop(self, file: str, place: int, reason: str, example: str | None = None, unit: str = "line") -> None:
        """A row was read without one of its optional values."""
        _add(self.dropped_values, file, place, reason, example, unit)

    def note(self, text: str) -> None:
        """Add a remark for the user, once however often it is made."""
        self.notes[text] = None

    def lines(self) -> list[str]:
        """What the user should be told. Empty when every row was read as it stood."""
        lines = self.details()
        return [*lines, f"Read {plural(self.read, 'row')} and skipped {self.skipped:,}."] if self.skipped else lines

    def details(self) -> list[str]:
        """`lines`, without the count of rows at the end."""
        lines = list(self.notes)
        lines += [item.describe(f"skipped {plural(item.count, 'row')}") for item in self.skipped_rows.values()]
        lines += [item.describe(f"left out {plural(item.count, 'value')}") for item in self.dropped_values.values()]
        if names := list(self.possible_counts):
            lines.append(
                f"{', '.join(names)} may be a token count. If it is the answer's, pass --tokens-column "
                f"{shlex.quote(names[0]) if len(names) == 1 else 'NAME'}."
            )
        if self.estimated:
            lack = "no token count under a known name" if names else "no token count"
            lines.append(
                f"{plural(self.estimated, 'answer')} had {lack}, so the length was estimated from the text "
                "and marked count_source=estimate. For exact counts, pass --tokenizer."
            )
        return lines


class RowSource:
    """A file or a DataFrame, as far as is needed to parse its values and to say where a bad one is."""

    def __init__(self, name: str, options: ReadOptions, report: ReadReport, unit: str = "line") -> None:
        self.name, self.options, self.report = name, options, report
        self.unit = unit  # what a place in it counts
        self.locale = Locale(options.decimal or ".")
        self.text_answers = 0  # how many more of the answers so far are texts than bare numbers
        # Most columns have few distinct cells, so each is parsed once: field -> cell -> value.
        self.parsed: defaultdict[str, dict[str | int, Any]] = defaultdict(dict)

    def note(self, text: str) -> None:
        self.report.note(f"{self.name}: {text}")

    def too_long(self, line: int, what: str = "record") -> OutlenError:
        return OutlenError(
            f"{self.name}: the {what} at line {line} is longer than the limit of {jsontext.MAX_RECORD:,} characters. "
            "Remove it, or save the file with one record on each line."
        )
