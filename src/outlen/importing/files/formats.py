"""Telling a file's format, from its content where the name leaves it open, and reading its rows."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from outlen.common.jsontext import loads
from outlen.errors import needs_extra
from outlen.importing.exchange import UnusableFile
from outlen.importing.files.jsonrows import json_rows
from outlen.importing.files.source import FENCE, PIECE, FileSource
from outlen.importing.files.table import find_header, table_rows

SUFFIXES = {".csv": "csv", ".tsv": "csv", ".json": "json", ".jsonl": "json", ".ndjson": "json", ".parquet": "parquet"}


_FOREIGN = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "a spreadsheet or a zip archive. Save it as CSV, or unpack it",
    (b"SQLite format 3",): "an SQLite database. Export the chats or the table as JSON or CSV",
    (b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh91AY"): "compressed, but not with gzip. Unpack it",
    (b"version https://git-lfs",): "a Git LFS pointer. Fetch the data with `git lfs pull`",
}


def rows(source: FileSource, need_lengths: bool) -> Iterator[tuple[int, Any]]:
    """Each row with its place in the file. A row that cannot be parsed is a `BadRow`."""
    for marks, what in _FOREIGN.items():
        if source.start.startswith(marks):
            raise UnusableFile(f"{source.name} is {what}.")
    wanted = source.options.format
    kind = SUFFIXES.get(f".{wanted}", wanted) if wanted else _detect(source, need_lengths)
    if kind == "parquet":
        with needs_extra("import"):
            from outlen.importing.files.parquet import parquet_rows
        return parquet_rows(source)
    if kind == "json":
        return json_rows(source)
    if kind == "csv":
        return table_rows(source, need_lengths)
    lines = ((number, line.rstrip("\r\n").lstrip("\ufeff")) for number, line in source.lines())
    return ((number, line) for number, line in lines if line.strip() and not FENCE.fullmatch(line))


def _detect(source: FileSource, need_lengths: bool) -> str:
    if source.start.startswith(b"PAR1") or source.suffix == ".parquet":
        return "parquet"
    line = next((line for line in source.head() if line.strip() and not FENCE.fullmatch(line)), "")
    if not line:
        return "text"
    if SUFFIXES.get(source.suffix) == "json" or _looks_like_json(line):
        return "json"
    start = line if source.suffix in SUFFIXES else "".join(source.head())
    if start.strip("\0\r\n")[:512].count("\0") > 2:
        raise UnusableFile(f"{source.name} is not text. Save it as CSV, TSV, JSON, JSONL or Parquet.")
    if source.suffix in SUFFIXES or (len(line) < PIECE and (need_lengths or source.options.columns)):
        return "csv"
    header = find_header(source)  # Excel saves "Unicode Text" as a table named .txt
    if not (header and header.columns.has_prompt):
        return "text"
    # "Question, with a comma" is prose: a header has no space after its commas, or has a second known name.
    is_first = header.line == 1 and header.names[1:] and (len(header.columns.fields) > 1 or not header.spaced)
    return "csv" if is_first or "output_tokens" in header.columns.fields else "text"


def _looks_like_json(line: str) -> bool:
    text = line.strip()
    if text in ("[", "{") or text.startswith('[{"') or (text.startswith('{"') and len(line) >= PIECE):
        return True
    with suppress(ValueError):
        return isinstance(loads(text), dict)
    return False
