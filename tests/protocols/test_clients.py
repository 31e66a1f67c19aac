"""Requests in the shapes that real clients send. The texts are our own, but for the marks that the parser matches."""

import json

import pytest

import outlen
from outlen.errors import UsageError
from outlen.model.shapes import as_shape
from outlen.protocols.replies.parser import Reply
from outlen.protocols.requests.llm_names import llm_key
from outlen.protocols.requests.parser import parse
from outlen.protocols.requests.questions import question_in
from outlen.protocols.requests.routes import (
    GEMINI,
    OPENAI_COMPLETIONS,
    fields_in_path,
    fold_keys,
    protocol_for,
    read_request,
)
from outlen.protocols.requests.shape import shape_of
from outlen.protocols.requests.tables import TABLES
from outlen.traces.exchange import make_trace
from outlen.traces.record import from_dict, to_dict
from outlen.zoo.manifest import Scales

REMINDER = "<system-reminder>\n" + "Tests live beside the code. " * 40 + "\n</system-reminder>"
SOURCES = '<context>\n<source id="1">Tea is a drink.</source>\n</context>\n\n'
RETRIEVED = "### Task:\nRespond to the user query using the provided context, and be kind.\n\n" + SOURCES
ESSAY = "Write a 2000 word design document for a booking system"
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "ls", "arguments": "{}"}}]}


def user(*texts):
    return {"role": "user", "content": [{"type": "text", "text": text} for text in texts]}


def shape(**body):
    return as_shape({"messages": [user("Why?")]} | body)


@pytest.mark.parametrize(
    "parts",
    [
        (REMINDER, "Why?", REMINDER),
        (REMINDER + REMINDER + "Why?",),
        (RETRIEVED + "Why?",),
        ("### Task:\nAntworte mit Quellen.\n" + SOURCES + "Why?",),
        (RETRIEVED + "<user_query>\nWhy?\n</user_query>\nWhy?",),
        (RETRIEVED + '<attached_files>\n<file name="a"/>\n</attached_files>\n\nWhy?',),
        ("Why?\n\n#### Code Interpreter\n\nYou have access to a Python code interpreter, so use it.",),
        ("Why?", "\n--- Content from referenced files ---", "Tea is a drink.", "\n--- End of content ---"),
        ('Called the Read tool with the following input: {"a": 1}', "<content>\n1: Tea\n</content>", "Why?"),
        ("<task>\nWhy?\n</task>", "<environment_details>\nTwo tabs\n</environment_details>"),
    ],
)
def test_the_question_is_found_in_every_protocol(parts):
    whole = "\n".join(parts)
    gemini = {"contents": [{"role": "user", "parts": [{"text": text} for text in parts]}]}
    for given in ([user(*parts)], {"input": [user(*parts)]}, {"prompt": whole}, gemini, whole):
        assert (as_shape(given).prompt, as_shape(given).context_chars) == ("Why?", len(whole))
    assert parse(gemini).turns[0].text == whole  # what a replay sends


@pytest.mark.parametrize(
    "text",
    [
        " Why? \n",
        "What is <system-reminder>this</system-reminder>",
        "<system-reminder> is a tag. What is it for?",
        "<task>Sum up</task> the text below",
        "### Task:\nSum up <context>this</context>",
        "Open docs/no_think",
        "/no_thinking is no switch",
    ],
)
def test_a_persons_own_text_is_left_alone(text):
    assert question_in(text) == text
    assert as_shape(text).thinking is None


def test_reminders_do_not_hide_the_length():
    model = outlen.load("bundled/general:2")
    hello, essay = (model.predict([user(REMINDER, text, REMINDER)]).expected_tokens for text in ("Say hi", ESSAY))
    assert hello < 200
    assert essay > 800


def test_a_clients_own_messages_are_no_questions_or_answers():
    codex = [user("# AGENTS.md instructions for /p\n<INSTRUCTIONS>\nBe neat\n</INSTRUCTIONS>", REMINDER)]
    qwen = [
        user("This is the Qwen Code. We are setting up the context of a folder."),
        {"role": "assistant", "content": "Got it. Thanks for the context!"},
    ]
    for opening in (codex, qwen):
        found = as_shape([*opening, user("Why?"), user(REMINDER)])
        assert (found.prompt, found.turn, found.earlier_answers) == ("Why?", 1, None)
    assert as_shape([user(REMINDER)]).prompt == REMINDER


