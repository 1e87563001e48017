"""Bounds that invert a binomial tail: the test set and sample compression. All are for the 0-1 loss."""

from collections.abc import Callable

import numpy as np
from scipy.special import betainc, betaincc, gammaln, xlog1py, xlogy

from fastlt.bounds.arguments import COUNT, PAD, POSITIVE_COUNT, Numbers, checked, require, round_up


@checked(errors=COUNT)
def clopper_pearson_upper(errors: Numbers, n: Numbers, delta: Numbers) -> Numbers:
    """Bound the risk of a fixed model that makes `errors` mistakes on `n` rows it never saw.

    The result is the p with Pr[Binomial(n, p) <= errors] = delta, or 1 if errors = n.
    """
    require(errors <= n, "errors must be at most n")
    return _invert_lower_tail(errors, n, np.log(delta))


@checked(index=POSITIVE_COUNT)
def union_delta(delta: Numbers, index: Numbers) -> Numbers:
    """Return 6 delta / (pi index)^2, the share of delta for number `index` >= 1 in a fixed endless list."""
    return 6 * delta / (np.pi * index) ** 2 * (1 - PAD)


@checked(errors=COUNT, k=COUNT)
def classical_compression_bound(errors: Numbers, k: Numbers, n: Numbers, delta: Numbers) -> Numbers:
    """Bound the risk of a model that a fixed rule rebuilds from an unordered set of `k` of the `n` rows.

    `errors` counts its mistakes on the other rows.
    """
    require(errors + k <= n, "errors + k must be at most n")
    log_share = np.log(delta) + np.log(union_delta(0.5, k + 1) * 2) - _log_choose_upper(n, k)
    return _invert_lower_tail(errors, n - k, log_share)


@checked(k=COUNT)
def compression_bound(k: Numbers, n: Numbers, delta: Numbers) -> Numbers:
    """Bound the risk of a preferent, coherent compression scheme that kept `k` of `n` rows.

    The result is the root e in (k/n, 1) of delta Pr[X > k] = n e Pr[X = k], X ~ Binomial(n, e), or 1 if k = n.
    """
    require(k <= n, "k must be at most n")
    k, n, delta = np.broadcast_arrays(k, n, delta)
    offset = np.log(n) + _log_choose_upper(n, k) - np.log(delta)

    def is_above(p: np.ndarray) -> np.ndarray:
        return np.log(betainc(k + 1, n - k, p)) > offset + xlogy(k + 1, p) + xlog1py(n - k, -p)

    return _bisect(is_above, k / n)


def _log_choose_upper(n: np.ndarray, k: np.ndarray) -> np.ndarray:
    """Return ln C(n, k), raised by the most that cancellation can have cost."""
    whole = gammaln(n + 1)
    return whole - gammaln(k + 1) - gammaln(n - k + 1) + 4 * np.finfo(float).eps * whole


def _invert_lower_tail(errors: np.ndarray, n: np.ndarray, log_delta: np.ndarray) -> np.ndarray:
    errors, n, log_delta = np.broadcast_arrays(errors, n, log_delta)
    # Below this, the tail itself would underflow.
    deep = (log_delta < -600) & (errors < n)
    any_deep = deep.any()

    def is_above(p: np.ndarray) -> np.ndarray:
        log_tail = np.array(np.log(betaincc(errors + 1, n - errors, p)))
        if any_deep:
            lost = deep & (log_tail < -600) & (p < 1)
            log_tail[lost] = _log_deep_tail(errors[lost], n[lost], p[lost])
        return log_tail < log_delta

    return _bisect(is_above, np.where(errors < n, 0.0, 1.0))


def _log_deep_tail(k: np.ndarray, n: np.ndarray, p: np.ndarray) -> np.ndarray:
    """Return ln Pr[Binomial(n, p) <= k] for p far above k/n, where the terms fall at least geometrically."""
    total, term, start = np.ones_like(p), np.ones_like(p), 0
    while (term > 1e-20).any():
        j = k[:, None] - np.arange(start, start + 128)
        terms = term[:, None] * np.cumprod(np.maximum(j, 0) / (n[:, None] - j + 1) * ((1 - p) / p)[:, None], axis=1)
        total, term, start = total + terms.sum(axis=1), terms[:, -1], start + 128
    return _log_choose_upper(n, k) + xlogy(k, p) + xlog1py(n - k, -p) + np.log(total)


def _bisect(is_above: Callable[[np.ndarray], np.ndarray], start: np.ndarray) -> np.ndarray:
    """Return the safe end of a tight bracket in [start, 1] on the point past which `is_above` is true."""
    # Positive floats are ordered as their bits are, so halving in bits gives relative precision at every scale.
    low = np.array(start, dtype=np.float64).view(np.int64)
    high = np.ones(low.shape).view(np.int64)
    for _ in range(52):
        middle = np.asarray(low + (high - low) // 2)
        above = is_above(middle.view(np.float64))
        low, high = np.where(above, low, middle), np.where(above, middle, high)
    return round_up(high.view(np.float64))
