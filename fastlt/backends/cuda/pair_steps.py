"""The kernel that solves a working set by second-order pair steps, in one block.

A step is a chain of latencies: two searches across the block, and two rows of the Gram block from the L2 cache.
"""

from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from fastlt.backends.cuda.compiling import kernel
from fastlt.backends.cuda.kernel_tiles import Job
from fastlt.backends.cuda.language import WARP, Code, Double, Ints, Pointer, Reals
from fastlt.backends.cuda.working_sets import BOTTOM, MAX_STEPS, STATUS, STEPS, TARGET, TOP, Problems, Variables
from fastlt.backends.dual import GROUPS
from fastlt.backends.tracing import F32, F64, I32, I64

_LOWEST = -(2**31)


class Moves(NamedTuple):
    """For each problem, the job that updates its gradient: the rows whose beta moved, and minus how far."""

    jobs: Ints
    columns: Ints
    weights: Reals


class _Held:
    """One variable of the working set, in a thread's registers."""

    def __init__(self, code: Code, place: Any, gradient: Any, diagonal: Any, group: Any) -> None:
        self.place, self.gradient, self.diagonal, self.group = (
            place,
            code.variable(gradient, code.real),
            diagonal,
            group,
        )
        # 0 or infinity: added to the gradient, they take the variable out of a search without a branch.
        self.rise_barrier, self.fall_barrier = (code.variable(np.inf, code.real) for _ in range(2))

    def set_barriers(self, when: Any, can_rise: Any, can_fall: Any) -> None:
        for barrier, free in ((self.rise_barrier, can_rise), (self.fall_barrier, can_fall)):
            barrier.value = np.where(when, np.where(free, 0, barrier.value.like(np.inf)), barrier.value)


