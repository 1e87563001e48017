"""Bringing matrices to the GPU, whether NumPy, CSR or another library's, and copying chosen rows of them there."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from fastlt.backends.cuda import arrays
from fastlt.backends.cuda.arrays import Array
from fastlt.backends.cuda.compiling import THREADS, kernel
from fastlt.backends.cuda.driver import Device
from fastlt.backends.cuda.language import (
    WARP,
    Address,
    Code,
    Doubles,
    Int,
    Ints,
    Long,
    Longs,
    Reals,
    element_of,
    pointer_to,
)
from fastlt.backends.tracing import F64, I32

# Kernels number rows and the bytes of a row in 32 bits, with room for a tile beyond the edge.
MAX_ROWS, MAX_COLUMNS = 2**30, 2**27
_BLOCK_BYTES = 2**28


def blocks_for(device: Device, items: int) -> int:
    """For a kernel that spreads `items` over its grid."""
    return min(-(-items // THREADS), 16 * device.multiprocessors)


def rows_by_warp(code: Code, count: Any) -> Iterator[Any]:
    """A loop in which each warp takes whole rows. Launch `blocks_for(device, WARP * count)` blocks."""
    warps = code.threads // WARP
    return code.range(code.block[0] * warps + code.warp, count, code.blocks[0] * warps)


def check_size(shape: tuple[int, ...]) -> None:
    if shape[0] > MAX_ROWS or shape[1] > MAX_COLUMNS:
        raise ValueError(f"device='cuda' takes up to {MAX_ROWS:,} rows and {MAX_COLUMNS:,} columns, not shape {shape}")


def row_blocks(device: Device, count: int, bytes_per_row: int) -> Iterator[slice]:
    """Rows in blocks that leave most of the free memory alone."""
    budget = _BLOCK_BYTES if count * bytes_per_row <= 2**24 else min(_BLOCK_BYTES, device.free_bytes() // 2)
    height = max(1, budget // bytes_per_row)
    height -= height % 128 if 128 < height < count else 0
    return (slice(first, min(count, first + height)) for first in range(0, count, height))


@kernel
def _convert(
    code: Code,
    x: Address,
    down: Long,
    across: Long,
    size: Long,
    width: Long,
    out: Address,
    stride: Long,
    *,
    types: tuple[str, str],
) -> None:
    (source, target) = types
    values, results = pointer_to(code, x, element_of(source)), pointer_to(code, out, element_of(target))
    for place in code.spread_over_grid(size):
        i, j = place // width, place % width
        value = values[i * down + j * across]
        if source.startswith("uint") and source != target:  # traced integers are signed
            value = value.cast(F64) + np.where(value < 0, code.constant(np.iinfo(source).max + 1.0, F64), 0)
        results[i * stride + j] = value


@kernel
def _find_not_finite(code: Code, x: Reals, size: Long, found: Ints) -> None:
    for i in code.spread_over_grid(size):
        with code.when(x[i] * 0 != 0):
            found[0] = 1


def converted(X: Array, dtype: Any) -> Array:
    """A matrix in C order and of `dtype`, copied only if it has to be."""
    if X.dtype == dtype and X.strides == (X.shape[1], 1):
        return X
    out = arrays.empty(X.device, X.shape, dtype)
    copy_into(X, out)
    return out


def copy_into(X: Array, out: Array, first: int = 0, *, transposed: bool = False) -> None:
    """Write X, or its transpose, to the first rows of `out` from column `first` on."""
    convert = _convert(np.float64, types=(X.dtype.name, out.dtype.name))
    strides, width = (X.strides[::-1], X.shape[0]) if transposed else (X.strides, X.shape[1])
    X.device.launch(convert, blocks_for(X.device, X.size), X, *strides, X.size, width, out.at(first), out.shape[1])


def is_finite(X: Array) -> bool:
    found = arrays.zeros(X.device, 1, np.int32)
    X.device.launch(_find_not_finite(X.dtype), blocks_for(X.device, X.size), X, X.size, found)
    return not found.get()[0]


class Stored(NamedTuple):
    """A matrix on the GPU: dense in C order, or CSR if it has `starts`."""

    values: Reals
    width: Int
    starts: Longs = 0
    features: Ints = 0


def stored_bytes(X: Any) -> int:
    """What `store` allocates."""
    if sparse.issparse(X):
        return X.nnz * (X.dtype.itemsize + 4) + 8 * X.shape[0]
    return 0 if isinstance(X, Array) else X.nbytes


def store(device: Device, X: Any) -> Any:
    check_size(X.shape)
    if not sparse.issparse(X):
        return Stored(X if isinstance(X, Array) else arrays.upload(device, X), X.shape[1])
    starts, features = arrays.upload(device, X.indptr, np.int64), arrays.upload(device, X.indices, np.int32)
    return Stored(arrays.upload(device, X.data), X.shape[1], starts, features)


@kernel
def _gather(
    code: Code, x: Stored, index: Longs, count: Int, out: Reals, stride: Int, *, csr: bool, indexed: bool, ones: bool
) -> None:
    for i in rows_by_warp(code, count):
        row, target = index[i].cast(I32) if indexed else i, out.row(i, stride)
        if csr:
            for entry in code.range(x.starts[row] + code.lane, x.starts[row + 1], WARP):
                target[x.features[entry]] = x.values[entry]
        else:
            for k in code.range(code.lane, x.width, WARP):
                target[k] = x.values.row(row, x.width)[k]
        if ones:
            with code.when(code.lane == 0):
                target[x.width] = 1


def gather(X: Any, index: Array | None, out: Array, *, ones: bool = False) -> Array:
    """out[:, : X.width] = X[index], or its first rows; then perhaps a column of ones. CSR clears the rest."""
    csr = isinstance(X.starts, Array)
    if csr:
        out.clear()
    copy = _gather(out.dtype, csr=csr, indexed=index is not None, ones=ones)
    out.device.launch(copy, blocks_for(out.device, WARP * len(out)), X, index or 0, len(out), out, out.shape[1])
    return out


def dense_bytes(X: Any) -> int:
    """What `dense` allocates."""
    return stored_bytes(X) + (X.shape[0] * X.shape[1] * X.dtype.itemsize if sparse.issparse(X) else 0)


def dense(device: Device, X: Any) -> "DeviceMatrix":
    stored = store(device, X)
    return DeviceMatrix(
        gather(stored, None, arrays.empty(device, X.shape, X.dtype)) if sparse.issparse(X) else stored.values
    )


def take(X: Any, rows: np.ndarray) -> Array:
    """X[rows], for a dense matrix on the GPU."""
    out = arrays.empty(X.device, (len(rows), X.shape[1]), X.dtype)
    return gather(Stored(X, X.shape[1]), arrays.upload(X.device, rows, np.int64), out)


@kernel
def _moments(code: Code, values: Reals, count: Long, sums: Doubles) -> None:
    totals, origin = [code.variable(0, F64) for _ in range(2)], values[0].cast(F64)
    for i in code.spread_over_grid(count):
        x = values[i] - origin
        totals[0].value, totals[1].value = totals[0].value + x, totals[1].value + x * x
    folded = [code.block_fold(total.value, np.add) for total in totals]
    with code.when(code.thread == 0):
        sums.store(2 * code.block[0], folded)


class DeviceMatrix(Array):
    """A dense `Matrix` on the GPU, perhaps a caller's `original`.

    A slice of rows is a view, and rows picked by number come to the host.
    """

    def __init__(self, array: Array, original: Any = None) -> None:
        super().__init__(array.device, array.address, array.shape, array.dtype, array.owner)
        self.original = original

    def __getitem__(self, rows: Any) -> Any:
        if isinstance(rows, slice):
            return DeviceMatrix(super().__getitem__(rows), self.original)
        plain = isinstance(rows, np.ndarray) and rows.dtype.kind == "i" and ((rows >= 0) & (rows < len(self))).all()
        return take(self, rows if plain else np.arange(len(self))[rows]).get()

    def astype(self, dtype: Any, copy: bool = False) -> "DeviceMatrix":
        return DeviceMatrix(converted(self, dtype), self.original)

    def diagonal(self) -> np.ndarray:
        entries = Array(self.device, self.address, (min(self.shape), 1), self.dtype, self, (self.shape[1] + 1, 1))
        return converted(entries, self.dtype).get().ravel()

    def variance(self) -> float:
        """Of all entries together. They are measured from the first, so a constant matrix gives exactly 0."""
        sums = arrays.empty(self.device, (blocks_for(self.device, self.size), 2), np.float64)
        self.device.launch(_moments(self.dtype), len(sums), self, self.size, sums)
        mean, mean_square = (sums.get().sum(axis=0) / self.size).tolist()
        return max(0.0, mean_square - mean * mean)
