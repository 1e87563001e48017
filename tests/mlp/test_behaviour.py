import _thread
import pickle
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression

from fastlt import MLPClassifier, MLPRegressor
from fastlt.backends.cpu.network.training import CpuTraining

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

rng = np.random.default_rng(0)
X = rng.normal(size=(200, 5))
TARGET = X[:, 0] - X[:, 1] ** 2
LABELS = np.digitize(TARGET + rng.normal(size=200), [-1, 1])


def weights_of(model):
    return np.concatenate([part.ravel() for part in model.coefs_ + model.intercepts_])


@pytest.mark.parametrize(
    "parameters",
    [{}, {"early_stopping": True}, {"solver": "gd"}, {"hidden_layer_sizes": (), "learning_rate_init": 1e-4}],
    ids=str,
)
def test_divergence_is_reported_and_leaves_no_model(parameters):
    model = MLPRegressor(**{"solver": "sgd", "learning_rate_init": 10, "random_state": 0} | parameters)
    with pytest.raises(ValueError, match=r"diverged.* (epoch|step) [1-5]\..*learning_rate_init"):
        model.fit(1000 * X, 1000 * TARGET)
    assert vars(model).keys() == vars(clone(model)).keys()


def test_a_failed_partial_fit_loses_nothing():
    model = MLPRegressor(solver="sgd", batch_size=10, random_state=0).partial_fit(X, TARGET)
    before = pickle.dumps(model)
    with pytest.raises(ValueError, match="diverged"):
        model.partial_fit(1e100 * X, TARGET)
    assert pickle.dumps(model) == before


def test_lbfgs_backs_off_from_an_overflowing_trial():
    counts = np.random.default_rng(1).poisson(np.exp(X[:, 0]))
    model = MLPRegressor("poisson", (), solver="lbfgs", warm_start=True, max_iter=1, alpha=0).fit(X, counts)
    model.coefs_[0][:], model.intercepts_[0][:] = 0, 0
    model.set_params(max_iter=500).fit(X * [1000, 1, 1, 1, 1], counts)
    assert model.coefs_[0][0, 0] == pytest.approx(1e-3, rel=0.15)


@pytest.mark.parametrize("second", ["same", "shuffled", "grown", "sparse"])
def test_validation_rows_never_feed_a_step(second, monkeypatch):
    orders, run = [], CpuTraining.run
    monkeypatch.setattr(CpuTraining, "run", lambda self, steps: orders.append(steps.order.copy()) or run(self, steps))
    model = MLPRegressor(early_stopping=True, warm_start=True, max_iter=2).fit(X[:150], TARGET[:150])
    held_out = np.setdiff1d(np.arange(150), orders)
    orders.clear()
    rows = (
        np.arange(150) if second == "same" else np.random.default_rng(1).permutation(200 if second == "grown" else 150)
    )
    model.fit(sparse.csr_array(X[rows]) if second == "sparse" else X[rows], TARGET[rows])
    assert len(held_out) == 15
    np.testing.assert_array_equal(np.setdiff1d(rows, rows[np.concatenate(orders)]), held_out)


def test_warm_start_on_new_rows_is_judged_on_new_rows():
    model = MLPRegressor(early_stopping=True, warm_start=True, learning_rate_init=0.02, random_state=0)
    model.fit(X[:100], X[:100, 0]).fit(X[100:], -TARGET[100:])
    assert model.score(X[100:], -TARGET[100:]) > 0.8


def test_own_validation_set_picks_the_epoch():
    model = MLPClassifier(early_stopping=True, learning_rate_init=0.05, random_state=0)
    model.fit(X[:120], LABELS[:120], X_val=X[120:], y_val=LABELS[120:], sample_weight_val=abs(X[120:, 0]))
    assert model.t_ == 120 * model.n_iter_
    assert model.score(X[120:], LABELS[120:], abs(X[120:, 0])) == pytest.approx(max(model.validation_scores_))
    assert model.validation_scores_[-1] < model.best_validation_score_


@pytest.mark.parametrize("class_weight", [{0: 3.0, 2: 0.5}, "balanced"], ids=str)
def test_no_hidden_layer_with_class_weights_is_logistic_regression(class_weight):
    model = MLPClassifier((), solver="lbfgs", alpha=2, tol=1e-9, class_weight=class_weight).fit(X, LABELS)
    expected = LogisticRegression(C=0.5, tol=1e-9, class_weight=class_weight).fit(X, LABELS)
    np.testing.assert_allclose(model.predict_proba(X), expected.predict_proba(X), atol=1e-3)


def test_a_batch_without_weight_is_no_step():
    model = MLPRegressor(solver="sgd", momentum=0, batch_size=50, shuffle=False, max_iter=2, random_state=0)
    weighted = clone(model).fit(X, TARGET, np.arange(200) >= 100)
    np.testing.assert_array_equal(weights_of(weighted), weights_of(model.fit(X[100:], TARGET[100:])))


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("hidden, batch", [((100,), 500), ((300, 200), 100)], ids=["shards", "panels"])
def test_one_seed_gives_one_result_at_any_thread_count(hidden, batch, form, many_cores):
    rows, labels = form(np.tile(X, (5, 4))), np.tile(LABELS, 5)

    def result(n_jobs):
        model = MLPClassifier(hidden, batch_size=batch, max_iter=3, dropout=0.2, random_state=0, n_jobs=n_jobs)
        return np.concatenate([weights_of(model.fit(rows, labels)), model.loss_curve_, model.predict_proba(rows)[:, 0]])

    with ThreadPoolExecutor(3) as pool:
        for other in pool.map(result, [2, 3, 5]):
            np.testing.assert_array_equal(other, result(1))


