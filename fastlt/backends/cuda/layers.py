"""The kernels of a dense network: passing a batch forward and back, and updating the weights.

Every matrix is row-major, and its rows are padded with zeros to 16 bytes. A layer's inputs end in a column of ones and
its weights in the bias, so one product gives the gradient of both.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fastlt.backends.cuda.compiling import kernel
from fastlt.backends.cuda.language import Address, Code, Doubles, Int, Long, Longs, Pointer, Real, Reals, pointer_to
from fastlt.backends.cuda.staging import Operand
from fastlt.backends.cuda.tile import Shape, Tile
from fastlt.backends.tracing import F64, I32
from fastlt.formulas import optimisers
from fastlt.formulas.layers import activate, output_loss, softmax_derivative, softmax_loss
from fastlt.formulas.noise import dropout_factor
from fastlt.formulas.optimisers import MOMENTS, Optimiser

# The float64 entries of a step's record. SCALE is 1 / the batch's weight; its objective counts LOSS_SHARE * its sums.
RATE, AVERAGE_SHARE, SCALE, LOSS_SHARE, VISIT, RECORD = range(6)


class Layer(NamedTuple):
    """A row of a table of int64: two sizes, then addresses."""

    fan_in: Any
    fan_out: Any
    weights: Any  # (fan_in + 1, fan_out)
    inputs: Any  # (batch, fan_in + 1); the first layer's come with the batch
    outputs: Any  # (batch, fan_out + 1)
    deltas: Any  # (batch, fan_out): the derivative of the activation, and then that of the loss by the scores
    earlier_deltas: Any
    unused: Any = 0  # makes a row whole vectors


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
    losses: Doubles  # a running sum for each block


class Settings(NamedTuple):
    alpha: Real
    momentum: Real
    gradient_share: Real
    square_share: Real
    epsilon: Real


def _pitch(code: Code, count: Any) -> Any:
    return (count + code.lanes - 1) & -code.lanes


def _layer(code: Code, batch: Batch, number: Any) -> Layer:
    row = Layer(*batch.layers.load(number * len(Layer._fields), len(Layer._fields)))
    _, _, *addresses = row._replace(inputs=np.where(number == 0, batch.inputs, row.inputs))
    return Layer(*(code.uniform(fan.cast(I32)) for fan in row[:2]), *(pointer_to(code, a, code.real) for a in addresses))


def _own_columns(code: Code, shape: Shape, count: Any) -> tuple[Any, Any]:
    """One tile for each block along the grid's second axis; or, if there is one block, all."""
    first = code.block[1] * shape.columns
    return first, np.where(code.blocks[1] == 1, count, first + 1)


