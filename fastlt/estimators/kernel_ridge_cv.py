"""Choosing kernel ridge regression's alpha and gamma."""

from collections.abc import Iterator, Sequence
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.metrics import get_scorer, get_scorer_names
from sklearn.metrics._scorer import _BaseScorer
from sklearn.model_selection import LeaveOneOut, check_cv
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.validation import check_is_fitted

from fastlt.backends.blocks.rows import rows_of
from fastlt.backends.interface import Matrix
from fastlt.estimators.conventions import all_or_nothing, store_parameters
from fastlt.estimators.grid_results import listed_splits, record_grid, require_values
from fastlt.estimators.kernel_ridge import KernelRidge, RidgeBase, checked_penalties
from fastlt.solvers.ridge.direct import direct_bytes
from fastlt.solvers.ridge.folds import predict_held_out
from fastlt.solvers.ridge.gram import Report, stretch
from fastlt.solvers.ridge.leave_one_out import leave_one_out

Split = tuple[np.ndarray, np.ndarray]

_OWN_PARAMETERS = ("alphas", "gammas", "cv", "scoring")
_SHARED_ITERATIONS = 200  # after which a system gets a fit of its own


class _Echo(RegressorMixin, BaseEstimator):
    """Shows a scorer predictions that are already made."""

    def predict(self, X: np.ndarray) -> np.ndarray:
        return X


