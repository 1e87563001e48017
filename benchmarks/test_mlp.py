"""Networks against JAX, torch and scikit-learn: whole calls of `fit` and `predict`, at equal test accuracy."""

import importlib.util
import tracemalloc
from functools import cache, partial
from itertools import pairwise

import numpy as np
import pytest
from sklearn import neural_network

import fastlt
from benchmarks import network_peers, workloads

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

# name: data, hidden layers, batch size, epochs
NETWORKS = {
    "synthetic_small": (partial(workloads.synthetic_classification, 20_000, 20, classes=4), (100,), 200, 10),
    "synthetic_wide": (partial(workloads.synthetic_classification, 20_000, 300), (400, 200), 128, 2),
    "letter": ("letter26", (64, 64), 32, 10),
    "ijcnn1": ("ijcnn1", (100,), 200, 10),
    "mnist_256": ("mnist10", (256,), 128, 4),
    "mnist_3x600": ("mnist10", (600, 600, 600), 250, 2),
}


def load(data_set, name, dtype=np.float32):
    source, hidden, batch, epochs = NETWORKS[name]
    X, y, X_test, y_test, _ = (
        source(dtype=dtype) if callable(source) else workloads.real_classification(data_set, source, dtype)
    )
    classes = np.unique(y)
    parameters = {"hidden_layer_sizes": hidden, "batch_size": batch, "max_iter": epochs, "random_state": 0}
    return workloads.Workload(X, classes.searchsorted(y), X_test, classes.searchsorted(y_test), parameters)


def operations(sizes, backward):
    """For one row. The first layer passes no gradient down."""
    products = [2 * a * b for a, b in pairwise(sizes)]
    return 3 * sum(products) - products[0] if backward else sum(products)


def race_fits(race, workload, peers=None, limits=None, **changes):
    X, y, X_test, y_test, parameters = workload
    parameters = parameters | changes
    ours, theirs = (partial(module.MLPClassifier(**parameters).fit, X, y) for module in (fastlt, neural_network))
    score = cache(lambda model: model.score(X_test, y_test))
    peers, work = {"scikit-learn": theirs, **(peers or {})}, len(y) * parameters["max_iter"]
    models = race(ours, peers, work=work, unit="rows", quality=score, limits=limits)
    assert score(models["fastlt"]) >= score(models["scikit-learn"]) - 0.01


@pytest.mark.parametrize("solver", ["adam", "sgd"])
@pytest.mark.parametrize("name", NETWORKS)
def test_mlp_fit(race, data_set, name, solver):
    workload, (_, hidden, batch, epochs) = load(data_set, name), NETWORKS[name]
    X, y = workload[:2]
    sizes = (X.shape[1], *hidden, int(y.max()) + 1)
    trainers = {"jax": network_peers.jax_trainer, "torch": network_peers.torch_trainer}
    peers = {
        peer: trainer(X, y, sizes, batch, solver, epochs)
        for peer, trainer in trainers.items()
        if importlib.util.find_spec(peer)
    }
    work = operations((*sizes[:-1], 1 if sizes[-1] == 2 else sizes[-1]), backward=True) * len(y) * epochs
    network_peers.at_peak_rate(1e6)
    options = {"solver": solver, "learning_rate_init": network_peers.RATES[solver], "nesterovs_momentum": False}
    race_fits(race, workload, peers, {"peak": partial(network_peers.at_peak_rate, work)}, **options)


@pytest.mark.parametrize("name", NETWORKS)
def test_mlp_float64(race, data_set, name):
    race_fits(race, load(data_set, name, np.float64), max_iter=max(1, NETWORKS[name][3] // 4))


@pytest.mark.parametrize("name", ["synthetic_small", "letter", "mnist_256"])
def test_mlp_batch_of_one(race, data_set, name):
    workload = load(data_set, name, np.float64)
    race_fits(race, workload._replace(X=workload.X[:1000], y=workload.y[:1000]), batch_size=1, max_iter=1)


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
@pytest.mark.parametrize("n", [300, 5000])
def test_mlp_defaults(race, n, solver):
    workload = workloads.synthetic_classification(n, dtype=np.float64)._replace(parameters={"random_state": 0})
    race_fits(race, workload, solver=solver, max_iter=30)


def test_mlp_sparse(race):
    race_fits(race, workloads.synthetic_text(4000)._replace(parameters={"random_state": 0}), max_iter=1)


@pytest.mark.parametrize("rows", [1, 100, 100_000])
@pytest.mark.parametrize("name", NETWORKS)
def test_mlp_predict(race, data_set, name, rows):
    X, y, X_test, _, parameters = load(data_set, name)
    some = np.random.default_rng(0).permutation(len(y))[:2000]
    ours, theirs = (module.MLPClassifier(**parameters).fit(X[some], y[some]) for module in (fastlt, neural_network))
    theirs.coefs_, theirs.intercepts_, X = ours.coefs_, ours.intercepts_, X_test[np.arange(rows) % len(X_test)]
    work = rows * operations((X.shape[1], *map(len, ours.intercepts_)), backward=False)
    limits = {"peak": partial(network_peers.at_peak_rate, work)} if rows > 100 else None
    peers = {"scikit-learn": partial(theirs.predict, X)}
    results = race(partial(ours.predict, X), peers, work=rows, unit="rows", limits=limits)
    assert (results["fastlt"] == results["scikit-learn"]).mean() > 0.999


@pytest.mark.parametrize("name", NETWORKS)
def test_stochastic_against_plain(race, data_set, name):
    """The peer here is fastlt's own `MLPClassifier`: a ratio of 0.33 is three times its cost."""
    X, y, _, _, parameters = load(data_set, name)
    stochastic, plain = fastlt.StochasticMLPClassifier(prior="random", **parameters), fastlt.MLPClassifier(**parameters)
    plain.fit(X[:1000], np.resize(np.unique(y), 1000))
    models = race(
        partial(stochastic.fit, X, y), {"plain": partial(plain.fit, X, y)}, work=len(y) * plain.max_iter, unit="rows"
    )
    assert models["fastlt"].n_iter_ == models["plain"].n_iter_


def test_mlp_memory():
    """Beyond the data: the weights and their two moments, packed and as attributes, and one batch's activations."""
    X, y, *_ = workloads.synthetic_classification(20_000, 1000)
    model = fastlt.MLPClassifier((1000, 1000), max_iter=1).fit(X[:500], y[:500])
    tracemalloc.start()
    model.fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * sum(coef.nbytes for coef in model.coefs_)
