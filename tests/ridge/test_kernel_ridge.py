import _thread
import pickle
import threading
import tracemalloc

import numpy as np
import pytest
from scipy import sparse
from sklearn import kernel_ridge
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.estimator_checks import check_estimator

from fastlt import KernelRidge, Stability, certify
from tests.reference import kernel_matrix


def problem(n=500, d=4, targets=2, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d))
    Y = np.sin(X @ rng.normal(size=(d, targets))) + 0.1 * rng.normal(size=(n, targets))
    return X, Y, rng.integers(0, 4, n).astype(float), rng.normal(size=(40, d))


def test_passes_the_estimator_checks():
    check_estimator(KernelRidge(), on_skip=None)
    check_estimator(KernelRidge(kernel="precomputed"), on_skip=None)


@pytest.mark.parametrize("solver, tolerance", [("direct", 1e-8), ("cg", 1e-4)])
@pytest.mark.parametrize(
    "kernel, form", [("linear", np.array), ("linear", sparse.csr_array), ("rbf", np.array), ("polynomial", np.array)]
)
def test_matches_scikit_learn(solver, tolerance, kernel, form):
    X, Y, weights, X_new = problem()
    settings = {"alpha": [0.05, 2.0], "kernel": kernel}
    ours = KernelRidge(solver=solver, **settings).fit(form(X), Y, weights)
    theirs = kernel_ridge.KernelRidge(**settings).fit(X, Y, weights)
    assert ours.solver_ == solver
    np.testing.assert_allclose(ours.predict(form(X_new)), theirs.predict(X_new), atol=tolerance)
    np.testing.assert_allclose(ours.dual_coef_, theirs.dual_coef_, atol=20 * tolerance)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(ours)).predict(X_new), ours.predict(X_new))


@pytest.mark.parametrize(
    "settings",
    [
        {"kernel": "cosine"},
        {"kernel": "chi2", "gamma": 0.5},
        {"kernel": lambda x, z, scale: np.exp(-scale * abs(x - z).sum()), "kernel_params": {"scale": 0.3}},
    ],
)
def test_kernels_that_scikit_learn_computes(settings):
    X, Y, weights, X_new = map(abs, problem(60))
    ours, theirs = (kind(**settings).fit(X, Y[:, 0], weights) for kind in (KernelRidge, kernel_ridge.KernelRidge))
    np.testing.assert_allclose(ours.predict(X_new), theirs.predict(X_new), atol=1e-10)


def test_a_precomputed_matrix_is_left_as_it_was():
    X, Y, weights, X_new = problem()
    K = kernel_matrix(X, X, "rbf", 0.25)
    K.flags.writeable = False
    predicted = KernelRidge(kernel="precomputed").fit(K, Y, weights).predict(kernel_matrix(X_new, X, "rbf", 0.25))
    np.testing.assert_allclose(predicted, KernelRidge(kernel="rbf").fit(X, Y, weights).predict(X_new), atol=1e-10)


@pytest.mark.parametrize("settings", [{"alpha": 0}, {"alpha": 0.01, "kernel": "sigmoid"}])
def test_a_system_that_is_not_positive_definite_gets_least_squares(settings):
    X, Y, _, _ = problem(50)
    with pytest.warns(UserWarning, match="Singular matrix"):
        model = KernelRidge(**settings).fit(X, Y)
    system = kernel_matrix(X, X, model.kernel, 0.25) + model.alpha * np.eye(50)
    np.testing.assert_allclose(model.dual_coef_, np.linalg.pinv(system, 1e-12) @ Y, atol=1e-7)


