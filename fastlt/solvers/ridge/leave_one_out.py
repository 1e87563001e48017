"""The prediction for each row by the model fitted to all others, in closed form."""

import numpy as np
from scipy.linalg import eigh

from fastlt.limits import require_memory
from fastlt.solvers.ridge.direct import factorise, inverse_diagonal, substitute, weighted_columns
from fastlt.solvers.ridge.gram import Blocks, Report, stretch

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
