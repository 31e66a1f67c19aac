"""Requests and replies, wherever a row has them: true counts, true outcomes, and refusals whose advice works."""

import base64
import json
import re
import shlex
from pathlib import Path

import msgspec
import pytest

from outlen.errors import OutlenError
from outlen.importing.read import ReadReport, iter_traces, read_prompts
from outlen.protocols.replies.parser import ReplyParser
from outlen.protocols.requests.parser import parse
from outlen.protocols.requests.routes import protocol_for
from outlen.protocols.requests.shape import OPTIONS, Shape, shape_of
from support.traces import assistant, completion, jsonl, pairs, read, save, user

LOGS = Path(__file__).parents[2] / "fixtures" / "logs"
CAPTURES = Path(__file__).parents[2] / "protocols" / "captures"
BODY = {"model": "m", "messages": [user("Soup?")]}


def one(row):
    (trace,) = iter_traces([row])
    return trace


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("stored-stream.jsonl", [(8, "ok", "stop"), (4, "ok", "length")]),
        ("reasoning-apart.jsonl", [(413, "ok", "stop"), (645, "ok", "stop"), (203, "ok", "stop")]),
        ("count-beside-answer.jsonl", [(310, "ok", None)]),
        ("gateway-not-answers.jsonl", [(212, "ok", "stop"), (40, "cancelled", None), (0, "error", None)]),
        ("envelope.jsonl", [(50, "ok", "length")]),
        ("runs.jsonl", [(58, "ok", None)]),
        ("gemini.jsonl", [(1210, "ok", "stop"), (3, "ok", "stop"), (64, "ok", "length")]),
    ],
)
def test_counts_and_outcomes(name, expected):
    traces = list(iter_traces(LOGS / name))
    assert [(t.output_tokens, t.status, t.finish_reason) for t in traces] == expected
    assert all(t.prompt and t.count_source != "estimate" for t in traces)


def test_what_stands_around_the_bodies_is_kept():
    first = next(iter_traces(LOGS / "gateway-not-answers.jsonl"))
    assert (first.time, first.latency_ms) == ("2026-03-01T10:00:00.000Z", 900)
    last = list(iter_traces(LOGS / "gemini.jsonl"))[-1]
    assert (last.system, last.max_tokens, last.model) == ("You teach cooking.", 64, "gem-1")


def test_real_servers_replies_import_as_the_proxy_reads_them():
    compared = 0
    for capture in map(json.loads, (CAPTURES / "index.jsonl").read_text().splitlines()):
        body, protocol = (CAPTURES / f"{capture['name']}.body").read_bytes(), protocol_for(capture["path"])
        if protocol:
            parser = ReplyParser(protocol)
            parser.feed(body)
            reply = parser.finish()
            if reply.status == "ok" and reply.output_tokens and reply.count_source != "estimate":
                trace = one({"request": BODY, "response": body.decode("utf-8", "replace")})
                assert (trace.output_tokens, trace.finish_reason) == (reply.output_tokens, reply.finish_reason), capture
                compared += 1
    assert compared > 40


@pytest.mark.parametrize("spell", [json.dumps, dict])
def test_an_http_capture(spell):
    def capture(url, status):
        asked = {"url": f"http://localhost{url}", "postData": {"text": spell(BODY)}}
        return {"request": asked, "response": {"status": status, "content": {"text": spell(completion(7))}}}

    traces = list(iter_traces([capture("/v1/chat/completions", 200), capture("/rerank", 200), capture("/x", 500)]))
    assert [(t.prompt, t.output_tokens, t.status, t.extra) for t in traces] == [
        ("Soup?", 7, "ok", None),
        ("Soup?", 7, "error", None),
    ]


def test_a_stream_that_broke_off_is_no_whole_answer():
    stream = 'data: {"choices": [{"delta": {"content": "Leek "}}]}\n\n' * 3
    trace = one({"request": BODY, "response": stream, "status": 200, "completion_tokens": 0})
    assert (trace.status, trace.output_tokens, trace.count_source) == ("cancelled", 3, "estimate")


@pytest.mark.parametrize("reply", [json.dumps(completion(900))[:-30], 'data: {"piece": "Leek"}\n\n' * 9])
def test_a_reply_that_cannot_be_read_is_not_measured(reply):
    with pytest.raises(OutlenError, match="cut short or in an unknown protocol"):
        one({"request": BODY, "response": reply})


@pytest.mark.parametrize(("total", "tokens"), [(460, 450), (410, 400)])
def test_reasoning_in_a_column_of_its_own(total, tokens):
    row = {"prompt": "Soup?", "prompt_tokens": 10, "completion_tokens": 400, "reasoning_tokens": 50}
    trace = one(row | {"total_tokens": total})
    assert (trace.output_tokens, trace.thinking, trace.wants_thinking) == (tokens, True, None)


