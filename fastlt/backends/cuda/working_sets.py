"""The kernels that choose each dual problem's working set. Block p of a grid's first axis serves problem p."""

from typing import Any, NamedTuple

import numpy as np

from fastlt.backends.cuda.compiling import kernel
from fastlt.backends.cuda.language import WARP, Code, Double, Doubles, Int, Ints
from fastlt.backends.dual import GROUPS
from fastlt.backends.tracing import F32, F64, I32

# The columns of `Problems.status`. The host writes the limits and reads the rest.
TOP, BOTTOM, STEPS, TARGET, MAX_STEPS, STATUS = 0, GROUPS, 2 * GROUPS, 2 * GROUPS + 1, 2 * GROUPS + 2, 2 * GROUPS + 3
_NEVER = 2**31 - 1


class Variables(NamedTuple):
    """Laid out as in `DualProblems`."""

    rows: Ints
    beta: Doubles
    gradient: Doubles
    low: Doubles
    high: Doubles
    is_newcomer: Ints  # to its problem's last working set, and so staying for the next


class Problems(NamedTuple):
    """Arrays with a row for each problem."""

    bounds: Ints
    status: Doubles
    slack: Doubles
    members: Ints  # of the working set: those kept, the newcomers, and -1 for the slack
    member_rows: Ints  # their rows of X
    sizes: Ints  # of the working set; 0 once the problem is finished
    newcomers: Ints  # where they start and end in `members`


class Buckets(NamedTuple):
    """(problem, group, rising or falling, bucket): the bucket's best gradient, negated if falling, and its variable."""

    scores: Doubles
    winners: Ints


