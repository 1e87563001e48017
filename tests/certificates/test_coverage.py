"""Certify many fresh samples where the true risk is known, and count the bounds that fall below it.

Valid bounds are slack, so each setting also has a plausible broken bound, which must fail the same count.
"""

import numpy as np
import pytest
from scipy import stats
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.frozen import FrozenEstimator
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fastlt import SVC, GaussianPosterior, Holdout, KernelRidge, MajorityVote, Stability, bounds, certify, gibbs_risk

DELTA, RUNS = 0.05, 2000


def covers(risks, claimed):
    """A valid bound fails this with probability under 1e-6: above 149 violations in 2,000 runs."""
    violated = np.asarray(risks) > np.asarray(claimed)
    return violated.sum() <= stats.binom.isf(1e-6, violated.size, DELTA)


def recomputed(certificate, **wrong_arguments):
    """The bound with some arguments of its main theorem replaced."""
    step = next(step for step in certificate.steps if wrong_arguments.keys() <= step["args"].keys())
    value = getattr(bounds, step["function"])(**step["args"] | wrong_arguments)
    return value if step is certificate.steps[-1] else 2 * value


class Column(ClassifierMixin, BaseEstimator):
    """Predicts the value in one column."""

    def __init__(self, index=0):
        self.index = index

    def fit(self, X=None, y=None):
        self.classes_ = np.arange(2)
        return self

    def predict(self, X):
        return X[:, self.index].astype(int)


class Box(ClassifierMixin, BaseEstimator):
    """Predicts 1 in the smallest box from the origin that holds the positive rows."""

    def fit(self, X, y):
        self.classes_, self.corner_ = np.arange(2), X[y == 1].max(axis=0)
        return self

    def decision_function(self, X):
        return (self.corner_ - X).min(axis=1)

    def predict(self, X):
        return (self.decision_function(X) >= 0).astype(int)


def test_holdout_and_not_the_normal_approximation():
    rng, model = np.random.default_rng(0), FrozenEstimator(Column().fit())
    runs = [certify(model, rng.random((100, 1)) < 0.02, np.zeros(100, int)) for _ in range(RUNS)]
    risks = np.array([run.empirical_risk for run in runs])

    assert covers(0.02, [run.risk_bound for run in runs])
    assert not covers(0.02, risks + stats.norm.isf(DELTA) * np.sqrt(risks * (1 - risks) / 100))


@pytest.mark.parametrize("bound", [bounds.occam_bound, bounds.pac_bayes_kl])
def test_best_of_a_million_guessers_pays_for_the_choice(bound):
    least_quantile = np.random.default_rng(0).beta(1, 10**6, RUNS)
    risks = stats.binom.ppf(least_quantile, 100, 0.5) / 100

    assert covers(0.5, bound(risks, np.log(10**6), 100, DELTA))
    assert not covers(0.5, bound(risks, 0, 100, DELTA))


def test_monte_carlo_needs_a_draw_for_each_row():
    wrong = np.random.default_rng(0).random((RUNS, 100)) < 0.5

    assert covers(0.5, bounds.mc_risk_upper(wrong.mean(axis=1), 100, DELTA))
    assert not covers(0.5, bounds.mc_risk_upper(wrong[:, 0], 100, DELTA))


def test_compression_needs_every_kept_row():
    risks = 1 - np.sort(np.random.default_rng(0).random((RUNS, 200)))[:, -20]

    assert covers(risks, bounds.compression_bound(20, 200, DELTA))
    assert not covers(risks, bounds.compression_bound(10, 200, DELTA))


def test_vote_and_not_its_gibbs_bound():
    rng, n = np.random.default_rng(0), 10_000
    vote = MajorityVote([FrozenEstimator(Column(index).fit()) for index in range(3)])
    samples = ((rng.random((n, 1)) < 0.3) & (rng.integers(3, size=(n, 1)) != np.arange(3)) for _ in range(200))
    runs = [certify(vote, X, np.zeros(n, int), method="pac-bayes") for X in samples]

    assert covers(0.3, [run.risk_bound for run in runs])
    assert max(run.risk_bound for run in runs) < 0.5
    assert not covers(0.3, [run.steps[0]["value"] for run in runs])


