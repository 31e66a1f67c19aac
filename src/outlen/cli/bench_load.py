"""`outlen bench load` and `outlen bench sweep`."""

import json
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from outlen.cli.collect import BackendUrl, Llm, Timeout, finite, progress, read_rows
from outlen.cli.common import Json, note, out, print_json, printable, warn
from outlen.cli.traces import reads_prompts
from outlen.common.home import home, private_dir
from outlen.errors import OutlenError, UsageError, needs_extra
from outlen.traces.options import ReadOptions

Prompts = Annotated[str, typer.Option(metavar="FILE|PACK", help="Text lines, CSV, JSONL, or a bundled pack.")]
MaxTokens = Annotated[int, typer.Option(metavar="N", min=1, max=2**31 - 1, help="The cap on each answer.")]
Seed = Annotated[int, typer.Option(metavar="N", min=0, max=2**30, help="Fixes the prompts, arrivals and sampling.")]
Hardware = Annotated[str | None, typer.Option(metavar="TEXT", help="The server's hardware, to note in the result.")]


def register(app: typer.Typer, bench: typer.Typer) -> None:
    bench.command("load")(load_command)
    bench.command("sweep")(sweep_command)


@reads_prompts
def load_command(
    backend: BackendUrl,
    prompts: Prompts = "recipes",
    model: Llm = None,
    requests: Annotated[int, typer.Option(metavar="N", min=1, help="How many requests, each sent twice.")] = 20,
    arrivals: Annotated[
        str | None, typer.Option(metavar="burst|poisson", help="Default: burst, or poisson with --rate or --load.")
    ] = None,
    rate: Annotated[
        float | None, typer.Option(metavar="R", min=1e-6, callback=finite, help="Poisson arrivals a second.")
    ] = None,
    load: Annotated[
        float | None,
        typer.Option(
            metavar="L", min=1e-6, callback=finite, help="Or as a share of the one-at-a-time rate. Default: 0.8."
        ),
    ] = None,
    max_tokens: MaxTokens = 1024,
    timeout: Timeout = 600,
    unique: Annotated[bool, typer.Option("--unique", help="Tag each request, so that no prompt is cached.")] = False,
    seed: Seed = 0,
    hardware: Hardware = None,
    folder: Annotated[
        Path | None,
        typer.Option("--out", metavar="DIR", help="For result.json and timeline.png. Default: under $OUTLEN_HOME."),
    ] = None,
    as_json: Json = False,
    *,
    options: ReadOptions,
) -> None:
    """Send the same prompts one at a time and then overlapping, and compare the waits by class.

    \b
      outlen bench load --backend http://localhost:11434 --model llama3.2 --requests 20
      outlen bench load --backend http://localhost:8080 --prompts questions.csv --load 0.8 --unique --out results
    """
    import asyncio

    with needs_extra("collect"):
        from outlen.backends.address import parse_address
        from outlen.bench.load import Plan, Run, load_test
        from outlen.bench.load_report import load_result

    arrivals = arrivals or ("poisson" if rate or load else "burst")
    if arrivals not in ("burst", "poisson"):
        raise UsageError(f"--arrivals is 'burst' or 'poisson', not {arrivals!r}.")
    if (rate and load) or (arrivals == "burst" and (rate or load)):
        raise UsageError("--rate and --load each set the pace of Poisson arrivals. Give one, and none for a burst.")
    plan = Plan(model, requests, arrivals, rate, load or 0.8, max_tokens, timeout, seed, unique)
    address, rows, run = parse_address(backend), read_rows(prompts, options), Run()
    if folder is not None:
        folder.mkdir(parents=True, exist_ok=True)  # before the test, so that a bad path wastes nothing
    stop, done = None, 0
    try:
        with progress() as show:

            def ended() -> None:
                nonlocal done
                done += 1
                show(done, 2 * requests, "")

            asyncio.run(load_test(address, rows, plan, run, note, ended))
    except (KeyboardInterrupt, OutlenError) as error:
        stop = error if isinstance(error, OutlenError) else OutlenError("Interrupted.")
    if run.phases:
        result = load_result(run, plan, hardware, interrupted=stop is not None)
        files = _save(result, folder or private_dir(home() / "bench" / time.strftime("load-%Y%m%d-%H%M%S")))
        for warning in result["warnings"]:
            warn(warning)
        if as_json:
            print_json({**result, "files": files})
        else:
            _print_load(result, files)
    if stop:
        raise stop


