import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest

from outlen.common import jsontext
from outlen.common.times import now, parse_age
from outlen.errors import UsageError
from outlen.importing.read import ReadReport, iter_traces
from outlen.importing.select import choose
from outlen.traces import store
from outlen.traces.prune import Pruned, prune
from outlen.traces.record import Trace
from outlen.traces.store import TraceWriter, default_file
from support.traces import jsonl, save

OLD = Trace(time="2020-01-01T00:00:00.000Z", prompt="old", output_tokens=1)


def fresh(prompt):
    return Trace(time=now(), prompt=prompt, output_tokens=1)


def prompts(path):
    return [trace.prompt for trace in iter_traces(path)]


def test_files_are_private(home):
    with TraceWriter(default_file("x")) as writer:
        writer.write(fresh("half an emoji \ud83d"))
    assert [path.stat().st_mode & 0o777 for path in (home, writer.path.parent, writer.path)] == [0o700, 0o700, 0o600]
    assert prompts(writer.path) == ["half an emoji \ufffd"]


def test_a_half_written_line_spoils_only_itself(tmp_path):
    path = save(tmp_path / "a.jsonl", '{"format_version":1,"prompt":"Cut')
    TraceWriter(path).write(fresh("a"))
    report = ReadReport()
    assert [trace.prompt for trace in iter_traces(path, report=report)] == ["a"]
    assert "line 1: skipped 1 row: cut off" in report.lines()[0]


def test_a_full_disk_leaves_no_half_line(tmp_path):
    resource = pytest.importorskip("resource")
    writer = TraceWriter(tmp_path / "a.jsonl")
    writer.write(fresh("a"))
    before, limit = writer.path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 20, limit[1]))
    try:
        with pytest.raises(OSError, match=r"a\.jsonl"):
            writer.write(fresh("b"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    assert writer.path.read_bytes() == before


def test_what_is_written_can_be_read_however_long(tmp_path, monkeypatch):
    monkeypatch.setattr(jsontext, "MAX_RECORD", 6400)
    TraceWriter(tmp_path / "a.jsonl").write(fresh("start" + "\0" * 6000 + "end"))
    (trace,) = iter_traces(tmp_path / "a.jsonl")
    assert (trace.prompt[:5], trace.prompt[-3:], trace.clipped) == ("start", "end", True)


def test_ages():
    assert [parse_age(age) for age in ("30d", "1.5h", "2w", "90s")] == [2_592_000, 5400, 1_209_600, 90]
    for age in ("30", "-1d", "1M", "soon"):
        with pytest.raises(UsageError):
            parse_age(age)


def test_prune_command(cli):
    for domain in "xy":
        TraceWriter(default_file(domain)).write_many([OLD, fresh("new")])
    undated = jsonl({"prompt": "undated", "output_tokens": 1, "odd": 1.50})
    with default_file("x").open("a") as file:
        file.write(undated + '{"format_version":1,"time":"2020-01-01T00:00:00.000Z","prompt":"cut off and old')
    assert cli("traces", "prune", "--older-than", "30d", "--dry-run", "--json").json["removed"] == 3
    result = cli("traces", "prune", "--older-than", "30d", "--domain", "x", "--json").json
    assert (result["removed"], result["kept"], result["undated"]) == (2, 2, 1)
    assert default_file("x").read_text().endswith(undated)
    assert default_file("x").stat().st_mode & 0o777 == 0o600
    assert list(default_file("x").parent.iterdir()) == [default_file("x")]
    assert prompts(default_file("y")) == ["old", "new"]
    assert cli("traces", "prune").code == 2
    assert cli("traces", "prune", "--older-than", "1d", "--domain", "typo").code == 1


def test_prune_refuses_other_formats(cli, tmp_path):
    path = save(tmp_path / "a.csv", "time,prompt\n2020-01-01,old\n")
    assert "not a trace file" in cli("traces", "prune", path, "--older-than", "1d").err


def test_a_trace_appended_in_the_middle_of_a_prune_stays(tmp_path, monkeypatch):
    writer = TraceWriter(tmp_path / "a.jsonl")
    writer.write_many([OLD, fresh("before")])
    waiting = [fresh("during")]
    monkeypatch.setattr(store, "_sync", lambda file: writer.write(waiting.pop()) if waiting else file.flush())
    prune([writer.path], 3600)
    writer.write(fresh("after"))
    assert prompts(writer.path) == ["before", "during", "after"]


def test_two_collectors_and_constant_pruning_lose_nothing(tmp_path):
    script = """
import sys
from outlen.common.times import now
from outlen.traces.record import Trace
from outlen.traces.store import TraceWriter
writer = TraceWriter(sys.argv[1])
for n in range(400):
    writer.write(Trace(time=now(), prompt=f"{sys.argv[2]}{n}", output_tokens=n, system="x" * 20 * n))
    writer.write(Trace(time="2020-01-01T00:00:00Z", prompt="old", output_tokens=1))
"""
    path = tmp_path / "a.jsonl"
    collectors = [subprocess.Popen([sys.executable, "-c", script, path, name]) for name in "ab"]
    removed = 0
    while any(collector.poll() is None for collector in collectors):
        removed += prune([path], 86400).removed
    assert removed + prune([path], 86400).removed == 800
    assert sorted(prompts(path)) == sorted(f"{name}{n}" for name in "ab" for n in range(400))


def test_a_prune_must_be_told_what_to_delete(tmp_path):
    with pytest.raises(UsageError, match="--where"):
        prune([save(tmp_path / "a.jsonl", jsonl({"prompt": "a"}))])


def test_a_time_in_the_future_is_unknown_and_never_pruned(tmp_path):
    def ahead(**span):
        return Trace(time=(datetime.now(UTC) + timedelta(**span)).isoformat(), prompt=str(span), output_tokens=1)

    skewed, wrong = ahead(seconds=30), ahead(hours=1)
    assert skewed.timestamp and wrong.timestamp is None
    TraceWriter(path := tmp_path / "a.jsonl").write_many([OLD, skewed, wrong])
    assert choose([path], None, (), since="1d").traces == [skewed]
    assert prune([path], 3600) == Pruned(removed=1, kept=2, undated=1)


def test_prune_by_field_from_the_command_line(cli, tmp_path):
    path = tmp_path / "t.jsonl"
    TraceWriter(path).write_many(Trace(prompt=name, model=name, output_tokens=4) for name in "ab")
    assert cli("traces", "prune", path, "--where", "model=a").out == "Deleted 1 trace, leaving 1 in 1 file.\n"
    assert [trace.prompt for trace in iter_traces(path)] == ["b"]


def test_a_prune_reads_every_line_that_the_reader_does(tmp_path):
    row = b'{"prompt": "Caf%b", "output_tokens": 1, "client": "a"%b\n'
    path = save(tmp_path / "a.jsonl", row % (b"\xc3", b"}") + row % (b"e", b",}") + row % (b"e", b"},"))
    assert len(prompts(path)) == prune([path], where=["client=a"]).removed == 3
