"""The one rule that finds a request's body and a server's reply in a row, and the fields that a reply gives."""

import re
from collections.abc import Callable
from typing import Any

from outlen.importing import values
from outlen.importing.exchange import LoggedExchange, known
from outlen.protocols.replies.state import ReplyState
from outlen.protocols.replies.stored import events_in, generated, is_stream, read_stored
from outlen.protocols.values import as_dict, dicts, first

_REQUEST_NAME = re.compile(r"req|body|payload", re.IGNORECASE)
# A stream in an unknown protocol, the start of a reply that the log cut short, JSON in base64, a client library's
# object as Python prints it, or a gateway's error page.
_UNREADABLE = re.compile(
    r'\s*+(?:event:.*\n)?data:\s*+\{|\s*+\[?\{(?s:.){0,500}?(?:"id":\s*"(?:chatcmpl-|msg_|resp_)|"chat\.completion"'
    r'|"(?:choices|candidates)":\s*\[\s*\{\s*"(?:index|message|content|finish_reason)")'
    r"|eyJ[\w+/=-]{60,}+\s*$|[A-Z]\w+\((?:id|content|model|choices|candidates)="
    r"|\s*+<(?s:.){0,300}?<title>(?:429|5\d\d) "
)
_MAY_BE_REPLY = re.compile(rf'\s*+(?:"?[\[{{]|:|data:|event:)|{_UNREADABLE.pattern}')


def find(
    row: dict[str, Any], is_wanted: Callable[[str, Any], bool], depth: int
) -> tuple[str, Any, dict[str, Any]] | None:
    """The least deeply nested value that is wanted: its column, itself, and what stands beside it on the way there."""
    level: list[tuple[str, dict[str, Any], dict[str, Any]]] = [("", row, {})]
    for _ in range(depth):
        deeper = []
        for column, holder, beside in level:
            for name, cell in holder.items():
                value = values.embedded(cell)
                if isinstance(value, dict | list | str) and is_wanted(str(name), value):
                    return column or name, value, beside
                if isinstance(value, dict):
                    deeper.append((column or name, value, value | beside))
        level = deeper
    return None


def is_request(name: str, value: Any) -> bool:
    """Whether this is a request's body. One with only a text must name its LLM, or be called a request."""
    body = as_dict(value)
    turns = dicts(values.embedded(first(body, "messages", "contents")))
    if any("role" in turn or "parts" in turn for turn in turns):
        return True
    has_text = isinstance(first(body, "contents", "input", "prompt", "input_prefix"), str | list)
    return has_text and ("model" in body or bool(_REQUEST_NAME.search(name)))


def is_reply(_: str, value: Any) -> bool:
    return bool(events_in(value))


def is_plain_answer(value: Any) -> bool:
    """A quick test that a cell is an answer's text, and no server's reply."""
    return type(value) is str and not _MAY_BE_REPLY.match(value)


def reply_fields(answer: Any) -> LoggedExchange:
    """From whatever a log calls the answer: a server's reply, whole or as a stream, a message, its parts or a text."""
    inner = values.embedded(answer)
    if isinstance(inner, dict) and _is_embedding(inner):
        return {"route": "embeddings"}
    if events := events_in(inner):
        state = read_stored(events)
        is_streamed = is_stream(events)
        is_cut = is_streamed and not (state.closed or state.reason)
        return _counts(state) | known(
            id=state.id,
            time=first(events[0], "created", "created_at", "createTime"),
            model=state.model,
            answer=generated(state, "" if is_streamed else "\n") or None,
            finish_reason=state.reason,
            status="cancelled" if is_cut or events[0].get("status") == "cancelled" else None,
            error=state.error,
        )
    # An LLM may itself answer in JSON, so a text is opened only if it is clearly a message.
    if isinstance(answer, dict | list) or any(
        item.get("role") == "assistant" for item in dicts([inner]) + dicts(inner)
    ):
        return known(answer=answer_text(*(inner if isinstance(inner, list) else [inner])) or None)
    if isinstance(inner, str) and _UNREADABLE.match(inner):
        return {
            "no_length": "the stored reply is cut short or in an unknown protocol. Name its count with --tokens-column"
        }
    return {} if answer is None or answer != answer else {"answer": str(answer)}


def _is_embedding(reply: dict[str, Any]) -> bool:
    return any(item.get("embedding") or item.get("embeddings") for item in (reply, *dicts(reply.get("data"))[:1]))


def answer_text(*said: Any) -> str:
    """All that an LLM generated for these messages, or parts of one: its thinking, its text and its tool calls."""
    if len(said) == 1 and as_dict(said[0]).keys() == {"role", "content"} and type(said[0]["content"]) is str:
        return said[0]["content"]  # as most are
    return generated(read_stored([item if isinstance(item, dict) else {"text": item} for item in said], "message"))


def usage_fields(usage: Any) -> LoggedExchange:
    """The counts and durations in an object that is a `usage`, or has one. Empty if it has no count of the answer."""
    usage = as_dict(values.embedded(usage))
    if type(usage.get("output")) in (int, float):
        return _by_sides(usage)
    found = _counts(read_stored([usage], "message"))
    return found if "output_tokens" in found else {}


def _by_sides(usage: dict[str, Any]) -> LoggedExchange:
    """Tracing tools count `input` and `output`, and may take parts such as `output_reasoning_tokens` out of them."""
    counts = {key: value for key, value in usage.items() if type(value) in (int, float) and "cost" not in key.lower()}
    is_whole = counts.get("input", 0) + counts["output"] == counts.get("total")
    asked, said = (
        sum(count for key, count in counts.items() if key == side or (key.startswith(f"{side}_") and not is_whole))
        for side in ("input", "output")
    )
    if not said or str(usage.get("unit") or "tokens").lower() != "tokens":
        return {}
    thought = any(count for key, count in counts.items() if "reasoning" in key)
    return known(output_tokens=said, prompt_tokens=asked or None, count_source="usage.output", thought=thought or None)


def _counts(state: ReplyState) -> LoggedExchange:
    if state.several:  # the counts are of all the choices
        return {"several": True}
    return known(
        output_tokens=state.output_tokens,
        count_source=state.count_source and state.count_source.rpartition(".")[2],
        prompt_tokens=state.prompt_tokens,
        thought=state.thinking or None,
        latency_ms=state.timings.get("total"),
        **{f"{name}_ms": state.timings.get(name) for name in ("load", "prefill", "generation")},
    )
