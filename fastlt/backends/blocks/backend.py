"""The `Backend` for inputs of which at least one is `BlockRows`. The others are computed in this process."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np

from fastlt.backends.blocks.dual_state import BlockDualState
from fastlt.backends.blocks.rows import BlockRows, Shard, block_height, spans
from fastlt.backends.cpu.backend import CpuBackend
from fastlt.backends.dual import DualProblems, DualState
from fastlt.backends.interface import Expansion, Groups, Matrix
from fastlt.formulas.kernels import Kernel

_GRAM_ROWS = 2048


def _expansion(n_jobs: int | None, *arguments: Any) -> Expansion:
    return CpuBackend(n_jobs).expansion(*arguments)


def _add_columns(shard: Shard, Z: Matrix, total: Any, *, kernel: Kernel, V: np.ndarray, precision: Any) -> np.ndarray:
    """total + K(shard, Z) @ V."""
    return total + shard.map(_expansion(shard.n_jobs, kernel, Z, V, precision))


def _product(kernel: Kernel, Z: BlockRows, V: np.ndarray, precision: Any, X: Matrix) -> np.ndarray:
    if not isinstance(X, BlockRows):
        return Z.total(lambda columns, weights, n_jobs: _expansion(n_jobs, kernel, columns, weights, precision)(X), V)
    totals = [0.0] * len(X.shards)
    for span in spans(len(Z), block_height(Z.row_entries)):
        columns = Z.fetch(np.arange(span.start, span.stop)) if Z.device == X.device else Z[span]
        totals = [
            X.submit(k, _add_columns, shard, columns, totals[k], kernel=kernel, V=V[span], precision=precision)
            for k, shard in enumerate(X.shards)
        ]
    return X.assembled(totals)


def _gram_spans(X: Matrix) -> list[slice]:
    height = min(_GRAM_ROWS, block_height(X.row_entries)) if isinstance(X, BlockRows) else _GRAM_ROWS
    return list(spans(X.shape[0], height))


class BlockBackend:
    def __init__(self, name: str, n_jobs: int | None) -> None:
        # Starting a LocalCluster sets OMP_NUM_THREADS=1 in the client too, whose cores are idle while it solves.
        self.name, self._local = name, CpuBackend(-1 if name == "dask" and n_jobs is None else n_jobs)
        self.networks = self._local.networks

    def gram(self, kernel: Kernel, X: Matrix, Z: Matrix | None, precision: Any) -> np.ndarray:
        if not isinstance(X, BlockRows) and not isinstance(Z, BlockRows):
            return self._local.gram(kernel, X, Z, precision)
        symmetric, Z = Z is None, X if Z is None else Z
        out = np.empty((X.shape[0], Z.shape[0]), precision)
        for j, across in enumerate(_gram_spans(Z)):
            columns = Z[across]
            for down in _gram_spans(X)[j if symmetric else 0 :]:
                left, right = (columns, None) if symmetric and down == across else (X[down], columns)
                out[down, across] = block = self._local.gram(kernel, left, right, precision)
                if symmetric:
                    out[across, down] = block.T
        return out

    def expansion(
        self, kernel: Kernel, Z: Matrix, V: np.ndarray, precision: Any, groups: Groups | None = None
    ) -> Expansion:
        if isinstance(Z, BlockRows):
            assert groups is None, "only support vectors have groups, and those are in memory"
            return partial(_product, kernel, Z, V, precision)

        def prepare(n_jobs: int | None) -> Expansion:
            return _expansion(n_jobs, kernel, Z, V, precision, groups)

        n_jobs = self._local.n_jobs
        return lambda X: X.map(prepare) if isinstance(X, BlockRows) else prepare(n_jobs)(X)

    def dual_state(
        self, kernel: Kernel | None, X: Matrix, problems: DualProblems, precision: Any, scratch_bytes: float
    ) -> AbstractContextManager[DualState]:
        if kernel is None or not isinstance(X, BlockRows):
            return self._local.dual_state(kernel, X, problems, precision, scratch_bytes)
        return nullcontext(BlockDualState(kernel, X, problems, precision, scratch_bytes, self._local))
