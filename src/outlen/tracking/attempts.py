"""Each refresh's attempt as an MLflow run. It holds no files: a model that wins is in the zoo."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from outlen.tracking.client import connect, experiment_id, is_local
from outlen.tracking.runs import log_values
from outlen.tracking.uri import tracking_uri

if TYPE_CHECKING:
    from mlflow import MlflowClient

KEPT_RUNS = 200
"""For each domain, in the local database. A team's server is its keeper's to tidy."""


def log_attempt(domain: str, tags: Mapping[str, str], params: Mapping[str, Any], numbers: Mapping[str, Any]) -> str:
    with connect() as client:
        experiment = experiment_id(client, f"outlen/{domain}")
        named = {"outlen.refresh": domain} | {f"outlen.{key}": value[:1000] for key, value in tags.items()}
        run = str(client.create_run(experiment, tags=named, run_name=f"refresh: {tags['outcome']}").info.run_id)
        log_values(client, run, params, [(0, numbers)])
        client.set_terminated(run, "FAILED" if tags["outcome"] == "failed" else "FINISHED")
        if is_local(tracking_uri()):
            _forget_old(client, experiment, domain)
        return run


def _forget_old(client: "MlflowClient", experiment: str, domain: str) -> None:
    from mlflow.entities import ViewType

    runs = client.search_runs([experiment], f"tags.`outlen.refresh` = '{domain}'", ViewType.ALL, 2 * KEPT_RUNS)
    for run in runs[KEPT_RUNS:]:  # the newest come first
        # `delete_run` only hides a run, and `mlflow gc` would also purge experiments that the user has hidden.
        client._tracking_client.store._hard_delete_run(run.info.run_id)
