"""Gram matrices and K @ V on the GPU. The columns stay there, and the rows pass through a block at a time."""

from typing import Any

import numpy as np
from scipy import sparse

from fastlt.backends.conditioning import cancels_often, column_medians, sample_rows
from fastlt.backends.cuda import arrays, foreign, kernel_tiles, matrices
from fastlt.backends.cuda.arrays import Array
from fastlt.backends.cuda.driver import Device
from fastlt.backends.cuda.kernel_tiles import Method, Numbers, Rows
from fastlt.backends.cuda.language import WARP
from fastlt.backends.cuda.matrices import blocks_for
from fastlt.backends.cuda.tile import Shape
from fastlt.backends.interface import Groups, KernelOverflowError, Matrix
from fastlt.formulas.kernels import DOT, SQUARED, Kernel

SHAPES = {"float32": Shape(128, 64, 32, 64, 3), "float64": Shape(64, 64, 32, 32, 3)}
WIDE_SHAPES = {"float32": Shape(64, 64, 32, 32, 3), "float64": Shape(64, 64, 32, 32, 2)}  # for many columns of V
LONGEST_SUM = 8192  # of columns, in the tiles' precision
MAX_GRID_Y = 65535
_FEW_FEATURES = 4  # up to which differences cost no more than a product
_TILES_A_BLOCK = 8


class Layout:
    """How rows meet the columns Z under a kernel. It depends on Z alone, and so does the rounding of a row's result."""

    def __init__(self, device: Device, kernel: Kernel, Z: Matrix, precision: Any) -> None:
        matrices.check_size(Z.shape)
        self.device, self.kernel, self.dtype = device, kernel, np.dtype(precision)
        self.shape, features = SHAPES[self.dtype.name], Z.shape[1]
        self.numbers = Numbers(features, arrays.padded(features, precision), kernel.scale, kernel.shift)
        self._centre: Array | None = None
        self._expanded = kernel.measure == SQUARED and features > _FEW_FEATURES
        narrows = Z.dtype.itemsize > self.dtype.itemsize
        if self._expanded or (narrows and kernel.measure != DOT):
            sample = sample_rows(Z)
            sample = sample.toarray() if sparse.issparse(sample) else sample
            centre = column_medians(sample)
            self._expanded = self._expanded and not cancels_often(kernel, sample - centre, precision)
            if self._expanded or narrows:  # otherwise differences are exact, and centring would round
                self._centre = arrays.upload(device, centre)

    def bytes_per_row(self, X: Matrix) -> int:
        """What `pack` allocates, at most."""
        return matrices.dense_bytes(X) // X.shape[0] + (self.numbers.stride + 1) * self.dtype.itemsize

    def pack(self, X: Matrix) -> Any:
        device, (features, stride, _, _), raw = self.device, self.numbers, matrices.dense(self.device, X)
        if self._centre is None and raw.dtype == self.dtype and features == stride and raw.address % 16 == 0:
            return Rows(raw, 0, raw)
        rows = Rows(
            arrays.empty(device, (len(raw), stride), self.dtype), arrays.empty(device, len(raw), self.dtype), raw
        )
        pack = kernel_tiles.pack(self.dtype, source=raw.dtype.name, centred=self._centre is not None)
        blocks = blocks_for(device, WARP * len(raw))
        device.launch(pack, blocks, raw, len(raw), features, self._centre or 0, self.kernel.scale, rows, stride)
        return rows

    def method(self, rows: Any, columns: Any) -> Method:
        return Method(self.kernel.form, (rows.raw.dtype.name, columns.raw.dtype.name) if self._expanded else None)


def _part(rows: Any, which: slice) -> Any:
    return Rows(*(array and array[which] for array in rows))


def raise_if_set(overflowed: Array) -> None:
    if overflowed.get()[0]:
        raise KernelOverflowError


