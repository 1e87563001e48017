"""Cholesky's method by panels of columns, which stores and computes half of the matrix and can be interrupted."""

import warnings
from collections.abc import Iterator

import numpy as np
from scipy.linalg import blas, lapack, lstsq

from fastlt.limits import require_memory
from fastlt.solvers.ridge.gram import Blocks, Report, solve_lower

_PANEL = 384


def direct_bytes(n: int) -> float:
    return 4.0 * n * (n + min(n, _PANEL))


def weighted_columns(blocks: Blocks, roots: np.ndarray, alpha: float, first: int, width: int) -> np.ndarray:
    """Columns first : first + width of S K S + alpha I, from the diagonal down."""
    rows = np.arange(first, len(roots))
    panel = blocks(rows, rows[:width] if width < len(rows) else None)
    if (roots != 1).any():
        panel *= roots[first:, None]
        panel *= roots[first : first + width]
    np.einsum("ii->i", panel[:width])[:] += alpha
    return panel


def factorise(blocks: Blocks, roots: np.ndarray, alpha: float, report: Report) -> list[np.ndarray] | None:
    """The factor's panels, transposed so that BLAS takes any run of their rows as it lies; None if there is none."""
    n, panels = len(roots), list[np.ndarray]()
    for first in range(0, n, _PANEL):
        width = min(_PANEL, n - first)
        panel = weighted_columns(blocks, roots, alpha, first, width).T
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


def _forward(panels: list[np.ndarray], Z: np.ndarray) -> np.ndarray:
    """Z = L^-1 Z, in place. A run of the last panels is the factor of a trailing block."""
    for panel in panels:
        first, width = len(Z) - panel.shape[1], len(panel)
        own, rest = Z[first : first + width].T, Z[first + width :].T
        own[...] = solve_lower(panel[:, :width], own.T).T
        if rest.size:
            blas.dgemm(-1.0, own, panel[:, width:], 1.0, rest, overwrite_c=True)
    return Z


def substitute(panels: list[np.ndarray], B: np.ndarray) -> np.ndarray:
    """(L L^T)^-1 B."""
    Z = _forward(panels, np.array(B, order="C"))
    for panel in reversed(panels):
        first, width = len(Z) - panel.shape[1], len(panel)
        own, rest = Z[first : first + width], Z[first + width :]
        if rest.size:
            own -= blas.dgemm(1.0, panel[:, width:], rest)
        own[...] = solve_lower(panel[:, :width], own, transposed=True)
    return Z


def _inverse_factor(panels: list[np.ndarray], report: Report) -> Iterator[np.ndarray]:
    """The panels of L^-1, from the diagonal down, in n^3 / 3 operations. It uses up the list."""
    count = len(panels)
    while panels:
        yield _forward(panels, np.eye(*panels[0].shape[::-1]))
        del panels[0]
        report(1 - (len(panels) / count) ** 3)


def inverse_diagonal(panels: list[np.ndarray], report: Report) -> np.ndarray:
    """The diagonal of (L L^T)^-1."""
    return np.concatenate([np.einsum("ij,ij->j", part, part) for part in _inverse_factor(panels, report)])


def inverse(panels: list[np.ndarray], report: Report) -> np.ndarray:
    """(L L^T)^-1, in Fortran order."""
    parts = list(_inverse_factor(panels, report))
    n = len(parts[0])
    out, spans = np.empty((n, n), order="F"), [slice(n - len(part), n - len(part) + part.shape[1]) for part in parts]
    for j, right in enumerate(parts):
        for i, left in enumerate(parts[j:], j):
            block = blas.dgemm(1.0, left.T, right[-len(left) :].T, trans_b=True)
            out[spans[i], spans[j]], out[spans[j], spans[i]] = block, block.T
    return out


def solve_directly(blocks: Blocks, roots: np.ndarray, alpha: float, B: np.ndarray, report: Report) -> np.ndarray:
    """(S K S + alpha I)^-1 B in n^3 / 3 operations, or the least-squares solution if that is not positive definite."""
    n = len(roots)
    panels = factorise(blocks, roots, alpha, report)
    if panels is None:
        require_memory(16.0 * n * n, "Least squares on a system that is not positive definite", "Raise alpha.")
        warnings.warn("Singular matrix in solving dual problem. Using least-squares solution instead.", stacklevel=2)
        return lstsq(weighted_columns(blocks, roots, alpha, 0, n), B, cond=n * np.finfo(float).eps, overwrite_a=True)[0]
    return substitute(panels, B)
