"""Identical rows with one label act as a single row with the sum of their limits, and cost as one."""

import numpy as np

from fastlt.backends.cpu.survey import fill_copies, first_copies
from fastlt.backends.interface import Matrix
from fastlt.backends.placement import is_indirect

_FEWEST_ROWS = 1024  # below this, looking costs more than it can save


def find_originals(X: Matrix | None, labels: np.ndarray, n_jobs: int | None) -> np.ndarray:
    """For each row, the row that stands for it. X is None where only the Gram matrix is known."""
    if X is None or is_indirect(X) or len(labels) < _FEWEST_ROWS:
        return np.arange(len(labels))
    return first_copies(X, labels, n_jobs)


class Merged:
    """`limits` has the sum over its copies at each original row, and zero elsewhere."""

    def __init__(self, originals: np.ndarray, limits: np.ndarray) -> None:
        self._originals, self._row_limits = originals, limits
        self.limits = np.bincount(originals, limits, len(limits))
        self._any = not np.array_equal(self.limits, limits)

    def share_out(self, support: np.ndarray, coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The support and coefficients of the same model over the caller's rows, each within its own limit."""
        if not self._any:
            return support, coefficients
        places = np.full(len(self.limits), -1)
        places[support] = np.arange(len(support))
        rows = np.flatnonzero(places[self._originals] >= 0)
        shares = np.empty((len(coefficients), len(rows)))
        full = abs(coefficients) == self.limits[support]
        fill_copies(
            coefficients.copy(),
            np.ascontiguousarray(full),
            places[self._originals[rows]],
            self._row_limits[rows],
            shares,
        )
        used = shares.any(axis=0)
        return rows[used], shares[:, used]
