"""Ridge regression within the span of m centres, in O(m^2 + n) memory.

In the centres' orthonormal basis the system is (F W F^T + alpha I) u = F W y. The same matrix on a sample of the rows
preconditions it, so that the others cost a few products with K(X, centres) and not m^2 operations each.
"""

from typing import Any

import numpy as np

from fastlt.solvers.checkpoints import NO_CHECKPOINT, Checkpoint
from fastlt.solvers.conjugate_gradients import Solution, conjugate_gradients
from fastlt.solvers.ridge.gram import Gram, Landmarks, Report, add_outer, runs, shifted_cholesky, solve_lower

_SAMPLE_PER_CENTRE = 6
_SMALLEST_SAMPLE = 20_000
_PROBES = 256


def nystrom_bytes(centres: int) -> float:
    return 24.0 * centres**2


def _sample(landmarks: Landmarks, weights: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Rows, and weights with which they stand for all. Unusual rows, which no others can stand for, are favoured."""
    rows, size = np.flatnonzero(weights), max(_SMALLEST_SAMPLE, _SAMPLE_PER_CENTRE * landmarks.count)
    if len(rows) <= 2 * size:
        return rows, weights[rows]
    # A row's leverage under the leading features of an even sample, a cheap stand-in for the true one.
    probes = Landmarks(landmarks.gram, landmarks.rows[:_PROBES])
    spread = np.zeros((probes.count,) * 2, order="F")
    for run in runs(rows[:: len(rows) // _SMALLEST_SAMPLE], probes.count):
        spread = add_outer(spread, probes.features(run) * np.sqrt(weights[run]))
    spread = shifted_cholesky(spread, 1e-10 * spread.diagonal().max())
    factor = probes.factor

    def squared_norms(values: np.ndarray) -> np.ndarray:
        whitened = solve_lower(spread, solve_lower(factor, values.T))
        return np.einsum("ij,ij->j", whitened, whitened)

    leverage = weights[rows] * probes.gram.summarise(rows, probes.Z, squared_norms)
    chances = np.minimum(1, size * (0.9 * leverage / (leverage.sum() or 1) + 0.1 / len(rows)))
    taken = rng.random(len(rows)) < chances
    return rows[taken], weights[rows[taken]] / chances[taken]


class Nystrom:
    """The systems of one set of centres, for any targets and alpha."""

    def __init__(self, gram: Gram, centres: np.ndarray, weights: np.ndarray, report: Report) -> None:
        self.landmarks, self.weights = Landmarks(gram, centres), weights[:, None]
        rows, sample_weights = _sample(self.landmarks, weights, np.random.default_rng(0))
        self._sampled = np.zeros((self.landmarks.count,) * 2, order="F")
        for run in runs(np.arange(len(rows)), self.landmarks.count, max(1 << 20, self._sampled.size // 3)):
            features = self.landmarks.features(rows[run])
            features *= np.sqrt(sample_weights[run])
            self._sampled = add_outer(self._sampled, features)
            report(run[-1] / len(rows))

    def solve(
        self,
        alpha: float,
        Y: np.ndarray,
        tol: float,
        max_iter: int,
        report: Report,
        checkpoint: Checkpoint = NO_CHECKPOINT,
    ) -> Solution:
        """Coefficients on `landmarks.Z`. The residual is preconditioned, so it is about the error in fitted values."""
        landmarks = self.landmarks
        factor = shifted_cholesky(self._sampled, max(alpha, 1e-15 * self._sampled.diagonal().max()))

        def product(V: np.ndarray, precision: Any) -> np.ndarray:
            U = solve_lower(factor, V, transposed=True)
            return solve_lower(
                factor, landmarks.project(self.weights * landmarks.evaluate(U, precision), precision) + alpha * U
            )

        B = solve_lower(factor, landmarks.project(self.weights * Y))
        found = conjugate_gradients(
            product, np.copy, B, tol, max_iter, report, landmarks.gram.suits_float32, checkpoint
        )
        return found._replace(values=landmarks.coefficients(solve_lower(factor, found.values, transposed=True)))
