"""Load a version of a model, and predict."""

import functools
import math
import os
import struct
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from outlen import features
from outlen.common.classes import LABELS, Label
from outlen.errors import OutlenError
from outlen.request.llm_names import llm_key
from outlen.request.parser import as_request
from outlen.request.record import Request
from outlen.request.shape import Shape, shape_of
from outlen.traces.record import prompt_key
from outlen.zoo.manifest import HASHES, Manifest, Window
from outlen.zoo.resolve import Found, resolve
from outlen.zoo.version import check_feature_set, read_file

OUTPUTS = ["label", "probabilities", "expected_tokens", "p90_tokens"]
Predictable = str | bytes | Sequence[Mapping[str, Any]] | Mapping[str, Any] | Request | Shape


@dataclass(frozen=True, slots=True)
class Prediction:
    """How long an answer will be. Order a queue by `expected_tokens`."""

    label: Label
    probabilities: tuple[float, float, float]  # short, medium, long
    expected_tokens: float  # the mean length
    p90_tokens: float  # nine answers in ten are no longer


def onnx_session(graph: bytes, what: str, *, fixed_shapes: bool = False) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    # A prediction takes less time than waking a thread pool.
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    # These would keep a memory plan for every prompt size ever seen: tens of MB, and slower than malloc.
    options.enable_mem_pattern = options.enable_cpu_mem_arena = fixed_shapes
    options.log_severity_level = 4
    try:
        return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        raise OutlenError(f"{what} is not a model that ONNX Runtime can load: {error}") from error


def _utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:  # a lone surrogate counts as U+FFFD, as it does in the 19 features
        return "".join("\ufffd" if "\ud800" <= char <= "\udfff" else char for char in text).encode()


def utf8_window(text: str | bytes, window: Window | None) -> bytes:
    """Bytes that give the same prediction as the whole of `text`, at a cost that does not grow with it."""
    if window is None or len(text) <= window.head + window.tail:
        return _utf8(text) if isinstance(text, str) else text
    edge = window.words or max(window.head, window.tail)
    head, tail = (_utf8(part) if isinstance(part, str) else part for part in (text[:edge], text[-edge:]))
    return (
        head[: min(edge, window.head)].ljust(window.head + max(window.tail - edge, 0)) + tail[-min(edge, window.tail) :]
    )


_ROW_OF_OUTPUTS = struct.Struct("=q5f")


class _Bound(threading.local):
    """Each thread's own outputs, and input for lexical19. Making new arrays would be up to a third of the time."""

    def __init__(self, session: onnxruntime.InferenceSession, lexical: bool) -> None:
        binding, row, outputs = session.io_binding(), np.zeros(19, np.float32), np.zeros(_ROW_OF_OUTPUTS.size, np.uint8)
        if lexical:
            binding.bind_input("float_input", "cpu", 0, np.float32, (1, 19), row.ctypes.data)
        layout = ((np.int64, (1,), 0), (np.float32, (1, 3), 8), (np.float32, (1,), 20), (np.float32, (1,), 24))
        for name, (dtype, shape, offset) in zip(OUTPUTS, layout, strict=True):
            binding.bind_output(name, "cpu", 0, dtype, shape, outputs.ctypes.data + offset)
        self.buffers = binding, row.data, outputs.data


