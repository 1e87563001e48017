"""Predictions for held-out rows under many values of alpha, without a fit for each."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy.linalg import blas, eigh

from fastlt.limits import require_memory
from fastlt.solvers.conjugate_gradients import conjugate_gradients
from fastlt.solvers.ridge.direct import factorise, inverse_diagonal, substitute, weighted_columns
from fastlt.solvers.ridge.gram import (
    Blocks,
    Gram,
    Landmarks,
    Report,
    add_outer,
    runs,
    shifted_cholesky,
    solve_lower,
    stretch,
)

_SYSTEMS_AT_ONCE = 32
_ALPHAS_WORTH_EIGENVECTORS = 12
_LARGEST_EIGENPROBLEM = 3000  # rows: LAPACK is deaf to Ctrl-C for a few seconds


def leave_one_out(blocks: Blocks, roots: np.ndarray, alphas: np.ndarray, Y: np.ndarray, report: Report) -> np.ndarray:
    """Shape (alphas, rows, targets). With A = S K S + alpha I, row i's residual is (A^-1 S y)_i / (s_i (A^-1)_ii)."""
    n, B, spectrum = len(roots), roots[:, None] * Y, None
    by_spectrum = len(alphas) >= _ALPHAS_WORTH_EIGENVECTORS and n <= _LARGEST_EIGENPROBLEM
    predictions = np.empty((len(alphas), *Y.shape))
    for turn, alpha in enumerate(alphas):
        part = stretch(report, turn / len(alphas), (turn + 1) / len(alphas))
        if not by_spectrum and (panels := factorise(blocks, roots, alpha, stretch(part, 0, 0.5))):
            Z, diagonal = substitute(panels, B), inverse_diagonal(panels, stretch(part, 0.5, 1))
            del panels
        else:
            if spectrum is None:
                require_memory(
                    24.0 * n * n, "Leaving one out of a system that is not positive definite", "Raise alpha."
                )
                spectrum = eigh(weighted_columns(blocks, roots, 0.0, 0, n).T, overwrite_a=True, driver="evd")
            values, vectors = spectrum
            by_spectrum, inverses = True, 1 / (values + alpha)
            Z = vectors @ (inverses[:, None] * (vectors.T @ B))
            diagonal = np.einsum("ij,ij,j->i", vectors, vectors, inverses)
        predictions[turn] = Y - Z / (roots * diagonal)[:, None]
    return predictions


def _times(left: np.ndarray, right: np.ndarray, transposed: bool = False) -> np.ndarray:
    """Through SciPy's BLAS like the factorisations, since the idle threads of NumPy's would spin against it."""
    return blas.dgemm(1.0, left, right, trans_a=transposed)


class Folds:
    """Conjugate gradients on many folds and alphas at once, so that each kernel value serves all of them.

    A fold is a set of weights, zero on the rows that it holds out. One set of Nyström features preconditions all.
    """

    def __init__(self, gram: Gram, weights: np.ndarray, alphas: np.ndarray, budget: float) -> None:
        n, self.gram, self.weights, self.alphas = len(weights), gram, weights, alphas
        self.at_once = max(1, _SYSTEMS_AT_ONCE // len(alphas))
        affordable = min(budget / (16 * n), np.sqrt(budget / (16 * (self.at_once * len(alphas) + 4))))
        count = int(max(1, min(n / 2, 3.5 * n ** (2 / 3), affordable)))
        candidates = np.sort(np.random.default_rng(0).permutation(np.flatnonzero(weights))[:count])
        landmarks = Landmarks(gram, candidates, negligible=alphas.min() / weights.sum())
        self.features = np.empty((landmarks.count, n), order="F")
        for rows in runs(np.arange(n), landmarks.count):
            self.features[:, rows[0] : rows[-1] + 1] = landmarks.features(rows)
        self._whole = self._add_rows(np.zeros_like(landmarks.factor), weights, 1.0)

    def _add_rows(self, total: np.ndarray, weights: np.ndarray, sign: float) -> np.ndarray:
        for rows in runs(np.flatnonzero(weights > 0), len(total)) if (weights > 0).any() else ():
            total = add_outer(total, self.features[:, rows] * np.sqrt(weights[rows]), sign)
        return total

    def _factors(self, fold: np.ndarray, shifts: np.ndarray) -> Iterator[np.ndarray]:
        inner = self._add_rows(self._whole.copy(order="F"), self.weights - fold, -1.0)
        inner = self._add_rows(inner, fold - self.weights, 1.0)
        return (shifted_cholesky(inner, shift) for shift in shifts)

    def predict(
        self, folds: Sequence[np.ndarray], Y: np.ndarray, tol: float, max_iter: int, report: Report
    ) -> tuple[np.ndarray, np.ndarray]:
        """Predictions of shape (rows, folds, alphas, targets), and whether each fold and alpha has converged."""
        gram, shape = self.gram, (len(Y), len(folds), len(self.alphas), Y.shape[1])
        # Woodbury's formula cancels to rounding noise if the shift is too small beside the rest.
        shifts = np.maximum(self.alphas, 1e-14 * np.trace(self._whole))
        factors = [factor for fold in folds for factor in self._factors(fold, shifts)]
        roots, B = (
            np.broadcast_to(values, shape).reshape(len(Y), -1)
            for values in (np.sqrt(np.transpose(folds))[:, :, None, None], Y[:, None, None])
        )
        B, alphas = B * roots, np.broadcast_to(self.alphas[:, None], shape[1:]).ravel()

        def product(V: np.ndarray, precision: Any) -> np.ndarray:
            out, live = alphas * V, V.any(axis=0)
            if live.any():
                out[:, live] += roots[:, live] * gram.product(gram.X, gram.X, (roots * V)[:, live], precision)
            return out

        def precondition(R: np.ndarray) -> np.ndarray:
            """Zero for a column that has converged, which stops it. The scale of a column does not matter."""
            out, live = np.zeros_like(R), np.flatnonzero(np.einsum("ij,ij->j", R, R) > (tol / 2) ** 2)
            U, systems = _times(self.features, (roots * R)[:, live]), live // Y.shape[1]
            for system in np.unique(systems):
                own, factor = systems == system, factors[system]
                U[:, own] = solve_lower(factor, solve_lower(factor, U[:, own]), transposed=True)
            out[:, live] = R[:, live] - roots[:, live] * _times(self.features, U, transposed=True)
            return out

        Z = conjugate_gradients(product, precondition, B, tol, max_iter, report, gram.suits_float32).values
        predictions = gram.product(gram.X, gram.X, roots * Z)
        converged = np.hypot.reduce(B - roots * predictions - alphas * Z) <= 1.01 * tol * np.hypot.reduce(B)
        return predictions.reshape(shape), converged.reshape(shape[1:]).all(axis=-1)
