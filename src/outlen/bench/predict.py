"""Time a prediction from Python, beside the paper recipe's 900 trees in the same run."""

import gc
import json
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from onnxmltools import convert_xgboost
from onnxmltools.convert.common.data_types import FloatTensorType

from outlen.bench.timing import Case, built_in, sized_prompts, take_turns, timed
from outlen.common.classes import class_of
from outlen.common.home import bundled
from outlen.importing.read import iter_traces
from outlen.model import lexical
from outlen.model.adapting.learner import Learner
from outlen.model.adapting.ridge import MAX_EXAMPLES
from outlen.model.engines.runtimes import OnnxEngine, native_engine, onnx_session
from outlen.model.model import Model
from outlen.training.held_out import paper_recipe
from outlen.zoo.resolve import Found

KIB, MB = 1024, 1_000_000
TREES = "paper recipe, trees alone"
_MORE_THAN_CACHES = 128 << 20


@dataclass(frozen=True)
class CaseTiming:
    name: str
    bytes: int
    p50_us: float
    p99_us: float
    share_of_trees: float  # of their median; with cold caches, of their cold median


@dataclass(frozen=True)
class PredictTimings:
    model: str
    variant: str
    engine: str
    features: str
    rows: list[CaseTiming]
    predictions_per_s: float  # by `predict_many`, at 1 KiB


def _paper_trees() -> Callable[[Any], object]:
    """The recipe, fitted on the bundled prompts. It is given ready features, so only its trees are timed."""
    traces = list(iter_traces([bundled("datasets") / "everyday" / "prompts.jsonl"]))
    classes = np.array([class_of(trace.output_tokens or 0) for trace in traces])
    booster = paper_recipe(lexical.matrix(trace.prompt for trace in traces), classes)
    graph = convert_xgboost(booster, initial_types=[("float_input", FloatTensorType([None, 19]))], target_opset=15)
    session = onnx_session(graph.SerializeToString(), "The paper recipe", fixed_shapes=True)
    outputs = [output.name for output in session.get_outputs()]
    return lambda feed: session.run(outputs, feed)


def agent_body(prompts: Sequence[str], seed: int) -> str:
    """JSON with 20 messages: a system prompt, a task, and nine calls of eight tools with their results."""
    rng = random.Random(seed)
    names = ("read_file", "write_file", "edit_file", "list_folder", "run_command", "search", "fetch_page", "finish")
    schema = {"type": "object", "properties": {"path": {"type": "string"}, "lines": {"type": "array"}}}
    tools = [{"name": name, "description": rng.choice(prompts)[:150], "parameters": schema} for name in names]
    messages: list[dict[str, Any]] = [{"role": role, "content": rng.choice(prompts)} for role in ("system", "user")]
    for step in range(9):
        arguments = json.dumps({"path": f"src/part_{rng.randrange(999)}.py", "lines": [1, rng.randrange(999)]})
        call = {"id": str(step), "type": "function", "function": {"name": rng.choice(names), "arguments": arguments}}
        messages.append({"role": "assistant", "content": rng.choice(prompts)[:60], "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": str(step), "content": rng.choice(prompts)})
    offered = [{"type": "function", "function": tool} for tool in tools]
    return json.dumps({"model": "qwen3:8b", "messages": messages, "tools": offered, "max_tokens": 4096, "stream": True})


