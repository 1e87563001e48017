import numpy as np
import pytest
from scipy import sparse
from sklearn.exceptions import NotFittedError

from fastlt import SVC, SVR
from tests.reference import dense, kernel_matrix
from tests.svm.checks import noisy_classes

TIGHT = {"gamma": 0.3, "tol": 1e-9}


def assert_same_scores(model, X, other, other_X, atol=1e-6):
    np.testing.assert_allclose(model.decision_function(X), other.decision_function(other_X), atol=atol)


@pytest.mark.parametrize("form", ["dense", "csr", "precomputed"])
def test_zero_weights_drop_rows_but_not_their_numbers(form):
    X, y = noisy_classes(40)
    given = {"dense": X, "csr": sparse.csr_array(X), "precomputed": kernel_matrix(X, X, "rbf", 0.3)}[form]
    model = SVC(kernel="precomputed" if form == "precomputed" else "rbf", **TIGHT).fit(given, y, np.arange(40) >= 10)
    without = SVC(**TIGHT).fit(X[10:], y[10:])
    assert_same_scores(model, given, without, X)
    np.testing.assert_array_equal(model.support_, without.support_ + 10)
    if form != "precomputed":
        np.testing.assert_array_equal(dense(model.support_vectors_), X[model.support_])


@pytest.mark.parametrize("absent", [0, 1, 2])
def test_a_class_without_weight_is_kept_and_never_predicted(absent):
    y = np.arange(60) % 3
    X = np.random.default_rng(0).normal(size=(60, 2)) + 10 * y[:, None]
    model = SVC(probability=True, random_state=0).fit(X, y, y != absent)
    assert model.classes_.tolist() == [0, 1, 2] and model.n_support_[absent] == 0
    for predicted in (
        model.predict(X),
        model.decision_function(X).argmax(axis=1),
        model.predict_proba(X).argmax(axis=1),
    ):
        assert absent not in predicted
        np.testing.assert_array_equal(predicted[y != absent], y[y != absent])
    assert not model.predict_proba(X)[:, absent].any()


@pytest.mark.parametrize("n", [40, 1200])
def test_integer_weights_are_repeats(n):
    X, y = noisy_classes(n)
    weights = np.arange(n) % 3 + 1
    assert_same_scores(SVC(**TIGHT).fit(X, y, weights), X, SVC(**TIGHT).fit(X.repeat(weights, 0), y.repeat(weights)), X)


@pytest.mark.parametrize("gamma", [0.3, "scale"])
@pytest.mark.parametrize(("dtype", "shift"), [(np.float32, 1e4), (np.float64, 1e8)])
def test_data_far_from_the_origin(dtype, shift, gamma):
    X, y = noisy_classes(400)
    far = (X + shift).astype(dtype)
    near = far.astype(np.float64) - shift
    assert_same_scores(SVC(gamma=gamma).fit(far, y), far, SVC(gamma=gamma).fit(near, y), near, atol=3e-3)


def halved(M):
    return sparse.csr_matrix((M.data.repeat(2) / 2, M.indices.repeat(2), 2 * M.indptr), M.shape)


def reversed_columns(M):
    flipped = sparse.csr_matrix(M.toarray()[:, ::-1])
    return sparse.csr_matrix((flipped.data, M.shape[1] - 1 - flipped.indices, flipped.indptr), M.shape)


def wide_indices(M):
    M.indices, M.indptr = M.indices.astype(np.int64), M.indptr.astype(np.int64)
    return M


@pytest.mark.parametrize("untidy", [halved, reversed_columns, wide_indices])
def test_untidy_csr_is_read_right_and_left_alone(untidy):
    X, y = noisy_classes(40, 12)
    X[abs(X) < 1.3] = 0
    M = untidy(sparse.csr_matrix(X))
    for array in (M.data, M.indices, M.indptr):
        array.flags.writeable = False
    before = M.data.copy(), M.indices.copy()
    assert_same_scores(SVC(tol=1e-9).fit(M, y), M, SVC(tol=1e-9).fit(X, y), X)
    np.testing.assert_array_equal([M.data, M.indices], before)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("value", [0.0, 0.1, 1.0])
