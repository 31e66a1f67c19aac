"""The manual's commands and Python run as they are shown. Only addresses, placeholders and amounts of work change."""

import os
import re
import shlex
import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path

import mlflow
import openai
import pandas as pd
import pytest

import outlen
from outlen.cli import main
from support.backends import fake_backend
from support.proxy import Running, chat
from support.traces import assistant, batch_request, batch_result, user
from support.training import save, traffic

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("[a-z]*/README.md")),
    *sorted(ROOT.glob("datasets/*/README.md")),
]
QUICKER = {"train": ("--trials", 0), "bench sweep": ("--seconds", 0.2)}


def blocks(page):
    return re.findall(r"^```(sh|bash|python)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def commands(block):
    """The arguments of each `outlen` command in a block of shell."""
    lines = re.findall(r"(?:^|&& )outlen (.*?)(?= \| | && | > |$)", block.replace("\\\n", " "), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def recent(count, seed):
    start = datetime.now(UTC) - timedelta(hours=1)
    rows = traffic(count, seed, model="llama3.2", kind="chat", origin="live", latency_ms=900, queue_ms=100)
    return [row | {"time": (start + timedelta(seconds=n)).isoformat()} for n, row in enumerate(rows)]


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """A folder with the files that the pages name, and a home with two promoted versions of each model."""
    folder = tmp_path_factory.mktemp("reader")
    for seed, name in enumerate(["traces.jsonl", "last-week.jsonl", "requests.jsonl"]):
        save(folder / name, recent(60, seed))
    table = pd.DataFrame(recent(60, 3))
    for name in ("traces.csv", "questions.csv"):
        table.to_csv(folder / name, index=False)
    table.assign(Frage=table["prompt"], Laenge=table["output_tokens"]).to_csv(folder / "log.csv", index=False)
    save(folder / "chat-export.json", [{"messages": [user("Soup?"), assistant("Yes.")]}])
    save(folder / "batch_input.jsonl", [batch_request("a", "Soup?")])
    save(folder / "batch_output.jsonl", [batch_result("a", 12)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OUTLEN_HOME", str(folder / "home"))
        worse = traffic(60, asks={"zib": 900, "zob": 400, "zub": 50})
        runs = [outlen.train(rows, domain="recipes", trials=0) for rows in (worse, recent(60, 5))]
        for seed, name in enumerate(["recipes", "chat"], 6):
            (folder / "home/traces" / name).mkdir(parents=True)
            save(folder / "home/traces" / name / "traces.jsonl", recent(80, seed))
            for run in runs:
                with pytest.raises(SystemExit, match=r"^(0|None)$"):
                    main(["zoo", "promote", outlen.publish(run, name=name).ref, "production"])
        shutil.copytree(runs[0], folder / "trained")
    for tracked in (folder / "home").glob("mlflow.db*"):  # it holds absolute paths
        tracked.unlink()
    return folder


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if any(kind == "python" or commands(block) for kind, block in blocks(page))],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_a_page_runs_from_top_to_bottom(page, prepared, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(prepared, tmp_path, dirs_exist_ok=True))
    if page.parent.name == "mlflow":
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/team.db")
    with fake_backend(models=("llama3.2",)) as backend, fake_backend(models=("llama3.2",)) as replica:
        swaps = {
            r"/tmp/": "",
            r"smollm2:135m": "llama3.2",
            r"http://localhost:8082": replica.url,
            r"http://localhost:\d+": backend.url,
            r"--listen \S+": "",
            r"<the folder that train printed>": "trained",
            r"s3://models/outlen": str(tmp_path / "home/zoo"),
            r"postgresql://\S+": f"sqlite:///{tmp_path}/study.db",
            r"--trials \d+": "--trials 2",
            r"recipes:4": "recipes:2",
            r"(simulate .*(--load|--kv-tokens) \S+)": r"\1 --requests 200 --seeds 2",
        }
        names = {"outlen": outlen, "mlflow": mlflow, "prompts": ["Soup?"], "messages": [user("Soup?")]}
        names["client"] = openai.OpenAI(base_url=f"{backend.url}/v1", api_key="none")
        for kind, block in blocks(page):
            for shown, here in swaps.items():
                block = re.sub(shown, here, block)
            if kind == "python":
                exec(block, names)
            else:
                for words in commands(block):
                    run_command(words, cli)


def run_command(words, cli):
    if words[0] == "serve" or (words[0] == "collect-traces" and "--prompts" not in words):
        with Running(*words, env=os.environ) as proxy:
            route = "/api/chat" if "--backend" in words else "/outlen/predict"
            assert proxy.send(route, chat("Soup?", "llama3.2")).answer().status == 200
        return
    for command, (flag, value) in QUICKER.items():
        if shlex.join(map(str, words)).startswith(command) and flag not in words:
            words = [*words, flag, value]
    result = cli(*words)
    assert result.code == 0, (words, result.err)


def test_the_docs_link_only_to_what_exists():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            path = page.parent / target if target else page
            assert path.exists(), (page, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], (page, anchor)
