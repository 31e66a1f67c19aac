"""Traces beside a model's predictions for them: what `evaluate`, `simulate` and the report work from."""

import heapq
import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import numpy as np

from outlen.common.classes import LABELS, Thresholds
from outlen.common.display import plural
from outlen.errors import OutlenError, UsageError
from outlen.evaluation.metrics import Flags, Floats, Ints, Metrics, measure
from outlen.model.adapting.learner import Learner
from outlen.model.bare import BareModel
from outlen.model.model import Model, Prediction, load
from outlen.protocols.requests.llm_names import llm_key
from outlen.traces.record import Trace
from outlen.zoo.hashes import Overlap, find_overlap
from outlen.zoo.manifest import MANIFEST, Manifest

_ANSWERS_LATE = 4


@dataclass(frozen=True)
class LeftOut:
    """How many rows were not scored, and why."""

    failed: int
    trained_on: int


@dataclass(frozen=True, kw_only=True)
class Subject:
    """The model and the rows that a result is about."""

    model: str
    variant: str
    thresholds: Thresholds
    rows: int
    trained_on_rows: int | None  # None if its prompt hashes are not here
    left_out: LeftOut


@dataclass(frozen=True)
class Predictions:
    """One model's predictions. Each array has an entry for each trace."""

    traces: Sequence[Trace]
    actual: Floats
    censored: Flags
    prompt_bytes: Floats
    llms: Ints | None
    key: Floats  # what a queue is ordered by: `expected`, or P(long) for a model that predicts no lengths
    probabilities: Floats
    labels: Floats
    expected: Floats | None
    p90: Floats | None
    thresholds: Thresholds
    manifest: Manifest | None
    subject: Subject
    notes: list[str]
    trained_traces: Sequence[Trace] = ()  # usable rows that were left out because a model was trained on them

    def metrics(self, rows: Ints | slice = slice(None), *, probabilities: bool = True) -> Metrics:
        """Score some of the rows. Leaving out the metrics of the probabilities makes it a few times faster."""
        return measure(
            self.actual[rows],
            self.key[rows],
            censored=self.censored[rows],
            probabilities=self.probabilities[rows] if probabilities else None,
            labels=self.labels[rows],
            p90=None if self.p90 is None else self.p90[rows],
            llms=None if self.llms is None else self.llms[rows],
            thresholds=self.thresholds,
            in_tokens=self.expected is not None,
        )

    def prompt_length_metrics(self, rows: Ints | slice = slice(None)) -> Metrics:
        """What ordering by the prompt's length gives on the same rows."""
        return measure(
            self.actual[rows],
            self.prompt_bytes[rows],
            censored=self.censored[rows],
            llms=None if self.llms is None else self.llms[rows],
            thresholds=self.thresholds,
            in_tokens=False,
        )


def open_model(ref: str | os.PathLike[str], variant: str | None = None, zoo: str | None = None) -> Model | BareModel:
    """Like `outlen.load`, but `ref` may also be an ONNX file."""
    path = Path(ref)
    if not (path.is_file() or (path.suffix == ".onnx" and not path.is_dir())):
        return load(ref, variant=variant, zoo=zoo)
    model = BareModel(path)
    if variant not in (None, model.variant):
        raise UsageError(f"{ref} is a {model.variant} model, so --variant {variant} does not apply. Leave it out.")
    if path.name == f"{model.variant}.onnx" and (path.parent / MANIFEST).is_file():
        # Its version knows the thresholds, and which prompts it was trained on.
        return load(path.parent.resolve(), variant=model.variant)
    return model


def predict_traces(model: Model | BareModel, traces: Sequence[Trace], keep_trained: bool = False) -> Predictions:
    """Predict for every trace that says something about length and that the model was not trained on."""
    return predict_alike([model], traces, keep_trained)[0]


