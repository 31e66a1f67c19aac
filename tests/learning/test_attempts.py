"""What refreshes leave in MLflow."""

import sqlite3
from contextlib import closing

import pytest
from mlflow.entities import ViewType

from outlen.learning import attempts
from outlen.training.tracking import client

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.mark.real
def test_attempts_are_mlflow_runs_and_only_the_latest_stay(monkeypatch, home):
    monkeypatch.setattr(attempts, "KEPT_RUNS", 2)
    monkeypatch.setattr(attempts, "PURGE_BATCH", 2)
    with client.connect() as mlflow:
        experiment = client.experiment_id(mlflow, "outlen/chat")
        own = mlflow.create_run(experiment, start_time=1).info.run_id
        mlflow.delete_run(own)  # what the user has hidden can still be restored afterwards
        hidden = mlflow.create_experiment("hidden")
        mlflow.delete_experiment(hidden)
        model = mlflow.create_logged_model(experiment).model_id
        mlflow.delete_logged_model(model)
        runs = [attempts.log_attempt("chat", {"outcome": "kept"}, {}, {"present": {"tau": n}}, n + 1) for n in range(4)]
        left = mlflow.search_runs([experiment], run_view_type=ViewType.ALL)
        experiments = {one.name for one in mlflow.search_experiments(ViewType.ALL)}
    assert experiments == {"Default", "outlen/chat", "hidden"}
    with closing(sqlite3.connect(home / "mlflow.db")) as database:  # the client shows no hidden model
        assert database.execute("select model_id from logged_models").fetchall() == [(model,)]
    assert [run.info.run_id for run in left] == [runs[3], runs[2], own]
    assert (left[0].data.metrics, left[0].info.start_time) == ({"present.tau": 3}, 4000)


@pytest.mark.real
def test_a_teams_server_shows_only_the_latest_attempts(monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path / 'team.db'}")
    monkeypatch.setattr(attempts, "KEPT_RUNS", 2)
    monkeypatch.setattr(attempts, "PURGE_BATCH", 2)
    with client.connect() as mlflow:
        experiment = client.experiment_id(mlflow, "outlen/chat")
        own = mlflow.create_run(experiment, start_time=1).info.run_id
        runs = [attempts.log_attempt("chat", {"outcome": "kept"}, {}, {}, n + 1) for n in range(5)]
        assert [run.info.run_id for run in mlflow.search_runs([experiment])] == [runs[4], runs[3], runs[2], own]