@pytest.mark.parametrize(
    ("after", "prompt", "results"),
    [
        ([REMINDER], "Go", 1),
        (["<status>unknown to us</status>"], "Go", 1),
        (["[Request interrupted by user for tool use]"], "Go", 1),
        (["<turn_aborted>Stopped.</turn_aborted>", ESSAY], ESSAY, None),
        (["[Request interrupted by user for tool use]", ESSAY, REMINDER], ESSAY, None),
    ],
)
def test_text_after_a_result_is_a_question_only_if_a_person_wrote_it(after, prompt, results):
    beside = {"role": "user", "content": [{"type": "tool_result", "content": "ok"}, *user(*after)["content"]]}
    for ending in ([beside], [{"role": "tool", "content": "ok"}, *map(user, after)]):
        found = as_shape([user("Go"), CALL, *ending])
        assert (found.prompt, found.last_results) == (prompt, results)


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        ({"prompt": "### Task:\nPredict 3-5 useful messages this user might send."}, "follow_up"),
        ({"prompt": 'Name it, as {\n "title" : "..."}\n<chat_history>Hi</chat_history>'}, "title"),
        ({"prompt": "Go", "system": "You are a title generator. You output ONLY a thread title."}, "title"),
        ({"prompt": "def f(", "suffix": "return x"}, "completion"),
        ({"prompt": "<|fim_prefix|>def f(<|fim_suffix|><|fim_middle|>"}, "completion"),
        ({"input_prefix": "def f("}, "completion"),
        ({"prompt": "Why?", "suffix": ""}, None),
        ({"prompt": RETRIEVED + "Why?"}, None),
    ],
)
def test_predict_and_a_trace_know_the_kind(body, kind):
    assert as_shape(body).kind == kind
    assert make_trace(OPENAI_COMPLETIONS, body, Reply("ok")).kind == (kind or "chat")


@pytest.mark.parametrize(
    "body",
    [
        {"messages": [user("Why? /no_think")], "think": "high"},
        {"messages": [user(REMINDER, "/no_think Why?"), user(REMINDER)]},
        {"messages": [user("Why?"), {"role": "assistant", "content": "<think>\n\n</think>\n\n"}]},
        {"system": "Be brief. /no_think"},
        {"reasoning": {"enabled": False, "effort": "high"}},
        {"reasoning": "off"},
        {"chat_template_kwargs": {"thinking": False}},
        {"thinking_budget_tokens": 0},
        {"generationConfig": {"thinkingConfig": {"thinkingBudget": 0}}},
        {"model": "qwen3:4b-instruct"},
        {"model": "Qwen/Qwen3-VL-8B-Instruct"},
    ],
)
def test_every_way_to_turn_thinking_off(body):
    found = shape(**body)
    assert (found.prompt, found.thinking, found.thinking_effort, found.thinking_budget) == ("Why?", False, None, None)


def test_which_llms_think_unasked():
    scales = Scales(thinks_by_default=TABLES["thinks_by_default"])
    thinkers = ["gemma4:12b", "glm-4.7-flash", "nemotron-3-nano", "nvidia/NVIDIA-Nemotron-3-Nano-30B", "qwen3.5:9b"]
    others = ["gemma3:4b", "qwen3-coder:30b", "olmo-3:7b-instruct", "qwen:32b", "llama3.2"]
    thinkers += ["o3-mini", "gpt-5-mini", "gpt-5-2025-08-07", "gemini-2.5-pro", "zai-org/GLM-5", "kimi-k2.5"]
    thinkers += ["baidu/ERNIE-4.5-21B-A3B-Thinking", "mistralai/Ministral-3-14B-Reasoning-2512"]
    others += ["gpt-5.1", "gpt-5.2-2025-12-11", "gemini-2.5-flash-lite", "kimi-k2", "ministral-3:14b"]
    assert [name for name in thinkers + others if scales.thinks(llm_key(name), None)] == thinkers


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({"think": "low"}, {"thinking": True, "thinking_effort": "low"}),
        ({"reasoning": {"effort": "xhigh"}}, {"thinking": True, "thinking_effort": "xhigh"}),
        ({"config": {"thinking_config": {"thinking_level": "LOW"}}}, {"thinking": True, "thinking_effort": "low"}),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, {"thinking": True, "thinking_budget": 1024}),
        ({"thinking_token_budget": 64}, {"thinking": None, "thinking_budget": 64}),
        ({"config": {"thinkingConfig": {"thinkingBudget": -1}}}, {"thinking": True, "thinking_budget": None}),
        ({"text": {"verbosity": "low"}}, {"verbosity": "low"}),
        ({"stop": "\n"}, {"one_line": True}),
        ({"options": {"stop": ["User:", "\n"]}}, {"one_line": True}),
        (
            {"stop": ["\nUser:", "\n\n"], "n": 1, "ignore_eos": False},
            dict.fromkeys(["one_line", "n_choices", "ignore_eos"]),
        ),
        ({"n": 3, "min_tokens": 50, "ignore_eos": True}, {"n_choices": 3, "min_tokens": 50, "ignore_eos": True}),
        ({"structured_outputs": {"choice": ["yes", "no"]}}, {"answer_format": "schema"}),
        ({"structured_outputs": {"json_object": True}}, {"answer_format": "json"}),
        ({"tools": [{"type": "custom", "custom": {"name": "patch"}}]}, {"tool_names": ("patch",)}),
        ({"toolConfig": {"tools": [{"toolSpec": {"name": "a"}}]}}, {"tool_names": ("a",)}),
        ({"tools": [{"name": "both", "tools": [{"name": "a"}, {"name": "b"}]}]}, {"tool_names": ("a", "b")}),
    ],
)
def test_options_are_read_and_stored(options, wanted):
    body = {"prompt": "Why?"} | options
    stored = json.loads(json.dumps(to_dict(make_trace(OPENAI_COMPLETIONS, body, Reply("ok", output_tokens=5)))))
    for found in (as_shape(body), from_dict(stored), as_shape(stored)):
        assert {name: getattr(found, name) for name in wanted} == wanted


