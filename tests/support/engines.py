"""A version with weights files, made without training: general:1's words and trees, and random tables for the rest."""

import dataclasses
import functools
import random

import numpy as np
import onnx
from msgspec.structs import replace
from onnx.numpy_helper import to_array

import outlen
from outlen.model.graph.parameters import Heads, Parameters, flatten
from outlen.model.graph.reader import Words
from outlen.model.graph.request import FEATURE_NAMES, INPUTS
from outlen.model.graph.tokens import term_keys
from outlen.model.verify import make_vectors
from outlen.training.files import onnx_file
from outlen.training.fit.base import read_ranker
from outlen.training.fit.trees import Forest
from outlen.training.fit.variants import REQUEST, TEXT
from outlen.zoo.manifest import Scales
from outlen.zoo.version import write_version

SCALES = Scales(
    llm={"meta-llama/Llama-3.1-8B-Instruct": 1.7, "tiny": 0.4, "qwen3:8b": 1.2},
    thinking_on=1.1,
    thinking_off=0.9,
    thinking_tokens=300.0,
    thinks_by_default={"qwen3": True, "qwen3coder": False},
)
TERMS = [
    "read",
    "file",
    "write",
    "read file",
    "run",
    "tests",
    "you",
    "are",
    "coding agent",
    "step",
    "one",
    "the",
    "essay",
    "write a",
    "in",
    "words",
    "?",
    ".",
]


def llm_names():
    """Names as servers spell them, and jumbles of their parts."""
    rng = random.Random(0)
    words = "Llama 3 8B qwen3 Q4 iq2 UD K M xxs xxxs nl 0 bf16 FP8 nvfp4 f32 fp dynamic AWQ int4 4 bit 8bit w4a16 C"
    words += " quantized Instruct it meta gguf latest 通义 É –"
    jumbles = (
        "".join(rng.choice(["", *"--___.:/\\ ~"]) + word for word in rng.choices(words.split(), k=rng.randrange(1, 7)))
        for _ in range(3000)
    )
    return ["llama3.1:8b-instruct-q4_K_M", "C:\\models\\Phi-4.gguf", "通义-7b", "x" * 300 + "-it", *jumbles]


def _stored_parameters(data, variant):
    """Those of a text variant's ONNX file."""
    graph, ranker = onnx.load_from_string(data).graph, read_ranker(data)
    constants = {tensor.name: to_array(tensor) for tensor in graph.initializer}
    trees, *later = graph.node[[node.name for node in graph.node].index("trees") :]
    tables = (constants[name] for node in later for name in node.input if name in constants)
    linear, into, offset, logits, label_weights, lengths, _ = tables
    heads = Heads(into, offset, logits, *lengths.T, label_weights, variant.odds_power)
    linear = np.pad(linear, [(0, len(TEXT.names) - len(linear)), (0, 0)], constant_values=0.02)
    return Parameters(ranker.words, linear, Forest.of_node(trees).attributes, heads)


def _for_requests(parameters):
    rng, keys = np.random.default_rng(0), np.array(list(term_keys(TERMS).values()))
    views = {"utf8": 4, "system": 4, "tools": 1, "last_tools": 1}
    words = {name: Words(keys, rng.normal(0, 0.2, (len(keys), n))) for name, n in views.items()}
    linear = rng.normal(0, 0.02, (len(FEATURE_NAMES), 4))
    linear[:4, 0] = 1
    return dataclasses.replace(parameters, words=words, linear=linear)


@functools.cache
def native_files():
    """The manifest, and the files by name."""
    base = outlen.load("bundled/general:1", "text")
    text, graph = replace(base.manifest.variants["text"], weights="text.weights"), base.read("text.onnx")
    request = replace(text, file="request.onnx", weights="request.weights", feature_set="request/2", inputs=INPUTS)
    variants = {"text": text, "request": request}
    manifest = replace(base.manifest, variants=variants, default_variant="request", scales=SCALES, version=None)
    learned = {"text": _stored_parameters(graph, text)}
    learned["request"] = _for_requests(learned["text"])
    files = {one.spec.file: onnx_file(learned[one.variant], one, {}) for one in (TEXT, REQUEST)}
    for name, spec in variants.items():
        files[spec.weights] = flatten(learned[name], spec, SCALES, manifest.thresholds)
    return manifest, files


def on_onnx(variant):
    manifest, files = native_files()
    variants = {name: replace(spec, weights=None) for name, spec in manifest.variants.items()}
    return outlen.Model.from_files(replace(manifest, variants=variants), files, variant)


def native_version(folder):
    """Its vectors come from ONNX Runtime."""
    manifest, files = native_files()
    folder.mkdir(parents=True)
    for name, data in (files | {"vectors.json": make_vectors([on_onnx(name) for name in manifest.variants])}).items():
        (folder / name).write_bytes(data)
    write_version(folder, manifest)
    return folder
