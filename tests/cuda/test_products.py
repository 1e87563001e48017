import numpy as np
import pytest
from scipy import sparse

from fastlt import gram, kernel_matmul
from fastlt.backends.cuda.backend import CudaBackend
from fastlt.backends.interface import Groups
from fastlt.formulas.kernels import KERNEL_NAMES, Kernel
from tests import test_kernels as on_cpu
from tests.cuda.devices import cases, needs_gpu
from tests.reference import kernel_matrix

pytestmark = pytest.mark.usefixtures("gpu_by_default")
DTYPES = F32, F64 = np.float32, np.float64


@pytest.mark.parametrize(
    ("case", "kernel", "dtype"),
    cases(
        on_cpu.CASES,
        KERNEL_NAMES,
        DTYPES,
        emulated=[
            *(("ragged_tiles", kernel, F32) for kernel in KERNEL_NAMES),
            *((case, "rbf", F32) for case in ("single_pair", "many_chunks", "csr")),
            *(("ragged_tiles", kernel, F64) for kernel in ("laplacian", "matern12", "sigmoid")),
        ],
    ),
)
def test_products_match_the_definition(case, kernel, dtype):
    on_cpu.test_products_match_the_definition(case, kernel, dtype)


@pytest.mark.parametrize(
    ("case", "kernel", "dtype"),
    cases(
        on_cpu.CANCELLING,
        on_cpu.DISTANCE_KERNELS,
        DTYPES,
        emulated=[
            *((case, "rbf", F32) for case in ("far_from_origin", "distant_clusters", "outliers")),
            ("near_copies", "matern12", F32),
            ("sparse_with_a_large_column", "matern32", F64),
        ],
    ),
)
def test_distances_do_not_cancel(case, kernel, dtype):
    on_cpu.test_distances_do_not_cancel(case, kernel, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("features", [5, 8, 17])
@pytest.mark.parametrize("reach", [15, 31, 63])
@needs_gpu
def test_tensor_cores_are_accurate_up_to_the_reach_that_is_not_repaired(reach, features, dtype):
    X = on_cpu.normal(np.random.default_rng(0), 3000, features)
    X *= np.sqrt(reach * np.log(2)) / np.linalg.norm(X, axis=1, keepdims=True)
    on_cpu.check_products(X.astype(dtype), (X * 0.999).astype(dtype), dtype, kernel="rbf", gamma=1.0)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    cases([(70, 3), (260, 9), (1301, 130), (2700, 800)], DTYPES, emulated=[((70, 3), F64), ((260, 9), F32)]),
)
def test_gram_of_one_matrix_is_symmetric_with_a_unit_diagonal(shape, dtype):
    on_cpu.test_gram_of_one_matrix_is_symmetric_with_a_unit_diagonal(*shape, dtype)


test_polynomial_degrees = on_cpu.test_polynomial_degrees
test_float32_data_whose_squares_leave_its_range = on_cpu.test_float32_data_whose_squares_leave_its_range
test_mixed_dtypes = on_cpu.test_result_has_the_dtype_of_x_and_the_accuracy_of_the_inputs


@needs_gpu
def test_operator_serves_scipy_solvers():
    on_cpu.test_operator_serves_scipy_solvers()


@pytest.mark.parametrize("message", ["not finite", "are not finite"])
def test_overflow_raises(message):
    on_cpu.test_bad_input_names_its_cause(message)


@needs_gpu
@pytest.mark.parametrize("seed", range(40))
def test_any_shape(seed):
    rng = np.random.default_rng(seed)
    (n, m), d, dtype = rng.integers(1, 3000, 2), rng.integers(1, 100), DTYPES[seed % 2]
    on_cpu.check_products(*(on_cpu.normal(rng, k, d).astype(dtype) for k in (n, m)), dtype, kernel="rbf", gamma=1 / d)


@pytest.mark.parametrize("dtype", DTYPES)
def test_groups_of_many_columns(dtype):
    rng = np.random.default_rng(0)
    X, Z, V = (on_cpu.normal(rng, *shape).astype(dtype) for shape in ((9, 6), (150, 6), (150, 35)))
    groups, weights = (
        Groups(np.array([0, 7, 7, 150]), np.array([rng.permutation(50)[:35] for _ in range(3)])),
        np.zeros((150, 50)),
    )
    weights[:7, groups.targets[0]], weights[7:, groups.targets[2]] = V[:7], V[7:]
    expected = (kernel_matrix(X, Z, "rbf", 0.1) @ weights)[:, : groups.targets.max() + 1]
    actual = CudaBackend().expansion(Kernel("rbf", 0.1), Z, V, dtype, groups)(X)
    np.testing.assert_allclose(actual, expected, atol=10 * on_cpu.TOLERANCE[dtype], rtol=0)


def test_rows_pass_in_blocks_and_do_not_affect_one_another(monkeypatch):
    rng = np.random.default_rng(0)
    X, v = on_cpu.normal(rng, 150, 6).astype(F32), rng.normal(size=150)
    whole = gram(X, kernel="rbf"), gram(X, X[:50], "rbf"), kernel_matmul(X, X, v, "rbf")
    monkeypatch.setattr("fastlt.backends.cuda.matrices._BLOCK_BYTES", 40_000)
    np.testing.assert_array_equal(gram(X, kernel="rbf"), whole[0])
    monkeypatch.setattr("fastlt.backends.cuda.matrices._BLOCK_BYTES", 10_000)
    np.testing.assert_array_equal(gram(sparse.csr_array(X), X[:50], "rbf"), whole[1])
    np.testing.assert_array_equal(kernel_matmul(X, X, v, "rbf"), whole[2])


@pytest.mark.parametrize(("capability", "dtype"), [((8, 0), F64), ((8, 9), F32), ((8, 9), F64)])
def test_other_generations_of_gpu(emulator, capability, dtype):
    emulator.capability = capability
    on_cpu.test_products_match_the_definition("ragged_tiles", "rbf", dtype)


def test_what_cannot_fit_is_refused_before_any_work(emulator):
    with pytest.raises(MemoryError, match=r"Z needs [\d,]+ MiB on the GPU, and 256 MiB are free"):
        gram(sparse.csr_array((1000, 100_000)))
    with pytest.raises(ValueError, match="takes up to"):
        gram(sparse.csr_array((2, 2**41)))
    assert not emulator.kernels
