"""Finding out what kind of server is at an address, which model to ask, and whether it answers."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import aiohttp

from outlen.errors import OutlenError, UsageError
from outlen.protocols.client.sending import Address, describe_failure, json_object, read_some
from outlen.protocols.client.writing import BUDGET_FIELDS, Chat, for_ollama, for_openai, thinking_settings
from outlen.protocols.requests.routes import OLLAMA_CHAT, OPENAI_CHAT, Protocol, Server
from outlen.protocols.values import JsonObject, as_str, dicts, without_none

_PROBE_TIMEOUT_S = 20
_LOADING_WAIT_S = 120
_SERVER_BY_OWNER: dict[str, Server] = {"library": "ollama", "llamacpp": "llama.cpp", "vllm": "vllm", "sglang": "sglang"}
_SERVER_NAMES: dict[Server, str] = {
    "ollama": "Ollama",
    "llama.cpp": "llama-server",
    "vllm": "vLLM",
    "sglang": "SGLang",
    "other": "an OpenAI-compatible server",
}

GetJson = Callable[[str], Awaitable[JsonObject]]
"""Fetches a path from a server. The answer is empty if the server refuses or lacks it."""


async def ollama_version(get: GetJson) -> str | None:
    """The version of a server that has Ollama's own API, or None for any other."""
    told = await get("/api/version")
    if "build_date" in told:  # llama-swap has this route, but not the others
        return None
    return as_str(told.get("version")) or None


def server_of(cards: Sequence[JsonObject]) -> Server:
    """The kind of server that lists these models at /v1/models. Each kind gives its own name as their owner."""
    owner = as_str(cards[0].get("owned_by")) if cards else ""
    return _SERVER_BY_OWNER.get(owner, "other")


@dataclass(frozen=True)
class Backend:
    """A server, the LLM to ask there, and how to word a request for it."""

    address: Address
    server: Server
    version: str | None
    protocol: Protocol
    chat_url: str
    model: str
    listed: tuple[str, ...]  # the models that the server says it has
    cap_field: str = "max_tokens"  # the name that local servers obey
    ask_usage: bool = True
    fallback: "Backend | None" = None  # what to try if this route is missing, for a server that could be either

    @property
    def server_name(self) -> str:
        """The kind of server, as people write it."""
        return _SERVER_NAMES[self.server]

    @property
    def is_listed(self) -> bool:
        return self.model in self.listed or f"{self.model}:latest" in self.listed

    def describe(self) -> str:
        """Such as "llama3.2 on Ollama 0.12.0 at http://localhost:11434"."""
        server = f"{self.server_name} {self.version}" if self.version else self.server_name
        return f"{self.model} on {server} at {self.address.url}"

    def chat_request(self, chat: Chat, seed: int | None = None) -> dict[str, Any]:
        """A streamed request, which leaves sampling to the server's defaults, as most real clients do."""
        body, cap = {"model": self.model, "stream": True}, chat.request.max_tokens
        if self.protocol is OLLAMA_CHAT:
            return body | for_ollama(chat) | {"options": without_none(num_predict=cap, seed=seed)}
        usage = {"include_usage": True} if self.ask_usage else None
        settings = without_none(**{self.cap_field: cap}, seed=seed, stream_options=usage)
        return body | for_openai(chat) | settings | thinking_settings(chat.request, self.server, self.address.is_openai)

    def cautions(self, chats: Sequence[Chat]) -> list[str]:
        """What these requests ask for that this server cannot be told, or may not heed."""
        found = []
        is_known = self.server != "other" or self.address.is_openai
        if not is_known and any(chat.request.thinking is not None for chat in chats):
            found.append("Rows' thinking switch is sent as chat_template_kwargs, which this server may ignore.")
        if self.server not in BUDGET_FIELDS and any(chat.request.thinking_budget for chat in chats):
            found.append("Only llama-server and vLLM take a thinking budget, so rows are sent without theirs.")
        if self.protocol is OLLAMA_CHAT and any(chat.request.must_call_tool is not None for chat in chats):
            found.append("Ollama has no tool_choice, so the LLM decides whether to call a tool.")
        return found

    def model_advice(self) -> str:
        """What to tell a user whose LLM the server does not have."""
        advice = f"Pass --model with one of {_first_few(self.listed)}" if self.listed else "Check --model"
        if self.protocol is OLLAMA_CHAT:
            return f"{advice}, or run: ollama pull {self.model}"
        return f"{advice}."


