"""Writing a fitted variant as an ONNX file, checking it, and reading a base's score back out of one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx.numpy_helper import to_array

from outlen import features as lexical
from outlen.errors import OutlenError
from outlen.graph.builder import Graph
from outlen.graph.reader import READER, WINDOW, Words, read
from outlen.graph.tokens import INPUT
from outlen.inference.model import OUTPUTS, onnx_session
from outlen.training.heads import Heads
from outlen.training.scorer import Scorer
from outlen.training.terms import feed
from outlen.training.trees import Forest
from outlen.zoo.manifest import FEATURE_SETS, Tensor, Variant

TOLERANCE = 1e-3


def _outputs(rows: int | str) -> tuple[Tensor, ...]:
    return (
        Tensor("label", "int64", (rows,)),
        Tensor("probabilities", "float32", (rows, 3)),
        Tensor("expected_tokens", "float32", (rows,)),
        Tensor("p90_tokens", "float32", (rows,)),
    )


VARIANTS = {
    "text": Variant("text.onnx", FEATURE_SETS["text"], (INPUT,), _outputs(1), WINDOW),
    "lexical19": Variant(
        "lexical19.onnx", FEATURE_SETS["lexical19"], (Tensor("float_input", "float32", ("N", 19)),), _outputs("N")
    ),
}


@dataclass(frozen=True)
class Fitted:
    variant: str
    scorer: Scorer
    classifier: Forest
    heads: Heads


def export(fitted: Fitted, metadata: Mapping[str, str]) -> bytes:
    g, scorer, variant = Graph(), fitted.scorer, VARIANTS[fitted.variant]
    if scorer.words:
        features = read(g, scorer.words).features
    else:
        features = g.op("Log", g.op("Add", variant.inputs[0].name, g.constant(1)), name="features")
    trees = fitted.classifier.after(scorer.trees).add_to(g, features, "trees")
    linear = np.outer(scorer.linear, [1, 0, 0, 0])  # the score, then the three classes' margins
    fitted.heads.add_to(g, g.op("Gemm", features, g.constant(linear, name="score_weights"), trees))
    return g.finish(variant.inputs, variant.outputs, {**metadata, "feature_set": variant.feature_set, "reader": READER})


def check(fitted: Fitted, graph: bytes, prompts: Sequence[str]) -> None:
    """Refuse a file that does not give what XGBoost and the calibration give on these prompts."""
    name = VARIANTS[fitted.variant].file
    session = onnx_session(graph, name)
    if fitted.scorer.words:
        runs = [session.run(OUTPUTS, feed(prompt)) for prompt in prompts]
        labels, *actual = (np.concatenate(parts) for parts in zip(*runs, strict=True))
    else:
        labels, *actual = session.run(OUTPUTS, {"float_input": lexical.matrix(prompts)})

    features = fitted.scorer.features(prompts)
    wanted = fitted.heads.apply(np.column_stack([fitted.scorer.score(features), fitted.classifier.predict(features)]))
    votes = wanted[0] * fitted.heads.label_weights
    pairs = [(votes[np.arange(len(prompts)), labels], votes.max(axis=1)), *zip(actual, wanted, strict=True)]
    for output, (got, expected) in zip(OUTPUTS, pairs, strict=True):
        if not np.allclose(got, expected, rtol=TOLERANCE, atol=TOLERANCE):
            gap = np.abs(got - expected).max()
            raise OutlenError(
                f"The exported {name} disagrees with XGBoost: {output} is off by up to {gap:.3g}. "
                "No model was written. Install the tested versions of xgboost and onnxmltools, which are in outlen's "
                "constraints.txt, and train again."
            )


def read_scorer(graph: bytes) -> Scorer | None:
    """The score inside an exported file, or None if this release would not compute its features the same way."""
    model = onnx.load_from_string(graph)
    constants = {tensor.name: to_array(tensor) for tensor in model.graph.initializer}
    nodes = {node.name: node for node in model.graph.node}
    if "trees" not in nodes or not any(p.key == "reader" and p.value == READER for p in model.metadata_props):
        return None
    words = None
    if "word_rows" in nodes:
        keys = next(item.ints for item in nodes["word_rows"].attribute if item.name == "keys_int64s")
        words = Words(np.array(keys, np.int64), constants["word_weights"][1:] * constants["word_steps"])
    trees = Forest.of_node(nodes["trees"]).first_target()
    return Scorer(words, constants["score_weights"][:, 0].astype(float), trees)
