"""Rounds of block dual ascent in compiled code: select a working set, solve it, update the gradient."""

from typing import NamedTuple

import numpy as np

from fastlt.backends.cpu.compiling import compiled, inner
from fastlt.backends.cpu.routines import address, call, keep_alive, scratch
from fastlt.backends.cpu.rows import Rows
from fastlt.backends.cpu.sweeps import Sink, pack, sweep
from fastlt.backends.cpu.tasks import CANCELLED, THREADS, tasks
from fastlt.backends.cpu.tiles import Tiles
from fastlt.backends.dual import GROUPS

PADDING = 16  # each group of a working set is padded to a multiple of this, a whole number of vectors
_DIRECT_ROWS = 512
_BUCKETS_PER_PICK = 3
_REDUCTION = 0.2  # of the violation within a working set; solving it further is undone by the next one
# Late rounds are Gauss-Seidel on the free variables, which overshooting speeds up. Scaling a working set's gradient by
# less than 2 overshoots within the constraints, and still ascends.
_OVER_RELAXATION, _RELAX_BELOW = 1.35, 1.5
# The rows of a working set's two scratch arrays. _SPARE is four rows.
_PICKS, _MEMBERS, _ROWS = range(3)
_GRADIENT, _BETA, _LOW, _HIGH, _SPARE = range(5)


class Variables(NamedTuple):
    """The variables in play, laid out as in `DualProblems`."""

    bounds: np.ndarray
    rows: np.ndarray
    beta: np.ndarray
    gradient: np.ndarray
    low: np.ndarray
    high: np.ndarray


class Rounds(NamedTuple):
    """The settings of one call, and arrays with an entry for each problem."""

    bucket_extremes: int
    pick: int
    solve_pairs: int
    rounds: int
    size: int  # of a working set
    whole_size: int  # a problem up to this size is its own working set
    slack_weight: float  # negative for a free intercept
    slack: np.ndarray
    target: np.ndarray
    max_steps: np.ndarray
    newcomers: np.ndarray  # to the last working set, who stay for the next; ended by -1
    top: np.ndarray
    bottom: np.ndarray
    steps: np.ndarray


@tasks
def _without_tiles(
    task: int, tiles: Tiles, data: Rows, rows: int, height: int, columns: int, width: int, weights: int, out: int
) -> None:
    first = task * (_DIRECT_ROWS if weights else 1)
    if weights:
        call(
            tiles.direct_products, data.values, data.starts, data.keys, tiles.depth, rows + 8 * first,
            min(_DIRECT_ROWS, height - first), columns, weights, width, out + 8 * first,
        )  # fmt: skip
    else:
        target = out + first * width * tiles.itemsize
        call(tiles.look_up_block, data.values, tiles.depth, rows + 8 * first, columns, width, target)


