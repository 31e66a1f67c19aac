"""The two output streams, and printing tables, JSON, messages and progress on them."""

import dataclasses
import json
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import msgspec
import rich.table
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from outlen.common.display import Table

# Markup is off because file names, prompts and servers' messages get printed.
out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)

Block = Table | str | Sequence[str]
"""A table, or a paragraph as its text or its lines."""

_LOG_EVERY_S = 30
_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"}


def printable(text: str) -> str:
    """Text from a user or a server, made unable to drive the terminal."""
    return text.translate(_CONTROLS).encode("utf-8", "replace").decode()


def print_json(value: Any) -> None:
    """One line of JSON on standard output. Dataclasses and Structs, at any depth, become objects."""
    sys.stdout.write(json.dumps(value, allow_nan=False, default=_plain) + "\n")


def _plain(value: Any) -> Any:
    if isinstance(value, msgspec.Struct):
        return msgspec.to_builtins(value, enc_hook=str)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return str(value)


def print_table(table: Table, console: Console = out) -> None:
    """Print a table. A row is one line in a pipe. On a narrow terminal words wrap, and nothing is ever cut."""
    header, *rows = [[_cell(cell) for cell in row] for row in (table.header, *table.rows)]
    grid = rich.table.Table(box=None, pad_edge=False, show_header=any(table.header))
    widths = _widths(table, header, rows, console.width if console.is_terminal else sys.maxsize)
    for at, (heading, width) in enumerate(zip(header, widths, strict=True)):
        grid.add_column(heading, justify="left" if table.is_words(at) else "right", overflow="fold", width=width)
    for row in rows:
        grid.add_row(*row)
    if table.title:
        console.print(printable(table.title), style="bold")
    for line in console.render_lines(grid, console.options.update_width(sys.maxsize), pad=False):
        text = Text.assemble(*((part.text, part.style or "") for part in line))
        text.rstrip()
        console.print(text)


def _widths(table: Table, header: list[Text], rows: list[list[Text]], room: int) -> list[int]:
    """Widths that fit the columns into `room` by wrapping words. Rich alone would break numbers and drop columns."""
    widths, narrowest = [], []
    for at, heading in enumerate(header):
        cells = [row[at].plain for row in rows if at < len(row)]
        unbreakable = " ".join(cells).split() if table.is_words(at) else cells
        widths.append(max(map(cell_len, [heading.plain, *cells])))
        narrowest.append(max(map(cell_len, [*heading.plain.split(), *unbreakable]), default=0))
    gaps = 2 * (len(widths) - 1)
    while sum(widths) + gaps > room and sum(widths) > sum(narrowest):
        loosest = max(range(len(widths)), key=lambda at: widths[at] - narrowest[at])
        widths[loosest] -= 1
    return widths


def _cell(text: str) -> Text:
    return Text(printable(text).replace("\n", " ").replace("\t", " "))


def print_blocks(*blocks: Block) -> None:
    """Print tables and paragraphs, with an empty line between. Empty paragraphs are left out."""
    for at, block in enumerate(filter(None, blocks)):
        if at:
            out.print()
        if isinstance(block, Table):
            print_table(block)
        else:
            out.print(printable(block if isinstance(block, str) else "\n".join(block)))


def print_result(result: object, as_json: bool, *blocks: Block) -> None:
    """Print a command's result as JSON, or else the blocks that say it in words."""
    if as_json:
        print_json(result)
    else:
        print_blocks(*blocks)


def note(*messages: str) -> None:
    """Print each message on standard error."""
    for message in messages:
        err.print(printable(message))


def warn(*messages: str) -> None:
    """Print each warning on standard error."""
    for message in messages:
        err.print(f"Warning: {printable(message)}", style="yellow")


@contextmanager
def progress() -> Iterator[Callable[[int, int, str], None]]:
    """Yields show(done, total, remark): a bar on a terminal, and a line now and then in a log."""
    from rich.progress import BarColumn, Progress, TextColumn

    bar = Progress(BarColumn(), TextColumn("{task.description}"), console=err)
    task = bar.add_task("", visible=False)
    first: tuple[float, int] | None = None
    logged = time.monotonic()

    def show(done: int, total: int, remark: str) -> None:
        nonlocal first, logged
        moment = time.monotonic()
        if first is None:
            first = moment, done
        started, done_before = first
        text = f"{done:,}/{total:,}{remark}"
        # Answers vary so much in length that only the whole run's average gives a steady estimate.
        if done > done_before:
            each_s = (moment - started) / (done - done_before)
            text += f", {timedelta(seconds=round(each_s * (total - done)))} left"
        bar.update(task, description=text, completed=done, total=total, visible=True)
        if not err.is_terminal and moment - logged >= _LOG_EVERY_S:
            logged = moment
            note(text)

    with bar if err.is_terminal else nullcontext():
        yield show
