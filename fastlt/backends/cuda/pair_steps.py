"""The kernel that solves a working set by second-order pair steps, in one block.

A step is a chain of latencies: a search across the block, and then rows of the Gram block from the L2 cache. To have
one of each and not two, the search for a step's falling variable also picks the next step's rising one, from gradients
that are one step old. That takes a few more steps in a hundred. An exact search starts each run of steps.
"""

from collections.abc import Iterable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from fastlt.backends.cuda.compiling import kernel
from fastlt.backends.cuda.kernel_tiles import Job
from fastlt.backends.cuda.language import WARP, Code, Double, Ints, Pointer, Reals
from fastlt.backends.cuda.working_sets import BOTTOM, MAX_STEPS, STATUS, STEPS, TARGET, TOP, Problems, Variables
from fastlt.backends.dual import GROUPS
from fastlt.backends.tracing import F32, F64, I32, I64

_RUN = 32  # steps between two exact searches
_RISE, _FALL = range(2)


class Moves(NamedTuple):
    """For each problem, the job that updates its gradient: the rows whose beta moved, and minus how far."""

    jobs: Ints
    columns: Ints
    weights: Reals


def _leading_bits(value: Any) -> Any:
    return value.view(I32) if value.element == F32 else (value.view(I64) >> 32).cast(I32)


def _write_slack(code: Code, block: Pointer, capacity: int, size: Any, weight: Any) -> None:
    for k in code.range(code.thread, size, code.threads):
        block[(size - 1) * capacity + k] = block[k * capacity + size - 1] = np.where(k == size - 1, weight, 0)
    code.barrier()


class _Seats:
    """The working set's places, dealt to the threads 16 bytes at a time."""

    def __init__(self, code: Code, capacity: int) -> None:
        self.code, self.capacity, self.each, self.warps = code, capacity, capacity // code.threads, code.threads // WARP
        self.starts = [code.thread * code.lanes + k for k in range(0, capacity, code.threads * code.lanes)]
        self.places = [code.kept(start + k) for start in self.starts for k in range(code.lanes)]

    def load(self, runs: Iterable[Pointer]) -> list[Any]:
        return [value for run in runs for value in run.load(0, self.code.lanes)]

    def holds(self, place: Any) -> Any:
        return place // self.code.lanes % self.code.threads == self.code.thread

    def posted_at(self, place: Any) -> Any:
        """Where a place's value is, if one thread of each warp has stored all of its own."""
        run, lanes = place // self.code.lanes, self.code.lanes
        return run // WARP % self.warps * self.each + run // self.code.threads * lanes + place % lanes


class _Board:
    """A search with one barrier: each warp posts its best key, with values to go with it, and all read the best."""

    def __init__(self, seats: _Seats, kinds: int) -> None:
        self.seats, self._size = seats, seats.warps * seats.each
        # Turns alternate between two halves, since a warp may post again while another still reads.
        self._keys = seats.code.shared(2 * seats.warps, I32)
        self._values = [seats.code.shared(2 * self._size) for _ in range(kinds)]

    def post(self, turn: Any, scores: list[Any], *values: list[Any]) -> None:
        """The low bits of an int32 score give way to its place."""
        seats, code = self.seats, self.seats.code
        key = reduce(np.maximum, [(score & -seats.capacity) | k for score, k in zip(scores, seats.places, strict=True)])
        with code.when(key == code.warp_integers("max", key)):
            self._keys[(turn & 1) * seats.warps + code.warp] = key
            for board, own in zip(self._values, values, strict=True):
                board.store((turn & 1) * self._size + code.warp * seats.each, own)

    def best(self, turn: Any) -> list[Any]:
        """Its key, its place and its values."""
        seats = self.seats
        key = reduce(np.maximum, self._keys.load((turn & 1) * seats.warps, seats.warps))
        place = key & (seats.capacity - 1)
        return [key, place, *(board[(turn & 1) * self._size + seats.posted_at(place)] for board in self._values)]


