"""Requests, and conversations stored as lists of messages. Each answer in a conversation is an exchange."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from msgspec.structs import asdict

from outlen.common.jsontext import dumps
from outlen.importing import values
from outlen.importing.columns import SPEAKERS
from outlen.importing.exchange import BadRow, Conversation, LoggedExchange, Message, known
from outlen.importing.logs.bodies import answer_text, usage_fields
from outlen.protocols.requests.messages import ROLES, content_text, read_messages, role_of
from outlen.protocols.requests.options import answer_schema
from outlen.protocols.requests.parser import is_understood, parse
from outlen.protocols.requests.questions import system_turns_thinking_off, turns_thinking_off
from outlen.protocols.requests.shape import EMPTY, OPTIONS, Request, Shape, Turn, advance, shape_of
from outlen.protocols.values import as_dict, dicts, first, without_none
from outlen.traces.record import prompt_key

_SYSTEM_MESSAGES = 100  # each one copies those before it
_OPTIONS = (*OPTIONS, "model", "tools", "tool_names")
_ROLES = {"agent": "assistant", "customer": "user", "client": "user"}
# ShareGPT's long conversations were published in parts, such as J410gdS_0 and J410gdS_27.
_PART = re.compile(r"(?![A-Z]?[a-z]+_)([A-Za-z0-9]{7})_[0-9]+")


def is_message(value: Any) -> bool:
    """Whether this is one message of a conversation, and not a row."""
    return (
        isinstance(value, dict)
        and "prompt" not in value
        and (("role" in value and ("content" in value or "parts" in value)) or ("from" in value and "value" in value))
    )


def message(raw: dict[str, Any]) -> Message:
    """A message in OpenAI's spelling."""
    if "lc" in raw or ("data" in raw and "type" in raw):  # as LangChain saves one
        name = raw.get("id")
        kind = str(name[-1]).removesuffix("Message").lower() if name and isinstance(name, list) else raw.get("type")
        raw = {"type": kind} | as_dict(first(raw, "kwargs", "data"))
    role = speaker(raw) or ("user" if raw.get("parts") else "")
    if not role:
        return raw | {"role": ""}  # an item of the Responses API
    if isinstance(raw.get("content"), list):
        raw = raw | {"content": list(map(_from_bedrock, raw["content"]))}
    parts = [part for part in dicts(raw.get("parts")) if part.get("type")]  # OpenTelemetry's; Gemini's have no type
    if not parts and ("content" in raw or first(raw, "value", "text", "message") is None):
        return {name: value for name, value in raw.items() if value is not None} | {"role": role}  # Parquet has nulls
    texts = [first(part, "text", "content") for part in parts if part["type"] == "text"]
    calls = [part for part in parts if part["type"] == "tool_call"]
    if any(part["type"] == "tool_call_response" for part in parts):
        role = "tool"
    content = content_text(texts if parts else first(raw, "value", "text", "message"))
    role = {"developer": "system", "function": "tool"}.get(role, role)
    return without_none(role=role, content=content, tool_calls=calls or None, output_tokens=raw.get("output_tokens"))


def _from_bedrock(part: Any) -> Any:
    """A part of a message, with the calls and results of Bedrock's Converse API as Anthropic spells them."""
    if call := as_dict(as_dict(part).get("toolUse")):
        return call | {"type": "tool_use"}
    if result := as_dict(as_dict(part).get("toolResult")):
        texts = [dumps(item["json"]).decode() if item.get("json") else item for item in dicts(result.get("content"))]
        return {"type": "tool_result", "content": texts}
    return part


def speaker(raw: dict[str, Any]) -> str:
    """The role of whoever wrote a message, or "" if it does not say."""
    spelled = first(raw, *SPEAKERS)
    if spelled is None and raw.get("type") in ("human", "ai", "system", "tool"):  # LangChain's
        spelled = raw["type"]
    role = role_of(spelled)
    return _ROLES.get(role, role)


def are_turns(items: list[Any]) -> bool:
    """Whether a list is a conversation, under any spelling, and not the parts of one message."""
    return any(message(item)["role"] for item in dicts(items))


