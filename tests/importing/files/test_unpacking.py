"""Bytes become the right text, and a small file that stands for a huge one is refused before it is expanded."""

import gzip

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from outlen.common import jsontext
from outlen.errors import OutlenError
from outlen.importing.read import iter_traces
from support.traces import jsonl, pairs, read

HEADER = "prompt;output_tokens\r\n"
TEXTS = {
    "cp1250": ["Proszę napisać krótką odpowiedź", "Jak długo gotować jajko?"],
    "cp1251": ["Как сварить борщ?", "Напиши короткий ответ"],
    "cp1252": ["Crème brûlée, s’il vous plaît", "Où est la pâte?"],
    "cp1253": ["Πώς να βράσω ένα αυγό", "Γράψε μια σύντομη απάντηση"],
    "gbk": ["如何煮鸡蛋？", "请写一个简短的回答"],
    "big5": ["如何煮雞蛋？", "請寫一個簡短的回答"],
    "shift_jis": ["卵の茹で方は？", "短い答えを書いてください"],
    "euc_kr": ["계란을 어떻게 삶나요?", "짧은 답을 써 주세요"],
    "utf-8": ["é", "🙂"],
}


@pytest.mark.parametrize("plain_rows", [0, 3000])
@pytest.mark.parametrize("encoding", TEXTS)
def test_the_text_is_right_even_after_many_ascii_rows(tmp_path, encoding, plain_rows):
    prompts = ["How long do I boil an egg, roughly?"] * plain_rows + TEXTS[encoding]
    content = HEADER + "".join(f"{prompt};4\r\n" for prompt in prompts)
    traces, told = read(tmp_path / "a.csv", content.encode(encoding))
    assert [trace.prompt for trace in traces] == prompts
    assert ("read as" in told) == (encoding != "utf-8")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_wide_encodings_of_many_lines(tmp_path, encoding):
    traces, _ = read(tmp_path / "a.csv", (HEADER + "Crème?;4\r\n" * 5000).encode(encoding))
    assert pairs(traces) == [("Crème?", 4)] * 5000


def test_a_damaged_byte_later_on_spoils_only_its_own_character(tmp_path):
    traces, told = read(tmp_path / "a.csv", (HEADER + "Crème?;4\n" * 30).encode() + b"Caf\xc3;5\n")
    assert pairs(traces) == [("Crème?", 4)] * 30 + [("Caf\ufffd", 5)]
    assert "damaged" in told


@pytest.mark.parametrize("gap", [0, 5000])
@pytest.mark.parametrize("encoding", TEXTS)
def test_a_damaged_byte_before_the_first_accent_spoils_only_itself(tmp_path, encoding, gap):
    prompts = ["How long do I boil an egg?"] * gap + TEXTS[encoding]
    rest = "".join(f"{prompt};4\n" for prompt in prompts).encode()
    traces, told = read(tmp_path / "a.csv", HEADER.encode() + b"Caf\xc3;5\n" + rest)
    assert [trace.prompt for trace in traces] == ["Caf\ufffd", *prompts]
    assert "damaged" in told


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("prompt", ["Is this naïve?", "Explain naïve Bayes", "Jalapeño salsa", "Bake at 180°C", "£5"])
def test_a_single_accent_is_read_right(tmp_path, prompt, encoding):
    assert pairs(read(tmp_path / "a.csv", f"{HEADER}{prompt};4\r\n".encode(encoding))[0]) == [(prompt, 4)]


def test_json_is_never_taken_for_a_regional_encoding(tmp_path):
    line = b'{"prompt": "%b", "output_tokens": 4}\n'
    traces, told = read(tmp_path / "a.jsonl", line % b"Caf\xc3" * 3 + line % "Crème".encode())
    assert (traces[-1].prompt, "damaged" in told) == ("Crème", True)


def test_a_named_encoding_is_obeyed(tmp_path):
    assert pairs(read(tmp_path / "a.csv", HEADER.encode() + b"\xe6;4\n", encoding="cp1251")[0]) == [("ж", 4)]


def test_a_character_cut_by_a_crash_spoils_only_its_own_trace(tmp_path):
    line = '{"format_version":1,"prompt":"Crème?","output_tokens":4}\n'.encode()
    traces, _ = read(tmp_path / "a.jsonl", line + line[: line.index(b"\xa8")] + b"\n" + line)
    assert pairs(traces) == [("Crème?", 4)] * 2


@pytest.mark.parametrize("padding", [1, 2000])
def test_zeros_left_by_a_crash_do_not_decide_the_encoding(tmp_path, padding):
    rows = jsonl({"prompt": "Soup?", "output_tokens": 4}) * 2000
    traces, _ = read(tmp_path / "a.jsonl", "\0" * padding + "\n" + rows + '{"prompt": "Crème?", "output_tokens": 5}\n')
    assert traces[-1].prompt == "Crème?"


def test_gzip_that_swells_is_refused(tmp_path):
    with pytest.raises(OutlenError, match="limit of 200 times its size plus 16 MiB"):
        read(tmp_path / "a.jsonl.gz", gzip.compress(b'{"prompt": [' + b"[]," * 10_000_000))


def repeated(times):
    return pa.DictionaryArray.from_arrays(pa.array([0] * times, pa.int32()), ["a" * 10_000_000])


SWELLING = {
    "repeated text": lambda: repeated(256),
    "in one list": lambda: pa.ListArray.from_arrays([0, 256], repeated(256)),
    "in a struct": lambda: pa.StructArray.from_arrays([repeated(256)], ["text"]),
    "in a map": lambda: pa.MapArray.from_arrays([0, 256], pa.array(range(256)), repeated(256)),
    "empty rows": lambda: pa.nulls(5_000_000, pa.int8()),
}


@pytest.mark.parametrize("name", SWELLING)
def test_parquet_that_swells_is_refused_before_its_first_row(tmp_path, name):
    table = pa.table({"prompt": SWELLING[name]()})
    options = {"compression": "zstd", "store_schema": False, "dictionary_pagesize_limit": 2**30}
    pq.write_table(table, tmp_path / "a.parquet", write_statistics=False, **options)
    with pytest.raises(OutlenError, match="limit of 1,000 times its size plus 128 MiB"):
        next(iter_traces(tmp_path / "a.parquet"))


@pytest.mark.parametrize("encoding", [None, "PLAIN", "DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"])
def test_parquet_rows_are_limited_one_by_one(tmp_path, monkeypatch, encoding):
    prompts = [f"{n} {'a' * 300}" for n in range(9)] + ["b" * 2000]
    rows = [{"prompt": prompt, "output_tokens": 4, "meta": {"tags": ["x"]}} for prompt in prompts]
    options = {"use_dictionary": False, "column_encoding": {"prompt": encoding}} if encoding else {}
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet", row_group_size=4, **options)
    monkeypatch.setattr(jsontext, "MAX_RECORD", 1000)
    traces = iter_traces(tmp_path / "a.parquet")
    for prompt in prompts[:9]:
        trace = next(traces)
        assert (trace.prompt, trace.extra) == (prompt, {"meta": {"tags": ["x"]}})
    with pytest.raises(OutlenError, match="row 10 is over the limit of 1,000"):
        next(traces)
