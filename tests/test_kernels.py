import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.sparse.linalg import cg, eigsh
from sklearn.gaussian_process.kernels import Matern
from sklearn.metrics import pairwise_kernels

from fastlt import KernelOperator, gram, kernel_matmul
from fastlt.formulas.kernels import KERNEL_NAMES
from tests.reference import dense, kernel_matrix

TOLERANCE = {np.float32: 1e-5, np.float64: 1e-13}
DISTANCE_KERNELS = ["rbf", "laplacian", "matern12", "matern32", "matern52"]


def normal(rng, n, d):
    return rng.normal(size=(n, d))


def mostly_zero(rng, n, d):
    return normal(rng, n, d) * (rng.random((n, d)) < 0.1)


def words(rng, n, d):
    """A few common features and many rare ones."""
    return sparse.csr_array(normal(rng, n, d) * (rng.random((n, d)) < 2 / np.arange(2, d + 2)))


CASES = {  # make, n, m, d
    "single_pair": (normal, 1, 1, 1),
    "ragged_tiles": (normal, 67, 131, 5),
    "many_chunks": (normal, 103, 1100, 37),
    "slabs": (normal, 20, 140, 1100),
    "csr": (lambda *args: sparse.csr_array(mostly_zero(*args)), 50, 300, 40),
    "csr_but_full": (lambda *args: sparse.csr_matrix(normal(*args)), 20, 30, 4),
    "csr_with_tails": (words, 41, 600, 3000),
    "csr_all_zero": (lambda rng, n, d: sparse.csr_array((n, d)), 3, 5, 2000),
    "dense_but_sparse": (mostly_zero, 260, 270, 40),
    "sparse_once_centred": (lambda *args: mostly_zero(*args) + 0.3, 260, 270, 40),
}


def assert_close(actual, expected, scale, dtype):
    assert actual.dtype == dtype
    assert actual.shape == expected.shape
    assert (abs(actual - expected) <= TOLERANCE[dtype] * scale).all()


def check_products(X, Z, dtype, **kernel):
    K, rng = kernel_matrix(X, Z, **kernel), np.random.default_rng(1)
    scale = max(1, abs(K).max())
    assert_close(gram(X, Z, **kernel), K, scale, dtype)
    for shape in [(), (7,)]:
        V = rng.normal(size=(Z.shape[0], *shape)).astype(dtype)
        assert_close(kernel_matmul(X, Z, V, **kernel), K @ V, scale * np.linalg.norm(V, axis=0), dtype)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("kernel", KERNEL_NAMES)
@pytest.mark.parametrize("case", CASES)
def test_products_match_the_definition(case, kernel, dtype):
    make, n, m, d = CASES[case]
    rng = np.random.default_rng(0)
    X, Z = make(rng, n, d).astype(dtype), make(rng, m, d).astype(dtype)
    check_products(X, Z, dtype, kernel=kernel, gamma=1 / max(1, np.count_nonzero(dense(Z)) / m), coef0=0.5)


def with_outliers(rng):
    X = normal(rng, 300, 30)
    X[5:8] += 1e4
    return X


def with_a_large_column(rng):
    X = mostly_zero(rng, 100, 60)
    X[::2, 0] += 1e4
    return sparse.csr_array(X)


CANCELLING = {
    "far_from_origin": lambda rng: normal(rng, 70, 3) + 1e4,
    "distant_clusters": lambda rng: normal(rng, 70, 3) + 1e4 * rng.integers(3, size=(70, 1)),
    "long_series": lambda rng: np.arange(2000.0)[:, None] + rng.random((2000, 1)),
    "near_copies": lambda rng: np.tile(normal(rng, 150, 50), (2, 1)) + 1e-4 * normal(rng, 300, 50),
    "outliers": with_outliers,
    "sparse_with_a_large_column": with_a_large_column,
}


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("kernel", DISTANCE_KERNELS)
@pytest.mark.parametrize("case", CANCELLING)
def test_distances_do_not_cancel(case, kernel, dtype):
    X = CANCELLING[case](np.random.default_rng(0)).astype(dtype)
    check_products(X[:200], X, dtype, kernel=kernel, gamma=0.05)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(("n", "d"), [(70, 3), (1300, 130), (2700, 800)])
