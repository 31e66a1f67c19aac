"""`outlen evaluate` and `outlen zoo rank`, and what they share with `outlen simulate`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from outlen.cli.options import Files, Json, VariantName, Where, Zoo, argument, option, reads_traces, switch, zoo_flag
from outlen.cli.output import note, print_result
from outlen.errors import UsageError, needs_extra
from outlen.importing.context import ReadOptions

if TYPE_CHECKING:
    from outlen.evaluation.predictions import Predictions
    from outlen.traces.record import Trace

AnyModel = Annotated[
    str, argument("MODEL", "The model, as a folder, a name, name:3, name@alias or a single .onnx file.")
]
Domain = Annotated[
    str | None, option("NAME", "Use this domain's traces. With no FILE, those are the ones collected for it.")
]
KeepTrained = Annotated[
    bool, switch("--keep-trained", "Also use the traces that the model was trained on, although they flatter it.")
]
Adapt = Annotated[bool, switch("--adapt", "Replay the traces in order, and learn from each answer as `serve` does.")]
Seed = Annotated[int, option("N", "The same seed gives the same result.", min=0)]


def read_traces(
    files: list[Path] | None, domain: str | None, where: list[str] | None, options: ReadOptions
) -> list["Trace"]:
    """The traces that a command names, with the reader's notes on standard error."""
    from outlen.importing.select import select_traces

    if not files and not domain:
        raise UsageError("Name the traces to use: give a FILE, or --domain NAME for those that were collected.")
    selection = select_traces(files, domain, where or (), options)
    note(*selection.notes)
    return selection.traces


def load_predictions(
    models: list[str],
    files: list[Path] | None,
    domain: str | None,
    where: list[str] | None,
    options: ReadOptions,
    variant: str | None,
    zoo: str | None,
    keep_trained: bool,
    adapt: bool,
) -> list["Predictions"]:
    """Open the models, read the traces and predict for them, with notes on standard error."""
    from outlen.evaluation.predictions import open_model, predict_alike

    opened = [open_model(model, variant, zoo) for model in models]
    found = predict_alike(opened, read_traces(files, domain, where, options), keep_trained, adapt)
    for one in found:
        note(f"Using {one.subject.model} ({one.subject.variant}) on {one.subject.rows:,} traces.")
    return found


@reads_traces
def evaluate(
    model: AnyModel,
    files: Files = None,
    against: Annotated[
        list[str] | None, option("MODEL", "Compare with this model on the same traces. Repeatable.")
    ] = None,
    report: Annotated[Path | None, option("FILE.html", "Also write a web page with the scores and plots.")] = None,
    show_prompts: Annotated[bool, switch("--show-prompts", "Put the worst-predicted prompts in the report.")] = False,
    domain: Domain = None,
    where: Where = None,
    keep_trained: KeepTrained = False,
    adapt: Adapt = False,
    variant: VariantName = None,
    zoo: Zoo = None,
    seed: Seed = 0,
    as_json: Json = False,
    *,
    options: ReadOptions,
) -> None:
    """Score a model on traces, and say whether it is time to retrain.

    \b
      outlen evaluate bundled/general --domain recipes
      outlen evaluate bundled/general traces.jsonl --adapt
      outlen evaluate recipes@production last-week.jsonl --report report.html
      outlen evaluate recipes --against recipes@production --domain recipes --since 7d
      outlen evaluate predictor.onnx traces.jsonl --where kind=chat
    """
    from outlen.evaluation.assess import assess

    if show_prompts and not report:
        raise UsageError("--show-prompts applies to the report. Add --report FILE.html.")
    if report:
        # `--report a.jsonl b.jsonl` is an easy slip, and would overwrite traces.
        holds_data = report.is_file() and report.stat().st_size and report.suffix.lower() not in (".html", ".htm")
        if holds_data or report.is_dir():
            raise UsageError(f"--report {report} exists and is not an HTML file. Name a page, as in report.html.")
        with needs_extra("evaluate"):
            from outlen.report.report import write_report
    predictions, *others = load_predictions(
        [model, *(against or ())], files, domain, where, options, variant, zoo, keep_trained, adapt
    )
    result = assess(predictions, seed, against=others)
    note(*result.notes)
    print_result(result, as_json, *result.blocks())
    if report:
        note(f"Wrote {write_report(report, predictions, result, show_prompts)}")


@reads_traces
def rank(
    context: typer.Context,
    files: Files = None,
    domain: Domain = None,
    where: Where = None,
    variant: VariantName = None,
    zoo: Zoo = None,
    seed: Seed = 0,
    as_json: Json = False,
    *,
    options: ReadOptions,
) -> None:
    """Find the model that suits your traffic best.

    It scores the newest version of each model on your traces. Unless a zoo is given, it tries your own models and the
    bundled ones.

    \b
      outlen zoo rank last-week.jsonl
      outlen zoo rank --domain recipes --zoo s3://models/outlen
    """
    from outlen.evaluation.ranking import rank_zoo

    ranking = rank_zoo(zoo, read_traces(files, domain, where, options), variant, seed)
    note(*ranking.notes)
    best, traces = ranking.models[0].model, [*map(str, files or ()), *_given(context, ("zoo", "variant", "seed"))]
    if ranking.better_than_prompt_length:
        command = ["simulate", best, *traces, *(["--variant", variant] if variant else [])]
    elif ranking.better_than_prompt_length is None:
        command, zoo = ["traces", *traces], None
    else:
        command = ["train", *traces]
    step = shlex.join(["outlen", *command]) + zoo_flag(zoo)
    print_result(vars(ranking) | {"next": step}, as_json, ranking.table(), [*ranking.lines, f"Next: {step}"])


def _given(context: typer.Context, but: tuple[str, ...]) -> list[str]:
    """The options with a value that this command was given, to repeat in a suggested one."""
    words = []
    for parameter in context.command.params:
        flag, value = parameter.opts[0], context.params.get(parameter.name or "")
        if flag.startswith("--") and parameter.name not in but and not isinstance(value, bool | None):
            for one in value if isinstance(value, list | tuple) else [value]:
                words += [flag, str(one)]
    return words
