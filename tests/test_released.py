"""A program written against a release keeps working: what was released may only be added to."""

from pathlib import Path

from support.surface import surface

RELEASED = set((Path(__file__).parent / "fixtures" / "surface-821c0a9.txt").read_text().splitlines())


def test_nothing_released_is_gone_or_newly_required(tmp_path):
    present = surface(tmp_path)
    required = {line for line in present | RELEASED if line.startswith("required ")}
    assert sorted(RELEASED - required - present) == []
    commands = {line.split(" ", 1)[1].replace(" ", ".") for line in RELEASED if line.startswith("command ")}
    functions = {line.split()[1] for line in RELEASED if line.startswith("python ")}
    added = [line.split()[1:] for line in required - RELEASED]
    assert [(name, what) for name, what in added if name in (commands if what[0] == "-" else functions)] == []
