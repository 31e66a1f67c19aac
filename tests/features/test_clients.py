"""The clients in examples/, against the vectors of every published model."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from outlen.common.classes import LABELS
from support import real
from support.features import ROOT
from support.toy import toy_version

pytestmark = pytest.mark.real

VERSIONS = sorted(path.parent for path in (ROOT / "zoo").glob("*/*/manifest.json"))
every_version = pytest.mark.parametrize("version", VERSIONS, ids=lambda path: f"{path.parent.name}:{path.name}")

NODE_CHECK = """
import { readFileSync } from "node:fs";
import { load } from "./predict.js";
const predict = await load(process.argv[2]);
for (const { prompt } of JSON.parse(readFileSync(`${process.argv[2]}/vectors.json`, "utf8")).vectors) {
  console.log(JSON.stringify(await predict(prompt)));
}
"""


def run(*command, stdin=b"", code=0):
    done = subprocess.run(command, input=stdin, capture_output=True, timeout=600)
    assert done.returncode == code, done.stderr.decode()
    return (done.stderr if code else done.stdout).decode()


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    """The command that runs the example."""
    folder = tmp_path_factory.mktemp("node")
    for name in ("package.json", "predict.js"):
        shutil.copy(ROOT / "examples" / "node" / name, folder)
    (folder / "node_modules").symlink_to(Path(real.setting("OUTLEN_TEST_NODE_MODULES")).resolve())
    (folder / "check.js").write_text(NODE_CHECK)
    return real.program("node"), folder / "predict.js"


@pytest.fixture(scope="module")
def c_client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("c")
    for name in ("Makefile", "predict.c"):
        shutil.copy(ROOT / "examples" / "c" / name, folder)
    prefix = Path(real.setting("OUTLEN_TEST_ONNXRUNTIME")).resolve()
    flags = "CFLAGS=-std=c99 -O1 -Wall -Wextra -Werror"
    run(real.program("make"), "-C", folder, f"ORT={prefix}", f"FEATURES={ROOT / 'features'}", flags)
    return folder / "predict"


def read_vectors(version):
    content = json.loads((version / "vectors.json").read_bytes())
    assert content["vectors"]
    return content["vectors"], content["tolerance"]


def assert_matches(lines, version, variant):
    vectors, tolerance = read_vectors(version)
    for line, vector in zip(lines, vectors, strict=True):
        got, expected = json.loads(line), vector[variant]
        assert got["label"] == LABELS[expected["label"]], vector["prompt"]
        for field in ("probabilities", "expected_tokens", "p90_tokens"):
            assert got[field] == pytest.approx(expected[field], rel=tolerance), (field, vector["prompt"])


def test_there_is_a_published_model_to_check():
    assert VERSIONS


@every_version
def test_node_matches_the_vectors(node, version):
    program, script = node
    assert_matches(run(program, script.with_name("check.js"), version).splitlines(), version, "text")


@every_version
def test_c_matches_the_vectors(c_client, version):
    # Through UTF-16, which turns a lone surrogate into U+FFFD.
    prompts = [vector["prompt"].encode("utf-16", "surrogatepass") for vector in read_vectors(version)[0]]
    model = version / "lexical19.onnx"
    lines = [run(c_client, model, stdin=prompt.decode("utf-16", "replace").encode()) for prompt in prompts]
    assert_matches(lines, version, "lexical19")


def test_node_predicts_its_arguments_and_refuses_a_damaged_model(node, tmp_path):
    version = toy_version(tmp_path / "toy")
    lines = run(*node, version, "Why?", "汤" * 40).splitlines()
    assert [json.loads(line)["expected_tokens"] for line in lines] == [40, 1200]
    assert "Usage" in run(*node, version, code=2)
    (version / "text.onnx").write_bytes(b"damaged")
    assert "does not match its hash" in run(*node, version, "Why?", code=1)


def test_c_predicts_from_an_exported_file(c_client, cli, tmp_path):
    model = tmp_path / "predictor.onnx"
    assert cli("zoo", "export", toy_version(tmp_path / "toy"), "--out", model).code == 0
    lines = run(c_client, model, "Why?", "汤" * 40).splitlines()
    assert [json.loads(line)["expected_tokens"] for line in lines] == [40, 1200]
    assert json.loads(run(c_client, model, stdin=b"\0" * 20_000))["expected_tokens"] == 200_000
    assert "absent.onnx" in run(c_client, tmp_path / "absent.onnx", "Why?", code=1)
