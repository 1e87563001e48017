"""The form in which the sweeps read a matrix: dense as it lies, or sparse with its common features first."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from fastlt.backends.conditioning import cancels_often, column_medians, sample_rows
from fastlt.backends.cpu.compiling import as_input, compiled
from fastlt.backends.cpu.tasks import tasks
from fastlt.backends.cpu.team import Team
from fastlt.backends.cpu.vectors import AVX512
from fastlt.backends.interface import Matrix
from fastlt.formulas.kernels import ABSOLUTE, DOT, SQUARED, Kernel

_DENSIFY_FROM = 0.3  # the density at which a dense copy is about as large as the CSR matrix
_MAX_HEAD = 1024
_HEAD_FREQUENCY = 1 / 16  # rarer features cost less through an index than as mostly empty vectors
_SLOTS = 1 << 14
_ENCODED_ROWS = 256
_NO_INTEGERS, _NO_FLOATS = as_input(np.empty(0, np.int64)), as_input(np.empty(0))


class Rows(NamedTuple):
    """The addresses of an `Encoded`'s arrays. Plain integers keep the sweeps small, and the same for every dtype."""

    values: int
    starts: int
    head_ends: int
    keys: int
    norms: int


class Encoded:
    """Dense rows use `values` alone. A sparse row i has entries starts[i]:starts[i + 1], in the order of their keys.

    Its entries before head_ends[i] are in the head. A key is a place in the head, or past it the feature's number.
    `norms` holds measure(x, 0), and `entries_per_row` counts in dense features of the same cost.
    """

    def __init__(
        self, values: np.ndarray, count: int, entries_per_row: float, starts: np.ndarray = _NO_INTEGERS,
        head_ends: np.ndarray = _NO_INTEGERS, keys: np.ndarray = _NO_INTEGERS, norms: np.ndarray = _NO_FLOATS,
    ) -> None:  # fmt: skip
        self._arrays = as_input(values), starts, head_ends, keys, norms
        self.rows = Rows(*(array.ctypes.data if array.size else 0 for array in self._arrays))
        self.dtype, self.count, self.entries_per_row, self.norms = values.dtype.char, count, entries_per_row, norms


def sparse_cost(features: int) -> float:
    """Of an entry, in dense features: it loads a vector for each multiplication, from L2 once a panel outgrows L1."""
    return 3.3 if features <= 128 or not AVX512 else 5.0


