"""From a model and traces to an evaluation and its tables: `outlen evaluate`, `outlen.evaluate` and the report."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from outlen.common import display
from outlen.common.classes import LABELS
from outlen.common.display import Table, number, shorten
from outlen.common.times import Moment
from outlen.errors import UsageError
from outlen.evaluation.comparison import Baseline, Comparison, Difference, Scorecard, compare, estimate
from outlen.evaluation.drift import RecentChange, recent_change
from outlen.evaluation.metrics import RESAMPLES, Band, Metrics, calibration, known_classes
from outlen.evaluation.predictions import Predictions, Subject, open_model, predict_alike
from outlen.evaluation.verdict import Breakdown, Verdict, breakdowns, give_verdict
from outlen.importing.read import Data
from outlen.importing.select import choose
from outlen.model.bare import BareModel
from outlen.model.model import Model
from outlen.traces.grouping import families

MAX_PARTS = 12
_METRICS = {
    "tau": ("Kendall's tau-b", ".2f"),
    "tau_within_llm": ("The same, within each LLM", ".2f"),
    "pair_accuracy": ("(short, long) pairs in order", ".1%"),
    "balanced_accuracy": ("Balanced accuracy", ".1%"),
    "calibration_error": ("Calibration error", ".1%"),
    "mae_tokens": ("Mean error, tokens", ",.0f"),
    "median_error_tokens": ("Median error, tokens", ",.0f"),
    "length_ratio": ("Actual over expected tokens", ".2f"),
    "p90_coverage": ("Answers within p90_tokens", ".1%"),
}
_COLUMNS = {
    "rows": ("rows", ","),
    "tau": ("tau", ".2f"),
    "prompt_length_tau": ("prompt length tau", ".2f"),
    "mae_tokens": ("mean error", ",.0f"),
    "length_ratio": ("actual/expected", ".2f"),
    "p90_coverage": ("in p90", ".0%"),
}


def _with_interval(record: Scorecard | Baseline | Difference, name: str, spec: str) -> str:
    text = number(getattr(record, name), spec)
    ends = [number(end, spec).rstrip("%") for end in record.intervals.get(name) or ()]
    return f"{text} ({ends[0]} to {ends[1]})" if len(set(ends)) == 2 else text


def metrics_table(metrics: Scorecard, baseline: Baseline) -> Table:
    """The model's scores beside those of prompt length."""
    rows = [
        [
            title,
            _with_interval(metrics, name, spec),
            _with_interval(baseline, name, spec) if hasattr(baseline, name) else "",
        ]
        for name, (title, spec) in _METRICS.items()
        if getattr(metrics, name) is not None or name in ("tau", "pair_accuracy")
    ]
    return Table("Scores, with 95% intervals", ["", "model", "prompt length"], rows)


def confusion_table(confusion: list[list[int]]) -> Table:
    """Actual classes in rows, and predicted ones in columns."""
    rows = [[f"actually {label}", *(f"{n:,}" for n in row)] for label, row in zip(LABELS, confusion, strict=True)]
    return Table("Confusion", ["", *(f"said {label}" for label in LABELS)], rows)


def breakdown_tables(breakdown: Mapping[str, Breakdown]) -> list[Table]:
    """A table for each field that has several values."""
    return [_breakdown_table(name, found) for name, found in breakdown.items() if found.values > 1 and found.parts]


def _breakdown_table(name: str, found: Breakdown) -> Table:
    shown = [(shorten(part.name or "(not given)", 40), vars(part)) for part in found.parts[:MAX_PARTS]]
    columns = {k: c for k, c in _COLUMNS.items() if "tau" in k or any(part[k] is not None for _, part in shown)}
    if rest := found.unscored_rows + sum(part.rows for part in found.parts[MAX_PARTS:]):
        shown.append((f"({found.values - len(shown):,} smaller)", {"rows": rest}))
    shown.append(("mean within", {"tau": found.within_tau, "prompt_length_tau": found.within_prompt_length_tau}))
    rows = [
        [label, *(number(part[key], spec) if key in part else "" for key, (_, spec) in columns.items())]
        for label, part in shown
    ]
    return Table(f"By {'LLM' if name == 'llm' else name}", ["", *(title for title, _ in columns.values())], rows)


def comparison_table(subject: Subject, metrics: Metrics, comparisons: Sequence[Comparison]) -> Table:
    """The evaluated model, then each rival with the difference between the two."""
    tau, heading = ("tau", "tau") if metrics.tau_within_llm is None else ("tau_within_llm", "tau within LLM")

    def row(who: Subject | Comparison, own: Metrics, gap: Difference | None) -> list[str]:
        return [
            f"{who.model} ({who.variant})",
            number(getattr(own, tau), ".3f"),
            _with_interval(gap, tau, "+.3f") if gap else "",
            number(own.mae_tokens, ",.0f"),
            _with_interval(gap, "mae_tokens", "+,.0f") if gap else "",
            number(own.length_ratio, ".2f"),
        ]

    rows = [row(subject, metrics, None), *(row(other, other.metrics, other.difference) for other in comparisons)]
    header = ["", heading, "tau, first minus this", "mean error", "error, first minus this", "actual/expected"]
    return Table("On the same rows, with 95% intervals of the differences", header, rows)


