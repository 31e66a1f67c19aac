"""Where MLflow runs and registered models go."""

import os
from pathlib import Path

from outlen.common.home import home, private_dir


def tracking_uri() -> str:
    """`$MLFLOW_TRACKING_URI`, or else the local database."""
    return os.environ.get("MLFLOW_TRACKING_URI") or local_uri()


def local_uri() -> str:
    """The SQLite database under the home. The home is created here, since MLflow would not make it private."""
    return f"sqlite:///{(private_dir(home()) / 'mlflow.db').as_posix()}"


def artifact_root() -> Path:
    """Where runs keep their files when no server stores them. MLflow's own default is the working folder."""
    return home() / "mlflow-artifacts"


def artifact_location(uri: str) -> str | None:
    """For a new experiment: a private local folder when `uri` is a bare database, and else the server's choice."""
    is_database = uri.startswith(("sqlite", "postgres", "mysql", "mssql"))
    return private_dir(artifact_root()).as_uri() if is_database else None
