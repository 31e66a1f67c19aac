"""The C engine and the NumPy reference, against ONNX Runtime."""

import dataclasses
import pickle
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import outlen
from outlen.model.engines import reference, weights
from outlen.model.feature_sets import COUNTS, feed
from outlen.model.verify import PROMPTS, requests, verify
from outlen.protocols.requests.shape import Shape
from outlen.training.files import check_engines
from support.engines import SCALES, TERMS, native_files, native_version, on_onnx

PIECES = [
    *PROMPTS[:-1],
    *TERMS,
    " ",
    " ",
    "\n\n",
    "Question:",
    "50 words",
    "20 quick ideas",
    "json",
    *[
        "1775",
        "2,500",
        "3.5",
        "12.",
        "1,000,000",
        "123456789",
        ",7",
        "-word",
        "words",
        "lines",
        "items",
        "1",
        "to",
        "2k",
        "two",
        "hundred",
        "count",
    ],
    "word count:",
    "\u00a0",
    "\u202f",
    "e\u0323\u0302",
    "\u0301",
    "\u1112\u1161\u11ab",
    "\u304b\u3099",
    "\ud800",
    "é",
    "\0",
]
prose = st.lists(st.sampled_from(PIECES), max_size=30).map(" ".join)
texts = st.text(max_size=30) | prose | st.builds(str.__mul__, prose, st.sampled_from([3, 40, 500]))
names = st.none() | st.lists(st.sampled_from(["read_file", "run_tests", "écrire", "x" * 300]), max_size=4).map(tuple)
shapes = st.builds(
    Shape,
    prompt=texts,
    system=st.none() | texts,
    tool_names=names,
    last_tools=names,
    model=st.sampled_from([None, "llama3.1:8b", "tiny", "qwen3:8b", "qwen3-coder", "other"]),
    thinking=st.none() | st.booleans(),
    must_call_tool=st.none() | st.booleans(),
    answer_format=st.sampled_from([None, "json", "schema"]),
    **{name: st.none() | st.integers(0, 1000) | st.integers(0, 2**31 - 1) for name in COUNTS[:15]},
    thinking_effort=st.sampled_from([None, "low", "max", "odd"]),
    thinking_budget=st.none() | st.integers(1, 50_000),
    verbosity=st.sampled_from([None, "low", "high"]),
    kind=st.sampled_from([None, None, None, "chat", "title", "compaction", "completion"]),
    one_line=st.sampled_from([None, True]),
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return native_version(tmp_path_factory.mktemp("native") / "version")


@pytest.fixture(scope="module", params=["text", "request"])
def engines(request, folder):
    native, portable = outlen.load(folder, request.param), on_onnx(request.param)
    assert (native.engine, portable.engine) == ("native", "onnxruntime")
    return native, portable


@pytest.fixture(scope="module")
def even_labels():
    """As in every model since the first release, long has no more weight than short."""
    manifest, files = native_files()
    tables = dataclasses.replace(weights.decode(files["text.weights"]), label_weights=np.array([9.0, 1.0, 9.0]))
    return outlen.Model.from_files(manifest, files | {"text.weights": weights.encode(tables)}, "text")


def assert_same(got, wanted):
    assert got.label == wanted.label
    assert got.probabilities == pytest.approx(wanted.probabilities, abs=1e-4)
    assert (got.expected_tokens, got.p90_tokens) == pytest.approx((wanted.expected_tokens, wanted.p90_tokens), rel=1e-4)


@settings(max_examples=120)
@given(texts | st.binary(max_size=600) | shapes)
def test_all_three_agree_on_all_four_outputs(engines, one):
    native, portable = engines
    spec = native.manifest.variants[native.variant]
    slow, nearest = reference.predict(weights.decode(native.read(spec.weights)), feed(spec, one, thinks=False))
    if nearest > 2e-5:
        assert_same(slow, portable.unadjusted(one))
        assert_same(native.predict(one), portable.predict(one))


def test_all_three_agree_on_which_numbers_describe_something(engines):
    native, portable = engines
    spec = native.manifest.variants[native.variant]
    tables = weights.decode(native.read(spec.weights))
    for before in ("", "my", "I have", "can I have", "that has", "that has about", "two is", "word count is", "can I"):
        for size in ("500 words", "2,000-word", "five ideas", "two hundred words", "words", "3000"):
            prompt = f"{before} {size}"
            assert_same(reference.predict(tables, feed(spec, prompt, thinks=False))[0], portable.unadjusted(prompt))
            assert_same(native.predict(prompt), portable.predict(prompt))


@pytest.mark.parametrize("alphabet", ["é\u00a0 ", "e\u0301\u0323 ", "字\u1112\u1161\u11ab\u202f", "🙂и\u0306 \n"])
def test_both_engines_tidy_a_text_alike_at_every_size(engines, alphabet):
    rng = random.Random(0)
    for size in [*range(0, 1200, 53), 9_000, 40_000, 140_000, 300_000]:
        text = "".join(rng.choices(alphabet, k=size))
        assert engines[0].predict(text) == engines[0].predict(text.encode())
        assert_same(engines[0].predict(text), engines[1].predict(text))


def test_options_set_a_floor_and_multiply_the_answers(folder):
    for model in (outlen.load(folder), on_onnx("request")):
        plain = model.predict("Hi").expected_tokens
        for options, tokens in [
            ({"n": 3}, 3 * plain),
            ({"min_tokens": 1}, plain),
            ({"min_tokens": 9000}, 9000),
            ({"min_tokens": 9000, "max_tokens": 8000, "n": 2}, 16_000),
            ({"ignore_eos": True, "max_tokens": 7000}, 7000),
        ]:
            assert model.predict({"prompt": "Hi"} | options).expected_tokens == pytest.approx(tokens)


@pytest.mark.parametrize("alphabet", ["ab ", "aé ", "aя字 ", "aé字🙂 ", "🙂"])
def test_a_str_is_read_as_its_utf8_at_every_size(engines, alphabet):
    rng = random.Random(0)
    for size in [*range(60, 520, 7), 8_191, 9_000, 20_000, 32_767, 40_000]:
        text = "".join(rng.choices(alphabet, k=size))
        assert engines[0].predict(text) == engines[0].predict(text.encode())


@given(texts, st.floats(0.05, 20), st.none() | st.integers(1, 2000))
def test_no_scale_makes_a_request_long_while_short_is_likelier(even_labels, prompt, scale, cap):
    said = even_labels.predict(prompt, scale=scale, max_tokens=cap)
    assert said.label != "long" or said.probabilities[2] >= said.probabilities[0]


def test_threads_share_the_engine(engines):
    bodies = requests(SCALES)
    alone = engines[0].predict_many(bodies)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(engines[0].predict, bodies * 20)) == alone * 20


