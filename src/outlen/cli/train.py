"""`outlen train`, `outlen refresh`, which trains again, and `outlen ui`, which shows the runs."""

import dataclasses
import os
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from outlen.cli.options import Files, Json, Where, Zoo, from_flags, option, reads_traces, switch, zoo_flag
from outlen.cli.output import err, note, out, print_blocks, print_json, print_result, print_table, warn
from outlen.common.classes import LABELS, Thresholds
from outlen.common.display import Table, plural
from outlen.common.home import DEFAULT_MODEL
from outlen.errors import OutlenError, UsageError, needs_extra
from outlen.importing.context import ReadOptions
from outlen.training.settings import TRIALS, Run, TrainOptions
from outlen.zoo import card
from outlen.zoo.manifest import Manifest
from outlen.zoo.resolve import given
from outlen.zoo.version import REPORT

_METHODS = {
    "adapt": "adapting {base}",
    "rescale": "only rescaling {base}",
    "scratch": "starting from scratch",
    "length": "prompt length alone",
}


@reads_traces
def train(
    files: Files = None,
    domain: Annotated[
        str | None,
        option("NAME", "Train on this domain's traces, and name the model after it. Default: use all traces."),
    ] = None,
    where: Where = None,
    base: Annotated[
        str | None,
        option("MODEL|none", f"Start from this model, or from scratch with 'none'. Default: {DEFAULT_MODEL}."),
    ] = None,
    trials: Annotated[
        int | None, option("N", f"Run up to this many tuning trials. 0 skips tuning. Default: {TRIALS}.")
    ] = None,
    seed: Annotated[int | None, option("N", "The same data and seed give the same model. Default: 0.")] = None,
    target: Annotated[
        Path | None, option("DIR", "Write the model to this folder. Default: a new one in $OUTLEN_HOME/runs.", "--out")
    ] = None,
    thresholds: Annotated[
        str | None, option("N,N", "Call answers medium, and long, from these token counts on. Default: 200,800.")
    ] = None,
    storage: Annotated[str | None, option("URL", "Share tuning between machines through this database.")] = None,
    study: Annotated[
        str | None, option("NAME", "Name the shared tuning study. --trials then counts the trials of all machines.")
    ] = None,
    recipe: Annotated[Path | None, option("FILE", "Take the files and settings from a TOML recipe.")] = None,
    data: Annotated[Path | None, option("DIR", "Read the recipe's data from this folder.")] = None,
    zoo: Zoo = None,
    as_json: Json = False,
    *,
    options: ReadOptions,
) -> None:
    """Train a predictor on a domain's traces, or on files.

    \b
      outlen train --domain recipes
      outlen train traces.csv --domain support --where model=llama3.2
      outlen train traces.jsonl --base none --trials 0 --out my-model
    """
    from outlen.importing.select import select_traces
    from outlen.training.recipes.recipe import read_recipe

    if (recipe and files) or (data and not recipe):
        raise UsageError("Give trace files, or else --recipe with its --data, but not parts of both.")
    settings = TrainOptions()
    if recipe:
        files, settings = read_recipe(recipe, data)
    # An MLproject cannot leave a flag out, so it gives an empty domain.
    flags: dict[str, Any] = {"domain": domain or None, "base": base, "trials": trials, "seed": seed, "zoo": zoo}
    flags |= {"storage": storage, "study": study, "thresholds": _thresholds(thresholds)}
    settings = dataclasses.replace(settings, **{name: value for name, value in flags.items() if value is not None})

    selection = select_traces(files or [], settings.domain, where or (), options)
    note(*selection.notes)
    with _progress() as say:
        with needs_extra("train"):
            from outlen.training.run import run
        result = run(selection, settings, target, say)

    note(*result.notes)
    warnings, publish = card.all_warnings(result.manifest), _publish_command(result, zoo)
    if not as_json:
        _summarise(result)
    warn(*warnings)
    if as_json:
        shown = msgspec.to_builtins(result.manifest) | {"warnings": warnings}
        print_json({"path": str(result.path), "publish": publish, "notes": [*selection.notes, *result.notes], **shown})
    else:
        _print_next_step(result, publish)


def _publish_command(result: Run, zoo: str | None) -> str:
    command = ["outlen", "publish", str(result.path)]
    if zoo and not zoo.startswith(("http://", "https://")):  # a zoo on a web server can only be read
        command += ["--zoo", zoo]
    return shlex.join(command)


def _print_next_step(result: Run, publish: str) -> None:
    """End with the publish command, unless the model's order cannot be told from chance."""
    from outlen.evaluation.verdict import beats_chance

    manifest, report = result.manifest, result.path / REPORT
    if report.exists():
        print_blocks(f"\nReport: {report}")
    scores = manifest.metrics.get(manifest.default_variant)
    if scores and not beats_chance(scores):
        print_blocks(f"The model is in {result.path}, but nothing shows yet that it is worth publishing.")
        out.print("Next: collect more traces, and train again.")
    else:
        print_blocks(f"Publish it with:\n  {publish}")


