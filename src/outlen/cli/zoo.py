"""`outlen zoo ...`: looking at a zoo and taking models out of it. cli/release.py has the commands that change one."""

import os
import shlex
import textwrap
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import msgspec

from outlen.cli.options import Json, ModelRef, Zoo, argument, option
from outlen.cli.output import Block, note, print_blocks, print_json, print_result, warn
from outlen.common.classes import THRESHOLDS
from outlen.common.display import Table
from outlen.errors import OutlenError
from outlen.zoo import card, survey
from outlen.zoo.index import Move
from outlen.zoo.resolve import Found, resolve

EXPORTED = "predictor.onnx"


def _find(model: str, zoo: str | None) -> Found:
    found = resolve(model, zoo)
    if found.offline:
        warn(f"{found.offline} Using the cached copy.")
    return found


def _about(found: Found) -> dict[str, object]:
    manifest = found.manifest
    return {
        "model": found.ref,
        "name": manifest.name,
        "version": manifest.version,
        "zoo": found.zoo,
        "offline": bool(found.offline),
    }


def list_(
    name: Annotated[str | None, argument("[NAME]", "List only this model's versions.")] = None,
    zoo: Zoo = None,
    as_json: Json = False,
) -> None:
    """List the models in a zoo, with their versions, aliases and scores.

    Unless a zoo is given, it lists your own models and the bundled ones.

    \b
      outlen zoo list
      outlen zoo list recipes --zoo s3://models/outlen
    """
    rows, warnings = survey.list_versions(zoo, name)
    warn(*warnings)
    if name and not rows:
        raise OutlenError(f"There is no model {name!r} here. Leave the name out to see what there is.")
    if not rows:
        note("There are no models yet. Add one with: outlen publish DIR")
    print_result({"models": rows}, as_json, *(_list_tables(rows) if rows else ()))


def _list_tables(rows: list[survey.Listed]) -> Iterator[Table]:
    lines = [
        (
            row.model,
            ", ".join(row.aliases) or "-",
            row.default_variant or "unreadable",
            card.figure(row.tau),
            card.figure(row.prompt_length_tau),
            f"{row.rows:,}" if row.rows else "-",
            row.published[:10],
            row.source,
        )
        for row in rows
    ]
    header = ("MODEL", "ALIASES", "VARIANT", "TAU", "PROMPT LENGTH TAU", "ROWS", "PUBLISHED", "FROM")
    yield Table("", header, lines, labels=3, remarks=2)
    newest = {(row.name, row.zoo): row for row in rows}.values()
    if purposes := [(row.model.partition(":")[0], card.purpose(row.description)) for row in newest if row.description]:
        yield Table("What each is for", ("", ""), purposes, labels=2)
    if benchmarks := card.benchmark_table([(row.model, row.benchmarks) for row in rows]):
        yield replace(benchmarks, title=f"{benchmarks.title} (the TAU above is on each model's own traces)")


def history(
    name: Annotated[str, argument("NAME", "The model's name.")],
    zoo: Zoo = None,
    as_json: Json = False,
) -> None:
    """Show each promotion, rollback and removal of a model: who made it, why, and whether it was forced.

    \b
      outlen zoo history chat
    """
    moves = survey.history(name, zoo)
    header = ("WHEN (UTC)", "WHO", "ALIAS", "ACTION", "FROM", "TO", "WHY")
    table = Table("", header, list(map(_history_row, moves)), labels=4, remarks=1)
    print_result({"name": name, "history": moves}, as_json, table if moves else f"No promotion of {name} is on record.")


def _history_row(move: Move) -> tuple[str, ...]:
    return (
        move.time[:19].replace("T", " "),
        move.user or "-",
        move.alias or "-",
        f"{move.action} (forced)" if move.forced else move.action,
        str(move.previous or "-"),
        str(move.version or "-"),
        move.reason,
    )


