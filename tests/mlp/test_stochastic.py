"""Training of the posterior, and the law of its draws."""

import numpy as np
import pytest
from scipy import sparse, stats
from scipy.special import log_softmax
from sklearn.frozen import FrozenEstimator
from sklearn.utils.estimator_checks import check_estimator

from fastlt import MLPClassifier, StochasticMLPClassifier, bounds, gibbs_risk
from fastlt.backends.cpu.network import CpuNetworks
from fastlt.backends.network import Distribution, Examples, Network, Rule, Steps
from fastlt.formulas.noise import normal, threefry
from fastlt.formulas.optimisers import Optimiser
from fastlt.formulas.posteriors import OBJECTIVES, Posterior, draw_unit, is_parameter_kept
from tests.mlp import plain

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

rng = np.random.default_rng(0)
X = rng.normal(size=(300, 4))
LABELS = (X @ rng.normal(size=(4, 3))).argmax(axis=1)


def bound_as_published(objective, risk, kl, n, lam):
    budget = (kl + np.log(2 * np.sqrt(n) / 0.05)) / n
    return {
        "linear": risk + kl / np.sqrt(n),
        "classic": risk + np.sqrt(budget / 2),
        "lambda": (risk + budget / lam) / (1 - lam / 2),
        "quadratic": (np.sqrt(risk + budget / 2) + np.sqrt(budget / 2)) ** 2,
    }[objective]


@pytest.mark.parametrize(
    "kind, objective, rows",
    [*(("gaussian", name, 30) for name in OBJECTIVES), ("dropout", "linear", 30), ("gaussian", "quadratic", 3000)],
)
def test_a_step_descends_the_objective(kind, objective, rows):
    rng, network, rate = (
        np.random.default_rng(1),
        Network((4, 5, 3), "relu", 0.0, "log_loss"),
        0.25 * (kind == "dropout"),
    )
    X, y, prior = rng.normal(size=(rows, 4)), rng.integers(3, size=rows), rng.normal(size=43)
    posterior = Posterior(kind, objective, 0.3, 1 - rate, 2.0, 0.7, 900.0, np.log(2 * 30 / 0.05))
    trained = ("mean", "rho") if kind == "gaussian" else ("mean",)
    rule = Rule(Optimiser("sgd"), dropout=rate, seed=5, posterior=posterior)
    with CpuNetworks().start_training(network, Examples(X, y[:, None]), rule) as training:
        training.write("prior_mean", prior)
        for slot in trained:
            training.write(slot, rng.normal(size=43))
        training.run(Steps(np.arange(rows), rows, np.zeros(1), np.ones(1), 0))  # draws, and sums the KL
        drawn, before = training.read("weights"), [training.read(slot) for slot in trained]
        terms = training.run(Steps(np.arange(rows), rows, np.full(1, 0.1), np.ones(1), rows, lam=0.6))
        after = [training.read(slot) for slot in trained]

    def std_of(state):
        return np.logaddexp(0, state[1]) if kind == "gaussian" else 0.3

    def kl_of(state):
        return (
            bounds.dropout_kl(state[0] - prior, rate, 0.3)
            if rate
            else bounds.gaussian_kl(state[0], std_of(state), prior, 0.3)
        )

    noise = (drawn - before[0]) / std_of(before)

    def losses():
        weights = (before[0] + std_of(before) * noise) * (drawn != 0)
        return plain.ROW_LOSSES["log_loss"](plain.scores(*network.split(weights), X), y)

    def objective_value():
        return bound_as_published(objective, np.minimum(losses(), 2).mean() / 2, 0.7 * kl_of(before), 900, 0.6)

    assert 0 < (losses() > 2).mean() < 1
    assert terms == pytest.approx((np.minimum(losses(), 2).mean(), kl_of(after)))
    steps = [(old - new) / 0.1 for old, new in zip(before, after, strict=True)]
    plain.assert_all_close(steps, plain.finite_differences(objective_value, before), 1e-6)


def test_training_draws_are_fresh_and_of_the_stated_law():
    network, posterior = (
        Network((4, 3000, 3), "relu", 0.0, "log_loss"),
        Posterior("dropout", "linear", 0.5, 0.75, 9.0, 1.0, 9.0, 1.0),
    )
    rule, draws = Rule(Optimiser("sgd"), dropout=0.25, posterior=posterior), []
    with CpuNetworks().start_training(network, Examples(X, LABELS[:, None]), rule) as training:
        for visits in range(4):
            training.run(Steps(np.arange(1), 1, np.zeros(1), np.ones(1), visits))
            draws.append(training.read("weights"))
    kept = np.concatenate(draws)[np.concatenate(draws) != 0]
    assert len(kept) / (4 * network.n_parameters) == pytest.approx(0.75, abs=0.006)
    assert len(np.unique(kept)) == len(kept)
    assert stats.kstest(kept / 0.5, "norm").pvalue > 1e-3


