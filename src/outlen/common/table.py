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
