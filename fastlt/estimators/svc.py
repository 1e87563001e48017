"""Kernel support vector classifiers."""

import os
from collections.abc import Sequence
from numbers import Real
from typing import Any, ClassVar

import numpy as np
from sklearn.utils._param_validation import Interval

from fastlt.backends.dual import DualProblems
from fastlt.backends.interface import Matrix
from fastlt.estimators.conventions import (
    store_parameters,
)
from fastlt.estimators.kernel_classifier import KernelClassifier, Report
from fastlt.estimators.kernel_machine import INTERCEPT_CONSTRAINTS, NU_CONSTRAINT
from fastlt.solvers import formulations
from fastlt.solvers.dual import DualSolution
from fastlt.solvers.formulations import Sides

_NU_LOOSENESS = 20  # how many times tol a NuSVC's violation may be, in units of its decision function


class SVC(KernelClassifier):
    """C-support vector classification: a drop-in for `sklearn.svm.SVC`, whose parameters and attributes it has.

    Parameters
    ----------
    C : float
        As in scikit-learn; `np.inf` asks for the hard margin, and raises if the data is not separable.
    kernel : str or callable
        Those of scikit-learn, and "laplacian", "matern12", "matern32" and "matern52".
    cache_size : float
        Megabytes for kernel values: the working set's Gram block and, for wide rows, that of the rows in play.
    max_iter : int
        Pair steps for each machine; -1 is max(10 million, 1000 n). Reaching it warns.
    intercept : {"free", "penalised"}
        "penalised" adds `intercept_scaling` squared to the kernel, and has no equality constraint.
    intercept_scaling : float
    device : {"cpu", "cuda"} or None
    n_jobs : int or None
        Threads; None is every core allowed. The model does not depend on it.
    checkpoint : path or None
        A folder in which the fit saves its progress. The same fit resumes from there, and removes its file at the end.
    checkpoint_every : float
        Seconds between saves.

    Attributes
    ----------
    dual_objective_, duality_gap_, margin_ : ndarray of shape (pairs of classes,)
        sum(alpha) - |w|^2 / 2; the primal objective minus that; and 1 / |w|.
    resumed_ : bool
        With `checkpoint`: whether the fit found saved progress.
    device_ : str
        The back end that ran the fit.
    """

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **KernelClassifier._parameter_constraints,
        **INTERCEPT_CONSTRAINTS,
        "C": [Interval(Real, 0, None, closed="right")],
    }

    def __init__(
        self,
        *,
        C: float = 1.0,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: float | str = "scale",
        coef0: float = 0.0,
        shrinking: bool = True,
        probability: bool = False,
        tol: float = 1e-3,
        cache_size: float = 200,
        class_weight: Any = None,
        verbose: int = False,
        max_iter: int = -1,
        decision_function_shape: str = "ovr",
        break_ties: bool = False,
        random_state: Any = None,
        intercept: str = "free",
        intercept_scaling: float = 1.0,
        device: str | None = None,
        n_jobs: int | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_every: float = 60.0,
    ) -> None:
        store_parameters(locals())

    def _limits(self, weights: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return np.multiply(self.C, weights, out=np.zeros(len(weights)), where=weights > 0)

    def _solve_pairs(
        self, X: Matrix, pairs: Sequence[Sides], limits: np.ndarray, report: Report
    ) -> tuple[DualProblems, DualSolution, Any]:
        problems = formulations.classification(pairs, limits, self._intercept_weight())
        return problems, self._solve(X, problems, self.tol, report), self.tol


def _unit(found: DualSolution) -> np.ndarray:
    return (found.offsets[:, 1] - found.offsets[:, 0]) / 2


class NuSVC(KernelClassifier):
    """Nu-support vector classification: a drop-in for `sklearn.svm.NuSVC`, with the extras of `SVC`.

    `dual_objective_`, `duality_gap_` and `margin_` are those of the C-SVM that has the same solution.
    """

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **KernelClassifier._parameter_constraints,
        "nu": NU_CONSTRAINT,
    }

    def __init__(
        self,
        *,
        nu: float = 0.5,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: float | str = "scale",
        coef0: float = 0.0,
        shrinking: bool = True,
        probability: bool = False,
        tol: float = 1e-3,
        cache_size: float = 200,
        class_weight: Any = None,
        verbose: int = False,
        max_iter: int = -1,
        decision_function_shape: str = "ovr",
        break_ties: bool = False,
        random_state: Any = None,
        device: str | None = None,
        n_jobs: int | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_every: float = 60.0,
    ) -> None:
        store_parameters(locals())

    def _limits(self, weights: np.ndarray, labels: np.ndarray) -> np.ndarray:
        totals = np.bincount(labels, weights)
        lightest, heaviest = totals[totals > 0].min(), totals.max()
        if self.nu > (largest := 2 * lightest / (lightest + heaviest)) * (1 + 1e-11):
            raise ValueError(
                f"specified nu is infeasible: for classes of weight {lightest:g} and {heaviest:g}, the largest "
                f"feasible nu is {largest:.12g}"
            )
        return weights

    def _solve_pairs(
        self, X: Matrix, pairs: Sequence[Sides], limits: np.ndarray, report: Report
    ) -> tuple[DualProblems, DualSolution, Any]:
        problems = formulations.nu_classification(pairs, limits, self.nu)
        tol = formulations.tolerance_for_mass(problems, self.tol)
        found = self._solve(X, problems, tol, report)
        # The decision function is the gradient over this unit, which is tiny when nu is close to the least error.
        if (found.violation > _NU_LOOSENESS * self.tol * _unit(found)).any() and self.max_iter == -1:
            finer = np.minimum(tol, np.maximum(self.tol * _unit(found), 1e-3 * tol))
            again = self._solve(X, problems._replace(start=found.beta), finer, None)
            found = again._replace(steps=found.steps + again.steps)
        violation = np.maximum(found.violation, 1e-9 * tol)  # an exact optimum still warns if it has no margin
        unit = np.maximum(_unit(found), violation)
        beta, norm_squared = found.beta / unit.repeat(problems.sizes), found.norm_squared / unit**2
        rescaled = found._replace(
            beta=beta,
            violation=violation,
            offsets=(found.offsets.mean(axis=1) / unit)[:, None],
            objective=problems.sums(abs(beta)) - norm_squared / 2,
            gap=found.gap / unit**2,
            norm_squared=norm_squared,
        )
        return problems, rescaled, np.minimum(tol, min(0.5, _NU_LOOSENESS * self.tol) * unit)
