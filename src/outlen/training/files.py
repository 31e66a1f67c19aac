"""Writing the contents of a version's files, and checking that they predict what was fitted."""

from collections.abc import Iterable, Mapping, Sequence

import msgspec
import numpy as np
from msgspec.structs import replace

from outlen.common.classes import LABELS, Thresholds
from outlen.errors import OutlenError
from outlen.model import feature_sets, lexical
from outlen.model.engines import reference
from outlen.model.engines.runtimes import OnnxEngine, native_engine, onnx_session
from outlen.model.engines.weights import decode
from outlen.model.feature_sets import COUNTS, Readable
from outlen.model.graph.builder import Graph
from outlen.model.graph.parameters import Heads, Parameters, flatten
from outlen.model.model import Model
from outlen.model.prediction import OUTPUTS, Prediction
from outlen.model.verify import PROMPTS, TOLERANCE, make_vectors
from outlen.protocols.requests.shape import Shape
from outlen.training.fit.fitting import Fit, Fitted
from outlen.training.fit.variants import REQUEST, FeatureSet
from outlen.training.settings import UNNAMED
from outlen.zoo.manifest import Manifest, Variant
from outlen.zoo.version import VECTORS

_MOST_CHECKED = 1000
_ENGINE_TOLERANCE = 1e-4
_ROUNDING = 2e-5  # a feature this near a threshold may fall on either side, by the order of a float32 sum


def calibrated_variant(spec: Variant, heads: Heads) -> Variant:
    """A variant's entry in the manifest, with what calibration found."""
    return replace(spec, label_weights=tuple(heads.label_weights.tolist()), odds_power=heads.odds_power)


def with_vectors(manifest: Manifest, files: Mapping[str, bytes]) -> dict[str, bytes]:
    """The variants' files, and vectors.json with what they predict."""
    models = [Model.from_files(manifest, files, name) for name in manifest.variants]
    return {**files, VECTORS: make_vectors(models)}


def metadata_of(manifest: Manifest, variant: Variant) -> dict[str, str]:
    """What an ONNX file says of itself, so that it can stand alone."""
    essentials = {
        "format_version": manifest.format_version,
        "domain": "" if manifest.domain == UNNAMED else manifest.domain,
        "classes": LABELS,
        "thresholds": manifest.thresholds,
        "source_llms": manifest.source_llms,
        "scales": manifest.scales,
        "label_weights": variant.label_weights,
        **({"window": variant.window} if variant.window else {"features": lexical.NAMES}),
        **({"counts": COUNTS} if variant.feature_set == REQUEST.spec.feature_set else {}),
    }
    return {k: v if isinstance(v, str) else msgspec.json.encode(v).decode() for k, v in essentials.items()}


def contents_of(fit: Fit, manifest: Manifest, held_out: Sequence[Shape]) -> dict[str, bytes]:
    """Every file but the card and the manifest, by name. Each variant's are checked on `held_out` first."""
    contents = {}
    checked = [*held_out[:_MOST_CHECKED], *(Shape(prompt=prompt) for prompt in PROMPTS)]
    for name, fitted in fit.variants.items():
        variant, parameters = manifest.variants[name], fitted.parameters()
        graph = onnx_file(parameters, fitted.ranker.feature_set, metadata_of(manifest, variant))
        check_onnx_file(fitted, graph, checked)
        contents[variant.file] = graph
        if variant.weights:
            weights = flatten(parameters, variant, manifest.scales, manifest.thresholds)
            check_engines(graph, weights, variant, manifest.thresholds, checked)
            contents[variant.weights] = weights
    return with_vectors(manifest, contents)


def onnx_file(parameters: Parameters, feature_set: FeatureSet, metadata: Mapping[str, str]) -> bytes:
    """A variant's ONNX file, from its inputs to the four outputs."""
    g, spec = Graph(), feature_set.spec
    parameters.add_to(g, feature_set.add_to(g, parameters.words))
    ids = {"feature_set": spec.feature_set, "reader": feature_set.reader}
    return g.finish(spec.inputs, spec.outputs, {**metadata, **ids})


def check_onnx_file(fitted: Fitted, graph: bytes, requests: Sequence[Shape]) -> None:
    """Refuse a file that does not give what XGBoost and the calibration give on these requests."""
    ranker, name = fitted.ranker, fitted.ranker.feature_set.spec.file
    session = onnx_session(graph, name)
    runs = [session.run(OUTPUTS, ranker.feature_set.feed(shape)) for shape in requests]
    labels, *actual = (np.concatenate(parts) for parts in zip(*runs, strict=True))

    features = ranker.features(requests)
    wanted = fitted.heads.apply(np.column_stack([ranker.score(features), fitted.classifier.predict(features)]))
    votes = wanted[0] * fitted.heads.label_weights
    pairs = [(votes[np.arange(len(requests)), labels], votes.max(axis=1)), *zip(actual, wanted, strict=True)]
    for output, (got, expected) in zip(OUTPUTS, pairs, strict=True):
        if not np.allclose(got, expected, rtol=TOLERANCE, atol=TOLERANCE):
            gap = np.abs(got - expected).max()
            raise OutlenError(
                f"The exported {name} disagrees with XGBoost: {output} is off by up to {gap:.3g}. "
                "No model was written. Install the tested versions of xgboost and onnxmltools, which are in outlen's "
                "constraints.txt, and train again."
            )


def check_engines(
    graph: bytes, weights: bytes, spec: Variant, thresholds: Thresholds, requests: Iterable[Readable]
) -> None:
    """Refuse a weights file that does not give what the ONNX file gives. With no C engine, NumPy stands in for it."""
    portable, tables = OnnxEngine(graph, spec, thresholds, spec.file), decode(weights)
    native = native_engine(weights, f"The weights file for {spec.file}")
    for request in requests:
        thinks = isinstance(request, Shape) and bool(request.wants_thinking)
        if isinstance(request, Shape):  # these only adjust the result, and NumPy leaves that out
            request = replace(request, min_tokens=None, ignore_eos=None, n_choices=None)
        wanted = portable.predict(request, 1, 0, None, thinks)
        got = native.predict(request, 1, 0, None, thinks) if native else None
        if got and _agree(got, wanted, spec):
            continue
        slow, nearest = reference.predict(tables, feature_sets.feed(spec, request))
        got = got or slow
        if nearest > _ROUNDING and not _agree(got, wanted, spec):
            raise OutlenError(
                f"The engines disagree on {spec.file}: ONNX Runtime gives {wanted}, and its weights file gives {got}. "
                "No model was written. This is a fault in outlen or in how it was compiled: install it again, and "
                "report it if it stays."
            )


def _agree(got: Prediction, wanted: Prediction, spec: Variant) -> bool:
    """Whether two predictions are nearly the same. Their labels may differ only in a tie."""
    votes = dict(zip(LABELS, np.multiply(wanted.probabilities, spec.label_weights), strict=True))
    a, b = ([votes[one.label], *one.probabilities, one.expected_tokens, one.p90_tokens] for one in (got, wanted))
    return np.allclose(a, b, rtol=_ENGINE_TOLERANCE, atol=_ENGINE_TOLERANCE)
