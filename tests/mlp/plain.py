"""A network in float64 NumPy, too plain to be wrong."""

from itertools import pairwise

import numpy as np
from scipy.special import expit, log_expit, log_softmax, xlogy

SLOPE, BETA = 0.2, 1.7
SHAPES = {"leaky_slope": SLOPE, "swish_beta": BETA}
ACTIVATIONS = {
    "identity": lambda z: z,
    "logistic": expit,
    "tanh": np.tanh,
    "relu": lambda z: np.maximum(z, 0),
    "leaky_relu": lambda z: np.where(z > 0, z, SLOPE * z),
    "swish": lambda z: z * expit(BETA * z),
}
ROW_LOSSES = {
    "log_loss": lambda z, y: -log_softmax(z, axis=1)[np.arange(len(y)), y],
    "binary_log_loss": lambda z, y: -(y * log_expit(z) + (1 - y) * log_expit(-z)).sum(axis=1),
    "squared_error": lambda z, y: 0.5 * ((z - y) ** 2).sum(axis=1),
    "poisson": lambda z, y: (np.exp(z) - y * z + xlogy(y, y) - y).sum(axis=1),
}


def random_network(rng, sizes, dtype=np.float64):
    coefs = [(rng.normal(size=shape) / np.sqrt(shape[0])).astype(dtype) for shape in pairwise(sizes)]
    return coefs, [rng.normal(scale=0.3, size=size).astype(dtype) for size in sizes[1:]]


def random_targets(rng, loss, n, outputs):
    return rng.integers(outputs, size=n) if loss == "log_loss" else rng.integers(2, size=(n, outputs)).astype(float)


def scores(coefs, intercepts, X, activation="relu", masks=None):
    for layer, (coef, intercept) in enumerate(zip(coefs, intercepts, strict=True)):
        Z = X.astype(float) @ coef + intercept
        X = ACTIVATIONS[activation](Z) * (masks[layer] if masks and layer < len(masks) else 1)
    return Z


def objective(coefs, intercepts, X, y, loss, activation="relu", alpha=0.0, weights=None, masks=None):
    weights = np.ones(len(X)) if weights is None else weights
    losses = ROW_LOSSES[loss](scores(coefs, intercepts, X, activation, masks), y)
    return (weights @ losses + alpha / 2 * sum((coef.astype(float) ** 2).sum() for coef in coefs)) / weights.sum()


def finite_differences(function, arrays, step=1e-6):
    """The gradient of `function()` by each array, which it reads."""
    gradients = [np.empty_like(array) for array in arrays]
    for array, gradient in zip(arrays, gradients, strict=True):
        for index in np.ndindex(array.shape):
            middle, values = array[index], []
            for array[index] in (middle + step, middle - step):
                values.append(function())
            array[index], gradient[index] = middle, (values[0] - values[1]) / (2 * step)
    return gradients


def relu_gradients(coefs, intercepts, X, y, alpha=0.0):
    """Of the mean halved squared error: the coefs' and then the intercepts'."""
    inputs = [X.astype(float)]
    for coef, intercept in zip(coefs[:-1], intercepts[:-1], strict=True):
        inputs.append(np.maximum(inputs[-1] @ coef + intercept, 0))
    delta, by_coef, by_intercept = inputs[-1] @ coefs[-1] + intercepts[-1] - y, [], []
    for coef, below in zip(coefs[::-1], inputs[::-1], strict=True):
        by_coef.insert(0, (below.T @ delta + alpha * coef) / len(X))
        by_intercept.insert(0, delta.mean(axis=0))
        delta = delta @ coef.T * (below > 0)
    return by_coef + by_intercept


def assert_all_close(actual, expected, tolerance):
    for mine, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(mine, theirs, rtol=0, atol=tolerance * max(1, abs(theirs).max()))
