"""What a set of traces holds, and whether it is enough to train on."""

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from outlen.common.classes import LABELS, RARE_CLASS, THRESHOLDS
from outlen.common.display import plural
from outlen.protocols.requests.llm_names import llm_key
from outlen.traces.grouping import Census
from outlen.traces.record import Trace

_EDGES = tuple(sorted({0, 25, 50, 100, 400, 1600, 3200, *THRESHOLDS}))


class LengthStats(msgspec.Struct, frozen=True):
    mean: float
    median: int
    p90: int
    max: int


class Bin(msgspec.Struct, frozen=True, rename={"start": "from"}):
    start: int
    below: int | None
    count: int


class TraceSummary(msgspec.Struct, frozen=True, kw_only=True):
    """Prompts and labels are those of the usable traces. Lengths and classes also leave out those in `cut_off`."""

    files: list[Path] = []
    is_sample: bool = False
    traces: int
    usable: int
    distinct_prompts: int
    families: int
    failed: int
    cancelled: int
    truncated: int
    cut_off: int  # truncated or cancelled too early to tell the class
    estimated: int
    failed_share: float
    cancelled_share: float
    truncated_share: float
    thresholds: list[int]
    classes: dict[str, int]
    class_shares: dict[str, float]
    tokens: LengthStats | None
    histogram: list[Bin]
    models: dict[str, int]
    domains: dict[str, int]
    kinds: dict[str, int]
    dates: list[str] | None  # the first and the last
    can_train: bool
    enough: bool
    verdict: str
    warnings: list[str]
    skipped: int = 0  # rows that could not be read


def summarize(traces: Iterable[Trace]) -> TraceSummary:
    """Count and describe traces in one pass, without keeping them."""
    lengths: list[int] = []
    tally: Counter[str] = Counter()
    labels: dict[str, Counter[str]] = {"model": Counter(), "domain": Counter(), "kind": Counter()}
    census = Census()
    earliest, latest = float("inf"), float("-inf")
    for trace in traces:
        tally["traces"] += 1
        tally["failed"] += trace.status == "error"
        tally["cancelled"] += trace.status == "cancelled"
        if (arrival := trace.timestamp) is not None and arrival >= 0:
            earliest, latest = min(earliest, arrival), max(latest, arrival)
        if not trace.usable or trace.output_tokens is None:
            continue
        if trace.class_unknown:
            tally["cut_off"] += 1
        else:
            lengths.append(trace.output_tokens)
        census.add(trace)
        tally["truncated"] += trace.censored and trace.status == "ok"
        tally["estimated"] += trace.count_source == "estimate"
        tally["hidden"] += trace.class_unknown and trace.status == "ok"
        for name, counts in labels.items():
            if value := getattr(trace, name):
                counts[value] += 1

    lengths.sort()
    usable, total, sufficiency = len(lengths) + tally["cut_off"], tally["traces"], census.sufficiency()
    classes: dict[str, int] = dict(zip(LABELS, (part.count for part in _bins(lengths, (0, *THRESHOLDS))), strict=True))
    return TraceSummary(
        traces=total,
        usable=usable,
        distinct_prompts=sufficiency.requests,
        families=sufficiency.families,
        failed=tally["failed"],
        cancelled=tally["cancelled"],
        truncated=tally["truncated"],
        cut_off=tally["cut_off"],
        estimated=tally["estimated"],
        failed_share=tally["failed"] / max(1, total),
        cancelled_share=tally["cancelled"] / max(1, total),
        truncated_share=tally["truncated"] / max(1, total),
        thresholds=list(THRESHOLDS),
        classes=classes,
        class_shares={label: count / max(1, len(lengths)) for label, count in classes.items()},
        tokens=_spread(lengths) if lengths else None,
        histogram=_bins(lengths, _EDGES),
        models=dict(labels["model"].most_common(100)),
        domains=dict(labels["domain"].most_common(100)),
        kinds=dict(labels["kind"].most_common(100)),
        dates=[_day(earliest), _day(latest)] if earliest <= latest else None,
        can_train=not sufficiency.refusal,
        enough=sufficiency.enough,
        verdict=sufficiency.verdict,
        warnings=_warnings(tally, classes, labels["model"]) if usable else [],
    )


def _day(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp, UTC).date().isoformat()


def _bins(ordered: list[int], edges: tuple[int, ...]) -> list[Bin]:
    return [
        Bin(low, high, bisect.bisect_left(ordered, high or math.inf) - bisect.bisect_left(ordered, low))
        for low, high in itertools.zip_longest(edges, edges[1:])
    ]


def _spread(ordered: list[int]) -> LengthStats:
    median, p90 = (ordered[math.ceil(share * len(ordered)) - 1] for share in (0.5, 0.9))
    return LengthStats(sum(ordered) / len(ordered), median, p90, ordered[-1])


def _rare_class(label: str, count: int) -> str:
    subject = f"Only {count}" if count else "None"
    verb = "are" if count > 1 else "is"
    return f"{subject} of the answers {verb} {label}. Collect about {RARE_CLASS}, so that a model can learn that class."


def _warnings(tally: Counter[str], classes: dict[str, int], models: Counter[str]) -> list[str]:
    warnings = [_rare_class(label, count) for label, count in classes.items() if count < RARE_CLASS]
    if tally["hidden"] > 0.02 * (sum(classes.values()) + tally["cut_off"]):  # the cap is then why a class is rare
        warnings = [
            f"A token cap cut off {plural(tally['hidden'], 'answer')} below {THRESHOLDS[1]} tokens, which hides the "
            "long class. Collect with a higher --max-tokens."
        ]
    if tally["failed"] > 0.1 * tally["traces"]:
        warnings.append(
            f"{plural(tally['failed'], 'request')} failed. To see why, read the `error` field of their traces."
        )
    if (llms := len(set(map(llm_key, models)))) > 1:
        warnings.append(f"The answers come from {llms} LLMs. To look at one, add --where model=NAME.")
    return warnings