@pytest.mark.parametrize("seed", range(10))
def test_conjugate_gradients_meet_the_tolerance(seed):
    rng = np.random.default_rng(seed)
    X, Y, weights, _ = problem(int(rng.integers(5, 600)), int(rng.integers(1, 8)), seed=seed)
    X[: len(X) // 5], Y[:, 1] = X[-1], Y[:, 1] * [0, 1e-60, 1e60][seed % 3]
    alpha, gamma = 10 ** rng.uniform(-5, 2), 10 ** rng.uniform(-3, 1)
    model = KernelRidge(alpha, kernel="rbf", gamma=gamma, solver="cg").fit(X, Y, weights)
    keep = weights > 0
    roots, coef = np.sqrt(weights[keep, None]), model.dual_coef_
    residual = roots * (Y - kernel_matrix(X, X, "rbf", gamma) @ coef)[keep] - alpha * coef[keep] / roots
    assert (np.linalg.norm(residual, axis=0) <= 1.01e-6 * np.linalg.norm(roots * Y[keep], axis=0)).all()
    assert not coef[~keep].any()


@pytest.mark.parametrize("n", [900, 45_000])
def test_centres_give_the_best_function_in_their_span(n):
    X, Y, weights, X_new = problem(n)
    weights += n > 1000
    model = KernelRidge([0.1, 3], kernel="rbf", n_centers=60, random_state=0, tol=1e-8).fit(X, Y, weights)
    assert model.X_fit_.shape == (60, 4) and model.solver_ == "nystrom"
    K, inner, K_new = (kernel_matrix(rows, model.X_fit_, "rbf", 0.25) for rows in (X, model.X_fit_, X_new))
    for target, alpha in enumerate(model.alpha):
        coef = np.linalg.solve(K.T * weights @ K + alpha * inner, K.T @ (weights * Y[:, target]))
        np.testing.assert_allclose(model.predict(X_new)[:, target], K_new @ coef, atol=1e-6)


def test_centres_that_span_everything_give_the_exact_solution():
    X, Y, _, X_new = problem()
    exact = kernel_ridge.KernelRidge().fit(X, Y).predict(X_new)
    for centres in (50, 5000):
        np.testing.assert_allclose(KernelRidge(n_centers=centres).fit(X, Y).predict(X_new), exact, atol=1e-8)


@pytest.mark.parametrize("settings", [{"solver": "direct"}, {"solver": "cg"}, {"n_centers": 50, "random_state": 0}])
@pytest.mark.parametrize("dtype, shift", [(np.float32, 1e4), (np.float64, 1e8)])
def test_data_far_from_the_origin(settings, dtype, shift):
    X, Y, _, _ = problem(300)
    far = (X + shift).astype(dtype)
    near = far.astype(np.float64) - shift
    far, near = (
        KernelRidge(0.1, kernel="rbf", tol=1e-7, **settings).fit(rows, Y).predict(rows) for rows in (far, near)
    )
    np.testing.assert_allclose(far, near, atol=1e-4)


def peak_bytes(call):
    call()  # compiles
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_stays_within_a_small_budget_or_says_what_it_needs():
    X, Y, _, X_new = problem(2000)
    model = KernelRidge(kernel="rbf", cache_size=4)
    assert peak_bytes(lambda: model.fit(X, Y).predict(X)) < 4e6
    np.testing.assert_allclose(model.predict(X_new), KernelRidge(kernel="rbf").fit(X, Y).predict(X_new), atol=1e-5)
    for settings in ({"solver": "direct"}, {"kernel": "sigmoid"}, {"alpha": 0}, {"n_centers": 1000}):
        with pytest.raises(MemoryError, match=r"needs \d+ MB, but cache_size is 4"):
            KernelRidge(cache_size=4, **settings).fit(X, Y)


def test_a_memory_map_is_not_copied(tmp_path):
    np.save(tmp_path / "X.npy", np.random.default_rng(0).random((100_000, 250), np.float32))
    X = np.load(tmp_path / "X.npy", mmap_mode="r")
    model = KernelRidge(kernel="rbf", n_centers=8, tol=0.1)
    assert peak_bytes(lambda: model.fit(X, X[:, 0])) < X.nbytes / 2
    assert np.shares_memory(KernelRidge().fit(X[:50], X[:50, 0]).X_fit_, X)


def test_an_unfinished_solve_warns():
    X, Y, _, _ = problem()
    with pytest.warns(ConvergenceWarning, match="after 2 iterations"):
        assert KernelRidge(1e-3, kernel="rbf", solver="cg", max_iter=2).fit(X, Y).n_iter_ == 2


def test_an_interrupted_fit_leaves_the_earlier_model(capsys):
    X, Y, _, X_new = problem(30_000)
    model = KernelRidge(1e-4, kernel="rbf", gamma=2, verbose=True).fit(X[:100], Y[:100])
    assert "100%" in capsys.readouterr().err
    before = model.predict(X_new)
    threading.Timer(0.1, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, Y)
    np.testing.assert_array_equal(model.predict(X_new), before)


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"alpha": [1, 2, 3]}, "3 values, but y has 2 targets"),
        ({"alpha": [1, -2]}, "alpha must hold finite numbers"),
        ({"kernel": "sigmoid", "n_centers": 5}, "positive semi-definite"),
        ({"kernel": "cosine", "solver": "cg"}, "cannot solve"),
        ({"n_centers": 5, "solver": "direct"}, "conjugate gradients"),
        ({"kernel": "precomputed"}, "square"),
    ],
)
def test_refuses(settings, message):
    with pytest.raises(ValueError, match=message):
        KernelRidge(**settings).fit(*problem(20)[:2])


def test_the_stability_certificate_pays_for_an_inexact_solve_and_refuses_centres():
    X, Y, _, _ = problem(1500)
    y, settings, method = np.clip(Y[:, 0], -1, 1), {"alpha": 3000, "kernel": "rbf"}, Stability(y_max=1)
    reference = certify(kernel_ridge.KernelRidge(**settings), X, y, method=method)
    exact = certify(KernelRidge(**settings), X, y, method=method)
    rough = certify(KernelRidge(solver="cg", tol=0.5, cache_size=0.001, **settings), X, y, method=method)
    assert exact.risk_bound == pytest.approx(reference.risk_bound, rel=1e-7)
    distance = abs(rough.model.predict(X) - exact.model.predict(X)).max()
    assert distance > 1e-5
    assert rough.risk_bound - rough.empirical_risk > exact.risk_bound - exact.empirical_risk + 4 * distance
    with pytest.raises(ValueError, match="n_centers"):
        certify(KernelRidge(n_centers=100, **settings), X, y, method=method)
