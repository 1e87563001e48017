"""Fitting the kernel SVMs that are one machine: the regressors and the one-class model."""

from typing import Any

import numpy as np

from fastlt.backends.dual import DualProblems
from fastlt.backends.interface import Matrix
from fastlt.estimators.conventions import progress_bar
from fastlt.estimators.kernel_machine import KernelMachine
from fastlt.solvers.copies import Merged, find_originals
from fastlt.solvers.dual import DualSolution


class SingleMachine(KernelMachine):
    def _formulate(self, rows: np.ndarray, y: np.ndarray, limits: np.ndarray) -> tuple[DualProblems, Any]:
        """The problem over these rows, and its tolerance."""
        raise NotImplementedError

    def _intercept(self, problems: DualProblems, found: DualSolution, tol: Any) -> np.ndarray:
        return found.offsets[:, : problems.groups].mean(axis=1)

    def _fit_machine(self, X: Matrix, y: np.ndarray, limits: np.ndarray) -> None:
        if not limits.any():
            raise ValueError("sample_weight must contain at least one non-zero number")
        merged = Merged(find_originals(None if self._kernel is None else X, y, self.n_jobs), limits)
        problems, tol = self._formulate(np.flatnonzero(merged.limits > 0), y, merged.limits)
        with self._checkpointing(X, y, limits), progress_bar(self.verbose, type(self).__name__) as report:
            found = self._solve(X, problems, tol, report)
        by_row = np.bincount(problems.rows, found.beta, len(y))
        support = np.flatnonzero(by_row != 0)
        self._set_expansion(X, *merged.share_out(support, by_row[None, support]), None, found.precision)
        self.intercept_ = self._intercept(problems, found, tol)
        self.n_support_, self.n_iter_ = np.array([len(self.support_)], np.int32), int(found.steps[0])
        self._record_optimum(found.objective, found.gap, found.norm_squared)
        self._record_convergence(found.violation / tol, found.steps)

    def _scores(self, X: Any) -> np.ndarray:
        return np.concatenate([scores[:, 0] for scores in self._score_blocks(X)])
