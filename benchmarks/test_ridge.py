"""Kernel ridge regression and its grid search against scikit-learn, at the same test error or scores."""

import tracemalloc
from functools import partial

import numpy as np
import pytest
from sklearn import kernel_ridge
from sklearn.model_selection import GridSearchCV

import fastlt
from benchmarks import workloads

ALPHAS, GAMMAS = [0.001, 0.01, 0.1, 1, 10], [0.01, 0.03, 0.1, 0.3, 1]


def load(data_set, name, n, dtype=np.float64):
    if name == "synthetic":
        return workloads.synthetic_regression(n, dtype=dtype)
    workload = workloads.real_regression(data_set, name, dtype)
    return workload._replace(X=workload.X[:n], y=workload.y[:n])


def error_on_test_rows(workload, model):
    return np.sqrt(np.mean((model.predict(workload.X_test) - workload.y_test) ** 2))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name, n", [("synthetic", 200), ("synthetic", 2000), ("synthetic", 8000), ("kin40k", 8000)])
def test_ridge_fit(race, data_set, name, n, dtype):
    workload = load(data_set, name, n, dtype)
    ours, theirs = (module.KernelRidge(0.01, kernel="rbf", **workload.parameters) for module in (fastlt, kernel_ridge))
    error, sample = partial(error_on_test_rows, workload), workload[:2]
    race(partial(ours.fit, *sample), {"scikit-learn": partial(theirs.fit, *sample)}, work=n, unit="rows", quality=error)
    assert error(ours) <= 1.01 * error(theirs)


@pytest.mark.parametrize("name", ["synthetic", "kin40k"])
def test_ridge_fit_36000_rows(benchmark, data_set, name):
    """Alone, since scikit-learn needs tens of gigabytes and minutes."""
    workload = load(data_set, name, 36_000)
    model = fastlt.KernelRidge(0.01, kernel="rbf", **workload.parameters)
    tracemalloc.start()
    benchmark.pedantic(model.fit, workload[:2])
    benchmark.extra_info.update(peak_bytes=tracemalloc.get_traced_memory()[1])
    tracemalloc.stop()
    benchmark.extra_info.update(test_error=error_on_test_rows(workload, model))
    assert benchmark.extra_info["peak_bytes"] < 2e9


@pytest.mark.parametrize("inside", ["scikit-learn", "fastlt"])
@pytest.mark.parametrize("name, n", [("synthetic", 1000), ("kin40k", 4000)])
def test_ridge_grid(race, data_set, name, n, inside):
    sample = load(data_set, name, n)[:2]
    ours = fastlt.KernelRidgeCV(alphas=ALPHAS, gammas=GAMMAS)
    single = (fastlt if inside == "fastlt" else kernel_ridge).KernelRidge(kernel="rbf")
    theirs = GridSearchCV(single, {"alpha": ALPHAS, "gamma": GAMMAS})
    peers = {f"GridSearchCV({inside})": partial(theirs.fit, *sample)}
    race(partial(ours.fit, *sample), peers, work=125, unit="fits", quality=lambda model: model.best_score_)
    np.testing.assert_allclose(ours.cv_results_["mean_test_score"], theirs.cv_results_["mean_test_score"], atol=1e-4)
