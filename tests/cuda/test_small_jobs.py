"""A short tour of the kernels on ragged sizes, for scripts/gpu-check to run under NVIDIA's slow sanitizers."""

import numpy as np
import pytest

from tests import test_kernels
from tests.cuda import test_dual, test_networks
from tests.cuda.devices import needs_gpu

pytestmark = [needs_gpu, pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_products(gpu_by_default, dtype):
    test_kernels.test_distances_do_not_cancel("outliers", "rbf", dtype)
    test_kernels.test_products_match_the_definition("csr", "laplacian", dtype)
    test_kernels.test_gram_of_one_matrix_is_symmetric_with_a_unit_diagonal(260, 9, dtype)


@pytest.mark.parametrize("name", ["no_constraint", "two_constraints"])
def test_dual_problems(monkeypatch, name):
    monkeypatch.setattr(test_dual, "ROWS", 600)
    test_dual.test_optimality_conditions_hold_in_float64(name, "rbf", 0.1, 2e6)


def test_network():
    test_networks.fit_on_both("adam_relu_softmax", np.asarray, 90, 70, hidden_layer_sizes=(70, 101), max_iter=1)
