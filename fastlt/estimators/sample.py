"""Labelled rows for any scikit-learn estimator, and fitting on part of them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import clone, is_classifier
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing, assert_all_finite, column_or_1d, get_tags, indexable
from sklearn.utils.multiclass import check_classification_targets

from fastlt.backends.placement import require_on_host, to_host, unwrapped


def protected(X: Any) -> Any:
    """Return rows that an estimator set to work in place, as by `copy=False`, cannot change for anyone else."""
    if isinstance(X, np.ndarray):
        view = X.view()
        view.flags.writeable = False  # scikit-learn copies such an array if it has to write
        return view
    return X.copy() if sparse.issparse(X) or hasattr(X, "iloc") else X


@dataclass(frozen=True)
class Sample:
    """Rows in the caller's own container, so that a pipeline still finds its columns, and one target for each."""

    _rows: Any
    y: np.ndarray

    @property
    def X(self) -> Any:
        return protected(self._rows)

    @classmethod
    def checked(cls, estimator: Any, X: Any, y: Any) -> "Sample":
        if y is None:
            raise ValueError("this requires y to be passed, but the target y is None")
        require_on_host(X)
        y = column_or_1d(to_host(y), warn=True)
        X, y = indexable(unwrapped(X), y)
        if len(y) == 0:
            raise ValueError("X and y have no rows")
        assert_all_finite(y, input_name="y")
        if is_classifier(estimator):
            check_classification_targets(y)
        if sparse.issparse(X) and not X.has_canonical_format:
            # Some estimators misread repeated entries.
            X = X.copy()
            X.sum_duplicates()
        return cls(X, y)

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: np.ndarray) -> "Sample":
        return Sample(_safe_indexing(self._rows, rows), self.y[rows])

    def transformed(self, estimator: Any) -> "Sample":
        """Return the rows as the last step of a pipeline receives them. The earlier steps must be fitted."""
        if not isinstance(estimator, Pipeline):
            return self
        X = self.X
        for _, step in estimator.steps[:-1]:
            X = X if step in (None, "passthrough") else step.transform(X)
        return Sample(X, self.y).transformed(estimator[-1])

    def split(self, fraction: float, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return the positions of the rest and of a uniformly random `fraction` of the rows, both in random order.

        The split reads no values: stratifying it would make the rows dependent.
        """
        if len(self) < 2:
            raise ValueError("splitting the sample needs at least 2 rows; got 1 sample")
        size = min(max(round(fraction * len(self)), 1), len(self) - 1)
        order = rng.permutation(len(self))
        return order[size:], order[:size]


def nested_estimators(value: Any) -> Iterator[Any]:
    """Yield an estimator and all those among its parameters, without looking inside frozen ones."""
    if isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from nested_estimators(item)
    elif hasattr(value, "get_params") and not isinstance(value, type):
        yield value
        if not isinstance(value, FrozenEstimator):
            yield from nested_estimators(value.get_params(deep=False))


def generator(random_state: Any) -> np.random.Generator:
    """Accept scikit-learn's kinds of `random_state` as well as NumPy's."""
    if isinstance(random_state, np.random.RandomState):
        random_state = random_state.randint(2**31 - 1, size=4)
    return np.random.default_rng(random_state)


def seeded_clone(estimator: Any, rng: np.random.Generator) -> Any:
    """Return an unfitted copy in which no `random_state`, however nested, is left to the global generator."""
    estimator = clone(estimator)
    for part in nested_estimators(estimator):
        if part.get_params(deep=False).get("random_state", 0) is None:
            part.set_params(random_state=int(rng.integers(2**31)))
    return estimator


def is_frozen(estimator: Any) -> bool:
    """Whether fitting would leave the estimator as it is."""
    if isinstance(estimator, Pipeline):
        return all(step in (None, "passthrough") or is_frozen(step) for _, step in estimator.steps)
    return isinstance(estimator, FrozenEstimator)


def learns_from_rows(estimator: Any) -> bool:
    """False if the estimator is frozen, or says by `wraps_frozen_models` that `fit` only assembles frozen parts."""
    return not (is_frozen(estimator) or getattr(estimator, "wraps_frozen_models", False))


def thawed(estimator: Any) -> Any:
    """Return the estimator inside any number of `FrozenEstimator` wrappers."""
    return thawed(estimator.estimator) if isinstance(estimator, FrozenEstimator) else estimator


def last_step(estimator: Any) -> Any:
    """Return the estimator that ends a pipeline, however nested, or the estimator itself."""
    return last_step(estimator[-1]) if isinstance(estimator, Pipeline) else estimator


def final_stage(model: Any, sample: Sample) -> tuple[Any, Sample]:
    """Return the last step of a fitted model, inside any pipelines and frozen wrappers, and the rows that it gets."""
    model = thawed(model)
    return final_stage(last_step(model), sample.transformed(model)) if isinstance(model, Pipeline) else (model, sample)


def predicts_at_random(estimator: Any) -> bool:
    """Whether `predict` draws afresh, from a `random_state` of its own. Such an estimator declares it."""
    return getattr(estimator, "predicts_at_random", False)


def takes_gram_matrix(estimator: Any) -> bool:
    """Whether the columns of X are the training rows, as with a precomputed kernel."""
    return get_tags(estimator).input_tags.pairwise


def predictions(model: Any, sample: Sample) -> np.ndarray:
    """Return one prediction for each row, refusing a shape that would broadcast against y."""
    predicted = np.asarray(model.predict(sample.X))
    if predicted.shape not in ((len(sample),), (len(sample), 1)):
        raise ValueError(f"predict returned shape {predicted.shape} for {len(sample)} rows; expected one value a row")
    return predicted.ravel()


def mistakes(model: Any, sample: Sample) -> np.ndarray:
    """Return whether `model.predict` is wrong on each row. A label that it never saw is a mistake."""
    return np.asarray(predictions(model, sample) != sample.y, dtype=bool)


def check_option(name: str, value: Any, below: float = math.inf) -> None:
    """Raise unless 0 < value < below."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < below:
        wanted = "positive and finite" if below == math.inf else f"strictly between 0 and {below:g}"
        raise ValueError(f"{name} must be {wanted}; got {value!r}")
