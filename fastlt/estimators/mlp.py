"""Multi-layer perceptrons: their targets and their predictions."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse
from scipy.special import log_expit, log_softmax
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import column_or_1d
from sklearn.utils._param_validation import StrOptions
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import is_multilabel, type_of_target

from fastlt.backends.network import Examples
from fastlt.backends.placement import answers_in_kind, to_host
from fastlt.estimators.conventions import (
    ScoresOnHost,
    all_or_nothing,
    as_public_sparse,
    checked_class_weights,
    checked_sample,
    checked_weights,
    encoded_labels,
    store_parameters,
)
from fastlt.estimators.mlp_fitting import MLP
from fastlt.formulas.layers import OUTPUTS


def _checked_examples(estimator: MLP, X: Any, y: Any, sample_weight: Any, reset: bool, **options: Any) -> Examples:
    """The targets are still as the user gave them: a vector, or a dense matrix of several columns."""
    X, y = checked_sample(estimator, X, y, reset=reset, multi_output=True, **options)
    y = y.toarray() if sparse.issparse(y) else y
    if y.ndim == 2 and y.shape[1] == 1:
        y = column_or_1d(y, warn=True)
    return Examples(X, y, None if sample_weight is None else checked_weights(sample_weight, len(y)))


class MLPClassifier(ScoresOnHost, ClassifierMixin, MLP):
    """A dense network for binary, multiclass or multilabel targets: a drop-in for scikit-learn's `MLPClassifier`.

    It has that class's parameters and fitted attributes, and these besides.

    Parameters
    ----------
    activation : {"identity", "logistic", "tanh", "relu", "leaky_relu", "swish"}
        The last two take `leaky_slope` and `swish_beta`.
    solver : {"adam", "sgd", "adagrad", "rmsprop", "gd", "lbfgs"}
        "rmsprop" forgets at the rate 1 - `rho`. "gd" is "sgd" on all rows, until the gradient's norm is at most `tol`.
    learning_rate : {"constant", "invscaling", "adaptive", "step"}
        "step" multiplies the rate by `step_factor` every `step_epochs` epochs.
    dropout : float
        The probability that a hidden unit is dropped in training.
    sampling : {"permutation", "replacement"}
        How an epoch draws its n rows.
    average : bool or int
        Return the mean of the weights over the steps; an integer starts it once that many rows have been seen.
    class_weight : dict, "balanced" or None
    device : {"cpu", "cuda"} or None
    n_jobs : int or None
        Threads; None is every core allowed. The result does not depend on it.
    """

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **MLP._parameter_constraints,
        "class_weight": [StrOptions({"balanced"}), dict, None],
    }

    def __init__(
        self,
        hidden_layer_sizes: Any = (100,),
        activation: str = "relu",
        *,
        solver: str = "adam",
        alpha: float = 0.0001,
        batch_size: int | str = "auto",
        learning_rate: str = "constant",
        learning_rate_init: float = 0.001,
        power_t: float = 0.5,
        max_iter: int = 200,
        shuffle: bool = True,
        random_state: Any = None,
        tol: float = 1e-4,
        verbose: int = False,
        warm_start: bool = False,
        momentum: float = 0.9,
        nesterovs_momentum: bool = True,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        n_iter_no_change: float = 10,
        max_fun: int = 15000,
        leaky_slope: float = 0.01,
        swish_beta: float = 1.0,
        dropout: float = 0.0,
        sampling: str = "permutation",
        average: int = False,
        rho: float = 0.9,
        step_epochs: int = 10,
        step_factor: float = 0.1,
        class_weight: Any = None,
        device: str | None = None,
        n_jobs: int | None = None,
    ) -> None:
        store_parameters(locals())

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _loss_name(self) -> str:
        return "log_loss" if self.n_outputs_ > 1 and not self._is_multilabel else "binary_log_loss"

    def _examples(self, X: Any, y: Any, sample_weight: Any, *, reset: bool, classes: Any = None) -> Examples:
        sparse_labels = sparse.issparse(y)
        X, y, weights = _checked_examples(self, X, y, sample_weight, reset)
        if y.ndim == 2 and not is_multilabel(y):
            raise ValueError(f"y must hold one label a row, or a matrix of 0 and 1; its kind is {type_of_target(y)}")
        if y.ndim == 2:
            present, labels = np.arange(y.shape[1]), y == y.max(initial=1)
        else:  # labels that must be among known classes need no check of their kind, which would outlast a small step
            present, labels = encoded_labels(y) if reset or y.dtype == object else np.unique(y, return_inverse=True)
        if reset:
            self._is_multilabel, self._sparse_labels = y.ndim == 2, sparse_labels
            self.classes_ = present if classes is None or y.ndim == 2 else encoded_labels(column_or_1d(classes))[0]
            self.n_outputs_ = len(self.classes_) if len(self.classes_) > 2 or y.ndim == 2 else 1
        if self._is_multilabel != (y.ndim == 2) or (y.ndim == 2 and y.shape[1] != self.n_outputs_):
            raise ValueError(f"y of shape {y.shape} is not of the kind that this model was trained on")
        if self._is_multilabel:
            if self.class_weight is not None:
                raise ValueError("class_weight needs one label a row; for multilabel targets use sample_weight")
            return Examples(X, labels, weights)
        if not set(present.tolist()) <= set(self.classes_.tolist()):
            raise ValueError(
                f"`y` has classes not in `self.classes_`. `self.classes_` has {self.classes_}, `y` has {present}."
            )
        if len(present) < len(self.classes_):
            labels = np.searchsorted(self.classes_, present)[labels]
        if self.class_weight is not None:
            by_class = np.zeros(len(self.classes_))
            known = present if self.class_weight == "balanced" else self.classes_
            by_class[np.searchsorted(self.classes_, known)] = checked_class_weights(self.class_weight, known, y)
            weights = by_class[labels] * (1.0 if weights is None else weights)
        return Examples(X, labels[:, None], weights)

    def _check_warm_start(self, examples: Examples) -> None:
        if not self._is_multilabel and len(np.unique(examples.targets)) < len(self.classes_):
            raise ValueError(f"warm_start needs `y` to have the same classes as in the previous fit, {self.classes_}")

    @available_if(MLP._is_incremental)
    @all_or_nothing
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, classes: Any = None) -> Self:
        """Train for one epoch, going on from the last call. The first call needs all `classes`."""
        is_first = not self.__sklearn_is_fitted__()
        classes = to_host(classes)
        if is_first and classes is None:
            raise ValueError("classes must be passed on the first call to partial_fit.")
        if not is_first and classes is not None and not np.array_equal(np.unique(classes), self.classes_):
            raise ValueError(
                f"`classes={classes!r}` is not the same as on last call to partial_fit, was: {self.classes_!r}"
            )
        if self.class_weight == "balanced":
            raise ValueError(
                "class_weight='balanced' would differ from call to call: give partial_fit a dict of weights"
            )
        return self._partial_fit(self._examples(X, y, sample_weight, reset=is_first, classes=classes))

    def _decisions(self, predict: Callable[[str], np.ndarray]) -> np.ndarray:
        """In the form of the training targets."""
        if self._loss_name() == "log_loss":
            return predict("argmax")[:, None]
        return (predict("identity") > 0) & (len(self.classes_) > 1)

    def _validation_score(self, predict: Callable[[str], np.ndarray], validation: Examples) -> float:
        return float(
            np.average((self._decisions(predict) == validation.targets).all(axis=1), weights=validation.weights)
        )

    @answers_in_kind
    def predict(self, X: Any) -> Any:
        """The most probable class of each row; for multilabel targets, a matrix of 0 and 1."""
        self._require_fit()
        decisions = self._decisions(lambda output: self._outputs(X, output))
        if not self._is_multilabel:
            return self.classes_.take(decisions[:, 0])
        return as_public_sparse(decisions.astype(int)) if self._sparse_labels else decisions.astype(int)

    @answers_in_kind
    def predict_proba(self, X: Any) -> np.ndarray:
        """Shape (n, classes). For multilabel targets, each label's own probability."""
        self._require_fit()
        probabilities = self._outputs(X, self.out_activation_)
        if len(self.classes_) == 1:
            return np.ones_like(probabilities)
        return probabilities if self.n_outputs_ > 1 else np.concatenate([1 - probabilities, probabilities], axis=1)

    @answers_in_kind
    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The logarithm of `predict_proba`, finite even where that rounds to zero."""
        self._require_fit()
        scores = self._outputs(X, "identity")
        if self.out_activation_ == "softmax":
            return log_softmax(scores, axis=1)
        if len(self.classes_) == 1:
            return np.zeros_like(scores)
        return log_expit(scores if self.n_outputs_ > 1 else np.concatenate([-scores, scores], axis=1))


class MLPRegressor(ScoresOnHost, RegressorMixin, MLP):
    """A dense network for one or several numeric targets: a drop-in for scikit-learn's `MLPRegressor`.

    It has that class's parameters and fitted attributes, and the extra ones of `MLPClassifier` but `class_weight`.
    """

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **MLP._parameter_constraints,
        "loss": [StrOptions({"squared_error", "poisson"})],
    }

    def __init__(
        self,
        loss: str = "squared_error",
        hidden_layer_sizes: Any = (100,),
        activation: str = "relu",
        *,
        solver: str = "adam",
        alpha: float = 0.0001,
        batch_size: int | str = "auto",
        learning_rate: str = "constant",
        learning_rate_init: float = 0.001,
        power_t: float = 0.5,
        max_iter: int = 200,
        shuffle: bool = True,
        random_state: Any = None,
        tol: float = 1e-4,
        verbose: int = False,
        warm_start: bool = False,
        momentum: float = 0.9,
        nesterovs_momentum: bool = True,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        n_iter_no_change: float = 10,
        max_fun: int = 15000,
        leaky_slope: float = 0.01,
        swish_beta: float = 1.0,
        dropout: float = 0.0,
        sampling: str = "permutation",
        average: int = False,
        rho: float = 0.9,
        step_epochs: int = 10,
        step_factor: float = 0.1,
        device: str | None = None,
        n_jobs: int | None = None,
    ) -> None:
        store_parameters(locals())

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        tags.target_tags.positive_only = self.loss == "poisson"
        return tags

    def _loss_name(self) -> str:
        return self.loss

    def _examples(self, X: Any, y: Any, sample_weight: Any, *, reset: bool) -> Examples:
        X, y, weights = _checked_examples(self, X, y, sample_weight, reset, y_numeric=True)
        targets = np.asarray(y, np.float64).reshape(len(y), -1)
        if reset:
            self.n_outputs_ = targets.shape[1]
        if targets.shape[1] != self.n_outputs_:
            raise ValueError(f"y has {targets.shape[1]} outputs, but this model has {self.n_outputs_}")
        if self.loss == "poisson" and targets.min() < 0:
            raise ValueError("loss='poisson' needs targets y >= 0")
        return Examples(X, targets, weights)

    @available_if(MLP._is_incremental)
    @all_or_nothing
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train for one epoch, going on from the last call."""
        return self._partial_fit(self._examples(X, y, sample_weight, reset=not self.__sklearn_is_fitted__()))

    def _validation_score(self, predict: Callable[[str], np.ndarray], validation: Examples) -> float:
        if len(validation.targets) < 2:
            raise ValueError("The validation set is too small: its R squared needs two rows")
        predicted = predict(OUTPUTS[self.loss])
        if not np.isfinite(predicted).all():
            return np.nan
        with np.errstate(over="ignore"):
            return float(r2_score(validation.targets, predicted, sample_weight=validation.weights))

    @answers_in_kind
    def predict(self, X: Any) -> np.ndarray:
        """Shape (n,) for one output, else (n, outputs)."""
        self._require_fit()
        predicted = self._outputs(X, self.out_activation_)
        return predicted[:, 0] if predicted.shape[1] == 1 else predicted
