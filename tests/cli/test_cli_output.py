import io
import json
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import msgspec
import pytest
import typer
from rich.console import Console

from outlen.cli import app
from outlen.cli.output import print_json, print_table
from outlen.common.display import Table

TABLE = Table(
    "By [b]client[/b]",
    ["", "mean wait, s", "why"],
    [["[red]a[/red] :smile:\x1b[2J\nb", "1.5 (1 to 2)", "a remark of several words"], ["x" * 90, "12,345", "料理"]],
    remarks=1,
)


def printed(**options):
    console = Console(file=io.StringIO(), color_system=None, markup=False, soft_wrap=True, **options)
    print_table(TABLE, console)
    return console.file.getvalue()


def test_a_piped_table_has_a_line_for_each_row_and_text_stays_text():
    assert printed(width=20).splitlines() == [
        "By [b]client[/b]",
        " " * 92 + "mean wait, s  why",
        "[red]a[/red] :smile:\\x1b[2J b".ljust(92) + "1.5 (1 to 2)  a remark of several words",
        "x" * 90 + "        12,345  料理",
    ]


@pytest.mark.parametrize("width", [1, 20, 80, 120, 200])
def test_a_narrow_terminal_loses_nothing(width):
    text = printed(width=width, force_terminal=True)
    assert sorted(text.split()) == sorted(printed().split())
    assert "1.5 (1 to 2)" in text


def test_records_print_as_json_objects(capsys):
    class Inner(msgspec.Struct):
        path: Path

    @dataclass
    class Outer:
        parts: list[Inner]

    print_json({"result": Outer([Inner(Path("a"))])})
    assert json.loads(capsys.readouterr().out) == {"result": {"parts": [{"path": "a"}]}}


def test_help_lists_every_command_in_the_order_of_use(cli):
    text = cli("--help").out
    listed = re.findall(r"^  ([a-z][a-z-]+)  +[A-Z]", text, re.MULTILINE)
    assert sorted(listed) == sorted(typer.main.get_command(app).commands)
    assert listed[0] == "collect-traces" and "--learn" in text and "..." not in text.partition("\n")[2]


@pytest.mark.parametrize("group", ["zoo", "bench"])
def test_a_groups_help_cuts_no_summary_short(cli, group):
    listed = cli(group, "--help").out.partition("Commands:")[2]
    assert listed and "..." not in listed


def test_help_loads_nothing_heavy():
    code = "import sys, outlen.cli; print(*{'numpy', 'onnxruntime', 'aiohttp', 'jinja2', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []
