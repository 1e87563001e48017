"""The compiled training loop.

A batch goes through in chunks of rows, and a chunk in phases: gather, each layer forward, the loss, each layer
backward, each layer's update. A phase is a loop of tasks, each one panel by one block of rows. Tasks are in panel
order, so a thread updates the same weights that it multiplies by, and they stay in its cache. The cut does not depend
on the number of threads, and so neither does the result.

A small network's phases are too short to share. Its batch is cut into shards instead, each with buffers of its own,
and one thread takes a shard through all the phases. The shards' gradients are then added up and applied.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fastlt.backends.cpu.compiling import compiled, inner
from fastlt.backends.cpu.microkernel import TILE_VECTORS
from fastlt.backends.cpu.network.layout import COMMON_FIELDS, WEIGHT_FIELDS, multiply, record_type
from fastlt.backends.cpu.network.sweeps import AVERAGE_SHARE, BATCH_LOSS, GRADIENT_SCALE, LAST_PENALTY, RATE, VISIT
from fastlt.backends.cpu.routines import CACHE_LINE, address, call
from fastlt.backends.cpu.tasks import CANCELLED, tasks
from fastlt.backends.cpu.vectors import REGISTER_BYTES
from fastlt.backends.tracing import I64

LAYER = record_type(
    *WEIGHT_FIELDS,
    *("index", "offset", "is_hidden", "is_sparse", "panels", "update_tasks"),
    *("inputs", "input_pitch"),
    *("outputs", "slopes", "deltas", "pitch"),  # each (chunk rows, pitch)
    *("forward_block", "backward_block", "update_block"),  # rows in a task
)
PLAN = record_type(
    *COMMON_FIELDS,
    *("gather", "gradient_product", "add_up", "activate", "differentiate_loss", "apply_slopes", "update"),  # routines
    *("targets", "row_weights", "settings", "zeros", "one"),
    *("chunk", "gather_block", "slots", "slot_step"),
    *("sums", "shard_step"),  # what each task of a phase adds up; elements from a shard's gradient to the next's
    "to_gradient",  # bytes from a weight to the sum of its gradient over earlier chunks
    *("transposed", "score_lines", "score_step"),  # scratch for a layer's weights, and for each loss task's scores
    *("firsts", "stops", "column_values", "column_rows", "column_bounds"),  # a chunk of CSR rows
)
LOSS_BLOCK = 64  # rows in a task
SUMS_PITCH = CACHE_LINE // 8  # each task adds up into a cache line of its own
_GRADIENT_ROWS = 24


@intrinsic
def _gradient_space(_: Any) -> Any:
    """The address of _GRADIENT_ROWS rows of a panel, on the stack."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        space = cgutils.alloca_once(builder, ir.ArrayType(I64, _GRADIENT_ROWS * TILE_VECTORS * REGISTER_BYTES // 8))
        space.align = CACHE_LINE
        return builder.ptrtoint(space, I64)

    return types.int64(), codegen


@inner
def _blocks(rows: int, block: int) -> int:
    return (rows + block - 1) // block


@inner
def _cell(task: int, rows: int, block: int) -> tuple[int, int, int]:
    """A task's panel, first row and number of rows."""
    panel, index = divmod(task, _blocks(rows, block))
    return panel, index * block, min(block, rows - index * block)


@tasks
def _gather(task: int, plan: Any, layer: Any, order: int, rows: int, known: int) -> None:
    _, top, count = _cell(task, rows, plan.gather_block)
    if layer.is_sparse:
        call(plan.gather, plan.firsts, plan.stops, plan.column_values, plan.column_rows, plan.column_bounds,
             plan.values, plan.indices, plan.bounds, layer.fan_in, order, rows)  # fmt: skip
    else:
        out = layer.inputs + top * layer.input_pitch * plan.itemsize
        call(plan.gather, out, layer.input_pitch, plan.values, layer.fan_in, order + 8 * top, count, known - top)


@tasks
def _forward(task: int, plan: Any, layer: Any, rows: int, visit: int) -> None:
    panel, top, count = _cell(task, rows, layer.forward_block)
    column = panel * plan.panel
    place = (top * layer.pitch + column) * plan.itemsize
    if layer.is_sparse:
        source = (plan.firsts + 8 * top, plan.stops + 8 * top, 1)
    else:
        source = (layer.inputs + top * layer.input_pitch * plan.itemsize, layer.input_pitch, 0)
    multiply(plan, layer, panel, layer.outputs + place, layer.pitch, count, source)
    if layer.is_hidden:
        call(plan.activate, layer.outputs + place, layer.outputs + place, layer.slopes + place, layer.pitch, count,
             min(plan.panel, layer.fan_out - column), plan.settings, layer.index, visit + top, column)  # fmt: skip


