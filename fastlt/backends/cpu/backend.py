"""The CPU's implementation of `Backend`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from fastlt.backends.cpu import products
from fastlt.backends.cpu.dual_state import CpuDualState
from fastlt.backends.cpu.network import CpuNetworks
from fastlt.backends.cpu.team import Team, thread_count
from fastlt.backends.dual import DualProblems, DualState
from fastlt.backends.interface import Expansion, Groups, Matrix
from fastlt.backends.network import NetworkBackend
from fastlt.formulas.kernels import Kernel


class CpuBackend:
    name = "cpu"

    def __init__(self, n_jobs: int | None) -> None:
        if n_jobs is not None:
            thread_count(n_jobs)  # refuses a bad value before any work
        self.n_jobs = n_jobs

    def gram(self, kernel: Kernel, X: Matrix, Z: Matrix | None, precision: Any) -> np.ndarray:
        with Team(self.n_jobs) as team:
            return products.gram(kernel, X, Z, precision, team)

    def expansion(
        self, kernel: Kernel, Z: Matrix, V: np.ndarray, precision: Any, groups: Groups | None = None
    ) -> Expansion:
        return products.CpuExpansion(kernel, Z, V, precision, groups, self.n_jobs)

    @contextmanager
    def dual_state(
        self, kernel: Kernel | None, X: Matrix, problems: DualProblems, precision: Any, scratch_bytes: float
    ) -> Iterator[DualState]:
        with Team(self.n_jobs) as team:
            yield CpuDualState(kernel, X, problems, precision, scratch_bytes, team)

    def networks(self) -> NetworkBackend:
        return CpuNetworks(self.n_jobs)
