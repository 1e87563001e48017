"""One pass of dual coordinate ascent over the rows listed in `order`.

An epoch reports LOSS, GAP and the largest VIOLATION as it met them, which are exact if it is not `moving`. It keeps at
the front of `order` the rows whose violation exceeds -`slack`, and returns their number. SPARE gets each violation.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fastlt.backends.cpu.linear.losses import (
    BETA,
    COST,
    CURVATURE,
    FIELDS,
    GAP,
    HIGH,
    LOSS,
    LOW,
    SPARE,
    VIOLATION,
    Standing,
    softness_of,
    standing,
)
from fastlt.backends.cpu.linear.reading import LANES, Form, Reader
from fastlt.backends.cpu.routines import Code, Double, Doubles, Int, Ints, Pointer, Variable, routine
from fastlt.backends.tracing import I64

_AHEAD = 3
_TINY = 1e-150  # stands for the squared norm of a row of zeros


class _Tally:
    def __init__(self, code: Code, order: Pointer, slack: Any, violations: Pointer) -> None:
        self.code, self.order, self.slack, self.violations = code, order, slack, violations
        self.kept = Variable(code.integer(0))
        self.loss, self.gap, self.violation = (Variable(slack.like(0)) for _ in range(3))

    def rows(self, reader: Reader, count: Any, lines: list[Pointer]) -> Iterator[Any]:
        for k in self.code.range(0, count):
            near, far = (self.order[np.minimum(k + ahead, count - 1)] for ahead in (_AHEAD, 3 * _AHEAD))
            for line in [*lines, reader.starts] if reader.form.sparse else lines:
                line.prefetch(far)
            reader.prefetch(near)
            yield self.order[k]

    def record(self, row: Any, found: Standing) -> None:
        self.loss.value, self.gap.value = self.loss.value + found.loss, self.gap.value + found.gap
        self.violation.value = np.maximum(found.violation, self.violation.value)
        self.order[self.kept.value], self.violations[row] = row, found.violation
        self.kept.value = self.kept.value + np.where(found.violation > -self.slack, row.like(1), 0)

    def report(self, sums: Pointer) -> Any:
        sums[LOSS], sums[GAP], sums[VIOLATION] = self.loss.value, self.gap.value, self.violation.value
        return self.kept.value


@routine
def interval_epoch(
    code: Code, header: Ints, table: Doubles, stride: Int, order: Ints, count: Int, w: Doubles, cap: Double,
    slack: Double, moving: Double, sums: Doubles, *, form: Form, lasso: bool = False,
) -> Any:  # fmt: skip
    """CURVATURE holds squared norms, and `moving` scales each step. In a `lasso` nothing damps beta."""
    reader, tally = Reader(code, header, form), _Tally(code, order, slack, table + SPARE * stride)
    lines = [table + field * stride for field in (LOW, HIGH, COST, BETA, CURVATURE)]
    for row in tally.rows(reader, count, lines):
        low, high, cost, beta, norm = (line[row] for line in lines)
        softness, limit = cost.like(0) if lasso else softness_of(cost, cap), cost * cap
        reach = moving / np.maximum(norm + softness, _TINY)
        score = reader.dot(row, w)
        found = standing(low, high, cost, score, beta, cap, softness)
        tally.record(row, found)
        with code.when((moving > 0) & (found.violation > 0)):
            level = score + softness * beta
            above = np.minimum(np.maximum(beta + (low - level) * reach, 0), limit)
            moved = above + np.maximum(np.minimum(beta + (high - level) * reach, 0), -limit)
            table[BETA * stride + row] = moved
            reader.add(row, moved - beta, w)
    return tally.report(sums)


@routine
def simplex_epoch(
    code: Code, header: Ints, table: Doubles, stride: Int, order: Ints, count: Int, w: Doubles, classes: Double,
    slack: Double, moving: Double, sums: Doubles, *, form: Form,
) -> Any:  # fmt: skip
    """Crammer and Singer's machine. LOW holds the labels, and w has the shape (blocks of classes, features, LANES).

    Row i spreads its cost over the classes as u_i, and w_m = sum_i (c_i [y_i = m] - u_im) x_i. The fields of the table
    are followed by a line of scratch and by each u_i, all padded to whole vectors.
    """
    reader, tally = Reader(code, header, form), _Tally(code, order, slack, table + SPARE * stride)
    classes = classes.cast(I64)
    padded, pitch, gains = (classes + LANES - 1) & -LANES, reader.width + 1, table + FIELDS * stride
    lines = [table + field * stride for field in (LOW, COST, CURVATURE)]
    for row in tally.rows(reader, count, lines):
        label, cost, norm = (line[row] for line in lines)
        label, shares = label.cast(I64), gains + (row + 1) * padded
        for k in code.range(0, padded, LANES):
            shares.prefetch(k)
        best = Variable(code.full(-np.inf))
        for k in code.range(0, padded, LANES):
            block, names = w + k * pitch, code.lane_numbers() + k
            scores = reader.total(row, lambda feature, x: x * block.load(feature * LANES))
            gain = np.where(names < classes, np.where(names == label, scores, scores + 1), -1e100)
            gains.store(k, gain)
            best.value = np.maximum(gain, best.value)
        top = best.value.fold(np.maximum)

        gap, worst_held, best_rival = Variable(code.full(0)), Variable(code.full(0)), Variable(code.full(-np.inf))
        for k in code.range(0, padded, LANES):
            behind, share = gains.load(k) - top, shares.load(k)
            gap.value = gap.value - share * behind
            worst_held.value = np.minimum(np.where(share > 0, behind, 0), worst_held.value)
            best_rival.value = np.maximum(np.where(share < cost, behind, -np.inf), best_rival.value)
        floor = worst_held.value.fold(np.minimum)
        found = Standing(cost * (top - gains[label]), gap.value.fold(), best_rival.value.fold(np.maximum) - floor)
        tally.record(row, found)

        with code.when((moving > 0) & (found.violation > 0)):
            reach = moving / np.maximum(norm, _TINY)
            for k in code.range(0, padded, LANES):
                behind = gains.load(k) - top
                gains.store(k, np.where(behind >= floor, shares.load(k) + behind * reach, -np.inf))
            level = _simplex_level(code, gains, padded, cost)
            for k in code.range(0, padded, LANES):
                share = np.minimum(np.maximum(gains.load(k) - level, 0), cost)
                share = np.where(share > cost * (1 - 1e-14), cost, share)
                block, change = w + k * pitch, shares.load(k) - share
                with code.when((change != 0).any()):
                    shares.store(k, share)
                    for feature, x in reader.entries(row):
                        block.store(feature * LANES, block.load(feature * LANES) + x * change)
    return tally.report(sums)


def _simplex_level(code: Code, values: Pointer, count: Any, total: Any) -> Any:
    """The t at which max(values - t, 0) sums to `total`, by Michelot's method: drop what lies below, and repeat."""
    level, size, before = Variable(total.like(-np.inf)), Variable(total.like(1e30)), Variable(total.like(np.inf))
    for _ in code.repeat_while(lambda: size.value < before.value):
        mass, members = Variable(code.full(0)), Variable(code.full(0))
        for k in code.range(0, count, LANES):
            value = values.load(k)
            mass.value = mass.value + np.where(value > level.value, value, 0)
            members.value = members.value + np.where(value > level.value, value.like(1), 0)
        before.value, size.value = size.value, members.value.fold()
        with code.when(size.value < before.value):
            level.value = (mass.value.fold() - total) / size.value
    return level.value
