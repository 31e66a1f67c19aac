"""Masking keys, passwords and, on request, personal details in a trace.

Every stored text comes through here, so a pattern is tried only where a quick search has found its first word. That
also keeps each step short: a pattern holds the interpreter until it is through, which would pause a proxy's streams.
"""

import hashlib
import operator
import re
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from outlen.traces.record import Trace

MASK = "[key]"

_PRIVATE_KEY = re.compile(
    r"""(?P<secret>-----BEGIN[A-Z ]{1,30}PRIVATE[ ]KEY[A-Z ]{0,10}-----(?:
        (?:[\w\s+/=:,\\]++|-(?!----))*+-----END[A-Z ]{1,50}-----
      | (?:(?:\s|\\[rn])*+[A-Za-z0-9+/=]{16,}+)++                   # pasted without its end
    ))""",
    re.VERBOSE,
)
_URL_PASSWORD = re.compile(r"://[^\s/:@\"'<>]{0,128}+:(?P<secret>[^\s/\"<>]{1,256})@")
_CURL_PASSWORD = re.compile(r"curl [^\n]{0,200}?(?<!\S)(?:-u|--user) ?[\"']?[^\s:]{1,128}+:(?P<secret>[^\s\"']++)")
_WEBHOOK = re.compile(r"(?:hooks\.slack\.com/services|/api/webhooks)/(?P<secret>[\w/-]{40,}+)", re.ASCII)
_VENDOR_PREFIXES = (
    *("sk-", "sk_", "rk_", "whsec_", "ghp_", "gho_", "ghu_", "ghs_", "ghr_", "github_pat_", "glpat-", "xox", "hf_"),
    *("gsk_", "npm_", "pypi-", "xai-", "pplx-", "nvapi-", "r8_", "AIza", "ya29.", "AKIA", "ASIA"),
)
# An escaped line break, as in a pasted JSON string, is an edge too.
_EDGE = r"(?:(?<![\w-])|(?<=\\[nt]))"
_VENDOR_KEY = re.compile(rf"{_EDGE}(?P<secret>(?:{'|'.join(map(re.escape, _VENDOR_PREFIXES))})[\w-]{{16,}}+)", re.ASCII)
_JWT = re.compile(rf"{_EDGE}(?P<secret>eyJ[\w-]{{8,}}+\.[\w-]{{8,}}+\.[\w-]*+)", re.ASCII)
_AUTHORIZATION = re.compile(
    r"(?:bearer|authorization[\"']?: {0,8}[\"']?(?:basic|token)) (?P<secret>[\w.~+/-]{7,}[\w+/-]=*+)",
    re.IGNORECASE | re.ASCII,
)
_LABELLED = re.compile(
    r"""(?P<label>pass(?:word|wd|phrase)?|pwd|secret|token|key)(?:\\?["'])?
    (?P<sign>[ \t]{0,8}(?::=|=>|[:=])[ \t]{0,8}|[ ]is:?[ ]|[ ])
    (?:\\?(?P<quote>["'`]))?
    (?P<secret>(?(quote)
        [^"'`\\\n]{1,512}+(?=\\?(?P=quote))
        # Unquoted, it ends before a bracket, a sentence's punctuation or the next NAME=.
      | (?:(?![.,;&](?:[\s"']|$)|[;&,]\w{1,32}=)[\w!\#$%&*+,./:;=?@^|~-]){1,2048}+
    ))""",
    re.IGNORECASE | re.VERBOSE | re.ASCII,
)
_SECRET_KIND = re.compile(
    r"(?:api|access|secret|private|auth|account|subscription|licen[cs]e|master|signing|encryption|refresh)[ _-]?$",
    re.IGNORECASE,
)
_PLACEHOLDER = re.compile(r"\$\{|\$[A-Za-z_]+$|[{<\[]|%[s(]|[*x.•]+$|(?:your|insert|enter)[ _-]", re.IGNORECASE)
_NAME = re.compile(r"[^\W\d]+(?:[.:/-]+[^\W\d]+)*[?!:]?|[A-Za-z_]\w*(?:\.[A-Za-z_]\w*)+")
_NO_PASSWORD = re.compile(
    r".*(?:pass|pwd|[_.]).*|required|optional|string|str|text|null|none|nil|true|false|yes|undefined|incorrect|invalid"
    r"|hidden|redacted|empty|missing|expired|unknown|value|varchar|bytes|secretstr",
    re.IGNORECASE,
)
_CHANGE = re.compile(r"[A-Za-z][0-9]|[0-9][A-Za-z]")
_CASE_CHANGE = re.compile(r"[a-z][A-Z]")
_PIECE = re.compile(r"[A-Za-z0-9+]{12,}")


