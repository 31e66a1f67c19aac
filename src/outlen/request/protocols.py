"""The routes on which LLM servers generate text."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal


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
