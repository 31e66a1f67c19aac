"""One spelling for texts that look alike, so that how a question was typed or pasted moves no prediction."""

import functools
import re
import unicodedata

# features/outlen_tidy.h has the same ranges, so that it can pass over most texts quickly.
_NO_BREAK = re.compile("[\u00a0\u2007\u202f]")
_MARKS = "[\u0300-\u036f\u0653-\u0655\u1161-\u11c2\u3099\u309a]"
_MARKED = re.compile(f".{_MARKS}+", re.DOTALL)
_JAMO = re.compile("[\u1161-\u11c2]")
_LAST_COMPOSED = 0x30FF
_SPACE = " \t\r\n"
_EDGE = 65_536  # characters; however much these shrink, they fill a model's window


@functools.cache
def compositions() -> dict[tuple[str, str], str]:
    """The character that Unicode composes from a letter and a mark. Korean's are worked out instead."""
    found = {}
    for char in map(chr, range(_LAST_COMPOSED + 1)):
        parts = unicodedata.decomposition(char).split()
        if len(parts) == 2 and not parts[0].startswith("<"):
            letter, mark = (chr(int(part, 16)) for part in parts)
            if re.match(_MARKS, mark) and unicodedata.normalize("NFC", letter + mark) == char:
                found[letter, mark] = char
    return found


def _composed(match: re.Match[str]) -> str:
    chars = [match[0][0]]
    for mark in match[0][1:]:
        if _JAMO.match(mark) and ("\u1100" <= chars[-1] <= "\u1112" or "\uac00" <= chars[-1] <= "\ud7a3"):
            chars[-1:] = unicodedata.normalize("NFC", chars[-1] + mark)
        else:
            chars[-1:] = compositions().get((chars[-1], mark), chars[-1] + mark)
    return "".join(chars)


def tidy(text: str | bytes) -> str | bytes:
    """The text with plain spaces for no-break ones, each accent joined to its letter, and no space at either end.

    This is NFC but for rare characters. It goes a pair at a time, which the C engine can do from a small table.
    """
    if isinstance(text, bytes):
        tidied = tidy(text.decode(errors="surrogateescape"))
        return str(tidied).encode(errors="surrogateescape")
    text = text.strip(_SPACE)
    if text.isascii():
        return text
    if len(text) > 2 * _EDGE:
        text = text[:_EDGE] + text[-_EDGE:]
    return _MARKED.sub(_composed, _NO_BREAK.sub(" ", text)).strip(_SPACE)
