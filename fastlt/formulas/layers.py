"""Activations and losses. Each returns its value together with its derivative, since the two share their work."""

from typing import Any

import numpy as np

ACTIVATIONS = ("identity", "logistic", "tanh", "relu", "leaky_relu", "swish")
# Each loss, and the function that turns the last layer's scores into the prediction that it judges.
OUTPUTS = {"log_loss": "softmax", "binary_log_loss": "logistic", "squared_error": "identity", "poisson": "exp"}


def logistic(z: Any) -> Any:
    small = np.exp(-abs(z))
    return np.where(z > 0, 1, small) / (1 + small)


def softplus(z: Any) -> Any:
    """log(1 + exp(z)), to full relative precision however negative z is."""
    small = np.exp(-abs(z))
    rounded = 1 + small
    return np.maximum(0, z) + np.log(rounded) + (small - (rounded - 1)) / rounded


def activate(name: str, parameter: Any, z: Any) -> tuple[Any, Any]:
    """(f(z), f'(z)). `parameter` is leaky ReLU's slope or swish's beta, in z's precision. A NaN stays a NaN."""
    if name == "identity":
        return z, 1
    if name == "exp":
        value = np.exp(z)
        return value, value
    if name == "logistic":
        value = logistic(z)
        return value, value * (1 - value)
    if name == "tanh":
        value = np.tanh(z)
        return value, 1 - value * value
    if name == "relu":
        value = np.maximum(0, z)
        return value, np.where(z > 0, 1, value)
    if name == "leaky_relu":
        slope = np.where(z > 0, 1, parameter)
        return z * slope, slope
    gate = logistic(z * parameter)
    value = z * gate
    return value, gate + value * parameter * (1 - gate)


def output_loss(name: str, score: Any, target: Any) -> tuple[Any, Any]:
    """(loss, its derivative by the score) of one output, for every loss but "log_loss". A row's loss is their sum."""
    error = activate(OUTPUTS[name], 0, score)[0] - target
    if name == "squared_error":
        return 0.5 * error * error, error
    if name == "binary_log_loss":
        return softplus(score) - score * target, error
    return error + target * (np.log(np.where(target > 0, target, 1)) - score), error  # half the Poisson deviance


# "log_loss" couples a row's outputs. The back end finds `top`, the row's largest score, and `total`, the sum of
# exp(score - top) over the row.


def softmax_loss(true_score: Any, top: Any, total: Any) -> Any:
    return np.log(total) + (top - true_score)


def softmax_derivative(probability: Any, is_true_class: Any) -> Any:
    return np.where(is_true_class, probability - 1, probability)
