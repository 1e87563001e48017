import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.special import expit, softmax

from fastlt import nn
from fastlt.formulas.noise import threefry
from tests.mlp import plain

PAIRS = [(name, "log_loss") for name in plain.ACTIVATIONS] + [("tanh", name) for name in list(plain.ROW_LOSSES)[1:]]


@pytest.mark.parametrize("activation, loss", PAIRS)
def test_gradients_match_finite_differences(activation, loss):
    rng = np.random.default_rng(0)
    coefs, intercepts = plain.random_network(rng, (5, 9, 4, 3))
    X, y, weights = rng.normal(size=(21, 5)), plain.random_targets(rng, loss, 21, 3), rng.random(21)
    options = {"loss": loss, "activation": activation, "alpha": 0.3, "sample_weight": weights, **plain.SHAPES}

    result = nn.loss_and_gradients(coefs, intercepts, X, y, **options)

    def objective():
        return plain.objective(coefs, intercepts, X, y, loss, activation, 0.3, weights)

    assert result.loss == pytest.approx(objective(), rel=1e-13)
    expected = plain.finite_differences(objective, coefs + intercepts)
    plain.assert_all_close(result.coefs + result.intercepts, expected, 1e-8)
    scores = nn.forward(coefs, intercepts, X, activation=activation, **plain.SHAPES)
    np.testing.assert_allclose(scores, plain.scores(coefs, intercepts, X, activation), atol=1e-13)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    sizes=st.lists(st.integers(1, 140), min_size=2, max_size=4),
    n=st.integers(1, 70) | st.integers(380, 900),
    dtype=st.sampled_from([np.float32, np.float64]),
    form=st.sampled_from([np.asarray, np.asfortranarray, sparse.csr_array]),
)
@example([1100, 1], 803, np.float32, np.asarray)  # panels of one or two columns have products of their own
@example([37, 65, 2], 401, np.float32, np.asarray)
@example([65, 33, 1], 35, np.float64, sparse.csr_array)
def test_passes_are_right_at_any_shape(sizes, n, dtype, form):
    rng = np.random.default_rng([n, *sizes])
    coefs, intercepts = plain.random_network(rng, sizes, dtype)
    X = (rng.normal(size=(n, sizes[0])) * (rng.random((n, sizes[0])) < 0.4)).astype(dtype)
    y, tolerance = rng.normal(size=(n, sizes[-1])), 1e-12 if dtype == np.float64 else 2e-5

    scores = nn.forward(coefs, intercepts, form(X))
    result = nn.loss_and_gradients(coefs, intercepts, form(X), y, loss="squared_error", alpha=2.0)

    assert scores.dtype == result.coefs[0].dtype == dtype
    plain.assert_all_close([scores], [plain.scores(coefs, intercepts, X)], tolerance)
    assert result.loss == pytest.approx(plain.objective(coefs, intercepts, X, y, "squared_error", alpha=2), tolerance)
    # In float32 a unit within rounding of zero may take ReLU's other slope, which moves one row's share.
    slack = 0 if dtype == np.float64 else 1e-3 * (n > 100)
    expected = plain.relu_gradients(coefs, intercepts, X, y, 2.0)
    plain.assert_all_close(result.coefs + result.intercepts, expected, tolerance + slack)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("loss, output", [("log_loss", "softmax"), ("binary_log_loss", "logistic")])
def test_extreme_scores(loss, output, dtype):
    Z = np.array([[1e30, -1e30, 0], [-800, 800, 799], [-1e4, -1e4, -1e4], [40, -40, 0]], dtype)
    y = np.array([1, 0, 2, 0]) if loss == "log_loss" else np.array([[0, 1, 0], [0, 1, 1], [1, 0, 0], [1, 0, 1]])
    identity = [np.eye(3, dtype=dtype)], [np.zeros(3, dtype)]
    expected = softmax(Z.astype(float), axis=1) if output == "softmax" else expit(Z.astype(float))
    np.testing.assert_allclose(nn.forward(*identity, Z, output=output), expected, rtol=1e-5, atol=1e-37)
    for row in np.arange(len(Z))[:, None]:
        result = nn.loss_and_gradients(*identity, Z[row], y[row], loss=loss)
        assert result.loss == pytest.approx(plain.ROW_LOSSES[loss](Z[row].astype(float), y[row])[0], rel=1e-5)
        target = np.eye(3)[y[row]] if loss == "log_loss" else y[row]
        np.testing.assert_allclose(result.intercepts[0], (expected[row] - target)[0], atol=1e-6)


def test_parameter_count():
    assert nn.count_parameters([6, 4, 3, 1]) == 47
    with pytest.raises(ValueError, match="positive integers"):
        nn.count_parameters([6, 0, 1])


@pytest.mark.parametrize(
    "change, message",
    [
        ({"y": [0, 3]}, "integers from 0 to 2"),
        ({"y": [0, 0.5]}, "integers from 0 to 2"),
        ({"y": [0]}, "shape"),
        ({"X": np.ones((2, 5))}, "5 features"),
        ({"X": np.full((2, 4), np.nan)}, "NaN"),
        ({"intercepts": [np.zeros(2)]}, "do not make a network"),
        ({"loss": "hinge"}, "loss must be one of"),
        ({"activation": "gelu"}, "activation"),
    ],
)
def test_bad_arguments_are_named(change, message):
    good = {"coefs": [np.ones((4, 3))], "intercepts": [np.zeros(3)], "X": np.ones((2, 4)), "y": [0, 2]}
    with pytest.raises(ValueError, match=message):
        nn.loss_and_gradients(**good | {"loss": "log_loss"} | change)


def test_threefry_gives_the_published_answers():
    words = np.array([[0, 0, 0, 0], [2**32 - 1] * 4, [0x13198A2E, 0x03707344, 0x243F6A88, 0x85A308D3]], np.uint32).T
    expected = [[0x6B200159, 0x1CB996FC, 0xC4923A9C], [0x99BA4EFE, 0xBB002BE7, 0x483DF7A0]]
    np.testing.assert_array_equal(threefry(words[:2], words[2:]), expected)
