"""Kullback-Leibler divergences, and the inverses of the binary one, kl(q || p)."""

import numpy as np

from fastlt.bounds.arguments import (
    FINITE,
    PAD,
    POSITIVE,
    PROBABILITY,
    SIZE_OR_INFINITY,
    Numbers,
    checked,
    round_up,
)

_BLOCK = 8192  # Keeps Newton's temporaries in cache.


@checked(budget=SIZE_OR_INFINITY)
def kl_inv_upper(risk: Numbers, budget: Numbers) -> Numbers:
    """Return the largest p with kl(risk || p) <= budget."""
    return round_up(risk - (1 - risk) * np.expm1(-_log_shrinkage(1 - risk, risk, budget)))


@checked(budget=SIZE_OR_INFINITY)
def kl_inv_lower(risk: Numbers, budget: Numbers) -> Numbers:
    """Return the smallest p with kl(risk || p) <= budget."""
    lower = risk * np.exp(-_log_shrinkage(risk, 1 - risk, budget)) * (1 - PAD)
    # Subnormal numbers are too coarse for the pad to move them.
    return np.where(lower < np.finfo(float).tiny, 0.0, lower)


@checked(mean_q=FINITE, std_q=POSITIVE, mean_p=FINITE, std_p=POSITIVE)
def gaussian_kl(mean_q: Numbers, std_q: Numbers, mean_p: Numbers, std_p: Numbers) -> float:
    """Return KL(Q || P) for products of Gaussians, in nats, summed over the broadcast arguments."""
    # In terms of the log ratio, so that nearly equal scales do not cancel.
    log_ratio = np.log(std_q) - np.log(std_p)
    terms = (np.expm1(2 * log_ratio) - 2 * log_ratio + ((mean_q - mean_p) / std_p) ** 2) / 2
    return round_up(np.maximum(terms, 0).sum(), np.inf)


@checked(theta=FINITE, rate=PROBABILITY, std=POSITIVE)
def dropout_kl(theta: Numbers, rate: Numbers, std: Numbers = 1) -> float:
    """Return (1 - rate) ||theta||^2 / (2 std^2), summed over the broadcast arguments.

    Each weight is 0 with probability `rate`, else theta + N(0, std^2); the prior has theta = 0.
    """
    return round_up(np.where(rate < 1, (1 - rate) * (theta / std) ** 2 / 2, 0).sum(), np.inf)


def _log_shrinkage(mass: np.ndarray, rest: np.ndarray, budget: np.ndarray) -> np.ndarray:
    """Return the t >= 0 with kl(mass || mass exp(-t)) = budget, where rest = 1 - mass.

    Taking both masses, and solving for t, keeps relative precision whether the root is near 0 or near 1.
    """
    blocks = np.nditer(
        [mass, rest, budget, None],
        flags=["external_loop", "buffered", "zerosize_ok"],
        op_flags=[["readonly"], ["readonly"], ["readonly"], ["writeonly", "allocate"]],
        buffersize=_BLOCK,
    )
    with blocks:
        for *block, root in blocks:
            root[...] = _newton(*block)
        return blocks.operands[-1]


def _newton(mass: np.ndarray, rest: np.ndarray, budget: np.ndarray) -> np.ndarray:
    # The divergence is convex in t, so every iterate from a start above the root stays on that, the safe, side.
    rest = np.maximum(rest, 1e-300)
    root = np.sqrt(2 * budget)
    most_moved = np.minimum(root * np.sqrt(mass), budget + root * np.sqrt(budget / 2 + rest))
    t = np.fmin((budget + rest * np.log1p(mass / rest)) / mass, 800.0)  # exp(-800) is 0
    t = np.fmin(t, -np.log1p(-most_moved / mass))
    for _ in range(60):
        moved = -mass * np.expm1(-t)
        excess = mass * t - rest * np.log1p(moved / rest) - budget
        step = np.fmin(np.fmax(excess / moved * (rest + moved), 0), t)
        t = t - step
        if (step <= 1e-14 * (t + rest)).all():
            break
    return t
