"""Newton's method for the L2 penalty, on working sets of the rows near their interval's ends.

The squared loss is piecewise quadratic, so the method ends at the exact optimum. The plain distance has no curvature:
the method of multipliers replaces it by a series of Huber losses, each shifted by beta and sharper than the last.
"""

import numpy as np

from fastlt.backends.cpu.compiling import inner
from fastlt.backends.cpu.linear.ascent import next_random
from fastlt.backends.cpu.linear.cholesky import add_scaled, dot, solve_shifted
from fastlt.backends.cpu.linear.losses import (
    BEND,
    BETA,
    COST,
    COUNTED,
    GAP,
    HIGH,
    LOSS,
    LOW,
    MOVE,
    SCORE,
    SLOPE,
    SPARE,
)
from fastlt.backends.cpu.linear.model import Model, list_curved, move, new_model, update_hessian, zeros
from fastlt.backends.cpu.linear.passes import Rows, add_rows, scores
from fastlt.backends.cpu.linear.plan import DUALITY_GAP, ITERATIONS, NEWTON_STEPS, OBJECTIVE, PRODUCT_PASSES, Plan
from fastlt.backends.cpu.routines import address, call
from fastlt.backends.cpu.tasks import CANCELLED

_MOST_PRODUCTS = 300
_MOST_TRIALS = 40
_BAND = 2.5  # a row is in play within this many typical moves of its interval's end
_SHARPENING = 2.5
_PATIENCE = 8  # rounds without a better gap


@inner
def _conjugate_gradients(
    board: np.ndarray, rows: Rows, model: Model, curved: int, sigma: float, most: int, x: np.ndarray
) -> int:
    """x = (I + sigma * Hessian)^-1 x, roughly. Returns the number of products."""
    picked, side = model.picked[:curved], len(x)
    residual, scaled, direction, image, scales = zeros(side), zeros(side), zeros(side), zeros(side), zeros(side)
    add_rows(board, rows.diagonal, rows.header, rows.row_work, picked, model.amounts, side, scales)
    for j in range(side):
        # The whole diagonal would scatter the many eigenvalues that are exactly 1.
        scales[j], residual[j], x[j] = 1 / (1 + 0.01 * sigma * scales[j]), x[j], 0.0
    energy, goal = np.inf, 0.0
    for products in range(most):
        for j in range(side):
            scaled[j] = scales[j] * residual[j]
        previous, energy = energy, dot(residual, scaled)
        goal = goal or 0.01 * energy
        if not energy > goal or board[CANCELLED]:
            return products
        for j in range(side):
            direction[j] = scaled[j] + energy / previous * direction[j]
            image[j] = direction[j] * (1 / sigma)
        add_rows(
            board, rows.normal, rows.header, 2 * rows.row_work, picked, model.amounts, address(direction, 0), image
        )
        step = energy / dot(direction, image)
        add_scaled(x, step / sigma, direction)
        add_scaled(residual, -step, image)
    return most


@inner
def _line_search(
    plan: Plan, model: Model, count: int, sigma: float, descent: float, start: float, norm: float
) -> float:
    """Where the objective's slope, -descent at 0, is near 0. The loss adds to start + step * norm."""
    step, short, long = 1.0, 0.0, np.inf
    for _ in range(_MOST_TRIALS):
        call(plan.trial, model.table, model.table.shape[1], count, sigma, plan.cap, step, model.sums)
        slope = start + step * norm + model.sums[SLOPE]
        if not abs(slope) > 0.1 * descent:
            return step
        short, long = (step, long) if slope < 0 else (short, step)
        step -= slope / (norm + sigma * model.sums[BEND])
        if not short < step < long:
            step = (short + long) / 2
    return short


@inner
def _minimise(
    board: np.ndarray, rows: Rows, plan: Plan, model: Model, count: int, sigma: float, fall: float, enough: float,
    w: np.ndarray, record: np.ndarray,
) -> None:  # fmt: skip
    """Over the working set, until a step gains under `fall` times the first, or the gradient costs under `enough`."""
    direction, descent, factor = zeros(len(w)), zeros(len(w)), zeros(len(model.hessian))
    change, step, first, gain = model.table[SPARE], 0.0, 0.0, np.inf
    while True:
        move(board, rows, plan, model, count, sigma, step)
        for j in range(len(w)):
            descent[j] = direction[j] = model.combination[j] - w[j]
        settled = not (dot(descent, descent) > 2 * enough and gain > fall * first)
        if settled or record[ITERATIONS] >= plan.max_iter or board[CANCELLED]:
            return
        if record[PRODUCT_PASSES] < plan.implicit_passes:
            curved = list_curved(plan, model, count)
            most = min(
                _MOST_PRODUCTS, (plan.implicit_passes - record[PRODUCT_PASSES]) * rows.height / (2 * curved + 1) + 1
            )
            products = _conjugate_gradients(board, rows, model, curved, sigma, int(most), direction)
            record[PRODUCT_PASSES] += 2 * products * (curved + 1) / rows.height
        else:
            update_hessian(board, rows, plan, model, count)
            solve_shifted(plan.eliminate, model.hessian, sigma, factor, direction)
        scores(board, rows, model.members[:count], direction, change)
        call(plan.trial, model.table, rows.height, count, sigma, plan.cap, 0.0, model.sums)
        gain = dot(descent, direction)
        step = _line_search(plan, model, count, sigma, gain, -gain - model.sums[SLOPE], dot(direction, direction))
        add_scaled(w, step, direction)
        gain *= min(step, 1.0) if step > 0 else 0.0
        first = max(first, gain)
        record[ITERATIONS] += 1
        record[NEWTON_STEPS] += 1


