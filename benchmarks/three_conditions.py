"""The same burst on a real Ollama: direct, through `outlen serve` with `general`, and with `recipes`.

    python benchmarks/three_conditions.py --backend http://localhost:11434 --model smollm2:360m --out three.json

The prompts are rows of the traces file that neither predictor was trained on, nor on a near-twin of. Half are short
and half long by their RECORDED length, and that is their class in the table. The LLM samples new answers here, so
the JSON also has the figures by the length observed in the direct burst. Within a run, every condition gets the same
arrival order and the same seed for each request. Between runs both change, and the conditions take turns to go first.
"""

import argparse
import asyncio
import itertools
import json
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")

import msgspec

import outlen
from outlen.backends.address import parse_address
from outlen.backends.client import open_session
from outlen.backends.discover import discover
from outlen.backends.retries import RETRIES, warm_up
from outlen.bench.load import Phase, fire, make_request
from outlen.bench.load_report import describe_inputs, describe_phase, describe_setup
from outlen.cli.common import note
from outlen.common.classes import LABELS, THRESHOLDS, class_of
from outlen.common.home import bundled
from outlen.errors import OutlenError
from outlen.scheduling.policy import DEFAULT_AGEING
from outlen.traces.read import PromptRow, read_traces
from outlen.traces.record import prompt_key
from outlen.zoo.manifest import HASHES

CONDITIONS = ("direct", "general", "recipes")
CLASSES = ("short", "long")


def held_out(traces, models):
    """One usable trace for each prompt that is new to every model."""
    prompts = [trace.prompt for trace in traces]
    seen = [any(answers) for answers in zip(*(model.trained_on(prompts) for model in models), strict=True)]
    seen_groups = {trace.group for trace, trained in zip(traces, seen, strict=True) if trained and trace.group}
    fresh = {}
    for trace, trained in zip(traces, seen, strict=True):
        if trace.usable and not trained and trace.group not in seen_groups:
            fresh.setdefault(prompt_key(trace.prompt), trace)
    return list(fresh.values())


