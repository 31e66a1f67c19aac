"""Three plain answers: is the model better than prompt length, has it drifted, and is it time to retrain?

Each is True, False, or None when the traces can't tell. A change counts only when it is both large enough to matter
and beyond sampling error.
"""

import math
from typing import Any

import numpy as np

from outlen.evaluation.predictions import Predictions
from outlen.traces.grouping import ENOUGH_REQUESTS, MIN_REQUESTS

TAU_GAIN = 0.02
TAU_DROP = 0.05
LENGTH_FACTOR = 1.3
COVERAGE_DROP = 0.1
CLASS_SHIFT = 0.15
PROMPT_FACTOR = 2.0
MIXTURE_GAP = 0.1
_PLURALS = {"llm": "LLMs", "source": "sources", "kind": "kinds"}


def judge(result: dict[str, Any], predictions: Predictions) -> dict[str, Any]:
    groups = result["groups"]
    if groups < MIN_REQUESTS:
        line = (
            f"Too little to judge: {groups} independent prompts. Collect at least {MIN_REQUESTS - groups} more; "
            f"{ENOUGH_REQUESTS} in all give a firm answer."
        )
        return {"better_than_prompt_length": None, "drifted": None, "retrain": None, "lines": [line]}
    better, first = _against_prompt_length(result)
    worse, changed = _degradation(result["metrics"], predictions), _traffic_changes(result, predictions)
    drifted: bool | None = bool(worse or changed)
    if predictions.manifest is None:
        drifted, second = None, " ".join(["Drift is unknown: a bare file has no manifest to compare with.", *worse])
    else:
        second = (
            " ".join(["Drifted from its manifest.", *worse, *changed]) if drifted else "No drift from its manifest."
        )

    retrain: bool | None
    if worse or better is False:
        retrain, third = True, "Time to retrain: run `outlen train` on these traces."
        if better is False and not worse:
            third += " If that does no better, these prompts say little more about length than their size does."
    elif better is None:
        retrain, third = None, "Collect more traces before deciding whether to retrain."
    else:
        retrain, third = False, "No need to retrain" + (": the predictions still hold." if changed else ".")
    lines = [first, second, third, *_mixtures(result)]
    return {"better_than_prompt_length": better, "drifted": drifted, "retrain": retrain, "lines": lines}


def _against_prompt_length(result: dict[str, Any]) -> tuple[bool | None, str]:
    metrics = result["metrics"]
    gain, tau = metrics["intervals"]["tau_gain"], metrics["intervals"]["tau"]
    if not gain or not tau:
        if result["baselines"]["prompt_length"]["tau"] is not None and metrics["tau"] is None:
            return False, "Not better than prompt length: the model predicts the same for every prompt."
        return None, "The order can't be scored: the answers, or the predictions, are nearly all alike or cut off."
    figures = (
        f"tau {metrics['tau']:.2f} against {result['baselines']['prompt_length']['tau'] or 0:.2f} "
        f"(the difference is {gain[0]:+.2f} to {gain[1]:+.2f})."
    )
    ahead = gain[0] > 0 and metrics["tau_gain"] >= TAU_GAIN
    if ahead and tau[0] > 0:
        return True, f"Better than prompt length: {figures}"
    if gain[1] < 0:
        return False, f"Worse than prompt length: {figures}"
    rival = "chance, though it beats prompt length" if ahead else "prompt length"
    if result["groups"] < ENOUGH_REQUESTS:
        return None, f"Too few prompts to tell it from {rival}: {figures}"
    return False, f"Not better than {rival}: {figures}"


def _degradation(metrics: dict[str, Any], predictions: Predictions) -> list[str]:
    """Ways in which the predictions are worse than promised."""
    promised = predictions.manifest.metrics.get(predictions.about["variant"], {}) if predictions.manifest else {}
    intervals, found = metrics["intervals"], []
    if (before := promised.get("tau")) is not None and intervals["tau"]:
        # Both figures are estimates, so their errors add.
        error = math.hypot(intervals["tau"][1] - metrics["tau"], before - (promised.get("tau_interval") or [before])[0])
        if before - metrics["tau"] > max(TAU_DROP, error):
            found.append(f"Tau fell from {before:.2f} to {metrics['tau']:.2f}.")
    if interval := intervals["length_ratio"]:
        ratio = metrics["length_ratio"]
        if (ratio > LENGTH_FACTOR and interval[0] > 1) or (ratio < 1 / LENGTH_FACTOR and interval[1] < 1):
            found.append(f"Answers are {ratio:.2f} times as long as predicted.")
    if interval := intervals["p90_coverage"]:
        # Under a tight cap, only the answers that p90 missed are decidable, which says nothing about the model.
        decidable = (
            predictions.p90 is not None
            and (predictions.censored & (predictions.actual <= predictions.p90)).mean() < 0.25
        )
        if decidable and metrics["p90_coverage"] < 0.9 - COVERAGE_DROP and interval[1] < 0.85:
            found.append(f"p90_tokens covers only {metrics['p90_coverage']:.0%} of answers.")
    return found


def _traffic_changes(result: dict[str, Any], predictions: Predictions) -> list[str]:
    """Ways in which the traffic is unlike the training data. The model may cope with them."""
    if predictions.manifest is None:
        return []
    data, found = predictions.manifest.data, []
    counts = np.array(result["metrics"]["class_rows"])
    if sum(data.class_shares) and counts.sum() >= 0.9 * result["rows"]:
        shares = counts / counts.sum()
        if np.abs(shares - data.class_shares).max() > max(CLASS_SHIFT, 1.25 / math.sqrt(result["groups"])):
            then, now = ("/".join(f"{100 * share:.0f}" for share in values) for values in (data.class_shares, shares))
            found.append(f"The short/medium/long mix went from {then}% to {now}%.")
    before = data.median_prompt_bytes
    margin = min(0.5, 1 / math.sqrt(result["groups"]))  # a 95% interval of the median
    low, median, high = np.quantile(predictions.prompt_bytes, [0.5 - margin, 0.5, 0.5 + margin])
    if before and not low <= before <= high and not 1 / PROMPT_FACTOR <= median / before <= PROMPT_FACTOR:
        found.append(f"The median prompt went from {before:,.0f} to {median:,.0f} bytes.")
    return found


def _mixtures(result: dict[str, Any]) -> list[str]:
    tau = result["metrics"]["tau"]
    return [
        f"The mixture flatters it: within {_PLURALS[name]}, tau averages {part['within_tau']:.2f} "
        f"(prompt length: {part['within_prompt_length_tau']:.2f})."
        for name, part in result["breakdown"].items()
        if part["values"] > 1 and None not in (tau, part["within_tau"]) and tau - part["within_tau"] > MIXTURE_GAP
    ]
