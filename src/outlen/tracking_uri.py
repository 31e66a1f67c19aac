"""Where MLflow runs and registered models go."""

import os
from pathlib import Path

from outlen.home import home, private_dir


def tracking_uri() -> str:
    """`$MLFLOW_TRACKING_URI`, or else the local database."""
    return os.environ.get("MLFLOW_TRACKING_URI") or local_uri()


def local_uri() -> str:
    """The SQLite database under the home. The home is created here, since MLflow would not make it private."""
    return f"sqlite:///{(private_dir(home()) / 'mlflow.db').as_posix()}"


def artifact_root() -> Path:
    """Where runs keep their files when no server stores them. MLflow's own default is the working folder."""
    return home() / "mlflow-artifacts"
