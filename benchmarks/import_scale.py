"""Does `outlen import` stream? Imports N/10 generated rows; then N, N again, and again once the log is a tenth longer.

    python benchmarks/import_scale.py [--rows 1000000] [--formats jsonl csv json parquet] [--against OLD/src]

Exits with 1 if a run takes 500 MB or more, or ten times the rows take over thirteen times the CPU time. Needs Unix.
`--against` makes the last three with another checkout too, at the same time on the same core, and prints the ratios.
"""

import argparse
import csv
import itertools
import json
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

WORDS = "how long should I simmer the stock before adding leeks, crème fraîche and a bay leaf for six guests".split()  # noqa: SIM905


def rows(count):
    chance = random.Random(0)
    for number in range(count):
        prompt = f"{number}: " + " ".join(chance.choices(WORDS, k=chance.randint(5, 80)))
        yield {"prompt": prompt, "completion_tokens": chance.randint(1, 2000), "model": "cook-8b"}


def generate(path, count):
    stream = rows(count)
    if path.suffix == ".parquet":
        import pyarrow.parquet

        with pyarrow.parquet.ParquetWriter(path, pyarrow.Table.from_pylist(list(rows(1))).schema) as writer:
            while group := list(itertools.islice(stream, 2**20)):  # pyarrow's default, and so the usual, row group
                writer.write_table(pyarrow.Table.from_pylist(group))
        return
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, next(rows(1)))
            writer.writeheader()
            writer.writerows(stream)
        elif path.suffix == ".json":  # one line, as json.dump writes it
            file.writelines(("," if number else "[") + json.dumps(row) for number, row in enumerate(stream))
            file.write("]")
        else:
            file.writelines(json.dumps(row) + "\n" for row in stream)


def run_import(source, target, expected, code=None):
    """CPU seconds and peak megabytes of the real command."""
    command = [sys.executable, "-m", "outlen", "import", source, "--out", target, "--json"]
    environment = os.environ | ({"PYTHONPATH": code} if code else {})
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=environment) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status or json.loads(output)["added"] != expected:
        sys.exit(f"Importing {source.name} should have added {expected} traces: {output!r}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--formats", nargs="+", default=["jsonl"], choices=["jsonl", "csv", "json", "parquet"])
    parser.add_argument("--against", metavar="FOLDER", help="the src folder of another checkout")
    arguments = parser.parse_args()
    if arguments.against and hasattr(os, "sched_setaffinity"):  # so that a busy machine slows both alike
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    holds, count = True, arguments.rows
    for kind in arguments.formats:
        with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
            logs = {size: Path(folder, f"{size}.{kind}") for size in (count // 10, count, count + count // 10)}
            for size, path in logs.items():
                # In a process of its own, since a child's peak memory starts from its parent's.
                generator = multiprocessing.Process(target=generate, args=(path, size))
                generator.start()
                generator.join()
            small, whole, longer = logs.values()
            print(f"{kind}, {whole.stat().st_size / 1e6:.0f} MB")
            tenth_s, _ = run_import(small, Path(folder, "small.jsonl"), count // 10)
            taken = []
            for name, added in {f"{count:,} rows": count, "the same again": 0, "a tenth longer": count // 10}.items():
                if name == "a tenth longer":
                    longer.replace(whole)
                if arguments.against:
                    other = pool.submit(run_import, whole, Path(folder, "other.jsonl"), added, arguments.against)
                seconds, megabytes = run_import(whole, Path(folder, "this.jsonl"), added)
                ratio = f", {seconds / other.result()[0]:.2f} times the other's CPU" if arguments.against else ""
                print(f"  {name:>16}: {seconds:5.1f} s of CPU, {megabytes:4.0f} MB{ratio}", flush=True)
                taken.append(seconds)
                holds &= megabytes < 500
        print(f"  ten times the rows: {taken[0] / tenth_s:.1f} times the CPU time", flush=True)
        holds &= taken[0] / tenth_s <= 13
    return 0 if holds else 1


if __name__ == "__main__":
    sys.exit(main())
