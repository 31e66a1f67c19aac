"""Three plain answers: is the model better than prompt length, has it drifted, and is it time to retrain?

A mixture of LLMs, sources or kinds can flatter a model, so each of its parts is scored too.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from outlen.evaluation.comparison import TAU_GAIN, Baseline, Scorecard, deciding_tau, judge_gain
from outlen.evaluation.drift import RecentChange, degradation, traffic_changes
from outlen.evaluation.metrics import Metrics
from outlen.evaluation.predictions import Predictions
from outlen.protocols.requests.llm_names import llm_key
from outlen.traces.grouping import ENOUGH_REQUESTS, MIN_REQUESTS
from outlen.zoo import card
from outlen.zoo.manifest import Manifest, Scores

MIXTURE_GAP = 0.1
_PLURALS = {"llm": "LLMs", "source": "sources", "kind": "kinds"}


@dataclass(frozen=True)
class Verdict:
    """Each answer is None when the traces can't tell."""

    better_than_prompt_length: bool | None
    drifted: bool | None
    retrain: bool | None
    lines: list[str]


@dataclass(frozen=True, kw_only=True)
class Part(Metrics):
    """The rows of one LLM, source or kind."""

    name: str | None
    mean_tokens: float
    prompt_length_tau: float | None


@dataclass(frozen=True)
class Breakdown:
    """The scores for each value of one field, and their means."""

    values: int
    parts: list[Part]  # largest first
    unscored_rows: int  # of values with too few rows
    within_tau: float | None
    within_prompt_length_tau: float | None


def give_verdict(
    predictions: Predictions,
    metrics: Scorecard,
    baseline: Baseline,
    groups: int,
    breakdown: Mapping[str, Breakdown],
    recent: RecentChange | None,
) -> Verdict:
    """Give the three answers, with a sentence for each. `groups` is the number of independent prompts."""
    if groups < MIN_REQUESTS:
        advice = f"Collect {ENOUGH_REQUESTS - groups} more for a firm answer."
        return Verdict(None, None, None, [f"Too little to judge: {groups} independent prompts.", advice])
    better, order_line = _against_prompt_length(metrics, baseline, groups)
    worse = degradation(metrics, predictions)
    if recent:
        worse.append(f"Since {recent.since} (the newest {recent.metrics.rows:,} traces): {' '.join(recent.changes)}")
    changed = traffic_changes(metrics, groups, predictions)

    if predictions.manifest is None and not recent:
        drifted, drift_lines = None, ["Drift is unknown: a bare file has no manifest to compare with.", *worse]
    elif worse or changed:
        drifted, drift_lines = True, ["Drifted.", *worse, *changed]
    else:
        drifted, drift_lines = False, ["No drift from its manifest."]

    if recent:
        retrain, advice = True, f"Time to retrain: run `outlen train --since {recent.since}` on these traces."
    elif worse or better is False:
        retrain, advice = True, "Time to retrain: run `outlen train` on these traces."
        if not worse:
            advice += " If that does no better, these prompts say little more about length than their size does."
    elif better is None:
        retrain, advice = None, "Collect more traces before deciding whether to retrain."
    elif changed:
        retrain, advice = False, "No need to retrain: the predictions still hold."
    else:
        retrain, advice = False, "No need to retrain."
    lines = [order_line, " ".join(drift_lines), advice, *_mixtures(metrics, breakdown)]
    return Verdict(better, drifted, retrain, lines)


def beats_chance(scores: Scores) -> bool:
    """Whether the interval of tau, in one contender's scores from a manifest, lies above 0."""
    interval = scores.get("tau_interval")
    if not interval:
        return False
    low, high = interval
    return judge_gain(scores.get("tau") or 0.0, interval=(low, high)) == "better"


def is_reliable(manifest: Manifest) -> bool:
    """Whether a model's held-out scores show that it beats both chance and prompt length."""
    return beats_chance(manifest.metrics.get(manifest.default_variant, {})) and not card.baseline_warning(manifest)