def _store(layout: Layout, rows: Any, columns: Any, out: Array, first: int, overflowed: Array) -> None:
    """out[:, first:] = K(rows, columns), which is symmetric if they are one object."""
    n, m, pitch, shape = len(rows.raw), len(columns.raw), out.shape[1], layout.shape
    down, across = shape.grid(n, m)
    # A block takes several tiles, to copy the next during the last, but not so many that few blocks are left.
    tiles = min(_TILES_A_BLOCK, down * across // (16 * layout.device.multiprocessors))
    span = shape.columns * max(1, tiles, -(-across // MAX_GRID_Y))
    aligned = not (out.at(first) % 16 or pitch * out.dtype.itemsize % 16)
    options = {"method": layout.method(rows, columns), "symmetric": rows is columns, **shape.options}
    arguments = rows, n, columns, m, layout.numbers, span, out.at(first), pitch, aligned, overflowed
    layout.device.launch(kernel_tiles.store_gram(layout.dtype, **options), (down, -(-m // span)), *arguments)


def gram(device: Device, kernel: Kernel, X: Matrix, Z: Matrix | None, precision: Any, *, on_gpu: bool) -> Any:
    """`on_gpu` asks for the result in an array like X, which is then a `DeviceMatrix`."""
    symmetric, Z = Z is None, X if Z is None else Z
    layout, n, m = Layout(device, kernel, Z, precision), X.shape[0], Z.shape[0]
    matrices.check_size((n, m))
    arrays.require_memory(device, m * layout.bytes_per_row(Z), "Z")
    columns, overflowed = layout.pack(Z), arrays.zeros(device, 1, np.int32)
    out: Any
    if on_gpu:
        out = foreign.empty_like(X, (n, m), precision)
        _store(layout, columns if symmetric else layout.pack(X), columns, out, 0, overflowed)
    else:
        out = np.empty((n, m), precision)
        for rows in matrices.row_blocks(device, n, m * out.itemsize + layout.bytes_per_row(X)):
            block = arrays.empty(device, (rows.stop - rows.start, m), precision)
            if symmetric:
                own = _part(columns, rows)
                _store(layout, own, own, block, rows.start, overflowed)
                _store(layout, own, _part(columns, slice(rows.stop, m)), block, rows.stop, overflowed)
                block.get(out[rows])[:, : rows.start] = out[: rows.start, rows].T
            else:
                _store(layout, layout.pack(X[rows]), columns, block, 0, overflowed)
                block.get(out[rows])
            del block
    raise_if_set(overflowed)
    return out


class CudaExpansion:
    """X -> K(X, Z) @ V. Jobs over fixed ranges of columns give parts, which are added in order."""

    def __init__(
        self, device: Device, kernel: Kernel, Z: Matrix, V: Any, precision: Any, groups: Groups | None
    ) -> None:
        self._layout = layout = Layout(device, kernel, Z, precision)
        m, self._count = V.shape
        self._width = 1 if self._count == 1 else 8 if self._count <= 8 else 128 // layout.dtype.itemsize
        self._shape = (SHAPES if self._width <= 8 else WIDE_SHAPES)[layout.dtype.name]
        bounds, targets = groups or Groups(np.array([0, m]), np.arange(self._count)[None])
        tile, sizes = self._shape.columns, np.diff(bounds)
        span = tile * min(LONGEST_SUM // tile, max(8, m // (16 * tile), -(-m // (tile * MAX_GRID_Y // 2))))
        padded_sizes = -(-sizes // tile) * tile
        offsets = padded_sizes.cumsum() - padded_sizes
        jobs = [(g, first) for g, size in enumerate(sizes.tolist()) for first in range(0, size, span)]
        owners, firsts = np.array(jobs).T
        self._jobs = np.zeros((len(jobs), len(kernel_tiles.Job._fields)), np.int32)
        self._jobs[:, 2:5] = np.c_[
            bounds[owners] + firsts, np.minimum(span, sizes[owners] - firsts), offsets[owners] + firsts
        ]

        shape = -(-self._count // self._width) * self._width, int(padded_sizes.sum())
        matrices.check_size(shape)
        arrays.require_memory(device, m * layout.bytes_per_row(Z) + shape[0] * shape[1] * 8 + V.nbytes, "Z, with V,")
        self._columns, self._weights = layout.pack(Z), arrays.zeros(device, shape, precision)
        V = matrices.dense(device, V)
        for first, last, offset in zip(bounds[:-1].tolist(), bounds[1:].tolist(), offsets.tolist(), strict=True):
            matrices.copy_into(V[first:last], self._weights, offset, transposed=True)

        self._outputs, destinations = int(targets.max()) + 1, targets[owners].T.ravel()
        starts = np.r_[0, np.bincount(destinations, minlength=self._outputs).cumsum()]
        self._terms = arrays.upload(device, np.r_[starts, np.argsort(destinations, kind="stable")], np.int32)

    def __call__(self, X: Matrix) -> np.ndarray:
        return self._evaluate(X, np.empty((X.shape[0], self._outputs)))

    def on_gpu(self, X: Matrix) -> Array:
        """For a `DeviceMatrix`: in its library's array type, and its dtype."""
        return self._evaluate(X, foreign.empty_like(X, (len(X), self._outputs), X.dtype))

    def _evaluate(self, X: Matrix, out: Any) -> Any:
        layout, device, n = self._layout, self._layout.device, X.shape[0]
        on_device, overflowed = isinstance(out, Array), arrays.zeros(device, 1, np.int32)
        bytes_per_row = layout.bytes_per_row(X) + 8 * (len(self._jobs) * self._count + self._outputs)
        for rows in matrices.row_blocks(device, n, bytes_per_row):
            block = out[rows] if on_device else arrays.empty(device, out[rows].shape, out.dtype)
            self._fill(layout.pack(X[rows]), block, overflowed)
            if not on_device:
                block.get(out[rows])
        raise_if_set(overflowed)
        return out

    def _fill(self, rows: Any, out: Array, overflowed: Array) -> None:
        layout, device, n, jobs = self._layout, self._layout.device, len(out), self._jobs.copy()
        jobs[:, 1], jobs[:, 5] = n, n * np.arange(len(jobs))
        parts, table = arrays.empty(device, (self._count, len(jobs), n), np.float64), arrays.upload(device, jobs)
        method = layout.method(rows, self._columns)
        weigh = kernel_tiles.weigh(layout.dtype, method=method, width=self._width, indexed=False, **self._shape.options)
        for first in range(0, len(jobs), MAX_GRID_Y):
            grid = -(-n // self._shape.rows), len(table[first:][:MAX_GRID_Y]), len(self._weights) // self._width
            device.launch(
                weigh, grid, rows, 0, self._columns, 0, layout.numbers, table[first:], self._weights,
                self._weights.shape[1], self._count, parts, len(jobs) * n,
            )  # fmt: skip
        terms = self._terms, self._terms.at(self._outputs + 1), self._outputs
        device.launch(
            kernel_tiles.add_parts(out.dtype), blocks_for(device, out.size), parts, n, *terms, out, overflowed
        )
