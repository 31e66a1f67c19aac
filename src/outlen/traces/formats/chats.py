"""Conversations: OpenAI's messages, ShareGPT and Open WebUI's export. Each answer in one is an exchange."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from msgspec.structs import asdict

from outlen.common.jsontext import dumps
from outlen.request.messages import ROLES, content_text, read_messages, role_of
from outlen.request.options import token_cap
from outlen.request.record import Request, Turn
from outlen.request.shape import EMPTY, Shape, advance, shape_of
from outlen.traces.formats import Bad, Exchange, as_dict, dicts, first, known
from outlen.traces.formats.replies import answer_text, usage_fields
from outlen.traces.record import prompt_key

_SYSTEM_MESSAGES = 100  # each one copies those before it
# ShareGPT's long conversations were published in parts, such as J410gdS_0 and J410gdS_27.
_PART = re.compile(r"(?![A-Z]?[a-z]+_)([A-Za-z0-9]{7})_[0-9]+")


def is_message(value: Any) -> bool:
    return (
        isinstance(value, dict)
        and "prompt" not in value
        and (("role" in value and ("content" in value or "parts" in value)) or ("from" in value and "value" in value))
    )


def message(raw: dict[str, Any]) -> dict[str, Any]:
    """A message in OpenAI's spelling."""
    role = role_of(first(raw, "role", "from"))
    if not role and "type" in raw:  # an item of the Responses API
        return raw | {"role": ""}
    if "role" in raw and "parts" not in raw:
        kept = {name: value for name, value in raw.items() if value is not None}  # Parquet fills gaps with nulls
        return kept | {"role": role}
    parts = dicts(raw.get("parts"))
    texts = [first(part, "text", "content") for part in parts if part.get("type", "text") == "text"]
    calls = [
        as_dict(part.get("function_call")) or part
        for part in parts
        if part.get("type") == "tool_call" or part.get("function_call")
    ]
    if any(part.get("type") == "tool_call_response" or part.get("function_response") for part in parts):
        role = "tool"
    content = content_text(texts if parts else first(raw, "value", "text", "content"))
    return known(
        role={"developer": "system", "function": "tool"}.get(role, role), content=content, tool_calls=calls or None
    )


def unknown_role(role: str) -> Bad:
    return Bad("a message whose role is not user, assistant, system or tool", repr(role[:20]))


@dataclass(frozen=True)
class Context:
    """A conversation so far. It grows a message at a time, and branches share what they have in common."""

    earlier: "Context | None" = None
    last: dict[str, Any] | None = None
    settled: Shape = EMPTY  # of all turns but the last, which the next message may still add to
    open: tuple[Turn, ...] = ()
    system: str = ""
    systems: int = 0
    unknown_role: str | None = None  # of a message after the prompt, which may be the real prompt

    def then(self, said: dict[str, Any]) -> "Context":
        role, turns = said["role"], list(self.open)
        added: list[str] = []
        read_messages([said], turns, added)
        is_system = bool(added) and self.systems < _SYSTEM_MESSAGES
        is_unknown = role not in ROLES and content_text(said.get("content")) and said.get("type") != "reasoning"
        return Context(
            self,
            said,
            advance(self.settled, turns[:-1]) if len(turns) > 1 else self.settled,
            tuple(turns[-1:]),
            "\n".join(filter(None, (self.system, *added))) if is_system else self.system,
            self.systems + is_system,
            None if role == "user" else role if is_unknown else self.unknown_role,
        )

    @property
    def asked(self) -> bool:
        return bool(self.settled.turn) or any(turn.role == "user" for turn in self.open)

    @property
    def answered(self) -> bool:
        return self.last is not None and self.last["role"] == "assistant"

    def messages(self) -> list[dict[str, Any]]:
        found = []
        context: Context | None = self
        while context and context.last:
            found.append(context.last)
            context = context.earlier
        return found[::-1]

    def fields(self) -> Exchange:
        shape = asdict(shape_of(Request(system=self.system), advance(self.settled, self.open)))
        return known(
            **shape | {"prompt": shape["prompt"] if self.asked else None}, context=self, unknown_role=self.unknown_role
        )