@inner
def _gather(table: np.ndarray, model: Model, count: int, shift: float, weight: float) -> None:
    part, members = model.table, model.members
    for k in range(count):
        row = np.uint64(members[k])
        cost, beta = table[COST, row], table[BETA, row]
        offset = shift * beta / cost
        part[LOW, k], part[HIGH, k], part[COST, k] = table[LOW, row] + offset, table[HIGH, row] + offset, weight * cost
        part[SCORE, k], part[BETA, k], part[COUNTED, k], part[SPARE, k] = (
            table[SCORE, row],
            beta,
            table[COUNTED, row],
            0,
        )


@inner
def _first_sigma(table: np.ndarray) -> float:
    """A Huber loss that is quadratic for most rows."""
    total, count = 0.0, 0
    for row in range(table.shape[1]):
        distance = max(table[LOW, row], -table[HIGH, row], 0.0)
        total, count = total + distance, count + (distance > 0)
    return 0.5 * count / total if total > 0 else 1.0


@inner
def newton(board: np.ndarray, rows: Rows, plan: Plan, table: np.ndarray, w: np.ndarray, record: np.ndarray) -> None:
    """From w and the table's beta, of which w is the combination."""
    n, model, squared = rows.height, new_model(rows, plan), plan.cap > 1
    every_row, members, sums, violation = np.arange(n), model.members, model.sums, table[SPARE]
    sigma = 2.0 if squared else _first_sigma(table)
    add_scaled(model.combination, 1.0, w)

    if record[ITERATIONS]:
        sigma *= 1 if squared else 2
    elif n > 15 * rows.side + 2000:  # the first steps are long, and a sample points the way as well
        count, state = n // 8, 0
        for k in range(count):
            state = next_random(state)
            members[k] = 8 * k + ((state >> 61) & 7)
        _gather(table, model, count, 0.0, n / count)
        _minimise(board, rows, plan, model, count, sigma, 1e-3, 0.0, w, record)
        model.combination.fill(0)
        model.hessian.fill(0)
        sigma *= 1 if squared else 4

    best, waited, band, rounds = np.inf, 0, 0.0, 0
    while True:
        for row in range(n):
            violation[row] = table[SCORE, row]
        scores(board, rows, every_row, w, table[SCORE])
        call(plan.assess, table, n, n, plan.cap, sums)
        objective, gap = dot(w, w) / 2 + sums[LOSS], sums[GAP]
        for j in range(len(w)):
            gap += (w[j] - model.combination[j]) ** 2 / 2
        record[OBJECTIVE], record[DUALITY_GAP] = objective, gap
        best, waited = min(best, gap), 0 if gap < 0.9 * best else waited + 1
        enough = plan.precision * objective
        stuck = waited > _PATIENCE or (not squared and record[PRODUCT_PASSES] > 2 * plan.max_iter)
        if not gap > enough or stuck or record[ITERATIONS] >= plan.max_iter or board[CANCELLED]:
            return

        band = _BAND * np.sqrt(sums[MOVE] / n) if rounds else np.inf
        if not squared:
            band = max(band, 2 / sigma)
        if waited > 1:
            band = np.inf
        count = n - n  # a literal 0 would compile the callees a second time
        for row in range(n):
            members[np.uint64(count)] = row
            count += (violation[row] > -band) | (table[COUNTED, row] != 0)
        _gather(table, model, count, 0.0 if squared else 1 / sigma, 1.0)
        fall = 0.01 * 0.1**waited
        _minimise(board, rows, plan, model, count, sigma, fall, enough / 4, w, record)
        for k in range(count):
            table[BETA, members[k]], table[COUNTED, members[k]] = model.table[BETA, k], model.table[COUNTED, k]
        rounds += 1
        if not squared and waited != 1:  # one setback may only mean that the working set was too small
            sigma *= _SHARPENING
