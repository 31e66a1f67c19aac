"""Reading traces and prompts from files and folders in any format, a row at a time."""

import functools
import os
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from outlen.errors import OutlenError
from outlen.importing import values
from outlen.importing.columns import ColumnMap, map_columns
from outlen.importing.context import ReadOptions, ReadReport, RowSource
from outlen.importing.counting import token_counter
from outlen.importing.exchange import NO_PROMPT, UNKNOWN_LAYOUT, BadRow, LoggedExchange, UnusableFile
from outlen.importing.files.formats import SUFFIXES, rows
from outlen.importing.files.source import open_source
from outlen.importing.logs import calls, chats, exports, otel, plain
from outlen.importing.logs.checking import checked, respelled_trace, to_trace
from outlen.importing.logs.joins import Joins, batch_request, is_batch
from outlen.protocols.requests.parser import as_request, parse
from outlen.protocols.requests.shape import OPTIONS, Request, Shape, Tool, shape_of
from outlen.traces.in_memory import Data, Paths, Records, paths_or_records
from outlen.traces.record import FORMAT_VERSION, Trace, from_dict
from outlen.traces.repeats import REFERENCES, SHARING_VERSION, Originals, pad

__all__ = ["Data", "Paths", "PromptRow", "ReadOptions", "ReadReport", "iter_traces", "list_files", "read_prompts"]

Rows = Iterable[tuple[int, Any]]
Found = LoggedExchange | Trace | BadRow
T = TypeVar("T")

IMPORT_REF = "import_ref"
"""A stored row's note of the log that it came from. It belongs to the file, and is no part of the trace."""

_LONE_FIELDS = {"prompt", "group", "system", "max_tokens", "model", "thinking"}
_NOTHING_LOGGED = Trace(prompt="")


@dataclass(frozen=True)
class PromptRow:
    """A request that was read from a file, to predict for or to send again."""

    prompt: str
    logged: Trace = _NOTHING_LOGGED  # all that the row says of the request
    is_lone: bool = True  # whether it is a prompt with no history, whose counts follow from its text
    messages: list[dict[str, Any]] | None = None  # the whole request, when the row has one
    offered: tuple[Tool, ...] = ()
    schema: Any = None  # of the answer

    @property
    def shape(self) -> Shape:
        """All that a model may know. For a stored trace it is the trace, with counts of a history that is gone."""
        return shape_of(self.request) if self.is_lone else self.logged

    @functools.cached_property
    def request(self) -> Request:
        """What there is to send again. A stored trace has only its last question, and its tools' names."""
        request, logged = parse({"messages": self.messages}) if self.messages else as_request(self.prompt), self.logged
        options = {name: getattr(logged, name) for name in OPTIONS} | {
            "thinking": False if request.thinking is False else logged.wants_thinking,
            "answer_format": logged.answer_format if logged.answer_format in ("json", "schema") else None,
        }
        tools = self.offered or tuple(map(Tool, logged.tool_names or ()))
        system = logged.system or request.system
        return msgspec.structs.replace(request, system=system, tools=tools, llm=logged.llm, **options)


def list_files(paths: Paths) -> list[Path]:
    """Each file once, with a folder's data files in its place. "-" is standard input."""
    files: list[Path] = []
    for path in [Path(paths)] if isinstance(paths, str | os.PathLike) else map(Path, paths):
        if path.is_dir():
            found = [file for file in sorted(path.rglob("*")) if _is_data(file, path)]
            if not found:
                raise OutlenError(f"The folder {path} has no {', '.join(SUFFIXES)} files. Name the files themselves.")
            files += found
        elif path.exists() or str(path) == "-":
            files.append(path)
        else:
            raise OutlenError(f"{path} does not exist. Check the path.")
    unique: dict[Path, Path] = {}
    for file in files:
        unique.setdefault(file.resolve(), file)
    return list(unique.values())


def _is_data(file: Path, folder: Path) -> bool:
    is_hidden = any(part.startswith((".", "~$")) for part in file.relative_to(folder).parts)
    return Path(file.name.lower().removesuffix(".gz")).suffix in SUFFIXES and not is_hidden and file.is_file()


