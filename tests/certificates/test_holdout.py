import json
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats
from sklearn.cluster import KMeans
from sklearn.compose import make_column_transformer
from sklearn.datasets import make_blobs
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from fastlt import Holdout, bounds, certify

X, y = make_blobs(200, n_features=3, centers=3, cluster_std=4, random_state=0)


def held_out(certificate):
    return np.setdiff1d(np.arange(len(y)), certificate.training_rows)


def test_bound_is_the_binomial_tail_of_the_shipped_models_errors():
    estimator = SVC()
    certificate = certify(estimator, X, y, method=Holdout(fraction=0.3), delta=0.01, random_state=0)

    rows = held_out(certificate)
    errors = (certificate.model.predict(X[rows]) != y[rows]).sum()
    assert (certificate.n, len(rows), certificate.empirical_risk) == (60, 60, errors / 60)
    assert stats.binom.cdf(errors, 60, certificate.risk_bound) == pytest.approx(0.01)
    assert not hasattr(estimator, "support_")


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.DataConversionWarning")
@pytest.mark.parametrize(
    "rows, labels",
    [
        (sparse.coo_array(X), y),
        (sparse.csc_matrix(X), y[:, None]),
        (X.tolist(), np.array(["a", "bb", "c"])[y].tolist()),
        (pd.DataFrame(X, index=np.arange(200)[::-1]), pd.Series(y, index=np.arange(200) + 5)),
        (pd.DataFrame(X, columns=list("abc")), pd.Series(np.array(list("uvw"))[y], dtype="category")),
    ],
    ids=["coo", "csc_and_column", "lists", "odd_index", "categories"],
)
def test_containers_and_label_types_agree(rows, labels):
    expected = certify(SVC(gamma=0.1), X, y, method="holdout", random_state=0)
    assert certify(SVC(gamma=0.1), rows, labels, method="holdout", random_state=0).risk_bound == expected.risk_bound


def test_pipelines_get_their_own_kind_of_rows():
    by_name = make_pipeline(make_column_transformer((StandardScaler(), ["a", "c"])), SVC())
    on_text = make_pipeline(CountVectorizer(), LogisticRegression())

    expected = certify(make_pipeline(StandardScaler(), SVC()), X[:, [0, 2]], y, random_state=0).risk_bound
    assert certify(by_name, pd.DataFrame(X, columns=list("abc")), y, random_state=0).risk_bound == expected
    assert certify(on_text, [f"word{label}" for label in y], y, random_state=0).empirical_risk == 0


def test_held_out_rows_reach_neither_split_nor_preprocessing_nor_model():
    estimator = make_pipeline(StandardScaler(), SVC(gamma="scale", class_weight="balanced"))
    first = certify(estimator, X, y, method="holdout", random_state=0)
    other_X, other_y = X.copy(), y.copy()
    other_X[held_out(first)], other_y[held_out(first)] = 1e3, 7

    second = certify(estimator, other_X, other_y, method="holdout", random_state=0)

    np.testing.assert_array_equal(first.model.decision_function(X), second.model.decision_function(X))
    assert second.risk_bound == 1
    assert "vacuous" in str(second)


def test_precomputed_kernel_matches_the_same_kernel_computed():
    gram = X @ X.T
    computed = certify(SVC(kernel="linear"), X, y, method="holdout", random_state=0)
    given = certify(SVC(kernel="precomputed"), gram, y, method="holdout", random_state=0)

    assert given.risk_bound == computed.risk_bound
    np.testing.assert_array_equal(given.model.predict(gram[:, given.training_rows]), computed.model.predict(X))


def test_frozen_model_is_measured_on_every_row_and_left_alone():
    model = SVC().fit(X[:100], y[:100])
    before = pickle.dumps(model)

    certificate = certify(FrozenEstimator(model), X[100:], y[100:])

    assert certificate.n == 100
    assert certificate.empirical_risk == pytest.approx(1 - model.score(X[100:], y[100:]))
    assert pickle.dumps(model) == before
    assert "frozen" in str(certificate)


@pytest.mark.parametrize("searched", [False, True])
def test_one_seed_fixes_a_randomised_learner(searched):
    forest = make_pipeline(RandomForestClassifier(3))
    if searched:
        forest = GridSearchCV(forest, {"randomforestclassifier": [RandomForestClassifier(2)]}, cv=2)
    first, second = (certify(forest, X, y, random_state=1).model.predict_proba(X) for _ in range(2))
    np.testing.assert_array_equal(first, second)


def test_regression_bounds_the_capped_squared_error():
    certificate = certify(Ridge(), X, y, method=Holdout(loss_max=0.5), random_state=0)

    rows = held_out(certificate)
    risk = np.minimum((certificate.model.predict(X[rows]) - y[rows]) ** 2, 0.5).mean()
    q, p = risk / 0.5, certificate.risk_bound / 0.5
    assert (certificate.loss, certificate.empirical_risk) == ("squared", pytest.approx(risk))
    assert p > q
    assert stats.entropy([q, 1 - q], [p, 1 - p]) == pytest.approx(np.log(20) / 40)


def test_record_recomputes_the_bound_and_prints_it_rounded_up():
    frozen = FrozenEstimator(DummyClassifier().fit([[0]], [0]))
    certificate = certify(frozen, np.zeros((100, 1)), np.zeros(100), delta=0.05)

    record = json.loads(json.dumps(certificate.to_dict()))
    (step,) = record["steps"]
    assert getattr(bounds, step["function"])(**step["args"]) == record["risk_bound"] == pytest.approx(0.029513049607)
    assert "at least 0.95," in str(certificate)
    assert "at most 0.02952." in str(certificate)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"delta": 0}, "delta"),
        ({"delta": np.nan}, "delta"),
        ({"method": "bootstrap"}, "method must be one of.*holdout"),
        ({"method": Holdout}, "method must be"),
        ({"estimator": KMeans()}, "classifier or regressor"),
        ({"estimator": "svc"}, "classifier or regressor"),
        ({"estimator": Ridge()}, "loss_max"),
        ({"method": Holdout(loss_max=1)}, "regressors"),
        ({"estimator": SVC(kernel="precomputed")}, "square"),
        ({"estimator": FrozenEstimator(SVC().fit(X, y)), "method": Holdout(0.5)}, "no fraction"),
        ({"y": y[1:]}, "inconsistent"),
        ({"y": None}, "y is None"),
        ({"y": np.c_[y, y]}, "1d array"),
        ({"y": X[:, 0]}, "continuous"),
        ({"y": np.r_[y[1:], np.nan]}, "NaN"),
        ({"X": X[:0], "y": y[:0]}, "no rows"),
        ({"X": X[:1], "y": y[:1]}, "at least 2 rows"),
    ],
)
def test_bad_requests_name_their_cause(change, message):
    with pytest.raises(ValueError, match=message):
        certify(**{"estimator": SVC(), "X": X, "y": y} | change)


@pytest.mark.parametrize("fraction", [0, 1, -0.1, np.nan, "half"])
def test_bad_fraction(fraction):
    with pytest.raises(ValueError, match="fraction"):
        Holdout(fraction=fraction)
