"""`outlen collect-traces`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from outlen.cli.options import (
    BackendUrl,
    Json,
    Llm,
    Redact,
    ShareLogin,
    Timeout,
    TrustProxy,
    option,
    reads_prompts,
    refuse,
)
from outlen.cli.output import note, print_result, progress, warn
from outlen.common.display import plural
from outlen.common.home import check_name
from outlen.errors import OutlenError, UsageError, needs_extra
from outlen.importing.context import ReadOptions
from outlen.proxy.options import ServeOptions
from outlen.traces.store import check_target, default_file, domain_files

if TYPE_CHECKING:
    from outlen.collecting.collect import NextStep, ReplayCounts, ReplayOptions
    from outlen.importing.read import PromptRow


_REPLAY_ONLY = ("model", "system", "max_tokens", "limit", "samples", "concurrency", "timeout", "retries")
_LISTEN_ONLY = ("allow_host", "trust_proxy", "share_login", "retain")


@reads_prompts
def collect_traces(
    context: typer.Context,
    backend: BackendUrl,
    prompts: Annotated[
        str | None,
        option("FILE|PACK", "Send the prompts in this file, or in the bundled pack 'recipes' or 'everyday'."),
    ] = None,
    listen: Annotated[
        str | None, option("HOST:PORT", "Run a proxy at this address, and record the traffic that passes through.")
    ] = None,
    model: Llm = None,
    domain: Annotated[
        str | None, option("NAME", "Store the traces under this name. Default: the pack's name, or 'general'.")
    ] = None,
    out_file: Annotated[
        Path | None, option("FILE", "Append the traces to this file. Default: the domain's own file.", "--out")
    ] = None,
    system: Annotated[str | None, option("TEXT", "Send this system prompt with every request.")] = None,
    max_tokens: Annotated[
        int | None,
        option(
            "N", "Cut answers off at this many tokens. Default: the request's own cap, or 4096.", min=1, max=2**31 - 1
        ),
    ] = None,
    limit: Annotated[
        int | None, option("N", "Send only N of the unanswered prompts, spread evenly over the file.", min=1)
    ] = None,
    samples: Annotated[int, option("N", "Collect this many answers to each prompt.", min=1, max=1000)] = 1,
    concurrency: Annotated[int, option("N", "Send this many requests at once.", min=1)] = 1,
    timeout: Timeout = 600,
    retries: Annotated[int, option("N", "Try again this many times when the server is busy.", min=0)] = 3,
    allow_host: Annotated[
        list[str] | None, option("NAME", "With --listen, also accept requests for this host name. Repeatable.")
    ] = None,
    trust_proxy: TrustProxy = None,
    share_login: ShareLogin = False,
    redact: Redact = False,
    retain: Annotated[
        str | None, option("AGE", "With --listen, delete recorded traces older than this, such as 30d.")
    ] = None,
    as_json: Json = False,
    *,
    options: ReadOptions,
) -> None:
    """Record how long an LLM's answers are, by replaying prompts or by watching live traffic.

    Give either --prompts or --listen. Each trace is saved as soon as its answer ends. If a replay is interrupted, run
    the same command again to resume it. If the server needs an API key for a replay, put it in $OUTLEN_API_KEY.

    \b
      outlen collect-traces --backend http://localhost:11434 --model llama3.2 --prompts recipes --domain recipes
      outlen collect-traces --backend http://localhost:11434 --model llama3.2 --prompts recipes --limit 100
      outlen collect-traces --backend http://localhost:8080 --prompts questions.csv --domain support --samples 2
      outlen collect-traces --backend http://localhost:11434 --listen 127.0.0.1:11435 --domain chat --retain 30d
    """
    if (prompts is None) == (listen is None):
        raise UsageError("Give one of --prompts FILE|PACK (to replay prompts) and --listen HOST:PORT (to record).")
    if listen is None:
        refuse(context, _LISTEN_ONLY, "works only with --listen. Leave it out.")
    else:
        refuse(context, _REPLAY_ONLY, "works only with --prompts. Leave it out.")
    if domain is not None:
        check_name(domain, "domain")
    if prompts is None:
        from outlen.cli.serve import record_live

        assert listen is not None
        file = out_file if out_file or domain else default_file("general")
        proxy = ServeOptions(
            [backend], listen, allow_host or (), trust_proxy or (), share_login, file, domain, redact, retain
        )
        record_live(proxy, as_json)
        return

    with needs_extra("collect"):
        from outlen.collecting.collect import ReplayOptions, pack_file

    named = domain or (prompts if pack_file(prompts) else None)
    domain = named or "general"
    if out_file is not None:
        check_target(out_file)
        if out_file.exists() and Path(prompts).exists() and out_file.samefile(prompts):
            raise UsageError("--out and --prompts are the same file. Give the traces a file of their own.")
    settings = ReplayOptions(
        domain=domain,
        out=out_file or default_file(domain),
        earlier=[out_file] if out_file else domain_files(domain),
        model=model,
        system=system,
        max_tokens=max_tokens,
        samples=samples,
        limit=limit,
        concurrency=concurrency,
        timeout_s=timeout,
        retries=retries,
        redact=redact,
    )
    train = ["outlen", "train"]
    if out_file:
        train.append(str(out_file))
    if named:
        train += ["--domain", named]
    _replay(backend, read_rows(prompts, options), settings, shlex.join(train), as_json)


def read_rows(prompts: str, options: ReadOptions) -> "list[PromptRow]":
    """Read the prompts of --prompts, and print the reader's notes even if it fails."""
    from outlen.collecting.collect import load_prompts
    from outlen.importing.read import ReadReport

    report = ReadReport()
    try:
        return load_prompts(prompts, options, report)
    finally:
        note(*report.lines())


