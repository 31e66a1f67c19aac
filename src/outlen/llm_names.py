"""Recognising one LLM under its different spellings."""

import functools
import re

_NOISE = frozenset({"instruct", "it", "chat", "hf", "latest", "meta", "gguf"})


@functools.lru_cache(maxsize=1024)
def llm_key(name: str) -> str:
    """The same for "llama3.1:8b" and "meta-llama/Llama-3.1-8B-Instruct"."""
    parts = re.split(r"[\W_]+", name.rpartition("/")[2].casefold())
    return "".join(part for part in parts if part not in _NOISE) or name
