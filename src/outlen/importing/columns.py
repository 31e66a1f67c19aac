"""Which of a file's names stands for which field."""

import functools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from outlen.common.display import shorten
from outlen.protocols.requests.tables import TABLES
from outlen.traces.record import LOG_FIELDS

# Best first. `tokens` and `length` are missing on purpose: they could be the prompt's or the total.
_ALIASES = {
    "prompt": """prompt_text user_prompt user_message user_input instruction question query input input_text text
        prompts""",
    "output_tokens": """completion_tokens eval_count actual_output_tokens generated_tokens tokens_predicted
        response_tokens answer_tokens output_token_count completion_token_count num_output_tokens n_output_tokens
        num_generated_tokens tokens_out out_tokens tokens_generated predicted_n candidates_token_count
        usage.completion_tokens usage.output_tokens gen_ai.usage.output_tokens gen_ai.usage.completion_tokens""",
    "prompt_tokens": """input_tokens prompt_eval_count context_tokens tokens_evaluated tokens_in usage.prompt_tokens
        input_token_count prompt_token_count""",
    "id": "request_id",
    "time": "timestamp start_time created_at created datetime date request_created_at request_time started_at",
    "model": "model_name llm provided_model_name model_id",
    "group": "conversation_id chat_id session_id thread_id",
    "status": "status_code response_status http_status http_status_code response_status_code response_code success",
    "error": "error_str error_message",
    "finish_reason": "done_reason stop_reason finish_reasons",
    "latency_ms": "duration_ms response_time_ms elapsed_ms delay_ms",
    "ttft_ms": "time_to_first_token_ms",
    "system": "system_prompt system_message",
    "max_tokens": "max_completion_tokens max_output_tokens max_new_tokens num_predict n_predict",
    "thinking": "think",
    "tools": "functions",
    # These are not fields of a trace, but fields are worked out from them.
    "answer": """response completion output generated_text reply response_text output_text assistant_response
        response_body response_json raw_response model_response llm_response answer_text responses outputs""",
    "messages": "conversations conversation contents",
    "request": "request_body proxy_server_request body request_json",
    "usage": "usage_metadata token_usage usage_details",
    "total_tokens": "total_token_count",
    "reasoning_tokens": "thinking_tokens thoughts_token_count",
    "route": "request_path path endpoint request_url url",
    "latency_s": "latency_seconds duration_s duration_seconds",
    "cancelled": "canceled is_cancelled is_canceled aborted interrupted",
    "timed_out": "is_timeout",
    "format_version": "",
}
NAMES = tuple(dict.fromkeys((*LOG_FIELDS, *_ALIASES)))
PROMPT_HOLDERS = ("prompt", "messages", "request")
LENGTH_HOLDERS = ("output_tokens", "answer", "usage", "total_tokens")

SPEAKERS = ("role", "from", "speaker", "author", "sender")
SETTINGS = ("params", "parameters", "model_params", "model_kwargs", "generation_params", "settings")
USER_FLAGS = ("isuser", "ishuman", "iscreatedbyuser")
NO_COLUMN = "-"
"""As in `--column status=-`, which says that no column holds the field."""

_SIDE = "(?:output|completion|response|answer|reply|generated|generation|gen|out)"
_COUNT = re.compile(
    rf"(?:usage|llm|total|actual|n|num|numberof)*(?:{_SIDE}(?:num)?tokens?|tokens?(?:count)?{_SIDE})(?:count|used|len|length)?"
)
_NESTING = frozenset({"messages", "request", "usage", "tools"})
_ALSO_KEPT = ("reasoning_tokens", "route", "cancelled", "timed_out")  # no trace has these, so they stay as they are
_USERS_TEXT = re.compile(r"prompt|question|instruction|query|input|user|request|messages|conversation|contents")

OPTIONS = {path.partition(".")[0] for paths in TABLES["fields"].values() for path in paths}.difference(
    _ALIASES["max_tokens"].split(), LOG_FIELDS, ("n", "format", "output_format", "text", "grammar")
)
"""The names of a request's options that mean the same as a plain table's columns, and are no field's."""

