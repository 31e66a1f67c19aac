"""Names, refusals, and the commands that read a folder zoo."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest

import outlen
from outlen.errors import OutlenError
from outlen.zoo.resolve import resolve
from support.toy import toy_version
from support.zoo import add, edit_json, forge, rewrite, tree


@pytest.fixture
def zoo(tmp_path):
    add(tmp_path / "zoo", tmp_path / "a", alias="production")
    add(tmp_path / "zoo", tmp_path / "b", slope=20, metrics={"text": {"tau": 0.41}, "prompt_length": {"tau": 0.17}})
    return tmp_path / "zoo"


def test_every_way_to_name_a_version(zoo):
    refs = ["toy", "toy:1", "toy@production", zoo / "toy/2"]
    assert [resolve(ref, zoo).manifest.version for ref in refs] == [2, 1, 1, 2]
    assert resolve("toy", zoo.as_uri()).path == zoo / "toy/2"


def test_the_newest_goes_by_number(tmp_path, zoo):
    for slope in range(1, 9):
        add(zoo, tmp_path / f"run{slope}", slope=slope)
    assert resolve("toy", zoo).manifest.version == 10


def test_the_order_of_lookup(cli, tmp_path, zoo, monkeypatch):
    monkeypatch.setattr("outlen.zoo.resolve.bundled", lambda folder: zoo)
    monkeypatch.chdir(zoo)  # which has a folder called toy
    assert resolve("toy").describe() == "bundled/toy:2 from the bundled zoo"
    add(None, tmp_path / "mine")
    assert resolve("toy").describe() == "toy:1 from your zoo"
    assert [row["model"] for row in cli("zoo", "list", "--json").json["models"]] == [
        "toy:1",
        "bundled/toy:1",
        "bundled/toy:2",
    ]
    add(tmp_path / "team", tmp_path / "theirs", name="other")
    monkeypatch.setenv("OUTLEN_ZOO", str(tmp_path / "team"))
    with pytest.raises(OutlenError, match=r"no model 'toy'.*It has: other"):
        resolve("toy")
    assert resolve("toy", zoo).manifest.version == 2


@pytest.mark.parametrize(
    ("ref", "cause"),
    [
        ("../x", "not a valid model name"),
        ("toy/1", "not a version's folder"),
        ("toy@../x", "not a version's folder"),
        ("toy@", "not a valid alias"),
        ("", "not a valid model name"),
        ("toy:two", "name:3"),
        ("toy:0", "no version 0"),
        ("toy:7", "Choose one of 1, 2"),
        ("toy@staging", "It has: production"),
        ("soup", "It has: toy"),
        ("x" * 5000, "not a valid model name"),
    ],
    ids=lambda value: value[:20],
)
def test_a_wrong_reference_names_the_cause(zoo, ref, cause):
    with pytest.raises(OutlenError, match=cause):
        outlen.load(ref, zoo=zoo)


def test_a_wrong_location_names_the_cause(cli, tmp_path, zoo):
    assert "There is no zoo at" in cli("zoo", "list", "--zoo", tmp_path / "absent").err
    assert "is a whole zoo" in cli("zoo", "show", zoo).err
    assert cli("zoo", "list", "--zoo", "ftp://127.0.0.1/zoo").code == 2


@pytest.mark.parametrize("file", ["text.onnx", "manifest.json"])
@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: data + b" ", lambda data: data.replace(b"utf8", b"utf9")]
)
def test_a_damaged_file_is_refused(cli, zoo, file, damage):
    path = zoo / "toy/2" / file
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(OutlenError, match=f"{file} is damaged"):
        outlen.load("toy", zoo=zoo)
    result = cli("zoo", "verify", "--zoo", zoo, "--json")
    assert result.code == 1
    assert [bool(verdict["problems"]) for verdict in json.loads(result.out)["checked"]] == [False, True]
    assert cli("zoo", "verify", "toy@production", "--zoo", zoo).code == 0
    assert len(cli("zoo", "list", "--zoo", zoo, "--json").json["models"]) == 2


def test_verify_names_every_problem(cli, tmp_path, zoo):
    (zoo / "toy/1/lexical19.onnx").unlink()
    (zoo / "toy/1/README.md").write_text("Better than it is.")
    edit_json(zoo / "index.json", lambda index: index["models"]["toy"]["aliases"].update(staging=9))
    result = cli("zoo", "verify", "toy", "--zoo", zoo)
    assert result.code == 1
    assert all(text in result.out for text in ("lexical19.onnx is missing", "README.md is damaged", "toy@staging"))
    result = cli("zoo", "verify", rewrite(tmp_path / "a", "vectors.json", b"[]"))
    assert result.code == 1 and "vectors.json" in result.out


@pytest.mark.parametrize("file", ["index.json", "toy/2/manifest.json"])
def test_a_newer_format_asks_for_an_upgrade(zoo, file):
    (zoo / file).write_text('{"format_version": 2, "models": "changed"}')
    with pytest.raises(OutlenError, match=r"format version 2.*Upgrade outlen"):
        outlen.load("toy", zoo=zoo)


def test_fields_from_a_later_release_are_ignored(zoo):
    forge(zoo, lambda manifest: manifest.update(later={"a": 1}))
    edit_json(zoo / "index.json", lambda index: index.update(later=True))
    assert outlen.load("toy:1", zoo=zoo).predict("x").expected_tokens == 10


def test_an_unknown_feature_set_is_refused(cli, tmp_path, zoo):
    forge(zoo, lambda manifest: manifest["variants"]["lexical19"].update(feature_set="lexical19/2"))
    with pytest.raises(OutlenError, match=r"feature set 'lexical19/2'.*Upgrade outlen"):
        outlen.load("toy:1", variant="lexical19", zoo=zoo)
    assert outlen.load("toy:1", variant="text", zoo=zoo).predict("x").expected_tokens == 10
    for command in (("verify", "toy:1"), ("export", "toy:1", "--out", tmp_path / "x.onnx"), ("promote", "toy:1", "a")):
        result = cli("zoo", *command, "--zoo", zoo)
        assert result.code == 1 and "feature set 'lexical19/2'" in result.out + result.err


def test_an_index_cannot_name_a_path(zoo):
    edit_json(zoo / "index.json", lambda index: index["models"].update({"../x": index["models"]["toy"]}))
    with pytest.raises(OutlenError, match="not a valid name"):
        resolve("toy", zoo)


def test_a_version_cannot_pose_as_another(zoo):
    shutil.copytree(zoo / "toy/1", zoo / "toy/2", dirs_exist_ok=True)
    forge(zoo, lambda manifest: None, version="2")
    with pytest.raises(OutlenError, match="describes toy:1 instead"):
        resolve("toy:2", zoo)


def test_list_says_what_a_model_is_for_and_how_it_compares(cli, tmp_path):
    add(tmp_path / "z", tmp_path / "a", description="For soup. It knows little else.", benchmarks={"chat": 0.5})
    add(tmp_path / "z", tmp_path / "b", name="other", benchmarks={"chat": 0.25, "maths": 0.7})
    lines = [" ".join(line.split()) for line in cli("zoo", "list", "--zoo", tmp_path / "z").out.splitlines()]
    assert {"toy For soup", "Model chat maths", "toy:1 0.50 -", "other:1 0.25 0.70"} <= set(lines)


def test_list_and_show(cli, zoo):
    lines = cli("zoo", "list", "--zoo", zoo).out.splitlines()
    assert [line.split()[:5] for line in lines[1:]] == [
        ["toy:1", "production", "text", "-", "-"],
        ["toy:2", "-", "text", "0.41", "0.17"],
    ]
    assert cli("zoo", "list", "soup", "--zoo", zoo).code == 1
    shown = cli("zoo", "show", "toy@production", "--zoo", zoo, "--json").json
    assert (shown["version"], shown["aliases"], shown["thresholds"]) == (1, ["production"], [200, 800])
    assert "baseline: prompt length 0.17" in " ".join(cli("zoo", "show", "toy", "--zoo", zoo).out.split())


def test_a_manifest_cannot_drive_the_terminal(cli, tmp_path):
    text = "\x1b[2J\x9b[red]"
    run = toy_version(tmp_path / "run", domain=text, description=text, warnings=(text,), metrics={text: {}})
    out = cli("zoo", "show", run).out
    assert out.count("[red]") == 4 and "\x1b" not in out and "\x9b" not in out


def test_pull_replaces_an_earlier_pull_and_nothing_else(cli, tmp_path, zoo):
    out = tmp_path / "models/toy"
    for version in (1, 2):
        assert cli("zoo", "pull", f"toy:{version}", "--zoo", zoo, "--out", out, "--json").json["version"] == version
        assert tree(out) == tree(zoo / "toy" / str(version))
    (tmp_path / "project").mkdir()
    (tmp_path / "project/README.md").write_text("mine")
    before = tree(tmp_path)
    for taken in (tmp_path / "project", tmp_path / "a", zoo / "toy/1", zoo / "index.json"):
        assert cli("zoo", "pull", "toy:2", "--zoo", zoo, "--out", taken).code == 1
    assert tree(tmp_path) == before


def test_export_runs_as_clairvoyant_runs_it(cli, tmp_path, zoo):
    file = tmp_path / "model/predictor.onnx"
    assert f"ONNX_MODEL_PATH={file}" in cli("zoo", "export", "toy", "--zoo", zoo, "--out", file).out
    assert list(tree(file.parent)) == ["predictor.onnx"]
    prompt = "word " * 20
    features = np.array([outlen.features.extract(prompt)], np.float32)
    label, chances = onnxruntime.InferenceSession(file).run(["label", "probabilities"], {"float_input": features})
    assert (label.dtype, label.tolist(), chances.dtype, chances.shape) == (np.int64, [2], np.float32, (1, 3))


def test_export_makes_a_folder_that_ends_in_a_slash(cli, tmp_path, zoo):
    cli("zoo", "export", "toy", "--zoo", zoo, "--out", f"{tmp_path}/new/")
    assert list(tree(tmp_path / "new")) == ["predictor.onnx"]


def test_export_warns_of_other_thresholds(cli, tmp_path):
    result = cli("zoo", "export", toy_version(tmp_path / "run", thresholds=(50, 100)), "--out", tmp_path)
    assert "Clairvoyant assumes (200, 800)" in result.err and (tmp_path / "predictor.onnx").is_file()
    assert cli("zoo", "export", tmp_path / "run", "--variant", "other").code == 2
