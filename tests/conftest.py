import functools
import json
import os
import signal
from dataclasses import dataclass

import pytest
from hypothesis import HealthCheck, settings

import outlen  # noqa: F401  (switches telemetry off before any test imports ONNX Runtime or MLflow)

# Several workers share the cores, and the numeric libraries' spare threads would only spin.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
# Or each of the hundreds of commands that the tests start would compile outlen again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

# A shell starts background jobs with Ctrl-C ignored, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def none_of_the_users_settings(tmp_path_factory):
    """For the whole run, since a module's fixtures start before `home` does."""
    with pytest.MonkeyPatch.context() as patch:
        keys = ("OUTLEN_ZOO_TOKEN", "OUTLEN_ZOO_TOKEN_FOR", "OUTLEN_API_KEY", "OPENAI_API_KEY")
        for name in ("OUTLEN_ZOO", "MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI", *keys):
            patch.delenv(name, raising=False)
        patch.setenv("OUTLEN_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(scope="session", autouse=True)
def one_mlflow_migration():
    """MLflow takes seconds to make an empty database, so the homes of this process get copies of the first."""
    from outlen.training.tracking import client

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(client, "_new_database", functools.cache(client._new_database))
        yield


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """An empty $OUTLEN_HOME for each test."""
    monkeypatch.setenv("OUTLEN_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    """Run `outlen ...` in this process. A traceback fails the test."""
    from outlen.cli import main

    def run(*args):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main([str(arg) for arg in args])
        return Result(stopped.value.code or 0, *capsys.readouterr())

    return run
