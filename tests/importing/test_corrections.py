"""A second import adds what is new, replaces what was corrected, and stores nothing private."""

import json
import os
import subprocess
import sys

import pytest

from outlen.importing.read import ReadReport, iter_traces
from outlen.traces.store import domain_files
from support.traces import jsonl, pairs, read, save

HEADER = "prompt,output_tokens\n"
KEY = "sk-proj-" + "a1B2c3D4" * 4


@pytest.fixture(params=["out.jsonl", "out.csv"])
def target(request, tmp_path):
    return tmp_path / request.param


@pytest.fixture
def add(cli, tmp_path, target):
    """Import a log, and give the numbers of rows added and replaced."""

    def run(name, content, *flags):
        result = cli("import", save(tmp_path / name, content), "--out", target, "--json", *flags).json
        return result["added"], result["replaced"]

    return run


def stored(target):
    return sorted(pairs(iter_traces(target)))


@pytest.mark.parametrize("ids", [("", "", ""), ("1", "2", "3"), ("r1", "r2", "r3")])
def test_an_edited_log_replaces_its_row_and_keeps_twins(add, target, ids):
    log = 'id,prompt,output_tokens\n{},"Soup,\nhot?",4\n{},"Soup,\nhot?",{}\n{},Stew?,9\n'
    assert add("a.csv", log.format(*ids[:2], 4, ids[2])) == (3, 0)
    assert add("a.csv", log.format(*ids[:2], 412, ids[2])) == (0, 1)
    before = target.read_bytes()
    assert add("a.csv", log.format(*ids[:2], 412, ids[2])) == (0, 0)
    assert target.read_bytes() == before
    assert stored(target) == [("Soup,\nhot?", 4), ("Soup,\nhot?", 412), ("Stew?", 9)]
    assert target.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("name", ["a.csv", "copy.csv"])
@pytest.mark.parametrize(
    ("flags", "field", "value"),
    [
        (("--tokens-column", "made"), "output_tokens", 412),
        (("--prompt-column", "asked"), "prompt", "Stew?"),
        (("--column", "status=ended"), "status", "error"),
    ],
)
def test_other_flags_replace_the_row(add, target, name, flags, field, value):
    log = "prompt,asked,response,made,ended\nSoup?,Stew?,Leek and potato.,412,failed\n"
    add("a.csv", log)
    assert add(name, log, *flags) == (0, 1)
    assert [getattr(trace, field) for trace in iter_traces(target)] == [value]


def test_an_id_is_corrected_from_any_file(add, target):
    add("a.csv", "id," + HEADER + "r1,Soup?,4\nr2,Stew?,9\n")
    assert add("fixed.csv", "id," + HEADER + "r1,Soup?,412\n") == (0, 1)
    assert stored(target) == [("Soup?", 412), ("Stew?", 9)]


@pytest.mark.parametrize("log", [HEADER + "Soup?,{}\n", "id," + HEADER + "1,Soup?,{}\n"])
def test_other_logs_answers_to_one_prompt_are_kept(add, target, log):
    assert [add("a.csv", log.format(4)), add("b.csv", log.format(412))] == [(1, 0), (1, 0)]
    assert add("a.csv", log.format(412)) == (0, 1)
    assert stored(target) == [("Soup?", 412)] * 2


def test_a_new_export_under_the_old_name_replaces_nothing(add):
    add("today.csv", HEADER + "Hello,4\nSoup?,5\nStew?,6\n")
    assert add("today.csv", HEADER + "Hello,9\nPie?,7\nTea?,8\n") == (3, 0)


def test_another_filter_adds_the_other_rows(add, target):
    log = "team," + HEADER + "a,Soup?,4\nb,Soup?,412\n"
    assert [add("a.csv", log, "--where", f"team={team}") for team in "ba"] == [(1, 0), (1, 0)]
    assert stored(target) == [("Soup?", 4), ("Soup?", 412)]


def test_an_estimate_never_replaces_a_count(add, target):
    log = "prompt,response,made\nSoup?,Leek.,412\n"
    add("a.csv", log, "--tokens-column", "made")
    assert add("a.csv", log) == (0, 0)
    assert stored(target) == [("Soup?", 412)]


def test_a_correction_keeps_shared_texts_and_damaged_lines(cli, tmp_path):
    rows = [{"prompt": f"Q{n}", "system": "Be brief. " * 200, "output_tokens": 4} for n in range(3)]
    cli("import", save(tmp_path / "a.jsonl", jsonl(*rows)))
    (target,) = domain_files("general")
    target.write_bytes(target.read_bytes() + b'{"format_version":1,"pro')
    cli("import", save(tmp_path / "a.jsonl", jsonl(rows[0] | {"output_tokens": 412}, *rows[1:])))
    report = ReadReport()
    traces = list(iter_traces(target, report=report))
    assert (sorted(pairs(traces)), report.skipped) == ([("Q0", 412), ("Q1", 4), ("Q2", 4)], 1)
    assert {trace.system for trace in traces} == {rows[0]["system"]}


