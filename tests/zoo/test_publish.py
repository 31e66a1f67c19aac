import json
import os
import shlex
import subprocess
import sys

import pytest

import outlen
from outlen.zoo.manifest import Scales
from support.toy import toy_version
from support.zoo import add, publish_at_once, rewrite, tree

FILES = ["README.md", "lexical19.onnx", "manifest.json", "text.onnx", "vectors.json"]


@pytest.fixture
def zoo(tmp_path):
    return tmp_path / "zoo"


def test_publish_says_where_the_files_are_and_leaves_nothing_else(cli, tmp_path, zoo):
    run = toy_version(tmp_path / "run")
    (run / "report.html").write_text("private")
    before = tree(run)
    result = cli("publish", run, "--zoo", zoo)
    assert result.code == 0
    assert str(zoo / "toy/1/lexical19.onnx") in result.out and "outlen.load('toy:1'" in result.out
    assert sorted(tree(zoo)) == ["README.md", "index.html", "index.json", *(f"toy/1/{name}" for name in FILES)]
    assert tree(run) == before
    assert outlen.load("toy:1", zoo=zoo).predict("four").expected_tokens == 40


def test_others_can_read_what_is_published(cli, tmp_path, zoo):
    run = toy_version(tmp_path / "run")
    run.chmod(0o700)
    before = os.umask(0o022)
    try:
        cli("publish", run, "--zoo", zoo)
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in zoo.rglob("*")} == {0o644, 0o755}


def test_a_new_version_leaves_the_old_one_alone(cli, tmp_path, zoo):
    add(zoo, tmp_path / "a")
    before = tree(zoo / "toy/1")
    result = cli("publish", toy_version(tmp_path / "b", slope=20), "--zoo", zoo, "--json").json
    assert (result["name"], result["version"], result["new"]) == ("toy", 2, True)
    assert tree(zoo / "toy/1") == before


def test_the_same_model_goes_by_what_affects_predictions(cli, tmp_path, zoo):
    add(zoo, tmp_path / "a")
    add(zoo, tmp_path / "b", slope=20)
    before = tree(zoo)
    again = toy_version(tmp_path / "again", created="2027-01-01T00:00:00Z", mlflow_run="another")
    result = cli("publish", again, "--zoo", zoo, "--json")
    assert (result.json["version"], result.json["new"]) == (1, False)
    assert "still means its newest version, toy:2" in result.err
    assert tree(zoo) == before
    assert add(zoo, tmp_path / "scaled", scales=Scales(thinking_on=3.0)) == 3
    assert add(zoo, tmp_path / "lexical", default_variant="lexical19") == 4


def test_a_damaged_twin_does_not_count_as_published(cli, tmp_path, zoo):
    add(zoo, tmp_path / "a")
    (zoo / "toy/1/text.onnx").write_bytes(b"")
    result = cli("publish", tmp_path / "a", "--zoo", zoo, "--json")
    assert result.json["version"] == 2 and "damaged" in result.err


def test_name_and_default_zoos(cli, tmp_path, home, zoo, monkeypatch):
    run = toy_version(tmp_path / "run")
    assert cli("publish", run, "--name", "menus", "--json").json["zoo"] == str(home / "zoo")
    assert outlen.load("menus").found.describe() == "menus:1 from your zoo"
    assert home.stat().st_mode & 0o077 == 0
    monkeypatch.setenv("OUTLEN_ZOO", str(zoo))
    assert cli("publish", run, "--json").json["zoo"] == str(zoo)


@pytest.mark.parametrize(
    "name", ["../x", "a/b", "", ".hidden", "a:1", "a@b", "index.json", "index.html", "readme.md", "TOY"]
)
def test_bad_names_are_refused(cli, tmp_path, zoo, name):
    add(zoo, tmp_path / "run")
    before = tree(tmp_path)
    result = cli("publish", tmp_path / "run", "--zoo", zoo, "--name", name)
    assert result.code == 2 and repr(name) in result.err
    assert tree(tmp_path) == before


@pytest.mark.parametrize(("ours", "warned"), [(0.31, False), (0.3, True), (0.1, True)])
def test_warns_unless_it_beats_prompt_length(cli, tmp_path, ours, warned):
    result = cli(
        "publish", toy_version(tmp_path / "run", metrics={"text": {"tau": ours}, "prompt_length": {"tau": 0.3}})
    )
    assert result.code == 0
    assert ("does not beat prompt length" in result.err) == warned


def test_a_lag_within_sampling_error_is_not_stated_as_a_fact(cli, tmp_path):
    metrics = {"text": {"tau": 0.3, "tau_interval": [0.1, 0.5], "rows": 40}, "prompt_length": {"tau": 0.34}}
    said = " ".join(cli("publish", toy_version(tmp_path / "run", metrics=metrics)).err.split())
    assert "40 held-out rows are too few" in said and "does not beat" not in said


def test_only_a_working_model_is_published(cli, tmp_path, zoo):
    damaged = toy_version(tmp_path / "damaged")
    (damaged / "lexical19.onnx").write_bytes(b"x")
    junk = rewrite(toy_version(tmp_path / "junk"), "lexical19.onnx", b"not a graph")
    for folder, cause in ((damaged, "damaged"), (junk, "ONNX Runtime"), (tmp_path, "no manifest.json")):
        result = cli("publish", folder, "--zoo", zoo)
        assert result.code == 1 and cause in result.err
    assert not zoo.exists()


