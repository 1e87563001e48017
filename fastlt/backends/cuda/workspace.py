"""A network's weights and a batch's buffers on the GPU, and the launches that take one batch through them."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from fastlt.backends.cuda import arrays, layers
from fastlt.backends.cuda.arrays import Array, padded
from fastlt.backends.cuda.driver import Device, Launch
from fastlt.backends.cuda.layers import Batch, Hidden, Layer
from fastlt.backends.cuda.matrices import MAX_COLUMNS, copy_into
from fastlt.backends.cuda.tile import Shape
from fastlt.backends.network import Network

SMALL, MEDIUM = Shape(32, 32, 32, 32, 2, groups=4), Shape(64, 64, 32, 32, 2)
_TILES_TO_FILL = 1  # for each multiprocessor
_CHAINED_STAGES = 4  # a phase of up to so many stages of a small tile is over before another launch could start
_MAX_UNITS = 2**20


class Packing:
    """Where each layer's padded matrix lies in a vector of `size` numbers."""

    def __init__(self, network: Network, dtype: Any) -> None:
        if network.sizes[0] >= MAX_COLUMNS or max(network.sizes[1:]) > _MAX_UNITS:
            raise ValueError(
                f"device='cuda' takes under {MAX_COLUMNS:,} features and up to {_MAX_UNITS:,} units a layer"
            )
        self.network, self.dtype = network, np.dtype(dtype)
        self.shapes = [(fan_in + 1, padded(fan_out, dtype)) for fan_in, fan_out in pairwise(network.sizes)]
        self.starts = np.cumsum([0, *(rows * pitch for rows, pitch in self.shapes)]).tolist()
        self.size = self.starts[-1]

    def _matrices(self, packed: np.ndarray) -> list[np.ndarray]:
        parts = zip(pairwise(self.starts), self.shapes, self.network.sizes[1:], strict=True)
        return [packed[first:last].reshape(shape)[:, :fan_out] for (first, last), shape, fan_out in parts]

    def pack(self, coefs: Sequence[np.ndarray], intercepts: Sequence[np.ndarray]) -> np.ndarray:
        packed = np.zeros(self.size, self.dtype)
        for matrix, weights, bias in zip(self._matrices(packed), coefs, intercepts, strict=True):
            matrix[:-1], matrix[-1] = weights, bias
        return packed

    def unpack(self, packed: np.ndarray) -> np.ndarray:
        return np.concatenate([matrix.ravel() for matrix in self._matrices(packed)])

    @property
    def bytes_per_row(self) -> int:
        """Of a batch's inputs and workspace."""
        sizes = self.network.sizes
        return (
            padded(sizes[0] + 1, self.dtype) + 2 * sum(padded(size + 1, self.dtype) for size in sizes[1:])
        ) * self.dtype.itemsize


class Workspace:
    """Buffers for up to `rows` rows. Only for training are there deltas, and ones after each layer's outputs."""

    def __init__(self, device: Device, packing: Packing, weights: Array, rows: int, *, training: bool) -> None:
        self.device, self.rows, self.network, self.dtype = device, rows, packing.network, packing.dtype
        sizes, dtype = self.network.sizes, self.dtype
        self.outputs = [arrays.zeros(device, (rows, padded(size + 1, dtype)), dtype) for size in sizes[1:]]
        self._deltas = [arrays.empty(device, (rows * training, padded(size, dtype)), dtype) for size in sizes[1:]]
        self._weights, self._small = weights, SMALL if dtype == np.float32 else SMALL._replace(warp_rows=16)
        if training:
            one = arrays.upload(device, np.ones(1, dtype))
            for buffer, size in zip(self.outputs, sizes[1:], strict=True):
                copy_into(Array(device, one.address, (rows, 1), dtype, one, (0, 0)), buffer, size)
        outputs, deltas = ([0, *(array.address for array in kind)] for kind in (self.outputs, self._deltas))
        firsts = np.cumsum([0, *((fan_in + 1) * fan_out for fan_in, fan_out in pairwise(sizes))])
        table = [
            Layer(
                sizes[k],
                sizes[k + 1],
                firsts[k],
                weights.at(start),
                outputs[k],
                outputs[k + 1],
                deltas[k + 1],
                deltas[k],
            )
            for k, start in enumerate(packing.starts[:-1])
        ]
        self._table = arrays.upload(device, np.array(table, np.int64))

    def batch(self, inputs: Array, record: Array | int = 0) -> Batch:
        return Batch(self._table, len(self.outputs), inputs, len(inputs), record)

    def _shape_for(self, *products: tuple[int, int]) -> Shape:
        """Larger tiles load less, so they are the choice as soon as there are enough to fill the GPU."""
        tiles = sum(int(np.prod(MEDIUM.grid(*product))) for product in products)
        return MEDIUM if tiles >= _TILES_TO_FILL * self.device.multiprocessors else self._small

    def forward(self, inputs: Array, layer: int) -> None:
        """One layer, for as many rows as the first's `inputs`. Their number changes no tile, and so no rounding."""
        options = {"activation": self.network.activation, "mode": "predict", "loss": None, "backward": False}
        grid, hidden = MEDIUM.grid(len(inputs), self.network.sizes[layer + 1]), Hidden(self.network.parameter, 0, 0, 0)
        forward = layers.propagate(self.dtype, **options, **MEDIUM.options)
        self.device.launch(forward, grid, self.batch(inputs), layer, layer + 1, hidden, layers.Targets(0, 0, 0, 0))

    def differentiating(self, batch: Batch, hidden: Hidden, targets: layers.Targets) -> list[Launch]:
        """Forward and back. Neighbouring phases share a launch if each is over sooner than another could start."""
        network, depth, small = self.network, len(self.outputs), self._small
        fans = list(pairwise(network.sizes))
        products = [*fans, (0, 1), *((fan_out, fan_in) for fan_in, fan_out in fans[:0:-1])]  # terms, columns
        terms_at_once = small.groups * 64 // self.dtype.itemsize
        options = {"activation": network.activation, "mode": "dropout" if hidden.drop_threshold else "train"}
        chain = layers.propagate(self.dtype, **options, loss=network.loss, backward=True, **small.options)
        launches: list[Launch] = []
        chain_start = None
        for phase, (terms, columns) in enumerate(products):
            down, across = small.grid(batch.rows, columns)
            if across == 1 or across * -(-terms // terms_at_once) <= _CHAINED_STAGES:
                if chain_start is None:
                    chain_start = phase
                else:
                    launches.pop()
                launches.append(Launch(chain, down, (batch, chain_start, phase + 1, hidden, targets)))
                continue
            chain_start, shape = None, self._shape_for((batch.rows, columns))
            only = options if phase < depth else {"activation": None, "mode": "train"}
            single = layers.propagate(self.dtype, **only, loss=None, backward=phase > depth, **shape.options)
            launches.append(Launch(single, shape.grid(batch.rows, columns), (batch, phase, phase + 1, hidden, targets)))
        return launches

    def update_grid(self, *, small: bool) -> tuple[Shape, tuple[int, int]]:
        products = [(fan_in + 1, fan_out) for fan_in, fan_out in pairwise(self.network.sizes)]
        shape = self._small if small else self._shape_for(*products)
        return shape, (max(int(np.prod(shape.grid(*product))) for product in products), len(products))