def run(found: Found, pieces: Sequence[str] | None, seconds: float) -> PredictTimings:
    """Time a version for about `seconds`, on prompts joined from `pieces`, or else from built-in English text."""
    pieces = pieces or built_in()["english"]
    prompts = {size: [data.decode() for data in sized_prompts(pieces, size)] for size in (100, KIB, 16 * KIB, MB)}
    typical = prompts[KIB]
    feeds = [{"float_input": lexical.matrix([prompt])} for prompt in typical]
    model, trees = Model(found), _paper_trees()
    name, predict = model.variant, timed(model.predict)
    other_variants = [other for other in found.manifest.variants if other != name]
    cases = [
        Case(TREES, KIB, timed(trees), feeds),
        *(Case(name, size, predict, prompts[size]) for size in prompts),
        *_body_cases(model, typical),
        *_engine_cases(model, typical),
        *_learner_cases(model, typical),
        *(Case(other, KIB, timed(Model(found, other).predict), typical) for other in other_variants),
    ]
    cold = _cold_cases([(TREES, trees, feeds), (name, model.predict, typical)])
    batch = Case(f"{name}, predict_many", KIB, timed(model.predict_many), [typical])
    gc.collect()
    take_turns([*cases, *cold, batch], seconds)
    rows, rate = _timings(cases) + _timings(cold), len(typical) * 1e6 / batch.microseconds(50)
    return PredictTimings(found.ref, name, model.engine, lexical.IMPLEMENTATION, rows, rate)


def _body_cases(model: Model, prompts: Sequence[str]) -> list[Case]:
    """An agent's 20 messages: decoded already, and from their bytes in each way. The large body has long results."""
    bodies = [agent_body(prompts, seed).encode() for seed in range(50)]
    large = agent_body([data.decode() for data in sized_prompts(prompts, MB // 11)], 0).encode()
    size = len(bodies[0])
    return [
        # Decoded just before, as in a server, and outside the time taken.
        Case(f"{model.variant}, an agent's 20 messages", size, timed(model.predict, json.loads), bodies),
        Case("the same, with json.loads", size, timed(lambda body: model.predict(json.loads(body))), bodies),
        Case("the same, by predict_json", size, timed(model.predict_json), bodies),
        Case("the same, only decoded by msgspec", size, timed(msgspec.json.decode), bodies),
        Case("a large one, by predict_json", len(large), timed(model.predict_json), [large]),
    ]


def _engine_cases(model: Model, prompts: Sequence[str]) -> list[Case]:
    """A case for each engine, or none where there is no C engine."""
    manifest, spec = model.manifest, model.manifest.variants[model.variant]
    native = native_engine(model.read(spec.weights), spec.weights) if spec.weights else None
    if native is None:
        return []
    portable = OnnxEngine(model.read(spec.file), spec, manifest.thresholds, spec.file)
    return [
        Case(f"{model.variant}, the C call alone", KIB, native.nanoseconds, prompts),
        Case(f"{model.variant}, on ONNX Runtime", KIB, timed(portable.predict), prompts),
    ]


def _learner_cases(model: Model, prompts: Sequence[str]) -> list[Case]:
    """A learner's two calls, alone and together, once it is full and has to forget an answer for each new one."""
    learner, rng = Learner(model), random.Random(0)
    answers = [(prompt, rng.randrange(20, 900)) for prompt in rng.choices(prompts, k=MAX_EXAMPLES)]
    for answer in answers:
        learner.learn(*answer)

    def both(answer: tuple[str, int]) -> None:
        learner.predict(answer[0])
        learner.learn(*answer)

    return [
        Case("Learner.predict", KIB, timed(learner.predict), prompts),
        Case("Learner.learn", KIB, timed(lambda answer: learner.learn(*answer)), answers),
        Case("Learner.predict and learn", KIB, timed(both), answers),
    ]


def _timings(cases: Sequence[Case]) -> list[CaseTiming]:
    """The cases' times, each beside those of the first."""
    trees_us = cases[0].microseconds(50)
    return [
        CaseTiming(case.name, case.size, case.microseconds(50), case.microseconds(99), case.microseconds(50) / trees_us)
        for case in cases
    ]


def _cold_cases(calls: Sequence[tuple[str, Callable[[Any], object], Sequence[Any]]]) -> list[Case]:
    """Cases in which each call starts with nothing of its own in the processor's caches."""
    filler = np.ones(_MORE_THAN_CACHES, np.uint8)

    def after_emptying_caches(argument: Any) -> Any:
        filler.max()
        return argument

    return [Case(f"{name}, cold caches", KIB, timed(call, after_emptying_caches), each) for name, call, each in calls]
