"""Reading the text out of chat messages."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

ROLES = ("user", "assistant", "system", "developer", "tool", "function")
_SYNONYMS = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "ai", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "ipython", "function_response", "tool_response"), "tool"),
}
_WORD = re.compile(r"\w(?:.*\w)?")


def role_of(spelled: Any) -> str:
    """One of `ROLES`, whatever its case, width or the punctuation around it. An unknown role comes back tidied."""
    if spelled in ROLES:
        return str(spelled)
    word = _WORD.search(unicodedata.normalize("NFKC", spelled[:100]).casefold()) if isinstance(spelled, str) else None
    return _SYNONYMS.get(word[0], word[0]) if word else ""


def content_text(content: Any) -> str:
    """The text of a message's content, a string or a list of parts. Images and other parts are left out."""
    if isinstance(content, str):
        return content
    if isinstance(content, list | tuple):
        texts = (part.get("text") if isinstance(part, Mapping) else part for part in content)
        return "\n".join(text for text in texts if isinstance(text, str))
    return ""


def last_user_text(messages: Sequence[Any]) -> str:
    """The prompt of a conversation: its last user message, or "" when it has none."""
    for message in reversed(messages):
        if isinstance(message, Mapping) and role_of(message.get("role")) == "user":
            return content_text(message.get("content"))
    return ""


def conversation_fields(messages: Sequence[Any]) -> dict[str, Any]:
    """The `Trace` fields that a request's messages determine."""
    turns = [(role_of(m.get("role")), content_text(m.get("content"))) for m in messages if isinstance(m, Mapping)]
    answers = [text for role, text in turns if role == "assistant"]
    return {
        "prompt": last_user_text(messages),
        "system": "\n".join(text for role, text in turns if role in ("system", "developer")) or None,
        "context_chars": sum(len(text) for _, text in turns),
        "turn": max(1, sum(role == "user" for role, _ in turns)),
        "previous_answer_chars": len(answers[-1]) if answers else None,
    }


def token_cap(request: Mapping[str, Any]) -> int | None:
    """The request's limit on generated tokens, under any protocol's name for it."""
    options = request.get("options")
    caps = [options.get("num_predict")] if isinstance(options, Mapping) else []
    caps += [request.get(name) for name in ("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict")]
    return next((cap for cap in caps if type(cap) is int and 0 < cap < 2**31), None)


def wants_thinking(request: Mapping[str, Any]) -> bool | None:
    """Whether the request turns thinking on or off, or None when it leaves that to the LLM."""

    def nested(outer: str, inner: str) -> Any:
        value = request.get(outer)
        return value.get(inner) if isinstance(value, Mapping) else None

    for switch in (
        request.get("think"),
        request.get("reasoning_effort"),
        nested("reasoning", "effort"),
        nested("thinking", "type"),
        nested("chat_template_kwargs", "enable_thinking"),
    ):
        if switch is not None:
            return switch not in (False, "none", "disabled")
    return None
