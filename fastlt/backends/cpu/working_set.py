"""Routines that choose a working set: the worst violators, found in one vectorised pass instead of by sorting."""

from typing import Any

import numpy as np

from fastlt.backends.cpu.routines import Code, Doubles, Int, Int32s, Ints, Variable, routine
from fastlt.backends.tracing import I64

_BISECTIONS = 24


@routine
def bucket_extremes(
    code: Code, gradient: Doubles, beta: Doubles, low: Doubles, high: Doubles, first: Int, last: Int, buckets: Int,
    scores: Doubles, winners: Ints, top: Doubles, bottom: Doubles,
) -> None:  # fmt: skip
    """Deals variables first:last into buckets, a whole number of vectors. scores[0] gets the largest gradient that can
    rise in each bucket, scores[1] the largest negated one that can fall, and `winners` those variables.

    `top` is NaN if any gradient is not finite.
    """
    for b in code.range(0, 2 * buckets, code.lanes):
        scores.store(b, -np.inf)
    poisoned = Variable(code.full(0) != 0)
    # Zero, but LLVM cannot know. It would mask a store to the place of a load, which is slow on AMD's AVX2.
    disguise = first >> 63
    for start in code.range(first, last, buckets):
        for b, mask in code.vectors(np.minimum(buckets, last - start)):
            g, value = gradient.load(start + b, mask), beta.load(start + b, mask)
            poisoned.value = poisoned.value | (g - g != 0)
            # A masked lane reads zeros, so it can neither rise nor fall.
            sides = (b, g, value < high.load(start + b, mask)), (buckets + b, -g, value > low.load(start + b, mask))
            for place, score, movable in sides:
                best = scores.load(place)
                better = movable & (score > best)
                scores.store(place + disguise, np.where(better, score, best))
                here = code.lane_numbers() + (start + b)
                winners.store(place + disguise, np.where(better, here, winners.load(place)))
    top[0] = np.where(poisoned.value.any(), np.nan, _range_of(code, scores, buckets)[1])
    bottom[0] = -_range_of(code, scores + buckets, buckets)[1]


def _range_of(code: Code, scores: Any, count: Any) -> tuple[Any, Any]:
    """Of the finite scores."""
    least, most = Variable(code.full(np.inf)), Variable(code.full(-np.inf))
    for b in code.range(0, count, code.lanes):
        score = scores.load(b)
        least.value = np.minimum(np.where(score > -np.inf, score, np.inf), least.value)
        most.value = np.maximum(score, most.value)
    return least.value.fold(np.minimum), most.value.fold(np.maximum)


@routine
def pick(
    code: Code, scores: Doubles, winners: Ints, buckets: Int, wanted: Int, chosen: Int32s, picks: Ints, count: Int
) -> Any:
    """Appends to picks[:count] up to `wanted` of the best winners, always the very best. Returns the new count.

    `chosen` marks the variables in `picks`.
    """
    least, most = _range_of(code, scores, buckets)
    threshold, too_high = Variable(least), Variable(most)
    for _ in code.range(0, _BISECTIONS):
        middle, reached = 0.5 * (threshold.value + too_high.value), Variable(code.integer(0).spread(code.lanes))
        for b in code.range(0, buckets, code.lanes):
            reached.value = reached.value - (scores.load(b) >= middle).cast(I64)
        enough = reached.value.fold() >= wanted
        threshold.value, too_high.value = (
            np.where(enough, middle, threshold.value),
            np.where(enough, too_high.value, middle),
        )
    end = Variable(count)
    for bar in (np.maximum(most, threshold.value), threshold.value):
        for b in code.range(0, buckets):
            with code.when((scores[b] >= bar) & (end.value < count + wanted)), code.when(chosen[winners[b]] == 0):
                chosen[winners[b]], picks[end.value] = 1, winners[b]
                end.value = end.value + 1
    return end.value
