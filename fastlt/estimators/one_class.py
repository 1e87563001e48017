"""Novelty detection with a kernel machine."""

import os
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import OutlierMixin

from fastlt.backends.dual import DualProblems
from fastlt.backends.placement import answers_in_kind
from fastlt.estimators.conventions import all_or_nothing, checked_weights, store_parameters
from fastlt.estimators.kernel_machine import NU_CONSTRAINT
from fastlt.estimators.single_machine import SingleMachine
from fastlt.solvers import formulations
from fastlt.solvers.dual import DualSolution


class OneClassSVM(OutlierMixin, SingleMachine):
    """A drop-in for `sklearn.svm.OneClassSVM`, with the extras of `SVC`. `margin_` is the distance to the origin."""

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **SingleMachine._parameter_constraints,
        "nu": NU_CONSTRAINT,
    }

    def __init__(
        self,
        *,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: float | str = "scale",
        coef0: float = 0.0,
        tol: float = 1e-3,
        nu: float = 0.5,
        shrinking: bool = True,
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
        problems = formulations.one_class(rows, limits, self.nu)
        return problems, formulations.tolerance_for_mass(problems, self.tol)

    def _intercept(self, problems: DualProblems, found: DualSolution, tol: Any) -> np.ndarray:
        """The outer edge of what `tol` allows. Rows on the boundary are then inside, not left to rounding, and at most
        a share nu of the training rows is outside."""
        return found.gradient.max(initial=found.offsets[0, 0], where=found.beta < problems.high) + 0.1 * tol

    @all_or_nothing
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """X is (n, d), or the (n, n) Gram matrix if it is precomputed. y is ignored."""
        X, _ = self._training_input(X, None)
        self._fit_machine(X, np.zeros(X.shape[0]), checked_weights(sample_weight, X.shape[0]))
        self.offset_ = -self.intercept_
        with np.errstate(invalid="ignore"):
            self.margin_ = np.where(self.offset_ == 0, 0, self.margin_ * self.offset_)
        return self

    @answers_in_kind
    def decision_function(self, X: Any) -> np.ndarray:
        """Positive inside the boundary."""
        return self._scores(X)

    @answers_in_kind
    def score_samples(self, X: Any) -> np.ndarray:
        return self._scores(X) + self.offset_

    @answers_in_kind
    def predict(self, X: Any) -> np.ndarray:
        """1 inside the boundary, and -1 on it or outside."""
        return np.where(self._scores(X) > 0, 1, -1)