class _WorkingSet:
    """Gradients in registers, and the rest in shared memory."""

    def __init__(self, code: Code, block: Pointer, size: Any, capacity: int, groups: int) -> None:
        self.code, self.size, self.capacity, self.groups, self._block = code, size, capacity, groups, block.kept()
        self.seats, self.steps = _Seats(code, capacity), code.variable(0, I32)
        # A place beyond `size` gets another's entry of each row.
        self._runs = [(block + np.minimum(k, (size - 1) & -code.lanes)).kept() for k in self.seats.starts]
        self.beta, self._limits = code.shared(capacity + 2, F64), code.shared(2 * capacity, F64)
        self._diagonal = code.shared(capacity)
        # 0 or infinity for each group, direction and place. Added to a gradient, it takes that out of a search.
        self._bars = code.shared(groups * 2 * capacity)
        self._gradients: list[Any] = []
        self._diagonals: list[Any] = []
        # A step's beta is written after the next barrier, once all have read the old one; until then it is held here.
        self._pending = [(code.variable(capacity + 1, I32), code.variable(0, F64)) for _ in range(2)]
        with code.when(code.thread == 0):
            self.beta[capacity] = 0

    def seat(self, k: Any, group: Any, gradient: Any, beta: Any, low: Any, high: Any) -> Any:
        """Take in the variable at this thread's next place, and return its entry of the diagonal."""
        entry = self._block.load(k * self.capacity + k, 1, when=k < self.size)[0]
        self.beta[k], self._diagonal[k] = beta, entry
        self._limits.store(2 * k, [low, high])
        for g in range(self.groups):
            member = (k < self.size) & (group == g)
            self._set_bars(g, k, member & (beta < high), member & (beta > low))
        self._gradients.append(self.code.variable(gradient, self.code.real))
        self._diagonals.append(entry)
        return entry

    def _set_bars(self, group: Any, k: Any, *free: Any) -> None:
        for side in (_RISE, _FALL):
            self._bars[(2 * group + side) * self.capacity + k] = np.where(free[side], 0, self.code.full(np.inf))

    def _barred(self, group: Any, side: int) -> list[tuple[Any, Any]]:
        bars = self.seats.load(self._bars + (2 * group + side) * self.capacity + k for k in self.seats.starts)
        return [(gradient.value, bar) for gradient, bar in zip(self._gradients, bars, strict=True)]

    def _row(self, k: Any) -> list[Any]:
        return self.seats.load(run.row(np.minimum(k, self.size - 1), self.capacity) for run in self._runs)

    def _entry(self, *places: Any) -> Any:
        row, column = (np.minimum(k, self.size - 1) for k in places)
        return self._block.row(row * self.capacity + column, 1)[0]

    def _beta_at(self, k: Any) -> Any:
        (first, one), (second, other) = ((place.value, value.value) for place, value in self._pending)
        stored = self.beta[np.where((k == first) | (k == second), self.capacity, k)]
        return np.where(k == first, one, np.where(k == second, other, stored))

    def write_pending(self) -> None:
        with self.code.when(self.code.thread == 0):
            for place, value in self._pending:
                self.beta[place.value] = value.value

    def most_violating(self) -> list[Any]:
        """The largest violation, and its group's number, top, and variable at the top."""
        code, warps = self.code, self.seats.warps
        extremes, winners = code.shared(2 * self.groups * warps), code.shared(self.groups * warps, I32)

        def best(tops: list[Any], places: list[Any], falling: Any) -> tuple[Any, Any, Any]:
            top = code.warp_maximum(reduce(np.maximum, tops))
            ties = [np.where(value == top, k, self.capacity - 1) for value, k in zip(tops, places, strict=True)]
            return top, code.warp_integers("min", reduce(np.minimum, ties)), code.warp_maximum(falling)

        for g in range(self.groups):
            rising = [gradient - bar for gradient, bar in self._barred(g, _RISE)]
            falling = [-gradient - bar for gradient, bar in self._barred(g, _FALL)]
            top, winner, fall = best(rising, self.seats.places, reduce(np.maximum, falling))
            with code.when(code.lane == 0):
                extremes.store(2 * (g * warps + code.warp), [top, fall])
                winners[g * warps + code.warp] = winner
        code.barrier()
        found: list[Any] = []
        for g in range(self.groups):
            posted = g * warps + (code.lane & (warps - 1))
            top, fall = extremes.load(2 * posted, 2)
            top, winner, fall = best([top], [winners[posted]], fall)
            own = [top + fall, code.integer(g), top, winner]
            found = [np.where(own[0] > found[0], *pair) for pair in zip(own, found, strict=True)] if g else own
        return found

    def run(self, found: list[Any], flattest: Any, allowed: Any) -> None:
        """Steps within the `most_violating` group, from its top, until one finds nothing to gain."""
        code, seats, last = self.code, self.seats, np.minimum(allowed, self.steps.value + _RUN)
        violation, group, top, first = found
        partners, successors = _Board(seats, 2), _Board(seats, 1)
        rising = [code.variable(value) for value in (first, top, self._diagonal[first])]
        rising_row = [code.variable(entry) for entry in self._row(first)]
        gains = code.variable(1, I32)
        for _ in code.repeat_while(lambda: (gains.value != 0) & (self.steps.value < last)):
            code.do_not_unroll()
            turn, row_i = self.steps.value, [entry.value for entry in rising_row]
            i, gradient_i, diagonal_i = (variable.value for variable in rising)
            i = i & (self.capacity - 1)  # tells the compiler its range
            # The partner gains most, slope**2 / curvature. A float's leading bits approximate its logarithm.
            slopes = [np.maximum(gradient_i - bar - gradient, 0) for gradient, bar in self._barred(group, _FALL)]
            curvatures = [
                np.maximum(d + diagonal_i - 2 * k, flattest) for d, k in zip(self._diagonals, row_i, strict=True)
            ]
            scores = [_leading_bits(s) - (_leading_bits(c) >> 1) for s, c in zip(slopes, curvatures, strict=True)]
            heights = [
                _leading_bits(gradient - np.where(k == i, np.inf, bar + (top - violation)))
                for k, (gradient, bar) in zip(seats.places, self._barred(group, _RISE), strict=True)
            ]
            partners.post(turn, scores, slopes, curvatures)
            successors.post(turn, heights, [gradient.value for gradient in self._gradients])
            code.barrier()
            (_, j, slope, curvature), (height, successor, its_gradient) = partners.best(turn), successors.best(turn)
            row_j, next_row = self._row(j), self._row(successor)
            from_i, from_j = self._entry(i, successor), self._entry(j, successor)
            length = code.full(self._move(group, i, j, slope, curvature))
            for gradient, k_i, k_j in zip(self._gradients, row_i, row_j, strict=True):
                gradient.value = gradient.value - (k_i - k_j) * length
            following = successor, its_gradient - (from_i - from_j) * length, self._diagonal[successor], *next_row
            for variable, value in zip(rising + rising_row, following, strict=True):
                variable.value = value
            gains.value, self.steps.value = ((slope > 0) & (height >= 0)).cast(I32), turn + 1

    def _move(self, group: Any, i: Any, j: Any, slope: Any, curvature: Any) -> Any:
        """Raise beta[i] and lower beta[j], and return by how much. Without a slope, j may be any place."""
        (low_i, high_i), (low_j, high_j) = (self._limits.load(2 * k, 2) for k in (i, j))
        beta_i, beta_j = self._beta_at(i), self._beta_at(j)
        room_i, room_j = high_i - beta_i, beta_j - low_j
        length = np.minimum(np.minimum(room_i, room_j), slope.rough_quotient(curvature))
        beta_i = np.where(length == room_i, high_i, np.minimum(beta_i + length, high_i))
        beta_j = np.where(length == room_j, low_j, np.maximum(beta_j - length, low_j))
        for k, beta, low, high in ((i, beta_i, low_i, high_i), (j, beta_j, low_j, high_j)):
            with self.code.when(self.seats.holds(k) & (slope > 0)):
                self._set_bars(group, k, beta < high, beta > low)
        self.write_pending()
        for (place, value), new in zip(self._pending, ((i, beta_i), (j, beta_j)), strict=True):
            place.value, value.value = new
        return length