def _replay(backend: str, rows: "list[PromptRow]", settings: "ReplayOptions", train: str, as_json: bool) -> None:
    import asyncio

    from outlen.collecting.collect import ReplayCounts, collect, next_step
    from outlen.protocols.client.sending import parse_address

    address, counts = parse_address(backend), ReplayCounts()
    try:
        with progress() as show:

            def show_progress() -> None:
                remark = f", {counts.failed:,} failed" if counts.failed else ""
                show(counts.saved + counts.failed, counts.total - counts.deferred, remark)

            asyncio.run(collect(address, rows, settings, counts, note, show_progress))
    except (KeyboardInterrupt, OutlenError) as stop:
        if counts.saved:
            note(f"{counts.saved:,} of {counts.total:,} answers are saved. Run the same command again to resume.")
        if isinstance(stop, KeyboardInterrupt):
            raise OutlenError("Interrupted.") from None
        raise

    for error, count in counts.errors.most_common(3):
        warn(f"{plural(count, 'request')} failed: {error}")
    if not counts.saved:
        raise OutlenError(f"Every request failed. The errors are in {settings.out}. Mend the cause, and run it again.")
    _warn_about(counts)
    step = next_step(settings, counts, train)
    found = {"file": str(settings.out), "domain": settings.domain, **vars(counts)}
    found |= {"next": step.command, "advice": step.advice}
    print_result(found, as_json, _summary_lines(counts, settings.out, step))


def _summary_lines(counts: "ReplayCounts", file: Path, step: "NextStep") -> list[str]:
    lines = []
    if counts.collected:
        classes = [f"{count:,} {label}" for label, count in counts.classes.items()]
        if counts.cut_off:
            classes.append(f"{counts.cut_off:,} cut off")
        lines.append(f"Collected {plural(counts.collected, 'trace')} from {counts.model}: {', '.join(classes)}.")
    lines.append(f"{counts.saved:,} of {counts.total:,} answers are in {file}")
    if step.advice:
        lines.append(step.advice)
    if step.command:
        lines.append(f"Next: {step.command}")
    return lines


def _warn_about(counts: "ReplayCounts") -> None:
    if counts.estimated:
        warn(
            f"The server gave no count for {plural(counts.estimated, 'answer')}. Such lengths are marked as estimates."
        )
    if counts.uncounted:
        warn(f"No length is known for {plural(counts.uncounted, 'answer')}, so training will leave those out.")