def predict_alike(
    models: Sequence[Model | BareModel], traces: Sequence[Trace], keep_trained: bool = False, adapt: bool = False
) -> list[Predictions]:
    """Each model's predictions for the same rows: those that none of them was trained on.

    With `adapt`, the list begins with one more: those of a `Learner` over the first model.
    """
    if adapt and not isinstance(models[0], Model):
        raise UsageError("A bare ONNX file cannot adapt. Give a model's name or folder, or leave out --adapt.")
    usable = [trace for trace in traces if trace.usable]
    if not usable:
        raise OutlenError(
            f"None of the {len(traces):,} traces has an answer length. Run `outlen traces FILE` to see what they hold."
        )
    failed = len(traces) - len(usable)
    notes = [f"Left out {plural(failed, 'row')} that failed or had no answer length."] if failed else []
    unseen = unseen_rows(models, usable, keep_trained)
    who = "the model" if len(models) == 1 else "one of the models"
    if not unseen.rows:
        raise OutlenError(
            f"No row is left for a fair test: {who} was trained on the requests of all {len(usable):,} rows. "
            "Give newer traces, or pass --keep-trained (keep_trained=True in Python) for figures that flatter it."
        )
    if unseen.known and keep_trained:
        notes.append(f"Kept {plural(unseen.known, 'row')} whose requests {who} was trained on. They flatter it.")
    elif unseen.known:
        notes.append(f"Left out {unseen.known:,} of {len(usable):,} rows: {who} was trained on their requests.")
    notes += unseen.notes
    found = [
        _predictions(model, unseen, overlap, failed, notes)
        for model, overlap in zip(models, unseen.overlaps, strict=True)
    ]
    if adapt:
        found.insert(0, _predictions(models[0], unseen, unseen.overlaps[0], failed, notes, adapts=True))
    return found


@dataclass(frozen=True)
class Unseen:
    """Traces, divided by whether any of several models was trained on them."""

    rows: list[Trace]  # those to score
    trained: list[Trace]  # the others
    known: int  # how many traces a model's hashes name
    overlaps: list[Overlap]  # each model's own
    notes: list[str]  # on the models that have no hashes here


def unseen_rows(
    models: Sequence[Model | BareModel], traces: Sequence[Trace], keep_trained: bool = False, strict: bool = False
) -> Unseen:
    """Leave out the traces that any of the models was trained on, by its hashes or else by date.

    Dates only say what may have been trained on. So where they would leave no row they are ignored, unless `strict`.
    """
    overlaps = [_overlap(model, traces) for model in models]
    known = np.any([overlap.seen & overlap.exact for overlap in overlaps], axis=0)
    possible = np.any([overlap.seen for overlap in overlaps], axis=0)
    by_date = not keep_trained and (strict or not possible.all())
    if keep_trained:
        skipped = np.zeros(len(traces), bool)
    elif by_date:
        skipped = possible
    else:
        skipped = known
    notes = []
    for model, overlap in zip(models, overlaps, strict=True):
        notes += overlap_notes(_name(model), overlap, by_date)
    return Unseen(list(compress(traces, ~skipped)), list(compress(traces, skipped)), int(known.sum()), overlaps, notes)


def _overlap(model: Model | BareModel, traces: Sequence[Trace]) -> Overlap:
    if isinstance(model, Model):
        return find_overlap(model.found, traces)
    return Overlap(seen=np.zeros(len(traces), bool), unknown=np.ones(len(traces), bool), exact=False)


def overlap_notes(name: str, overlap: Overlap, by_date: bool = True) -> list[str]:
    """What to say of a model whose prompt hashes are not here. `by_date` is whether older rows were left out."""
    if overlap.exact:
        return []
    notes = []
    if by_date and (older := int(overlap.seen.sum())):
        notes.append(
            f"Left out {plural(older, 'row')} from before {name} was trained: its training prompts are not known here."
        )
    doubtful = overlap.unknown if by_date else overlap.unknown | overlap.seen
    if unknown := int(doubtful.sum()):
        notes.append(
            f"The overlap is unknown: {name} may have been trained on {unknown:,} of these rows, which would flatter "
            "it. Use traces that are dated after its training, or run this where it was trained."
        )
    return notes


def llms_of(traces: Sequence[Trace]) -> Ints | None:
    """A number for each row's LLM and thinking setting, or None if all rows share them."""
    numbers: dict[tuple[str, bool | None], int] = {}
    found = [numbers.setdefault((llm_key(t.model or ""), t.wants_thinking), len(numbers)) for t in traces]
    return np.array(found, np.intp) if len(numbers) > 1 else None


def _name(model: Model | BareModel) -> str:
    return model.found.describe() if isinstance(model, Model) else str(model.path)