@dataclass(frozen=True, kw_only=True, repr=False)
class Evaluation(Subject):
    """A model's scores on some traces. `dataclasses.asdict` gives what `outlen evaluate --json` prints."""

    groups: int  # how many independent prompts or conversations were scored
    metrics: Scorecard  # the scores that docs/evaluating.md defines, with their `intervals`
    baselines: dict[str, Baseline]  # the scores of ordering by prompt length
    calibration: dict[str, list[Band]]  # for each class, the predicted chances beside how often they came true
    breakdown: dict[str, Breakdown]  # the scores for each LLM, source and kind
    recent: RecentChange | None  # the newest traces' scores, if the predictions have lately got worse
    comparisons: list[Comparison]  # one for each other model that was given
    notes: list[str]  # those that the command would print
    verdict: Verdict  # whether it beats prompt length, has drifted, and should be trained again

    def blocks(self) -> list[Table | list[str]]:
        """The tables, then the verdict."""
        shown = [metrics_table(self.metrics, self.baselines["prompt_length"])]
        if self.metrics.confusion:
            shown.append(confusion_table(self.metrics.confusion))
        shown += breakdown_tables(self.breakdown)
        if self.comparisons:
            shown.append(comparison_table(self, self.metrics, self.comparisons))
        return [*shown, self.sentences()]

    def sentences(self) -> list[str]:
        """The comparisons that were asked for, any lost ones first, and then the verdict."""
        lost_first = sorted(self.comparisons, key=lambda comparison: comparison.better is not False)
        return [*(comparison.line for comparison in lost_first), *self.verdict.lines]

    def _heading(self) -> str:
        return f"{self.model} ({self.variant}) on {self.rows:,} traces"

    def __repr__(self) -> str:
        return f"<Evaluation of {self._heading()}. {' '.join(self.sentences())}>"

    def _repr_html_(self) -> str:
        return display.html([f"{self._heading()}.", *self.notes], *self.blocks())


def assess(
    predictions: Predictions, seed: int = 0, resamples: int = RESAMPLES, against: Sequence[Predictions] = ()
) -> Evaluation:
    """Score predictions and give a verdict. `against` are other models' predictions for the same rows."""
    family = np.array(families(predictions.traces), np.intp)
    groups = int(family.max()) + 1
    metrics, baseline = estimate(predictions, np.arange(len(family)), family, seed, resamples)
    classes = known_classes(predictions.actual, predictions.censored, predictions.thresholds)
    known = classes >= 0
    breakdown = breakdowns(predictions)
    recent = recent_change(predictions, family, seed, resamples)
    return Evaluation(
        **vars(predictions.subject),
        groups=groups,
        metrics=metrics,
        baselines={"prompt_length": baseline},
        calibration={
            label: calibration(predictions.probabilities[known, c], classes[known] == c)
            for c, label in enumerate(LABELS)
        },
        breakdown=breakdown,
        recent=recent,
        comparisons=[compare(predictions, other, seed, resamples) for other in against],
        notes=list(dict.fromkeys(note for one in (predictions, *against) for note in one.notes)),
        verdict=give_verdict(predictions, metrics, baseline, groups, breakdown, recent),
    )


_Model = str | os.PathLike[str] | Model


def evaluate(
    model: _Model | Sequence[_Model],
    data: Data | None = None,
    *,
    domain: str | None = None,
    where: Sequence[str] = (),
    since: Moment | None = None,
    until: Moment | None = None,
    keep_trained: bool = False,
    adapt: bool = False,
    variant: str | None = None,
    zoo: str | os.PathLike[str] | None = None,
    seed: int = 0,
) -> Evaluation:
    """Score a model on traces, as `outlen evaluate` does, without printing.

    Args:
        model: A name, a folder, an ONNX file, a run, a loaded model or a fitted estimator. Of a list, the first is
            evaluated, and compared with each of the others on the rows that none was trained on.
        data: Files, a DataFrame or records.
        domain: Without `data`, use the traces that were collected for this domain.
        where: Conditions on the traces' fields, such as "kind=chat".
        since: Use only traces from this date or age on, such as "7d".
        until: Use only traces before this date or age.
        keep_trained: Keep the rows that a model was trained on, which flatter it.
        adapt: Replay the traces through a `Learner` over the model, and compare that with the model alone.
        variant: "request", "text" or "lexical19". The default is each model's own.
        zoo: Where to look names up.
        seed: For the resamples behind the intervals.

    Returns:
        The metrics, baselines, comparisons and verdict. docs/evaluating.md defines them.

    Raises:
        UsageError: The model or the traces are missing, or the variant does not fit the model.
        OutlenError: A model or a file cannot be read, or no row is left to score.
    """
    given = list(model) if isinstance(model, list | tuple) else [model]
    if not given or (data is None and not domain):
        raise UsageError("Give a model and traces: evaluate('bundled/general', df), or domain='code' in place of df.")
    models = [_opened(one, variant, None if zoo is None else os.fspath(zoo)) for one in given]
    selection = choose(data, domain, where, since=since, until=until)
    first, *others = predict_alike(models, selection.traces, keep_trained, adapt)
    result = assess(first, seed, against=others)
    return replace(result, notes=[*selection.notes, *result.notes])


def _opened(model: object, variant: str | None, zoo: str | None) -> Model | BareModel:
    model = getattr(model, "model_", model)
    if isinstance(model, Model):
        if variant not in (None, model.variant):
            raise UsageError(f"{model.name} was loaded as its {model.variant} variant. Leave out variant={variant!r}.")
        return model
    if not isinstance(model, str | os.PathLike):
        raise UsageError(
            f"A {type(model).__name__} is not a model. The first argument is a name such as 'recipes', a folder, a "
            "loaded model, or a fitted estimator of outlen.sklearn."
        )
    return open_model(model, variant, zoo)
