import inspect
import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest
import sklearn.svm
from scipy import sparse
from sklearn.base import clone, is_classifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks

import fastlt
from fastlt import SVC, NuSVC, OneClassSVM
from tests.reference import dense, kernel_matrix
from tests.svm.checks import model_kernel, noisy_classes, noisy_curve

NAMES = ["SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM"]


def scores(model, X):
    return model.decision_function(X) if hasattr(model, "decision_function") else model.predict(X)


def sample_for(name, n, classes=3):
    return noisy_classes(n, classes=classes) if name.endswith("SVC") else noisy_curve(n)


@estimator_checks.parametrize_with_checks(
    [
        *(getattr(fastlt, name)() for name in NAMES),
        SVC(kernel="precomputed"),
        SVC(kernel="linear", intercept="penalised"),
    ]
)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_estimator_checks(estimator, check):
    if "sample_weight_equivalence" in check.func.__name__:  # as in scikit-learn, gamma="scale" ignores weights
        estimator = clone(estimator).set_params(gamma=0.3, tol=1e-12)
        estimator.set_params(**{"nu": 0.2} if isinstance(estimator, NuSVC) else {})
    if isinstance(estimator, NuSVC) and check.func.__name__ == "check_class_weight_classifiers":
        with pytest.raises(
            ValueError, match="nu is infeasible"
        ):  # for weights in the ratio 10**7; scikit-learn fails too
            check(estimator)
    else:
        check(estimator)


@pytest.mark.parametrize("name", NAMES)
def test_parameters_and_defaults(name):
    theirs, ours = (inspect.signature(getattr(module, name)).parameters for module in (sklearn.svm, fastlt))
    defaults = {key: False if p.default == "deprecated" else p.default for key, p in theirs.items()}
    assert {key: ours[key].default for key in theirs} == defaults


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_matrix])
@pytest.mark.parametrize("kernel", ["rbf", "poly", "linear"])
@pytest.mark.parametrize(("name", "classes"), [*((name, 4) for name in NAMES), ("SVC", 2), ("NuSVC", 2)])
def test_attributes_and_answers_match_scikit_learn(name, classes, kernel, form):
    X, y = sample_for(name, 120, classes)
    X, weights = X + 1, np.random.default_rng(0).uniform(0.5, 2, len(y))
    if kernel == "linear" and name.endswith("SVC"):
        X[:, 0] += y
    parameters = {"kernel": kernel, "tol": 1e-7, "coef0": 1} | ({"nu": 0.7} if "Nu" in name else {})
    ours, theirs = (getattr(module, name)(**parameters).fit(form(X), y, weights) for module in (fastlt, sklearn.svm))

    np.testing.assert_allclose(scores(ours, form(X)), scores(theirs, form(X)), atol=1e-3, rtol=1e-4)
    for attribute in (key for key in dir(theirs) if key.endswith("_") and key[0] != "_" and "prob" not in key):
        if attribute == "coef_" and kernel != "linear":
            assert not hasattr(ours, attribute)
            continue
        expected, actual = getattr(theirs, attribute), getattr(ours, attribute)
        assert type(actual) is type(expected), attribute
        assert np.shape(actual) == np.shape(expected), attribute
        if attribute != "n_iter_":
            np.testing.assert_allclose(dense(actual), dense(expected), atol=0.02, rtol=1e-3, err_msg=attribute)


@pytest.mark.parametrize("name", NAMES)
def test_large_fits_match_scikit_learn_and_their_own_attributes(name):
    X, y = sample_for(name, 3000, classes=2)
    X[1500:], y[1500:2000] = X[:1500], y[:500]
    parameters = {"nu": 0.8} if name == "NuSVC" else {}
    ours, theirs = (getattr(module, name)(**parameters).fit(X, y) for module in (fastlt, sklearn.svm))
    expansion = model_kernel(ours, X, ours.support_vectors_) @ ours.dual_coef_[0] + ours.intercept_
    np.testing.assert_allclose(scores(ours, X), expansion, atol=5e-4)
    np.testing.assert_allclose(scores(ours, X), scores(theirs, X), atol=0.02)
    assert 0 <= ours.duality_gap_[0] <= 1e-3 * abs(ours.dual_objective_[0])


@pytest.mark.parametrize(
    "options", [{"decision_function_shape": "ovo"}, {"break_ties": True}, {"class_weight": "balanced"}], ids=str
)
def test_multiclass_options(options):
    X, y = noisy_classes(200, classes=7)
    X, y, X_test = X[30:], np.minimum(y[30:], 5), np.random.default_rng(1).normal(size=(500, 4))
    ours, theirs = (module.SVC(tol=1e-8, **options).fit(X, y) for module in (fastlt, sklearn.svm))
    np.testing.assert_allclose(ours.decision_function(X_test), theirs.decision_function(X_test), atol=1e-4)
    np.testing.assert_array_equal(ours.predict(X_test), theirs.predict(X_test))


@pytest.mark.parametrize("n", [90, 3000])
@pytest.mark.parametrize("name", NAMES)
def test_precomputed_and_callable_kernels(name, n):
    X, y = sample_for(name, n, classes=2 + (n < 100))
    kernel, make = partial(kernel_matrix, kernel="rbf", gamma=0.3), partial(getattr(fastlt, name), tol=1e-7)
    expected = scores(make(gamma=0.3).fit(X, y), X[:20])
    np.testing.assert_allclose(
        scores(make(kernel="precomputed").fit(kernel(X, X), y), kernel(X[:20], X)), expected, atol=1e-4
    )
    np.testing.assert_allclose(scores(make(kernel=kernel).fit(X, y), X[:20]), expected, atol=1e-4)


