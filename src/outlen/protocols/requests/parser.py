"""The one parser, for `predict`, the proxy, replay and `import`. It needs no route: protocols' keys do not clash."""

from collections.abc import Mapping
from typing import Any

from outlen.errors import UsageError
from outlen.protocols.requests.llm_names import never_thinks
from outlen.protocols.requests.messages import as_list, content_text, is_readable, read_messages
from outlen.protocols.requests.options import given_options, read_options
from outlen.protocols.requests.questions import question_in, system_turns_thinking_off, turns_thinking_off
from outlen.protocols.requests.shape import Request, Turn
from outlen.protocols.requests.tables import TABLES

_PROMPT_KEYS = TABLES["messages"]["keys"]


def parse(body: Mapping[str, Any]) -> Request:
    """Read a body in any of OpenAI's forms, or in Anthropic's, Gemini's, Ollama's or llama-server's.

    It never raises: what is malformed is left out, and the backend will say what is wrong with it.
    `is_understood` tells whether that lost the question.
    """
    fields, asked = read_options(given_options(body)), _asked(body)
    system = [fields["system"]] if "system" in fields else []
    # An editor's completion fills a gap in a file. The text before the gap is the question, and the rest is context.
    if "input_prefix" in body:
        fields["kind"], asked = "completion", content_text(body["input_prefix"]) + content_text(asked)
        system = [content_text(body.get("input_extra")) + content_text(body.get("input_suffix"))]
    elif (suffix := body.get("suffix")) and isinstance(suffix, str):
        fields["kind"] = "completion"
        system.append(suffix)
    turns: list[Turn] = []
    if are_messages(asked):
        read_messages(asked, turns, system)
    elif text := content_text(asked):
        turns.append(Turn("user", text))
    fields["system"] = "\n".join(system)
    if (llm := body.get("model")) and isinstance(llm, str):
        fields["llm"] = llm
        if "thinking" not in fields and never_thinks(llm):
            fields["thinking"] = False
    if fields.get("thinking") is False or _has_off_mark(turns, fields["system"]):
        fields |= {"thinking": False, "thinking_effort": None, "thinking_budget": None}
    return Request(tuple(turns), **fields)


def _asked(body: Mapping[str, Any]) -> Any:
    """A body's prompt or messages, or None."""
    for key in _PROMPT_KEYS:
        value = body.get(key)
        if value is None or (key == "prompt" and isinstance(value, dict)):  # the Responses API's stored template
            continue
        if key == "contents" and value and not any(_is_content(item) for item in as_list(value)):
            return [{"parts": value}]  # Gemini's SDKs take bare parts too
        return [value] if _is_content(value) else value
    return None


def _is_content(value: Any) -> bool:
    return isinstance(value, dict) and ("parts" in value or "role" in value)


def _has_off_mark(turns: list[Turn], system: str) -> bool:
    """Whether the system prompt, the last question, or an answer that the client began turns thinking off."""
    if system and system_turns_thinking_off(system):
        return True
    if turns and turns[-1].role == "assistant" and turns_thinking_off(turns[-1].text):
        return True
    for turn in reversed(turns):
        if turn.role == "user":
            if turns_thinking_off(turn.text):
                return True
            if question_in(turn.text) or not turn.text:
                break
    return False


def is_understood(body: Mapping[str, Any], request: Request) -> bool:
    """Whether `request`, parsed from `body`, has its question. An empty one is believed only if the body is so."""
    for turn in reversed(request.turns):
        if turn.role == "user":
            if turn.text:
                return True
            break
    asked = _asked(body)
    if are_messages(asked):
        return all(map(is_readable, asked))
    return isinstance(asked, str) or isinstance(body.get("input_prefix"), str)


def are_messages(value: Any) -> bool:
    """Whether this is a list of messages, rather than a prompt or a list of strings."""
    if not isinstance(value, (list, tuple)):
        return False
    return not value or type(value[0]) is dict or any(isinstance(item, Mapping) for item in value)


def as_request(given: object) -> Request:
    """Read whatever a caller of `predict` may pass: a prompt, a message, a list of messages or a body.

    Raises UsageError for anything else, and for a body in which the question cannot be found.
    """
    if isinstance(given, (dict, Mapping)):  # dict first, as that test is several times faster
        return _understood({"messages": [given]} if "role" in given else given)
    if isinstance(given, Request):
        return given
    if isinstance(given, bytes | bytearray | memoryview):
        given = str(given, "utf-8", "replace")
    if isinstance(given, str):
        return Request((Turn("user", given),), thinking=False if turns_thinking_off(given) else None)
    if are_messages(given):
        return _understood({"messages": given})
    raise UsageError(
        f"predict takes one prompt, a list of chat messages or a request body, and this {type(given).__name__} is "
        "none of those. For several prompts, use predict_many."
    )


def _understood(body: Mapping[str, Any]) -> Request:
    request = parse(body)
    if is_understood(body, request):
        return request
    if _asked(body) is None:
        raise UsageError(
            "This request has no 'messages', 'prompt' or 'input' to predict from, nor Gemini's 'contents'. Add one."
        )
    raise UsageError(
        "The question in this request cannot be read. Give it as text, not as token ids, "
        'or as messages such as {"role": "user", "content": "..."}.'
    )
