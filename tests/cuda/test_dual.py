import numpy as np
import pytest
from scipy import sparse

from fastlt import SVC
from fastlt.backends.cuda.backend import CudaBackend
from fastlt.backends.dual import DualProblems
from fastlt.formulas.kernels import Kernel
from fastlt.solvers.dual import Options, solve_dual
from tests.cuda.devices import cases, real_gpu
from tests.large import test_checkpoints as checkpoints
from tests.reference import kernel_matrix

pytestmark = pytest.mark.usefixtures("gpu")
ROWS = 3000 if real_gpu() else 270


def blobs(n, classes=2, features=6):
    rng = np.random.default_rng(0)
    y = np.arange(n) % classes
    return rng.normal(size=(n, features)) + 1.5 * np.eye(classes, features)[y], y


def formulation(name, y):
    n, sign = len(y), 2.0 * np.sort(y) - 1
    rows, low, high = np.argsort(y), np.minimum(0, sign), np.maximum(0, sign)
    if name == "two_constraints":
        return DualProblems(np.array([0, (sign < 0).sum(), n]), rows, np.zeros(n), low, high, 0.3 * sign)
    return DualProblems(
        np.array([0, n, n]), rows, sign, low, high, np.zeros(n), 2.0 if name == "no_constraint" else None
    )


@pytest.mark.parametrize(
    ("name", "kernel", "tol", "scratch_bytes"),
    cases(
        ["no_constraint", "one_constraint", "two_constraints"],
        ["rbf", "laplacian", "poly", "precomputed"],
        [1e-2, 1e-7],
        [1e5, 2e8],
        emulated=[
            ("no_constraint", "rbf", 1e-2, 1e5),
            ("one_constraint", "rbf", 1e-7, 2e8),
            ("one_constraint", "precomputed", 1e-2, 1e5),
            ("two_constraints", "rbf", 1e-2, 1e5),
        ],
    ),
)
def test_optimality_conditions_hold_in_float64(name, kernel, tol, scratch_bytes):
    X, y = blobs(ROWS)
    problems, K = formulation(name, y), kernel_matrix(X, X, kernel.replace("precomputed", "rbf"), 0.1, 2)
    data = (None, K) if kernel == "precomputed" else (Kernel(kernel, 0.1, 2, 1.0), X)
    beta = solve_dual(CudaBackend(), *data, problems, Options(tol, scratch_bytes=scratch_bytes)).beta
    gradient = problems.linear - (K[np.ix_(problems.rows, problems.rows)] + (problems.intercept_weight or 0)) @ beta
    assert ((problems.low <= beta) & (beta <= problems.high)).all()
    for group in np.split(np.arange(ROWS), problems.bounds[1:2])[: 1 + (name == "two_constraints")]:
        rising, falling = gradient[group][(beta < problems.high)[group]], gradient[group][(beta > problems.low)[group]]
        if name == "no_constraint":
            rising, falling = np.append(rising, 0), np.append(falling, 0)
        else:
            assert beta[group].sum() == pytest.approx(problems.start[group].sum(), abs=1e-9)
        assert rising.max() - falling.min() <= tol


SETTINGS = {
    "pairs_in_one_launch": {},
    "pairs_in_waves": {"cache_size": 0.2},
    "hard_margin": {"C": np.inf, "gamma": 2.0},
    "linear": {"kernel": "linear", "C": 0.1},
    "probabilities": {"probability": True, "random_state": 0},
    "penalised": {"intercept": "penalised", "class_weight": {0: 2, 1: 0, 2: 1}},
}


@pytest.mark.parametrize(
    ("setting", "form"),
    cases(
        SETTINGS,
        [np.asarray, np.float32, sparse.csr_array],
        emulated=[
            ("pairs_in_one_launch", np.float32),
            ("pairs_in_waves", sparse.csr_array),
            ("hard_margin", np.asarray),
        ],
    ),
)
def test_svc_agrees_with_the_cpu(setting, form):
    X, y = blobs(ROWS if real_gpu() else 90, classes=3)
    model, expected = (SVC(device=device, tol=1e-4, **SETTINGS[setting]).fit(form(X), y) for device in ("cuda", "cpu"))
    assert (model.device_, expected.device_) == ("cuda", "cpu")
    np.testing.assert_allclose(model.dual_objective_, expected.dual_objective_, rtol=1e-5)
    scores = [
        fit.set_params(decision_function_shape="ovo").decision_function(form(X[:50] + 0.1)) for fit in (model, expected)
    ]
    np.testing.assert_allclose(*scores, atol=2e-3)


def test_max_iter_binds_and_fits_repeat_exactly():
    X, y = blobs(ROWS)
    with pytest.warns(match="max_iter=70"):
        first, second = (SVC(device="cuda", max_iter=70, cache_size=0.1).fit(X, y) for _ in range(2))
    assert first.n_iter_.tolist() == [70]
    np.testing.assert_array_equal(first.dual_coef_, second.dual_coef_)


def test_an_interrupted_fit_resumes_to_the_same_bits(tmp_path, monkeypatch):
    monkeypatch.setattr("fastlt.backends.cuda.dual_state._ROUNDS", 1)
    X, y = blobs(ROWS)
    expected = SVC(device="cuda", tol=0.3, cache_size=0.1, intercept="penalised").fit(X, y)
    model = checkpoints.saving(expected, tmp_path)
    checkpoints.writes_of(model, X, y, interrupt_at=1)
    assert model.fit(X, y).resumed_
    checkpoints.assert_same_model(model, expected)


def test_a_fit_gives_its_memory_back_and_one_too_large_never_starts(emulator):
    X, y = blobs(20)
    SVC(device="cuda").fit(X, y)
    assert emulator.free_bytes() == emulator.capacity
    emulator.kernels.clear()
    with pytest.raises(MemoryError, match=r"This fit needs [\d,]+ MiB"):
        SVC(device="cuda").fit(sparse.eye_array(20, 10**7, format="csr"), y)
    assert not emulator.kernels
