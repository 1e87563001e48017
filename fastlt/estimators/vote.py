"""A weighted majority vote, with weights that may be learnt by minimising a PAC-Bayes bound."""

from typing import Any

import numpy as np
from joblib import Parallel, delayed
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax
from sklearn.base import BaseEstimator, ClassifierMixin, is_classifier
from sklearn.utils import Tags, get_tags
from sklearn.utils.multiclass import unique_labels
from sklearn.utils.validation import check_is_fitted

from fastlt.backends.placement import require_on_host
from fastlt.estimators.sample import (
    Sample,
    check_option,
    generator,
    is_frozen,
    mistakes,
    protected,
    seeded_clone,
    takes_gram_matrix,
)

_LEARNT = ("lambda", "tandem")


class MajorityVote(ClassifierMixin, BaseEstimator):
    """Predict the label on which the largest weight of members agrees; a tie goes to the first in `classes_`.

    Parameters
    ----------
    estimators : list of classifiers
        Each is cloned and fitted, unless it is wrapped in `FrozenEstimator`.
    weights : None, array-like, "lambda" or "tandem"
        Uniform, given (and scaled to sum to 1), or learnt by minimising the PAC-Bayes-lambda bound on the Gibbs risk or
        the tandem bound on the vote. "lambda" favours the best member; "tandem" rewards members that err apart.
    validation_fraction : float
        The share of rows kept from the members, to learn weights on or for `certify` to bound the risk on. If every
        member is frozen, all rows serve.
    n_jobs : int, optional
        How many members to fit at once, as in joblib.
    random_state : int, Generator, RandomState or None
        Seeds the split, and every `random_state` of a member that is None.

    Attributes
    ----------
    estimators_ : list of fitted classifiers
    weights_ : ndarray of shape (n_estimators,)
    classes_ : ndarray
        Every label that a member knows.
    """

    predictor_kind = "vote"

    def __init__(
        self,
        estimators: Any,
        weights: Any = None,
        *,
        validation_fraction: float = 0.5,
        n_jobs: int | None = None,
        random_state: Any = None,
    ) -> None:
        self.estimators = estimators
        self.weights = weights
        self.validation_fraction = validation_fraction
        self.n_jobs = n_jobs
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> "MajorityVote":
        """Fit the members that are not frozen, then set the weights."""
        self.prior_weights()
        training = validation = sample = Sample.checked(self, X, y)
        rng = generator(self.random_state)
        if isinstance(self.weights, str) and self.needs_training():
            training, validation = (sample[rows] for rows in sample.split(self.validation_fraction, rng))
        return self.fit_parts(training, validation, rng)

    def fit_parts(
        self, training: Sample, validation: Sample, rng: np.random.Generator, delta: float = 0.05
    ) -> "MajorityVote":
        """Fit the members on `training`, and learn any weights on `validation`, for a bound at level `delta`."""
        weights = self.prior_weights()
        members = [seeded_clone(member, rng) for member in self.estimators]
        unfitted = [index for index, member in enumerate(members) if not is_frozen(member)]
        fitted = Parallel(self.n_jobs)(delayed(members[index].fit)(training.X, training.y) for index in unfitted)
        for index, member in zip(unfitted, fitted, strict=True):
            members[index] = member
        classes = unique_labels(*(member.classes_ for member in members))
        if isinstance(self.weights, str):
            weights = _minimise_bound(member_mistakes(members, validation), self.weights == "tandem", delta)
        self.estimators_, self.classes_, self.weights_ = members, classes, weights
        return self

    def prior_weights(self) -> np.ndarray:
        """Check the parameters, and return the weights before any are learnt."""
        members = self.estimators
        if not isinstance(members, (list, tuple)) or not members:
            raise ValueError(f"estimators must be a non-empty list of classifiers; got {members!r}")
        for member in members:
            if not isinstance(member, BaseEstimator) or not is_classifier(member):
                raise ValueError(f"estimators must all be classifiers; got {member!r}")
            if takes_gram_matrix(member):
                raise ValueError("estimators must take rows of features, not a precomputed matrix")
        check_option("validation_fraction", self.validation_fraction, below=1)
        if isinstance(self.weights, str) and self.weights not in _LEARNT:
            raise ValueError(f"weights must be None, numbers or one of {_LEARNT}; got {self.weights!r}")
        uniform = self.weights is None or isinstance(self.weights, str)
        weights = np.ones(len(members)) if uniform else np.asarray(self.weights, dtype=np.float64)
        if weights.shape != (len(members),) or not ((weights >= 0).all() and 0 < weights.sum() < np.inf):
            raise ValueError(f"weights must be {len(members)} finite non-negative numbers, not all 0; got {weights}")
        return weights / weights.sum()

    def needs_training(self) -> bool:
        """Whether any member is not frozen."""
        return not all(is_frozen(member) for member in self.estimators)

    @property
    def wraps_frozen_models(self) -> bool:
        self.prior_weights()
        return not (self.needs_training() or isinstance(self.weights, str))

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the weight behind each class: the chance that a member drawn by weight predicts it."""
        check_is_fitted(self)
        require_on_host(X)
        shares = None
        for weight, member in zip(self.weights_, self.estimators_, strict=True):
            votes = np.searchsorted(self.classes_, np.ravel(member.predict(protected(X))))
            shares = np.zeros((len(votes), len(self.classes_))) if shares is None else shares
            shares[np.arange(len(votes)), votes] += weight
        return np.asarray(shares)

    def predict(self, X: Any) -> np.ndarray:
        """Return the label with the most weight behind it."""
        winners = self.predict_proba(X).argmax(axis=1)
        return self.classes_[winners]

    @property
    def n_features_in_(self) -> int:
        return self.estimators_[0].n_features_in_

    @property
    def feature_names_in_(self) -> np.ndarray:
        return self.estimators_[0].feature_names_in_

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        if isinstance(self.estimators, (list, tuple)):
            inputs = [get_tags(member).input_tags for member in self.estimators if isinstance(member, BaseEstimator)]
            tags.input_tags.sparse = all(accepted.sparse for accepted in inputs)
            tags.input_tags.allow_nan = all(accepted.allow_nan for accepted in inputs)
        return tags


def member_mistakes(members: list[Any], sample: Sample) -> np.ndarray:
    """Return whether each member errs on each row, with shape (n_rows, n_members)."""
    return np.column_stack([mistakes(member, sample) for member in members])


def _minimise_bound(wrong: np.ndarray, tandem: bool, delta: float) -> np.ndarray:
    """Minimise PAC-Bayes-lambda, at its best lambda, over the weights, for a uniform prior."""
    n, size = wrong.shape
    losses = wrong.astype(np.float64)
    together, alone = losses.T @ losses / n if tandem else None, losses.mean(axis=0)
    power = 2 if tandem else 1

    def root_of_bound(logits: np.ndarray) -> tuple[float, np.ndarray]:
        weights, log_ratios = softmax(logits), log_softmax(logits) + np.log(size)
        risks = alone if together is None else together @ weights
        half_budget = (power * weights @ log_ratios + np.log(2 * np.sqrt(n)) - np.log(delta)) / (2 * n)
        first, second = np.sqrt(weights @ risks + half_budget), np.sqrt(half_budget)
        slopes = power / 2 * (risks / first + log_ratios / (2 * n) * (1 / first + 1 / second))
        return first + second, weights * (slopes - weights @ slopes)

    options = {"ftol": 1e-14, "gtol": 1e-12}
    return softmax(minimize(root_of_bound, np.zeros(size), jac=True, method="L-BFGS-B", options=options).x)
