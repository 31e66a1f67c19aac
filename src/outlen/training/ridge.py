"""Ridge regression on words and a few dense columns, for many weightings of the rows at once.

scikit-learn fits one weighting at a time and has one penalty for all columns. Folds and strengths differ only in
those, so solving them together reads the sparse matrix once for all of them.
"""

import numpy as np
from scipy import sparse

from outlen.training.arrays import Floats
from outlen.training.terms import Terms

_STEPS = 50
_TOLERANCE = 3e-3
_ROWS_AT_ONCE = 20_000


def solve(
    terms: Terms | None, dense: Floats, dense_variance: Floats, target: Floats, weights: Floats, strengths: Floats
) -> tuple[Floats, Floats]:
    """Word weights [columns, fits] and dense weights [dense columns, fits].

    Each fit has a column of `weights` [rows, fits], and a strength that multiplies the words' prior variance.
    """
    words = terms.matrix if terms else sparse.csr_array((len(target), 0), dtype=np.float32)
    split = words.shape[1]
    dense, weights = dense.astype(np.float32), weights.astype(np.float32)
    variance = np.vstack([np.outer(terms.variance if terms else [], strengths), np.outer(dense_variance, strengths**0)])
    penalty = (1 / variance).astype(np.float32)

    # einsum, unlike BLAS, adds in the same order however many threads there are, which keeps training repeatable.
    def forward(theta: Floats) -> Floats:
        return np.asarray(words @ theta[:split] + np.einsum("rc,cf->rf", dense, theta[split:]))

    def backward(rows: Floats) -> Floats:
        return np.vstack([words.T @ rows, np.einsum("rc,rf->cf", dense, rows)])

    def dot(a: Floats, b: Floats) -> Floats:
        return np.asarray(np.einsum("cf,cf->f", a, b) + np.float32(1e-30))

    diagonal = penalty.copy()
    diagonal[split:] += np.einsum("rc,rf->cf", dense**2, weights)
    for start in range(0, len(target), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        diagonal[:split] += words[rows].power(2).T @ weights[rows]

    # Conjugate gradients, preconditioned by the diagonal.
    theta = np.zeros_like(penalty)
    residual = backward(weights * target[:, None].astype(np.float32))
    direction = residual / diagonal
    size = first = dot(residual, direction)
    for _ in range(_STEPS):
        moved = backward(weights * forward(direction)) + penalty * direction
        step = size / dot(direction, moved)
        theta += step * direction
        residual -= step * moved
        scaled = residual / diagonal
        previous, size = size, dot(residual, scaled)
        if (size <= _TOLERANCE**2 * first).all():
            break
        direction = scaled + size / previous * direction
    return theta[:split], theta[split:]