def iter_traces(paths: Data, options: ReadOptions | None = None, report: ReadReport | None = None) -> Iterator[Trace]:
    """Every trace, failed requests included. Bad rows go to `report`. If no row is good, that is an error."""
    return (trace for _, _, trace in located_traces(paths, options, report))


def located_traces(
    paths: Data, options: ReadOptions | None = None, report: ReadReport | None = None
) -> Iterator[tuple[RowSource, int, Trace]]:
    """`iter_traces`, with each trace's file and its place there."""
    options = options or ReadOptions()
    convert = functools.partial(to_trace, token_counter(options.tokenizer))
    return _Reader(options, report or ReadReport(), need_lengths=True).read(paths, convert)


def read_prompts(
    path: Data, options: ReadOptions | None = None, report: ReadReport | None = None
) -> Iterator[PromptRow]:
    """One prompt for each row, in order. A conversation gives its last request, or one for each counted answer."""
    reader = _Reader(options or ReadOptions(), report or ReadReport(), need_lengths=False)
    found = (row for _, _, row in reader.read(path, _prompt_row))
    return (PromptRow(row.prompt, row, is_lone=False) if isinstance(row, Trace) else row for row in found)


def _prompt_row(found: LoggedExchange, source: RowSource, place: int) -> PromptRow:
    messages = list(found["sent"]) if "sent" in found else None
    fields = checked(found, source, place, with_answer=False)
    if not messages and isinstance(text := found.get("prompt"), str) and text != fields["prompt"]:
        messages = [{"role": "user", "content": text}]  # the question's wrappers are sent again too
    is_lone = fields.keys() <= _LONE_FIELDS
    return PromptRow(
        fields["prompt"], Trace(**fields), is_lone, messages, found.get("offered", ()), found.get("schema")
    )


