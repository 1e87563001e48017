import warnings

import numpy as np
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import make_blobs
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import ExtraTreeClassifier

from fastlt import SVC, Compression, GaussianPosterior, bounds, certify
from fastlt.certificates.compression import learner_for
from fastlt.certificates.pick_to_learn import Review, pick_to_learn, rounds
from fastlt.estimators.sample import Sample

X, y = make_blobs(300, n_features=4, centers=3, cluster_std=2.2, random_state=0)
# Copies of rows, some with another label, make ties that only the tags can order.
X, y = np.vstack([X, X[:40], X[:2]]), np.r_[y, y[:40], (y[:2] + 1) % 3]
LEARNERS = {
    "warm_svc": SVC(C=10, gamma=0.1),
    "warm_penalised_weighted": SVC(C=10, gamma=0.1, intercept="penalised", class_weight={0: 2}),
    "warm_linear": SVC(kernel="linear"),
    "svc_scale_balanced": SVC(C=10, class_weight="balanced"),
    "pipeline": make_pipeline(StandardScaler(), PCA(3), LogisticRegression(C=100)),
    "neighbours": KNeighborsClassifier(5),
    "tree": ExtraTreeClassifier(random_state=0),
    "folds": CalibratedClassifierCV(GaussianNB(), cv=2),
}


def compress(estimator, rows, tags):
    """Run on these rows. Return the model, the picks and the whole compression set, as positions in X."""
    sample = Sample(X[rows], y[rows])
    *_, (picks, review) = rounds(learner_for(estimator, sample), tags[rows], growth=0.1)
    model, _ = review.ship()
    return model, rows[picks], np.union1d(rows[picks], rows[model.predict(sample.X) != sample.y])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("estimator", LEARNERS.values(), ids=list(LEARNERS))
def test_compression_is_preferent_and_coherent(estimator):
    rng = np.random.default_rng(0)
    tags, rows = rng.permutation(len(y)), np.arange(60, len(y))
    model, picks, kept = compress(estimator, rows, tags)
    assert len(kept) < len(rows)

    for subset in (kept, np.union1d(kept, rng.choice(rows, 100))):
        again, same_picks, same_kept = compress(estimator, rng.permutation(subset), tags)
        np.testing.assert_array_equal(same_picks, picks)
        np.testing.assert_array_equal(same_kept, kept)
        np.testing.assert_array_equal(again.predict(X), model.predict(X))
    for missed in np.flatnonzero(model.predict(X[:60]) != y[:60])[:2]:
        assert missed in compress(estimator, np.r_[kept, missed], tags)[2]


@pytest.mark.parametrize("name", ["warm_svc", "svc_scale_balanced", "pipeline", "tree"])
def test_ships_an_ordinary_fit_on_the_picks_and_counts_its_mistakes(name):
    certificate = certify(LEARNERS[name], X, y, method="compression", random_state=0)

    picks = certificate.training_rows
    refit = clone(certificate.model).fit(X[picks], y[picks])
    assert type(certificate.model) is type(LEARNERS[name])
    np.testing.assert_array_equal(refit.predict(X), certificate.model.predict(X))
    k, delta = len(np.union1d(picks, np.flatnonzero(refit.predict(X) != y))), certificate.steps[0]["args"]["delta"]
    assert certificate.risk_bound == bounds.compression_bound(k, len(y), delta) < 0.6
    assert delta <= 0.025


def test_an_early_stop_counts_the_mistakes_left_and_pays_for_the_choice():
    class Scripted:
        """Misclassifies 900 rows in every round but the third."""

        def review(self, picks, outside):
            self.rounds = len(picks) + 1
            rows = np.flatnonzero(outside)[: 10 if self.rounds == 3 else 900]
            return Review(rows, np.zeros(len(rows)), lambda: ("model", picks))

    learner = Scripted()
    result = pick_to_learn(learner, np.arange(1000), growth=0.001, delta=0.05)

    assert (len(result.picks), result.delta) == (2, bounds.union_delta(0.025, 3))
    assert 12 < learner.rounds < 25


@pytest.mark.parametrize("estimator", [SVC(C=10, gamma=0.1), SVC(C=10)], ids=["warm", "refitting"])
def test_sparse_rows_string_labels_and_a_rare_class(estimator):
    labels = np.array(["a", "b", "c", "rare"])[np.r_[y[:-1], 3]]
    rows = np.vstack([X[:-1], np.full(4, 30.0)])

    certificate = certify(estimator, sparse.csr_array(rows), labels, method="compression", random_state=0)

    assert certificate.model.predict(sparse.csr_array(rows[-1:])) == "rare"
    assert certificate.risk_bound < 0.6


def test_only_the_shipped_fit_warns():
    with warnings.catch_warnings(record=True) as raised:
        warnings.simplefilter("always")
        certify(LogisticRegression(max_iter=1), X, y, method=Compression(growth=0.3), random_state=0)
    assert [warning.category for warning in raised].count(ConvergenceWarning) == 1


@pytest.mark.parametrize(
    "estimator, rows, labels, message",
    [
        (FrozenEstimator(GaussianNB().fit(X, y)), X, y, "train the model itself.*holdout"),
        (SVC(kernel="precomputed"), X @ X.T, y, "precomputed"),
        (GaussianPosterior(SVC(), 1.0), X, y > 0, "not random.*pac-bayes"),
        (Ridge(), X, y, "classifiers"),
        (LogisticRegression(C=-1), X, y, "'C' parameter"),
        (SVC(C=-1, gamma=1), X, y, "C"),
        (KNeighborsClassifier(500), X, y, "n_neighbors"),
        (GaussianNB(), X, y * 0, "2 classes"),
        (GaussianNB(), np.vstack([X[1:], [np.nan] * 4]), y, "NaN"),
        (SVC(gamma=1), np.vstack([X[1:], [np.nan] * 4]), y, "NaN"),
    ],
)
def test_refusals(estimator, rows, labels, message):
    with pytest.raises(ValueError, match=message):
        certify(estimator, rows, labels, method="compression", random_state=0)


@pytest.mark.parametrize("options", [{"rule": "best"}, {"growth": 0}, {"rule": "pick-to-learn", "radius": 1}])
def test_bad_options(options):
    with pytest.raises(ValueError, match=list(options)[-1]):
        Compression(**options)
