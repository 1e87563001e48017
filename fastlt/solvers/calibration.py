"""Probabilities from one-vs-one decision values: a sigmoid for each pair (Platt), then pairwise coupling."""

import numpy as np
from scipy.special import expit

from fastlt.solvers.one_vs_one import class_pairs

_LEAST_PROBABILITY = 1e-7


def fit_sigmoid(scores: np.ndarray, positive: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """(A, B) such that P(positive) = 1 / (1 + exp(A score + B)), by Newton's method on Platt's smoothed targets."""
    positives, negatives = weights[positive].sum(), weights[~positive].sum()
    targets = np.where(positive, (positives + 1) / (positives + 2), 1 / (negatives + 2))
    spread = np.array([max(1.0, abs(scores).max()), 1.0])
    design = np.stack([scores, np.ones_like(scores)]) / spread[:, None]

    def loss(parameters: np.ndarray) -> float:
        z = parameters @ design
        return weights @ (np.logaddexp(0, -z) + targets * z)

    parameters = np.array([0.0, np.log((negatives + 1) / (positives + 1))])
    current = loss(parameters)
    for _ in range(100):
        p = expit(-(parameters @ design))
        gradient = design @ (weights * (targets - p))
        hessian = (design * (weights * p * (1 - p))) @ design.T
        step = np.linalg.solve(hessian + 1e-12 * weights.sum() * np.eye(2), gradient)
        if gradient @ step <= 1e-12 * weights.sum():
            break
        while (reached := loss(parameters - step)) > current:
            step /= 2
        parameters, current = parameters - step, reached
    return parameters / spread


def class_probabilities(scores: np.ndarray, slopes: np.ndarray, shifts: np.ndarray, classes: int) -> np.ndarray:
    """The p that minimises sum (r_ji p_i - r_ij p_j)^2 for pairwise probabilities r (Wu, Lin and Weng 2004)."""
    pairwise = np.clip(expit(-(slopes * scores + shifts)), _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
    if classes == 2:
        return np.hstack([pairwise, 1 - pairwise])
    first, second = class_pairs(classes)
    r = np.zeros((len(scores), classes, classes))
    r[:, first, second], r[:, second, first] = pairwise, 1 - pairwise
    # Adding the constraint's square, (sum p)^2, makes the system regular and changes only the solution's length.
    system = 1 - r * r.transpose(0, 2, 1)
    system[:, range(classes), range(classes)] += np.einsum("nji,nji->ni", r, r)
    p = np.maximum(np.linalg.solve(system, np.ones((len(scores), classes, 1)))[..., 0], np.finfo(float).tiny)
    return p / p.sum(axis=1, keepdims=True)