def test_the_engine_passes_vectors_made_on_onnx_runtime(folder):
    verify(outlen.load(folder).found)


def test_a_pickle_runs_where_the_engine_is_not_built(engines, monkeypatch):
    data = pickle.dumps(engines[0])
    monkeypatch.setitem(sys.modules, "outlen.model.engines._native", None)
    there = pickle.loads(data)
    assert there.engine == "onnxruntime" and "onnxruntime" in repr(there)
    assert_same(there.predict(PROMPTS[5]), engines[0].predict(PROMPTS[5]))


def test_a_version_without_the_file_runs_on_onnx_runtime():
    assert outlen.load("general:1").engine == "onnxruntime"


def test_a_damaged_weights_file_is_refused():
    manifest, files = native_files()
    data = files["request.weights"]
    for damaged, cause in [(b"", "not an outlen"), (data[:-8], "checksum"), (data[:8] + b"\3" + data[9:], "newer")]:
        with pytest.raises(outlen.OutlenError, match=f"request.weights is refused.*{cause}"):
            outlen.Model.from_files(manifest, files | {"request.weights": damaged})


@pytest.mark.parametrize("built", [True, False])
def test_export_refuses_engines_that_disagree(built, monkeypatch):
    manifest, files = native_files()
    if not built:
        monkeypatch.setitem(sys.modules, "outlen.model.engines._native", None)

    def check(data):
        check_engines(files["request.onnx"], data, manifest.variants["request"], manifest.thresholds, PROMPTS)

    check(files["request.weights"])
    tables = weights.decode(files["request.weights"])
    for column in range(5):
        wrong = dataclasses.replace(tables, heads=tables.heads + 0.01 * np.eye(5)[column])
        with pytest.raises(outlen.OutlenError, match="engines disagree"):
            check(weights.encode(wrong))