def choose_burst(traces, size, seed):
    """The choice never looks at a prediction. A cut-off answer may be long, but is never short."""
    short = [trace for trace in traces if trace.output_tokens < THRESHOLDS[0] and not trace.censored]
    long = [trace for trace in traces if trace.output_tokens >= THRESHOLDS[1]]
    if (most := 2 * min(len(short), len(long))) < size:
        raise OutlenError(
            f"Only {len(short)} short and {len(long)} long prompts are new to both predictors, enough for --burst "
            f"{most}. Lower it, or collect traces for other prompts and pass them as --traces."
        )
    rng = random.Random(seed)
    return rng.sample(short, size // 2) + rng.sample(long, size // 2)


@contextmanager
def serving(args, predictor):
    """A new `outlen serve` for each burst, so that none starts with what an earlier one learned."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    flags = {"backend": args.backend, "listen": f"127.0.0.1:{port}", "model": predictor}
    flags |= {"slots": args.slots, "ageing": args.ageing}
    command = [sys.executable, "-m", "outlen", "serve", *(f"--{name}={value}" for name, value in flags.items())]
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            deadline = time.monotonic() + 120
            while not listening(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise OutlenError(f"outlen serve did not start:\n{log.read()}")
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


async def send_burst(url, args, rows, first_seed):
    address = parse_address(url)
    async with open_session(address) as session:
        backend = await discover(session, address, args.model)
        backend = await warm_up(session, backend, args.timeout, RETRIES, note)
        numbered = enumerate(rows, first_seed)
        requests = [make_request(backend, row, args.max_tokens, seed, unique=False) for seed, row in numbered]
        phase = Phase()
        await fire(session, backend, requests, [index * args.gap for index in range(len(rows))], args.timeout, phase)
    return backend, phase.records(address)


def by_class(records, labels):
    return msgspec.to_builtins(describe_phase(records, dict(enumerate(labels))))


def ideal_p50(records, labels):
    """What one slot could do with a direct burst's requests if it knew how long each takes. Computed, not measured."""
    by_end = sorted(records, key=lambda record: record.end_s)
    free_at = [0, *(record.end_s for record in by_end)]
    service = {r.index: r.end_s - max(free, r.arrival_s) for r, free in zip(by_end, free_at, strict=False)}
    left, clock, latencies = list(records), 0, {name: [] for name in CLASSES}
    while left:
        clock = max(clock, min(record.arrival_s for record in left))
        chosen = min((r for r in left if r.arrival_s <= clock), key=lambda record: service[record.index])
        left.remove(chosen)
        clock += service[chosen.index]
        latencies[labels[chosen.index]].append(clock - chosen.arrival_s)
    return {name: statistics.median(values) for name, values in latencies.items()}


def p50s(phase):
    return {name: phase["classes"].get(name, {}).get("latency_s", {}).get("p50") for name in CLASSES}


def spread(values):
    if not values or None in values:
        return None
    return {"median": statistics.median(values), "min": min(values), "max": max(values), "runs": values}


def compare(runs):
    """`runs` holds {condition: {class: P50}}. Each change is against the direct burst of the same run."""
    summary = {}
    for condition, name in itertools.product((*CONDITIONS, "ideal"), CLASSES):
        if pairs := [(run[condition][name], run["direct"][name]) for run in runs if condition in run]:
            summary.setdefault(condition, {})[name] = {
                "p50_s": spread([own for own, _ in pairs]),
                "change": spread([own / direct - 1 if own and direct else None for own, direct in pairs]),
            }
    return summary


def describe_run(bursts, labels, slots):
    """The figures of a run whose three bursts are done."""
    direct = bursts["direct"]
    observed = [LABELS[class_of(r.output_tokens or 0)] if r.status == "ok" else "unknown" for r in direct]
    recorded = {name: p50s(by_class(records, labels)) for name, records in bursts.items()}
    if slots == 1 and all(record.status == "ok" for record in direct):
        recorded["ideal"] = ideal_p50(direct, labels)
    lengths = zip(*([record.output_tokens for record in records] for records in bursts.values()), strict=True)
    return {
        "p50_s": recorded,
        "p50_s_by_observed_class": {name: p50s(by_class(records, observed)) for name, records in bursts.items()},
        "checks": {
            "finished in all three": sum(
                all(r.status == "ok" for r in same) for same in zip(*bursts.values(), strict=True)
            ),
            "same length in all three": sum(len(set(same)) == 1 and None not in same for same in lengths),
            "stayed in the recorded class": sum(a == b for a, b in zip(labels, observed, strict=True)),
            "ended in arrival order when direct": 1 + sum(a.end_s < b.end_s for a, b in itertools.pairwise(direct)),
        },
    }


def experiment(args):
    models = {"general": outlen.load(args.general), "recipes": outlen.load(args.recipes)}
    for name, model in models.items():
        if HASHES not in model.manifest.files:
            note(f"Warning: the {name} predictor does not list its training prompts, so none can be ruled out.")
    burst = choose_burst(held_out(list(read_traces(args.traces)), models.values()), args.burst, args.seed)
    tokens = sum(trace.output_tokens for trace in burst) * args.runs * len(CONDITIONS)
    note(f"At the recorded lengths this generates {tokens:,} tokens: {tokens / 40 / 60:.0f} minutes at 40 a second.")
    settings = ("burst", "max_tokens", "slots", "ageing", "gap", "seed")
    result = {
        "complete": False,
        "predictors": {
            name: f"{model.name}:{model.version or 'unpublished'} ({model.variant})" for name, model in models.items()
        },
        "classes": f"by recorded length: short under {THRESHOLDS[0]} tokens, long from {THRESHOLDS[1]}",
        "workload": {**{name: getattr(args, name) for name in settings}, "prompts_could_be_cached": True},
        "runs": [],
    }
    save(result, args.out)
    for number in range(args.runs):
        order = random.Random(f"{args.seed}/{number}").sample(burst, len(burst))
        labels = [LABELS[class_of(trace.output_tokens)] for trace in order]
        rows = [PromptRow(trace.prompt, system=trace.system, thinking=trace.thinking) for trace in order]
        run = {"trace_ids": [t.id for t in order], "recorded_tokens": [t.output_tokens for t in order], "bursts": {}}
        result["runs"].append(run)
        bursts = {}
        turn = number % len(CONDITIONS)
        for name in CONDITIONS[turn:] + CONDITIONS[:turn]:
            with nullcontext(args.backend) if name == "direct" else serving(args, models[name].found.path) as url:
                backend, bursts[name] = asyncio.run(send_burst(url, args, rows, args.seed + number * len(rows)))
            if name == "direct":
                result["workload"] |= msgspec.to_builtins(describe_setup(backend, args.hardware))
                result["workload"] |= msgspec.to_builtins(describe_inputs(rows, bursts[name]))
            phase = run["bursts"][name] = by_class(bursts[name], labels)
            if len(bursts) == len(CONDITIONS):
                run |= describe_run(bursts, labels, args.slots)
                result["summary"] = compare([each["p50_s"] for each in result["runs"]])
                observed = [each["p50_s_by_observed_class"] for each in result["runs"]]
                result["summary_by_observed_class"] = compare(observed)
                result["complete"] = number + 1 == args.runs
            save(result, args.out)
            note(f"Run {number + 1} of {args.runs}, {name}: {phase['duration_s']:.1f} s; P50 {p50s(phase)}")
    return result


def save(result, path):
    temporary = path.with_name(path.name + ".tmp")
    temporary.write_text(json.dumps(result, indent=1) + "\n")
    temporary.replace(path)


def table(result):
    def cell(figures, form):
        if figures is None:
            return "unfinished"
        median, low, high = (format(figures[name], form) for name in ("median", "min", "max"))
        return f"{median} ({low} to {high})"

    lines = ["| Condition | Short P50, s | Change | Long P50, s | Change |", "|---|---|---|---|---|"]
    for condition, classes in result["summary"].items():
        cells = ["ideal order (computed)" if condition == "ideal" else condition]
        for figures in classes.values():
            cells += [cell(figures["p50_s"], ".1f"), "" if condition == "direct" else cell(figures["change"], "+.0%")]
        lines.append(f"| {' | '.join(cells)} |")
    runs, size = result["runs"], result["workload"]["burst"]
    lines += [
        "",
        f"Time to the whole answer: the median of {len(runs)} runs, with the range. {size} requests a burst.",
        f"Classes are {result['classes']}. Predictors: {', '.join(result['predictors'].values())}.",
        f"Of the {size * len(runs)} requests:",
        *(f"  {check}: {sum(run['checks'][check] for run in runs)}" for check in runs[0]["checks"]),
    ]
    return "\n".join(lines)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)

    def add(flag, default, text, kind=None):
        shown = text if default is None else f"{text} (default: %(default)s)"
        parser.add_argument(flag, type=kind or type(default), default=default, help=shown)

    parser.add_argument("--backend", required=True, help="Ollama's URL")
    add("--model", None, "the LLM that answered the traces", str)
    add("--traces", bundled("datasets") / "recipes" / "traces.jsonl", "prompts with recorded lengths", Path)
    add("--general", "general", "the first predictor")
    add("--recipes", "recipes", "the second predictor")
    add("--burst", 20, "requests in a burst, half short and half long")
    add("--runs", 3, "bursts for each condition")
    add("--max-tokens", 1200, "the cap on each answer")
    add("--slots", 1, "for serve; match OLLAMA_NUM_PARALLEL")
    add("--ageing", DEFAULT_AGEING, "for serve", float)
    add("--gap", 0.1, "seconds between arrivals, which keeps their order inside Ollama")
    add("--timeout", 7200.0, "seconds for one request, its wait included")
    add("--seed", 0, "fixes the prompts, their order and the sampling")
    add("--hardware", None, "the server's hardware, to note in the result", str)
    add("--out", Path("three_conditions.json"), "rewritten after every burst", Path)
    args = parser.parse_args(argv)
    if args.burst < 2 or args.burst % 2 or min(args.runs, args.max_tokens, args.slots) < 1:
        parser.error("--burst must be even, and it, --runs, --max-tokens and --slots must be positive")
    if args.runs < 3:
        note("Warning: fewer than three runs say little about the spread.")
    try:
        print(table(experiment(args)))
    except (OutlenError, OSError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(f"Interrupted. The bursts that finished are in {args.out}.")


if __name__ == "__main__":
    main()
