"""`outlen import` and `outlen traces`."""

import shlex
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer
from typer.core import TyperGroup

from outlen.cli.options import Files, Json, Redact, Where, argument, option, reads_traces, switch
from outlen.cli.output import note, out, print_blocks, print_json, print_result, warn
from outlen.common.display import Table, plural
from outlen.importing.context import ReadOptions, ReadReport

if TYPE_CHECKING:
    from outlen.traces.summary import TraceSummary


@reads_traces
def import_(
    files: Annotated[list[Path], argument("FILE...", "Import these files or folders. Give - for standard input.")],
    domain: Annotated[str | None, option("NAME", "Add the traces to this domain. Default: general.")] = None,
    target: Annotated[
        Path | None, option("FILE", "Add the traces to this .jsonl or .csv file instead.", "--out")
    ] = None,
    where: Where = None,
    keep: Annotated[
        list[str] | None, option("NAME", "Keep this column, even if it holds sentences. Repeatable.")
    ] = None,
    redact: Redact = False,
    as_json: Json = False,
    *,
    options: ReadOptions,
) -> None:
    """Turn the logs that you already have into traces.

    It reads CSV, TSV, JSON, JSONL and Parquet, gzipped or not; ShareGPT; OpenAI chat and batch files; exports of
    Open WebUI, ChatGPT, Langfuse, LangSmith, MLflow and GuideLLM; LiteLLM logs; OpenTelemetry and OpenInference
    spans; and any log with a request's body and the server's reply in each row.

    Importing a file twice adds nothing. If you correct a file and import it again, its traces are replaced.

    \b
      outlen import chat-export.json --domain support
      outlen import batch_input.jsonl batch_output.jsonl --out traces.jsonl
      outlen import log.csv --prompt-column Frage --tokens-column Laenge
    """
    from outlen.importing.merging import import_traces

    result = import_traces(files, domain, target, where or (), replace(options, keep=keep or ()), redact)
    note(*result.messages)
    known = f"; {result.replaced:,} replaced" if result.replaced else ""
    known += f"; {result.duplicates:,} already there" if result.duplicates else ""
    read = f"Read {plural(result.read, 'row')} and skipped {result.skipped:,}."
    print_result(result, as_json, [read, f"Added {plural(result.added, 'trace')} to {result.file}{known}."])
    if as_json:
        return
    if target:
        note(f"Next: outlen traces {shlex.quote(str(target))}")
    else:
        note(f"Next: outlen traces --domain {domain}" if domain else "Next: outlen traces")


@reads_traces
def show(
    files: Files = None,
    domain: Annotated[str | None, option("NAME", "Show only this domain. Default: every domain.")] = None,
    where: Where = None,
    as_json: Json = False,
    *,
    options: ReadOptions,
) -> None:
    """Show what is in your traces, and whether it is enough to train on.

    With no files, it reads the traces that were collected or imported. `outlen traces prune` deletes old ones.

    \b
      outlen traces --domain recipes
      outlen traces log.csv --where model=llama3.2
      outlen traces prune --older-than 30d
    """
    from outlen.importing.select import stream_traces
    from outlen.traces.summary import summarize

    report = ReadReport()
    found, is_sample, traces = stream_traces(files, domain, where or (), options, report)
    summary = msgspec.structs.replace(summarize(traces), files=found, is_sample=is_sample, skipped=report.skipped)
    note(*report.lines())
    if as_json:
        print_json(summary)
    else:
        _print_summary(summary)


