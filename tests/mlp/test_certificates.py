"""The PAC-Bayes certificate of a stochastic network: coverage, leaks and random labels."""

import json

import numpy as np
import pytest
from scipy import sparse, stats
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fastlt import SVC, GaussianPosterior, MLPClassifier, PacBayes, StochasticMLPClassifier, bounds, certify

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

DELTA = 0.05
rng = np.random.default_rng(0)
X = rng.normal(size=(600, 4))
LABELS = (X @ rng.normal(size=(4, 3))).argmax(axis=1)


def covers(risks, claimed):
    """A valid bound fails this with probability under 1e-6."""
    violated = np.asarray(risks) > np.asarray(claimed)
    return violated.sum() <= stats.binom.isf(1e-6, violated.size, DELTA)


@pytest.mark.parametrize("prior, runs, size", [("zero", 2000, 100), ("learnt", 150, 400)])
def test_coverage(prior, runs, size):
    """Rows are one-hot over some points with noisy labels. A linear network can memorise, and its risk is known."""
    rng, points = np.random.default_rng(1), np.eye(size)
    chance_of_one = np.where(np.arange(size) % 2, 0.9, 0.1)
    learner = MLPClassifier((), solver="lbfgs", alpha=3, max_iter=5)
    network = StochasticMLPClassifier(
        (),
        prior=learner if prior == "learnt" else prior,
        prior_std=0.3,
        kl_weight=0.01,
        learning_rate_init=0.3,
        max_iter=6,
    )
    risks, right, broken = [], [], []
    for _ in range(runs):
        chosen = rng.integers(size, size=size)
        y = rng.random(size) < chance_of_one[chosen]
        certificate = certify(network, points[chosen], y, "pac-bayes", DELTA, rng)
        model, theorem = certificate.model, certificate.steps[1]["args"]
        spreads = np.sqrt((model.coef_stds_[0] ** 2 + model.intercept_stds_[0] ** 2).sum(axis=1))
        says_one = stats.norm.cdf((model.coefs_[0] + model.intercepts_[0]) @ [-1, 1] / spreads)
        risks.append((says_one * (1 - chance_of_one) + (1 - says_one) * chance_of_one).mean())
        right.append(certificate.risk_bound)
        broken.append(bounds.pac_bayes_kl(**theorem | {"kl": 0}))  # a prior centred on the posterior
    assert covers(risks, right)
    assert not covers(risks, broken)


def test_monte_carlo_coverage():
    """A network that is right half the time, on 100 equal rows: noise shared by rows would count one draw as 100."""
    model = StochasticMLPClassifier((), prior="zero", max_iter=1).fit(X, LABELS > 0)
    for means in (*model.coefs_, *model.intercepts_):
        means[:] = 0
    errors = np.array(list(model.draws(np.ones((100, 4)), 2000, random_state=0)))
    assert covers(0.5, bounds.mc_risk_upper(errors.mean(axis=1), 100, DELTA))
    assert not covers(0.5, bounds.mc_risk_upper(errors[:, 0], 100, DELTA))


@pytest.mark.parametrize(
    "prior",
    ["learnt", "random", MLPClassifier(8, early_stopping=True, max_iter=20)],
    ids=["learnt", "random", "stopped"],
)
def test_the_bounds_rows_reach_neither_prior_nor_preprocessing(prior):
    pipeline = make_pipeline(StandardScaler(), StochasticMLPClassifier(8, prior=prior, max_iter=2))
    first = certify(pipeline, X, LABELS, "pac-bayes", random_state=0)
    noise, labels, rng = X.copy(), LABELS.copy(), np.random.default_rng(1)
    noise[first.sample_rows], labels[first.sample_rows] = rng.normal(5, 9, (first.n, 4)), rng.integers(3, size=first.n)
    second = certify(pipeline, noise, labels, "pac-bayes", random_state=0)

    def fixed_parts(model):
        return [model[0].mean_, model[0].scale_, *model[1].prior_coefs_, *model[1].prior_intercepts_]

    assert first.n == (540 if prior == "random" else 300)
    plain_equal = [
        np.array_equal(*pair) for pair in zip(fixed_parts(first.model), fixed_parts(second.model), strict=True)
    ]
    assert all(plain_equal)
    assert not np.array_equal(first.model[1].coefs_[0], second.model[1].coefs_[0])


