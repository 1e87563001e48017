"""The kernels of a dense network that pass a batch forward and back.

Every matrix is row-major, and its rows are padded with zeros to 16 bytes. A layer's inputs end in a column of ones and
its weights in the bias, so one product gives the gradient of both.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fastlt.backends.cuda.compiling import kernel
from fastlt.backends.cuda.language import Address, Code, Doubles, Int, Longs, Real, Reals, pointer_to
from fastlt.backends.cuda.staging import Operand
from fastlt.backends.cuda.tile import Shape, Tile
from fastlt.backends.tracing import F64, I32
from fastlt.formulas.layers import activate, output_loss, softmax_derivative, softmax_loss
from fastlt.formulas.noise import dropout_factor
from fastlt.formulas.posteriors import cut_off

# The float64 entries of a step's record. SCALE is 1 / the batch's weight, and ROW_SHARE its share of the rows.
RATE, AVERAGE_SHARE, SCALE, ROW_SHARE, VISIT, LAMBDA, RECORD = range(7)


class Layer(NamedTuple):
    """A row of a table of int64: three numbers, then addresses."""

    fan_in: Any
    fan_out: Any
    first_parameter: Any  # in the flat vector
    weights: Any  # (fan_in + 1, fan_out)
    inputs: Any  # (batch, fan_in + 1); the first layer's come with the batch
    outputs: Any  # (batch, fan_out + 1)
    deltas: Any  # (batch, fan_out): the derivative of the activation, and then that of the loss by the scores
    earlier_deltas: Any


class Batch(NamedTuple):
    layers: Longs
    depth: Int  # the number of layers
    inputs: Address
    rows: Int
    record: Doubles


class Hidden(NamedTuple):
    parameter: Real  # of the activation
    seed: Int
    drop_threshold: Int
    drop_boost: Real


class Targets(NamedTuple):
    values: Reals  # each row's targets, then its weight
    width: Int
    ceiling: Real  # of a row's "log_loss"
    losses: Doubles  # a running sum for each block


def row_pitch(code: Code, count: Any) -> Any:
    return (count + code.lanes - 1) & -code.lanes


def read_layer(code: Code, batch: Batch, number: Any) -> Layer:
    row = Layer(*batch.layers.load(number * len(Layer._fields), len(Layer._fields)))
    _, _, _, *addresses = row._replace(inputs=np.where(number == 0, batch.inputs, row.inputs))
    fans = (code.uniform(fan.cast(I32)) for fan in row[:2])
    return Layer._make([*fans, row.first_parameter.cast(I32), *(pointer_to(code, a, code.real) for a in addresses)])


def _own_columns(code: Code, shape: Shape, count: Any) -> tuple[Any, Any]:
    """One tile for each block along the grid's second axis; or, if there is one block, all."""
    first = code.block[1] * shape.columns
    return first, np.where(code.blocks[1] == 1, count, first + 1)


def _forward(code: Code, shape: Shape, batch: Batch, number: Any, hidden: Hidden, activation: str, mode: str) -> None:
    layer, is_last = read_layer(code, batch, number), number == batch.depth - 1
    pitch, output_pitch = row_pitch(code, layer.fan_out), row_pitch(code, layer.fan_out + 1)
    inputs = Operand(layer.inputs, row_pitch(code, layer.fan_in + 1), batch.rows)
    tile = Tile(code, shape, inputs, Operand(layer.weights, pitch, layer.fan_out, transposed=True), layer.fan_in)
    first_visit = batch.record[VISIT].cast(I32) if mode == "dropout" else None

    def biases(row: Any, column: Any) -> list[Any]:
        return layer.weights.row(layer.fan_in, pitch).load(column, tile.run)

    span = _own_columns(code, shape, layer.fan_out)
    for row, first, sums, bias in tile.finish_runs(code.block[0] * shape.rows, *span, biases):
        values, slopes = [], []
        for column, score in ((first + j, sums[j] + bias[j]) for j in range(tile.run)):
            value, slope = activate(activation, hidden.parameter, score)
            if mode == "dropout":
                noise = hidden.seed, number, first_visit + row, column, hidden.drop_threshold, hidden.drop_boost
                value, slope = value * (factor := dropout_factor(*noise)), slope * factor
            inside = column < layer.fan_out
            values.append(np.where(inside, np.where(is_last, score, value), code.full(column == layer.fan_out)))
            slopes.append(np.where(inside, code.full(slope), 0))
        layer.outputs.row(row, output_pitch).store(first, values)
        if mode != "predict":
            layer.deltas.row(row, pitch).store(first, slopes)


