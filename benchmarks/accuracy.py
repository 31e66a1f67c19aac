"""Accuracy on the public test sets, beside the targets: python benchmarks/accuracy.py DATA

DATA holds suites/NAME/{train,test}.jsonl.gz and unseen/*.jsonl.gz; docs/accuracy.md says what they are. Models get
the prompt alone, never the LLM's name, and tau is SciPy's plain tau-b of the recorded lengths.
"""

import argparse
import os
import random
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from msgspec.structs import replace
from scipy.stats import kendalltau

import outlen
from outlen.common.home import bundled
from outlen.evaluation.metrics import known_classes, pair_accuracy
from outlen.traces.read import read_traces
from outlen.traces.record import Trace
from outlen.traces.store import TraceWriter

# For each suite: the floor for lexical19, then the floor and the aim for text.
SUITES = {"chat": (0.34, 0.50, 0.58), "code": (0.32, 0.42, 0.50), "wildchat": (0.14, 0.31, 0.40)}
UNSEEN = {"oasst1": (0.24, 0.33), "alpaca_eval": (0.17, 0.30)}
TEMPLATES = {
    "bare": "{question}",
    "in <user_query> tags": "Use this.\n<context>\n{text}\n</context>\n\n<user_query>\n{question}\n</user_query>",
    "after 'Question:'": "Read the excerpt, then help the user.\n\n{text}\n\nQuestion: {question}\nYour answer:",
    "last, with no marker": "This page came up in a search.\n\n{text}\n\n{question}",
    "before the text": "{question}\n\nBackground:\n{text}",
}
ROW = "{:<44}{:<11}{:>6}{:>7}{:>7}{:>7}{:>7}{:>6}  {}"


def report(
    title: str,
    model: outlen.Model,
    traces: list[Trace],
    floor: float | None = None,
    aim: float | None = None,
    within_sources: bool = False,
) -> bool:
    """Print one row, and return whether it reaches its floor."""
    new = [t for t, seen in zip(traces, model.trained_on(t.prompt for t in traces), strict=True) if not seen]
    said = [model.predict(trace.prompt) for trace in new]
    actual = np.array([trace.output_tokens for trace in new])
    expected, p90 = np.array([(p.expected_tokens, p.p90_tokens) for p in said]).T
    sources = np.array([trace.source if within_sources else "" for trace in new])
    tau = np.mean([kendalltau(expected[sources == name], actual[sources == name])[0] for name in set(sources)])
    others = [f"{pair_accuracy(expected, known_classes(actual)):.3f}", f"{np.mean(actual <= p90):.3f}"]
    met = floor is None or tau >= floor
    remarks = [
        "BELOW THE FLOOR" * (not met),
        "under the aim" * bool(aim and tau < aim),
        f"{len(traces) - len(new)} rows left out as trained on" * (len(new) < len(traces)),
    ]
    figures = [f"{tau:.3f}", *(["", ""] if within_sources else others), floor or "", aim or ""]
    print(ROW.format(title, model.variant, len(new), *figures, "; ".join(filter(None, remarks))), flush=True)
    return bool(met)


def retrieval(model: outlen.Model, traces: list[Trace], filler: list[Trace]) -> None:
    """Short questions, bare and then beside 2,500 characters cut from other prompts."""
    rng, texts = random.Random(0), [trace.prompt[400:2900] for trace in filler if len(trace.prompt) > 3000]
    short = [trace for trace in traces if len(trace.prompt) < 300]
    for title, template in TEMPLATES.items():
        wrapped = [replace(t, prompt=template.format(question=t.prompt, text=rng.choice(texts))) for t in short]
        report(f"short oasst1, {title}", model, wrapped)


def main(data: Path, home: Path) -> int:
    print(ROW.format("test set", "variant", "rows", "tau", "pairs", "p90", "floor", "aim", ""))
    met, times = [], {}
    tests = {name: list(read_traces([data / "suites" / name / "test.jsonl.gz"])) for name in SUITES}
    for name, (lexical_floor, floor, aim) in SUITES.items():
        start = time.perf_counter()
        run = outlen.train(data / "suites" / name / "train.jsonl.gz", base=None)
        times[f"{name} ({run.manifest.data.rows:,} traces)"] = time.perf_counter() - start
        met.append(report(name, outlen.load(run, "lexical19"), tests[name], lexical_floor))
        met.append(report(name, text := outlen.load(run, "text"), tests[name], floor, aim))
        if name == "chat":
            met.append(report("chat, mean within its sources", text, tests[name], 0.29, 0.40, within_sources=True))

    general = outlen.load("general", "text", bundled("zoo"))
    unseen = {name: list(read_traces([data / "unseen" / f"{name}.jsonl.gz"])) for name in UNSEEN}
    for name, targets in UNSEEN.items():
        met.append(report(f"{name}, by general", general, unseen[name], *targets))
        report(f"{name}, by general", outlen.load("general", "lexical19", bundled("zoo")), unseen[name])
    for name in SUITES:
        report(f"{name}, by general", general, tests[name])
    report("code, by code", outlen.load("code", "text", bundled("zoo")), tests["code"])

    retrieval(general, unseen["oasst1"], tests["chat"])

    first, rest = unseen["alpaca_eval"][:200], unseen["alpaca_eval"][200:]
    with TraceWriter(home / "first.jsonl") as writer:
        for trace in first:
            writer.write(trace)
    report("alpaca_eval after row 200, by general", general, rest)
    run = outlen.train(home / "first.jsonl", domain="small")
    title = f"  trained on the first 200 ({run.manifest.training['method']})"
    met.append(report(title, outlen.load(run), rest, 0.26))
    print("\nSeconds to train: " + ", ".join(f"{name} {seconds:.0f}" for name, seconds in times.items()))
    return int(not all(met))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["OUTLEN_HOME"] = folder
        sys.exit(main(parser.parse_args().data, Path(folder)))
