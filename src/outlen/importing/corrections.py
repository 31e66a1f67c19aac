"""Telling whether a row that is being imported is new, a repeat of a stored one, or a correction of it."""

import operator
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import msgspec

from outlen.common.jsontext import dumps
from outlen.importing import columns
from outlen.importing.logs import extras
from outlen.traces.record import LATER_FIELDS, Trace, notes_and_extra

# What a log states, and not what outlen works out from it, which differs between releases.
_stated = operator.attrgetter(
    *("id", "time", "model", "source", "group", "prompt", "system", "samples", "max_tokens", "wants_thinking"),
    "latency_ms",
)
_named = operator.attrgetter("id", "time", "model", "prompt")
_later = operator.attrgetter(*LATER_FIELDS)
_NO_LATER = _later(Trace(prompt=""))
_DERIVED_ID = re.compile("[0-9a-f]{16}")  # what a row with an answer and no id is given
_ROW_NUMBER = re.compile("[0-9]{1,9}(?::[0-9]+)?")


class Log(NamedTuple):
    """A file that is imported, as short hashes of its path and of its bytes. Both are empty for a pipe."""

    path: str = ""
    content: str = ""


class HashedRow(msgspec.Struct, eq=False, gc=False):
    """A trace, reduced to the hashes that matching needs. They live only as long as this process."""

    log: Log
    place: int  # in the log
    fingerprint: int  # the same for a trace however it was imported
    first_fingerprint: int  # without the fields that the first release did not have
    request: int  # what was asked, whatever the answer
    outcome: int
    content: int
    is_estimate: bool
    is_anonymous: bool  # it has neither an id nor a time
    has_unique_id: bool
    is_fixed: bool = False  # it is not this import's to replace
    is_exposed: bool = False  # it was stored with text that must now be masked or left out


def content_hash(trace: Trace) -> int:
    """Of everything but the labels that an import adds."""
    return hash(dumps(msgspec.structs.replace(trace, domain=None, origin=None)))


def hash_row(trace: Trace, log: Log, place: int) -> HashedRow:
    """Hash a masked trace in each of the ways by which it may be known again."""
    is_counted = trace.id and trace.count_source in ("estimate", "tokenizer")
    # Other fields tell rows apart only where nothing better does: a later export may have more columns.
    extra = None if trace.id or trace.time else notes_and_extra(trace)
    stated = _named(trace) if trace.id and trace.time else _stated(trace)
    first = hash((stated, None if is_counted else trace.output_tokens, _labels(extra) if extra else frozenset()))
    later = _later(trace)
    own_id = None if is_counted and _DERIVED_ID.fullmatch(trace.id or "") else trace.id
    return HashedRow(
        log,
        place,
        fingerprint=first if later == _NO_LATER else hash((first, later)),
        first_fingerprint=first,
        request=hash((own_id, trace.time, trace.model, trace.prompt)),
        outcome=hash((trace.output_tokens, trace.status, trace.censored)),
        content=content_hash(trace),
        is_estimate=trace.count_source == "estimate",
        is_anonymous=not (own_id or trace.time),
        has_unique_id=bool(own_id and (trace.time or not _ROW_NUMBER.fullmatch(own_id))),
    )


def _labels(extra: dict[str, Any]) -> frozenset[tuple[str, str]]:
    """The user's own short fields, spelled as a table would spell them."""
    names = columns.map_columns(extra, {}).extras
    return frozenset((name, str(extra[name])) for name in names if extras.is_plain(name, extra[name]))


def _corrects(new: HashedRow, old: HashedRow) -> bool:
    """Whether `new` should take the place of `old`, the stored row of the same request."""
    if old.is_fixed or (new.is_estimate and not old.is_estimate):
        return False
    if old.is_exposed:
        return True
    if new.log.path and (new.log.path == old.log.path or new.log.content == old.log.content):
        return new.content != old.content
    # Another export of the same requests may have fewer columns, so only another result is a correction.
    return new.outcome != old.outcome


Key = Callable[[HashedRow], Hashable]
Pairs = dict[HashedRow, HashedRow]  # a stored row -> the incoming one
_fingerprint: Key = operator.attrgetter("fingerprint")


class Destination:
    """The rows that an import's destination has, and what the import does to them."""

    def __init__(self, rows: Iterable[HashedRow], unchanged: Counter[Log]) -> None:
        """`unchanged` counts the rows that are left out of `rows`, since the import has them just as they are."""
        # Two rows can be the same one only if they share their request, or come from logs with the same bytes.
        self._by_request: defaultdict[int, list[HashedRow]] = defaultdict(list)
        self._by_content: defaultdict[str, list[HashedRow]] = defaultdict(list)
        self._sizes: Counter[Log] = Counter()
        self._unchanged = unchanged
        self.replaced: set[HashedRow] = set()
        for row in rows:
            self._index(row)

    def _index(self, row: HashedRow) -> None:
        self._by_request[row.request].append(row)
        self._by_content[row.log.content].append(row)
        self._sizes[row.log] += 1

    def add(self, rows: list[HashedRow], wanted: list[HashedRow]) -> set[HashedRow]:
        """Take one file's rows, and return those to write: the new ones and the corrections.

        `wanted` are those that pass the user's filters. The others only keep their own stored rows from being taken
        for those of another.
        """
        matches, added = {new: old for old, new in self._match(rows, wanted).items()}, set()
        for row in wanted:
            old = matches.get(row)
            if old and not _corrects(row, old):
                old.is_fixed = True
                continue
            if old:
                self.replaced.add(old)
            row.is_fixed = True  # files that are given together do not correct each other
            added.add(row)
            self._index(row)
        return added

    def _match(self, rows: list[HashedRow], wanted: list[HashedRow]) -> Pairs:
        """Pair one file's rows with stored ones, one to one, so that twins stay twins. Surer ways come first."""
        log, requests = rows[0].log, dict.fromkeys(row.request for row in rows)
        alike = [old for request in requests for old in self._by_request.get(request, ())]
        copies = self._by_content[log.content] if log.content else []
        earlier = [old for old in alike if log.path and old.log.path == log.path]
        pairs: Pairs = {}

        def pair(stored: list[HashedRow], incoming: list[HashedRow], key: Key, new_key: Key | None = None) -> Pairs:
            """Further pairs, among the rows that are in none yet and have the same key."""
            free, paired, key_of = defaultdict(list), set(pairs.values()), new_key or key
            for old in reversed(stored):
                if old not in pairs and old not in self.replaced:
                    free[key(old)].append(old)
            return {twins.pop(): new for new in incoming if new not in paired and (twins := free.get(key_of(new)))}

        pairs |= pair(earlier, rows, _fingerprint)
        pairs |= pair([old for old in copies if old.log == log], rows, lambda row: row.place)

        # A daily export reuses its name, and its "Hello" is not yesterday's. So a row with no id and no time is
        # corrected only by a file that still has most of the rows that came with it.
        edited = pair(earlier, rows, lambda row: row.request)
        found = Counter(old.log for old in (*pairs, *edited))
        continued = {log for log in found if found[log] + self._unchanged[log] > self._sizes[log] - found[log]}
        pairs |= {old: new for old, new in edited.items() if not old.is_anonymous or old.log in continued}

        pairs |= pair(copies, rows, lambda row: row.place)
        pairs |= pair(alike, wanted, _fingerprint)
        pairs |= pair(alike, wanted, _fingerprint, lambda row: row.first_fingerprint)
        named = [old for old in alike if old.has_unique_id and not old.is_fixed]
        return pairs | pair(named, wanted, lambda row: row.request)
