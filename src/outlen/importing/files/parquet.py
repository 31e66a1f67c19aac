"""Rows from Parquet. A few bytes of it can stand for gigabytes, so each batch is measured before it is expanded."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from typing import IO, Any

import pyarrow
import pyarrow.compute
import pyarrow.parquet

from outlen.common import jsontext
from outlen.errors import OutlenError
from outlen.importing.files.source import PIECE, FileSource

RATIO, ALLOWANCE = 1000, 128 * 2**20
"""A file may unpack to this many times its size, plus this many bytes."""

_VALUE_BYTES = 64  # about what Python needs for the smallest value in a row
_BATCH_ROWS = 256


def parquet_rows(source: FileSource) -> Iterator[tuple[int, Any]]:
    source.unit = "row"
    with ExitStack() as stack:
        file: IO[bytes] | None = stack.enter_context(source.path.open("rb")) if source.path.is_file() else None
        if not file or file.read(4) != source.start[:4]:  # Parquet must seek, which gzip and pipes cannot
            file = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(source.binary, file)
        file_size = source.path.stat().st_size if source.path.is_file() else file.tell()
        try:
            batches = _batches(file, source.name, ALLOWANCE + RATIO * file_size)
            yield from enumerate((row for batch in batches for row in _rows(batch)), 1)
        except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
            raise OutlenError(
                f"{source.name} is not a whole Parquet file ({error}). Copy or export it again."
            ) from None


def _batches(file: IO[bytes], name: str, limit: int) -> Iterator[Any]:
    """Batches that each expand to at most `MAX_RECORD` bytes, and together to at most `limit`."""
    too_large = OutlenError(
        f"{name} unpacks to more than the limit of {RATIO:,} times its size plus {ALLOWANCE >> 20} MiB. "
        "If you trust the file, save it as JSONL first."
    )
    metadata = pyarrow.parquet.read_metadata(file)
    columns = [metadata.schema.column(at) for at in range(metadata.num_columns)]
    groups = [metadata.row_group(at) for at in range(metadata.num_row_groups)]
    chunks = [(column, group.column(at)) for group in groups for at, column in enumerate(columns)]
    declared = (
        chunk.total_uncompressed_size + chunk.num_values * max(_VALUE_BYTES, column.length) for column, chunk in chunks
    )
    if sum(declared) > limit:
        raise too_large

    # Texts are read as dictionaries, which hold a repeated one once. Delta-encoded texts cannot be, and each of
    # them may be as large as its whole chunk, so fewer are read at a time.
    deltas = [chunk for _, chunk in chunks if {"DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"} & set(chunk.encodings)]
    texts = {column.path for column in columns if column.physical_type == "BYTE_ARRAY"}
    texts -= {chunk.path_in_schema for chunk in deltas}
    largest = max([1, *(chunk.total_uncompressed_size for chunk in deltas)])
    batch_rows = max(1, min(_BATCH_ROWS, jsontext.MAX_RECORD // largest))
    table = pyarrow.parquet.ParquetFile(file, read_dictionary=list(texts), buffer_size=PIECE, pre_buffer=False)

    total = number = 0
    for group in range(len(groups)):  # each has its own dictionaries
        for batch in table.iter_batches(batch_rows, row_groups=[group], use_threads=False):
            size = sum(map(_expanded_size, batch.columns))
            total += size
            if total > limit:
                raise too_large
            is_small = size <= jsontext.MAX_RECORD
            for part in [batch] if is_small else (batch.slice(at, 1) for at in range(len(batch))):
                if not is_small and sum(map(_expanded_size, part.columns)) > jsontext.MAX_RECORD:
                    raise OutlenError(
                        f"{name}: row {number + 1} is over the limit of {jsontext.MAX_RECORD:,} bytes. Remove it."
                    )
                number += len(part)
                yield part


def _expanded_size(array: Any) -> int:
    """The bytes that an array takes once every repeated text in it is written out."""
    if pyarrow.types.is_dictionary(array.type):
        lengths = pyarrow.compute.binary_length(array.dictionary).take(array.indices)
        return pyarrow.compute.sum(lengths).as_py() or 0
    if pyarrow.types.is_struct(array.type):
        return sum(map(_expanded_size, array.flatten()))
    if pyarrow.types.is_map(array.type):
        return _expanded_size(array.values[array.offsets[0].as_py() : array.offsets[-1].as_py()])
    if pyarrow.types.is_nested(array.type):
        return _expanded_size(array.flatten())
    return int(array.nbytes)


def _rows(batch: Any) -> list[dict[str, Any]]:
    columns = {}
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if pyarrow.types.is_timestamp(column.type):
            column = column.cast(pyarrow.timestamp("us"), safe=False)  # Python has no nanosecond times
        elif pyarrow.types.is_dictionary(column.type):
            column = column.dictionary_decode()  # much quicker than one value at a time
        columns[name] = column
    return list(pyarrow.RecordBatch.from_pydict(columns).to_pylist())
