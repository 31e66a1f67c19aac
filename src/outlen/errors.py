"""Errors that a user can fix. The command line prints them without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class OutlenError(Exception):
    """A failure whose message names the cause and the fix. Exit status 1."""


class UsageError(OutlenError):
    """Arguments that make no sense, alone or together. Exit status 2."""


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wrap the imports of an optional part, so that a missing library prints the install command."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] == "outlen":
            raise
        raise OutlenError(
            f"This needs the '{extra}' extra ({error.name} is not installed). Run: pip install 'outlen[{extra}]'"
            f" (in a checkout: pip install '.[{extra}]')"
        ) from error
