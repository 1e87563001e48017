"""How a network lies in memory, and the records that describe it to compiled code.

Records hold addresses and sizes, never typed arrays, so one compilation serves every precision, activation and loss.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from fastlt.backends.cpu.compiling import as_input, inner
from fastlt.backends.cpu.microkernel import TILE_VECTORS
from fastlt.backends.cpu.network.products import dense_product, sparse_product, transpose
from fastlt.backends.cpu.routines import CACHE_LINE, aligned_empty, call
from fastlt.backends.cpu.vectors import lanes_of
from fastlt.backends.network import Network

_HUGE_PAGE = 2**21


def record_type(*names: str) -> np.dtype:
    return np.dtype([(name, np.int64) for name in names])


def records(kind: np.dtype, *rows: dict[str, int]) -> np.ndarray:
    """An array of records. A field that is not given is zero."""
    return np.array([tuple([row.get(name, 0) for name in kind.names or ()]) for row in rows], kind)


# Pitches and steps count elements. Panel p's weights and bias lie p * panel_step after the first's.
WEIGHT_FIELDS = ("fan_in", "fan_out", "weights", "bias", "weight_pitch", "panel_step")
COMMON_FIELDS = ("itemsize", "panel", "dense_product", "sparse_product", "transpose", "values", "indices", "bounds")


@inner
def multiply(
    plan: Any, layer: Any, panel: int, out: int, out_pitch: int, rows: int, source: tuple[int, int, int]
) -> None:
    """One panel of a layer's affine map, written at `out`.

    `source` is (address, pitch, 0) for dense rows, or (firsts, stops, 1) for rows of the plan's CSR matrix.
    """
    columns, shift = min(plan.panel, layer.fan_out - panel * plan.panel), panel * layer.panel_step * plan.itemsize
    bias, weights = layer.bias + shift, layer.weights + shift
    if source[2]:
        call(plan.sparse_product, out, out_pitch, rows, columns, bias, 0, weights, layer.weight_pitch,
             plan.values, plan.indices, source[0], source[1])  # fmt: skip
    else:
        call(plan.dense_product, out, out_pitch, rows, columns, bias, weights, layer.weight_pitch,
             source[0], source[1], layer.fan_in)  # fmt: skip


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def panel_width(dtype: Any) -> int:
    return TILE_VECTORS * lanes_of(dtype)


def row_pitch(columns: int, dtype: Any) -> int:
    """Whole vectors. A long row takes an odd number of cache lines, so that a column spreads over all cache sets."""
    line = CACHE_LINE // np.dtype(dtype).itemsize
    return round_up(columns, lanes_of(dtype)) if columns <= 4 * line else (-(-columns // line) | 1) * line


class Memory:
    """Keeps arrays alive for as long as their addresses are in use."""

    def __init__(self) -> None:
        self._arrays: list[np.ndarray] = []

    def keep(self, array: np.ndarray) -> int:
        self._arrays.append(array)
        return array.ctypes.data

    def describe_input(self, X: Any, ragged: bool = False) -> dict[str, int]:
        """The COMMON_FIELDS for dense or CSR rows."""
        dtype = X.dtype
        fields = {
            "itemsize": dtype.itemsize,
            "panel": panel_width(dtype),
            "dense_product": dense_product(dtype, ragged=ragged),
            "transpose": transpose(dtype),
        }
        if not sparse.issparse(X):
            return fields | {"values": self.keep(as_input(X))}
        return fields | {
            "sparse_product": sparse_product(dtype, ragged=ragged),
            "values": self.keep(as_input(X.data)),
            "indices": self.keep(as_input(X.indices, np.int32)),
            "bounds": self.keep(as_input(X.indptr, np.int64)),
        }


def aligned_zeros(count: int, dtype: Any) -> np.ndarray:
    """On huge pages, if it is large enough to gain: small ones scatter unevenly over the second-level cache."""
    size = count * np.dtype(dtype).itemsize
    if size < _HUGE_PAGE // 8:
        array = aligned_empty(count, dtype)
    else:  # NumPy asks the system for huge pages from two of them up. The spare room is never touched.
        spare = np.empty(round_up(size, _HUGE_PAGE) + _HUGE_PAGE + 4096, np.uint8)
        array = spare[4096 + -(spare.ctypes.data + 4096) % _HUGE_PAGE :][:size].view(dtype)
    array.fill(0)
    return array


class Panels(NamedTuple):
    """Where one layer's (fan_in + 1, fan_out) matrix lies: `strips` panels of `width` columns, one after another."""

    fan_in: int
    fan_out: int
    offset: int
    strips: int
    width: int

    @property
    def step(self) -> int:
        return (self.fan_in + 1) * self.width

    def view(self, packed: np.ndarray) -> np.ndarray:
        return packed[self.offset : self.offset + self.strips * self.step].reshape(self.strips, -1, self.width)

    def describe(self, packed: int, itemsize: int) -> dict[str, int]:
        """The WEIGHT_FIELDS, for parameters packed at this address."""
        weights = packed + self.offset * itemsize
        bias = weights + self.fan_in * self.width * itemsize
        return dict(zip(WEIGHT_FIELDS, (self.fan_in, self.fan_out, weights, bias, self.width, self.step), strict=True))


class Packing:
    """Parameters in panels, so that a product streams through contiguous memory. Padding is zero."""

    def __init__(self, network: Network, dtype: Any) -> None:
        self.network, self.dtype = network, np.dtype(dtype)
        self.layers: list[Panels] = []
        self.size = 0
        for fan_in, fan_out in pairwise(network.sizes):
            width = min(round_up(fan_out, lanes_of(dtype)), panel_width(dtype))
            self.layers.append(Panels(fan_in, fan_out, self.size, -(-fan_out // width), width))
            self.size += self.layers[-1].strips * self.layers[-1].step

    def _pairs(self, packed: np.ndarray, coefs: Any, intercepts: Any) -> Any:
        """Matching views of the two layouts."""
        for layer, coef, intercept in zip(self.layers, coefs, intercepts, strict=True):
            panels = layer.view(packed)
            for first, panel in zip(range(0, layer.fan_out, layer.width), panels, strict=True):
                columns = slice(first, first + layer.width)
                yield panel[:-1, : layer.fan_out - first], coef[:, columns]
                yield panel[-1, : layer.fan_out - first], intercept[columns]

    def pack(self, packed: np.ndarray, coefs: Any, intercepts: Any) -> np.ndarray:
        for inside, outside in self._pairs(packed, coefs, intercepts):
            inside[...] = outside
        return packed

    def without_biases(self, packed: np.ndarray) -> np.ndarray:
        """A packed copy in which they are zero."""
        copy = packed[: self.size].copy()
        for layer in self.layers:
            layer.view(copy)[:, -1] = 0
        return copy

    def unpack(self, packed: np.ndarray) -> np.ndarray:
        flat = np.empty(self.network.n_parameters, self.dtype)
        for inside, outside in self._pairs(packed, *self.network.split(flat)):
            outside[...] = inside
        return flat
