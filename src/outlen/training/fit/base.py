"""The base: the model that training starts from, and which rows it can fairly be judged on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx
from onnx.numpy_helper import to_array

from outlen.common.home import DEFAULT_MODEL
from outlen.errors import OutlenError
from outlen.evaluation.metrics import Flags, Ints
from outlen.evaluation.predictions import overlap_notes
from outlen.model.graph.reader import Words
from outlen.model.graph.tokens import INPUT
from outlen.traces.grouping import MIN_FAMILIES
from outlen.traces.record import Trace
from outlen.training.fit.trees import Forest
from outlen.training.fit.variants import READERS, REQUEST, TEXT, TRAINED, Ranker
from outlen.training.settings import TrainOptions
from outlen.zoo.hashes import find_overlap
from outlen.zoo.resolve import Found, resolve
from outlen.zoo.version import read_file


@dataclass(frozen=True)
class Base:
    found: Found
    rankers: dict[str, Ranker]  # by variant


def open_base(settings: TrainOptions) -> Base | None:
    """Read the base that `settings` names. None means training from scratch."""
    if settings.base is None or settings.base.lower() == "none":
        return None
    return _read(resolve(settings.base, settings.zoo))


def choose_base(
    named: Base | None, rows: Sequence[Trace], block: Ints, measured: Flags, settings: TrainOptions, notes: list[str]
) -> tuple[Base | None, Flags]:
    """The base to start from, and the rows that may be scored with it. The reasons are added to `notes`.

    That is the `named` one, unless it was trained on so many of the rows that too few are left to judge it on.
    """
    if named is None:
        return None, measured
    scored = _exclude_overlap(named, rows, block, measured, notes)
    if scored is not None:
        return named, scored
    if fallback := _fallback_for(named, settings):
        scored = _exclude_overlap(fallback, rows, block, measured, notes)
        if scored is not None:
            return fallback, scored
    notes.append("This run starts from scratch.")
    return None, measured


def _exclude_overlap(base: Base, rows: Sequence[Trace], block: Ints, measured: Flags, notes: list[str]) -> Flags | None:
    """The measured rows that are new to `base`, or None if they are too few to judge it on."""
    overlap = find_overlap(base.found, rows)
    seen = overlap.seen & measured
    # A conversation that only opens like one of the base's, with "hi" for one, is still new to it.
    mostly_new = np.bincount(block, seen) <= np.bincount(block) / 2
    scored: Flags = measured & ~seen & mostly_new[block]
    enough = len(set(block[scored])) >= MIN_FAMILIES and scored.sum() >= measured.sum() / 4
    was = "was" if overlap.exact else "may have been"
    fact = f"{base.found.ref} {was} trained on the requests of {seen.sum():,} of these {len(seen):,} rows"
    if overlap.exact and not enough:
        notes.append(f"{fact}. Too few are left to judge it on, so it is not the base.")
        return None
    notes.append(f"The base is {base.found.describe()}.")
    if not enough:  # dates alone are no reason to turn down the base that was asked for
        notes += overlap_notes(base.found.ref, overlap, by_date=False)
        return measured
    if seen.any():
        notes.append(f"{fact}. Those are learned from, but left out of every score.")
    notes += overlap_notes(base.found.ref, replace(overlap, seen=np.zeros_like(seen)))
    return scored


def _fallback_for(base: Base, settings: TrainOptions) -> Base | None:
    """The first version of the default model, if `base` is a later one that the user did not ask for by number.

    The first saw no conversations and little of any one domain, so it can be judged on traces that later ones can't.
    """
    first = f"{DEFAULT_MODEL}:1"
    if base.found.ref.startswith(f"{DEFAULT_MODEL}:") and base.found.ref != first and ":" not in str(settings.base):
        return _read(resolve(first))
    return None


def _read(found: Found) -> Base:
    rankers = {}
    for name, variant in found.manifest.variants.items():
        if ranker := read_ranker(read_file(found.path, found.manifest, variant.file)):
            rankers[name] = ranker
    if REQUEST.variant not in found.manifest.variants and TEXT.variant in rankers:
        rankers[REQUEST.variant] = rankers[TEXT.variant].widened(REQUEST)
    if missing := [one.variant for one in TRAINED if one.variant not in rankers]:
        raise OutlenError(
            f"{found.describe()} cannot be a base: its {missing[-1]} variant was not made by a release of `outlen "
            "train` that this one knows. Upgrade outlen, name another --base, or use --base none."
        )
    return Base(found, rankers)


def read_ranker(graph: bytes) -> Ranker | None:
    """The ranker inside an exported file, or None if this release would not compute its features the same way."""
    model = onnx.load_from_string(graph)
    constants = {tensor.name: to_array(tensor) for tensor in model.graph.initializer}
    nodes = {node.name: node for node in model.graph.node}
    metadata = {item.key: item.value for item in model.metadata_props}
    feature_set = READERS.get((metadata.get("feature_set", ""), metadata.get("reader", "")))
    if feature_set is None or "trees" not in nodes:
        return None

    def words(text: str) -> Words:
        table = "word" if text == INPUT.name else text
        keys = next(item.ints for item in nodes[f"{table}_rows"].attribute if item.name == "keys_int64s")
        weights = constants[f"{table}_weights"][1:] * constants[f"{table}_steps"]
        return Words(np.array(keys, np.int64)[: len(weights)], weights)

    trees = Forest.of_node(nodes["trees"]).first_target()
    tables = {text: words(text) for text in feature_set.no_words}
    linear = constants["score_weights"][:, 0].astype(float)
    linear = np.pad(linear, (0, len(feature_set.names) - len(linear)))  # an earlier reader lacks the last features
    return Ranker(feature_set, tables, linear, (trees,) if trees else ())
