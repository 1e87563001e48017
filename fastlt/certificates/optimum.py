"""How far a fitted SVC is from the exact minimiser, which is what compression and stability theorems are about."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from fastlt.certificates.features import (
    ROUNDING_ALLOWANCE,
    checked_mistakes,
    checked_radius,
    radius_objection,
    rounding_assumption,
)
from fastlt.estimators.feature_space import ROUNDING, dense, kernel_objection, kernel_of, row_blocks
from fastlt.estimators.kernel_machine import Evaluator
from fastlt.estimators.sample import Sample
from fastlt.estimators.svc import SVC
from fastlt.inputs import as_matrix
from fastlt.solvers.one_vs_one import coefficient_groups, own_pairs

_CLOSE_ENOUGH = 0.01
_TOLERANCES = (1e-7, 1e-9, 1e-11)


@dataclass(frozen=True)
class NearOptimum:
    """Entry [i, j] of each array is about row i in the machine that sets its class against the j-th other class."""

    margins: np.ndarray
    distances: np.ndarray  # Limits on |f(x) - f*(x)| over every x that can occur.
    labels: np.ndarray
    radius: float  # The intercept's feature included.
    error_rate: float
    assumptions: tuple[str, ...]


def svm_objection(model: Any, radius: float | None) -> str | None:
    """Say why the model is not the unique minimiser of an objective that is fixed in advance, or return None."""
    if type(model) is not SVC or model.intercept != "penalised":
        return 'it needs a fastlt.SVC(intercept="penalised") that is not frozen'
    if not has_fixed_weights(model):
        return "class weights must be positive, and not depend on the sample"
    return kernel_objection(model) or radius_objection(model, radius)


def has_fixed_weights(model: SVC) -> bool:
    """Whether every row's limit on its coefficient is positive, and follows from its label alone."""
    weights = model.class_weight
    return weights is None or (isinstance(weights, dict) and all(0 < weight < np.inf for weight in weights.values()))


def fit_near_optimum(model: SVC, sample: Sample, radius: float | None) -> NearOptimum:
    """Fit `model`, lowering its `tol` until it is provably close to the exact minimiser or can get no closer."""
    model._validate_params()
    X = as_matrix(sample.X)
    radius, assumptions = checked_radius(kernel_of(model, X.shape[1]), X, radius)
    radius = float(np.hypot(radius, model.intercept_scaling))
    labels = np.unique(sample.y, return_inverse=True)[1]
    for tol in [tol for tol in (min(model.tol, _TOLERANCES[0]), *_TOLERANCES[1:]) if tol <= model.tol]:
        with warnings.catch_warnings():
            # The gap is measured below, and the bound pays for whatever the solver left.
            warnings.simplefilter("ignore", ConvergenceWarning)
            model.set_params(tol=tol).fit(sample.X, sample.y)
        margins, distances = distances_to_optimum(model, X, labels, radius)
        if distances.max() <= _CLOSE_ENOUGH or model.fit_status_:
            break
    wrong = checked_mistakes(model, sample, margins.min(axis=1), ROUNDING_ALLOWANCE, rescaled=np.isinf(model.C))
    assumptions = (rounding_assumption(ROUNDING_ALLOWANCE), *assumptions)
    return NearOptimum(margins, distances, labels, radius, float(wrong.mean()), assumptions)


def distances_to_optimum(model: SVC, X: Any, labels: np.ndarray, radius: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the margins, and radius * sqrt(2 gap), from the shipped coefficients in float64.

    The objective is 1-strongly convex, so a duality gap of g puts the weights within sqrt(2 g) of the minimiser.
    """
    pairs, signs = own_pairs(len(model.classes_))
    # A lone machine is published with its sign flipped.
    machines: np.ndarray = pairs[labels]
    signs = signs[labels] * (-1 if len(pairs) == 2 else 1)
    coefficients, intercepts, scale = dense(model.dual_coef_), model.intercept_, model.intercept_scaling
    kernel, groups = kernel_of(model, X.shape[1]), coefficient_groups(model.n_support_)
    evaluate = Evaluator(kernel, X[model.support_].astype(np.float64), coefficients, groups, np.float64)
    margins = signs * (own_scores(evaluate, X, machines, None, model.n_jobs) + intercepts[machines])
    alphas = np.zeros(margins.shape)
    support = np.asarray(model.support_, dtype=np.intp)
    alphas[support] = coefficients.T * signs[support]
    intercept_weights = intercepts / scale if scale else np.where(intercepts, np.inf, 0.0)

    def total(values: np.ndarray) -> np.ndarray:
        return np.bincount(machines.ravel(), values.ravel(), len(intercepts))

    # Primal minus dual, arranged as terms that each vanish at the optimum, so that nothing large cancels.
    error = (ROUNDING * radius**2 * total(abs(alphas)))[machines]
    balance = total(alphas * signs)
    gaps = (intercept_weights - scale * balance) ** 2 / 2 + total(alphas * (margins + error - 1))
    if np.isinf(model.C):
        # Only a feasible point has a primal value. Stretching f until it is one changes no sign.
        least = np.ones(len(intercepts))
        np.minimum.at(least, machines, margins - error)
        feasible = (least > 0) & (total(alphas < 0) == 0)
        stretch = 1 / np.where(feasible, least, 1.0)
        squared_norms = total(alphas * (margins + error)) - intercepts * balance + intercept_weights**2
        gaps += (stretch**2 - 1) * squared_norms / 2
        margins = margins * stretch[machines]
    else:
        limits = (model.C * model.class_weight_)[labels, None]
        feasible = total((alphas < 0) | (alphas > limits * (1 + ROUNDING))) == 0
        gaps += total(limits * np.maximum(1 - margins + error, 0))
    distances = np.where(feasible, radius * np.sqrt(2 * np.maximum(gaps, 0)), np.inf)
    return margins, distances[machines] + error


def own_scores(evaluate: Evaluator, X: Any, machines: np.ndarray, device: str | None, n_jobs: int | None) -> np.ndarray:
    """Return the value, without its intercept, of machine `machines[i, j]` on row i."""
    scores, first = np.empty(machines.shape), 0
    for block in row_blocks(X, outputs=machines.shape[1] ** 2):
        rows = slice(first, first + block.shape[0])
        scores[rows], first = np.take_along_axis(evaluate(block, device, n_jobs), machines[rows], axis=1), rows.stop
    return scores
