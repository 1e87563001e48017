"""gram and kernel_matmul against NumPy written well, torch and scikit-learn."""

from functools import partial

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from sklearn.metrics import pairwise_kernels

import fastlt
from benchmarks.workloads import synthetic_text
from fastlt.formulas.kernels import KERNEL_NAMES

DTYPES = ["float32", "float64"]
SIZE = 7680


def with_arrays(xp, X, Z, kernel, gamma):
    """One product, then passes in place. `xp` is numpy or torch."""
    if kernel == "laplacian":
        K = torch.cdist(X, Z, 1) if xp is torch else cdist(X, Z, "cityblock")
        K *= -gamma
        return xp.exp(K, out=K)
    if kernel in ("linear", "poly", "sigmoid"):
        K = (X if kernel == "linear" else gamma * X) @ Z.T
        if kernel == "linear":
            return K
        K += 1
        return xp.tanh(K, out=K) if kernel == "sigmoid" else xp.multiply(K * K, K, out=K)
    scale = {"rbf": -1, "matern12": 2, "matern32": 6, "matern52": 10}[kernel] * gamma
    K = (-2 * scale * X) @ Z.T
    K += scale * (X * X).sum(1)[:, None]
    K += scale * (Z * Z).sum(1)
    if kernel == "rbf":
        return xp.exp(K, out=K)
    r = xp.sqrt(xp.clip(K, 0, None, out=K), out=K)
    if kernel == "matern12":
        return xp.exp(xp.negative(r, out=r), out=r)
    factor = r + 1 if kernel == "matern32" else (r / 3 + 1) * r + 1
    factor *= xp.exp(xp.negative(r, out=r), out=r)
    return factor


def points(n, d, dtype):
    return np.random.default_rng(0).standard_normal((2, n, d)).astype(dtype)


def race_grams(race, n, d, dtype, kernel):
    (X, Z), gamma = points(n, d, dtype), 1 / d
    peers = {
        "numpy": partial(with_arrays, np, X, Z, kernel, gamma),
        "torch": partial(with_arrays, torch, torch.from_numpy(X), torch.from_numpy(Z), kernel, gamma),
    }
    if not kernel.startswith("matern") and n < SIZE:
        peers["scikit-learn"] = partial(pairwise_kernels, X, Z, kernel, filter_params=True, gamma=gamma)
    ours = partial(fastlt.gram, X, Z, kernel, gamma=gamma)
    limits = {"product alone": lambda: X @ Z.T} if n == SIZE else None
    results = race(ours, peers, work=n * n, unit="entries", limits=limits)
    np.testing.assert_allclose(results["fastlt"][:50], results["numpy"][:50], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("d", [16, 54, 128, 784])
def test_gram_rbf(race, d, dtype):
    race_grams(race, SIZE, d, dtype, "rbf")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kernel", KERNEL_NAMES)
def test_gram_every_kernel(race, kernel, dtype):
    race_grams(race, 3000, 54, dtype, kernel)


@pytest.mark.parametrize("n", [100, 500])
def test_gram_small(race, n):
    race_grams(race, n, 16, "float64", "rbf")


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_gram_sparse(race, kernel):
    X = synthetic_text(4000).X
    peers = {"scikit-learn": partial(pairwise_kernels, X, metric=kernel)}
    results = race(partial(fastlt.gram, X, kernel=kernel), peers, work=4000**2, unit="entries")
    np.testing.assert_allclose(results["fastlt"][:50], results["scikit-learn"][:50], atol=1e-5)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("d", "columns"), [(16, 1), (54, 1), (784, 1), (16, 10), (16, 100)])
def test_kernel_matmul(race, d, columns, dtype):
    (X, Z), V = points(SIZE, d, dtype), points(SIZE, columns, dtype)[0]

    def chunked(xp, X, Z, V):
        return xp.concatenate([with_arrays(xp, X[i : i + 256], Z, "rbf", 1 / d) @ V for i in range(0, SIZE, 256)])

    peers = {
        "numpy": partial(chunked, np, X, Z, V),
        "torch": partial(chunked, torch, *map(torch.from_numpy, (X, Z, V))),
    }
    results = race(partial(fastlt.kernel_matmul, X, Z, V, "rbf"), peers, work=SIZE**2, unit="entries")
    np.testing.assert_allclose(results["fastlt"], results["numpy"], atol=1e-3)