def test_ctrl_c_cuts_an_epoch_short(monkeypatch):
    model = MLPRegressor(hidden_layer_sizes=(500, 500), batch_size=1, max_iter=1).fit(X[:2], TARGET[:2])
    before, finished, run = weights_of(model), threading.Event(), CpuTraining._run_compiled

    def interrupted(*arguments):
        threading.Timer(0.05, _thread.interrupt_main).start()
        try:
            return run(*arguments)
        finally:
            finished.set()

    monkeypatch.setattr(CpuTraining, "_run_compiled", interrupted)
    with pytest.raises(KeyboardInterrupt):
        model.fit(np.tile(X, (10_000, 1)), np.tile(TARGET, 10_000))  # an epoch of many minutes
    assert finished.wait(20)
    np.testing.assert_array_equal(weights_of(model), before)


def test_fit_does_not_copy_the_data():
    rows = np.tile(X, (100, 40))
    model = MLPClassifier((10,), max_iter=1).fit(rows[:200], LABELS)
    tracemalloc.start()
    model.fit(rows, np.tile(LABELS, 100))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < rows.nbytes / 4


def test_fitted_state_is_plain_data():
    def is_plain(value):
        if isinstance(value, list | tuple | dict):
            return all(map(is_plain, value.values() if isinstance(value, dict) else value))
        return value is None or isinstance(value, np.ndarray | int | float | str)

    assert is_plain(vars(MLPClassifier(early_stopping=True, max_iter=2).fit(X, LABELS)))


@pytest.mark.parametrize("solver", ["adam", "gd", "lbfgs"])
def test_verbose_shows_the_loss(solver, capsys):
    MLPRegressor(solver=solver, max_iter=3, verbose=True).fit(X, TARGET)
    shown = capsys.readouterr().err
    assert "3/3" in shown
    assert "loss=" in shown


def test_precision_follows_the_first_fit():
    model = MLPRegressor(max_iter=1).fit(X.astype(np.float32), TARGET).partial_fit(X, TARGET)
    assert model.coefs_[0].dtype == model.predict(X.astype(np.float32)).dtype == np.float32
    assert model.predict(X).dtype == np.float64


def test_one_class_and_sparse_labels():
    model = MLPClassifier(max_iter=1).fit(X, ["only"] * 200)
    assert set(model.predict(X)) == {"only"}
    np.testing.assert_array_equal(model.predict_proba(X), np.ones((200, 1)))
    dense = MLPClassifier(max_iter=1, random_state=0).fit(X, X > 0)
    predicted = clone(dense).fit(X, sparse.csr_array(X > 0)).predict(X)
    np.testing.assert_array_equal(predicted.toarray(), dense.predict(X))


@pytest.mark.parametrize(
    "parameters, arguments, message",
    [
        ({"solver": "lbfgs", "dropout": 0.1}, {}, "dropout needs a solver"),
        ({"solver": "gd", "average": True}, {}, "average needs a solver"),
        ({"hidden_layer_sizes": (), "dropout": 0.1}, {}, "hidden units"),
        ({"hidden_layer_sizes": (3, 0)}, {}, "hidden_layer_sizes"),
        ({"sampling": "replacement", "shuffle": False}, {}, "shuffle=True"),
        ({"early_stopping": True, "validation_fraction": 0.001}, {}, "too small"),
        ({"class_weight": {0: 0, 1: 0, 2: 0}}, {}, "zero"),
        ({"class_weight": {0: 0, 1: 0, 2: 0}, "solver": "lbfgs"}, {}, "zero"),
        ({}, {"X_val": X, "y_val": LABELS}, "early_stopping=True"),
        ({"early_stopping": True}, {"X_val": X}, "both"),
        ({"early_stopping": True}, {"X_val": X[:, :2], "y_val": LABELS}, "features"),
        ({"early_stopping": True}, {"X_val": X, "y_val": LABELS + 1}, "classes"),
        ({}, {"y": np.c_[LABELS, LABELS]}, "one label a row"),
        ({}, {"y": TARGET}, "Unknown label type"),
        ({}, {"sample_weight": -np.ones(200)}, "Negative"),
    ],
)
def test_bad_requests_are_named(parameters, arguments, message):
    with pytest.raises(ValueError, match=message):
        MLPClassifier(**parameters).fit(**{"X": X, "y": LABELS} | arguments)


@pytest.mark.parametrize("parameters", [{"learning_rate": "adaptive"}, {"solver": "lbfgs", "early_stopping": True}])
def test_what_scikit_learn_ignores_gets_a_warning(parameters):
    with pytest.warns(UserWarning, match="has no effect"):
        MLPClassifier(max_iter=1, **parameters).fit(X, LABELS)


def test_changed_shapes_are_refused():
    model = MLPClassifier(max_iter=1, warm_start=True).fit(X, LABELS)
    with pytest.raises(ValueError, match="same classes"):
        model.fit(X, LABELS % 2)
    with pytest.raises(ValueError, match="cannot go on"):
        model.set_params(hidden_layer_sizes=7).fit(X, LABELS)
    model.coefs_[1] = model.coefs_[1][:50]
    with pytest.raises(ValueError, match="do not make a network"):
        model.predict(X)