def _start(system: Any) -> Context:
    text = content_text(system)
    return Context().then({"role": "system", "content": text}) if text else Context()


def request_fields(messages: list[dict[str, Any]], system: Any = None) -> Exchange:
    """A list of messages as one request. Answers at its end are the reply, not part of the request."""
    context, answer = _start(system), None
    for raw in messages:
        context = context.then(message(raw))
    while context.answered and context.earlier and context.last:
        answer = answer_text(context.last)
        context = context.earlier
    return context.fields() | known(answer=answer)


def transcript(messages: list[dict[str, Any]], shared: Exchange) -> Iterator[Exchange | Bad]:
    """Every answer in a stored conversation. `shared` is what its row says about all of them."""
    said = [message(raw) for raw in messages]
    name = str(shared.pop("id", None) or "")
    # Files number their conversations from 1, so a name alone could join strangers.
    opening = f"{prompt_key(next((content_text(m.get('content')) for m in said if m['role'] == 'user'), '')):016x}"
    part = _PART.fullmatch(name)
    shared["group"] = first(shared, "group") or (part[1] if part else opening if name.isdigit() else name or opening)
    context = _start(shared.pop("system", None))
    if all(item["role"] in ROLES and item["role"] != "assistant" for item in said):
        yield Bad("a conversation with no answer in it")
    # Where some answers have counts, those are the examples, and the others are only history.
    is_counted = any(item.get("output_tokens") is not None for item in said)
    for index, item in enumerate(said):
        if item["role"] not in ROLES:
            yield unknown_role(item["role"])
        elif item["role"] == "assistant" and (not is_counted or item.get("output_tokens") is not None):
            if (not is_counted and (not context.asked or context.answered)) or context.unknown_role is not None:
                yield Bad("an answer with no prompt before it")
            else:
                reply = known(
                    id=f"{name}:{index}" if name else None,
                    answer=None if is_counted else answer_text(item),
                    finish_reason=item.get("finish_reason"),
                )
                yield {"prompt": ""} | shared | context.fields() | reply | usage_fields(item)
        context = context.then(item)


def is_open_webui(row: dict[str, Any]) -> bool:
    chat = as_dict(row.get("chat"))
    return "messages" in chat or any("messages" in as_dict(part.get("history")) for part in (row, chat))


def open_webui(row: dict[str, Any]) -> Iterator[Exchange | Bad]:
    """Walks the whole tree of a chat, since each regenerated answer and edited prompt was a request too."""
    chat = as_dict(row.get("chat")) or row
    nodes = {key: node for key, node in as_dict(as_dict(chat.get("history")).get("messages")).items() if as_dict(node)}
    nodes = nodes or {str(n): node | {"parentId": str(n - 1)} for n, node in enumerate(dicts(chat.get("messages")))}
    children: dict[str | None, list[str]] = defaultdict(list)
    for key, node in nodes.items():
        parent = str(node.get("parentId"))
        children[parent if parent in nodes else None].append(key)
    roots = children.get(None, [])
    if not roots:
        yield Bad("an empty chat")
        return
    settings = as_dict(chat.get("params"))
    group = first(row, "id") or first(chat, "id") or f"{prompt_key(dumps(nodes[roots[0]]).decode()):016x}"
    stack = [(key, _start(first(settings, "system") or chat.get("system"))) for key in reversed(roots)]
    while stack:
        key, context = stack.pop()
        node = nodes[key]
        said = message({"role": node.get("role"), "content": node.get("content")})
        if said["role"] not in ROLES:
            yield unknown_role(said["role"])
        elif said["role"] == "assistant":
            error = node.get("error")
            yield known(
                id=node.get("id"),
                time=node.get("timestamp"),
                model=node.get("model"),
                group=group,
                max_tokens=token_cap(settings) or settings.get("max_tokens"),
                answer=answer_text(said),
                status="error" if error else "cancelled" if node.get("done") is False else "ok",
                **context.fields() | usage_fields(as_dict(node.get("info"))) | usage_fields(node),
            )
        after = context.then(said)
        stack += [(child, after) for child in reversed(children.get(key, []))]
