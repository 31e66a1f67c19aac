import itertools

import pytest

import outlen
from support.training import save


@pytest.fixture
def no_extras(monkeypatch):
    """Skip MLflow and the report, which take most of a small run's time and have tests of their own."""
    monkeypatch.setattr("outlen.training.run.track", lambda *_: None)
    monkeypatch.setattr("outlen.training.run.write_run_report", lambda *_: None)


@pytest.fixture
def trained(tmp_path, no_extras):
    """Train on rows; from scratch and untuned, unless told otherwise."""
    numbers = itertools.count()

    def train(rows, **options):
        return outlen.train(save(tmp_path / f"{next(numbers)}.jsonl", rows), **{"base": None, "trials": 0} | options)

    return train
