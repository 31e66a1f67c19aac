"""The commands that change a zoo."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from outlen.cli.evaluate import read_traces
from outlen.cli.options import Json, Where, Zoo, argument, from_flags, option, reads_traces, refuse, switch, zoo_flag
from outlen.cli.output import Block, print_result, printable, warn
from outlen.common.display import Table
from outlen.common.home import BUNDLED
from outlen.errors import OutlenError, UsageError
from outlen.importing.context import ReadOptions
from outlen.zoo.aliases import PRODUCTION
from outlen.zoo.index import parse_ref
from outlen.zoo.resolve import bundled_zoo, given, is_bundled, writable_zoo

if TYPE_CHECKING:
    from outlen.release.promotion import GateResult

Mirror = Annotated[
    bool | None,
    switch(
        "--register/--no-register", "Move the alias in MLflow too. Default: do so if the model is registered there."
    ),
]


def publish(
    context: typer.Context,
    folder: Annotated[Path, argument("DIR", "The folder that 'outlen train' printed.")],
    zoo: Zoo = None,
    name: Annotated[
        str | None, option("NAME", "Publish under this name. Default: the model's domain.", "--name")
    ] = None,
    description: Annotated[
        str | None, option("TEXT", "Say what the model is for. Its card and the zoo's page show this.")
    ] = None,
    license: Annotated[
        str | None, option("ID", "State the model's licence, such as apache-2.0. Default: none is stated.")
    ] = None,
    prompt_hashes: Annotated[
        bool,
        switch(
            "--prompt-hashes/--no-prompt-hashes",
            "Publish hashes of the training prompts, so that other machines can leave exactly those out of "
            "scores. Anyone who can read the zoo can then confirm a guess at a prompt.",
        ),
    ] = False,
    register: Annotated[
        bool, switch("--register", "Register it in MLflow too, at $MLFLOW_TRACKING_URI or else in the local database.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Add a trained model to a zoo, where schedulers can load it.

    The model gets the next version number of its name. Unless a zoo is given, it goes to your own, in $OUTLEN_HOME.

    \b
      outlen train --domain recipes --out run
      outlen publish run
      outlen publish run --zoo s3://models/outlen --name menus --register
    """
    from outlen.release import publishing

    done = from_flags(publishing.publish, context)
    warn(*done.warnings)
    ref = done.ref
    if done.new:
        lines = [f"Published {ref} to {done.source}."]
    else:
        lines = [f"This model is already in {done.source}, as {ref}, so no new version was made."]
    if done.sample:
        lines.append("It was trained on the bundled sample, and not on traces of your own LLM.")
    if not given(zoo) and done.name in bundled_zoo().index().models:
        lines.append(f"The name {done.name} now means yours. The bundled model is {BUNDLED}{done.name}.")
    if done.mlflow:
        lines.append(f"It is {done.mlflow.uri} in MLflow at {done.mlflow.registry}")
    if done.page:
        lines.append(f"To browse the zoo, open {done.page}")
    files = [
        f"  {file}  (default)" if variant == done.default_variant else f"  {file}"
        for variant, file in done.files.items()
    ]
    zoo_argument = f", zoo={done.zoo!r}" if given(zoo) else ""
    loading = [
        "To load it:",
        f'  outlen predict {ref} "Plan a week of dinners"{zoo_flag(zoo)}',
        f"  outlen zoo export {ref} --out predictor.onnx{zoo_flag(zoo)}  # for Clairvoyant",
        f"  model = outlen.load({ref!r}{zoo_argument})  # in Python",
    ]
    print_result(done, as_json, lines, ["ONNX files, for any scheduler:", *files], loading)


@reads_traces
def promote(
    context: typer.Context,
    model: Annotated[str, argument("MODEL", "The version to promote, as name:4, name or name@alias.")],
    alias: Annotated[str, argument("ALIAS", "The alias to move, such as production.")],
    traces: Annotated[
        list[Path] | None,
        option("FILE|DIR", "First score both models on these traces, and promote only if it is no worse. Repeatable."),
    ] = None,
    variant: Annotated[
        str | None, option("request|text|lexical19", "Compare this variant. Default: each model's own default.")
    ] = None,
    tolerance: Annotated[float, option("TAU", "Accept a tau that is lower by up to this much.", min=0, max=2)] = 0,
    latency_budget_ms: Annotated[
        float, option("MS", "Refuse a model if its 99th-percentile prediction takes longer than this.", min=0)
    ] = 1,
    force: Annotated[bool, switch("--force", "Promote the version even if it fails the comparison.")] = False,
    register: Mirror = None,
    where: Where = None,
    zoo: Zoo = None,
    as_json: Json = False,
    *,
    options: ReadOptions,
) -> None:
    """Point an alias at a version.

    Servers and schedulers that follow the alias then switch to that version. 'zoo rollback' undoes it.

    \b
      outlen zoo promote recipes:4 production --traces last-week.jsonl
      outlen zoo promote recipes:3 production
    """
    from outlen.release import promotion

    if not traces:
        refuse(
            context, ("variant", "tolerance", "latency_budget_ms", "where"), "applies to a comparison. Add --traces."
        )
    store, candidate = promotion.find_candidate(model, zoo)
    gate = None
    if traces:
        gate = promotion.Requirements(read_traces(traces, None, where, options), latency_budget_ms, variant, tolerance)
    done = promotion.promote(store, candidate, alias, gate, force, register)
    warn(*done.warnings)
    comparison = _comparison_blocks(done.comparison) if done.comparison else []
    if not done.promoted:
        print_result(done, as_json, *comparison)
        raise OutlenError(f"{' '.join(done.objections)} The alias was not moved. To move it anyway, add --force.")
    warn(*(f"Forced: {objection}" for objection in done.objections))
    name, moved = done.name, done.previous != done.version
    lines = [f"{name}@{alias} {'now' if moved else 'already'} points at {candidate.ref} in {store.label}."]
    if done.mlflow:
        lines.append(f"models:/{name}@{alias} is {done.mlflow.uri} in MLflow at {done.mlflow.registry}")
    if moved and done.previous:
        lines.append(f"To roll back: outlen zoo rollback {name} {alias}{zoo_flag(zoo)}")
    print_result(done, as_json, *comparison, lines)