def _against_prompt_length(metrics: Scorecard, baseline: Baseline, groups: int) -> tuple[bool | None, str]:
    """Whether the model beats both prompt length and chance, and a sentence that says so."""
    name, within = deciding_tau(metrics)
    tau, tau_interval = getattr(metrics, name), metrics.intervals[name]
    gain, gain_interval = getattr(metrics, f"{name}_gain"), metrics.intervals[f"{name}_gain"]
    if not gain_interval or not tau_interval:
        if baseline.tau is not None and metrics.tau is None:
            return False, "Not better than prompt length: the model predicts the same for every prompt."
        return None, "The order can't be scored: the answers, or the predictions, are nearly all alike or cut off."
    figures = (
        f"tau {tau:.2f} against {getattr(baseline, name) or 0:.2f}{within} "
        f"(the difference is {gain_interval[0]:+.2f} to {gain_interval[1]:+.2f})."
    )
    ahead = judge_gain(gain, TAU_GAIN, gain_interval) == "better"
    if ahead and judge_gain(tau, interval=tau_interval) == "better":
        return True, f"Better than prompt length: {figures}"
    if judge_gain(gain, interval=gain_interval) == "worse":
        return False, f"Worse than prompt length: {figures}"
    rival = "chance, though it beats prompt length" if ahead else "prompt length"
    if groups < ENOUGH_REQUESTS:
        return None, f"Too few prompts to tell it from {rival}: {figures}"
    return False, f"Not better than {rival}: {figures}"


def _mixtures(metrics: Scorecard, breakdown: Mapping[str, Breakdown]) -> list[str]:
    """A sentence for each mixture whose parts score well below the whole."""
    return [
        f"The mixture flatters it: within {_PLURALS[name]}, tau averages {found.within_tau:.2f} "
        f"(prompt length: {found.within_prompt_length_tau:.2f})."
        for name, found in breakdown.items()
        if found.values > 1 and found.within_tau is not None and (metrics.tau or 0) - found.within_tau > MIXTURE_GAP
    ]


def breakdowns(predictions: Predictions) -> dict[str, Breakdown]:
    """Score the rows of each LLM, source and kind apart. A field that no trace fills is left out."""
    found = {
        "llm": _breakdown(predictions, "model", llm_key),
        "source": _breakdown(predictions, "source"),
        "kind": _breakdown(predictions, "kind"),
    }
    return {name: breakdown for name, breakdown in found.items() if breakdown}


def _breakdown(predictions: Predictions, field: str, key: Callable[[str], str] = str) -> Breakdown | None:
    """Score the rows by a field of their traces. Values with the same `key` are one part."""
    members: dict[str, list[int]] = {}
    for row, trace in enumerate(predictions.traces):
        members.setdefault(key(getattr(trace, field) or ""), []).append(row)
    if set(members) == {""}:
        return None
    parts, varied = [], []
    for rows in map(np.array, sorted(members.values(), key=len, reverse=True)):
        if len(rows) < MIN_REQUESTS:
            break
        part = Part(
            **vars(predictions.metrics(rows)),
            name=getattr(predictions.traces[rows[0]], field) or None,
            mean_tokens=float(predictions.actual[rows].mean()),
            prompt_length_tau=predictions.prompt_length_metrics(rows).tau,
        )
        parts.append(part)
        if np.ptp(predictions.actual[rows]):
            varied.append(part)

    def within(taus: list[float | None]) -> float | None:
        # Where the answers vary and the predictions don't, the order is a coin's.
        return float(np.mean([tau or 0.0 for tau in taus])) if taus else None

    rest = len(predictions.traces) - sum(part.rows for part in parts)
    return Breakdown(
        len(members), parts, rest, within([p.tau for p in varied]), within([p.prompt_length_tau for p in varied])
    )
