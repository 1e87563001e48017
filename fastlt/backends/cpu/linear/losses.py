"""The loss of each row and its dual, over a table with a field in each of its lines and a column for each row.

`cap` bounds |beta| / c: it is 1 where the loss is the distance, and infinite where it is the square.
"""

from typing import Any, NamedTuple

import numpy as np

from fastlt.backends.cpu.routines import Code, Double, Doubles, Int, Variable, routine

LOW, HIGH, COST, SCORE, BETA, COUNTED, SPARE, CURVATURE = range(8)
FIELDS = 8
LOSS, GAP, VIOLATION, SLOPE, BEND, MOVE = range(6)  # the sums that routines report
SUMS = 6


class Standing(NamedTuple):
    loss: Any
    gap: Any  # the row's share of the duality gap
    violation: Any  # the dual's slope in the best open direction; negative if beta is held at a bound


def standing(low: Any, high: Any, cost: Any, score: Any, beta: Any, cap: Any, softness: Any) -> Standing:
    """`softness` is 1 / (2 c) for the squared loss, and else 0."""
    distance = np.maximum(np.maximum(low - score, score - high), 0)
    loss = cost * distance * np.where(softness > 0, distance, 1)
    level, limit = score + softness * beta, cost * cap
    rising = np.where(beta < limit, np.where(beta < 0, high, low) - level, -np.inf)
    falling = np.where(beta > -limit, level - np.where(beta > 0, low, high), -np.inf)
    aim = np.where(beta > 0, low, np.where(beta < 0, high, score))
    return Standing(loss, loss + beta * (score - aim + softness * beta / 2), np.maximum(rising, falling))


def softness_of(cost: Any, cap: Any) -> Any:
    return np.where(cap > 1, cap.like(0.5), 0) / cost


def _add(total: Variable, values: Any, mask: Any) -> None:
    total.value = total.value + (values if mask is None else np.where(mask, values, 0))


@routine
def assess(code: Code, table: Doubles, stride: Int, count: Int, cap: Double, sums: Doubles) -> None:
    """Report LOSS and GAP, and replace the old scores in SPARE, from which MOVE is measured, by the violations."""
    totals = {name: Variable(code.full(0)) for name in (LOSS, GAP, MOVE)}
    for k, mask in code.vectors(count):
        low, high, cost, score, beta, old = (
            table.load(field * stride + k, mask) for field in (LOW, HIGH, COST, SCORE, BETA, SPARE)
        )
        row = standing(low, high, cost, score, beta, cap, softness_of(cost, cap))
        table.store(SPARE * stride + k, row.violation, mask)
        for total, values in zip(totals.values(), (row.loss, row.gap, (score - old) ** 2), strict=True):
            _add(total, values, mask)
    for name, total in totals.items():
        sums[name] = total.value.fold()


@routine
def smoothed(
    code: Code, table: Doubles, stride: Int, count: Int, sigma: Double, cap: Double, step: Double, sums: Doubles, *,
    moving: bool,
) -> None:  # fmt: skip
    """At SCORE + step * SPARE, the loss whose derivative is -beta = -c clip(sigma * distance, -cap, cap).

    A trial reports LOSS, and SLOPE and BEND along the line. If `moving`, the scores move there, SPARE receives the new
    beta, and CURVATURE the second derivative over sigma.
    """
    totals = {name: Variable(code.full(0)) for name in ((LOSS,) if moving else (LOSS, SLOPE, BEND))}
    for k, mask in code.vectors(count):
        low, high, cost, score, change = (
            table.load(field * stride + k, mask) for field in (LOW, HIGH, COST, SCORE, SPARE)
        )
        score = score + step * change
        distance = np.minimum(np.maximum(score, low), high) - score
        pull = np.minimum(np.maximum(sigma * distance, -cap), cap)
        curvature = np.where((abs(pull) < cap) & ((score <= low) | (score >= high)), cost, 0)
        terms = cost * pull * (distance - pull * (0.5 / sigma)), -cost * pull * change, curvature * change * change
        for total, values in zip(totals.values(), terms, strict=False):
            _add(total, values, mask)
        if moving:
            for field, values in ((SCORE, score), (SPARE, cost * pull), (CURVATURE, curvature)):
                table.store(field * stride + k, values, mask)
    for name, total in totals.items():
        sums[name] = total.value.fold()