def test_normal_numbers_are_box_and_mullers_and_independent():
    units, rows = np.arange(1000, dtype=np.uint32), np.arange(1000, dtype=np.uint32)[:, None]
    words = threefry((7, 8), (units, rows))
    values, next_key = normal(words, 1.0), normal(threefry((7, 9), (units, rows)), 1.0)
    radius = np.sqrt(-2 * np.log(((words[0] >> 1) * 256.0 + (words[1] & 255) + 0.5) / 2**39))
    np.testing.assert_allclose(values, -radius * np.cos(np.pi * ((words[1] >> 8) + 0.5) / 2**24), atol=1e-8)
    assert stats.kstest(values.ravel(), "norm").pvalue > 1e-3
    assert stats.binomtest(int((abs(values) > 3.5).sum()), values.size, 2 * stats.norm.sf(3.5)).pvalue > 1e-3
    for other in (np.roll(values, 1, axis=0), np.roll(values, 1, axis=1), next_key):
        assert abs((values * other).mean()) < 0.004
        assert abs(((values**2 - 1) * (other**2 - 1)).mean()) < 0.008


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("dtype, rate, n", [(np.float64, 0, 50), (np.float64, 0.3, 101), (np.float32, 0, 500)])
def test_compiled_draws_are_the_formulas(dtype, rate, n, form, many_cores):
    rng, network = np.random.default_rng(2), Network((9, 70, 5, 19), "relu", 0.0, "log_loss")
    mean, std = (rng.normal(size=network.n_parameters).astype(dtype) for _ in range(2))
    X, keys = (rng.normal(size=(n, 9)) * (rng.random((n, 9)) < 0.6)).astype(dtype), [5 << 32 | 6, 2**64 - 1]
    drawn = CpuNetworks(3).draw_classes(network, Distribution(mean, abs(std), rate), form(X), np.array(keys, np.uint64))

    rows = np.arange(n, dtype=np.uint32)[:, None]
    for key, classes in zip(np.array([[[5], [6]], [[2**32 - 1]] * 2], np.uint32), drawn, strict=True):
        inputs = X.astype(float)
        for coef, bias in zip(*network.split(np.arange(network.n_parameters, dtype=np.uint32)), strict=True):
            places, inputs = np.vstack([coef, bias]), np.c_[inputs, np.ones(n)]
            terms = inputs[:, :, None] * is_parameter_kept(key, rows[:, None], places, int(rate * 2**31))
            scores = draw_unit(key, rows, bias, (terms * mean[places]).sum(1), ((terms * std[places]) ** 2).sum(1), 1.0)
            inputs = np.maximum(scores, 0)
        np.testing.assert_array_equal(classes, scores.argmax(axis=1))


@pytest.mark.parametrize("rate", [0, 0.4])
def test_draws_have_the_law_of_whole_random_networks(rate):
    posterior = {"posterior": "dropout", "dropout": rate} if rate else {}
    model = StochasticMLPClassifier(
        (6, 4), prior="random", prior_std=0.4, max_iter=30, learning_rate_init=0.05, random_state=0, **posterior
    )
    model.fit(X, LABELS)
    rng, count, inputs = np.random.default_rng(3), 40_000, 2 * X[None, :1]
    for coef, bias, coef_std, bias_std in zip(
        model.coefs_, model.intercepts_, model.coef_stds_, model.intercept_stds_, strict=True
    ):
        layers = rng.normal(np.vstack([coef, bias]), np.vstack([coef_std, bias_std]), (count, len(coef) + 1, len(bias)))
        layers *= rng.random(layers.shape) >= rate
        scores = inputs @ layers[:, :-1] + layers[:, -1:]
        inputs = np.maximum(scores, 0)
    expected = np.bincount(scores.argmax(axis=2).ravel())
    drawn = np.array(list(model.draws(np.tile(2 * X[:1], (200, 1)), 200, random_state=0)))
    assert stats.chi2_contingency([expected, np.bincount(drawn.ravel())]).pvalue > 1e-3
    # Copies of a row, and passes, are independent: so are neighbours, and totals vary as binomial counts do.
    share = (drawn == 0).mean()
    for axis in (0, 1):
        assert (drawn == 0).sum(axis=axis).var() / (200 * share * (1 - share)) == pytest.approx(1, abs=0.35)


