"""Is `outlen waits` right, and is it cheap?

python benchmarks/estimate.py truth   # its verdicts beside the measured differences, on the closed loops
python benchmarks/estimate.py live    # the same for the workloads that run through a real `serve`, on a mock
python benchmarks/estimate.py scale   # a million traces, beside `outlen traces` on the same file
python benchmarks/estimate.py page    # what viewers of /outlen/ add to other requests

A verdict is wrong if it has the other sign, or says `nothing` of a change of over 5% of the whole time.
"""

import argparse
import asyncio
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from itertools import product
from pathlib import Path

import aiohttp
import closed_loops
import numpy as np
import workloads
from mock_ollama import LLMS, mock_ollama
from msgspec.structs import replace

from outlen.cli.output import print_table
from outlen.common.display import Table
from outlen.common.home import DEFAULT_MODEL
from outlen.importing.read import iter_traces
from outlen.proxy.queue.snapshot import WINDOW
from outlen.scheduling.policy import DEFAULT_MAX_OVERTAKE_S
from outlen.simulation.queue.queueing import run_queue
from outlen.simulation.waits.observed import waits_in_traces

OUTLEN = (sys.executable, "-m", "outlen")
SOURCES = ("serve", "direct")  # the run whose traces are judged
SIGNS = {"helps": -1, "harms": 1}  # any other verdict claims no sign


