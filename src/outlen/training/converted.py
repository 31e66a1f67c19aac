"""Any scikit-learn learner on the 19 features, as a version whose only variant is `lexical19`.

The learner gives the order. The four outputs are calibrated on its out-of-fold values, as for outlen's own trees.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from itertools import compress
from typing import Any

import numpy as np
import onnx
from msgspec.structs import replace
from skl2onnx import convert_sklearn
from skl2onnx.common.data_types import FloatTensorType
from sklearn.base import clone, is_classifier, is_regressor

from outlen.errors import OutlenError, UsageError
from outlen.evaluation.metrics import Floats, Ints
from outlen.model import lexical
from outlen.model.graph.builder import OPSETS, Graph
from outlen.model.graph.parameters import Heads
from outlen.model.model import Model
from outlen.model.verify import TOLERANCE
from outlen.traces.grouping import Census
from outlen.traces.record import Trace, prompt_key
from outlen.training import files
from outlen.training.data import cautions
from outlen.training.data.cleaning import clip_runaways, outdated_replays, usable_rows
from outlen.training.data.split import folds, split_rows
from outlen.training.fit.heads import classes_of, fit_heads
from outlen.training.fit.variants import LEXICAL19
from outlen.training.held_out import baseline_scores, model_scores
from outlen.training.settings import TrainOptions
from outlen.training.version import Hashes, Trained, new_manifest
from outlen.zoo.hashes import data_fingerprint, hashed, pack_hashes
from outlen.zoo.manifest import Manifest
from outlen.zoo.version import seal

_VARIANT = LEXICAL19.variant
_MOST_TIES = 0.1  # behind a scaler, a few in a hundred counts lie right on a tree's threshold
_SMOOTHING = 0.01  # a forest can give a class no chance at all, and that has no logarithm


@dataclass(frozen=True)
class _Learner:
    """A fitted regressor of log tokens, or a fitted classifier of short, medium and long."""

    estimator: Any
    to_score: Floats  # [outputs, 4]
    to_margins: Floats  # the same shape, for the outputs' logarithms

    def raw(self, features: Floats) -> Floats:
        """The score and three margins. `add_to` computes the same in ONNX."""
        if not is_classifier(self.estimator):
            return np.asarray(self.estimator.predict(features).reshape(-1, 1) @ self.to_score)
        chances = self.estimator.predict_proba(features)
        return np.asarray(chances @ self.to_score + np.log1p(chances / _SMOOTHING) @ self.to_margins)

    def add_to(self, g: Graph, outputs: str) -> str:
        score = g.op("MatMul", outputs, g.constant(self.to_score))
        if not is_classifier(self.estimator):
            return score
        logs = g.op("Log", g.op("Add", g.op("Div", outputs, g.constant(_SMOOTHING)), g.constant(1)))
        return g.op("Gemm", logs, g.constant(self.to_margins), score)


def _fit(estimator: Any, features: Floats, lengths: Floats, settings: TrainOptions) -> _Learner:
    logs, classes, columns = np.log(lengths), classes_of(lengths, settings.thresholds), np.eye(4)
    if not is_classifier(estimator):
        return _Learner(clone(estimator).fit(features, logs), columns[:1], np.zeros((1, 4)))
    if len(set(classes)) < 2:
        raise OutlenError("Nearly all answers are of one class, so a classifier has nothing to learn. Use a regressor.")
    fitted = clone(estimator).fit(features, classes)
    typical = [logs[classes == one].mean() for one in fitted.classes_]
    return _Learner(fitted, np.outer(typical, columns[0]), columns[1 + fitted.classes_])


def fit_converted(estimator: Any, traces: Sequence[Trace], settings: TrainOptions) -> tuple[Trained, Any]:
    """Fit a copy of `estimator`, convert it and score it. Returns the version, and the fitted copy."""
    name = type(estimator[-1] if hasattr(estimator, "steps") else estimator).__name__
    if not (hasattr(estimator, "fit") and (is_regressor(estimator) or hasattr(estimator, "predict_proba"))):
        raise UsageError(f"{name} is not a regressor, nor a classifier with predict_proba. Give one of those.")
    usable = usable_rows(traces)
    outdated = outdated_replays(usable, np.ones(len(usable), bool))
    rows = list(compress(usable, ~outdated))
    census = Census(rows)
    warnings = cautions.check_traces(rows, census.sufficiency(), len(traces) - len(usable), settings.whole_thresholds)
    warnings += cautions.about_replays(outdated, [_VARIANT])
    family, every_row = np.array(census.families(), np.intp), np.ones(len(rows), bool)
    split = split_rows(rows, family, every_row, every_row, settings)
    training, testing = split.where(~split.held), split.where(split.held)
    learner, heads = _calibrated(estimator, training, family[~split.held], settings)

    variant = files.calibrated_variant(LEXICAL19.spec, heads)
    libraries = {library: version(library) for library in ("numpy", "scikit-learn", "skl2onnx", "onnx", "onnxruntime")}
    manifest = new_manifest(split, data_fingerprint(rows), settings, {_VARIANT: variant}, _VARIANT, libraries)
    manifest = replace(manifest, training={"method": f"scikit-learn's {name}", "base": None, "seed": settings.seed})
    hashes = Hashes(pack_hashes(hashed(prompt_key(trace.prompt) for trace in training)))
    contents = {variant.file: _export(learner, heads, manifest, name)}
    model = Model.from_files(manifest, contents)
    warnings += _check(model, learner, heads, [trace.prompt for trace in (*testing, *training)[:1000]], name)
    contents = files.with_vectors(manifest, contents)

    metrics = {}
    if testing:
        metrics = {_VARIANT: model_scores(model, testing, family[split.held], manifest.thresholds)}
        metrics |= baseline_scores(split, manifest.thresholds)
        warnings += cautions.about_scores(metrics, _VARIANT, {})
    sealed = seal(replace(manifest, metrics=metrics, warnings=tuple(warnings)), contents)
    return Trained(*sealed, hashes, testing), learner.estimator


def _calibrated(
    estimator: Any, traces: Sequence[Trace], family: Ints, settings: TrainOptions
) -> tuple[_Learner, Heads]:
    """Fit the learner on all of `traces`, and the outputs on its out-of-fold values."""
    features: Any = lexical.matrix(trace.prompt for trace in traces)
    lengths = _completed(clip_runaways(traces)[0], settings.seed)
    fold = folds(family, np.ones(len(traces), bool), settings.seed)
    out_of_fold = np.zeros((len(traces), 4))
    for number in np.unique(fold):
        held = fold == number
        out_of_fold[held] = _fit(estimator, features[~held], lengths[~held], settings).raw(features[held])
    heads = fit_heads(out_of_fold, lengths, np.ones(len(traces)), settings.thresholds)
    return _fit(estimator, features, lengths, settings), heads


def _completed(traces: Sequence[Trace], seed: int) -> Floats:
    """The answers' lengths. One that was cut off takes that of a longer, finished answer, drawn at random."""
    lengths = np.array([max(trace.output_tokens or 0, 1) for trace in traces], float)
    cut = np.array([trace.censored for trace in traces])
    finished = np.sort(lengths[~cut])
    rows = np.flatnonzero(cut & (lengths < finished.max(initial=0)))
    first_longer = np.searchsorted(finished, lengths[rows], "right")
    lengths[rows] = finished[np.random.default_rng(seed).integers(first_longer, len(finished))]
    return lengths


