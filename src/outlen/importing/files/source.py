"""Bytes to lines of text. Nothing seeks, so pipes work too."""

import codecs
import functools
import gzip
import io
import itertools
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, cast

from outlen.common import jsontext
from outlen.errors import OutlenError
from outlen.importing.context import ReadOptions, ReadReport, RowSource

PIECE = 2**20
FENCE = re.compile(r"\s*(?:```|~~~)\w*\s*")
"""A line of Markdown, as around rows that were pasted from a chat."""

GZIP_RATIO, GZIP_ALLOWANCE = 200, 16 * 2**20
"""A gzip file may unpack to this many times its size, plus this many bytes."""

_BLOCK = 2**16
_SAMPLE_LINES = 200
_JSON_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
_ASCII_LINES = re.compile(rb"^[\t\r -~]*+\n", re.MULTILINE)


class _Counted:
    """A stream that counts the bytes that were read from it, since a pipe has no size."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self.size = stream, 0

    def read(self, size: int = -1) -> bytes:
        data = self._stream.read(size)
        self.size += len(data)
        return data


class _Unpacked(io.RawIOBase):
    """The content of a gzip stream, up to the limit on its size or to where a crash cut it off."""

    def __init__(self, name: str, stream: IO[bytes]) -> None:
        self._name, self._size, self.cut_off = name, 0, False
        self._packed = _Counted(stream)
        self._gzip = gzip.GzipFile(fileobj=cast(IO[bytes], self._packed), mode="rb")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            size = self._gzip.readinto1(buffer)
        except EOFError:
            self.cut_off = True
            return 0
        self._size += size
        if self._size > GZIP_ALLOWANCE + GZIP_RATIO * self._packed.size:
            raise OutlenError(
                f"{self._name} unpacks to more than the limit of {GZIP_RATIO} times its size plus "
                f"{GZIP_ALLOWANCE >> 20} MiB. If you trust the file, unpack it with gunzip first."
            )
        return size


class FileSource(RowSource):
    """One open file. `pieces` are its lines with their ends, the long ones in parts."""

    def __init__(self, path: Path, name: str, binary: Any, options: ReadOptions, report: ReadReport) -> None:
        super().__init__(name, options, report)
        self.path, self.binary, self.start = path, binary, bytes(binary.peek(512))
        self.suffix = Path(path.name.lower().removesuffix(".gz")).suffix
        self.pieces = self._split()

    @property
    def cut_off(self) -> bool:
        """Whether this is gzip data that ends too early."""
        return isinstance(self.binary.raw, _Unpacked) and self.binary.raw.cut_off

    def head(self) -> list[str]:
        """The first pieces, which are still there to be read."""
        head: list[str] = []
        while len(head) < 200 and sum(map(len, head)) < PIECE and (piece := next(self.pieces, "")):
            head.append(piece)
        self.pieces = itertools.chain(head, self.pieces)
        return head

    def lines(self) -> Iterator[tuple[int, str]]:
        for number, line in enumerate(self.pieces, 1):
            while line[-1] not in "\r\n" and (more := next(self.pieces, "")):
                if len(line := line + more) > jsontext.MAX_RECORD:
                    raise self.too_long(number)
            yield number, line

    def _split(self) -> Iterator[str]:
        last = ""  # the next block may continue it
        for text in self._decode():
            lines = io.StringIO(last + text, newline="")
            *whole, last = list(iter(functools.partial(lines.readline, PIECE), "")) or [""]
            yield from whole
        if last:
            yield last
        if self.cut_off:
            self.note("the gzip data is cut off. The rows before the cut were read. For the rest, copy it again.")

    def _decode(self) -> Iterator[str]:
        """The text, in blocks. The encoding is settled at the first block that is not plain ASCII."""
        encoding = self.options.encoding
        if self.start.startswith((codecs.BOM_UTF8, b'{"format_version"')):  # as outlen's own files start
            encoding = "utf-8-sig"
        blocks = iter(lambda: self.binary.read(_BLOCK) + self.binary.readline(PIECE), b"")
        for block in blocks:
            if not encoding and block.isascii() and b"\0" not in block:
                yield block.decode()
                continue
            if not encoding:
                block += self.binary.read(PIECE) + self.binary.readline(PIECE)  # one odd byte is too little to go by
                encoding = self._detect(block)
            for text in codecs.iterdecode(itertools.chain([block], blocks), encoding, "replace"):
                if "\ufffd" in text:
                    self.note("some characters are damaged, and were read as \ufffd. If many are, pass --encoding.")
                yield text

    def _detect(self, block: bytes) -> str:
        import chardet  # it takes a while to load, and most files never need it

        is_json = (self.options.format or self.suffix[1:]) in ("json", "jsonl", "ndjson")
        sample = _sample(block)
        found = chardet.detect(
            sample,
            encoding_era=chardet.EncodingEra.MODERN_WEB,
            max_bytes=max(1, len(sample)),
            prefer_superset=True,
            include_encodings=_JSON_ENCODINGS if is_json else None,
            exclude_encodings=["ascii", "cp1257"],  # English with one "naïve" in it would pass for Baltic
            no_match_encoding=None,
        )
        encoding = found["encoding"] or "utf-8"
        if encoding != "utf-8":
            self.note(f"read as {encoding}. For another encoding, pass --encoding.")
        return encoding


def _sample(block: bytes) -> bytes:
    """The bytes that say most about the encoding: the first lines that are not ASCII, without stray damage."""
    lines = _ASCII_LINES.sub(b"", block)
    size = sum(map(len, lines.splitlines(keepends=True)[:_SAMPLE_LINES]))
    sample = lines[: size + -size % 4]  # whole units of UTF-16 and UTF-32
    # For chardet, one bad byte rules out UTF-8. In any other encoding, most characters are bad as UTF-8.
    text = sample.decode("utf-8", "replace")
    not_ascii = len(text) - len(text.encode("ascii", "ignore"))
    return text.encode() if 2 * text.count("\ufffd") <= not_ascii else sample


@contextmanager
def open_source(path: Path, options: ReadOptions, report: ReadReport) -> Iterator[FileSource]:
    """Open a file, or standard input for "-", and unpack it if it is gzipped."""
    name = "standard input" if str(path) == "-" else str(path)
    with ExitStack() as stack:
        raw: Any = sys.stdin.buffer if str(path) == "-" else stack.enter_context(path.open("rb", buffering=0))
        binary: Any = io.BufferedReader(raw, _BLOCK)
        if binary.peek(2).startswith(b"\x1f\x8b"):
            binary = io.BufferedReader(_Unpacked(name, binary), _BLOCK)
        try:
            yield FileSource(path, name, binary, options, report)
        except (gzip.BadGzipFile, zlib.error) as error:
            raise OutlenError(f"{name} is a damaged gzip file ({error}). Copy or export it again.") from None
        except UnicodeError as error:
            raise OutlenError(f"{name} is not {options.encoding} ({error}). Correct --encoding.") from None
