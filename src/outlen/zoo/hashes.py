"""Prompt hashes: keeping them out of a version's files, and telling from them which traces it was trained on.

Hashes of the training requests answer that exactly. They also let anyone who has them confirm a guess at a prompt, so
they stay in the home that trained the model, and a version holds them only if its publisher asked for that.
"""

import math
import os
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike, NDArray

from outlen.common.home import home, private_dir
from outlen.protocols.requests.shape import Shape
from outlen.traces.grouping import request_key
from outlen.traces.record import Trace, prompt_key
from outlen.zoo.manifest import HASHES, Manifest
from outlen.zoo.resolve import Found
from outlen.zoo.version import identity, read_file, sha256

_KEPT = "prompt-hashes"
_INHERITED = ".base"
_TEXT_FREE = "lengths-"
"""Starts a fingerprint that no text went into. One without it is a digest of the prompts too."""


def data_fingerprint(traces: Iterable[Trace]) -> str:
    """Tells one set of traces from another by their times, LLMs and answers' lengths, in any order."""
    rows = sorted(repr((trace.time, trace.model, trace.output_tokens, trace.censored)) for trace in traces)
    return _TEXT_FREE + sha256("".join(rows).encode())[:16]


def without_hashes(manifest: Manifest) -> Manifest:
    """The manifest with no digest of prompts in it. It is equal to the one given if that has none."""
    fingerprint = manifest.data.fingerprint
    return replace(
        manifest,
        files={name: file for name, file in manifest.files.items() if name != HASHES},
        data=replace(manifest.data, fingerprint=fingerprint if fingerprint.startswith(_TEXT_FREE) else ""),
    )


def keep_hashes(manifest: Manifest, hashes: bytes, inherited: bytes = b"") -> None:
    """Keep a sealed model's prompt hashes in this home, for its owner alone. Any copy of the model finds them.

    `inherited` are those of a private base. They count in scores, and are never published.
    """
    folder = private_dir(home() / _KEPT)
    for suffix, data in {"": hashes, _INHERITED: inherited}.items():
        if data or not suffix:
            with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
                file.write(data)
            os.replace(file.name, folder / (identity(manifest) + suffix))


def stored_hashes(folder: Path, manifest: Manifest) -> bytes | None:
    """The prompt hashes in a version's folder, or else those that this home keeps for it."""
    if HASHES in manifest.files:
        return read_file(folder, manifest, HASHES)
    return _kept(manifest)


def _kept(manifest: Manifest, suffix: str = "") -> bytes | None:
    if manifest.files:  # else it is still being built, and has no identity
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            return (home() / _KEPT / (identity(manifest) + suffix)).read_bytes()
    return None


@dataclass(frozen=True)
class Overlap:
    """A flag for each trace. One with neither flag is new to the model."""

    seen: NDArray[np.bool_]  # leave these out of scores
    unknown: NDArray[np.bool_]  # nothing tells: there are no hashes, and the trace has no date
    exact: bool  # False without hashes, when `seen` only means "older than the model"


def find_overlap(found: Found, traces: Sequence[Shape]) -> Overlap:
    """Which of these traces a model or its base was trained on: by its hashes if they are here, or else by date."""
    hashes = prompt_hashes(found)
    if hashes is not None:
        # The first release stored the key of the prompt alone, whatever came before it.
        whole = "request" in found.manifest.variants
        keys = (request_key(trace) if whole else prompt_key(trace.prompt) for trace in traces)
        return Overlap(np.isin(hashed(keys), hashes), np.zeros(len(traces), bool), exact=True)
    times = np.array([trace.timestamp if isinstance(trace, Trace) else None for trace in traces], float)
    created = Trace(prompt="", time=found.manifest.created).timestamp or math.nan
    return Overlap(times <= created, np.isnan(times - created), exact=False)


def prompt_hashes(found: Found) -> NDArray[np.uint32] | None:
    """The hashes of a model's training requests, or None if neither the version nor this home has them."""
    data = stored_hashes(found.path, found.manifest) if found.hashes is None else found.hashes
    if data is None:
        return None
    inherited = _kept(found.manifest, _INHERITED) or b""
    return np.concatenate([np.frombuffer(part, "<u4", len(part) // 4) for part in (data, inherited)])


def hashed(keys: Iterable[int]) -> NDArray[np.uint32]:
    """Requests' keys as they are stored."""
    return np.array([key >> 32 for key in keys], "<u4")


def pack_hashes(hashes: ArrayLike) -> bytes:
    """Hashes in the form of their file."""
    return np.unique(hashes).astype("<u4").tobytes()
