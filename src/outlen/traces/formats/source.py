"""Bytes to lines of text. Nothing seeks, so pipes work too."""

import functools
import gzip
import io
import itertools
import json
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from outlen.common import limits
from outlen.errors import OutlenError
from outlen.traces.formats import Unusable
from outlen.traces.formats.origin import Origin
from outlen.traces.options import ReadOptions
from outlen.traces.report import ReadReport

PIECE = 2**20
_WINDOWS = {0xDC00 + byte: bytes([byte]).decode("cp1252", "replace") for byte in range(0x80, 0x100)}
# Western text has an accent here and there. Whole words of high bytes are Cyrillic, Greek, Chinese or the like.
_OTHER_SCRIPT = re.compile("(?!(.)\\1)[\udc80-\udcff]{4}(?<=[\udcc0-\udcff])|(?:[\udc81-\udc83][\udc80-\udcff]){3}")


class _Gzip(gzip.GzipFile):
    cut_off = False

    def read1(self, size: int = -1) -> bytes:
        try:
            return super().read1(size)
        except EOFError:
            self.cut_off = True
            return b""


class Source(Origin):
    """One open file. `pieces` are its lines with their ends, the long ones in parts."""

    def __init__(self, path: Path, name: str, binary: Any, options: ReadOptions, report: ReadReport) -> None:
        super().__init__(name, options, report)
        self.path, self.binary, self.start = path, binary, bytes(binary.peek(512))
        self.suffix = Path(path.name.lower().removesuffix(".gz")).suffix
        self.pieces, self._has_warned = self._decode(), False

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
                if len(line := line + more) > limits.MAX_RECORD:
                    raise self.too_long(number)
            yield number, line

    def _decode(self) -> Iterator[str]:
        encoding: str = json.detect_encoding(self.start)  # by its byte-order mark, and for any text
        if encoding.startswith(("utf-16", "utf-32")):
            self.note(f"read as {encoding.upper()}, not UTF-8.")
        elif encoding == "utf-8":
            encoding = self.options.encoding or encoding
        errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
        text = io.TextIOWrapper(self.binary, encoding, errors, newline="")
        for number, piece in enumerate(iter(functools.partial(text.readline, PIECE), ""), 1):
            yield piece if piece.isascii() else self._checked(piece, number)
        if getattr(self.binary, "cut_off", False):
            self.note("the gzip data is cut off. The rows before the cut were read.")

    def _checked(self, piece: str, number: int) -> str:
        try:
            piece.encode()
            return piece
        except UnicodeEncodeError as error:
            text = piece.translate(_WINDOWS)
            shown = text[max(0, error.start - 20) : error.start + 40].strip()
        seen = f"line {number} is not UTF-8. As Windows-1252 it reads {shown!r}."
        fix = "name the encoding, as in --encoding cp1250, cp1251, shift_jis or gbk."
        if "\0" in piece:
            raise Unusable(f"{self.name} is not text. outlen reads CSV, TSV, JSON, JSONL and Parquet.")
        if _OTHER_SCRIPT.search(piece) and not self.options.encoding:
            raise OutlenError(f"{self.name}: {seen} Save it as UTF-8, or {fix}")
        if not self._has_warned:
            self._has_warned = True
            self.note(f"{seen} If that is garbled, {fix}")
        return text


@contextmanager
def open_source(path: Path, options: ReadOptions, report: ReadReport) -> Iterator[Source]:
    name = "standard input" if str(path) == "-" else str(path)
    with ExitStack() as stack:
        raw: Any = sys.stdin.buffer if str(path) == "-" else stack.enter_context(path.open("rb", buffering=0))
        binary = io.BufferedReader(raw, 2**16)
        try:
            is_packed = binary.peek(2).startswith(b"\x1f\x8b")
            yield Source(path, name, _Gzip(fileobj=binary) if is_packed else binary, options, report)
        except (gzip.BadGzipFile, zlib.error, EOFError) as error:
            raise OutlenError(f"{name} is a damaged gzip file ({error}). Copy or export it again.") from None
        except UnicodeError as error:
            raise OutlenError(f"{name} is not {options.encoding} ({error}). Correct --encoding.") from None
