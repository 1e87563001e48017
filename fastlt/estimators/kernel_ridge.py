"""Kernel ridge regression."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.validation import check_is_fitted
from threadpoolctl import threadpool_limits

from fastlt.backends import select_backend
from fastlt.backends.blocks.rows import BlockRows
from fastlt.backends.cpu.team import thread_count
from fastlt.backends.interface import KernelOverflowError, Matrix
from fastlt.backends.placement import answers_in_kind
from fastlt.estimators.checkpointing import CHECKPOINT_CONSTRAINTS, Checkpointed
from fastlt.estimators.conventions import (
    BACKEND_CONSTRAINTS,
    POSITIVE,
    ScoresOnHost,
    all_or_nothing,
    checked_rows,
    checked_sample,
    checked_weights,
    progress_bar,
    require_some_weight,
    require_square,
    store_parameters,
)
from fastlt.estimators.kernel_machine import Evaluator
from fastlt.formulas.kernels import KERNEL_NAMES
from fastlt.inputs import as_matrix, by_blocks, make_kernel
from fastlt.limits import require_memory
from fastlt.solvers.checkpoints import Checkpoint
from fastlt.solvers.conjugate_gradients import Solution
from fastlt.solvers.ridge.direct import direct_bytes, solve_directly
from fastlt.solvers.ridge.gram import Blocks, Gram, Report, runs, stretch
from fastlt.solvers.ridge.iterative import solve_iteratively
from fastlt.solvers.ridge.nystrom import Nystrom, nystrom_bytes

_OUR_KERNELS = (*KERNEL_NAMES, "polynomial")
_NOT_NEGATIVE = Interval(Real, 0, None, closed="left")
_USUAL_ITERATIONS = 60


def checked_penalties(values: Any, name: str) -> np.ndarray:
    penalties = np.atleast_1d(np.asarray(values, np.float64))
    if penalties.ndim != 1 or not len(penalties) or not (np.isfinite(penalties) & (penalties >= 0)).all():
        raise ValueError(f"{name} must hold finite numbers >= 0, not {values!r}")
    return penalties


class RidgeBase(ScoresOnHost, MultiOutputMixin, RegressorMixin, BaseEstimator):
    """Reading the training set and its Gram matrix."""

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        "kernel": [StrOptions({*_OUR_KERNELS, "additive_chi2", "chi2", "cosine", "precomputed"}), callable],
        "degree": [_NOT_NEGATIVE],
        "coef0": [Interval(Real, None, None, closed="neither")],
        "kernel_params": [dict, None],
        "cache_size": [POSITIVE],
        "verbose": ["verbose"],
        **BACKEND_CONSTRAINTS,
    }

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.pairwise = self.kernel == "precomputed"
        return tags

    def _training_input(self, X: Any, y: Any, sample_weight: Any) -> tuple[Matrix, np.ndarray, np.ndarray]:
        self.device_ = select_backend(self.device, self.n_jobs, X).name
        if self.device_ != "cpu" and self.kernel not in _OUR_KERNELS:
            raise ValueError(f"kernel={self.kernel!r} runs on the CPU only, not on {self.device_!r}")
        X = by_blocks(X, self.device, self.n_jobs) if self.kernel in _OUR_KERNELS else X
        X, y = checked_sample(self, X, y, multi_output=True, y_numeric=True)
        if self.kernel == "precomputed":
            require_square(X)
        y = np.asarray(y.toarray() if sparse.issparse(y) else y, np.float64)
        weights = checked_weights(sample_weight, len(y))
        require_some_weight(weights)
        return X, y, weights

    def _gram(self, X: Matrix, gamma: float | None) -> Gram | None:
        """None for a kernel that no back end computes."""
        if self.kernel not in _OUR_KERNELS:
            return None
        kernel = make_kernel(self.kernel, 1 / X.shape[1] if gamma is None else gamma, self.degree, self.coef0)
        return Gram(select_backend(self.device, self.n_jobs, X), kernel, X)

    def _pairwise(self, gamma: float | None, X: Matrix, Z: Matrix | None) -> np.ndarray:
        from sklearn.metrics.pairwise import pairwise_kernels

        named = {"gamma": gamma} if self.kernel == "chi2" and gamma is not None else {}
        X, Z = (None if rows is None else rows.astype(np.float64) for rows in (X, Z))
        values = pairwise_kernels(X, Z, self.kernel, **(self.kernel_params or {} if callable(self.kernel) else named))
        if not np.isfinite(values).all():
            raise KernelOverflowError
        return np.ascontiguousarray(values)

    def _blocks(self, X: Matrix, gamma: float | None) -> Blocks:
        def stored(rows: np.ndarray, columns: np.ndarray | None) -> np.ndarray:
            values = X[np.ix_(rows, rows if columns is None else columns)]
            return np.ascontiguousarray(values.toarray() if sparse.issparse(values) else values, np.float64)

        if gram := self._gram(X, gamma):
            return gram.block
        if self.kernel == "precomputed":
            return stored
        return lambda rows, columns: self._pairwise(gamma, X[rows], None if columns is None else X[columns])

    def _require_budget(self, size: float, purpose: str, advice: str) -> None:
        require_memory(size, purpose, advice)
        if size > 1e6 * self.cache_size and self.kernel != "precomputed":  # whose matrix is larger, and already there
            raise MemoryError(
                f"{purpose} needs {np.ceil(size / 1e6):,.0f} MB, but cache_size is {self.cache_size:g}. "
                f"Raise cache_size. {advice}"
            )

    @contextmanager
    def _working(self) -> Iterator[Report]:
        limit = nullcontext() if self.n_jobs is None else threadpool_limits(thread_count(self.n_jobs), "blas")
        with limit, progress_bar(self.verbose, type(self).__name__) as report:
            yield report or (lambda share: None)


class KernelRidge(Checkpointed, RidgeBase):
    """Kernel ridge regression: a drop-in for `sklearn.kernel_ridge.KernelRidge` that needs no n x n matrix.

    Parameters
    ----------
    alpha, kernel, gamma, degree, coef0, kernel_params
        As in scikit-learn. The kernel may also be "matern12", "matern32" or "matern52".
    n_centers : int or None
        Fit within the span of this many random rows (the Nyström approximation), in O(n n_centers) time an iteration.
    solver : {"auto", "direct", "cg"}
        Cholesky's method, or preconditioned conjugate gradients. "auto" takes the faster one that fits `cache_size`.
    tol : float or None
        Iterating ends at this residual, relative to y's norm. None is 1e-6, or 1e-4 for float32 X or `n_centers`.
    max_iter : int
        Iterations for each distinct alpha. Reaching it warns.
    cache_size : float
        Megabytes for the factors of the solver or of its preconditioner.
    random_state : int, RandomState or None
        Chooses the centres. The exact solution does not depend on it.
    verbose : bool
        Show a progress bar.
    device : {"cpu", "cuda"} or None
    n_jobs : int or None
        Threads; None is every core allowed.
    checkpoint : path or None
        A folder in which the fit saves its progress. The same fit resumes from there, and removes its file at the end.
    checkpoint_every : float
        Seconds between saves.

    Attributes
    ----------
    X_fit_, dual_coef_ : the training rows, which are not copied, or the centres; and their coefficients.
    solver_ : {"direct", "cg", "nystrom"}
    n_iter_ : int
        The most iterations that any alpha took; 1 for a direct solve.
    resumed_ : bool
        With `checkpoint`: whether the fit found saved progress.
    device_ : str
    """

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **RidgeBase._parameter_constraints,
        **CHECKPOINT_CONSTRAINTS,
        "alpha": [_NOT_NEGATIVE, "array-like"],
        "gamma": [_NOT_NEGATIVE, None],
        "n_centers": [Interval(Integral, 1, None, closed="left"), None],
        "solver": [StrOptions({"auto", "direct", "cg"})],
        "tol": [Interval(Real, 0, 1, closed="neither"), None],
        "max_iter": [Interval(Integral, 1, None, closed="left")],
        "random_state": ["random_state"],
    }

    def __init__(
        self,
        alpha: Any = 1,
        *,
        kernel: Any = "linear",
        gamma: float | None = None,
        degree: float = 3,
        coef0: float = 1,
        kernel_params: dict[str, Any] | None = None,
        n_centers: int | None = None,
        solver: str = "auto",
        tol: float | None = None,
        max_iter: int = 1000,
        cache_size: float = 2000,
        random_state: Any = None,
        verbose: int = False,
        device: str | None = None,
        n_jobs: int | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_every: float = 60.0,
    ) -> None:
        store_parameters(locals())

    @all_or_nothing
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """X is (n, d), or the (n, n) Gram matrix if it is precomputed; y is (n,) or (n, targets)."""
        X, y, weights = self._training_input(X, y, sample_weight)
        Y, alphas = y.reshape(len(y), -1), checked_penalties(self.alpha, "alpha")
        if len(alphas) not in (1, Y.shape[1]):
            raise ValueError(f"alpha has {len(alphas)} values, but y has {Y.shape[1]} targets")
        alphas, gram = np.broadcast_to(alphas, Y.shape[1]), self._gram(X, self.gamma)
        approximate = self.n_centers is not None and self.n_centers < np.count_nonzero(weights)
        tol = self.tol or (1e-4 if approximate or X.dtype == np.float32 else 1e-6)

        with self._checkpointing(X, Y, weights), self._working() as report:
            solve: Callable[..., Solution] = partial(self._solve_exactly, X, gram, np.sqrt(weights))
            if approximate:
                nystrom = self._nystrom(gram, weights, stretch(report, 0, 0.3))
                solve, X, report = nystrom.solve, nystrom.landmarks.Z, stretch(report, 0.3, 1)
            coefficients, distinct, found = np.empty((X.shape[0], len(alphas))), np.unique(alphas), []
            for turn, alpha in enumerate(distinct):
                part = stretch(report, turn / len(distinct), (turn + 1) / len(distinct))
                found.append(solve(float(alpha), Y[:, alphas == alpha], tol, self.max_iter, part, self._checkpoint))
                coefficients[:, alphas == alpha] = found[-1].values
        if not np.isfinite(coefficients).all():
            raise ValueError("The coefficients are not finite. Scale y or sample_weight down, or raise alpha")

        X = as_matrix(X.source) if isinstance(X, BlockRows) and X.source is not None else X
        self.X_fit_ = X if sparse.issparse(X) or X.device == "cpu" else X[np.arange(X.shape[0])]
        self.dual_coef_ = coefficients.reshape(-1, *y.shape[1:])
        self.n_iter_, self._gamma = max(solution.iterations for solution in found), self.gamma
        self._evaluator = self._evaluator_for(gram, coefficients)
        if (residual := max(solution.residual for solution in found)) > tol:
            warnings.warn(
                f"Conjugate gradients ended after {self.n_iter_} iterations (max_iter={self.max_iter}) at a relative "
                f"residual of {residual:.3g}, above tol={tol:g}. Raise alpha, max_iter or cache_size.",
                ConvergenceWarning,
                stacklevel=3,
            )
        return self

    def _nystrom(self, gram: Gram | None, weights: np.ndarray, report: Report) -> Nystrom:
        if gram is None or not gram.is_positive:
            raise ValueError(f"n_centers needs a built-in, positive semi-definite kernel, which {self.kernel!r} is not")
        if self.solver == "direct":
            raise ValueError("n_centers is solved by conjugate gradients: leave solver='auto'")
        self._require_budget(nystrom_bytes(self.n_centers), f"n_centers={self.n_centers}", "Fewer centres need less.")
        centres = check_random_state(self.random_state).choice(np.flatnonzero(weights), self.n_centers, replace=False)
        self.solver_ = "nystrom"
        return Nystrom(gram, self._checkpoint.first_draw(np.sort(centres)), weights, report)

    def _solve_exactly(
        self, X: Matrix, gram: Gram | None, roots: np.ndarray, alpha: float, Y: np.ndarray, tol: float, max_iter: int,
        report: Report, checkpoint: Checkpoint,
    ) -> Solution:  # fmt: skip
        n, budget, B = len(roots), 1e6 * self.cache_size, roots[:, None] * Y
        advice = "Conjugate gradients need little memory, but alpha > 0 and a built-in, positive semi-definite kernel."
        if gram is not None and gram.is_positive and alpha > 0 and self.solver != "direct":
            may_factorise = self.solver == "auto" and direct_bytes(n) <= budget
            worth = _iterations_worth_a_factorisation(gram, Y.shape[1]) if may_factorise else max_iter
            if not may_factorise or worth >= _USUAL_ITERATIONS:
                found = solve_iteratively(gram, roots, alpha, B, tol, min(worth, max_iter), budget, report, checkpoint)
                if found.residual <= tol or not may_factorise or found.iterations == max_iter:
                    self.solver_ = "cg"
                    return found._replace(values=roots[:, None] * found.values)
        elif self.solver == "cg":
            raise ValueError(f"solver='cg' cannot solve this problem. {advice}")
        self._require_budget(direct_bytes(n), f"A direct solve on {n:,} rows", advice)
        self.solver_ = "direct"
        return Solution(roots[:, None] * solve_directly(self._blocks(X, self.gamma), roots, alpha, B, report), 1, 0.0)

    def _evaluator_for(self, gram: Gram | None, coefficients: np.ndarray) -> Evaluator | None:
        if gram is None:
            return None
        if gram.kernel.name != "linear":
            return Evaluator(gram.kernel, self.X_fit_, coefficients.T, None, np.float64)
        weights = Gram(gram.backend, gram.kernel, self.X_fit_).linear_weights(coefficients)
        return Evaluator(gram.kernel, weights.T, np.eye(weights.shape[1]), None, np.float64)

    @answers_in_kind
    def predict(self, X: Any) -> np.ndarray:
        """Shape (n,) or (n, targets), as y had, in float64. A precomputed X has a column for each training row."""
        check_is_fitted(self)
        X = checked_rows(self, X, reset=False)
        if self._evaluator is not None:
            return self._evaluator(X, self.device, self.n_jobs).reshape(-1, *self.dual_coef_.shape[1:])
        blocks = (X[rows] for rows in runs(np.arange(X.shape[0]), len(self.dual_coef_)))
        if self.kernel != "precomputed":
            blocks = (self._pairwise(self._gamma, block, self.X_fit_) for block in blocks)
        return np.concatenate([block @ self.dual_coef_ for block in blocks])


def _iterations_worth_a_factorisation(gram: Gram, targets: int) -> int:
    """Both costs are in float64 operations for each entry of the matrix."""
    n, entries = gram.X.shape[0], gram.row_entries
    if gram.kernel.name == "linear" and n > 4 * gram.X.shape[1]:  # the preconditioner is all but exact
        return n // 10
    return int((n / 3 + entries) / (30 + entries + targets))