def _predictions(
    model: Model | BareModel, unseen: Unseen, overlap: Overlap, failed: int, notes: list[str], adapts: bool = False
) -> Predictions:
    rows = unseen.rows
    outputs = _predict(model, rows, adapts) if isinstance(model, Model) else model.run(trace.prompt for trace in rows)
    if not all(np.isfinite(values).all() for values in outputs.values()):
        raise OutlenError(f"{_name(model)} predicted NaN or infinity for some prompts. Export or train it again.")
    probabilities, expected = outputs["probabilities"], outputs.get("expected_tokens")
    if expected is None:
        notes = [*notes, f"{_name(model)} predicts no lengths, so it orders requests by the probability of long."]
    thresholds = model.manifest.thresholds if isinstance(model, Model) else model.thresholds
    return Predictions(
        traces=rows,
        actual=np.array([trace.output_tokens for trace in rows], float),
        censored=np.array([trace.censored for trace in rows]),
        prompt_bytes=np.array([len(trace.prompt.encode("utf-8", "replace")) for trace in rows], float),
        llms=llms_of(rows),
        key=probabilities[:, 2] if expected is None else expected,
        probabilities=probabilities,
        labels=outputs.get("label", probabilities.argmax(axis=1)),
        expected=expected,
        p90=outputs.get("p90_tokens"),
        thresholds=thresholds,
        manifest=model.manifest if isinstance(model, Model) else None,
        subject=Subject(
            model=f"{_name(model)}, adapting" if adapts else _name(model),
            variant=model.variant,
            thresholds=thresholds,
            rows=len(rows),
            trained_on_rows=int(overlap.seen.sum()) if overlap.exact else None,
            left_out=LeftOut(failed, len(unseen.trained)),
        ),
        notes=list(notes),
        trained_traces=unseen.trained,
    )


def _predict(model: Model, traces: Sequence[Trace], adapts: bool) -> dict[str, Floats]:
    # No max_tokens: a cut-off answer is as long as its cap, so a clamped prediction would be scored on its own input.
    found = _replay(Learner(model), traces) if adapts else model.predict_many(traces, max_tokens=0)
    return {
        "label": np.array([LABELS.index(prediction.label) for prediction in found], float),
        "probabilities": np.array([prediction.probabilities for prediction in found]),
        "expected_tokens": np.array([prediction.expected_tokens for prediction in found]),
        "p90_tokens": np.array([prediction.p90_tokens for prediction in found]),
    }


def _replay(learner: Learner, traces: Sequence[Trace]) -> list[Prediction]:
    """Predict for each trace in order of arrival, having learnt from the answers that had come by then.

    Unless all have a time and a latency, they are taken in the order given, with each answer a few requests late.
    """
    arrivals = [trace.timestamp or 0.0 for trace in traces]
    ends = [arrival + (trace.latency_ms or 0) / 1000 for arrival, trace in zip(arrivals, traces, strict=True)]
    if not all(arrivals) or any(trace.latency_ms is None for trace in traces):
        arrivals = [float(at) for at in range(len(traces))]
        ends = [arrival + _ANSWERS_LATE for arrival in arrivals]
    found: dict[int, Prediction] = {}
    running: list[tuple[float, int]] = []
    for at in sorted(range(len(traces)), key=arrivals.__getitem__):
        while running and running[0][0] < arrivals[at]:
            answered = traces[heapq.heappop(running)[1]]
            learner.learn(answered, answered.output_tokens, answered.censored, client=answered.client)
        found[at] = learner.predict(traces[at], max_tokens=0, client=traces[at].client)
        heapq.heappush(running, (ends[at], at))
    return [found[at] for at in range(len(traces))]


def context_tokens(predictions: Predictions) -> Floats:
    """The size of each request's whole context: the backend's count, or else a token for four characters."""
    sizes = [
        trace.prompt_tokens or (trace.context_chars or len(trace.prompt) + len(trace.system or "")) // 4
        for trace in predictions.traces
    ]
    return np.array([max(size, 1) for size in sizes], float)


def token_caps(predictions: Predictions) -> Floats:
    """Each request's `max_tokens`, or infinity."""
    return np.array([trace.max_tokens or np.inf for trace in predictions.traces], float)