def test_a_crash_during_a_correction_loses_nothing(add, tmp_path, target):
    add("a.csv", HEADER + "Soup?,4\n")
    before, fixed = target.read_bytes(), HEADER + "Soup?,412\n"
    script = "import os; os.fsync = lambda _: os._exit(9); from outlen.cli import main; main()"
    command = [sys.executable, "-c", script, "import", save(tmp_path / "a.csv", fixed), "--out", target]
    assert (subprocess.run(command).returncode, target.read_bytes()) == (9, before)
    assert add("a.csv", fixed) == (0, 1)
    assert sorted(os.listdir(tmp_path)) == ["a.csv", target.name]


def test_keys_are_always_masked_and_personal_details_on_request(add, target):
    row = {"prompt": f"Mail ann@example.com {KEY}", "output_tokens": 4, "db": "postgres://app:hunter2x@db"}
    assert [add("a.jsonl", jsonl(row), "--keep", "db") for _ in range(2)] == [(1, 0), (0, 0)]
    assert stored(target) == [("Mail ann@example.com [key]", 4)]
    assert "hunter2x" not in target.read_text()
    assert add("a.jsonl", jsonl(row), "--redact") == (0, 1)
    assert add("a.jsonl", jsonl(row)) == (0, 0)
    assert stored(target) == [("Mail [email] [key]", 4)]


@pytest.mark.parametrize("private", [{"prompt": f"Use {KEY}"}, {"gpt4": "Simmer the leeks in stock."}])
def test_importing_again_cleans_what_an_earlier_release_stored(cli, tmp_path, private):
    row = {"prompt": "Soup?", "output_tokens": 4, "kind": "chat"} | private
    target = save(tmp_path / "t.jsonl", jsonl({"format_version": 1, "origin": "import"} | row))
    cli("import", save(tmp_path / "a.jsonl", jsonl(row)), "--out", target)
    assert not set(private.values()) & set(json.loads(target.read_text()).values())


def test_messages_quote_no_key(tmp_path):
    _, told = read(tmp_path / "a.csv", f"{HEADER}Soup?,4\nStew?,{KEY}\n")
    assert "(" + repr("[key]") + ")" in told


@pytest.mark.parametrize(
    "text",
    [
        "It is Paris.",
        "Paris.",
        "Sure! Here goes",
        "boil it for 10 minutes",
        "先把水烧开再放入鸡蛋",
        "x = f(a) + g(b) * c",
    ],
)
def test_sentences_need_keep_under_any_name(tmp_path, text):
    row = jsonl({"prompt": "Soup?", "output_tokens": 4, "gpt4": text, "meta": {"b": text}})
    assert read(tmp_path / "a.jsonl", row)[0][0].extra is None
    assert read(tmp_path / "a.jsonl", row, keep=["gpt4"])[0][0].extra == {"gpt4": text}


@pytest.mark.parametrize(
    "text", ["Data science", "New York City", "llama3.2:3b", "2026-03-14 09:20", "研发部", "a.b/c"]
)
def test_labels_are_kept(tmp_path, text):
    (trace,), _ = read(tmp_path / "a.jsonl", jsonl({"prompt": "Soup?", "output_tokens": 4, "team": text}))
    assert trace.extra == {"team": text}


def test_the_next_step_names_only_a_domain_that_was_given(cli, tmp_path):
    source = save(tmp_path / "a.csv", HEADER + "Soup?,4\n")
    assert cli("import", source).err.endswith("Next: outlen traces\n")
    assert cli("import", source, "--domain", "d").err.endswith("Next: outlen traces --domain d\n")


def test_one_word_under_an_llms_name_is_an_answer(tmp_path):
    (trace,), _ = read(tmp_path / "a.csv", "prompt,output_tokens,gpt4,gpt4_score\nCapital?,1,Paris,good\n")
    assert trace.extra == {"gpt4_score": "good"}


def test_a_log_that_grew_adds_its_new_rows_and_corrects_its_edited_one(add, target):
    log = HEADER + "Soup?,4\nSoup?,4\nStew?,{}\n"
    add("a.csv", log.format(9))
    assert add("a.csv", log.format(412) + "Soup?,4\nPie?,5\n") == (2, 1)
    assert stored(target) == [("Pie?", 5), *[("Soup?", 4)] * 3, ("Stew?", 412)]