@kernel
def scan(
    code: Code, variables: Variables, problems: Problems, buckets: Buckets, overflowed: Ints, *, capacity: int
) -> None:
    """Deals each group's variables into `capacity` buckets. Block (p, i, g) searches the i-th 32 buckets of group g."""
    segment, bucket, warps = (
        code.block[0] * GROUPS + code.block[2],
        code.block[1] * WARP + code.lane,
        code.threads // WARP,
    )
    best = [(code.variable(-np.inf, F64), code.variable(-1, I32)) for _ in range(2)]
    last, at_once = problems.bounds[segment + 1], 4  # loads in flight
    for start in code.range(problems.bounds[segment] + code.warp * capacity + bucket, last, at_once * warps * capacity):
        places = [
            np.minimum(start + turn * warps * capacity, start + (last - 1 - start) // capacity * capacity)
            for turn in range(at_once)
        ]
        loaded = [(v, variables.gradient[v], variables.beta[v], variables.low[v], variables.high[v]) for v in places]
        for v, gradient, beta, low, high in loaded:
            for (score, winner), candidate, movable in zip(
                best, (gradient, -gradient), (beta < high, beta > low), strict=True
            ):
                better = movable & (candidate > score.value)
                score.value, winner.value = np.where(better, candidate, score.value), np.where(better, v, winner.value)
        with code.when(sum(gradient * 0 for _, gradient, *_ in loaded) != 0):
            overflowed[0] = 1
    scores, winners = code.shared(2 * code.threads, F64), code.shared(2 * code.threads, I32)
    for side, (score, winner) in enumerate(best):
        scores[side * code.threads + code.thread], winners[side * code.threads + code.thread] = (
            score.value,
            winner.value,
        )
    code.barrier()
    with code.when(code.warp < 2):
        first = code.warp * code.threads + code.lane
        top, place = scores[first], first
        for other in range(WARP, code.threads, WARP):
            top, place = (
                np.maximum(scores[first + other], top),
                np.where(scores[first + other] > top, first + other, place),
            )
        target = (segment * 2 + code.warp) * capacity + bucket
        buckets.scores[target], buckets.winners[target] = top, winners[place]


def _are_closest(code: Code, distances: list[Any], eligible: list[Any], wanted: int) -> list[Any]:
    """For each list of distances, one a thread, whether this thread's is among the `wanted` smallest eligible ones."""
    chosen = []
    for distance, allowed in zip(distances, eligible, strict=True):
        # The thread's number makes the keys distinct, and only a distance of zero has none of the other bits.
        bits = distance.cast(F32).view(I32)
        key = np.where(distance > 0, np.maximum(bits & -code.threads, code.threads), 0) | code.thread
        key, limit = np.where(allowed, key, _NEVER), code.variable(0, I32)
        for bit in code.range(0, 31):
            trial = limit.value | (2**30 >> bit)
            limit.value = np.where(code.count_in_block(key < trial) <= wanted, trial, limit.value)
        chosen.append(key < limit.value)
    return chosen


@kernel
def select(
    code: Code, variables: Variables, problems: Problems, buckets: Buckets, slack_weight: Double, measure_only: Int,
    *, groups: int,
) -> None:  # fmt: skip
    """Records top and bottom, and makes the working set of an unfinished problem. It has a thread for each bucket.

    The set is the last one's newcomers and the winners of the best buckets; or all variables, if they fit.
    `slack_weight` is negative for a free intercept.
    """
    p, thread, capacity = code.block[0], code.thread, code.threads
    status, has_slack = problems.status + p * STATUS, slack_weight >= 0
    first, last = problems.bounds[p * GROUPS], problems.bounds[(p + 1) * GROUPS]
    places = [(p * GROUPS * 2 + side) * capacity + thread for side in range(2 * groups)]
    scores, winners = [buckets.scores[at] for at in places], [buckets.winners[at] for at in places]
    best = [code.block_fold(score, np.maximum) for score in scores]
    intercept, extremes = -slack_weight * problems.slack[p], list(best)
    for side, score in enumerate((intercept, -intercept)):
        extremes[side] = np.where(has_slack, np.maximum(score, best[side]), best[side])
    violation = np.maximum(extremes[0] + extremes[1], extremes[-2] + extremes[-1])
    unfinished = (violation > status[TARGET]) & (status[STEPS] < status[MAX_STEPS]) & (measure_only == 0)
    members, size = problems.members.row(p, capacity), code.variable(0, I32)

    def enter(place: Any, v: Any) -> None:
        members[place], problems.member_rows.row(p, capacity)[place] = v, variables.rows[np.maximum(v, first)]

    whole = last - first + has_slack.cast(I32) <= capacity
    with code.when(unfinished & whole):
        size.value = last - first
        with code.when(thread < size.value):
            enter(thread, first + thread)
    with code.when(unfinished & ~whole):
        start, end = problems.newcomers[2 * p], problems.newcomers[2 * p + 1]
        kept = members.load(start + thread, 1, when=thread < end - start)[0]
        eligible = [(v >= 0) & (variables.is_newcomer[np.maximum(v, first)] == 0) for v in winners]
        distances = [top - score for top, score in zip(best, scores, strict=True)]
        chosen = _are_closest(code, distances, eligible, (capacity // 2 - 1) // (2 * groups))
        for g in range(0, 2 * groups, 2):  # a free variable may win its bucket both ways
            chosen[g + 1] = chosen[g + 1] & ~(chosen[g] & (winners[g] == winners[g + 1]))
        offset, total = code.block_offsets(sum(flag.cast(I32) for flag in chosen))
        with code.when(thread < end - start):
            variables.is_newcomer[kept] = 0
            enter(thread, kept)
        for v, flag in zip(winners, chosen, strict=True):
            with code.when(flag):
                variables.is_newcomer[v] = 1
                enter(end - start + offset, v)
            offset = offset + flag.cast(I32)
        size.value = end - start + total
        with code.when(thread == 0):
            problems.newcomers.store(2 * p, [end - start, size.value])
    with code.when(thread == 0):
        with code.when(unfinished & has_slack):
            enter(size.value, code.integer(-1))
        problems.sizes[p] = size.value + (unfinished & has_slack).cast(I32)
        for g in range(groups):
            status[TOP + g], status[BOTTOM + g] = extremes[2 * g], -extremes[2 * g + 1]
