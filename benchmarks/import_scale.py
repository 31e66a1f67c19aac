"""Does `outlen import` stream? Imports N/10 and N generated rows, and N again, and compares CPU time and memory.

    python benchmarks/import_scale.py [--rows 1000000] [--formats jsonl csv json parquet] [--against OLD/src]

Exits with 1 if a run takes 500 MB or more, or ten times the rows take over thirteen times the CPU time. Needs Unix.
`--against` also imports the N rows with another checkout, at the same time on the same core, and prints the ratio.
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
    holds = True
    for kind in arguments.formats:
        with tempfile.TemporaryDirectory() as folder:
            results = []
            for count in (arguments.rows // 10, arguments.rows):
                source, target = Path(folder, f"{count}.{kind}"), Path(folder, f"{count}.out.jsonl")
                # In a process of its own, since a child's peak memory starts from its parent's.
                generator = multiprocessing.Process(target=generate, args=(source, count))
                generator.start()
                generator.join()
                with ThreadPoolExecutor() as pool:
                    if arguments.against and count == arguments.rows:
                        other = pool.submit(run_import, source, Path(folder, "other.jsonl"), count, arguments.against)
                    results.append(run_import(source, target, count))
            if kind == arguments.formats[0] and not arguments.against:
                results.append(run_import(source, target, 0))
            print(f"{kind}, {source.stat().st_size / 1e6:.0f} MB")
        names = (f"{arguments.rows // 10:,} rows", f"{arguments.rows:,} rows", "the same again")
        for name, (seconds, megabytes) in zip(names, results, strict=False):
            print(f"  {name:>16}: {seconds:5.1f} s of CPU, {megabytes:4.0f} MB")
        if arguments.against:
            seconds, megabytes = other.result()
            print(f"  {'the other':>16}: {seconds:5.1f} s of CPU, {megabytes:4.0f} MB")
            print(f"  this over the other: {results[1][0] / seconds:.2f}")
        ratio = results[1][0] / results[0][0]
        print(f"  ten times the rows: {ratio:.1f} times the CPU time", flush=True)
        holds &= ratio <= 13 and all(megabytes < 500 for _, megabytes in results)
    return 0 if holds else 1


if __name__ == "__main__":
    sys.exit(main())
