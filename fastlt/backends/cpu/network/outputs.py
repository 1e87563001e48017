"""From the last layer's scores to losses and predictions.

Scores come transposed, one line of `pitch` elements for each output. A vector then holds one output of many rows, so
no lane is idle however few the outputs are, and a softmax needs no sum across lanes.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import ir

from fastlt.backends.cpu.network.sweeps import LOSS_CEILING
from fastlt.backends.cpu.routines import Code, Doubles, Int, Ints, Pointer, Reals, Variable, routine
from fastlt.backends.tracing import F32, F64, I32, I64, type_suffix
from fastlt.formulas.layers import activate, output_loss, softmax_derivative, softmax_loss
from fastlt.formulas.posteriors import cut_off


def _pick(source: Pointer, indices: Any, mask: Any) -> Any:
    """source[indices], for a vector of indices; zero outside the mask."""
    code, zeros = source.code, source.code.full(0)
    addresses = indices * (4 if code.real == F32 else 8) + zeros.new(code.builder.ptrtoint(source.llvm, I64))
    pointers = zeros.new(code.builder.inttoptr(addresses.llvm, ir.VectorType(source.llvm.type, code.lanes)))
    name = f"llvm.masked.gather.{type_suffix(zeros.llvm.type)}.v{code.lanes}p0"
    return pointers.call(name, I32(1), mask.llvm, zeros.llvm, returns=zeros.llvm.type)


def _lines(scores: Pointer, pitch: Any, outputs: Any) -> Iterator[tuple[Any, Pointer]]:
    for output in scores.code.range(0, outputs):
        yield output, scores + output * pitch


def _exponentiate(scores: Pointer, pitch: Any, outputs: Any) -> tuple[Any, Any]:
    """Replace each score by exp(score - top). Returns top, the largest score, and the total."""
    top, total = Variable(scores.load()), Variable(scores.code.full(0))
    for _, line in _lines(scores, pitch, outputs):
        top.value = np.maximum(top.value, line.load())
    for _, line in _lines(scores, pitch, outputs):
        term = np.exp(line.load() - top.value)
        line.store(0, term)
        total.value = total.value + term
    return top.value, total.value


@routine
def differentiate_loss(
    code: Code,
    scores: Reals,
    pitch: Int,
    outputs: Int,
    rows: Int,
    order: Ints,
    targets: Reals,
    weights: Reals,
    sums: Doubles,
    settings: Doubles,
    *,
    loss: str,
    weighted: bool,
) -> None:
    """Replace each score by the derivative of its row's weighted loss. `sums` gets the totals of that and of weight."""
    losses, mass = (Variable(code.full(0).cast(F64)) for _ in range(2))
    for first in code.range(0, rows, code.lanes):
        inside = code.lane_numbers() < rows - first
        examples, block = order.load(first, inside), scores + first
        weight = _pick(weights, examples, inside) if weighted else np.where(inside, code.full(1), 0)
        row_loss = Variable(code.full(0))
        if loss == "log_loss":
            label = _pick(targets, examples, inside).cast(code.lane_numbers().element)
            true_score = _pick(block, label.cast(I64) * pitch + code.lane_numbers(), inside)
            top, total = _exponentiate(block, pitch, outputs)
            row_loss.value, pull = cut_off(
                softmax_loss(true_score, top, total), weight, code.full(settings[LOSS_CEILING])
            )
            reciprocal = 1 / total
            for output, line in _lines(block, pitch, outputs):
                line.store(0, softmax_derivative(line.load() * reciprocal, label == output) * pull)
        else:
            for output, line in _lines(block, pitch, outputs):
                value, derivative = output_loss(loss, line.load(), _pick(targets + output, examples * outputs, inside))
                row_loss.value = row_loss.value + value
                line.store(0, derivative * weight)
        losses.value = losses.value + row_loss.value * weight
        mass.value = mass.value + weight
    sums[0], sums[1] = losses.value.fold(), mass.value.fold()


@routine
def write_predictions(
    code: Code, out: Reals, scores: Reals, pitch: Int, outputs: Int, rows: Int, *, output: str
) -> None:
    """out[r, c] = the output function of row r's scores."""
    for first in code.range(0, rows, code.lanes):
        if output == "softmax":
            _, total = _exponentiate(scores + first, pitch, outputs)
        for _, line in _lines(scores + first, pitch, outputs):
            line.store(0, line.load() / total if output == "softmax" else activate(output, 0, line.load())[0])
    for r in code.range(0, rows):
        for c, line in _lines(scores, pitch, outputs):
            out[r * outputs + c] = line[r]


@routine
def write_winners(
    code: Code, out: Ints, scores: Reals, pitch: Int, outputs: Int, rows: Int, *, flags_overflow: bool
) -> None:
    """out[r] = the first output with the largest score in row r; if it `flags_overflow`, -1 unless all are finite."""
    for first in code.range(0, rows, code.lanes):
        top, winner = Variable(scores.load(first)), Variable(code.lane_numbers().like(0))
        zero_if_finite = Variable(code.full(0))
        for output, line in _lines(scores + first, pitch, outputs):
            winner.value = np.where(line.load() > top.value, winner.value.like(output), winner.value)
            top.value = np.maximum(line.load(), top.value)
            zero_if_finite.value = zero_if_finite.value + line.load() * 0
        result = np.where(zero_if_finite.value == 0, winner.value, -1) if flags_overflow else winner.value
        out.store(first, result, code.lane_numbers() < rows - first)
