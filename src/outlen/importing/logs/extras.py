"""A log's other columns. The user's own plain fields are kept; what may be an answer, a turn or a secret is not."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec

from outlen.importing import values
from outlen.importing.columns import SPEAKERS
from outlen.importing.context import RowSource
from outlen.importing.exchange import LoggedExchange, Message
from outlen.importing.logs.chats import speaker
from outlen.protocols.requests.messages import content_text
from outlen.protocols.values import as_dict

_SECRET = re.compile(
    r"api.?key|authorization|passw|secret|cookie|credential|headers$|(?:^|access.?|auth.?|bearer.?|refresh.?)token$"
    r"|^images?$",
    re.IGNORECASE,
)
_TEXT = re.compile(
    r"answer|respon|repl(?:y|ie)|output|input|complet|generat|choice|messag|histor|conversa|dialog|turn|transcript"
    r"|content|text|body|payload|result|observ|reasoning|think|thought|argum|tool.?call|assistant|chosen|rejected"
    r"|solution|summary|chunk|delta|document|prompt|logprob|token.?ids|^(?:parts|tokens|raw|chat|bot|ai|gpt|prev|previous)$"
    r"|^(?:chat)?(?:gpt|claude|gemini|llama|mistral|qwen|deepseek)",
    re.IGNORECASE,
)
# The last word says what a field is: `previous_answer` is an answer, and `answer_language` is a label.
_LAST_WORD = re.compile(r"[A-Z]?[a-z]{2,}(?=[^A-Za-z]*[A-Za-z]?$)|[A-Z]{2,}(?=[^A-Za-z]*$)")
_LABEL = re.compile(r"id|type|kind|status|name|model|time|at|date|format|version|language|category|topic|source|by")
_MAX_CHARS = 200
_COUNT = re.compile(r"tok|len|count|usage|\bn(?:um)?_?(?:gen|pred)", re.IGNORECASE)
_OTHER_COUNT = re.compile(
    r"prompt|input|(?:^|[._])in(?:_|$)|context|cache|max|min.?tok|budget|limit|cost|price|per.?s|second|time|_ms|country|total.?tok|reasoning|thought|[._]id$|\.[0-9]+$",
    re.IGNORECASE,
)
_WORD = re.compile(r"[\w.:/+-]{1,40}", re.ASCII)
_NUMBER = re.compile(r"[-+]?[0-9.,]{1,20}|true|false", re.IGNORECASE)  # as a CSV file spells them
# Four words, or two with a sentence's punctuation. Chinese, Japanese and Thai have no spaces, so characters count.
_SENTENCE = re.compile(
    r"(?:(?<!\S)[^\s\w]*+[^\W\d_]\S*+\s++(?:[\W\d_]++(?<=\s))?){3}\W*+[^\W\d_]"
    r"|\s\S*[^\W_][.!?…][\"'”)]?\s*$|[^\W\d_]{3}[.!?…](?:\s|$)|[。！？]"
    r"|[\u0e00-\u0e7f]{20}|[\u3040-\u30ff\u4e00-\u9fff，、]{10}"
)
_GONE = object()


@functools.lru_cache(1024)
def _doubt(name: str) -> int:
    """2 if the name says that this is text of a conversation, 1 if it might be, and 0 if nothing suggests it."""
    last = (_LAST_WORD.findall(name[-30:]) or [""])[-1].lower()
    if _LABEL.fullmatch(last) or not _TEXT.search(name[:_MAX_CHARS]):
        return 0
    return 2 if _TEXT.search(last) else 1


@functools.lru_cache(1024)
def _is_secret(name: str) -> bool:
    return bool(_SECRET.search(name[:_MAX_CHARS]))


def is_sentence(value: Any) -> bool:
    """Whether this reads as something that was said, and not as a label such as "Data science"."""
    return isinstance(value, str) and bool(_SENTENCE.search(value[:_MAX_CHARS]))


def is_plain(name: str, value: Any) -> bool:
    """Whether this is a number, a flag or a short label, and so is kept by its name and look alone."""
    if not isinstance(value, str):
        return value is None or isinstance(value, (int, float))
    if doubt := _doubt(name):
        return bool((_WORD if doubt == 1 else _NUMBER).fullmatch(value))
    is_one_line = len(value) <= _MAX_CHARS and "\n" not in value
    return is_one_line and not value.lstrip().startswith(("[", "{")) and not is_sentence(value)


def kept(extra: dict[str, Any], exchange: LoggedExchange, source: RowSource) -> dict[str, Any]:
    """The columns that may be stored. The names of the others go to the report, but for credentials and images."""
    conversation = exchange.get("conversation")
    if conversation is None:
        return _kept(extra, exchange.get("answer") or "", exchange.get("sent", ()), source)
    if conversation.extra is None:
        conversation.extra = _kept(extra, "", conversation.messages, source)
    return dict(conversation.extra)


def _kept(extra: dict[str, Any], answer: str, turns: Iterable[Message], source: RowSource) -> dict[str, Any]:
    def is_quotation(value: Any) -> bool:
        """Whether it quotes the answer or a turn, as a title or a preview may. A word or two would match by chance."""
        if not (isinstance(value, str) and len(value) > 12 and " " in value):
            return False
        said = (content_text(turn.get("content")) for turn in turns if turn["role"] != "system")
        return any(value.rstrip(".…") in text for text in (answer, *said))

    found = {}
    for name, value in extra.items():
        if name in source.options.keep:
            found[name] = msgspec.to_builtins(value, enc_hook=str)
        elif not _is_secret(name):
            withheld: list[Any] = []
            if (left := _scrub(name, value, is_quotation, withheld)) is not _GONE:
                found[name] = left
            if withheld and len(source.report.withheld) < 50:
                source.report.withheld[name[:40]] = None
    return found


def _scrub(name: str, value: Any, is_quotation: Callable[[Any], bool], withheld: list[Any]) -> Any:
    """What is left of a value, or `_GONE`, once all that may be an answer or a turn has gone to `withheld`."""
    if is_plain(name, value) and not is_quotation(value):
        return value
    left: Any
    if isinstance(value, dict):
        is_turn = "value" in value and not value.keys().isdisjoint(SPEAKERS)
        is_text = is_turn or _doubt(name)  # and then so is all that it holds
        members = {str(key): item for key, item in value.items() if not _is_secret(str(key))}
        left = {key: _scrub("text" if is_text else key, item, is_quotation, withheld) for key, item in members.items()}
        left = {key: item for key, item in left.items() if item is not _GONE}
    elif isinstance(value, list | tuple) and not _doubt(name):  # even numbers there may be the tokens' ids
        left = [part for item in value if (part := _scrub(name, item, is_quotation, withheld)) is not _GONE]
    elif not isinstance(value, str | list | tuple | bytes | set):  # such as a date
        return msgspec.to_builtins(value, enc_hook=str)
    elif (inner := values.embedded(value)) is not value:
        left = _scrub(name, inner, is_quotation, withheld)
        return value if left == inner else left
    else:
        withheld.append(value)
        return _GONE
    return left if left or not value else _GONE


def leaves(value: Any, path: str = "", role: str = "") -> Iterator[tuple[str, str, Any]]:
    """Each plain value with its path, as `--tokens-column` takes one, and the role of the message that it is in."""
    value = values.embedded(value)
    if isinstance(value, dict | list):
        role = speaker(as_dict(value)) or role
        for key, item in value.items() if isinstance(value, dict) else enumerate(value[:10]):
            yield from leaves(item, f"{path}.{key}"[-_MAX_CHARS:] if path else str(key), role)
    elif value is not None:
        yield path, role, value


def may_be_count(path: str, value: Any) -> bool:
    """Whether this is a whole number under a name that could mean the answer's length."""
    digits = str(value).removesuffix(".0")
    return digits.isdecimal() and digits != "0" and bool(_COUNT.search(path)) and not _OTHER_COUNT.search(path)


def is_likely_count(path: str, value: Any) -> bool:
    """Whether it also says that it counts tokens, as `length` and `word_count` do not."""
    return may_be_count(path, value) and bool(
        re.search(r"tok|usage\.(?!total)|\bn_(?:generated|predicted)$", path, re.IGNORECASE)
    )
