"""Dense networks on the CPU."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from fastlt.backends.cpu.compiling import as_input
from fastlt.backends.cpu.network.prediction import predict
from fastlt.backends.cpu.network.sampling import draw_classes
from fastlt.backends.cpu.network.training import CpuTraining
from fastlt.backends.network import Distribution, Examples, Network, Rule, Training


class CpuNetworks(NamedTuple):
    """See `fastlt.backends.network.NetworkBackend`."""

    n_jobs: int | None = None

    def hold(self, X: Any) -> Any:
        return X if sparse.issparse(X) else as_input(X)

    def start_training(self, network: Network, examples: Examples, rule: Rule) -> Training:
        return CpuTraining(network, examples, rule, self.n_jobs)

    def predict(
        self, network: Network, coefs: Sequence[np.ndarray], intercepts: Sequence[np.ndarray], X: Any, output: str
    ) -> np.ndarray:
        return predict(network, coefs, intercepts, X, output, self.n_jobs)

    def draw_classes(self, network: Network, distribution: Distribution, X: Any, keys: np.ndarray) -> np.ndarray:
        return draw_classes(network, distribution, X, keys, self.n_jobs)
