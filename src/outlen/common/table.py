"""A table of plain text, for the terminal and for pages alike."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Table:
    title: str  # may be empty, and so may every heading
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    labels: int = 1  # how many of the first columns are words, not numbers
    remarks: int = 0  # and how many of the last

    def is_words(self, column: int) -> bool:
        return not self.labels <= column < len(self.header) - self.remarks


def number(value: float | None, spec: str) -> str:
    """`spec` is a format, or "s" for seconds."""
    if value is None:
        return "-"
    if spec == "s":
        spec = ",.0f" if value >= 100 else ".1f" if value >= 1 else ".2g"
    elif spec == "+.0%" and -1 < value <= -0.995:
        value, spec = max(value, -0.999), "+.1%"  # a wait that is still there must not read as -100%
    return format(value, spec)


def shorten(text: str, limit: int) -> str:
    """One line of at most `limit` characters."""
    line = " ".join(text[: 4 * limit].split())
    return line if len(line) <= limit else line[: limit - 3] + "..."
