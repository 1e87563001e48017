"""The routine that solves a working set by pair steps, with its Gram block in cache."""

from typing import Any

import numpy as np

from fastlt.backends.cpu.routines import Code, Double, Doubles, Int, Pointer, Reals, Variable, routine
from fastlt.backends.tracing import F32, F64, I64

_INDEX_BITS = 4095  # of a score; they limit the size of a working set


class _WorkingSet:
    """The traced state of `solve_pairs`."""

    def __init__(
        self, code: Code, block: Pointer, size: Any, beta: Pointer, low: Pointer, high: Pointer, memory: Pointer
    ) -> None:
        self.code, self.block, self.size, self.beta, self.low, self.high = code, block, size, beta, low, high
        # The barriers are 0 or infinity: added to the gradient, they take a variable out of a search without a branch.
        self.gradient, self.diagonal, self.rise_barrier, self.fall_barrier = (memory + size * k for k in range(4))
        self.infinity = code.constant(np.inf, code.real)

    def set_beta(self, k: Any, value: Any) -> None:
        self.beta[k] = value
        self.rise_barrier[k] = np.where(value < self.high[k], 0, self.infinity)
        self.fall_barrier[k] = np.where(value > self.low[k], 0, self.infinity)

    def update_and_search(self, first: Any, last: Any, i: Any, j: Any, step: Any) -> tuple[Any, Any, Any]:
        """Applies a pair step to the gradients first:last. Returns their top, its variable, and their bottom."""
        code, row_i, row_j = self.code, self.block + i * self.size, self.block + j * self.size
        top, bottom = Variable(code.full(-np.inf)), Variable(code.full(np.inf))
        best, here = Variable(code.lane_numbers() + first), Variable(code.lane_numbers() + first)
        for k in code.range(first, last, code.lanes):
            g = self.gradient.load(k) - (row_i.load(k) - row_j.load(k)) * step
            self.gradient.store(k, g)
            rising = g - self.rise_barrier.load(k)
            best.value = np.where(rising > top.value, here.value, best.value)
            top.value = np.maximum(rising, top.value)
            bottom.value = np.minimum(g + self.fall_barrier.load(k), bottom.value)
            here.value = here.value + code.lanes
        highest = top.value.fold(np.maximum)
        winners: Any = np.where(top.value == highest, best.value, _INDEX_BITS)
        return highest, winners.fold(np.minimum).cast(I64), bottom.value.fold(np.minimum)

    def partner(self, first: Any, last: Any, i: Any, top: Any, flattest: Any) -> Any:
        """The variable whose step with i gains most, slope**2 / curvature, to within a few per cent.

        A float's bits approximate its logarithm, which spares a division and leaves an integer to carry the index.
        """
        code, row, own = self.code, self.block + i * self.size, self.diagonal[i]
        here = Variable(code.lane_numbers() + first)
        integer = here.value.element
        best = Variable(here.value.like(-(2 ** (integer.width - 1))))
        for k in code.range(first, last, code.lanes):
            slope = np.maximum(top - self.fall_barrier.load(k) - self.gradient.load(k), 0)
            curvature = np.maximum(self.diagonal.load(k) + own - 2 * row.load(k), flattest)
            score = slope.view(integer) - (curvature.view(integer) >> 1)
            best.value = np.maximum((score & ~_INDEX_BITS) | here.value, best.value)
            here.value = here.value + code.lanes
        return (best.value.fold(np.maximum) & _INDEX_BITS).cast(I64)


@routine
def solve_pairs(
    code: Code, block: Reals, split: Int, size: Int, slack: Int, slack_weight: Double, gradient: Doubles, beta: Doubles,
    low: Doubles, high: Doubles, memory: Reals, target: Double, max_steps: Int, *, groups: int,
) -> Any:  # fmt: skip
    """Second-order pair steps on beta until the violation is at most `target`. Returns their number.

    Groups are 0:split and split:size, both whole vectors; padding has low = high. `slack` is a variable whose row and
    column of the block are yet to be written, or -1. `memory` holds 4 * size numbers.
    """
    work = _WorkingSet(code, block, size, beta, low, high, memory)
    with code.when(slack >= 0):
        for k in code.range(0, size):
            block[slack * size + k] = block[k * size + slack] = 0
        block[slack * size + slack] = slack_weight
    largest = Variable(code.constant(1e-20, code.real))
    for k in code.range(0, size):
        work.gradient[k], work.diagonal[k] = gradient[k], block[k * size + k]
        work.set_beta(k, beta[k])
        largest.value = np.where(k == slack, largest.value, np.maximum(abs(work.diagonal[k]), largest.value))
    flattest = largest.value * float(np.finfo(np.float32 if code.real == F32 else np.float64).eps)

    steps, i, j, first, last = (Variable(code.integer(0)) for _ in range(5))
    step, top = Variable(code.constant(0, code.real)), Variable(code.constant(0, code.real))

    def worth_a_step() -> Any:
        violation, next_i = Variable(-work.infinity), Variable(code.integer(0))
        for start, stop in [(code.integer(0), split), (split, size)][:groups]:
            highest, winner, lowest = work.update_and_search(start, stop, i.value, j.value, step.value)
            with code.when(highest - lowest > violation.value):
                violation.value, top.value, next_i.value = highest - lowest, highest, winner
                first.value, last.value = start, stop
        i.value = next_i.value
        return (violation.value.cast(F64) > target) & (steps.value < max_steps)

    for _ in code.repeat_while(worth_a_step):
        j.value = work.partner(first.value, last.value, i.value, top.value, flattest)
        a, b = i.value, j.value
        curvature = np.maximum(work.diagonal[a] + work.diagonal[b] - 2 * block[a * size + b], flattest)
        room_a, room_b = high[a] - beta[a], beta[b] - low[b]
        free_step = np.maximum(top.value - work.gradient[b], 0) / curvature
        length = np.minimum(np.minimum(room_a, room_b), free_step.cast(F64))
        work.set_beta(a, np.where(length == room_a, high[a], np.minimum(beta[a] + length, high[a])))
        work.set_beta(b, np.where(length == room_b, low[b], np.maximum(beta[b] - length, low[b])))
        step.value, steps.value = length, steps.value + 1
    return steps.value