def test_callable_kernel_on_strings():
    def shared_letters(words, others):
        return [[len(set(a) & set(b)) for b in others] for a in words]

    model = SVC(kernel=shared_letters).fit(["aab", "abb", "xyz", "zzy"], ["first", "first", "last", "last"])
    assert model.predict(["ba", "yx", "z"]).tolist() == ["first", "last", "last"]


@pytest.mark.parametrize(
    "labels", [["no", "yes"], [False, True], [-7.0, 3.0], np.array(["a", "b"], object), np.uint8([3, 255])], ids=str
)
def test_any_label_type(labels):
    X, y = noisy_classes(50)
    labels = np.asarray(labels)
    predicted = SVC().fit(X, labels[y]).predict(X)
    assert predicted.dtype == labels.dtype
    np.testing.assert_array_equal(predicted, labels[SVC().fit(X, y).predict(X)])


def test_feature_names():
    X, y = noisy_classes(50)
    frame = pd.DataFrame(X, columns=list("abcd"))
    model = SVC().fit(frame, pd.Series(y))
    with pytest.raises(ValueError, match="feature names"):
        model.predict(frame[list("dcba")])
    assert not hasattr(model.fit(X, y), "feature_names_in_")


def test_pipeline_grid_search_in_processes_calibration_and_pickle():
    X, y = noisy_classes(150, classes=3)
    searches = [
        GridSearchCV(
            make_pipeline(StandardScaler(), module.SVC(tol=1e-6)), {"svc__C": [0.1, 10]}, cv=3, n_jobs=jobs
        ).fit(X, y)
        for module, jobs in ((fastlt, 2), (sklearn.svm, 1))
    ]
    np.testing.assert_array_equal(*(search.cv_results_["mean_test_score"] for search in searches))
    calibrated = [CalibratedClassifierCV(search.best_estimator_, cv=3).fit(X, y) for search in searches]
    np.testing.assert_allclose(*(model.predict_proba(X) for model in calibrated), atol=1e-3)
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(calibrated[0])).predict_proba(X), calibrated[0].predict_proba(X)
    )
    assert searches[0].best_estimator_[-1].device_ == "cpu"


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(("name", "classes"), [("SVC", 2), ("SVC", 4), ("NuSVC", 3)])
def test_probabilities_are_as_good_as_scikit_learns(name, classes):
    X, y = noisy_classes(2000, classes=classes)
    ours, theirs = (
        getattr(module, name)(probability=True, random_state=0).fit(X[:800], y[:800])
        for module in (fastlt, sklearn.svm)
    )
    p, q = ours.predict_proba(X[800:]), theirs.predict_proba(X[800:])
    np.testing.assert_allclose(p.sum(axis=1), 1)
    assert abs(p - q).mean() < 0.02 and log_loss(y[800:], p) < log_loss(y[800:], q) + 0.01
    np.testing.assert_allclose(ours.predict_log_proba(X[800:]), np.log(p))
    np.testing.assert_array_equal(clone(ours).fit(X[:800], y[:800]).predict_proba(X[800:]), p)
    assert is_classifier(ours) and not hasattr(SVC(), "predict_proba")


def test_weights_reach_the_calibration_but_predict_goes_by_votes():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(400, 2)), np.arange(400) % 2
    model = SVC(probability=True, random_state=0).fit(X, y, sample_weight=1 + 3 * y)
    assert model.predict_proba(X)[:, 1].mean() == pytest.approx(0.8, abs=0.02)
    np.testing.assert_array_equal(model.predict(X), model.decision_function(X) > 0)


@pytest.mark.parametrize("kernel", ["rbf", "linear", "precomputed"])
def test_probabilities_with_a_class_of_one_row(kernel):
    X = np.array([[0.0], [1], [1.2], [1.4]])
    X = X @ X.T if kernel == "precomputed" else X
    np.testing.assert_allclose(
        SVC(kernel=kernel, probability=True).fit(X, [0, 1, 1, 1]).predict_proba(X).sum(axis=1), 1
    )


def test_nu_below_the_least_error_warns():
    X = noisy_curve(30)[0]
    with pytest.warns(ConvergenceWarning, match="raise nu"):
        NuSVC(nu=0.3).fit(np.vstack([X, X]), np.arange(60) // 30)


def test_nu_bounds_the_share_of_outliers():
    X = noisy_curve(3000)[0]
    model = OneClassSVM(nu=0.05).fit(X)
    assert (model.predict(X) == -1).mean() <= 0.05 <= len(model.support_) / len(X)


def test_infeasible_nu_names_the_largest():
    with pytest.raises(ValueError, match=r"largest feasible nu is 0\.2$"):
        NuSVC(nu=0.5).fit(np.arange(10)[:, None], [0] * 9 + [1])


@pytest.mark.parametrize("estimator", [NuSVC, OneClassSVM, fastlt.NuSVR])
def test_nu_of_one_gives_a_finite_model(estimator):
    X, y = noisy_classes(40)
    assert np.isfinite(scores(estimator(nu=1).fit(X, y), X)).all()


def test_tiny_nu_encloses_the_rows():
    X = noisy_curve(200)[0]
    model = OneClassSVM(nu=1e-6).fit(X)
    assert model.decision_function(X).min() > -0.01 * model.offset_[0]
    assert model.predict(X[:1] + 10) == [-1]


def test_regression_inside_the_tube_has_no_support_vectors():
    X = noisy_curve(30)[0]
    np.testing.assert_allclose(fastlt.SVR(epsilon=5).fit(X, np.arange(30) % 3).predict(X), 1)