def is_random_looking(run: str) -> bool:
    """Keys switch between letters, digits and cases far more often than names, paths and words do."""
    for piece in _PIECE.findall(run[:4096]):
        digits, cases = len(_CHANGE.findall(piece)), len(_CASE_CHANGE.findall(piece))
        if (digits >= 3 and digits + cases >= len(piece) / 8) or (len(piece) >= 24 and cases >= len(piece) / 5):
            return True
    return False


def _is_filled_in(match: re.Match[str]) -> bool:
    return not _PLACEHOLDER.match(match["secret"])


def _is_vendor_key(match: re.Match[str]) -> bool:
    """`hf_hub_download_file` and `sk-learn-pipeline-tutorial` are words joined up, and a key is not."""
    key = match["secret"][:4096]
    if key.startswith(("AKIA", "ASIA")):
        return len(key) == 20 and key.isalnum() and key.isupper()
    longest = max(map(len, re.split("[_-]", key)))
    is_unmistakable = key.startswith(("sk-proj-", "sk-ant-", "sk_live_", "glpat-", "AIza"))
    return is_unmistakable or longest >= 20 or sum(map(str.isdigit, key)) >= 6 or is_random_looking(key)


def _is_credential(match: re.Match[str]) -> bool:
    """What follows "bearer" in "a bearer instrument" is not one."""
    value = match["secret"]
    return not _NAME.fullmatch(value) or len(_CASE_CHANGE.findall(value)) >= 3


def _is_labelled_secret(match: re.Match[str]) -> bool:
    label, value = match["label"].lower(), match["secret"]
    before = match.string[max(0, match.start() - 16) : match.start()]
    is_call = not match["quote"] and match.string.startswith(("(", "["), match.end())
    if is_call or len(value) < 4 or _PLACEHOLDER.match(value):
        return False
    if label.startswith("p"):
        # `pass` alone is Python, and `PWD` is the shell's folder.
        is_other_word = (label == "pass" and not before.endswith("_")) or (label == "pwd" and value.startswith("/"))
        return not is_other_word and _is_password(match, is_flag=before.endswith("--"))
    is_random = " " not in value and is_random_looking(value)
    is_named = bool(_SECRET_KIND.search(before)) or (before.endswith("_") and match["label"].isupper())
    if label == "key" and not is_named:
        return is_random and not value.islower() and not value.isupper()  # a cache's key may be a hash or a UUID
    if is_random or not match["sign"].strip(" is") or " " in value or len(value) < 8:
        return is_random
    if _NAME.fullmatch(value):
        return bool(match["quote"]) and value.isalpha() and (is_named or label == "secret")
    return is_named or label == "secret" or (len(value) >= 16 and not value.isdigit())


def _is_password(match: re.Match[str], is_flag: bool) -> bool:
    value, sign, is_quoted = match["secret"], match["sign"], bool(match["quote"])
    if sign == " " and not (is_quoted or is_flag):
        return is_random_looking(value)
    if " " in value:
        return "=" in sign and not _NO_PASSWORD.fullmatch(value)
    if not _NAME.fullmatch(value):
        # "Password: 8-20 characters" states a rule.
        return not re.fullmatch(r"[0-9]{1,2}[-+][\w-]*", value)
    if is_random_looking(value):
        return True
    # A plain word is a password only where a setting's value would stand, and not in a sentence or in code.
    ends_setting = match.string[match.end() : match.end() + 1] in ("", "\n", "\r", ";", "&")
    is_setting = is_quoted or is_flag or (sign.strip(" ") == ":" and ends_setting)
    is_variable = sign == "=" and (ends_setting or match["label"].isupper())
    return (is_setting or is_variable) and not _NO_PASSWORD.fullmatch(value)