async def discover(session: aiohttp.ClientSession, address: Address, model: str | None) -> Backend:
    """Find out what is at an address, and choose its only LLM if `model` is None.

    Ollama gets its own API, which reports timings, unless the address ends in /v1.
    Raises OutlenError if nothing usable answers, and UsageError if there are several LLMs to choose from.
    """
    only_v1 = address.url.endswith("/v1")
    version = tags = None
    if not only_v1:
        get = partial(_get_json, session, address)
        version = await ollama_version(get)
        tags = (await get("/api/tags")).get("models")
    has_tags = isinstance(tags, list)
    if version is not None and has_tags:  # llama-server has the tags too
        return _ollama_backend(address, version, dicts(tags), model)

    statuses = []
    for prefix in [""] if only_v1 else ["/v1", ""]:
        status, listing = await _list_models(session, address, prefix)
        if isinstance(listing.get("data"), list):
            cards = dicts(listing["data"])
            backend = _openai_backend(address, prefix, cards, model)
            return replace(backend, version=await _version_of(session, backend))
        statuses.append(status)

    # Gateways and imitations may have little but the route that generates. The warm-up will tell which.
    if not (model or has_tags):
        raise OutlenError(
            refusal(address, statuses[0])
            or f"{address.url} lists no models at Ollama's /api/tags or at /v1/models (HTTP {statuses[0]}). "
            "Check the address, or pass --model if it is an LLM server that lists none."
        )
    if only_v1:
        return _openai_backend(address, "", [], model)
    native = _ollama_backend(address, version, dicts(tags), model)
    compatible = _openai_backend(address, "/v1", [], native.model)
    if version is not None or has_tags:
        return replace(native, fallback=compatible)
    return replace(compatible, fallback=native)


def _ollama_backend(address: Address, version: str | None, tags: list[JsonObject], model: str | None) -> Backend:
    names = _strings(tags, "name") or _strings(tags, "model")
    model = _choose_model(model, names, address.url)
    return Backend(address, "ollama", version, OLLAMA_CHAT, address.url + OLLAMA_CHAT.path, model, names)


def _openai_backend(address: Address, prefix: str, cards: list[JsonObject], model: str | None) -> Backend:
    names = _strings(cards, "id")
    model = _choose_model(model, names, address.url)
    chat_url = f"{address.url}{prefix}/chat/completions"
    cap_field = "max_completion_tokens" if address.is_openai else "max_tokens"
    return Backend(address, server_of(cards), None, OPENAI_CHAT, chat_url, model, names, cap_field)


async def _version_of(session: aiohttp.ClientSession, backend: Backend) -> str | None:
    root = Address(backend.address.url.removesuffix("/v1"))
    version = None
    if backend.server == "llama.cpp":
        version = (await _get_json(session, root, "/props")).get("build_info")
    elif backend.server == "vllm":
        version = (await _get_json(session, root, "/version")).get("version")
    return as_str(version) or None


async def _list_models(session: aiohttp.ClientSession, address: Address, prefix: str) -> tuple[int, JsonObject]:
    """The status and the answer of the route that lists models. It waits for a llama-server that is starting."""
    for _ in range(_LOADING_WAIT_S):
        status, body = await _get(session, address, f"{prefix}/models")
        if status != 503 or b"Loading model" not in body:
            break
        await asyncio.sleep(1)
    return status, json_object(status, body)


async def _get_json(session: aiohttp.ClientSession, address: Address, path: str) -> JsonObject:
    return json_object(*await _get(session, address, path))


async def _get(session: aiohttp.ClientSession, address: Address, path: str) -> tuple[int, bytes]:
    try:
        async with (
            asyncio.timeout(_PROBE_TIMEOUT_S),
            session.get(address.url + path, allow_redirects=False) as response,
        ):
            return response.status, await read_some(response)
    except (aiohttp.ClientError, TimeoutError) as failure:
        raise OutlenError(unreachable(address, describe_failure(failure))) from None


def refusal(address: Address, status: int | None) -> str | None:
    """What to tell the user about a status that every other request would get too."""
    if status in (401, 403):
        advice = "Check the key in OUTLEN_API_KEY" if address.authorization else "Put its API key in OUTLEN_API_KEY"
        host = " Ollama also answers 403 to a host name that it does not know: try 127.0.0.1." if status == 403 else ""
        return f"{address.url} refused access (HTTP {status}). {advice}.{host}"
    if status is not None and 300 <= status < 400:
        return (
            f"{address.url} redirects elsewhere (HTTP {status}), and outlen sends prompts only to the address "
            "that you give. Pass the final address as --backend; it may need https://."
        )
    return None


def unreachable(address: Address, why: str | None) -> str:
    """What to tell the user when the connection fails."""
    return f"Cannot reach {address.url}: {why}. Start the server (for Ollama: ollama serve), or check --backend."


def _choose_model(model: str | None, names: Sequence[str], url: str) -> str:
    if model:
        return model
    # An embedding model often sits beside the one chat model.
    candidates = [name for name in names if "embed" not in name.lower()]
    if len(candidates) == 1:
        return candidates[0]
    if not candidates:
        raise OutlenError(f"{url} lists no chat model. Load one (for Ollama: ollama pull llama3.2), or pass --model.")
    raise UsageError(f"{url} has {len(candidates)} models. Pass --model with one of {_first_few(candidates)}.")


def _strings(cards: list[JsonObject], key: str) -> tuple[str, ...]:
    return tuple(card[key] for card in cards if isinstance(card.get(key), str))


def _first_few(names: Sequence[str], most: int = 12) -> str:
    shown = ", ".join(names[:most])
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown
