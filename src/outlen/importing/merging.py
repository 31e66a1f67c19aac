"""Adding other files' traces to a trace file: new rows are added, and corrected ones replaced."""

import csv
import functools
import hashlib
import itertools
import os
import re
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import msgspec

from outlen.common.display import plural
from outlen.common.home import check_name, private_dir
from outlen.common.jsontext import dumps, loads
from outlen.errors import OutlenError, UsageError
from outlen.importing import columns
from outlen.importing.context import Problem
from outlen.importing.corrections import Destination, HashedRow, Log, content_hash, hash_row
from outlen.importing.exchange import UnusableFile
from outlen.importing.files import spreadsheet
from outlen.importing.logs import extras
from outlen.importing.read import IMPORT_REF, Paths, ReadOptions, ReadReport, list_files, located_traces
from outlen.importing.select import matching
from outlen.traces import store
from outlen.traces.in_memory import Records
from outlen.traces.masking import mask_trace
from outlen.traces.record import Trace, from_dict, notes_and_extra, parse_where
from outlen.traces.repeats import LONG, REACH, Repeats
from outlen.traces.store import GENERAL, read_lines, write_lines

_BATCH = REACH  # bytes appended at once. A prune may come between two batches, so none refers to another's texts.
_REDACTED = ":redacted"
_REF = re.compile(r"([0-9a-f]*):([0-9a-f]*):([0-9]{1,18})")  # the log's two hashes, and the row's place in it
_REF_START = f'"{IMPORT_REF}":"'.encode()
_log = functools.lru_cache(256)(Log)  # so that the rows of a log share one


@dataclass(frozen=True)
class Imported:
    """What an import did. `outlen import --json` prints it."""

    file: Path
    added: int
    replaced: int
    duplicates: int
    read: int
    skipped: int
    estimated: int
    skipped_rows: list[Problem]
    dropped_values: list[Problem]
    withheld: list[str]  # columns that may hold the text of answers or of earlier turns
    notes: list[str]
    messages: list[str]  # all of the above that the user should be told, in words


def _check_target(target: Path) -> None:
    is_special = str(target) == "-" or (target.exists() and not target.is_file())
    if is_special or target.suffix.lower() in (".gz", ".parquet", ".tsv", ".xlsx"):
        raise UsageError(f"--out {target} is not a file that outlen can add to. Name a .jsonl or .csv file.")
    if target.exists():
        with target.open("rb") as file:
            start = file.read(len(spreadsheet.HEADER))
        is_ours = start == spreadsheet.HEADER if _is_csv(target) else start.startswith(b'{"')
        if start and not is_ours:
            raise OutlenError(f"{target} exists and is not a trace file that outlen can add to. Choose another --out.")


@contextmanager
def _alone(target: Path) -> Iterator[None]:
    """Two imports at once would each miss what the other adds. Collectors are not held up."""
    marker = private_dir(target.parent) / f".{target.name}.importing"
    with store.locked(marker):
        try:
            yield
        finally:
            marker.unlink(missing_ok=True)


def import_traces(
    paths: Paths,
    domain: str | None = None,
    out: Path | None = None,
    where: Sequence[str] = (),
    options: ReadOptions | None = None,
    redact: bool = False,
) -> Imported:
    """Add the traces that `out`, or else the domain, does not have yet, and replace those that are corrected.

    Keys and passwords are masked, and with `redact` personal details too. If a file is refused, nothing changes.
    """
    if domain is not None:
        check_name(domain, "domain")
    parse_where(where)
    files = list_files(paths)
    target = out or store.import_file(domain or GENERAL)
    if out:
        _check_target(out)
    report = ReadReport()
    with _alone(target), tempfile.TemporaryFile(buffering=2**20, dir=target.parent) as staged:
        if not redact and _has_redacted_rows(target):
            redact = True  # or else a forgotten flag would bring back what was masked
            report.note(f"{target} was imported with --redact before, so personal details were masked again.")
        wanted = _stage(files, domain, where, options or ReadOptions(), redact, report, staged)
        existing = [out] if out else store.domain_files(domain or GENERAL)
        new, old = _compare(staged, wanted, [file for file in existing if file.exists()], target, redact)
        batches = _batches(itertools.compress(_rewound(staged), new), target)
        if old:
            _replace(target, old, batches)
        else:
            _append(target, batches)
    if report.withheld:
        report.note(
            f"Left out text that may be an answer or an earlier turn, under {columns.listed(report.withheld)}. "
            "To keep such a column, pass --keep NAME."
        )
    return Imported(
        file=target,
        added=sum(new) - len(old),
        replaced=len(old),
        duplicates=sum(map(sum, wanted)) - sum(new),
        read=report.read,
        skipped=report.skipped,
        estimated=report.estimated,
        skipped_rows=list(report.skipped_rows.values()),
        dropped_values=list(report.dropped_values.values()),
        withheld=list(report.withheld),
        notes=list(report.notes),
        messages=report.details(),
    )


