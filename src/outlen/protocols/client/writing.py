"""A `Request` as a body again, for Ollama's own API or for OpenAI's chat API."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from outlen.common.jsontext import loads
from outlen.protocols.requests.messages import read_messages
from outlen.protocols.requests.routes import Server
from outlen.protocols.requests.shape import Request, Tool, ToolCall, Turn
from outlen.protocols.values import JsonObject, as_str, dicts, without_none

BUDGET_FIELDS = {"llama.cpp": "thinking_budget_tokens", "vllm": "thinking_token_budget"}
_NEAREST_ON_OLLAMA = {"minimal": "low", "xhigh": "high", "max": "high"}
_ANY_OBJECT = {"type": "object"}


@dataclass(frozen=True)
class Chat:
    """A request, and what an LLM needs of it although no predictor does."""

    request: Request
    media: Mapping[int, list[JsonObject]] = field(default_factory=dict)  # by turn, as OpenAI's parts
    schema: Any = None  # of the answer


def media_of(messages: Iterable[JsonObject]) -> dict[int, list[JsonObject]]:
    """The images, sounds and files in users' messages, by the number of their turn."""
    turns: list[Turn] = []
    media: dict[int, list[JsonObject]] = {}
    for message in messages:
        read_messages([message], turns, [])
        if message.get("role") == "user" and (parts := list(_media_parts(message))):
            media.setdefault(len(turns) - 1, []).extend(parts)
    return media


def _media_parts(message: JsonObject) -> Iterator[JsonObject]:
    def image(url: object) -> JsonObject:
        return {"type": "image_url", "image_url": {"url": url}}

    for part in dicts(message.get("content")):
        kind, source = part.get("type"), part.get("source")
        if kind == "input_image" and part.get("image_url"):
            yield image(part["image_url"])
        elif kind == "image" and isinstance(source, dict):
            yield image(source.get("url") or f"data:{source.get('media_type')};base64,{source.get('data')}")
        elif isinstance(kind, str) and kind != "text" and part.get(kind):  # OpenAI's: image_url, input_audio, file
            yield {"type": kind, kind: part[kind]}
    images = message.get("images")
    for data in images if isinstance(images, list) else ():
        yield image(f"data:image/{'png' if str(data).startswith('iVBOR') else 'jpeg'};base64,{data}")


def for_openai(chat: Chat) -> JsonObject:
    """The messages, tools and answer format of a body for OpenAI's chat API."""
    request, messages = chat.request, _system(chat.request)
    for turn, media, calls in _turns_with_calls(chat):
        if turn.role == "tool":
            messages.append({"role": "tool", "tool_call_id": calls[0][0], "content": turn.text})
            if media:
                messages.append({"role": "user", "content": media})
        elif calls:
            written = [
                {"id": name, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for name, call in calls
            ]
            messages.append({"role": "assistant", "content": turn.text, "tool_calls": written})
        else:
            parts = [{"type": "text", "text": turn.text}, *media]
            messages.append({"role": turn.role, "content": parts if media else turn.text})
    body: JsonObject = {"messages": messages} | _tools(request.tools)
    if request.tools and request.must_call_tool is not None:
        body["tool_choice"] = "required" if request.must_call_tool else "none"
    if request.answer_format == "schema":
        schema = {"name": "answer", "schema": chat.schema or _ANY_OBJECT}
        body["response_format"] = {"type": "json_schema", "json_schema": schema}
    elif request.answer_format:
        body["response_format"] = {"type": "json_object"}
    return body


def for_ollama(chat: Chat) -> JsonObject:
    """The same for Ollama's own API, which has no tool choice, and takes images only as data."""
    request, messages = chat.request, _system(chat.request)
    for turn, media, calls in _turns_with_calls(chat):
        message: JsonObject = {"role": turn.role, "content": turn.text}
        if turn.role == "tool":
            message["tool_name"] = calls[0][1].name
        elif calls:
            message["tool_calls"] = [
                {"function": {"name": call.name, "arguments": _arguments_object(call)}} for _, call in calls
            ]
        if images := list(filter(None, map(_image_data, media))):
            message["images"] = images
        messages.append(message)
    body: JsonObject = {"messages": messages} | _tools(request.tools)
    if request.answer_format == "schema":
        body["format"] = chat.schema or _ANY_OBJECT
    elif request.answer_format:
        body["format"] = "json"
    # Without `truncate`, Ollama silently answers what is left of a prompt that is too long.
    return body | without_none(truncate=False, think=_ollama_effort(request) or request.thinking)


def thinking_settings(request: Request, server: Server, is_openai: bool) -> JsonObject:
    """A request's thinking switch, effort and budget, as a server takes them on OpenAI's chat route."""
    effort = None if request.thinking is None else request.thinking_effort
    if request.thinking is not None and (server == "ollama" or is_openai):
        effort = _ollama_effort(request) if server == "ollama" else effort
        return {"reasoning_effort": effort or "medium" if request.thinking else "none"}
    # Some servers read the effort themselves, and others only hand it to the LLM's template.
    template = without_none(enable_thinking=request.thinking, reasoning_effort=effort)
    settings = without_none(chat_template_kwargs=template or None, reasoning_effort=effort)
    if request.thinking_budget and server in BUDGET_FIELDS:
        settings[BUDGET_FIELDS[server]] = request.thinking_budget
    return settings


def _ollama_effort(request: Request) -> str | None:
    """The nearest of Ollama's three efforts, if the request asks to think with one."""
    effort = request.thinking_effort if request.thinking else None
    return effort and _NEAREST_ON_OLLAMA.get(effort, effort)


def _turns_with_calls(chat: Chat) -> Iterator[tuple[Turn, list[JsonObject], list[tuple[str, ToolCall]]]]:
    """Each turn with its media, and with the calls that it makes or the one that it answers, each under a new id."""
    names = (f"call{number:05}" for number in itertools.count())  # Mistral's template wants nine letters or digits
    unanswered: deque[tuple[str, ToolCall]] = deque()
    for number, turn in enumerate(chat.request.turns):
        if turn.role == "tool":
            calls = [unanswered.popleft() if unanswered else (next(names), ToolCall(""))]
        else:
            calls = [(next(names), call) for call in turn.calls]
            unanswered = deque(calls)
        yield turn, chat.media.get(number, []), calls


def _system(request: Request) -> list[JsonObject]:
    return [{"role": "system", "content": request.system}] if request.system else []


def _tools(tools: tuple[Tool, ...]) -> JsonObject:
    functions = [
        {"name": tool.name, "description": tool.description, "parameters": tool.parameters or _ANY_OBJECT}
        for tool in tools
    ]
    return {"tools": [{"type": "function", "function": function} for function in functions]} if tools else {}


def _arguments_object(call: ToolCall) -> JsonObject:
    with suppress(ValueError):
        if isinstance(arguments := loads(call.arguments), dict):
            return arguments
    return {"input": call.arguments}  # free text, or JSON that the LLM broke


def _image_data(part: JsonObject) -> str:
    image = part.get("image_url")
    url = image.get("url") if isinstance(image, dict) else image
    return as_str(url).partition(";base64,")[2]