_Rule = tuple[re.Pattern[str], Callable[[re.Match[str]], bool]]
"""A pattern, and the test of whether a match of it is a secret."""

_RULES: dict[str, _Rule] = {  # by the word that the pattern starts with, in lower case
    "-----begin ": (_PRIVATE_KEY, bool),
    "://": (_URL_PASSWORD, _is_filled_in),
    "curl": (_CURL_PASSWORD, _is_filled_in),
    "eyj": (_JWT, bool),
    **dict.fromkeys(("hooks.slack.com/", "/api/webhooks"), (_WEBHOOK, bool)),
    **dict.fromkeys(map(str.lower, _VENDOR_PREFIXES), (_VENDOR_KEY, _is_vendor_key)),
    **dict.fromkeys(("bearer", "authorization"), (_AUTHORIZATION, _is_credential)),
    **dict.fromkeys(("pass", "pwd", "secret", "token", "key"), (_LABELLED, _is_labelled_secret)),
}
_SHORTEST = len("://:a@")  # of the texts that any pattern matches
_RAREST_FIRST = "_/-9zjxkpbcs"
# Each word under its rarest character. A search for one character is much quicker, and rules out most words.
_WORDS_BY_CHARACTER = tuple(
    (rare, [word for word in _RULES if next(filter(word.__contains__, _RAREST_FIRST)) == rare])
    for rare in _RAREST_FIRST
)


def _spans(text: str, lowered: str, word: str) -> Iterator[tuple[int, int]]:
    """Where the secrets are that this word announces."""
    pattern, is_secret = _RULES[word]
    at = lowered.find(word)
    while at >= 0:
        match = pattern.match(text, at)
        if match and is_secret(match):
            yield match.span("secret")
            at = match.end()
        elif match and len(match[0]) > 1024:  # searching it again from each word in it would take quadratic time
            at = match.end()
        else:
            at += len(word)
        at = lowered.find(word, at)


def mask_secrets(text: str) -> str:
    """The text with [key] in place of each key and password. Masking it again changes nothing."""
    if len(text) < _SHORTEST:
        return text
    lowered = text.encode("latin-1", "replace").lower().decode("latin-1")  # by way of bytes, so that offsets agree
    words = []
    for rare, group in _WORDS_BY_CHARACTER:
        if rare in lowered:
            for word in group:
                if word in lowered:
                    words.append(word)
    if not words:
        return text
    parts, done = [], 0
    for start, end in sorted(span for word in words for span in _spans(text, lowered, word)):
        if start >= done:
            parts += [text[done:start], MASK]
        done = max(done, end)
    return "".join([*parts, text[done:]])


_PIECE_CHARS = 16_000  # no pattern takes more than a few milliseconds over this many
_PROSE = ("system", "error")
_LABELS = ("id", "group", "source", "client", "client_name")
_OTHER_TEXTS = (*_PROSE, *_LABELS, "priority", "predicted_label", "predicted_by", "replay_key")
_other_texts = operator.attrgetter(*_OTHER_TEXTS)
_NO_TEXTS = (None,) * len(_OTHER_TEXTS)
_SECRET_NAME = re.compile(r"(?:pass(?:word|wd|phrase)?|pwd|secret|token|key)$", re.IGNORECASE)

