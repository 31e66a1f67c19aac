"""A version's test vectors: neutral requests, with the outputs that they gave when it was trained."""

import math

import msgspec

from outlen.common.classes import LABELS
from outlen.errors import OutlenError
from outlen.inference.model import Model
from outlen.inference.prediction import Prediction
from outlen.zoo.resolve import Found
from outlen.zoo.version import REPAIR, VECTORS


class _Outputs(msgspec.Struct):
    label: int
    probabilities: tuple[float, float, float]
    expected_tokens: float
    p90_tokens: float


def load_checked(found: Found, variant: str | None = None) -> Model:
    """Load a variant, and refuse it unless it gives here the outputs that were recorded when it was trained."""
    model = Model(found, variant)
    check_vectors(model)
    return model


def verify(found: Found) -> None:
    """Refuse a version unless all its variants load and pass their test vectors."""
    for variant in found.manifest.variants:
        load_checked(found, variant)


def check_vectors(model: Model) -> None:
    found, variant, data = model.found, model.variant, model.read(VECTORS)
    try:
        document = msgspec.json.decode(data)
        tolerance = float(document["tolerance"])
        vectors = [(str(row["prompt"]), msgspec.convert(row[variant], _Outputs)) for row in document["vectors"]]
    except (msgspec.DecodeError, LookupError, TypeError, ValueError) as error:
        raise OutlenError(f"The {VECTORS} of {found.ref} is damaged ({error!r}). {REPAIR}") from error

    what = f"The {variant} variant of {found.ref}"
    for number, (prompt, wanted) in enumerate([("Why is the sky blue?", None), *vectors]):
        try:
            got = model.predict(prompt)
        except Exception as error:  # ONNX Runtime's errors share no other base
            raise OutlenError(f"{what} cannot predict: {error}. {REPAIR}") from error
        numbers = _numbers(got)
        if len(numbers) != 5 or not all(math.isfinite(value) and value >= 0 for value in numbers):
            raise OutlenError(f"{what} predicts impossible values: {got}. {REPAIR}")
        if wanted is not None and not _agree(got, wanted, tolerance):
            raise OutlenError(
                f"{what} fails test vector {number} in {VECTORS}: it gives {got.label} with {numbers}, "
                f"and should give class {wanted.label} with {_numbers(wanted)}. {REPAIR}"
            )


def _numbers(outputs: Prediction | _Outputs) -> list[float]:
    return [*outputs.probabilities, outputs.expected_tokens, outputs.p90_tokens]


def _agree(got: Prediction, wanted: _Outputs, tolerance: float) -> bool:
    return LABELS.index(got.label) == wanted.label and all(
        math.isclose(a, b, rel_tol=abs(tolerance), abs_tol=abs(tolerance))
        for a, b in zip(_numbers(got), _numbers(wanted), strict=True)
    )
