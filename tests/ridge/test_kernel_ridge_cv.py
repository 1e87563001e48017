import numpy as np
import pytest
from scipy import sparse
from sklearn import kernel_ridge
from sklearn.metrics import r2_score
from sklearn.model_selection import GridSearchCV, GroupKFold, LeaveOneOut, TimeSeriesSplit
from sklearn.utils.estimator_checks import check_estimator

from fastlt import KernelRidge, KernelRidgeCV
from tests.reference import kernel_matrix
from tests.ridge.test_kernel_ridge import problem

BOOTSTRAP = [(np.random.default_rng(0).integers(0, 200, 250), np.arange(200, 300))]


@pytest.mark.parametrize("cv", [3, "loo"])
def test_passes_the_estimator_checks(cv):
    failing = {"check_sample_weight_equivalence_on_" + form + "_data": "folds differ" for form in ("dense", "sparse")}
    check_estimator(KernelRidgeCV(alphas=[0.1, 1], cv=cv), on_skip=None, expected_failed_checks=failing)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"cv": TimeSeriesSplit(12), "scoring": "neg_mean_absolute_error"},
        {"cv": GroupKFold(3), "kernel": "polynomial"},
        {"cv": BOOTSTRAP, "kernel": "linear"},
        {"cv": 2, "kernel": "cosine"},
        {"cv": 2, "kernel": "precomputed"},
        {"cv": 2, "max_iter": 1},
    ],
)
def test_scores_are_those_of_a_grid_search(settings):
    X, Y, weights, X_new = problem(300)
    kernel, cv = settings.get("kernel", "rbf"), settings.get("cv")
    if kernel == "precomputed":
        X, X_new = (kernel_matrix(rows, X, "rbf", 0.2) for rows in (X, X_new))
    groups = np.arange(300) % 7 if isinstance(cv, GroupKFold) else None
    alphas, gammas = [1e-3, 5, 0.1], [None, 1.5]
    ours = KernelRidgeCV(alphas=alphas, gammas=gammas, **settings).fit(X, Y, weights, groups)
    grid = {"alpha": alphas, "gamma": gammas}
    theirs = GridSearchCV(kernel_ridge.KernelRidge(kernel=kernel), grid, cv=cv, scoring=settings.get("scoring"))
    theirs.fit(X, Y, sample_weight=weights, groups=groups)
    assert ours.cv_results_["params"] == theirs.cv_results_["params"] and ours.best_params_ == theirs.best_params_
    for name in ("split0_test_score", "mean_test_score", "std_test_score"):
        np.testing.assert_allclose(ours.cv_results_[name], theirs.cv_results_[name], rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(ours.predict(X_new), theirs.predict(X_new), atol=1e-6)


@pytest.mark.parametrize("count, kernel", [(2, "rbf"), (12, "rbf"), (2, "sigmoid")])
@pytest.mark.filterwarnings("ignore:Singular matrix")
def test_leaving_one_out_in_closed_form(monkeypatch, count, kernel):
    monkeypatch.setattr("fastlt.solvers.ridge.direct._PANEL", 16)
    X, Y, weights, _ = problem(60)
    alphas, K = np.geomspace(0.01, 10, count), kernel_matrix(X, X, kernel, 0.25, 3, 1)
    model = KernelRidgeCV(alphas=alphas, cv=LeaveOneOut(), kernel=kernel).fit(sparse.csr_array(X), Y, weights)
    for alpha, score in zip(alphas, model.cv_results_["mean_test_score"], strict=True):
        without = weights * (1 - np.eye(60))
        predicted = [
            K[i] @ np.linalg.solve(w * K + alpha * np.eye(60), w * Y) for i, w in enumerate(without[..., None])
        ]
        assert score == pytest.approx(r2_score(Y, predicted, sample_weight=weights), rel=1e-7)


@pytest.mark.parametrize(
    "settings, error, message",
    [
        ({"alphas": [1, 0]}, ValueError, "alphas must be positive"),
        ({"gammas": []}, ValueError, "non-empty"),
        ({"gammas": [-1]}, ValueError, "gamma"),
        ({"cv": []}, ValueError, "at least one split"),
        ({"scoring": lambda model, X, y: 0}, ValueError, "scoring"),
        ({"cv": "loo", "cache_size": 1}, MemoryError, "cv=5 needs less"),
    ],
)
def test_refuses(settings, error, message):
    with pytest.raises(error, match=message):
        KernelRidgeCV(**settings).fit(*problem()[:2])


@pytest.mark.parametrize("gamma", [0.01, 0.1, 2])
def test_smooth_and_rough_kernels_need_no_fit_but_the_last(monkeypatch, gamma):
    fits, fit = [], KernelRidge.fit
    monkeypatch.setattr(KernelRidge, "fit", lambda *arguments: fits.append(1) or fit(*arguments))
    X, Y, weights, _ = problem(400, 8)
    KernelRidgeCV(alphas=np.geomspace(1e-3, 1e3, 7), gammas=[gamma]).fit(X, Y, weights)
    assert len(fits) == 1
