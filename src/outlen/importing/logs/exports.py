"""The exports of Open WebUI and ChatGPT, in which a chat is a tree, and each branch was a request too.

Their other fields repeat the texts, so none is kept.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from outlen.common.jsontext import dumps
from outlen.importing.exchange import BadRow, LoggedExchange, Message, known
from outlen.importing.logs import chats
from outlen.importing.logs.bodies import answer_text, usage_fields
from outlen.protocols.requests.messages import ROLES, content_text
from outlen.protocols.values import as_dict, dicts, first, without_none
from outlen.traces.record import prompt_key

Node = dict[str, Any]
Steps = Iterator[tuple[Message, LoggedExchange | None]]
"""A node's messages. Each that an LLM wrote comes with what is known of that call."""


def _walk(
    nodes: dict[str, Node], link: str, steps: Callable[[Node], Steps], system: Any, shared: LoggedExchange
) -> Iterator[LoggedExchange | BadRow]:
    """The exchanges on every branch of a chat. Each node names its parent under `link`."""
    children: dict[str | None, list[str]] = defaultdict(list)
    for key, node in nodes.items():
        parent = str(node.get(link))
        children[parent if parent in nodes else None].append(key)
    if not (roots := children.get(None)):
        yield BadRow("an empty chat")
        return
    shared = known(group=f"{prompt_key(dumps(nodes[roots[0]]).decode()):016x}") | shared
    stack = [(key, chats.start(system)) for key in reversed(roots)]
    while stack:
        key, context = stack.pop()
        for said, call in steps(nodes[key]):
            if said["role"] not in ROLES:
                yield chats.unknown_role(said["role"])
            elif call is not None:
                yield shared | context.fields() | call
            context = context.then(said)
        stack += [(child, context) for child in reversed(children.get(key, []))]


def is_open_webui(row: dict[str, Any]) -> bool:
    chat = as_dict(row.get("chat"))
    return "messages" in chat or any("messages" in as_dict(part.get("history")) for part in (row, chat))


def open_webui(row: dict[str, Any]) -> Iterator[LoggedExchange | BadRow]:
    chat = as_dict(row.get("chat")) or row
    nodes = {key: node for key, node in as_dict(as_dict(chat.get("history")).get("messages")).items() if as_dict(node)}
    nodes = nodes or {str(n): node | {"parentId": str(n - 1)} for n, node in enumerate(dicts(chat.get("messages")))}
    settings = as_dict(chat.get("params"))
    cap = chats.option_fields(settings).get("max_tokens")
    shared = known(group=first(row, "id") or first(chat, "id"), max_tokens=cap)
    return _walk(nodes, "parentId", _open_webui_steps, first(settings, "system") or chat.get("system"), shared)


def _open_webui_steps(node: Node) -> Steps:
    said = chats.message({"role": node.get("role") or "?", "content": node.get("content")})
    if said["role"] != "assistant":
        yield said, None
        return
    # `output` lists reasoning, text, tool calls and their results. Each result ends one call to the LLM.
    calls: list[tuple[list[Node], list[Node]]] = []
    for item in dicts(node.get("output")) or [said]:
        is_result = str(item.get("type")).endswith("_call_output")
        if not calls or (calls[-1][1] and not is_result):
            calls.append(([], []))
        items, results = calls[-1]
        if is_result:
            results.append(item)
        else:
            items.append(item)
    for number, (items, results) in enumerate(calls, 1):
        call = known(time=node.get("timestamp"), model=node.get("model"), id=node.get("id"), status="ok")
        call["answer"] = answer_text(*items)
        if number < len(calls):
            if node.get("id"):
                call["id"] = f"{node['id']}:{number}"
        elif node.get("error"):
            call["status"] = "error"
        elif node.get("done") is False or any(item.get("status") in ("incomplete", "in_progress") for item in items):
            call["status"] = "cancelled"
        if len(calls) == 1:  # otherwise the usage is not of one call
            call |= usage_fields(node.get("info")) | usage_fields(node)
        text = "\n".join(
            content_text(item.get("content")) for item in items if item.get("role") or item.get("type") == "message"
        )
        used = [item for item in items if item.get("type") == "function_call"]
        yield without_none(role="assistant", content=text, tool_calls=used or None), call
        for result in results:
            yield {"role": "tool", "content": content_text(result.get("output"))}, None


def is_chatgpt(row: dict[str, Any]) -> bool:
    return any("message" in as_dict(node) for node in as_dict(row.get("mapping")).values())


def chatgpt(row: dict[str, Any]) -> Iterator[LoggedExchange | BadRow]:
    nodes = {key: as_dict(node) for key, node in row["mapping"].items()}
    return _walk(nodes, "parent", _chatgpt_steps, None, known(group=first(row, "conversation_id", "id")))


def _chatgpt_steps(node: Node) -> Steps:
    message = as_dict(node.get("message"))
    content, details = as_dict(message.get("content")), as_dict(message.get("metadata"))
    role, recipient = as_dict(message.get("author")).get("role"), message.get("recipient") or "all"
    # Thoughts have neither: the export has only summaries of them, which say nothing of their length.
    text = content_text(first(content, "parts", "text", "result"))
    if content.get("content_type") == "user_editable_context":
        role, text = "system", content_text([content.get("user_profile"), content.get("user_instructions")])
    if not message or not (text or role == "user"):
        return
    if role != "assistant":
        yield chats.message({"role": role or "?", "content": text}), None
        return
    reason = as_dict(details.get("finish_details")).get("type")
    is_stopped = reason == "interrupted" or (message.get("status") == "in_progress" and not reason)
    if recipient != "all":
        reason = "tool_calls"
    call = known(
        id=message.get("id"),
        time=message.get("create_time"),
        model=details.get("model_slug"),
        answer=text,
        status="cancelled" if is_stopped else "ok",
        finish_reason=None if is_stopped else reason,
    )
    said = {"content": text} if recipient == "all" else {"tool_calls": [{"name": recipient, "arguments": text}]}
    yield {"role": "assistant", **said}, call
