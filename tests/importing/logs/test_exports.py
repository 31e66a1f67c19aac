"""Logs of gateways, front ends and tracing tools: the right counts, no guesses, and no private text."""

import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from outlen.errors import OutlenError
from outlen.importing.read import ReadReport, iter_traces, read_prompts
from outlen.protocols.replies.parser import ReplyParser
from outlen.protocols.requests.questions import kind_of
from outlen.protocols.requests.routes import protocol_for
from outlen.protocols.requests.shape import Shape
from outlen.traces.exchange import make_trace
from support.traces import CHATGPT, GUIDELLM, LANGFUSE, assistant, encode, jsonl, pairs, read, save, user

LOGS = Path(__file__).parents[2] / "fixtures" / "logs"
RIVERS, PUMP = "Name three rivers in Peru.", "Explain how a heat pump works."


def log(name):
    report = ReadReport()
    return list(iter_traces(LOGS / name, report=report)), "\n".join(report.lines())


def stored(traces):
    return b"".join(map(encode, traces)).decode()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("count-name.jsonl", [(RIVERS, 23), (PUMP, 412)]),
        ("langfuse-counts.json", [(RIVERS, 23), (PUMP, 412)]),
        ("guidellm.json", [(RIVERS, 23), (PUMP, 412)]),
        ("openinference.jsonl", [(RIVERS, 23), (PUMP, 412)]),
        ("langfuse-steps.json", [(RIVERS, 23)]),
        ("answer-kept.jsonl", [(RIVERS, 23)]),
        ("samples.json", [(RIVERS, 20), (RIVERS, 26), (RIVERS, 23), (PUMP, 400), (PUMP, 424)]),
        ("history.jsonl", [("Which is longest?", 12)]),
        ("tool-results.jsonl", [("Real question", 50), ("Real question 2", 60), ("Capped", 64)]),
    ],
)
def test_exact_counts_and_no_answers(name, expected):
    traces, told = log(name)
    assert (pairs(traces), told) == (expected, "")
    assert not any(text in stored(traces) for text in ("MARKER", "short reply", "Rimac", "estimate"))


def test_a_history_under_another_spelling(tmp_path):
    (trace,), _ = log("history.jsonl")
    assert (trace.turn, trace.group, trace.earlier_answers) == (2, "c1", 1)
    table = pd.read_json(LOGS / "history.jsonl", lines=True).to_csv(index=False)
    assert read(tmp_path / "a.csv", table)[0] == [trace]
    books = json.dumps([{"author": "Anon", "text": "A tale"}])
    assert pairs(read(tmp_path / "a.jsonl", jsonl({"prompt": books, "output_tokens": 1}))[0]) == [(books, 1)]


def test_failures_and_cut_offs():
    traces, _ = log("failure.jsonl")
    assert [(t.status, t.finish_reason) for t in traces] == [("ok", "stop"), ("ok", "length"), ("error", None)]
    assert [t.output_tokens for t in traces if t.usable] == [23, 64]


@pytest.mark.parametrize("mark", [{"success": False}, {"http_status": "503 Busy"}, {"status": "rate_limited"}])
def test_other_ways_to_say_failed(mark):
    assert not next(iter_traces([{"prompt": "Soup?", "output_tokens": 0} | mark])).usable


def test_logged_calls_are_what_the_proxy_would_record():
    routes = ("/v1/messages", "/v1/responses", "/v1/messages")
    rows = map(json.loads, (LOGS / "tool-results.jsonl").read_text().splitlines())
    for route, row, imported in zip(routes, rows, log("tool-results.jsonl")[0], strict=True):
        parser = ReplyParser(protocol_for(route))
        parser.feed(json.dumps(row["response"]).encode())
        recorded = make_trace(protocol_for(route), row["request"], parser.finish())
        for name in (*Shape.__struct_fields__, "output_tokens", "prompt_tokens", "finish_reason", "status"):
            assert getattr(imported, name) == getattr(recorded, name), name


def test_open_webui_output_items(tmp_path):
    (stopped, thinker, plain), _ = log("openwebui-output.jsonl")
    assert (stopped.status, thinker.status, plain.output_tokens) == ("cancelled", "ok", 6)
    assert 890 < thinker.output_tokens < 920
    output = [
        {"type": "function_call", "name": "weigh", "arguments": "{}"},
        {"type": "function_call_output", "output": [{"type": "input_text", "text": "MARKER " * 500}]},
        {"type": "message", "content": [{"type": "output_text", "text": "Two kilos."}]},
    ]
    chat = {"chat": {"messages": [user("How heavy?"), assistant("") | {"output": output, "usage": {"eval_count": 99}}]}}
    (call, reply), _ = read(tmp_path / "a.json", [chat])
    assert (call.output_tokens, reply.output_tokens, reply.last_tools, reply.last_result_chars) == (
        2,
        3,
        ("weigh",),
        3500,
    )


def test_a_count_of_several_choices_is_no_answers_length():
    traces, told = log("otel.jsonl")
    assert pairs(traces) == [("Q ok", 90)]
    assert "several answers share one count" in told


