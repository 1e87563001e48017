"""Cross-validated choice of an SVC's C and gamma."""

import copy
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import check_scoring, get_scorer_names
from sklearn.model_selection import check_cv
from sklearn.utils._param_validation import StrOptions
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from fastlt.backends import select_backend
from fastlt.backends.blocks.rows import rows_of
from fastlt.backends.cpu.team import thread_count
from fastlt.backends.dual import DualProblems
from fastlt.backends.interface import Matrix
from fastlt.estimators.conventions import (
    ScoresOnHost,
    all_or_nothing,
    checked_class_weights,
    checked_weights,
    progress_bar,
    store_parameters,
)
from fastlt.estimators.grid_results import listed_splits, record_grid, require_values
from fastlt.estimators.kernel_classifier import Report, has_probabilities
from fastlt.estimators.svc import SVC
from fastlt.solvers import formulations
from fastlt.solvers.copies import Merged, find_originals
from fastlt.solvers.dual import DualSolution, float32_suffices, largest_kernel_value
from fastlt.solvers.formulations import Sides
from fastlt.solvers.warm_starts import start_from

_OWN_PARAMETERS = ("Cs", "gammas", "cv", "scoring")
_SVC_ONLY = ("C", "gamma", "checkpoint", "checkpoint_every")
_STORED_GRAM_FROM = 64  # features; below this, computing a kernel value is about as fast as fetching it
_MOST_PATHS_AT_ONCE = 4  # more would queue for the interpreter's lock
_LONG_STEPS = 1e11  # rows * entries of X; from here a fit fills every core, and Ctrl-C must reach it directly


class _Sample(NamedTuple):
    X: Matrix
    y: np.ndarray
    labels: np.ndarray
    weights: np.ndarray
    originals: np.ndarray


class _PathSVC(SVC):
    """One fold's models at rising C. Rows outside the fold have no weight, so that they need no copy of X."""

    def on_fold(self, sample: _Sample, train: np.ndarray, gamma: float | str, gram: np.ndarray | None) -> Self:
        """A copy, with the settings that an `SVC` would derive from these rows alone."""
        model, labels = copy.copy(self), sample.labels
        model.gamma, model._rows = gamma, sample.X if gram is None else gram
        model._choose_kernel(rows_of(sample.X, train) if gamma == "scale" and self._kernel else sample.X)
        if gram is not None:
            model._kernel = None
        model.__dict__.pop("feature_names_in_", None)
        model._fit_rows, model.n_features_in_ = None, model._rows.shape[1]
        known = np.unique(labels[train]) if self.class_weight == "balanced" else slice(None)
        model.class_weight_ = np.ones(len(self.classes_))
        targets = sample.y[train] if self.class_weight == "balanced" else sample.y
        model.class_weight_[known] = checked_class_weights(self.class_weight, self.classes_[known], targets)
        model._weights = model._with_class_weights(sample.weights * np.bincount(train, minlength=len(labels)), labels)
        return model

    def along(self, Cs: Iterable[float], sample: _Sample, report: Report) -> Iterator[float]:
        """Becomes the model of each C in turn, and yields its largest violation as a multiple of tol."""
        self._earlier: list[tuple[float, DualProblems, DualSolution]] = []  # for each batch of pairs
        for C in Cs:
            self.C, self._batches_done = C, 0
            model = self._train(self._rows, sample.labels, Merged(sample.originals, C * self._weights), report)
            self._set_model(self._rows, sample.labels, model)
            yield float(model.machines.excess.max())

    def _solve_pairs(
        self, X: Matrix, pairs: Sequence[Sides], limits: np.ndarray, report: Report
    ) -> tuple[DualProblems, DualSolution, Any]:
        problems, gradient = formulations.classification(pairs, limits, self._intercept_weight()), None
        batch, self._batches_done = self._batches_done, self._batches_done + 1
        if batch < len(self._earlier):
            C, earlier, found = self._earlier[batch]
            problems, gradient = start_from(problems, earlier, found, self.C / C)
        found = self._solve(X, problems, self.tol, report, gradient)
        self._earlier[batch : batch + 1] = [(self.C, problems, found)]
        return problems, found, self.tol


