"""Deleting traces by age or by field, while collectors go on appending."""

import os
import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from outlen.errors import OutlenError, UsageError
from outlen.traces.record import parse_where, spell, timestamp_of
from outlen.traces.store import StoredLine, is_json_lines, read_lines, rewriting, write_lines

# Collectors write these two before the prompt, so a line that a crash cut short still shows them.
_HEAD = re.compile(r'\{"format_version".{0,200}?"time": ?"(?P<time>[^"]{10,40})"(?:, ?"origin": ?"(?P<origin>\w+)")?')


@dataclass(frozen=True)
class Pruned:
    """How many traces a prune deleted, and how many it kept."""

    removed: int = 0
    kept: int = 0
    undated: int = 0  # kept only because their age is unknown
    damaged: int = 0  # kept only because `where` could not read them
    links: list[str] = field(default_factory=list)  # files that were left alone


def prune(
    paths: Iterable[str | os.PathLike[str]],
    max_age_s: float | None = None,
    dry_run: bool = False,
    *,
    where: Sequence[str] = (),
    live_only: bool = False,
    follow_links: bool = False,
) -> Pruned:
    """Delete the traces that arrived more than `max_age_s` ago and match `where`. The others keep all their texts.

    `live_only` spares what was imported or replayed. A symbolic link is left alone unless `follow_links` is set.
    """
    if max_age_s is None and not where:
        raise UsageError("Nothing says which traces to delete. Pass --older-than AGE, --where FIELD=VALUE, or both.")
    cutoff, conditions = None if max_age_s is None else time.time() - max_age_s, parse_where(where)
    given = list(map(Path, paths))
    links = [] if follow_links else [path for path in given if path.is_symlink()]
    files = [path for path in dict.fromkeys(path.resolve() for path in given if path not in links) if path.exists()]
    for path in files:
        if not (path.is_file() and is_json_lines(path)):
            raise OutlenError(f"{path} is not a trace file, so nothing was pruned. Name only plain JSONL files.")

    def kept(lines: Iterable[bytes], fates: Counter[str]) -> Iterator[StoredLine]:
        for line in read_lines(lines):
            if not line.data.isspace():
                fate = _fate(line, cutoff, conditions, live_only)
                fates[fate] += 1
                if fate != "removed":
                    yield line

    total: Counter[str] = Counter()
    for path in files:
        fates: Counter[str] = Counter()
        with path.open("rb") as file:
            for _ in kept(file, fates):
                if fates["removed"] and not dry_run:
                    break
        if fates["removed"] and not dry_run:  # a file with nothing to delete is not touched
            fates.clear()
            with rewriting(path) as (lines, target):
                write_lines(kept(lines, fates), target)
        total += fates
    removed = total.pop("removed", 0)
    return Pruned(removed, total.total(), total["undated"], total["damaged"], list(map(str, links)))


def _fate(line: StoredLine, cutoff: float | None, conditions: dict[str, set[str]], live_only: bool) -> str:
    """The field of `Pruned` under which a line counts. One that cannot be judged stays."""
    row = line.row
    if row is None:
        if conditions:
            return "damaged"
        head = _HEAD.match(line.data[:1000].decode("ascii", "replace"))
        row = head.groupdict() if head else {}
    if any(spell(row.get(name)) not in values for name, values in conditions.items()):
        return "kept"
    if live_only and row.get("origin") != "live":
        return "kept"
    if cutoff is None:
        return "removed"
    arrival = timestamp_of(row.get("time"))
    if arrival is None:
        return "undated"
    return "removed" if arrival < cutoff else "kept"
