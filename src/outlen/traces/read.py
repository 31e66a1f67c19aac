"""Reading traces and prompts from files and folders."""

import gzip
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from outlen.errors import OutlenError
from outlen.traces.jsontext import loads
from outlen.traces.messages import last_user_text
from outlen.traces.options import ReadOptions
from outlen.traces.record import Trace, from_dict
from outlen.traces.report import ReadReport

__all__ = ["Paths", "PromptRow", "ReadOptions", "ReadReport", "list_files", "read_prompts", "read_traces"]

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


@dataclass(frozen=True)
class PromptRow:
    prompt: str
    messages: list[dict[str, Any]] | None = None  # the whole request, when the row has more than a prompt
    group: str | None = None
    system: str | None = None
    max_tokens: int | None = None
    model: str | None = None
    thinking: bool | None = None


def list_files(paths: Paths) -> list[Path]:
    given = [Path(paths)] if isinstance(paths, str | os.PathLike) else [Path(path) for path in paths]
    return [file for path in given for file in (sorted(path.glob("*.jsonl*")) if path.is_dir() else [path])]


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    if not path.exists():
        raise OutlenError(f"{path} does not exist. Check the path.")
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
        yield from ((number, line) for number, line in enumerate(file, 1) if line.strip())


def read_traces(paths: Paths, options: ReadOptions | None = None, report: ReadReport | None = None) -> Iterator[Trace]:
    report = ReadReport() if report is None else report
    for path in list_files(paths):
        for number, line in _lines(path):
            try:
                trace = from_dict(loads(line))
            except (ValueError, msgspec.ValidationError) as error:
                report.skip(str(path), number, str(error))
            else:
                report.read += 1
                yield trace


def read_prompts(
    path: Paths, options: ReadOptions | None = None, report: ReadReport | None = None
) -> Iterator[PromptRow]:
    report = ReadReport() if report is None else report
    for file in list_files(path):
        for _, line in _lines(file):
            row = loads(line) if ".jsonl" in file.suffixes else {"prompt": line.rstrip("\n")}
            report.read += 1
            prompt = row.get("prompt") or last_user_text(row.get("messages") or ())
            names = ("messages", "group", "system", "max_tokens", "model", "thinking")
            yield PromptRow(prompt, *(row.get(name) for name in names))
