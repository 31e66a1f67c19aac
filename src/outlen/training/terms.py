"""What the text graph sees in the training prompts, as a sparse matrix to fit word weights on."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from outlen.graph.builder import Graph
from outlen.graph.reader import (
    FEATURE_NAMES,
    MOST_TERMS,
    SHAPE_NAMES,
    VIEWS,
    WINDOW,
    Words,
    cues,
    read,
)
from outlen.graph.tokens import INPUT, term_keys
from outlen.inference.model import onnx_session, utf8_window
from outlen.training.arrays import Floats, Ints
from outlen.training.encoder import WordVectors
from outlen.zoo.manifest import Tensor

FEWEST_PROMPTS = 3
"""A term gets a weight of its own only when this many unrelated prompts have it, so one conversation's words don't."""

# How much of the score each view is expected to explain, before any data. Chosen by cross-validation.
_VIEW_VARIANCE = np.array([0.75, 0.6, 0.25, 0.17])
_FAMILY_VARIANCE = np.array([0.1, 0.08, 0.04, 0.03])
_VECTOR_VARIANCE = np.array([0.12, 0.08, 0.02, 0.02])
_BATCH = 2000


@dataclass(frozen=True)
class Terms:
    keys: NDArray[np.int64]
    matrix: sparse.csr_array  # [prompts, columns]; a column is a term, a family or a word-vector direction, in one view
    variance: Floats  # the prior variance of each column's weight
    view: NDArray[np.intp]  # of each column
    members: sparse.csr_array  # [terms * views, columns]: which columns add up to a term's weight in a view
    shape: Floats  # [prompts, len(SHAPE_NAMES)]

    def words(self, weights: Floats) -> Words:
        return Words(self.keys, (self.members @ weights).reshape(-1, len(VIEWS)).astype(np.float32))

    def view_scores(self, rows: NDArray[np.bool_], weights: Floats) -> Floats:
        by_view = weights[:, None] * (self.view[:, None] == np.arange(len(VIEWS)))
        return np.asarray(self.matrix[rows] @ by_view.astype(np.float32))


def feed(prompt: str) -> dict[str, NDArray[np.uint8]]:
    return {INPUT.name: np.frombuffer(utf8_window(prompt, WINDOW), np.uint8)}


def text_features(words: Words, prompts: Iterable[str]) -> Floats:
    """Exactly what the trees of a model with these word weights get."""
    g = Graph()
    output = Tensor(read(g, words).features, "float32", (1, len(FEATURE_NAMES)))
    session = onnx_session(g.finish([INPUT], [output]), "The feature graph")
    return np.concatenate([session.run(None, feed(prompt))[0] for prompt in prompts])


@functools.cache
def _families() -> list[list[int]]:
    lists = [[term.replace("_", " ") for term in terms.split()] for terms in cues()["families"].values()]
    keys = term_keys(term for terms in lists for term in terms)
    return [sorted({keys[term] for term in terms}) for terms in lists]


def read_terms(prompts: Sequence[str], family: Ints, vectors: WordVectors | None = None) -> Terms:
    g = Graph()
    reading = read(g)
    outputs = [
        Tensor(reading.terms, "int64", ("terms",)),
        Tensor(reading.attention, "float32", (len(VIEWS), "T")),
        Tensor(reading.gains, "float32", (1, len(VIEWS))),
        Tensor(reading.shape, "float32", (1, len(SHAPE_NAMES))),
    ]
    session = onnx_session(g.finish([INPUT], outputs), "The feature graph")

    # Two passes, since keeping every prompt's tokens until the vocabulary is known would take gigabytes.
    vectors = vectors or WordVectors(np.zeros(0, np.int64), np.zeros((0, 0)))
    related = np.split(np.argsort(family, kind="stable"), np.flatnonzero(np.diff(np.sort(family))) + 1)
    found = (np.hstack([session.run([reading.terms], feed(prompts[at]))[0] for at in some]) for some in related)
    keys, rarity = _vocabulary([np.unique(terms) for terms in found], vectors)
    members = _members(keys, rarity > 0, vectors)
    blocks, shapes = [], []
    for start in range(0, len(prompts), _BATCH):
        runs = [session.run(None, feed(prompt)) for prompt in prompts[start : start + _BATCH]]
        blocks.append(_occurrences(runs, keys) @ members)
        shapes += [run[3] for run in runs]
    matrix = sparse.vstack(blocks, format="csr")

    # Scale each view's prior so that it explains its share whatever the prompts' lengths are.
    energy = sum(np.bincount(b.indices, b.data**2, matrix.shape[1]) for b in blocks) / len(prompts)
    own = np.repeat(rarity[rarity > 0] ** 2, len(VIEWS)).reshape(-1, len(VIEWS))
    shared = np.ones((len(_families()), len(VIEWS)))
    directions = np.ones((vectors.vectors.shape[1], len(VIEWS)))
    energies = np.split(np.reshape(energy, (-1, len(VIEWS))), [len(own), len(own) + len(shared)])
    own *= _VIEW_VARIANCE / np.maximum((own * energies[0]).sum(axis=0), 1)
    shared *= _FAMILY_VARIANCE / np.maximum(energies[1].sum(axis=0), 0.1)
    directions *= _VECTOR_VARIANCE / np.maximum(energies[2].sum(axis=0), 0.1)
    variance = np.vstack([own, shared, directions]).ravel()
    return Terms(keys, matrix, variance, np.arange(len(variance)) % len(VIEWS), members, np.concatenate(shapes))


def _vocabulary(of_families: list[NDArray[np.int64]], vectors: WordVectors) -> tuple[NDArray[np.int64], Floats]:
    """Sorted keys and their inverse document frequencies, which are 0 for a term with no weight of its own."""
    seen, counts = np.unique(np.concatenate(of_families), return_counts=True)
    common = np.argsort(-counts, kind="stable")[:MOST_TERMS]
    common = common[counts[common] >= FEWEST_PROMPTS]
    keys = np.union1d(seen[common], np.concatenate([*_families(), vectors.keys]))
    rarity = np.zeros(len(keys))
    rarity[np.searchsorted(keys, seen[common])] = 1 + np.log(len(of_families) / counts[common])
    return keys, rarity


def _members(keys: NDArray[np.int64], has_own: NDArray[np.bool_], vectors: WordVectors) -> sparse.csr_array:
    groups = [*np.flatnonzero(has_own)[:, None], *(np.searchsorted(keys, family) for family in _families())]
    terms = np.concatenate(groups).astype(np.int32)
    columns = np.repeat(np.arange(len(groups), dtype=np.int32), [len(group) for group in groups])
    of_terms = sparse.coo_array((np.ones(len(terms), np.float32), (terms, columns)), shape=(len(keys), len(groups)))
    placed = np.zeros((len(keys), vectors.vectors.shape[1]), np.float32)
    placed[np.searchsorted(keys, vectors.keys)] = vectors.vectors
    of_terms = sparse.hstack([of_terms, sparse.coo_array(placed)])
    return sparse.kron(of_terms, sparse.eye_array(len(VIEWS), dtype=np.float32), format="csr")


def _occurrences(runs: list[list[NDArray[np.generic]]], keys: NDArray[np.int64]) -> sparse.csr_array:
    """[prompts, terms * views]: the attention that each term gets."""
    terms = np.hstack([run[0].reshape(2, -1) for run in runs])
    attention = np.hstack([np.multiply(run[1], run[2].T) for run in runs])
    prompt = np.repeat(np.arange(len(runs), dtype=np.int32), [run[1].shape[1] for run in runs])
    at = np.minimum(np.searchsorted(keys, terms), len(keys) - 1)
    kind, view, token = np.nonzero((keys[at] == terms)[:, None] & (attention > 0))
    columns = (at[kind, token] * len(VIEWS) + view).astype(np.int32)
    return sparse.csr_array((attention[view, token], (prompt[token], columns)), (len(runs), len(keys) * len(VIEWS)))
