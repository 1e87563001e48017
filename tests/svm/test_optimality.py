import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning

from fastlt import SVC
from fastlt.backends.cpu.stored_gram import StoredGram
from fastlt.formulas.kernels import KERNEL_NAMES
from tests.svm.checks import assert_optimal, machines, noisy_classes


@pytest.mark.parametrize("intercept", ["free", "penalised"])
@pytest.mark.parametrize("n", [60, 2500])
@pytest.mark.parametrize("kernel", KERNEL_NAMES)
def test_every_kernel(kernel, n, intercept):
    X, y = noisy_classes(n)
    model = SVC(kernel=kernel, gamma=0.02 if kernel == "sigmoid" else 0.3, intercept=intercept, intercept_scaling=2)
    assert_optimal(model.fit(X, y), X, y)


def rounded(X):
    return X.round().astype(np.float32)


FORMS = {
    "float32": lambda X: X.astype(np.float32),
    "repeated_rows": rounded,
    "repeated_sparse_rows": lambda X: sparse.csr_array(np.hstack([rounded(X), np.zeros((len(X), 30))])),
    "mostly_zero": lambda X: np.hstack([X, X[:, :1] * np.eye(40)[np.arange(len(X)) % 40]]),
    "strokes": lambda X: np.kron(np.clip(64 * X, 0, 255).round(), np.arange(40) < 20).astype(np.float32) / 255,
    "wide_sparse": lambda X: sparse.hstack([X, sparse.random_array((len(X), 1100), density=0.004, rng=0)], "csr"),
    "pixels": lambda X: (np.clip(128 + 30 * np.tile(X, 10), 0, 255).round() / 255).astype(np.float32),
    "distant_clusters": lambda X: X + 1e5 * (np.arange(len(X)) % 2)[:, None],
    "outlier": lambda X: np.vstack([X[:1], 1e30 * X[1:2], X[2:]]),
}


@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_data(form, classes):
    X, y = noisy_classes(2400, classes=classes)
    X, weights = FORMS[form](X), np.random.default_rng(0).uniform(0.1, 2, len(y))
    model = SVC(C=5, gamma=0.4, class_weight={0: 2}).fit(X, y, weights)
    assert_optimal(model, X, y, weights)


@pytest.mark.parametrize("form", ["float32", "repeated_sparse_rows", "mostly_zero", "wide_sparse", "pixels"])
def test_linear_kernel_on_every_form_of_data(form):
    X, y = noisy_classes(2400)
    X = FORMS[form](X)
    assert_optimal(SVC(kernel="linear", C=0.5).fit(X, y), X, y)


@pytest.mark.parametrize(
    ("n", "parameters"),
    [
        (60, {"C": 1e5, "gamma": 0.01, "tol": 1e-6}),
        (3000, {"C": 300, "gamma": 0.3}),
        (3000, {"C": 1, "gamma": 0.3, "tol": 1e-5}),
        (3000, {"C": 10, "gamma": 0.3, "tol": 1e-9}),
        (3000, {"C": 1e-6, "gamma": 0.3}),
        (3000, {"C": 10, "gamma": 0.3, "shrinking": False}),
        (3000, {"C": 10, "gamma": 0.3, "cache_size": 0.001}),
        (300, {"gamma": 0.3, "intercept": "penalised", "intercept_scaling": 0}),
    ],
    ids=str,
)
def test_tolerance_holds_in_float64(n, parameters):
    X, y = noisy_classes(n)
    assert_optimal(SVC(**parameters).fit(X, y), X, y)


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.integers(8, 2000), st.integers(2, 12), st.integers(2, 4), st.floats(-2, 2), st.floats(-2, 1))
def test_any_problem_is_solved_whatever_its_row_order_and_origin(n, d, classes, log_c, log_gamma):
    X, y = noisy_classes(n, d, classes, seed=n)
    model = SVC(C=10**log_c, gamma=10**log_gamma)
    assert_optimal(model.fit(X, y), X, y)
    objective, gap = model.dual_objective_, model.duality_gap_
    model.fit(X[::-1] + 100, y[::-1])
    assert (abs(model.dual_objective_ - objective) <= gap + model.duality_gap_ + 1e-5 * objective).all()