# Every pattern starts only at the edge of a run, or has a bounded length, so the time is linear in the text.
_LETTER = "A-Za-z\u00c0-\u052f"  # not \w: Chinese and Japanese put no space around an address
_LOCAL = f"{_LETTER}0-9_.%+-"
_EMAIL = re.compile(
    rf"(?<![{_LOCAL}])[{_LOCAL}]['{_LOCAL}]{{0,128}}+@(?:[{_LETTER}0-9-]{{1,63}}+\.){{1,8}}[{_LETTER}]{{2,24}}"
)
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
_LONG_RUN = re.compile(r"(?<![\w+/-])[\w+/-]{24,}+={0,2}", re.ASCII)
_AFTER_PASSWORD = re.compile(
    r"(passw(?:or)?d[\"']?[ \t]{0,8}[:=][ \t]{0,8}[\"']?)[^\s\"',;&()\[\]<>]{6,}+", re.IGNORECASE
)
_BREAK = re.compile(r"\n|(?<=[^\W\d]{2}) (?=[^\W\d])|[,;。，]")  # no pattern spans one


def mask_trace(trace: Trace, personal: bool = False) -> Trace:
    """The trace as it may be stored. Every writer calls this, with `personal` for `--redact`.

    Masking it again changes nothing, and labels that differed still differ.
    """
    changes: dict[str, Any] = {}
    if (prompt := mask_text(trace.prompt, personal)) is not trace.prompt:
        changes["prompt"] = prompt
    if (texts := _other_texts(trace)) != _NO_TEXTS:
        for name, text in zip(_OTHER_TEXTS, texts, strict=True):
            if text:
                changes[name] = mask_text(text, personal) if name in _PROSE else mask_field(name, text, personal)
    if trace.extra:
        changes["extra"] = mask_field("", trace.extra, personal)
    return msgspec.structs.replace(trace, **changes) if changes else trace


def mask_text(text: str, personal: bool = False) -> str:
    """The text with [key] in place of keys and passwords.

    `personal` adds [email] and [phone], and [key] for what only might be a secret, such as any long random string.
    """
    text = mask_secrets(text)
    if not personal:
        return text
    return "".join(_mask_phones(_mask_doubtful(_mask_emails(piece))) for piece in _pieces(text))


def _pieces(text: str) -> Iterator[str]:
    """Cut a text up, since a pattern that ran over all of a large one would pause a proxy's streams."""
    start = 0
    while start < len(text):
        end = start + _PIECE_CHARS
        if found := _BREAK.search(text, end, end + _PIECE_CHARS):
            end = found.end()
        else:
            end += _PIECE_CHARS
        yield text[start:end]
        start = end


def _mask_doubtful(text: str) -> str:
    text = _AFTER_PASSWORD.sub(rf"\1{MASK}", text)
    return _LONG_RUN.sub(lambda match: MASK if is_random_looking(match[0]) else match[0], text)


def _mask_emails(text: str) -> str:
    return _EMAIL.sub("[email]", text) if "@" in text else text


def _mask_phones(text: str) -> str:
    return _PHONE.sub(lambda match: match[0] if _NOT_PHONE.match(match[0]) else "[phone]", text)


def _mask_label(label: str, personal: bool) -> str:
    """A label tells rows apart, so one that must be hidden becomes a hash and not a mask."""
    if mask_secrets(label) == label and not (personal and _mask_emails(label) != label):
        return label
    return hashlib.blake2b(label.encode("utf-8", "replace"), digest_size=8).hexdigest()


def mask_field(name: str, value: Any, personal: bool) -> Any:
    """Mask one of the user's own fields. Long random strings stay, since here they are ids."""
    if isinstance(value, dict):
        return {key: mask_field(str(key), item, personal) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [mask_field(name, item, personal) for item in value]
    if type(value) not in (str, int):
        return value
    if name in _LABELS and isinstance(value, str):
        return _mask_label(value, personal)
    if _SECRET_NAME.search(name) and mask_secrets(f'{name}="{value}"').endswith(f'="{MASK}"'):
        return MASK
    if isinstance(value, int):
        return value
    value = mask_secrets(value)
    return _mask_phones(_mask_emails(value)) if personal else value