@kernel
def solve(
    code: Code, variables: Variables, problems: Problems, blocks: Reals, moves: Moves, slack_weight: Double,
    reduction: Double, *, capacity: int, groups: int,
) -> None:  # fmt: skip
    """Block p steps until problem p's working set has cut its violation by `reduction`, and leaves its `moves`."""
    p, moved_in_all = code.block[0], code.variable(0, I32)
    size, status = code.uniform(problems.sizes[p]), problems.status + p * STATUS
    first, middle, last = (problems.bounds[p * GROUPS + k] for k in range(GROUPS + 1))
    with code.when(size > 0):
        block = blocks.row(p * capacity, capacity)
        with code.when(slack_weight >= 0):
            _write_slack(code, block, capacity, size, slack_weight)
        tops, bottoms = ([status[column + g] for g in range(groups)] for column in (TOP, BOTTOM))
        # Gradients are taken from the middle of their range, so that float32 resolves the differences.
        centres = [np.where(abs(t + b) < np.inf, (t + b) * 0.5, 0) for t, b in zip(tops, bottoms, strict=True)]
        held, largest = _WorkingSet(code, block, size, capacity, groups), code.full(1e-20)
        for k in held.seats.places:
            v = problems.members.row(p, capacity)[np.minimum(k, size - 1)]
            is_slack, group, at = v < 0, (v >= middle).cast(I32), np.maximum(v, first)
            beta = np.where(is_slack, problems.slack[p], variables.beta[at])
            gradient = np.where(is_slack, -slack_weight * beta, variables.gradient[at])
            low, high = np.where(is_slack, -np.inf, variables.low[at]), np.where(is_slack, np.inf, variables.high[at])
            entry = held.seat(k, group, gradient - np.where(group == 0, centres[0], centres[-1]), beta, low, high)
            largest = np.where(is_slack, largest, np.maximum(abs(entry), largest))
        flattest = code.block_fold(largest, np.maximum) * float(np.finfo("f" if code.real == F32 else "d").eps)
        violation = np.maximum(tops[0] - bottoms[0], tops[-1] - bottoms[-1])
        whole = size >= last - first + (slack_weight >= 0).cast(I32)
        target = np.where(whole, 0.95 * status[TARGET], np.maximum(0.5 * status[TARGET], reduction * violation))
        allowed = np.minimum(status[MAX_STEPS] - status[STEPS], 20 * size + 1000).cast(I32)
        target, allowed = code.uniform(code.full(target)), code.uniform(allowed)
        found: list[Any] = []

        def worth_a_run() -> Any:
            found.extend(held.most_violating())
            return (found[0] > target) & (held.steps.value < allowed)

        for _ in code.repeat_while(worth_a_run):
            held.run(found, flattest, allowed)
        held.write_pending()
        code.barrier()
        moved_in_all.value = _leave_moves(code, variables, problems, moves, held.beta, size, capacity)
        with code.when(code.thread == 0):
            status[STEPS] = status[STEPS] + held.steps.value
    with code.when(code.thread == 0):
        job = Job(first, last - first, p * capacity, moved_in_all.value, p * capacity, first)
        for field, value in enumerate(job):
            moves.jobs[p * len(job) + field] = value


def _leave_moves(
    code: Code, variables: Variables, problems: Problems, moves: Moves, beta: Pointer, size: Any, capacity: int
) -> Any:
    """Writes beta back, and lists the changes. Returns their number."""
    p, each, changes = code.block[0], capacity // code.threads, []
    columns, weights = moves.columns.row(p, capacity), moves.weights.row(p, capacity)
    for k in (code.thread * each + offset for offset in range(each)):
        v, change = problems.members.row(p, capacity)[np.minimum(k, size - 1)], code.variable(0, F64)
        with code.when((k < size) & (v >= 0)):
            change.value, variables.beta[v] = variables.beta[v] - beta[k], beta[k]
        with code.when((k < size) & (v < 0)):
            problems.slack[p] = beta[k]
        weights[k] = 0
        changes.append((k, change.value))
    offset, total = code.block_offsets(sum((change != 0).cast(I32) for _, change in changes))
    for k, change in changes:
        with code.when(change != 0):
            columns[offset], weights[offset] = problems.member_rows.row(p, capacity)[k], change
        offset = offset + (change != 0).cast(I32)
    return total
