"""Uniform convergence for binary classifiers: margin losses, Rademacher complexity and VC dimension."""

from typing import Any

import numpy as np

from fastlt.bounds.arguments import (
    FINITE,
    NUMBER,
    POSITIVE,
    POSITIVE_COUNT,
    SIZE,
    SIZE_OR_INFINITY,
    Numbers,
    checked,
    round_up,
    within,
)

# Each activation's Lipschitz constant, if above 1, and its value at 0.
_ACTIVATIONS = {
    "identity": (1.0, 0.0),
    "leaky_relu": (1.0, 0.0),
    "logistic": (1.0, 0.5),
    "relu": (1.0, 0.0),
    "swish": (1.1, 0.0),
    "tanh": (1.0, 0.0),
}


@checked(margins=NUMBER, margin=POSITIVE)
def hinge_loss(margins: Numbers, margin: Numbers = 1) -> Numbers:
    """Return max(0, 1 - m / margin) for each m = y f(x) in `margins`, with y = +1 or -1."""
    return np.maximum(1 - margins / margin, 0.0)


def ramp_loss(margins: Numbers, margin: Numbers = 1) -> Numbers:
    """Return the hinge loss clipped to 1, which is still at least the 0-1 loss."""
    return np.minimum(hinge_loss(margins, margin), 1.0)


@checked(complexity=SIZE_OR_INFINITY, margin=POSITIVE)
def rademacher_bound(risk: Numbers, complexity: Numbers, margin: Numbers, n: Numbers, delta: Numbers) -> Numbers:
    """Bound the 0-1 risk over a fixed class by risk + 2 complexity / margin + sqrt(ln(1 / delta) / 2n).

    `risk` is the mean ramp loss at the fixed `margin`, and `complexity` bounds the class's Rademacher complexity.
    """
    return round_up(risk + 2 * complexity / margin + hoeffding_deviation(n, delta))


@checked(norm=SIZE, radius=SIZE, margin=POSITIVE)
def rademacher_margin_bound(
    risk: Numbers, norm: Numbers, radius: Numbers, margin: Numbers, n: Numbers, delta: Numbers
) -> Numbers:
    """Apply `rademacher_bound` to ||w|| <= norm and ||phi(x)|| <= radius, both fixed before seeing the sample."""
    return rademacher_bound(risk, norm * radius / np.sqrt(n), margin, n, delta)


@checked(weight_norm=SIZE, bias_norm=SIZE, depth=POSITIVE_COUNT, dim=POSITIVE_COUNT)
def rademacher_l1_network(
    weight_norm: Numbers, bias_norm: Numbers, depth: Numbers, dim: Numbers, n: Numbers
) -> Numbers:
    """Bound the Rademacher complexity of networks of `depth` affine layers and one output, on inputs in [-1, 1]^dim.

    The weights into each unit have l1 norm at most `weight_norm`, and each bias is at most `bias_norm` in size.
    Activations are 1-Lipschitz and 0 at 0.
    """
    growth = 2 * weight_norm
    from_inputs = weight_norm * growth ** (depth - 1) * np.sqrt(2 * np.log(2 * dim))
    series = np.where(growth == 1, depth, np.expm1(depth * np.log(growth)) / (growth - 1))
    return round_up((from_inputs + np.where(bias_norm > 0, bias_norm * series, 0)) / np.sqrt(n), np.inf)


def l1_network_norms(network: Any) -> dict[str, float]:
    """Read the arguments of `rademacher_l1_network`, except n, from a fitted MLP with one output.

    The norms allow for the activation. They depend on the training rows, so for a bound on those rows, round them up to
    a fixed grid and split delta over it.
    """
    if not hasattr(network, "coefs_"):
        raise ValueError(f"{type(network).__name__} has no coefs_: pass a fitted MLP")
    if network.activation not in _ACTIVATIONS:
        raise ValueError(f"activation must be one of {sorted(_ACTIVATIONS)}; got {network.activation!r}")
    weights = [within("coefs_", layer, FINITE) for layer in network.coefs_]
    if weights[-1].shape[1] != 1:
        raise ValueError(f"the l1 network bound needs one output; this network has {weights[-1].shape[1]}")
    slope, at_zero = _ACTIVATIONS[network.activation]
    if network.activation == "leaky_relu":
        slope = max(slope, abs(getattr(network, "leaky_slope", 0.0)))
    weight_norm = slope * max(abs(layer).sum(axis=0).max() for layer in weights)
    bias_norm = max(abs(within("intercepts_", layer, FINITE)).max() for layer in network.intercepts_)
    return {
        "weight_norm": float(round_up(weight_norm, np.inf)),
        "bias_norm": float(round_up(bias_norm + at_zero * weight_norm, np.inf)),
        "depth": len(weights),
        "dim": len(weights[0]),
    }


@checked(vc_dim=("at least 1", lambda x: x >= 1))
def vc_bound(risk: Numbers, vc_dim: Numbers, n: Numbers, delta: Numbers) -> Numbers:
    """Bound the 0-1 risk over a fixed class of VC dimension at most `vc_dim`."""
    bound = risk + np.sqrt(2 * vc_dim * (1 + np.log(n / vc_dim)) / n) + hoeffding_deviation(n, delta)
    return np.where(n < vc_dim, 1.0, round_up(bound))


@checked(dim=POSITIVE_COUNT)
def vc_dim_halfspace(dim: Numbers) -> Numbers:
    """Return the VC dimension of affine classifiers in `dim` dimensions."""
    return dim + 1


@checked(n_params=POSITIVE_COUNT, n_units=POSITIVE_COUNT)
def vc_dim_sign_network(n_params: Numbers, n_units: Numbers) -> Numbers:
    """Bound the VC dimension of a network of sign units, counting its biases and its non-input units."""
    return np.floor(round_up(2 * n_params * np.log2(np.e * n_units), np.inf))


def hoeffding_deviation(n: np.ndarray, delta: np.ndarray) -> np.ndarray:
    return np.sqrt(-np.log(delta) / (2 * n))