def test_a_likely_count_is_never_replaced_by_a_guess(tmp_path):
    rows = jsonl({"prompt": "Soup?", "answer": "Leek.", "stats": {"tokens": 310}})
    with pytest.raises(OutlenError, match=r"--tokens-column stats\.tokens"):
        read(tmp_path / "a.jsonl", rows)
    assert pairs(read(tmp_path / "a.jsonl", rows, columns={"output_tokens": "stats.tokens"})[0]) == [("Soup?", 310)]
    assert read(tmp_path / "a.jsonl", rows, columns={"answer": "answer"})[0][0].count_source == "estimate"


@pytest.mark.parametrize(("cap", "is_cut"), [(412, True), ("412", True), (413, False), ("Infinity", False)])
def test_an_answer_that_reaches_its_cap_is_cut_off(cap, is_cut):
    call = {"type": "GENERATION", "input": "Soup?", "usage": {"output": 412}, "modelParameters": {"max_tokens": cap}}
    report = ReadReport()
    traces = iter_traces([call, {"prompt": "Soup?", "output_tokens": 412, "max_tokens": cap}], report=report)
    assert ([t.censored for t in traces], report.lines()) == ([is_cut] * 2, [])


@pytest.mark.parametrize(("name", "tokens"), [("message-tree.jsonl", 8), ("chat-store.json", 86)])
def test_the_flags_that_a_refusal_gives_work(cli, tmp_path, name, tokens):
    with pytest.raises(OutlenError, match="unknown layout") as refusal:
        list(iter_traces(LOGS / name))
    flags = shlex.split(re.search(r"\((--.*)\)", str(refusal.value))[1])
    cli("import", LOGS / name, "--out", tmp_path / "t.jsonl", *flags)
    (trace,) = iter_traces(tmp_path / "t.jsonl")
    assert (trace.prompt[-1], trace.output_tokens) == ("?", tokens)


@pytest.mark.parametrize("column", ["text", "msg"])
def test_an_answer_is_never_a_prompt(cli, tmp_path, column):
    path = save(tmp_path / "a.csv", f"role,{column}\nuser,Soup?\nassistant,Leek.\nHuman,How?\n")
    flags = ["--prompt-column", column] if column == "msg" else []
    assert len(cli("predict", "general", "--input", path, "--json", *flags).out.splitlines()) == 2
    for log in (path, LOGS / "agent-session.jsonl"):
        with pytest.raises(OutlenError, match="each row is one message"):
            list(iter_traces(log))


def test_a_list_as_numpy_prints_it():
    assert pairs(iter_traces(LOGS / "parquet-saved-as.csv")) == [("What is a roux?", 5)]
    assert one({"messages": f"[{user('a} {b')} {assistant('Leek.')}]"}).prompt == "a} {b"


@pytest.mark.parametrize(
    ("name", "rows"),
    [("a.csv", "id,prompt\n1,Soup?\n2,Tea?"), ("a.txt", "Soup?\nTea?"), ("a.jsonl", '"Soup?"\n{"prompt": "Tea?"}')],
)
def test_a_fence_is_no_row(tmp_path, name, rows):
    report = ReadReport()
    found = read_prompts(save(tmp_path / name, f"```{name[2:]}\n{rows}\n```\n"), report=report)
    assert ([row.prompt for row in found], report.lines()) == (["Soup?", "Tea?"], [])


def test_every_option_survives_in_a_body_and_in_columns():
    body = BODY | {"max_tokens": 99, "think": "low", "thinking_budget": 64, "format": "json", "verbosity": "high"}
    body |= {"min_tokens": 3, "ignore_eos": True, "stop": ["\n"], "n": 2, "suffix": "}", "tool_choice": "none"}
    shape = shape_of(parse(body))
    assert None not in [getattr(shape, name) for name in OPTIONS]
    for row in (body, {"request": body}, msgspec.structs.asdict(shape)):
        trace = one(row | {"answer": "Leek."})
        assert Shape(**{name: getattr(trace, name) for name in Shape.__struct_fields__}) == shape
        (prompt_row,) = read_prompts([row])
        assert [getattr(prompt_row.request, name) for name in OPTIONS] == [getattr(shape, name) for name in OPTIONS]


def test_a_cells_question_is_stored_and_its_whole_text_is_sent_again():
    text = "<system-reminder>Be careful.</system-reminder>\nSoup? /no_think"
    for row in ({"prompt": text, "output_tokens": 4}, {"messages": [user(text), assistant("Leek.")]}):
        assert (one(row).prompt, one(row).thinking, one(row).context_chars) == ("Soup?", False, len(text))
        (prompt_row,) = read_prompts([row])
        assert (prompt_row.request.turns[0].text, prompt_row.shape.prompt) == (text, "Soup?")


def test_a_question_that_cannot_be_read_is_not_stored_as_empty():
    with pytest.raises(OutlenError, match="cannot read"):
        one({"request": {"system": "Cook.", "messages": [user([{"words": "Soup?"}])]}, "output_tokens": 4})


