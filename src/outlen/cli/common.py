"""What every command shares: options, and the two output streams."""

import json
import sys
from typing import Annotated, Any

import typer
from rich.console import Console

# Markup is off because file names, prompts and servers' messages get printed.
out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)

Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Zoo = Annotated[
    str | None,
    typer.Option("--zoo", metavar="LOCATION", help="A folder, s3:// or http(s):// address. Default: $OUTLEN_ZOO."),
]
ModelRef = Annotated[str, typer.Argument(metavar="MODEL", help="A version's folder, name, name:3 or name@alias.")]
VariantName = Annotated[
    str | None,
    typer.Option("--variant", metavar="text|lexical19", help="Default: the one that validated better."),
]

_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"}


def printable(text: str) -> str:
    """Text from a user or a server, made unable to drive the terminal."""
    return text.translate(_CONTROLS).encode("utf-8", "replace").decode()


def print_json(value: Any) -> None:
    """One line of JSON on standard output."""
    sys.stdout.write(json.dumps(value, allow_nan=False, default=str) + "\n")


def note(message: str) -> None:
    err.print(printable(message))


def warn(message: str) -> None:
    err.print(f"Warning: {printable(message)}", style="yellow")