def test_a_damaged_index_is_never_overwritten(cli, tmp_path, zoo):
    add(zoo, tmp_path / "a")
    (zoo / "index.json").write_text("{")
    before = tree(zoo)
    result = cli("publish", toy_version(tmp_path / "b", slope=2), "--zoo", zoo)
    assert result.code == 1 and "index.json is damaged" in result.err
    assert tree(zoo) == before


def test_a_lost_index_is_refused_and_rebuilt(cli, tmp_path, zoo):
    for slope in (1, 2, 3):
        add(zoo, tmp_path / str(slope), slope=slope)
    (zoo / "index.json").unlink()
    (zoo / "toy/2/text.onnx").write_bytes(b"")
    before = tree(zoo)
    refused = cli("publish", toy_version(tmp_path / "4", slope=4), "--zoo", zoo)
    assert refused.code == 1 and tree(zoo) == before
    rebuilt = cli(*shlex.split(refused.err.rpartition(": outlen ")[2]), "--json")
    assert rebuilt.json["added"] == ["toy:1", "toy:3"] and "toy:2 was left out" in rebuilt.err
    assert cli("publish", tmp_path / "3", "--zoo", zoo, "--json").json["new"] is False
    assert cli("publish", tmp_path / "4", "--zoo", zoo, "--json").json["version"] == 4
    assert cli("zoo", "reindex", "--zoo", tmp_path / "elsewhere").code == 1


def test_a_first_publish_that_is_killed_is_not_taken_for_a_lost_index(cli, tmp_path, zoo):
    run = toy_version(tmp_path / "run")
    assert subprocess.run([sys.executable, "-c", _KILLED, zoo, run, "9"]).returncode == 9
    assert (zoo / "toy/1/manifest.json").exists()
    assert cli("publish", run, "--zoo", zoo, "--json").json["new"] is True


@pytest.mark.parametrize(("own", "warns"), [(0.4, False), (0.2, True), (None, True)])
def test_export_says_what_the_variant_is_worth(cli, tmp_path, own, warns):
    metrics = {"text": {"tau": 0.6}, "lexical19": {"tau": own}, "prompt_length": {"tau": 0.2}}
    result = cli("zoo", "export", toy_version(tmp_path / "run", metrics=metrics), "--out", tmp_path / "model.onnx")
    assert ("Warning" in result.err) is warns
    assert own is None or all(f"{tau:.2f}" in result.out for tau in (own, 0.2, 0.6))


def test_concurrent_publishers_each_get_a_version(cli, tmp_path, zoo):
    shared = toy_version(tmp_path / "shared", slope=99)
    slopes = [[1 + 5 * process + n for n in range(5)] for process in range(4)]
    batches = [[shared, *(toy_version(tmp_path / f"run{slope}", slope=slope) for slope in row)] for row in slopes]
    given = publish_at_once(zoo, batches)
    assert [versions[0] for versions in given] == [1] * 4
    for row, versions in zip(slopes, given, strict=True):
        assert [outlen.load(f"toy:{n}", zoo=zoo).predict("x").expected_tokens for n in versions[1:]] == row
    assert len(tree(zoo)) == 3 + 21 * len(FILES)


_KILLED = """
import os, sys
from pathlib import Path
from outlen.zoo.resolve import writable_zoo
from outlen.zoo.publish import publish

left = int(sys.argv[3])
def fsync(descriptor):
    global left
    if (left := left - 1) < 0:
        os._exit(9)
os.fsync = fsync
publish(Path(sys.argv[2]), writable_zoo(sys.argv[1]))
"""


@pytest.mark.parametrize("step", [0, 4, 6, 8], ids=["first file", "last file", "renamed", "index staged"])
@pytest.mark.parametrize("then", ["same", "other"])
def test_a_killed_publisher_leaves_nothing_visible(cli, tmp_path, zoo, step, then):
    add(zoo, tmp_path / "first")
    run = toy_version(tmp_path / "same", slope=20)
    toy_version(tmp_path / "other", slope=30)
    assert subprocess.run([sys.executable, "-c", _KILLED, zoo, run, str(step)]).returncode == 9
    assert outlen.load("toy", zoo=zoo).version == 1
    assert cli("zoo", "verify", "--zoo", zoo).code == 0

    version = cli("publish", tmp_path / then, "--zoo", zoo, "--json").json["version"]
    assert version == (3 if then == "other" and step >= 6 else 2)
    assert outlen.load("toy", zoo=zoo).predict("x").expected_tokens == (20 if then == "same" else 30)
    assert not list(zoo.rglob(".*"))


def test_publishing_and_loading_need_only_the_base_install(tmp_path, zoo):
    script = f"""
import json, sys
import outlen
from outlen.cli import main
outlen.load({str(toy_version(tmp_path / "run"))!r})
try:
    main(["publish", {str(tmp_path / "run")!r}, "--zoo", {str(zoo)!r}])
except SystemExit as stopped:
    assert not stopped.code
outlen.follow("toy", zoo={str(zoo)!r}).predict("x")
import outlen.release.promotion, outlen.zoo.stores.web
print(json.dumps(list(sys.modules)))
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    extras = {"fsspec", "s3fs", "botocore", "aiohttp", "mlflow", "pandas", "sklearn", "scipy", "xgboost", "onnx"}
    extras |= {"jinja2", "yaml"}
    assert not extras & set(json.loads(output.splitlines()[-1]))