def _thresholds(text: str | None) -> Thresholds | None:
    if text is None:
        return None
    try:
        medium, long = map(int, text.replace(",", " ").split())
    except ValueError:
        raise UsageError(f"--thresholds {text!r} is not two token counts. For example: --thresholds 200,800") from None
    return medium, long


@contextmanager
def _progress() -> Iterator[Callable[[str], None]]:
    """A spinner on a terminal. In a log, one line for each stage."""
    if err.is_terminal:
        with err.status("") as status:
            yield status.update
        return
    stages = set()

    def say(message: str) -> None:
        if (stage := message.partition(":")[0]) not in stages:
            stages.add(stage)
            note(f"{stage}...")

    yield say


def _choice(manifest: Manifest) -> str:
    """A sentence on which method cross-validation chose, with each one's tau."""
    facts = manifest.training
    names = {method: text.format(base=facts["base"]) for method, text in _METHODS.items()}
    taus = facts["cross_validation"][manifest.default_variant]
    others = ", ".join(f"{names[method]} {tau:.2f}" for method, tau in taus.items() if method != facts["method"])
    return f"Cross-validation chose {names[facts['method']]} (tau {taus[facts['method']]:.2f}; {others})."


def _tuning(manifest: Manifest) -> str:
    """A sentence on what tuning gained, or that it kept the defaults."""
    found, trials = manifest.training["tuning"], plural(manifest.training["trials"], "trial")
    if not found["used"]:
        return f"Tuning kept the defaults: in {trials}, nothing was clearly better in cross-validation."
    return f"Tuning found better settings in {trials}. They add {found['gain']:.3f} to tau in cross-validation."


def _summarise(result: Run) -> None:
    manifest, data = result.manifest, result.manifest.data
    which = "the latest " if data.split == "time" else ""
    out.print(f"{result.headline} {_choice(manifest)}")
    if "tuning" in manifest.training:
        out.print(_tuning(manifest))
    if not manifest.metrics:  # a recipe may hold nothing out
        return
    out.print(f"\nScores on {which}{data.test_rows:,} traces that were held out (tau: 0 is chance, 1 is perfect):")
    headings = ("", "Kendall's\ntau-b", "95%\ninterval", "Pair\naccuracy", "Balanced\naccuracy", "p90\ncoverage")
    scores = [(name.removeprefix("baseline: "), *rest) for name, *rest in card.score_rows(manifest)]
    print_table(Table("", headings, scores))
    if confusion := manifest.metrics[manifest.default_variant]["confusion"]:
        out.print(f"\nHow the {manifest.default_variant} variant labelled those traces:")
        rows = [(f"was {label}", *map(str, row)) for label, row in zip(LABELS, confusion, strict=True)]
        print_table(Table("", ("", *(f"said {label}" for label in LABELS)), rows))


def refresh(
    context: typer.Context,
    domain: Annotated[str, option("NAME", "Train on this domain's traces. The model gets the same name.")],
    since: Annotated[
        str | None, option("AGE|DATE", "Use only traces from this time on, as in 7d. Default: the newest 10,000.")
    ] = None,
    until: Annotated[str | None, option("AGE|DATE", "Use only traces up to this time.")] = None,
    trials: Annotated[int, option("N", "Run up to this many tuning trials, as 'train' does.", min=0)] = 0,
    resume: Annotated[
        bool, switch("--resume", "Train now, even if a rollback or the like has paused refreshing.")
    ] = False,
    take_over: Annotated[
        bool, switch("--take-over", "In a shared zoo, take this model over from the deployment that refreshes it now.")
    ] = False,
    zoo: Zoo = None,
    as_json: Json = False,
) -> None:
    """Train on a domain's recent traces, and put the new model into use if it is better.

    A better model is published, and the alias NAME@production is moved to it. The command does nothing when there
    are few new traces, and is safe to run twice at once, so it suits cron. 'serve --learn' does the same by itself.

    \b
      outlen refresh --domain chat
      outlen refresh --domain chat --since 7d --zoo s3://models/outlen
    """
    from outlen.learning import refresh as loop

    done = loop.refresh(from_flags(loop.RefreshOptions, context, zoo=given(zoo)), note)
    warn(*done.warnings)
    lines = [] if done.outcome == "failed" else [done.describe()]
    if done.outcome == "promoted":
        lines.append(f"To roll back: outlen zoo rollback {domain}{zoo_flag(zoo)}")
    print_result(done, as_json, lines)
    if done.outcome == "failed":
        raise OutlenError(done.reason)


def ui(
    port: Annotated[int, option("N", "Listen on this port, on 127.0.0.1 only.", min=1, max=65535)] = 5000,
    as_json: Json = False,
) -> None:
    """Browse your training runs and registered models in MLflow's web pages. Ctrl-C stops it.

    \b
      outlen ui --port 5001
    """
    from outlen.training.tracking.client import prepare_ui, run_ui

    site = prepare_ui(port)
    if os.environ.get("MLFLOW_TRACKING_URI", site.tracking_uri) != site.tracking_uri:
        warn("$MLFLOW_TRACKING_URI is set, so new runs go there. This shows the local ones.")
    print_result(site, as_json, f"MLflow's UI will be at {site.url} in a few seconds. Ctrl-C stops it.")
    raise typer.Exit(run_ui(site))
