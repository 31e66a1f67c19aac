import copy
import json
from contextlib import suppress

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outlen.errors import OutlenError
from outlen.importing.read import ReadReport, iter_traces, read_prompts
from outlen.protocols.requests.parser import as_request
from outlen.traces.record import from_dict
from support.traces import (
    CHATGPT,
    GUIDELLM,
    JAEGER,
    LANGFUSE,
    LITELLM,
    NUMBERED,
    OPEN_WEBUI,
    SHAREGPT,
    USAGE,
    assistant,
    batch_request,
    batch_result,
    completion,
    encode,
    jsonl,
    otlp,
    pairs,
    read,
    save,
    span,
    user,
)


def test_sharegpt_gives_each_turn_in_one_group(tmp_path):
    (first, second), told = read(tmp_path / "a.json", [SHAREGPT])
    assert (first.prompt, first.turn, second.prompt, second.turn) == ("Soup?", 1, "How?", 2)
    assert second.previous_answer_chars == len("Leek and potato.")
    assert first.group == second.group == "aB3dE9x"
    assert (first.output_tokens, first.count_source) == (4, "estimate")
    assert "no prompt before it" in told
    assert "2 answers had no token count" in told


def test_named_tokenizer_counts_without_its_own_truncation(tmp_path):
    spec = {
        "version": "1.0",
        "truncation": {"direction": "Right", "max_length": 5, "strategy": "LongestFirst", "stride": 0},
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": {"?": 0}, "unk_token": "?"},
    }
    save(tmp_path / "model" / "tokenizer.json", spec)
    traces, _ = read(tmp_path / "a.json", [SHAREGPT], tokenizer=str(tmp_path / "model"))
    assert [(trace.output_tokens, trace.count_source) for trace in traces] == [(3, "tokenizer"), (7, "tokenizer")]
    with pytest.raises(OutlenError, match="no tokenizer at"):
        read(tmp_path / "a.json", [SHAREGPT], tokenizer="owner/typo")


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_openai_chat_with_a_tool_call(tmp_path, suffix):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "timer", "arguments": '{"minutes": 7}'}}]}
    messages = [{"role": "system", "content": "Cook."}, user("Egg?"), call, {"role": "tool", "content": "set"}]
    rows = [{"messages": [*messages, assistant("Done.")], "tools": [{"type": "function"}]}]
    frame = pd.DataFrame(rows)
    content = {"jsonl": jsonl(*rows), "csv": frame.to_csv(), "parquet": frame.to_parquet()}[suffix]
    traces, _ = read(tmp_path / f"a.{suffix}", content)
    assert [(trace.prompt, trace.system, trace.tools) for trace in traces] == [("Egg?", "Cook.", 1)] * 2
    assert traces[0].output_tokens > traces[1].output_tokens == 2
    (row,) = read_prompts(tmp_path / f"a.{suffix}")
    assert (row.prompt, row.messages) == ("Egg?", messages)


def test_a_requests_history_is_not_taken_for_more_requests(tmp_path):
    messages = [user("Soup?"), assistant("Leek."), user([{"type": "text", "text": "How?"}, {"type": "image_url"}])]
    rows = [
        {"messages": messages, "usage": {"completion_tokens": 40}},
        {"request": {"messages": messages, "max_tokens": 9}, "response": completion(9, "length")},
        {"prompt": "Stew?", "response": "Beef.", "eval_count": 3, "eval_duration": 2_000_000, "context": [1, 2]},
    ]
    traces, _ = read(tmp_path / "a.jsonl", jsonl(*rows))
    assert pairs(traces) == [("How?", 40), ("How?", 9), ("Stew?", 3)]
    assert (traces[1].censored, traces[1].max_tokens, traces[1].model) == (True, 9, "cook-8b")
    assert (traces[2].generation_ms, traces[2].count_source) == (2, "eval_count")
    assert "context" not in (traces[2].extra or {})


def test_usage_summed_over_several_choices_is_not_one_answers_length(tmp_path):
    reply = completion(900)
    reply["choices"] *= 3
    (trace,), _ = read(tmp_path / "a.jsonl", jsonl({"prompt": "Soup?", "response": reply}))
    assert (trace.output_tokens, trace.count_source) == (3, "estimate")


def test_other_columns_are_kept_but_not_credentials(tmp_path):
    row = {"prompt": "Soup?", "output_tokens": 4, "team": "a", "api_key": "k", "meta": {"Authorization": "k", "n": 1}}
    assert read(tmp_path / "a.jsonl", jsonl(row))[0][0].extra == {"team": "a", "meta": {"n": 1}}


