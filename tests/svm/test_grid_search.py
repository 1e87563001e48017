import numpy as np
import pandas as pd
import pytest
import sklearn.svm
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import hinge_loss
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.utils import estimator_checks

from fastlt import SVC, SVCCV
from tests.reference import kernel_matrix
from tests.svm.checks import noisy_classes

CS = [10, 0.3, 100, 2]


def assert_same_search(X, y, gammas=(0.1, 0.5), *, cv=3, scoring=None, fit=None, peer=sklearn.svm.SVC, **parameters):
    ours = SVCCV(Cs=CS, gammas=gammas, cv=cv, scoring=scoring, tol=1e-7, **parameters).fit(X, y, **fit or {})
    theirs = GridSearchCV(peer(tol=1e-7, **parameters), {"C": CS, "gamma": gammas}, cv=cv, scoring=scoring)
    theirs.fit(X, y, **fit or {})
    assert ours.cv_results_["params"] == theirs.cv_results_["params"]
    assert list(ours.cv_results_["param_gamma"]) == list(theirs.cv_results_["param_gamma"])
    for key in (key for key in theirs.cv_results_ if key.endswith("score") and not key.startswith("rank")):
        np.testing.assert_allclose(ours.cv_results_[key], theirs.cv_results_[key], atol=2e-4, err_msg=key)
    assert (ours.best_params_, ours.best_index_) == (theirs.best_params_, theirs.best_index_)
    np.testing.assert_array_equal(ours.predict(X), theirs.predict(X))


def mean_hinge(model, X, y):
    return -hinge_loss(y, model.decision_function(X))


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_matrix, pd.DataFrame])
@pytest.mark.parametrize(("d", "classes"), [(4, 2), (4, 4), (70, 3)], ids=["binary", "multiclass", "stored_gram"])
def test_scores_match_grid_search(form, d, classes):
    X, y = noisy_classes(240, d, classes)
    assert_same_search(form(X), np.array(list("abcd"))[y], (0.4 / d, "scale", "auto"))


@pytest.mark.parametrize(
    "options",
    [
        {"scoring": "roc_auc"},
        {"scoring": mean_hinge},
        {"class_weight": "balanced", "scoring": mean_hinge},
        {"class_weight": {0: 3}, "kernel": "poly", "degree": 2},
        {"fit": {"sample_weight": np.arange(200) % 3 + 0.5}},
        {"cv": GroupKFold(3), "fit": {"groups": np.arange(200) % 7}},
        {"cv": [(np.arange(300) % 130, np.arange(130, 200))], "scoring": mean_hinge},
        {"intercept": "penalised", "peer": SVC, "scoring": mean_hinge},
    ],
    ids=lambda options: "-".join(options),
)
def test_options_match_grid_search(options):
    X, y = noisy_classes(200, classes=3)
    assert_same_search(X, np.minimum(y, 1), **options)


def test_repeated_rows_in_different_folds():
    X, y = noisy_classes(500)
    assert_same_search(np.tile(X, (3, 1))[:1200], np.tile(y, 3)[:1200], [0.5], scoring=mean_hinge, peer=SVC)


def test_precomputed_and_callable_kernels():
    def kernel(X, Z):
        return kernel_matrix(X, Z, "rbf", 0.3, 3, 0)

    X, y = noisy_classes(150, classes=3)
    assert_same_search(kernel(X, X), y, ["scale"], kernel="precomputed")
    assert_same_search(X, y, ["scale"], kernel=kernel)


def test_a_class_missing_from_a_fold():
    X, y = noisy_classes(120)
    y[-1] = 2
    assert_same_search(X, y, cv=[(np.arange(80), np.arange(80, 120))], class_weight="balanced")


def test_threads_do_not_change_the_scores(many_cores):
    X, y = noisy_classes(2500)
    scores = [SVCCV(cv=3, scoring=mean_hinge, n_jobs=n).fit(X, y).cv_results_["mean_test_score"] for n in (1, 5)]
    np.testing.assert_array_equal(*scores)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"Cs": []}, "Cs must be a non-empty"),
        ({"Cs": [1, -1]}, "'C' parameter"),
        ({"Cs": [np.inf]}, "finite"),
        ({"gammas": ["wide"]}, "'gamma' parameter"),
        ({"cv": []}, "at least one split"),
        ({"cv": [([0], [1])]}, "Fewer than two classes"),
    ],
)
def test_bad_grids_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        SVCCV(**options).fit(*noisy_classes(40))


def test_unfinished_fits_warn():
    with pytest.warns(ConvergenceWarning) as warnings:
        SVCCV(Cs=[1, 10], cv=2, max_iter=2).fit(*noisy_classes(100))
    assert "in 4 of 4 fits" in str(warnings[0].message)


@estimator_checks.parametrize_with_checks([SVCCV(Cs=[1, 3], cv=2)])
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning", "ignore:The least populated")
def test_estimator_checks(estimator, check):
    if "sample_weight_equivalence" in check.func.__name__:
        estimator = clone(estimator).set_params(gammas=[0.3], tol=1e-12)
    check(estimator)
