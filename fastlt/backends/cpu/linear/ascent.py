"""Dual coordinate ascent with shrinking: epochs over the rows still in play, between audits of all rows."""

import numpy as np

from fastlt.backends.cpu.compiling import inner
from fastlt.backends.cpu.linear.cholesky import dot
from fastlt.backends.cpu.linear.losses import GAP, LOSS, SPARE, SUMS, VIOLATION
from fastlt.backends.cpu.linear.plan import DUALITY_GAP, ITERATIONS, OBJECTIVE, Plan
from fastlt.backends.cpu.routines import call
from fastlt.backends.cpu.tasks import CANCELLED

_OVERSHOOT, STRONG_OVERSHOOT = 1.25, 1.5  # any multiple below 2 of the best step still ascends
_SLACK = 0.4  # a row is left out when held at a bound by this share of the largest violation,
_LEAST_SLACK = 0.05  # but an audit takes back those within this distance
_FALL = 0.03  # of the gap from one audit to the next
_PASSES_AN_AUDIT = 4
_SLOW = 0.7  # the largest violation, as a share of that an epoch before
_STRAGGLING = 0.2  # a row's violation, as a share of the largest


@inner
def next_random(state: int) -> int:
    """Knuth's linear congruential generator, of which only the high bits are good."""
    return state * 6364136223846793005 + 1442695040888963407


@inner
def shuffle(order: np.ndarray, state: int) -> int:
    for k in range(len(order) - 1, 0, -1):
        state = next_random(state)
        other = (((state >> 33) & 0x7FFFFFFF) * (k + 1)) >> 31
        order[k], order[other] = order[other], order[k]
    return state


@inner
def _settle_stragglers(
    header: int, plan: Plan, table: np.ndarray, n: int, order: np.ndarray, worst: float, w: np.ndarray, state: int
) -> int:
    """Nearly equal rows trade beta slowly, and hardly move the others: give the few worst some epochs of their own.

    Returns the visits made.
    """
    few, count, sums = np.empty(len(order), np.int64), 0, np.empty(SUMS)
    for row in order:
        few[count] = row
        count += table[SPARE * n + row] > _STRAGGLING * worst
    if count < 2 or 10 * count > len(order):
        return 0
    epochs = int(min(0.5 * len(order) / count, 200))
    for epoch in range(epochs):
        state = shuffle(few[:count], state)
        call(plan.epoch, header, table, n, few, count, w, plan.cap, np.inf, STRONG_OVERSHOOT, sums)
        if sums[VIOLATION] < 0.01 * worst:
            return (epoch + 1) * count
    return epochs * count


@inner
def ascend(
    board: np.ndarray, header: int, plan: Plan, table: np.ndarray, n: int, w: np.ndarray, record: np.ndarray
) -> None:
    """Until the gap is small, or as many rows have been visited as the plan's passes hold."""
    order, sums, state = np.arange(n), np.zeros(SUMS), plan.seed
    count, visits, allowed = n, 0, n * min(plan.ascent_passes, plan.max_iter)
    goal, slack, previous = 0.0, np.inf, np.inf
    while True:
        since_audit = 0
        while visits < allowed and not board[CANCELLED]:
            state = shuffle(order[:count], state)
            visits, since_audit = visits + max(count, 1), since_audit + count
            count = call(plan.epoch, header, table, n, order, count, w, plan.cap, slack, _OVERSHOOT, sums)
            slack = _SLACK * sums[VIOLATION]
            goal = goal or _FALL * sums[GAP]
            record[ITERATIONS] = min(-(-visits // n), plan.max_iter)
            if not sums[GAP] > goal or since_audit > _PASSES_AN_AUDIT * n + visits // 2:
                break
            if sums[VIOLATION] > _SLOW * previous:
                visits += _settle_stragglers(header, plan, table, n, order[:count], sums[VIOLATION], w, state)
            previous = sums[VIOLATION]
        for row in range(n):
            order[row] = row
        slack = max(slack, _LEAST_SLACK)
        count = call(plan.epoch, header, table, n, order, n, w, plan.cap, slack, 0.0, sums)
        record[OBJECTIVE], record[DUALITY_GAP] = dot(w, w) / 2 + sums[LOSS], sums[GAP]
        enough = plan.precision * record[OBJECTIVE]
        if not sums[GAP] > enough or visits >= allowed or board[CANCELLED]:
            return
        goal, slack = max(_FALL * sums[GAP], enough / 2), max(slack, _SLACK * sums[VIOLATION])
