"""A Gaussian distribution over the weights of a binary linear or kernel classifier."""

from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags, get_tags
from sklearn.utils.validation import check_is_fitted, validate_data

from fastlt import bounds
from fastlt.backends.placement import require_on_host
from fastlt.estimators.feature_space import WeightVector, classifier_objection
from fastlt.estimators.sample import Sample, check_option, generator, is_frozen, seeded_clone, thawed
from fastlt.inputs import as_matrix


class GaussianPosterior(ClassifierMixin, BaseEstimator):
    """The Gibbs classifier whose weights are N(those of `model`, std^2 I), drawn afresh for each prediction.

    The intercept is the weight of one more feature, of size `intercept_scaling`, or 1 if the model has no such setting.
    The majority vote of this distribution is `model_` itself.

    Parameters
    ----------
    model : binary linear classifier, or SVC with a positive semi-definite kernel
        It is cloned and fitted, unless it is wrapped in `FrozenEstimator`.
    std : float
        The standard deviation of every weight, in the posterior and in the prior.
    prior : FrozenEstimator, optional
        A fitted model with the same kernel and classes, whose weights are the prior's mean. By default that mean is 0.
    random_state : int, Generator, RandomState or None
        Seeds the fit of `model`, if its own is None. Predictions take a seed of their own.

    Attributes
    ----------
    model_ : the fitted model
    classes_ : ndarray of shape (2,)
    kl_ : float
        KL(posterior || prior), in nats.
    """

    predictor_kind = "gibbs"
    predicts_at_random = True

    def __init__(self, model: Any, std: float, prior: Any = None, *, random_state: Any = None) -> None:
        self.model = model
        self.std = std
        self.prior = prior
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> "GaussianPosterior":
        """Fit the mean, unless it is frozen, and measure its divergence from the prior."""
        check_option("std", self.std)
        if objection := classifier_objection(thawed(self.model)):
            raise ValueError(f"model has no Gaussian posterior: {objection}")
        if self.prior is not None and not is_frozen(self.prior):
            raise ValueError("prior must be a fitted model wrapped in sklearn.frozen.FrozenEstimator")
        sample = Sample.checked(self, X, y)
        model = seeded_clone(self.model, generator(self.random_state)).fit(sample.X, sample.y)

        shift = WeightVector.of_classifier(model)
        if self.prior is not None:
            shift -= WeightVector.of_classifier(self.prior)
            if not np.array_equal(self.prior.classes_, model.classes_):
                raise ValueError(f"prior has the classes {self.prior.classes_}, and model {model.classes_}")
        kl = shift.squared_norm() / (2 * self.std**2)
        validate_data(self, X, skip_check_array=True)
        self.model_, self.classes_, self.kl_, self.std_ = model, model.classes_, kl, float(self.std)
        return self

    @property
    def wraps_frozen_models(self) -> bool:
        return is_frozen(self.model)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the exact chance that a draw predicts each class."""
        check_is_fitted(self)
        require_on_host(X)
        rows = as_matrix(X)
        validate_data(self, X, reset=False, skip_check_array=True)
        scores = standardised_scores(WeightVector.of_classifier(self.model_), rows) / self.std_
        return bounds.phi_bar(np.column_stack([scores, -scores]))

    def predict(self, X: Any, random_state: Any = None) -> np.ndarray:
        """Classes by a fresh draw of the weights for each row. A certificate does not cover a reused seed."""
        positive = self.predict_proba(X)[:, 1]
        return self.classes_[(generator(random_state).random(len(positive)) < positive).astype(np.intp)]

    def error_probabilities(self, X: Any, y: np.ndarray) -> np.ndarray:
        """Return the exact chance that a draw misclassifies each row."""
        return (self.predict_proba(X) * (y[:, None] != self.classes_)).sum(axis=1)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.non_deterministic = True
        tags.classifier_tags.multi_class = False
        tags.input_tags.sparse = isinstance(self.model, BaseEstimator) and get_tags(self.model).input_tags.sparse
        return tags


def standardised_scores(machine: WeightVector, X: Any) -> np.ndarray:
    """Return f(x) / ||phi(x)||, or 0 where phi(x) = 0."""
    norms = machine.feature_norms(X)
    return np.divide(machine(X), norms, out=np.zeros(len(norms)), where=norms > 0)
