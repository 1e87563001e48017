"""The exact solution by conjugate gradients, without the n x n matrix.

The preconditioner is a Nyström approximation, which holds the kernel's long range. If what that leaves out is of short
range, as in few dimensions, the preconditioner holds it too, within neighbourhoods of rows.
"""

from typing import Any

import numpy as np
from scipy.linalg import blas, eigh, lapack

from fastlt.formulas.kernels import Kernel
from fastlt.solvers.checkpoints import NO_CHECKPOINT, Checkpoint
from fastlt.solvers.conjugate_gradients import Solution, conjugate_gradients
from fastlt.solvers.ridge.gram import Gram, Landmarks, Report, add_outer, runs, shifted_cholesky, solve_lower, stretch

_ANCHORS = 24
_PROBES = 24


def _neighbourhoods(gram: Gram, size: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Sets of at most `size` rows, by cutting across the widest direction in the span of a few rows."""
    n, linear = gram.X.shape[0], Gram(gram.backend, Kernel("linear"), gram.X)
    points = Landmarks(linear, np.sort(rng.choice(n, min(n, _ANCHORS), replace=False)))
    places = points.evaluate(np.eye(points.count))
    found, pending = [], [(np.arange(n), -(-n // size))]
    while pending:
        rows, parts = pending.pop()
        if parts == 1:
            found.append(np.sort(rows))
            continue
        sample = places[rows[:: 1 + len(rows) // 2048]]
        sample -= sample.mean(axis=0)
        widest = eigh(np.einsum("ij,ik->jk", sample, sample))[1][:, -1]
        order = rows[np.argsort(np.einsum("ij,j->i", places[rows], widest))]
        cut = len(rows) * (parts // 2) // parts
        pending += [(order[:cut], parts // 2), (order[cut:], parts - parts // 2)]
    return found


def _is_local(landmarks: Landmarks, neighbourhoods: list[np.ndarray], rng: np.random.Generator) -> bool:
    """Whether what the landmarks leave out of the kernel lies mostly within neighbourhoods."""
    gram, homes = landmarks.gram, [neighbourhoods[k] for k in rng.integers(len(neighbourhoods), size=_PROBES)]
    probes = np.array([rng.choice(home) for home in homes])
    left_out = gram.product(gram.X, gram.X[probes], np.eye(_PROBES)) - landmarks.evaluate(landmarks.features(probes))
    left_out[probes, np.arange(_PROBES)] = 0
    left_out **= 2
    within = np.array([left_out[home, probe].sum() for probe, home in enumerate(homes)])
    return bool(np.mean(within > 0.8 * left_out.sum(axis=0)) > 0.5)


class _Preconditioner:
    """The inverse of G^T G + D, where G = F S holds the weighted features, and D is block diagonal or a number."""

    def __init__(self, gram: Gram, roots: np.ndarray, alpha: float, budget: float, report: Report) -> None:
        n, rng, self.roots = len(roots), np.random.default_rng(0), roots[:, None]
        shuffled = rng.permutation(np.flatnonzero(roots))

        def landmarks_among(count: float) -> Landmarks:
            count = int(max(1, min(count, n / 4, np.sqrt(budget / 80))))
            return Landmarks(gram, np.sort(shuffled[:count]), negligible=alpha / (roots**2).sum())

        # Setting up takes some n rank^2 operations, which at this rank is the cost of one product.
        unit = np.sqrt(n * (20 + gram.row_entries))
        linear = gram.kernel.name == "linear"
        self.landmarks = landmarks_among(2 * gram.X.shape[1] + 16 if linear else 1.5 * unit)
        neighbourhoods, size = [], int(min(unit, budget / (16 * n)))
        if not linear and self.landmarks.count > self.landmarks.candidates / 2:
            neighbourhoods = _neighbourhoods(gram, size, rng) if size >= 32 else []
            if not (neighbourhoods and _is_local(self.landmarks, neighbourhoods, rng)):
                neighbourhoods, self.landmarks = [], landmarks_among(4 * unit)
        # Woodbury's formula cancels to rounding noise if D is too small beside the rest.
        self.shift = max(alpha, 1e-14 * self.landmarks.factor[0, 0] ** 2 * (roots**2).sum())
        self.blocks: list[tuple[np.ndarray, np.ndarray]] = []
        inner = self._with_blocks(neighbourhoods, report) if neighbourhoods else self._with_shift(budget, report)
        self.inner = shifted_cholesky(inner, 1.0)

    def _with_blocks(self, neighbourhoods: list[np.ndarray], report: Report) -> np.ndarray:
        """Factorise D, and return G D^-1 G^T."""
        inner = np.zeros_like(self.landmarks.factor)
        for rows in neighbourhoods:
            features, block = self.landmarks.features(rows), self.landmarks.gram.block(rows)
            features *= self.roots[rows].T
            block *= self.roots[rows] * self.roots[rows].T
            factor = shifted_cholesky(add_outer(block.T, features, -1.0, transposed=True), self.shift)
            features = blas.dtrsm(1.0, factor, features, side=1, lower=True, trans_a=True, overwrite_b=True)
            inner = add_outer(inner, features)
            self.blocks.append((rows, factor))
            report(len(self.blocks) / len(neighbourhoods))
        return inner

    def _with_shift(self, budget: float, report: Report) -> np.ndarray:
        """G G^T / shift. Changing basis once at the end halves the work, but magnifies rounding errors."""
        landmarks, n = self.landmarks, len(self.roots)
        inner, trace = np.zeros_like(landmarks.factor), landmarks.factor[0, 0] ** 2 * (self.roots**2).sum()
        reciprocal_condition = lapack.dpocon(landmarks.factor, landmarks.count * landmarks.factor[0, 0] ** 2, "L")[0]
        at_the_end = 1e-17 * trace < reciprocal_condition * self.shift
        for rows in runs(np.arange(n), landmarks.count, min(1 << 23, budget / 64)):
            columns = landmarks.gram.against(rows, landmarks.Z).T if at_the_end else landmarks.features(rows)
            columns *= self.roots[rows].T
            inner = add_outer(inner, columns, 1 / self.shift)
            report(rows[-1] / n)
        return lapack.dsygst(inner, landmarks.factor, lower=True, overwrite_a=True)[0] if at_the_end else inner

    def _local(self, R: np.ndarray) -> np.ndarray:
        """D^-1 R."""
        out = R / self.shift
        for rows, factor in self.blocks:
            out[rows] = solve_lower(factor, solve_lower(factor, R[rows]), transposed=True)
        return out

    def __call__(self, R: np.ndarray) -> np.ndarray:
        U = solve_lower(self.inner, self.landmarks.project(self.roots * self._local(R)))
        return self._local(R - self.roots * self.landmarks.evaluate(solve_lower(self.inner, U, transposed=True)))


def solve_iteratively(
    gram: Gram,
    roots: np.ndarray,
    alpha: float,
    B: np.ndarray,
    tol: float,
    max_iter: int,
    budget: float,
    report: Report,
    checkpoint: Checkpoint = NO_CHECKPOINT,
) -> Solution:
    """(S K S + alpha I)^-1 B, with matrices of at most `budget` bytes in all."""

    def product(V: np.ndarray, precision: Any) -> np.ndarray:
        return roots[:, None] * gram.product(gram.X, gram.X, roots[:, None] * V, precision) + alpha * V

    precondition = _Preconditioner(gram, roots, alpha, budget, stretch(report, 0, 0.25))
    return conjugate_gradients(
        product, precondition, B, tol, max_iter, stretch(report, 0.25, 1), gram.suits_float32, checkpoint
    )