def _backward(code: Code, shape: Shape, batch: Batch, number: Any) -> None:
    layer = read_layer(code, batch, number)
    pitch, earlier_pitch = row_pitch(code, layer.fan_out), row_pitch(code, layer.fan_in)
    operands = Operand(layer.deltas, pitch, batch.rows), Operand(layer.weights, pitch, layer.fan_in)
    tile = Tile(code, shape, *operands, layer.fan_out)

    def slopes(row: Any, column: Any) -> list[Any]:
        return layer.earlier_deltas.row(row, earlier_pitch).load(column, tile.run)

    span = _own_columns(code, shape, layer.fan_in)
    for row, first, sums, factors in tile.finish_runs(code.block[0] * shape.rows, *span, slopes):
        deltas = [np.where(first + j < layer.fan_in, sums[j] * factors[j], 0) for j in range(tile.run)]
        layer.earlier_deltas.row(row, earlier_pitch).store(first, deltas)


class _Scores:
    """A row of the last layer's scores, which `sharers` neighbouring threads go through together."""

    def __init__(self, code: Code, layer: Layer, row: Any, rows: Any, sharers: int) -> None:
        self.code, self.sharers, self.row = code, sharers, np.minimum(row, rows - 1)
        self.count = np.where(row < rows, layer.fan_out, 0)
        self.values = layer.outputs.row(self.row, row_pitch(code, layer.fan_out + 1))
        self.leads = (row < rows) & (code.thread % sharers == 0)

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        for column in self.code.range(self.code.thread % self.sharers, self.count, self.sharers):
            yield column, self.values[column]

    def fold(self, term: Any, combine: Any, initial: Any) -> Any:
        total = self.code.variable(initial)
        for column, score in self:
            total.value = combine(total.value, term(column, score))
        return self.code.warp_fold(total.value, combine, self.sharers)

    def top(self) -> Any:
        return self.fold(lambda _, score: score, np.maximum, self.code.full(-np.inf))

    def total(self, top: Any) -> Any:
        return self.fold(lambda _, score: np.exp(score - top), np.add, self.code.full(0))


def _differentiate_loss(code: Code, shape: Shape, batch: Batch, targets: Targets, loss: str) -> None:
    layer, sharers = read_layer(code, batch, batch.depth - 1), code.threads // shape.rows
    scores = _Scores(code, layer, code.block[0] * shape.rows + code.thread // sharers, batch.rows, sharers)
    own, deltas = (
        targets.values.row(scores.row, targets.width + 1),
        layer.deltas.row(scores.row, row_pitch(code, layer.fan_out)),
    )
    weight, value = own[targets.width], code.variable(0, code.real)
    before, share = targets.losses[code.block[0]], batch.record[SCALE] * batch.record[ROW_SHARE]
    if loss == "log_loss":
        label, top = own[0].cast(I32), scores.top()
        total = scores.total(top)
        bounded, pull = cut_off(softmax_loss(scores.values[label], top, total), weight, targets.ceiling)
        value.value, reciprocal = np.where(scores.leads, bounded, 0), 1 / total
        for column, score in scores:
            deltas[column] = softmax_derivative(np.exp(score - top) * reciprocal, column == label) * pull
    else:
        for column, score in scores:
            term, derivative = output_loss(loss, score, own[column])
            value.value, deltas[column] = value.value + term, derivative * weight
    total = code.block_fold((value.value * weight).cast(F64), np.add)
    with code.when(code.thread == 0):
        targets.losses[code.block[0]] = before + total * share


@kernel
def propagate(
    code: Code, batch: Batch, first: Int, last: Int, hidden: Hidden, targets: Targets,
    *, shape: Shape, activation: str | None, mode: str, loss: str | None, backward: bool,
) -> None:  # fmt: skip
    """Phases first:last of: each layer forward, the loss, each layer but the first backward. Options leave kinds out.

    A row needs no other, so the blocks of a grid with one column can run several phases without waiting for the rest.
    `mode` is "predict", "train" or "dropout".
    """
    for phase in code.range(first, last):
        if activation:
            with code.phase(phase < batch.depth):
                _forward(code, shape, batch, phase, hidden, activation, mode)
        if loss:
            with code.phase(phase == batch.depth):
                _differentiate_loss(code, shape, batch, targets, loss)
        if backward:
            with code.phase(phase > batch.depth):
                _backward(code, shape, batch, 2 * batch.depth - phase)


@kernel
def write_predictions(code: Code, batch: Batch, out: Reals, winners: Longs, *, output: str, sharers: int) -> None:
    layer = read_layer(code, batch, batch.depth - 1)
    scores = _Scores(code, layer, (code.block[0] * code.threads + code.thread) // sharers, batch.rows, sharers)
    if output in ("argmax", "finite_argmax"):
        top, beyond = scores.top(), layer.fan_out - 1
        winner = scores.fold(lambda column, score: np.where(score == top, column, beyond), np.minimum, beyond)
        if output == "finite_argmax":
            winner = np.where(scores.fold(lambda _, score: score * 0, np.add, code.full(0)) == 0, winner, -1)
        with code.when(scores.leads):
            winners[scores.row] = winner
        return
    if output == "softmax":
        total = scores.total(top := scores.top())
    for column, score in scores:
        value = np.exp(score - top) / total if output == "softmax" else activate(output, 0, score)[0]
        out.row(scores.row, layer.fan_out)[column] = value
