"""Pick-to-Learn around our SVC, at a fraction of the cost of refitting and predicting in every round.

The picks' Gram matrix grows by the new rows alone, and each solve starts from the last. Most rounds judge only a
shortlist: the rows that were nearly the worst when all were last judged. A row's place on it depends on that row and
the picks alone, so deleting other rows still changes nothing.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import clone

from fastlt.backends import select_backend
from fastlt.certificates.optimum import has_fixed_weights, own_scores
from fastlt.certificates.pick_to_learn import Review, review_without_model
from fastlt.estimators.kernel_machine import Evaluator
from fastlt.estimators.sample import Sample
from fastlt.estimators.svc import SVC
from fastlt.formulas.kernels import KERNEL_NAMES, Kernel
from fastlt.inputs import as_matrix, make_kernel
from fastlt.solvers import formulations, one_vs_one
from fastlt.solvers.copies import Merged
from fastlt.solvers.dual import Options, solve_dual

# A margin below this is inappropriate. Above 0, so that the final, ordinary fit agrees on the rows left out.
_THRESHOLD = 0.005
# The shortlist takes the rows whose margin is below slope * (the worst margin) + offset.
_SHORTLIST_SLOPE, _SHORTLIST_OFFSET = 0.8, 0.3
_GROWTH_BETWEEN_FULL_REVIEWS = 1.2


class WarmSVCLearner:
    """Chooses picks with warm-started machines, and ships a plain `SVC.fit` on those picks."""

    @staticmethod
    def suits(estimator: Any) -> bool:
        return type(estimator) is SVC and estimator.kernel in KERNEL_NAMES and has_fixed_weights(estimator)

    def __init__(self, estimator: SVC, sample: Sample) -> None:
        estimator._validate_params()
        self.svc, self.sample, self.X = estimator, sample, as_matrix(sample.X)
        self.backend = select_backend(estimator.device, estimator.n_jobs)
        classes, self.labels = np.unique(sample.y, return_inverse=True)
        self.class_limits = estimator.C * np.array([(estimator.class_weight or {}).get(c, 1.0) for c in classes])
        self.gram, self.gram_size = np.zeros((0, 0)), 0
        self.coefficients = np.zeros((0, 0))  # Of the picks, in scikit-learn's layout.
        self.shortlist, self.shortlist_X, self.next_full_review = np.arange(0), self.X[:0], 0.0

    def review(self, picks: np.ndarray, outside: np.ndarray) -> Review:
        classes, pick_labels = np.unique(self.labels[picks], return_inverse=True)
        if len(classes) < 2:
            return review_without_model(self.labels, picks, outside)
        X = self.X[picks]
        kernel = make_kernel(self.svc.kernel, self.svc._numeric_gamma(X), self.svc.degree, self.svc.coef0)
        model = self._train(kernel, X, pick_labels, self.class_limits[classes])
        groups = one_vs_one.coefficient_groups(np.bincount(pick_labels[model.support], minlength=len(classes)))
        evaluate = Evaluator(kernel, X[model.support], model.coefficients, groups, model.precision)
        pairs, signs = one_vs_one.own_pairs(len(classes))

        def least_margins(rows_X: Any, labels: np.ndarray) -> np.ndarray:
            # A row that wins against every other class is classified correctly.
            places = np.minimum(np.searchsorted(classes, labels), len(classes) - 1)
            scores = own_scores(evaluate, rows_X, pairs[places], self.svc.device, self.svc.n_jobs)
            margins = (signs[places] * (scores + model.machines.intercept[pairs[places]])).min(axis=1)
            return np.where(classes[places] == labels, margins, -np.inf)

        if len(picks) < self.next_full_review and len(self.shortlist):
            margins = least_margins(self.shortlist_X, self.labels[self.shortlist])
            bad = (margins < _THRESHOLD) & outside[self.shortlist]
            if bad.any():
                return Review(self.shortlist[bad], margins[bad])

        margins = least_margins(self.X, self.labels)
        # The worst margin is that of the next pick, so it too survives the deletion of other rows.
        worst = np.clip(margins[outside].min(initial=0), -1, 0)
        self.shortlist = np.flatnonzero((margins < _SHORTLIST_SLOPE * worst + _SHORTLIST_OFFSET) & outside)
        self.shortlist_X, self.next_full_review = (
            self.X[self.shortlist],
            _GROWTH_BETWEEN_FULL_REVIEWS * (len(picks) + 8),
        )
        rows = np.flatnonzero((margins < _THRESHOLD) & outside)
        return Review(rows, margins[rows], partial(self._ship, picks))

    def _ship(self, picks: np.ndarray) -> tuple[SVC, np.ndarray]:
        training = self.sample[picks]
        return clone(self.svc).fit(training.X, training.y), picks

    def _train(self, kernel: Kernel, X: Any, labels: np.ndarray, class_limits: np.ndarray) -> one_vs_one.Model:
        svc, start = self.svc, np.zeros((len(class_limits) - 1, len(labels)))
        if len(self.coefficients) == len(start):  # A new class changes the layout.
            start[:, : self.coefficients.shape[1]] = self.coefficients
        gram = self._extended_gram(kernel, X)
        solver_kernel, matrix = (kernel, X) if gram is None else (None, gram)
        options = Options(svc.tol, None if svc.max_iter == -1 else svc.max_iter, svc.shrinking, 1e6 * svc.cache_size)

        def solve(sides: Sequence[formulations.Sides], limits: np.ndarray, _: Any) -> Any:
            problems = formulations.classification(sides, limits, svc._intercept_weight())
            first, second = (np.repeat([labels[pair[i][0]] for pair in sides], problems.sizes) for i in (0, 1))
            problems = problems._replace(start=start[np.where(problems.linear > 0, second - 1, first), problems.rows])
            found = solve_dual(self.backend, solver_kernel, matrix, problems, options)
            return problems, found.beta, one_vs_one.Machines(found.offsets[:, 0], *[found.steps] * 5), np.float32

        model = one_vs_one.train(labels, len(class_limits), Merged(np.arange(len(labels)), class_limits[labels]), solve)
        self.coefficients = np.zeros_like(start)
        self.coefficients[:, model.support] = model.coefficients
        return model

    def _extended_gram(self, kernel: Kernel, X: Any) -> np.ndarray | None:
        """Return the picks' Gram matrix, padded with zeros; None if the kernel changes or it outgrows `cache_size`."""
        known, size, capacity = self.gram_size, X.shape[0], int(np.sqrt(1e6 * self.svc.cache_size / 8))
        if self.svc.gamma == "scale" or size > capacity:
            self.gram = np.zeros((0, 0))
            return None
        if size > len(self.gram):
            self.gram = np.pad(self.gram, (0, min(capacity, size + size // 4) - len(self.gram)))
        self.gram[:size, known:size] = self.backend.gram(kernel, X, X[known:], np.float64)
        self.gram[known:size, :known], self.gram_size = self.gram[:known, known:size].T, size
        return self.gram
