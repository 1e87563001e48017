"""Proximal Newton steps for the L1 penalty with the squared loss: each solves a lasso by coordinate descent."""

import numpy as np

from fastlt.backends.cpu.compiling import inner
from fastlt.backends.cpu.linear.ascent import STRONG_OVERSHOOT, shuffle
from fastlt.backends.cpu.linear.cholesky import BLOCK, add_scaled, solve_shifted
from fastlt.backends.cpu.linear.losses import (
    BETA,
    COST,
    CURVATURE,
    FIELDS,
    HIGH,
    LOSS,
    LOW,
    SPARE,
    SUMS,
    VIOLATION,
)
from fastlt.backends.cpu.linear.model import Model, list_curved, move, new_model, update_hessian, zeros
from fastlt.backends.cpu.linear.passes import Rows, scores
from fastlt.backends.cpu.linear.plan import DUALITY_GAP, ITERATIONS, NEWTON_STEPS, OBJECTIVE, Plan
from fastlt.backends.cpu.linear.reading import BIAS, FEATURES, STARTS, VALUES, WIDTH, Form, Reader
from fastlt.backends.cpu.routines import Code, Doubles, Int, Int32s, Ints, address, call, keep_alive, routine
from fastlt.backends.cpu.tasks import CANCELLED

_MOST_HALVINGS = 40
_FIRST_EPOCHS, _MOST_EPOCHS = 12, 400
_MOST_SUPPORT_STEPS = 8
_PATIENCE = 8  # steps that improve neither the gap nor the objective
_FLAT = 1e-12  # stands for no curvature
_RIDGE = 1e-10


@routine
def transpose(
    code: Code, header: Ints, index: Ints, count: Int, amounts: Doubles, columns: Ints, ends: Ints, filling: Int,
    places: Int32s, values: Doubles, norms: Doubles, *, form: Form,
) -> None:  # fmt: skip
    """Count, or file, the entries of sqrt(2 amounts[k]) x_k under columns[feature], unless that is negative."""
    reader = Reader(code, header, form)
    for k in code.range(0, count):
        with code.when(k + 2 < count):
            reader.prefetch(index[k + 2])
        scale = np.sqrt(2 * amounts[k])
        for feature, x in reader.entries(index[k]):
            column = columns[feature]
            with code.when((column >= 0) & (x != 0)):
                end = ends[column]
                ends[column] = end + 1
                with code.when(filling != 0):
                    places[end], values[end] = k, scale * x
                    norms[column] = norms[column] + (scale * x) ** 2


@inner
def _violation(weight: float, descent: float) -> float:
    return abs(descent - np.sign(weight)) if weight else abs(descent) - 1


@inner
def _step_on_support(plan: Plan, hessian: np.ndarray, descent: np.ndarray, aim: np.ndarray) -> bool:
    """Towards the minimum with the present signs, which coordinate steps are slow to reach if features are collinear.

    Returns whether a weight reached zero on the way.
    """
    side, support, count = len(aim), np.empty(len(aim), np.int64), 0
    for j in range(side):
        support[count] = j
        count += aim[j] != 0
    size = (count + BLOCK) // BLOCK * BLOCK
    matrix, scales, change = zeros(size * size), zeros(size), zeros(size)
    for a in range(count):
        i = support[a]
        scales[a] = 1 / np.sqrt(max(2 * hessian[i * side + i], _FLAT))
        change[a] = (descent[i] - np.sign(aim[i])) * scales[a] / _RIDGE
        for b in range(a + 1):
            matrix[b * size + a] = 2 * hessian[i * side + support[b]] * scales[a] * scales[b]
    solve_shifted(plan.eliminate, matrix, 1 / _RIDGE, matrix, change)
    step, blocking = 1.0, -1
    for a in range(count):
        change[a] *= scales[a]
        if 0 < -aim[support[a]] / change[a] < step:
            step, blocking = -aim[support[a]] / change[a], a
    for a in range(count):
        j = support[a]
        amount = -aim[j] if a == blocking else step * change[a]
        aim[j] += amount
        add_scaled(descent, -2 * amount, hessian[j * side : (j + 1) * side])
    return blocking >= 0


@inner
def _descend_on_hessian(board: np.ndarray, plan: Plan, model: Model, goal: float, aim: np.ndarray) -> None:
    """Move `aim` from w towards the minimum of the model, until no violation exceeds `goal`."""
    side, hessian = len(aim), model.hessian
    for i in range(side):
        for k in range(i):
            hessian[i * side + k] = hessian[k * side + i]
    descent, order, state = zeros(side), np.arange(side), plan.seed
    add_scaled(descent, 1.0, model.combination)
    period = 8 + side // 8  # sweeps that cost about as much as a factorisation
    for sweep in range(1, _MOST_SUPPORT_STEPS * period):
        state, worst = shuffle(order, state), 0.0
        for turn in range(side):
            j = order[turn]
            violation, bend = _violation(aim[j], descent[j]), max(2 * hessian[j * side + j], _FLAT)
            if violation > 0:
                free = aim[j] + descent[j] / bend
                moved = np.sign(free) * max(abs(free) - 1 / bend, 0.0)
                add_scaled(descent, 2 * (aim[j] - moved), hessian[j * side : (j + 1) * side])
                aim[j], worst = moved, max(worst, violation)
        if not worst > goal or board[CANCELLED]:
            return
        for _ in range(0 if sweep % period else _MOST_SUPPORT_STEPS):
            if not _step_on_support(plan, hessian, descent, aim):
                break


