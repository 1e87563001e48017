import numpy as np
import pytest
from scipy import sparse, stats

from fastlt import StochasticMLPClassifier
from fastlt.backends import select_backend
from fastlt.backends.network import Distribution, Examples, Network, Rule, Steps
from fastlt.formulas.optimisers import Optimiser
from fastlt.formulas.posteriors import OBJECTIVES, Posterior
from tests.cuda.devices import cases, needs_gpu, real_gpu

pytestmark = pytest.mark.usefixtures("gpu")
NETWORK = Network((7, 37, 9, 3), "relu", 0.0, "log_loss")


def both_backends():
    return [select_backend(device, 1).networks() for device in ("cuda", "cpu")]


@pytest.mark.parametrize(
    ("dropout", "form", "block_bytes"),
    cases(
        [0.0, 0.3],
        [np.float32, np.asarray, sparse.csr_array],
        [30_000, 200_000, 2**28],
        emulated=[(0.0, np.asarray, 200_000), (0.0, np.float32, 30_000), (0.3, sparse.csr_array, 2**28)],
    ),
)
def test_draws_are_those_of_the_cpu(monkeypatch, dropout, form, block_bytes):
    """The same key gives the same numbers, so only a tie within rounding could tell the back ends apart."""
    monkeypatch.setattr("fastlt.backends.cuda.matrices._BLOCK_BYTES", block_bytes)
    rng = np.random.default_rng(0)
    X, keys = form(rng.normal(size=(500 if real_gpu() else 45, 7))), rng.integers(2**64, size=3, dtype=np.uint64)
    distribution = Distribution(rng.normal(size=NETWORK.n_parameters), 2 * rng.random(NETWORK.n_parameters), dropout)
    drawn, expected = (backend.draw_classes(NETWORK, distribution, X, keys) for backend in both_backends())
    assert (expected[0] != expected[1]).mean() > 0.3
    np.testing.assert_array_equal(drawn, expected, strict=True)


def test_a_score_that_overflows_is_flagged():
    X, ones = np.float32([[1] * 7, [1e30] * 7]), np.ones(NETWORK.n_parameters)
    drawn = both_backends()[0].draw_classes(NETWORK, Distribution(ones, ones), X, np.uint64([1]))
    assert (drawn >= 0).tolist() == [[True, False]]


@pytest.mark.parametrize(
    ("kind", "objective"),
    cases(["gaussian", "dropout"], OBJECTIVES, emulated=[("gaussian", "quadratic"), ("dropout", "lambda")]),
)
def test_steps_from_the_same_draws_are_those_of_the_cpu(kind, objective):
    rng, size, dropout = np.random.default_rng(0), NETWORK.n_parameters, 0.25 * (kind == "dropout")
    examples = Examples(rng.normal(size=(50, 7)), rng.integers(3, size=(50, 1)))
    posterior = Posterior(kind, objective, 0.05, 1 - dropout, 1.5, 0.5, 50.0, 3.0)
    rule = Rule(Optimiser("adam"), dropout=dropout, seed=5, posterior=posterior)
    ours, theirs = (backend.start_training(NETWORK, examples, rule) for backend in both_backends())
    start = {"mean": 0.4 * rng.normal(size=size), "prior_mean": 0.4 * rng.normal(size=size), "rho": np.full(size, -3.0)}
    noises = []
    with ours, theirs:
        for slot in {*rule.slots} & {*start, "weights"}:
            for training in (ours, theirs):
                training.write(slot, start.get(slot, start["mean"]))
        for step in range(3):
            steps = Steps(np.arange(50), 50, np.full(1, 0.01), np.ones(1), 50 * step, 0.7)
            np.testing.assert_allclose(ours.run(steps), theirs.run(steps), rtol=1e-10)
            for slot in rule.slots[1:]:
                np.testing.assert_allclose(ours.read(slot), theirs.read(slot), rtol=1e-7, atol=1e-12)
            theirs.write("weights", drawn := ours.read("weights"))
            std = np.logaddexp(0, ours.read("rho")) if kind == "gaussian" else posterior.prior_std
            noises.append(((drawn - ours.read("mean")) / std)[drawn != 0])
    noise = np.concatenate(noises)
    assert len(noise) / (3 * size) == pytest.approx(1 - dropout, abs=0.04)
    assert len(np.unique(noise.round(9))) == len(noise)
    assert stats.kstest(noise, "norm").pvalue > 1e-3


@needs_gpu
def test_a_whole_fit_is_as_good_as_on_the_cpu():
    X = np.random.default_rng(0).normal(size=(6000, 10)).astype(np.float32)
    y = X[:, :3].argmax(axis=1)
    fits = [StochasticMLPClassifier(random_state=0, max_iter=20, device=device).fit(X, y) for device in ("cuda", "cpu")]
    assert fits[0].loss_curve_[-1] == pytest.approx(fits[1].loss_curve_[-1], rel=0.1)
    assert fits[0].score(X, y) == pytest.approx(fits[1].score(X, y), abs=0.02)
