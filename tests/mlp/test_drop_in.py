"""With one seed, the estimators start where scikit-learn's do and see the same batches, so whole fits must agree."""

import numpy as np
import pytest
from scipy import sparse
from sklearn import neural_network
from sklearn.utils.estimator_checks import check_estimator

import fastlt

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

rng = np.random.default_rng(0)
X = rng.normal(size=(331, 7)) * (rng.random((331, 7)) < 0.7)
SIGNAL = X @ rng.normal(size=(7, 3)) + 0.5 * rng.normal(size=(331, 3))
WEIGHTS = rng.integers(0, 4, len(X)).astype(float)
TARGETS = {
    "binary": ("MLPClassifier", np.where(SIGNAL[:, 0] > 0, "yes", "no")),
    "multiclass": ("MLPClassifier", 5 * SIGNAL.argmax(axis=1) - 1),
    "multilabel": ("MLPClassifier", (SIGNAL > 0).astype(int)),
    "regression": ("MLPRegressor", SIGNAL[:, 0]),
    "multioutput": ("MLPRegressor", SIGNAL),
    "counts": ("MLPRegressor", rng.poisson(np.exp(0.3 * SIGNAL[:, 0]))),
}
STOPS_SOON = {"max_iter": 200, "tol": 0.01, "n_iter_no_change": 2}
CASES = {  # target, parameters, whether rows are weighted
    **{name: (name, {"loss": "poisson"} if name == "counts" else {}, False) for name in TARGETS},
    "weighted": ("multiclass", {"batch_size": 50}, True),
    "deep": ("multiclass", {"hidden_layer_sizes": (40, 3, 70), "activation": "tanh", "alpha": 1.0}, False),
    "linear": ("binary", {"hidden_layer_sizes": ()}, False),
    "logistic": ("binary", {"activation": "logistic", "hidden_layer_sizes": 9}, False),
    "one_row_a_step": ("regression", {"batch_size": 1, "max_iter": 2}, False),
    "in_order": ("regression", {"shuffle": False, "solver": "sgd"}, False),
    "invscaling": ("binary", {"solver": "sgd", "learning_rate": "invscaling", "nesterovs_momentum": False}, False),
    "adaptive": ("binary", {"solver": "sgd", "learning_rate": "adaptive", **STOPS_SOON}, False),
    "stops_on_loss": ("multioutput", STOPS_SOON, False),
    "early_binary": ("binary", {"early_stopping": True, **STOPS_SOON}, False),
    "early_multiclass": ("multiclass", {"early_stopping": True, **STOPS_SOON}, True),
    "early_multilabel": ("multilabel", {"early_stopping": True, **STOPS_SOON}, False),
    "early_regression": ("multioutput", {"early_stopping": True, **STOPS_SOON}, False),
    "lbfgs": ("multiclass", {"solver": "lbfgs", "alpha": 0.1}, True),
}


def both(target, **parameters):
    name, y = TARGETS[target]
    parameters = {"random_state": 3, "max_iter": 6} | parameters
    return getattr(fastlt, name)(**parameters), getattr(neural_network, name)(**parameters), y


def assert_same_model(ours, theirs):
    public = {name for name in vars(theirs) if name.endswith("_")}
    assert {name for name in vars(ours) if name.endswith("_")} == public | {"device_"}
    for name in public:
        mine, expected = getattr(ours, name), getattr(theirs, name)
        if name in ("coefs_", "intercepts_"):
            for layer, expected_layer in zip(mine, expected, strict=True):
                np.testing.assert_allclose(layer, expected_layer, atol=1e-8, strict=True)
        elif np.asarray(expected).dtype.kind == "f":
            np.testing.assert_allclose(mine, expected, rtol=1e-8, err_msg=name)
        else:
            np.testing.assert_array_equal(mine, expected, err_msg=name)
    if hasattr(theirs, "predict_proba"):
        np.testing.assert_array_equal(ours.predict(X), theirs.predict(X), strict=True)
        np.testing.assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-8, strict=True)
        np.testing.assert_allclose(ours.predict_log_proba(X), theirs.predict_log_proba(X), atol=1e-7, strict=True)
    else:
        np.testing.assert_allclose(ours.predict(X), theirs.predict(X), atol=1e-8, strict=True)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array], ids=["dense", "csr"])
@pytest.mark.parametrize("target, parameters, weighted", CASES.values(), ids=list(CASES))
def test_fit_matches_scikit_learn(target, parameters, weighted, form):
    ours, theirs, y = both(target, **parameters)
    weights = WEIGHTS if weighted else None
    assert_same_model(ours.fit(form(X), y, weights), theirs.fit(X, y, weights))


@pytest.mark.parametrize("solver", ["adam", "sgd"])
def test_partial_fit_matches_scikit_learn(solver):
    ours, theirs, y = both("multiclass", solver=solver, learning_rate="invscaling" if solver == "sgd" else "constant")
    for model in (ours, theirs):
        model.partial_fit(X[y > 0], y[y > 0], classes=[9, -1, 4])
        model.partial_fit(X[:40], y[:40]).partial_fit(X[:1], y[:1])
    assert_same_model(ours, theirs)


def test_warm_start_then_partial_fit_matches_scikit_learn():
    ours, theirs, y = both("regression", warm_start=True)
    for model in (ours, theirs):
        model.fit(X, y).fit(X[:100], y[:100])
        model.coefs_[0][2] = 0
        model.partial_fit(X, y)
    assert_same_model(ours, theirs)


@pytest.mark.parametrize("name", ["MLPClassifier", "MLPRegressor"])
def test_defaults_are_scikit_learns(name):
    assert getattr(neural_network, name)().get_params().items() <= getattr(fastlt, name)().get_params().items()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["MLPClassifier", "MLPRegressor"])
def test_estimator_checks(name):
    check_estimator(getattr(fastlt, name)(max_iter=100), on_skip=None)
