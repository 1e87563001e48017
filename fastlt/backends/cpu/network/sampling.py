"""Predictions of a stochastic network, with a fresh draw of all its parameters for each row.

No parameter is drawn. Given a layer's input, its pre-activations are independent Gaussians, whose means and variances
take one product each; sampling those gives the output the same law (Kingma, Salimans and Welling 2015). Under dropout
that holds once each parameter's mask has been drawn.
"""

from typing import Any

import numpy as np
from scipy import sparse

from fastlt.backends.cpu.compiling import as_input, compiled
from fastlt.backends.cpu.network.layout import COMMON_FIELDS, Memory, multiply, record_type, records, row_pitch
from fastlt.backends.cpu.network.outputs import write_winners
from fastlt.backends.cpu.network.prediction import BLOCK_UNIT, WORTH_PACKING, describe_layers, input_rows
from fastlt.backends.cpu.network.sweeps import cells
from fastlt.backends.cpu.routines import (
    Code,
    Int,
    Int32s,
    Ints,
    Real,
    Reals,
    address,
    call,
    keep_alive,
    routine,
    scratch,
)
from fastlt.backends.cpu.tasks import tasks
from fastlt.backends.cpu.team import Team
from fastlt.backends.network import Distribution, Network
from fastlt.backends.tracing import I32
from fastlt.formulas.layers import activate
from fastlt.formulas.noise import drop_threshold
from fastlt.formulas.posteriors import draw_unit, is_parameter_kept

_PLAN = record_type(
    *COMMON_FIELDS,
    *("square", "masked_moments", "sparse_masked_moments", "draw_hidden", "draw_scores", "finish"),  # routines
    *("rows", "block", "pitch", "square_pitch", "threshold", "out"),
)
_MASKED_COST = 40  # of a parameter, as a multiple of its cost in a plain product


def _key_words(key: Any) -> tuple[Any, Any]:
    return (key >> 32).cast(I32), key.cast(I32)


@routine
def _square(code: Code, out: Reals, out_pitch: Int, source: Reals, pitch: Int, rows: Int, columns: Int) -> None:
    for row in code.range(0, rows):
        for column, mask in code.vectors(columns):
            (out + row * out_pitch).store(column, (source + row * pitch).load(column, mask) ** 2)


@routine
def _masked_moments(
    code: Code,
    means: Reals,
    variances: Reals,
    pitch: Int,
    rows: Int,
    first_row: Int,
    key: Int,
    threshold: Int,
    mean: Reals,
    std: Reals,
    first_parameter: Int,
    fan_in: Int,
    fan_out: Int,
    values: Reals,
    value_pitch: Int,
    indices: Int32s,
    bounds: Ints,
    *,
    is_sparse: bool,
) -> None:
    """The moments of a layer's pre-activations, under a mask for each row. `mean` and `std` are whole flat vectors."""

    def add(row: Any, feature: Any, value: Any) -> None:
        first = first_parameter + feature * fan_out
        with code.when(value != 0):
            for column, mask in code.vectors(fan_out):
                places, out = code.lane_numbers().cast(I32) + (first + column), row * pitch + column
                kept = is_parameter_kept(_key_words(key), (first_row + row).cast(I32), places, threshold.cast(I32))
                factor = np.where(kept, value, 0)
                means.store(out, means.load(out) + mean.load(first + column, mask) * factor)
                variances.store(out, variances.load(out) + (std.load(first + column, mask) * factor) ** 2)

    for row in code.range(0, rows):
        for column in code.range(0, fan_out, code.lanes):
            means.store(row * pitch + column, 0)
            variances.store(row * pitch + column, 0)
        add(row, fan_in, code.full(1).lane(0))
        for k in code.range(bounds[row], bounds[row + 1]) if is_sparse else code.range(0, fan_in):
            add(row, indices[k] if is_sparse else k, values[k] if is_sparse else values[row * value_pitch + k])


@routine
def _draw_units(
    code: Code,
    means: Reals,
    variances: Reals,
    pitch: Int,
    rows: Int,
    columns: Int,
    first_row: Int,
    key: Int,
    first_bias: Int,
    parameter: Real,
    *,
    activation: str,
) -> None:
    """Replace each mean by the unit's drawn value, and each variance by the square of that."""
    for row, column in cells(code, rows, columns):
        place, biases = row * pitch + column, code.lane_numbers().cast(I32) + (first_bias + column)
        moments = means.load(place), variances.load(place)
        drawn = draw_unit(_key_words(key), (first_row + row).cast(I32), biases, *moments, code.full(1))
        value = activate(activation, parameter, drawn)[0]
        means.store(place, value)
        variances.store(place, value * value)


