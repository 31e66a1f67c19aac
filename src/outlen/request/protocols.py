"""The routes on which LLM servers generate text, and what a request to each one says."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from outlen.request.messages import content_text, conversation_fields, role_of, token_cap, wants_thinking


@dataclass(frozen=True)
class Protocol:
    path: str
    dialect: Literal["ollama", "openai", "responses", "anthropic", "llama"]  # the shape of its replies
    prompt_field: Literal["messages", "prompt", "input", "input_prefix"]
    recorded: bool = True


OLLAMA_CHAT = Protocol("/api/chat", "ollama", "messages")
OLLAMA_GENERATE = Protocol("/api/generate", "ollama", "prompt")
OPENAI_CHAT = Protocol("/v1/chat/completions", "openai", "messages")
OPENAI_COMPLETIONS = Protocol("/v1/completions", "openai", "prompt")
RESPONSES = Protocol("/v1/responses", "responses", "input")
MESSAGES = Protocol("/v1/messages", "anthropic", "messages")
LLAMA_COMPLETION = Protocol("/completion", "llama", "prompt")
# It takes a slot like the others, but a gap in a file is no prompt to learn from.
LLAMA_INFILL = Protocol("/infill", "llama", "input_prefix", recorded=False)

PROTOCOLS = (OLLAMA_CHAT, OLLAMA_GENERATE, OPENAI_CHAT, OPENAI_COMPLETIONS, RESPONSES, MESSAGES, LLAMA_COMPLETION)
_BY_PATH = {protocol.path: protocol for protocol in PROTOCOLS} | {
    # llama-server's own
    "/chat/completions": OPENAI_CHAT,
    "/completions": LLAMA_COMPLETION,
    "/responses": RESPONSES,
    LLAMA_INFILL.path: LLAMA_INFILL,
}


def protocol_for(path: str) -> Protocol | None:
    """The protocol of a POST to this path, or None for a route that generates nothing."""
    return _BY_PATH.get(path.partition("?")[0].rstrip("/"))


def is_streamed(protocol: Protocol, request: Mapping[str, Any]) -> bool:
    """Ollama's own routes stream unless told not to, and the others only when told to."""
    stream = request.get("stream")
    return protocol.dialect == "ollama" if stream is None else stream is True


def request_messages(protocol: Protocol, request: Mapping[str, Any]) -> list[dict[str, str]]:
    """Any protocol's request as text-only chat messages, with the system prompt first."""
    if protocol is LLAMA_INFILL:
        around = content_text(request.get("input_extra")) + content_text(request.get("input_suffix"))
        before = content_text(request.get("input_prefix")) + content_text(request.get("prompt"))
        return [{"role": "system", "content": around}, {"role": "user", "content": before}]
    system = content_text(request.get("instructions" if protocol is RESPONSES else "system"))
    messages = [{"role": "system", "content": system}] if system else []
    given = request.get(protocol.prompt_field)
    if protocol.prompt_field == "prompt" or isinstance(given, str):
        text = content_text(given)
        return [*messages, {"role": "user", "content": text}] if text else messages
    for item in given if isinstance(given, list) else ():
        if isinstance(item, Mapping) and (role := role_of(item.get("role"))):
            text = content_text(item.get("content"))
            # Anthropic's tool results come as user messages, but nobody typed them.
            if not text and (results := _tool_results(item.get("content"))):
                role, text = "tool", "\n".join(results)
            messages.append({"role": role, "content": text})
    return messages


def request_fields(protocol: Protocol, request: Mapping[str, Any]) -> dict[str, Any]:
    """The `Trace` fields that the request alone determines."""
    model, tools = request.get("model"), request.get("tools")
    return {
        **conversation_fields(request_messages(protocol, request)),
        "model": model if isinstance(model, str) and model else None,
        "max_tokens": token_cap(request),
        "thinking": wants_thinking(request),
        "tools": len(tools) if isinstance(tools, list) and tools else None,
    }


def _tool_results(content: Any) -> list[str]:
    parts = content if isinstance(content, list) else ()
    return [content_text(p.get("content")) for p in parts if isinstance(p, Mapping) and p.get("type") == "tool_result"]