class _Reader:
    """One pass over some files, or over rows in memory."""

    def __init__(self, options: ReadOptions, report: ReadReport, need_lengths: bool) -> None:
        self.options, self.report, self.need_lengths = options, report, need_lengths
        self.joins = Joins()

    @contextmanager
    def _open(self, path: Path | Records) -> Iterator[tuple[RowSource, Rows]]:
        if isinstance(path, Records):
            yield RowSource(path.name, self.options, self.report, "row"), enumerate(path.rows)
        else:
            with open_source(path, self.options, self.report) as source:
                yield source, rows(source, self.need_lengths)

    def read(
        self, data: Data, convert: Callable[[LoggedExchange, RowSource, int], T]
    ) -> Iterator[tuple[RowSource, int, T | Trace]]:
        """Each stored trace, and what `convert` makes of each exchange, with its source and its place there."""
        report, given = self.report, paths_or_records(data)
        files: Sequence[Path | Records] = [given] if isinstance(given, Records) else list_files(given)
        read_before, skipped_before, unusable = report.read, report.skipped, False
        with closing(self.joins):
            for path in files:
                try:
                    with self._open(path) as (source, found_rows):
                        yield from self._converted(source, found_rows, convert)
                except UnusableFile as error:
                    if len(files) == 1:
                        raise
                    unusable = True
                    report.note(f"Nothing was read from one file. {error}")
                except sqlite3.Error as error:
                    raise OutlenError(
                        f"Reading {path} needs temporary space ({error}). Set TMPDIR to a folder with room."
                    ) from None
            self.joins.report_unpaired(report)
        if report.read == read_before and (unusable or report.skipped > skipped_before):
            subject = f"{source.name} has" if len(files) == 1 else "These files have"
            raise UnusableFile("\n".join([f"{subject} {_lack(report)}.", *report.details()]))

    def _converted(
        self, source: RowSource, found_rows: Rows, convert: Callable[[LoggedExchange, RowSource, int], T]
    ) -> Iterator[tuple[RowSource, int, T | Trace]]:
        for place, items in self._exchanges(source, found_rows):
            for found in items:
                try:
                    if isinstance(found, BadRow):
                        raise found
                    result = convert(found, source, place) if isinstance(found, dict) else found
                except BadRow as bad:
                    self.report.skip(source.name, place, bad.reason, bad.example, source.unit)
                else:
                    self.report.read += 1
                    yield source, place, result

    def _exchanges(self, source: RowSource, found_rows: Rows) -> Iterator[tuple[int, Iterable[Found]]]:
        """What each row holds, by the reader of its layout. Spans wait until the file's end."""
        has_spans, originals = False, Originals()
        for place, row in found_rows:
            if not isinstance(row, dict):
                yield place, [_not_an_object(row)]
            elif "format_version" in row and (stored := self._stored(row, originals, source, place)):
                yield place, [stored]
            elif (columns := map_columns(row, self.options.columns)).is_flat:
                yield place, plain.exchanges(row, columns, self.need_lengths)
            elif otel.is_otel(row):
                has_spans = True
                self.joins.add_spans(row, place)
            else:
                yield place, self._logged(row, columns, source, place)
        if has_spans:
            yield from ((place, [call]) for place, call in self.joins.calls(source))

    def _stored(self, row: dict[str, Any], originals: Originals, source: RowSource, place: int) -> Found | None:
        """The trace of a row that outlen wrote, with every unknown field. None if it is to be read as a log's row."""
        if values.is_blank(row["format_version"]):
            return None
        try:
            if row["format_version"] != FORMAT_VERSION:
                _check_version(row, source, place)
            if IMPORT_REF not in self.options.keep:
                row.pop(IMPORT_REF, None)
            if not originals.restore(row):
                pad(row)
                source.note(
                    "some rows repeat a long text from a row that is not in the file, as after `tail` or `grep`. "
                    "Only its two ends and its size are known, which is enough to predict and train."
                )
            if self.options.columns and not row.keys().isdisjoint(self.options.columns.values()):
                return None
            try:
                return from_dict(row)
            except msgspec.ValidationError:
                return respelled_trace(row, source, place, self.need_lengths)
        except BadRow as bad:
            return bad

    def _logged(self, row: dict[str, Any], columns: ColumnMap, source: RowSource, place: int) -> Iterable[Found]:
        if is_batch(row):
            if self.need_lengths:
                return self.joins.add_half(row, source, place)
            request = batch_request(row)
            return [chats.body_fields(request) if request else BadRow(f"{NO_PROMPT}. Give the batch's input file")]
        if "prompt" not in columns.chosen:
            if exports.is_open_webui(row):
                return exports.open_webui(row)
            if exports.is_chatgpt(row):
                return exports.chatgpt(row)
            if calls.is_record(row):
                return calls.exchanges(row, columns.chosen)
        if columns.missing and columns.has_prompt:
            source.note(f"some or all rows have no field named {columns.missing[0]!r}. Check its spelling.")
        return plain.exchanges(row, columns, every_answer=self.need_lengths)


def _not_an_object(row: Any) -> Found:
    if isinstance(row, str):
        return {"prompt": row}
    return row if isinstance(row, Trace | BadRow) else BadRow('not an object. Write each row as {"prompt": ...}')


def _lack(report: ReadReport) -> str:
    """Why no row could be read, in a few words."""
    reasons = [problem.reason for problem in report.skipped_rows.values()]
    if any(reason.startswith(UNKNOWN_LAYOUT) for reason in reasons):
        return UNKNOWN_LAYOUT
    if reasons and all(reason.startswith(NO_PROMPT) for reason in reasons):
        return "no prompts"
    return "no usable rows"


def _check_version(row: dict[str, Any], source: RowSource, place: int) -> None:
    """Refuse a row of a newer format, in which any field may mean something else."""
    try:
        version = values.number(row["format_version"], ".")
    except ValueError:
        raise BadRow("format_version is not a number") from None
    if version == SHARING_VERSION and isinstance(references := values.embedded(row.get(REFERENCES)), dict):
        row |= {"format_version": SHARING_VERSION, REFERENCES: references}
    elif version > FORMAT_VERSION:
        raise OutlenError(
            f"{source.name}, {source.unit} {place}: the trace has format_version {version:g}, and this outlen "
            f"reads version {FORMAT_VERSION}, and {SHARING_VERSION} with `{REFERENCES}`. Upgrade outlen to read it."
        )
