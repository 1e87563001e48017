"""Linear support vector machines."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model._base import LinearClassifierMixin, SparseCoefMixin
from sklearn.utils import check_random_state
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.validation import check_is_fitted

from fastlt.backends import select_backend
from fastlt.backends.cpu.linear.plan import Problems
from fastlt.backends.interface import Matrix
from fastlt.backends.placement import is_mapped, row_spans
from fastlt.estimators.conventions import (
    BACKEND_CONSTRAINTS,
    POSITIVE,
    all_or_nothing,
    checked_class_weights,
    checked_rows,
    checked_sample,
    checked_weights,
    encoded_labels,
    progress_bar,
    require_some_weight,
    store_parameters,
)
from fastlt.solvers.linear import LinearSolution, Options, solve_apart, solve_jointly

_NEVER = float(np.finfo(np.float32).min)  # the score of a class without weight
_ENTRIES_AT_ONCE = 1 << 18


class _LinearMachine(BaseEstimator):
    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        "tol": [POSITIVE],
        "C": [POSITIVE],
        "fit_intercept": ["boolean"],
        "intercept_scaling": [POSITIVE],
        "dual": ["boolean", StrOptions({"auto"})],
        "verbose": ["verbose"],
        "random_state": ["random_state"],
        "max_iter": [Interval(Integral, 0, None, closed="left")],
        **BACKEND_CONSTRAINTS,
    }

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _require_cpu(self, X: Any, device: str | None = None) -> None:
        if device == "cuda" or select_backend(None, self.n_jobs, X).name != "cpu":
            raise ValueError(
                f"{type(self).__name__} runs on this machine's CPU only. "
                f"Pass a NumPy or SciPy matrix, or use {type(self).__name__[-3:]}(kernel='linear')"
            )

    def _training_input(self, X: Any, y: Any, weights: Any, **options: Any) -> tuple[Matrix, np.ndarray, np.ndarray]:
        self._require_cpu(X, self.device)
        X, y = checked_sample(self, X, y, **options)
        weights = checked_weights(weights, len(y))
        require_some_weight(weights)
        return X, y, weights

    @contextmanager
    def _options(self) -> Iterator[Options]:
        seed = self.random_state
        if not isinstance(seed, Integral):  # seeding a generator would outlast a small fit
            seed = check_random_state(seed).randint(2**31 - 1)
        bias = float(self.intercept_scaling) if self.fit_intercept else 0.0
        with progress_bar(self.verbose, type(self).__name__) as report:
            yield Options(bias, float(self.tol), int(self.max_iter), int(seed), self.n_jobs, report)

    def _solve_apart(self, X: Matrix, problems: Problems, penalty: str, options: Options) -> LinearSolution:
        squared, l1, dual = (
            self.loss.startswith("squared"),
            penalty == "l1",
            None if self.dual == "auto" else bool(self.dual),
        )
        if (l1 and (dual or not squared)) or (dual is False and not squared):
            raise ValueError(
                f"Unsupported set of arguments: penalty={penalty!r}, loss={self.loss!r}, dual={self.dual!r}. "
                "penalty='l1' and dual=False need a squared loss, and dual=True needs penalty='l2'"
            )
        return solve_apart(X, problems, squared, l1, dual, options)

    def _record(self, found: LinearSolution, weights: np.ndarray) -> None:
        self.coef_ = weights[:, :-1].copy()
        self.intercept_ = self.intercept_scaling * weights[:, -1] if self.fit_intercept else 0.0
        self.dual_objective_, self.duality_gap_ = found.objective - found.gap, found.gap
        with np.errstate(divide="ignore"):
            self.margin_ = 1 / np.sqrt(np.einsum("ij,ij->i", weights, weights))
        self.n_iter_, self.solver_, self.device_ = int(found.iterations.max()), found.solver, "cpu"
        if not found.converged.all():
            share = (found.gap[~found.converged] / found.objective[~found.converged]).max()
            warnings.warn(
                f"Solver failed to converge in {self.n_iter_} iterations (max_iter={self.max_iter}): the duality gap "
                f"is {share:.3g} of the objective. Scale the data, or lower C, or raise tol or max_iter.",
                ConvergenceWarning,
                stacklevel=4,
            )

    def _scores(self, X: Any) -> np.ndarray:
        if not hasattr(self, "coef_"):
            check_is_fitted(self, "coef_")
        self._require_cpu(X)
        if is_mapped(X):
            return np.concatenate([self._scores(X[span]) for span in row_spans(X)])
        X, weights = checked_rows(self, X, reset=False), self.coef_.T
        if sparse.issparse(X) or X.dtype == np.float64:
            scores = X @ weights
        else:  # NumPy widens float32 rows in a copy, so let that stay in the cache
            height = 1 + _ENTRIES_AT_ONCE // X.shape[1]
            scores = np.concatenate([X[first : first + height] @ weights for first in range(0, len(X), height)])
        return (scores.toarray() if sparse.issparse(scores) else scores) + self.intercept_


class LinearSVC(LinearClassifierMixin, SparseCoefMixin, _LinearMachine):
    """Linear support vector classification: a drop-in for `sklearn.svm.LinearSVC`, with the same objective.

    Parameters
    ----------
    penalty, loss, C, multi_class, fit_intercept, intercept_scaling, class_weight, random_state
        As in scikit-learn.
    dual : "auto" or bool
        True begins with dual coordinate ascent, which hands over to Newton's method if it proves slow. False uses
        Newton's method alone. "auto" decides by their costs. All reach the same optimum.
    tol : float
        The fit ends when the duality gap, as a share of the objective, is below tol**2 for the squared hinge,
        tol**1.5 for the hinge, or tol for the L1 penalty.
    max_iter : int
        Newton steps plus passes of coordinate ascent, where a pass is as many visits as there are rows.
        Crammer and Singer's machine gets ten times as many passes.
    verbose : bool
        Show a progress bar.
    device : "cpu" or None
    n_jobs : int or None
        Threads; None is every core allowed. The result does not depend on it.

    Attributes
    ----------
    coef_, intercept_, classes_, n_iter_ : as in scikit-learn.
    dual_objective_, duality_gap_ : ndarray
        For each problem solved. The model's objective is their sum, and no model's is below the first.
    margin_ : ndarray
        1 / |w| for each row of `coef_`, the intercept's weight included.
    solver_ : {"dual", "newton", "dual+newton"}
    device_ : "cpu"
    """

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **_LinearMachine._parameter_constraints,
        "penalty": [StrOptions({"l1", "l2"})],
        "loss": [StrOptions({"hinge", "squared_hinge"})],
        "multi_class": [StrOptions({"ovr", "crammer_singer"})],
        "class_weight": [None, dict, StrOptions({"balanced"})],
    }

    def __init__(
        self,
        penalty: str = "l2",
        loss: str = "squared_hinge",
        *,
        dual: bool | str = "auto",
        tol: float = 1e-4,
        C: float = 1.0,
        multi_class: str = "ovr",
        fit_intercept: bool = True,
        intercept_scaling: float = 1,
        class_weight: Any = None,
        verbose: int = 0,
        random_state: Any = None,
        max_iter: int = 1000,
        device: str | None = None,
        n_jobs: int | None = None,
    ) -> None:
        store_parameters(locals())

    @all_or_nothing
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """X is (n, d), dense or sparse, and y holds n labels."""
        jointly = self.multi_class == "crammer_singer"
        X, y, weights = self._training_input(X, y, sample_weight)
        self.classes_, labels = encoded_labels(y)
        count, totals = len(self.classes_), np.bincount(labels, weights)
        if self.class_weight == "balanced":
            factors = np.divide(totals.sum() / np.count_nonzero(totals), totals, np.zeros(count), where=totals > 0)
        else:
            factors = checked_class_weights(self.class_weight, self.classes_, y)
        present = totals * factors > 0
        if present.sum() < 2:
            raise ValueError(
                "This solver needs samples of at least 2 classes with positive weight, but the data contains "
                f"{'only one class' if present.any() else 'none'}: {self.classes_[present].tolist()}"
            )

        with self._options() as options:
            if jointly:
                found = self._solve_jointly(X, labels, present, self.C * weights * factors[labels], options)
            else:
                # As in LIBLINEAR, a class's weight counts only in its own machine, unless there is just one.
                sides = factors[None] if count == 2 else np.column_stack([np.ones(count), factors])
                problems = Problems(labels, self.C * weights, np.arange(count)[-len(sides) :], sides, 0.0)
                found = self._solve_apart(X, problems, self.penalty, options)
        self._record(found, np.diff(found.weights, axis=0) if jointly and count == 2 else found.weights)
        if not present.all():
            self.coef_[~present], self.intercept_ = 0, np.where(present, self.intercept_, _NEVER)
        return self

    @staticmethod
    def _solve_jointly(
        X: Matrix, labels: np.ndarray, present: np.ndarray, costs: np.ndarray, options: Options
    ) -> LinearSolution:
        if not costs.all():
            X, labels, costs = (values[np.flatnonzero(costs)] for values in (X, labels, costs))
        found = solve_jointly(X, present.cumsum()[labels] - 1, int(present.sum()), costs, options)
        return found._replace(weights=found.weights[present.cumsum() - 1])

    def decision_function(self, X: Any) -> np.ndarray:
        """Shape (n,) for two classes, where a positive score means the second; else (n, classes)."""
        scores = self._scores(X)
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def predict(self, X: Any) -> np.ndarray:
        """The class with the highest score."""
        scores = self.decision_function(X)
        return self.classes_.take((scores > 0).astype(np.intp) if scores.ndim == 1 else scores.argmax(axis=1))


class LinearSVR(RegressorMixin, _LinearMachine):
    """Linear support vector regression: a drop-in for `sklearn.svm.LinearSVR`, with the same objective.

    `epsilon` and `loss` are as in scikit-learn. The other parameters and the attributes are those of `LinearSVC`.
    """

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **_LinearMachine._parameter_constraints,
        "epsilon": [Interval(Real, 0, None, closed="left")],
        "loss": [StrOptions({"epsilon_insensitive", "squared_epsilon_insensitive"})],
    }

    def __init__(
        self,
        *,
        epsilon: float = 0.0,
        tol: float = 1e-4,
        C: float = 1.0,
        loss: str = "epsilon_insensitive",
        fit_intercept: bool = True,
        intercept_scaling: float = 1.0,
        dual: bool | str = "auto",
        verbose: int = 0,
        random_state: Any = None,
        max_iter: int = 1000,
        device: str | None = None,
        n_jobs: int | None = None,
    ) -> None:
        store_parameters(locals())

    @all_or_nothing
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """X is (n, d), dense or sparse, and y holds n numbers."""
        X, y, weights = self._training_input(X, y, sample_weight, y_numeric=True)
        problems = Problems(y, self.C * weights, np.array([-1]), np.ones((1, 2)), self.epsilon)
        with self._options() as options:
            found = self._solve_apart(X, problems, "l2", options)
        self._record(found, found.weights)
        self.coef_ = self.coef_[0]
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Shape (n,), in float64."""
        return self._scores(X)
