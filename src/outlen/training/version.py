"""From traces to a version of a model, in memory. Nothing here writes a file or starts an MLflow run."""

import dataclasses
import hashlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from itertools import compress
from typing import Any

import msgspec
import numpy as np
import xgboost
from msgspec.structs import replace

import outlen
from outlen.common.display import plural
from outlen.common.home import BUNDLED, DEFAULT_MODEL
from outlen.common.times import now
from outlen.evaluation.metrics import Flags, Ints, known_classes
from outlen.model.model import Model
from outlen.protocols.requests.llm_names import public_name
from outlen.protocols.requests.tables import TABLES
from outlen.traces.grouping import families, request_key
from outlen.traces.record import Trace
from outlen.training import files
from outlen.training.data import cautions
from outlen.training.data.cleaning import clip_runaways, outdated_replays, usable_rows
from outlen.training.data.examples import Examples, arrange
from outlen.training.data.split import Split, split_rows, stretches, sufficiency
from outlen.training.fit.base import Base, choose_base, open_base
from outlen.training.fit.fitting import Fit, fit
from outlen.training.fit.labels import thinking_defaults
from outlen.training.fit.tuning import open_study
from outlen.training.fit.variants import TRAINED
from outlen.training.held_out import baseline_scores, model_scores, reference_scores
from outlen.training.settings import TrainOptions
from outlen.zoo.hashes import data_fingerprint, find_overlap, hashed, pack_hashes, prompt_hashes
from outlen.zoo.manifest import HASHES, Data, Manifest, Scales, Scores, Variant
from outlen.zoo.resolve import Found, resolve
from outlen.zoo.version import identity, seal

ESTIMATED = "model-labelled"
"""Rows with this `count_source` are learned from, but never scored or calibrated on."""
_LIBRARIES = ("numpy", "scipy", "scikit-learn", "onnx", "onnxmltools", "onnxruntime", "optuna")


@dataclass(frozen=True)
class Hashes:
    """Hashes of the requests that a model learned from. They can confirm a prompt, so they are not among its files."""

    own: bytes  # and a bundled base's, which are public
    inherited: bytes = b""  # a private base's, which are never published


@dataclass(frozen=True)
class Trained:
    """A version that has not been saved."""

    manifest: Manifest
    files: Mapping[str, bytes]  # all of them, with the card and the manifest
    hashes: Hashes | None = None
    held_out: Sequence[Trace] = ()
    trials: Sequence[Mapping[str, Any]] = ()
    notes: tuple[str, ...] = ()

    def named(self, name: str) -> "Trained":
        """The same model under another name. Only the manifest and the card change."""
        manifest, sealed = seal(replace(self.manifest, name=name, domain=name), self.files)
        return dataclasses.replace(self, manifest=manifest, files=sealed)

    def model(self, variant: str | None = None) -> Model:
        """Load one variant, or the default, from memory."""
        hashes = {HASHES: self.hashes.own + self.hashes.inherited} if self.hashes else {}
        return Model.from_files(self.manifest, {**self.files, **hashes}, variant)


def fit_version(
    traces: Sequence[Trace], settings: TrainOptions, say: Callable[[str], None] = lambda _: None
) -> Trained:
    """Split the traces, fit every variant on one part, and score them on the other. `say` is told of each stage.

    With `settings.held_out` at 0, every trace is learned from, and the manifest has no scores.
    """
    named_base = open_base(settings)
    rows = usable_rows(traces, keep_order=settings.split == "time")
    measured = np.array([trace.count_source != ESTIMATED for trace in rows], bool)
    real, unusable = list(compress(rows, measured)), len(traces) - len(rows)
    warnings = cautions.check_traces(real, sufficiency(real, settings.split), unusable, settings.whole_thresholds)
    notes = []
    if unusable:
        notes.append(f"Left out {plural(unusable, 'trace')} that failed or had no token count.")

    family, stretch = np.array(families(rows), np.intp), stretches(rows, settings.split)
    block = family if stretch is None else stretch
    base, scored = choose_base(named_base, rows, block, measured, settings, notes)
    split = split_rows(rows, block, measured, scored, settings)
    outdated = outdated_replays(rows, scored)
    warnings += cautions.about_replays(outdated, [one.variant for one in TRAINED if not one.whole_request])

    fingerprint = data_fingerprint(rows)
    study = open_study(settings, _study_fingerprint(fingerprint, base, settings))
    known = _known_thinking(named_base, split.where(~split.held))
    examples = _training_examples(split, family, stretch, outdated, known, settings)
    fitted = fit(examples, base, known, study, settings, say)
    if len(fitted.scales.llm) > 1:
        notes.append("The traces mix LLMs. In the scores, the models are told each row's LLM; the baselines are not.")

    say("Exporting and scoring")
    manifest = _manifest_of(fitted, split, fingerprint, named_base, base, settings)
    testing = split.where(split.tested)
    contents = files.contents_of(fitted, manifest, testing)
    metrics = {}
    if testing:
        references = _references(named_base)
        metrics = _variant_scores(manifest, contents, split, outdated)
        metrics |= reference_scores(references, split, manifest.thresholds, notes)
        metrics |= baseline_scores(split, manifest.thresholds)
        names = {key: found.ref for key, found in references.items()}
        warnings += cautions.about_scores(metrics, fitted.default_variant, names)
    manifest, sealed = seal(replace(manifest, metrics=metrics, warnings=tuple(warnings)), contents)
    hashes = _hashes(split.where(~split.held), base if fitted.keeps_base else None)
    return Trained(manifest, sealed, hashes, testing, fitted.trials, tuple(notes))


