"""The short, medium and long classes."""

from typing import Literal

Label = Literal["short", "medium", "long"]
Thresholds = tuple[int, int]

LABELS: tuple[Label, Label, Label] = ("short", "medium", "long")
THRESHOLDS: Thresholds = (200, 800)
"""Short is under the first number of tokens, long is the second or more. Clairvoyant assumes these."""

RARE_CLASS = 10
"""A class with fewer answers than this gets a warning."""


def class_of(tokens: float, thresholds: Thresholds = THRESHOLDS) -> int:
    """0, 1 or 2: an index into LABELS."""
    return int(tokens >= thresholds[0]) + int(tokens >= thresholds[1])
