"""The trace record: one request and the length of its answer."""

import functools
import hashlib
import operator
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

import msgspec

from outlen.common.classes import THRESHOLDS
from outlen.errors import UsageError
from outlen.protocols.requests.shape import Count, Shape

FORMAT_VERSION = 1
"""Of a row that stands alone. See `repeats` for version 2."""

CLOCK_SKEW_S = 300
"""How far ahead of this machine's clock a trace's time is still believed."""

NOT_STORED = "[not stored]"
"""The prompt of a recorded request whose text was withheld."""

THINKING_ASKED: dict[bool | None, str] = {True: "on", False: "off", None: "default"}
"""A request's `thinking`, as `Trace.thinking_asked` spells it."""

Millis = Annotated[float, msgspec.Meta(ge=0, le=1e12)]

_CUT_OFF = frozenset({"length", "limit", "max_tokens", "max_output_tokens"})


class Trace(Shape, frozen=True, kw_only=True, gc=False, omit_defaults=True):
    """Only `prompt` and `output_tokens` are needed to train. docs/traces.md describes every field."""

    id: str | None = None
    time: str | None = None  # arrival, ISO 8601 in UTC
    origin: str | None = None  # replay, live or import
    domain: str | None = None
    source: str | None = None  # the data set, in a mixture
    group: str | None = None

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

    # `model` is the LLM that answered, and `thinking` is true if it was seen to think. These two were known on arrival.
    model_asked: str | None = None  # only where it is another LLM; "" if the request named none
    thinking_asked: Literal["on", "off", "default"] | None = None  # noted whenever `thinking` is true

    # Notes, which only outlen's own collectors make. See `NOTE_FIELDS`.
    cached_tokens: Count | None = None  # of `prompt_tokens`
    predicted_tokens: float | None = None
    predicted_label: str | None = None
    predicted_by: str | None = None  # the model's version
    expected_s: float | None = None  # the time on the backend that the queue expected
    client: str | None = None
    client_name: str | None = None  # the name that `serve --config` gives it
    served_as: str | None = None  # person, background or job
    follows: str | None = None  # the id of the trace whose answer this request waited for
    priority: str | None = None
    held_ms: float | None = None  # the part of `queue_ms` that was spent in outlen
    replica: Count | None = None
    slots: Count | None = None
    shadow: bool | None = None
    replay_key: str | None = None  # the hash by which a replay resumes
    clipped: bool | None = None  # only the two ends of a text are there

    extra: dict[str, Any] | None = None  # unknown fields, written back at the top level

    @property
    def llm(self) -> str | None:
        return self.model if self.model_asked is None else self.model_asked or None

    @property
    def wants_thinking(self) -> bool | None:
        if self.thinking_asked is None:
            # The first release's collectors did not note whether thinking was asked for or just seen.
            return None if self.thinking and self.origin in ("live", "replay") else self.thinking
        return None if self.thinking_asked == "default" else self.thinking_asked == "on"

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
    def class_unknown(self) -> bool:
        """Whether it was cut off too early to tell if the answer is short, medium or long."""
        return self.censored and (self.output_tokens or 0) < THRESHOLDS[-1]

    @property
    def timestamp(self) -> float | None:
        """The arrival time in seconds since the epoch, if it is known. A time in the future is not."""
        return timestamp_of(self.time)


