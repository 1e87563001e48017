"""Updates of one weight from its gradient."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

# How many numbers each optimiser remembers for a weight. They start at zero.
MOMENTS = {"sgd": 0, "momentum": 1, "nesterov": 1, "adagrad": 1, "rmsprop": 1, "adam": 2}


class Optimiser(NamedTuple):
    """Compiled code is specialised on `name`, and passes the other fields as traced values.

    Running means are given by the share of a new term, 1 - beta, because float32 rounds a beta near 1 badly.
    """

    name: str
    momentum: Any = 0.9
    gradient_share: Any = 0.1
    square_share: Any = 0.001
    epsilon: Any = 1e-8


def update(
    optimiser: Optimiser, weight: Any, gradient: Any, moments: Sequence[Any], rate: Any
) -> tuple[Any, list[Any]]:
    """The new weight and moments. `rate` comes from `corrected_rate`."""
    name = optimiser.name
    if name == "sgd":
        return weight - gradient * rate, []
    if name in ("momentum", "nesterov"):
        descent = gradient * rate
        velocity = moments[0] * optimiser.momentum - descent
        return weight + (velocity if name == "momentum" else velocity * optimiser.momentum - descent), [velocity]
    if name == "adagrad":
        square = moments[-1] + gradient * gradient
    else:
        square = running_mean(moments[-1], gradient * gradient, optimiser.square_share)
    direction = running_mean(moments[0], gradient, optimiser.gradient_share) if name == "adam" else gradient
    weight = weight - direction * rate / (np.sqrt(square) + optimiser.epsilon)
    return weight, [direction, square] if name == "adam" else [square]


def running_mean(mean: Any, term: Any, share: Any) -> Any:
    return mean + (term - mean) * share


def corrected_rate(optimiser: Optimiser, rate: float, steps: np.ndarray) -> np.ndarray:
    """The rate at each of `steps`, counted from 1: Adam's makes up for moments that start at zero. Not for tracing."""
    if optimiser.name != "adam":
        return np.full(steps.shape, float(rate))
    gradient_mass = 1 - (1.0 - optimiser.gradient_share) ** steps
    square_mass = 1 - (1.0 - optimiser.square_share) ** steps
    return rate * np.sqrt(square_mass) / gradient_mass