class Layout:
    """How rows are to meet the columns Z under a kernel. It depends on Z alone, so a row's result does not depend on
    which rows come with it.

    Sparse rows are split: features in the head are multiplied with dense panels, and the tail goes through an index.
    """

    def __init__(self, kernel: Kernel, Z: Matrix, precision: Any, uses: int) -> None:
        self.kernel = kernel
        count, self.features = Z.shape
        self.expanded = kernel.measure != DOT
        self.head: np.ndarray | None = None
        self.centre = _NO_FLOATS
        if sparse.issparse(Z) and Z.nnz < _DENSIFY_FROM * count * self.features:
            self._choose_head(sample_rows(Z, 1024).indices, min(count, 1024))
            return
        sample = sample_rows(Z)
        sample = sample.toarray() if sparse.issparse(sample) else sample
        centre = column_medians(sample) if self.expanded else np.zeros(self.features)
        centred = sample - centre
        cancels = kernel.measure == SQUARED and cancels_often(kernel, centred, precision)
        if (
            uses >= 256
            and not cancels
            and self.features >= 24
            and np.count_nonzero(centred) * sparse_cost(self.features) < centred.size
        ):
            self._choose_head(centred.nonzero()[1], len(centred))
        elif cancels or kernel.measure == ABSOLUTE:
            self.expanded = False
            if Z.dtype.itemsize <= np.dtype(precision).itemsize:  # differences are exact, and centring would round
                centre[:] = 0
        self.centre = as_input(centre)

    @classmethod
    def fitted_to(cls, kernel: Kernel, Z: Matrix, precision: Any, team: Team, uses: int) -> "tuple[Layout, Encoded]":
        """The layout, and Z in it. `uses` is how often a row will be multiplied, which must repay encoding it."""
        layout = cls(kernel, Z, precision, uses)
        return layout, layout.encode(Z, team)

    def _choose_head(self, sampled_features: np.ndarray, sampled_rows: int) -> None:
        head = np.arange(min(self.features, _MAX_HEAD))
        if self.features > _MAX_HEAD:
            features, counts = np.unique(sampled_features, return_counts=True)
            commonest = np.argsort(-counts, kind="stable")[:_MAX_HEAD]
            head = features[commonest[counts[commonest] >= _HEAD_FREQUENCY * sampled_rows]].astype(np.int64)
            # A table of fixed size maps features to the head; of two that collide, the rarer joins the tail.
            head = np.sort(head[np.unique(head % _SLOTS, return_index=True)[1]])
        self.head = np.append(head, -1)  # an empty slot points at this last entry, which matches no feature
        self._slots = np.full(_SLOTS, len(head), np.int16)
        self._slots[head % _SLOTS] = np.arange(len(head))

    @property
    def depth(self) -> int:
        """Rows of a packed panel."""
        return self.features if self.head is None else len(self.head) - 1

    def copied_entries(self, X: Matrix) -> int:
        """How many numbers `encode` may have to allocate."""
        if sparse.issparse(X) and self.head is not None and not self.centre.any():
            return X.nnz
        return X.shape[0] * X.shape[1] if self.head is not None or sparse.issparse(X) else 0

    def encode(self, X: Matrix, team: Team) -> Encoded:
        count, shifted = X.shape[0], bool(self.centre.any())
        if sparse.issparse(X) and (self.head is None or shifted):
            X = X.toarray()
        if self.head is None:
            return Encoded(X, count, self.features)
        if sparse.issparse(X):
            starts, source, features = as_input(X.indptr, np.int64), X.data, as_input(X.indices, np.int64)
        else:
            source, features = as_input(X).reshape(-1), _NO_INTEGERS
            centre = self.centre if shifted else as_input(np.zeros(self.features))
            starts = np.zeros(count + 1, np.int64)
            team.run(_count_entries, source, centre, starts, work=40.0 * X.size)
            starts = as_input(starts.cumsum())
        # Shifted float32 values would be rounded, which a float64 sweep could not undo.
        values = np.empty(starts[-1], np.float64 if shifted else X.dtype)
        keys, head_ends, norms = np.empty(starts[-1], np.int64), np.empty(count, np.int64), np.empty(count)
        source_rows = (as_input(source), features, _NO_FLOATS if sparse.issparse(X) else centre, starts)
        head = (self.head, self._slots, self.kernel.measure == ABSOLUTE)
        team.run(_encode, source_rows, head, (values, keys, head_ends, norms), work=200.0 * len(source))
        return Encoded(values, count, sparse_cost(self.features) * len(values) / count, starts, head_ends, keys, norms)


@tasks
def _count_block(block: int, source: np.ndarray, centre: np.ndarray, counts: np.ndarray) -> None:
    for i in range(block * _ENCODED_ROWS, min(len(counts) - 1, (block + 1) * _ENCODED_ROWS)):
        row, count = source[i * len(centre) :], 0
        for k in range(len(centre)):
            count += row[k] != centre[k]
        counts[i + 1] = count


@compiled
def _count_entries(board: np.ndarray, source: np.ndarray, centre: np.ndarray, counts: np.ndarray) -> None:
    _count_block(board, len(counts) // _ENCODED_ROWS + 1, source, centre, counts)


@tasks
def _encode_block(block: int, source_rows: Any, layout: Any, encoded: Any) -> None:
    source, features, centre, starts = source_rows
    head, slots, absolute = layout
    values, keys, head_ends, norms = encoded
    first, last = block * _ENCODED_ROWS, min(len(norms), (block + 1) * _ENCODED_ROWS)
    found = np.empty(len(centre) + 1, np.int64)
    for i in range(first, last):
        count = 0
        for k in range(len(centre)):  # the entries of a dense row, without a branch to mispredict
            found[count] = k
            count += source[i * len(centre) + k] != centre[k]
        end, norm = starts[i], 0.0
        for in_head in (True, False):
            for entry in range(starts[i], starts[i + 1] if end < starts[i + 1] else 0):
                feature = found[entry - starts[i]] if len(centre) else features[entry]
                slot = slots[feature & (_SLOTS - 1)]
                if (head[slot] == feature) == in_head:
                    value = source[i * len(centre) + feature] - centre[feature] if len(centre) else source[entry]
                    values[end], keys[end] = value, slot if in_head else len(head) + feature
                    norm += abs(value) if absolute else value * value
                    end += 1
            if in_head:
                head_ends[i] = end
        norms[i] = norm


@compiled
def _encode(board: np.ndarray, source_rows: Any, layout: Any, encoded: Any) -> None:
    _encode_block(board, len(encoded[3]) // _ENCODED_ROWS + 1, source_rows, layout, encoded)