def timestamp_of(text: Any) -> float | None:
    """Seconds since the epoch for a trace's `time`. None if it is not ISO 8601, or is in the future."""
    try:
        moment = datetime.fromisoformat(text)
    except (TypeError, ValueError):
        return None
    seconds = (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    return seconds if seconds <= time.time() + CLOCK_SKEW_S else None


_LEADING = ("id", "time", "origin", "domain", "model", "source", "group", "kind", "prompt", "output_tokens")
FIRST_FIELDS = (
    *_LEADING,
    *("samples", "count_source", "prompt_tokens", "status", "finish_reason", "error"),
    *("latency_ms", "ttft_ms", "queue_ms", "load_ms", "prefill_ms", "generation_ms"),
    *("system", "context_chars", "turn", "previous_answer_chars", "max_tokens", "thinking", "tools"),
)
"""Those of the first release. In its files, any other name is the user's own, and may hold anything."""
NOTE_FIELDS = (
    *("cached_tokens", "predicted_tokens", "predicted_label", "predicted_by", "expected_s", "client", "priority"),
    *("held_ms", "replica", "slots", "shadow", "replay_key", "clipped", "client_name", "served_as", "follows"),
)
"""A log's column with one of these names is read like any other of the user's own, and fills the field if it fits."""
_TYPES = {field.name: field.type for field in msgspec.structs.fields(Trace) if field.name != "extra"}
LATER_FIELDS = tuple(name for name in _TYPES if name not in (*FIRST_FIELDS, *NOTE_FIELDS))
LOG_FIELDS = (*FIRST_FIELDS, *LATER_FIELDS)
"""The fields that are looked for in other people's logs."""
FIELDS = (*LOG_FIELDS, *NOTE_FIELDS)
_FIELDS = frozenset(FIELDS)
_STORED_NAMES = _FIELDS | {"format_version"}
_NO_NOTES = (None,) * len(NOTE_FIELDS)
_notes = operator.attrgetter(*NOTE_FIELDS)


def fields_of_type(kind: object) -> tuple[str, ...]:
    """The names of the fields that are declared so, such as `Count | None`."""
    return tuple(name for name, declared in _TYPES.items() if declared == kind)


def to_dict(trace: Trace) -> dict[str, Any]:
    """The JSON object of a trace, without the fields that are unknown."""
    known = msgspec.to_builtins(msgspec.structs.replace(trace, extra=None) if trace.extra else trace)
    known["status"] = trace.status
    row: dict[str, Any] = _ordered(tuple(known)) | known
    return row | trace.extra if trace.extra else row


@functools.lru_cache(1024)
def _ordered(names: tuple[str, ...]) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION} | {name: None for name in FIELDS if name in names}


def from_dict(row: Mapping[str, Any]) -> Trace:
    """The inverse of `to_dict`. Raises `msgspec.ValidationError`, which names the field."""
    extra = {name: value for name, value in row.items() if name not in _STORED_NAMES}
    try:
        return msgspec.convert({**row, "extra": extra or None}, Trace)
    except msgspec.ValidationError:  # a null, or a field of the user's own under a name that outlen took later
        fields = {name: value for name, value in row.items() if name in _FIELDS and value is not None}
        doubtful = {name: fields.pop(name) for name in (*LATER_FIELDS, *NOTE_FIELDS) if name in fields}
        fields |= take_fields(doubtful, _FIELDS)
        return msgspec.convert(fields | {"extra": extra | doubtful or None}, Trace)


def take_fields(extra: dict[str, Any], names: frozenset[str]) -> dict[str, Any]:
    """Remove from `extra`, and return, the named fields whose values fit their types. The rest are the user's own."""
    fields = {}
    for name in names.intersection(extra):
        with suppress(msgspec.ValidationError):
            fields[name] = msgspec.convert(extra[name], _TYPES[name], strict=False)
            del extra[name]
    return fields


def notes_and_extra(trace: Trace) -> dict[str, Any]:
    """Every field that may have been a column of the user's own, by name."""
    notes = _notes(trace)
    if notes == _NO_NOTES:
        return trace.extra or {}
    filled = {name: value for name, value in zip(NOTE_FIELDS, notes, strict=True) if value is not None}
    return filled | (trace.extra or {})


def field_value(trace: Trace, name: str) -> Any:
    """The value of any field, the user's own included, or None."""
    if trace.extra and name in trace.extra:
        return trace.extra[name]
    return getattr(trace, name) if name in _FIELDS else None


def parse_where(where: Sequence[str]) -> dict[str, set[str]]:
    """The values that `--where FIELD=VALUE` allows for each field. A trace must have one of them in every field."""
    conditions: dict[str, set[str]] = {}
    for condition in where:
        name, equals, value = condition.partition("=")
        if not (equals and name.strip()):
            raise UsageError(f"--where {condition!r} is not FIELD=VALUE. For example: --where model=llama3.2")
        conditions.setdefault(name.strip(), set()).add(value.strip())
    return conditions


def spell(value: Any) -> str:
    """A field's value as `--where` takes it."""
    if value is None:
        return ""
    return str(value).lower() if isinstance(value, bool) else str(value)


def prompt_key(prompt: str) -> int:
    """A 64-bit hash that ignores case and spacing. Stored with models, so it must never change."""
    plain = "".join(prompt.casefold().split()).encode("utf-8", "replace")
    return int.from_bytes(hashlib.blake2b(plain, digest_size=8).digest(), "big")
