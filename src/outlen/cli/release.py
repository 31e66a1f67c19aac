"""`outlen publish`, `outlen zoo promote` and `outlen ui`: the commands that change a zoo or reach MLflow."""

import os
import shlex
import socket
import subprocess
import sys
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from outlen.cli.common import Json, Zoo, note, print_json, printable, warn
from outlen.cli.traces import Where, reads_traces
from outlen.common.home import check_name, home
from outlen.errors import OutlenError, UsageError, needs_extra
from outlen.traces.options import ReadOptions
from outlen.tracking.uri import artifact_root, local_uri
from outlen.zoo import publish as publishing
from outlen.zoo.card import baseline_warning
from outlen.zoo.index import Ref
from outlen.zoo.locations import given, writable_zoo
from outlen.zoo.resolve import Found, resolve_in
from outlen.zoo.store import WritableStore
from outlen.zoo.version import read_manifest

if TYPE_CHECKING:
    from outlen.release.promotion import Comparison

LATENCY_BUDGET_MS = 1.0


def publish(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder that 'outlen train' printed.")],
    zoo: Zoo = None,
    name: Annotated[str | None, typer.Option("--name", metavar="NAME", help="Default: the model's domain.")] = None,
    prompt_hashes: Annotated[
        bool,
        typer.Option(
            "--prompt-hashes/--no-prompt-hashes",
            help="Hashes of the training prompts let 'evaluate' and 'promote' leave those out. "
            "They also let anyone test whether a prompt that they know was trained on.",
        ),
    ] = True,
    register: Annotated[
        bool, typer.Option("--register", help="Register it in MLflow too: $MLFLOW_TRACKING_URI, or the local database.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Add a trained model to a zoo as its next version. Without --zoo, to your own.

    \b
      outlen train --domain recipes --out run
      outlen publish run
      outlen publish run --zoo s3://models/outlen --name menus --register
    """
    from outlen.inference.following import load_checked

    if register:
        _need_mlflow()
    folder = folder.expanduser()
    source = Found(folder, read_manifest(folder))
    for variant in source.manifest.variants:
        load_checked(source, variant)
    store = writable_zoo(zoo)
    published = publishing.publish(folder, store, name, prompt_hashes)
    manifest = published.manifest
    ref = Ref(manifest.name, manifest.version)
    warnings = [text for text in (baseline_warning(manifest), *published.warnings) if text]
    for warning in warnings:
        warn(warning)
    registered = _register(store, ref, f"{ref} is published") if register else None

    files = {variant: store.where(f"{ref.name}/{ref.version}/{v.file}") for variant, v in manifest.variants.items()}
    if as_json:
        result = {"name": ref.name, "version": ref.version, "new": published.new, "zoo": store.location}
        result |= {"path": store.where(f"{ref.name}/{ref.version}")}
        print_json(result | {"files": files, "warnings": warnings, "mlflow": registered})
        return
    if published.new:
        lines = [f"Published {ref} to {store.label}."]
    else:
        lines = [f"This model is already in {store.label}, as {ref}, so no new version was made."]
    if registered:
        lines.append(f"It is {registered['uri']} in MLflow at {registered['registry']}")
    lines += ["", "ONNX files, for any scheduler:"]
    lines += [f"  {file}{'  (default)' * (variant == manifest.default_variant)}" for variant, file in files.items()]
    lines += [
        "",
        "To load it:",
        f'  outlen predict {ref} "Plan a week of dinners"{_zoo_flag(zoo)}',
        f"  outlen zoo export {ref} --out predictor.onnx{_zoo_flag(zoo)}  # for Clairvoyant",
        f"  model = outlen.load({str(ref)!r}{f', zoo={store.location!r}' if given(zoo) else ''})  # in Python",
    ]
    print(printable("\n".join(lines)))


@reads_traces
def promote(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A published version: name:4, name or name@alias.")],
    alias: Annotated[str, typer.Argument(metavar="ALIAS", help="Such as production.")],
    traces: Annotated[
        list[Path] | None,
        typer.Option("--traces", metavar="FILE|DIR", help="Compare with the present model on these first. Repeatable."),
    ] = None,
    variant: Annotated[
        str | None,
        typer.Option("--variant", metavar="text|lexical19", help="The variant to compare. Default: each one's own."),
    ] = None,
    tolerance: Annotated[
        float | None, typer.Option(min=0, max=2, metavar="TAU", help="How much lower tau may be. Default: 0.")
    ] = None,
    latency_budget_ms: Annotated[
        float | None,
        typer.Option(min=0, metavar="MS", help=f"For the p99 of one prediction. Default: {LATENCY_BUDGET_MS:g}."),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Promote even if the comparison says no.")] = False,
    register: Annotated[
        bool | None,
        typer.Option("--register/--no-register", help="Move it in MLflow too. Default: if the name was registered."),
    ] = None,
    where: Where = None,
    zoo: Zoo = None,
    as_json: Json = False,
    *,
    options: ReadOptions,
) -> None:
    """Point an alias at a version. Pointing it back is the rollback.

    \b
      outlen zoo promote recipes:4 production --traces last-week.jsonl
      outlen zoo promote recipes:3 production
    """
    from outlen.release import promotion
    from outlen.traces.select import select_traces

    check_name(alias, "alias")
    if not traces and any(value is not None for value in (variant, tolerance, latency_budget_ms, where or None)):
        raise UsageError("--variant, --tolerance, --latency-budget-ms and --where apply to a comparison. Add --traces.")
    store, candidate = promotion.find_candidate(model, zoo)
    ref = Ref(candidate.manifest.name, candidate.manifest.version)
    mirrored = _should_mirror(store, ref.name, alias, register)
    gate = None
    if traces:
        selection = select_traces(traces, None, where or (), options)
        for line in selection.notes:
            note(line)
        budget = LATENCY_BUDGET_MS if latency_budget_ms is None else latency_budget_ms
        gate = promotion.Gate(selection.traces, budget, variant, tolerance or 0.0)

    result = promotion.promote(store, candidate, alias, gate, force)
    if result.comparison and not as_json:
        print(_describe(result.comparison))
    for warning in result.warnings + [f"Forced: {text}" for text in result.objections if result.promoted]:
        warn(warning)
    moved = f"{ref.name}@{alias} now points at {ref}"
    registered = _register(store, ref, f"{moved} in the zoo") if mirrored and result.promoted else None
    if as_json:
        print_json(asdict(result) | {"zoo": store.location, "mlflow": registered})
    if not result.promoted:
        raise OutlenError(f"{' '.join(result.objections)} The alias was not moved. To move it anyway, add --force.")
    if as_json:
        return
    print(
        printable(
            f"{moved.replace(' now ', ' already ') if result.previous == ref.version else moved} in {store.label}."
        )
    )
    if registered:
        print(printable(f"models:/{ref.name}@{alias} is {registered['uri']} in MLflow at {registered['registry']}"))
    if result.previous not in (None, ref.version):
        print(printable(f"To roll back: outlen zoo promote {ref.name}:{result.previous} {alias}{_zoo_flag(zoo)}"))


def _describe(comparison: "Comparison") -> str:
    left_out = f" ({comparison.trained_on_rows:,} more were trained on)" if comparison.trained_on_rows else ""
    lines = [f"On {comparison.rows:,} traces{left_out}:"]
    for role, scores in (("candidate", comparison.candidate), ("present", comparison.present)):
        if scores:
            lines.append(
                f"  {role:14} tau {scores.tau:6.3f}  p99 {scores.p99_ms:.3f} ms  {scores.model} ({scores.variant})"
            )
    lines.append(f"  prompt length  tau {comparison.prompt_length_tau:6.3f}")
    if comparison.gain_interval:
        lines.append("The change in tau lies between {:+.3f} and {:+.3f} (95%).".format(*comparison.gain_interval))
    return "\n".join(lines)


def _zoo_flag(zoo: str | None) -> str:
    return f" --zoo {shlex.quote(str(given(zoo)))}" if zoo else ""


def _need_mlflow() -> None:
    with needs_extra("train"):
        import outlen.tracking.registry  # noqa: F401


def _should_mirror(store: WritableStore, name: str, alias: str, register: bool | None) -> bool:
    """Settled before the alias moves, so that MLflow being absent or down cannot leave the two apart."""
    if register is False or (register is None and not store.index().listing(name).registered):
        return False
    try:
        _need_mlflow()
        from outlen.tracking import registry

        known = registry.is_registered(name)
    except OutlenError as error:
        raise OutlenError(
            f"{error}\nThe alias was not moved. To move it in the zoo alone, add --no-register."
        ) from error
    if not (known or register):
        warn(
            f"{name} is registered in MLflow, but not at {registry.registry_address()}, so the alias moves only in "
            "the zoo. Set MLFLOW_TRACKING_URI to the team's server and run this again."
        )
        return False
    registry.check_alias(alias)
    return True


def _register(store: WritableStore, ref: Ref, done: str) -> dict[str, object]:
    from outlen.tracking import registry

    try:
        registered = registry.register(resolve_in(store, ref))
    except OutlenError as error:
        raise OutlenError(f"{done}, but not in MLflow. {error}\nThe same command is safe to run again.") from error
    if not store.index().listing(ref.name).registered:
        publishing.mark_registered(store, ref.name)
    return asdict(registered)


def ui(
    port: Annotated[int, typer.Option(min=1, max=65535, help="It listens on 127.0.0.1 only.")] = 5000,
    as_json: Json = False,
) -> None:
    """Serve MLflow's UI on the local runs and registered models, until Ctrl-C.

    \b
      outlen ui --port 5001
    """
    with needs_extra("train"):
        if not (spec := find_spec("mlflow")) or not spec.origin:  # without an origin, it is a folder of that name
            raise ModuleNotFoundError(name="mlflow")
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        raise OutlenError(
            f"Cannot listen on port {port} ({os.strerror(error.errno or 0)}). Give another --port."
        ) from error
    url, database = f"http://127.0.0.1:{port}", local_uri()
    if os.environ.get("MLFLOW_TRACKING_URI", database) != database:
        warn("$MLFLOW_TRACKING_URI is set, so new runs go there. This shows the local ones.")
    if as_json:
        print_json({"url": url, "tracking_uri": database})
    else:
        print(f"MLflow's UI will be at {url} in a few seconds. Ctrl-C stops it.")
    sys.stdout.flush()
    command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    command += ["--backend-store-uri", database, "--registry-store-uri", database]
    # Plain file addresses, so that an experiment made through this server also works when it is not running.
    command += ["--no-serve-artifacts", "--default-artifact-root", artifact_root().as_uri()]
    # By default the server also starts a pool of job workers, and fetches a catalogue of LLMs from GitHub.
    environment = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_MODEL_CATALOG_URI": ""} | dict(os.environ)
    os.chdir(home())
    if sys.platform == "win32":
        raise typer.Exit(subprocess.call(command, env=environment, stdout=sys.stderr))
    os.dup2(2, 1)  # its log is not a result
    os.execve(sys.executable, command, environment)  # in place of this process, so that signals reach it
