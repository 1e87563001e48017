"""What `SVC` and `NuSVC` share: a machine for each pair of classes, their votes, and probabilities."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import check_random_state
from sklearn.utils._param_validation import StrOptions
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import _num_samples

from fastlt.backends.blocks.rows import rows_of
from fastlt.backends.dual import DualProblems
from fastlt.backends.interface import Matrix
from fastlt.backends.placement import answers_in_kind
from fastlt.estimators.conventions import (
    ScoresOnHost,
    all_or_nothing,
    checked_class_weights,
    checked_weights,
    encoded_labels,
    progress_bar,
)
from fastlt.estimators.kernel_machine import KernelMachine
from fastlt.limits import require_memory
from fastlt.solvers import one_vs_one
from fastlt.solvers.calibration import class_probabilities, fit_sigmoid
from fastlt.solvers.copies import Merged, find_originals
from fastlt.solvers.dual import DualSolution
from fastlt.solvers.formulations import Sides
from fastlt.solvers.one_vs_one import Machines, Model, class_members, class_pairs, coefficient_groups, tally

_CALIBRATION_FOLDS = 5
Report = Callable[[float], None] | None


def _stretch_of(report: Report, first: float, last: float) -> Report:
    return None if report is None else lambda share: report(first + share * (last - first))


def has_probabilities(estimator: Any) -> bool:
    if not estimator.probability:
        raise AttributeError("predict_proba is not available when probability=False")
    return True


class KernelClassifier(ScoresOnHost, ClassifierMixin, KernelMachine):
    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **KernelMachine._parameter_constraints,
        "probability": ["boolean"],
        "class_weight": [StrOptions({"balanced"}), dict, None],
        "decision_function_shape": [StrOptions({"ovr", "ovo"})],
        "break_ties": ["boolean"],
        "random_state": ["random_state"],
    }

    def _limits(self, weights: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """The bound on each row's coefficient."""
        raise NotImplementedError

    def _solve_pairs(
        self, X: Matrix, pairs: Sequence[Sides], limits: np.ndarray, report: Report
    ) -> tuple[DualProblems, DualSolution, Any]:
        """The problems, their solution with the intercept as offsets[:, 0], and the tolerance that it was held to."""
        raise NotImplementedError

    def _labelled_input(self, X: Any, y: Any) -> tuple[Matrix, np.ndarray, np.ndarray]:
        """As `_training_input`, and each row's place in `classes_`."""
        X, y = self._training_input(X, y)
        self.classes_, labels = encoded_labels(y)
        if (classes := len(self.classes_)) < 2:
            raise ValueError(f"The number of classes has to be greater than one; got {classes} class")
        require_memory(
            16.0 * classes * len(y) + 100.0 * classes**2,
            f"A machine for each pair of {classes:,} classes",
            "If y is a quantity, use a regressor.",
        )
        return X, y, labels

    def _with_class_weights(self, weights: np.ndarray, labels: np.ndarray) -> np.ndarray:
        weighted = weights * self.class_weight_[labels]
        if np.count_nonzero(np.bincount(labels, weighted)) < 2:
            raise ValueError("Fewer than two classes have rows whose sample_weight and class_weight are above zero")
        return weighted

    @all_or_nothing
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train a machine for each pair of classes. X is (n, d), or the (n, n) Gram matrix if it is precomputed."""
        X, y, labels = self._labelled_input(X, y)
        weights = checked_weights(sample_weight, len(y))
        self.class_weight_ = checked_class_weights(self.class_weight, self.classes_, y)
        limits = self._limits(self._with_class_weights(weights, labels), labels)
        originals = find_originals(None if self._kernel is None else X, labels, self.n_jobs)

        with self._checkpointing(X, labels, weights, limits), progress_bar(self.verbose, type(self).__name__) as report:
            share = 1 / _CALIBRATION_FOLDS if self.probability else 1.0
            model = self._train(X, labels, Merged(originals, limits), _stretch_of(report, 0, share))
            self.probA_, self.probB_, fits = np.empty(0), np.empty(0), [model.machines]
            self._weighted_classes = np.bincount(labels, limits) > 0
            if self.probability:
                fits += self._calibrate(X, labels, originals, limits, weights, _stretch_of(report, share, 1))

        self._set_model(X, labels, model)
        self._record_convergence(
            np.concatenate([fit.excess for fit in fits]), np.concatenate([fit.steps for fit in fits])
        )
        return self

    def _set_model(self, X: Matrix, labels: np.ndarray, model: Model) -> None:
        classes = len(self.classes_)
        sign, machines = -1 if classes == 2 else 1, model.machines  # a lone machine is positive for the second class
        self.n_support_ = np.bincount(labels[model.support], minlength=classes).astype(np.int32)
        self._set_expansion(
            X, model.support, sign * model.coefficients, coefficient_groups(self.n_support_), model.precision
        )
        self.intercept_, self.n_iter_ = sign * machines.intercept, machines.steps
        self._record_optimum(machines.objective, machines.gap, machines.norm_squared)

    def _train(self, X: Matrix, labels: np.ndarray, merged: Merged, report: Report) -> Model:
        def solve(pairs: Sequence[Sides], limits: np.ndarray, stretch: tuple[float, float]) -> Any:
            problems, found, tol = self._solve_pairs(X, pairs, limits, _stretch_of(report, *stretch))
            machines = Machines(
                found.offsets[:, 0], found.steps, found.violation / tol, found.objective, found.gap, found.norm_squared
            )
            return problems, found.beta, machines, found.precision

        return one_vs_one.train(labels, len(self.classes_), merged, solve)

    def _calibrate(
        self,
        X: Matrix,
        labels: np.ndarray,
        originals: np.ndarray,
        limits: np.ndarray,
        weights: np.ndarray,
        report: Report,
    ) -> list[Machines]:
        """Fit each pair's sigmoid to decision values from stratified cross-validation."""
        classes, (first, second) = len(self.classes_), class_pairs(len(self.classes_))
        shuffled = check_random_state(self.random_state).permutation(np.flatnonzero(limits))
        members = class_members(labels, self._checkpoint.first_draw(shuffled), classes)
        dealt, scores, fits = np.concatenate(members), np.empty((len(labels), classes - 1)), []
        own_pairs = one_vs_one.own_pairs(classes)[0]
        for fold in range(min(_CALIBRATION_FOLDS, len(dealt))):
            held_out, fold_limits = dealt[fold::_CALIBRATION_FOLDS], limits.copy()
            fold_limits[held_out] = 0
            stretch = _stretch_of(report, fold / _CALIBRATION_FOLDS, (fold + 1) / _CALIBRATION_FOLDS)
            model = self._train(X, labels, Merged(originals, fold_limits), stretch)
            groups = coefficient_groups(np.bincount(labels[model.support], minlength=classes))
            evaluate = self._evaluator_for(X, model.support, model.coefficients, groups, model.precision)
            for rows in np.array_split(held_out, min(len(held_out), 1 + len(held_out) * len(first) // 2**21)):
                values = evaluate(rows_of(X, rows), self.device_, self.n_jobs) + model.machines.intercept
                scores[rows] = np.take_along_axis(values, own_pairs[labels[rows]], axis=1)
            fits.append(model.machines)
        sigmoids = np.zeros((2, len(first)))
        for pair in np.flatnonzero(self._weighted_classes[first] & self._weighted_classes[second]):
            i, j = first[pair], second[pair]
            rows = np.concatenate([members[i], members[j]])
            positive = labels[rows] == i
            sigmoids[:, pair] = fit_sigmoid(scores[rows, np.where(positive, j - 1, i)], positive, weights[rows])
        self.probA_, self.probB_ = sigmoids
        return fits

    def _one_vs_rest(self, scores: np.ndarray) -> np.ndarray:
        """Votes, with ties broken by the summed decision values squeezed into (-1/3, 1/3)."""
        classes = len(self.classes_)
        confidence = tally(scores, -scores, classes)
        return tally(scores >= 0, scores < 0, classes) + confidence / (3 * (abs(confidence) + 1))

    @answers_in_kind
    def decision_function(self, X: Any) -> np.ndarray:
        """Shape (n,) for two classes; else (n, classes), or (n, pairs) if `decision_function_shape` is "ovo"."""
        blocks: list[np.ndarray] = []
        for scores in self._score_blocks(X):
            if not blocks and self.decision_function_shape == "ovo":  # the blocks, and then their concatenation
                size = 16.0 * _num_samples(X) * scores.shape[1]
                require_memory(size, "A score for each row and pair of classes", "Pass fewer rows at a time.")
            if len(self.classes_) == 2:
                blocks.append(scores[:, 0])
            else:
                blocks.append(self._one_vs_rest(scores) if self.decision_function_shape == "ovr" else scores)
        return np.concatenate(blocks)

    @answers_in_kind
    def predict(self, X: Any) -> np.ndarray:
        """The class with most votes. A tie goes to the first, or with `break_ties` to the most confident."""
        if self.break_ties and self.decision_function_shape == "ovo":
            raise ValueError("break_ties must be False when decision_function_shape is 'ovo'")
        winners = []
        for scores in self._score_blocks(X):
            if len(self.classes_) == 2:
                winners.append((scores[:, 0] >= 0).view(np.uint8))
            else:
                votes = (
                    self._one_vs_rest(scores) if self.break_ties else tally(scores > 0, scores <= 0, len(self.classes_))
                )
                winners.append(votes.argmax(axis=1))
        return self.classes_.take(np.concatenate(winners))

    @available_if(has_probabilities)
    @answers_in_kind
    def predict_proba(self, X: Any) -> np.ndarray:
        """Calibrated probabilities. As in scikit-learn, `predict` goes by votes and may choose another class."""
        if not getattr(self, "probA_", np.empty(0)).size:
            raise NotFittedError("predict_proba needs a fit with probability=True")
        classes, present = len(self.classes_), self._weighted_classes
        first, second = class_pairs(classes)
        pairs, blocks = present[first] & present[second], []
        for scores in self._score_blocks(X, per_row=4 * classes**2):
            scores = -scores if classes == 2 else scores[:, pairs]
            blocks.append(np.zeros((len(scores), classes)))
            blocks[-1][:, present] = class_probabilities(
                scores, self.probA_[pairs], self.probB_[pairs], int(present.sum())
            )
        return np.concatenate(blocks)

    @available_if(has_probabilities)
    @answers_in_kind
    def predict_log_proba(self, X: Any) -> np.ndarray:
        with np.errstate(divide="ignore"):  # a class without weight has probability 0
            return np.log(self.predict_proba(X))
