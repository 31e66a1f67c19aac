"""The two engines that run a variant: the C one in features/outlen.h, where it is built, and ONNX Runtime."""

import struct
import threading
from typing import TYPE_CHECKING

import numpy as np

from outlen.common.classes import LABELS, Thresholds
from outlen.errors import OutlenError
from outlen.model.feature_sets import FEEDERS, SOURCES, Readable, inputs, least_tokens
from outlen.model.prediction import OUTPUTS, Prediction, adjusted
from outlen.protocols.requests.shape import Shape
from outlen.zoo.manifest import Variant
from outlen.zoo.version import REPAIR

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

    from outlen.model.engines._native import Engine

_ROW_OF_OUTPUTS = struct.Struct("=q5f")


def native_engine(weights: bytes, what: str) -> "Engine | None":
    """The C engine for a weights file, or None where it is not built. `what` names the file in an error."""
    try:
        from outlen.model.engines._native import Engine
    except ImportError:
        return None
    try:
        texts = ((name, None) for name in ("prompt", "system", "tool_names", "last_tools"))
        return Engine(weights, Prediction, LABELS, *zip(*texts, *SOURCES.values(), strict=True))
    except ValueError as error:
        raise OutlenError(f"{what} is refused: {error}. {REPAIR}") from error


def onnx_session(graph: bytes, what: str, *, fixed_shapes: bool = False) -> "InferenceSession":
    """Load an ONNX file to run on one thread. `what` names it in an error."""
    import onnxruntime  # slow to import, and the native engine does without it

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


class _Bound(threading.local):
    """Each thread's own outputs. Making new arrays would be up to a third of the time."""

    def __init__(self, session: "InferenceSession") -> None:
        binding, outputs = session.io_binding(), np.zeros(_ROW_OF_OUTPUTS.size, np.uint8)
        layout = ((np.int64, (1,), 0), (np.float32, (1, 3), 8), (np.float32, (1,), 20), (np.float32, (1,), 24))
        for name, (dtype, shape, offset) in zip(OUTPUTS, layout, strict=True):
            binding.bind_output(name, "cpu", 0, dtype, shape, outputs.ctypes.data + offset)
        self.buffers = binding, outputs.data


class OnnxEngine:
    """Runs one variant's ONNX file. Threads may share it."""

    def __init__(self, graph: bytes, spec: Variant, thresholds: Thresholds, what: str) -> None:
        self._spec, self._thresholds, self._feeder = spec, thresholds, FEEDERS[spec.feature_set]
        self._session = onnx_session(graph, what, fixed_shapes=self._feeder.lexical)
        try:
            self._bound = _Bound(self._session)
            self.predict("")
        except Exception as error:
            raise OutlenError(
                f"{what} does not have the inputs and outputs of an outlen model ({error}). "
                "Train or pull the model again."
            ) from error

    def predict(
        self,
        request: Readable,
        scale: float = 1.0,
        added: float = 0.0,
        cap: int | None = None,
        thinks: bool = False,
        /,
    ) -> Prediction:
        """Predict for answers that are `scale` times as long, plus `added` tokens, and cut off at `cap`."""
        binding, outputs = self._bound.buffers
        feed = inputs(self._feeder, request, self._spec.window, thinks)
        for name, value in feed.items():
            binding.bind_cpu_input(name, value)
        self._session.run_with_iobinding(binding)
        found = _ROW_OF_OUTPUTS.unpack(outputs)
        plain = Prediction(LABELS[found[0]], found[1:4], found[4], found[5])
        limit = float(cap) if cap is not None and cap > 0 else np.inf  # backends take -1 for "no limit"
        if self._feeder.reads_options and isinstance(request, Shape):
            added = max(added, least_tokens(request, cap) - plain.expected_tokens * scale)
            scale, added, limit = (value * (request.n_choices or 1) for value in (scale, added, limit))
        if scale == 1 and not added and cap is None:
            return plain
        return adjusted(plain, scale, added, limit, self._spec, self._thresholds)
