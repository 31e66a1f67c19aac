"""A hand-built model whose answers are known, for tests that are not about training."""

import json

from onnx import parser

from outlen.zoo.manifest import Manifest, Tensor, Variant, Window
from outlen.zoo.version import write_version

_HEADS = """
    slope = Constant<value = float {{{slope}}}>()
    offset = Constant<value = float {{{offset}}}>()
    one = Constant<value = float {{1}}>()
    scaled = Mul(size, slope)
    shifted = Add(scaled, offset)
    expected_tokens = Max(shifted, one)
    p90_tokens = Add(expected_tokens, expected_tokens)
    axis = Constant<value = int64[1] {{1}}>()
    column = Unsqueeze(expected_tokens, axis)
    weights = Constant<value = float[3] {{0, 0.01, 0.02}}>()
    bias = Constant<value = float[3] {{0, -2, -10}}>()
    product = Mul(column, weights)
    logits = Add(product, bias)
    probabilities = Softmax<axis = 1>(logits)
    label = ArgMax<axis = 1, keepdims = 0>(logits)
"""
_SIZE = {
    "text": ("uint8[L] utf8", "length = Shape(utf8)\n size = Cast<to = 1>(length)"),
    "lexical19": (
        "float[N, 19] float_input",
        """first = Constant<value = int64 {0}>()
        four = Constant<value = float {4}>()
        quarter = Gather<axis = 1>(float_input, first)
        size = Mul(quarter, four)""",
    ),
}
_OUTPUTS = (
    Tensor("label", "int64", ("N",)),
    Tensor("probabilities", "float32", ("N", 3)),
    Tensor("expected_tokens", "float32", ("N",)),
    Tensor("p90_tokens", "float32", ("N",)),
)


def toy_version(folder, name="toy", slope=10.0, offset=0.0, **fields):
    """Write what `train --out` would, with expected_tokens = slope * prompt bytes + offset, and p90 twice that."""
    folder.mkdir(parents=True)
    for variant, (signature, size) in _SIZE.items():
        graph = parser.parse_model(
            f'<ir_version: 8, opset_import: ["" : 17]> toy ({signature}) => '
            "(int64[N] label, float[N, 3] probabilities, float[N] expected_tokens, float[N] p90_tokens) "
            f"{{ {size} {_HEADS.format(slope=float(slope), offset=float(offset))} }}"
        )
        (folder / f"{variant}.onnx").write_bytes(graph.SerializeToString())
    (folder / "vectors.json").write_text(json.dumps({"tolerance": 1e-4, "vectors": []}))
    variants = {
        "text": Variant("text.onnx", "utf8/1", (Tensor("utf8", "uint8", ("L",)),), _OUTPUTS, Window(4096, 4096)),
        "lexical19": Variant("lexical19.onnx", "lexical19/1", (Tensor("float_input", "float32", ("N", 19)),), _OUTPUTS),
    }
    defaults = {"domain": name, "created": "2026-01-01T00:00:00.000Z", "default_variant": "text"}
    write_version(folder, Manifest(name=name, variants=variants, **defaults | fields))
    return folder