@inner
def _descend_on_columns(
    board: np.ndarray, rows: Rows, plan: Plan, model: Model, curved: int, goal: float, epochs: int,
    aim: np.ndarray,
) -> None:  # fmt: skip
    """The same on a copy of the columns in play, as rows: a lasso has the form of the dual of a regression."""
    columns, count = np.empty(len(aim), np.int64), 0
    for j in range(len(aim)):
        in_play = aim[j] != 0 or abs(model.combination[j]) > 0.9 + goal
        columns[j] = count if in_play else -1
        count += in_play
    table, starts = zeros(FIELDS * count), np.zeros(count + 2, np.int64)
    call(plan.transpose, rows.header, model.picked, curved, model.amounts, columns, starts[2:], 0, 0, 0, 0)
    for k in range(count):
        starts[k + 2] += starts[k + 1]
    places, values = np.empty(starts[-1], np.int32), np.empty(starts[-1])
    norms = table[CURVATURE * count :]
    call(
        plan.transpose, rows.header, model.picked, curved, model.amounts, columns, starts[1:], 1, places, values, norms
    )
    header = np.zeros(BIAS + 1, np.int64)
    header[VALUES], header[FEATURES], header[STARTS] = address(values, 0), address(places, 0), address(starts, 0)
    header[WIDTH] = curved

    for j in range(len(aim)):
        k = columns[j]
        if k >= 0:
            table[LOW * count + k], table[HIGH * count + k] = model.combination[j] - 1, model.combination[j] + 1
            table[COST * count + k], table[BETA * count + k] = 1.0, aim[j]
    order, image, sums, state = np.arange(count), zeros(curved + 1), zeros(SUMS), plan.seed
    kept, slack = count, np.inf
    for _ in range(epochs):
        state = shuffle(order[:kept], state)
        kept = call(plan.epoch, header, table, count, order, kept, image, np.inf, slack, STRONG_OVERSHOOT, sums)
        slack = sums[VIOLATION]
        if not slack > goal or board[CANCELLED]:
            break
    for j in range(len(aim)):
        if columns[j] >= 0:
            aim[j] = table[BETA * count + columns[j]]
    keep_alive(starts, places, values)


@inner
def lasso(board: np.ndarray, rows: Rows, plan: Plan, table: np.ndarray, w: np.ndarray, record: np.ndarray) -> None:
    n, spare = rows.height, new_model(rows, plan)
    model = Model(table, np.arange(n), spare.combination, spare.hessian, spare.picked, spare.amounts, spare.sums)
    descent, aim, direction, step = model.combination, zeros(len(w)), zeros(len(w)), 0.0
    best, waited, epochs = np.inf, 0, _FIRST_EPOCHS
    while True:
        move(board, rows, plan, model, n, 2.0, step)
        loss, penalty, aligned, steepest, worst = model.sums[LOSS], 0.0, 0.0, 1.0, 0.0
        for j in range(len(w)):
            penalty, aligned, steepest = (
                penalty + abs(w[j]),
                aligned + w[j] * descent[j],
                max(steepest, abs(descent[j])),
            )
            aim[j], worst = w[j], max(worst, _violation(w[j], descent[j]))
        # beta / steepest is feasible for the dual.
        objective, gap = penalty + loss, penalty - aligned / steepest + loss * (1 - 1 / steepest) ** 2
        gained = gap < 0.9 * best or objective < (1 - 1e-6) * record[OBJECTIVE]
        best, waited = min(best, gap), 0 if gained else waited + 1
        record[OBJECTIVE], record[DUALITY_GAP] = objective, gap
        stuck = waited > _PATIENCE or (record[ITERATIONS] > 0 and step == 0)
        if not gap > plan.precision * objective or stuck or record[ITERATIONS] >= plan.max_iter or board[CANCELLED]:
            return

        if len(model.hessian):
            update_hessian(board, rows, plan, model, n)
            _descend_on_hessian(board, plan, model, 0.01 * worst, aim)
        else:
            if waited:  # the signs have settled, so the model is worth solving well
                epochs = min(2 * epochs, _MOST_EPOCHS)
            _descend_on_columns(board, rows, plan, model, list_curved(plan, model, n), 0.1 * worst, epochs, aim)
        promised = 0.0
        for j in range(len(w)):
            direction[j] = aim[j] - w[j]
            promised += descent[j] * direction[j] + abs(w[j]) - abs(aim[j])
        scores(board, rows, model.members, direction, table[SPARE])

        step = 0.0
        for halvings in range(_MOST_HALVINGS if promised > 1e-16 * objective else 0):
            trial = 0.5**halvings
            call(plan.trial, table, n, n, 2.0, plan.cap, trial, model.sums)
            rise = model.sums[LOSS] - loss
            for j in range(len(w)):
                rise += abs(w[j] + trial * direction[j]) - abs(w[j])
            if rise <= 1e-14 * objective - 0.01 * trial * promised:
                step = trial
                break
        add_scaled(w, step, direction)
        record[ITERATIONS] += 1
        record[NEWTON_STEPS] += 1