@tasks
def _loss(task: int, plan: Any, layer: Any, order: int, rows: int) -> None:
    _, top, count = _cell(task, rows, LOSS_BLOCK)
    place, lines = top * layer.pitch * plan.itemsize, plan.score_lines + task * plan.score_step * plan.itemsize
    call(plan.transpose, lines, LOSS_BLOCK, layer.outputs + place, layer.pitch, count, layer.fan_out)
    call(plan.differentiate_loss, lines, LOSS_BLOCK, layer.fan_out, count, order + 8 * top, plan.targets,
         plan.row_weights, plan.sums + 8 * SUMS_PITCH * task, plan.settings)  # fmt: skip
    call(plan.transpose, layer.deltas + place, layer.pitch, lines, LOSS_BLOCK, layer.fan_out, count)


@tasks
def _transpose_weights(panel: int, plan: Any, layer: Any) -> None:
    """One panel of the transposed weights, which has `layer.pitch` rows."""
    top, size = panel * plan.panel, plan.itemsize
    for source in range(layer.panels):
        column = source * plan.panel
        out = plan.transposed + (panel * layer.pitch + column) * plan.panel * size
        weights = layer.weights + (source * layer.panel_step + top * layer.weight_pitch) * size
        call(plan.transpose, out, plan.panel, weights, layer.weight_pitch, min(plan.panel, layer.fan_in - top),
             min(plan.panel, layer.fan_out - column))  # fmt: skip


@tasks
def _backward(task: int, plan: Any, layer: Any, above: Any, rows: int) -> None:
    """This layer's deltas, from those of the layer above."""
    panel, top, count = _cell(task, rows, layer.backward_block)
    column, size = panel * plan.panel, plan.itemsize
    columns, place = min(plan.panel, layer.fan_out - column), (top * layer.pitch + column) * size
    call(plan.dense_product, layer.deltas + place, layer.pitch, count, columns, plan.zeros,
         plan.transposed + column * above.pitch * size, plan.panel,
         above.deltas + top * above.pitch * size, above.pitch, above.fan_out)  # fmt: skip
    call(plan.apply_slopes, layer.deltas + place, layer.slopes + place, layer.pitch, count, columns)


@tasks
def _update(task: int, plan: Any, layer: Any, rows: int, shards: int, resumes: bool, applies: bool) -> None:
    """Find the gradient of a block of weights, and store it unless the task `applies` it.

    It is the sum over `shards`, if any; else that of `rows` rows, plus that of earlier chunks if it `resumes`.
    """
    panel, top, count = _cell(task, layer.fan_in, layer.update_block)
    size, pitch, space = plan.itemsize, layer.weight_pitch, _gradient_space()
    columns, deltas = min(plan.panel, layer.fan_out - panel * plan.panel), layer.deltas + panel * plan.panel * size
    stop = top + count
    while top < stop + (stop == layer.fan_in):  # the last block goes on to the bias
        is_bias = top == layer.fan_in
        height = 1 if is_bias else min(_GRADIENT_ROWS, stop - top)
        offset = panel * layer.panel_step + top * pitch
        weights = layer.weights + offset * size
        out = space if applies else weights + plan.to_gradient
        start, start_pitch = (weights + plan.to_gradient, pitch) if resumes else (plan.zeros, 0)
        if shards:
            call(plan.add_up, out, weights + plan.to_gradient, plan.shard_step, shards, height * pitch)
        elif layer.is_sparse and not is_bias:
            bounds = plan.column_bounds + 8 * top
            call(plan.sparse_product, out, pitch, height, columns, start, start_pitch, deltas, layer.pitch,
                 plan.column_values, plan.column_rows, bounds, bounds + 8)  # fmt: skip
        else:
            left, step = (plan.one, 0) if is_bias else (layer.inputs + top * size, layer.input_pitch)
            call(plan.gradient_product, out, pitch, height, columns, start, start_pitch, deltas, layer.pitch, left,
                 step, rows, weights if applies else out, plan.slot_step, plan.slots if applies else 1)  # fmt: skip
        if applies:
            call(plan.update, weights, plan.slot_step, out, pitch, height, columns, plan.settings,
                 0.0 if is_bias else 1.0, plan.sums + 8 * SUMS_PITCH * task, layer.offset + offset)  # fmt: skip
        top += height


