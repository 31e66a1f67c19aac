"""The length of an answer whose text is known and whose count is not."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from outlen.errors import OutlenError, needs_extra

# Roughly the pieces that a byte-pair tokenizer with a large vocabulary makes.
_PIECE = re.compile(
    r"[A-Z]?[a-z]{1,9}|[A-Z]{1,4}|[0-9]{1,3}|[\u00c0-\u052f]{1,3}|[!-/:-@\[-`{-~]{1,3}\n*|\n+| {2,16}|\S"
)

TokenCounter = Callable[[str], int]


def estimate_tokens(text: str) -> int:
    return max(1, _PIECE.subn("", text)[1])


def token_counter(tokenizer: str | None) -> TokenCounter:
    """Counts with a tokenizer.json, its folder or hf:OWNER/MODEL. Without one, estimates."""
    if tokenizer is None:
        return estimate_tokens
    # Only the prefix goes to the network, so that a mistyped path never does.
    on_hub = tokenizer.startswith("hf:")
    path = Path(tokenizer).expanduser()
    path = path / "tokenizer.json" if path.is_dir() else path
    if not on_hub and not path.is_file():
        raise OutlenError(
            f"There is no tokenizer at {path}. Give a tokenizer.json or its folder, "
            "or hf:OWNER/MODEL to download one from Hugging Face."
        )
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    with needs_extra("tokenizers"):
        from huggingface_hub import hf_hub_download
        from tokenizers import Tokenizer
    try:
        loaded: Any = Tokenizer.from_file(hf_hub_download(tokenizer[3:], "tokenizer.json") if on_hub else str(path))
        if hasattr(loaded, "compile"):  # tokenizers 1.0 and later
            loaded.truncation = loaded.padding = None
            loaded = loaded.compile()
        else:
            loaded.no_truncation()
            loaded.no_padding()
    except Exception as error:  # the library raises plain Exception
        raise OutlenError(f"The tokenizer {tokenizer} cannot be loaded ({error}). Check --tokenizer.") from None
    return lambda text: len(loaded.encode(text, add_special_tokens=False).ids)
