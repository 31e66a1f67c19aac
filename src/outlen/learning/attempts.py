"""What a refresh reports, what it remembers between runs, and its record in MLflow."""

import secrets
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from outlen.common.home import check_name, home
from outlen.common.times import now
from outlen.errors import OutlenError
from outlen.learning.judging import Judgement
from outlen.learning.recent import Mark
from outlen.training.tracking.client import connect, experiment_id, is_local, tracking_uri
from outlen.training.tracking.runs import log_values, milliseconds
from outlen.zoo.stores.folder import write_files
from outlen.zoo.version import encode

if TYPE_CHECKING:
    from mlflow import MlflowClient

KEPT_RUNS = 200
"""For each domain."""
PURGE_BATCH = 20
"""Purging starts a process, so it waits until this many runs are due."""
_PURGE_TIMEOUT_S = 600
_STATE = "state.json"
_DEPLOYMENT = "deployment"

Outcome = Literal["promoted", "kept", "waiting", "paused", "failed"]
"""`waiting` is for more traces and `paused` for a person's decision. Neither trains anything."""


@dataclass(frozen=True)
class RefreshAttempt:
    """What one refresh did. Its fields are the keys of `outlen refresh --json`."""

    domain: str
    outcome: Outcome
    reason: str
    model: str | None = None  # the one in production afterwards
    traces: int = 0  # the usable ones that it looked at
    trained_on: int = 0
    comparison: Judgement | None = None
    due_in: int = 0  # further traces, before a learning server tries again
    unfit: bool = False  # it waits because the traces cannot be trained or compared on, and not for their number
    warnings: tuple[str, ...] = ()
    mlflow_run: str | None = None
    time: str = field(default_factory=now)

    def describe(self) -> str:
        """What happened and why, in a few sentences."""
        traces = f"{self.trained_on:,} traces"
        if self.outcome == "promoted":
            return f"Promoted {self.model} to {self.domain}@production, trained on {traces}. {self.reason}"
        if self.outcome == "kept" and self.model:
            return f"Kept {self.model}: a model trained on {traces} did not win. {self.reason}"
        if self.outcome == "failed":
            return f"The training failed. {self.reason}"
        return self.reason


@dataclass(frozen=True)
class State:
    """What a domain's refreshes remember. Losing it costs one needless attempt: all that must last is in the zoo."""

    last: RefreshAttempt | None = None  # the latest that trained
    marks: dict[str, Mark] = field(default_factory=dict)  # how far it got, for each choice of zoo and traces


def state_dir(domain: str) -> Path:
    """The folder of a domain's state, its lock and the candidate that is being published."""
    return home() / "learning" / check_name(domain, "domain")


def deployment_id(domain: str) -> str:
    """A random id that tells this home's refreshes of a domain from any other's. Call it under the refresh lock."""
    file = state_dir(domain) / _DEPLOYMENT
    if not file.exists():
        write_files(file.parent, {file.name: secrets.token_hex(8).encode()})
    return file.read_text("ascii", "replace").strip()


def read_state(domain: str) -> State:
    """The domain's state, or an empty one if its file is missing or damaged."""
    with suppress(OSError, msgspec.DecodeError, UnicodeError):
        return msgspec.json.decode((state_dir(domain) / _STATE).read_bytes(), type=State)
    return State()


def write_state(domain: str, state: State) -> None:
    write_files(state_dir(domain), {_STATE: encode(state)})


def log_attempt(
    domain: str, tags: Mapping[str, str], params: Mapping[str, Any], numbers: Mapping[str, Any], started: float
) -> str:
    """Log an attempt as an MLflow run and return its id. Raises OutlenError if MLflow fails.

    It holds no files, since a model that wins is in the zoo. Nor has it child runs or a dataset, which a purge
    would leave behind.
    """
    with connect() as client:
        experiment = experiment_id(client, f"outlen/{domain}")
        named = {"outlen.refresh": domain} | {f"outlen.{key}": value[:1000] for key, value in tags.items()}
        run = str(
            client.create_run(experiment, milliseconds(started), named, f"refresh: {tags['outcome']}").info.run_id
        )
        log_values(client, run, params, numbers)
        client.set_terminated(run, "FAILED" if tags["outcome"] == "failed" else "FINISHED")
        _delete_old_runs(client, experiment, domain)
        return run


def _delete_old_runs(client: "MlflowClient", experiment: str, domain: str) -> None:
    """Delete the domain's oldest attempts. That only hides them, so `mlflow gc` then purges the local database."""
    from mlflow.entities import ViewType

    uri = tracking_uri()
    view = ViewType.ALL if is_local(uri) else ViewType.ACTIVE_ONLY
    runs = client.search_runs([experiment], f"tags.`outlen.refresh` = '{domain}'", view)
    old = [run.info.run_id for run in runs[KEPT_RUNS:]]  # the newest come first
    if len(old) < PURGE_BATCH:
        return
    for run in old:
        client.delete_run(run)
    if not is_local(uri):  # a team's server is its keeper's to purge
        return
    # Unless it is told which experiments and models to purge, gc purges all that the user has hidden and may want
    # back. So it is given an empty one of each.
    empty_experiment = experiment_id(client, f"outlen/{domain}/purge")
    empty_model = client.create_logged_model(empty_experiment).model_id
    client.delete_logged_model(empty_model)
    client.delete_experiment(empty_experiment)
    command = [sys.executable, "-P", "-m", "mlflow", "gc", "--backend-store-uri", uri, "--tracking-uri", uri]
    command += ["--run-ids", ",".join(old), "--experiment-ids", empty_experiment, "--logged-model-ids", empty_model]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=_PURGE_TIMEOUT_S)
    if done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[2]
        raise OutlenError(f"`mlflow gc` could not delete old attempts: {last_line}")