def test_gram_of_one_matrix_is_symmetric_with_a_unit_diagonal(n, d, dtype):
    X = normal(np.random.default_rng(0), n, d).astype(dtype)
    K = gram(X, kernel="rbf")
    assert_close(K, pairwise_kernels(dense(X), metric="rbf"), 1, dtype)
    np.testing.assert_array_equal(K, K.T)
    np.testing.assert_array_equal(K.diagonal(), 1)


@pytest.mark.parametrize("kernel", ["linear", "poly", "polynomial", "rbf", "sigmoid", "laplacian"])
def test_defaults_are_those_of_scikit_learn(kernel):
    X = normal(np.random.default_rng(0), 9, 4)
    np.testing.assert_allclose(gram(X, kernel=kernel), pairwise_kernels(X, metric=kernel), atol=1e-13)


@pytest.mark.parametrize(("kernel", "nu"), [("matern12", 0.5), ("matern32", 1.5), ("matern52", 2.5)])
def test_matern_length_scale(kernel, nu):
    X = normal(np.random.default_rng(0), 9, 4)
    np.testing.assert_allclose(gram(X, kernel=kernel, gamma=0.125), Matern(2.0, nu=nu)(X), atol=1e-13)


@pytest.mark.parametrize("degree", [0, 1, 2.5, 9])
def test_polynomial_degrees(degree):
    X = np.random.default_rng(0).random((20, 3))
    check_products(X, X[:7], np.float64, kernel="poly", gamma=0.3, degree=degree)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 300), st.integers(1, 600), st.integers(1, 70), st.booleans(), st.booleans(), st.booleans())
def test_any_shape_and_mix_of_formats(n, m, d, sparse_x, sparse_z, shifted):
    rng = np.random.default_rng(n)
    X, Z = mostly_zero(rng, n, d) + shifted, mostly_zero(rng, m, d) + shifted
    X, Z = sparse.csr_array(X) if sparse_x else X, sparse.coo_array(Z) if sparse_z else Z
    check_products(X, Z, np.float64, kernel="rbf", gamma=0.2)


def test_blocks_of_rows_and_columns(monkeypatch):
    monkeypatch.setattr("fastlt.backends.cpu.products._ROW_BLOCK_ENTRIES", 100)
    rng = np.random.default_rng(0)
    check_products(
        sparse.csr_array(mostly_zero(rng, 50, 9)), normal(rng, 17000, 9), np.float64, kernel="rbf", gamma=0.1
    )


def test_more_features_than_32_bits_can_number():
    X = sparse.csr_array(([1.0, 2.0, 3.0, 4.0], [5, 2**32 + 5, 2**32 + 5, 2**40], [0, 2, 4]), shape=(2, 2**41))
    np.testing.assert_array_equal(gram(X), [[5, 6], [6, 25]])


@pytest.mark.parametrize(("size", "gamma"), [(1e25, 1e-50), (1e-25, 1e50), (1e19, 1e-19)])
def test_float32_data_whose_squares_leave_its_range(size, gamma):
    X = (size * normal(np.random.default_rng(0), 20, 3)).astype(np.float32)
    check_products(X, X[:9], np.float32, kernel="rbf", gamma=gamma)


def test_result_has_the_dtype_of_x_and_the_accuracy_of_the_inputs():
    Z = normal(np.random.default_rng(0), 30, 3) + 1e6
    check_products(Z[:5].astype(np.float32), Z, np.float32, kernel="rbf", gamma=0.5)
    check_products(Z[:5], Z.astype(np.float32), np.float64, kernel="rbf", gamma=0.5)
    assert gram([[1, 2], [3, 4]]).tolist() == [[5.0, 11.0], [11.0, 25.0]]


