"""What the kernel SVMs share: choosing the kernel, calling the solver, and evaluating the fitted expansion."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from numbers import Integral, Real
from typing import Any, ClassVar

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.validation import _num_samples, check_is_fitted

from fastlt.backends import select_backend
from fastlt.backends.blocks.rows import BlockRows
from fastlt.backends.cpu.survey import variance
from fastlt.backends.dual import DualProblems
from fastlt.backends.interface import Expansion, Groups, KernelOverflowError, Matrix
from fastlt.backends.placement import device_for_prediction, is_indirect, is_on_gpu
from fastlt.estimators.checkpointing import CHECKPOINT_CONSTRAINTS, Checkpointed
from fastlt.estimators.conventions import (
    BACKEND_CONSTRAINTS,
    POSITIVE,
    as_public_sparse,
    checked_rows,
    checked_sample,
    require_square,
)
from fastlt.formulas.kernels import KERNEL_NAMES, Kernel
from fastlt.inputs import as_matrix, by_blocks, make_kernel, refuse_dask
from fastlt.solvers.dual import DualSolution, Options, solve_dual
from fastlt.solvers.dual_records import solution_fields, solution_record
from fastlt.solvers.one_vs_one import pair_weights

NU_CONSTRAINT = [Interval(Real, 0, 1, closed="right")]
INTERCEPT_CONSTRAINTS: dict[str, list[Any]] = {
    "intercept": [StrOptions({"free", "penalised"})],
    "intercept_scaling": [Interval(Real, 0, None, closed="left")],
}
_SCORES_AT_ONCE = 1 << 21


class Evaluator:
    """rows -> K(rows, vectors) @ weights. Without a kernel, the rows are kernel values and `vectors` picks columns."""

    def __init__(
        self, kernel: Kernel | None, vectors: Any, coefficients: np.ndarray, groups: Groups | None, precision: Any
    ) -> None:
        self._kernel, self.vectors, self._coefficients, self._groups = kernel, vectors, coefficients, groups
        self._precision = np.dtype(precision).type
        self._expansions: dict[tuple[Any, ...], Expansion] = {}
        self._linear: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_expansions": {}, "_linear": None}  # these hold addresses, and are quick to rebuild

    def linear_weights(self) -> Any:
        """(features or support vectors, outputs): the expansion as a plain matrix, where it is one."""
        if self._linear is None:
            weights = self._coefficients.T if self._groups is None else pair_weights(self._coefficients, self._groups)
            if self._kernel is not None:
                weights = self.vectors.T @ (sparse.csr_array(weights) if sparse.issparse(self.vectors) else weights)
            self._linear = weights
        return self._linear

    def __call__(self, X: Matrix, device: str | None, n_jobs: int | None) -> np.ndarray:
        if isinstance(X, BlockRows):
            return X.map(lambda threads: partial(self, device="cpu", n_jobs=threads))
        if self._kernel is None or self._kernel.name == "linear" or not self._coefficients.size:
            if is_on_gpu(X):
                backend: Any = select_backend(device, n_jobs, X)
                return backend.multiply(X, self.linear_weights(), self.vectors if self._kernel is None else None)
            scores = (X[:, self.vectors] if self._kernel is None else X) @ self.linear_weights()
            return scores.toarray() if sparse.issparse(scores) else scores
        if self._precision == np.float32:
            with suppress(KernelOverflowError):
                return self._expansion(self._kernel, np.float32, device, n_jobs, X)(X)
        return self._expansion(self._kernel, np.float64, device, n_jobs, X)(X)

    def _expansion(
        self, kernel: Kernel, precision: Any, device: str | None, n_jobs: int | None, X: Matrix
    ) -> Expansion:
        key = (precision, device, n_jobs, X.device if is_on_gpu(X) else None)
        if key not in self._expansions:
            device = "cuda" if is_on_gpu(X) and device is None else device_for_prediction(device)
            Z = by_blocks(self.vectors, device, n_jobs) if self._groups is None else self.vectors
            backend = select_backend(device, n_jobs, X, Z)
            self._expansions[key] = backend.expansion(kernel, Z, self._coefficients.T, precision, self._groups)
        return self._expansions[key]


class KernelMachine(Checkpointed, BaseEstimator):
    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        "kernel": [StrOptions({*KERNEL_NAMES, "precomputed"}), callable],
        "degree": [Interval(Integral, 0, None, closed="left")],
        "gamma": [StrOptions({"scale", "auto"}), Interval(Real, 0, None, closed="left")],
        "coef0": [Interval(Real, None, None, closed="neither")],
        "tol": [POSITIVE],
        "shrinking": ["boolean"],
        "cache_size": [POSITIVE],
        "verbose": ["verbose"],
        "max_iter": [Interval(Integral, -1, None, closed="left")],
        **BACKEND_CONSTRAINTS,
        **CHECKPOINT_CONSTRAINTS,
    }

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.kernel == "precomputed"
        tags.input_tags.sparse = self.kernel != "precomputed"
        return tags

    def _training_input(self, X: Any, y: Any, **target_options: Any) -> tuple[Matrix, Any]:
        """The rows, or their Gram matrix where `_kernel` is left None, and the targets. Unsupervised, y is None."""
        self.device_ = select_backend(self.device, self.n_jobs, X).name
        self._fit_rows = X if callable(self.kernel) else None  # of any kind that the callable understands
        self.shape_fit_ = getattr(X, "shape", None) or (_num_samples(X),)
        if callable(self.kernel):
            X = self._called_kernel(X)
        elif self.kernel != "precomputed":
            X = by_blocks(X, self.device, self.n_jobs)
        elif sparse.issparse(X):
            raise TypeError("Sparse precomputed kernels are not supported.")
        if self.__sklearn_tags__().target_tags.required:
            X, y = checked_sample(self, X, y, **target_options)
        else:
            X = checked_rows(self, X, reset=True)
        if callable(self.kernel):
            del self.n_features_in_
        else:
            self.shape_fit_ = X.shape
        self._choose_kernel(X)
        if self._kernel is None:
            require_square(X)
        return X, y

    def _choose_kernel(self, X: Matrix) -> None:
        self._kernel: Kernel | None = None
        self._gamma = 0.0
        if not callable(self.kernel) and self.kernel != "precomputed":
            self._gamma = self._numeric_gamma(X)
            self._kernel = make_kernel(self.kernel, self._gamma, self.degree, self.coef0)

    def _numeric_gamma(self, X: Matrix) -> float:
        if not isinstance(self.gamma, str):
            return self.gamma
        if self.gamma == "auto":
            return 1 / X.shape[1]
        spread = X.shape[1] * (X.variance() if is_indirect(X) else variance(X, self.n_jobs))
        if not math.isfinite(spread):
            raise KernelOverflowError
        return 1 / spread if spread else 1.0

    def _called_kernel(self, X: Any) -> np.ndarray:
        refuse_dask(X)
        values = self.kernel(X, self._fit_rows)
        values = as_matrix(values.toarray() if sparse.issparse(values) else values, "the kernel's result")
        if values.shape != (expected := (_num_samples(X), self.shape_fit_[0])):
            raise ValueError(f"the kernel returned a matrix of shape {values.shape}, not {expected}")
        return values

    def _intercept_weight(self) -> float | None:
        return float(self.intercept_scaling) ** 2 if self.intercept == "penalised" else None

    def _solve(
        self, X: Matrix, problems: DualProblems, tol: Any, report: Callable[[float], None] | None,
        gradient: np.ndarray | None = None,
    ) -> DualSolution:  # fmt: skip
        max_steps = None if self.max_iter == -1 else self.max_iter
        stage = self._checkpoint.stage(problems.bounds, problems.rows, tol)
        if "support" in stage.found:
            return DualSolution(**solution_fields(stage.found, problems))
        options = Options(tol, max_steps, self.shrinking, 1e6 * self.cache_size, report, stage)
        found = solve_dual(select_backend(self.device, self.n_jobs, X), self._kernel, X, problems, options, gradient)
        if is_classifier(self):  # the others end with their one solve
            stage.keep(lambda: solution_record(found))
        return found

    def _record_optimum(self, objective: np.ndarray, gap: np.ndarray, norm_squared: np.ndarray) -> None:
        self.dual_objective_, self.duality_gap_ = objective, gap
        with np.errstate(divide="ignore"):
            self.margin_ = 1 / np.sqrt(np.maximum(norm_squared, 0))

    def _record_convergence(self, excess: np.ndarray, steps: np.ndarray) -> None:
        """`excess` is each problem's violation as a multiple of its tolerance."""
        worst = int(excess.argmax())
        self.fit_status_ = int(excess[worst] > 1)
        if self.fit_status_:
            cause = f"max_iter={self.max_iter}" if steps[worst] == self.max_iter else f"after {steps[worst]:,} steps"
            warnings.warn(
                f"Solver terminated early ({cause}), with optimality violated by {excess[worst]:.3g} times tol. "
                "Scale the data, for example with StandardScaler, or lower C, or raise nu, tol or max_iter.",
                ConvergenceWarning,
                stacklevel=4,
            )

    def _evaluator_for(
        self, X: Matrix, support: np.ndarray, coefficients: np.ndarray, groups: Groups | None, precision: Any
    ) -> Evaluator:
        vectors = support if self._kernel is None else X[support].astype(np.float64, copy=False)
        return Evaluator(self._kernel, vectors, coefficients, groups, precision)

    def _set_expansion(
        self, X: Matrix, support: np.ndarray, coefficients: np.ndarray, groups: Groups | None, precision: Any
    ) -> None:
        self._evaluator = self._evaluator_for(X, support, coefficients, groups, precision)
        self.support_ = support.astype(np.int32 if X.shape[0] < 2**31 else np.int64)
        self.support_vectors_ = np.empty((0, 0)) if self._kernel is None else self._evaluator.vectors
        self.dual_coef_ = coefficients
        if sparse.issparse(self.support_vectors_):
            self.support_vectors_, self.dual_coef_ = (
                as_public_sparse(self.support_vectors_),
                as_public_sparse(coefficients),
            )

    @property
    def coef_(self) -> Any:
        """The weight of each feature in each machine, for the linear kernel."""
        if self.kernel != "linear":
            raise AttributeError("coef_ is only available when using a linear kernel")
        check_is_fitted(self, "support_")
        weights = self._evaluator.linear_weights().T.copy()
        weights = as_public_sparse(weights) if sparse.issparse(weights) else weights
        (weights.data if sparse.issparse(weights) else weights).flags.writeable = False  # writing would change nothing
        return weights

    def _score_blocks(self, X: Any, per_row: int = 1) -> Iterator[np.ndarray]:
        """The machines' decision values, a block of rows at a time: with many classes they outgrow X by far."""
        if not hasattr(self, "support_"):
            check_is_fitted(self, "support_")
        X = checked_rows(self, X, reset=False) if self._fit_rows is None else self._called_kernel(X)
        if self._kernel is None and sparse.issparse(X):
            raise TypeError("Sparse precomputed kernels are not supported.")
        if self._kernel is None or self._kernel.name == "linear":
            per_row = max(per_row, 1 if sparse.issparse(X) else X.shape[1])  # NumPy widens float32 rows in a copy
        count, height = X.shape[0], max(256, _SCORES_AT_ONCE // max(per_row, len(self.intercept_)))
        for first in range(0, count, height):
            if isinstance(X, BlockRows):
                block = X.select(np.arange(first, min(count, first + height)))
            else:
                block = X if count <= height else X[first : first + height]
            scores = self._evaluator(block, self.device, self.n_jobs)
            scores += self.intercept_
            yield scores
