"""Kernels, each a function of one number: scale * measure(x, z) + shift."""

import math
from typing import Any, NamedTuple

import numpy as np

# What a kernel measures between two rows.
DOT, SQUARED, ABSOLUTE = "dot", "squared", "absolute"

_LOG2_E = 1 / math.log(2)
# name: the measure, and the scale as a multiple of gamma. Matérn's r = sqrt(2 nu) |x - z| / length is the root of it.
_DEFINITIONS = {
    "linear": (DOT, 1.0),
    "poly": (DOT, 1.0),
    "sigmoid": (DOT, 1.0),
    "rbf": (SQUARED, -_LOG2_E),
    "laplacian": (ABSOLUTE, -_LOG2_E),
    "matern12": (SQUARED, 2.0),
    "matern32": (SQUARED, 6.0),
    "matern52": (SQUARED, 10.0),
}
KERNEL_NAMES = tuple(_DEFINITIONS)


class Kernel(NamedTuple):
    """K(x, z) = profile(name, degree, scale * measure(x, z) + shift)."""

    name: str
    gamma: float = 1.0
    degree: float = 3
    coef0: float = 0.0

    @property
    def measure(self) -> str:
        return _DEFINITIONS[self.name][0]

    @property
    def scale(self) -> float:
        return 1.0 if self.name == "linear" else _DEFINITIONS[self.name][1] * self.gamma

    @property
    def shift(self) -> float:
        return self.coef0 if self.name in ("poly", "sigmoid") else 0.0

    @property
    def form(self) -> tuple[str, float]:
        """The arguments of `profile` that compiled code is specialised on."""
        return self.name, float(self.degree) if self.name == "poly" else 0.0


def measure_term(measure: str, x: Any, z: Any) -> Any:
    """One feature's contribution to a measure."""
    if measure == DOT:
        return x * z
    difference = x - z
    return difference * difference if measure == SQUARED else abs(difference)


def overlap_term(measure: str, x: Any, z: Any) -> Any:
    """A term that is zero where x or z is. A distance is measure(x, 0) + measure(0, z) - 2 * (its sum)."""
    return (abs(x) + abs(z) - abs(x - z)) * 0.5 if measure == ABSOLUTE else x * z


def profile(name: str, degree: float, s: Any) -> Any:
    """The kernel's value at s = scale * measure + shift. Rounding may have left a distance just below zero."""
    if name == "linear":
        return s
    if name == "poly":
        return s**degree
    if name == "sigmoid":
        return np.tanh(s)
    if name in ("rbf", "laplacian"):
        return np.exp2(np.minimum(0, s))
    squared = np.minimum(1e6, np.maximum(0, s))  # the upper limit keeps infinity * 0 out of the product
    r = np.sqrt(squared)
    decay = np.exp(-r)
    if name == "matern12":
        return decay
    return decay * (1 + r if name == "matern32" else 1 + r + squared * (1 / 3))
