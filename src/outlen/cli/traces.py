"""`outlen import` and `outlen traces`, and the flags that every command which reads files shares."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from outlen.errors import UsageError
from outlen.traces.options import ReadOptions

Where = Annotated[
    list[str] | None,
    typer.Option("--where", metavar="FIELD=VALUE", help="Use only such rows, as in model=llama3.2. Repeatable."),
]

_COUNT_FLAGS = ("tokens_column", "tokenizer")


def _flag(metavar: str, text: str, kind: Any = str | None) -> Any:
    return Annotated[kind, typer.Option(metavar=metavar, help=text)]


_FLAGS = {
    "prompt_column": _flag("NAME", "The column of prompts, if its name is unusual."),
    "tokens_column": _flag("NAME", "The column of answer lengths in tokens, if its name is unusual."),
    "column": _flag("FIELD=NAME", "The column of any other field, as in answer=reply. Repeatable.", list[str] | None),
    "tokenizer": _flag("FILE", "A tokenizer.json to count answers that have no count. Default: estimate."),
    "encoding": _flag("NAME", "The files' encoding, such as cp1251. Default: detect."),
    "decimal": _flag(".|,", "The decimal mark, where numbers such as 1.200 leave it open."),
    "format": _flag("csv|json|parquet|text", "The files' format. Default: detect."),
}


def _read_options(flags: dict[str, Any]) -> ReadOptions:
    columns = {"prompt": flags.pop("prompt_column"), "output_tokens": flags.pop("tokens_column", None)}
    for pair in flags.pop("column") or ():
        field, _, name = pair.partition("=")
        if not name:
            raise UsageError(f"--column {pair!r} is not FIELD=NAME. For example: --column answer=reply")
        columns[field.strip()] = name
    return ReadOptions({field: name for field, name in columns.items() if name}, **flags)


def _with_flags(command: Callable[..., None], names: list[str]) -> Callable[..., None]:
    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        options = _read_options({name: arguments.pop(name) for name in names})
        command(**arguments, options=options)

    signature = inspect.signature(command, eval_str=True)
    only = inspect.Parameter.KEYWORD_ONLY
    parameters = [item.replace(kind=only) for item in signature.parameters.values() if item.name != "options"]
    parameters += [inspect.Parameter(name, only, default=None, annotation=_FLAGS[name]) for name in names]
    run.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {item.name: item.annotation for item in parameters}
    return run


def reads_traces(command: Callable[..., None]) -> Callable[..., None]:
    """Decorate a command that has a parameter `*, options: ReadOptions`. It gains the flags that fill it."""
    return _with_flags(command, list(_FLAGS))


def reads_prompts(command: Callable[..., None]) -> Callable[..., None]:
    """Like `reads_traces`, without the flags about answers."""
    return _with_flags(command, [name for name in _FLAGS if name not in _COUNT_FLAGS])


def register(app: typer.Typer, bench: typer.Typer) -> None:
    pass
