"""One self-contained HTML page about a model: no script, no outside address, and no prompt unless asked for."""

import base64
import os
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import outlen
from outlen.common.display import Table, number, shorten
from outlen.common.times import now
from outlen.evaluation.assess import Evaluation, assess, breakdown_tables, comparison_table, metrics_table
from outlen.evaluation.predictions import Predictions, predict_traces
from outlen.evaluation.verdict import is_reliable
from outlen.model.model import load
from outlen.report import plots
from outlen.report.pages import Plot, Section, render
from outlen.simulation.queue import wording as queueing
from outlen.simulation.queue.simulate import Scenario, simulate
from outlen.simulation.records import Simulation
from outlen.traces.record import Trace
from outlen.zoo import card
from outlen.zoo.manifest import CurvePoint, Manifest

RUN_ROWS = 2000
"""`train` writes a report every time, so it plots a sample of a larger held-out set."""
_UNPROVEN = (
    "These traces do not show that the model orders requests better than their length does, so do not count on the "
    "saving that is simulated here."
)


def write_run_report(folder: Path, held_out_traces: Sequence[Trace]) -> Path:
    """Write `report.html` into the folder of a training run, and return its path."""
    model = load(Path(folder).resolve())
    usable = [trace for trace in held_out_traces if trace.usable]
    sample = random.Random(0).sample(usable, RUN_ROWS) if len(usable) > RUN_ROWS else usable
    predictions = predict_traces(model, sample, keep_trained=all(model.trained_on(sample)))
    if len(sample) < len(usable):
        note = f"But for the table of baselines, this page uses {RUN_ROWS:,} of the {len(usable):,} held-out rows."
        predictions = replace(predictions, notes=[*predictions.notes, note])
    result = assess(predictions)
    # Drift and retraining mean nothing for a model that was trained a moment ago, and the manifest's warnings
    # already say how many traces to collect.
    lines = result.verdict.lines
    return _write(Path(folder) / "report.html", predictions, result, lines[:1] + lines[3:], is_run=True)


def write_report(path: Path, predictions: Predictions, result: Evaluation, show_prompts: bool = False) -> Path:
    """Write the page of `evaluate --report`, and return its path."""
    return _write(path, predictions, result, result.sentences(), show_prompts=show_prompts)


