"""What all network estimators share: their shape, their first weights, and their optimiser."""

import math
import warnings
from collections.abc import Sequence
from itertools import pairwise
from numbers import Integral, Real
from typing import Any, ClassVar

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.validation import check_is_fitted

from fastlt.backends import select_backend
from fastlt.backends.interface import Matrix
from fastlt.backends.network import Network, NetworkBackend, flatten
from fastlt.backends.placement import device_for_prediction, is_mapped
from fastlt.estimators.conventions import BACKEND_CONSTRAINTS, checked_rows
from fastlt.formulas.layers import ACTIVATIONS
from fastlt.formulas.optimisers import Optimiser
from fastlt.inputs import mapped_as
from fastlt.limits import require_memory

POSITIVE = [Interval(Real, 0, math.inf, closed="neither")]
NON_NEGATIVE = [Interval(Real, 0, math.inf, closed="left")]
BELOW_ONE = [Interval(Real, 0, 1, closed="left")]
COUNT = [Interval(Integral, 1, None, closed="left")]
STOCHASTIC_SOLVERS = ("sgd", "adam", "adagrad", "rmsprop")
_LBFGS_COPIES = 40  # of the weights, in float64


def layer_sizes(coefs: Sequence[np.ndarray], intercepts: Sequence[np.ndarray]) -> tuple[int, ...]:
    """The sizes of the network that these arrays make. Compiled code trusts them, and a user may have set them."""
    shapes = [coef.shape for coef in coefs]
    if shapes and all(len(shape) == 2 and min(shape) > 0 for shape in shapes):
        sizes = (shapes[0][0], *[shape[1] for shape in shapes])
        if shapes == list(pairwise(sizes)) and [bias.shape for bias in intercepts] == [shape[1:] for shape in shapes]:
            return sizes
    raise ValueError(
        f"weights of shapes {shapes} and biases of shapes {[bias.shape for bias in intercepts]} do not make a network: "
        "each layer needs (fan_in, fan_out) and (fan_out,), and its fan_out is the next layer's fan_in"
    )


def activation_parameter(activation: str, leaky_slope: float, swish_beta: float) -> float:
    return float(swish_beta if activation == "swish" else leaky_slope)


def make_optimiser(solver: str, settings: Any) -> Optimiser:
    """`settings` has the estimators' attributes momentum, nesterovs_momentum, beta_1, beta_2, rho and epsilon."""
    name = solver
    if solver not in ("adam", "adagrad", "rmsprop"):
        name = "sgd" if not settings.momentum else "nesterov" if settings.nesterovs_momentum else "momentum"
    square_decay = settings.rho if solver == "rmsprop" else settings.beta_2
    numbers = (settings.momentum, 1 - settings.beta_1, 1 - square_decay, settings.epsilon)
    return Optimiser(name, *map(float, numbers))


def in_precision(X: Matrix, dtype: Any) -> Matrix:
    if X.dtype == dtype:
        return X
    return mapped_as(X, dtype) if is_mapped(X) and isinstance(X, np.ndarray) else X.astype(dtype)


class NetworkEstimator(BaseEstimator):
    _weight_copies = 6  # held at once by a fit: in the back end and as attributes, each with its optimiser's moments
    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        "hidden_layer_sizes": ["array-like", *COUNT],
        "activation": [StrOptions(set(ACTIVATIONS))],
        "leaky_slope": [Interval(Real, -math.inf, math.inf, closed="neither")],
        "swish_beta": [Interval(Real, -math.inf, math.inf, closed="neither")],
        "batch_size": [StrOptions({"auto"}), *COUNT],
        "learning_rate_init": POSITIVE,
        "max_iter": COUNT,
        "momentum": [Interval(Real, 0, 1, closed="both")],
        "nesterovs_momentum": ["boolean"],
        "beta_1": BELOW_ONE,
        "beta_2": BELOW_ONE,
        "rho": BELOW_ONE,
        "epsilon": POSITIVE,
        "dropout": BELOW_ONE,
        "random_state": ["random_state"],
        "verbose": ["verbose"],
        **BACKEND_CONSTRAINTS,
    }

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coefs_")

    def _require_fit(self) -> None:
        if not self.__sklearn_is_fitted__():  # scikit-learn's check alone would take longer than predicting one row
            check_is_fitted(self)

    def _backend(self, X: Matrix, *, predicting: bool = False) -> NetworkBackend:
        device = device_for_prediction(self.device) if predicting else self.device
        return select_backend(device, self.n_jobs, X).networks()

    def _network(self, sizes: tuple[int, ...], loss: str) -> Network:
        parameter = activation_parameter(self.activation, self.leaky_slope, self.swish_beta)
        return Network(sizes, self.activation, parameter, loss)

    def _wanted_sizes(self, features: int, outputs: int) -> tuple[int, ...]:
        hidden = self.hidden_layer_sizes
        hidden = list(hidden) if hasattr(hidden, "__iter__") else [hidden]
        if not all(isinstance(size, Integral) and int(size) > 0 for size in hidden):
            raise ValueError(f"hidden_layer_sizes must be > 0, got {hidden}. Each is a whole number of units.")
        return (features, *map(int, hidden), outputs)

    def _initial_weights(self, network: Network, random: np.random.RandomState, dtype: Any) -> np.ndarray:
        """Glorot's uniform law, drawn as scikit-learn draws it, so that a seed gives the same start."""
        copy_bytes = 8 * _LBFGS_COPIES if self.solver == "lbfgs" else self._weight_copies * np.dtype(dtype).itemsize
        purpose = f"Training a network of sizes {network.sizes}"
        require_memory(float(network.n_parameters) * copy_bytes, purpose, "Use smaller layers or fewer features.")
        flat = np.empty(network.n_parameters, dtype)
        for coef, intercept in zip(*network.split(flat), strict=True):
            bound = math.sqrt((2.0 if self.activation == "logistic" else 6.0) / sum(coef.shape))
            coef[:] = random.uniform(-bound, bound, coef.shape)
            intercept[:] = random.uniform(-bound, bound, intercept.shape)
        return flat

    def _fitted_weights(self, network: Network) -> np.ndarray:
        """`coefs_` and `intercepts_` as a flat vector, to go on training from."""
        if (sizes := layer_sizes(self.coefs_, self.intercepts_)) != network.sizes:
            raise ValueError(f"cannot go on training a network of sizes {sizes} as one of sizes {network.sizes}")
        return flatten(self.coefs_, self.intercepts_, self.coefs_[0].dtype)

    def _batch_rows(self, n_rows: int) -> int:
        if self.batch_size != "auto" and self.batch_size > n_rows:
            warnings.warn(f"batch_size is clipped to the {n_rows} training rows", stacklevel=2)
        return min(200 if self.batch_size == "auto" else int(self.batch_size), n_rows)

    def _rows_and_sizes(self, X: Any) -> tuple[Matrix, tuple[int, ...]]:
        """Rows to predict, in the wider of their own precision and the model's; and the fitted network's sizes."""
        X, sizes = checked_rows(self, X, reset=False), layer_sizes(self.coefs_, self.intercepts_)
        if X.shape[1] != sizes[0]:
            raise ValueError(f"X has {X.shape[1]} features, but coefs_[0] has {sizes[0]} rows")
        return (X if self.coefs_[0].dtype == np.float32 else in_precision(X, np.float64)), sizes
