"""Conjugate gradients on many folds and alphas at once, which share one costly step for each kernel.

A fold is a vector of weights, zero on the rows that it holds out. For a smooth kernel, or many rows, the shared step is
a set of Nyström features that precondition every system. Otherwise it is the inverse for all rows at a middle alpha.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import blas

from fastlt.solvers.conjugate_gradients import conjugate_gradients
from fastlt.solvers.ridge.direct import factorise, inverse
from fastlt.solvers.ridge.gram import (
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
_DECADES_AN_INVERSE = 4.01  # of alpha, which leaves a condition number of 100
_INVERSE_BYTES = 20  # for each entry, at the peak
_SMOOTH = 5e4  # the trace that the landmarks leave out, over alpha


class _Systems(NamedTuple):
    """A column for each fold, alpha and target, in that order."""

    roots: np.ndarray
    B: np.ndarray
    alphas: np.ndarray
    folds: np.ndarray  # the fold of each column


def _times(left: np.ndarray, right: np.ndarray, transposed: bool = False) -> np.ndarray:
    """left @ right, by SciPy's BLAS like the factorisations: the idle threads of NumPy's would spin against it."""
    multiply = blas.sgemm if left.dtype == np.float32 else blas.dgemm
    return multiply(1.0, right.T, left, trans_b=not transposed).T  # BLAS packs its second operand faster


def _solve(factor: np.ndarray, U: np.ndarray) -> np.ndarray:
    return solve_lower(factor, solve_lower(factor, U), transposed=True)


def _unfinished(R: np.ndarray, tol: float) -> np.ndarray:
    """The residuals, with zeros for those that have converged, which stops their columns."""
    return R * (np.einsum("ij,ij->j", R, R) > (tol / 2) ** 2)


class _ByFeatures:
    def __init__(self, landmarks: Landmarks, weights: np.ndarray) -> None:
        self.gram, self.weights = landmarks.gram, weights
        self.features = np.empty((landmarks.count, len(weights)), order="F")
        for rows in runs(np.arange(len(weights)), landmarks.count):
            self.features[:, rows[0] : rows[-1] + 1] = landmarks.features(rows)
        self._whole = self._add_rows(np.zeros_like(landmarks.factor), weights, 1.0)

    def _add_rows(self, total: np.ndarray, weights: np.ndarray, sign: float) -> np.ndarray:
        for rows in runs(np.flatnonzero(weights > 0), len(total)) if (weights > 0).any() else ():
            total = add_outer(total, self.features[:, rows] * np.sqrt(weights[rows]), sign)
        return total

    def solve(self, folds: np.ndarray, systems: _Systems, tol: float, max_iter: int, report: Report) -> np.ndarray:
        (roots, B, alphas, _), gram, factors = systems, self.gram, []
        distinct, ranks = np.unique(alphas, return_inverse=True)
        for fold in folds:
            inner = self._add_rows(self._whole.copy(order="F"), self.weights - fold, -1.0)
            inner = self._add_rows(inner, fold - self.weights, 1.0)
            # Woodbury's formula cancels to rounding noise if the shift is too small beside the rest.
            factors += [shifted_cholesky(inner, max(alpha, 1e-14 * np.trace(inner))) for alpha in distinct]

        def product(V: np.ndarray, precision: Any) -> np.ndarray:
            out, live = alphas * V, V.any(axis=0)
            if live.any():
                out[:, live] += roots[:, live] * gram.product(gram.X, gram.X, (roots * V)[:, live], precision)
            return out

        def precondition(R: np.ndarray) -> np.ndarray:
            out = _unfinished(R, tol)
            live = out.any(axis=0)
            U, owners = _times(self.features, (roots * R)[:, live]), (systems.folds * len(distinct) + ranks)[live]
            for owner in np.unique(owners):
                U[:, owners == owner] = _solve(factors[owner], U[:, owners == owner])
            out[:, live] -= roots[:, live] * _times(self.features, U, transposed=True)
            return out

        return conjugate_gradients(product, precondition, B, tol, max_iter, report, gram.suits_float32).values


class _ByInverse:
    """With M the inverse of a fold's system at `alpha`, that at any other is M (I + (other - alpha) M)^-1.

    M comes from the inverse G for all rows, as G - G[:, h] G[h, h]^-1 G[h, :], where h are the rows held out.
    """

    def __init__(self, inverse: np.ndarray, alpha: float) -> None:
        self.alpha = alpha
        self._inverses = {np.float64: inverse, np.float32: inverse.astype(np.float32)}

    def solve(self, folds: np.ndarray, systems: _Systems, tol: float, max_iter: int, report: Report) -> np.ndarray:
        held = [np.flatnonzero(fold == 0) for fold in folds]
        factors = [shifted_cholesky(self._inverses[np.float64].T[np.ix_(rows, rows)].T, 0.0) for rows in held]

        def apply(V: np.ndarray, precision: Any) -> np.ndarray:
            G, out, live = self._inverses[precision], np.zeros_like(V), V.any(axis=0)
            whole, owners = _times(G, V[:, live], transposed=True), systems.folds[live]
            U = np.zeros_like(whole)
            for owner in np.unique(owners):
                block = np.ix_(held[owner], owners == owner)
                U[block] = _solve(factors[owner], whole[block])
            out[:, live] = whole - _times(G, U, transposed=True)
            return out * (systems.roots > 0)

        def product(V: np.ndarray, precision: Any) -> np.ndarray:
            return V + (systems.alphas - self.alpha) * apply(V, precision)

        found = conjugate_gradients(product, lambda R: _unfinished(R, tol), systems.B, tol, max_iter, report, True)
        return apply(found.values, np.float64)


def _methods(
    gram: Gram, weights: np.ndarray, alphas: np.ndarray, subsets: bool, budget: float, report: Report
) -> Iterator[tuple[np.ndarray, _ByFeatures | _ByInverse]]:
    """Methods, and the places of the alphas that each is to solve."""
    n = len(weights)
    affordable = min(budget / (16 * n), np.sqrt(budget / (16 * (max(_SYSTEMS_AT_ONCE, len(alphas)) + 4))))
    count = int(max(1, min(n / 2, 3.5 * n ** (2 / 3), affordable)))
    shuffled = np.random.default_rng(0).permutation(np.flatnonzero(weights))
    landmarks = Landmarks(gram, np.sort(shuffled[:count]), negligible=alphas.min() / weights.sum())
    probes = shuffled[-64:]
    left_out = gram.block(probes).diagonal() - (landmarks.features(probes) ** 2).sum(axis=0)
    if not subsets or _INVERSE_BYTES * n * n > budget or np.median(left_out) * weights.sum() < _SMOOTH * alphas.min():
        yield np.arange(len(alphas)), _ByFeatures(landmarks, weights)
        return
    groups = np.log10(alphas / alphas.min()) // _DECADES_AN_INVERSE
    for group in np.unique(groups):
        chosen = np.flatnonzero(groups == group)
        middle = np.sqrt(alphas[chosen].min() * alphas[chosen].max())
        if panels := factorise(gram.block, np.sqrt(weights), middle, stretch(report, 0, 0.5)):
            yield chosen, _ByInverse(inverse(panels, stretch(report, 0.5, 1)), middle)


def predict_held_out(
    gram: Gram, Y: np.ndarray, weights: np.ndarray, alphas: np.ndarray, splits: Sequence[tuple[np.ndarray, np.ndarray]],
    tol: float, max_iter: int, budget: float, report: Report,
) -> list[np.ndarray]:  # fmt: skip
    """For each split, its test rows' predictions, of shape (alphas, rows, targets). NaN where `tol` was not reached."""
    n, targets = Y.shape
    found = [np.full((len(alphas), len(test), targets), np.nan) for _, test in splits]
    # The inverse serves folds that leave out a few rows, and repeat none.
    subsets = all(n / 2 - 1 <= len(np.unique(train)) == len(train) < n for train, _ in splits)
    for chosen, method in _methods(gram, weights, alphas, subsets, budget, stretch(report, 0, 0.4)):
        at_once = max(1, _SYSTEMS_AT_ONCE // len(alphas))
        for first in range(0, len(splits), at_once):
            batch = splits[first : first + at_once]
            folds = np.array([weights * np.bincount(train, minlength=n) for train, _ in batch])
            fold, alpha, target = np.indices((len(batch), len(chosen), targets)).reshape(3, -1)
            roots = np.sqrt(folds.T[:, fold])
            systems = _Systems(roots, roots * Y[:, target], alphas[chosen][alpha], fold)
            part = stretch(stretch(report, 0.4, 1), first / len(splits), (first + len(batch)) / len(splits))
            Z = method.solve(folds, systems, tol / 2, max_iter, part)
            predictions = gram.product(gram.X, gram.X, roots * Z)
            residuals = np.hypot.reduce(systems.B - roots * predictions - systems.alphas * Z)
            predictions[:, ~(residuals <= tol * np.hypot.reduce(systems.B))] = np.nan
            for f, (_, test) in enumerate(batch):
                found[first + f][chosen] = (
                    predictions[test][:, fold == f].reshape(len(test), -1, targets).swapaxes(0, 1)
                )
        del method  # before the next takes its memory
    return found