def _write(
    path: Path,
    predictions: Predictions,
    result: Evaluation,
    verdict: list[str],
    is_run: bool = False,
    show_prompts: bool = False,
) -> Path:
    manifest, metrics = predictions.manifest, result.metrics
    proven = _proven(result, manifest if is_run else None)
    steady = simulate(predictions, Scenario(requests=6000, seeds=5), sweep_ageing=False)
    sections = [
        _scores(result, manifest, is_run),
        _predictions(predictions, result),
        _queue(predictions, steady, proven),
    ]
    if manifest and (training := _training(manifest, result.variant)).plots:
        sections.append(training)
    if show_prompts:
        sections.append(Section("Prompts", tables=[_misplaced_table(predictions)]))
    name = Path(result.model).name
    if manifest:
        name = f"{manifest.name}:{manifest.version}" if manifest.version else manifest.name
    gains = steady.policies["predicted"].gains
    page = render(
        "report.html",
        title=f"{'Training' if is_run else 'Evaluation'} report: {name}",
        subtitle=f"The {result.variant} variant on {result.rows:,} {'held-out traces' if is_run else 'traces'}. "
        f"Short is under {predictions.thresholds[0]:,} tokens, and long is {predictions.thresholds[1]:,} or more.",
        verdict=verdict,
        tone=_tone(result, proven and (is_run or not result.verdict.retrain)),
        figures=[
            (number(metrics.tau, ".2f"), "Kendall's tau-b: 0 is a coin, 1 is perfect"),
            (number(metrics.pair_accuracy, ".0%"), "of (short, long) pairs in the right order"),
            (number(metrics.p90_coverage, ".0%"), "of answers within p90_tokens, which should be 90%"),
            (number(gains.mean_wait_change if proven else None, "+.0%"), "mean wait at load 0.8, simulated"),
        ],
        warnings=[*(card.all_warnings(manifest) if manifest and is_run else ()), *result.notes],
        sections=sections,
        footer=f"Written by outlen {outlen.__version__} on {now()[:10]}. "
        + ("This page contains prompts." if show_prompts else "This page contains no prompts."),
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb") as file:
        if show_prompts and path.is_file():
            os.chmod(path, 0o600)  # before anything is in it
        file.write(page)
    return path


def _tone(result: Evaluation, sound: bool) -> str:
    """The verdict's colour. It is good only if the model is sound and won each comparison that was asked for."""
    outcomes = [other.better for other in result.comparisons]
    if False in outcomes:
        return "bad"
    return "good" if sound and all(outcomes) else ""


def _proven(result: Evaluation, trained: Manifest | None) -> bool:
    """Whether a saving may be promised. The simulation draws from these few rows, so it repeats their luck."""
    if trained and trained.metrics and not is_reliable(trained):
        return False
    return bool(result.verdict.better_than_prompt_length)


def _plot(title: str, caption: str, draw: Callable[..., None], *data: Any) -> Plot:
    # As an image, an SVG can run nothing, and its ids can't collide with another's.
    encoded = base64.b64encode(plots.svg(draw, *data).encode("utf-8", "replace")).decode()
    return Plot(title, caption, f"data:image/svg+xml;base64,{encoded}")


def _scores(result: Evaluation, manifest: Manifest | None, is_run: bool) -> Section:
    tables = [metrics_table(result.metrics, result.baselines["prompt_length"]), *breakdown_tables(result.breakdown)]
    if result.comparisons:
        tables.insert(0, comparison_table(result, result.metrics, result.comparisons))
    if manifest and manifest.metrics:
        title = "Beside the baselines, on the rows held out in training"
        tables.insert(0 if is_run else len(tables), Table(title, card.SCORE_HEADINGS, card.score_rows(manifest)))
    return Section("Scores", tables=tables)


def _predictions(predictions: Predictions, result: Evaluation) -> Section:
    found = [
        _plot("Lengths", "The dashed lines divide short, medium and long.", plots.lengths, predictions),
        _plot(
            "Predicted against actual",
            "A queue needs only the upward trend, not exact lengths.",
            plots.predicted_against_actual,
            predictions,
        ),
    ]
    if confusion := result.metrics.confusion:
        caption = "On the dashed line, probabilities mean what they say. Larger dots hold more rows."
        found.append(_plot("Calibration", caption, plots.calibration, result.calibration))
        found.append(_plot("Confusion", "Each row adds up to 100%.", plots.confusion, confusion))
    return Section("Predictions", plots=found)


def _queue(predictions: Predictions, steady: Simulation, proven: bool) -> Section:
    burst = simulate(predictions, Scenario(burst=100, seeds=30))
    # Under steady load the median hides what long requests pay.
    mean, median = ("mean_latency_s", "mean latency"), ("p50_latency_s", "median latency")
    found = [
        _plot("At load 0.8", queueing.queue_setup(steady), plots.queue, steady.policies, *mean),
        _plot("In a burst", queueing.queue_setup(burst), plots.queue, burst.policies, *median),
    ]
    table = queueing.policy_table(steady)
    table = replace(table, title=f"At load 0.8. {table.title}")
    text = " ".join(queueing.queue_advice(steady)) if proven else _UNPROVEN
    return Section(
        "How much less would people wait?",
        text=[f"{text} For your own load and slots, run `outlen simulate`.", " ".join(queueing.queue_basis(steady))],
        plots=found,
        tables=[table],
    )


def _training(manifest: Manifest, variant: str) -> Section:
    training, found, text = manifest.training, [], []
    if shares := (training.get("importance") or {}).get(variant):
        caption = "Each feature's share of how far predictions move when it is shuffled."
        found.append(_plot("Feature importance", caption, plots.importance, shares))
    curve = [point for point in training.get("learning_curve") or () if point.get("tau") is not None]
    if len(curve) > 1:
        curve.sort(key=lambda point: point["rows"])
        found.append(_plot("Would more traces help?", more_traces_answer(curve), plots.learning_curve, curve))
    methods = {
        "scratch": "from scratch",
        "adapt": "by adapting {}",
        "rescale": "by rescaling {}",
        "length": "to go by prompt length alone, since nothing did clearly better",
    }
    if method := methods.get(training.get("method", "")):
        text.append(f"Trained {method.format(training.get('base'))}, on {manifest.data.train_rows:,} traces.")
    return Section("Training", text=text, plots=found)


def more_traces_answer(curve: Sequence[CurvePoint]) -> str:
    """Read the slope of a learning curve, over its last three points since one step is noisy."""
    rows, taus = np.array([(point["rows"], point["tau"]) for point in curve[-3:]], float).T
    if rows.min() < 1 or rows.min() == rows.max():
        return "There are too few points to tell."
    slope = np.polyfit(np.log2(rows), taus, 1)[0]
    if slope >= 0.01:
        answer = "Yes" if slope >= 0.02 else "A little"
        return f"{answer}: tau is still rising, by about {slope:.2f} each time the traces double."
    if rows.max() < 500:
        return "The curve is nearly flat, but with so few traces it is mostly noise."
    return "Probably not: the curve has levelled off."


def _misplaced_table(predictions: Predictions, count: int = 15) -> Table:
    ranks = [np.argsort(np.argsort(values)) for values in (predictions.actual, predictions.key)]
    gaps = ranks[0] - ranks[1]
    # A cut-off answer may have been any longer, so it is misplaced only if it was put too early.
    gaps = np.where(predictions.censored, np.maximum(gaps, 0), np.abs(gaps))
    title, spec = ("P(long)", ".0%") if predictions.expected is None else ("expected", ",.0f")
    rows = [
        [
            shorten(predictions.traces[row].prompt, 300),
            number(predictions.key[row], spec),
            number(predictions.actual[row], ",.0f") + ("+" if predictions.censored[row] else ""),
        ]
        for row in np.argsort(-gaps, kind="stable")[:count]
    ]
    return Table("Furthest from their right place in the order", ["", title, "actual"], rows)
