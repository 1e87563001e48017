"""A dense network's passes as functions, for those who write their own training loop.

Layer i maps a row a to activation(a @ coefs[i] + intercepts[i]); the last layer has no activation. Work is done in
float32 if X and the weights are all float32, and otherwise in float64. No argument is changed.
"""

from collections.abc import Sequence
from numbers import Integral
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils._param_validation import validate_parameter_constraints

from fastlt.backends import select_backend
from fastlt.backends.interface import Matrix
from fastlt.backends.network import Examples, Network, Rule, flatten
from fastlt.backends.placement import gpu_arrays, is_on_gpu, to_host
from fastlt.estimators.conventions import checked_weights
from fastlt.estimators.network_base import (
    NON_NEGATIVE,
    POSITIVE,
    STOCHASTIC_SOLVERS,
    NetworkEstimator,
    activation_parameter,
    in_precision,
    layer_sizes,
    make_optimiser,
)
from fastlt.formulas.layers import OUTPUTS
from fastlt.formulas.optimisers import MOMENTS, Optimiser, corrected_rate, update
from fastlt.inputs import as_matrix

__all__ = ["Gradients", "OptimiserState", "count_parameters", "forward", "loss_and_gradients", "optimiser_step"]

_CONSTRAINTS = NetworkEstimator._parameter_constraints | {"alpha": NON_NEGATIVE, "learning_rate": POSITIVE}


class Gradients(NamedTuple):
    loss: float
    coefs: list[np.ndarray]
    intercepts: list[np.ndarray]


class OptimiserState(NamedTuple):
    name: str
    steps: int
    moments: list[list[np.ndarray]]  # for each parameter array


def count_parameters(sizes: Sequence[int]) -> int:
    """The weights and biases of layers of these sizes, inputs and outputs included: (6, 4, 3, 1) has 47."""
    if len(sizes) < 2 or not all(isinstance(size, Integral) and int(size) > 0 for size in sizes):
        raise ValueError(f"sizes must be two or more positive integers, not {sizes!r}")
    return Network(tuple(map(int, sizes)), "identity", 0.0, "").n_parameters


def forward(
    coefs: Sequence[Any],
    intercepts: Sequence[Any],
    X: Any,
    *,
    activation: str = "relu",
    output: str = "identity",
    leaky_slope: float = 0.01,
    swish_beta: float = 1.0,
    device: str | None = None,
    n_jobs: int | None = None,
) -> np.ndarray:
    """The scores for X (dense or CSR), of shape (n, outputs), through "identity", "logistic", "softmax" or "exp"."""
    _check_choice("output", output, OUTPUTS.values())
    network, coefs, intercepts, rows = _checked(coefs, intercepts, X, activation, leaky_slope, swish_beta, "")
    result = select_backend(device, n_jobs, rows).networks().predict(network, coefs, intercepts, rows, output)
    return gpu_arrays().from_host(result, X) if is_on_gpu(X) else result


def loss_and_gradients(
    coefs: Sequence[Any],
    intercepts: Sequence[Any],
    X: Any,
    y: Any,
    *,
    loss: str,
    activation: str = "relu",
    alpha: float = 0.0,
    sample_weight: Any = None,
    leaky_slope: float = 0.01,
    swish_beta: float = 1.0,
    device: str | None = None,
    n_jobs: int | None = None,
) -> Gradients:
    """(sum of w[i] * loss of row i + alpha / 2 * sum of squared coefs) / sum of w, and its gradients.

    For "log_loss", y holds each row's class, from 0 to outputs - 1. For "binary_log_loss", "squared_error" (which is
    halved) and "poisson" it has shape (n, outputs), or (n,) for one output, and a row's loss is summed over outputs.
    """
    _check_choice("loss", loss, OUTPUTS)
    validate_parameter_constraints(_CONSTRAINTS, {"alpha": alpha}, "fastlt.nn")
    network, coefs, intercepts, X = _checked(coefs, intercepts, X, activation, leaky_slope, swish_beta, loss)
    weights = None if sample_weight is None else checked_weights(sample_weight, X.shape[0])
    examples = Examples(X, _checked_targets(y, network, X.shape[0]), weights)
    backend = select_backend(device, n_jobs, X).networks()
    with backend.start_training(network, examples, Rule(Optimiser("sgd"), float(alpha))) as training:
        training.write("weights", flatten(coefs, intercepts, X.dtype))
        terms, gradient = training.loss_and_gradient()
    return Gradients(sum(terms), *network.split(gradient))


