"""The training rows as the linear solvers read them: in place, unless a dense matrix is mostly zeros."""

import numpy as np
from scipy import sparse

from fastlt.backends.cpu.compiling import as_input, compiled
from fastlt.backends.cpu.linear import passes
from fastlt.backends.cpu.linear.cholesky import BLOCK
from fastlt.backends.cpu.linear.fitting import fill_norms
from fastlt.backends.cpu.linear.passes import Rows
from fastlt.backends.cpu.linear.reading import LANES, Form
from fastlt.backends.cpu.tasks import tasks
from fastlt.backends.cpu.team import Team
from fastlt.backends.interface import Matrix
from fastlt.backends.placement import is_mapped

_SPARSE_BELOW = 0.25  # share of non-zero entries
_WORTH_COMPRESSING = 1 << 16  # entries
_PIECE = 1 << 16


@tasks
def _count_entries(piece: int, height: int, X: np.ndarray, starts: np.ndarray) -> None:
    for row in range(piece * height, min(len(X), (piece + 1) * height)):
        count = 0
        for j in range(X.shape[1]):
            count += X[row, j] != 0
        starts[row + 1] = count


@tasks
def _copy_entries(
    piece: int, height: int, X: np.ndarray, starts: np.ndarray, features: np.ndarray, values: np.ndarray
) -> None:
    for row in range(piece * height, min(len(X), (piece + 1) * height)):
        place, end, j = np.uint64(starts[row]), np.uint64(starts[row + 1]), np.uint64(0)
        while place < end:
            features[place], values[place] = j, X[row, j]
            place, j = place + np.uint64(X[row, j] != 0), j + np.uint64(1)


@compiled
def _compressed(board: np.ndarray, X: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    height, starts = 1 + _PIECE // X.shape[1], np.zeros(len(X) + 1, np.int64)
    _count_entries(board, -(-len(X) // height), height, X, starts)
    for row in range(len(X)):
        starts[row + 1] += starts[row]
    features, values = np.empty(starts[-1], np.int32), np.empty(starts[-1], X.dtype)
    _copy_entries(board, -(-len(X) // height), height, X, starts, features, values)
    return values, features, starts


def _is_mostly_zero(X: np.ndarray) -> bool:
    return X.size >= _WORTH_COMPRESSING and (X[:: 1 + len(X) // 256] != 0).mean() < _SPARSE_BELOW


class Data:
    """Work is counted in the time that one sparse entry takes in a dot product."""

    def __init__(self, X: Matrix, bias: float, team: Team) -> None:
        self.height, self.width = X.shape
        if max(X.shape) >= 2**31 - BLOCK:
            raise ValueError(f"A linear SVM takes fewer than 2**31 rows and features, but X has the shape {X.shape}")
        if sparse.issparse(X):
            arrays = as_input(X.data), as_input(X.indices, np.int32), as_input(X.indptr, np.int64)
        elif _is_mostly_zero(X) and not is_mapped(X):
            arrays = team.run(_compressed, as_input(X), work=100.0 * X.size)
        else:
            arrays = as_input(X), np.empty(0, np.int32), np.empty(0, np.int64)
        self.form = Form(sparse=len(arrays[2]) > 0, single=bool(X.dtype == np.float32))
        self._header = np.array([*(a.ctypes.data for a in arrays), self.width, np.float64(bias).view(np.int64)])
        self.held = tuple(as_input(array.reshape(-1).view(np.uint8)) for array in (self._header, *arrays))

        self.side = (self.width + BLOCK) // BLOCK * BLOCK
        self.row_work = 8 + arrays[0].size / self.height / (1 if self.form.sparse else 3)
        self.outer_work, self._outer = 2 * self.side + self.side**2 / (3 * LANES), passes.outer_by_tiles
        if self.form.sparse and (by_entries := np.mean((np.diff(arrays[2]) + 4.0) ** 2)) < self.outer_work:
            self.outer_work, self._outer = float(by_entries), passes.outer_by_entries

    def rows(self, explicit: bool = False, implicit: bool = False) -> Rows:
        form, real, newton = self.form, np.float64, explicit or implicit
        return Rows(
            self._header.ctypes.data,
            self.height,
            self.side,
            self.row_work,
            self.outer_work,
            passes.multiply(real, form=form) if newton else 0,
            passes.combine(real, form=form) if newton else 0,
            self._outer(real, form=form) if explicit else 0,
            passes.combine(real, form=form, times_score=True) if implicit else 0,
            passes.combine(real, form=form, power=2) if implicit else 0,
        )

    def squared_norms(self) -> np.ndarray:
        norms = np.empty(self.height)
        fill_norms(passes.squared_norms(np.float64, form=self.form), self.rows(), norms)
        if not np.isfinite(norms).all():
            raise ValueError("The values of X are too large to be squared. Scale the data")
        return norms
