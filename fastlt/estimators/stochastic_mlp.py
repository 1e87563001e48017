"""A distribution over the weights of a network, trained on a PAC-Bayes bound."""

import math
import warnings
from collections.abc import Iterator
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import ClassifierMixin, clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.frozen import FrozenEstimator
from sklearn.utils import check_random_state
from sklearn.utils._param_validation import HasMethods, Interval, StrOptions

from fastlt import bounds
from fastlt.backends import select_backend
from fastlt.backends.interface import Matrix
from fastlt.backends.network import Distribution, Examples, Network, Rule, flatten
from fastlt.backends.placement import answers_in_kind
from fastlt.estimators.conventions import ScoresOnHost, all_or_nothing, checked_sample, encoded_labels, store_parameters
from fastlt.estimators.mlp import MLPClassifier
from fastlt.estimators.network_base import (
    COUNT,
    NON_NEGATIVE,
    STOCHASTIC_SOLVERS,
    NetworkEstimator,
    layer_sizes,
    make_optimiser,
)
from fastlt.estimators.sample import Sample, generator, thawed
from fastlt.formulas.noise import drop_threshold
from fastlt.formulas.posteriors import OBJECTIVES, Posterior
from fastlt.solvers.epochs import DivergenceError, Plan, Schedule
from fastlt.solvers.posterior import train_posterior

_FRACTION = [Interval(Real, 0, 1, closed="neither")]
_SHARED_WITH_PRIOR = ("hidden_layer_sizes", "activation", "leaky_slope", "swish_beta", "batch_size", "device", "n_jobs")
_DRAWS_AT_ONCE = 1 << 21
_COUNTER_LIMIT = 2**31


