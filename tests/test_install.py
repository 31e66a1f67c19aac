"""outlen as users get it: installed outside the checkout, and with its docs."""

import json
import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import typer

import outlen
from outlen.cli import app
from support import real

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    *ROOT.glob("docs/*.md"),
    *ROOT.glob("[a-z]*/README.md"),
    *ROOT.glob("datasets/*/README.md"),
]


def run(*command, cwd, code=0):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == code, result.stdout + result.stderr
    return result


@pytest.mark.real
def test_a_wheel_and_a_git_url_install_and_do_the_main_job(tmp_path):
    real.setting("OUTLEN_TEST_INSTALL")
    run("git", "clone", "--quiet", ROOT, "clone", cwd=tmp_path)
    run(sys.executable, "-m", "build", "--outdir", "dist", "clone", cwd=tmp_path)  # the wheel comes from the sdist
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    (wheel,), command = tmp_path.glob("dist/*.whl"), tmp_path / "env" / "bin" / "outlen"
    pip = [command.with_name("pip"), "install", "--quiet", "-c", ROOT / "constraints.txt"]

    def main_job():
        made = json.loads(run(command, "train", "--domain", "recipes", "--json", cwd=tmp_path).stdout)
        return json.loads(run(command, "publish", made["path"], "--json", cwd=tmp_path).stdout)["version"]

    run(*pip, wheel, cwd=tmp_path)
    told = run(command, "predict", "general", "Hi", cwd=tmp_path).stderr
    assert "the bundled zoo" in told and "native engine" in told and wheel.stat().st_size < 30e6
    assert "the C kernel (" in run(command, "bench", "features", "--sizes", 64, "--seconds", 0.01, cwd=tmp_path).stdout
    assert "pip install '.[train]'" in run(command, "train", "--domain", "recipes", cwd=tmp_path, code=1).stderr

    run(*pip, f"{wheel}[train]", cwd=tmp_path)
    assert main_job() == 1
    run(command.with_name("pip"), "uninstall", "--yes", "outlen", cwd=tmp_path)
    run(*pip, f"git+{(tmp_path / 'clone').as_uri()}", cwd=tmp_path)
    assert main_job() == 1  # the same model again, so no second version


def test_the_bundled_zoo_verifies_and_has_a_recipe_for_each_model(cli):
    assert cli("zoo", "verify", "--zoo", ROOT / "zoo").code == 0
    recipes = [tomllib.loads(path.read_text("utf-8"))["settings"] for path in ROOT.glob("training/*.toml")]
    assert {recipe["domain"] for recipe in recipes} == set(json.loads((ROOT / "zoo/index.json").read_text())["models"])
    for recipe in recipes:
        manifest = outlen.load(recipe["domain"]).manifest
        assert list(manifest.weaknesses) == recipe["weaknesses"]
        assert set(recipe["credits"]) <= set(manifest.credits)
        assert manifest.files["text.onnx"].size < 2_000_000


def test_the_docs_use_only_real_commands_and_flags():
    checked = 0
    for page in PAGES:
        fenced = re.findall(r"```(\w*)\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
        blocks = [block for language, block in fenced if language != "text"]  # which is output
        for line in re.findall(r"^(?:\$ )?outlen (.*)", "".join(blocks).replace("\\\n", " "), re.MULTILINE):
            command, words = typer.main.get_command(app), shlex.split(line.partition(" | ")[0], comments=True)
            assert words[0] in command.commands, (page, line)
            while words and words[0] in getattr(command, "commands", ()):
                command = command.commands[words.pop(0)]
            options = [command, *getattr(command, "commands", {}).values()]  # `traces` has a default subcommand
            known = {flag for each in options for param in each.params for flag in (*param.opts, *param.secondary_opts)}
            assert {word for word in words if word.startswith("--")} <= known, (page, line)
            checked += 1
    assert checked > 40


def test_the_docs_link_only_to_what_exists():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            path = page.parent / target if target else page
            assert path.exists(), (page, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], (page, anchor)
