"""How commands declare their options, and the options that several of them share."""

import functools
import inspect
import math
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from outlen.errors import UsageError
from outlen.importing.context import ReadOptions
from outlen.zoo.resolve import given

Command = Callable[..., None]
T = TypeVar("T")


def option(metavar: str, text: str, *names: str, **settings: Any) -> Any:
    """An option that takes a value. Without `names`, it is named after its parameter."""
    if "min" in settings:
        settings["callback"] = _finite
    return typer.Option(*names, metavar=metavar, help=text, **settings)


def switch(name: str, text: str, *names: str, **settings: Any) -> Any:
    """An option that takes no value."""
    return typer.Option(name, *names, help=text, **settings)


def argument(metavar: str, text: str) -> Any:
    """A value that follows no option."""
    return typer.Argument(metavar=metavar, help=text)


def _finite(value: float | None) -> float | None:
    """Refuse 'nan' and 'inf', which the checks of a range let through."""
    if isinstance(value, float) and not math.isfinite(value):
        raise typer.BadParameter("Give an ordinary number.")
    return value


def from_flags(kind: Callable[..., T], context: typer.Context, **others: Any) -> T:
    """Call a dataclass or function with `others`, and with the command's options that have its parameters' names."""
    fields = inspect.signature(kind).parameters
    flags = {name: value for name, value in context.params.items() if name in fields and value is not None}
    return kind(**flags | others)


def refuse(context: typer.Context, names: Sequence[str], why: str) -> None:
    """Raise UsageError if the command line has one of these options. `why` is what the message says after its name."""
    for parameter in context.command.params:
        source = context.get_parameter_source(parameter.name or "")
        if parameter.name in names and source and source.name == "COMMANDLINE":
            raise UsageError(f"{parameter.opts[0]} {why}")


Files = Annotated[list[Path] | None, argument("FILE...", "Read the traces from these files or folders.")]
Where = Annotated[
    list[str] | None, option("FIELD=VALUE", "Use only the traces that match, as in model=llama3.2. Repeatable.")
]
Json = Annotated[bool, switch("--json", "Print the result as JSON.")]
Zoo = Annotated[
    str | None,
    option("LOCATION", "Use the zoo in this folder, or at this s3:// or http(s):// address. Default: $OUTLEN_ZOO."),
]
ModelRef = Annotated[
    str, argument("MODEL", "The model, as a folder, a name (its newest version), name:3 or name@alias.")
]
VariantName = Annotated[
    str | None,
    option("request|text|lexical19", "Use this variant of the model. Default: the one that scored best in training."),
]
ShareLogin = Annotated[
    bool, switch("--share-login", "Let clients that send no key use the user:password@ in --backend.")
]
TrustProxy = Annotated[
    list[str] | None,
    option("ADDRESS", "Read callers' addresses from X-Forwarded-For if this proxy or network sent it. Repeatable."),
]
Redact = Annotated[
    bool, switch("--redact", "Mask e-mail addresses and phone numbers in traces. Keys and passwords are always masked.")
]
BackendUrl = Annotated[str, option("URL", "The address of Ollama or of an OpenAI-compatible server.", "--backend")]
Llm = Annotated[str | None, option("LLM", "Ask this LLM. You can leave it out if the server has only one.", "--model")]
Timeout = Annotated[float, option("SECONDS", "Give up on a request after this long.", min=0.001)]
Ageing = Annotated[
    float,
    option("RATE", "For each second that a request waits, count it as this many seconds shorter.", min=0, max=1e6),
]
MaxOvertake = Annotated[
    float,
    option(
        "SECONDS", "Limit a request's wait to about twice its wait in arrival order, plus this many seconds.", min=0
    ),
]
Input = Annotated[
    Path | None,
    option("FILE", "Read prompts from this file of text lines, CSV or JSONL. Give - for standard input.", "--input"),
]

_READ_FLAGS = {
    "since": option("AGE|DATE", "Use only traces from this time on, as in 7d or 2026-03-14. Dates are in UTC."),
    "until": option("AGE|DATE", "Use only traces up to this time. A date includes its whole day."),
    "prompt_column": option("NAME", "Read the prompts from this column. Default: find it by its name."),
    "tokens_column": option("NAME", "Read the answers' token counts from this column. Default: find it by its name."),
    "column": option("FIELD=NAME", "Read another field from this column, as in answer=reply. Repeatable."),
    "tokenizer": option(
        "FILE|hf:OWNER/MODEL",
        "Measure answers that have no token count with this tokenizer.json. Default: estimate them.",
    ),
    "encoding": option("NAME", "Read the files in this encoding, such as cp1251. Default: detect it."),
    "decimal": option(".|,", "Use this decimal mark to read an ambiguous number such as 1.200."),
    "format": option("NAME", "Read the files as csv, json, parquet or text. Default: detect the format."),
}
_TRACE_ONLY_FLAGS = ("since", "until", "tokens_column", "tokenizer")


def reads_traces(command: Command) -> Command:
    """Decorate a command that has a parameter `*, options: ReadOptions`. It gains the flags that fill it."""
    return _with_read_flags(command, list(_READ_FLAGS))


def reads_prompts(command: Command) -> Command:
    """Like `reads_traces`, without the flags about answers."""
    return _with_read_flags(command, [name for name in _READ_FLAGS if name not in _TRACE_ONLY_FLAGS])


def _with_read_flags(command: Command, names: list[str]) -> Command:
    """Wrap a command in a function whose signature, which Typer reads, has these flags in place of `options`."""
    signature = inspect.signature(command, eval_str=True)

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        options = _read_options({name: arguments.pop(name) for name in names})
        command(**arguments, options=options)

    keyword = inspect.Parameter.KEYWORD_ONLY
    parameters = [item.replace(kind=keyword) for item in signature.parameters.values() if item.name != "options"]
    for name in names:
        kind = (list[str] if name == "column" else str) | None
        parameters.append(inspect.Parameter(name, keyword, default=None, annotation=Annotated[kind, _READ_FLAGS[name]]))
    run.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {item.name: item.annotation for item in parameters}
    return run


def _read_options(flags: dict[str, Any]) -> ReadOptions:
    columns = {"prompt": flags.pop("prompt_column"), "output_tokens": flags.pop("tokens_column", None)}
    for pair in flags.pop("column") or ():
        field, _, name = pair.partition("=")
        if not name:
            raise UsageError(f"--column {pair!r} is not FIELD=NAME. For example: --column answer=reply")
        columns[field.strip()] = name
    return ReadOptions({field: name for field, name in columns.items() if name}, **flags)


def zoo_flag(zoo: str | None) -> str:
    """The --zoo option to repeat in a suggested command, or nothing if none was given."""
    return f" --zoo {shlex.quote(str(given(zoo)))}" if zoo else ""
