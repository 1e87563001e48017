"""What every back end offers for kernel machines, and the way to its networks."""

from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np

from fastlt.backends.dual import DualProblems, DualState
from fastlt.backends.network import NetworkBackend
from fastlt.formulas.kernels import Kernel

# Finite float32 or float64 rows: a C-ordered array, or CSR with sorted indices and no duplicates. The CUDA back end
# also takes a `DeviceMatrix`, which has a shape and a dtype, and gives rows by slice or by number. So do
# `BlockRows`, in a memory map or on a cluster.
Matrix = Any


class KernelOverflowError(ValueError):
    def __init__(self) -> None:
        super().__init__(
            "kernel values are not finite: the data or the kernel's parameters are too large, or a negative number is "
            "raised to a fractional degree. Scale the data, or lower gamma, coef0 or degree"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()  # so that it can come back from another process


class Groups(NamedTuple):
    """Block-sparse weights: rows bounds[g]:bounds[g + 1] of column c of V belong to output targets[g, c]."""

    bounds: np.ndarray
    targets: np.ndarray


class Expansion(Protocol):
    def __call__(self, X: Matrix) -> np.ndarray:
        """K(X, Z) @ V in float64, of shape (len(X), outputs). A row's result does not depend on the other rows."""


class Backend(Protocol):
    """`precision` is the dtype in which kernel values are computed. Values that are not finite raise."""

    name: str

    def gram(self, kernel: Kernel, X: Matrix, Z: Matrix | None, precision: Any) -> np.ndarray:
        """K(X, Z), of dtype `precision`; K(X, X) if Z is None."""

    def expansion(
        self, kernel: Kernel, Z: Matrix, V: np.ndarray, precision: Any, groups: Groups | None = None
    ) -> Expansion:
        """The function X -> K(X, Z) @ V for a 2-D V, prepared for many calls. It never stores K."""

    def dual_state(
        self, kernel: Kernel | None, X: Matrix, problems: DualProblems, precision: Any, scratch_bytes: float
    ) -> AbstractContextManager[DualState]:
        """The problems at their starting point. Without a kernel, X is the Gram matrix itself."""

    def networks(self) -> NetworkBackend: ...
