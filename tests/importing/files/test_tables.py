"""A file as people really save it gives the same traces as a clean one, or a message that names the cause."""

import gzip
import json

import pandas as pd
import pytest

from outlen.common import jsontext
from outlen.errors import OutlenError
from outlen.importing.files import source
from outlen.importing.read import iter_traces, read_prompts
from support.traces import jsonl, pairs, read, save

CLEAN = 'prompt,output_tokens\nCrème brûlée?,412\nNA,7\n"Two\nlines, ""quoted""",1234\n'
EXPECTED = [("Crème brûlée?", 412), ("NA", 7), ('Two\nlines, "quoted"', 1234)]
ROWS = [{"prompt": prompt, "output_tokens": tokens} for prompt, tokens in EXPECTED]
SEMICOLONS = 'prompt;output_tokens\nCrème brûlée?;412,0\nNA;7\n"Two\nlines, ""quoted""";1.234\n'

SAVED = {
    "clean.csv": CLEAN,
    "bom.csv": CLEAN.encode("utf-8-sig"),
    "utf16.csv": CLEAN.encode("utf-16"),
    "utf16be.csv": CLEAN.encode("utf-16-be"),
    "windows.csv": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "mac.csv": CLEAN.replace("\n", "\r"),
    "semicolons.csv": SEMICOLONS,
    "sep.csv": "sep=;\n" + SEMICOLONS,
    "excel.txt": SEMICOLONS.replace(";", "\t").encode("utf-16"),
    "case.CSV": CLEAN.replace("prompt,output_tokens", "PROMPT, Completion Tokens"),
    "title.csv": "Prompts\nExported on Monday, 2 March\n\n" + CLEAN,
    "gaps.csv": CLEAN.replace("NA,", "\n,\nNA,") + ",\n\n",
    "index.csv": pd.DataFrame(ROWS).astype({"output_tokens": float}).to_csv(),
    "thousands.csv": CLEAN.replace("1234", '"1,234"'),
    "typed.csv": CLEAN.replace("412", "４１２").replace(",7", ", 7 tokens"),
    "totals.csv": CLEAN + "Total,1653\n",
    "joined.csv": CLEAN.replace("NA,", "\ufeffprompt,output_tokens\nNA,"),
    "crash.csv": CLEAN + '"Cut in\nthe mid',
    "crash2.csv": CLEAN + "Cut in the mid",
    "zipped.csv.gz": gzip.compress(CLEAN.encode()),
    "no-suffix": gzip.compress(jsonl(*ROWS).encode()),
    "clean.jsonl": jsonl(*ROWS),
    "lines.json": jsonl(*ROWS),
    "powershell.jsonl": jsonl(*ROWS).replace("\n", "\r\n\r\n").encode("utf-16"),
    "crash.jsonl": jsonl(*ROWS) + '{"prompt": "Cut in the mid',
    "floats.jsonl": jsonl(*ROWS).replace("412", "412.0").replace(" 7", ' "7"'),
    "list.json": json.dumps(ROWS),
    "pretty.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": {"count": 3, "data": ROWS},
    "named.json": {"our_export": ROWS},
    "pasted.json": "```json\n" + json.dumps(ROWS, indent=1)[:-2] + ",\n]\n```\n",
    "crash.json": json.dumps([*ROWS, {"prompt": "Cut in the middle"}], indent=1)[:-12],
    "columns.json": pd.DataFrame(ROWS).to_json(),
    "split.json": pd.DataFrame(ROWS).to_json(orient="split"),
    "by-index.json": pd.DataFrame(ROWS).to_json(orient="index"),
    "lists.json": pd.DataFrame(ROWS).to_dict("list"),
    "table.parquet": pd.DataFrame(ROWS, index=[5, 3, 9]).to_parquet(),
    "table.parquet.gz": gzip.compress(pd.DataFrame(ROWS).to_parquet()),
}


@pytest.mark.parametrize("name", SAVED)
def test_same_traces_however_saved(tmp_path, name):
    traces, told = read(tmp_path / name, SAVED[name])
    assert pairs(traces) == EXPECTED
    assert not any(trace.extra for trace in traces)
    assert ("cut off" in told) == name.startswith("crash")
    assert [row.prompt for row in read_prompts(tmp_path / name)] == [prompt for prompt, _ in EXPECTED]


@pytest.mark.parametrize("name", ["completion_tokens", "eval_count", "actual_output_tokens", "GeneratedTokens"])
def test_usual_names(tmp_path, name):
    traces, told = read(tmp_path / "a.csv", f"question,total_tokens,{name}\nSoup?,99,40\n")
    assert (pairs(traces), told) == ([("Soup?", 40)], "")


