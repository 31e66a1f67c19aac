"""The figures of docs/simulating.md: shorter waits on the chat suite, the simulator's speed, and KV-cache admission.

outlen train DATA/suites/chat/train.jsonl.gz --base none --out chat-model
python benchmarks/waits.py DATA chat-model
"""

import argparse
import sys
import time
from pathlib import Path

from outlen.cli.evaluate import print_blocks
from outlen.errors import OutlenError
from outlen.evaluation.predictions import open_model, predict_traces
from outlen.reporting import tables
from outlen.scheduling.policy import DEFAULT_AGEING
from outlen.simulation.arrivals import read_arrivals
from outlen.simulation.kv_rules import simulate_kv
from outlen.simulation.simulate import Scenario, simulate
from outlen.traces.read import read_traces


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder that holds suites/ and arrivals/")
    parser.add_argument("model", help="a version's folder, a name or a bare ONNX file")
    parser.add_argument("--variant")
    parser.add_argument("--seeds", type=int, default=40, help="for Poisson arrivals (default: 40)")
    args = parser.parse_args()
    scored = predict_traces(
        open_model(args.model, args.variant), list(read_traces(args.data / "suites/chat/test.jsonl.gz"))
    )

    steady = simulate(scored, Scenario(load=0.8, seeds=args.seeds))
    burst = simulate(scored, Scenario(burst=100, mix=(1, 0, 1), seeds=1000, ageing=DEFAULT_AGEING))
    share, short = (result["policies"]["predicted"]["gains"] for result in (steady, burst))
    rows = [
        ["Share of the oracle's saving at load 0.8, ageing off", tables.ranged(share, "share_of_oracle", ".1%"), "60%"],
        ["Short P50 in a burst of 50 short and 50 long", tables.ranged(short, "short_p50_change", ".1%"), "-85%"],
    ]
    for row, met in zip(
        rows, ((share["share_of_oracle"] or 0) >= 0.6, short["short_p50_change"] <= -0.85), strict=True
    ):
        row.append("met" if met else "MISSED")
    blocks = [[f"{scored.about['model']} ({scored.about['variant']}), {scored.about['rows']} rows", *scored.notes]]
    blocks += [
        tables.Table("Targets", ["", "measured", "target", ""], rows),
        [tables.queue_setup(steady), *tables.queue_basis(steady)],
    ]
    blocks += tables.queue_tables(steady)

    for file in sorted((args.data / "arrivals").glob("*.csv")):
        recorded = simulate(scored, Scenario(times=read_arrivals(file), load=0.8), sweep_ageing=False)
        blocks += [[f"{file.name}: {tables.queue_setup(recorded)}"], tables.policy_table(recorded)]

    start, cpu = time.perf_counter(), time.process_time()
    simulate(scored, Scenario(requests=100_000, seeds=1))
    seconds = f"{time.perf_counter() - start:.1f} s ({time.process_time() - cpu:.1f} s of CPU)"
    blocks.append([f"100,000 requests under four policies and six ageing settings: {seconds}"])

    kv = simulate_kv(scored, 65_536, max_tokens=4096)
    print_blocks(*blocks, ["--kv-tokens 65536 --max-tokens 4096"], *tables.kv_tables(kv), tables.kv_advice(kv))


if __name__ == "__main__":
    try:
        main()
    except OutlenError as error:
        sys.exit(f"Error: {error}")