def _stage(
    files: list[Path],
    domain: str | None,
    where: Sequence[str],
    options: ReadOptions,
    redact: bool,
    report: ReadReport,
    staged: IO[bytes],
) -> list[list[bool]]:
    """Write every trace to `staged` as it would be stored. Return for each file whether each passes the filters."""
    wanted: list[list[bool]] = []
    label, mark = None if domain == GENERAL else domain, _REDACTED if redact else ""

    def incoming() -> Iterator[Trace]:
        current, log = None, ""
        for source, place, trace in located_traces(files, options, report):
            if source is not current:
                current, log = source, ":".join(_identify(Path(source.name)))
                wanted.append([])
            labelled = msgspec.structs.replace(trace, domain=label or trace.domain, origin=trace.origin or "import")
            row = store.to_row(mask_trace(labelled, redact))
            row[IMPORT_REF] = f"{log}:{place}{mark}"
            staged.write(dumps(row) + b"\n")
            wanted[-1].append(False)
            yield trace  # filters see it as the log has it

    moved = 0
    for trace in matching(incoming(), None, where, report, options):
        wanted[-1][-1] = True
        if label and trace.domain not in (None, label):
            moved += 1
    if moved:
        report.note(
            f"{plural(moved, 'trace')} of other domains went into '{domain}'. "
            f"To take only those already marked so, use --where domain={domain}."
        )
    return wanted


def _identify(path: Path) -> Log:
    if not path.is_file():
        return Log()
    with path.open("rb") as file:
        content = hashlib.file_digest(file, "sha256")
    return Log(hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:10], content.hexdigest()[:10])


def _rewound(file: IO[bytes]) -> IO[bytes]:
    file.seek(0)
    return file


def _compare(
    staged: IO[bytes], wanted: list[list[bool]], existing: list[Path], target: Path, redact: bool
) -> tuple[list[bool], set[HashedRow]]:
    """Whether each staged line is to be written, and the stored rows that some of those replace."""
    passed = list(itertools.chain.from_iterable(wanted))
    if not existing and len(wanted) == 1:  # there is nothing to compare with
        return passed, set()
    stored: list[Path | Records] = list(existing)
    is_changed, unchanged = [True] * len(passed), Counter[Log]()
    if target in existing and not _is_csv(target):
        # Most lines of a log that is imported again are there as they stand, which is quicker to see than to compare.
        with target.open("rb") as lines:
            is_missing = [not found for found in _found_among(_rewound(staged), lines)]
        if not any(itertools.compress(is_missing, passed)):
            return [], set()
        if len(wanted) == 1:  # or else the other files must still be compared with those lines
            is_changed = is_missing
            stored[existing.index(target)] = Records(str(target), _other_rows(target, _rewound(staged), unchanged))
    destination = Destination(
        (
            row
            for file, path in zip(stored, existing, strict=True)
            for row in _stored_rows(file, path == target, redact)
        ),
        unchanged,
    )
    incoming = (
        hash_row(*_without_ref(from_dict(loads(line)))) if changed else None
        for line, changed in zip(_rewound(staged), is_changed, strict=True)
    )
    new = []
    for flags in wanted:
        rows = list(itertools.islice(incoming, len(flags)))
        added = destination.add(list(filter(None, rows)), list(filter(None, itertools.compress(rows, flags))))
        new += [row in added for row in rows]
    return new, destination.replaced


def _found_among(lines: Iterable[bytes], others: Iterable[bytes]) -> Iterator[bool]:
    """For each line, whether one of the others has the same trace from the same path. Each of those serves once."""

    def key(line: bytes) -> int:
        trace, _, ref = line.rpartition(_REF_START)
        return hash((trace, ref.partition(b":")[0]))

    left = Counter(map(key, others))
    for found in map(key, lines):
        yield left[found] > 0
        if left[found]:
            left[found] -= 1


def _other_rows(target: Path, staged: Iterable[bytes], unchanged: Counter[Log]) -> Iterator[Any]:
    """The target's rows that are not among the staged lines. Those that are get counted in `unchanged`."""
    with target.open("rb") as file:
        lines, again = itertools.tee(file)
        for line, is_staged in zip(read_lines(lines), _found_among(again, staged), strict=True):
            if line.row and is_staged:
                unchanged[_log(*line.row[IMPORT_REF].split(":")[:2])] += 1
            elif line.row:
                yield line.row


