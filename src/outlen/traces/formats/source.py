"""Bytes to text: gzip, encodings and the limit on a line. Nothing seeks, so pipes work too."""

import codecs
import gzip
import io
import itertools
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from outlen.common import limits
from outlen.errors import OutlenError
from outlen.traces.formats import Unusable
from outlen.traces.formats.values import Locale
from outlen.traces.options import ReadOptions
from outlen.traces.report import ReadReport

PIECE = 2**20
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_FOREIGN = {
    b"PK\x03\x04": "a spreadsheet or a zip archive. Save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "an old Excel file. Save it as CSV",
    b"SQLite format 3": "an SQLite database. Export the chats or the table as JSON or CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip",
    b"\xfd7zXZ": "compressed with xz. Unpack it, or use gzip",
    b"BZh91AY": "compressed with bzip2. Unpack it, or use gzip",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the data with `git lfs pull`",
}
_UNDECODED = re.compile("[\udc80-\udcff]")
_DECODED = re.compile("[^\x00-\x7f\udc80-\udcff]")
# Western text has an accent here and there. Whole words of high bytes are Cyrillic, Greek, Chinese or the like.
_OTHER_SCRIPT = re.compile("(?!(.)\\1)[\udc80-\udcff]{4}(?<=[\udcc0-\udcff])|(?:[\udc81-\udc83][\udc80-\udcff]){3}")
_WINDOWS = {0xDC00 + byte: bytes([byte]).decode("cp1252", "replace") for byte in range(0x80, 0x100)}


class _Peeked(io.RawIOBase):
    """A stream whose first bytes can be looked at before it is read."""

    def __init__(self, stream: IO[bytes] | io.IOBase, name: str) -> None:
        self._stream: Any = stream
        self._name = name
        self.cut_off = False
        self.start = b""
        while len(self.start) < 512 and (more := self._read(512)):
            self.start += more
        self._unread = self.start

    def _read(self, size: int) -> bytes:
        try:
            return b"" if self.cut_off else bytes(self._stream.read1(size))
        except EOFError:
            self.cut_off = True
            return b""
        except (gzip.BadGzipFile, zlib.error) as error:
            raise OutlenError(f"{self._name} is a damaged gzip file ({error}). Copy or export it again.") from None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data, self._unread = self._unread[: len(buffer)], self._unread[len(buffer) :]
        data = data or self._read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


class Origin:
    """Where rows come from, for reading their values and for saying where a bad one is."""

    def __init__(self, name: str, options: ReadOptions, report: ReadReport, unit: str = "line") -> None:
        self.name, self.options, self.report = name, options, report
        self.unit = unit  # what a place in it counts
        self.locale = Locale(options.decimal or ".")

    def note(self, text: str) -> None:
        self.report.note(f"{self.name}: {text}")


class Source(Origin):
    """One open file."""

    def __init__(self, path: Path, name: str, raw: _Peeked, options: ReadOptions, report: ReadReport) -> None:
        super().__init__(name, options, report)
        self.path = path
        self.suffix = Path(path.name.lower().removesuffix(".gz")).suffix
        self.start = raw.start
        self.binary = io.BufferedReader(raw, 2**16)
        self._raw = raw
        self._pieces = self._decode()

    @property
    def cut_off(self) -> bool:
        """Whether a gzip stream ended early. Known once the end is reached."""
        return self._raw.cut_off

    def too_long(self, line: int, what: str = "record") -> OutlenError:
        return OutlenError(
            f"{self.name}: the {what} at line {line} is longer than the limit of {limits.MAX_RECORD:,} characters. "
            "Remove it, or save the file with one record on each line."
        )

    def head(self) -> list[str]:
        """The first lines, which are still there to be read. The last may be incomplete."""
        pieces, size = [], 0
        for piece in self._pieces:
            pieces.append(piece)
            size += len(piece)
            if size >= PIECE or len(pieces) >= 200:
                break
        self._pieces = itertools.chain(pieces, self._pieces)
        return pieces

    def pieces(self) -> Iterator[str]:
        """Lines with their ends, the long ones in parts."""
        return self._pieces

    def lines(self) -> Iterator[tuple[int, str]]:
        parts: list[str] = []
        number, size = 1, 0
        for piece in self._pieces:
            if (size := size + len(piece)) > limits.MAX_RECORD:
                raise self.too_long(number)
            parts.append(piece)
            if piece[-1] in "\r\n":
                yield number, "".join(parts)
                parts, number, size = [], number + 1, 0
        if parts:
            yield number, "".join(parts)

    def _encoding(self) -> str:
        start = self.start
        if marked := next((name for bom, name in _BOMS if start.startswith(bom)), None):
            return marked
        if self.options.encoding:
            return self.options.encoding
        even, odd = start[0::2].count(0), start[1::2].count(0)
        if max(even, odd) > len(start) / 16 and min(even, odd) < max(even, odd) / 4:
            return "utf-16-be" if even > odd else "utf-16-le"
        return "utf-8"

    def _decode(self) -> Iterator[str]:
        for magic, what in _FOREIGN.items():
            if self.start.startswith(magic):
                raise Unusable(f"{self.name} is {what}.")
        encoding = self._encoding()
        is_utf8 = codecs.lookup(encoding).name == "utf-8"
        text = io.TextIOWrapper(self.binary, encoding, "surrogateescape" if is_utf8 else "replace", newline="")
        at_start = True
        try:
            while piece := text.readline(PIECE):
                if not piece.isascii():
                    piece = piece.lstrip("\ufeff") if at_start else piece
                    if is_utf8 and _UNDECODED.search(piece):
                        piece = self._repair(piece)
                    elif not is_utf8 and "\ufffd" in piece:
                        self.note(f"some bytes are not valid {encoding}, and were read as U+FFFD.")
                at_start = False
                if piece:
                    yield piece
        except UnicodeError as error:
            raise OutlenError(f"{self.name} is not {encoding} ({error}). Name its encoding with --encoding.") from None
        if self.cut_off:
            self.note("the gzip data is cut off. The rows before the cut were read.")

    def _repair(self, piece: str) -> str:
        if _DECODED.search(piece) or self.options.encoding:
            self.note("some bytes are not valid UTF-8, and were read as U+FFFD.")
            return _UNDECODED.sub("\ufffd", piece)
        if "\0" in piece:
            raise Unusable(f"{self.name} is not text. outlen reads CSV, TSV, JSON, JSONL and Parquet.")
        if _OTHER_SCRIPT.search(piece):
            raise OutlenError(
                f"{self.name} is not UTF-8, and does not look like Windows-1252. Save it as UTF-8, "
                "or name its encoding, as in --encoding cp1251, shift_jis or gbk."
            )
        self.note("text that is not UTF-8 was read as Windows-1252. If that is wrong, pass --encoding.")
        return piece.translate(_WINDOWS)


@contextmanager
def open_source(path: Path, options: ReadOptions, report: ReadReport) -> Iterator[Source]:
    with ExitStack() as stack:
        name = "standard input" if str(path) == "-" else str(path)
        raw = _Peeked(sys.stdin.buffer if str(path) == "-" else stack.enter_context(path.open("rb")), name)
        if raw.start.startswith(b"\x1f\x8b"):
            raw = _Peeked(stack.enter_context(gzip.GzipFile(fileobj=io.BufferedReader(raw))), name)
        yield Source(path, name, raw, options, report)
