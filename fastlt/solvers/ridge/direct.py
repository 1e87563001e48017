"""Cholesky's method by panels of columns, which stores and computes half of the matrix and can be interrupted."""

import warnings

import numpy as np
from scipy.linalg import blas, lapack, lstsq

from fastlt.limits import require_memory
from fastlt.solvers.ridge.gram import Blocks, Report, solve_lower

_PANEL = 384


def direct_bytes(n: int) -> float:
    return 4.0 * n * (n + min(n, _PANEL))


def _weighted(blocks: Blocks, roots: np.ndarray, alpha: float, first: int, width: int) -> np.ndarray:
    """Columns first : first + width of S K S + alpha I, from the diagonal down."""
    rows = np.arange(first, len(roots))
    panel = blocks(rows, rows[:width] if width < len(rows) else None)
    if (roots != 1).any():
        panel *= roots[first:, None]
        panel *= roots[first : first + width]
    np.einsum("ii->i", panel[:width])[:] += alpha
    return panel


def _factorise(blocks: Blocks, roots: np.ndarray, alpha: float, report: Report) -> list[np.ndarray] | None:
    """The factor's panels, transposed so that BLAS takes any run of their rows as it lies; None if there is none."""
    n, panels = len(roots), list[np.ndarray]()
    for first in range(0, n, _PANEL):
        width = min(_PANEL, n - first)
        panel = _weighted(blocks, roots, alpha, first, width).T
        diagonal = panel.diagonal().copy()
        for earlier in panels:
            below = earlier[:, first - n :]
            blas.dgemm(-1.0, below[:, :width], below, 1.0, panel, trans_a=True, overwrite_c=True)
        corner, failed = lapack.dpotrf(panel[:, :width], lower=True, overwrite_a=True)
        if failed or (corner.diagonal() ** 2 < 1e-15 * diagonal).any():
            return None
        if first + width < n:
            blas.dtrsm(1.0, corner, panel[:, width:], lower=True, overwrite_b=True)
        panels.append(panel)
        done = (first + width) / n
        report(done**2 * (3 - 2 * done))
    return panels


def solve_directly(blocks: Blocks, roots: np.ndarray, alpha: float, B: np.ndarray, report: Report) -> np.ndarray:
    """(S K S + alpha I)^-1 B in n^3 / 3 operations, or the least-squares solution if that is not positive definite."""
    n = len(roots)
    panels = _factorise(blocks, roots, alpha, report)
    if panels is None:
        require_memory(16.0 * n * n, "Least squares on a system that is not positive definite", "Raise alpha.")
        warnings.warn("Singular matrix in solving dual problem. Using least-squares solution instead.", stacklevel=2)
        return lstsq(_weighted(blocks, roots, alpha, 0, n), B, cond=n * np.finfo(float).eps, overwrite_a=True)[0]
    Z = B.copy()
    spans = [
        (slice(first, first + len(panel)), panel[:, : len(panel)], panel[:, len(panel) :])
        for first, panel in zip(range(0, n, _PANEL), panels, strict=True)
    ]
    for span, corner, below in spans:
        Z[span] = solve_lower(corner, Z[span])
        if below.size:
            Z[span.stop :] -= blas.dgemm(1.0, below, Z[span], trans_a=True)
    for span, corner, below in reversed(spans):
        if below.size:
            Z[span] -= blas.dgemm(1.0, below, Z[span.stop :])
        Z[span] = solve_lower(corner, Z[span], transposed=True)
    return Z
