"""`outlen predict` and `outlen bench predict`."""

from dataclasses import asdict
from typing import Annotated

import typer

from outlen.cli.common import Json, ModelRef, VariantName, Zoo, note, print_json, printable
from outlen.cli.features import Input, prompt_rows
from outlen.cli.traces import reads_prompts
from outlen.errors import UsageError, needs_extra
from outlen.traces.read import PromptRow, ReadOptions

_ROW = "{:<7}{:>9}{:>7}  {:>6}{:>7}{:>6}  {}"
_TIMES = "{:<34}{:>10}{:>9}{:>9}{:>16}"


@reads_prompts
def predict(
    ref: ModelRef,
    text: Annotated[str | None, typer.Argument(metavar="[TEXT]", help="One prompt.")] = None,
    path: Input = None,
    variant: VariantName = None,
    llm: Annotated[str | None, typer.Option(metavar="NAME", help="Scale for this LLM. Default: each row's.")] = None,
    thinking: Annotated[bool | None, typer.Option("--thinking/--no-thinking", help="Default: each row's.")] = None,
    max_tokens: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Clamp to this. Default: each row's.")
    ] = None,
    zoo: Zoo = None,
    as_json: Json = False,
    *,
    options: ReadOptions,
) -> None:
    """Predict how long the answers to prompts will be: one line for each, in input order.

    \b
      outlen predict general "Plan a week of dinners"
      outlen predict recipes@production --input prompts.txt --json
    """
    from outlen.inference.model import load

    if (text is None) == (path is None):
        raise UsageError('Give either a prompt or --input FILE. For example: outlen predict general "What is a roux?"')
    model = load(ref, variant, zoo)
    note(f"Using {model.found.describe()}, {model.variant} variant.")
    for count, row in enumerate(prompt_rows(path, options) if path else [PromptRow(text or "")]):
        said = model.predict(
            row.prompt,
            max_tokens=max_tokens or row.max_tokens,
            llm=llm or row.model,
            thinking=row.thinking if thinking is None else thinking,
        )
        if as_json:
            print_json(asdict(said))
            continue
        if not count:
            print(_ROW.format("label", "expected", "p90", "short", "medium", "long", "prompt"))
        start = " ".join(row.prompt[:200].split())
        cells = [f"{said.expected_tokens:.0f}", f"{said.p90_tokens:.0f}", *(f"{p:.0%}" for p in said.probabilities)]
        print(_ROW.format(said.label, *cells, printable(start if len(start) <= 60 else start[:57] + "...")))


@reads_prompts
def bench_predict(
    ref: ModelRef = "general",
    path: Input = None,
    seconds: Annotated[float, typer.Option(metavar="S", min=0.01, max=600, help="How long to time in all.")] = 5,
    zoo: Zoo = None,
    as_json: Json = False,
    *,
    options: ReadOptions,
) -> None:
    """Time a prediction from a Python string, beside the paper recipe's 900 trees.

    Prompts from --input are joined or cut to each size.

    \b
      outlen bench predict
      outlen bench predict recipes --input prompts.txt
    """
    with needs_extra("train"):
        from outlen.bench import predict as bench
    from outlen.zoo.resolve import resolve

    found = resolve(ref, zoo)
    note(f"Using {found.describe()}.")
    result = bench.run(found, [row.prompt for row in prompt_rows(path, options)] if path else None, seconds)
    if as_json:
        print_json(result)
        return
    print(_TIMES.format("", "bytes", "p50 us", "p99 us", "the trees' p50"))
    for row in result["rows"]:
        times = (f"{row['p50_us']:.1f}", f"{row['p99_us']:.1f}", f"{row['share_of_trees']:.2f}x")
        print(_TIMES.format(row["name"], f"{row['bytes']:,}", *times))
    print()
    for check in result["checks"]:
        print(f"{'met   ' if check['met'] else 'MISSED'} {check['target']}: {check['measured']:.2f}")


def register(app: typer.Typer, bench: typer.Typer) -> None:
    app.command()(predict)
    bench.command("predict")(bench_predict)
