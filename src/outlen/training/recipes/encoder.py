"""Word vectors from a sentence encoder, for building `general`.

Training learns a weight for each direction of these vectors, and folds the result into the word table. So a word that
no training prompt had still gets the weight of words like it, and nobody needs the encoder afterwards.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from outlen.errors import OutlenError, needs_extra
from outlen.evaluation.metrics import Floats
from outlen.model.engines.runtimes import onnx_session
from outlen.model.graph.tokens import term_keys

_DIMENSIONS = 96
_FILES = ("vocab.txt", "onnx/model.onnx")


@dataclass(frozen=True)
class WordVectors:
    keys: NDArray[np.int64]
    vectors: Floats


def _fetch(encoder: str, name: str) -> Path:
    if not encoder.startswith("hf:"):
        return Path(encoder, name)
    with needs_extra("tokenizers"):
        from huggingface_hub import hf_hub_download
    try:
        return Path(hf_hub_download(encoder.removeprefix("hf:"), name))
    except Exception as error:  # the hub's errors share no base with its HTTP library's
        raise OutlenError(
            f"Could not download {name} of {encoder}: {error} The recipe may name a folder with "
            f"{' and '.join(_FILES)} instead."
        ) from error


def word_vectors(encoder: str) -> WordVectors:
    """Encode each whole word that a BERT-style encoder knows. `encoder` is a folder, or hf:OWNER/MODEL."""
    vocabulary, graph = (_fetch(encoder, name) for name in _FILES)
    number = {piece: at for at, piece in enumerate(vocabulary.read_text("utf-8").split("\n"))}
    words = [piece for piece in number if len(piece) > 1 and piece.isascii() and piece.isalpha()]
    session = onnx_session(graph.read_bytes(), encoder)
    ids = np.array([[number["[CLS]"], number[word], number["[SEP]"]] for word in words], np.int64)

    def encode(batch: NDArray[np.int64]) -> Floats:
        feed = {"input_ids": batch, "attention_mask": np.ones_like(batch), "token_type_ids": np.zeros_like(batch)}
        return np.asarray(session.run(None, feed)[0].mean(axis=1))

    vectors = np.vstack([encode(ids[start : start + 256]) for start in range(0, len(ids), 256)])
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    vectors -= vectors.mean(axis=0)
    directions = np.linalg.eigh(vectors.T @ vectors)[1][:, -_DIMENSIONS:]
    keys, first = np.unique(list(term_keys(words).values()), return_index=True)
    return WordVectors(keys, vectors[first] @ directions)
