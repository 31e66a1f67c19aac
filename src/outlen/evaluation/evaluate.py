"""Score a model on traces: the result behind `outlen evaluate` and the report."""

from typing import Any

import numpy as np

from outlen.common.classes import LABELS
from outlen.evaluation.metrics import RESAMPLES, Ints, bootstrap, calibration, known_classes, score
from outlen.evaluation.predictions import Predictions
from outlen.evaluation.verdict import judge
from outlen.traces.grouping import MIN_REQUESTS, families

BREAKDOWNS = {"llm": "model", "source": "source", "kind": "kind"}
_ORDERING = ("tau", "pair_accuracy")
_IN_TOKENS = ("mae_tokens", "median_error_tokens", "bias_tokens")
_WITH_INTERVAL = (*_ORDERING, *_IN_TOKENS, "balanced_accuracy", "p90_coverage", "length_ratio")


def evaluate(predictions: Predictions, seed: int = 0, resamples: int = RESAMPLES) -> dict[str, Any]:
    """The result of `outlen evaluate --json`."""

    def measure(rows: Ints) -> dict[str, float | None]:
        own, baseline = _score(predictions, rows, calibrate=False), _prompt_length(predictions, rows)
        # A baseline with no order to offer is as good as a coin.
        gain = None if own["tau"] is None else own["tau"] - (baseline["tau"] or 0.0)
        found = {name: own[name] for name in _WITH_INTERVAL}
        return found | {"tau_gain": gain} | {f"baseline_{name}": baseline[name] for name in _ORDERING}

    rows, groups = np.arange(len(predictions.traces)), families(predictions.traces)
    intervals = bootstrap(measure, len(rows), groups, seed, resamples)
    baseline_intervals = {name: intervals.pop(f"baseline_{name}") for name in _ORDERING}
    classes = known_classes(predictions.actual, predictions.censored, predictions.thresholds)
    known = classes >= 0
    result = {
        **predictions.about,
        "groups": len(set(groups)),
        "metrics": _score(predictions, rows) | {"tau_gain": measure(rows)["tau_gain"], "intervals": intervals},
        "baselines": {"prompt_length": _prompt_length(predictions, rows) | {"intervals": baseline_intervals}},
        "calibration": {
            label: calibration(predictions.probabilities[known, c], classes[known] == c)
            for c, label in enumerate(LABELS)
        },
        "breakdown": {name: part for name, field in BREAKDOWNS.items() if (part := _breakdown(predictions, field))},
        "notes": list(predictions.notes),
    }
    return result | {"verdict": judge(result, predictions)}


def _score(predictions: Predictions, rows: Ints, calibrate: bool = True) -> dict[str, Any]:
    actual, cut = predictions.actual[rows], predictions.censored[rows]
    found = score(
        actual,
        predictions.key[rows],
        censored=cut,
        probabilities=predictions.probabilities[rows] if calibrate else None,
        labels=predictions.labels[rows],
        p90=None if predictions.p90 is None else predictions.p90[rows],
        thresholds=predictions.thresholds,
    )
    if predictions.expected is None:
        return found | dict.fromkeys((*_IN_TOKENS, "length_ratio"))
    # A cut-off answer can show that a prediction was too low, never that it was too high.
    expected = predictions.expected[rows]
    total = np.where(cut, np.maximum(actual, expected), actual).sum()
    return found | {"length_ratio": float(total / expected.sum()) if expected.sum() > 0 else None}


def _prompt_length(predictions: Predictions, rows: Ints) -> dict[str, Any]:
    cut = predictions.censored[rows]
    found = score(
        predictions.actual[rows], predictions.prompt_bytes[rows], censored=cut, thresholds=predictions.thresholds
    )
    return {name: found[name] for name in _ORDERING}


def _breakdown(predictions: Predictions, field: str) -> dict[str, Any] | None:
    """Scores for each value of a field, largest first. Values with too few rows to score are only counted."""
    members: dict[str | None, list[int]] = {}
    for row, trace in enumerate(predictions.traces):
        members.setdefault(getattr(trace, field) or None, []).append(row)
    if set(members) == {None}:
        return None
    parts: list[dict[str, Any]] = []
    for name, numbers in sorted(members.items(), key=lambda item: -len(item[1])):
        if len(numbers) >= MIN_REQUESTS:
            rows = np.array(numbers)
            own = _score(predictions, rows, calibrate=False)
            parts.append(
                {"name": name, "rows": len(rows), "mean_tokens": float(predictions.actual[rows].mean())}
                | {metric: own[metric] for metric in _WITH_INTERVAL}
                | {"prompt_length_tau": _prompt_length(predictions, rows)["tau"]}
            )
    # Where the answers vary and the predictions don't, the order is a coin's.
    varied = [part for part in parts if np.ptp(predictions.actual[members[part["name"]]])]
    within = {
        f"within_{metric}": float(np.mean([part[metric] or 0.0 for part in varied])) if varied else None
        for metric in ("tau", "prompt_length_tau")
    }
    return {
        "values": len(members),
        "parts": parts,
        "unscored_rows": len(predictions.traces) - sum(p["rows"] for p in parts),
    } | within
