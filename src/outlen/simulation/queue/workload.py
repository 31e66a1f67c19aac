"""What the simulated requests cost, what each policy expects them to cost, and which of them are drawn."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from outlen.common.classes import LABELS
from outlen.errors import OutlenError
from outlen.evaluation.metrics import Floats, Ints, known_classes
from outlen.evaluation.predictions import Predictions, context_tokens, token_caps
from outlen.scheduling.chains import Link
from outlen.scheduling.cost import estimate_tokens, prefix_of_text, shared_tokens
from outlen.scheduling.policy import Priority
from outlen.simulation.queue.queueing import Sharing, links_of, priority_named, role_named, run_queue
from outlen.traces.record import Trace

DEFAULT_RATE = 30.0
"""Tokens a second, when no trace has usable timings and the user states none."""
MIN_SHARED_TIME = 0.1
"""The cache is modelled when reading the shared beginnings would take this share of the time that the answers take."""
_MAX_STAND_IN_CHARS = 2**20


@dataclass(frozen=True)
class TraceCosts:
    """A row for each trace. Times are in seconds."""

    traces: Sequence[Trace]
    service: Floats  # with `sharing`, as it would be in arrival order
    generation: Floats
    sharing: Sharing | None
    links: list[Link]  # only their roles, as no request waits for another
    priorities: list[Priority]
    classes: Ints
    expected: dict[str, Floats]  # by policy, what it expects of each request; with `sharing`, of its output
    measured_rows: int
    measured_tokens_per_second: float | None
    measured_concurrency: int
    tokens_per_second: float  # for the other rows


def find_costs(
    predictions: Predictions, slots: int, tokens_per_second: float | None, ignore_timings: bool, own_times: bool
) -> TraceCosts:
    """Work out each trace's service time on a backend that has `slots` in all, and what each policy expects it to be.

    Timings that were taken with more requests running at once than that are not used, since such requests slow one
    another by an unknown amount. `own_times` is for traces that will arrive when they really did.
    """
    if own_times:
        predictions = _with_trained_rows(predictions)
    traces, tokens = predictions.traces, np.maximum(predictions.actual, 1)
    timings = np.array([0.0 if ignore_timings else _generation_s(trace) for trace in traces])
    concurrency = _concurrency(traces, timings)
    measured = (timings > 0) & (concurrency <= slots)
    measured_rate = float(tokens[measured].sum() / timings[measured].sum()) if measured.any() else None
    rate = tokens_per_second or measured_rate or DEFAULT_RATE
    generation = np.where(measured, timings, tokens / rate)

    roles = [role_named(trace.served_as) for trace in traces]
    if own_times and not any(trace.served_as for trace in traces):
        roles = [link.role for link in links_of(traces)]
    sharing = _find_sharing(traces, np.where(measured, list(map(_prefill_s, traces)), 0), generation, own_times)
    if sharing:  # the queue works out each prefill
        expected = _expected_by_policy(predictions, np.zeros(len(traces)), generation)
        service = _service_with_cache(traces, sharing, generation, own_times)
    else:
        prefill = np.where(measured, [(trace.prefill_ms or 0.0) / 1000 for trace in traces], 0)
        expected = _expected_by_policy(predictions, prefill, generation)
        service = prefill + generation
    return TraceCosts(
        traces=traces,
        service=service,
        generation=generation,
        sharing=sharing,
        links=[Link(role=role) for role in roles],
        priorities=[priority_named(trace.priority) for trace in traces],
        # A cut-off answer held its slot only until the cut, so here it counts at its recorded length.
        classes=known_classes(predictions.actual, None, predictions.thresholds),
        expected=expected,
        measured_rows=int(measured.sum()),
        measured_tokens_per_second=measured_rate,
        measured_concurrency=concurrency,
        tokens_per_second=float(rate),
    )


def _with_trained_rows(predictions: Predictions) -> Predictions:
    """Put back the rows that the model was trained on, as far as they are read here: they were part of the load.

    Their own predictions would flatter the model, so each borrows that of an unseen row with the nearest length.
    """
    trained = predictions.trained_traces
    if not trained:
        return predictions
    lengths = np.array([trace.output_tokens for trace in trained], float)
    by_length = np.argsort(predictions.actual, kind="stable")
    unseen = predictions.actual[by_length]
    nearest = unseen[np.searchsorted((unseen[:-1] + unseen[1:]) / 2, lengths)]
    # Many rows can have that length, as at a token cap, so draw one of them.
    drawn = np.random.default_rng(0).integers(unseen.searchsorted(nearest), unseen.searchsorted(nearest, "right"))
    lenders = np.append(np.arange(len(unseen)), by_length[drawn])
    prompt_bytes = [len(trace.prompt.encode("utf-8", "replace")) for trace in trained]
    return replace(
        predictions,
        traces=[*predictions.traces, *trained],
        actual=np.append(predictions.actual, lengths),
        prompt_bytes=np.append(predictions.prompt_bytes, prompt_bytes),
        key=predictions.key[lenders],
        expected=None if predictions.expected is None else predictions.expected[lenders],
    )


def _expected_by_policy(predictions: Predictions, prefill: Floats, generation: Floats) -> dict[str, Floats]:
    service = prefill + generation
    if predictions.expected is None:
        predicted = _as_seconds(predictions.key, service)
    else:
        # What `serve` knows: the request's cap and context, and each LLM's average speeds.
        llms = np.unique([trace.model or "" for trace in predictions.traces], return_inverse=True)[1]
        context = context_tokens(predictions)
        per_token = np.bincount(llms, generation) / np.bincount(llms, np.maximum(predictions.actual, 1))
        per_context_token = np.bincount(llms, prefill) / np.bincount(llms, context)
        tokens = np.minimum(predictions.expected, token_caps(predictions))
        predicted = tokens * per_token[llms] + context * per_context_token[llms]
    return {
        "fcfs": np.zeros(len(service)),
        "prompt_length": _as_seconds(predictions.prompt_bytes, service),
        "predicted": predicted,
        "oracle": service,
    }


def _concurrency(traces: Sequence[Trace], generation: Floats) -> int:
    """The median number of answers that were being generated at once. Queueing does not count."""
    ends = np.array([(trace.timestamp or np.nan) + (trace.latency_ms or np.nan) / 1000 for trace in traces])
    known = np.isfinite(ends) & (generation > 0)
    if not known.any():
        return 1
    starts, ends = (ends - generation)[known], ends[known]
    # Looking at each answer's middle keeps rounded clocks from making neighbours overlap.
    middles = (starts + ends) / 2
    running = np.searchsorted(np.sort(starts), middles) - np.searchsorted(np.sort(ends), middles)
    return int(np.quantile(running, 0.5, method="higher"))


def _generation_s(trace: Trace) -> float:
    """The measured seconds of output, or 0."""
    if trace.generation_ms:
        return trace.generation_ms / 1000
    if trace.latency_ms and trace.ttft_ms and trace.latency_ms - trace.ttft_ms > 0.1 * (trace.output_tokens or 0):
        return (trace.latency_ms - trace.ttft_ms) / 1000  # any faster, and the reply came in one piece
    return 0.0


def _prefill_s(trace: Trace) -> float:
    """The measured seconds of reading the prompt, or 0."""
    if trace.prefill_ms:
        return trace.prefill_ms / 1000
    return max((trace.ttft_ms or 0) - (trace.queue_ms or 0) - (trace.load_ms or 0), 0) / 1000


def _as_seconds(key: Floats, service: Floats) -> Floats:
    """Give a sort key the unit that ageing needs: the n-th lowest key gets the n-th shortest service time."""
    _, ranks, counts = np.unique(key, return_inverse=True, return_counts=True)
    seconds = np.add.reduceat(np.sort(service), np.cumsum(counts) - counts) / counts
    return np.asarray(seconds[ranks] + ranks * 1e-9)  # equal service times must not tie different keys


def _find_sharing(traces: Sequence[Trace], prefill: Floats, generation: Floats, own_times: bool) -> Sharing | None:
    """The beginnings that prompts share, or None if caching them would not matter.

    A conversation's turns share a beginning only at their `own_times`. Drawn at random they would never meet, so they
    then keep the prefill that was measured.
    """
    if not prefill.any():
        return None
    follows_up = np.array([(trace.turn or 1) > 1 or bool(trace.tool_steps) for trace in traces])
    conversations = {trace.group for trace in compress(traces, follows_up)} - {None} if own_times else set()
    unshared = follows_up & np.array([trace.group not in conversations for trace in traces])
    sizes = [trace.context_chars or len(trace.prompt) + len(trace.system or "") for trace in traces]
    whole = []
    for row, trace in enumerate(traces):
        if trace.group in conversations:
            text = _stand_in(trace, sizes[row])
        elif unshared[row]:
            text = ""
        else:
            text = (trace.system or "") + "".join(trace.tool_names or ()) + trace.prompt
        whole.append(prefix_of_text(text))
    counts = Counter(block for prefix in whole for block in prefix)
    prefixes = [tuple(block for block in prefix if counts[block] > 1) for prefix in whole]
    context = np.array([estimate_tokens(size) for size in sizes])
    shared = np.array([shared_tokens(prefix, prefix) for prefix in prefixes])

    # The first to bring a beginning cannot have found it cached, so those show the true speed.
    seen: set[int] = set()
    speeds = []
    for row in sorted(np.flatnonzero(prefill > 0).tolist(), key=lambda row: traces[row].timestamp or 0.0):
        prefix = prefixes[row]
        if shared[row] > context[row] / 2 and prefix[len(prefix) * 3 // 4] not in seen:
            speeds.append(context[row] / prefill[row])
        seen.update(prefix)
    if not speeds:
        return None
    speed = float(np.median(speeds))
    if shared.sum() / speed < MIN_SHARED_TIME * generation.sum():
        return None
    return Sharing(prefixes, np.where(unshared, prefill * speed, context), speed)


def _stand_in(trace: Trace, size: int) -> str:
    """Filler for a conversation's text. Traces hold no earlier turns, but each turn begins with all of the last."""
    size, filler = min(size, _MAX_STAND_IN_CHARS), f"{trace.group} "
    return ((trace.system or "") + filler * (size // len(filler) + 1))[:size]


def _service_with_cache(traces: Sequence[Trace], sharing: Sharing, generation: Floats, own_times: bool) -> Floats:
    """Each trace's service time when they run one after another on one slot."""
    count = len(traces)
    if own_times:
        rows = np.argsort([trace.timestamp or 0.0 for trace in traces], kind="stable")
    else:
        rows = np.random.default_rng(0).permutation(count)
    arrivals = np.arange(count, dtype=np.float64) * 1e6  # so far apart that none waits
    output, service = generation[rows], np.empty(count)
    service[rows] = run_queue(arrivals, output, output, sharing=sharing.of(rows)).service
    return service


def class_shares(costs: TraceCosts, mix: tuple[float, float, float]) -> Floats:
    """`mix` as shares, checked against the classes that the traces have."""
    for index, label in enumerate(LABELS):
        if mix[index] and not (costs.classes == index).any():
            raise OutlenError(f"--mix asks for {label} requests, but the traces have none. Give {label} a share of 0.")
    return np.array([share / sum(mix) for share in mix])


def mean_service(costs: TraceCosts, shares: Floats | None) -> float:
    """The mean service time, of all rows or of classes drawn in these `shares`."""
    if shares is None:
        return float(costs.service.mean())
    return float(sum(share * costs.service[costs.classes == c].mean() for c, share in enumerate(shares) if share))


def draw_requests(costs: TraceCosts, count: int, shares: Floats | None, rng: np.random.Generator) -> Ints:
    """Row numbers in random order. With `shares`, the classes come in exactly that mix.

    Every row is used as evenly as `count` allows, so that a rare giant answer doesn't give each seed its own load.
    """
    if shares is None:
        return rng.permutation(np.resize(rng.permutation(len(costs.service)), count))
    counts = np.diff(np.round(np.cumsum(shares) * count).astype(int), prepend=0)
    picks = [
        np.resize(rng.permutation(np.flatnonzero(costs.classes == c)), size) for c, size in enumerate(counts) if size
    ]
    return rng.permutation(np.concatenate(picks))
