"""A request that cannot fit is refused before any work, with the size that it needs. Fits leak nothing."""

import gc
import os
import tracemalloc

import numpy as np
import pytest
from scipy import sparse
from sklearn.base import clone

import fastlt
from tests.models import ESTIMATORS, sample_for

pytestmark = pytest.mark.skipif(not hasattr(os, "sysconf"), reason="Windows refuses by itself")

X, y = np.linspace(0, 1, 30_000)[:, None], np.arange(30_000) % 2
WIDE = sparse.eye_array(4, 3_000_000, format="csr")
# gigabytes: request
REQUESTS = {
    7.2: lambda: fastlt.gram(X),
    2.4: lambda: fastlt.kernel_matmul(X, X[:1], np.ones((1, 10_000))),
    2.376: lambda: fastlt.SVC(decision_function_shape="ovo").fit(X[:300], np.arange(300) // 3).decision_function(X),
    14.4: lambda: fastlt.MLPClassifier().fit(WIDE, y[:4]),
    9.6: lambda: fastlt.MLPRegressor(hidden_layer_sizes=10, solver="lbfgs").fit(WIDE, y[:4]),
    38.4: lambda: fastlt.StochasticMLPClassifier(prior="zero").fit(WIDE, y[:4]),
}


@pytest.mark.parametrize("gigabytes", REQUESTS)
def test_refused_within_a_containers_limit(gigabytes, tmp_path, monkeypatch):
    limits = [tmp_path / name for name in ("absent", "unlimited", "limited")]
    limits[1].write_text("max\n")
    limits[2].write_text("500000000\n")
    monkeypatch.setattr("fastlt.limits._CONTAINER_LIMITS", limits)
    with pytest.raises(MemoryError, match=f"needs {gigabytes:.1f} GB, but this machine has 0.5 GB"):
        REQUESTS[gigabytes]()


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("name", ESTIMATORS)
def test_memory_does_not_grow_across_fits(name):
    model = clone(ESTIMATORS[name])
    rows, targets = sample_for(model, n=300, d=30)
    model.fit(rows, targets).predict(rows)
    held = []
    tracemalloc.start()
    try:
        for fits in (1, 3):
            for _ in range(fits):
                model.fit(rows.copy(), targets).predict(rows)
            gc.collect()
            # Small blocks are the interpreter's own caches, which take many fits to fill.
            held.append(sum(block.size for block in tracemalloc.take_snapshot().traces if block.size > 1000))
    finally:
        tracemalloc.stop()
    assert held[1] - held[0] < rows.nbytes / 2
