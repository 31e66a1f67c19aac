"""Traces for the toy model, whose expected_tokens is ten times the prompt's bytes."""

import json
import random

import numpy as np

from outlen.traces.record import Trace, prompt_key, to_dict
from outlen.zoo.manifest import HASHES
from outlen.zoo.version import read_manifest, write_version


def toy_traces(count=300, noise=0.3, factor=1.0, seed=0, **fields):
    """Answers are about `factor` times the toy's prediction. A field may be a function of the row's number."""
    rng = random.Random(seed)
    traces = []
    for number in range(count):
        prompt = f"q{number}".ljust(rng.choice([5, 8, 12, 16, 30, 45, 60, 100, 130]) + number % 3, "z")
        tokens = max(1, round(10 * len(prompt) * factor * rng.lognormvariate(0, noise)))
        own = {name: value(number) if callable(value) else value for name, value in fields.items()}
        traces.append(Trace(**{"prompt": prompt, "output_tokens": tokens} | own))
    return traces


def write_traces(path, traces):
    path.write_text("".join(json.dumps(to_dict(trace)) + "\n" for trace in traces))
    return path


def mark_trained(folder, traces):
    (folder / HASHES).write_bytes(np.array(sorted(prompt_key(t.prompt) >> 32 for t in traces), "<u4").tobytes())
    write_version(folder, read_manifest(folder))
