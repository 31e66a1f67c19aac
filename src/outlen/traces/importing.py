"""Adding other files' traces to a trace file, once."""

import functools
import operator
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from outlen.common.home import check_name, domain_dir, private_dir
from outlen.errors import OutlenError, UsageError
from outlen.traces import store
from outlen.traces.formats import Unusable, columns, extras, spreadsheet
from outlen.traces.read import Paths, ReadOptions, ReadReport, list_files, read_traces, traces_by_file
from outlen.traces.record import LATER_FIELDS, Trace
from outlen.traces.repeats import REACH, Repeats
from outlen.traces.report import Problem, plural
from outlen.traces.select import GENERAL, matching

_BATCH = REACH  # bytes appended at once. A prune may come between two batches, so none refers to another's texts.
# What a log states, and not what outlen works out from it, which differs between releases.
_stated = operator.attrgetter(
    *("id", "time", "model", "source", "group", "prompt", "system", "samples", "max_tokens", "thinking", "latency_ms")
)
_named = operator.attrgetter("id", "time", "model", "prompt")
_later = operator.attrgetter(*LATER_FIELDS)
_NO_LATER = _later(Trace(prompt=""))


@dataclass(frozen=True)
class Imported:
    file: Path
    added: int
    duplicates: int
    read: int
    skipped: int
    estimated: int
    skipped_rows: list[Problem]
    dropped_values: list[Problem]
    withheld: list[str]  # columns that may hold the text of answers or of earlier turns
    notes: list[str]
    messages: list[str]  # all of the above that the user should be told, in words


def _fingerprints(trace: Trace) -> tuple[int, int]:
    """The same for a trace however it was imported; and without the fields that the first release did not have.

    They live only as long as this process.
    """
    is_counted = trace.id and trace.count_source in ("estimate", "tokenizer")
    # Other fields tell rows apart only where nothing better does: a later export may have more columns.
    labels = trace.extra and not (trace.id or trace.time) and _labels(trace.extra)
    first = hash(
        (
            (_named if trace.id and trace.time else _stated)(trace),
            None if is_counted else trace.output_tokens,
            labels or None,
        )
    )
    later = _later(trace)
    return first if later == _NO_LATER else hash((first, later)), first


def _labels(extra: dict[str, Any]) -> frozenset[tuple[str, str]]:
    names = _own_names(tuple(extra))
    return frozenset((name, str(extra[name])) for name in names if extras.is_plain(name, extra[name]))


@functools.lru_cache(256)
def _own_names(names: tuple[str, ...]) -> tuple[str, ...]:
    return columns.plan(names, {}).extras


def _check_target(target: Path) -> None:
    suffix = target.suffix.lower()
    if (
        suffix in (".gz", ".parquet", ".tsv", ".xlsx")
        or str(target) == "-"
        or (target.exists() and not target.is_file())
    ):
        raise UsageError(f"--out {target} is not a file that outlen can add to. Name a .jsonl or .csv file.")
    if target.exists():
        with target.open("rb") as file:
            start = file.read(len(spreadsheet.HEADER))
        is_ours = start == spreadsheet.HEADER if suffix == ".csv" else start.startswith(b'{"')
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
) -> Imported:
    """Add the traces that `out`, or else the domain, does not have yet. If a file is refused, none is added."""
    if domain is not None:
        check_name(domain, "domain")
    files = list_files(paths)
    target = out or domain_dir(domain or GENERAL) / "imported.jsonl"
    if out:
        _check_target(out)
    is_csv = target.suffix.lower() == ".csv"
    report = ReadReport()
    added = duplicates = moved = 0
    # A row is new when its file has more like it than the target has: twins stay, and a second import adds nothing.
    stored: dict[int, int] = {}
    in_file: dict[int, int] = {}

    def incoming() -> Iterator[Trace]:
        current = None
        for path, trace in traces_by_file(files, options, report):
            if path is not current:
                current = path
                in_file.clear()
            yield trace

    with _alone(target), tempfile.TemporaryFile(buffering=2**20, dir=target.parent) as staged:
        existing = [file for file in ([out] if out else store.domain_files(domain or GENERAL)) if file.exists()]
        with suppress(Unusable):
            stored = dict(Counter(_fingerprints(trace)[0] for trace in read_traces(existing)))
        repeats, sizes = Repeats(), [0]  # of the batches to append, each of whole records
        for trace in matching(incoming(), None, where, report, options):
            key, earlier = _fingerprints(trace)
            if (
                earlier != key
                and in_file.get(key, 0) >= stored.get(key, 0)
                and in_file.get(earlier, 0) < stored.get(earlier, 0)
            ):
                key = earlier
            seen = in_file[key] = in_file.get(key, 0) + 1
            if seen <= stored.get(key, 0):
                duplicates += 1
                continue
            stored[key] = seen
            added += 1
            label = trace.domain if domain in (None, GENERAL) else domain
            moved += trace.domain not in (None, label)
            trace = msgspec.structs.replace(trace, domain=label, origin=trace.origin or "import")
            sizes[-1] += staged.write(spreadsheet.encode(trace) if is_csv else store.encode(trace, repeats, sizes[-1]))
            if sizes[-1] > _BATCH:
                repeats = Repeats()
                sizes.append(0)
        staged.seek(0)
        with store.TraceWriter(target):
            if is_csv and not target.stat().st_size:
                store.append(target, spreadsheet.HEADER)
            for size in sizes:
                store.append(target.absolute(), staged.read(size))
    if moved:
        report.note(
            f"{plural(moved, 'trace')} of other domains went into '{domain}'. "
            f"To take only those already marked so, use --where domain={domain}."
        )
    if report.withheld:
        report.note(
            f"Left out text that may be an answer or an earlier turn, under {columns.listed(report.withheld)}. "
            "To keep such a column, pass --keep NAME."
        )
    return Imported(
        target,
        added,
        duplicates,
        report.read,
        report.skipped,
        report.counted["estimate"],
        list(report.skipped_rows.values()),
        list(report.dropped_values.values()),
        list(report.withheld),
        list(report.notes),
        report.details(),
    )
