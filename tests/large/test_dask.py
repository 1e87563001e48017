"""Dask arrays on a real cluster of two worker processes, which listens on the loopback interface only."""

import os
import pickle
import signal

import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster
from scipy import sparse
from sklearn.base import clone
from sklearn.model_selection import KFold

import fastlt
from fastlt import SVC, SVCCV, SVR, KernelRidge, MLPClassifier, NuSVC, NuSVR, OneClassSVM
from fastlt.backends.blocks.dual_state import BlockDualState
from fastlt.backends.dask.rows import ClusterRows, _deal, _Run
from fastlt.backends.interface import KernelOverflowError
from fastlt.inputs import by_blocks
from tests.large.test_checkpoints import assert_same_model, saving, writes_of
from tests.reference import dense, kernel_matrix
from tests.svm.checks import assert_optimal, noisy_classes, noisy_curve

BINARY, THREE_CLASSES, CURVE = noisy_classes(3000), noisy_classes(2400, classes=3), noisy_curve(1500)


@pytest.fixture(autouse=True)
def small_working_sets(monkeypatch):
    monkeypatch.setattr("fastlt.backends.blocks.dual_state._SIZE", 16)


@pytest.fixture(scope="module")
def client():
    SVC().fit(*BINARY)  # so that the workers find most code compiled
    settings = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    http = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(**settings, scheduler_kwargs=http) as cluster, Client(cluster, set_as_default=False) as client:
        yield client


@pytest.fixture
def cluster(client):
    with client.as_current():
        yield client


def chunked(X, rows=700):
    return da.from_array(X, chunks=(rows, *X.shape[1:]), asarray=False)


def scores(model, X):
    return getattr(model, "decision_function", model.predict)(X)


CASES = {
    "SVC": (SVC(C=3), *BINARY),
    "penalised": (SVC(intercept="penalised"), *BINARY),
    "linear": (SVC(kernel="linear"), *THREE_CLASSES),
    "sparse": (SVC(), sparse.csr_array(BINARY[0] * (BINARY[0] > 0.5)), BINARY[1]),
    "NuSVC": (NuSVC(nu=0.6), *THREE_CLASSES),
    "SVCCV": (SVCCV(Cs=[0.01, 3], gammas=["scale"], cv=KFold(2)), *noisy_classes(1400)),
    "SVR": (SVR(), *CURVE),
    "NuSVR": (NuSVR(), *CURVE),
    "OneClassSVM": (OneClassSVM(), *BINARY),
    "direct ridge": (KernelRidge(kernel="rbf"), *CURVE),
    "iterative ridge": (KernelRidge(kernel="rbf", solver="cg"), *CURVE),
    "linear ridge": (KernelRidge(solver="cg"), *CURVE),
    "Nyström": (KernelRidge(kernel="rbf", n_centers=100, random_state=0), *CURVE),
}


@pytest.mark.parametrize(("model", "X", "y"), CASES.values(), ids=list(CASES))
def test_a_fit_gives_the_answer_of_one_machine(cluster, model, X, y):
    weights = np.random.default_rng(0).integers(3, size=len(y))
    expected = clone(model).fit(X, y, sample_weight=weights)
    model = clone(model).fit(chunked(X), chunked(y), sample_weight=chunked(weights))
    assert model.device_ == "dask"
    answers = scores(model, chunked(X))
    assert isinstance(answers, da.Array)
    np.testing.assert_allclose(answers.compute(), scores(expected, X), atol=0.01)
    np.testing.assert_allclose(scores(pickle.loads(pickle.dumps(model)), X), answers.compute(), atol=1e-12)
    if type(model) is SVC:
        assert_optimal(model, X, y, weights)


