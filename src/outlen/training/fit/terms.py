"""What the graph sees in the training texts, as a sparse matrix to fit word weights on."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from outlen.evaluation.metrics import Flags, Floats, Ints
from outlen.model.engines.runtimes import onnx_session
from outlen.model.feature_sets import utf8_window
from outlen.model.graph.builder import Graph
from outlen.model.graph.reader import MOST_TERMS, VIEWS, WINDOW, Words, cues, read
from outlen.model.graph.request import read_cues, read_names
from outlen.model.graph.tokens import INPUT, term_keys
from outlen.training.data.split import numbered
from outlen.training.recipes.encoder import WordVectors
from outlen.zoo.manifest import Tensor

FEWEST_PROMPTS = 3
"""A term gets a weight of its own only when this many unrelated prompts have it, so one conversation's words don't."""

_MARKERS = 4  # terms that get a weight, of those that are always found together in system prompts

# How much of the score each view is expected to explain, before any data. Chosen by cross-validation.
_VIEW_VARIANCE = np.array([0.75, 0.6, 0.25, 0.17])
_WORD_FAMILY_VARIANCE = np.array([0.1, 0.08, 0.04, 0.03])
_VECTOR_VARIANCE = np.array([0.12, 0.08, 0.02, 0.02])
_BATCH = 2000


@dataclass(frozen=True)
class Terms:
    """A row is a distinct text. A column is a term, a word family or a word-vector direction, in one view.

    Columns are scaled so that every weight has a prior variance of 1. Every text has a value in each direction, so
    those last columns are kept apart, in a dense array.
    """

    keys: NDArray[np.int64]
    views: int
    matrix: sparse.csr_array
    directions: Floats
    members: sparse.csr_array  # [terms * views, columns]: which columns add up to a term's weight in a view
    shape: Floats  # [texts, len(SHAPE_NAMES)], or no columns for a list of names
    cues: Floats  # [texts, len(CUES)], likewise
    of_example: Ints

    @property
    def entries(self) -> Ints:
        """How many numbers each example's row of `matrix` holds."""
        return np.asarray(np.diff(self.matrix.indptr)[self.of_example])

    def words(self, weights: Floats) -> Words:
        """The word table that these weights on the columns come to."""
        return Words(self.keys, (self.members @ weights).reshape(-1, self.views).astype(np.float32))

    def view_scores(self, examples: Flags, weights: Floats) -> Floats:
        """[examples, views]: the word scores that these weights give."""
        texts, places = np.unique(self.of_example[examples], return_inverse=True)
        by_view = weights[:, None] * np.tile(np.eye(self.views), (len(weights) // self.views, 1))
        on_terms, on_directions = np.split(by_view.astype(np.float32), [self.matrix.shape[1]])
        return np.asarray(self.matrix[texts] @ on_terms + self.directions[texts] @ on_directions)[places]


@functools.cache
def _word_families() -> list[list[int]]:
    """The keys of each group of related words, such as those that ask for brevity, which share a weight."""
    lists = [[term.replace("_", " ") for term in terms.split()] for terms in cues()["families"].values()]
    keys = term_keys(term for terms in lists for term in terms)
    return [sorted({keys[term] for term in terms}) for terms in lists]


class _Text(NamedTuple):
    """What the graph reads in one text. A list of names has no shape or cues."""

    terms: NDArray[np.int64]
    attention: Floats
    gains: Floats
    shape: Floats = np.zeros((1, 0))
    cues: Floats = np.zeros((1, 0))


def _reader(names: bool) -> Callable[[str], _Text]:
    """A function that runs the model's own graph on a text, so that training sees just what predicting does."""
    g = Graph()
    reading = read_names(g) if names else read(g)
    floats = [reading.attention, reading.gains]
    if not names:
        floats += [reading.shape, read_cues(g, reading, "cues")]
    outputs = [Tensor(name, "float32", (f"{name}_rows", f"{name}_columns")) for name in floats]
    session = onnx_session(g.finish([INPUT], [Tensor(reading.terms, "int64", ("T",)), *outputs]), "The feature graph")
    return lambda text: _Text(*session.run(None, {INPUT.name: np.frombuffer(utf8_window(text, WINDOW), np.uint8)}))


def read_terms(
    texts: Sequence[str], family: Ints, vectors: WordVectors | None = None, names: bool = False, shared: bool = False
) -> Terms:
    """Choose a vocabulary, and build the matrix of the texts. `texts` and `family` have an entry for each example.

    With `names`, each text is a list of names. With `shared`, many conversations have the same text, as with system
    prompts, so only its `_markers` get weights.
    """
    distinct, of_example = list(dict.fromkeys(texts)), numbered(texts)
    views = 1 if names else len(VIEWS)
    read_text = functools.lru_cache(maxsize=256)(_reader(names))
    vectors = vectors or WordVectors(np.zeros(0, np.int64), np.zeros((0, 0)))

    # Two passes, since keeping every text's tokens until the vocabulary is known would take gigabytes.
    of_families = _terms_by_family(read_text, distinct, of_example, family)
    if shared:
        markers = _markers([np.unique(read_text(text).terms) for text in distinct if text])
        of_families = [
            np.array([term for term in terms.tolist() if term in markers], np.int64) for terms in of_families
        ]
    keys, rarity = _vocabulary(of_families, vectors)
    members = _members(keys, rarity > 0, vectors, views)
    blocks, shapes, marks = [], [], []
    for start in range(0, len(distinct), _BATCH):
        batch = [read_text(text) for text in distinct[start : start + _BATCH]]
        blocks.append(_occurrences(batch, keys, views) @ members)
        shapes += [text.shape for text in batch]
        marks += [text.cues for text in batch]

    energy = sum(np.bincount(block.indices, block.data**2, members.shape[1]) for block in blocks) / len(distinct)
    deviations = np.sqrt(_variances(np.reshape(energy, (-1, views)), rarity[rarity > 0])).astype(np.float32)
    for block in (*blocks, members):
        block.data *= deviations[block.indices]
    first = members.shape[1] - views * vectors.vectors.shape[1]  # of the directions' columns
    directions = np.vstack([block[:, first:].toarray() for block in blocks])
    blocks = [block[:, :first] for block in blocks]
    matrix = sparse.vstack(blocks, format="csr")
    return Terms(keys, views, matrix, directions, members, np.vstack(shapes), np.vstack(marks), of_example)


def _terms_by_family(
    read_text: Callable[[str], _Text], distinct: Sequence[str], of_example: Ints, family: Ints
) -> list[NDArray[np.int64]]:
    """The different terms in each family's texts."""
    starts = np.flatnonzero(np.diff(np.sort(family))) + 1
    found = []
    for texts in np.split(of_example[np.argsort(family, kind="stable")], starts):
        found.append(np.unique(np.hstack([read_text(distinct[at]).terms for at in set(texts.tolist())])))
    return found


def _markers(of_texts: list[NDArray[np.int64]]) -> set[int]:
    """A few terms that tell these texts apart, so that a secret in a shared text cannot be looked up in the weights.

    A term that every text has is left out. Of terms that are in just the same texts, the smallest keys are kept, which
    are those of the shortest tokens.
    """
    places: dict[int, list[int]] = defaultdict(list)
    for number, terms in enumerate(of_texts):
        for term in terms.tolist():
            places[term].append(number)
    together: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for term in sorted(places):
        if len(places[term]) < len(of_texts):
            together[tuple(places[term])].append(term)
    return {term for terms in together.values() for term in terms[:_MARKERS]}


def _variances(energy: Floats, rarity: Floats) -> Floats:
    """Each column's prior, such that a view explains its share of the score whatever the texts' lengths are."""
    views = energy.shape[1]
    own, shared, directions = np.split(energy, [len(rarity), len(rarity) + len(_word_families())])
    rare = rarity[:, None] ** 2
    variances = [
        rare * _VIEW_VARIANCE[:views] / np.maximum((rare * own).sum(axis=0), 1),
        np.ones_like(shared) * _WORD_FAMILY_VARIANCE[:views] / np.maximum(shared.sum(axis=0), 0.1),
        np.ones_like(directions) * _VECTOR_VARIANCE[:views] / np.maximum(directions.sum(axis=0), 0.1),
    ]
    return np.vstack(variances).ravel()


def _vocabulary(of_families: list[NDArray[np.int64]], vectors: WordVectors) -> tuple[NDArray[np.int64], Floats]:
    """Sorted keys and their inverse document frequencies, which are 0 for a term with no weight of its own."""
    seen, counts = np.unique(np.concatenate(of_families), return_counts=True)
    common = np.argsort(-counts, kind="stable")[:MOST_TERMS]
    common = common[counts[common] >= FEWEST_PROMPTS]
    keys = np.union1d(seen[common], np.concatenate([*_word_families(), vectors.keys]))
    rarity = np.zeros(len(keys))
    rarity[np.searchsorted(keys, seen[common])] = 1 + np.log(len(of_families) / counts[common])
    return keys, rarity


def _members(keys: NDArray[np.int64], has_own: NDArray[np.bool_], vectors: WordVectors, views: int) -> sparse.csr_array:
    """Build `Terms.members`, before scaling."""
    groups = [*np.flatnonzero(has_own)[:, None], *(np.searchsorted(keys, family) for family in _word_families())]
    terms = np.concatenate(groups).astype(np.int32)
    columns = np.repeat(np.arange(len(groups), dtype=np.int32), [len(group) for group in groups])
    of_terms = sparse.coo_array((np.ones(len(terms), np.float32), (terms, columns)), shape=(len(keys), len(groups)))
    placed = np.zeros((len(keys), vectors.vectors.shape[1]), np.float32)
    placed[np.searchsorted(keys, vectors.keys)] = vectors.vectors
    of_terms = sparse.hstack([of_terms, sparse.coo_array(placed)])
    return sparse.kron(of_terms, sparse.eye_array(views, dtype=np.float32), format="csr")


def _occurrences(texts: list[_Text], keys: NDArray[np.int64], views: int) -> sparse.csr_array:
    """[texts, terms * views]: the attention that each term gets."""
    terms = np.hstack([text.terms.reshape(2, -1) for text in texts])
    attention = np.hstack([text.attention * text.gains.T for text in texts])
    prompt = np.repeat(np.arange(len(texts), dtype=np.int32), [text.attention.shape[1] for text in texts])
    at = np.minimum(np.searchsorted(keys, terms), len(keys) - 1)
    kind, view, token = np.nonzero((keys[at] == terms)[:, None] & (attention > 0))
    columns = (at[kind, token] * views + view).astype(np.int32)
    return sparse.csr_array((attention[view, token], (prompt[token], columns)), (len(texts), len(keys) * views))