def _is_csv(target: Path) -> bool:
    return target.suffix.lower() == ".csv"


def _has_redacted_rows(target: Path) -> bool:
    if not target.exists():
        return False
    with target.open("rb") as lines:
        mark, name = _REDACTED.encode() + b'"', IMPORT_REF.encode()
        return any(mark in line and name in line for line in lines)


def _without_ref(trace: Trace) -> tuple[Trace, Log, int]:
    """A stored trace, the log that it was imported from, and its place there, which is -1 if unknown."""
    extra = dict(trace.extra or {})
    ref = _REF.match(str(extra.pop(IMPORT_REF, "")))
    trace = msgspec.structs.replace(trace, extra=extra or None)
    return (trace, _log(ref[1], ref[2]), int(ref[3])) if ref else (trace, Log(), -1)


def _read_stored(file: Path | Records) -> Iterator[tuple[int, Trace, Log, int]]:
    """Each trace's line, and what `_without_ref` gives for it."""
    with suppress(UnusableFile):
        for _, line, trace in located_traces(file, ReadOptions(keep=[IMPORT_REF])):
            yield line, *_without_ref(trace)


def _stored_rows(file: Path | Records, is_target: bool, redact: bool) -> Iterator[HashedRow]:
    """A file's rows, as they would be if they were imported now."""
    for _, trace, log, place in _read_stored(file):
        has_ref = place >= 0  # then its keys were masked when it was imported
        masked = trace if has_ref and not redact else mask_trace(trace, redact)
        row = hash_row(masked, log, place)
        row.is_fixed = not is_target or trace.origin is None
        if masked != trace:
            row.content, row.is_exposed = content_hash(trace), True
        elif not has_ref and trace.origin == "import":  # earlier releases kept sentences among the other columns
            row.is_exposed = any(map(extras.is_sentence, notes_and_extra(trace).values()))
        yield row


def _batches(lines: Iterable[bytes], target: Path) -> Iterator[bytes]:
    """Staged lines in the target's format, in batches of whole records."""
    is_csv, batch, repeats = _is_csv(target), bytearray(), Repeats()
    for line in lines:
        if is_csv:
            line = spreadsheet.encode(loads(line))
        elif len(line) > LONG:
            line = repeats.line(loads(line), len(batch))
        batch += line
        if len(batch) > _BATCH:
            yield bytes(batch)
            batch, repeats = bytearray(), Repeats()
    yield bytes(batch)


def _append(target: Path, batches: Iterable[bytes]) -> None:
    with store.TraceWriter(target):  # which creates the file, and at the end has the disk hold it
        if _is_csv(target) and not target.stat().st_size:
            store.append(target, spreadsheet.HEADER)
        for batch in batches:
            store.append(target.absolute(), batch)


def _replace(target: Path, old: set[HashedRow], batches: Iterable[bytes]) -> None:
    """Take out the old rows and add the new ones in one step. Even a line that cannot be read is kept."""
    with store.rewriting(target.resolve()) as (lines, copy):
        starts = _find(target, old)  # only now, since a prune may have moved them
        # Readers also count a lone carriage return as the end of a line.
        parts = (part for line in lines for part in line.splitlines(keepends=True))
        ended = (part if part.endswith((b"\n", b"\r")) else part + b"\n" for part in parts)
        if _is_csv(target):
            copy.writelines(_csv_without(ended, starts))
        else:
            write_lines((line for number, line in enumerate(read_lines(ended), 1) if number not in starts), copy)
        copy.writelines(batches)


def _find(target: Path, rows: set[HashedRow]) -> set[int]:
    """The numbers of the lines on which these stored rows start."""
    sought, starts = Counter((row.log, row.place, row.content) for row in rows), set()
    for line, trace, log, place in _read_stored(target):
        key = (log, place, content_hash(trace))
        if sought[key]:
            sought[key] -= 1
            starts.add(line)
    return starts


def _csv_without(lines: Iterable[bytes], starts: set[int]) -> Iterator[bytes]:
    """The lines of all the records but those that start on these lines. A record may span several."""
    numbered = enumerate(lines, 1)
    for number, line in numbered:
        if number in starts:
            rest = itertools.chain([line], (more for _, more in numbered))
            next(csv.reader(part.decode("utf-8", "replace") for part in rest))
        else:
            yield line