def optimiser_step(
    parameters: Sequence[Any],
    gradients: Sequence[Any],
    state: OptimiserState | None = None,
    *,
    solver: str = "adam",
    learning_rate: float = 0.001,
    momentum: float = 0.9,
    nesterovs_momentum: bool = True,
    beta_1: float = 0.9,
    beta_2: float = 0.999,
    rho: float = 0.9,
    epsilon: float = 1e-8,
) -> tuple[list[np.ndarray], OptimiserState]:
    """The arrays after one step of "sgd", "adam", "adagrad" or "rmsprop", and the state for the next step.

    The options mean what they do for the estimators. `state` is None at the first step.
    """
    settings = dict(locals())
    _check_choice("solver", solver, STOCHASTIC_SOLVERS)
    validate_parameter_constraints(_CONSTRAINTS, settings, "fastlt.nn")
    optimiser = make_optimiser(solver, SimpleNamespace(**settings))
    parameters, gradients = ([np.asarray(array) for array in arrays] for arrays in (parameters, gradients))
    shapes = [array.shape for array in parameters]
    if [array.shape for array in gradients] != shapes:
        raise ValueError(f"gradients must have the parameters' shapes, {shapes}")
    if state is None:
        state = OptimiserState(optimiser.name, 0, [[np.zeros_like(p)] * MOMENTS[optimiser.name] for p in parameters])
    wanted = [[shape] * MOMENTS[optimiser.name] for shape in shapes]
    if state.name != optimiser.name or [[moment.shape for moment in moments] for moments in state.moments] != wanted:
        raise ValueError("state comes from another optimiser, or from parameters of other shapes")
    rate = float(corrected_rate(optimiser, learning_rate, np.array(state.steps + 1.0)))
    results = [update(optimiser, *arrays, rate) for arrays in zip(parameters, gradients, state.moments, strict=True)]
    return [new for new, _ in results], OptimiserState(state.name, state.steps + 1, [kept for _, kept in results])


def _check_choice(name: str, value: Any, choices: Any) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def _checked(
    coefs: Any, intercepts: Any, X: Any, activation: str, leaky_slope: float, swish_beta: float, loss: str
) -> tuple[Network, list[np.ndarray], list[np.ndarray], Matrix]:
    options = {"activation": activation, "leaky_slope": leaky_slope, "swish_beta": swish_beta}
    validate_parameter_constraints(_CONSTRAINTS, options, "fastlt.nn")
    X, coefs, intercepts = as_matrix(X), [np.asarray(part) for part in coefs], [np.asarray(part) for part in intercepts]
    sizes = layer_sizes(coefs, intercepts)
    if X.shape[1] != sizes[0]:
        raise ValueError(f"X has {X.shape[1]} features, but coefs[0] has {sizes[0]} rows")
    if any(part.dtype != np.float32 for part in (*coefs, *intercepts)):
        X = in_precision(X, np.float64)
    return (
        Network(sizes, activation, activation_parameter(activation, leaky_slope, swish_beta), loss),
        coefs,
        intercepts,
        X,
    )


def _checked_targets(y: Any, network: Network, n: int) -> np.ndarray:
    y, outputs = np.asarray(to_host(y), np.float64), network.sizes[-1]
    y = y[:, None] if y.ndim == 1 else y
    shape = (n, 1 if network.loss == "log_loss" else outputs)
    if y.shape != shape:
        raise ValueError(f"y must have shape {shape} for {network.loss}, not {y.shape}")
    low = -np.inf if network.loss == "squared_error" else 0
    high = {"log_loss": outputs - 1, "binary_log_loss": 1}.get(network.loss, np.inf)
    if not (np.isfinite(y) & (y >= low) & (y <= high)).all() or (network.loss == "log_loss" and (y % 1).any()):
        kind = "integers" if network.loss == "log_loss" else "finite numbers"
        raise ValueError(f"y must hold {kind} from {low} to {high} for {network.loss}")
    return y