def test_probabilities_labels_and_score(cluster):
    X, y = noisy_classes(600)
    y, model = np.array(["no", "yes"])[y], SVC(probability=True, random_state=0)
    expected, model = clone(model).fit(X, y), model.fit(chunked(X, 200), y)
    labels, chances = model.predict(chunked(X, 250)), model.predict_proba(chunked(X, 250))
    assert model.score(chunked(X, 250), chunked(y)) == model.score(X, y)
    wanted = model.predict(X)
    model.fit(X, y[::-1])
    np.testing.assert_array_equal(labels.compute(), wanted)
    np.testing.assert_allclose(chances.compute(), expected.predict_proba(X), atol=0.005)


def test_only_working_sets_leave_the_workers(cluster, monkeypatch):
    X, y = noisy_classes(30_000, d=2)
    X[:, 0] += 6 * y
    fetched, fetch = [], ClusterRows.fetch

    def spy(rows, wanted):
        assert len({worker for (worker,) in cluster.who_has(rows.shards).values()}) == 2
        fetched.append(wanted)
        return fetch(rows, wanted)

    monkeypatch.setattr(ClusterRows, "fetch", spy)
    monkeypatch.setattr(ClusterRows, "bytes_worth_a_wait", 0)  # as for wide rows
    assert_optimal(SVC().fit(chunked(X, 30_000), y), X, y)
    assert max(map(len, fetched)) < len(y) / 5
    assert len(np.unique(np.concatenate(fetched))) < len(y) / 2


def test_only_samples_of_rows_leave_the_workers_for_centres(cluster, monkeypatch):
    monkeypatch.setattr("fastlt.solvers.ridge.nystrom._SMALLEST_SAMPLE", 500)
    fetched, fetch = [], ClusterRows.fetch
    monkeypatch.setattr(ClusterRows, "fetch", lambda rows, wanted: fetched.append(wanted) or fetch(rows, wanted))
    (X, y), model = noisy_curve(8000), KernelRidge(kernel="rbf", n_centers=50, random_state=0)
    np.testing.assert_allclose(clone(model).fit(chunked(X), y).predict(X), model.fit(X, y).predict(X), atol=1e-3)
    assert 0 < sum(map(len, fetched)) < len(y) / 5


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_a_selection_of_rows_is_a_matrix_like_any_other(cluster, tmp_path, form):
    X, y = CURVE
    whole, model = by_blocks(chunked(form(X), 400), None, None), KernelRidge(kernel="rbf", solver="cg")
    for rows in (np.random.default_rng(0).integers(len(y), size=300), np.arange(1499, 1400, -1)):
        part = whole.select(rows)
        np.testing.assert_array_equal(dense(part[5:60]), X[rows[5:60]])
        assert part.variance() == pytest.approx(X[rows].var())
    fastlt.save(clone(model).fit(part, y[rows]), tmp_path / "model.npz")
    expected = model.fit(X[rows], y[rows]).predict(X)
    np.testing.assert_allclose(fastlt.load(tmp_path / "model.npz").predict(X), expected, atol=1e-4)