def show(model: ModelRef, zoo: Zoo = None, as_json: Json = False) -> None:
    """Show a version's scores, training data and files. --json prints its whole manifest.

    \b
      outlen zoo show bundled/general
    """
    found = _find(model, zoo)
    manifest = found.manifest
    rows = [("Aliases", ", ".join(found.aliases))] if found.aliases else []
    for key, value in card.facts(manifest):  # a model may know dozens of LLMs
        rows.append((key, textwrap.shorten(value, 200, placeholder=" ... (see the card)")))
    rows.append(("Card", str(found.path / "README.md")))
    rows += [(name, f"{found.path / v.file}: {card.signature(v.inputs)}") for name, v in manifest.variants.items()]
    blocks: list[Block] = [f"{found.describe()}\n{manifest.description}".strip(), Table("", ("", ""), rows, labels=2)]
    if manifest.metrics:
        blocks.append(Table("", ("Held out", *card.SCORE_HEADINGS[1:]), card.score_rows(manifest)))
    lists = {"Warnings": card.all_warnings(manifest), "Weaknesses": manifest.weaknesses, "Credits": manifest.credits}
    blocks += ["\n- ".join([f"{title}:", *items]) for title, items in lists.items() if items]
    result = msgspec.to_builtins(manifest) | _about(found) | {"aliases": found.aliases, "path": found.path}
    print_result(result, as_json, *blocks)


def pull(
    model: ModelRef,
    out: Annotated[
        Path | None, option("DIR", "Copy the files to this folder. Default: keep them only in the cache.", "--out")
    ] = None,
    zoo: Zoo = None,
    as_json: Json = False,
) -> None:
    """Fetch a version and check its hashes. It then works offline too.

    \b
      outlen zoo pull bundled/general --out models/general
      outlen zoo pull recipes@production --zoo https://example.com/zoo --out models/recipes
    """
    from outlen.release import extract

    found = _find(model, zoo)
    folder = (out or found.path).expanduser().absolute()
    extract.pull(found, folder)
    print_result(_about(found) | {"path": folder}, as_json, f"Pulled {found.describe()} into {folder}")


def verify(
    model: Annotated[
        str | None,
        argument("[MODEL]", "Check only this folder, name:3 or name@alias. A plain name checks all its versions."),
    ] = None,
    zoo: Zoo = None,
    as_json: Json = False,
) -> None:
    """Check that published models are undamaged and still predict what they should.

    It checks every file's hash, and runs each variant on its test vectors. Without MODEL, it checks the whole zoo.

    \b
      outlen zoo verify
      outlen zoo verify recipes:3 --zoo s3://models/outlen
    """
    from outlen.release.checking import check

    results = []
    for result in check(model, zoo):
        results.append(result)
        if not as_json:
            status = "FAILED" if result.problems else "ok"
            print_blocks("\n  ".join((f"{status:6} {result.model} from {result.source}", *result.problems)))
    failed = [result.model for result in results if result.problems]
    if as_json:
        print_json({"ok": not failed, "checked": results})
    if failed:
        raise OutlenError(f"{len(failed)} of {len(results)} failed verification: {', '.join(failed)}. See why above.")
    if not results:
        note("There are no models to verify.")


def export(
    model: ModelRef,
    out: Annotated[str, option("FILE", "Write to this file, or into this folder.", "--out")] = EXPORTED,
    variant: Annotated[
        str, option("lexical19|text|request", "Export this variant. Clairvoyant loads only lexical19.")
    ] = "lexical19",
    zoo: Zoo = None,
    as_json: Json = False,
) -> None:
    """Write the single ONNX file that the Clairvoyant scheduler loads.

    \b
      outlen zoo export bundled/general --out model/predictor.onnx
    """
    from outlen.release import extract

    found = _find(model, zoo)
    file = Path(out).expanduser().absolute()
    file = file / EXPORTED if file.is_dir() or out.endswith(("/", os.sep)) else file
    extract.export(found, variant, file)
    worth, useless = card.variant_worth(found.manifest, variant)
    warnings = [useless] if useless else []
    if variant == "lexical19" and (thresholds := found.manifest.thresholds) != THRESHOLDS:
        warnings.append(f"This model's class thresholds are {thresholds} tokens, and Clairvoyant assumes {THRESHOLDS}.")
    warn(*warnings)
    lines = [f"Exported the {variant} variant of {found.describe()} to {file}", worth]
    if variant == "lexical19":
        lines.append(f"Start Clairvoyant with ONNX_MODEL_PATH={shlex.quote(str(file))}")
    result = _about(found) | {"variant": variant, "path": file, "worth": worth, "warnings": warnings}
    print_result(result, as_json, lines)
