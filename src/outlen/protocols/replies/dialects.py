"""What each kind of server says in one JSON object of its reply. Any field may be missing or of the wrong type."""

from collections.abc import Callable
from typing import Any

from outlen.protocols.replies.state import CLIENT_CALLS, ReplyState, short_text
from outlen.protocols.values import JsonObject, as_count, as_dict, as_str, dicts, first


def read_event(dialect: str, state: ReplyState, event: JsonObject) -> None:
    """Add what one JSON object of a reply says to `state`. Of several errors, the first is kept."""
    error = event.get("error")
    if not error and "error" in (event.get("type"), event.get("object")):
        error = event
    if error:
        state.error = state.error or _error_text(error)
    else:
        state.set_names(event.get("model"), event.get("id"))
        _READERS[dialect](state, event)


def _ollama(state: ReplyState, event: JsonObject) -> None:
    message = as_dict(event.get("message")) or event
    state.add_output(
        message.get("content") or event.get("response"), message.get("thinking"), message.get("tool_calls")
    )
    if event.get("done") is not True:
        return
    state.closed = True
    state.set_finish_reason(event.get("done_reason"))
    state.set_count(event.get("eval_count"), "eval_count")
    state.set_prompt_tokens(event.get("prompt_eval_count"), event.get("prompt_eval_cached_count"))
    set_durations(state, event)


def set_durations(state: ReplyState, event: JsonObject) -> None:
    """Keep Ollama's timings."""
    for name, key in (("load", "load"), ("prefill", "prompt_eval"), ("generation", "eval"), ("total", "total")):
        state.set_timing(name, event.get(f"{key}_duration"), per_ms=1e6)


def _openai(state: ReplyState, event: JsonObject) -> None:
    for number, choice in enumerate(dicts(event.get("choices"))):
        if number or as_count(choice.get("index")):
            state.several = True
            continue
        state.add_message(as_dict(choice.get("delta") or choice.get("message")) or choice)
        state.set_finish_reason(choice.get("finish_reason"))
    _llama_timings(state, event)
    state.set_usage(event.get("usage"))


def _llama(state: ReplyState, event: JsonObject) -> None:
    if "choices" in event:  # on other servers, /completions is OpenAI's route
        _openai(state, event)
        return
    state.add_output(event.get("content"))
    _llama_timings(state, event)
    state.set_count(event.get("tokens_predicted"), "tokens_predicted")
    state.set_prompt_tokens(event.get("tokens_evaluated"))
    if event.get("stop") is True:
        state.closed = True
        state.set_finish_reason("length" if event.get("stop_type") == "limit" or event.get("stopped_limit") else "stop")


def _llama_timings(state: ReplyState, event: JsonObject) -> None:
    if timings := as_dict(event.get("timings")):
        cached = as_count(timings.get("cache_n"))
        state.set_count(timings.get("predicted_n"), "timings.predicted_n")
        state.set_prompt_tokens((as_count(timings.get("prompt_n")) or 0) + (cached or 0), cached)
        state.set_timing("prefill", timings.get("prompt_ms"))
        state.set_timing("generation", timings.get("predicted_ms"))


def _responses(state: ReplyState, event: JsonObject) -> None:
    kind = as_str(event.get("type"))
    if kind.endswith(".delta"):
        if "output_text" in kind or "refusal" in kind:
            state.add_output(text=event.get("delta"))
        elif "reasoning" in kind:
            state.add_output(reasoning=event.get("delta"))
        else:
            state.add_output(tool=as_str(event.get("delta")))
        return
    response = as_dict(event.get("response")) or event
    state.set_names(response.get("model"), response.get("id"))
    items = dicts(response.get("output")) or dicts([event.get("item")])
    state.called_tool |= any(item.get("type") in CLIENT_CALLS for item in items)
    status = response.get("status")
    if status == "failed" or response.get("error"):
        state.error = _error_text(response.get("error") or "the response failed")
    if status not in ("completed", "incomplete"):
        return
    state.closed = True
    if not state.outputs:  # a stream's last event repeats what its deltas said
        for item in items:
            state.add_message(item)
    if status == "incomplete":
        state.set_finish_reason(as_dict(response.get("incomplete_details")).get("reason") or "length")
    else:
        state.set_finish_reason("stop")
    state.set_usage(response.get("usage"))


def _anthropic(state: ReplyState, event: JsonObject) -> None:
    message, delta = as_dict(event.get("message")) or event, as_dict(event.get("delta"))
    state.set_names(message.get("model"), message.get("id"))
    state.add_message(delta or as_dict(event.get("content_block")) or message)
    state.set_finish_reason(delta.get("stop_reason") or message.get("stop_reason"))
    state.closed |= event.get("type") == "message_stop"
    usage = as_dict(message.get("usage"))
    if event.get("type") == "message_start":  # its count is a placeholder
        usage = usage | {"output_tokens": None}
    state.set_usage(usage)


def _gemini(state: ReplyState, event: JsonObject) -> None:
    """Google's client libraries spell the same names with underscores."""
    state.set_names(first(event, "modelVersion", "model_version"), first(event, "responseId", "response_id"))
    for number, candidate in enumerate(dicts(event.get("candidates"))):
        if number or as_count(candidate.get("index")):
            state.several = True
            continue
        state.add_message(as_dict(candidate.get("content")))
        state.set_finish_reason(first(candidate, "finishReason", "finish_reason"))
    if blocked := short_text(as_dict(event.get("promptFeedback")).get("blockReason")):
        state.error = f"the server blocked the prompt ({blocked})"
    state.set_usage(first(event, "usageMetadata", "usage_metadata"), "usageMetadata.")


def _sglang(state: ReplyState, event: JsonObject) -> None:
    """Each event holds the whole text so far."""
    info = as_dict(event.get("meta_info"))
    state.add_output(as_str(event.get("text"))[state.text_chars :])
    state.set_count(info.get("completion_tokens"), "meta_info.completion_tokens")
    state.set_prompt_tokens(info.get("prompt_tokens"), info.get("cached_tokens"))
    state.set_finish_reason(as_dict(info.get("finish_reason")).get("type"))


def _lmstudio(state: ReplyState, event: JsonObject) -> None:
    result = as_dict(event.get("result")) or event
    if "output" in result:
        if not state.outputs:  # a stream's last event repeats what its deltas said
            for part in dicts(result["output"]):
                _lmstudio_text(state, part)
        stats = as_dict(result.get("stats"))
        state.closed = True
        state.set_names(result.get("model_instance_id"), result.get("response_id"))
        state.set_count(stats.get("total_output_tokens"), "stats.total_output_tokens")
        state.set_prompt_tokens(stats.get("input_tokens"))
    elif event.get("type") in ("message.delta", "reasoning.delta"):
        _lmstudio_text(state, event)


def _lmstudio_text(state: ReplyState, part: JsonObject) -> None:
    if as_str(part.get("type")).startswith("reasoning"):
        state.add_output(reasoning=part.get("content"))
    else:
        state.add_output(text=part.get("content"))


_READERS: dict[str, Callable[[ReplyState, JsonObject], None]] = {
    "ollama": _ollama,
    "openai": _openai,
    "llama": _llama,
    "responses": _responses,
    "anthropic": _anthropic,
    "gemini": _gemini,
    "sglang": _sglang,
    "lmstudio": _lmstudio,
}


def _error_text(error: Any) -> str:
    return short_text(error.get("message") if isinstance(error, dict) else error) or "the server reported an error"
