"""What a reply that a log has stored says about its length."""

from typing import Any

from outlen.common.jsontext import dumps
from outlen.request.messages import content_text
from outlen.traces.formats import Exchange, as_dict, dicts, first, known

_COUNTS = ("completion_tokens", "output_tokens", "eval_count", "tokens_predicted", "candidates_token_count")
_DURATIONS = {
    "latency_ms": "total_duration",
    "load_ms": "load_duration",
    "prefill_ms": "prompt_eval_duration",
    "generation_ms": "eval_duration",
}


def answer_text(said: dict[str, Any]) -> str:
    """All that the LLM generated for a message: its thinking, its text and its tool calls."""
    parts = [content_text(first(said, "reasoning_content", "reasoning", "thinking")), content_text(said.get("content"))]
    for call in dicts(said.get("tool_calls")) + dicts([said.get("function_call")]):
        function = as_dict(call.get("function")) or call
        arguments = first(function, "arguments", "args") or ""
        parts.append(
            f"{function.get('name') or ''} {arguments if isinstance(arguments, str) else dumps(arguments).decode()}"
        )
    return "\n".join(part for part in parts if part)


def usage_fields(reply: dict[str, Any]) -> Exchange:
    usage = reply | as_dict(first(reply, "usage", "usage_metadata"))
    name = next((name for name in _COUNTS if usage.get(name) is not None), None)
    if name is None:
        return {}
    return known(
        output_tokens=usage[name],
        count_source=name,
        prompt_tokens=first(usage, "prompt_tokens", "input_tokens", "prompt_eval_count", "tokens_evaluated"),
        **{field: usage[name] / 1e6 for field, name in _DURATIONS.items() if _is_duration(usage.get(name))},
    )


def _is_duration(nanoseconds: Any) -> bool:
    return type(nanoseconds) is int and 0 <= nanoseconds < 1e18


def is_reply(value: Any) -> bool:
    return isinstance(value, dict) and any(name in value for name in ("choices", "usage", "eval_count"))


def reply_fields(reply: dict[str, Any]) -> Exchange:
    """From a body of OpenAI's, Anthropic's or Ollama's API."""
    choices = dicts(reply.get("choices"))
    choice = choices[0] if choices else reply
    said = as_dict(choice.get("message")) or {"content": first(choice, "text", "response", "content")}
    output = "\n".join(content_text(item.get("content")) for item in dicts(reply.get("output")))
    reason = first(choice, "finish_reason", "done_reason", "stop_reason")
    fields = known(
        id=reply.get("id"),
        time=first(reply, "created", "created_at"),
        model=reply.get("model"),
        answer=answer_text(said) or output or None,
        finish_reason=reason or as_dict(reply.get("incomplete_details")).get("reason"),
        error=reply.get("error") or None,
    )
    # With n > 1, the usage is the sum over all the answers.
    return fields | ({"several": True} if len(choices) > 1 else usage_fields(reply))
