"""The objective of a fitted linear SVM, ours or scikit-learn's, from its public attributes alone."""

import numpy as np
from sklearn.utils.class_weight import compute_class_weight


def objective(model, X, y, weights=None):
    """Summed over the machines."""
    costs = model.C * (np.ones(len(y)) if weights is None else weights)[:, None]
    coef = np.atleast_2d(model.coef_)
    scores = X @ coef.T + model.intercept_
    w = np.append(coef, model.intercept_ / model.intercept_scaling)
    if not hasattr(model, "classes_"):
        distances = np.maximum(abs(scores - y[:, None]) - model.epsilon, 0)
    else:
        own = y[:, None] == model.classes_
        factors = compute_class_weight(model.class_weight, classes=model.classes_, y=y, sample_weight=weights)
        row_factors = (own @ factors)[:, None]
        if model.multi_class == "crammer_singer":
            if len(coef) == 1:  # the difference of two opposite vectors
                scores, w = scores * [-0.5, 0.5], w / np.sqrt(2)
            return w @ w / 2 + (costs * row_factors)[:, 0] @ ((scores + ~own).max(axis=1) - scores[own])
        costs = costs * (row_factors if len(coef) == 1 else np.where(own, row_factors, 1))
        distances = np.maximum(1 - np.where(own[:, -len(coef) :], scores, -scores), 0)
    penalty = abs(w).sum() if getattr(model, "penalty", None) == "l1" else w @ w / 2
    return penalty + (costs * distances ** (2 if model.loss.startswith("squared") else 1)).sum()
