"""Nothing that leaves the home can confirm a prompt."""

import pickle

import numpy as np
import pytest

import outlen
from outlen.model.graph.tokens import term_keys
from outlen.sklearn import LengthRegressor
from outlen.traces.record import prompt_key
from outlen.training.fit.base import read_ranker
from outlen.zoo.hashes import hashed
from support.training import traffic


def keys_of(rows):
    return hashed(prompt_key(row["prompt"]) for row in rows)


def test_a_runs_files_hold_no_digest_of_a_prompt(trained):
    rows = traffic(60)
    run, other = trained(rows), trained([row | {"prompt": row["prompt"] + "?"} for row in rows])
    assert "prompts.hashes" not in [*run.manifest.files, *(path.name for path in run.path.iterdir())]
    assert run.manifest.data.fingerprint == other.manifest.data.fingerprint
    assert sum(outlen.load(run).trained_on(row["prompt"] for row in rows)) == run.manifest.data.train_rows


def test_a_private_bases_hashes_stay_at_home_even_when_hashes_are_published(trained):
    old, new = traffic(300), traffic(50, 1)
    run = trained(new, base=trained(old, domain="private"), domain="shared")
    assert run.manifest.training["method"] in ("adapt", "rescale")
    assert sum(outlen.load(run).trained_on(row["prompt"] for row in old)) > 200
    outlen.publish(run, prompt_hashes=True)
    published = np.frombuffer(outlen.load("shared").read("prompts.hashes"), "<u4")
    assert np.isin(keys_of(new), published).sum() == len(published) == run.manifest.data.train_rows


def test_a_base_from_another_home_is_used_and_the_overlap_is_called_unknown(trained, tmp_path, monkeypatch):
    base = trained(traffic(60), out=tmp_path / "base")
    monkeypatch.setenv("OUTLEN_HOME", str(tmp_path / "elsewhere"))
    for fields in ({}, {"time": "2020-01-01T00:00:00Z"}):
        run = trained(traffic(60, 1, **fields), base=base)
        assert run.manifest.training["base"] and any("overlap is unknown" in note for note in run.notes)


def test_a_pickled_estimator_holds_no_hashes(tmp_path):
    rows = traffic(60)
    X, y = [row["prompt"] for row in rows], [row["output_tokens"] for row in rows]
    fitted = LengthRegressor(base=None, held_out=0).fit(X, y)
    assert np.unique(keys_of(rows))[:4].tobytes() not in pickle.dumps(fitted)
    assert all(outlen.load(fitted.save(tmp_path / "run", "asks")).trained_on(X))


@pytest.mark.parametrize("endings", [[""], [f" Today is day {n}." for n in range(6)], ["", None]])
def test_a_secret_in_a_shared_system_prompt_gets_no_weight(trained, endings):
    secret = "You are a shop's assistant. Be kind, and do it in a line or two. The discount code is TULIP4821."
    systems = ["Write a long poem." if ending is None else secret + ending for ending in endings]
    run = trained([row | {"system": systems[n % len(systems)]} for n, row in enumerate(traffic(90))])
    words = read_ranker((run.path / "request.onnx").read_bytes()).words["system"]
    assert not np.isin(list(term_keys(["TULIP", "4821", "TULIP4821", "is TULIP"]).values()), words.keys).any()