@inner
def _collect(sums: np.ndarray, shard: int, count: int, column: int) -> float:
    """Add up, in order, what `count` tasks left, and clear it."""
    total = 0.0
    for task in range(count):
        total += sums[shard, task, column]
        sums[shard, task, column] = 0.0
    return total


@tasks
def _sweep(
    shard: int,
    board: np.ndarray,
    plans: np.ndarray,
    layers: np.ndarray,
    settings: np.ndarray,
    sums: np.ndarray,
    order: np.ndarray,
    batch: tuple[int, int, int],
    visits: int,
    applies: bool,
) -> None:
    """Take one shard of the batch (begin, end, shards) through the network. Leaves its totals in the last of `sums`."""
    plan, last = plans[shard], layers.shape[1] - 1
    begin = batch[0] + (batch[1] - batch[0]) * shard // batch[2]
    end = batch[0] + (batch[1] - batch[0]) * (shard + 1) // batch[2]
    loss = mass = penalty = 0.0
    for first in range(begin, end, plan.chunk):
        rows, chosen = min(plan.chunk, end - first), address(order, first)
        is_final = applies and first + rows == end
        _gather(board, _blocks(rows, plan.gather_block), plan, layers[shard, 0], chosen, rows, len(order) - first)
        for index in range(last + 1):
            layer = layers[shard, index]
            _forward(board, layer.panels * _blocks(rows, layer.forward_block), plan, layer, rows, visits + first)
        count = _blocks(rows, LOSS_BLOCK)
        _loss(board, count, plan, layers[shard, last], chosen, rows)
        loss, mass = loss + _collect(sums, shard, count, 0), mass + _collect(sums, shard, count, 1)
        if is_final:
            _announce(settings, loss, mass)
        for index in range(last, -1, -1):
            layer = layers[shard, index]
            if index:
                below = layers[shard, index - 1]
                _transpose_weights(board, below.panels, plan, layer)
                _backward(board, below.panels * _blocks(rows, below.backward_block), plan, below, layer, rows)
            _update(board, layer.update_tasks, plan, layer, rows, 0, first > begin, is_final)
            penalty += _collect(sums, shard, layer.update_tasks, 0)
    sums[shard, -1, 0], sums[shard, -1, 1], sums[shard, -1, 2] = loss, mass, penalty


@inner
def _announce(settings: np.ndarray, loss: float, mass: float) -> None:
    """Tell the updates the batch's summed loss and the weight of its rows."""
    settings[GRADIENT_SCALE] = 1 / mass if mass else 0.0
    settings[BATCH_LOSS] = loss * settings[GRADIENT_SCALE]


@compiled
def take_steps(
    board: np.ndarray,
    solo_board: np.ndarray,
    plans: np.ndarray,
    layers: np.ndarray,
    settings: np.ndarray,
    sums: np.ndarray,
    order: np.ndarray,
    batch_size: int,
    rates: np.ndarray,
    average_shares: np.ndarray,
    visits: int,
    applies: bool,
) -> tuple[float, float]:
    """Returns the two terms of the mean objective. Unless it `applies` steps, it leaves the summed gradient instead.

    `plans`, `layers` and `sums` have an entry for each shard.
    """
    data_term = penalty_term = 0.0
    for step in range(len(rates)):
        begin, end = step * batch_size, min((step + 1) * batch_size, len(order))
        shards = min(len(plans), end - begin)
        settings[RATE], settings[AVERAGE_SHARE], settings[VISIT] = rates[step], average_shares[step], visits + begin
        _sweep(board, shards, board, plans, layers, settings, sums, order, (begin, end, shards), visits,
               applies and shards == 1)  # fmt: skip
        loss = mass = penalty = 0.0
        for shard in range(shards):
            loss, mass, penalty = loss + sums[shard, -1, 0], mass + sums[shard, -1, 1], penalty + sums[shard, -1, 2]
        _announce(settings, loss, mass)
        for index in range(layers.shape[1] if shards > 1 else 0):
            layer = layers[0, index]
            _update(solo_board, layer.update_tasks, plans[0], layer, 0, shards, False, applies)
            penalty += _collect(sums, 0, layer.update_tasks, 0)
        share = (end - begin) / len(order)
        data_term += settings[BATCH_LOSS] * share
        penalty_term += penalty * share
        settings[LAST_PENALTY] = penalty
        if board[CANCELLED] or not math.isfinite(data_term + penalty_term):
            break
    return data_term, penalty_term