class StochasticMLPClassifier(ScoresOnHost, ClassifierMixin, NetworkEstimator):
    """A network with independent random weights, trained to make a PAC-Bayes bound small. `certify` proves the bound.

    Parameters
    ----------
    hidden_layer_sizes, activation, leaky_slope, swish_beta
        As for `MLPClassifier`. The last layer has one score for each class.
    objective : {"quadratic", "classic", "lambda", "linear"}
        The bound that training minimises, on the cross-entropy with probabilities floored at `p_min`, at confidence
        1 - `delta`, and with the KL multiplied by `kl_weight`. None of these affects a certificate's validity.
    posterior : {"gaussian", "dropout"}
        Each parameter is Gaussian, with a trained mean and scale. Or it is 0 with probability `dropout`, and otherwise
        Gaussian with a trained mean and the prior's scale.
    prior : {"learnt", "random", "zero"}, MLPClassifier, FrozenEstimator or (coefs, intercepts)
        The prior's mean: a network trained on a random `prior_fraction` of the rows, with default settings ("learnt")
        or with those of an unfitted `MLPClassifier`; the random initialisation; zero; or a pretrained network, which
        must not have seen the rows.
    prior_std : float
    prediction : {"gibbs", "vote"}
        One fresh draw of the weights for each row, or the majority of `n_draws` of them.
    solver, batch_size, learning_rate_init, momentum, nesterovs_momentum, beta_1, beta_2, rho, epsilon
        As for `MLPClassifier`. The rate falls linearly to zero over exactly `max_iter` epochs.
    random_state : int, RandomState or None
        Seeds training only. Predictions take a seed of their own.

    Attributes
    ----------
    coefs_, intercepts_, coef_stds_, intercept_stds_ : list of ndarray
        The posterior's means and standard deviations.
    prior_coefs_, prior_intercepts_ : list of ndarray
    prior_rows_ : ndarray of int
        The rows that the prior was trained on.
    kl_ : float
        KL(posterior || prior) in nats.
    loss_curve_ : list of float
        The objective in each epoch. It is not a certificate.
    """

    _weight_copies = 16
    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **NetworkEstimator._parameter_constraints,
        "objective": [StrOptions(set(OBJECTIVES))],
        "posterior": [StrOptions({"gaussian", "dropout"})],
        "prior": [StrOptions({"learnt", "random", "zero"}), HasMethods("fit"), tuple, list],
        "prior_std": [Interval(Real, 1e-6, 1e6, closed="both")],  # so that float32 holds its square with room to spare
        "prior_fraction": _FRACTION,
        "kl_weight": NON_NEGATIVE,
        "p_min": _FRACTION,
        "delta": _FRACTION,
        "prediction": [StrOptions({"gibbs", "vote"})],
        "n_draws": COUNT,
        "solver": [StrOptions(set(STOCHASTIC_SOLVERS))],
    }

    def __init__(
        self,
        hidden_layer_sizes: Any = (100,),
        activation: str = "relu",
        *,
        objective: str = "quadratic",
        posterior: str = "gaussian",
        dropout: float = 0.0,
        prior: Any = "learnt",
        prior_std: float = 0.03,
        prior_fraction: float = 0.5,
        kl_weight: float = 1.0,
        p_min: float = 1e-4,
        delta: float = 0.05,
        prediction: str = "gibbs",
        n_draws: int = 101,
        solver: str = "adam",
        batch_size: int | str = "auto",
        learning_rate_init: float = 0.001,
        max_iter: int = 100,
        momentum: float = 0.9,
        nesterovs_momentum: bool = True,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        rho: float = 0.9,
        epsilon: float = 1e-8,
        leaky_slope: float = 0.01,
        swish_beta: float = 1.0,
        random_state: Any = None,
        verbose: int = False,
        device: str | None = None,
        n_jobs: int | None = None,
    ) -> None:
        store_parameters(locals())

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.non_deterministic = True
        return tags

    predicts_at_random = True

    @property
    def predictor_kind(self) -> str:
        return self.prediction

    @property
    def learns_prior(self) -> bool:
        """Whether `fit` sets rows aside to train the prior."""
        if isinstance(self.prior, str):
            return self.prior == "learnt"
        return hasattr(self.prior, "fit") and not isinstance(self.prior, FrozenEstimator)

    def fit(self, X: Any, y: Any) -> Self:
        """Set the prior, then train the posterior on all rows."""
        return self.fit_with_split(X, y, None)

    @all_or_nothing
    def fit_with_split(self, X: Any, y: Any, prior_rows: np.ndarray | None) -> Self:
        """`fit`, with the rows that the prior may depend on chosen by the caller. The objective counts the others."""
        if (self.posterior == "dropout") != (self.dropout > 0):
            raise ValueError("posterior='dropout' needs a rate dropout > 0, and no other posterior takes one")
        self.device_ = select_backend(self.device, self.n_jobs, X).name
        X, y = checked_sample(self, X, y)
        self.classes_, labels = encoded_labels(y)
        if isinstance(self.prior, FrozenEstimator) and hasattr(self.prior, "classes_"):
            present, self.classes_ = self.classes_, np.union1d(self.classes_, self.prior.classes_)
            labels = np.searchsorted(self.classes_, present)[labels]
        network = self._network(self._wanted_sizes(X.shape[1], len(self.classes_)), "log_loss")
        if network.n_parameters >= _COUNTER_LIMIT:
            raise ValueError(f"a stochastic network has fewer than 2**31 parameters, not {network.n_parameters:,}")
        random = check_random_state(self.random_state)
        if prior_rows is None:
            splits = self.learns_prior
            prior_rows = Sample(X, y).split(self.prior_fraction, generator(random))[1] if splits else np.arange(0)
        start, prior_mean = self._start_and_prior(network, X, y, prior_rows, random)

        self._prior_std, self._dropout = float(X.dtype.type(self.prior_std)), drop_threshold(self.dropout) / 2**31
        n = len(y) - len(prior_rows)
        posterior = Posterior(
            self.posterior,
            self.objective,
            self._prior_std,
            keep=1 - self._dropout,
            loss_ceiling=-math.log(self.p_min),
            kl_weight=float(self.kl_weight),
            n=float(n),
            confidence_cost=math.log(2 * math.sqrt(n) / self.delta),
        )
        seed = int(random.randint(2**31))
        rule = Rule(make_optimiser(self.solver, self), dropout=self._dropout, seed=seed, posterior=posterior)
        schedule = Schedule("constant", float(self.learning_rate_init))
        plan = Plan(schedule, self._batch_rows(len(y)), self.max_iter, verbose=bool(self.verbose))
        with self._backend(X).start_training(network, Examples(X, labels[:, None]), rule) as state:
            mean, std, self.loss_curve_ = train_posterior(
                state, rule, posterior, plan, start, prior_mean, len(y), random
            )
        if not std.all():
            raise DivergenceError("a standard deviation fell to zero")
        self.coefs_, self.intercepts_ = network.split(mean)
        self.coef_stds_, self.intercept_stds_ = network.split(std)
        self.prior_coefs_, self.prior_intercepts_ = network.split(prior_mean)
        self.prior_rows_, self.n_iter_, self.kl_ = prior_rows, self.max_iter, self._divergence(mean, std, prior_mean)
        return self

    def _divergence(self, mean: np.ndarray, std: np.ndarray, prior_mean: np.ndarray) -> float:
        """In float64, from the very numbers that predictions are drawn with."""
        shift = mean.astype(np.float64) - prior_mean
        if self.posterior == "dropout":
            return float(bounds.dropout_kl(shift, self._dropout, self._prior_std))
        return float(bounds.gaussian_kl(shift, std.astype(np.float64), 0.0, self._prior_std))

    def _start_and_prior(
        self, network: Network, X: Matrix, y: np.ndarray, prior_rows: np.ndarray, random: np.random.RandomState
    ) -> tuple[np.ndarray, np.ndarray]:
        """The posterior's first means and the prior's. Of the other rows, only the list of classes is read."""
        if isinstance(self.prior, str) and not self.learns_prior:
            start = self._initial_weights(network, random, X.dtype)
            return start, start if self.prior == "random" else np.zeros_like(start)
        if isinstance(self.prior, tuple | list):
            if len(self.prior) != 2:
                raise ValueError("a prior given as weights must be the pair (coefs, intercepts)")
            coefs, intercepts = ([np.asarray(array) for array in arrays] for arrays in self.prior)
        else:
            model = (
                self._trained_prior(X[prior_rows], y[prior_rows], random) if self.learns_prior else thawed(self.prior)
            )
            coefs, intercepts = self._with_a_score_for_each_class(model)
        if (sizes := layer_sizes(coefs, intercepts)) != network.sizes:
            raise ValueError(f"the prior has layers of sizes {sizes}, but this network has {network.sizes}")
        if not np.isfinite(start := flatten(coefs, intercepts, X.dtype)).all():
            raise ValueError("the prior's weights must be finite")
        return start, start

    def _trained_prior(self, X: Matrix, y: np.ndarray, random: np.random.RandomState) -> Any:
        if hasattr(self.prior, "coefs_"):
            raise ValueError("prior is already fitted: wrap it in FrozenEstimator to keep its weights, or clone it")
        if isinstance(self.prior, str):
            model = MLPClassifier(verbose=self.verbose, **{name: getattr(self, name) for name in _SHARED_WITH_PRIOR})
        else:
            model = clone(self.prior)
        if model.get_params().get("random_state", 0) is None:
            model.set_params(random_state=int(random.randint(2**31)))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)  # any weights make a valid prior
            return model.fit(X, y)

    def _with_a_score_for_each_class(self, model: Any) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """An MLP's weights, with zeros for the classes that it never saw."""
        if not all(hasattr(model, name) for name in ("coefs_", "intercepts_", "classes_")):
            raise ValueError(f"prior must be an MLPClassifier, and a fitted one if it is frozen; got {model!r}")
        if model.activation != self.activation:
            raise ValueError(f"the prior's activation is {model.activation!r}, but this network's {self.activation!r}")
        last = np.vstack([model.coefs_[-1], model.intercepts_[-1]])
        if last.shape[1] == 1:
            last = np.hstack([-last / 2, last / 2])[:, : len(model.classes_)]
        wide = np.zeros((len(last), len(self.classes_)))
        wide[:, np.searchsorted(self.classes_, model.classes_)] = last
        return [*model.coefs_[:-1], wide[:-1]], [*model.intercepts_[:-1], wide[-1]]

    def draws(self, X: Any, n_passes: int, random_state: Any = None) -> Iterator[np.ndarray]:
        """Yield `n_passes` times the place in `classes_` that an independent draw predicts for each row."""
        self._require_fit()
        X, sizes = self._rows_and_sizes(X)
        if layer_sizes(self.coef_stds_, self.intercept_stds_) != sizes or X.shape[0] >= _COUNTER_LIMIT:
            raise ValueError("the standard deviations must have the means' shapes, and X fewer than 2**31 rows")
        mean, std = (
            flatten(self.coefs_, self.intercepts_, X.dtype),
            flatten(self.coef_stds_, self.intercept_stds_, X.dtype),
        )
        backend, network = self._backend(X, predicting=True), self._network(sizes, "log_loss")
        # Consecutive keys from a random start: they are all distinct, and the cipher makes their streams independent.
        keys = generator(random_state).integers(2**63, dtype=np.uint64) + np.arange(n_passes, dtype=np.uint64)
        rows, step = backend.hold(X), max(1, _DRAWS_AT_ONCE // X.shape[0])
        for first in range(0, n_passes, step):
            drawn = backend.draw_classes(
                network, Distribution(mean, std, self._dropout), rows, keys[first : first + step]
            )
            if drawn.min() < 0:
                raise ValueError("the network's scores overflowed: scale the features")
            yield from drawn

    def _vote_shares(self, X: Any, random_state: Any) -> np.ndarray:
        passes = self.draws(X, self.n_draws, random_state)
        votes = (next(passes)[:, None] == np.arange(len(self.classes_))).astype(np.float64)
        for drawn in passes:
            votes[np.arange(len(drawn)), drawn] += 1
        return votes / self.n_draws

    @answers_in_kind
    def predict_proba(self, X: Any, random_state: Any = None) -> np.ndarray:
        """The share of `n_draws` fresh draws that predict each class: an estimate of the Gibbs predictor's law."""
        return self._vote_shares(X, random_state)

    @answers_in_kind
    def predict(self, X: Any, random_state: Any = None) -> np.ndarray:
        """Classes by fresh draws, so two calls may differ. A certificate does not cover one seed used over and over."""
        self._require_fit()
        if self.prediction == "vote":
            return self.classes_.take(self._vote_shares(X, random_state).argmax(axis=1))
        return self.classes_.take(next(self.draws(X, 1, random_state)))