@pytest.mark.parametrize("order", [1, -1])
def test_batch_files_are_joined(tmp_path, order):
    asked = save(tmp_path / "in.jsonl", jsonl(*(batch_request(key, key * 2) for key in "abcd")))
    failure = {"custom_id": "c", "response": None, "error": {"code": "batch_expired", "message": "Too late"}}
    answered = save(tmp_path / "out.jsonl", jsonl(batch_result("b", 500, "length"), batch_result("a", 7), failure))
    report = ReadReport()
    traces = sorted(iter_traces([asked, answered][::order], report=report), key=lambda trace: trace.prompt)
    assert pairs(traces) == [("aa", 7), ("bb", 500), ("cc", None)]
    assert (traces[1].censored, traces[2].status, traces[2].error) == (True, "error", "Too late")
    assert "in.jsonl, line 4: skipped 1 row: no answer" in report.lines()[0]
    assert [row.shape.max_tokens for row in read_prompts(asked)] == [500] * 4
    with pytest.raises(OutlenError, match=r"(?s)has no prompts.*input file"):
        list(iter_traces(answered))


def test_two_batches_with_the_same_ids_are_not_mixed(tmp_path):
    files = [save(tmp_path / f"{name}.jsonl", jsonl(batch_request("1", name))) for name in "ab"]
    with pytest.raises(OutlenError, match="one batch"):
        list(iter_traces(files))


def test_open_webui_has_every_branch(tmp_path):
    traces, _ = read(tmp_path / "a.json", [OPEN_WEBUI])
    assert {trace.id: (trace.prompt, trace.output_tokens, trace.status, trace.turn) for trace in traces} == {
        "b": ("Soup?", 5, "ok", 1),
        "c": ("Soup?", 2, "cancelled", 1),
        "e": ("How?", None, "error", 2),
        "f": ("How?", 70, "ok", 2),
    }
    assert {(trace.group, trace.system, trace.extra) for trace in traces} == {("chat-7", "Be brief.", None)}


def test_litellm(tmp_path):
    spend = LITELLM | {"messages": "{}", "response": "{}"}
    rows = [
        LITELLM,
        spend | {"proxy_server_request": json.dumps({"messages": [user("Stew?")]})},
        LITELLM | {"status": "failure", "error_str": "Timeout", "completion_tokens": 0, "response": None},
        LITELLM | {"call_type": "aembedding"},
        LITELLM | {"cache_hit": True},
        LITELLM | {"messages": [user("redacted-by-litellm")]},
    ]
    (first, second, third), told = read(tmp_path / "a.jsonl", jsonl(*rows))
    assert pairs([first, second]) == [("Soup?", 40), ("Stew?", 40)]
    assert (first.latency_ms, first.ttft_ms, first.max_tokens, first.extra) == (2000, 250, 64, None)
    assert not third.usable
    assert "skipped 3" in told
    with pytest.raises(OutlenError, match=r"(?s)has no prompts.*store_prompts_in_spend_logs"):
        read(tmp_path / "a.json", spend)


WRAPPED = otlp(
    span("outer", "agent", 0, 9, USAGE | NUMBERED),
    span("call", "middle", 1, 3, USAGE | NUMBERED),
    span("middle", "outer", 0, 5, USAGE),
    span("agent", "", 0, 10, USAGE | {"gen_ai.operation.name": "invoke_agent"}),
    span("http", "call", 1, 2, {"http.method": "POST"}),
)


@pytest.mark.parametrize("content", [JAEGER, WRAPPED, jsonl(WRAPPED, WRAPPED)], ids=["jaeger", "otlp", "collector"])
def test_each_call_in_a_trace_counts_once(tmp_path, content):
    (trace,), told = read(tmp_path / "a.json", content)
    assert (trace.prompt, trace.output_tokens, trace.system, trace.latency_ms) == ("Soup?", 40, "Be brief.", 2000)
    assert trace.censored
    assert "skipped" not in told


def test_parallel_calls_that_look_alike_are_both_kept(tmp_path):
    spans = otlp(span("a", "root", 0, 9, USAGE | NUMBERED), span("b", "root", 1, 3, USAGE | NUMBERED))
    assert [trace.id for trace in read(tmp_path / "a.json", spans)[0]] == ["a", "b"]
    with pytest.raises(OutlenError, match=r"(?s)has no prompts.*CAPTURE_MESSAGE_CONTENT"):
        read(tmp_path / "a.json", otlp(span("a", "", 0, 1, USAGE)))