@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"prior": "random", "kl_weight": 0},
        {"prior": "zero", "posterior": "dropout", "dropout": 0.1, "kl_weight": 1e-4},
    ],
    ids=str,
)
def test_random_labels_never_certify_better_than_chance(parameters):
    network = StochasticMLPClassifier(50, learning_rate_init=0.02, max_iter=40, **parameters)
    for seed in range(5):
        rng = np.random.default_rng(seed)
        certificate = certify(network, rng.normal(size=(200, 60)), rng.integers(2, size=200), "pac-bayes", 0.01, seed)
        assert certificate.risk_bound > 0.5
        assert not parameters or certificate.empirical_risk < 0.25  # it did memorise


@pytest.mark.parametrize("prediction", ["gibbs", "vote"])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_the_certificate_follows_from_the_shipped_model(prediction, form):
    network = StochasticMLPClassifier(
        (), prior="random", prior_std=1, learning_rate_init=0.1, kl_weight=0.2, prediction=prediction
    )
    certificate = certify(network, form(X), LABELS, PacBayes(n_passes=7), DELTA, random_state=0)
    model, (estimate, theorem, *_) = certificate.model, certificate.steps
    layers = zip(
        model.coefs_ + model.intercepts_,
        model.coef_stds_ + model.intercept_stds_,
        model.prior_coefs_ + model.prior_intercepts_,
        strict=True,
    )
    kl = sum((-np.log(std) + (std**2 + (mean - prior) ** 2) / 2 - 0.5).sum() for mean, std, prior in layers)

    assert certificate.predictor == prediction
    assert certificate.n == theorem["args"]["n"] == 597 == estimate["args"]["n_draws"] / 7  # less a row for each class
    assert set(LABELS[np.setdiff1d(np.arange(600), certificate.sample_rows)]) == {0, 1, 2}
    assert kl + 3 * np.log(np.pi**2 / 6) < theorem["args"]["kl"] < kl + 25
    assert theorem["args"]["risk"] == estimate["value"]
    assert estimate["args"]["delta"] + theorem["args"]["delta"] == sum(certificate.delta_parts.values()) <= DELTA
    assert certificate.risk_bound == theorem["value"] * (2 if prediction == "vote" else 1) < 0.9
    assert certificate.empirical_risk == pytest.approx(1 - model.score(X, LABELS), abs=0.04)
    assert (
        certify(network, form(X), LABELS, PacBayes(n_passes=7), DELTA, random_state=0).to_dict()
        == certificate.to_dict()
    )
    assert "Monte-Carlo" in json.dumps(certificate.to_dict())


def test_a_class_that_the_priors_rows_lack_is_paid_for():
    network = StochasticMLPClassifier(5, max_iter=1)
    plain = certify(network, X, LABELS, "pac-bayes", random_state=0)
    rare = np.where(np.arange(600) == plain.sample_rows[0], 9, LABELS)
    certificate = certify(network, X, rare, "pac-bayes", random_state=0)
    assert certificate.n == plain.n - 1
    assert certificate.steps[1]["args"]["kl"] > certificate.model.kl_ + 2


def test_frozen_network_and_holdout():
    model = StochasticMLPClassifier(20, random_state=0).fit(X[:300], LABELS[:300])
    unseen = np.where(np.arange(300) < 100, 7, LABELS[300:])
    for method in ("pac-bayes", "holdout"):
        certificate = certify(FrozenEstimator(model), X[300:], unseen, method, random_state=0)
        assert (certificate.predictor, certificate.n) == ("gibbs", 300)
        assert 1 / 3 <= certificate.empirical_risk < certificate.risk_bound < 0.7
    for prediction in ("gibbs", "vote"):
        with pytest.raises(ValueError, match="holdout, pac-bayes"):
            certify(StochasticMLPClassifier(prediction=prediction), X, LABELS, "compression")


@pytest.mark.parametrize(
    "final",
    [StochasticMLPClassifier(5, prior="random", prior_std=1, max_iter=1), GaussianPosterior(SVC(), std=50)],
    ids=["network", "gaussian"],
)
def test_one_seed_gives_one_holdout_of_a_random_predictor(final):
    pipeline = make_pipeline(StandardScaler(), final)
    for estimator in (pipeline, FrozenEstimator(clone(pipeline).fit(X, LABELS > 0))):
        assert len({certify(estimator, X, LABELS > 0, random_state=0).risk_bound for _ in range(5)}) == 1
