"""`outlen evaluate`, and what it shares with `outlen simulate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from outlen.cli.common import Json, VariantName, Zoo, note, out, print_json, printable
from outlen.cli.traces import Where, reads_traces
from outlen.errors import UsageError, needs_extra
from outlen.traces.options import ReadOptions

if TYPE_CHECKING:
    from outlen.evaluation.predictions import Predictions
    from outlen.reporting.tables import Table

AnyModel = Annotated[
    str, typer.Argument(metavar="MODEL", help="A version's folder, name, name:3, name@alias or a bare .onnx file.")
]
Files = Annotated[list[Path] | None, typer.Argument(metavar="FILE...", help="Files or folders of traces.")]
Domain = Annotated[
    str | None, typer.Option(metavar="D", help="With no FILE, use the traces collected for this domain.")
]
KeepTrained = Annotated[
    bool, typer.Option("--keep-trained", help="Keep the rows that the model was trained on, which flatter it.")
]
Seed = Annotated[int, typer.Option(min=0, metavar="N", help="The same seed gives the same result.")]


def load_scored(
    model: str,
    files: list[Path] | None,
    *,
    domain: str | None,
    where: list[str] | None,
    options: ReadOptions,
    variant: str | None,
    zoo: str | None,
    keep_trained: bool,
) -> "Predictions":
    from outlen.evaluation.predictions import open_model, predict_traces
    from outlen.traces.select import select_traces

    if not files and not domain:
        raise UsageError(
            "Name the traces to use: give a FILE after MODEL, or --domain D for those that were collected."
        )
    opened = open_model(model, variant, zoo)
    selection = select_traces(files, domain, where or (), options)
    for line in selection.notes:
        note(line)
    predictions = predict_traces(opened, selection.traces, keep_trained)
    note(
        f"Using {predictions.about['model']} ({predictions.about['variant']}) on {predictions.about['rows']:,} traces."
    )
    return predictions


def print_blocks(*blocks: "Table | list[str]") -> None:
    """Tables and paragraphs, with an empty line between. Columns are never cut to fit the terminal."""
    from rich.cells import cell_len

    for position, block in enumerate(blocks):
        if position:
            out.print()
        if isinstance(block, list):
            out.print(printable("\n".join(block)))
            continue
        out.print(block.title, style="bold")
        rows = [[printable(cell) for cell in row] for row in (block.header, *block.rows)]
        widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
            cells = [cell + gaps[at] if at < block.labels else gaps[at] + cell for at, cell in enumerate(row)]
            out.print("  ".join(["", *cells]).rstrip())


@reads_traces
def evaluate(
    model: AnyModel,
    files: Files = None,
    report: Annotated[Path | None, typer.Option(metavar="FILE.html", help="Also write a page with plots.")] = None,
    show_prompts: Annotated[
        bool, typer.Option("--show-prompts", help="Put the worst-predicted prompts in the report.")
    ] = False,
    domain: Domain = None,
    where: Where = None,
    keep_trained: KeepTrained = False,
    variant: VariantName = None,
    zoo: Zoo = None,
    seed: Seed = 0,
    as_json: Json = False,
    *,
    options: ReadOptions,
) -> None:
    """Score a model on traces, and say whether it is time to retrain.

    \b
      outlen evaluate general --domain recipes
      outlen evaluate recipes@production last-week.jsonl --report report.html
      outlen evaluate predictor.onnx traces.jsonl --where kind=chat
    """
    from outlen.evaluation.evaluate import evaluate as run
    from outlen.reporting import tables

    if show_prompts and not report:
        raise UsageError("--show-prompts applies to the report. Add --report FILE.html.")
    if report:
        # `--report a.jsonl b.jsonl` is an easy slip, and would overwrite traces.
        if report.is_dir() or (
            report.is_file() and report.suffix.lower() not in (".html", ".htm") and report.stat().st_size
        ):
            raise UsageError(
                f"--report {report} exists and is not an HTML file. Name the page to write, as in report.html."
            )
        with needs_extra("evaluate"):
            from outlen.reporting.report import write_report
    predictions = load_scored(
        model, files, domain=domain, where=where, options=options, variant=variant, zoo=zoo, keep_trained=keep_trained
    )
    result = run(predictions, seed)
    for line in result["notes"]:
        note(line)
    if as_json:
        print_json(result)
    else:
        confusion = [tables.confusion_table(cells)] if (cells := result["metrics"]["confusion"]) else []
        print_blocks(
            tables.metrics_table(result), *confusion, *tables.breakdown_tables(result), result["verdict"]["lines"]
        )
    if report:
        note(f"Wrote {write_report(report, predictions, result, show_prompts)}")


def register(app: typer.Typer, bench: typer.Typer) -> None:
    app.command()(evaluate)
