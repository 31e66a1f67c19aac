"""Masking e-mail addresses, phone numbers and key-like strings.

Every pattern starts only at the edge of a run, or has a bounded length, so the time is linear in the text.
This file also runs as a script, so it imports only the standard library.
"""

import hashlib
import re
import subprocess
import sys
from collections import OrderedDict

_IN_PROCESS_CHARS = 16_000  # no pattern takes more than a few milliseconds over this many
_REMEMBERED_CHARS = 16_000_000

_LETTER = "A-Za-z\u00c0-\u052f"  # not \w: Chinese and Japanese put no space around an address
_LOCAL = f"{_LETTER}0-9_.%+-"
_EMAIL = re.compile(
    rf"(?<![{_LOCAL}])[{_LOCAL}]['{_LOCAL}]{{0,128}}+@(?:[{_LETTER}0-9-]{{1,63}}+\.){{1,8}}[{_LETTER}]{{2,24}}"
)
_PRIVATE_KEY = re.compile(
    r"-----BEGIN [A-Z ]{0,30}PRIVATE KEY[A-Z ]{0,10}-----(?:[\w\s+/=:,\\]++|-(?!----))*+(?:-----END [A-Z ]{0,50}-----)?"
)
_VENDOR_KEY = re.compile(
    r"(?<![\w-])(?:(?:[spr]k[-_]|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|hf_|gsk_|npm_|pypi-|xai-|AIza)[\w-]{16,}+"
    r"|(?:AKIA|ASIA)[A-Z0-9]{16}\b|eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*+)",
    re.ASCII,
)
_LABELLED = re.compile(
    r"((?:api[ _-]?key|access[ _-]?key|secret[ _-]?key|secret|token|passw(?:or)?d)[\"']?[ \t]{0,8}[:=][ \t]{0,8}[\"']?"
    r"|\bbearer |authorization: {0,8}basic )([^\s\"',;&()\[\]<>]{6,}+)",
    re.IGNORECASE,
)
_URL_PASSWORD = re.compile(r"(://[^\s/:@]{0,128}+:)[^\s/@]{1,256}+(?=@)")
_LONG_RUN = re.compile(r"(?<![\w+/-])[\w+/-]{24,}+={0,2}", re.ASCII)
_CHANGE = re.compile(r"[A-Za-z][0-9]|[0-9][A-Za-z]")
_CASE_CHANGE = re.compile(r"[a-z][A-Z]")
_PIECE = re.compile(r"[A-Za-z0-9+]{12,}")
_PHONE = re.compile(
    r"""(?<![A-Za-z0-9_+])(?<![0-9][.,-])(?:
        \+[1-9](?:[ .()\u00a0-]{0,2}[0-9]){7,14}                                         # +44 20 7946 0958
      | (?:1[ .-])?(?:\([2-9][0-9]{2}\)[ -]?|[2-9][0-9]{2}[ .-])[0-9]{3}[ .-][0-9]{4}    # (415) 555-0132
      | \(?0[0-9](?:(?:\)[ ]?|[ .\u00a0/-])?[0-9]){7,11}                                 # 020 7946 0958
      | [2-9][0-9]{9} | 1[3-9][0-9]{9} | [6-9][0-9]{4}[ -][0-9]{5}                       # 4155550132, 98765 43210
    )(?![A-Za-z0-9_]|[.,:-][0-9])""",
    re.VERBOSE,
)
_NOT_PHONE = re.compile(r"[0-9]{2}([./-])[0-9]{2}\1[0-9]{4}|[01 ]+$")  # a date, or binary digits


def _random_looking(run: str) -> bool:
    """Keys switch between letters, digits and cases far more often than names, paths and words do."""
    for piece in _PIECE.findall(run[:4096]):
        digits, cases = len(_CHANGE.findall(piece)), len(_CASE_CHANGE.findall(piece))
        if (digits >= 3 and digits + cases >= len(piece) / 8) or (len(piece) >= 24 and cases >= len(piece) / 5):
            return True
    return False


def _labelled(match: re.Match[str]) -> str:
    # `token = tokenizer` is code, and "bearer instrument" is prose.
    is_name = match[2].replace("_", "").replace(".", "").isalpha()
    is_secret = not is_name or "passw" in match[1].lower() or match[1][-1] in "\"'" or _random_looking(match[2])
    return match[1] + "[key]" if is_secret else match[0]


def redact(text: str) -> str:
    """The text with [email], [phone] and [key] in place of what looks like one."""
    text = _PRIVATE_KEY.sub("[key]", text)
    text = _URL_PASSWORD.sub(r"\1[key]", text)
    if "@" in text:
        text = _EMAIL.sub("[email]", text)
    text = _VENDOR_KEY.sub("[key]", text)
    text = _LABELLED.sub(_labelled, text)
    text = _LONG_RUN.sub(lambda match: "[key]" if _random_looking(match[0]) else match[0], text)
    return _PHONE.sub(lambda match: match[0] if _NOT_PHONE.match(match[0]) else "[phone]", text)


class Redactor:
    """`redact` for a server, where each step of an agent brings the same system prompt and task again."""

    def __init__(self) -> None:
        self._done: OrderedDict[bytes, str] = OrderedDict()  # by a hash, so that nothing unmasked is kept
        self._chars = 0

    def __call__(self, text: str) -> str:
        data = text.encode("utf-8", "replace")
        key = hashlib.sha256(data).digest()
        if key not in self._done:
            self._done[key] = redact(text) if len(text) <= _IN_PROCESS_CHARS else _redact_apart(data)
            self._chars += self._cost(self._done[key])
        self._done.move_to_end(key)
        masked = self._done[key]
        while self._chars > _REMEMBERED_CHARS:
            self._chars -= self._cost(self._done.popitem(last=False)[1])
        return masked

    @staticmethod
    def _cost(text: str) -> int:
        return len(text) + 1000  # which also bounds the number of short texts


def _redact_apart(data: bytes) -> str:
    """A pattern holds the interpreter until it is through, which would freeze every stream, even from a thread."""
    command = [sys.executable, "-I", "-S", __file__]
    # Its own session keeps Ctrl-C from it, so the last traces are still written.
    return subprocess.run(command, input=data, capture_output=True, check=True, start_new_session=True).stdout.decode()


if __name__ == "__main__":
    sys.stdout.buffer.write(redact(sys.stdin.buffer.read().decode()).encode())