def test_flags_name_the_rest(tmp_path):
    content = "Frage,prompt,Länge,Art\nSoup?,other,40,x\n"
    columns = {"prompt": "frage", "output_tokens": "Länge", "group": "Art"}
    (trace,), _ = read(tmp_path / "a.csv", content, columns=columns)
    assert (trace.prompt, trace.output_tokens, trace.group, trace.extra) == ("Soup?", 40, "x", None)
    nested = jsonl({"q": {"text": "Soup?"}, "stats": [{"out": 3}]})
    traces, _ = read(tmp_path / "a.jsonl", nested, columns={"prompt": "q.text", "output_tokens": "stats.0.out"})
    assert pairs(traces) == [("Soup?", 3)]


@pytest.mark.parametrize("count", [-5, "-5", "many", 12.5, "1.234", True, 1e99, float("inf"), [3]])
def test_bad_count_is_never_used_even_with_an_answer_at_hand(tmp_path, count):
    rows = jsonl(ROWS[0], {"prompt": "Bad", "output_tokens": count, "response": "Some text"})
    traces, told = read(tmp_path / "a.jsonl", rows)
    assert pairs(traces) == EXPECTED[:1]
    assert "line 2: skipped 1 row: the token count is" in told


def test_line_numbers_are_the_files_own(tmp_path):
    _, told = read(tmp_path / "a.csv", "Title\n" + CLEAN + "\nBad,-1\nOne, two,3\n")
    assert "line 8: skipped 1 row: the token count is negative" in told
    assert "line 9: skipped 1 row: more cells than the header" in told
    assert "Read 3 rows and skipped 2." in told
    _, told = read(tmp_path / "a.json", [ROWS[0], {"prompt": "x"}])
    assert "line 6: skipped" in told


def test_stray_quotes_swallow_nothing(tmp_path):
    content = 'prompt\toutput_tokens\n"Hamlet" in brief\t5\n"Never closed\t6\nPlain\t7\nA 9" tin\t8\n'
    traces, _ = read(tmp_path / "a.tsv", content)
    assert pairs(traces) == [('"Hamlet" in brief', 5), ('"Never closed', 6), ("Plain", 7), ('A 9" tin', 8)]


def test_count_that_a_crash_may_have_shortened_is_pointed_out(tmp_path):
    assert "line 2 has no line end" in read(tmp_path / "a.csv", "prompt,output_tokens\nSoup?,41")[1]


