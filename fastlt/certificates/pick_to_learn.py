"""Pick-to-Learn: train on the worst mistakes so far, until no mistake is left.

The bound rests on one property: deleting rows that were never picked changes no pick. So a learner may read the picks
and their order, but never n or a row's position, and it judges each other row by that row and the picks alone.
"""

import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
from sklearn.base import clone

from fastlt import bounds
from fastlt.estimators.sample import Sample, mistakes

# An unfinished model errs more often on new data, so its bound must be this much tighter for it to be chosen.
_EARLY_STOP_HANDICAP = 1.1


class Review(NamedTuple):
    """The rows outside the picks that the current model finds inappropriate, with a margin each; lowest is worst."""

    rows: np.ndarray
    margins: np.ndarray | None = None
    # Returns the fitted model and the rows it was fitted on. None where there is no model, or not every row was judged.
    ship: Callable[[], tuple[Any, np.ndarray]] | None = None


class Learner(Protocol):
    def review(self, picks: np.ndarray, outside: np.ndarray) -> Review:
        """Learn from `picks`, which extend those of the last call, and judge the rows where `outside` is true."""


class Compressed(NamedTuple):
    model: Any
    training_rows: np.ndarray
    picks: np.ndarray
    delta: float  # The share that belongs to the point at which the loop stopped.


def rounds(learner: Learner, tags: np.ndarray, growth: float) -> Iterator[tuple[np.ndarray, Review]]:
    """Yield the picks and their review, until no row is inappropriate. Distinct random `tags` order equal margins."""
    picks, outside = np.arange(0), np.ones(len(tags), dtype=bool)
    while True:
        review = learner.review(picks, outside)
        yield picks, review
        if len(review.rows) == 0:
            return
        if review.margins is None:
            order, size = np.argsort(tags[review.rows]), len(picks) // 4
        else:
            order, size = np.lexsort((tags[review.rows], review.margins)), math.floor(growth * len(picks))
        picks = np.concatenate([picks, review.rows[order[: max(size, 1)]]])
        outside[picks] = False


def pick_to_learn(learner: Learner, tags: np.ndarray, growth: float, delta: float) -> Compressed:
    """Return the end of the loop, or an earlier stopping point if its bound is clearly better.

    Half of delta pays for running to the end. The other half pays for stopping at any earlier review, counting the
    mistakes left as picks, which is better on noisy labels and lets a hopeless run end early.
    """
    best, best_bound, stops = None, np.inf, 0
    for picks, review in rounds(learner, tags, growth):
        if review.ship is None:
            continue
        stops += 1
        share = bounds.union_delta(delta / 2, stops) if len(review.rows) else delta / 2
        counts = [len(picks) + len(review.rows), len(picks)]
        bound, least_to_come = bounds.compression_bound(counts, len(tags), [share, delta / 2])
        bound *= _EARLY_STOP_HANDICAP if len(review.rows) else 1
        if bound < best_bound:
            best, best_bound = (review.ship, picks, share), bound
        if least_to_come >= best_bound:
            break
    if best is None:
        raise ValueError("Pick-to-Learn needs rows of at least 2 classes")
    ship, picks, share = best
    return Compressed(*ship(), picks, share)


def review_without_model(y: np.ndarray, picks: np.ndarray, outside: np.ndarray) -> Review:
    """Judge rows while the learner cannot yet be fitted. With no margins, picks are random and come faster."""
    one_class = len(np.unique(y[picks])) == 1
    return Review(np.flatnonzero(outside & (y != y[picks[0]]) if one_class else outside))


class RefittingLearner:
    """Any classifier, fitted afresh on the picks in every round."""

    def __init__(self, estimator: Any, sample: Sample) -> None:
        self.estimator, self.sample = estimator, sample
        self.last: Review | None = None

    def review(self, picks: np.ndarray, outside: np.ndarray) -> Review:
        if len(np.unique(self.sample.y[picks])) < 2:
            return review_without_model(self.sample.y, picks, outside)
        training = self.sample[picks]
        with warnings.catch_warnings(record=True) as raised:
            warnings.simplefilter("always")
            try:
                model = clone(self.estimator).fit(training.X, training.y)
                model.predict(self.sample[picks[:1]].X)
                _margins(model, self.sample[picks[:1]])  # may fail where `predict` does not
            except (ValueError, np.linalg.LinAlgError) as error:
                return self._review_after_failure(error, picks, outside)
            of_fit = list(raised)
            rows = np.flatnonzero(mistakes(model, self.sample) & outside)
            margins = _margins(model, self.sample[rows]) if len(rows) else np.empty(0)

        def ship() -> tuple[Any, np.ndarray]:
            for warning in of_fit:
                warnings.warn(warning.message, stacklevel=2)
            return model, picks

        self.last = Review(rows, margins, ship)
        return self.last

    def _review_after_failure(self, error: Exception, picks: np.ndarray, outside: np.ndarray) -> Review:
        """Too few rows for the learner's folds, neighbours or components: keep the last model, and pick more."""
        if self.last is not None and self.last.margins is not None:
            still = outside[self.last.rows]
            return Review(self.last.rows[still], self.last.margins[still], self.last.ship)
        # scikit-learn's error for a bad parameter is a TypeError too.
        if isinstance(error, TypeError) or not outside.any():
            raise error
        return review_without_model(self.sample.y, picks, outside)


def _margins(model: Any, sample: Sample) -> np.ndarray:
    """Return each row's score for its own label minus the best other score, or 0 for a model that gives no scores."""
    classes = np.asarray(model.classes_)
    score = getattr(model, "decision_function", None) or getattr(model, "predict_proba", None)
    scores = np.asarray(score(sample.X), dtype=np.float64) if score else np.empty(0)
    if scores.shape == (len(sample),):
        scores = np.column_stack([-scores, scores])
    if scores.shape != (len(sample), len(classes)):
        return np.zeros(len(sample))
    own = sample.y[:, None] == classes
    return np.where(own, scores, -np.inf).max(axis=1) - np.where(own, -np.inf, scores).max(axis=1)
