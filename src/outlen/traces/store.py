"""Where trace files are, and how to read, append to or rewrite one while others are writing too."""

import codecs
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

import msgspec

from outlen.common import jsontext
from outlen.common.home import domain_dir, home, is_name, private_dir
from outlen.common.jsontext import dumps, loads_line
from outlen.common.locks import flocked
from outlen.errors import OutlenError, UsageError
from outlen.traces.record import Trace, from_dict, to_dict
from outlen.traces.repeats import SHARING_VERSION, Originals, Repeats

GENERAL = "general"
"""The domain that takes the traces of all the others."""

_APPEND = os.O_RDWR | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0)


def locked(path: Path) -> AbstractContextManager[None]:
    """Hold the only right to change `path`. It ends with the process."""
    return flocked(path, lambda file: os.open(file, _APPEND, 0o600))


def default_file(domain: str) -> Path:
    """Where collectors write a domain's traces."""
    return domain_dir(domain) / "traces.jsonl"


def import_file(domain: str) -> Path:
    """Where `import` writes a domain's traces."""
    return domain_dir(domain) / "imported.jsonl"


def domain_files(domain: str) -> list[Path]:
    """The files that hold a domain's traces."""
    return sorted(path for path in domain_dir(domain).glob("*.jsonl") if path.is_file() and path.stat().st_size)


def collected_domains() -> list[str]:
    """The names of the domains that have traces."""
    folders = sorted(path.parent.name for path in (home() / "traces").glob("*/*.jsonl") if path.stat().st_size)
    return [name for name in dict.fromkeys(folders) if is_name(name)]


def is_json_lines(path: Path) -> bool:
    """Whether a file is empty, or JSON Lines by its start or its name. A damaged first line does not rule it out."""
    with path.open("rb") as file:
        start = file.read(4096).removeprefix(codecs.BOM_UTF8).lstrip()
    return start[:1] in (b"", b"{") or path.suffix.lower() == ".jsonl"


def check_target(path: Path) -> None:
    """Refuse a file that a collector's JSON lines would spoil, or whose name would mislead a reader."""
    suffix = path.suffix.lower()
    is_foreign = path.is_file() and not is_json_lines(path)
    if path.is_dir() or is_foreign or suffix in (".gz", ".csv", ".tsv", ".parquet") or str(path) == "-":
        raise UsageError(
            f"{path} is not a plain JSON Lines file, so it cannot take traces. Name one such as traces.jsonl."
        )


def to_row(trace: Trace) -> dict[str, Any]:
    """The JSON object to store, with its texts clipped if it would be over the limit for a line."""
    row = to_dict(trace)
    is_huge = len(trace.prompt) + len(trace.system or "") > jsontext.MAX_RECORD // 8
    if is_huge and len(dumps(row).decode()) >= jsontext.MAX_RECORD:
        # One line past the limit would make the whole file unreadable. Models see only a prompt's two ends.
        end = jsontext.MAX_RECORD // 64
        for name in ("prompt", "system"):
            if len(text := row.get(name, "")) > 2 * end:
                row |= {name: text[:end] + text[-end:], "clipped": True}
    return row


class StoredLine(NamedTuple):
    """One line of a trace file."""

    data: bytes
    row: dict[str, Any] | None  # with whole texts in place of references; None if the line is damaged
    is_repeat: bool = False  # whether `data` refers to the texts of earlier lines


def read_lines(lines: Iterable[bytes]) -> Iterator[StoredLine]:
    """Parse a trace file's lines for code that edits the file, which must keep even those that it cannot read."""
    originals = Originals()
    for data in lines:
        try:
            row = loads_line(data.decode("utf-8", "replace"))
        except ValueError:
            row = None
        if isinstance(row, dict):
            is_repeat = row.get("format_version") == SHARING_VERSION
            originals.restore(row)
            yield StoredLine(data, row, is_repeat)
        else:
            yield StoredLine(data, None)


def traces_in(lines: Iterable[bytes]) -> Iterator[Trace]:
    """The traces on some lines that a collector wrote, passing over damage. `importing.read` reads users' files."""
    for line in read_lines(lines):
        with suppress(msgspec.ValidationError):
            yield from_dict(line.row or {})


