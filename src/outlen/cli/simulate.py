"""`outlen simulate` and `outlen waits`: what people would wait, and what they did."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from outlen.cli.evaluate import Adapt, AnyModel, Domain, KeepTrained, Seed, load_predictions
from outlen.cli.options import (
    Ageing,
    Files,
    Json,
    MaxOvertake,
    VariantName,
    Where,
    Zoo,
    from_flags,
    option,
    reads_traces,
    refuse,
    switch,
)
from outlen.cli.output import note, print_result
from outlen.common.display import plural
from outlen.common.home import DEFAULT_MODEL
from outlen.errors import UsageError
from outlen.importing.context import ReadOptions, ReadReport
from outlen.scheduling.policy import DEFAULT_AGEING, DEFAULT_MAX_OVERTAKE_S, Policy

MAX_REQUESTS = 2_000_000
_OF_A_QUEUE = ("load", "burst", "arrivals", "mix", "slots", "replicas", "ageing", "max_overtake")


def _count(text: str, most: int = MAX_REQUESTS) -> Any:
    return option("N", text, min=1, max=most)


@reads_traces
def simulate(
    context: typer.Context,
    model: AnyModel,
    files: Files = None,
    load: Annotated[
        float | None,
        option(
            "SHARE",
            "Keep the server busy for this share of the time. Default: 0.8, or as recorded.",
            min=0.001,
            max=100,
        ),
    ] = None,
    burst: Annotated[int | None, _count("Send this many requests at once, instead of at random times.")] = None,
    arrivals: Annotated[
        str | None,
        option("FILE|traces", "Take the arrival times from this file. Give 'traces' to use the traces' own times."),
    ] = None,
    arrivals_unit: Annotated[
        Literal["s", "ms"] | None, option("s|ms", "Read plain numbers in that file as seconds or as milliseconds.")
    ] = None,
    mix: Annotated[
        str | None, option("S:M:L", "Mix short, medium and long requests in these proportions, as in 1:0:1.")
    ] = None,
    slots: Annotated[int, _count("Let each server run this many requests at once.", 4096)] = 1,
    replicas: Annotated[int, _count("Simulate this many servers.", 4096)] = 1,
    ageing: Ageing = DEFAULT_AGEING,
    max_overtake: MaxOvertake = DEFAULT_MAX_OVERTAKE_S,
    tokens_per_second: Annotated[
        float | None,
        option(
            "RATE",
            "Assume this speed for traces that have no timings. Default: the others' speed, or 30.",
            min=0.001,
            max=1e7,
        ),
    ] = None,
    ignore_timings: Annotated[bool, switch("--ignore-timings", "Use that speed for every trace.")] = False,
    kv_tokens: Annotated[int | None, _count("Simulate a batching engine with a KV cache of this size.", 10**9)] = None,
    max_tokens: Annotated[
        int | None,
        _count("With --kv-tokens, give every request this cap. Default: its own, or the longest answer.", 10**7),
    ] = None,
    requests: Annotated[
        int | None, _count("Simulate this many requests in each run. Default: up to 20,000, or all that were recorded.")
    ] = None,
    seeds: Annotated[
        int | None, _count("Average this many runs. Default: 3 to 200, depending on their size.", 10_000)
    ] = None,
    seed: Seed = 0,
    domain: Domain = None,
    where: Where = None,
    keep_trained: KeepTrained = False,
    adapt: Adapt = False,
    variant: VariantName = None,
    zoo: Zoo = None,
    as_json: Json = False,
    *,
    options: ReadOptions,
) -> None:
    """Replay traces through a queue, to see how much less people would wait.

    \b
      outlen simulate bundled/general --domain recipes --load 0.8
      outlen simulate bundled/general traces.jsonl --burst 100 --mix 1:0:1
      outlen simulate bundled/general traces.jsonl --arrivals times.csv --load 0.7 --replicas 2
      outlen simulate bundled/general traces.jsonl --kv-tokens 32768
    """
    from outlen.simulation.kv import wording as kv
    from outlen.simulation.kv.rules import simulate_kv
    from outlen.simulation.queue import wording as queueing
    from outlen.simulation.queue.arrivals import read_arrivals
    from outlen.simulation.queue.simulate import Scenario
    from outlen.simulation.queue.simulate import simulate as run

    own_times, times = arrivals == "traces", None
    if own_times or arrivals is None:
        refuse(context, ["arrivals_unit"], "applies only with --arrivals FILE. Add that, or leave it out.")
    if kv_tokens:
        why = "cannot be used with --kv-tokens, which keeps one engine saturated. Leave one out."
        refuse(context, [*_OF_A_QUEUE, "tokens_per_second", "ignore_timings"], why)
    elif max_tokens:
        raise UsageError("--max-tokens applies only with --kv-tokens. Add that, or leave it out.")
    elif burst:
        why = "cannot be used with --burst, where all arrive at once. Leave one out."
        refuse(context, ["load", "arrivals", "requests"], why)
    elif own_times:
        why = "cannot be used with --arrivals traces, which replays each trace once. Leave one out."
        refuse(context, ["mix", "seeds"], why)
    elif arrivals is not None:
        times = read_arrivals(Path(arrivals), note, arrivals_unit)
        note(f"{arrivals} has {plural(len(times), 'arrival')} over {round(times[-1], 3):,.10g} s.")
    shares, policy = None if mix is None else _parse_mix(mix), Policy(ageing, max_overtake)
    scenario = from_flags(Scenario, context, mix=shares, times=times, own_times=own_times, policy=policy)
    predictions = load_predictions([model], files, domain, where, options, variant, zoo, keep_trained, adapt)[0]
    if kv_tokens:
        cache = simulate_kv(predictions, kv_tokens, max_tokens, requests, seeds, seed)
        note(*cache.notes)
        print_result(cache, as_json, *kv.kv_tables(cache), kv.kv_advice(cache))
    else:
        queue = run(predictions, scenario)
        note(*queue.notes)
        setup = [queueing.queue_setup(queue), *queueing.queue_basis(queue)]
        print_result(queue, as_json, setup, *queueing.queue_tables(queue), queueing.queue_advice(queue))


def _parse_mix(text: str) -> tuple[float, float, float]:
    try:
        short, medium, long = map(float, text.split(":"))
    except ValueError:
        short = medium = long = math.nan
    if not (min(short, medium, long) >= 0 and 0 < short + medium + long < math.inf):
        raise UsageError(f"--mix {text!r} is not three shares, short:medium:long. For example: --mix 1:0:1")
    return short, medium, long


@reads_traces
def waits(
    files: Files = None,
    domain: Annotated[
        str | None, option("NAME", "Use this domain's traces. Default: the domain of the latest request.")
    ] = None,
    model: Annotated[
        str, option("MODEL", "Predict with this model for traces that 'serve' did not write.", "--model")
    ] = DEFAULT_MODEL,
    where: Where = None,
    zoo: Zoo = None,
    variant: VariantName = None,
    as_json: Json = False,
    *,
    options: ReadOptions,
) -> None:
    """Show what people waited, and whether outlen is helping.

    Beside the measured waits it estimates those of arrival order. For traces from `serve --shadow` or
    `collect-traces --listen`, it estimates what switching on would give. `serve` shows the same live at /outlen/.

    \b
      outlen waits --domain chat --since 7d
      outlen waits traces.jsonl --model chat@production
    """
    from outlen.importing.select import stream_traces
    from outlen.simulation.waits import wording as words
    from outlen.simulation.waits.observed import waits_in_traces

    report = ReadReport()
    traces = stream_traces(files, domain, where or (), options, report)[2]
    result = waits_in_traces(traces, model, zoo, variant, one_domain=not files and domain is None)
    note(*report.lines(), *words.left_out(result))
    print_result(result, as_json, *words.blocks(result))
