"""Adding other files' traces to a trace file, once."""

import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from outlen.common.home import check_name, domain_dir, private_dir
from outlen.errors import OutlenError, UsageError
from outlen.traces import store
from outlen.traces.formats import Unusable, spreadsheet
from outlen.traces.read import Paths, ReadOptions, ReadReport, list_files, read_traces, traces_by_file
from outlen.traces.record import FIELDS, Trace
from outlen.traces.report import plural
from outlen.traces.select import GENERAL, matching

_IDENTITY = tuple(name for name in FIELDS if name not in ("domain", "origin", "count_source", "output_tokens"))


@dataclass(frozen=True)
class Imported:
    file: Path
    added: int
    duplicates: int
    report: ReadReport


def _fingerprint(trace: Trace) -> int:
    """The same for a trace however it was imported. It lives only as long as this process."""
    is_counted = trace.id and trace.count_source in ("estimate", "tokenizer")
    # Unknown fields tell rows apart only where nothing better does: a later export may have more columns.
    extra = (
        None if trace.id or trace.time else sorted((name, str(value)) for name, value in (trace.extra or {}).items())
    )
    return hash(
        repr(([getattr(trace, name) for name in _IDENTITY], None if is_counted else trace.output_tokens, extra))
    )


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
    encode = spreadsheet.encode if is_csv else store.encode
    report = ReadReport()
    added = duplicates = moved = 0
    # A row is new when its file has more like it than the target has: twins stay, and a second import adds nothing.
    stored: Counter[int] = Counter()
    in_file: Counter[int] = Counter()

    def incoming() -> Iterator[Trace]:
        current = None
        for path, trace in traces_by_file(files, options, report):
            if path is not current:
                current = path
                in_file.clear()
            yield trace

    with _alone(target), tempfile.TemporaryFile(dir=target.parent) as staged:
        existing = [file for file in ([out] if out else store.domain_files(domain or GENERAL)) if file.exists()]
        with suppress(Unusable):
            stored.update(map(_fingerprint, read_traces(existing)))
        sizes = [0]  # of the batches to append, each of whole records
        for trace in matching(incoming(), None, where, report, options):
            key = _fingerprint(trace)
            in_file[key] += 1
            if in_file[key] <= stored[key]:
                duplicates += 1
                continue
            stored[key] += 1
            added += 1
            label = trace.domain if domain in (None, GENERAL) else domain
            moved += trace.domain not in (None, label)
            sizes[-1] += staged.write(
                encode(msgspec.structs.replace(trace, domain=label, origin=trace.origin or "import"))
            )
            if sizes[-1] > 2**20:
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
    return Imported(target, added, duplicates, report)