@tasks
def _draw_block(task: int, plans: np.ndarray, layers: np.ndarray, keys: np.ndarray, parameter: float) -> None:
    """Entry 0 of `plans` and `layers` is for the means. Entry 1 is for the variances, or under dropout the stds."""
    plan = plans[0]
    turn, index = divmod(task, (plan.rows + plan.block - 1) // plan.block)
    first, size, pitch, key = index * plan.block, plan.itemsize, plan.pitch, keys[turn]
    rows, part = min(plan.block, plan.rows - first), plan.block * pitch * size
    space = scratch(4 * part + plan.block * plan.square_pitch * size, np.uint8)
    here, there, squares_at = address(space, 0), address(space, 2 * part), address(space, 4 * part)
    source = squares = input_rows(plan, layers[0, 0].fan_in, first)
    if plan.square:
        call(plan.square, squares_at, plan.square_pitch, source[0], source[1], rows, source[1])
        squares = (squares_at, plan.square_pitch, 0)
    first_parameter, last = 0, layers.shape[1] - 1
    for depth in range(last + 1):
        layer = layers[0, depth]
        if plan.masked_moments:
            where = plan.sparse_masked_moments if source[2] else plan.masked_moments
            call(where, here, here + part, pitch, rows, first, key, plan.threshold, layers[0, 0].weights,
                 layers[1, 0].weights, first_parameter, layer.fan_in, layer.fan_out,
                 plan.values if source[2] else source[0], source[1], plan.indices, source[0])  # fmt: skip
        first_parameter += (layer.fan_in + 1) * layer.fan_out
        for column in range(0, layer.fan_out, plan.panel):
            out = here + column * size
            if not plan.masked_moments:
                multiply(plan, layer, column // plan.panel, out, pitch, rows, source)
                multiply(plans[1], layers[1, depth], column // plan.panel, out + part, pitch, rows, squares)
            call(plan.draw_scores if depth == last else plan.draw_hidden, out, out + part, pitch, rows,
                 min(plan.panel, layer.fan_out - column), first, key, first_parameter - layer.fan_out + column,
                 parameter)  # fmt: skip
        source, squares, here, there = (here, pitch, 0), (here + part, pitch, 0), there, here
    call(plan.transpose, here, plan.block, there, pitch, rows, layers[0, last].fan_out)
    call(plan.finish, plan.out + 8 * (turn * plan.rows + first), here, plan.block, layers[0, last].fan_out, rows)
    keep_alive(space)


@compiled
def _draw(board: np.ndarray, plans: np.ndarray, layers: np.ndarray, keys: np.ndarray, parameter: float) -> None:
    blocks = (plans[0].rows + plans[0].block - 1) // plans[0].block
    _draw_block(board, len(keys) * blocks, plans, layers, keys, parameter)


def draw_classes(
    network: Network, distribution: Distribution, X: Any, keys: np.ndarray, n_jobs: int | None
) -> np.ndarray:
    """See `fastlt.backends.network.NetworkBackend`."""
    rows, dtype, memory, is_sparse = X.shape[0], X.dtype, Memory(), sparse.issparse(X)
    mean, std, masks = as_input(distribution.mean, dtype), as_input(distribution.std, dtype), distribution.dropout > 0
    in_place = masks or rows * len(keys) < WORTH_PACKING
    out = np.empty((len(keys), rows), np.int64)
    plan = memory.describe_input(X, ragged=in_place) | {
        "draw_hidden": _draw_units(dtype, activation=network.activation),
        "draw_scores": _draw_units(dtype, activation="identity"),
        "finish": write_winners(dtype, flags_overflow=True),
        "rows": rows,
        "block": BLOCK_UNIT,
        "pitch": row_pitch(max(network.sizes[1:]), dtype),
        "threshold": drop_threshold(distribution.dropout),
        "out": memory.keep(out),
    }
    of_squares = {}
    if masks:
        plan["masked_moments"] = _masked_moments(dtype, is_sparse=False)
        plan["sparse_masked_moments"] = _masked_moments(dtype, is_sparse=True) if is_sparse else 0
    elif is_sparse:
        with np.errstate(over="ignore"):
            of_squares = {"values": memory.keep(np.square(X.data))}
    else:
        plan |= {"square": _square(dtype), "square_pitch": row_pitch(network.sizes[0], dtype)}
    plans = records(_PLAN, plan, plan | of_squares)
    vectors = (mean, std if masks else np.square(std))
    layers = np.stack([describe_layers(memory, network, *network.split(flat), dtype, in_place) for flat in vectors])

    def run(board: np.ndarray, _: Memory) -> None:  # holds the memory even if an interrupted caller has moved on
        _draw(board, plans, layers, as_input(keys, np.uint64).view(np.int64), float(network.parameter))

    row_work = 2.0 * network.n_parameters * (_MASKED_COST if masks else 2) + 200 * sum(network.sizes[1:]) + 2000
    with Team(n_jobs) as team:
        team.run(run, memory, work=out.size * row_work)
    return out
