"""A run's folder, and the model files in it."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from outlen import features as lexical
from outlen.common.classes import LABELS
from outlen.common.home import home, private_dir
from outlen.errors import OutlenError
from outlen.inference.model import Model
from outlen.training.arrays import Ints
from outlen.training.export import TOLERANCE, VARIANTS, check, export
from outlen.training.fit import Fit
from outlen.zoo.manifest import HASHES, MANIFEST, Manifest, Variant
from outlen.zoo.resolve import Found
from outlen.zoo.version import CARD, CONTENTS, REPORT, VECTORS, read_manifest, write_version

_NEUTRAL_PROMPTS = (
    "",
    "Hi",
    "What is the capital of Peru?",
    "Explain how tides work in 50 words.",
    "List 20 ideas for a rainy weekend, and describe each.",
    "Write a detailed essay on the history of lighthouses.",
    "Implement a function that merges two sorted lists.\n\n```python\ndef merge(a, b):\n```",
    "Résume l'histoire de l'imprimerie, brièvement.",
    "Напиши подробный план поездки в горы.",
    "请写一篇关于春天的文章，不少于800字。",
    "김치찌개 만드는 방법을 알려줘 🙂",
    "Answer from these notes.\n\n"
    + "The ferry leaves at noon, and the harbour closes at dusk. " * 30
    + "\n\nQuestion: When does it leave?",
)


def check_out(out: Path) -> None:
    """Before any work: an earlier run may be replaced, but nothing else may be."""
    if out.exists() and not out.is_dir():
        raise OutlenError(f"--out {out} is a file. Give a folder.")
    if (out / MANIFEST).exists():
        if read_manifest(out).version is not None:
            raise OutlenError(f"{out} is a published version, and those never change. Give another --out.")
    elif taken := [name for name in (*CONTENTS, CARD, REPORT) if (out / name).exists()]:
        raise OutlenError(f"{out} is not a run's folder, and its {taken[0]} would be overwritten. Give another --out.")
    parent = next(folder for folder in (out, *out.absolute().parents) if folder.exists())
    if not (parent.is_dir() and os.access(parent, os.W_OK)):
        raise OutlenError(f"--out {out} cannot be created, since {parent} is not a writable folder. Give another.")


@contextmanager
def staging() -> Iterator[Path]:
    """Files are made here first, so that a failed run leaves nothing that looks like a model."""
    with tempfile.TemporaryDirectory(prefix="outlen-") as folder:
        yield Path(folder)


def deliver(staged: Path, out: Path | None, domain: str) -> Path:
    folder = out.absolute() if out else _new_run_folder(domain)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / REPORT).unlink(missing_ok=True)
    for file in sorted(staged.iterdir(), key=lambda file: file.name == MANIFEST):
        shutil.copyfile(file, folder / file.name)
    return folder


def _new_run_folder(domain: str) -> Path:
    stem = private_dir(home() / "runs") / f"{domain}-{datetime.now():%Y%m%d-%H%M%S}"
    for attempt in count(1):
        folder = stem if attempt == 1 else stem.with_name(f"{stem.name}-{attempt}")
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        break
    return folder


def variants_of(fit: Fit) -> dict[str, Variant]:
    return {
        name: replace(
            VARIANTS[name], label_weights=tuple(f.heads.label_weights.tolist()), odds_power=f.heads.odds_power
        )
        for name, f in fit.variants.items()
    }


def write_model(folder: Path, fit: Fit, manifest: Manifest, held_out: Sequence[str], hashes: Ints) -> Manifest:
    for name, fitted in fit.variants.items():
        variant = manifest.variants[name]
        essentials = {
            "format_version": manifest.format_version,
            "domain": manifest.domain,
            "classes": LABELS,
            "thresholds": manifest.thresholds,
            "source_llms": manifest.source_llms,
            "scales": manifest.scales,
            "label_weights": variant.label_weights,
            **({"window": variant.window} if variant.window else {"features": lexical.NAMES}),
        }
        metadata = {k: v if isinstance(v, str) else msgspec.json.encode(v).decode() for k, v in essentials.items()}
        graph = export(fitted, metadata)
        check(fitted, graph, [*held_out, *_NEUTRAL_PROMPTS])
        (folder / variant.file).write_bytes(graph)
    (folder / HASHES).write_bytes(np.unique(hashes).astype("<u4").tobytes())

    found = Found(folder, write_version(folder, manifest))
    models = [Model(found, name) for name in fit.variants]
    vectors = [
        {"prompt": prompt, "features": list(lexical.extract(prompt))} | {m.variant: _outputs(m, prompt) for m in models}
        for prompt in _NEUTRAL_PROMPTS
    ]
    rows = ",\n".join(json.dumps(vector, ensure_ascii=False) for vector in vectors)
    (folder / VECTORS).write_bytes(f'{{"tolerance": {TOLERANCE}, "vectors": [\n{rows}\n]}}\n'.encode())
    return write_version(folder, manifest)


def _outputs(model: Model, prompt: str) -> dict[str, Any]:
    said = model.predict(prompt)
    return {
        "label": LABELS.index(said.label),
        "probabilities": said.probabilities,
        "expected_tokens": said.expected_tokens,
        "p90_tokens": said.p90_tokens,
    }
