"""A zoo of format version 1, which every later release must open. Never regenerate it or edit it.

Its model was trained on zoo-traces.jsonl, whose prompts and lengths are model-written.
"""

import json
import shutil
from pathlib import Path

import pytest

import outlen
from outlen.common.classes import LABELS
from outlen.zoo.version import sha256
from support.training import save, traffic
from support.zoo import add, faulty_web

ZOO = Path(__file__).parents[1] / "fixtures/format1/zoo"


def test_it_is_unchanged_and_verifies(cli):
    assert (
        sha256((ZOO / "index.json").read_bytes()) == "8c76eda143f6f4412c75c29745909828409917d2bf9c261e59c51de0284dfbb6"
    )
    assert [row["model"] for row in cli("zoo", "verify", "--zoo", ZOO, "--json").json["checked"]] == ["kitchen:1"]
    assert "production" in cli("zoo", "list", "--zoo", ZOO).out
    assert "prompt length" in cli("zoo", "show", "kitchen", "--zoo", ZOO).out


@pytest.mark.parametrize("variant", ["text", "lexical19"])
def test_it_predicts_its_vectors(variant):
    with faulty_web(ZOO) as server:
        model = outlen.load("kitchen@production", variant=variant, zoo=server.url)
    vectors = json.loads((ZOO / "kitchen/1/vectors.json").read_bytes())["vectors"]
    assert len(vectors) >= 10
    for vector in vectors:
        got, wanted = model.predict(vector["prompt"]), vector[variant]
        assert got.label == LABELS[wanted["label"]]
        assert got.probabilities == pytest.approx(wanted["probabilities"], abs=1e-3)
        assert got.expected_tokens == pytest.approx(wanted["expected_tokens"], rel=1e-3)
        assert got.p90_tokens == pytest.approx(wanted["p90_tokens"], rel=1e-3)


def test_its_prompt_hashes_still_match():
    prompts = [json.loads(line)["prompt"] for line in (ZOO.parent / "zoo-traces.jsonl").read_bytes().splitlines()]
    model = outlen.load("kitchen", zoo=ZOO)
    assert sum(model.trained_on(prompts)) == model.manifest.data.train_rows == 38


def test_its_model_is_still_known_as_the_same_one(cli, tmp_path):
    zoo = shutil.copytree(ZOO, tmp_path / "zoo")
    assert cli("publish", ZOO / "kitchen/1", "--zoo", zoo, "--json").json["new"] is False


def test_a_promotion_in_it_can_be_rolled_back(cli, tmp_path):
    zoo = shutil.copytree(ZOO, tmp_path / "zoo")
    assert "no earlier version" in cli("zoo", "rollback", "kitchen", "--zoo", zoo).err
    add(zoo, tmp_path / "new", alias="production", name="kitchen")
    assert cli("zoo", "rollback", "kitchen", "--zoo", zoo, "--json").json["version"] == 1


def test_it_can_still_be_a_base(tmp_path, monkeypatch):
    monkeypatch.setattr("outlen.training.run.track", lambda *_: None)
    run = outlen.train(save(tmp_path / "new.jsonl", traffic(60)), base="kitchen@production", zoo=ZOO, trials=0)
    assert run.manifest.training["base"] == "kitchen:1"
    assert "adapt" in run.manifest.training["cross_validation"]["text"]
