"""Predictions of a network, and of a stochastic one that is drawn afresh for each row.

As on the CPU, no parameter is drawn: given a layer's input and masks, its pre-activations are independent Gaussians.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from fastlt.backends.cuda import arrays, layers, matrices
from fastlt.backends.cuda.arrays import Array, padded
from fastlt.backends.cuda.compiling import THREADS, kernel
from fastlt.backends.cuda.driver import Device
from fastlt.backends.cuda.language import Code, Int, Long, Longs, Real, Reals
from fastlt.backends.cuda.workspace import Packing, Workspace
from fastlt.backends.network import Distribution, Network
from fastlt.backends.tracing import I32, I64
from fastlt.formulas.layers import activate
from fastlt.formulas.noise import drop_threshold
from fastlt.formulas.posteriors import draw_unit, is_parameter_kept

_MASKS_AT_ONCE = 2**34  # random numbers between two looks at Ctrl-C


def _inputs(device: Device, X: Any) -> Array:
    inputs = arrays.zeros(device, (X.shape[0], padded(X.shape[1] + 1, X.dtype)), X.dtype)
    return matrices.gather(matrices.store(device, X), None, inputs, ones=True)


def _finish(workspace: Workspace, inputs: Array, output: str, shape: tuple[int, ...]) -> Array:
    """The workspace's scores for as many rows as `inputs` has, through `output`."""
    sharers, dtype = 4 if workspace.network.sizes[-1] <= 64 else 32, workspace.dtype
    out = arrays.empty(workspace.device, shape, np.int64 if output.endswith("argmax") else dtype)
    write = layers.write_predictions(dtype, output=output, sharers=sharers)
    workspace.device.launch(write, -(-len(inputs) * sharers // THREADS), workspace.batch(inputs), out, out)
    return out


def predict(
    device: Device, network: Network, coefs: Sequence[np.ndarray], intercepts: Sequence[np.ndarray], X: Any, output: str
) -> np.ndarray:
    packing, n = Packing(network, X.dtype), X.shape[0]
    weights, workspace = arrays.upload(device, packing.pack(coefs, intercepts)), None
    out = np.empty(n, np.int64) if output == "argmax" else np.empty((n, network.sizes[-1]), X.dtype)
    for rows in matrices.row_blocks(device, n, packing.bytes_per_row + matrices.stored_bytes(X) // n):
        inputs = _inputs(device, X[rows])
        workspace = workspace or Workspace(device, packing, weights, len(inputs), training=False)
        for layer in range(len(coefs)):
            workspace.forward(inputs, layer)
        _finish(workspace, inputs, output, out[rows].shape).get(out[rows])
    return out


class _Units(NamedTuple):
    """A layer's units, for `rows` rows from `first_row` on, under each of `key_count` keys."""

    keys: Longs
    key_count: Int
    first_row: Int
    rows: Int
    fan_in: Int
    fan_out: Int
    first_parameter: Int
    source_rows: Int  # those of the first layer are the same under every key


@kernel
def _square(code: Code, values: Reals, size: Long) -> None:
    for i in code.spread_over_grid(size):
        values[i] = values[i] ** 2


@kernel
def _draw(
    code: Code, units: _Units, means: Reals, spreads: Reals, inputs: Reals, threshold: Int, parameter: Real,
    values: Reals, squares: Reals, *, activation: str, masked: bool,
) -> None:  # fmt: skip
    """`means` and `spreads` are the units' moments; or if `masked`, the flat means and stds of all parameters."""
    pitch = layers.row_pitch(code, units.fan_out + 1)
    for place in code.spread_over_grid(units.key_count.cast(I64) * units.rows * units.fan_out):
        line, unit = (place // units.fan_out).cast(I32), (place % units.fan_out).cast(I32)
        key, row, source = units.keys[line // units.rows], units.first_row + line % units.rows, line % units.source_rows
        words, first = ((key >> 32).cast(I32), key.cast(I32)), units.first_parameter + unit
        if masked:
            mean, variance = code.variable(0, code.real), code.variable(0, code.real)
            for k in code.range(0, units.fan_in + 1):
                x = np.where(k < units.fan_in, inputs.row(source, layers.row_pitch(code, units.fan_in + 1))[k], 1)
                with code.when(x != 0):
                    number = first + k * units.fan_out
                    factor = np.where(is_parameter_kept(words, row, number, threshold), x, 0)
                    mean.value = mean.value + means[number] * factor
                    variance.value = variance.value + (spreads[number] * factor) ** 2
            moments = mean.value, variance.value
        else:
            moments = means.row(source, pitch)[unit], spreads.row(source, pitch)[unit]
        drawn = draw_unit(words, row, first + units.fan_in * units.fan_out, *moments, code.full(1))
        values.row(line, pitch)[unit] = value = activate(activation, parameter, drawn)[0]
        if not masked:
            squares.row(line, pitch)[unit] = value * value


class _Sampler:
    """Two networks without activations give the means and the variances; the draws come between their layers."""

    def __init__(self, device: Device, network: Network, distribution: Distribution, dtype: Any) -> None:
        self.device, self.network, self._threshold = device, network, drop_threshold(distribution.dropout)
        self.packing = Packing(network._replace(activation="identity"), dtype)
        mean, std = (np.asarray(flat, dtype) for flat in distribution[:2])
        self.masked = distribution.dropout > 0
        with np.errstate(over="ignore"):
            vectors = (mean, std) if self.masked else (self.packing.pack(*network.split(v)) for v in (mean, std * std))
        self._vectors = [arrays.upload(device, vector) for vector in vectors]

    def prepare(self, X: Any, first_row: int, key_count: int) -> None:
        """For these rows, under up to `key_count` keys at a time."""
        device, packing = self.device, self.packing
        self._inputs, self._first_row = _inputs(device, X), first_row
        self._spaces = [Workspace(device, packing, v, key_count * X.shape[0], training=False) for v in self._vectors]
        self._first_moments = []
        for squared, vector in enumerate(() if self.masked else self._vectors):
            if squared:
                device.launch(
                    _square(X.dtype), matrices.blocks_for(device, self._inputs.size), self._inputs, self._inputs.size
                )
            first_layer = Packing(packing.network._replace(sizes=self.network.sizes[:2]), X.dtype)
            space = Workspace(device, first_layer, vector, X.shape[0], training=False)
            space.forward(self._inputs, 0)
            self._first_moments.append(space.outputs[0])

    def classes(self, keys: Array) -> np.ndarray:
        device, rows, first_parameter, inputs = self.device, len(self._inputs), 0, self._inputs
        for layer, (fan_in, fan_out) in enumerate(pairwise(self.network.sizes)):
            outputs = [space.outputs[layer][: len(keys) * rows] for space in self._spaces]
            for space in self._spaces if layer and not self.masked else ():
                space.forward(inputs, layer)
            sources = self._vectors if self.masked else outputs if layer else self._first_moments
            units = _Units(keys, len(keys), self._first_row, rows, fan_in, fan_out, first_parameter, len(inputs))
            activation = self.network.activation if layer < len(self.network.sizes) - 2 else "identity"
            draw = _draw(self.packing.dtype, activation=activation, masked=self.masked)
            blocks = matrices.blocks_for(device, len(keys) * rows * fan_out)
            device.launch(draw, blocks, units, *sources, inputs, self._threshold, self.network.parameter, *outputs)
            first_parameter, inputs = first_parameter + (fan_in + 1) * fan_out, outputs[0]
        return _finish(self._spaces[0], inputs, "finite_argmax", (len(keys), rows)).get()


def draw_classes(device: Device, network: Network, distribution: Distribution, X: Any, keys: np.ndarray) -> np.ndarray:
    sampler, n, out = (
        _Sampler(device, network, distribution, X.dtype),
        X.shape[0],
        np.empty((len(keys), X.shape[0]), np.int64),
    )
    all_keys, bytes_per_row = (
        arrays.upload(device, keys, np.uint64),
        2 * sampler.packing.bytes_per_row + matrices.stored_bytes(X) // n,
    )
    lines = next(matrices.row_blocks(device, out.size, bytes_per_row)).stop
    lines = min(lines, max(1, _MASKS_AT_ONCE // network.n_parameters)) if sampler.masked else lines
    for first in range(0, n, lines):
        rows, key_count = slice(first, first + lines), max(1, lines // n)
        sampler.prepare(X[rows], first, key_count)
        for start in range(0, len(keys), key_count):
            out[start : start + key_count, rows] = sampler.classes(all_keys[start : start + key_count])
    return out