def test_gibbs_risk_of_a_linear_network_meets_its_closed_form():
    y = LABELS == 0
    model = StochasticMLPClassifier((), prior="zero", prior_std=0.5, learning_rate_init=0.05, random_state=0).fit(X, y)
    margins = (X @ model.coefs_[0] + model.intercepts_[0]) @ [-1, 1] * np.where(y, 1, -1)
    spreads = np.sqrt((X**2 @ model.coef_stds_[0] ** 2 + model.intercept_stds_[0] ** 2).sum(axis=1))
    exact, estimate = stats.norm.sf(margins / spreads).mean(), gibbs_risk(model, X, y, 1e-4, 1000, random_state=0)
    assert estimate.risk == pytest.approx(exact, abs=0.002)
    assert exact < estimate.upper == bounds.mc_risk_upper(estimate.risk, 300_000, 1e-4)
    assert not estimate.exact


def test_predictions_are_fresh_unless_seeded():
    model = StochasticMLPClassifier(prior="random", prior_std=0.2, random_state=0).fit(X, LABELS)
    assert (model.predict(X) != model.predict(X)).any()
    np.testing.assert_array_equal(model.predict(X, 1), model.predict(X, 1))
    gibbs_error = (model.predict(X, 1) != LABELS).mean()
    voted = model.set_params(prediction="vote").predict(X, 1)
    np.testing.assert_array_equal(voted, model.predict_proba(X, 1).argmax(axis=1))
    assert (voted != LABELS).mean() < 0.7 * gibbs_error
    with pytest.raises(ValueError, match="overflowed"):
        model.predict(X * 1e200)


@pytest.mark.parametrize("classes", [2, 3])
def test_each_prior(classes):
    y, common = LABELS % classes, {"hidden_layer_sizes": 7, "max_iter": 2, "random_state": 0}
    pretrained = MLPClassifier(**common).fit(X, y)

    def prior_scores(prior):
        model = StochasticMLPClassifier(prior=prior, **common).fit(X, y)
        return plain.scores(model.prior_coefs_, model.prior_intercepts_, X), model

    scores, model = prior_scores(FrozenEstimator(pretrained))
    np.testing.assert_allclose(log_softmax(scores, axis=1), pretrained.predict_log_proba(X), atol=1e-12)
    np.testing.assert_array_equal(prior_scores((model.prior_coefs_, model.prior_intercepts_))[0], scores)
    scores, model = prior_scores(MLPClassifier(**common))
    expected = MLPClassifier(**common).fit(X[model.prior_rows_], y[model.prior_rows_]).predict_log_proba(X)
    assert len(model.prior_rows_) == 150
    np.testing.assert_allclose(log_softmax(scores, axis=1), expected, atol=1e-12)
    assert not prior_scores("zero")[0].any()
    assert prior_scores("random")[1].kl_ < prior_scores("zero")[1].kl_ / 100


def test_one_seed_gives_one_posterior_at_any_thread_count(many_cores):
    fits = [
        StochasticMLPClassifier((300, 200), prior="random", max_iter=2, random_state=0, n_jobs=n).fit(X, LABELS)
        for n in (1, 3)
    ]
    assert fits[0].kl_ == fits[1].kl_
    np.testing.assert_array_equal(fits[0].coefs_[1], fits[1].coefs_[1])


@pytest.mark.parametrize(
    "parameters, message",
    [
        ({"dropout": 0.1}, "posterior='dropout'"),
        ({"posterior": "dropout"}, "dropout > 0"),
        ({"prior": ([np.ones((4, 3))], [np.ones(3)])}, "sizes"),
        ({"prior": MLPClassifier(activation="tanh", max_iter=1)}, "activation"),
        ({"prior": FrozenEstimator(MLPClassifier())}, "fitted"),
        ({"prior": "random", "solver": "sgd", "learning_rate_init": 1e6}, "diverged"),
    ],
)
def test_bad_requests_are_named(parameters, message):
    with pytest.raises(ValueError, match=message):
        StochasticMLPClassifier(**parameters).fit(X, LABELS)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_estimator_checks(monkeypatch):
    # The checks compare calls with each other, so here every call gets one seed.
    draws = StochasticMLPClassifier.draws
    monkeypatch.setattr(StochasticMLPClassifier, "draws", lambda self, X, n_passes, _: draws(self, X, n_passes, 0))
    check_estimator(StochasticMLPClassifier(max_iter=5, prediction="vote", n_draws=11), on_skip=None)
