"""Recognising one LLM under its different spellings."""

import functools
import re

_NOISE = frozenset({"instruct", "it", "chat", "hf", "latest", "meta", "gguf"})


def public_name(name: str) -> str:
    """llama-server names an LLM by its file, and the folders may name a person."""
    return re.split(r"[/\\]", name)[-1] if re.match(r"[/\\~.]|[A-Za-z]:[/\\]", name) else name


@functools.lru_cache(maxsize=1024)
def llm_key(name: str) -> str:
    """The same for "llama3.1:8b" and "meta-llama/Llama-3.1-8B-Instruct"."""
    parts = re.split(r"[\W_]+", public_name(name).rpartition("/")[2].casefold())
    return "".join(part for part in parts if part not in _NOISE) or name