def test_spans_from_the_real_sdk(tmp_path):
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

    with (tmp_path / "spans.log").open("w") as file:
        provider = TracerProvider(shutdown_on_exit=False)
        provider.add_span_processor(SimpleSpanProcessor(ConsoleSpanExporter(out=file)))
        tracer = provider.get_tracer("test")
        asked = json.dumps([{"role": "user", "parts": [{"type": "text", "content": "Soup?"}]}])
        tracer.start_span("chat", attributes=USAGE | {"gen_ai.input.messages": asked}).end()
        with tracer.start_as_current_span("chat", attributes=USAGE) as current:
            current.add_event("gen_ai.user.message", {"content": "Stew?"})
    assert pairs(iter_traces(tmp_path / "spans.log")) == [("Soup?", 40), ("Stew?", 40)]


def _slots(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _slots(value[key])


SAMPLES = [
    [SHAREGPT],
    [OPEN_WEBUI],
    [LITELLM],
    CHATGPT,
    GUIDELLM,
    JAEGER,
    LANGFUSE,
    otlp(span("a", "", 0, 1, USAGE | NUMBERED)),
    [batch_request("a", "Soup?"), batch_result("a", 4)],
    [{"prompt": "Soup?", "response": completion(4), "time": 1, "samples": [1], "tools": 1, "latency_s": 1, "x": 1}],
    [{"format_version": 1, "prompt": "Soup?", "output_tokens": 1, "status": "ok", "time": "x", "ttft_ms": 1}],
]
ODD = [None, True, -1, 10**400, float("nan"), float("inf"), "", "\ud800", "{}", "[1]", [], [[]], [{}], {}, {"a": {}}]


@given(st.data())
@settings(max_examples=250)
def test_any_value_anywhere_gives_valid_traces_or_a_message(tmp_path, data):
    sample = copy.deepcopy(data.draw(st.sampled_from(SAMPLES)))
    for parent, key in data.draw(st.lists(st.sampled_from(list(_slots(sample))), min_size=1, max_size=3)):
        parent[key] = data.draw(st.sampled_from(ODD))
    path = save(tmp_path / "a.json", sample)
    with suppress(OutlenError):
        assert all(isinstance(row.prompt, str) for row in read_prompts(path))
    with suppress(OutlenError):
        for trace in iter_traces(path):
            assert from_dict(json.loads(encode(trace))).output_tokens == trace.output_tokens


def test_a_front_ends_background_calls_are_marked(tmp_path):
    rows = [{"prompt": "Soup?"}, {"prompt": "### Task:\nGenerate 1-3 broad tags"}, {"prompt": "Stew?", "kind": "mine"}]
    path = save(tmp_path / "log.jsonl", jsonl(*(row | {"output_tokens": 5} for row in rows)))
    assert [trace.kind for trace in iter_traces(path)] == ["chat", "tags", "mine"]


@pytest.mark.parametrize("role", ["\uff55\uff53\uff45\uff52", "user.", " Human: ", "USER"])
def test_a_role_however_it_is_spelled(tmp_path, role):
    messages = [user("Soup?"), assistant("Leek."), {"role": role, "content": "Bread?"}, assistant("Rye.")]
    path = save(tmp_path / "log.jsonl", jsonl({"messages": messages}))
    assert [trace.prompt for trace in iter_traces(path)] == ["Soup?", "Bread?"]
    assert as_request(messages).turns[-2].text == "Bread?"


@pytest.mark.parametrize("count", [{}, {"output_tokens": 5}])
def test_an_unknown_role_never_lends_its_answer_to_an_earlier_prompt(tmp_path, count):
    messages = [user("Soup?"), assistant("Leek."), {"role": "Kunde", "content": "Bread?"}, assistant("Rye.")]
    path = save(tmp_path / "log.jsonl", jsonl({"messages": messages} | count, {"prompt": "Tea?", "output_tokens": 1}))
    report = ReadReport()
    assert [trace.prompt for trace in iter_traces(path, report=report)] == (["Tea?"] if count else ["Soup?", "Tea?"])
    assert "'kunde'" in " ".join(report.lines())


def test_a_request_that_lacks_its_count_does_not_repeat_its_history(tmp_path):
    first = {"messages": [user("Soup?")], "completion_tokens": 5}
    second = {"messages": [user("Soup?"), assistant("Leek."), user("Bread?")], "completion_tokens": None}
    report = ReadReport()
    assert pairs(iter_traces(save(tmp_path / "log.jsonl", jsonl(first, second)), report=report)) == [("Soup?", 5)]
    assert "no token count" in " ".join(report.lines())