def _export(learner: _Learner, heads: Heads, manifest: Manifest, name: str) -> bytes:
    variant, classifies = manifest.variants[_VARIANT], is_classifier(learner.estimator)
    try:
        first = convert_sklearn(
            learner.estimator,
            "learner",  # the default name is random, and the same fit must give the same bytes
            [(variant.inputs[0].name, FloatTensorType([None, len(lexical.NAMES)]))],
            target_opset=dict(OPSETS),
            options={id(learner.estimator): {"zipmap": False}} if classifies else None,
        )
    except Exception as error:  # each converter raises its own
        reason = str(error).strip().partition("\n")[0][:300]
        raise OutlenError(f"skl2onnx cannot convert this {name}, or a step before it: {reason} Try another.") from error
    if others := {node.domain for node in first.graph.node} - set(OPSETS):
        raise OutlenError(f"This {name} needs operators of {', '.join(others)}, which are not standard. Try another.")
    first = onnx.compose.add_prefix(first, "learner_", rename_inputs=False)

    g, outputs = Graph(), first.graph.output[-1].name
    heads.add_to(g, learner.add_to(g, g.op("Cast", outputs, to=onnx.TensorProto.FLOAT)))
    metadata = files.metadata_of(manifest, variant) | {"feature_set": variant.feature_set}
    model = onnx.load_from_string(g.finish(variant.inputs, variant.outputs, metadata))
    nodes = [*first.graph.node, *model.graph.node]
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    model.graph.initializer.extend(first.graph.initializer)
    return bytes(model.SerializeToString())


def _check(model: Model, learner: _Learner, heads: Heads, prompts: Sequence[str], name: str) -> list[str]:
    """Refuse a file that does not compute what was fitted, and return a warning if it nearly does."""
    features: Any = lexical.matrix(prompts)
    wanted = np.column_stack(heads.apply(learner.raw(features)))
    got = np.array([[*p.probabilities, p.expected_tokens, p.p90_tokens] for p in model.predict_many(prompts)])
    wrong = int((~np.isclose(got, wanted, rtol=TOLERANCE, atol=TOLERANCE)).any(axis=1).sum())
    found = f"Converted to ONNX, this {name} disagrees with scikit-learn on {wrong:,} of {len(prompts):,} prompts."
    if wrong > _MOST_TIES * len(prompts):
        raise OutlenError(f"{found} Try another learner.")
    if wrong:
        return [f"{found} Its float32 breaks ties differently. The scores are those of the ONNX file."]
    return []