@pytest.mark.parametrize("data", [{"input": "Soup?"}, {"contents": "Leek"}, {"messages": ["Soup?", "Tea?"]}])
def test_a_prompt_in_json_is_not_taken_for_a_body(data):
    assert one({"input": json.dumps(data), "output_tokens": 4}).prompt == json.dumps(data)


def test_another_calls_count_is_not_the_answers():
    row = {"messages": [user("Soup?"), assistant("Leek.")], "review": {"judge": completion(900)}}
    assert one(row).output_tokens == 2


def test_a_stored_template_does_not_hide_the_input():
    body = {"prompt": {"id": "p1"}, "input": "Soup?"}
    assert [one(row | {"output_tokens": 4}).prompt for row in (body, {"request": body})] == ["Soup?"] * 2


@pytest.mark.parametrize("status", ["4.99E+02", "pending", "client_disconnected", "Cancelled by user"])
def test_ways_to_say_unfinished(status):
    assert one({"prompt": "Soup?", "output_tokens": 4, "status": status}).status == "cancelled"


def test_an_unknown_status_is_not_taken_for_success(tmp_path):
    table = "prompt,output_tokens,status,finish_reason\nSoup?,4,shed,\nStew?,9,served,stop\n"
    traces, told = read(tmp_path / "a.csv", table)
    assert ([(t.prompt, t.status) for t in traces], "--column status=-" in told) == ([("Stew?", "ok")], True)
    traces, told = read(tmp_path / "a.csv", table, columns={"status": "-"})
    assert (pairs(traces), told) == ([("Soup?", 4), ("Stew?", 9)], "")


def test_bedrocks_tool_calls_and_results_read_as_anthropics():
    def shape(call, result):
        messages = [user([{"text": "How heavy?"}]), assistant([call]), user([result])]
        return one({"request": {"messages": messages}, "output_tokens": 4})

    call = {"name": "weigh", "input": {"item": "leek"}}
    bedrock = shape({"toolUse": call}, {"toolResult": {"content": [{"json": {"kg": 2}}]}})
    assert bedrock == shape(call | {"type": "tool_use"}, {"type": "tool_result", "content": '{"kg":2}'})
    assert (bedrock.prompt, bedrock.last_tools, bedrock.last_result_chars) == ("How heavy?", ("weigh",), 8)


CONVERSE = {"output": {"message": assistant([{"text": "Leek."}])}, "usage": {"outputTokens": 77}}
CAPTURED = {"request": {"postData": {"text": json.dumps(BODY)}}, "response": {"content": {"text": completion(77)}}}


@pytest.mark.parametrize(
    "row",
    [
        {"request": json.dumps(json.dumps(BODY)), "response": json.dumps(json.dumps(completion(77)))},
        {"input": {"inputBodyJson": BODY}, "output": {"outputBodyJson": CONVERSE}},
        {"log": {"entries": [CAPTURED | {"startedDateTime": "2026-03-01T10:00:00Z", "time": 900}]}},
        {"messages": [user("Soup?"), assistant("Leek.") | {"token_count": 77}]},
    ],
)
def test_the_true_count_is_found_in_other_envelopes(tmp_path, row):
    traces, told = read(tmp_path / "a.json", row)
    assert (pairs(traces), told) == ([("Soup?", 77)], "")


@pytest.mark.parametrize(
    "more",
    [
        {"response": base64.b64encode(json.dumps(completion(77)).encode()).decode()},
        {"response": "ChatCompletion(id='x', choices=[], usage=CompletionUsage(completion_tokens=77))"},
        {"response": "<html><head><title>502 Bad Gateway</title></head></html>"},
        {"response": "Leek.", "stats": {"n_generated": 77}},
    ],
)
def test_what_is_not_the_answers_text_is_not_measured(more):
    with pytest.raises(OutlenError, match="--tokens-column"):
        one({"prompt": "Soup?"} | more)


@pytest.mark.parametrize(
    ("more", "outcome"),
    [
        ({"params": {"max_tokens": 40}}, ("ok", True)),
        ({"params": '{"max_new_tokens": 40, "n": 5}'}, ("ok", True)),
        ({"status": "ＯＫ."}, ("ok", False)),
        ({"cancelled": True}, ("cancelled", True)),
        ({"cancelled": "no", "timed_out": False}, ("ok", False)),
        ({"timed_out": True}, ("error", False)),
        ({"status": "DEADLINE_EXCEEDED"}, ("error", False)),
    ],
)
def test_other_signs_that_an_answer_is_not_whole(more, outcome):
    trace = one({"prompt": "Soup?", "output_tokens": 40} | more)
    assert (trace.status, trace.censored) == outcome


@pytest.mark.parametrize(
    "table",
    [
        "Here you go:\n\n```csv\nprompt\nSoup?\n```\n\nAsk for more!\n",
        "~~~\nprompt\nSoup?\n~~~\n",
        "is_user,text\ntrue,Soup?\nfalse,Leek.\n",
    ],
)
def test_only_a_tables_prompts_are_prompts(tmp_path, table):
    assert [row.prompt for row in read_prompts(save(tmp_path / "a.csv", table))] == ["Soup?"]
