"""What all estimators do alike: check their input, report progress, and survive a failed fit."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from numbers import Integral, Real
from typing import Any, TypeVar

import numpy as np
from scipy import sparse
from sklearn import get_config
from sklearn.base import is_classifier
from sklearn.utils._param_validation import Interval, StrOptions, validate_parameter_constraints
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import _check_sample_weight, check_X_y, validate_data

from fastlt.backends.interface import Matrix
from fastlt.backends.placement import is_dask, is_indirect, is_on_gpu, to_host
from fastlt.inputs import as_matrix, is_clean, tidy, within_reach

Fit = TypeVar("Fit", bound=Callable[..., Any])

BACKEND_CONSTRAINTS: dict[str, list[Any]] = {
    "device": [StrOptions({"cpu", "cuda"}), None],
    "n_jobs": [Interval(Integral, 1, None, closed="left"), Interval(Integral, None, -1, closed="right"), None],
}
POSITIVE = Interval(Real, 0, None, closed="neither")
_MATRIX = {"accept_sparse": "csr", "dtype": (np.float64, np.float32), "order": "C"}


class ScoresOnHost:
    """Goes before scikit-learn's mixin, whose metrics cannot read an array on a GPU."""

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Accuracy for a classifier, and R^2 for a regressor."""
        if is_dask(X):  # the metrics would compute the predictions several times
            from sklearn.metrics import accuracy_score, r2_score

            metric, answers = accuracy_score if is_classifier(self) else r2_score, self.predict(X)  # type: ignore[attr-defined]
            return float(metric(to_host(y), answers.compute(), sample_weight=to_host(sample_weight)))
        X = as_matrix(X) if is_on_gpu(X) else X  # predictions for a `Matrix` come back as NumPy arrays
        return super().score(X, to_host(y), to_host(sample_weight))  # type: ignore[misc]


def store_parameters(arguments: dict[str, Any]) -> None:
    """The whole of an estimator's `__init__`, given its `locals()`: scikit-learn wants each stored under its name."""
    vars(arguments["self"]).update({name: value for name, value in arguments.items() if name != "self"})


@cache
def _defaults(kind: type) -> dict[str, Any]:
    return {name: parameter.default for name, parameter in inspect.signature(kind).parameters.items()}


def check_parameters(estimator: Any) -> None:
    """scikit-learn's check, of the values that are not defaults: all of them would take a quarter of a small fit."""
    rules, defaults = estimator._parameter_constraints, _defaults(type(estimator))  # type: ignore[arg-type]
    chosen = {name: v for name, v in vars(estimator).items() if name in rules and v is not defaults.get(name, rules)}
    validate_parameter_constraints(rules, chosen, type(estimator).__name__)


def all_or_nothing(fit: Fit) -> Fit:
    """Check the parameters, then fit. After an error or Ctrl-C the estimator is as it was, fitted or not."""

    @wraps(fit)
    def guarded(self: Any, *args: Any, **kwargs: Any) -> Any:
        check_parameters(self)
        before = dict(vars(self))
        try:
            return fit(self, *args, **kwargs)
        except BaseException:
            vars(self).clear()
            vars(self).update(before)
            raise

    return guarded  # type: ignore[return-value]


def _needs_no_validation(estimator: Any, X: Any, reset: bool) -> bool:
    """Whether X is clean and of the right width, which `reset` records, with no feature names to compare."""
    if hasattr(estimator, "feature_names_in_") or not is_clean(X):
        return False
    if reset:
        estimator.n_features_in_ = X.shape[1]
    return estimator.n_features_in_ == X.shape[1]


def checked_rows(estimator: Any, X: Any, *, reset: bool) -> Matrix:
    """X as a `Matrix`; its width and feature names are recorded (`reset`) or compared with those recorded."""
    if is_indirect(X):
        return validate_data(estimator, as_matrix(X), reset=reset, skip_check_array=True)
    if _needs_no_validation(estimator, X, reset):
        return X
    return tidy(validate_data(estimator, within_reach(X), reset=reset, **_MATRIX))


def checked_sample(
    estimator: Any, X: Any, y: Any, *, reset: bool = True, **target_options: Any
) -> tuple[Matrix, np.ndarray]:
    """Training rows and their targets."""
    y = to_host(y)
    if is_indirect(X):  # scikit-learn checks y against a stand-in with as many rows
        X = as_matrix(X)
        y = check_X_y(np.zeros((len(X), 1)), y, estimator=estimator, **target_options)[1]
        return checked_rows(estimator, X, reset=reset), y
    plain_targets = type(y) is np.ndarray and y.ndim == 1 and y.dtype.kind in "iubf" and np.isfinite(y).all()
    if plain_targets and _needs_no_validation(estimator, X, reset) and len(X) == len(y):
        return X, y
    X, y = validate_data(estimator, within_reach(X), y, reset=reset, **_MATRIX, **target_options)
    return tidy(X), y


def checked_weights(sample_weight: Any, count: int) -> np.ndarray:
    if sample_weight is None:
        return np.ones(count)
    return _check_sample_weight(
        to_host(sample_weight), np.empty((count, 0)), dtype=np.float64, ensure_non_negative=True
    )


def require_some_weight(weights: np.ndarray) -> None:
    if not weights.any():
        raise ValueError("Sample weights must contain at least one non-zero number.")


def require_square(gram: Matrix) -> None:
    rows, columns = gram.shape
    if rows != columns:
        raise ValueError(f"Precomputed matrix must be a square matrix. Input is a {rows}x{columns} matrix.")


def checked_class_weights(class_weight: Any, classes: np.ndarray, y: np.ndarray) -> np.ndarray:
    if class_weight is None:
        return np.ones(len(classes))
    weights = compute_class_weight(class_weight, classes=classes, y=y)
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise ValueError(f"class_weight must hold finite numbers >= 0, not {class_weight}")
    return weights


def as_public_sparse(matrix: Any) -> Any:
    """In the SciPy interface that scikit-learn is set to return."""
    return (sparse.csr_array if get_config().get("sparse_interface") == "sparray" else sparse.csr_matrix)(matrix)


def encoded_labels(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sorted classes, and each row's place among them."""
    if y.dtype.kind not in "iubf":
        check_classification_targets(y)
    classes = np.unique(y)
    if y.dtype.kind in "iubf" and (2 * len(classes) > len(y) or (classes % 1).any()):
        check_classification_targets(y)  # refuses fractions, and warns of what looks like a regression target
    return classes, np.searchsorted(classes, y)


@contextmanager
def progress_bar(verbose: int, label: str) -> Iterator[Callable[[float], None] | None]:
    """A function that takes the share of the work done, or None unless `verbose`."""
    if not verbose:
        yield None
        return
    from tqdm.auto import tqdm

    with tqdm(total=100, desc=label, bar_format="{l_bar}{bar}| {elapsed}") as bar:
        yield lambda share: bar.update(max(0, int(99 * share) - bar.n))
        bar.update(100 - bar.n)