def test_results_do_not_depend_on_threads_or_on_the_other_rows(many_cores):
    rng = np.random.default_rng(0)
    X, v = normal(rng, 3000, 20).astype(np.float32), rng.normal(size=3000)
    products = [kernel_matmul(X, X, v, "rbf", n_jobs=n_jobs) for n_jobs in (1, 2, 3)]
    np.testing.assert_array_equal(products[1:], [products[0]] * 2)
    np.testing.assert_array_equal(kernel_matmul(X[7:8], X, v, "rbf"), products[0][7:8])


def test_operator_serves_scipy_solvers():
    rng = np.random.default_rng(0)
    X, y = normal(rng, 80, 6), rng.normal(size=80)
    A, K = KernelOperator(X, kernel="rbf", gamma=1.0), kernel_matrix(X, X, "rbf")
    np.testing.assert_allclose(eigsh(A, 3, v0=y)[0], np.linalg.eigvalsh(K)[-3:])
    np.testing.assert_allclose(cg(A, y, rtol=1e-12)[0], np.linalg.solve(K, y), atol=1e-8)
    wide = KernelOperator(X[:9], X, kernel="rbf", gamma=1.0)
    np.testing.assert_allclose(wide @ X, K[:9] @ X, atol=1e-12)
    np.testing.assert_allclose(wide.T @ y[:9], K[:9].T @ y[:9], atol=1e-12)


ONES = np.ones((3, 2))
BAD_CALLS = {
    "NaN": lambda: gram([[np.nan]]),
    "Z contains infinity": lambda: gram(ONES, np.full((1, 2), np.inf)),
    "0 sample": lambda: gram(np.ones((0, 2))),
    "2D array": lambda: gram(np.ones(3)),
    "2 features, but Z has 3": lambda: gram(ONES, ONES.T),
    "kernel must be one of": lambda: gram(ONES, kernel="gauss"),
    "gamma": lambda: gram(ONES, kernel="rbf", gamma=-1),
    "degree": lambda: gram(ONES, kernel="poly", degree=np.nan),
    "n_jobs": lambda: gram(ONES, n_jobs=0),
    "device": lambda: gram(ONES, device="tpu"),
    "3 rows": lambda: kernel_matmul(ONES, ONES, np.ones(2)),
    "V contains NaN": lambda: kernel_matmul(ONES, ONES, [1, 2, np.nan]),
    "not finite": lambda: gram(ONES * 1e40, kernel="poly", degree=9),
    "are not finite": lambda: kernel_matmul(ONES.astype(np.float32) * 1e30, ONES * 1e30, np.ones(3)),
    "not a valid sparse": lambda: gram(sparse.csr_array(([1.0], [7], [0, 1]), shape=(1, 2))),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input_names_its_cause(message):
    with pytest.raises(ValueError, match=message):
        BAD_CALLS[message]()


GRIDS = {"pixels": (0, 1 / 255), "centred_pixels": (-1, 2 / 255), "integers_far_away": (1e4, 1)}


@pytest.mark.parametrize("kernel", ["rbf", "matern12", "poly"])
@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("d", [32, 67])
def test_data_on_a_grid_and_rows_off_it(grid, kernel, d):
    (origin, step), rng = GRIDS[grid], np.random.default_rng(0)
    Z = (origin + step * rng.integers(256, size=(300, d))).astype(np.float32)
    X = Z[:40].copy()
    X[3, 5] += 0.3 * step
    X[7, -1] = origin + 256 * step
    X[9, 0] = origin - step
    gamma = 1 / (d * (Z.var() if kernel != "poly" else np.mean(Z**2)))
    check_products(X, Z, np.float32, kernel=kernel, gamma=float(gamma))
    check_products(sparse.csr_array(X), sparse.csr_array(Z), np.float32, kernel=kernel, gamma=float(gamma))