@pytest.mark.parametrize(("n", "classes", "cache_size"), [(900, 2, 200), (2500, 2, 200), (2500, 2, 20), (1500, 6, 200)])
def test_a_stored_gram_matrix(n, classes, cache_size, monkeypatch):
    stored, store = [], StoredGram.store
    monkeypatch.setattr(StoredGram, "store", lambda self, rows: (stored.append(len(rows)), store(self, rows)))
    X, y = noisy_classes(n, 6, classes)
    X = np.hstack([X, 0.1 * np.random.default_rng(0).normal(size=(n, 94))])
    assert_optimal(SVC(C=30, gamma=0.3, cache_size=cache_size).fit(X, y), X, y)
    assert stored and 4 * max(stored) ** 2 <= 1e6 * cache_size


def test_the_error_of_inseparable_data_survives_pickling():
    with pytest.raises(ValueError, match="not separable") as caught:
        SVC(C=np.inf, kernel="linear").fit([[0], [1], [2]], [0, 1, 0])
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_pairs_in_several_batches(monkeypatch):
    monkeypatch.setattr("fastlt.solvers.one_vs_one._BATCH_VARIABLES", 250)
    X, y = noisy_classes(300, classes=6)
    assert_optimal(SVC().fit(X, y), X, y)


def test_hard_margin_of_two_points():
    model = SVC(C=np.inf, kernel="linear").fit([[0, 0], [3, 4], [6, 9]], ["a", "b", "b"])
    np.testing.assert_allclose([*model.margin_, *model.coef_[0], *model.intercept_], [2.5, 0.24, 0.32, -1])
    assert abs(model.duality_gap_[0]) < 1e-9


@pytest.mark.parametrize("intercept", ["free", "penalised"])
@pytest.mark.parametrize(("kernel", "n"), [("linear", 100), ("linear", 3000), ("rbf", 2000)])
def test_hard_margin_separates(kernel, n, intercept):
    X = noisy_classes(n)[0]
    X = X[abs(X[:, 0] - 0.3) > 0.01]
    y = X[:, 0] > 0.3
    model = SVC(C=np.inf, kernel=kernel, intercept=intercept).fit(X, y)
    assert_optimal(model, X, y)
    [(_, signs, _, scores)] = machines(model, X, y)
    assert (signs * (scores + model.intercept_)).min() >= 1 - model.tol
    assert -1e-9 <= model.duality_gap_[0] <= 0.01 * model.dual_objective_[0]


@pytest.mark.parametrize("intercept", ["free", "penalised"])
@pytest.mark.parametrize(("kernel", "n"), [("linear", 40), ("linear", 5000), ("poly", 2000)])
def test_hard_margin_refuses_overlapping_classes(kernel, n, intercept):
    with pytest.raises(ValueError, match="not separable"):
        SVC(C=np.inf, kernel=kernel, intercept=intercept).fit(*noisy_classes(n))


def test_hard_margin_refuses_one_point_with_two_labels():
    with pytest.raises(ValueError, match="not separable"):
        SVC(C=np.inf).fit([[0], [0], [1]], [0, 1, 1])


@pytest.mark.parametrize(
    ("stretch", "parameters"),
    [
        (1, {"kernel": "linear", "C": 1e10}),
        (1e5, {"kernel": "linear"}),
        (1, {"kernel": "poly", "degree": 7, "gamma": 4000}),
    ],
    ids=str,
)
def test_hopeless_fit_ends_with_a_warning_and_a_finite_model(stretch, parameters):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(40, 2)) * [stretch, 1], rng.integers(2, size=40)
    with pytest.warns(ConvergenceWarning, match="Scale the data"):
        model = SVC(**parameters).fit(X, y)
    assert model.fit_status_ == 1 and np.isfinite(model.decision_function(X)).all()


def test_unreachable_tolerance_warns():
    with pytest.warns(ConvergenceWarning):
        SVC(tol=1e-30).fit(*noisy_classes(100))


@pytest.mark.parametrize(("n", "max_iter"), [(100, 0), (100, 3), (3000, 1500)])
def test_max_iter_binds_and_warns(n, max_iter):
    with pytest.warns(ConvergenceWarning, match=f"max_iter={max_iter}"):
        model = SVC(C=10, max_iter=max_iter).fit(*noisy_classes(n))
    assert model.n_iter_.tolist() == [max_iter]
    assert model.predict(np.zeros((1, 4))).shape == (1,)


def test_no_silent_cap_on_a_long_fit():
    X, y = noisy_classes(500)
    model = SVC(C=1e4, gamma=0.1).fit(X, y)
    assert model.n_iter_[0] > 10_000
    assert_optimal(model, X, y)