@inner
def _evaluate(
    board: np.ndarray, tiles: Tiles, data: Rows, rows: np.ndarray, columns: np.ndarray, weights: int, out: int
) -> bool:
    """out += K[rows, columns] @ weights, or without weights out = K[rows, columns]. Both are addresses.

    Returns whether a stored value is not finite.
    """
    if tiles.direct_products if weights else tiles.look_up_block:
        count, combined = -(-len(rows) // _DIRECT_ROWS) if weights else len(rows), np.empty(tiles.keys)
        row_list, column_list = address(rows, 0), address(columns, 0)
        if tiles.combine_rows:
            call(
                tiles.combine_rows, data.values, data.starts, data.keys, tiles.depth, column_list, weights,
                len(columns), combined, len(combined),
            )  # fmt: skip
            weights = address(combined, 0)
        _without_tiles(board, count, tiles, data, row_list, len(rows), column_list, len(columns), weights, out)
        keep_alive(rows, columns, combined)
        return False
    not_finite, no_groups = False, np.empty((0, 0), np.int64)
    for first in range(0, len(columns) if len(rows) else 0, tiles.packed):
        panels = pack(board, tiles, data, columns[first : first + tiles.packed])
        padded = scratch(panels.padded_width * tiles.itemsize, np.uint8)
        if weights:
            call(tiles.convert, weights + 8 * first, panels.width, padded, panels.padded_width)
            sink = Sink(out, 1, -1, address(padded, 0), 0, 0, no_groups)
        else:
            sink = Sink(out + first * tiles.itemsize, len(columns), -1, 0, 0, 0, no_groups)
        not_finite |= sweep(board, tiles, data, rows, data, panels, sink)
        keep_alive(padded)
    return not_finite


@inner
def _choose(
    pick: int,
    scores: np.ndarray,
    winners: np.ndarray,
    sides: int,
    size: int,
    newcomers: np.ndarray,
    chosen: np.ndarray,
    picks: np.ndarray,
) -> int:
    """Fills picks[_PICKS] with the last set's newcomers and the worst violators of each side. Returns their number."""
    count = 0
    while newcomers[count] >= 0:
        picks[_PICKS, count], chosen[newcomers[count]] = newcomers[count], 1
        count += 1
    kept = count
    for side in range(sides):
        buckets = (address(scores, side), address(winners, side), scores.shape[1])
        count = call(pick, *buckets, (size - kept) // sides, chosen, address(picks, _PICKS), count)
    staying = min(count - kept, size // 2)
    for k in range(staying):
        newcomers[k] = picks[_PICKS, kept + k * (count - kept) // staying]
    newcomers[staying] = -1
    return count


@tasks
def _ascend_problem(
    p: int,
    board: np.ndarray,
    tiles: Tiles,
    data: Rows,
    active: Variables,
    plan: Rounds,
    chosen: np.ndarray,
    offset: int,
) -> None:
    """One function, since Numba would optimise the sweeps again for each level of calls above them."""
    p += offset
    first, middle, last = active.bounds[GROUPS * p], active.bounds[GROUPS * p + 1], active.bounds[GROUPS * p + 2]
    groups = 2 if middle < last else 1
    whole = last - first <= plan.whole_size
    capacity = (last - first if whole else plan.size) + 2 * PADDING
    buckets = PADDING if whole else plan.size // groups // 4 * _BUCKETS_PER_PICK
    scores, winners = np.empty((2 * GROUPS, buckets)), np.empty((2 * GROUPS, buckets), np.int64)
    integers, work = np.empty((3, capacity), np.int64), np.empty((8, capacity))
    block, block_size = scratch(capacity * capacity * tiles.itemsize, np.uint8), 0

    for round_number in range(plan.rounds + 1):
        violation = -np.inf
        for g in range(groups):
            call(
                plan.bucket_extremes, active.gradient, active.beta, active.low, active.high, middle if g else first,
                last if g else middle, buckets, address(scores, 2 * g), address(winners, 2 * g),
                address(plan.top, p, g), address(plan.bottom, p, g),
            )  # fmt: skip
            if plan.top[p, g] != plan.top[p, g]:
                return
            if plan.slack_weight >= 0 and g == 0:
                intercept = -plan.slack_weight * plan.slack[p]
                plan.top[p, 0], plan.bottom[p, 0] = max(plan.top[p, 0], intercept), min(plan.bottom[p, 0], intercept)
            violation = max(violation, plan.top[p, g] - plan.bottom[p, g])
        if violation <= plan.target[p] or plan.steps[p] >= plan.max_steps[p] or round_number == plan.rounds:
            return

        count = last - first
        if not whole:
            count = _choose(plan.pick, scores, winners, 2 * groups, plan.size, plan.newcomers[p], chosen, integers)
        size, split, slack = 0, 0, -1
        boost = 1.0 if whole or violation > _RELAX_BELOW else _OVER_RELAXATION
        for g in range(groups):
            # Gradients are taken from the middle of their range, so that float32 resolves the differences.
            centre = 0.5 * (plan.top[p, g] + plan.bottom[p, g])
            centre = centre if -np.inf < centre < np.inf else 0.0
            for k in range(count):
                v = first + k if whole else integers[_PICKS, k]
                if (v >= middle) == g:
                    integers[_MEMBERS, size], integers[_ROWS, size], chosen[v] = v, active.rows[v], 0
                    work[_GRADIENT, size], work[_BETA, size] = boost * (active.gradient[v] - centre), active.beta[v]
                    work[_LOW, size], work[_HIGH, size] = active.low[v], active.high[v]
                    size += 1
            slack = size if g == 0 and plan.slack_weight >= 0 else slack
            while size % PADDING or size == slack:
                integers[_MEMBERS, size], integers[_ROWS, size] = -1, active.rows[first]
                room, value = (np.inf, plan.slack[p]) if size == slack else (0.0, 0.0)
                work[_GRADIENT, size], work[_BETA, size] = boost * (-plan.slack_weight * value - centre), value
                work[_LOW, size], work[_HIGH, size] = -room, room
                size += 1
            split = split if g else size

        if not (whole and block_size):
            index, block_size = integers[_ROWS, :size], size
            if _evaluate(board, tiles, data, index, index, np.int64(0), address(block, 0)):
                plan.top[p, 0] = np.nan
                return
        if board[CANCELLED]:
            return
        target = 0.95 * plan.target[p] if whole else max(0.5 * plan.target[p], _REDUCTION * violation)
        plan.steps[p] += call(
            plan.solve_pairs, block, split, size, slack, plan.slack_weight, address(work, _GRADIENT),
            address(work, _BETA), address(work, _LOW), address(work, _HIGH), address(work, _SPARE), target,
            min(plan.max_steps[p] - plan.steps[p], 20 * size + 1000),
        )  # fmt: skip

        if slack >= 0:
            plan.slack[p] = work[_BETA, slack]
        moved = 0
        for k in range(size):
            v = integers[_MEMBERS, k]
            if v >= 0 and work[_BETA, k] != active.beta[v]:
                integers[_PICKS, moved], work[_SPARE, moved] = integers[_ROWS, k], active.beta[v] - work[_BETA, k]
                active.beta[v] = work[_BETA, k]
                moved += 1
        changes, gradient = address(work, _SPARE), address(active.gradient, first)
        _evaluate(board, tiles, data, active.rows[first:last], integers[_PICKS, :moved], changes, gradient)
        keep_alive(work)


@compiled
def ascend(board: np.ndarray, tiles: Tiles, data: Rows, active: Variables, plan: Rounds, chosen: np.ndarray) -> None:
    """Many problems are shared out whole. A few take turns, and share out their sweeps."""
    together = len(plan.steps) if len(plan.steps) >= 2 * board[THREADS] else 1
    for offset in range(0, len(plan.steps), together):
        _ascend_problem(board, together, board, tiles, data, active, plan, chosen, offset)


class Products(NamedTuple):
    """For each problem p: out[r] += K[rows[r], columns[c]] @ weights[c], over its own ranges of r and c."""

    row_bounds: np.ndarray
    rows: np.ndarray
    column_bounds: np.ndarray
    columns: np.ndarray
    weights: np.ndarray
    out: np.ndarray


@tasks
def _add_problem_products(p: int, board: np.ndarray, tiles: Tiles, data: Rows, job: Products, offset: int) -> None:
    p += offset
    r0, r1, c0, c1 = job.row_bounds[p], job.row_bounds[p + 1], job.column_bounds[p], job.column_bounds[p + 1]
    _evaluate(board, tiles, data, job.rows[r0:r1], job.columns[c0:c1], address(job.weights, c0), address(job.out, r0))


@compiled
def add_products(board: np.ndarray, tiles: Tiles, data: Rows, job: Products) -> None:
    count = len(job.row_bounds) - 1
    together = count if count >= 2 * board[THREADS] else 1
    for offset in range(0, count, together):
        _add_problem_products(board, together, board, tiles, data, job, offset)