class Model:
    """One variant of one version, as `outlen.load` returns it. Any number of threads may share it."""

    def __init__(self, found: Found, variant: str | None = None) -> None:
        self.found = found
        self.manifest: Manifest = found.manifest
        self.path: Path = found.path
        self.name, self.version = self.manifest.name, self.manifest.version
        self.variant = variant or self.manifest.default_variant
        check_feature_set(self.manifest, self.variant)
        self._spec = spec = self.manifest.variants[self.variant]
        self._lexical = self.variant == "lexical19"
        graph = read_file(self.path, self.manifest, spec.file)
        self._session = onnx_session(graph, str(self.path / spec.file), fixed_shapes=self._lexical)
        self._llm_scales = {llm_key(name): scale for name, scale in self.manifest.scales.llm.items()}
        try:
            self._bound = _Bound(self._session, self._lexical)
            self.predict("")
        except Exception as error:
            raise OutlenError(
                f"{self.path / spec.file} does not have the inputs and outputs of an outlen model ({error}). "
                "Train or pull the model again."
            ) from error

    def __repr__(self) -> str:
        return f"<outlen.Model {self.found.describe()}, variant {self.variant}>"

    def predict(
        self,
        request: Predictable,
        *,
        max_tokens: int | None = None,
        llm: str | None = None,
        thinking: bool | None = None,
    ) -> Prediction:
        """Predict for a prompt, a list of chat messages, or a whole request body.

        `max_tokens` clamps the result. `llm` and `thinking` apply the scales learned for them, if there are any.
        Each is read from a request body unless it is given here.
        """
        if not isinstance(request, (str, bytes)):
            shape = request if isinstance(request, Shape) else shape_of(as_request(request))
            max_tokens = shape.max_tokens if max_tokens is None else max_tokens
            thinking = shape.wants_thinking if thinking is None else thinking
            llm, request = shape.llm if llm is None else llm, shape.prompt

        binding, row, outputs = self._bound.buffers
        if self._lexical:
            features.fill(request, row)
        else:
            binding.bind_cpu_input("utf8", np.frombuffer(utf8_window(request, self._spec.window), np.uint8))
        self._session.run_with_iobinding(binding)
        found = _ROW_OF_OUTPUTS.unpack(outputs)
        prediction = Prediction(LABELS[found[0]], found[1:4], found[4], found[5])
        if max_tokens is None and llm is None and thinking is None:
            return prediction
        return self._adjusted(prediction, max_tokens, llm, thinking)

    def _adjusted(self, plain: Prediction, cap: int | None, llm: str | None, thinking: bool | None) -> Prediction:
        scales = self.manifest.scales
        scale = self._llm_scales.get(llm_key(llm), 1.0) if isinstance(llm, str) else 1.0
        if thinking is not None:
            scale *= scales.thinking_on if thinking else scales.thinking_off
        limit = float(cap) if cap is not None and cap > 0 else math.inf  # backends take -1 for "no limit"
        expected, p90 = min(plain.expected_tokens * scale, limit), min(plain.p90_tokens * scale, limit)
        if scale == 1 and limit >= self.manifest.thresholds[1]:
            return Prediction(plain.label, plain.probabilities, expected, p90)

        short, _, long = plain.probabilities
        not_short, long = (
            _scaled_chance(chance, plain.expected_tokens / threshold, scale, self._spec.odds_power)
            if limit >= threshold
            else 0.0
            for chance, threshold in zip((1 - short, long), self.manifest.thresholds, strict=True)
        )
        long = min(long, not_short)
        chances = (1 - not_short, not_short - long, long)
        votes = [chance * weight for chance, weight in zip(chances, self._spec.label_weights, strict=True)]
        return Prediction(LABELS[votes.index(max(votes))], chances, expected, p90)

    @functools.cached_property
    def _hashes(self) -> "np.ndarray[Any, Any]":
        return prompt_hashes(self.found)

    def trained_on(self, prompts: Iterable[str]) -> list[bool]:
        """For each prompt, whether this model or its base was trained on it, apart from case and spacing."""
        return list(np.isin(hashed(map(prompt_key, prompts)), self._hashes).tolist())


def _scaled_chance(chance: float, mean_over_threshold: float, scale: float, power: float) -> float:
    """The chance of passing a threshold once lengths are scaled.

    A log-logistic distribution around the predicted mean says how it moves. The calibrated chance knows better at
    scale 1, but says little about an LLM that is far from typical, so its correction fades with the distance.
    """
    if scale == 1:
        return chance
    chance = min(max(chance, 1e-6), 1 - 1e-6)
    typical = power * math.log(mean_over_threshold) - 1.5 / power  # the median lies below the mean
    correction = (math.log(chance / (1 - chance)) - typical) * min(scale, 1 / scale) ** 2
    return 0.5 + 0.5 * math.tanh((typical + power * math.log(scale) + correction) / 2)


def hashed(keys: Iterable[int]) -> "np.ndarray[Any, Any]":
    """Prompt keys as a model stores them."""
    return np.array([key >> 32 for key in keys], "<u4")


def prompt_hashes(found: Found) -> "np.ndarray[Any, Any]":
    data = read_file(found.path, found.manifest, HASHES) if HASHES in found.manifest.files else b""
    return np.frombuffer(data, "<u4", len(data) // 4)


def load(
    model: str | os.PathLike[str] = "general", variant: str | None = None, zoo: str | os.PathLike[str] | None = None
) -> Model:
    """Load a version's folder, `name`, `name:3` or `name@alias`.

    `variant` is "text" or "lexical19", and defaults to the one that validated better. Names are looked up in `zoo` or
    `$OUTLEN_ZOO` when given; otherwise in your own zoo, then in the bundled one.
    """
    return Model(resolve(model, zoo), variant)