def _print_summary(summary: "TraceSummary") -> None:
    def share(count: int) -> str:
        return f"{count:,} ({count / summary.traces:.1%})"

    def named(counts: dict[str, int]) -> str:
        names = [f"{' '.join(value[:60].split())} ({count:,})" for value, count in counts.items()]
        return ", ".join(names[:5]) + (", ..." if names[5:] else "")

    where = summary.files[0] if len(summary.files) == 1 else plural(len(summary.files), "file")
    rows = {
        "Traces": f"{summary.traces:,} in {where}",
        "Usable": f"{summary.usable:,}, with {plural(summary.distinct_prompts, 'distinct prompt')}",
        "Truncated": share(summary.truncated),
        "Cancelled": share(summary.cancelled),
        "Failed": share(summary.failed),
        "Estimated": share(summary.estimated) if summary.estimated else "",
        "Dates": " to ".join(dict.fromkeys(summary.dates or ())),
        "Domains": named(summary.domains),
        "LLMs": named(summary.models),
        "Kinds": named(summary.kinds),
    }
    if tokens := summary.tokens:
        low, high = summary.thresholds
        rows["Tokens"] = f"mean {tokens.mean:,.0f}, median {tokens.median:,}, p90 {tokens.p90:,}, max {tokens.max:,}"
        spans = (f"under {low}", f"{low} to {high - 1}", f"{high} or more")
        for (label, count), span in zip(summary.classes.items(), spans, strict=True):
            rows[label.title()] = f"{count:,} ({summary.class_shares[label]:.1%}), {span} tokens"
    rows["Cut off"] = f"{summary.cut_off:,}, of unknown class" if summary.cut_off else ""
    tables = [Table("", ("", ""), [(title, text) for title, text in rows.items() if text], labels=2)]
    if tallest := max(item.count for item in summary.histogram):
        block = "#" if out.options.ascii_only else "█"
        bars = [
            (
                f"{item.start}-{item.below - 1}" if item.below else f"{item.start}+",
                f"{item.count:,}",
                block * -(-40 * item.count // tallest),
            )
            for item in summary.histogram
        ]
        tables.append(Table("Answer length in tokens", ("", "", ""), bars, labels=0, remarks=1))
    print_blocks(*tables, [summary.verdict])
    warn(*summary.warnings)


def prune_(
    files: Files = None,
    older_than: Annotated[str | None, option("AGE", "Delete traces older than this, such as 30d, 12h or 2w.")] = None,
    where: Annotated[
        list[str] | None, option("FIELD=VALUE", "Delete only the traces that match. Repeatable.", "--where")
    ] = None,
    domain: Annotated[str | None, option("NAME", "Delete only from this domain. Default: every domain.")] = None,
    dry_run: Annotated[bool, switch("--dry-run", "Only count what would be deleted.")] = False,
    as_json: Json = False,
) -> None:
    """Delete traces for good, by age or by field. It is safe while outlen is recording.

    \b
      outlen traces prune --older-than 30d --dry-run
      outlen traces prune --older-than 30d --domain support
      outlen traces prune --where client=user-1a2b3c4d
    """
    from outlen.common.times import parse_age
    from outlen.importing.select import files_to_prune
    from outlen.traces.prune import prune

    age = None if older_than is None else parse_age(older_than)
    found = files_to_prune(files or [], domain)
    result = prune(found, age, dry_run, where=where or (), follow_links=bool(files))
    for link in result.links:
        note(f"{link} is a link, and was left alone. To prune the file behind it, name it.")
    if result.undated:
        warn(
            f"Kept {plural(result.undated, 'trace')} with no time, or one in the future. To delete those, use --where."
        )
    if result.damaged:
        warn(f"Kept {plural(result.damaged, 'damaged line')} that --where could not read. Check those by hand.")
    older = f" older than {older_than}" if older_than else ""
    said = (
        f"{'Would delete' if dry_run else 'Deleted'} {plural(result.removed, 'trace')}{older}, "
        f"leaving {result.kept:,} in {plural(len(found), 'file')}."
    )
    print_result({"files": found, **asdict(result), "dry_run": dry_run}, as_json, said)


class _Traces(TyperGroup):
    """`traces` takes files as well as a subcommand, so anything but `prune` goes to a command with no name."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, args if args[:1] == ["prune"] else ["show", *args])

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        name, command, rest = super().resolve_command(ctx, args)
        return "" if name == "show" else name, command, rest


group = typer.Typer(cls=_Traces, help="Show what is in your traces, or delete old ones.")
group.command("show", hidden=True)(show)
group.command("prune")(prune_)
