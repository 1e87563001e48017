import numpy as np
import pytest
from scipy import sparse

from fastlt import MLPClassifier, MLPRegressor
from tests.cuda.devices import cases, needs_gpu, real_gpu
from tests.mlp import test_drop_in as on_cpu

pytestmark = [
    pytest.mark.usefixtures("gpu"),
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
]

SETTINGS = {  # target, parameters
    "adam_relu_softmax": ("classes", {}),
    "nesterov_tanh_binary": ("binary", {"solver": "sgd", "activation": "tanh", "alpha": 0.5}),
    "momentum_logistic_multilabel": (
        "labels",
        {"solver": "sgd", "nesterovs_momentum": False, "activation": "logistic"},
    ),
    "sgd_identity_averaged": ("numbers", {"solver": "sgd", "momentum": 0, "activation": "identity", "average": True}),
    "adagrad_leaky_poisson": ("counts", {"solver": "adagrad", "activation": "leaky_relu", "loss": "poisson"}),
    "rmsprop_swish_dropout": ("classes", {"solver": "rmsprop", "activation": "swish", "dropout": 0.3}),
    "lbfgs": ("classes", {"solver": "lbfgs", "alpha": 0.5}),
    "no_hidden_layer_early_stopping": ("binary", {"hidden_layer_sizes": (), "early_stopping": True}),
}


def fit_on_both(setting, form, rows, features, **parameters):
    rng = np.random.default_rng(0)
    X, weights = rng.normal(size=(rows, features)) * (rng.random((rows, features)) < 0.7), rng.integers(3, size=rows)
    target, own = SETTINGS[setting]
    y = {
        "classes": X[:, :5].argmax(axis=1),
        "binary": X[:, 0] > 0,
        "labels": (X[:, :3] > 0).astype(int),
        "numbers": X[:, :2] + 1,
        "counts": rng.poisson(np.exp(X[:, 0] / 2)),
    }[target]
    kind = MLPRegressor if target in ("numbers", "counts") else MLPClassifier
    parameters = {"random_state": 0, "max_iter": 2, "hidden_layer_sizes": (9, 32), "batch_size": 37} | parameters | own
    fits = [kind(device=device, **parameters).fit(form(X), y, weights) for device in ("cuda", "cpu")]
    tolerance = {"rtol": 1e-3, "atol": 1e-4} if form is np.float32 else {"rtol": 1e-8, "atol": 1e-10}
    assert [fit.device_ for fit in fits] == ["cuda", "cpu"]
    np.testing.assert_allclose(*(fit.loss_ for fit in fits), **tolerance)
    for pair in zip(*(fit.coefs_ + fit.intercepts_ for fit in fits), strict=True):
        assert pair[0].dtype == pair[1].dtype
        np.testing.assert_allclose(*pair, **tolerance)
    for method in ("predict", "predict_proba") if kind is MLPClassifier else ("predict",):
        model = fits[0]
        outputs = [getattr(model.set_params(device=device), method)(form(X)) for device in ("cuda", "cpu")]
        np.testing.assert_allclose(*np.asarray(outputs, float), **tolerance)


@pytest.mark.parametrize(
    ("setting", "form"),
    cases(
        SETTINGS,
        [np.asarray, np.float32, sparse.csr_array],
        emulated=[(setting, [np.float32, sparse.csr_array, np.asarray][k % 3]) for k, setting in enumerate(SETTINGS)],
    ),
)
def test_training_agrees_with_the_cpu(setting, form):
    fit_on_both(setting, form, 1500 if real_gpu() else 50, 7)


def test_layers_of_many_tiles_and_several_graphs(monkeypatch):
    monkeypatch.setattr("fastlt.backends.cuda.training._STEPS_IN_A_GRAPH", 2)
    fit_on_both("adam_relu_softmax", np.asarray, 90, 70, hidden_layer_sizes=(70, 101), max_iter=1)


def test_gradient_over_blocks_of_rows(monkeypatch):
    monkeypatch.setattr("fastlt.backends.cuda.training._GRADIENT_BLOCK_BYTES", 20_000)
    fit_on_both("lbfgs", np.asarray, 50, 7, max_iter=1)


@needs_gpu
@pytest.mark.parametrize("form", [np.asarray, np.float32])
@pytest.mark.parametrize("batch_size", [1, 250, 2000])
def test_wide_networks(batch_size, form):
    sizes = {"hidden_layer_sizes": (600, 301, 600), "batch_size": batch_size, "learning_rate_init": 1e-4}
    fit_on_both("nesterov_tanh_binary", form, min(4000, 100 * batch_size), 333, **sizes)


@needs_gpu
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array], ids=["dense", "csr"])
@pytest.mark.parametrize("case", on_cpu.CASES)
def test_fit_matches_scikit_learn(gpu_by_default, case, form):
    on_cpu.test_fit_matches_scikit_learn(*on_cpu.CASES[case], form)


def test_divergence_is_reported():
    X = 1e3 * np.random.default_rng(0).normal(size=(40, 3))
    with pytest.raises(ValueError, match="diverged"):
        MLPRegressor(hidden_layer_sizes=5, solver="sgd", learning_rate_init=10, batch_size=8, device="cuda").fit(
            X, X[:, 0]
        )