def _comparison_blocks(comparison: "GateResult") -> list[Block]:
    left_out = f" ({comparison.trained_on_rows:,} more were trained on)" if comparison.trained_on_rows else ""
    rows = [
        (role, f"{scores.model} ({scores.variant})", f"{scores.tau:.3f}", f"{scores.p99_ms:.3f}")
        for role, scores in (("candidate", comparison.candidate), ("present", comparison.present))
        if scores
    ]
    rows.append(("prompt length", "", f"{comparison.prompt_length_tau:.3f}", ""))
    table = Table(f"On {comparison.rows:,} traces{left_out}", ("", "", "tau", "p99 ms"), rows, labels=2)
    if not comparison.gain_interval:
        return [table]
    return [table, "The change in tau lies between {:+.3f} and {:+.3f} (95%).".format(*comparison.gain_interval)]


def rollback(
    name: Annotated[str, argument("NAME", "A model's name, or name@alias.")],
    alias: Annotated[str | None, argument("[ALIAS]", f"The alias to move back. Default: {PRODUCTION}.")] = None,
    register: Mirror = None,
    zoo: Zoo = None,
    as_json: Json = False,
) -> None:
    """Point an alias back at the version before. Run it again to go further back.

    'refresh' and 'serve --learn' then leave the alias alone, until 'refresh --resume' or a promotion.

    \b
      outlen zoo rollback chat
      outlen zoo rollback recipes staging --zoo s3://models/outlen
    """
    from outlen.release import promotion

    name, _, attached = name.partition("@")
    done = promotion.rollback(name, alias or attached or PRODUCTION, zoo, register)
    warn(*done.warnings)
    if done.version:
        lines = [f"{name}@{done.alias} points at {name}:{done.version} again, in place of {name}:{done.previous}."]
    else:
        lines = [f"{name}@{done.alias} is removed. Whatever follows the alias goes back to the starting model."]
    if done.alias == PRODUCTION:
        lines.append(f"No refresh will move it until you run: outlen refresh --domain {name} --resume{zoo_flag(zoo)}")
    print_result(done, as_json, lines)


def remove(
    model: Annotated[str, argument("NAME:VERSION", "The version to delete, such as recipes:2.")],
    yes: Annotated[bool, switch("--yes", "Do not ask first.", "-y")] = False,
    zoo: Zoo = None,
    as_json: Json = False,
) -> None:
    """Delete a version that no alias points at. Its number is never used again.

    \b
      outlen zoo remove recipes:2
    """
    from outlen.zoo import removal

    ref = parse_ref(model)
    if ref.bundled or is_bundled(given(zoo)):
        raise UsageError("The bundled models are part of outlen, and cannot be removed.")
    if ref.version is None:
        raise UsageError(f"Name the version by its number, as in {ref.name}:1. To see them: outlen zoo list {ref.name}")
    store = writable_zoo(zoo)
    removal.check_removable(store, store.index(missing_ok=not given(zoo)), ref.name, ref.version)
    if not yes:
        print(printable(f"Delete {ref} from {store.label} for good? [y/N] "), end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise OutlenError(f"{ref} was not removed. To remove it without being asked, add --yes.")
    warnings = removal.remove_version(store, ref.name, ref.version)
    warn(*warnings)
    print_result(
        {"name": ref.name, "version": ref.version, "zoo": store.location, "warnings": warnings},
        as_json,
        f"Removed {ref} from {store.label}. Its number will not be used again.",
    )


def reindex(zoo: Zoo = None, as_json: Json = False) -> None:
    """Rebuild a lost index.json from the versions' folders, or add the versions that it lacks.

    Aliases and their history are kept only in the index, so promote again afterwards. Move a damaged index aside first.

    \b
      outlen zoo reindex --zoo s3://models/outlen
    """
    from outlen.zoo import publish as versions

    done = versions.reindex(writable_zoo(zoo))
    warn(*done.warnings)
    added = f"Added {', '.join(done.added)} to the index. Set any lost alias with: outlen zoo promote NAME:N ALIAS"
    print_result(done, as_json, added if done.added else "The index already lists every whole version.")


def remove_hashes(zoo: Zoo = None, as_json: Json = False) -> None:
    """Take the hashes of training prompts out of every version in a zoo.

    The hashes are kept in your $OUTLEN_HOME. Version numbers, aliases and predictions stay as they are.

    \b
      outlen zoo remove-hashes --zoo s3://models/outlen
    """
    from outlen.zoo import removal

    store = writable_zoo(zoo)
    changed = [str(ref) for ref in removal.remove_hashes(store)]
    said = f"Took the prompt hashes out of {', '.join(changed)} in {store.label}."
    result = {"zoo": store.location, "changed": changed}
    print_result(result, as_json, said if changed else f"No version in {store.label} holds prompt hashes.")