@asynccontextmanager
async def proxy(*args):
    command = [*OUTLEN, *map(str, args), "--listen", "127.0.0.1:0"]
    process = await asyncio.create_subprocess_exec(*command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    try:
        said = ""
        while not (found := re.search(r"Listening on (\S+)", said)):
            said += (await process.stderr.readline()).decode() or sys.exit(said)
        yield found[1]
    finally:
        process.terminate()
        await process.communicate()


def judged(traces):
    """The verdicts on people and on jobs."""
    (result,) = waits_in_traces(traces, DEFAULT_MODEL).comparisons
    return {"people": result.verdict, "jobs": result.jobs.verdict if result.jobs else "too_few"}


def score(verdict, direct, served, whole):
    """Set a verdict beside the seconds that were measured. `whole` is a request's or a job's whole time, direct."""
    if verdict in SIGNS:
        return "right" if SIGNS[verdict] == np.sign(served - direct) else "WRONG"
    if verdict == "nothing":
        return "nothing" if abs(served - direct) <= workloads.TOLERANCE * whole else "WRONG"
    return "cannot tell"


def measured(direct, served):
    """For people's mean wait for an answer to begin, and for the time of jobs' tasks, the arguments of `score`."""

    def wait(asks):
        return np.mean([(ask.ended if ask.first is None else min(ask.first, ask.ended)) - ask.at for ask in asks])

    before, after = ([ask for ask in asks if ask.part in ("chat", "completion")] for asks in (direct, served))
    found = {"people": (wait(before), wait(after), np.mean([ask.ended - ask.at for ask in before]))}
    before, after = closed_loops.measure(direct), closed_loops.measure(served)
    # The runs end at the same time and not after the same work, so both are weighted by the direct run's tasks.
    if jobs := [part for part in before if part not in closed_loops.FOR_PEOPLE]:
        total = sum(sum(before[part]) for part in jobs)
        found["jobs"] = total, sum(len(before[part]) * np.mean(after[part]) for part in jobs), total
    return found


def as_shadow(ask):
    """The trace that `serve --shadow` would have written of a request that went direct, but without its chain."""
    trace = closed_loops.trace_of(ask)
    predicted = ask.predicted * closed_loops.SPEED.output_tokens_per_s
    return replace(trace, client=ask.client, predicted_tokens=predicted, predicted_by="mock", shadow=True)


async def truth(args, folder):
    rows, scored = [], defaultdict(list)
    for name in args.only or closed_loops.MIXES:
        mix, changes, said = closed_loops.MIXES[name], defaultdict(list), defaultdict(Counter)
        for seed in range(args.seed, args.seed + args.seeds):
            direct, served = (closed_loops.run(mix, seed, direct=each, hours=args.hours) for each in (True, False))
            verdicts = {"serve": judged(map(closed_loops.trace_of, served)), "direct": judged(map(as_shadow, direct))}
            for who, seconds in measured(direct, served).items():
                changes[who].append(change := seconds[1] / seconds[0] - 1)
                for source, verdict in verdicts.items():
                    result = score(verdict[who], *seconds)
                    said[who, source][f"{verdict[who]} (WRONG)" if result == "WRONG" else verdict[who]] += 1
                    scored[who, source, result].append(change)
        for who, own in changes.items():
            counts = (", ".join(f"{n} {verdict}" for verdict, n in said[who, source].items()) for source in SOURCES)
            rows.append([name, who, f"{min(own):+.0%} to {max(own):+.0%}", *counts])
    header = ["mix", "", "measured change", "from serve's traces", "from direct traces"]
    print_table(Table(f"Verdicts on {args.seeds} runs of {args.hours:g} hours", header, rows, labels=2, remarks=2))
    results, rows = ("right", "nothing", "cannot tell", "WRONG"), []
    for who, source in product(("people", "jobs"), SOURCES):
        unsure = f"{np.median(np.abs(scored[who, source, 'cannot tell'] or [0])):.0%}"
        rows.append([who, source, *(str(len(scored[who, source, each])) for each in results), unsure])
    print_table(Table("In all", ["", "traces", *results, "median change where it cannot tell"], rows, labels=2))
    sys.exit(any(changes for (_, _, result), changes in scored.items() if result == "WRONG"))


async def live(args, folder):
    chosen = [each for each in workloads.ON_THE_MOCK if each.__name__ in (args.only or [each.__name__])]
    start = asyncio.Barrier(2 * len(chosen))

    @asynccontextmanager
    async def recording(file):
        flags = ("--record", file, "--max-overtake", DEFAULT_MAX_OVERTAKE_S / workloads.SPEEDUP)
        async with mock_ollama(workloads.SPEEDUP) as backend, proxy("serve", "--backend", backend, *flags) as url:
            yield url

    async def both_ways(workload):
        name, file = workload.__name__, folder / f"{workload.__name__}.jsonl"
        backends = mock_ollama(workloads.SPEEDUP), recording(file)
        sides = await asyncio.gather(*(workloads.measure(workload, each, False, False, start) for each in backends))
        verdicts = judged(trace for trace in iter_traces(file) if "warming up" not in trace.prompt)
        rows = []
        for who, verdict in verdicts.items():
            if who == "jobs" and verdict == "too_few" and not {"batch", "agent's task"} & sides[0].keys():
                continue
            direct, served = (seconds(side, who) for side in sides)
            change = f"{direct:.1f} to {served:.1f}"
            whole = (
                direct if who == "jobs" else np.mean([reply.latency_s for own in sides[0].values() for reply in own])
            )
            rows.append([name, who, change, verdict, score(verdict, direct, served, whole)])
        return rows

    def seconds(replies, who):
        """People's mean wait, or a job's time. Where there is no job, all that was sent together is taken for one."""
        jobs = [reply.latency_s for part in ("batch", "agent's task") for reply in replies.get(part, ())]
        others = [reply for part, own in replies.items() if not part.startswith(("batch", "agent")) for reply in own]
        if who == "people":
            return np.mean([reply.wait_s for reply in others])
        return np.mean(jobs) if jobs else max(reply.latency_s for reply in others)

    rows = [row for own in await asyncio.gather(*map(both_ways, chosen)) for row in own]
    print_table(Table("Verdicts", ["workload", "", "seconds, direct to serve", "verdict", ""], rows, labels=2))
    sys.exit(any(row[-1] == "WRONG" for row in rows))


async def scale(args, folder):
    rng, file = np.random.default_rng(args.seed), folder / "traces.jsonl"
    tokens = rng.lognormal(5.5, 0.9, args.rows).astype(int) + 1
    predicted = tokens * rng.lognormal(0, 0.7, args.rows)
    arrivals = rng.exponential(tokens.mean() / 30 / 2 / 0.85, args.rows).cumsum()
    held = run_queue(arrivals, tokens / 30, predicted / 30, 2).wait * 1000
    with file.open("w") as lines:
        for n in range(args.rows):
            row = {"format_version": 1, "time": datetime.fromtimestamp(1.78e9 + arrivals[n], UTC).isoformat()}
            row |= {"model": f"llm{n % 3}", "prompt": f"Question {n} " * 20, "output_tokens": int(tokens[n])}
            row |= {"latency_ms": held[n] + tokens[n] / 0.03, "queue_ms": held[n], "held_ms": held[n]}
            row |= {"predicted_tokens": predicted[n], "predicted_by": "general:1", "client": f"key-{n % 500}"}
            row |= {"id": str(n), "served_as": "person"} | ({"follows": str(n - 500)} if n % 2 else {})
            print(json.dumps(row), file=lines)
    rows = []
    for command in ("traces", "waits"):
        _, status, used = os.wait4(subprocess.Popen([*OUTLEN, command, file], stdout=subprocess.DEVNULL).pid, 0)
        assert status == 0
        rows.append([f"outlen {command}", f"{used.ru_utime + used.ru_stime:.1f}", f"{used.ru_maxrss / 1024:,.0f}"])
    print_table(Table(f"{args.rows:,} traces", ["", "CPU, s", "peak, MB"], rows))


async def page(args, folder):
    async def view(session, url):
        while True:
            async with session.get(f"{url}/outlen/") as reply:
                assert b"This covers 2,0" in await reply.read()
            await asyncio.sleep(0.3)  # as often as ten open tabs

    async def ask(session, url, client=0):
        """The milliseconds that a one-token answer takes."""
        body = {"model": LLMS[0], "messages": [{"role": "user", "content": "Hi"}], "options": {"seed": 1}}
        began = time.monotonic()
        async with session.post(f"{url}/api/chat", json=body, headers={"Authorization": f"Bearer {client}"}) as reply:
            reply.raise_for_status()
            await reply.read()
        return (time.monotonic() - began) * 1000

    async with (
        mock_ollama(1000) as backend,
        proxy("serve", "--backend", backend) as url,
        aiohttp.ClientSession() as session,
    ):
        for _ in range(WINDOW // 20):
            await asyncio.gather(*(ask(session, url, client) for client in range(20)))
        rows = []
        for viewed in (False, True):
            viewers = [asyncio.create_task(view(session, url))] if viewed else []
            times, end = [], time.monotonic() + args.seconds / 2
            while time.monotonic() < end:
                await asyncio.sleep(0.02)
                times.append(await ask(session, url))
            assert all(viewer.cancel() for viewer in viewers)
            figures = np.percentile(times, [50, 99, 100])
            rows.append(["ten viewers" if viewed else "nobody", *(f"{value:.1f}" for value in figures)])
    print_table(Table("Milliseconds for a request through serve", ["page open to", "P50", "P99", "longest"], rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("truth", "live", "scale", "page"))
    parser.add_argument("--only", nargs="+", help="these mixes or workloads")
    parser.add_argument("--hours", type=float, default=2, help="of each closed loop")
    parser.add_argument("--seeds", type=int, default=5, help="how many runs of each")
    parser.add_argument("--seconds", type=float, default=25, help="for which the page is timed")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="a new folder to leave the traces in")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        (kept := given.keep or Path(temporary)).mkdir(parents=True, exist_ok=not given.keep)
        asyncio.run({"truth": truth, "live": live, "scale": scale, "page": page}[given.what](given, kept))
