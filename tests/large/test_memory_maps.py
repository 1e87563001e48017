"""A memory map gives the answers of an array in memory, and is never copied whole."""

import pickle
import tracemalloc

import numpy as np
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.model_selection import ShuffleSplit

import fastlt
from fastlt import SVC, SVCCV, SVR, KernelRidge, KernelRidgeCV, LinearSVC, MLPClassifier, NuSVC, OneClassSVM
from fastlt.solvers.ridge.gram import runs
from tests.large.test_checkpoints import assert_same_model, saving, writes_of
from tests.reference import dense, kernel_matrix
from tests.svm.checks import assert_optimal, noisy_classes, noisy_curve


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr("fastlt.backends.blocks.rows.BLOCK_ENTRIES", 2000)
    monkeypatch.setattr("fastlt.backends.blocks.dual_state._SIZE", 16)


@pytest.fixture
def mapped(tmp_path_factory):
    def save(X):
        if sparse.issparse(X):
            return sparse.csr_array((save(X.data), save(X.indices), save(X.indptr)), X.shape)
        np.save(path := tmp_path_factory.mktemp("maps") / "X.npy", X)
        return np.load(path, mmap_mode="r")

    return save


FORMS = {
    "float32": lambda mapped, X: mapped(X.astype(np.float32)),
    "bytes": lambda mapped, X: mapped(X),
    "all but a column": lambda mapped, X: mapped(np.c_[X, X[:, 0]].astype(np.float64))[:, :-1],
    "CSR": lambda mapped, X: mapped(sparse.csr_array(X.astype(np.float32))),
}


def jobs_on(rows, X, y):
    """Each call that reads the map, and what it should give."""
    Z, options = X[:8].astype(np.float32), {"kernel": "rbf", "gamma": 0.001}
    K, svc = kernel_matrix(X[::200], Z, "rbf", 0.001, 3, 1), SVC(cache_size=1, tol=0.3)
    ridge = KernelRidge(n_centers=8, tol=0.01, random_state=0, **options)
    network = MLPClassifier((8,), tol=10, n_iter_no_change=1, learning_rate_init=0.01, random_state=0)
    return {
        "gram": (lambda: fastlt.gram(rows, Z, **options)[::200], K),
        "gram, transposed": (lambda: fastlt.gram(Z, rows, **options).T[::200], K),
        "matmul": (lambda: fastlt.kernel_matmul(rows, Z, np.ones(8), **options)[::200], K.sum(axis=1)),
        "operator": (lambda: fastlt.KernelOperator(Z, rows, **options) @ (np.arange(len(y)) % 200 == 0), K.sum(axis=0)),
        "SVC": (lambda: svc.fit(rows, y).predict(rows), y),
        "Nyström": (lambda: ridge.fit(rows, y).predict(rows) > 0.5, y),
        "linear": (lambda: LinearSVC(dual=True, tol=0.1).fit(rows, y).predict(rows), y),
        "MLP": (lambda: network.fit(rows, y).predict(rows), y),
    }


@pytest.mark.parametrize("form", FORMS.values(), ids=list(FORMS))
def test_nothing_copies_the_map(mapped, form, monkeypatch):
    """The rows are pixels, mostly zero, of which an array in memory would get a compact copy."""
    monkeypatch.setattr(runs, "__defaults__", (1 << 17,))
    monkeypatch.setattr("fastlt.backends.cpu.grid._DENSIFIED_ENTRIES", 1 << 17)
    rng, n, d = np.random.default_rng(0), 12_000, 1024
    X, y = (rng.integers(8, size=(n, d), dtype=np.uint8) == 0).view(np.uint8), np.arange(n) % 2
    X[:, :300] = y[:, None]
    for compile_first, _ in jobs_on(form(mapped, X[:1500]), X[:1500], y[:1500]).values():
        compile_first()
    for name, (job, expected) in jobs_on(form(mapped, X), X, y).items():
        tracemalloc.start()
        result, peak = job(), tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        np.testing.assert_allclose(result, expected, rtol=1e-4, err_msg=name)
        assert peak < n * d, f"{name} took more than a byte an entry"


def sorted_by_class(X, y):
    return X[np.argsort(y)], np.sort(y)


