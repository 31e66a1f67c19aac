"""Deleting old traces, while collectors go on appending."""

import os
import re
import stat
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import msgspec

from outlen.common.home import domain_dir
from outlen.common.jsontext import loads
from outlen.errors import OutlenError, UsageError
from outlen.traces.period import parse_age
from outlen.traces.read import list_files
from outlen.traces.record import Trace
from outlen.traces.repeats import SHARING_VERSION, Originals, Repeats
from outlen.traces.select import collected_domains
from outlen.traces.store import domain_files, locked

__all__ = ["Pruned", "files_to_prune", "parse_age", "prune"]

# Collectors write the time before the prompt, so a line that a crash cut short still shows its age.
_TIME = re.compile(rb'\{"format_version".{0,200}?"time": ?"([^"]{10,40})"')


class _Dated(msgspec.Struct):
    time: str | None = None


_decode = msgspec.json.Decoder(_Dated).decode


@dataclass
class Pruned:
    removed: int = 0
    kept: int = 0
    undated: int = 0  # those of the kept traces whose age is unknown


def files_to_prune(paths: list[Path], domain: str | None) -> list[Path]:
    """The given files, or one domain's, or every domain's. Never a bundled sample."""
    if paths and domain:
        raise UsageError("Give files or --domain, not both.")
    if paths:
        return list_files(paths)
    known = collected_domains()
    if domain and not domain_dir(domain).is_dir():
        raise OutlenError(f"There is no domain '{domain}'. Domains with traces: {', '.join(known) or 'none'}.")
    return [file for name in ([domain] if domain else known) for file in domain_files(name)]


def prune(paths: Iterable[str | os.PathLike[str]], max_age_s: float, dry_run: bool = False) -> Pruned:
    """Delete the traces that arrived more than `max_age_s` ago. Other traces stay as they are."""
    cutoff = time.time() - max_age_s
    files = [path for path in dict.fromkeys(Path(path).resolve() for path in paths) if path.exists()]
    for path in files:
        _check(path)
    total = Pruned()
    for path in files:
        counts = Pruned()
        with path.open("rb") as source:
            _sift(source, None, cutoff, counts)
        if counts.removed and not dry_run:
            counts = _rewrite(path, cutoff)
        total = Pruned(total.removed + counts.removed, total.kept + counts.kept, total.undated + counts.undated)
    return total


def _check(path: Path) -> None:
    start = b"?"
    if path.is_file():
        if path.suffix == ".jsonl":
            return  # even with a damaged first line, which must not put an end to retention
        with path.open("rb") as file:
            start = file.read(4096).removeprefix(b"\xef\xbb\xbf").lstrip()
    if start and not start.startswith(b"{"):
        raise OutlenError(f"{path} is not a trace file, so nothing was pruned. Only plain JSONL files can be pruned.")


def _arrival(line: bytes) -> float | None:
    try:
        spelled = _decode(line).time
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        match = _TIME.match(line)
        spelled = match[1].decode("ascii", "replace") if match else None
    return Trace(prompt="", time=spelled).timestamp


class _Copy:
    """The new file. A row that repeats the text of a deleted one gets it whole."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._originals, self._repeats = file, Originals(), Repeats()

    def take(self, line: bytes, is_kept: bool) -> None:
        row = None
        with suppress(ValueError):
            row = loads(line.removeprefix(b"\xef\xbb\xbf"))
        if isinstance(row, dict) and row.get("format_version"):
            is_repeat = row["format_version"] == SHARING_VERSION
            self._originals.restore(row)
            if is_kept:
                line = self._repeats.line(row, self._file.tell(), None if is_repeat else line)
        if is_kept:
            self._file.write(line)


def _sift(source: IO[bytes], target: _Copy | None, cutoff: float, counts: Pruned, end: int | None = None) -> None:
    """Copy the lines that stay. With `end`, stop before the first line that is not complete by that offset."""
    offset = source.tell()
    for line in source:
        if end is not None and (offset + len(line) > end or not line.endswith(b"\n")):
            source.seek(offset)
            return
        offset += len(line)
        if not line.strip():
            continue
        arrival = _arrival(line)
        is_kept = arrival is None or arrival >= cutoff
        counts.removed += not is_kept
        counts.kept += is_kept
        counts.undated += arrival is None
        if target:
            target.take(line, is_kept)


def _rewrite(path: Path, cutoff: float) -> Pruned:
    # One name for every prune: its lock keeps two apart, and the next one clears what a killed one left.
    scratch = path.with_name(f".{path.name}.pruning")
    counts = Pruned()
    with locked(scratch):
        replaced = False
        try:
            with locked(path):
                status = path.stat()  # no append is half done at this size
            with path.open("rb") as source, scratch.open("wb") as target:
                # The bulk is copied without the file's lock, so collectors wait only for the last few lines.
                copy = _Copy(target)
                _sift(source, copy, cutoff, counts, status.st_size)
                _sync(target)
                os.chmod(scratch, stat.S_IMODE(status.st_mode))
                with suppress(AttributeError, PermissionError):  # root's cron job must not lock the collector out
                    os.chown(scratch, status.st_uid, status.st_gid)
                with locked(path):
                    if not os.path.samestat(os.fstat(source.fileno()), path.stat()):
                        raise OutlenError(f"{path} was replaced while it was being pruned. Run the prune again.")
                    _sift(source, copy, cutoff, counts)
                    _sync(target)
                    source.close()
                    target.close()
                    os.replace(scratch, path)
                    replaced = True
        finally:
            if not replaced:
                scratch.unlink(missing_ok=True)
    return counts


def _sync(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())
