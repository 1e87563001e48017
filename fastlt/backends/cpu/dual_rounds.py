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
_LOOK_UP_ROWS = 4096
_BUCKETS_PER_PICK = 3
_REDUCTION = 0.2  # of the violation within a working set; solving it further is undone by the next one
# Late rounds are Gauss-Seidel on the free variables, which overshooting speeds up. Scaling a working set's gradient by
# less than 2 overshoots within the constraints, and still ascends.
_OVER_RELAXATION, _RELAX_BELOW = 1.35, 1.5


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
def _look_up_row(r: int, tiles: Tiles, data: Rows, index: np.ndarray, block: int) -> None:
    out = block + r * len(index) * tiles.itemsize
    call(tiles.look_up_block, data.values, tiles.depth, address(index, r), index, len(index), out)


@tasks
def _look_up_products(
    task: int, tiles: Tiles, data: Rows, rows: np.ndarray, columns: np.ndarray, weights: np.ndarray, out: np.ndarray
) -> None:
    first = task * _LOOK_UP_ROWS
    count = min(_LOOK_UP_ROWS, len(rows) - first)
    call(
        tiles.look_up_products, data.values, tiles.depth, address(rows, first), count, columns, weights, len(columns),
        address(out, first),
    )  # fmt: skip


@inner
def _add_products(
    board: np.ndarray,
    tiles: Tiles,
    data: Rows,
    rows: np.ndarray,
    columns: np.ndarray,
    weights: np.ndarray,
    out: np.ndarray,
) -> None:
    """out += K[rows, columns] @ weights."""
    if tiles.look_up_products:
        _look_up_products(board, -(-len(rows) // _LOOK_UP_ROWS), tiles, data, rows, columns, weights, out)
        return
    for first in range(0, len(columns) if len(rows) else 0, tiles.packed):
        panels = pack(board, tiles, data, columns[first : first + tiles.packed])
        padded = scratch(len(panels.index_) * tiles.itemsize, np.uint8)
        call(tiles.convert, address(weights, first), panels.width, padded, len(panels.index_))
        sink = Sink(address(out, 0), 1, -1, address(padded, 0), 0, 0, np.empty((0, 0), np.int64))
        sweep(board, tiles, data, rows, data, panels, sink)
        keep_alive(padded)


@inner
def _fill_block(board: np.ndarray, tiles: Tiles, data: Rows, index: np.ndarray, block: int) -> bool:
    """K[index, index] at the address `block`. Returns whether a value is not finite."""
    if tiles.look_up_block:
        _look_up_row(board, len(index), tiles, data, index, block)
        return False
    sink = Sink(block, len(index), -1, 0, 0, 0, np.empty((0, 0), np.int64))
    return sweep(board, tiles, data, index, data, pack(board, tiles, data, index), sink)


@inner
def _threshold(scores: np.ndarray, wanted: int) -> float:
    """A value that about `wanted` of the finite scores reach, and more only if they tie."""
    low, high = np.inf, -np.inf
    for score in scores:
        low, high = min(low, score if score > -np.inf else np.inf), max(high, score)
    for _ in range(24 if low < high else 0):
        middle, count = 0.5 * (low + high), 0
        for k in range(len(scores)):
            count += scores[k] >= middle
        low, high = (middle, high) if count >= wanted else (low, middle)
        if count == wanted:
            break
    return low


@inner
def _pick(
    scores: np.ndarray, winners: np.ndarray, wanted: int, chosen: np.ndarray, picks: np.ndarray, count: int
) -> int:
    """Append to picks[:count] up to `wanted` winners with the best scores, always the very best. Returns the count."""
    best = 0
    for b in range(len(scores)):
        best = b if scores[b] > scores[best] else best
    threshold = _threshold(scores, wanted)
    for turn in range(-1, len(scores)):
        b = best if turn < 0 else turn
        if scores[b] >= threshold and wanted > 0:
            wanted -= 1
            if not chosen[winners[b]]:
                chosen[winners[b]], picks[count] = True, winners[b]
                count += 1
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
    p += offset
    first, middle, last = active.bounds[GROUPS * p], active.bounds[GROUPS * p + 1], active.bounds[GROUPS * p + 2]
    groups = 2 if middle < last else 1
    whole = last - first <= plan.whole_size
    capacity = (last - first if whole else plan.size) + 2 * PADDING
    buckets = PADDING if whole else plan.size // groups // 4 * _BUCKETS_PER_PICK
    scores, winners = np.empty((GROUPS, 2, buckets)), np.empty((GROUPS, 2, buckets), np.int64)
    picks, members, index = np.empty(capacity, np.int64), np.empty(capacity, np.int64), np.empty(capacity, np.int64)
    numbers = np.empty((8, capacity))
    gradient, beta, low, high, change = numbers[0], numbers[1], numbers[2], numbers[3], numbers[4]
    block, block_size = scratch(0, np.uint8), 0
    newcomers = plan.newcomers[p]

    for round_number in range(plan.rounds + 1):
        violation, not_finite = -np.inf, 0
        for g in range(groups):
            not_finite |= call(
                plan.bucket_extremes, active.gradient, active.beta, active.low, active.high,
                middle if g else first, last if g else middle, buckets, address(scores, g), address(winners, g),
            )  # fmt: skip
            top, bottom = -np.inf, np.inf
            if plan.slack_weight >= 0 and g == 0:
                top = bottom = -plan.slack_weight * plan.slack[p]
            for b in range(buckets):
                top, bottom = max(top, scores[g, 0, b]), min(bottom, -scores[g, 1, b])
            plan.top[p, g], plan.bottom[p, g], violation = top, bottom, max(violation, top - bottom)
        if not_finite:
            plan.top[p, 0] = np.nan
        finished = violation <= plan.target[p] or plan.steps[p] >= plan.max_steps[p]
        if not_finite or finished or round_number == plan.rounds or board[CANCELLED]:
            break

        count = 0
        if whole:
            for v in range(first, last):
                picks[v - first] = v
            count = last - first
        else:
            while newcomers[count] >= 0:
                picks[count], chosen[newcomers[count]] = newcomers[count], True
                count += 1
            kept, wanted = count, max(plan.size - count, plan.size // 2) // (2 * groups)
            for side in range(2 * groups):
                count = _pick(scores[side // 2, side % 2], winners[side // 2, side % 2], wanted, chosen, picks, count)
            staying = min(count - kept, plan.size // 2)
            for k in range(staying):
                newcomers[k] = picks[kept + k * (count - kept) // staying]
            newcomers[staying] = -1

        size, split, slack = 0, 0, -1
        boost = 1.0 if whole or violation > _RELAX_BELOW else _OVER_RELAXATION
        for g in range(groups):
            # Gradients are taken from the middle of their range, so that float32 resolves the differences.
            centre = 0.5 * (plan.top[p, g] + plan.bottom[p, g])
            centre = centre if abs(centre) < np.inf else 0.0
            for k in range(count):
                v = picks[k]
                if (v >= middle) == g:
                    members[size], index[size], chosen[v] = v, active.rows[v], False
                    gradient[size], beta[size] = boost * (active.gradient[v] - centre), active.beta[v]
                    low[size], high[size] = active.low[v], active.high[v]
                    size += 1
            slack = size if g == 0 and plan.slack_weight >= 0 else slack
            while size % PADDING or size == slack:
                members[size], index[size] = -1, active.rows[first]
                gradient[size] = beta[size] = low[size] = high[size] = 0.0
                if size == slack:
                    gradient[size], beta[size] = boost * (-plan.slack_weight * plan.slack[p] - centre), plan.slack[p]
                    low[size], high[size] = -np.inf, np.inf
                size += 1
            split = split if g else size

        if not (whole and block_size):
            if size > block_size:
                block, block_size = scratch(size * size * tiles.itemsize, np.uint8), size
            if _fill_block(board, tiles, data, index[:size], address(block, 0)):
                plan.top[p, 0] = np.nan
                break
            if board[CANCELLED]:
                break
        target = 0.95 * plan.target[p] if whole else max(0.5 * plan.target[p], _REDUCTION * violation)
        allowed = min(plan.max_steps[p] - plan.steps[p], 20 * size + 1000)
        plan.steps[p] += call(
            plan.solve_pairs, block, split if groups == 2 else size, size, slack, plan.slack_weight, gradient, beta,
            low, high, address(numbers, 4), target, allowed,
        )  # fmt: skip

        if slack >= 0:
            plan.slack[p] = beta[slack]
        moved = 0
        for k in range(size):
            v = members[k]
            if v >= 0 and beta[k] != active.beta[v]:
                index[moved], change[moved], active.beta[v] = index[k], active.beta[v] - beta[k], beta[k]
                moved += 1
        _add_products(
            board, tiles, data, active.rows[first:last], index[:moved], change[:moved], active.gradient[first:last]
        )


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
    _add_products(board, tiles, data, job.rows[r0:r1], job.columns[c0:c1], job.weights[c0:c1], job.out[r0:r1])


@compiled
def add_products(board: np.ndarray, tiles: Tiles, data: Rows, job: Products) -> None:
    count = len(job.row_bounds) - 1
    together = count if count >= 2 * board[THREADS] else 1
    for offset in range(0, count, together):
        _add_problem_products(board, together, board, tiles, data, job, offset)