CASES = {
    "hard margin": (SVC(C=np.inf, gamma=8), *noisy_classes(2000)),
    "large C": (SVC(C=300, gamma=0.05, tol=1e-5), *noisy_classes(2000)),
    "sorted classes": (SVC(probability=True, random_state=0), *sorted_by_class(*noisy_classes(3000, classes=4))),
    "no shrinking": (SVC(shrinking=False, intercept="penalised"), *noisy_classes(3000)),
    "NuSVC": (NuSVC(nu=0.4), *noisy_classes(3000)),
    "SVR": (SVR(intercept="penalised"), *noisy_curve(2000)),
    "OneClassSVM": (OneClassSVM(), *noisy_curve(2000)),
    "ridge": (KernelRidge(kernel="rbf", solver="cg"), *noisy_curve(2000)),
    "linear ridge": (KernelRidge(), *noisy_curve(2000)),
}


@pytest.mark.parametrize(("model", "X", "y"), CASES.values(), ids=list(CASES))
def test_a_fit_gives_the_answer_of_an_array(mapped, tmp_path, model, X, y):
    expected, model = clone(model).fit(X, y), clone(model).fit(mapped(X), y)
    fastlt.save(model, tmp_path / "model.npz")
    method = next(name for name in ("predict_proba", "decision_function", "predict") if hasattr(model, name))
    for fitted in (model, pickle.loads(pickle.dumps(model)), fastlt.load(tmp_path / "model.npz")):
        np.testing.assert_allclose(getattr(fitted, method)(mapped(X)), getattr(expected, method)(X), atol=0.01)
    if type(model) is SVC:
        assert_optimal(model, X, y)
    if type(model) is KernelRidge:
        assert not model.X_fit_.flags.writeable, "it is the map itself"


@pytest.mark.parametrize(("features", "scoring"), [(4, None), (70, "roc_auc"), (4, lambda m, X, y: m.score(X + 0, y))])
def test_a_grid_search(mapped, features, scoring):
    X, y = noisy_classes(900, features)
    search = SVCCV(
        Cs=[1, 4], gammas=["scale", 0.02], cv=ShuffleSplit(2, test_size=0.3, random_state=0), scoring=scoring
    )
    results = (clone(search).fit(rows, y).cv_results_["mean_test_score"] for rows in (mapped(X), X))
    np.testing.assert_allclose(*results, atol=0.004)


@pytest.mark.parametrize("kernel", ["rbf", "linear", "poly"])
def test_a_ridge_search(mapped, kernel):
    """This polynomial is not positive definite, so each fold is fitted apart, on rows out of order."""
    X, y = noisy_curve(900)
    search = KernelRidgeCV(alphas=[30], gammas=[0.1], kernel=kernel, coef0=-0.01, cv=ShuffleSplit(2, random_state=0))
    np.testing.assert_allclose(*(clone(search).fit(rows, y).best_score_ for rows in (mapped(X), X)), atol=1e-5)


def test_the_gram_matrix_of_a_map_with_itself(mapped):
    X = noisy_curve(1300)[0]
    K = fastlt.gram(mapped(X), kernel="rbf")
    np.testing.assert_allclose(K, kernel_matrix(X, X, "rbf", 0.25, 3, 1), atol=1e-13)
    assert (K.diagonal() == 1).all()


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_a_checkpoint_resumes_to_the_same_bits(mapped, tmp_path, form):
    X, y = noisy_classes(6000)
    X = mapped(form(X))
    expected, model = SVC(C=5).fit(X, y), saving(SVC(C=5), tmp_path)
    writes_of(model, X, y, interrupt_at=writes_of(model, X, y) * 2 // 3)
    other = dense(X).copy()
    other[-1, -1] = 0.5
    assert not clone(model).fit(mapped(form(other)), y).resumed_
    assert model.fit(X, y).resumed_
    assert_same_model(model, expected)


def test_gamma_limits_and_bad_values(mapped):
    X, y = noisy_classes(2000)
    assert SVC().fit(mapped(X + 1e6), y)._gamma == pytest.approx(1 / (4 * X.var()), rel=1e-9)
    assert SVC().fit(mapped(np.full_like(X, 0.1)), y)._gamma == 1
    with pytest.warns(UserWarning, match="max_iter=7"):
        assert SVC(max_iter=7).fit(mapped(X), y).n_iter_ == 7
    with pytest.raises(ValueError, match="not separable"):
        SVC(C=np.inf, kernel="linear").fit(mapped(X), y)
    X[-1, -1] = np.inf
    for model in (SVC(gamma=1), MLPClassifier()):
        with pytest.raises(ValueError, match="X contains infinity"):
            model.fit(mapped(np.asfortranarray(X)), y, sample_weight=np.arange(2000) < 1999)
