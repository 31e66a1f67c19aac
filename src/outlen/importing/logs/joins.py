"""Formats whose rows make sense only together. Rows wait in a temporary database, so memory stays flat."""

import sqlite3
from collections.abc import Iterator
from typing import Any

from outlen.common.jsontext import dumps, loads
from outlen.errors import OutlenError
from outlen.importing.context import ReadReport, RowSource
from outlen.importing.exchange import NO_PROMPT, BadRow, LoggedExchange, UnusableFile, known
from outlen.importing.logs.bodies import reply_fields
from outlen.importing.logs.chats import body_fields
from outlen.importing.logs.otel import Span, llm_spans, span_fields
from outlen.protocols.values import as_dict, first

_NO_CONTENT = f"{NO_PROMPT} in the span. To log prompts, set OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
_TABLES = """
create table halves (key text primary key, is_request int, file text, place int, unit text, row blob);
create table spans (trace, id, parent, counts, start, stop, has_prompt, place, span, unique (trace, id));
create index by_parent on spans (trace, parent);
create index by_counts on spans (trace, counts, start);
"""
# Agent frameworks wrap a call in spans of their own that repeat its counts. The innermost with a prompt is the call.
_CALLS = """
select place, span, exists (
    select 1 from spans b indexed by by_parent
    where b.trace = a.trace and b.parent = a.id and b.has_prompt >= a.has_prompt
) or exists (
    select 1 from spans b indexed by by_counts
    where b.trace = a.trace and b.counts = a.counts and b.start between a.start and a.stop
    and b.stop <= a.stop and b.stop - b.start < a.stop - a.start and b.parent != a.parent
    and b.has_prompt >= a.has_prompt
) from spans a order by start, rowid
"""


def is_batch(row: dict[str, Any]) -> bool:
    return "custom_id" in row and "prompt" not in row and (batch_request(row) is not None or _is_result(row))


def _is_result(row: dict[str, Any]) -> bool:
    return any(isinstance(row.get(name), dict) for name in ("response", "result", "error"))


def batch_request(row: dict[str, Any]) -> dict[str, Any] | None:
    return as_dict(first(row, "body", "params")) or None


def _batch_exchange(request: dict[str, Any], result: dict[str, Any]) -> LoggedExchange:
    response = as_dict(first(result, "response", "result"))
    fields = body_fields(batch_request(request) or {}) | reply_fields(as_dict(first(response, "body", "message")))
    status, error = first(response, "status_code", "type"), first(result, "error") or first(response, "error")
    return known(id=result.get("id"), status=status) | fields | known(error=error, route=request.get("url"))


class Joins:
    """Pairs a batch's requests with their results, and picks the LLM calls out of spans."""

    def __init__(self) -> None:
        # It is private, takes no file until it outgrows its cache, and is gone when it is closed.
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.executescript(_TABLES)

    def close(self) -> None:
        self._database.close()

    def add_half(self, row: dict[str, Any], source: RowSource, place: int) -> list[LoggedExchange]:
        """Take a line of a batch's input or output file, and return the exchange once both halves have come."""
        key, is_request = str(row["custom_id"]), batch_request(row) is not None
        query = "select is_request, file, row from halves where key = ?"
        other = self._database.execute(query, [key]).fetchone()
        if other is None:
            record = [key, is_request, source.name, place, source.unit, dumps(row)]
            self._database.execute("insert into halves values (?, ?, ?, ?, ?, ?)", record)
            return []
        if other[0] == is_request:
            raise OutlenError(
                f"{source.name}, {source.unit} {place}: custom_id {key[:60]!r} is also in {other[1]}, so requests and "
                "results cannot be paired. Give one batch's input and output files at a time."
            )
        self._database.execute("delete from halves where key = ?", [key])
        return [_batch_exchange(row, loads(other[2])) if is_request else _batch_exchange(loads(other[2]), row)]

    def report_unpaired(self, report: ReadReport) -> None:
        query = "select is_request, file, place, unit from halves order by rowid"
        for is_request, file, place, unit in self._database.execute(query):
            lack, other = ("no answer", "output") if is_request else (NO_PROMPT, "input")
            report.skip(file, place, f"{lack} with this custom_id. Give the batch's {other} file too", unit=unit)

    def add_spans(self, row: dict[str, Any], place: int) -> None:
        for span in llm_spans(row):
            fields = span_fields(span)
            counts = f"{fields.get('prompt_tokens')} {fields['output_tokens']}" if "output_tokens" in fields else None
            record = [span.trace, span.id, span.parent, counts, span.start, span.stop, "prompt" in fields, place]
            query = "insert or ignore into spans values (?, ?, ?, ?, ?, ?, ?, ?, ?)"
            self._database.execute(query, [*record, dumps(span)])

    def calls(self, source: RowSource) -> Iterator[tuple[int, LoggedExchange | BadRow]]:
        """The LLM calls among a file's spans, in order of time. Raises UnusableFile if there are none."""
        for place, stored, is_wrapper in self._database.execute(_CALLS):
            if is_wrapper:
                source.note("spans that only wrap another span's LLM call were passed over, so each call counts once.")
                continue
            span = Span(**loads(stored))
            fields = span_fields(span)
            yield place, fields if "prompt" in fields else BadRow(_NO_CONTENT, f"span {span.id}")
        if not self._database.execute("delete from spans").rowcount:
            raise UnusableFile(
                f"{source.name} has spans, but none is marked as an LLM call. Export spans that follow OpenTelemetry's "
                "GenAI conventions, OpenInference or MLflow."
            )
