"""`outlen bench load` and `outlen bench sweep`."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import msgspec
import typer

from outlen.cli.collect import read_rows
from outlen.cli.options import BackendUrl, Json, Llm, Timeout, from_flags, option, reads_prompts, switch
from outlen.cli.output import note, print_result, printable, progress, warn
from outlen.common.display import Table
from outlen.common.home import home, private_dir
from outlen.common.jsontext import dumps
from outlen.errors import OutlenError, UsageError, needs_extra
from outlen.importing.context import ReadOptions

if TYPE_CHECKING:
    from outlen.bench.load import LoadResult, PhaseResult
    from outlen.bench.measuring import Setup
    from outlen.bench.sweep import SweepResult

Prompts = Annotated[
    str, option("FILE|PACK", "Send the prompts in this file, or in the bundled pack 'recipes' or 'everyday'.")
]
MaxTokens = Annotated[int, option("N", "Cut answers off at this many tokens.", min=1, max=2**31 - 1)]
Seed = Annotated[int, option("N", "The same seed gives the same prompts, arrivals and sampling.", min=0, max=2**30)]
Hardware = Annotated[str | None, option("TEXT", "Note this description of the server's hardware in the result.")]


@reads_prompts
def load(
    context: typer.Context,
    backend: BackendUrl,
    prompts: Prompts = "recipes",
    model: Llm = None,
    requests: Annotated[int, option("N", "Use this many requests. Each is sent twice.", min=1)] = 20,
    arrivals: Annotated[
        Literal["burst", "poisson"] | None,
        option("burst|poisson", "Send requests all at once (burst) or at random times (poisson). Default: burst."),
    ] = None,
    rate: Annotated[float | None, option("R", "Send this many requests a second, at random times.", min=1e-6)] = None,
    load: Annotated[
        float | None,
        option("L", "Set that rate as a share of what the server managed one at a time. Default: 0.8.", min=1e-6),
    ] = None,
    max_tokens: MaxTokens = 1024,
    timeout: Timeout = 600,
    unique: Annotated[
        bool, switch("--unique", "Add a tag to each prompt, so that the server cannot use its cache.")
    ] = False,
    seed: Seed = 0,
    hardware: Hardware = None,
    folder: Annotated[
        Path | None,
        option("DIR", "Write result.json and timeline.png here. Default: a folder in $OUTLEN_HOME/bench.", "--out"),
    ] = None,
    as_json: Json = False,
    *,
    options: ReadOptions,
) -> None:
    """Measure how much longer people wait when their requests overlap.

    It sends the same prompts one at a time and then overlapping. It shows the waits for short, medium and long
    answers in each case.

    \b
      outlen bench load --backend http://localhost:11434 --model llama3.2 --requests 20
      outlen bench load --backend http://localhost:8080 --prompts questions.csv --load 0.8 --unique --out results
    """
    import asyncio

    with needs_extra("collect"):
        from outlen.bench.load import LoadOptions, LoadTest
        from outlen.protocols.client.sending import parse_address

    if (rate and load) or (arrivals == "burst" and (rate or load)):
        raise UsageError("--rate and --load each set the pace of Poisson arrivals. Give one, and none for a burst.")
    settings = from_flags(LoadOptions, context, arrivals="poisson" if rate or load else arrivals or "burst")
    address = parse_address(backend)
    test = LoadTest(read_rows(prompts, options), settings)
    if folder is not None:
        folder.mkdir(parents=True, exist_ok=True)  # before the test, so that a bad path wastes nothing
    stop = None
    try:
        with progress() as show:
            asyncio.run(test.run(address, note, lambda: show(test.ended, 2 * requests, "")))
    except KeyboardInterrupt:
        stop = OutlenError("Interrupted.")
    except OutlenError as error:
        stop = error
    if test.phases:
        _report_load(test.result(interrupted=stop is not None), folder, as_json)
    if stop:
        raise stop


def _report_load(result: "LoadResult", folder: Path | None, as_json: bool) -> None:
    files = _save(result, folder or private_dir(home() / "bench" / time.strftime("load-%Y%m%d-%H%M%S")))
    warn(*result.warnings)
    tables = [_phase_table(result.title(name), phase) for name, phase in result.phases.items()]
    wrote = "Wrote " + " and ".join(files.values())
    print_result(msgspec.to_builtins(result) | {"files": files}, as_json, _setup_lines(result.workload), *tables, wrote)


def _save(result: "LoadResult", folder: Path) -> dict[str, str]:
    files = {"result": folder / "result.json"}
    files["result"].write_bytes(msgspec.json.format(dumps(result), indent=1) + b"\n")
    try:
        with needs_extra("evaluate"):
            from outlen.bench.load_plot import plot_timeline
    except OutlenError as error:
        warn(f"No timeline was drawn. {error}")
    else:
        files["timeline"] = folder / "timeline.png"
        plot_timeline(result, printable(f"{result.workload.model} on {result.workload.server}"), files["timeline"])
    return {name: str(path) for name, path in files.items()}


def _phase_table(title: str, phase: "PhaseResult") -> Table:
    rows = []
    for label, row in phase.classes.items():
        times = (row.ttft_s.p50, row.ttft_s.p95, row.latency_s.p50, row.latency_s.p95, row.latency_s.p99)
        rows.append((label, f"{row.ok}/{row.requests}", *map(_seconds, times)))
    header = ("class", "finished", "first output P50", "P95", "latency P50", "P95", "P99")
    return Table(f"{title}: {phase.duration_s:,.1f} s, {phase.tokens_per_s or 0:,.1f} tokens/s", header, rows)


@reads_prompts
def sweep(
    context: typer.Context,
    backend: BackendUrl,
    prompts: Prompts = "recipes",
    model: Llm = None,
    max_concurrency: Annotated[int, option("N", "Try no more than this many requests at once.", min=1)] = 64,
    seconds: Annotated[float, option("S", "Measure each level for at least this long.", min=0)] = 20,
    max_tokens: MaxTokens = 64,
    timeout: Timeout = 600,
    seed: Seed = 0,
    hardware: Hardware = None,
    as_json: Json = False,
    *,
    options: ReadOptions,
) -> None:
    """Find how many requests a server should run at once, which is the value for `serve --slots`.

    It sends more and more requests at once, until the server's throughput stops rising.

    \b
      outlen bench sweep --backend http://localhost:11434 --model llama3.2
      outlen bench sweep --backend http://localhost:8000 --prompts questions.csv --max-concurrency 256
    """
    import asyncio

    with needs_extra("collect"):
        from outlen.bench.sweep import SweepOptions, find_slots
        from outlen.protocols.client.sending import parse_address

    settings = from_flags(SweepOptions, context, unique=True)
    try:
        result = asyncio.run(find_slots(parse_address(backend), read_rows(prompts, options), settings, note))
    except KeyboardInterrupt:
        raise OutlenError("Interrupted.") from None
    warn(*result.warnings)
    finding = "Throughput levels off at" if result.levelled_off else "Throughput did not level off. It was best at"
    advice = f"{finding} {result.slots} at once. Use: outlen serve --slots {result.slots}"
    print_result(result, as_json, _setup_lines(result.workload), _levels_table(result), advice)


def _levels_table(result: "SweepResult") -> Table:
    rows = [
        (
            str(level.concurrency),
            f"{level.tokens_per_s:,.1f}",
            f"{level.requests - level.failed}/{level.requests}",
            _seconds(level.ttft_p50_s),
            _seconds(level.latency_p50_s),
            f"{level.client_cpu:.0%}",
        )
        for level in result.levels
    ]
    return Table("", ("at once", "tokens/s", "finished", "first output P50", "latency P50", "client CPU"), rows)


def _setup_lines(setup: "Setup") -> list[str]:
    server = " ".join(filter(None, (setup.server, setup.versions.server)))
    client, tokens = setup.hardware.client, setup.input_tokens
    sizes = f" (median {tokens.p50:,.0f} tokens, at most {tokens.max:,.0f})" if tokens.max else ""
    cached = "could" if setup.prompts_could_be_cached else "could not"
    return [
        f"{setup.model} on {server} at {setup.backend}",
        f"Client: {client.cpu}, {client.cores} cores",
        f"{setup.distinct_prompts:,} prompts{sizes}, which {cached} be cached",
        f"Answers capped at {setup.max_tokens:,} tokens",
    ]


def _seconds(value: float | None) -> str:
    return "never" if value is None else f"{value:,.2f} s"