def _run_all(jobs: Sequence[Callable[[Report], None]], at_once: int) -> None:
    """Each job reports its progress often, which is where it stops if another has failed or Ctrl-C was pressed."""
    if at_once == 1:
        for job in jobs:
            job(None)
        return
    stop = threading.Event()

    def unless_stopped(_share: float) -> None:
        if stop.is_set():
            raise CancelledError

    with ThreadPoolExecutor(at_once, "fastlt") as pool:
        try:
            list(pool.map(lambda job: job(unless_stopped), jobs))
        finally:
            stop.set()


class SVCCV(ScoresOnHost, ClassifierMixin, BaseEstimator):
    """`GridSearchCV` around `SVC`, with the same scores and attributes, that shares work across the grid.

    Parameters
    ----------
    Cs : sequence of float
    gammas : sequence of float, "scale" or "auto"
    cv, scoring
        As in `GridSearchCV`, for one metric that needs no probabilities. `sample_weight` reaches the fits and the
        scores.

    The others are those of `SVC`, without checkpoints. `probability` applies to the best model alone.

    Attributes
    ----------
    best_estimator_ : SVC
        Fitted to all rows. It makes the predictions.
    best_params_, best_score_, best_index_, cv_results_, n_splits_
    """

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **{name: rule for name, rule in SVC._parameter_constraints.items() if name not in _SVC_ONLY},
        "Cs": ["array-like"],
        "gammas": ["array-like"],
        "cv": ["cv_object"],
        "scoring": [StrOptions(set(get_scorer_names())), callable, None],
    }

    def __init__(
        self,
        *,
        Cs: Sequence[float] = (0.1, 1.0, 10.0, 100.0),
        gammas: Sequence[float | str] = ("scale",),
        cv: Any = None,
        scoring: Any = None,
        kernel: Any = "rbf",
        degree: int = 3,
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
    ) -> None:
        store_parameters(locals())

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags = SVC(kernel=self.kernel).__sklearn_tags__().input_tags
        return tags

    def _shared_parameters(self) -> dict[str, Any]:
        return {name: value for name, value in self.get_params(deep=False).items() if name not in _OWN_PARAMETERS}

    def _candidates(self) -> list[dict[str, Any]]:
        require_values(self.Cs, "Cs")
        require_values(self.gammas, "gammas")
        candidates = [{"C": C, "gamma": gamma} for C in self.Cs for gamma in self.gammas]
        for candidate in candidates:
            SVC(**candidate)._validate_params()
            if np.isinf(candidate["C"]):
                raise ValueError("Cs must be finite")
        return candidates

    @all_or_nothing
    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Score every pair of C and gamma, then fit the best to all rows. `groups` goes to the splitter."""
        candidates, template = self._candidates(), _PathSVC(gamma=1.0, **self._shared_parameters())
        rows, targets, labels = template._labelled_input(X, y)
        originals = find_originals(None if template._kernel is None else rows, labels, self.n_jobs)
        sample = _Sample(rows, targets, labels, checked_weights(sample_weight, len(labels)), originals)
        splits = listed_splits(check_cv(self.cv, targets, classifier=True), targets, groups)
        if not splits or not all(len(train) and len(test) for train, test in splits):
            raise ValueError("cv must give at least one split, each with training rows and test rows")
        record_grid(self, candidates, self._search(template, sample, splits).reshape(len(candidates), -1))
        self.best_estimator_ = SVC(**self.best_params_, **self._shared_parameters()).fit(X, y, sample_weight)
        for name in ("classes_", "n_features_in_", "feature_names_in_", "n_iter_", "device_"):
            self.__dict__.pop(name, None)
            if hasattr(self.best_estimator_, name):
                setattr(self, name, getattr(self.best_estimator_, name))
        return self

    def _search(self, template: _PathSVC, sample: _Sample, splits: Sequence[Any]) -> np.ndarray:
        """Scores of shape (Cs, gammas, splits)."""
        X, (Cs, places) = sample.X, np.unique(np.asarray(self.Cs, np.float64), return_inverse=True)
        scores, excess = np.empty((2, len(Cs), len(self.gammas), len(splits)))
        threads, small = thread_count(self.n_jobs), template.device_ == "cpu" and X.shape[0] * X.size < _LONG_STEPS
        at_once = min(threads, _MOST_PATHS_AT_ONCE) if small else 1
        template.n_jobs = -(-threads // at_once)
        template.cache_size /= _MOST_PATHS_AT_ONCE if small else 1  # not at_once, lest scores depend on the threads
        finished = iter(range(1, scores.size + 1))

        def follow_path(g: int, s: int, gram: np.ndarray | None, report: Report) -> None:
            train, test = splits[s]
            model = template.on_fold(sample, train, self.gammas[g], gram)
            held_out = model._rows[test] if callable(self.scoring) else rows_of(model._rows, test)
            for c, violation in enumerate(model.along(Cs, sample, report)):
                scores[c, g, s] = self._score(model, held_out, sample.y[test], sample.weights[test])
                excess[c, g, s] = violation
                if show:
                    show(next(finished) / scores.size)

        def paths(g: int, gram: np.ndarray | None = None) -> list[Callable[[Report], None]]:
            return [partial(follow_path, g, s, gram) for s in range(len(splits))]

        with progress_bar(self.verbose, "SVCCV") as show:
            if self._may_store_gram(template, X):
                for g, gamma in enumerate(self.gammas):
                    _run_all(paths(g, self._gram(template, sample, gamma, Cs[-1])), at_once)
            else:  # the last gamma is usually the largest and slowest, so it is best begun first
                _run_all([job for g in reversed(range(len(self.gammas))) for job in paths(g)], at_once)
        if unfinished := np.count_nonzero(excess > 1):
            warnings.warn(
                f"Solver terminated early in {unfinished} of {excess.size} fits. Scale the data, for example with "
                "StandardScaler, or lower Cs, or raise tol or max_iter.",
                ConvergenceWarning,
                stacklevel=4,
            )
        return scores[places]

    def _may_store_gram(self, template: _PathSVC, X: Matrix) -> bool:
        return (
            template.device_ == "cpu"
            and template._kernel is not None
            and template._kernel.name != "linear"
            and not callable(self.scoring)  # which must be shown the real rows
            and (X.nnz * 4 / X.shape[0] if sparse.issparse(X) else X.shape[1]) >= _STORED_GRAM_FROM
        )

    def _gram(self, template: _PathSVC, sample: _Sample, gamma: float | str, largest_C: float) -> np.ndarray | None:
        """One Gram matrix for all folds and values of C, if it is the same for all and fits in `cache_size`."""
        if gamma == "scale":
            return None
        X = sample.X
        model = template.on_fold(sample, np.arange(X.shape[0]), gamma, None)
        box_width = largest_C * float(model._weights.max())
        largest = largest_kernel_value(model._kernel, X)
        precision = np.float32 if float32_suffices(model._kernel, largest, box_width, self.tol) else np.float64
        if model._kernel is None or X.shape[0] ** 2 * np.dtype(precision).itemsize > 1e6 * self.cache_size:
            return None
        return select_backend(self.device, self.n_jobs, X).gram(model._kernel, X, None, precision)

    def _score(self, model: SVC, X: Matrix, y: np.ndarray, weights: np.ndarray) -> float:
        if self.scoring is None:
            return float(np.average(model.predict(X) == y, weights=weights))
        weighted = {} if (weights == 1).all() else {"sample_weight": weights}
        return check_scoring(model, self.scoring)(model, X, y, **weighted)

    def _best(self) -> SVC:
        check_is_fitted(self, "best_estimator_")
        return self.best_estimator_

    def decision_function(self, X: Any) -> np.ndarray:
        return self._best().decision_function(X)

    def predict(self, X: Any) -> np.ndarray:
        return self._best().predict(X)

    @available_if(has_probabilities)
    def predict_proba(self, X: Any) -> np.ndarray:
        return self._best().predict_proba(X)

    @available_if(has_probabilities)
    def predict_log_proba(self, X: Any) -> np.ndarray:
        return self._best().predict_log_proba(X)