# A row with one of these may be a span, a chat, a reply or the like, which have readers of their own.
_SHAPED = OPTIONS | {
    *SETTINGS,
    *("input", "suffix", "choices", "candidates", "eval_count", "call_type", "run_type", "custom_id", "chat"),
    *("history", "mapping", "observations", "requests", "benchmarks", "attributes", "spans", "data"),
    *("resourceSpans", "scopeSpans", "context.span_id", "span_id", "spanId", "spanID"),
}
_PUNCTUATION = re.compile(r"[\W_]+")
_INDEX = re.compile(r"|unnamed\d+|index|indexlevel\d+|level0|row|rownumber|no")


def plain(name: str) -> str:
    """A name without its case, spacing and punctuation: `Output Tokens` is `output_tokens`."""
    return _PUNCTUATION.sub("", name[:200]).casefold()


_MEANINGS = {
    plain(alias): (field, rank, alias)
    for field in NAMES
    for rank, alias in enumerate((field, *_ALIASES.get(field, "").split()))
}


@dataclass(frozen=True)
class ColumnMap:
    """How to read rows that have a certain set of names."""

    fields: dict[str, str]  # field -> name
    nested: tuple[str, ...]  # those of the names that lead into a column, such as stats.tokens
    extras: tuple[str, ...]
    missing: tuple[str, ...]  # names that the user gave and the row lacks
    chosen: Mapping[str, str]  # what the user named
    count_source: str | None
    speaker: str | None  # the column that says who wrote the row, if the row may be one message
    is_flat: bool  # whether the names alone show a plain table, as most are
    has_prompt: bool
    has_length: bool


def map_columns(names: Iterable[str], chosen: Mapping[str, str]) -> ColumnMap:
    """Give each field its column: the one that the user chose, or else the one with the best known name."""
    return _map_columns(tuple(names), tuple(chosen.items()) if chosen else ())


@functools.lru_cache(256)
def _map_columns(names: tuple[str, ...], choices: tuple[tuple[str, str], ...]) -> ColumnMap:
    spelled, chosen = {name: plain(str(name)) for name in names}, dict(choices)
    fields, missing = {}, []
    for field, wanted in choices:
        if wanted == NO_COLUMN:
            continue
        alike = [name for name, key in spelled.items() if key == plain(wanted)]
        if alike or wanted.split(".")[0] in spelled:
            fields[field] = alike[0] if alike and wanted not in alike else wanted
        else:
            missing.append(wanted)
    nested = tuple(name for name in fields.values() if name not in spelled)
    taken = {*fields.values(), *(name.split(".")[0] for name in nested)}
    meanings = [(*_MEANINGS[key], name) for name, key in spelled.items() if key in _MEANINGS and name not in taken]
    count_source = chosen.get("output_tokens")
    for field, rank, alias, name in sorted(meanings, key=lambda meaning: (meaning[1], meaning[2] != meaning[3])):
        if field not in fields and field not in chosen:
            fields[field] = name
            if field not in _ALSO_KEPT:
                taken.add(name)
            if field == "output_tokens" and rank:
                count_source = alias
    # Any other name that says "tokens" and "of the answer". Between two such, only the user can choose.
    counts = [name for name, key in spelled.items() if name not in taken and _COUNT.fullmatch(key)]
    if len(counts) == 1 and "output_tokens" not in (*fields, *chosen) and "usage" not in fields:
        fields["output_tokens"] = count_source = counts[0]
        taken.add(counts[0])
    # A column that lost to a better one must not come back as an extra under a field's own name.
    extras = (name for name, key in spelled.items() if name not in taken and not _INDEX.fullmatch(key))
    kept = tuple(name for name in extras if name not in NAMES or name in _ALSO_KEPT)
    speaker = next((name for name, key in spelled.items() if key in SPEAKERS + USER_FLAGS), None)
    # A column named `prompt` holds one whatever the row's role. One named `text` is anybody's.
    holders = [fields[field] for field in PROMPT_HOLDERS if field in fields]
    if any(_USERS_TEXT.search(spelled.get(name, "")) for name in holders):
        speaker = None
    is_shaped = nested or missing or speaker or _NESTING & fields.keys() or _SHAPED & spelled.keys()
    is_flat, has_length = "prompt" in fields and not is_shaped, not fields.keys().isdisjoint(LENGTH_HOLDERS)
    return ColumnMap(
        fields, nested, kept, tuple(missing), chosen, count_source, speaker, is_flat, bool(holders), has_length
    )


def listed(names: Iterable[str]) -> str:
    """The first few names, for a message."""
    shown = [shorten(name, 80) for name in names if name]
    return ", ".join(shown[:12]) + (", ..." if len(shown) > 12 else "")
