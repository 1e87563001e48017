"""A fit that is killed or interrupted resumes to the model of one that was left alone."""

import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import sparse
from sklearn.base import clone

from fastlt import SVC, SVR, KernelRidge, NuSVC, NuSVR, OneClassSVM
from fastlt.backends.cpu.dual_state import CpuDualState
from fastlt.solvers.checkpoints import Checkpoint
from tests.svm.checks import assert_optimal, noisy_classes, noisy_curve

BINARY, FOUR_CLASSES, CURVE = noisy_classes(8000), noisy_classes(4000, classes=4), noisy_curve(2500)
CASES = {
    "SVC": (SVC(C=5), *BINARY),
    "penalised, sparse": (SVC(intercept="penalised"), sparse.csr_array(BINARY[0]), BINARY[1]),
    "hard margin": (SVC(C=np.inf, gamma=8), *noisy_classes(3000)),
    "batches and probabilities": (SVC(probability=True, random_state=0), *FOUR_CLASSES),
    "stored Gram matrix": (SVC(C=5), *noisy_classes(2000, 100)),
    "NuSVC": (NuSVC(nu=0.3), *BINARY),
    "SVR": (SVR(), *CURVE),
    "NuSVR": (NuSVR(), *CURVE),
    "OneClassSVM": (OneClassSVM(gamma=2), *BINARY),
    "ridge": (KernelRidge([0.1, 1], kernel="rbf", solver="cg"), CURVE[0], np.c_[CURVE[1], CURVE[1]]),
    "Nyström": (
        KernelRidge([0.1, 1], kernel="rbf", n_centers=100, random_state=0),
        CURVE[0],
        np.c_[CURVE[1], CURVE[1]],
    ),
}


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr("fastlt.solvers.one_vs_one._BATCH_VARIABLES", 7000)


def writes_of(model, X, y, interrupt_at=None):
    """Fits, and returns how often the checkpoint was written."""
    write, count = Checkpoint.write, 0

    def counted(checkpoint):
        nonlocal count
        write(checkpoint)
        count += 1
        if count == interrupt_at:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Checkpoint, "write", counted)
        if interrupt_at:
            with pytest.raises(KeyboardInterrupt):
                model.fit(X, y)
        else:
            model.fit(X, y)
    return count


def saving(model, folder):
    return clone(model).set_params(checkpoint=folder, checkpoint_every=0)


def assert_same_model(model, expected):
    for name in ("dual_coef_", "support_", "intercept_", "n_iter_", "probA_", "duality_gap_"):
        ours, theirs = (getattr(fitted, name, None) for fitted in (model, expected))
        np.testing.assert_array_equal(*(a.toarray() if sparse.issparse(a) else a for a in (ours, theirs)), name)


@pytest.mark.parametrize(("model", "X", "y"), CASES.values(), ids=list(CASES))
def test_an_interrupted_fit_resumes_to_the_same_bits(tmp_path, model, X, y):
    expected, model = clone(model).fit(X, y), saving(model, tmp_path)
    total = writes_of(model, X, y)
    assert not model.resumed_
    assert_same_model(model, expected)
    for stop in (total // 3 + 1, total):
        writes_of(model, X, y, interrupt_at=stop)
        assert writes_of(model, X, y) <= total - stop + 3, "work was done again"
        assert model.resumed_
        assert_same_model(model, expected)
        assert not list(tmp_path.iterdir())


def test_a_process_killed_in_the_middle_of_a_write(tmp_path):
    script = """
import os, pickle, signal, sys
model, X, y = pickle.load(sys.stdin.buffer)
syncs = iter(range(2, -1, -1))
os.fsync = lambda file: next(syncs) or os.kill(os.getpid(), signal.SIGKILL)
model.fit(X, y)
"""
    model, X, y = CASES["SVC"]
    expected, model = clone(model).fit(X, y), saving(model, tmp_path)
    job = pickle.dumps((model, X, y))
    child = subprocess.run([sys.executable, "-c", script], input=job, cwd=Path(__file__).parents[2])
    assert child.returncode == -signal.SIGKILL
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".npz", ".tmp"]
    assert model.set_params(n_jobs=1).fit(X, y).resumed_
    assert_same_model(model, expected)
    assert not list(tmp_path.iterdir())


def test_an_unseeded_fit_keeps_its_folds(tmp_path):
    model, X, y = saving(SVC(probability=True), tmp_path), *BINARY
    writes_of(model, X, y, interrupt_at=writes_of(model, X, y) // 2)
    (path,) = tmp_path.iterdir()
    saved, first = path.read_bytes(), pickle.loads(pickle.dumps(model.fit(X, y)))
    path.write_bytes(saved)
    assert_same_model(model.fit(X, y), first)


def test_other_data_and_settings_start_afresh_and_touch_no_other_file(tmp_path):
    model, X, y = saving(SVC(), tmp_path), *BINARY
    writes_of(model, X, y, interrupt_at=3)
    (tmp_path / "fastlt-notes.npz").write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    moved, relabelled, weights = X.copy(), y.copy(), np.ones(len(y))
    moved[-1, -1], relabelled[-1], weights[-1] = 0.5, 1 - y[-1], 2
    for parameters, data in [
        ({}, (moved, y)), ({}, (X, relabelled)), ({}, (X, y, weights)), ({"C": 2}, (X, y)), ({"gamma": 0.3}, (X, y)),
        ({"class_weight": {0: 2}}, (X, y)), ({"intercept": "penalised"}, (X, y)),
    ]:  # fmt: skip
        assert not clone(model).set_params(**parameters).fit(*data).resumed_
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert model.set_params(C=1).fit(X, y).resumed_


def test_another_release_goes_on_from_the_coefficients(tmp_path, monkeypatch):
    model, X, y = saving(SVC(C=5), tmp_path), *BINARY
    total = writes_of(model, X, y)
    writes_of(model, X, y, interrupt_at=total - 1)
    monkeypatch.setattr("fastlt.solvers.dual_records.__version__", "99")
    monkeypatch.delattr(CpuDualState, "resume")
    assert writes_of(model, X, y) < total / 2
    assert_optimal(model, X, y)


def test_a_file_in_the_way_is_named_and_left_alone(tmp_path):
    model, X, y = saving(SVC(), tmp_path), *BINARY
    writes_of(model, X, y, interrupt_at=2)
    (path,) = tmp_path.iterdir()
    saved = path.read_bytes()
    for contents in (b"", b"mine", saved[:-100], saved[:5000] + b"\xff" * 8 + saved[5008:]):
        path.write_bytes(contents)
        with pytest.raises(ValueError, match=f"cannot resume from .*{path.name}"):
            model.fit(X, y)
        with pytest.raises(NotADirectoryError, match="must name a folder"):
            saving(model, path).fit(X, y)
        assert path.read_bytes() == contents


def test_a_full_disk_warns_and_the_fit_ends(tmp_path, monkeypatch):
    def full(file):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.warns(UserWarning, match="No space left"):
        assert_optimal(saving(SVC(), tmp_path).fit(*BINARY), *BINARY)
