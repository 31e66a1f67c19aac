"""The contents of a version's files."""

import json
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from outlen import features as lexical
from outlen.common.classes import LABELS
from outlen.inference.model import Model
from outlen.training.arrays import Ints
from outlen.training.export import TOLERANCE, VARIANTS, check, export
from outlen.training.fit import Fit
from outlen.zoo.manifest import HASHES, Manifest, Variant
from outlen.zoo.version import VECTORS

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


def variants_of(fit: Fit) -> dict[str, Variant]:
    return {
        name: replace(
            VARIANTS[name], label_weights=tuple(f.heads.label_weights.tolist()), odds_power=f.heads.odds_power
        )
        for name, f in fit.variants.items()
    }


def contents_of(fit: Fit, manifest: Manifest, held_out: Sequence[str], hashes: Ints) -> dict[str, bytes]:
    """Every file but the card and the manifest, by name."""
    contents = {}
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
        contents[variant.file] = graph
    contents[HASHES] = np.unique(hashes).astype("<u4").tobytes()

    models = [Model.from_files(manifest, contents, name) for name in fit.variants]
    vectors = [
        {"prompt": prompt, "features": list(lexical.extract(prompt))} | {m.variant: _outputs(m, prompt) for m in models}
        for prompt in _NEUTRAL_PROMPTS
    ]
    rows = ",\n".join(json.dumps(vector, ensure_ascii=False) for vector in vectors)
    return contents | {VECTORS: f'{{"tolerance": {TOLERANCE}, "vectors": [\n{rows}\n]}}\n'.encode()}


def _outputs(model: Model, prompt: str) -> dict[str, Any]:
    said = model.predict(prompt)
    return {
        "label": LABELS.index(said.label),
        "probabilities": said.probabilities,
        "expected_tokens": said.expected_tokens,
        "p90_tokens": said.p90_tokens,
    }
