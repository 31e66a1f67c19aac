"""Command lines that could be misread are usage errors, in every command."""

import dataclasses

import pytest
import typer
from typer.core import TyperOption

from outlen.cli import app
from outlen.proxy import server
from outlen.proxy.options import ServeOptions


def options_of_one_value(command, path=()):
    for name, inner in getattr(command, "commands", {}).items():
        yield from options_of_one_value(inner, path if inner.hidden else (*path, name))
    flags = [p.opts[0] for p in command.params if isinstance(p, TyperOption) and not (p.is_flag or p.multiple)]
    if flags:
        yield pytest.param(path, flags[0], id=" ".join(path))


@pytest.mark.parametrize(("command", "flag"), list(options_of_one_value(typer.main.get_command(app))))
def test_an_option_of_one_value_cannot_be_given_twice(cli, command, flag):
    result = cli(*command, flag, "a", f"{flag}=b")
    assert result.code == 2 and f"{flag} is given twice" in result.err


@pytest.fixture
def served(monkeypatch):
    """The options that `serve` was started with."""
    found = []

    def serve(options, notices, config):
        found.append(options)
        raise typer.Exit

    monkeypatch.setattr(server, "serve", serve)
    return found


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--priority user:a=low user:b@example.com=low", "Repeat --priority before each"),
        ("--allow-high key:one key:hunter2", "Repeat --allow-high before each"),
        ("--allow-host a.example b.example:8080", "Repeat --allow-host before each"),
        ("--listen 127.0.0.1:0 127.0.0.1:8082", "--listen is followed by two values"),
        ("--slots=2 http://127.0.0.1:8082", "--slots is followed by two values"),
        ("--shadow http://127.0.0.1:8082", "unexpected extra argument"),
        ("chat:3", "The predictor goes after --model"),
        ("user:b@example.com=low", "is not an http(s) address"),
    ],
)
def test_a_second_value_is_never_taken_for_a_backend(cli, served, line, message):
    result = cli("serve", "--backend", "http://127.0.0.1:8081", *line.split())
    assert result.code == 2 and message in result.err and "hunter2" not in result.err
    assert not served


def test_backends_follow_one_flag_or_several_in_their_order(cli, served):
    line = "--backend=http://127.0.0.1:1 localhost:8082 --priority a=low --priority b=low --backend http://127.0.0.1:3"
    assert cli("serve", *line.split()).code == 0
    assert served[0].backend == ["http://127.0.0.1:1", "localhost:8082", "http://127.0.0.1:3"]
    assert served[0].priority == ["a=low", "b=low"]


def test_a_prompt_may_follow_an_option_or_look_like_one(cli):
    assert cli("predict", "bundled/general", "--variant", "text", "Why?").code == 0
    assert cli("predict", "bundled/general", "--variant", "text", "--", "--variant").code == 0


def test_every_option_of_serve_reaches_the_server():
    flags = {parameter.name for parameter in typer.main.get_command(app).commands["serve"].params}
    assert flags - {"config", "as_json"} == {field.name for field in dataclasses.fields(ServeOptions)}
