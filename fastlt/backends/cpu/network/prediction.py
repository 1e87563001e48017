"""The forward pass alone. A task takes a block of rows through every layer, so its activations stay in cache."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastlt.backends.cpu.compiling import as_input, compiled, inner
from fastlt.backends.cpu.network.layout import (
    COMMON_FIELDS,
    WEIGHT_FIELDS,
    Memory,
    Packing,
    aligned_zeros,
    multiply,
    panel_width,
    record_type,
    records,
    row_pitch,
)
from fastlt.backends.cpu.network.outputs import write_predictions, write_winners
from fastlt.backends.cpu.network.sweeps import activate_block
from fastlt.backends.cpu.routines import address, call, keep_alive, scratch
from fastlt.backends.cpu.tasks import tasks
from fastlt.backends.cpu.team import Team
from fastlt.backends.network import Network

_LAYER = record_type(*WEIGHT_FIELDS)
_PLAN = record_type(*COMMON_FIELDS, "activate", "finish", "rows", "block", "pitch", "out", "out_row_bytes")
BLOCK_UNIT = 48  # whole tiles and whole vectors of rows, on every target
WORTH_PACKING = 400  # rows


def describe_layers(
    memory: Memory, network: Network, coefs: Any, intercepts: Any, dtype: np.dtype, in_place: bool
) -> np.ndarray:
    """A record for each layer, of the caller's own arrays if `in_place`, or else of a packed copy."""
    if not in_place:
        packing = Packing(network, dtype)
        packed = memory.keep(packing.pack(aligned_zeros(packing.size, dtype), coefs, intercepts))
        return records(_LAYER, *(panels.describe(packed, dtype.itemsize) for panels in packing.layers))
    layers, panel = [], panel_width(dtype)
    for coef, intercept in zip(coefs, intercepts, strict=True):
        places = (memory.keep(as_input(coef, dtype)), memory.keep(as_input(intercept, dtype)))
        layers.append((*coef.shape, *places, coef.shape[1], panel))
    return np.array(layers, _LAYER)


@inner
def input_rows(plan: Any, features: int, first: int) -> tuple[int, int, int]:
    """The rows of the plan's matrix from `first` on, as a source for `multiply`."""
    if plan.bounds:
        return plan.bounds + 8 * first, plan.bounds + 8 * (first + 1), 1
    return plan.values + first * features * plan.itemsize, features, 0


@tasks
def _predict_block(task: int, plan: Any, layers: np.ndarray, parameter: float) -> None:
    first, size = task * plan.block, plan.itemsize
    rows, half = min(plan.block, plan.rows - first), plan.block * plan.pitch * size
    space = scratch(2 * half, np.uint8)
    here, there = address(space, 0), address(space, half)
    source = input_rows(plan, layers[0].fan_in, first)
    for index in range(len(layers)):
        layer = layers[index]
        for column in range(0, layer.fan_out, plan.panel):
            out = here + column * size
            multiply(plan, layer, column // plan.panel, out, plan.pitch, rows, source)
            if index < len(layers) - 1:
                call(plan.activate, out, out, plan.pitch, rows, min(plan.panel, layer.fan_out - column), parameter)
        source, here, there = (here, plan.pitch, 0), there, here
    outputs = layers[len(layers) - 1].fan_out
    call(plan.transpose, here, plan.block, there, plan.pitch, rows, outputs)
    call(plan.finish, plan.out + first * plan.out_row_bytes, here, plan.block, outputs, rows)
    keep_alive(space)


@compiled
def _predict(board: np.ndarray, plans: np.ndarray, layers: np.ndarray, parameter: float) -> None:
    plan = plans[0]
    _predict_block(board, (plan.rows + plan.block - 1) // plan.block, plan, layers, parameter)


def predict(
    network: Network,
    coefs: Sequence[np.ndarray],
    intercepts: Sequence[np.ndarray],
    X: Any,
    output: str,
    n_jobs: int | None,
) -> np.ndarray:
    rows, dtype, memory = X.shape[0], X.dtype, Memory()
    in_place = rows < WORTH_PACKING
    layers = describe_layers(memory, network, coefs, intercepts, dtype, in_place)
    out = np.empty(rows, np.int64) if output == "argmax" else np.empty((rows, network.sizes[-1]), dtype)
    plan = memory.describe_input(X, ragged=in_place) | {
        "activate": activate_block(dtype, name=network.activation),
        "finish": write_winners(dtype, flags_overflow=False)
        if output == "argmax"
        else write_predictions(dtype, output=output),
        "rows": rows,
        "block": BLOCK_UNIT if in_place else 2 * BLOCK_UNIT,
        "pitch": row_pitch(max(network.sizes[1:]), dtype),
        "out": memory.keep(out),
        "out_row_bytes": out.itemsize * (1 if output == "argmax" else network.sizes[-1]),
    }

    def run(board: np.ndarray, _: Memory) -> None:  # holds the memory even if an interrupted caller has moved on
        _predict(board, records(_PLAN, plan), layers, float(network.parameter))

    with Team(n_jobs if rows > BLOCK_UNIT else 1) as team:
        team.run(run, memory, work=rows * (2.0 * network.n_parameters + 2000))
    return out
