import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import optuna
import pytest
from optuna.trial import TrialState

from support import real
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
    command = [sys.executable, "-m", "outlen", "train", path, *common, "--trials", "40"]
    victim, survivor = (
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) for _ in "ab"
    )
    try:
        # Whichever is ready first waits for the other, so that both are sure to take part.
        for worker in (victim, survivor):
            assert any(line.startswith("Fitting") for line in worker.stderr)
            worker.send_signal(signal.SIGSTOP)
        study = optuna.load_study(study_name="shared", storage=postgres.replace("://", "+psycopg://"))
        for worker in (victim, survivor):
            worker.send_signal(signal.SIGCONT)
            assert any(line.startswith("Tuning") for line in worker.stderr)
        deadline = time.monotonic() + 60
        while len(study.get_trials(states=[TrialState.RUNNING])) < 2:
            assert time.monotonic() < deadline, "the workers never ran trials at the same time"
        victim.kill()
        assert json.loads(survivor.communicate(timeout=300)[0])["training"]["trials"] == 40
    finally:
        for worker in (victim, survivor):
            worker.kill()
            worker.wait()
    before = study.get_trials(states=[TrialState.COMPLETE])
    assert len({str(trial.params) for trial in before}) >= 39

    assert cli("train", path, *common, "--trials", 43).json["training"]["trials"] == 43
    assert study.get_trials(states=[TrialState.COMPLETE])[:40] == before

    refused = cli("train", save(tmp_path / "other.jsonl", traffic(300, 1)), *common)
    assert refused.code == 1
    assert "different data" in refused.err


def test_a_storage_that_is_down_is_named_without_its_password(cli, tmp_path):
    url = f"postgresql://me:secret@127.0.0.1:{real.free_port()}/db"
    result = cli("train", save(tmp_path / "t.jsonl", traffic(50)), "--storage", url, "--study", "s")
    assert result.code == 1
    assert "127.0.0.1" in result.err
    assert "secret" not in result.err
