"""Usage errors for command lines that the parser alone would misread."""

import re
from itertools import islice
from typing import Any

import typer
from typer.core import TyperArgument, TyperCommand, TyperOption

from outlen.errors import UsageError

SEVERAL_URLS = "URL..."
"""The metavar of an option that takes several addresses after one flag."""
_ADDRESS = re.compile(r"https?://.*|[^@=]+:[0-9]{4,5}")  # not `chat:3`, and not `user:me@example.com=low`


class StrictCommand(TyperCommand):
    """Refuses an option of one value that is given twice, and a value that belongs to no option or argument."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [param for param in self.params if isinstance(param, TyperOption) and not param.is_flag]
        by_flag = {flag: option for option in options for flag in option.opts}
        takes_arguments = any(isinstance(param, TyperArgument) for param in self.params)
        checked: list[str] = []
        given: set[TyperOption] = set()
        last_option: TyperOption | None = None
        words = iter(args)
        for word in words:
            flag, equals, _ = word.partition("=")
            if option := by_flag.get(flag):
                if option in given and not option.multiple:
                    raise UsageError(f"{flag} is given twice, and takes one value. Leave one out.")
                given.add(option)
                last_option = option
                checked.append(word)
                if not equals:
                    checked.extend(islice(words, 1))
            elif word.startswith("-") or takes_arguments:
                # The parser judges the rest. After `--`, every word is an argument.
                checked.append(word)
                if word == "--":
                    checked.extend(words)
                last_option = None
            elif last_option is None:
                return super().parse_args(ctx, [*checked, word, *words])
            elif last_option.metavar == SEVERAL_URLS and _ADDRESS.fullmatch(word):
                checked += [last_option.opts[0], word]
            else:
                raise UsageError(_second_value(last_option))
        return super().parse_args(ctx, checked)


def _second_value(option: TyperOption) -> str:
    """The message for a stray value, which is not quoted because it may be a key."""
    flag = option.opts[0]
    if option.metavar == SEVERAL_URLS:
        return f"A value after {flag} is not an http(s) address. The predictor goes after --model."
    if option.multiple:
        return f"{flag} is followed by two values. Repeat {flag} before each."
    return f"{flag} is followed by two values, and takes one. Put quotes around a value that holds spaces."


def make_strict(app: typer.Typer) -> None:
    """Make every command of `app`, at any depth, a `StrictCommand`."""
    for command in app.registered_commands:
        command.cls = StrictCommand
    for group in app.registered_groups:
        if group.typer_instance:
            make_strict(group.typer_instance)
