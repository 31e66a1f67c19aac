"""Each variant as training sees it: its features, and the ranker that gives a score from them.

To change what a variant reads, give its FeatureSet a new `reader` id, add features only at the end, and leave the old
id in READERS. Published models then stay usable as a base, with their features computed the new way.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from outlen.evaluation.metrics import Floats, Ints
from outlen.model import feature_sets, lexical
from outlen.model.engines.runtimes import onnx_session
from outlen.model.graph import reader, request
from outlen.model.graph.builder import Graph
from outlen.model.graph.reader import NO_WORDS, SHAPE_NAMES, STATED, VIEWS, WINDOW, Words
from outlen.model.graph.tokens import INPUT
from outlen.model.tidy import tidy
from outlen.protocols.requests.shape import Shape
from outlen.training.fit.linear import Inputs, WordInput
from outlen.training.fit.terms import Terms, read_terms
from outlen.training.fit.trees import Forest
from outlen.training.recipes.encoder import WordVectors
from outlen.zoo.manifest import Tensor, Variant

Tables = Mapping[str, Words]
"""Word weights, by the name of the input that they read."""

# The prior variance of each text's word weights, against the prompt's. A system prompt or a list of tools is shared
# by many requests, so there are few different ones to learn from. The tool just called says most about what comes next.
_PRIORS = {"utf8": 1.0, "system": 0.25, "tools": 0.1, "last_tools": 4.0}


@dataclass(frozen=True)
class Corpus:
    """The training requests. Each different text is read once, however many requests and variants use it."""

    requests: Sequence[Shape]
    family: Ints
    vectors: WordVectors | None = None

    @functools.cached_property
    def terms(self) -> dict[str, Terms]:
        texts = [feature_sets.texts(shape) for shape in self.requests]
        return {
            name: read_terms(
                [str(tidy(one[name])) for one in texts],
                self.family,
                self.vectors if name == INPUT.name else None,
                names=name in request.NAME_LISTS,
                shared=name == "system",
            )
            for name in _PRIORS
        }

    @functools.cached_property
    def tool_use(self) -> Floats:
        """Each request's raw feature "tools in use", from the model's own graph."""
        g = Graph()
        request.read_request(g, REQUEST.no_words)
        session = onnx_session(g.finish(request.INPUTS, [Tensor("tool_use", "float32", (1, 1))]), "The feature graph")
        return np.array([session.run(None, REQUEST.feed(one))[0].item() if one.tools else 0 for one in self.requests])


@dataclass(frozen=True, eq=False)
class FeatureSet:
    """What one variant reads, and how."""

    variant: str
    reader: str  # written into the ONNX file
    spec: Variant
    names: Sequence[str]  # of the features
    no_words: Tables
    add_to: Callable[[Graph, Tables], str]  # the nodes from the inputs to the features
    inputs: Callable[[Corpus], Inputs]
    whole_request: bool = False
    rising: Sequence[str] = ()  # the features that may never lower a score

    def feed(self, shape: Shape) -> feature_sets.Feed:
        return feature_sets.feed(self.spec, shape)

    def features(self, words: Tables, requests: Sequence[Shape]) -> Floats:
        """Exactly what the trees of a model with these word weights get."""
        g = Graph()
        output = Tensor(self.add_to(g, words), "float32", ("N", len(self.names)))
        session = onnx_session(g.finish(self.spec.inputs, [output]), "The feature graph")
        return np.concatenate([session.run(None, self.feed(shape))[0] for shape in requests])


def _lexical_inputs(corpus: Corpus) -> Inputs:
    counts = lexical.matrix(shape.prompt for shape in corpus.requests)
    return Inputs(np.log1p(counts), lexical.NAMES.index("prompt_token_len"))


def _text_inputs(corpus: Corpus) -> Inputs:
    terms = corpus.terms[INPUT.name]
    words = WordInput(INPUT.name, terms, np.ones(len(corpus.requests)), 1.0)
    stated = [column for column, name in enumerate(SHAPE_NAMES) if name.startswith("state")]
    rising = [SHAPE_NAMES.index(name) for name in STATED]
    return Inputs(terms.shape[terms.of_example], SHAPE_NAMES.index("prompt bytes"), [words], stated, rising)


def request_inputs(corpus: Corpus, thinks: bool | None = None) -> Inputs:
    """What the request variant knows of each example. With `thinks` False, it is as if no LLM thought."""
    counts = np.array([feature_sets.counts(shape, thinks) for shape in corpus.requests], np.float32)
    parts = []
    for terms in corpus.terms.values():  # with every word score at 0
        parts.append(np.hstack([np.zeros((len(terms.shape), terms.views)), terms.shape, terms.cues])[terms.of_example])
    values, gates = request.mix(
        np.hstack([*parts, np.arcsinh(counts), np.minimum(counts, 1), corpus.tool_use[:, None]])
    )
    firsts = np.cumsum([0, *(terms.views for terms in corpus.terms.values())])
    words = [
        WordInput(name, terms, gates[:, first].copy(), _PRIORS[name])
        for (name, terms), first in zip(corpus.terms.items(), firsts, strict=False)
    ]
    names = request.FEATURE_NAMES[request.WORD_FEATURES :]
    wide_prior = [column for column, name in enumerate(names) if request.FEATURES[name].wide_prior]
    rising = [column for column, name in enumerate(names) if request.FEATURES[name].rising]
    shape = (values * gates)[:, request.WORD_FEATURES :].astype(np.float32)
    return Inputs(shape, names.index("prompt bytes"), words, wide_prior, rising, summed=len(VIEWS))


def _outputs(rows: int | str) -> tuple[Tensor, ...]:
    return (
        Tensor("label", "int64", (rows,)),
        Tensor("probabilities", "float32", (rows, 3)),
        Tensor("expected_tokens", "float32", (rows,)),
        Tensor("p90_tokens", "float32", (rows,)),
    )


REQUEST = FeatureSet(
    "request",
    "3",
    Variant("request.onnx", "request/2", request.INPUTS, _outputs(1), WINDOW, weights="request.weights"),
    request.FEATURE_NAMES,
    {name: request.NO_NAMES if name in request.NAME_LISTS else NO_WORDS for name in _PRIORS},
    request.read_request,
    request_inputs,
    whole_request=True,
    rising=[name for name, feature in request.FEATURES.items() if feature.rising],
)
TEXT = FeatureSet(
    "text",
    "2",
    Variant("text.onnx", "utf8/1", (INPUT,), _outputs(1), WINDOW, weights="text.weights"),
    reader.FEATURE_NAMES,
    {INPUT.name: NO_WORDS},
    lambda g, words: reader.read(g, words[INPUT.name]).features,
    _text_inputs,
    rising=STATED,
)
LEXICAL19 = FeatureSet(
    "lexical19",
    "1",
    Variant("lexical19.onnx", "lexical19/1", (Tensor("float_input", "float32", ("N", 19)),), _outputs("N")),
    lexical.NAMES,
    {},
    lambda g, _: g.op("Log", g.op("Add", "float_input", g.constant(1)), name="features"),
    _lexical_inputs,
)

TRAINED = (REQUEST, TEXT, LEXICAL19)
"""What `train` writes. Of two that validate alike, the earlier is the default."""
READERS = {(one.spec.feature_set, one.reader): one for one in TRAINED} | {
    ("request/1", "2"): REQUEST,
    ("utf8/1", "1"): TEXT,
}
"""All that can be read back from a base."""


@dataclass(frozen=True)
class Ranker:
    feature_set: FeatureSet
    words: Tables
    linear: Floats  # on the features; the word scores come first
    trees: tuple[Forest, ...] = ()  # a base's, then new ones

    def features(self, requests: Sequence[Shape]) -> Floats:
        return self.feature_set.features(self.words, requests)

    def linear_score(self, features: Floats) -> Floats:
        return np.asarray(np.einsum("rc,c->r", features, self.linear))

    def tree_score(self, features: Floats) -> Floats:
        return sum((forest.predict(features)[:, 0] for forest in self.trees), np.zeros(len(features)))

    def score(self, features: Floats) -> Floats:
        return self.linear_score(features) + self.tree_score(features)

    def widened(self, wider: FeatureSet) -> "Ranker":
        """The same ranker in a feature set that has all of this one's features, under the same names."""
        places = [wider.names.index(name) for name in self.feature_set.names]
        linear = np.zeros(len(wider.names))
        linear[places] = self.linear
        trees = tuple(forest.renumbered(places) for forest in self.trees)
        return Ranker(wider, {**wider.no_words, **self.words}, linear, trees)


def merged(base: Words, trust: float, correction: Words) -> Words:
    """Add a correction to a base's word table, so that an adapted model does no more work than the base."""
    keys = np.union1d(base.keys, correction.keys)
    weights = np.zeros((len(keys), base.weights.shape[1]), np.float32)
    weights[np.searchsorted(keys, base.keys)] += trust * base.weights
    weights[np.searchsorted(keys, correction.keys)] += correction.weights
    return Words(keys, weights)
