"""The file of `serve --config`: reading it, and following its clients while serving.

The file may hold keys, even where none belongs, so a refusal gives the line and never quotes it.
"""

import queue
import re
import signal
import threading
import tomllib
from bisect import bisect_left
from codecs import BOM_UTF8
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from difflib import get_close_matches
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Any

from outlen.common.display import plural
from outlen.errors import UsageError
from outlen.proxy.notices import Notices
from outlen.proxy.queue.clients import Clients, Rule, Selector, parse_selector
from outlen.scheduling.chains import Role
from outlen.scheduling.policy import Priority
from outlen.traces.masking import mask_text

MAX_BYTES = 2**20
POLL_S = 0.5
_MAX_NAME = 64
_SELECTORS = ("key", "user", "address", "label")
# What to do about a syntax error, by how tomllib's message starts. The last fits any.
_TOML_HINTS = (
    (("Cannot",), "A setting or a client is given twice. Keep one."),
    (("Expected ']'",), 'A name with a space or a sign in it needs quotes, as in [clients."Ann Lee"].'),
    (("Unescaped", "Invalid hex"), "Put text that has a backslash in single quotes."),
    (("",), "Text goes in straight quotes, and true and false in lower case."),
)

Place = tuple[str, ...]
"""The TOML keys that lead to a value."""
Readers = Mapping[str, Callable[[Any], Any]]
"""For each setting of a table, a function that returns the value to use or raises `ValueError`."""


class _Mistake(Exception):
    def __init__(self, place: Place, message: str) -> None:
        super().__init__(message)
        self.place = place


@dataclass(frozen=True)
class Config:
    """What a good file says."""

    options: dict[str, Any] = field(repr=False)  # by flag, without its dashes in front
    rules: list[Rule]


class ConfigFile:
    """A configuration file that may set the options in `readers`. A bad one raises `UsageError`."""

    def __init__(self, path: Path, readers: Readers) -> None:
        self.path, self._readers = path, readers
        self.data = self.read()
        self.at_start = self.parse(self.data)

    def read(self) -> bytes:
        """The file's bytes now."""
        try:
            with self.path.open("rb") as file:
                data = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise UsageError(
                f"Cannot read {self.path}: {error.strerror}. Check the path and its permissions."
            ) from None
        if len(data) > MAX_BYTES:
            raise UsageError(f"{self.path} is over 1 MiB, the limit for a configuration file. Check the path.")
        return data

    def parse(self, data: bytes) -> Config:
        """Check the whole of a file."""
        try:
            text = data.decode("utf-8-sig")
            settings = tomllib.loads(text)
            rules = _read_clients(settings.pop("clients", {}), self._readers)
            misplaced = dict.fromkeys(
                _CLIENT_READERS, "belongs to a client. Put it below a line such as [clients.NAME]."
            )
            return Config(_read_table((), settings, self._readers, misplaced), rules)
        except UnicodeDecodeError as error:
            line, why = data.count(b"\n", 0, error.start) + 1, "This is not UTF-8. Save the file as UTF-8."
        except _Mistake as mistake:
            line, why = _line_of(mistake.place, text), str(mistake)
        except (ValueError, RecursionError) as error:  # tomllib's own message may quote the file
            found = re.search(r"\(at line (\d+), column \d+\)$", str(error))
            line = int(found[1]) if found else text.rstrip().count("\n") + 1
            hint = next(hint for starts, hint in _TOML_HINTS if str(error).startswith(starts))
            why = f"This is not valid TOML. {hint}"
        raise UsageError(f"{self.path}, line {line}: {why}")


def _read_table(
    place: Place, table: Mapping[str, Any], readers: Readers, misplaced: Mapping[str, str]
) -> dict[str, Any]:
    """The settings of a table. An underscore in a name counts as a dash."""
    read = {}
    for spelled, value in table.items():
        name = spelled.replace("_", "-")
        try:
            if name in read:
                raise ValueError(f"{name} is given twice. Keep one.")
            if name not in readers:
                raise ValueError(f"{name} {misplaced[name]}" if name in misplaced else _unknown(name, readers))
            read[name] = readers[name](value)
        except ValueError as error:
            raise _Mistake((*place, spelled), str(error)) from None
    return read


def _unknown(name: str, known: Collection[str]) -> str:
    if close := get_close_matches(name.lower(), [*known, "clients"], 1):
        return f"There is no such setting. Did you mean {close[0]}?"
    return f"There is no such setting. Those that go here are {', '.join(known)}."


def _read_selectors(kind: str, value: Any) -> list[Selector]:
    values = value if isinstance(value, list) else [value]
    if not all(isinstance(each, str) for each in values):
        raise ValueError(f"{kind} must be text in quotes, or a list of such.")
    if kind in ("key", "user"):
        for each in values:
            _check_is_literal(kind, each.strip())
    return [parse_selector(kind, each) for each in values]


def _check_is_literal(kind: str, text: str) -> None:
    """Refuse a key or a user that stands for something else. Taken as written, it would quietly match nobody."""
    if re.fullmatch(r"\$\{?[A-Z_][A-Z0-9_]*\}?", text):
        raise ValueError(f"{kind} is not read from the environment. Write the value itself, or use a label.")
    if text.startswith("*") or text.endswith("*"):
        raise ValueError(f'{kind} takes no wildcard. Give a list, or label = "*" for everyone.')
    if (kind == "key" and "," in text) or (kind == "user" and text.count("@") > 1):
        raise ValueError(f'{kind} holds several values. Give them as a list, such as ["a", "b"].')