class _Searches:
    """Each warp posts its best in shared memory, and after one barrier every warp finds the best of those."""

    def __init__(self, code: Code, held: list[_Held], capacity: int, groups: int) -> None:
        self.code, self.held, self.capacity, self.groups = code, held, capacity, groups
        self.warps = code.threads // WARP
        self._extremes, self._winners = code.shared(2 * groups * self.warps), code.shared(groups * self.warps, I32)
        self._fractions, self._keys = code.shared(2 * self.warps), code.shared(self.warps, I32)

    def _best(self, tops: list[Any], places: list[Any], falling: Any) -> tuple[Any, Any, Any]:
        top = self.code.warp_maximum(reduce(np.maximum, tops))
        ties = [np.where(value == top, place, self.capacity - 1) for value, place in zip(tops, places, strict=True)]
        return top, self.code.warp_integers("min", reduce(np.minimum, ties)), self.code.warp_maximum(falling)

    def most_violating(self) -> tuple[Any, Any, Any, Any]:
        """The largest violation, and its group's number, top and variable at the top."""
        code, held, found = self.code, self.held, None
        for g in range(self.groups):
            rising = [self._within(h, g, h.gradient.value - h.rise_barrier.value) for h in held]
            falling = [self._within(h, g, -h.gradient.value - h.fall_barrier.value) for h in held]
            top, winner, fall = self._best(rising, [h.place for h in held], reduce(np.maximum, falling))
            with code.when(code.lane == 0):
                self._extremes.store(2 * (g * self.warps + code.warp), [top, fall])
                self._winners[g * self.warps + code.warp] = winner
        code.barrier()
        for g in range(self.groups):
            posted = g * self.warps + (code.lane & (self.warps - 1))
            top, fall = self._extremes.load(2 * posted, 2)
            top, winner, fall = self._best([top], [self._winners[posted]], fall)
            own: Any = top + fall, code.integer(g), top, winner
            found = (
                own if found is None else [np.where(own[0] > found[0], *pair) for pair in zip(own, found, strict=True)]
            )
        return found  # type: ignore[return-value]

    def _within(self, held: _Held, group: Any, score: Any) -> Any:
        return score if self.groups == 1 else np.where(held.group == group, score, -np.inf)

    def partner(self, group: Any, top: Any, curvatures: list[Any]) -> tuple[Any, Any]:
        """The variable whose step gains most, slope**2 / curvature, and the length of that step if nothing binds.

        A float's leading bits approximate its logarithm, and leave room for the variable's place.
        """
        code, best = self.code, None
        for held, curvature in zip(self.held, curvatures, strict=True):
            slope = self._within(held, group, top - held.fall_barrier.value - held.gradient.value)
            gain = np.where(slope > 0, _leading_bits(slope) - (_leading_bits(curvature) >> 1), _LOWEST)
            own: Any = (gain & -self.capacity) | held.place, slope, curvature
            best = own if best is None else [np.where(own[0] > best[0], *pair) for pair in zip(own, best, strict=True)]
        key, slope, curvature = best  # type: ignore[misc]
        with code.when(key == code.warp_integers("max", key)):
            self._keys[code.warp] = key
            self._fractions.store(2 * code.warp, [slope, curvature])
        code.barrier()
        at_once = min(4, self.warps)
        keys = [key for first in range(0, self.warps, at_once) for key in self._keys.load(first, at_once)]
        j = reduce(np.maximum, keys) & (self.capacity - 1)
        return j, self._fractions + 2 * (j // (WARP * len(self.held)))


def _leading_bits(value: Any) -> Any:
    return value.view(I32) if value.element == F32 else (value.view(I64) >> 32).cast(I32)


def _write_slack(code: Code, block: Pointer, capacity: int, size: Any, weight: Any) -> None:
    for k in code.range(code.thread, size, code.threads):
        block[(size - 1) * capacity + k] = block[k * capacity + size - 1] = np.where(k == size - 1, weight, 0)
    code.barrier()


@kernel
def solve(
    code: Code, variables: Variables, problems: Problems, blocks: Reals, moves: Moves, slack_weight: Double,
    reduction: Double, *, capacity: int, groups: int,
) -> None:  # fmt: skip
    """Block p steps until problem p's working set has cut its violation by `reduction`, and leaves its `moves`."""
    p, each = code.block[0], capacity // code.threads
    size, status, block = (
        code.uniform(problems.sizes[p]),
        problems.status + p * STATUS,
        blocks.row(p * capacity, capacity),
    )
    first, middle, last = (problems.bounds[p * GROUPS + k] for k in range(GROUPS + 1))
    own, moved_in_all = code.thread * each, code.variable(0, I32)

    def row(k: Any) -> list[Any]:
        return block.load(k * capacity + own, each, when=own < size)

    with code.when(size > 0):
        with code.when(slack_weight >= 0):
            _write_slack(code, block, capacity, size, slack_weight)
        beta, limits, diagonal = code.shared(capacity, F64), code.shared(2 * capacity, F64), code.shared(capacity)
        tops, bottoms = ([status[column + g] for g in range(groups)] for column in (TOP, BOTTOM))
        # Gradients are taken from the middle of their range, so that float32 resolves the differences.
        centres = [np.where(abs(t + b) < np.inf, (t + b) * 0.5, 0) for t, b in zip(tops, bottoms, strict=True)]
        held, largest = [], code.full(1e-20)
        for k in (own + offset for offset in range(each)):
            v, present = problems.members.row(p, capacity)[np.minimum(k, size - 1)], k < size
            is_slack, group, at = v < 0, (v >= middle).cast(I32), np.maximum(v, first)
            value = np.where(is_slack, problems.slack[p], variables.beta[at])
            gradient = np.where(is_slack, -slack_weight * value, variables.gradient[at])
            low, high = np.where(is_slack, -np.inf, variables.low[at]), np.where(is_slack, np.inf, variables.high[at])
            entry = block.load(k * capacity + k, 1, when=present)[0]
            beta[k], diagonal[k] = value, entry
            limits.store(2 * k, [low, high])
            held.append(_Held(code, k, gradient - np.where(group == 0, centres[0], centres[-1]), entry, group))
            held[-1].set_barriers(present, value < high, value > low)
            largest = np.where(is_slack, largest, np.maximum(abs(entry), largest))
        flattest = code.block_fold(largest, np.maximum) * float(np.finfo("f" if code.real == F32 else "d").eps)
        violation = np.maximum(tops[0] - bottoms[0], tops[-1] - bottoms[-1])
        whole = size >= last - first + (slack_weight >= 0).cast(I32)
        target = np.where(whole, 0.95 * status[TARGET], np.maximum(0.5 * status[TARGET], reduction * violation))
        allowed = np.minimum(status[MAX_STEPS] - status[STEPS], 20 * size + 1000).cast(I32)
        target, allowed = code.uniform(code.full(target)), code.uniform(allowed)
        searches, steps = _Searches(code, held, capacity, groups), code.variable(0, I32)
        # A step's new values are written after the next barrier, once every thread has read the old ones.
        pending = [(code.variable(0, I32), code.variable(beta[0])) for _ in range(2)]
        found: list[Any] = []

        def worth_a_step() -> Any:
            found.extend(searches.most_violating())
            with code.when(code.thread == 0):
                for place, value in pending:
                    beta[place.value] = value.value
            return (found[0] > target) & (steps.value < allowed)

        for _ in code.repeat_while(worth_a_step):
            _, group, top, i = found
            row_i, diagonal_i = row(i), diagonal[i]
            curvatures = [
                np.maximum(h.diagonal + diagonal_i - 2 * k, flattest) for h, k in zip(held, row_i, strict=True)
            ]
            j, fraction = searches.partner(group, top, curvatures)
            row_j, (slope, curvature) = row(j), fraction.load(0, 2)
            (low_i, high_i), (low_j, high_j), beta_i, beta_j = (
                limits.load(2 * i, 2),
                limits.load(2 * j, 2),
                beta[i],
                beta[j],
            )
            room_i, room_j = high_i - beta_i, beta_j - low_j
            length = np.minimum(np.minimum(room_i, room_j), np.maximum(slope, 0) / curvature)
            beta_i = np.where(length == room_i, high_i, np.minimum(beta_i + length, high_i))
            beta_j = np.where(length == room_j, low_j, np.maximum(beta_j - length, low_j))
            for h, k_i, k_j in zip(held, row_i, row_j, strict=True):
                h.set_barriers(h.place == i, beta_i < high_i, beta_i > low_i)
                h.set_barriers(h.place == j, beta_j < high_j, beta_j > low_j)
                h.gradient.value = h.gradient.value - (k_i - k_j) * code.full(length)
            for (place, value), new in zip(pending, ((i, beta_i), (j, beta_j)), strict=True):
                place.value, value.value = new
            steps.value = steps.value + 1
        code.barrier()
        moved_in_all.value = _leave_moves(code, variables, problems, moves, beta, size, capacity)
        with code.when(code.thread == 0):
            status[STEPS] = status[STEPS] + steps.value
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
