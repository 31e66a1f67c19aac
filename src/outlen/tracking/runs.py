"""Recording a run in MLflow."""

import logging
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from outlen.errors import OutlenError
from outlen.tracking.uri import artifact_location, tracking_uri
from outlen.zoo.manifest import MANIFEST, Manifest
from outlen.zoo.version import REPORT, write_version


def _flat(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}.")
        elif value is not None:
            yield prefix + key, value


def track(folder: Path, manifest: Manifest, trials: Sequence[Mapping[str, Any]]) -> Manifest:
    """Log a finished run, and write the MLflow run's id into its manifest. Raises whatever MLflow raises."""
    # MLflow's defaults would keep a user waiting for minutes on a server that is down.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "20")
    os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")  # an address that the user did not give
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param
    from mlflow.exceptions import MlflowException

    logging.getLogger("mlflow").setLevel(logging.ERROR)
    logging.getLogger("alembic").setLevel(logging.ERROR)
    uri = tracking_uri()
    client = MlflowClient(uri)
    name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or f"outlen/{manifest.domain}"
    if not client.get_experiment_by_name(name):
        with suppress(MlflowException):  # another worker may be creating it too
            client.create_experiment(name, artifact_location(uri))
    if not (experiment := client.get_experiment_by_name(name)):
        raise OutlenError(f"The experiment {name} could not be created.")
    experiment_id = experiment.experiment_id
    if experiment.lifecycle_stage == "deleted":  # its name stays taken
        client.restore_experiment(experiment_id)

    facts, now = manifest.training, int(time.time() * 1000)
    params = {
        **{key: facts[key] for key in ("method", "seed", "trials", "params")},
        "base": facts["base"] or "none",
        "domain": manifest.domain,
        "thresholds": manifest.thresholds,
        "default_variant": manifest.default_variant,
        "data": {
            key: getattr(manifest.data, key) for key in ("fingerprint", "rows", "train_rows", "test_rows", "split")
        },
        "libraries": manifest.libraries,
    }
    series = [(0, {**manifest.metrics, "cross_validation": facts["cross_validation"]})]
    series += [(trial["number"], {"trial": {"tau": trial["tau"], **trial["settings"]}}) for trial in trials]
    metrics = [
        Metric(key, value, now, step)
        for step, values in series
        for key, value in _flat(values)
        if isinstance(value, int | float)
    ]

    # `mlflow run` has already made a run for its entry point.
    run = os.environ.get("MLFLOW_RUN_ID") or client.create_run(experiment_id, run_name=folder.name).info.run_id
    try:
        taken = client.get_run(run).data.params
        new = [Param(key, str(value)) for key, value in _flat(params) if key not in taken]
        client.log_batch(run, metrics, new)
        manifest = write_version(folder, replace(manifest, mlflow_run=run))
        for file in (*manifest.files, MANIFEST, REPORT):
            if (folder / file).exists():
                client.log_artifact(run, str(folder / file))
        client.log_dict(run, {"trials": list(trials)}, "trials.json")
    except BaseException:
        client.set_terminated(run, "FAILED")
        raise
    client.set_terminated(run)
    return manifest