def _is_unknown(said: Message) -> bool:
    return said["role"] not in ROLES and bool(content_text(said.get("content"))) and said.get("type") != "reasoning"


def unknown_role(role: str) -> BadRow:
    return BadRow(
        "a message whose role is not user, assistant, system or tool. Rename it to one of those", repr(role[:20])
    )


@dataclass(frozen=True)
class Context:
    """A conversation so far. It grows a message at a time, and branches share what they have in common."""

    earlier: "Context | None" = None
    last: Message | None = None
    settled: Shape = EMPTY  # of all turns but the last, which the next message may still add to
    open: tuple[Turn, ...] = ()
    system: str = ""
    systems: int = 0
    unknown_role: str | None = None  # of a message after the prompt, which may be the real prompt
    is_thinking_off: bool = False  # by a mark in the last question

    def then(self, said: Message) -> "Context":
        """The conversation after one more message."""
        role, turns = said["role"], list(self.open)
        added: list[str] = []
        read_messages([said], turns, added)
        is_system = bool(added) and self.systems < _SYSTEM_MESSAGES
        unknown_role, is_thinking_off = self.unknown_role, self.is_thinking_off
        if role == "user":
            unknown_role = None
            if turns[-1].role == "user":
                is_thinking_off = turns_thinking_off(turns[-1].text)
        elif _is_unknown(said):
            unknown_role = role
        return Context(
            earlier=self,
            last=said,
            settled=advance(self.settled, turns[:-1]) if len(turns) > 1 else self.settled,
            open=tuple(turns[-1:]),
            system="\n".join(filter(None, (self.system, *added))) if is_system else self.system,
            systems=self.systems + is_system,
            unknown_role=unknown_role,
            is_thinking_off=is_thinking_off,
        )

    @property
    def asked(self) -> bool:
        return bool(self.settled.turn) or any(turn.role == "user" for turn in self.open)

    @property
    def answered(self) -> bool:
        return self.last is not None and self.last["role"] == "assistant"

    def __iter__(self) -> Iterator[Message]:
        """The messages, oldest first."""
        found = []
        context: Context | None = self
        while context and context.last:
            found.append(context.last)
            context = context.earlier
        return reversed(found)

    def fields(self) -> LoggedExchange:
        """What a request would be that was sent at this point."""
        is_off = self.is_thinking_off or system_turns_thinking_off(self.system)
        request = Request(system=self.system, thinking=False if is_off else None)
        shape = asdict(shape_of(request, advance(self.settled, self.open)))
        return known(
            **shape | {"prompt": shape["prompt"] if self.asked else None},
            sent=self,
            no_prompt=None if self.unknown_role is None else unknown_role(self.unknown_role),
        )


def start(system: Any) -> Context:
    """A conversation that has only its system prompt, if there is one."""
    text = content_text(system)
    return Context().then({"role": "system", "content": text}) if text else Context()


def body_fields(body: dict[str, Any], ends_in_reply: bool = False) -> LoggedExchange:
    """From the body of a request. Answers at its end are the client's own start of one, unless `ends_in_reply`."""
    body, said = _in_parsers_spelling(body)
    request = parse(body)
    if not any(turn.role != "assistant" for turn in request.turns):
        return _options(body, request)
    sent, answer = said or [{"role": "user", "content": request.turns[-1].text}], None
    while sent[-1]["role"] == "assistant":
        last = sent.pop()
        answer = answer_text(last) if ends_in_reply else None
    problem = None
    last = next((item for item in reversed(sent) if item["role"] == "user" or _is_unknown(item)), {"role": "user"})
    if last["role"] != "user":
        problem = unknown_role(last["role"])
    elif not is_understood(body | {"messages": sent}, request):
        problem = BadRow("the question is in a form that outlen cannot read. Name its text with --prompt-column")
    return _options(body, request) | known(**asdict(shape_of(request)), answer=answer, sent=sent, no_prompt=problem)