def _study_fingerprint(data: str, base: Base | None, settings: TrainOptions) -> str:
    """A hash of all that must be equal for two tuning trials' scores to be comparable."""
    base_identity = identity(base.found.manifest) if base else None
    run = (data, settings.seed, base_identity, outlen.__version__)
    return hashlib.sha256(msgspec.json.encode([run, settings.held_out, settings.source_weights])).hexdigest()[:16]


def _training_examples(
    split: Split, family: Ints, stretch: Ints | None, outdated: Flags, known: Scales, settings: TrainOptions
) -> Examples:
    learned = ~split.held
    traces, _ = clip_runaways(split.where(learned))
    if stretch is not None:
        stretch = stretch[learned]
    return arrange(traces, family[learned], split.scored[learned], settings, stretch, outdated[learned], known)


def _manifest_of(
    fitted: Fit, split: Split, fingerprint: str, named_base: Base | None, base: Base | None, settings: TrainOptions
) -> Manifest:
    """The manifest of a fit, before its files and scores are known."""
    training = fitted.choices | {
        "base": base.found.ref if base else None,
        "seed": settings.seed,
        "trials": len(fitted.trials),
        "overlap_with_base": int(find_overlap(named_base.found, split.rows).seen.sum()) if named_base else 0,
    }
    credits = settings.credits
    if base and fitted.keeps_base:
        credits += base.found.manifest.credits
    libraries = {"xgboost": xgboost.__version__} | {name: version(name) for name in _LIBRARIES}
    variants = {
        name: files.calibrated_variant(one.ranker.feature_set.spec, one.heads) for name, one in fitted.variants.items()
    }
    manifest = new_manifest(split, fingerprint, settings, variants, fitted.default_variant, libraries)
    return replace(manifest, scales=fitted.scales, training=training, credits=tuple(dict.fromkeys(credits)))


def _variant_scores(
    manifest: Manifest, contents: Mapping[str, bytes], split: Split, outdated: Flags
) -> dict[str, Scores]:
    """Each exported variant's metrics. One that reads only the prompt is not scored on outdated replays."""
    scores = {}
    for one in TRAINED:
        rows = split.tested if one.whole_request else split.tested & ~outdated
        if rows.any():
            model = Model.from_files(manifest, contents, one.variant)
            scores[one.variant] = model_scores(model, split.where(rows), split.block[rows], manifest.thresholds)
    return scores


def _hashes(training: Sequence[Trace], base: Base | None) -> Hashes:
    own = hashed(map(request_key, training))
    inherited = prompt_hashes(base.found) if base else None
    if base is None or inherited is None:
        return Hashes(pack_hashes(own))
    if base.found.ref.startswith(BUNDLED):
        return Hashes(pack_hashes(np.concatenate([own, inherited])))
    return Hashes(pack_hashes(own), pack_hashes(inherited))


def _known_thinking(base: Base | None, traces: Sequence[Trace]) -> Scales:
    """Which LLMs think unasked, and what the base says that thinking does."""
    known = base.found.manifest.scales if base else Scales()
    habits = thinking_defaults(traces, TABLES["thinks_by_default"] | known.thinks_by_default)
    return Scales(thinking_on=known.thinking_on, thinking_tokens=known.thinking_tokens, thinks_by_default=habits)


def _references(base: Base | None) -> dict[str, Found]:
    """The models to show the result beside, by their key in the manifest's metrics."""
    general = resolve(DEFAULT_MODEL)
    if base and base.found.ref != general.ref:
        return {"base": base.found, "general": general}
    return {"general": general}


def new_manifest(
    split: Split,
    fingerprint: str,
    settings: TrainOptions,
    variants: dict[str, Variant],
    default_variant: str,
    libraries: dict[str, str],
) -> Manifest:
    """The part of a manifest that is the same however the model was fitted: its name, its variants and its data."""
    llms = Counter(public_name(trace.model) for trace in split.where(split.measured) if trace.model)
    return Manifest(
        name=settings.name,
        domain=settings.name,
        created=now(),
        description=settings.description,
        default_variant=default_variant,
        variants=variants,
        thresholds=settings.whole_thresholds,
        source_llms=tuple(name for name, _ in llms.most_common(100)),
        data=_describe(split, fingerprint, settings),
        weaknesses=settings.weaknesses,
        libraries={"outlen": outlen.__version__} | libraries,
    )


def _describe(split: Split, fingerprint: str, settings: TrainOptions) -> Data:
    traces = split.where(split.measured)
    lengths = np.array([trace.output_tokens for trace in traces], float)
    classes = known_classes(lengths, [trace.censored for trace in traces], settings.thresholds)
    counts = np.bincount(classes[classes >= 0], minlength=3)  # an answer that was cut off early has no class
    short, medium, long = (counts / max(counts.sum(), 1)).tolist()
    return Data(
        fingerprint=fingerprint,
        rows=len(split.rows),
        train_rows=int((~split.held).sum()),
        test_rows=int(split.tested.sum()),
        split=split.kind,
        sample=settings.sample,
        class_shares=(short, medium, long),
        censored_share=float(np.mean([trace.censored for trace in traces])),
        mean_tokens=float(lengths.mean()),
        median_tokens=float(np.median(lengths)),
        median_prompt_bytes=float(np.median([len(trace.prompt.encode("utf-8", "replace")) for trace in traces])),
    )
