"""Algorithmic stability. An algorithm is beta-stable if replacing one row moves the loss anywhere by at most beta."""

import numpy as np

from fastlt.bounds.arguments import (
    FINITE,
    POSITIVE,
    POSITIVE_COUNT,
    SIZE,
    SIZE_OR_INFINITY,
    Numbers,
    checked,
    require,
    round_up,
)
from fastlt.bounds.uniform import hoeffding_deviation


@checked(risk=SIZE, beta=SIZE_OR_INFINITY, loss_max=POSITIVE)
def stability_bound(risk: Numbers, beta: Numbers, loss_max: Numbers, n: Numbers, delta: Numbers) -> Numbers:
    """Bound the risk of a deterministic, order-blind, beta-stable algorithm, for a loss in [0, loss_max]."""
    require(risk <= loss_max, "risk must be at most loss_max")
    return round_up(risk + beta + (2 * n * beta + loss_max) * hoeffding_deviation(n, delta), loss_max)


@checked(lam=POSITIVE, radius=SIZE)
def stability_svm(lam: Numbers, radius: Numbers, n: Numbers) -> Numbers:
    """Return beta for the exact minimiser of mean hinge loss + lam ||f||^2, where K(x, x) <= radius^2 everywhere."""
    return round_up(radius**2 / (lam * n), np.inf)


@checked(lam=POSITIVE, radius=SIZE, y_max=SIZE)
def stability_ridge(lam: Numbers, radius: Numbers, y_max: Numbers, n: Numbers) -> Numbers:
    """Return beta for the exact minimiser of mean squared loss + lam ||f||^2, where |y| <= y_max everywhere.

    That loss is at most (y_max (1 + radius / sqrt(lam)))^2.
    """
    return round_up(4 * (y_max * (1 + radius / np.sqrt(lam)) * radius) ** 2 / (lam * n), np.inf)


@checked(lipschitz=SIZE, step_sum=SIZE)
def stability_sgd_convex(lipschitz: Numbers, step_sum: Numbers, n: Numbers) -> Numbers:
    """Bound the expected generalisation gap of plain SGD on a smooth convex loss. This is no certificate."""
    return round_up(2 * lipschitz**2 * step_sum / n, np.inf)


@checked(lipschitz=SIZE, smoothness=POSITIVE, c=POSITIVE, steps=POSITIVE_COUNT)
def stability_sgd_nonconvex(lipschitz: Numbers, smoothness: Numbers, c: Numbers, steps: Numbers, n: Numbers) -> Numbers:
    """Bound the expected generalisation gap of plain SGD with step sizes at most c / t. This is no certificate."""
    require(n >= 2, "n must be at least 2")
    q = smoothness * c
    return round_up((1 + 1 / q) * (2 * c * lipschitz**2) ** (1 / (q + 1)) * steps ** (q / (q + 1)) / (n - 1))


@checked(gram=FINITE, y=FINITE, ridge=SIZE)
def kernel_ridge_loo(gram: Numbers, y: Numbers, ridge: Numbers) -> Numbers:
    """Return the mean squared leave-one-out residual of kernel ridge with no intercept: an estimate, not a bound.

    `gram` has shape (n, n) and `y` shape (n,). One O(n^3) decomposition serves every value in `ridge`, which weighs the
    penalty against the summed loss.
    """
    require(y.ndim == 1 and y.size > 0 and gram.shape == y.shape * 2, "gram must have shape (n, n) and y shape (n,)")
    require(abs(gram - gram.T) <= 1e-5 * abs(gram).max(), "gram must be symmetric")
    eigenvalues, vectors = np.linalg.eigh(gram)
    shifted = eigenvalues + ridge[..., None]
    require(shifted > np.finfo(float).eps * abs(eigenvalues).max(), "gram + ridge * I must be positive definite")
    residuals = ((y @ vectors) / shifted) @ vectors.T / ((1 / shifted) @ (vectors**2).T)
    return (residuals**2).mean(axis=-1)
