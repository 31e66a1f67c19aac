"""Traces beside a model's predictions for them: what `evaluate`, `simulate` and the report work from."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from outlen.common.classes import LABELS, Thresholds
from outlen.errors import OutlenError, UsageError
from outlen.evaluation.metrics import Flags, Floats
from outlen.inference.bare import BareModel
from outlen.inference.model import Model, load
from outlen.traces.record import Trace
from outlen.zoo.manifest import HASHES, MANIFEST, Manifest


@dataclass(frozen=True)
class Predictions:
    traces: Sequence[Trace]
    actual: Floats
    censored: Flags
    prompt_bytes: Floats
    key: Floats  # what a queue is ordered by: `expected`, or P(long) for a model that predicts no lengths
    probabilities: Floats
    labels: Floats
    expected: Floats | None
    p90: Floats | None
    thresholds: Thresholds
    manifest: Manifest | None
    about: dict[str, Any]  # the model and the rows, as results report them
    notes: list[str]


def open_model(ref: str, variant: str | None = None, zoo: str | None = None) -> Model | BareModel:
    """Like `outlen.load`, but `ref` may also be an ONNX file."""
    path = Path(ref)
    if not (path.is_file() or (path.suffix == ".onnx" and not path.is_dir())):
        return load(ref, variant=variant, zoo=zoo)
    model = BareModel(path)
    if variant not in (None, model.variant):
        raise UsageError(f"{ref} is a {model.variant} model, so --variant {variant} does not apply. Leave it out.")
    if path.name == f"{model.variant}.onnx" and (path.parent / MANIFEST).is_file():
        # Its version knows the thresholds, and which prompts it was trained on.
        return load(path.parent.resolve(), variant=model.variant)
    return model


def predict_traces(model: Model | BareModel, traces: Sequence[Trace], keep_trained: bool = False) -> Predictions:
    """Predict for every trace that says something about length and that the model was not trained on."""
    rows = [trace for trace in traces if trace.usable]
    if not rows:
        raise OutlenError(
            f"None of the {len(traces):,} traces has an answer length. Run `outlen traces FILE` to see what they hold."
        )
    failed = len(traces) - len(rows)
    notes = [f"Left out {failed:,} rows that failed or have no answer length."] if failed else []
    manifest = model.manifest if isinstance(model, Model) else None
    overlap = None
    if isinstance(model, Model) and HASHES in model.manifest.files:
        seen = model.trained_on(trace.prompt for trace in rows)
        overlap = sum(seen)
        if overlap == len(rows) and not keep_trained:
            raise OutlenError(
                f"The model was trained on the prompts of all {len(rows):,} rows, so none is left for a fair test. "
                "Give it newer traces, or pass --keep-trained for figures that flatter it."
            )
        if overlap and keep_trained:
            notes.append(f"Kept {overlap:,} rows whose prompts the model was trained on. They flatter it.")
        elif overlap:
            notes.append(f"Left out {overlap:,} of {len(rows):,} rows: the model was trained on their prompts.")
            rows = [trace for trace, known in zip(rows, seen, strict=True) if not known]
    else:
        notes.append("This model does not record its training prompts, so overlaps with them cannot be left out.")

    outputs = _predict(model, rows) if isinstance(model, Model) else model.run(trace.prompt for trace in rows)
    if not all(np.isfinite(values).all() for values in outputs.values()):
        raise OutlenError("The model predicted NaN or infinity for some prompts. Export or train it again.")
    probabilities, expected = outputs["probabilities"], outputs.get("expected_tokens")
    if expected is None:
        notes.append("This model predicts no lengths, so requests are ordered by its probability of a long answer.")
    thresholds = model.manifest.thresholds if isinstance(model, Model) else model.thresholds
    return Predictions(
        traces=rows,
        actual=np.array([trace.output_tokens for trace in rows], float),
        censored=np.array([trace.censored for trace in rows]),
        prompt_bytes=np.array([len(trace.prompt.encode("utf-8", "replace")) for trace in rows], float),
        key=probabilities[:, 2] if expected is None else expected,
        probabilities=probabilities,
        labels=outputs.get("label", probabilities.argmax(axis=1)),
        expected=expected,
        p90=outputs.get("p90_tokens"),
        thresholds=thresholds,
        manifest=manifest,
        about={
            "model": model.found.describe() if isinstance(model, Model) else str(model.path),
            "variant": model.variant,
            "thresholds": list(thresholds),
            "rows": len(rows),
            "trained_on_rows": overlap,
            "left_out": {"failed": failed, "trained_on": len(traces) - failed - len(rows)},
        },
        notes=notes,
    )


def _predict(model: Model, traces: Sequence[Trace]) -> dict[str, Floats]:
    # No max_tokens: a cut-off answer is as long as its cap, so a clamped prediction would be scored on its own input.
    found = [model.predict(trace, max_tokens=0) for trace in traces]
    return {
        "label": np.array([LABELS.index(prediction.label) for prediction in found], float),
        "probabilities": np.array([prediction.probabilities for prediction in found]),
        "expected_tokens": np.array([prediction.expected_tokens for prediction in found]),
        "p90_tokens": np.array([prediction.p90_tokens for prediction in found]),
    }


def context_tokens(predictions: Predictions) -> Floats:
    """The size of each request's whole context: the backend's count, or else a token for four characters."""
    sizes = [
        trace.prompt_tokens or (trace.context_chars or len(trace.prompt) + len(trace.system or "")) // 4
        for trace in predictions.traces
    ]
    return np.array([max(size, 1) for size in sizes], float)


def token_caps(predictions: Predictions) -> Floats:
    """Each request's `max_tokens`, or infinity."""
    return np.array([trace.max_tokens or np.inf for trace in predictions.traces], float)