def test_constant_data_has_gamma_one(value, form):
    X = form(np.full((10, 3), value))
    model = SVC().fit(X, np.arange(10) % 2)
    assert model._gamma == 1 and np.isfinite(model.decision_function(X)).all()


def test_cache_size_does_not_change_a_small_fit():
    X, y = noisy_classes(40)
    fits = [SVC(cache_size=size).fit(X, y).dual_coef_ for size in (0.001, 4096, 1e6)]
    np.testing.assert_array_equal(fits[1:], [fits[0]] * 2)


def test_the_model_does_not_refer_to_the_callers_rows():
    X, y = noisy_classes(40)
    model, probe = SVC().fit(X, y), X[:5].copy()
    expected = SVC().fit(X, y).decision_function(probe)
    X[:] = 0
    np.testing.assert_array_equal(model.decision_function(probe), expected)


def test_a_quantity_as_labels_warns_or_is_refused():
    with pytest.warns(UserWarning, match="regression"):
        SVC().fit(np.arange(30.0)[:, None], np.arange(30))
    with (
        pytest.warns(UserWarning, match="regression"),
        pytest.raises(MemoryError, match=r"500,000 classes needs [\d,.]+ GB"),
    ):
        SVC().fit(np.arange(5e5)[:, None], np.arange(500_000))


X, y = noisy_classes(20)
BAD_FITS = {
    "X contains NaN": lambda: SVC().fit(np.where(X > 1, np.nan, X), y),
    "X contains infinity": lambda: SVC().fit(np.where(X > 1, np.inf, X), y),
    "y contains NaN": lambda: SVR().fit(X, np.where(y, np.nan, y)),
    "0 sample": lambda: SVC().fit(X[:0], y[:0]),
    "0 feature": lambda: SVC().fit(X[:, :0], y),
    "inconsistent numbers of samples": lambda: SVC().fit(X, y[1:]),
    "continuous": lambda: SVC().fit(X, y + 0.5),
    "got 1 class": lambda: SVC().fit(X, 0 * y),
    "Fewer than two classes": lambda: SVC().fit(X, y, sample_weight=y),
    "Negative values.*sample_weight": lambda: SVC().fit(X, y, sample_weight=y - 0.5),
    "sample_weight.shape": lambda: SVC().fit(X, y, sample_weight=y[1:]),
    "class_weight": lambda: SVC(class_weight={0: -1}).fit(X, y),
    "'C' parameter": lambda: SVC(C=0).fit(X, y),
    "'C' parameter of SVR": lambda: SVR(C=np.inf).fit(X, y),
    "'gamma' parameter": lambda: SVC(gamma=np.nan).fit(X, y),
    "'kernel' parameter": lambda: SVC(kernel="gauss").fit(X, y),
    "'intercept' parameter": lambda: SVC(intercept="penalized").fit(X, y),
    "'n_jobs' parameter": lambda: SVC(n_jobs=0).fit(X, y),
    "square matrix": lambda: SVC(kernel="precomputed").fit(X, y),
    "returned a matrix of shape": lambda: SVC(kernel=lambda A, B: A).fit(X, y),
    "kernel values are not finite": lambda: SVC(kernel="poly", degree=9, gamma=1).fit(X * 1e40, y),
    "values are not finite": lambda: SVC(kernel="poly", degree=9).fit(X, y).predict(X * 1e40),
    "3 features, but SVC is expecting 4": lambda: SVC().fit(X, y).predict(X[:, :3]),
}


@pytest.mark.parametrize("message", BAD_FITS)
def test_bad_input_names_its_cause(message):
    with pytest.raises(ValueError, match=message):
        BAD_FITS[message]()


def test_a_failed_fit_changes_nothing():
    model = SVC()
    with pytest.raises(ValueError):
        model.fit(X, 0 * y)
    with pytest.raises(NotFittedError):
        model.predict(X)
    expected = model.fit(X, y).decision_function(X)
    with pytest.raises(ValueError):
        model.fit(X[:, :2], 0 * y)
    np.testing.assert_array_equal(model.decision_function(X), expected)


def test_verbose_shows_a_progress_bar(capsys):
    SVC().fit(X, y)
    assert capsys.readouterr() == ("", "")
    SVC(verbose=True, probability=True).fit(X, y)
    assert "SVC: 100%" in capsys.readouterr().err
