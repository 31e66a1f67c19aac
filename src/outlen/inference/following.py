"""Follow an alias in a long-running process, and swap models without dropping a prediction."""

import logging
import math
import os
import threading
from collections.abc import Callable
from typing import Self

import msgspec

from outlen.common.classes import LABELS
from outlen.errors import OutlenError, UsageError
from outlen.inference.model import Model, Predictable, Prediction
from outlen.zoo.index import parse_ref
from outlen.zoo.locations import Location, given, open_zoo
from outlen.zoo.resolve import Found, as_folder, resolve, resolve_in
from outlen.zoo.version import REPAIR, VECTORS, check_feature_set, read_file

log = logging.getLogger("outlen")


class _Outputs(msgspec.Struct):
    label: int
    probabilities: tuple[float, float, float]
    expected_tokens: float
    p90_tokens: float


def load_checked(found: Found, variant: str | None = None) -> Model:
    """Load a variant, and refuse it unless it gives here the outputs that were recorded when it was trained."""
    variant = variant or found.manifest.default_variant
    check_feature_set(found.manifest, variant)
    data = read_file(found.path, found.manifest, VECTORS)
    try:
        document = msgspec.json.decode(data)
        tolerance = float(document["tolerance"])
        vectors = [(str(row["prompt"]), msgspec.convert(row[variant], _Outputs)) for row in document["vectors"]]
    except (msgspec.DecodeError, LookupError, TypeError, ValueError) as error:
        raise OutlenError(f"The {VECTORS} of {found.ref} is damaged ({error!r}). {REPAIR}") from error

    model = Model(found, variant)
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
    return model


def _numbers(outputs: Prediction | _Outputs) -> list[float]:
    return [*outputs.probabilities, outputs.expected_tokens, outputs.p90_tokens]


def _agree(got: Prediction, wanted: _Outputs, tolerance: float) -> bool:
    return LABELS.index(got.label) == wanted.label and all(
        math.isclose(a, b, rel_tol=abs(tolerance), abs_tol=abs(tolerance))
        for a, b in zip(_numbers(got), _numbers(wanted), strict=True)
    )


class Follower:
    """Predicts with whichever good version an alias last pointed at. Safe to share between threads."""

    model: Model
    """The present model. Read it once where several calls must use the same version."""
    error: str | None
    """Why the last look at the zoo failed or its model was refused, or None if all is well."""

    def __init__(self, find: Callable[[], Found], variant: str | None, interval: float | None) -> None:
        self._find = find
        self._refreshing = threading.Lock()
        self._closed = threading.Event()
        self.model = load_checked(find(), variant)
        self.error = self.model.found.offline
        self._thread = threading.Thread(target=self._watch, args=(interval,), name="outlen-follow", daemon=True)
        if interval is not None:
            self._thread.start()

    def predict(
        self,
        request: Predictable,
        *,
        max_tokens: int | None = None,
        llm: str | None = None,
        thinking: bool | None = None,
    ) -> Prediction:
        """As `Model.predict`. It never waits for the zoo or for a swap."""
        return self.model.predict(request, max_tokens=max_tokens, llm=llm, thinking=thinking)

    def refresh(self) -> bool:
        """Look at the zoo now, and return whether the model changed. A failure is logged and kept in `error`."""
        with self._refreshing:
            present = self.model
            try:
                found = self._find()
                if found.offline:
                    raise OutlenError(found.offline)
                if found.manifest != present.manifest:
                    self.model = load_checked(found, present.variant)
                    log.info("Now predicting with %s.", found.describe())
            except Exception as error:  # whatever is wrong out there, the scheduler keeps its model
                if str(error) != self.error:
                    log.warning("Keeping %s: %s", present.found.ref, error)
                self.error = str(error)
            else:
                self.error = None
            return self.model is not present

    def close(self) -> None:
        """Stop following. `predict` goes on working with the present model."""
        self._closed.set()
        if self._thread.is_alive():
            self._thread.join(1.0)  # longer only if it is waiting for a slow zoo, and it then ends by itself

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _watch(self, interval: float) -> None:
        while not self._closed.wait(interval):
            self.refresh()


def follow(
    model: str | os.PathLike[str], *, zoo: Location = None, variant: str | None = None, interval: float | None = 30.0
) -> Follower:
    """Load a model such as "recipes@production", and look for a new one every `interval` seconds.

    A new version takes over only after its hashes and test vectors pass, and always on the variant that was loaded
    first. With `interval=None`, nothing happens in the background: call `refresh()`.
    """
    if interval is not None and not 0 < interval <= threading.TIMEOUT_MAX:
        raise UsageError(f"The interval must be a number of seconds above 0, or None; got {interval}.")
    # Settled now, so that a later change of working folder changes nothing and a connection can be reused.
    folder, location = as_folder(os.fspath(model)), given(zoo)
    if folder or not location:
        return Follower(lambda: resolve(folder or model), variant, interval)
    store, ref = open_zoo(location), parse_ref(os.fspath(model))
    return Follower(lambda: resolve_in(store, ref), variant, interval)