def write_lines(lines: Iterable[StoredLine], file: IO[bytes]) -> None:
    """Write some of the lines that `read_lines` gave. One that repeats the text of a line left out gets it whole."""
    repeats = Repeats()
    for data, row, is_repeat in lines:
        if row and is_repeat:
            data = repeats.line(row, file.tell())
        elif row and row.get("format_version"):
            repeats.note(row, data, file.tell())
        file.write(data)


def append(path: Path, lines: bytes | Callable[[IO[bytes], int], bytes]) -> None:
    """Add whole lines to a file, or raise OSError and add nothing. A function is given the file and their offset."""
    private_dir(path.parent)
    with locked(path), open(os.open(path, _APPEND, 0o600), "r+b", buffering=0) as file:
        status = os.fstat(file.fileno())
        size = status.st_size if stat.S_ISREG(status.st_mode) else 0
        gap = b""
        if size and lines:
            file.seek(size - 1)
            if file.read(1) != b"\n":
                gap = b"\n"  # a crash cut the last line short, and it must not spoil this one
        rest = memoryview(gap + (lines if isinstance(lines, bytes) else lines(file, size + len(gap))))
        try:
            while rest:
                rest = rest[file.write(rest) :]
        except OSError as error:
            with suppress(OSError):
                file.truncate(size)
            raise OSError(error.errno, error.strerror, str(path)) from None


class TraceWriter:
    """Appends each trace as it comes, so a killed process loses nothing. Threads may share one.

    The file is opened for each write, and so it may be pruned, moved or deleted at any time.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()
        self._repeats = Repeats()  # used only under the file's lock
        append(self.path, b"")  # a path that cannot be written fails now, not after the first answer

    def write(self, trace: Trace) -> None:
        self.write_many([trace])

    def write_many(self, traces: Iterable[Trace]) -> None:
        rows = list(map(to_row, traces))

        def lines(file: IO[bytes], start: int) -> bytes:
            def holds(offset: int, spelled: bytes) -> bool:
                return offset < start and file.seek(offset) == offset and file.read(len(spelled)) == spelled

            self._repeats.forget(holds, rows)
            data = bytearray()
            for row in rows:
                data += self._repeats.line(row, start + len(data))
            return bytes(data)

        append(self.path, lines)

    def close(self) -> None:
        """Have the disk hold what was written. Only a power cut could lose it before this."""
        with suppress(OSError), self.path.open("r+b", buffering=0) as file:
            os.fsync(file.fileno())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@contextmanager
def rewriting(path: Path) -> Iterator[tuple[Iterator[bytes], IO[bytes]]]:
    """Give a file's lines, all of which must be read, and a new file that takes its place when the block ends.

    An error or a crash leaves the file as it was. Only one rewrite runs at a time. Collectors go on appending until
    nearly all the lines have been read, and what they add is among the lines.
    """
    # One name for every rewrite: its lock keeps two apart, and the next one clears what a killed one left.
    scratch = path.with_name(f".{path.name}.pruning")
    with locked(scratch), ExitStack() as held, ExitStack() as undo:
        undo.callback(scratch.unlink, missing_ok=True)
        with locked(path):
            status = path.stat()  # no append is half done at this size
        with path.open("rb") as source, scratch.open("wb") as target:

            def lines() -> Iterator[bytes]:
                yield from _whole_lines(source, status.st_size)
                _sync(target)  # now, so that collectors do not wait for the disk
                held.enter_context(locked(path))
                if not os.path.samestat(os.fstat(source.fileno()), path.stat()):
                    raise OutlenError(f"{path} was replaced while outlen was rewriting it. Run the command again.")
                yield from source

            os.chmod(scratch, stat.S_IMODE(status.st_mode))
            with suppress(AttributeError, PermissionError):  # root's cron job must not lock the collector out
                os.chown(scratch, status.st_uid, status.st_gid)
            yield lines(), target
            _sync(target)
        os.replace(scratch, path)
        undo.pop_all()  # the name may already be that of the next rewrite's file


def _whole_lines(file: IO[bytes], size: int) -> Iterator[bytes]:
    """The lines that are complete within the first `size` bytes. The file is left just after them."""
    offset = 0
    for line in file:
        if offset + len(line) > size or not line.endswith(b"\n"):
            break
        offset += len(line)
        yield line
    file.seek(offset)


def _sync(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())