def _read_choice(setting: str, choices: Sequence[Enum], value: Any) -> Enum:
    for choice in choices:
        if isinstance(value, str) and value.strip().lower() == choice.name:
            return choice
    raise ValueError(f"{setting} must be one of {', '.join(choice.name for choice in choices)}.")


def _read_allow_high(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("allow-high must be true or false, without quotes.")
    return value


_CLIENT_READERS: Readers = {
    **{kind: partial(_read_selectors, kind) for kind in _SELECTORS},
    "priority": partial(_read_choice, "priority", list(Priority)),
    "role": partial(_read_choice, "role", [Role.person, Role.job]),
    "allow-high": _read_allow_high,
}


def _read_clients(tables: Any, options: Collection[str]) -> list[Rule]:
    how = "Give each client a table of its own, under a line such as [clients.nightly-report]."
    if not isinstance(tables, dict):
        raise _Mistake(("clients",), how)
    misplaced = dict.fromkeys(options, "is an option of serve. Put it above the first client.")
    rules: dict[Selector, Rule] = {}
    for name, table in tables.items():
        place = ("clients", name)
        if not isinstance(table, dict):
            raise _Mistake(place, how)
        said = _read_table(place, table, _CLIENT_READERS, misplaced)
        selectors = dict.fromkeys(selector for kind in _SELECTORS for selector in said.get(kind, ()))
        if not selectors:
            raise _Mistake(place, "This client needs a key, user, address or label to be recognised by.")
        for selector in selectors:
            if selector in rules:
                raise _Mistake((*place, selector.kind), f"An earlier client has the same {selector.kind}. Keep one.")
            rules[selector] = Rule(selector, name, said.get("priority"), said.get("role"), said.get("allow-high"))
    keys = {str(selector.value) for selector in rules if selector.kind == "key"}
    secrets = [key for key in keys if len(key) >= 8]  # a shorter one may be part of a name by chance
    for name in tables:
        if name in keys or any(key in name for key in secrets) or mask_text(name, personal=False) != name:
            raise _Mistake(("clients", name), "Names are shown to others, and this one is a key. Choose another.")
        if not (name.strip() and name.isprintable() and len(name) <= _MAX_NAME) or "/" in name:
            raise _Mistake(("clients", name), f"A name has 1 to {_MAX_NAME} printable characters, and no slash.")
    return list(rules.values())


def _line_of(place: Place, text: str) -> int:
    """The line that sets a value. tomllib keeps no positions, so this is the shortest beginning that holds it."""
    lines = text.split("\n")

    def holds(count: int) -> bool:
        beginning = "\n".join([*lines[:count], ""])
        for closer in ("", "]", '"""', "'''"):  # a value may go on over several lines
            with suppress(tomllib.TOMLDecodeError, KeyError):
                found = tomllib.loads(beginning + closer)
                for key in place:
                    found = found[key]
                return True
        return False

    return bisect_left(range(len(lines)), True, key=holds)


def ignore_hangups() -> None:
    """Keep SIGHUP from ending the process, where there is such a signal."""
    _on_hangup(signal.SIG_IGN)


def _on_hangup(handler: Any) -> None:
    if hasattr(signal, "SIGHUP"):
        signal.signal(signal.SIGHUP, handler)


@contextmanager
def following(file: ConfigFile | None, clients: Clients, notices: Notices) -> Iterator[None]:
    """Keep `clients` as the file has them, reading it again when it changes and on SIGHUP."""
    hangups: queue.SimpleQueue[bool] = queue.SimpleQueue()  # False ends the thread; `put` is safe in a handler
    if file:
        _use(file.path, file.at_start, clients, notices)
    followed = file if file and file.path.is_file() else None  # a pipe cannot be read twice
    threading.Thread(target=_watch, args=(followed, clients, notices, hangups), daemon=True).start()
    _on_hangup(lambda *_: hangups.put(True))
    try:
        yield
    finally:
        ignore_hangups()
        hangups.put(False)


def _watch(file: ConfigFile | None, clients: Clients, notices: Notices, hangups: queue.SimpleQueue[bool]) -> None:
    """Take up each change once two looks in a row agree: while an editor saves, the file may be missing or partial."""
    if file is None:
        while hangups.get():
            notices.note("SIGHUP changes nothing without a --config file. SIGTERM or Ctrl-C stops outlen.")
        return
    handled: bytes | None = file.data  # None if it cannot be read
    before = handled
    while True:
        asked, now = False, None
        with suppress(queue.Empty):
            if not (asked := hangups.get(timeout=POLL_S)):
                return
        with suppress(UsageError):
            now = file.read()
        if asked or (now == before and now != handled):
            handled = now
            clients.problem = _reload(file, now, clients, notices)
            if clients.problem:
                notices.note(f"Warning: {clients.problem}")
        before = now


def _reload(file: ConfigFile, data: bytes | None, clients: Clients, notices: Notices) -> str | None:
    """Use a good file's clients, and return what keeps the rest from being used."""
    try:
        data = file.read() if data is None else data  # to learn why it cannot be read
        if file.data and not data.removeprefix(BOM_UTF8).strip():  # a save that failed leaves it so
            raise UsageError(f"{file.path} is empty.")
        config = file.parse(data)
    except UsageError as error:
        return f"{error} The last good clients stay in use."
    _use(file.path, config, clients, notices)
    old, new = file.at_start.options, config.options
    if changed := [option for option in old | new if old.get(option) != new.get(option)]:
        return f"In {file.path}, the change to {', '.join(changed)} takes a restart."
    return None


def _use(path: Path, config: Config, clients: Clients, notices: Notices) -> None:
    clients.use(config.rules)
    notices.note(f"Read {plural(len({rule.name for rule in config.rules}), 'client')} from {path}.")
