"""Time a prediction from a Python string, beside the paper recipe's 900 trees in the same run."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import perf_counter_ns
from typing import Any

import numpy as np
from onnxmltools import convert_xgboost
from onnxmltools.convert.common.data_types import FloatTensorType

from outlen import features
from outlen.bench.features import sized_prompts
from outlen.bench.features_texts import built_in
from outlen.common.classes import THRESHOLDS
from outlen.common.home import bundled
from outlen.inference.model import Model, onnx_session
from outlen.traces.read import read_traces
from outlen.training.heads import classes_of
from outlen.training.held_out import paper_recipe
from outlen.zoo.resolve import Found

KIB, MB = 1024, 1_000_000
TREES = "paper recipe, trees alone"
_TURNS = 25


@dataclass
class _Case:
    name: str
    size: int
    call: Callable[[Any], object]
    arguments: Sequence[Any]
    times: list[int] = field(default_factory=list)

    def take_turn(self, seconds: float) -> None:
        deadline = perf_counter_ns() + seconds * 1e9
        self.call(self.arguments[0])
        while True:
            argument = self.arguments[len(self.times) % len(self.arguments)]
            start = perf_counter_ns()
            self.call(argument)
            end = perf_counter_ns()
            self.times.append(end - start)
            if end >= deadline:
                return


def _paper_trees() -> Callable[[Any], object]:
    """The recipe, fitted on the bundled prompts. It is given ready features, so only its trees are timed."""
    traces = list(read_traces([bundled("datasets") / "everyday" / "prompts.jsonl"]))
    classes = classes_of(np.array([trace.output_tokens for trace in traces], float), THRESHOLDS)
    booster = paper_recipe(features.matrix(trace.prompt for trace in traces), classes)
    graph = convert_xgboost(booster, initial_types=[("float_input", FloatTensorType([None, 19]))], target_opset=15)
    session = onnx_session(graph.SerializeToString(), "The paper recipe", fixed_shapes=True)
    outputs = [output.name for output in session.get_outputs()]
    return lambda feed: session.run(outputs, feed)


def run(found: Found, pieces: Sequence[str] | None, seconds: float) -> dict[str, Any]:
    pieces = pieces or next(iter(built_in().values()))
    prompts = {size: [data.decode() for data in sized_prompts(pieces, size)] for size in (100, KIB, MB)}
    feeds = [{"float_input": features.matrix([prompt])} for prompt in prompts[KIB]]
    lexical, text = Model(found, "lexical19"), Model(found, "text")
    cases = [
        _Case(TREES, KIB, _paper_trees(), feeds),
        *(_Case("lexical19", size, lexical.predict, prompts[size]) for size in (100, KIB)),
        *(_Case("text", size, text.predict, prompts[size]) for size in prompts),
    ]
    gc.collect()
    # Short turns, so that a change in the machine's speed hits every case alike.
    for _ in range(_TURNS):
        for case in cases:
            case.take_turn(seconds / _TURNS / len(cases))

    p50, p99 = ({(c.name, c.size): float(np.percentile(c.times, q)) / 1000 for c in cases} for q in (50, 99))
    trees = p50[TREES, KIB]
    checks = [
        ("lexical19 at 1 KiB takes at most half the trees' time", p50["lexical19", KIB] / trees, 0.5),
        ("text at 1 KiB has a median under 100 us", p50["text", KIB], 100),
        ("text at 1 MB takes at most 1.5 times as long as at 1 KiB", p50["text", MB] / p50["text", KIB], 1.5),
        ("aim: text at 1 KiB has a p99 under 100 us", p99["text", KIB], 100),
        ("aim: text at 1 KiB takes less than the trees' time", p50["text", KIB] / trees, 1),
    ]
    return {
        "model": found.ref,
        "features": features.IMPLEMENTATION,
        "rows": [
            {"name": name, "bytes": size, "p50_us": us, "p99_us": p99[name, size], "share_of_trees": us / trees}
            for (name, size), us in p50.items()
        ],
        "checks": [{"target": target, "measured": value, "met": value <= most} for target, value, most in checks],
    }
