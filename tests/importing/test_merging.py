import csv
import io
import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from outlen.importing.files import spreadsheet
from outlen.importing.read import ReadReport, iter_traces
from outlen.traces.record import Trace, to_dict
from outlen.traces.store import domain_files
from support.traces import SHAREGPT, jsonl, pairs, read, save

FORMAT1 = Path(__file__).parents[1] / "fixtures" / "format1" / "traces.jsonl"
TWINS = "prompt,output_tokens\nSoup?,4\nSoup?,4\nStew?,900\n"


def test_format_1_opens_whole():
    """Every later release must pass this. Never edit the fixture."""
    report = ReadReport()
    traces = list(iter_traces(FORMAT1, report=report))
    rows = [json.loads(line) for line in FORMAT1.read_text("utf-8").splitlines()]
    assert report.lines() == []
    assert len(traces[0].extra) == 2
    assert len(rows[0]) == 32
    for trace, row in zip(traces, rows, strict=True):
        written = json.loads(json.dumps(to_dict(trace)))
        derived = {} if "format_version" in row else {"kind": "chat"}
        assert written | {"format_version": 1} == {"format_version": 1, "status": "ok"} | derived | row
    assert [(t.usable, t.censored) for t in traces] == [(True, True), (True, False), (False, False), (True, False)]


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_round_trip_keeps_everything_and_twice_adds_nothing(cli, tmp_path, name):
    assert cli("import", FORMAT1, "--out", tmp_path / name, "--json").json["added"] == 4
    before = (tmp_path / name).read_bytes()
    expected = [replace(trace, origin=trace.origin or "import") for trace in iter_traces(FORMAT1)]
    assert list(iter_traces(tmp_path / name)) == expected
    assert expected[0].origin == "live"
    for source in (FORMAT1, tmp_path / name):
        again = cli("import", source, "--out", tmp_path / name, "--json").json
        assert (again["added"], again["duplicates"]) == (0, 4)
    assert (tmp_path / name).read_bytes() == before
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_our_csv_after_an_afternoon_in_a_spreadsheet(cli, tmp_path):
    cli("import", FORMAT1, "--out", tmp_path / "a.csv")
    header, rows = (tmp_path / "a.csv").read_bytes().decode().split("\r\n", 1)
    traces, told = read(tmp_path / "b.csv", f"{header.replace('_', ' ').title()}\r\n{rows}Total\r\nChecked\r\n")
    assert traces == list(iter_traces(tmp_path / "a.csv"))
    assert "skipped 2" in told


def test_twins_stay_and_a_longer_export_adds_only_its_new_rows(cli, tmp_path):
    first, later = save(tmp_path / "a.csv", TWINS), save(tmp_path / "b.csv", TWINS + "Soup?,4\nPie?,5\n")
    assert cli("import", first, save(tmp_path / "copy.csv", TWINS), "--domain", "d", "--json").json["added"] == 3
    assert cli("import", later, "--domain", "d", "--json").json["added"] == 2
    traces = list(iter_traces(domain_files("d")))
    assert pairs(traces).count(("Soup?", 4)) == 3
    assert {(trace.domain, trace.origin) for trace in traces} == {("d", "import")}
    assert domain_files("d")[0].stat().st_mode & 0o777 == 0o600


def test_estimated_rows_are_known_again_and_answers_are_not_stored(cli, tmp_path):
    source = save(tmp_path / "a.json", [SHAREGPT, {"prompt": "Pie?", "response": "Apple."}])
    assert [cli("import", source, "--json").json["added"] for _ in range(2)] == [3, 0]
    other = save(tmp_path / "b.json", [{"prompt": "Pie?", "response": "Peach."}])
    assert cli("import", other, "--json").json["added"] == 1
    assert "Apple" not in domain_files("general")[0].read_text()


def test_other_domains_are_moved_aloud_or_filtered(cli, tmp_path):
    source = save(tmp_path / "a.jsonl", jsonl(*({"prompt": d, "output_tokens": 1, "domain": d} for d in "ab")))
    assert "1 trace of other domains went into 'a'" in cli("import", source, "--domain", "a").err
    assert cli("import", source, "--domain", "b", "--where", "domain=b", "--json").json["added"] == 1


def test_a_refused_file_adds_nothing(cli, tmp_path):
    newer = save(tmp_path / "b.jsonl", jsonl({"format_version": 2, "prompt": "x", "output_tokens": 1}))
    result = cli("import", save(tmp_path / "a.csv", TWINS), newer, "--domain", "d")
    assert result.code == 1
    assert "format_version 2" in result.err
    assert domain_files("d") == []


def test_someone_elses_file_is_not_written_to(cli, tmp_path):
    source = save(tmp_path / "a.csv", TWINS)
    assert cli("import", source, "--out", source).code == 1
    assert source.read_text() == TWINS


@pytest.mark.parametrize(
    "flags", [("--domain", "../x"), ("--column", "x"), ("--column", "x=y"), ("--encoding", "x"), ("--out", "x.parquet")]
)
def test_wrong_usage(cli, tmp_path, flags):
    assert cli("import", save(tmp_path / "a.csv", TWINS), *flags).code == 2


def test_json_report_has_reasons_and_lines(cli, tmp_path):
    result = cli("import", save(tmp_path / "a.csv", TWINS + "Bad,-1\n"), "--json").json
    assert (result["read"], result["skipped"], result["skipped_rows"][0]["places"]) == (3, 1, [5])


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " =1", "007", "1/2", "TRUE", "'quoted"])
def test_csv_text_stays_text(text):
    line = spreadsheet.encode(to_dict(Trace(prompt=text, model=text, output_tokens=3))).decode()
    assert [cell for cell in next(csv.reader(io.StringIO(line))) if text in cell] == ["'" + text] * 2


@given(st.lists(st.text(st.sampled_from("=+'\",;\t\r\n \ufeff\0é1NAa{}")), min_size=3, max_size=3))
@settings(max_examples=150)
def test_csv_reads_back_the_same(tmp_path, texts):
    trace = Trace(prompt=texts[0], system=texts[1], id=texts[2], output_tokens=3, extra={"note": texts[0]})
    assert read(tmp_path / "a.csv", spreadsheet.HEADER + spreadsheet.encode(to_dict(trace))) == ([trace], "")


def test_base_install_and_standard_input(tmp_path):
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['pyarrow', 'pandas', 'ijson', 'tokenizers']));"
        "from outlen.cli import main; main()"
    )
    files = [save(tmp_path / "a.json", [SHAREGPT]), FORMAT1, "-"]
    command = [sys.executable, "-c", script, "import", "--json"]
    done = subprocess.run([*command, *files], input=TWINS, capture_output=True, text=True)
    assert json.loads(done.stdout)["added"] == 9
    done = subprocess.run([*command, save(tmp_path / "a.parquet", "PAR1")], capture_output=True, text=True)
    assert ".[import]" in done.stderr
