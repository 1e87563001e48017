import _thread
import inspect
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import sklearn.svm
from scipy import sparse
from sklearn.base import clone, is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import estimator_checks

from fastlt import LinearSVC, LinearSVR, certify
from tests.linear.objectives import objective

# Each machine, and the duality gap that it promises at the default tol.
MACHINES = {
    "squared_hinge": (LinearSVC(), 1e-8),
    "squared_hinge_dual": (LinearSVC(dual=True), 1e-8),
    "squared_hinge_primal": (LinearSVC(dual=False), 1e-8),
    "hinge": (LinearSVC(loss="hinge"), 1e-6),
    "l1": (LinearSVC(penalty="l1"), 1e-4),
    "crammer_singer": (LinearSVC(multi_class="crammer_singer"), 1e-6),
    "epsilon": (LinearSVR(epsilon=0.2), 1e-6),
    "no_epsilon": (LinearSVR(), 1e-6),
    "squared_epsilon": (LinearSVR(epsilon=0.2, loss="squared_epsilon_insensitive"), 1e-8),
}
SHAPES = {"tall": (300, 9, 1.0), "wide": (60, 2100, 0.02), "mostly_zero": (3000, 40, 0.1)}


def sample(model, n, d, density=1.0, classes=3, seed=0):
    rng = np.random.default_rng(seed)
    X = (rng.normal(size=(n, d)) * (rng.random((n, d)) < density) / np.sqrt(d * density)).astype(np.float32)
    y = 2 * X @ rng.normal(size=d) + 0.5 * rng.normal(size=n) + 0.3
    if is_classifier(model):
        y = np.digitize(y, np.quantile(y, np.arange(1, classes) / classes))
    return X.astype(np.float64), y, rng.integers(0, 4, n).astype(float)


def machine(name, **settings):
    return clone(MACHINES[name][0]).set_params(**{"random_state": 0, **settings})


def assert_gap_is_true(model, X, y, weights=None):
    reported = (model.dual_objective_ + model.duality_gap_).sum()
    assert objective(model, X, y, weights) == pytest.approx(reported, rel=1e-9)


@estimator_checks.parametrize_with_checks([machine(name) for name in ("squared_hinge", "crammer_singer", "no_epsilon")])
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_estimator_checks(estimator, check):
    check(clone(estimator).set_params(tol=1e-12) if "equivalence" in check.func.__name__ else estimator)


@pytest.mark.parametrize("kind", [LinearSVC, LinearSVR])
def test_parameters_and_defaults(kind):
    theirs, ours = (inspect.signature(each).parameters for each in (getattr(sklearn.svm, kind.__name__), kind))
    assert list(ours.values())[: len(theirs)] == [
        p.replace(annotation=ours[p.name].annotation) for p in theirs.values()
    ]


