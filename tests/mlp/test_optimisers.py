"""Training against a float64 NumPy loop, step for step."""

import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning

from fastlt import MLPRegressor, nn
from fastlt.formulas.noise import threefry
from tests.mlp import plain

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

rng = np.random.default_rng(0)
X, Y = rng.normal(size=(50, 4)), rng.normal(size=(50, 2))
RATE, ALPHA = 0.01, 0.5
OPTIMISERS = {
    "sgd": {"solver": "sgd", "momentum": 0},
    "momentum": {"solver": "sgd", "momentum": 0.8, "nesterovs_momentum": False},
    "nesterov": {"solver": "sgd", "momentum": 0.8},
    "adagrad": {"solver": "adagrad", "epsilon": 1e-3},
    "rmsprop": {"solver": "rmsprop", "rho": 0.7, "epsilon": 1e-3},
    "adam": {"solver": "adam", "beta_1": 0.6, "beta_2": 0.7, "epsilon": 1e-3},
}


def textbook_direction(name, state, g, t):
    """What is subtracted from a weight, at a rate of 1."""
    if name in ("sgd", "momentum", "nesterov"):
        state["v"] = 0.8 * state.get("v", 0) + g
        return {"sgd": g, "momentum": state["v"], "nesterov": 0.8 * state["v"] + g}[name]
    state["s"] = state.get("s", 0) + g**2 if name == "adagrad" else 0.7 * state.get("s", 0) + 0.3 * g**2
    state["m"] = 0.6 * state.get("m", 0) + 0.4 * g
    return (state["m"] * np.sqrt(1 - 0.7**t) / (1 - 0.6**t) if name == "adam" else g) / (np.sqrt(state["s"]) + 1e-3)


def start_of(random, sizes):
    layers = [
        [random.uniform(-np.sqrt(6 / (a + b)), np.sqrt(6 / (a + b)), shape) for shape in ((a, b), b)]
        for a, b in zip(sizes, sizes[1:], strict=False)  # noqa: RUF007
    ]
    return [layer[0] for layer in layers] + [layer[1] for layer in layers]


def trajectory(name, arrays, batches, rates=None, X=X, Y=Y):
    states, half, path = [{} for _ in arrays], len(arrays) // 2, []
    for t, rows in enumerate(batches, 1):
        gradients = plain.relu_gradients(arrays[:half], arrays[half:], X[rows], Y[rows], ALPHA)
        rate = RATE if rates is None else rates[t - 1]
        arrays = [
            w - rate * textbook_direction(name, s, g, t) for w, s, g in zip(arrays, states, gradients, strict=True)
        ]
        path.append(arrays)
    return path


def model_of(name, **parameters):
    common = {"hidden_layer_sizes": (11,), "learning_rate_init": RATE, "alpha": ALPHA, "random_state": 1, "tol": 0}
    return MLPRegressor(**common | OPTIMISERS[name] | parameters)


def arrays_of(model):
    return model.coefs_ + model.intercepts_


@pytest.mark.parametrize("name", OPTIMISERS)
def test_each_step_of_each_optimiser(name):
    arrays, batches = start_of(np.random.RandomState(1), (4, 11, 2)), np.split(np.arange(50), [1, 8, 9, 30])
    model, state = model_of(name), None
    for rows, expected in zip(batches, trajectory(name, arrays, batches), strict=True):
        plain.assert_all_close(arrays_of(model.partial_fit(X[rows], Y[rows])), expected, 1e-13)
        _, *gradients = nn.loss_and_gradients(
            arrays[:2], arrays[2:], X[rows], Y[rows], loss="squared_error", alpha=ALPHA
        )
        arrays, state = nn.optimiser_step(
            arrays, [*gradients[0], *gradients[1]], state, learning_rate=RATE, **OPTIMISERS[name]
        )
        plain.assert_all_close(arrays, expected, 1e-13)


@pytest.mark.parametrize("dtype, tolerance", [(np.float32, 2e-5), (np.float64, 1e-12)])
@pytest.mark.parametrize(
    "hidden, batch", [((100,), 200), ((100,), 1200), ((300, 300), 130), ((500, 500), 700)], ids=str
)  # shards; a last batch of one row; panels; chunks
def test_every_way_to_cut_a_batch(hidden, batch, dtype, tolerance):
    rng = np.random.default_rng(1)
    X, Y = rng.normal(size=(1201, 20)).astype(dtype), rng.normal(size=(1201, 2))
    batches = np.split(np.arange(1201), range(batch, 1201, batch))
    expected = trajectory("nesterov", start_of(np.random.RandomState(1), (20, *hidden, 2)), batches, X=X, Y=Y)[-1]
    model = model_of("nesterov", hidden_layer_sizes=hidden, batch_size=batch, max_iter=1, shuffle=False).fit(X, Y)
    plain.assert_all_close(arrays_of(model), expected, tolerance)


