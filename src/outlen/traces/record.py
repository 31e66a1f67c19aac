"""The trace record: one request and the length of its answer."""

import hashlib
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

import msgspec

FORMAT_VERSION = 1

Count = Annotated[int, msgspec.Meta(ge=0, le=2**31 - 1)]
Millis = Annotated[float, msgspec.Meta(ge=0, le=1e12)]

_CUT_OFF = frozenset({"length", "limit", "max_tokens", "max_output_tokens"})


class Trace(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    """Only `prompt` and `output_tokens` are needed to train. docs/traces.md describes every field."""

    id: str | None = None
    time: str | None = None  # arrival, ISO 8601 in UTC
    origin: str | None = None  # replay, live or import
    domain: str | None = None
    model: str | None = None  # the LLM
    source: str | None = None  # the data set, in a mixture
    group: str | None = None
    kind: str | None = None  # chat, or a front end's background call: title, tags, follow_up, ...

    prompt: str  # the last user message
    output_tokens: Count | None = None
    samples: tuple[Count, ...] | None = None  # further lengths for the same prompt and LLM
    count_source: str | None = None  # the backend's field, "tokenizer" or "estimate"
    prompt_tokens: Count | None = None
    status: Literal["ok", "error", "cancelled"] = "ok"
    finish_reason: str | None = None
    error: str | None = None

    latency_ms: Millis | None = None
    ttft_ms: Millis | None = None
    queue_ms: Millis | None = None
    load_ms: Millis | None = None
    prefill_ms: Millis | None = None
    generation_ms: Millis | None = None

    system: str | None = None
    context_chars: Count | None = None
    turn: Count | None = None
    previous_answer_chars: Count | None = None
    max_tokens: Count | None = None
    thinking: bool | None = None
    tools: Count | None = None  # how many were offered

    extra: dict[str, Any] | None = None  # unknown fields, written back at the top level

    @property
    def usable(self) -> bool:
        """Whether it says anything about the answer's length. A failed request never does."""
        if self.status == "error" or self.output_tokens is None:
            return False
        return self.output_tokens > 0 or self.status == "ok"

    @property
    def censored(self) -> bool:
        """Whether `output_tokens` means "at least this many"."""
        return self.status == "cancelled" or self.finish_reason in _CUT_OFF

    @property
    def timestamp(self) -> float | None:
        """The arrival time in seconds since the epoch, if it is known."""
        try:
            moment = datetime.fromisoformat(self.time or "")
        except ValueError:
            return None
        return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


FIELDS = tuple(name for name in Trace.__struct_fields__ if name != "extra")
_KNOWN = frozenset((*FIELDS, "format_version"))


def to_dict(trace: Trace) -> dict[str, Any]:
    """The JSON object of a trace, without the fields that are unknown."""
    known = {name: value for name in FIELDS if (value := getattr(trace, name)) is not None}
    return {"format_version": FORMAT_VERSION, **known, **(trace.extra or {})}


def from_dict(row: Mapping[str, Any]) -> Trace:
    """The inverse of `to_dict`. Raises `msgspec.ValidationError`, which names the field."""
    fields = {name: value for name, value in row.items() if name in FIELDS and value is not None}
    fields["extra"] = {name: value for name, value in row.items() if name not in _KNOWN} or None
    return msgspec.convert(fields, Trace)


def now() -> str:
    """The present moment, as `Trace.time` spells it."""
    return datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def prompt_key(prompt: str) -> int:
    """A 64-bit hash that ignores case and spacing. Stored with models, so it must never change."""
    plain = "".join(prompt.casefold().split()).encode("utf-8", "replace")
    return int.from_bytes(hashlib.blake2b(plain, digest_size=8).digest(), "big")
