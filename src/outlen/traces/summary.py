"""What a set of traces holds, and whether it is enough to train on."""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

from outlen.common.classes import LABELS, RARE_CLASS, THRESHOLDS, class_of
from outlen.request.llm_names import llm_key
from outlen.traces.grouping import Census
from outlen.traces.record import Trace
from outlen.traces.report import plural

_EDGES = tuple(sorted({0, 25, 50, 100, 400, 1600, 3200, *THRESHOLDS}))


def summarize(traces: Iterable[Trace]) -> dict[str, Any]:
    """A JSON-safe summary, in one pass. Lengths, classes and prompts are those of the usable traces."""
    lengths: Counter[int] = Counter()
    tally: Counter[str] = Counter()
    labels: dict[str, Counter[str]] = {"model": Counter(), "domain": Counter(), "kind": Counter()}
    census = Census()
    earliest, latest = float("inf"), float("-inf")
    for trace in traces:
        tally["traces"] += 1
        tally["failed"] += trace.status == "error"
        tally["cancelled"] += trace.status == "cancelled"
        if (arrival := trace.timestamp) is not None and 0 <= arrival < 2**35:
            earliest, latest = min(earliest, arrival), max(latest, arrival)
        if not trace.usable or trace.output_tokens is None:
            continue
        lengths[trace.output_tokens] += 1
        census.add(trace)
        tally["truncated"] += trace.censored and trace.status == "ok"
        tally["estimated"] += trace.count_source == "estimate"
        tally["hidden"] += trace.censored and trace.status == "ok" and trace.output_tokens < THRESHOLDS[1]
        for name, counts in labels.items():
            if value := getattr(trace, name):
                counts[value] += 1

    usable, total, sufficiency = lengths.total(), tally["traces"], census.sufficiency()
    classes, bins = [0] * len(LABELS), [0] * len(_EDGES)
    for length, count in lengths.items():
        classes[class_of(length)] += count
        bins[bisect.bisect(_EDGES, length) - 1] += count
    return {
        "traces": total,
        "usable": usable,
        "distinct_prompts": sufficiency.requests,
        "families": sufficiency.families,
        **{name: tally[name] for name in ("failed", "cancelled", "truncated", "estimated")},
        **{f"{name}_share": tally[name] / max(1, total) for name in ("failed", "cancelled", "truncated")},
        "thresholds": list(THRESHOLDS),
        "classes": dict(zip(LABELS, classes, strict=True)),
        "class_shares": {label: count / max(1, usable) for label, count in zip(LABELS, classes, strict=True)},
        "tokens": _spread(lengths) if usable else None,
        "histogram": [
            {"from": low, "below": high, "count": count}
            for low, high, count in itertools.zip_longest(_EDGES, _EDGES[1:], bins)
        ],
        **{f"{name}s": dict(counts.most_common(100)) for name, counts in labels.items()},
        "dates": [_day(earliest), _day(latest)] if earliest <= latest else None,
        "can_train": not sufficiency.refusal,
        "enough": sufficiency.enough,
        "verdict": sufficiency.verdict,
        "warnings": _warnings(tally, classes, labels["model"]) if usable else [],
    }


def _day(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp, UTC).date().isoformat()


def _spread(lengths: Counter[int]) -> dict[str, float]:
    ordered = sorted(lengths)
    ranks = list(itertools.accumulate(lengths[length] for length in ordered))
    return {
        "mean": sum(length * count for length, count in lengths.items()) / ranks[-1],
        "median": ordered[bisect.bisect_left(ranks, 0.5 * ranks[-1])],
        "p90": ordered[bisect.bisect_left(ranks, 0.9 * ranks[-1])],
        "max": ordered[-1],
    }


def _warnings(tally: Counter[str], classes: list[int], models: Counter[str]) -> list[str]:
    warnings = [
        f"{f'Only {count}' if count else 'None'} of the answers {'are' if count > 1 else 'is'} {label}. "
        f"A model needs about {RARE_CLASS} to learn that class."
        for label, count in zip(LABELS, classes, strict=True)
        if count < RARE_CLASS
    ]
    if tally["hidden"] > 0.02 * sum(classes):
        warnings.append(
            f"A token cap cut off {plural(tally['hidden'], 'answer')} below {THRESHOLDS[1]} tokens, which hides the "
            "long class. Collect with a higher --max-tokens."
        )
    if tally["failed"] > 0.1 * tally["traces"]:
        warnings.append(f"{plural(tally['failed'], 'request')} failed. The `error` field of each says why.")
    if (llms := len(set(map(llm_key, models)))) > 1:
        warnings.append(f"The answers come from {llms} LLMs. To look at one, add --where model=NAME.")
    return warnings
