"""A request's options, under each protocol's names for them. tables.toml lists the names."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from outlen.protocols.requests.messages import as_list, content_text
from outlen.protocols.requests.shape import AnswerFormat, Tool
from outlen.protocols.requests.tables import TABLES
from outlen.protocols.values import as_dict, as_str, dicts

Given = dict[str, list[Any]]
"""For each option that a body has, the values at its key paths, in the table's order."""

_Meaning = TypeVar("_Meaning")
_EFFORTS = {word: word for word in TABLES["levels"]["efforts"]}
_VERBOSITIES = {word: word for word in TABLES["levels"]["verbosities"]}
SWITCHES: dict[str, bool] = TABLES["thinking"]["words"] | dict.fromkeys(_EFFORTS, True)
_FORMATS: dict[str, AnswerFormat] = TABLES["formats"]
_TOOL_GROUPS = TABLES["messages"]["tool_groups"]


def _all_paths() -> Iterator[tuple[str, list[str]]]:
    for option, paths in TABLES["fields"].items():
        for path in paths:
            first, *rest = path.split(".")
            for key in TABLES["gemini"]["settings"] if first == "*" else [first]:
                yield option, [key, *rest]


PATHS = tuple(_all_paths())
"""Each option with each of its key paths, in the table's order."""
_FIRST_KEYS = frozenset(path[0] for _, path in PATHS)


@functools.lru_cache(256)
def _paths_under(keys: frozenset[str]) -> list[tuple[str, list[str]]]:
    return [(option, path) for option, path in PATHS if path[0] in keys]


def _at(value: Any, path: list[str]) -> Any:
    for key in path:
        if type(value) is not dict and (type(value) is str or not isinstance(value, Mapping)):
            return None
        value = value.get(key)
    return value


def given_options(body: Mapping[str, Any]) -> Given:
    """Find a body's options. Only the paths that start with one of its keys are followed."""
    given: Given = {}
    for option, path in _paths_under(_FIRST_KEYS.intersection(body)):
        if (value := _at(body, path)) is not None:
            given.setdefault(option, []).append(value)
    return given


def read_options(given: Given) -> dict[str, Any]:
    """The fields of `Request` that these options set."""
    fields = {}
    for option, values in given.items():
        if option in _READERS:
            name, read = _READERS[option]
            if (value := read(values)) is not None:
                fields[name] = value
    if _schema(given) or any(given.get("grammar", ())):
        fields["answer_format"] = "schema"
    if fields.get("thinking_budget") == 0:
        fields["thinking"] = False
    return fields


def _count(values: list[Any], least: int = 1) -> int | None:
    """The first number that is in range. Servers obey 50.0 as they do 50."""
    for value in values:
        if type(value) in (int, float) and least <= value < 2**31:
            return int(value)
    return None


def _word(values: list[Any], meanings: Mapping[str, _Meaning]) -> _Meaning | None:
    """The meaning of the first word that has one."""
    for value in values:
        if isinstance(value, str) and (word := value[:32].lower()) in meanings:
            return meanings[word]
    return None


def _thinking(values: list[Any]) -> bool | None:
    for value in values:
        switch = bool(value) if isinstance(value, int | float) else _word([value], SWITCHES)
        if switch is not None:
            return switch
    return None


def _answer_format(values: list[Any]) -> AnswerFormat | None:
    return _word(["json" if value is True else value for value in values], _FORMATS)


def _schema(given: Given) -> Any:
    for schema in given.get("schema", ()):
        if isinstance(schema, Mapping) and schema:
            return schema
    return None


def _system(values: list[Any]) -> str | None:
    for value in values:
        if text := content_text(value.get("parts", value) if isinstance(value, dict) else value):
            return text
    return None


def _tools(values: list[Any]) -> tuple[Tool, ...] | None:
    tools = []
    for item in as_list(next(filter(None, values), ())):
        if not isinstance(item, dict):
            continue
        if "function" in item:  # OpenAI's chat API wraps it
            members = [item["function"] or item]
        else:
            group = next((item[key] for key in _TOOL_GROUPS if item.get(key)), None)
            members = dicts(group) or [as_dict(item.get("custom") or item.get("toolSpec")) or item]
        for tool in members:
            if isinstance(tool, dict):
                # A server's own tools have only a type, or in Gemini's protocol only a key.
                name = tool.get("name") or tool.get("type") or (len(tool) == 1 and next(iter(tool)))
                parameters = tool.get("parameters") or tool.get("input_schema") or tool.get("parametersJsonSchema")
                tools.append(Tool(as_str(name), str(tool.get("description") or ""), parameters))
    return tuple(tools) or None


# For each option, its field of `Request` and how to read it.
_READERS: dict[str, tuple[str, Callable[[list[Any]], Any]]] = {
    "system": ("system", _system),
    "tools": ("tools", _tools),
    "tool_choice": ("must_call_tool", lambda values: _word(values, TABLES["tool_choices"])),
    "max_tokens": ("max_tokens", _count),
    "min_tokens": ("min_tokens", _count),
    "n_choices": ("n_choices", lambda values: _count(values, least=2)),
    "ignore_eos": ("ignore_eos", lambda values: any(value is True for value in values) or None),
    "stop": ("one_line", lambda values: any("\n" in as_list(value) for value in values) or None),
    "verbosity": ("verbosity", lambda values: _word(values, _VERBOSITIES)),
    "thinking": ("thinking", _thinking),
    "thinking_effort": ("thinking_effort", lambda values: _word(values, _EFFORTS)),
    "thinking_budget": ("thinking_budget", lambda values: _count(values, least=0)),
    "answer_format": ("answer_format", _answer_format),
}


def first_cap(body: Mapping[str, Any], names: tuple[str, ...]) -> int | None:
    """The first valid token cap under these names, such as "options.num_predict"."""
    return _count([_at(body, name.split(".")) for name in names])


def answer_schema(body: Mapping[str, Any]) -> Any:
    """The JSON schema that the answer must follow, if there is one."""
    return _schema(given_options(body))
