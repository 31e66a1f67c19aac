"""Text to numbers: the 19 lexical features that the Clairvoyant scheduler computes."""

from array import array
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from outlen.features.reference import NAMES, extract

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

__all__ = ["NAMES", "extract"]


def fill(text: str | bytes, buffer: Any, /) -> None:
    """Write the features into a writable, contiguous buffer of exactly 19 float32."""
    memoryview(buffer).cast("B").cast("f")[:] = array("f", extract(text))


def matrix(texts: Iterable[str | bytes]) -> "NDArray[np.float32]":
    """One row of features for each text: float32 [N, 19]."""
    import numpy as np

    texts = list(texts)
    rows = np.empty((len(texts), len(NAMES)), np.float32)
    for text, row in zip(texts, rows, strict=True):
        fill(text, row)
    return rows
