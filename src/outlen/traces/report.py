"""What reading found: how many rows were read and skipped, why, and where."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

_PLACES = 10  # kept for each reason, so that a million bad rows take no memory
_REASONS = 50


@dataclass
class Skipped:
    file: str
    reason: str
    unit: str
    count: int = 0
    places: list[int] = field(default_factory=list)
    example: str | None = None

    def describe(self) -> str:
        places = ", ".join(map(str, self.places)) + (", ..." if self.count > len(self.places) else "")
        example = f" ({'first: ' if self.count > 1 else ''}{self.example})" if self.example else ""
        return f"{self.file}: skipped {self.count:,} at {plural(self.count, self.unit, False)} {places}: {self.reason}{example}"


@dataclass
class ReadReport:
    read: int = 0
    skipped: int = 0
    counted: Counter[str] = field(default_factory=Counter)  # lengths that we worked out: "estimate" or "tokenizer"
    notes: list[str] = field(default_factory=list)
    reasons: dict[tuple[str, str], Skipped] = field(default_factory=dict)

    def skip(self, file: str, place: int, reason: str, example: str | None = None, unit: str = "line") -> None:
        self.skipped += 1
        if (file, reason) not in self.reasons and sum(name == file for name, _ in self.reasons) >= _REASONS:
            reason, example = "other reasons", reason
        entry = self.reasons.setdefault((file, reason), Skipped(file, reason, unit, example=example))
        entry.count += 1
        if len(entry.places) < _PLACES:
            entry.places.append(place)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def lines(self) -> list[str]:
        """What the user should be told. Empty when every row was read as it stood."""
        lines = [*self.notes, *(entry.describe() for entry in self.reasons.values())]
        if estimated := self.counted["estimate"]:
            lines.append(
                f"{plural(estimated, 'answer')} had no token count, so the length was estimated from the text "
                "and marked count_source=estimate. For exact counts, pass --tokenizer tokenizer.json."
            )
        if self.skipped:
            lines.append(f"Read {plural(self.read, 'row')} and skipped {self.skipped:,}.")
        return lines

    def to_json(self) -> dict[str, Any]:
        return {
            "read": self.read,
            "skipped": self.skipped,
            "estimated": self.counted["estimate"],
            "skipped_rows": [vars(entry) for entry in self.reasons.values()],
            "notes": self.notes,
        }


def plural(count: int, noun: str, with_count: bool = True) -> str:
    return (f"{count:,} " if with_count else "") + noun + ("" if count == 1 else "s")
