"""Small logs in other people's formats, and short ways to read them."""

import json

from outlen.common.jsontext import dumps
from outlen.importing.read import ReadOptions, ReadReport, iter_traces
from outlen.traces.store import to_row


def jsonl(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def encode(trace):
    return dumps(to_row(trace)) + b"\n"


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    content = content if isinstance(content, str | bytes) else json.dumps(content, indent=1)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read(path, content, **options):
    """The traces in a file with this content, and what the user is told."""
    report = ReadReport()
    traces = list(iter_traces(save(path, content), ReadOptions(**options), report))
    return traces, "\n".join(report.lines())


def pairs(traces):
    return [(trace.prompt, trace.output_tokens) for trace in traces]


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def completion(tokens, reason="stop"):
    return {
        "id": f"chatcmpl-{tokens}",
        "created": 1773480046,
        "model": "cook-8b",
        "choices": [{"message": assistant("Simmer it."), "finish_reason": reason}],
        "usage": {"prompt_tokens": 9, "completion_tokens": tokens},
    }


def batch_request(key, prompt):
    return {"custom_id": key, "url": "/v1/chat/completions", "body": {"messages": [user(prompt)], "max_tokens": 500}}


def batch_result(key, tokens, reason="stop"):
    return {"custom_id": key, "response": {"status_code": 200, "body": completion(tokens, reason)}, "error": None}


def span(name, parent, start, stop, attributes):
    def wrapped(value):
        return {"intValue": str(value)} if isinstance(value, int) else {"stringValue": value}

    return {
        "traceId": "t1",
        "spanId": name,
        "parentSpanId": parent,
        "startTimeUnixNano": str((1773480000 + start) * 10**9),
        "endTimeUnixNano": str((1773480000 + stop) * 10**9),
        "attributes": [{"key": key, "value": wrapped(value)} for key, value in attributes.items()],
    }


def otlp(*spans):
    return {"resourceSpans": [{"resource": {}, "scopeSpans": [{"spans": list(spans)}]}]}


USAGE = {"gen_ai.request.model": "cook-8b", "gen_ai.usage.input_tokens": 9, "gen_ai.usage.output_tokens": 40}
NUMBERED = {
    "gen_ai.prompt.0.role": "system",
    "gen_ai.prompt.0.content": "Be brief.",
    "gen_ai.prompt.1.role": "user",
    "gen_ai.prompt.1.content": "Soup?",
    "gen_ai.completion.0.finish_reason": "length",
}
JAEGER = {
    "data": [
        {
            "traceID": "t1",
            "spans": [
                {
                    "traceID": "t1",
                    "spanID": "s1",
                    "references": [{"refType": "CHILD_OF", "spanID": "s0"}],
                    "startTime": 1773480000000000,
                    "duration": 2000000,
                    "tags": [{"key": key, "value": value} for key, value in (USAGE | NUMBERED).items()],
                }
            ],
        }
    ],
    "errors": None,
}
SHAREGPT = {
    "id": "aB3dE9x_4",
    "conversations": [
        {"from": "gpt", "value": "The end of an earlier part."},
        {"from": "human", "value": "Soup?"},
        {"from": "gpt", "value": "Leek and potato."},
        {"from": "human", "value": "How?"},
        {"from": "gpt", "value": "Sweat the leeks, add stock and simmer."},
        {"from": "human", "value": "Thanks"},
    ],
}
OPEN_WEBUI = {
    "id": "chat-7",
    "user_id": "u1",
    "chat": {
        "params": {"system": "Be brief."},
        "history": {
            "messages": {
                "a": {"id": "a", "parentId": None, **user("Soup?")},
                "b": {"id": "b", "parentId": "a", **assistant("Leek."), "model": "cook", "usage": {"eval_count": 5}},
                "c": {"id": "c", "parentId": "a", **assistant("Pea"), "done": False, "info": {"eval_count": 2}},
                "d": {"id": "d", "parentId": "b", **user("How?")},
                "e": {"id": "e", "parentId": "d", **assistant(""), "error": {"content": "down"}},
                "f": {"id": "f", "parentId": "d", **assistant("Simmer."), "usage": {"completion_tokens": 70}},
            }
        },
    },
}
LITELLM = {
    "id": "call-1",
    "call_type": "acompletion",
    "api_key": "hashed-key",
    "requester_ip_address": "192.0.2.1",
    "status": "success",
    "stream": True,
    "startTime": 1773480000.0,
    "completionStartTime": 1773480000.25,
    "endTime": 1773480002.0,
    "model": "cook-8b",
    "completion_tokens": 40,
    "messages": [user("Soup?")],
    "response": completion(40),
    "model_parameters": {"max_tokens": 64},
}
_GENERATION = {"traceId": "t1", "type": "GENERATION", "model": "cook", "startTime": "2026-03-14T09:20:00.000Z"}
LANGFUSE = [
    {"id": "a", "traceId": "t1", "type": "SPAN", "input": "Dinner", "output": "MARKER"},
    _GENERATION
    | {
        "id": "b",
        "endTime": "2026-03-14T09:20:02.000Z",
        "input": [user("Soup?"), assistant("MARKER"), user("How?")],
        "output": assistant("MARKER"),
        "modelParameters": {"max_tokens": 64},
        "usageDetails": {"input": 9, "output": 20, "output_reasoning_tokens": 30, "total": 59},
        "metadata": {"echo": "MARKER"},
    },
    _GENERATION
    | {"id": "c", "input": "Stew?", "level": "ERROR", "statusMessage": "Timeout", "usage": {"input": 0, "output": 0}},
]


def _benchmarked(prompt, tokens, **options):
    arguments = json.dumps({"method": "POST", "body": {"messages": [user(prompt)], **options}})
    return {"request_id": prompt, "request_args": arguments, "output_tokens": tokens, "request_latency": 1.5}


GUIDELLM = {
    "metadata": {"version": 1},
    "args": {"data": [{"kind": "file"}]},
    "benchmarks": [
        {
            "requests": {
                "successful": [
                    _benchmarked("Soup?", 12, max_completion_tokens=64),
                    _benchmarked("Stew?", 64, ignore_eos=True),
                ],
                "errored": [_benchmarked("Pie?", None) | {"info": {"error": "Refused"}}],
                "incomplete": [_benchmarked("Tea?", 3)],
            }
        }
    ],
}


def _node(name, parent, role, content, finish=None, recipient="all"):
    details = {"model_slug": "cook", "finish_details": finish and {"type": finish}}
    said = {"id": name, "author": {"role": role}, "content": content, "metadata": details, "recipient": recipient}
    return {name: {"id": name, "parent": parent, "message": said | {"create_time": 1773480000.5}}}


CHATGPT = {
    "title": "MARKER",
    "conversation_id": "c1",
    "mapping": {"root": {"id": "root", "parent": None, "message": None}}
    | _node("hidden", "root", "system", {"content_type": "text", "parts": [""]})
    | _node("asked", "hidden", "user", {"content_type": "multimodal_text", "parts": [{"width": 9}, "Soup?"]})
    | _node("stopped", "asked", "assistant", {"content_type": "text", "parts": ["Leek and"]}, "interrupted")
    | _node("thought", "asked", "assistant", {"content_type": "thoughts", "thoughts": [{"content": "MARKER"}]})
    | _node("call", "thought", "assistant", {"content_type": "code", "text": "print(1)"}, "stop", "python")
    | _node("result", "call", "tool", {"content_type": "execution_output", "text": "MARKER"})
    | _node("reply", "result", "assistant", {"content_type": "text", "parts": ["One leek, one pot"]}, "max_tokens"),
}