def test_neither_chunks_nor_an_interruption_change_a_bit(cluster, tmp_path):
    X, y = BINARY
    expected, model = SVC().fit(chunked(X), y), saving(SVC(), tmp_path)
    writes_of(model, chunked(X, 3000), y, interrupt_at=3)
    unknown_sizes = da.from_array(np.vstack([X, X + 100]), chunks=(900, 3))
    assert model.fit(unknown_sizes[unknown_sizes[:, 0] < 50], y).resumed_
    assert_same_model(model, expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_gram_matrices_and_products(cluster, dtype, monkeypatch):
    monkeypatch.setattr("fastlt.backends.dask.lazy._GRAM_SIDE", 500)
    rng = np.random.default_rng(0)
    X, Z, V = (rng.normal(size=shape).astype(dtype) for shape in [(900, 5), (600, 5), (600, 2)])
    K, options = kernel_matrix(X, Z, "rbf", 0.3, 3, 1), {"kernel": "rbf", "gamma": 0.3}

    def check(result, expected):
        assert result.dtype == np.asarray(result).dtype == dtype and result.shape == expected.shape
        np.testing.assert_allclose(result, expected, atol=3e-5 if dtype == np.float32 else 1e-12)

    check(fastlt.gram(chunked(X), **options), kernel_matrix(X, X, "rbf", 0.3, 3, 1))
    check(fastlt.gram(chunked(sparse.csr_array(X)), sparse.csr_array(Z), **options), K)
    for left, right in [(chunked(X), Z), (X, chunked(Z, 250)), (chunked(X), chunked(Z, 250))]:
        check(fastlt.gram(left, right, **options), K)
        check(fastlt.kernel_matmul(left, right, chunked(V, 400), **options), K @ V)
        check(fastlt.kernel_matmul(left, right, V[:, 0], **options), K @ V[:, 0])
        operator = fastlt.KernelOperator(left, right, **options)
        check(operator @ V, K @ V)
        check(operator.T @ X[:, 0], K.T @ X[:, 0])


def test_bad_input_names_its_cause(cluster):
    X, y = noisy_classes(600)
    spoilt, huge = X.copy(), X.copy()
    spoilt[-1, 0], huge[301] = np.nan, 1e200
    for error, cause, model, rows in [
        (ValueError, "X contains NaN", SVC(), chunked(spoilt)),
        (KernelOverflowError, "not finite", SVC(kernel="poly", gamma=1), chunked(huge)),
        (ValueError, "inconsistent numbers", SVC(), chunked(X[1:])),
        (ValueError, "two dimensions", SVC(), chunked(X[:, 0])),
        (ValueError, "array declares", SVC(), chunked(X).map_blocks(lambda chunk: chunk[1:])),
        (ZeroDivisionError, "by zero", SVC(), chunked(X).map_blocks(lambda chunk: 1 / 0, meta=X)),
        (ValueError, "device=None", SVC(device="cpu"), chunked(X)),
        (TypeError, "compute", SVC(kernel="precomputed"), chunked(X @ X.T)),
        (TypeError, "compute", MLPClassifier(), chunked(X)),
    ]:
        with pytest.raises(error, match=cause):
            model.fit(rows, y)
    with pytest.raises(ValueError, match="3 features"):
        SVC().fit(X, y).predict(chunked(X[:, :3]))


def test_a_fit_needs_a_client():
    with pytest.raises(RuntimeError, match=r"start a dask\.distributed\.Client"):
        SVC().fit(chunked(BINARY[0]), BINARY[1])


@pytest.mark.parametrize("seed", range(20))
def test_every_row_is_dealt_once_and_fairly(seed):
    rng = np.random.default_rng(seed)
    threads = {f"w{k}": int(rng.integers(1, 4)) for k in range(rng.integers(1, 6))}
    ends = rng.integers(1, 3000, size=rng.integers(1, 9)).cumsum() + 1500
    runs = [_Run(first, last, k) for k, (first, last) in enumerate(zip([0, *ends], ends, strict=False))]
    dealt = _deal(runs, rng.choice([*threads, "gone"], len(runs)).tolist(), threads)
    rows = {worker: np.concatenate([np.arange(*run[:2]) for run in own]) for worker, own in dealt.items()}
    np.testing.assert_array_equal(np.sort(np.concatenate(list(rows.values()))), np.arange(ends[-1]))
    assert all(len(rows[w]) <= 1.05 * ends[-1] * threads[w] / sum(threads.values()) + 2 for w in rows)


def test_a_worker_killed_in_mid_fit(cluster, monkeypatch):
    X, y = noisy_classes(12_000)
    expected, ascend, rounds = SVC(C=5).fit(chunked(X), y), BlockDualState.ascend, []
    before = cluster.run(os.getpid)

    def fatal(state, *arguments):
        rounds.append(state)
        if len(rounds) == 4:
            os.kill(max(before.values()), signal.SIGKILL)
        return ascend(state, *arguments)

    monkeypatch.setattr(BlockDualState, "ascend", fatal)
    model = SVC(C=5).fit(chunked(X), y)
    assert len(rounds) > 5 and max(before.values()) not in cluster.run(os.getpid, on_error="ignore").values()
    assert_same_model(model, expected)
    assert_optimal(model, X, y)