def _in_parsers_spelling(body: dict[str, Any]) -> tuple[dict[str, Any], list[Message]]:
    """A body without what logs do to one, such as lists that are JSON text or nested, and its messages."""
    body = body | {name: values.embedded(body[name]) for name in ("messages", "tools") if name in body}
    name = next((name for name in ("messages", "contents", "input", "prompt") if body.get(name)), "messages")
    asked = body.get(name)
    if isinstance(asked, list) and len(asked) == 1 and isinstance(asked[0], list):  # a batch of one
        asked = asked[0]
    said = [message(item) for item in dicts([asked]) + dicts(asked)]
    if any(item["role"] or str(item.get("type")).endswith("_call_output") for item in said):
        return body | {"messages": said}, said
    return body | {"messages": body.get("messages") or None}, []


def option_fields(body: dict[str, Any]) -> LoggedExchange:
    """From the body of a request, all but its messages."""
    request = parse(body | {"messages": [], "tools": values.embedded(body.get("tools"))})
    options = {name: value for name, value in asdict(shape_of(request)).items() if name in _OPTIONS}
    return _options(body, request) | known(**options)


def _options(body: dict[str, Any], request: Request) -> LoggedExchange:
    """What a shape does not hold, and the numbers that an export has turned into text."""
    several = request.n_choices or (str(body.get("n")).isdecimal() and str(body["n"]) not in "01")
    return known(
        max_tokens=first(body, "max_tokens", "max_completion_tokens", "maxTokens", "max_new_tokens"),
        offered=request.tools or None,
        schema=answer_schema(body),
        several=bool(several) or None,
    )


def asked_fields(asked: Any) -> LoggedExchange:
    """From whatever a tracing tool calls a call's input: a text, a list of messages or a body, perhaps as JSON."""
    inner = values.embedded(asked)
    if isinstance(inner, dict):
        return body_fields({"messages": [inner]} if is_message(inner) else inner)
    return body_fields({"input": inner if isinstance(inner, list) and (inner is asked or are_turns(inner)) else asked})


def _group(name: str, said: list[Message]) -> str:
    """A conversation's group: its name, or a hash of its first question."""
    if part := _PART.fullmatch(name):
        return part[1]
    if name and not name.isdigit():  # files number their conversations from 1, so a number could join strangers
        return name
    opening = next((item for item in said if item["role"] == "user"), {})
    return f"{prompt_key(content_text(opening.get('content') or opening.get('parts'))):016x}"


def transcript(messages: list[dict[str, Any]], shared: LoggedExchange) -> Iterator[LoggedExchange | BadRow]:
    """Every answer in a stored conversation. `shared` is what its row says about all of them."""
    said = [message(raw) for raw in messages]
    name = str(shared.pop("id", None) or "")
    shared["group"] = shared.get("group") or _group(name, said)
    context = start(shared.pop("system", None))
    shared["conversation"] = Conversation(said)
    if all(item["role"] in ROLES and item["role"] != "assistant" for item in said):
        yield BadRow("a conversation with no answer in it. To get one, use `outlen collect-traces --prompts`")
    # Where some answers have counts, those are the examples, and the others are only history.
    is_counted = any(item.get("output_tokens") is not None for item in said)
    for index, item in enumerate(said):
        if item["role"] not in ROLES and (item["role"] or "type" not in item):
            yield unknown_role(item["role"])
        elif item["role"] == "assistant" and (not is_counted or item.get("output_tokens") is not None):
            if (not is_counted and (not context.asked or context.answered)) or context.unknown_role is not None:
                yield BadRow("an answer with no prompt before it")
            else:
                reply = known(
                    id=f"{name}:{index}" if name else None,
                    answer=None if is_counted else answer_text(item),
                    output_tokens=first(item, "output_tokens", "token_count", "tokenCount"),
                    finish_reason=item.get("finish_reason"),
                )
                counts = usage_fields(item) if len(item) > 2 else {}  # most have only a role and a text
                yield known(prompt="") | shared | context.fields() | reply | counts
        context = context.then(item)
