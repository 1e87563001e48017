import itertools
import pickle

import numpy as np
import pytest
from scipy.special import rel_entr
from sklearn.datasets import make_classification
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import VotingClassifier
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier, ExtraTreeClassifier
from sklearn.utils.estimator_checks import check_estimator

from fastlt import MajorityVote, bounds, certify, gibbs_risk

X, y = make_classification(900, 6, n_informative=4, n_classes=3, class_sep=2, random_state=0)
y = np.array(["ant", "bee", "cat"])[y]
MEMBERS = [LogisticRegression(), GaussianNB(), DecisionTreeClassifier(max_depth=4, random_state=0)]
FROZEN = [FrozenEstimator(member) for member in MajorityVote(MEMBERS).fit(X[:300], y[:300]).estimators_]
WRONG = np.column_stack([member.predict(X[300:]) != y[300:] for member in FROZEN])


@pytest.mark.parametrize("weights", [None, [2, 3, 4], [5, 1, 0]])
def test_votes_as_scikit_learn_does(weights):
    expected = VotingClassifier(list(zip("abc", MEMBERS, strict=True)), weights=weights).fit(X, y).predict(X)
    np.testing.assert_array_equal(MajorityVote(MEMBERS, weights).fit(X, y).predict(X), expected)


def test_members_may_know_different_classes():
    members = [FrozenEstimator(DummyClassifier().fit([[0]], [label])) for label in ("cat", "ant", "cat")]
    vote = MajorityVote(members).fit(X, y)

    np.testing.assert_allclose(vote.predict_proba(X[:1]), [[1 / 3, 2 / 3]])
    assert vote.predict(X[:1]) == "cat"


def test_gibbs_risk_is_the_weighted_mean_of_member_risks():
    result = gibbs_risk(MajorityVote(FROZEN, [2, 3, 5]).fit(X, y), X[300:], y[300:])

    assert result.exact
    assert result.risk == result.upper == pytest.approx(WRONG.mean(axis=0) @ [0.2, 0.3, 0.5])


@pytest.mark.parametrize("objective", ["lambda", "tandem"])
def test_learnt_weights_beat_a_grid_and_give_the_bound(objective):
    def arguments(weights):
        return (WRONG @ weights) ** (1 + (objective == "tandem")), rel_entr(weights, 1 / 3).sum()

    def relaxed(weights):
        losses, kl = arguments(weights)
        return bounds.pac_bayes_lambda(min(losses.mean(), 1), kl * (1 + (objective == "tandem")), 600, 0.05)

    certificate = certify(MajorityVote(FROZEN, objective), X[300:], y[300:], method="pac-bayes")

    grid = [np.array([a, b, 20 - a - b]) / 20 for a, b in itertools.product(range(21), repeat=2) if a + b <= 20]
    assert relaxed(certificate.model.weights_) <= min(map(relaxed, grid)) + 1e-9
    losses, kl = arguments(certificate.model.weights_)
    bound, factor = (bounds.tandem_bound, 1) if objective == "tandem" else (bounds.pac_bayes_kl, 2)
    assert certificate.risk_bound == pytest.approx(factor * bound(losses.mean(), kl, 600, 0.05))
    assert (certificate.predictor, certificate.n, len(certificate.sample_rows)) == ("vote", 600, 600)


def test_fixed_weights_pay_for_trying_both_theorems():
    certificate = certify(MajorityVote(FROZEN, [2, 3, 5]), X[300:], y[300:], method="pac-bayes")

    erring = WRONG @ [0.2, 0.3, 0.5]
    both = 2 * bounds.pac_bayes_kl(erring.mean(), 0, 600, 0.025), bounds.tandem_bound((erring**2).mean(), 0, 600, 0.025)
    assert certificate.risk_bound == pytest.approx(min(both))
    frozen_whole = certify(FrozenEstimator(certificate.model), X[300:], y[300:], method="pac-bayes")
    assert frozen_whole.risk_bound == certificate.risk_bound


def test_holdout_spends_rows_only_on_a_vote_that_learns():
    seed = np.random.RandomState(0)
    assert certify(MajorityVote(FROZEN), X[300:], y[300:], random_state=seed).n == 600
    assert certify(MajorityVote(FROZEN, "tandem"), X[300:], y[300:], "holdout", random_state=seed).n == 120


def test_members_and_preprocessing_never_see_the_bounds_rows():
    vote = MajorityVote([ExtraTreeClassifier(), SVC(), FROZEN[0]], "tandem", validation_fraction=0.4)
    estimator = make_pipeline(StandardScaler(), vote)
    first = certify(estimator, X, y, method="pac-bayes", random_state=0)
    other_X, other_y = X.copy(), y.copy()
    other_X[first.sample_rows], other_y[first.sample_rows] = 9.0, "dog"

    second = certify(estimator, other_X, other_y, method="pac-bayes", random_state=0)

    assert first.n == 360
    assert pickle.dumps(first.model[0]) == pickle.dumps(second.model[0])
    for one, other in zip(first.model[-1].estimators_, second.model[-1].estimators_, strict=True):
        np.testing.assert_array_equal(one.predict(X), other.predict(X))
    assert second.risk_bound == 1


def test_learning_weights_keeps_rows_from_the_members():
    vote = MajorityVote([ExtraTreeClassifier()] * 2, "tandem", validation_fraction=0.2, random_state=0).fit(X, y)

    assert [member.tree_.n_node_samples[0] for member in vote.estimators_] == [720, 720]
    assert vote.estimators_[0].random_state != vote.estimators_[1].random_state


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"estimators": []}, "non-empty"),
        ({"estimators": [Ridge()]}, "classifiers"),
        ({"estimators": [SVC(kernel="precomputed")]}, "precomputed"),
        ({"estimators": [FROZEN[0], FrozenEstimator(DummyClassifier().fit([[0]], [1]))]}, "string and number"),
        ({"weights": "best"}, "weights"),
        ({"weights": [1, 1]}, "weights"),
        ({"weights": [1, -1, 1]}, "weights"),
        ({"weights": [0, 0, 0]}, "weights"),
        ({"weights": [1, np.nan, 1]}, "weights"),
        ({"validation_fraction": 1}, "validation_fraction"),
    ],
)
def test_a_failed_fit_names_its_cause_and_leaves_no_model(arguments, message):
    vote = MajorityVote(**{"estimators": MEMBERS} | arguments)
    with pytest.raises(ValueError, match=message):
        vote.fit(X, y)
    with pytest.raises(NotFittedError):
        vote.predict(X)


def test_a_plain_model_has_no_gibbs_risk():
    with pytest.raises(ValueError, match="no Gibbs risk"):
        gibbs_risk(FROZEN[0], X, y)


def test_scikit_learn_conventions():
    check_estimator(MajorityVote([GaussianNB(), DecisionTreeClassifier(), ExtraTreeClassifier()]), on_skip=None)
