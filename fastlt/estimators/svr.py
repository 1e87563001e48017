"""Kernel support vector regressors."""

import os
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils._param_validation import Interval

from fastlt.backends.dual import DualProblems
from fastlt.backends.placement import answers_in_kind
from fastlt.estimators.conventions import POSITIVE, ScoresOnHost, all_or_nothing, checked_weights, store_parameters
from fastlt.estimators.kernel_machine import INTERCEPT_CONSTRAINTS, NU_CONSTRAINT
from fastlt.estimators.single_machine import SingleMachine
from fastlt.solvers import formulations


class _KernelRegressor(ScoresOnHost, RegressorMixin, SingleMachine):
    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {**SingleMachine._parameter_constraints, "C": [POSITIVE]}

    @all_or_nothing
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """X is (n, d), or the (n, n) Gram matrix if it is precomputed."""
        X, y = self._training_input(X, y, y_numeric=True)
        self._fit_machine(X, y.astype(np.float64), self.C * checked_weights(sample_weight, len(y)))
        return self

    @answers_in_kind
    def predict(self, X: Any) -> np.ndarray:
        return self._scores(X)


class SVR(_KernelRegressor):
    """Epsilon-support vector regression: a drop-in for `sklearn.svm.SVR`, with the extras of `SVC` and a finite C."""

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **_KernelRegressor._parameter_constraints,
        **INTERCEPT_CONSTRAINTS,
        "epsilon": [Interval(Real, 0, None, closed="left")],
    }

    def __init__(
        self,
        *,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: float | str = "scale",
        coef0: float = 0.0,
        tol: float = 1e-3,
        C: float = 1.0,
        epsilon: float = 0.1,
        shrinking: bool = True,
        cache_size: float = 200,
        verbose: int = False,
        max_iter: int = -1,
        intercept: str = "free",
        intercept_scaling: float = 1.0,
        device: str | None = None,
        n_jobs: int | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_every: float = 60.0,
    ) -> None:
        store_parameters(locals())

    def _formulate(self, rows: np.ndarray, y: np.ndarray, limits: np.ndarray) -> tuple[DualProblems, Any]:
        return formulations.regression(rows, y, limits, self.epsilon, self._intercept_weight()), self.tol


class NuSVR(_KernelRegressor):
    """Nu-support vector regression: a drop-in for `sklearn.svm.NuSVR`, with the extras of `SVC`."""

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **_KernelRegressor._parameter_constraints,
        "nu": NU_CONSTRAINT,
    }

    def __init__(
        self,
        *,
        nu: float = 0.5,
        C: float = 1.0,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: float | str = "scale",
        coef0: float = 0.0,
        shrinking: bool = True,
        tol: float = 1e-3,
        cache_size: float = 200,
        verbose: int = False,
        max_iter: int = -1,
        device: str | None = None,
        n_jobs: int | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_every: float = 60.0,
    ) -> None:
        store_parameters(locals())

    def _formulate(self, rows: np.ndarray, y: np.ndarray, limits: np.ndarray) -> tuple[DualProblems, Any]:
        return formulations.nu_regression(rows, y, limits, self.nu), self.tol
