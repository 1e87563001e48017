"""The weighted Gram matrix S K S, as the ridge solvers read it: by bounded blocks, and by products."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import blas, lapack

from fastlt.backends import select_backend
from fastlt.backends.blocks.rows import BlockRows
from fastlt.backends.conditioning import fits_float32
from fastlt.backends.interface import Backend, Matrix
from fastlt.formulas.kernels import Kernel

Report = Callable[[float], None]
# (rows, columns) -> a new C-ordered float64 block of a symmetric matrix. Columns of None are the rows again.
Blocks = Callable[[np.ndarray, np.ndarray | None], np.ndarray]

_BLOCK_ENTRIES = 1 << 22


def stretch(report: Report, first: float, last: float) -> Report:
    return lambda share: report(first + share * (last - first))


def runs(rows: np.ndarray, width: float, entries: float = _BLOCK_ENTRIES) -> list[np.ndarray]:
    """`rows` in pieces that hold at most about `entries` numbers, at `width` numbers a row."""
    return np.array_split(rows, int(np.clip(np.ceil(len(rows) * width / entries), 1, max(1, len(rows)))))


@dataclass(frozen=True)
class Gram:
    """X may live on a GPU, on workers or on disk, so it is only indexed by a few rows or handed to the back end."""

    backend: Backend
    kernel: Kernel
    X: Matrix

    @property
    def row_entries(self) -> float:
        if isinstance(self.X, BlockRows):
            return self.X.row_entries
        return self.X.nnz / self.X.shape[0] if sparse.issparse(self.X) else self.X.shape[1]

    @property
    def is_positive(self) -> bool:
        """Whether the matrix is positive semi-definite whatever the rows are."""
        name, _, degree, coef0 = self.kernel
        return name != "sigmoid" and (name != "poly" or (coef0 >= 0 and degree == int(degree)))

    @property
    def suits_float32(self) -> bool:
        return self.kernel.name != "linear" and fits_float32(self.kernel)

    def against(self, rows: np.ndarray, Z: Matrix) -> np.ndarray:
        """K(X[rows], Z)."""
        parts = [self.backend.gram(self.kernel, self.X[run], Z, np.float64) for run in runs(rows, self.row_entries)]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def summarise(self, rows: np.ndarray, Z: Matrix, summary: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """A number for each of `rows`, from its row of K(X, Z). It is computed where the row lies."""
        if not isinstance(self.X, BlockRows):
            return np.concatenate([summary(self.against(run, Z)) for run in runs(rows, Z.shape[0])])
        kernel = self.kernel

        def of_block(n_jobs: int | None, X: Matrix) -> np.ndarray:
            return Gram(select_backend("cpu", n_jobs), kernel, X).summarise(np.arange(X.shape[0]), Z, summary)

        return self.X.select(rows).map(lambda n_jobs: partial(of_block, n_jobs))

    def block(self, rows: np.ndarray, columns: np.ndarray | None = None) -> np.ndarray:
        if columns is None:
            return self.backend.gram(self.kernel, self.X[rows], None, np.float64)
        return self.against(rows, self.X[columns])

    def product(self, left: Matrix, right: Matrix, V: np.ndarray, precision: Any = np.float64) -> np.ndarray:
        """K(left, right) @ V, where either side may be X."""
        if self.kernel.name == "linear" and left is right:  # X (X^T V) takes O(n d) time
            weights = self.linear_weights(V)
            if isinstance(self.X, BlockRows):
                return self.X.map(lambda _: lambda block: block @ weights)
            return np.concatenate([block @ weights for _, block in self._row_blocks()])
        return self.backend.expansion(self.kernel, right, np.ascontiguousarray(V), precision)(left)

    def linear_weights(self, V: np.ndarray) -> np.ndarray:
        """X^T V."""
        if isinstance(self.X, BlockRows):
            return self.X.total(lambda block, weights, _: block.T @ weights, V)
        return sum((block.T @ V[rows] for rows, block in self._row_blocks()), np.zeros((self.X.shape[1], V.shape[1])))

    def _row_blocks(self) -> Iterator[tuple[np.ndarray, Matrix]]:
        for rows in runs(np.arange(self.X.shape[0]), self.row_entries):
            yield rows, self.X[rows].astype(np.float64, copy=False)


class Landmarks:
    """Rows Z whose span stands in for the feature space, with K(Z, Z) = L L^T.

    Of the candidates, the one farthest from the span so far is taken, until every squared distance is below
    `negligible`. So repeated rows do no harm, and a smooth kernel gets few landmarks.
    """

    def __init__(self, gram: Gram, candidates: np.ndarray, negligible: float = 0.0) -> None:
        block = gram.block(candidates)
        negligible = max(negligible, 1e-12 * block.diagonal().max())
        if block.diagonal().max() <= 0:  # every candidate is the zero vector
            block[0, 0] = 1
        factor, pivots, rank, _ = lapack.dpstrf(block.T, tol=negligible, lower=True, overwrite_a=True)
        self.count, self.candidates = max(1, rank), len(candidates)
        self.factor = np.asfortranarray(factor[: self.count, : self.count])  # only its lower triangle is read
        self.rows = candidates[pivots[: self.count] - 1]
        self.gram, self.Z = gram, gram.X[self.rows]

    def features(self, rows: np.ndarray) -> np.ndarray:
        """L^-1 K(Z, X[rows]): the rows' projections in an orthonormal basis, a column each."""
        return blas.dtrsm(1.0, self.factor, self.gram.against(rows, self.Z).T, lower=True, overwrite_b=True)

    def coefficients(self, U: np.ndarray) -> np.ndarray:
        """The coefficients on Z of functions given in that basis."""
        return solve_lower(self.factor, U, transposed=True)

    def evaluate(self, U: np.ndarray, precision: Any = np.float64) -> np.ndarray:
        """F^T U, where F holds the features of all rows."""
        return self.gram.product(self.gram.X, self.Z, self.coefficients(U), precision)

    def project(self, V: np.ndarray, precision: Any = np.float64) -> np.ndarray:
        """F V."""
        return solve_lower(self.factor, self.gram.product(self.Z, self.gram.X, V, precision))


def solve_lower(factor: np.ndarray, B: np.ndarray, transposed: bool = False) -> np.ndarray:
    """factor^-1 B, for a Fortran-ordered lower triangle."""
    if B.shape[1] == 1:  # needs no packed copy of the triangle
        return blas.dtrsv(factor, B[:, 0], lower=True, trans=transposed)[:, None]
    return blas.dtrsm(1.0, factor, B, lower=True, trans_a=transposed)


def add_outer(total: np.ndarray, columns: np.ndarray, scale: float = 1.0, transposed: bool = False) -> np.ndarray:
    """The lower triangle of total + scale * columns columns^T, in place."""
    return blas.dsyrk(scale, columns, 1.0, total, trans=transposed, lower=True, overwrite_c=True)


def shifted_cholesky(matrix: np.ndarray, shift: float) -> np.ndarray:
    """The factor of matrix + shift I, for a preconditioner: the shift grows if rounding has made that indefinite."""
    while np.isfinite(shift):
        shifted = matrix.copy(order="F")
        np.fill_diagonal(shifted, matrix.diagonal() + shift)
        factor, failed = lapack.dpotrf(shifted, lower=True, overwrite_a=True)
        if not failed:
            return factor
        shift = max(100 * shift, 1e-14 * abs(matrix.diagonal()).max(), 1e-300)
    raise ValueError("The ridge system is not finite. Scale the data or sample_weight down")