def test_cut_off_gzip_gives_its_whole_rows(tmp_path):
    rows = [(f"Prompt {n * 7919}", 1000 + n) for n in range(3000)]
    packed = gzip.compress(("prompt,output_tokens\n" + "".join(f"{p},{n}\n" for p, n in rows)).encode())
    traces, told = read(tmp_path / "a.csv.gz", packed[: len(packed) // 2])
    assert len(traces) > 1000
    assert pairs(traces) == rows[: len(traces)]
    assert "gzip data is cut off" in told


@pytest.mark.parametrize(
    "spelled",
    [
        "2026-03-14 09:20:00",
        "14.03.2026 09:20",
        "3/14/26 9:20 AM",
        "1773480000",
        "2026-03-14T10:20+01:00",
        "14 Mar 2026 09:20",
        "2026-03-14T09:20:00.0004Z",
        "2026/03/14 09:20",
        "March 14, 2026 9:20 AM",
        "Sat, 14 Mar 2026 04:20:00 EST",
        "Sat Mar 14 2026 10:20:00 GMT+0100 (Central European Standard Time)",
    ],
)
def test_times(tmp_path, spelled):
    (trace,), _ = read(tmp_path / "a.csv", f'prompt,output_tokens,Timestamp\nSoup?,4,"{spelled}"\n')
    assert trace.time == "2026-03-14T09:20:00.000Z"


@pytest.mark.parametrize("spelled", ["09:20", "May", "12", "14 Mar", "2026-02-30 09:20:00", "14 Mar 2026 09:20 IST"])
def test_no_part_of_a_time_is_made_up(tmp_path, spelled):
    (trace,), told = read(tmp_path / "a.csv", f"prompt,output_tokens,time\nSoup?,4,{spelled}\n")
    assert (trace.time, "is not a date" in told) == (None, True)


def test_day_and_month_are_not_guessed(tmp_path):
    content = "prompt,output_tokens,time\nSoup?,4,01/02/2026\n"
    (trace,), told = read(tmp_path / "a.csv", content)
    assert trace.time is None
    assert "day or the month first" in told
    traces, _ = read(tmp_path / "a.csv", content + "Stew?,5,25/02/2026\n")
    assert traces[0].time.startswith("2026-02-01")


def test_ambiguous_files_ask_and_take_a_flag(tmp_path):
    with pytest.raises(OutlenError, match=r"line 2: output_tokens is 2\.000.*--decimal"):
        read(tmp_path / "a.csv", "prompt;output_tokens\nSoup?;2.000\n")
    assert pairs(read(tmp_path / "a.csv", "prompt;output_tokens\nSoup?;2.000\n", decimal=",")[0]) == [("Soup?", 2000)]


def test_bare_numbers_are_answers_only_among_texts_or_when_named_so(tmp_path):
    table = "input,output\nSoup?,412\nStew?,90\n"
    with pytest.raises(OutlenError, match=r"bare number.*--tokens-column.*--column answer="):
        read(tmp_path / "a.csv", table)
    assert pairs(read(tmp_path / "a.csv", table, columns={"output_tokens": "output"})[0])[0] == ("Soup?", 412)
    assert pairs(read(tmp_path / "a.csv", table, columns={"answer": "output"})[0])[0] == ("Soup?", 1)
    assert len(read(tmp_path / "a.csv", "input,output\nSoup?,Leek.\nHow many?,4\n")[0]) == 2


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "TIMESTAMP,GeneratedTokens\n2026-01-01,4\n", "has no prompts.*TIMESTAMP, GeneratedTokens"),
        ("a.jsonl", jsonl({"eval_count": 4}), "has no prompts"),
        ("a.csv", "prompt,tokens\nSoup?,4\n", "prompt, tokens.*--tokens-column"),
        ("a.csv", "prompt,output_tokens,output_tokens\nSoup?,4,5\n", "2 columns named"),
        ("a.xlsx", b"PK\x03\x04....", "Save it as CSV"),
        ("a.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\xff\0", "not text"),
        ("a.parquet", b"PAR1 and no more", "not a whole Parquet file"),
        ("a.csv.gz", gzip.compress(CLEAN.encode(), mtime=0)[:10] + b"\xff" * 50, "damaged gzip"),
        ("a.json", '[\n{"prompt": "a", "output_tokens": 1},\n{"prompt": oops, "output_tokens": 1}]', "JSON at line 3"),
        ("a.json", "[" * 100_000, "nested more than 100"),
        ("a.jsonl", '{"a":' * 100_000 + "\n", "nested more than 100"),
        ("a.jsonl", jsonl({"format_version": 2, "request": {}}), "format_version 2.*Upgrade"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_refusals(tmp_path, name, content, message):
    with pytest.raises(OutlenError, match=message):
        read(tmp_path / name, content)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
def test_prompts_of_several_megabytes_and_the_limit(tmp_path, monkeypatch, name):
    prompt = "wörd " * 700_000
    row = {"prompt": prompt, "output_tokens": 3}
    content = {"a.jsonl": jsonl(row), "a.json": [row], "a.csv": f"prompt,output_tokens\n{prompt},3\n"}[name]
    assert pairs(read(tmp_path / name, content)[0]) == [(prompt, 3)]
    monkeypatch.setattr(jsontext, "MAX_RECORD", 2**21)
    with pytest.raises(OutlenError, match="longer than the limit of 2,097,152"):
        read(tmp_path / name, content)


@pytest.mark.parametrize("piece", [1, 2, 3, 7, 64])
def test_json_is_the_same_wherever_its_pieces_end(tmp_path, monkeypatch, piece):
    monkeypatch.setattr(source, "PIECE", piece)
    monkeypatch.setattr("outlen.importing.files.jsonrows.PIECE", piece)
    content = json.dumps({"total": 123456, "data": [row | {"thinking": False, "score": -1.5e-7} for row in ROWS]})
    assert pairs(read(tmp_path / "a.json", content)[0]) == EXPECTED


def test_reading_streams(tmp_path):
    """The first row comes before the damage, three megabytes on, has been seen."""
    traces = iter_traces(save(tmp_path / "a.json", json.dumps(ROWS * 20_000)[:-1] + ", oops, and some more]"))
    assert next(traces).output_tokens == 412
    with pytest.raises(OutlenError, match="not valid JSON"):
        list(traces)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "[INST] Hi, you\n\nNA\n"),
        ("a.txt", "[INST] Hi, you\r\nNA".encode("utf-16")),
        ("a.csv", "prompt\n[INST] Hi, you\nNA\n"),
        ("a.json", ["[INST] Hi, you", "NA"]),
        ("a.jsonl", jsonl("[INST] Hi, you", "NA")),
        ("a.jsonl", jsonl(*([{"role": "user", "content": text}] for text in ("[INST] Hi, you", "NA")))),
    ],
)
def test_prompt_files(tmp_path, name, content):
    assert [row.prompt for row in read_prompts(save(tmp_path / name, content))] == ["[INST] Hi, you", "NA"]


def test_an_ambiguous_latency_is_not_guessed(tmp_path):
    content = "prompt;output_tokens;latency_ms\nSoup?;4;1.200\n"
    (trace,), told = read(tmp_path / "a.csv", content)
    assert (trace.latency_ms, "pass --decimal" in told) == (None, True)
    assert read(tmp_path / "a.csv", content, decimal=",")[0][0].latency_ms == 1200


def test_no_tokens_are_an_answer_only_if_the_log_says_so(tmp_path):
    traces, told = read(tmp_path / "a.csv", "prompt,output_tokens,status\nSoup?,0,\nStew?,0,ok\n")
    assert (pairs(traces), "line 2: skipped 1 row: 0 tokens" in told) == ([("Stew?", 0)], True)