def test_shell_and_custom_calls_are_steps():
    shell = [
        {"type": "shell_call", "action": {"commands": ["ls"]}},
        {"type": "shell_call_output", "output": [{"stdout": "abc", "stderr": "de"}]},
    ]
    found = as_shape({"prompt": {"id": "stored"}, "input": [user("Go"), *shell]})
    assert (found.prompt, found.last_tools, found.last_result_chars) == ("Go", ("shell",), 5)
    custom = {"role": "assistant", "tool_calls": [{"type": "custom", "custom": {"name": "patch", "input": "+a"}}]}
    found = as_shape([user("Go"), custom, {"role": "tool", "content": "ok"}])
    assert (found.last_tools, found.previous_answer_chars) == (("patch",), 7)


def test_gemini_says_the_same_as_openai():
    gemini = {
        "systemInstruction": {"parts": [{"text": "Be brief"}]},
        "generationConfig": {"maxOutputTokens": 64, "responseMimeType": "application/json"},
        "tools": [{"functionDeclarations": [{"name": "ls"}]}, {"googleSearch": {}}],
        "toolConfig": {"functionCallingConfig": {"mode": "ANY"}},
        "contents": [
            {"parts": {"text": "Go"}},
            {"role": "model", "parts": [{"text": "Hm", "thought": True}, {"functionCall": {"name": "ls"}}]},
            {"role": "user", "parts": [{"functionResponse": {"name": "ls", "response": {"output": "ok"}}}]},
        ],
    }
    openai = {
        "messages": [{"role": "system", "content": "Be brief"}, user("Go"), CALL, {"role": "tool", "content": "ok"}],
        "max_tokens": 64,
        "response_format": {"type": "json_object"},
        "tools": [{"function": {"name": "ls"}}, {"type": "googleSearch"}],
        "tool_choice": "required",
    }
    assert shape_of(parse(gemini)) == shape_of(parse(openai))
    for contents in ("Why?", ["Why?"], [{"text": "Why?"}], {"parts": [{"text": "Why?"}]}):
        assert as_shape({"contents": contents}).prompt == "Why?"


def test_geminis_route_names_the_llm_and_whether_to_stream():
    path = "/v1/projects/p/publishers/google/models/qwen3:8b:streamGenerateContent?alt=sse"
    assert protocol_for(path) is protocol_for("/v1beta/models/m:generateContent") is GEMINI
    assert protocol_for("/v1beta/models/m:countTokens") is None
    body = fold_keys({"contents": "Why?", "generationConfig": {"maxOutputTokens": 64}}) | fields_in_path(path)
    request = read_request(GEMINI, body)
    assert (request.llm, request.max_tokens, body["stream"]) == ("qwen3:8b", 64, True)


@pytest.mark.parametrize(
    "body",
    [
        {"inputs": "Why?"},
        {"prompt": [1, 2, 3]},
        {"prompt": {"id": "stored"}},
        {"input": {"question": "Why?"}},
        {"messages": [{"from": "human", "value": "Why?"}]},
        {"messages": [{"role": "customer", "content": "Why?"}]},
        {"messages": [{"role": "user", "text": "Why?"}]},
        {"messages": [{"role": "user", "content": [{"type": "text", "content": "Why?"}]}]},
        {"contents": [{"parts": [{"words": "Why?"}]}]},
    ],
)
def test_a_body_that_is_not_understood_is_refused(body):
    with pytest.raises(UsageError, match="request"):
        as_shape(body)


def test_a_request_that_really_has_no_text_is_not_refused():
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
    result = {"type": "function_call_output", "output": "ok"}
    for body in ({"prompt": ""}, [image], {"input": [result]}, {"contents": [{"parts": [{"inlineData": {}}]}]}):
        assert as_shape(body).prompt == ""


def test_the_question_inside_copilots_and_cursors_tags():
    copilot = "<context>.</context><reminderInstructions>.</reminderInstructions>\n<userRequest>\nHi\n</userRequest>"
    cursor = "<additional_data>.</additional_data>\n\n<user_query>Hi</user_query>\n<system_reminder>x</system_reminder>"
    own = "<context>My notes</context>\nSum them up."
    assert list(map(question_in, (copilot, cursor, own))) == ["Hi", "Hi", own]
