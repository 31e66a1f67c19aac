"""What passes between the three steps of reading: bytes to rows (`files`), rows to exchanges, and those to traces."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypedDict, cast

from outlen.errors import OutlenError
from outlen.protocols.requests.shape import Tool
from outlen.protocols.values import without_none

Message = dict[str, Any]
"""In OpenAI's spelling."""


@dataclass
class Conversation:
    """What the exchanges of one row share, so that its other columns are searched for its texts only once."""

    messages: list[Message]
    extra: dict[str, Any] | None = None


class LoggedExchange(TypedDict, total=False):
    """One request and its answer, as a log tells them. Readers gather it in parts, and join those with `|`."""

    # Cells under the names of `Trace`'s fields. They may hold anything until `checking` has parsed them. Only those
    # that readers use by name are listed.
    id: Any
    group: Any
    prompt: Any
    system: Any
    max_tokens: Any
    thinking: Any
    tools: Any
    output_tokens: Any
    count_source: Any
    status: Any
    route: Any  # the request's path
    extra: dict[str, Any]  # the user's own columns

    # Cells that hold further fields, which `plain` takes out of them.
    request: Any
    messages: Any
    usage: Any
    answer: Any  # in the end, the answer's text

    # What the readers found out, and no trace stores.
    sent: Iterable[Message]  # the request's messages
    offered: tuple[Tool, ...]
    schema: Any  # of the answer
    several: bool  # the count is the sum of several answers
    thought: bool  # the LLM was seen to think
    no_prompt: "BadRow"  # why the prompt cannot be trusted
    no_length: str  # why the answer cannot be measured
    is_cell: bool  # the answer is a plain cell, which only its column's name calls an answer
    unread: dict[str, Any]  # cells in which a count may have been missed
    conversation: Conversation


NO_PROMPT = "no prompt"
UNKNOWN_LAYOUT = "an unknown layout"
ONE_MESSAGE = (
    f"{UNKNOWN_LAYOUT}: each row is one message, so none has both a prompt and its answer. Write each conversation as "
    'one row, such as {"messages": [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]}'
)
CUT_OFF = "cut off, as by a crash"


class BadRow(Exception):
    """A row that cannot be used. It is reported, and reading goes on.

    The reason is the cause and, after a full stop, what to do. It must not quote a prompt.
    """

    def __init__(self, reason: str, example: str | None = None) -> None:
        super().__init__(reason)
        self.reason, self.example = reason, example


class UnusableFile(OutlenError):
    """A file with nothing to read. It is an error only if no other file has anything either."""


def known(**fields: Any) -> LoggedExchange:
    """A part of an exchange, with those of the fields that are not None."""
    return cast(LoggedExchange, without_none(**fields))