@pytest.mark.filterwarnings("ignore:Liblinear failed")
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", MACHINES)
def test_reaches_the_optimum_that_liblinear_finds(name, shape):
    settings = {"C": 2.0, "intercept_scaling": 0.7, "fit_intercept": shape != "wide"}
    model = machine(name, **settings)
    X, y, weights = sample(model, *SHAPES[shape], classes=2 if shape == "mostly_zero" else 3)
    if is_classifier(model):
        model.set_params(class_weight="balanced" if shape == "wide" else {0: 0.5, 1: 2})
    parameters = {key: value for key, value in model.get_params().items() if key not in ("device", "n_jobs")}
    theirs = getattr(sklearn.svm, type(model).__name__)(**{**parameters, "tol": 1e-6, "max_iter": 3000})
    best = objective(theirs.fit(X, y, weights), X, y, weights)
    for rows in (X, X.astype(np.float32), sparse.csr_array(X)):
        model.fit(rows, y, weights)
        assert_gap_is_true(model, X, y, weights)
        assert model.dual_objective_.sum() <= best * (1 + 1e-12)
        assert objective(model, X, y, weights) <= best * (1 + MACHINES[name][1])
        assert np.shape(model.intercept_) == np.shape(theirs.intercept_) and model.coef_.shape == theirs.coef_.shape
        assert np.isclose(model.predict(rows), theirs.predict(X), atol=0.1).mean() > 0.97


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("name", [name for name in MACHINES if name != "crammer_singer"])
def test_converges_on_awkward_data(name, seed):
    rng = np.random.default_rng(seed)
    model = machine(name, C=10 ** rng.uniform(-3, 3))
    X, y, weights = sample(model, int(rng.integers(20, 4000)), int(rng.integers(3, 40)), seed=seed)
    X = X * 10 ** rng.uniform(-2, 2, X.shape[1]) + [0, 30][seed % 2]
    X[:, 0], X[: len(X) // 5], X[-2:] = X[:, 1] + X[:, 2], X[-3], 0
    assert_gap_is_true(model.fit(X, y, weights), X, y, weights)


@pytest.mark.parametrize("name", ["squared_hinge", "hinge"])
def test_slow_ascent_hands_over_to_newton_steps_without_a_hessian(monkeypatch, name):
    X, y, _ = sample(machine(name), 1000, 30, classes=2)
    exact = machine(name, C=5).fit(X + 1, y)
    monkeypatch.setattr("fastlt.solvers.linear._LARGEST_HESSIAN", 0)
    model = machine(name, C=5).fit(X + 1, y)
    assert (exact.solver_, model.solver_) == ("newton", "dual+newton")
    assert objective(model, X + 1, y) == pytest.approx(objective(exact, X + 1, y), rel=MACHINES[name][1])


@pytest.mark.parametrize("name", MACHINES)
def test_weights_are_repeats(name):
    X, y, weights = sample(machine(name), 90, 5)
    repeats = np.repeat(np.arange(len(y)), weights.astype(int))
    weighted, repeated = machine(name, tol=1e-8).fit(X, y, weights), machine(name, tol=1e-8).fit(X[repeats], y[repeats])
    np.testing.assert_allclose(weighted.coef_, repeated.coef_, atol=1e-5)


@pytest.mark.parametrize("name", ["squared_hinge", "crammer_singer"])
def test_a_class_without_weight_is_never_predicted(name):
    X, y, _ = sample(machine(name), 200, 4, classes=4)
    model, others = machine(name).fit(X, y, y != 0), machine(name).fit(X[y != 0], y[y != 0])
    assert model.decision_function(X).shape == (200, 4)
    np.testing.assert_array_equal(model.predict(100 * X), others.predict(100 * X))
    with pytest.raises(ValueError, match="at least 2 classes"):
        model.fit(X, y, y == 0)


def test_untidy_sparse_input_is_left_as_it_was():
    X, y, _ = sample(LinearSVC(), 100, 6)
    features = np.tile(np.r_[5:-1:-1, 0:6], 100)
    untidy = sparse.csr_array((np.hstack([X[:, ::-1], X]).ravel() / 2, features, np.arange(101) * 12), X.shape)
    untidy.data.flags.writeable = untidy.indices.flags.writeable = False
    np.testing.assert_allclose(LinearSVC().fit(untidy, y).coef_, LinearSVC().fit(X, y).coef_, atol=1e-10)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("name", ["squared_hinge_dual", "hinge", "l1"])
def test_threads_do_not_change_the_result(many_cores, name, classes):
    X, y, _ = sample(machine(name), 30_000, 30, classes=classes)
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(lambda n_jobs: machine(name, n_jobs=n_jobs).fit(X, y).coef_, [1, 2, 4])
    assert all(np.array_equal(first, other) for other in others)


@pytest.mark.parametrize("name", MACHINES)
def test_an_unfinished_fit_warns_and_reports_its_gap(name):
    X, y, _ = sample(machine(name), 300, 9)
    with pytest.warns(ConvergenceWarning, match="max_iter=1"):
        model = machine(name, max_iter=1).fit(X, y)
    assert model.n_iter_ == (10 if name == "crammer_singer" else 1)
    assert_gap_is_true(model, X, y)
    assert model.dual_objective_.sum() <= objective(machine(name).fit(X, y), X, y)


def test_an_interrupted_fit_stops_and_leaves_the_earlier_model(capsys):
    X, y, _ = sample(LinearSVC(), 5000, 20)
    model = machine("crammer_singer", verbose=True).fit(X[:100], y[:100])
    assert "100%" in capsys.readouterr().err
    before = model.coef_
    threading.Timer(0.3, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        model.set_params(C=1e9, max_iter=10**9).fit(X, y)
    used = time.process_time()
    time.sleep(0.2)
    assert model.coef_ is before and time.process_time() - used < 0.1


@pytest.mark.parametrize("name", ["squared_hinge", "squared_hinge_dual", "crammer_singer", "epsilon"])
def test_overflow_raises(name):
    X, y, _ = sample(machine(name), 50, 3)
    with pytest.raises(ValueError, match="too large"):
        machine(name).fit(1e200 * X, y)


@pytest.mark.parametrize(
    "model, message",
    [
        (LinearSVC(penalty="l1", loss="hinge"), "Unsupported set"),
        (LinearSVC(penalty="l1", dual=True), "Unsupported set"),
        (LinearSVR(dual=False), "Unsupported set"),
        (LinearSVR(epsilon=-1), "epsilon"),
        (LinearSVC(device="cuda"), r"CPU only.*SVC\(kernel='linear'\)"),
    ],
)
def test_refuses(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(*sample(model, 20, 3)[:2])


def test_gets_the_certificate_of_a_linear_classifier():
    X, y, _ = sample(LinearSVC(), 600, 4, classes=2)
    ours, theirs = (certify(kind(), X, y, "pac-bayes", random_state=0) for kind in (LinearSVC, sklearn.svm.LinearSVC))
    assert ours.risk_bound == pytest.approx(theirs.risk_bound, abs=1e-3)