def test_windows_text_is_read_with_its_encoding_named_or_not(tmp_path):
    assert log("cp1250.csv")[0][0].prompt == "Cześć proszę o przepis na żurek"
    traces, told = read(tmp_path / "a.csv", (LOGS / "cp1250.csv").read_bytes(), encoding="cp1250")
    assert (traces[0].prompt, told) == ("Cześć proszę o przepis na żurek", "")


def test_prose_with_commas_is_not_a_table(tmp_path):
    assert [row.prompt for row in read_prompts(LOGS / "prompts.txt")] == [
        "Question, with a comma",
        "Plan dinners, fast",
    ]
    assert [row.prompt for row in read_prompts(save(tmp_path / "a.txt", "question,topic\nSoup?,food\n"))] == ["Soup?"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"response": "Leek.", "tokens": 7, "prompt_length": 5}, "pass --tokens-column tokens."),
        ({"response": "Leek.", "stats": {"n_tok": 7}}, "pass --tokens-column stats.n_tok."),
        ({"response": "Leek.", "usage": {"made": 7}}, "pass --tokens-column usage.made."),
        ({"response": "Leek.", "gen_tokens": 7, "reply_tokens": 9}, "gen_tokens, reply_tokens may be a token count"),
        ({"response": ["Leek.", "Pea."]}, "--column answer=response.0"),
        ({"output_tokens": [101, 2023]}, "the token count is not a number"),
        ({"output_tokens": 0}, "--column status=NAME"),
        ({"output_tokens": 3, "status": "odd"}, "'odd'"),
        ({"output_tokens": 3, "prompt": ["Soup?", "Leek.", "How?"]}, "--prompt-column NAME.-1"),
    ],
)
def test_what_is_uncertain_is_named_with_its_flag(tmp_path, row, message):
    rows = jsonl({"prompt": "Tea?", "output_tokens": 1}, {"prompt": "Soup?"} | row)
    assert message in read(tmp_path / "a.jsonl", rows)[1]


def test_an_unknown_layout_is_called_unknown(tmp_path):
    rows = jsonl({"call": {"asked": "Soup?", "made": 4}})
    with pytest.raises(OutlenError, match=r"(?s)has an unknown layout.*the fields are call.*--prompt-column"):
        read(tmp_path / "a.jsonl", rows)
    traces, _ = read(tmp_path / "a.jsonl", rows, columns={"prompt": "call.asked", "output_tokens": "call.made"})
    assert pairs(traces) == [("Soup?", 4)]


def test_own_fields_are_kept_and_hidden_answers_are_not(cli, tmp_path):
    own = {"team": "Data science", "tags": ["a", "b"], "meta": {"n": 1}, "response_id": "r1", "output_rating": 4}
    own |= {"prompt_category": "home cooking", "promptTemplate": "v2"}
    hidden = {
        "generated_code": "MARKER = 1",
        "response_b": "MARKER",
        "previous_answer": "MARKER",
        "history": [["Soup?", "MARKER"]],
        "meta": {"n": 1, "llm": {"content": "MARKER"}},
        "dump": json.dumps({"choices": [{"text": "MARKER"}]}),
        "earlier": [{"from": "gpt", "value": "MARKER"}],
        "preview": "MARKER is how it...",
        "antwort": "MARKER " * 50,
        "last_results": "MARKER",
    }
    source = save(tmp_path / "a.jsonl", jsonl({"prompt": "How?", "response": "MARKER is how it goes."} | own | hidden))
    result = cli("import", source, "--out", tmp_path / "t.jsonl", "--json")
    assert "MARKER" not in (tmp_path / "t.jsonl").read_text()
    assert next(iter_traces(tmp_path / "t.jsonl")).extra == own
    assert set(result.json["withheld"]) == hidden.keys()
    assert "--keep" in result.err
    assert cli("traces", source, "--where", "previous_answer=MARKER", "--json").json["traces"] == 1
    cli("import", source, "--out", tmp_path / "u.jsonl", "--keep", "antwort")
    assert next(iter_traces(tmp_path / "u.jsonl")).extra == own | {"antwort": hidden["antwort"]}


@pytest.mark.parametrize("suffix", ["json", "csv"])
def test_langfuse_observations(tmp_path, suffix):
    cells = [{k: json.dumps(v) if isinstance(v, dict | list) else v for k, v in row.items()} for row in LANGFUSE]
    content = {"data": LANGFUSE, "meta": {"page": 1}} if suffix == "json" else pd.DataFrame(cells).to_csv(index=False)
    (good, failed), told = read(tmp_path / f"a.{suffix}", content)
    assert (good.prompt, good.output_tokens, good.turn, good.max_tokens, good.latency_ms) == ("How?", 50, 2, 64, 2000)
    assert (good.group, good.model, failed.status, failed.error) == ("t1", "cook", "error", "Timeout")
    assert "not an LLM call" in told
    assert "MARKER" not in stored([good, failed])


