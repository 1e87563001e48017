"""Threads, forks, interrupts, other vector widths and the compile cache."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numba.core.codegen import get_host_cpu_features

from fastlt import SVC, SVCCV
from fastlt.backends.cpu.vectors import FEATURES
from tests.svm.checks import noisy_classes

ROOT = Path(__file__).parents[2]


def fitted_scores(n_jobs=2, classes=2):
    X, y = noisy_classes(4000, classes=classes)
    return SVC(n_jobs=n_jobs).fit(X, y).decision_function(X)


def run_python(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("classes", [2, 4])
def test_any_thread_count_and_concurrent_fits_give_one_result(many_cores, classes):
    expected = fitted_scores(1, classes)
    with ThreadPoolExecutor(3) as threads:
        for scores in threads.map(fitted_scores, [1, 2, 3, 5], [classes] * 4):
            np.testing.assert_array_equal(scores, expected)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_can_fit():
    expected = fitted_scores()
    with multiprocessing.get_context("fork").Pool(1) as children:
        np.testing.assert_array_equal(children.apply_async(fitted_scores).get(120), expected)


@pytest.mark.parametrize("method", ["fit", "predict"])
def test_ctrl_c_stops_the_work_and_leaves_the_model_usable(method):
    """Each call would take minutes, so this passes only by being interrupted."""
    rng = np.random.default_rng(0)
    X, y = rng.standard_normal((1_000_000, 20), np.float32), rng.integers(2, size=1_000_000)
    model = SVC(gamma=0.05).fit(X[:8000], y[:8000])
    expected = model.decision_function(X[:5])
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        for _ in range(200):
            model.fit(X, y) if method == "fit" else model.predict(X)
    time.sleep(0.2)
    busy = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - busy < 0.15, "threads are still working"
    np.testing.assert_array_equal(model.decision_function(X[:5]), expected)
    np.testing.assert_array_equal(model.fit(X[:8000], y[:8000]).decision_function(X[:5]), expected)


def test_ctrl_c_stops_a_grid_search_and_its_threads(many_cores):
    rng = np.random.default_rng(0)
    X, y = rng.standard_normal((30_000, 20), np.float32), rng.integers(2, size=30_000)
    search = SVCCV(Cs=np.logspace(0, 4, 50), gammas=[0.05, 0.1])
    SVCCV(Cs=[1], gammas=[0.05], cv=2).fit(X[:4000], y[:4000])
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        search.fit(X, y)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("fastlt_")]
    assert not hasattr(search, "best_params_")


def test_a_second_process_compiles_nothing():
    fitted_scores()
    script = """
from numba.core import event
from tests.svm.test_processes import fitted_scores
with event.install_recorder("numba:compile") as compilations:
    fitted_scores()
print(len(compilations.buffer))
"""
    assert run_python("-c", script) == "0\n"


@pytest.mark.skipif("avx2" not in FEATURES, reason="narrows an x86 target")
@pytest.mark.parametrize(
    ("dropped", "register_bytes"),
    [(("avx512", "avx10", "avxvnni", "avxifma", "amx"), 32), (("",), 16)],
    ids=["avx2", "portable"],
)
def test_narrower_vectors(dropped, register_bytes):
    kept = [flag for flag in get_host_cpu_features().split(",") if not flag[1:].startswith(dropped)]
    target = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": ",".join(kept)}
    tests = [
        "tests/cpu/test_routines.py",
        "tests/test_kernels.py::test_products_match_the_definition",
        "tests/test_kernels.py::test_gram_of_one_matrix_is_symmetric_with_a_unit_diagonal[1300-130-float32]",
        "tests/test_kernels.py::test_data_on_a_grid_and_rows_off_it",
        "tests/svm/test_optimality.py::test_every_kernel",
    ]
    script = f"""
import sys, pytest
from fastlt.backends.cpu.vectors import REGISTER_BYTES
assert REGISTER_BYTES == {register_bytes}
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", "-k", "rbf or traced or symmetric", *{tests}]))
"""
    assert " passed" in run_python("-c", script, **target)