def test_sampling_with_replacement_and_the_step_schedule():
    random = np.random.RandomState(1)
    start = start_of(random, (4, 11, 2))
    batches = np.concatenate([random.randint(50, size=50) for _ in range(5)]).reshape(-1, 10)
    expected = trajectory("adam", start, batches, np.repeat([RATE, RATE, RATE / 2, RATE / 2, RATE / 4], 5))[-1]
    schedule = {"learning_rate": "step", "step_epochs": 2, "step_factor": 0.5}
    model = model_of("adam", batch_size=10, max_iter=5, sampling="replacement", **schedule).fit(X, Y)
    plain.assert_all_close(arrays_of(model), expected, 1e-13)


@pytest.mark.parametrize("average, skipped", [(True, 0), (65, 6)])
def test_averaging_in_fit_and_across_partial_fits(average, skipped):
    path = trajectory("sgd", start_of(np.random.RandomState(1), (4, 11, 2)), np.tile(np.arange(50), 3).reshape(-1, 10))
    expected = [np.mean(iterates, axis=0) for iterates in zip(*path[skipped:], strict=True)]
    fitted, streamed = (model_of("sgd", batch_size=10, max_iter=3, shuffle=False, average=average) for _ in range(2))
    plain.assert_all_close(arrays_of(fitted.fit(X, Y)), expected, 1e-13)
    plain.assert_all_close(arrays_of(streamed.partial_fit(X, Y).partial_fit(X, Y).partial_fit(X, Y)), expected, 1e-13)


def test_dropout_descends_the_masked_network_with_fresh_masks():
    random, hidden = np.random.RandomState(1), (19, 6)
    arrays, seed = start_of(random, (4, *hidden, 2)), random.randint(2**31)
    for visits in np.arange(100, dtype=np.uint32).reshape(4, 25, 1):
        words = [
            threefry((seed, layer), (np.arange(size, dtype=np.uint32), visits))[0] for layer, size in enumerate(hidden)
        ]
        masks, rows = [(word / 2**32 >= 0.3) / 0.7 for word in words], visits[:, 0] % 50

        def objective(rows=rows, masks=masks):
            return plain.objective(
                arrays[:3], arrays[3:], X[rows], Y[rows], "squared_error", "relu", ALPHA, masks=masks
            )

        for array, gradient in zip(arrays, plain.finite_differences(objective, arrays), strict=True):
            array -= RATE * gradient
    model = model_of("sgd", hidden_layer_sizes=hidden, batch_size=25, max_iter=2, shuffle=False, dropout=0.3).fit(X, Y)
    plain.assert_all_close(arrays_of(model), arrays, 1e-9)
    np.testing.assert_allclose(model.predict(X), plain.scores(model.coefs_, model.intercepts_, X), atol=1e-13)


def test_gradient_descent_steps_and_warns():
    expected = trajectory("nesterov", start_of(np.random.RandomState(1), (4, 11, 2)), [np.arange(50)] * 7)[-1]
    with pytest.warns(ConvergenceWarning, match="gradient of norm"):
        model = model_of("nesterov", solver="gd", max_iter=7).fit(X, Y)
    assert model.n_iter_ == len(model.loss_curve_) == 7
    plain.assert_all_close(arrays_of(model), expected, 1e-13)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("solver", ["gd", "lbfgs"])
def test_no_hidden_layer_is_ridge_regression(solver):
    model = model_of("nesterov", solver=solver, hidden_layer_sizes=(), learning_rate_init=0.2, tol=1e-7).fit(X, Y)
    centred = X - X.mean(axis=0)
    ridge = np.linalg.solve(centred.T @ centred + ALPHA * np.eye(4), centred.T @ Y)
    np.testing.assert_allclose(model.coefs_[0], ridge, atol=1e-4)
    if solver == "gd":
        gradients = plain.relu_gradients(model.coefs_, model.intercepts_, X, Y, ALPHA)
        assert 1e-9 < np.sqrt(sum((gradient**2).sum() for gradient in gradients)) <= 1e-7
