"""The GPU's implementation of `Backend` and `NetworkBackend`."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from scipy import sparse

from fastlt.backends.cuda import arrays, driver, foreign, matrices, prediction, products
from fastlt.backends.cuda.dual_state import CudaDualState
from fastlt.backends.cuda.training import CudaTraining
from fastlt.backends.dual import DualProblems, DualState
from fastlt.backends.interface import Groups, Matrix
from fastlt.backends.network import Distribution, Examples, Network, NetworkBackend, Rule, Training
from fastlt.formulas.kernels import Kernel


class CudaBackend:
    """On the GPU that holds `inputs`, or without any on the first."""

    name = "cuda"

    def __init__(self, *inputs: Any) -> None:
        holders = {foreign.view(X).device for X in inputs} or {driver.get_device(0)}
        if len(holders) > 1:
            raise ValueError(f"The arrays are on different GPUs: {sorted(device.ordinal for device in holders)}")
        (self.device,) = holders

    def gram(self, kernel: Kernel, X: Matrix, Z: Matrix | None, precision: Any) -> Any:
        return products.gram(self.device, kernel, X, Z, precision, on_gpu=isinstance(X, arrays.Array))

    def expansion(
        self, kernel: Kernel, Z: Matrix, V: np.ndarray, precision: Any, groups: Groups | None = None
    ) -> products.CudaExpansion:
        return products.CudaExpansion(self.device, kernel, Z, V, precision, groups)

    def multiply(self, X: Matrix, weights: Any, columns: np.ndarray | None = None) -> np.ndarray:
        """X[:, columns] @ weights in float64, on the host."""
        full = np.zeros((weights.shape[1], X.shape[1]))
        full[:, slice(None) if columns is None else columns] = (
            weights.toarray() if sparse.issparse(weights) else weights
        ).T
        return products.gram(self.device, Kernel("linear"), X, full, np.float64, on_gpu=False)

    def dual_state(
        self, kernel: Kernel | None, X: Matrix, problems: DualProblems, precision: Any, scratch_bytes: float
    ) -> AbstractContextManager[DualState]:
        return nullcontext(CudaDualState(self.device, kernel, X, problems, precision, scratch_bytes))

    def networks(self) -> NetworkBackend:
        return self

    def hold(self, X: Any) -> Any:
        if sparse.issparse(X) or matrices.stored_bytes(X) > self.device.free_bytes() // 4:
            return X
        return matrices.dense(self.device, X)

    def start_training(self, network: Network, examples: Examples, rule: Rule) -> Training:
        return CudaTraining(self.device, network, examples, rule)

    def predict(
        self, network: Network, coefs: Sequence[np.ndarray], intercepts: Sequence[np.ndarray], X: Any, output: str
    ) -> np.ndarray:
        return prediction.predict(self.device, network, coefs, intercepts, X, output)

    def draw_classes(self, network: Network, distribution: Distribution, X: Any, keys: np.ndarray) -> np.ndarray:
        return prediction.draw_classes(self.device, network, distribution, X, keys)