class KernelRidgeCV(RidgeBase):
    """`GridSearchCV` around `KernelRidge`, with the same scores and attributes, that shares work across the grid.

    Parameters
    ----------
    alphas : sequence of positive float
    gammas : sequence of float or None
        None is 1 / features.
    cv : as in `GridSearchCV`, or "loo"
        "loo" and `LeaveOneOut()` leave out one row at a time, in closed form. Those predictions are scored together,
        as one split.
    scoring : str, the result of `make_scorer`, or None for R^2
        `sample_weight` reaches the fits and the scores.

    The others are those of `KernelRidge`, but the default kernel is "rbf".

    Attributes
    ----------
    best_estimator_ : KernelRidge
        Fitted to all rows. It makes the predictions.
    best_params_, best_score_, best_index_, cv_results_, n_splits_
    """

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **RidgeBase._parameter_constraints,
        "alphas": ["array-like"],
        "gammas": ["array-like"],
        "cv": ["cv_object", StrOptions({"loo"})],
        "scoring": [StrOptions(set(get_scorer_names())), _BaseScorer, None],
        "tol": [Interval(Real, 0, 1, closed="neither"), None],
        "max_iter": [Interval(Integral, 1, None, closed="left")],
    }

    def __init__(
        self,
        *,
        alphas: Sequence[float] = (0.01, 0.1, 1.0, 10.0),
        gammas: Sequence[float | None] = (None,),
        cv: Any = None,
        scoring: Any = None,
        kernel: Any = "rbf",
        degree: float = 3,
        coef0: float = 1,
        kernel_params: dict[str, Any] | None = None,
        tol: float | None = None,
        max_iter: int = 1000,
        cache_size: float = 2000,
        verbose: int = False,
        device: str | None = None,
        n_jobs: int | None = None,
    ) -> None:
        store_parameters(locals())

    def _model(self, **settings: Any) -> KernelRidge:
        shared = {name: value for name, value in self.get_params(deep=False).items() if name not in _OWN_PARAMETERS}
        return KernelRidge(**{**shared, "verbose": False, **settings})

    def _candidates(self) -> list[dict[str, Any]]:
        require_values(self.gammas, "gammas")
        if not checked_penalties(self.alphas, "alphas").all():
            raise ValueError(f"alphas must be positive, not {self.alphas!r}")
        for gamma in self.gammas:
            KernelRidge(gamma=gamma)._validate_params()
        return [{"alpha": alpha, "gamma": gamma} for alpha in self.alphas for gamma in self.gammas]

    def _splits(self, y: np.ndarray, weights: np.ndarray, groups: Any) -> list[Split] | None:
        if isinstance(self.cv, LeaveOneOut) or (isinstance(self.cv, str) and self.cv == "loo"):
            if np.count_nonzero(weights) < 2:
                raise ValueError("Leaving one out needs at least 2 rows with weight, but got 1 sample")
            self._require_budget(direct_bytes(len(y)), f"Leaving one out of {len(y):,} rows", "cv=5 needs less.")
            return None
        splits = listed_splits(check_cv(self.cv), y, groups)
        if not splits or not all(weights[train].any() and weights[test].any() for train, test in splits):
            raise ValueError("cv must give at least one split, each with training rows and test rows that have weight")
        return splits

    @all_or_nothing
    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Score every pair of alpha and gamma, then fit the best to all rows. `groups` goes to the splitter."""
        candidates, alphas = self._candidates(), np.asarray(self.alphas, np.float64)
        rows, targets, weights = self._training_input(X, y, sample_weight)
        splits, Y = self._splits(targets, weights, groups), targets.reshape(len(targets), -1)
        scores = np.empty((len(alphas), len(self.gammas), len(splits) if splits else 1))
        with self._working() as report:
            for g, gamma in enumerate(self.gammas):
                part = stretch(report, g / len(self.gammas), (g + 1) / len(self.gammas))
                if splits:
                    held_out = self._by_folds(rows, Y, weights, alphas, gamma, splits, part)
                else:
                    held_out = self._one_by_one(rows, Y, weights, alphas, gamma, part)
                for s, (test, predictions) in enumerate(held_out):
                    scores[:, g, s] = [self._score(each, targets[test], weights[test]) for each in predictions]
        record_grid(self, candidates, scores.reshape(len(candidates), -1))
        self.best_estimator_ = self._model(**self.best_params_).fit(X, y, sample_weight)
        self.n_iter_ = self.best_estimator_.n_iter_
        return self

    def _one_by_one(
        self, X: Matrix, Y: np.ndarray, weights: np.ndarray, alphas: np.ndarray, gamma: Any, report: Report
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        kept, blocks = np.flatnonzero(weights), self._blocks(X, gamma)

        def among_kept(rows: np.ndarray, columns: np.ndarray | None) -> np.ndarray:
            return blocks(kept[rows], None if columns is None else kept[columns])

        yield kept, leave_one_out(among_kept, np.sqrt(weights[kept]), alphas, Y[kept], report)

    def _by_folds(
        self, X: Matrix, Y: np.ndarray, weights: np.ndarray, alphas: np.ndarray, gamma: Any, splits: list[Split],
        report: Report,
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:  # fmt: skip
        """For each split, its test rows and their predictions, of shape (alphas, rows, targets)."""
        gram, tol = self._gram(X, gamma), self.tol or (1e-4 if X.dtype == np.float32 else 1e-6)
        if gram and gram.is_positive:
            iterations, budget = min(self.max_iter, _SHARED_ITERATIONS), 1e6 * self.cache_size
            found = predict_held_out(gram, Y, weights, alphas, splits, tol, iterations, budget, report)
        else:
            found = [np.full((len(alphas), len(test), Y.shape[1]), np.nan) for _, test in splits]
        for turn, ((train, test), predictions) in enumerate(zip(splits, found, strict=True)):
            for a in np.flatnonzero(np.isnan(predictions).any(axis=(1, 2))):
                fitted, new = (self._rows(X, rows, train) for rows in (train, test))
                predictions[a] = (
                    self._model(alpha=alphas[a], gamma=gamma).fit(fitted, Y[train], weights[train]).predict(new)
                )
            report((turn + 1) / len(splits))
            yield test, predictions

    def _rows(self, X: Matrix, rows: np.ndarray, train: np.ndarray) -> Matrix:
        return X[np.ix_(rows, train)] if self.kernel == "precomputed" else rows_of(X, rows)

    def _score(self, predictions: np.ndarray, y: np.ndarray, weights: np.ndarray) -> float:
        weighted = {} if (weights == 1).all() else {"sample_weight": weights}
        return get_scorer(self.scoring or "r2")(_Echo(), predictions.reshape(y.shape), y, **weighted)

    def predict(self, X: Any) -> np.ndarray:
        """By the best model."""
        check_is_fitted(self, "best_estimator_")
        return self.best_estimator_.predict(X)