def _save(result: Mapping[str, Any], folder: Path) -> dict[str, str]:
    files = {"result": folder / "result.json"}
    files["result"].write_text(json.dumps(result, indent=1) + "\n")
    try:
        with needs_extra("evaluate"):
            from outlen.bench.load_plot import plot_timeline
    except OutlenError as error:
        warn(f"No timeline was drawn. {error}")
    else:
        files["timeline"] = folder / "timeline.png"
        workload = result["workload"]
        phases = {_phase_title(name, workload): phase for name, phase in result["phases"].items()}
        plot_timeline(phases, printable(f"{workload['model']} on {workload['server']}"), files["timeline"])
    return {name: str(path) for name, path in files.items()}


def _phase_title(name: str, workload: Mapping[str, Any]) -> str:
    if name == "serial":
        return "One at a time"
    return "In one burst" if workload["arrivals"] == "burst" else f"Poisson, {workload['rate_per_s']:.3g} a second"


def _print_load(result: Mapping[str, Any], files: Mapping[str, str]) -> None:
    _print_workload(result["workload"])
    for name, phase in result["phases"].items():
        title = _phase_title(name, result["workload"])
        out.print(f"\n{title}: {phase['duration_s']:,.1f} s, {phase['tokens_per_s'] or 0:,.1f} tokens/s")
        _print_table(
            ("class", "finished", "first output P50", "P95", "latency P50", "P95", "P99"),
            (
                (
                    label,
                    f"{row['ok']}/{row['requests']}",
                    *(_seconds(row["ttft_s"][rank]) for rank in ("p50", "p95")),
                    *(_seconds(row["latency_s"][rank]) for rank in ("p50", "p95", "p99")),
                )
                for label, row in phase["classes"].items()
            ),
        )
    out.print(printable("\nWrote " + " and ".join(files.values())))


@reads_prompts
def sweep_command(
    backend: BackendUrl,
    prompts: Prompts = "recipes",
    model: Llm = None,
    max_concurrency: Annotated[int, typer.Option(metavar="N", min=1, help="The most requests at once to try.")] = 64,
    seconds: Annotated[
        float, typer.Option(metavar="S", min=0, callback=finite, help="The least time at each level.")
    ] = 20,
    max_tokens: MaxTokens = 64,
    timeout: Timeout = 600,
    seed: Seed = 0,
    hardware: Hardware = None,
    as_json: Json = False,
    *,
    options: ReadOptions,
) -> None:
    """Raise concurrency until throughput levels off, to find the value for `serve --slots`.

    \b
      outlen bench sweep --backend http://localhost:11434 --model llama3.2
      outlen bench sweep --backend http://localhost:8000 --prompts questions.csv --max-concurrency 256
    """
    import asyncio

    with needs_extra("collect"):
        from outlen.backends.address import parse_address
        from outlen.bench.sweep import Plan, sweep

    plan = Plan(model, max_concurrency, seconds, max_tokens, timeout, seed)
    try:
        result = asyncio.run(sweep(parse_address(backend), read_rows(prompts, options), plan, hardware, note))
    except KeyboardInterrupt:
        raise OutlenError("Interrupted.") from None
    for warning in result["warnings"]:
        warn(warning)
    if as_json:
        print_json(result)
        return
    _print_workload(result["workload"])
    out.print()
    _print_table(
        ("at once", "tokens/s", "finished", "first output P50", "latency P50", "client CPU"),
        (
            (
                str(level["concurrency"]),
                f"{level['tokens_per_s']:,.1f}",
                f"{level['requests'] - level['failed']}/{level['requests']}",
                _seconds(level["ttft_p50_s"]),
                _seconds(level["latency_p50_s"]),
                f"{level['client_cpu']:.0%}",
            )
            for level in result["levels"]
        ),
    )
    slots = result["slots"]
    finding = f"Throughput levels off at {slots}" if result["levelled_off"] else f"No knee; the best was {slots}"
    out.print(f"\n{finding} at once. Use: outlen serve --slots {slots}")


def _print_workload(workload: Mapping[str, Any]) -> None:
    server = " ".join(filter(None, (workload["server"], workload["versions"]["server"])))
    client, tokens = workload["hardware"]["client"], workload["input_tokens"]
    sizes = f" (median {tokens['p50']:,.0f} tokens, at most {tokens['max']:,.0f})" if tokens["max"] else ""
    cached = "could" if workload["prompts_could_be_cached"] else "could not"
    out.print(printable(f"{workload['model']} on {server} at {workload['backend']}"))
    out.print(printable(f"Client: {client['cpu']}, {client['cores']} cores"))
    out.print(f"{workload['distinct_prompts']:,} prompts{sizes}, which {cached} be cached")
    out.print(f"Answers capped at {workload['max_tokens']:,} tokens")


def _print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for first, *rest in lines:
        out.print("  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]))


def _seconds(value: float | None) -> str:
    return "never" if value is None else f"{value:,.2f} s"