def test_guidellm_report(tmp_path):
    traces, _ = read(tmp_path / "a.json", GUIDELLM)
    assert [(t.prompt, t.status, t.censored) for t in traces] == [
        ("Soup?", "ok", False),
        ("Stew?", "ok", True),
        ("Pie?", "error", False),
        ("Tea?", "cancelled", True),
    ]
    assert (traces[0].output_tokens, traces[0].latency_ms, traces[0].max_tokens) == (12, 1500, 64)


def test_chatgpt_export(tmp_path):
    traces, _ = read(tmp_path / "conversations.json", [CHATGPT])
    assert {t.id: (t.prompt, t.output_tokens, t.status, t.finish_reason, t.last_tools) for t in traces} == {
        "stopped": ("Soup?", 2, "cancelled", None, None),
        "call": ("Soup?", 4, "ok", "tool_calls", None),
        "reply": ("Soup?", 5, "ok", "length", ("python",)),
    }
    assert {(t.group, t.model) for t in traces} == {("c1", "cook")}
    assert "MARKER" not in stored(traces)


def test_open_inference_spans_flat_and_as_phoenix_tables_them(tmp_path):
    call = {"tool_call.function.name": "weigh", "tool_call.function.arguments": "{}"}
    messages = [
        {"message.role": "user", "message.contents": [{"message_content.text": "How heavy?"}]},
        {"message.role": "assistant", "message.tool_calls": [call]},
        {"message.role": "tool", "message.content": "MARKER"},
    ]
    span = {"context.span_id": "s", "span_kind": "LLM", "attributes.llm.input_messages": messages}
    span |= {"attributes.llm.token_count.completion": 5, "attributes.llm.invocation_parameters": '{"max_tokens": 9}'}
    frame = pd.DataFrame([span, {"context.span_id": "t", "span_kind": "CHAIN"}]).set_index("context.span_id")
    for data in (frame, save(tmp_path / "a.csv", frame.to_csv()), save(tmp_path / "a.parquet", frame.to_parquet())):
        (trace,) = iter_traces(data)
        assert (trace.prompt, trace.output_tokens, trace.max_tokens) == ("How heavy?", 5, 9)
        assert (trace.last_tools, trace.last_result_chars, trace.extra) == (("weigh",), 6, None)


_MLFLOW = """
import json, threading, mlflow, openai
from http.server import BaseHTTPRequestHandler, HTTPServer

class Backend(BaseHTTPRequestHandler):
    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        reply = {"choices": [{"message": {"role": "assistant", "content": "MARKER"}, "finish_reason": "length"}],
                 "usage": {"prompt_tokens": 9, "completion_tokens": asked["max_tokens"], "total_tokens": 99}}
        self.send_response(200 if asked["max_tokens"] > 1 else 429)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

server = HTTPServer(("127.0.0.1", 0), Backend)
threading.Thread(target=server.serve_forever, daemon=True).start()
client = openai.OpenAI(base_url=f"http://127.0.0.1:{server.server_port}", api_key="none", max_retries=0)
mlflow.set_tracking_uri("sqlite:///mlflow.db")
mlflow.openai.autolog()
messages = []
with mlflow.start_span("agent", span_type="AGENT") as span:
    span.set_inputs("Dinner")
    span.set_outputs("MARKER")
    for text, cap in (("Soup?", 23), ("How?", 412), ("Again?", 1)):
        messages.append({"role": "user", "content": text})
        try:
            client.chat.completions.create(model="cook", messages=list(messages), max_tokens=cap)
        except openai.RateLimitError:
            pass
        messages.append({"role": "assistant", "content": "MARKER"})
mlflow.flush_trace_async_logging()
open("trace.json", "w").write(mlflow.search_traces(return_type="list")[0].to_json())
table = mlflow.search_traces()
table.to_csv("table.csv")
table.to_json("table.jsonl", orient="records", lines=True)
table.to_json("columns.json")
"""


def test_exports_of_the_real_mlflow(tmp_path):
    subprocess.run([sys.executable, "-c", _MLFLOW], cwd=tmp_path, check=True, capture_output=True, timeout=300)
    for name in ("trace.json", "table.csv", "table.jsonl", "columns.json"):
        traces = list(iter_traces(tmp_path / name))
        assert pairs(traces) == [("Soup?", 23), ("How?", 412), ("Again?", None)], name
        assert [(t.turn, t.censored, t.status) for t in traces] == [
            (1, True, "ok"),
            (2, True, "ok"),
            (3, False, "error"),
        ]
        assert len({(trace.group, trace.model) for trace in traces}) == 1
        assert "MARKER" not in stored(traces)


@pytest.mark.parametrize(
    ("prompt", "system", "kind"),
    [
        ("### Task:\nSummarize the conversation history that will be compacted out of the chat.", None, "compaction"),
        ("Your task is to reflect the speaker's likely facial expression through a fitting emoji.", None, "emoji"),
        ("History:\nUSER: hi\nQuery: hi", "Available Tools: []\n\nYour task is to choose", "tool_choice"),
        ("Please generate a concise, 5-word-or-less title for this.", None, "title"),
        ("Query: hi", "Be brief.", "chat"),
    ],
)
def test_more_background_calls(prompt, system, kind):
    assert kind_of(prompt, system) == kind
