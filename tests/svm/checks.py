"""Data for the SVM tests, and optimality conditions recomputed in float64 from a model's public attributes."""

from itertools import combinations

import numpy as np

from tests.reference import dense, kernel_matrix


def noisy_classes(n, d=4, classes=2, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d))
    score = np.sin(2 * X[:, 0]) + X[:, 1] * X[:, -1] + 0.3 * rng.normal(size=n)
    return X, np.digitize(score, np.quantile(score, np.arange(1, classes) / classes))


def noisy_curve(n, d=4, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d))
    return X, np.sin(2 * X[:, 0]) + X[:, 1] * X[:, -1] + 0.2 * rng.normal(size=n)


def model_kernel(model, X, Z):
    return kernel_matrix(X, Z, model.kernel, model._gamma, model.degree, model.coef0)


def machines(model, X, y):
    """For each pair of classes: its rows, their signs, beta over those rows, and K @ beta."""
    coefficients = np.zeros((len(model.classes_) - 1, len(y)))
    coefficients[:, model.support_] = dense(model.dual_coef_)
    labels, flip = np.searchsorted(model.classes_, y), -1 if len(model.classes_) == 2 else 1
    for i, j in combinations(range(len(model.classes_)), 2):
        rows = np.flatnonzero((labels == i) | (labels == j))
        beta = np.where(labels[rows] == i, coefficients[j - 1, rows], coefficients[i, rows])
        K = model_kernel(model, X[rows], X[rows[beta != 0]])
        yield rows, flip * np.where(labels[rows] == i, 1, -1), beta, K @ beta[beta != 0]


def assert_optimal(model, X, y, weights=None):
    """Feasibility, the KKT conditions to `tol`, and the reported objective, gap and margin."""
    weights = np.ones(len(y)) if weights is None else weights
    all_limits = model.C * weights * model.class_weight_[np.searchsorted(model.classes_, y)]
    for pair, (rows, signs, beta, scores) in enumerate(machines(model, X, y)):
        alpha, limits, b = signs * beta, all_limits[rows], model.intercept_[pair]
        assert (alpha >= 0).all() and (alpha <= limits).all()
        norm_squared = beta @ scores
        gradient = signs - scores
        rising, falling = np.where(signs > 0, alpha < limits, alpha > 0), np.where(signs > 0, alpha > 0, alpha < limits)
        if model.intercept == "free":
            assert abs(beta.sum()) <= 1e-10 * alpha.sum()
        else:
            assert np.isclose(b, model.intercept_scaling**2 * beta.sum())
            norm_squared += b * beta.sum()
        assert max([b, *gradient[rising]]) - min([b, *gradient[falling]]) <= model.tol

        dual, rounding = alpha.sum() - norm_squared / 2, 0.1 * model.tol * alpha.sum()
        assert abs(model.dual_objective_[pair] - dual) <= rounding
        assert abs(model.margin_[pair] ** -2 - norm_squared) <= rounding
        if np.isfinite(model.C):
            primal = norm_squared / 2 + limits @ np.maximum(0, 1 - signs * (scores + b))
            assert abs(model.duality_gap_[pair] - (primal - dual)) <= 0.02 * rounding + 0.2 * (primal - dual)
