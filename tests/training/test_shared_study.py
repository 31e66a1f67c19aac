import os
import subprocess
import sys
import tempfile
from pathlib import Path

import optuna
import pytest
from optuna.trial import TrialState

from support import real
from support.backends import wait_for
from support.training import save, traffic


@pytest.fixture
def postgres():
    programs, port = Path(real.setting("OUTLEN_TEST_POSTGRES_BIN")), real.free_port()
    with tempfile.TemporaryDirectory() as folder:
        options = {"cwd": folder, "stdout": subprocess.DEVNULL}
        if os.geteuid() == 0:  # the server refuses to run as root
            options["user"] = "nobody"
            os.chmod(folder, 0o777)
        subprocess.run([programs / "initdb", "--no-sync", "-A", "trust", "-U", "outlen", "data"], check=True, **options)
        control = [programs / "pg_ctl", "-D", "data", "-l", "log"]
        subprocess.run([*control, "-o", f"-h 127.0.0.1 -p {port} -k '' -F", "start"], check=True, **options)
        yield f"postgresql://outlen@127.0.0.1:{port}/postgres"
        subprocess.run([*control, "-m", "immediate", "stop"], check=True, **options)


@pytest.mark.real
def test_two_workers_share_a_study_that_survives_a_kill_and_resumes(postgres, tmp_path, cli, no_extras):
    common = ["--base", "none", "--storage", postgres, "--study", "shared", "--json"]
    path = save(tmp_path / "t.jsonl", traffic(300))
    # More trials than they can finish, so that both take part however slowly one of them starts.
    command = [sys.executable, "-m", "outlen", "train", path, *common, "--trials", "100000"]
    workers = [subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) for _ in "ab"]
    try:
        for worker in workers:
            assert any(line.startswith("Tuning") for line in worker.stderr)
        study = optuna.load_study(study_name="shared", storage=postgres.replace("://", "+psycopg://"))

        def trials(state=TrialState.COMPLETE):
            return study.get_trials(states=[state])

        wait_for(lambda: len(trials(TrialState.RUNNING)) == 2)
        workers[0].kill()
        at_the_kill = len(trials())
        wait_for(lambda: len(trials()) > at_the_kill + 5)
    finally:
        for worker in workers:
            worker.kill()
            worker.communicate()

    before = {trial.number: trial.params for trial in trials()}
    assert len(set(map(str, before.values()))) >= len(before) - 1  # both may begin with the default settings
    wanted = len(before) + 3
    assert cli("train", path, *common, "--trials", wanted).json["training"]["trials"] == wanted
    assert {trial.number: trial.params for trial in trials()}.items() > before.items()

    refused = cli("train", save(tmp_path / "other.jsonl", traffic(300, 1)), *common)
    assert refused.code == 1
    assert "different data" in refused.err


def test_a_storage_that_is_down_is_named_without_its_password(cli, tmp_path):
    url = f"postgresql://me:secret@127.0.0.1:{real.free_port()}/db"
    result = cli("train", save(tmp_path / "t.jsonl", traffic(50)), "--storage", url, "--study", "s")
    assert result.code == 1
    assert "127.0.0.1" in result.err
    assert "secret" not in result.err