def _forward(code: Code, shape: Shape, batch: Batch, number: Any, hidden: Hidden, activation: str, mode: str) -> None:
    layer, is_last = _layer(code, batch, number), number == batch.depth - 1
    pitch, output_pitch = _pitch(code, layer.fan_out), _pitch(code, layer.fan_out + 1)
    inputs = Operand(layer.inputs, _pitch(code, layer.fan_in + 1), batch.rows)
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
    layer = _layer(code, batch, number)
    pitch, earlier_pitch = _pitch(code, layer.fan_out), _pitch(code, layer.fan_in)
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
        self.values = layer.outputs.row(self.row, _pitch(code, layer.fan_out + 1))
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
    layer, sharers = _layer(code, batch, batch.depth - 1), code.threads // shape.rows
    scores = _Scores(code, layer, code.block[0] * shape.rows + code.thread // sharers, batch.rows, sharers)
    own, deltas = (
        targets.values.row(scores.row, targets.width + 1),
        layer.deltas.row(scores.row, _pitch(code, layer.fan_out)),
    )
    weight, value = own[targets.width], code.variable(0, code.real)
    before, share = targets.losses[code.block[0]], batch.record[LOSS_SHARE]
    if loss == "log_loss":
        label, top = own[0].cast(I32), scores.top()
        total = scores.total(top)
        value.value = np.where(scores.leads, softmax_loss(scores.values[label], top, total), 0)
        reciprocal = 1 / total
        for column, score in scores:
            deltas[column] = softmax_derivative(np.exp(score - top) * reciprocal, column == label) * weight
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
def update(
    code: Code, batch: Batch, settings: Settings, slot_size: Long, penalties: Doubles,
    *, shape: Shape, optimiser: str | None, average: bool,
) -> None:  # fmt: skip
    """Block (t, l) steps tile t of layer l's weights. With no optimiser it adds the gradient to the next slot."""
    layer = _layer(code, batch, code.block[1])
    pitch, across = _pitch(code, layer.fan_out), (layer.fan_out + shape.columns - 1) // shape.columns
    top, left = code.block[0] // across * shape.rows, code.block[0] % across * shape.columns
    slots = 1 + MOMENTS[optimiser] + average if optimiser else 2
    with code.when(top <= layer.fan_in):
        inputs = Operand(layer.inputs, _pitch(code, layer.fan_in + 1), layer.fan_in + 1, transposed=True)
        tile = Tile(code, shape, inputs, Operand(layer.deltas, pitch, layer.fan_out, transposed=True), batch.rows)
        rate, share, scale = (code.full(batch.record[entry]) for entry in (RATE, AVERAGE_SHARE, SCALE))
        own_penalty = penalties + (code.block[1] * code.blocks[0] + code.block[0])
        squares, before, loss_share = code.variable(0, code.real), own_penalty[0], batch.record[LOSS_SHARE]

        def place(row: Any, column: Any, slot: int) -> Pointer:
            return layer.weights.row(row, pitch) + column + slot_size * slot

        def state(row: Any, column: Any) -> list[list[Any]]:
            return [place(row, column, slot).load(0, tile.run) for slot in range(slots)]

        for row, column, sums, old in tile.finish_runs(top, left, left + 1, state):
            new = []
            for total, (weight, *others) in zip(sums, zip(*old, strict=True), strict=True):
                penalised = np.where(row < layer.fan_in, weight, 0)
                squares.value = squares.value + penalised * penalised
                gradient = (total + settings.alpha * penalised) * scale
                if optimiser:
                    rule = Optimiser(optimiser, *settings[1:])
                    weight, moments = optimisers.update(rule, weight, gradient, others[: MOMENTS[optimiser]], rate)
                    new.append(
                        [weight, *moments, *(optimisers.running_mean(m, weight, share) for m in others[len(moments) :])]
                    )
                else:
                    new.append([weight, others[0] + gradient])
            for slot, values in enumerate(zip(*new, strict=True)):  # the padding stays zero, even if epsilon is
                place(row, column, slot).store(
                    0, [np.where(column + j < layer.fan_out, v, 0) for j, v in enumerate(values)]
                )
        total = code.block_fold(squares.value.cast(F64), np.add)
        with code.when(code.thread == 0):
            own_penalty[0] = before + total * (settings.alpha * 0.5) * loss_share


@kernel
def write_predictions(code: Code, batch: Batch, out: Reals, winners: Longs, *, output: str, sharers: int) -> None:
    layer = _layer(code, batch, batch.depth - 1)
    scores = _Scores(code, layer, (code.block[0] * code.threads + code.thread) // sharers, batch.rows, sharers)
    if output == "argmax":
        top, beyond = scores.top(), layer.fan_out - 1
        winner = scores.fold(lambda column, score: np.where(score == top, column, beyond), np.minimum, beyond)
        with code.when(scores.leads):
            winners[scores.row] = winner
        return
    if output == "softmax":
        total = scores.total(top := scores.top())
    for column, score in scores:
        value = np.exp(score - top) / total if output == "softmax" else activate(output, 0, score)[0]
        out.row(scores.row, layer.fan_out)[column] = value