def test_pick_to_learn_and_not_a_quarter_of_its_picks():
    rng, runs = np.random.default_rng(0), []
    for _ in range(150):
        y = rng.random(200) < 0.9
        runs.append(certify(Box(), rng.random((200, 12)) + 2 * ~y[:, None], y.astype(int), "compression", DELTA, rng))
    risks = [0.9 * (1 - run.model.corner_.prod()) for run in runs]

    assert covers(risks, [run.risk_bound for run in runs])
    assert max(run.risk_bound for run in runs) < 0.2
    assert not covers(risks, [recomputed(run, k=run.steps[0]["args"]["k"] // 4) for run in runs])


# A world of 2,000 equally likely points, in which a learner can memorise its rows and yet has something to learn.
_world = np.random.default_rng(0)
POINTS = _world.normal(size=(2000, 8))
LABELS = ((POINTS[:, 0] > 0) ^ (_world.random(2000) < 0.1)).astype(int)
POINTS[:, 0] += 2 * np.sign(POINTS[:, 0])
MEMORISER = SVC(C=100, gamma=1.0, intercept="penalised")

METHODS = {  # estimator, method, the arguments that ignore what was learnt from the sample
    "holdout": (make_pipeline(StandardScaler(), MEMORISER), "holdout", {"errors": 0}),
    "support_vectors": (MEMORISER, "compression", {"k": 0}),
    "support_vectors_smooth": (SVC(C=1, gamma=0.02, intercept="penalised"), "compression", {"k": 0}),
    "pick_to_learn_svc": (SVC(C=100, gamma=0.3), "compression", {"k": 0}),
    "gaussian_margin": (MEMORISER, "pac-bayes", {"kl": 0, "risk": 0}),
    "gaussian_posterior": (GaussianPosterior(MEMORISER, std=0.1), "pac-bayes", {"kl": 0}),
    "vote": (MajorityVote([MEMORISER, KNeighborsClassifier(1)], weights="lambda"), "pac-bayes", {"kl": 0, "risk": 0}),
    "margin": (MEMORISER, "margin", {"norm": 0, "risk": 0}),
    "stability": (MEMORISER, "stability", {"beta": 0}),
}


def true_risk(certificate, labels):
    if certificate.predictor == "gibbs":
        return gibbs_risk(certificate.model, POINTS, labels).risk
    return 1 - certificate.model.score(POINTS, labels)


def certify_samples(estimator, method, labels, count, n):
    rng = np.random.default_rng(1)
    samples = rng.integers(len(POINTS), size=(count, n))
    return [certify(estimator, POINTS[rows], labels[rows], method, DELTA, rng) for rows in samples]


@pytest.mark.parametrize("estimator, method, broken", METHODS.values(), ids=list(METHODS))
def test_every_method_end_to_end(estimator, method, broken):
    runs = certify_samples(estimator, method, LABELS, count=40, n=200)
    risks = [true_risk(run, LABELS) for run in runs]

    assert covers(risks, [run.risk_bound for run in runs])
    assert not covers(risks, [recomputed(run, **broken) for run in runs])
    for run in runs:
        assert sum(run.delta_parts.values()) <= DELTA
        assert [getattr(bounds, step["function"])(**step["args"]) for step in run.steps][-1] == run.risk_bound


@pytest.mark.parametrize(
    "method, broken",
    [(Stability(y_max=1), {"beta": 0, "loss_max": 1}), (Holdout(loss_max=1), {"risk": 0})],
    ids=["stability", "holdout"],
)
def test_ridge_end_to_end(method, broken):
    targets = 2.0 * LABELS - 1
    runs = certify_samples(KernelRidge(alpha=0.1, kernel="rbf", gamma=1.0), method, targets, count=40, n=100)
    risks = [
        np.minimum((run.model.predict(POINTS) - targets) ** 2, run.steps[-1]["args"]["loss_max"]).mean() for run in runs
    ]

    assert covers(risks, [run.risk_bound for run in runs])
    assert not covers(risks, [recomputed(run, **broken) for run in runs])


@pytest.mark.parametrize("estimator, method, _", METHODS.values(), ids=list(METHODS))
def test_random_labels_never_certify_better_than_chance(estimator, method, _):
    rng = np.random.default_rng(2)
    runs = [certify(estimator, POINTS[:100], rng.integers(2, size=100), method, 1e-4, rng) for _ in range(8)]

    assert min(run.risk_bound for run in runs) >= 0.5
