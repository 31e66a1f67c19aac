"""Nothing that leaves a home can confirm a prompt, and scores still leave out what was trained on."""

import pickle
import shutil
from pathlib import Path

import pytest
from msgspec.structs import replace

import outlen
from outlen.traces.grouping import request_key
from outlen.zoo.hashes import data_fingerprint, hashed, keep_hashes
from outlen.zoo.manifest import Data
from outlen.zoo.removal import remove_hashes
from outlen.zoo.stores.folder import Folder
from outlen.zoo.version import read_manifest, sha256
from support.evaluation import mark_trained, toy_traces, write_traces
from support.toy import toy_version
from support.zoo import faulty_web, tree

DIGEST_OF_PROMPTS = "8a9ca4fffeaccdc4"
BEFORE, AFTER = "2025-12-01T00:00:00Z", "2026-02-01T00:00:00Z"
TRACES = toy_traces(100)


@pytest.fixture
def run(tmp_path):
    """A run as earlier releases wrote it, with the hashes in its folder."""
    folder = toy_version(tmp_path / "run", data=Data(fingerprint=DIGEST_OF_PROMPTS))
    mark_trained(folder, TRACES[:30])
    return folder


@pytest.fixture
def leaks(run):
    hashes = (run / "prompts.hashes").read_bytes()

    def found_in(given):
        data = given if isinstance(given, bytes) else b"".join(filter(None, tree(given).values()))
        return [one for one in (hashes, sha256(hashes).encode(), DIGEST_OF_PROMPTS.encode()) if one in data]

    assert len(found_in(run)) == 3
    return found_in


def test_nothing_that_is_shared_holds_a_digest_of_prompts(cli, tmp_path, run, leaks):
    assert cli("publish", run, "--zoo", tmp_path / "zoo").code == 0
    assert cli("zoo", "pull", run, "--out", tmp_path / "pulled").code == 0
    assert leaks(tmp_path / "zoo") == leaks(tmp_path / "pulled") == []
    for model in (outlen.load(run), outlen.load("toy", zoo=tmp_path / "zoo")):
        assert sum(model.trained_on(TRACES)) == 30
        assert leaks(pickle.dumps(model)) == []
    assert cli("zoo", "verify", tmp_path / "pulled").code == 0


def test_the_fingerprint_depends_on_lengths_and_on_no_text():
    assert data_fingerprint(TRACES) == data_fingerprint(replace(one, prompt="", system="x") for one in TRACES[::-1])
    assert data_fingerprint(TRACES) != data_fingerprint([replace(TRACES[0], output_tokens=1), *TRACES[1:]])


def test_the_home_knows_its_rows_and_elsewhere_dates_decide(cli, tmp_path, home, run, monkeypatch):
    zoo = tmp_path / "zoo"
    cli("publish", run, "--zoo", zoo, "--name", "renamed")
    shutil.rmtree(run)

    def evaluate(time):
        file = write_traces(tmp_path / "traces.jsonl", toy_traces(100, time=time))
        found = cli("evaluate", "renamed", file, "--zoo", zoo, "--json").json
        return found["rows"], found["trained_on_rows"], "overlap is unknown" in " ".join(found["notes"])

    assert evaluate(None) == (70, 30, False)
    assert [path.stat().st_mode & 0o077 for path in (home / "prompt-hashes").iterdir()] == [0]
    monkeypatch.setenv("OUTLEN_HOME", str(tmp_path / "elsewhere"))
    assert evaluate(lambda row: BEFORE if row < 40 else AFTER) == (60, None, False)
    assert evaluate(lambda row: BEFORE if row < 40 else None) == (60, None, True)
    assert evaluate(BEFORE) == (100, None, True)
    refused = cli("zoo", "promote", "renamed", "production", "--traces", tmp_path / "traces.jsonl", "--zoo", zoo)
    assert refused.code == 1 and "Give newer traces" in refused.err


def test_hashes_are_published_on_request_from_the_home_that_has_them(cli, tmp_path, run, monkeypatch):
    cli("publish", run, "--zoo", tmp_path / "private")
    version = tmp_path / "private/toy/1"
    assert cli("publish", version, "--zoo", tmp_path / "open", "--prompt-hashes").code == 0
    monkeypatch.setenv("OUTLEN_HOME", str(tmp_path / "elsewhere"))
    assert sum(outlen.load("toy", zoo=tmp_path / "open").trained_on(TRACES)) == 30
    refused = cli("publish", version, "--zoo", tmp_path / "other", "--prompt-hashes")
    assert refused.code == 1 and "that trained it" in refused.err
    assert "zoo remove-hashes" in cli("publish", version, "--zoo", tmp_path / "open").err


def test_a_private_bases_hashes_count_at_home_and_are_never_published(cli, tmp_path):
    run = toy_version(tmp_path / "run")
    own, inherited = (hashed(map(request_key, part)).tobytes() for part in (TRACES[:10], TRACES[10:30]))
    keep_hashes(read_manifest(run), own, inherited)
    cli("publish", run, "--zoo", tmp_path / "zoo", "--prompt-hashes")
    assert (tmp_path / "zoo/toy/1/prompts.hashes").read_bytes() == own
    assert sum(outlen.load("toy", zoo=tmp_path / "zoo").trained_on(TRACES)) == 30


def test_hashes_are_taken_out_of_a_shared_zoo_and_its_caches(cli, tmp_path, home, run, leaks):
    zoo = tmp_path / "zoo"
    cli("publish", run, "--zoo", zoo, "--prompt-hashes")
    cli("zoo", "promote", "toy:1", "production", "--zoo", zoo)
    with faulty_web(zoo) as server:
        before = outlen.load("toy@production", zoo=server.url).predict("Why?")
        assert leaks(home / "cache")
        assert cli("zoo", "remove-hashes", "--zoo", zoo, "--json").json["changed"] == ["toy:1"]
        model = outlen.load("toy@production", zoo=server.url)
    assert leaks(zoo) == leaks(home / "cache") == []
    assert (model.version, model.predict("Why?"), sum(model.trained_on(TRACES))) == (1, before, 30)
    assert cli("zoo", "remove-hashes", "--zoo", zoo, "--json").json["changed"] == []
    assert cli("zoo", "remove-hashes", "--zoo", tmp_path / "typo").code == 1


def test_an_interrupted_removal_is_finished_by_the_next(cli, tmp_path):
    zoo = shutil.copytree(Path(__file__).parents[1] / "fixtures/format1/zoo", tmp_path / "zoo")

    class Interrupted(Folder):
        def update(self, change):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        remove_hashes(Interrupted(zoo))
    assert cli("zoo", "remove-hashes", "--zoo", zoo).code == 0
    assert cli("zoo", "verify", "--zoo", zoo).code == 0
    assert not list(zoo.rglob("prompts.hashes"))
