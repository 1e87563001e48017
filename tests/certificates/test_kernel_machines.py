"""Certificates that read a linear or kernel model's coefficients, against plain float64 linear algebra."""

import itertools
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, sparse, stats
from sklearn import svm
from sklearn.datasets import make_blobs
from sklearn.decomposition import PCA
from sklearn.frozen import FrozenEstimator
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics.pairwise import polynomial_kernel, rbf_kernel
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer, StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import fastlt
from fastlt import SVC, Compression, GaussianPosterior, Margin, Stability, bounds, certify, gibbs_risk
from fastlt.certificates.optimum import distances_to_optimum


def blobs(n, classes=2, spread=0.7):
    centres = [[-1.5, 0], [1.5, 0.5], [0, 3], [0, -3]][:classes]
    return make_blobs(n, centers=centres, cluster_std=spread, random_state=0)


def penalised(**settings):
    return SVC(**{"gamma": 0.5, "intercept": "penalised"} | settings)


X, y = blobs(400)
SIGNS = 2 * y - 1


def test_gaussian_posterior_matches_draws_of_its_weights():
    posterior = GaussianPosterior(LogisticRegression(), std=2.0, random_state=0).fit(X, y)
    mean = np.r_[posterior.model_.coef_[0], posterior.model_.intercept_]
    draws = np.random.default_rng(0).normal(mean, 2.0, size=(20_000, 3))
    drawn_risk = (SIGNS[:, None] * (np.c_[X, np.ones(400)] @ draws.T) <= 0).mean()

    result = gibbs_risk(posterior, X, y)

    assert result.exact
    assert result.risk == result.upper == pytest.approx(drawn_risk, abs=0.005)
    assert posterior.kl_ == pytest.approx(bounds.gaussian_kl(mean, 2.0, 0, 2.0))
    assert 1 - posterior.score(np.tile(X, (100, 1)), np.tile(y, 100)) == pytest.approx(result.risk, abs=0.015)


def test_copies_of_a_seeded_posterior_do_not_replay_one_draw():
    """As when each request loads the model: one draw used again and again is not the Gibbs predictor."""
    saved = pickle.dumps(GaussianPosterior(LogisticRegression(), std=1e3, random_state=0).fit(X, y))
    assert {pickle.loads(saved).predict(X[:1])[0] for _ in range(40)} == {0, 1}


def test_a_row_with_no_features_and_an_unknown_label():
    posterior = GaussianPosterior(LogisticRegression(fit_intercept=False), std=1.0).fit(X, y)

    assert gibbs_risk(posterior, [[0.0, 0.0]], [1]).risk == 0.5
    assert gibbs_risk(posterior, X[:1], [7]).risk == pytest.approx(1)


@pytest.mark.parametrize("kind", [SVC, svm.SVC])
@pytest.mark.parametrize("container", [np.asarray, np.float32, sparse.csr_array, pd.DataFrame])
def test_kernel_posterior_around_a_prior(kind, container):
    settings = {"kernel": "poly", "degree": 2, "gamma": 0.5, "coef0": 1.0}
    prior = kind(**settings).fit(X[:100], y[:100])
    estimator = GaussianPosterior(kind(**settings), std=0.3, prior=FrozenEstimator(prior))

    certificate = certify(estimator, container(X[100:]), y[100:], method="pac-bayes")

    model = certificate.model.model_
    coef = np.r_[sparse.csr_array(model.dual_coef_).toarray()[0], -prior.dual_coef_[0]]
    gram = polynomial_kernel(np.vstack([X[100:][model.support_], prior.support_vectors_]), degree=2, gamma=0.5)
    kl = (coef @ gram @ coef + (model.intercept_ - prior.intercept_)[0] ** 2) / (2 * 0.3**2)
    sizes = np.sqrt(np.diag(polynomial_kernel(X[100:], degree=2, gamma=0.5)) + 1)
    risk = stats.norm.sf(SIGNS[100:] * model.decision_function(container(X[100:])) / (0.3 * sizes)).mean()
    assert certificate.risk_bound == pytest.approx(bounds.pac_bayes_kl(risk, kl, 300, 0.05), rel=1e-4)
    assert certificate.predictor == certify(estimator, X, y).predictor == "gibbs"


@pytest.mark.parametrize("estimator", [SVC(gamma=0.5), penalised(intercept_scaling=3.0), svm.NuSVC(nu=0.1, gamma=0.5)])
def test_gaussian_margin_bound_is_at_its_best_scale(estimator):
    certificate = certify(estimator, X, y, method="pac-bayes")

    model, scale = certificate.model, getattr(estimator, "intercept_scaling", 1)
    coef = model.dual_coef_[0]
    squared_norm = coef @ rbf_kernel(model.support_vectors_, gamma=0.5) @ coef + (model.intercept_[0] / scale) ** 2
    margins, sigmas = SIGNS * model.decision_function(X) / np.hypot(1, scale), np.geomspace(0.01, 10, 400)
    expected = bounds.gaussian_margin_bound(
        margins / sigmas[:, None] - 0.005, squared_norm / (2 * sigmas**2), 0.05
    ).min()
    assert certificate.risk_bound == pytest.approx(expected, rel=1e-3)
    assert certificate.risk_bound < 0.8
    assert certificate.predictor == "model"


def test_margin_bound_pays_for_its_grid_and_the_intercept():
    X, y = blobs(20_000)
    X = Normalizer().transform(X)

    certificate = certify(LogisticRegression(), X, y, method=Margin(radius=1))

    model, margin = certificate.model, certificate.steps[0]["args"]["margin"]
    margins = (2 * y - 1) * model.decision_function(X) / np.linalg.norm(np.r_[model.coef_[0], model.intercept_])
    ramp = np.clip(1.005 - margins / margin, 0, 1).mean()
    expected = ramp + 2 * np.sqrt(2 / 20_000) / margin + np.sqrt(np.log(32 / 0.05) / 40_000)
    assert certificate.risk_bound == pytest.approx(expected, rel=1e-5)
    assert certificate.risk_bound < 0.15


@pytest.mark.parametrize("container", [np.asarray, np.float32, sparse.csr_array])
@pytest.mark.parametrize("settings", [{"intercept_scaling": 3}, {"fit_intercept": False}, {"penalty": "l1"}], ids=str)
def test_our_linear_svc_is_certified_as_scikit_learns_is(settings, container):
    def risk_bounds(kind):
        model = kind(C=0.1, tol=1e-7, max_iter=10**5, **settings)
        requests = [(model, "pac-bayes"), (model, Margin(radius=4.5)), (GaussianPosterior(model, 0.1), "pac-bayes")]
        return [certify(estimator, container(X), y, method).risk_bound for estimator, method in requests]

    ours = risk_bounds(fastlt.LinearSVC)
    assert ours == pytest.approx(risk_bounds(svm.LinearSVC), rel=1e-3)
    assert ours[0] < 0.5


def exact_margins(X, y, limits, scale=1.0):
    """Margins of the exact minimiser of every one-vs-one machine, laid out as `distances_to_optimum` does."""
    margins = np.empty((len(y), y.max()))
    for low, high in itertools.combinations(range(y.max() + 1), 2):
        rows = np.flatnonzero((y == low) | (y == high))
        signs = np.where(y[rows] == low, 1, -1)
        Q = (rbf_kernel(X[rows], gamma=0.5) + scale**2) * np.outer(signs, signs)
        root = np.linalg.cholesky(Q)
        target = np.linalg.solve(root, np.ones(len(rows)))
        alphas = optimize.lsq_linear(root.T, target, (0, limits[y[rows]]), method="bvls", tol=1e-14, max_iter=10**4).x
        margins[rows, np.where(signs > 0, high - 1, low)] = Q @ alphas
    return margins


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("tol", [0.3, 1e-2, 1e-4])
@pytest.mark.parametrize("classes, C", [(2, 1.0), (4, 5.0), (3, np.inf)])
def test_a_loose_solution_is_within_its_stated_distance(classes, C, tol):
    X, y = blobs(20 * classes, classes)
    model = penalised(C=C, tol=tol, intercept_scaling=0.5, class_weight={1: 2}).fit(X, y)

    margins, distances = distances_to_optimum(model, X, y, radius=np.hypot(1, 0.5))

    assert (abs(margins - exact_margins(X, y, C * np.array([1, 2, 1, 1]), 0.5)) <= distances + 1e-7).all()
    assert tol > 1e-4 or distances.max() < 0.6


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("classes, C", [(2, 1.0), (4, 5.0), (3, np.inf)])
def test_support_vector_rule_counts_every_row_on_the_exact_margin(classes, C, dtype):
    X, y = blobs(20 * classes, classes)
    X = X.astype(np.float32)

    certificate = certify(penalised(C=C), X.astype(dtype), y, method="compression")

    least = exact_margins(X.astype(float), y, np.full(classes, C)).min(axis=1)
    assert (least <= 1 + 1e-6).sum() <= certificate.steps[0]["args"]["k"] <= (least <= 1.02).sum() < len(y)


def test_a_class_with_no_support_vector_still_counts():
    estimator, rows = penalised(kernel="linear"), [[1.0], [2.0], [-50.0], [-60.0]]

    certificate = certify(estimator, rows, [0, 0, 1, 1], method=Compression(radius=60))

    assert list(certificate.model.support_) == [0]
    assert certificate.steps[0]["args"]["k"] == 2


def test_an_unconverged_solver_certifies_nothing():
    certificate = certify(penalised(C=100, max_iter=2), X, y, method="compression")
    assert certificate.risk_bound == 1


def test_svm_stability():
    X, y = blobs(20_000, spread=0.2)
    X, estimator = Normalizer().transform(X), penalised(kernel="linear", C=2e-4, intercept_scaling=0.1)

    certificate = certify(estimator, X, y, method=Stability(radius=1))

    beta, margins = 2 * 2e-4 * 1.01, (2 * y - 1) * certificate.model.decision_function(X)
    expected = np.clip(1.005 - margins, 0, 1).mean() + beta + (40_000 * beta + 1) * np.sqrt(np.log(20) / 40_000)
    assert expected <= certificate.risk_bound <= expected + 0.02 < 0.25


@pytest.mark.parametrize("kind", [KernelRidge, fastlt.KernelRidge])
def test_ridge_stability_and_its_price_for_a_wrong_solution(kind):
    class Sloppy(kind):
        def fit(self, X, y):
            super().fit(X, y).dual_coef_ *= 1.01
            return self

    targets, settings = np.tanh(X[:, 0]), {"alpha": 8000, "kernel": "rbf"}
    certificate = certify(kind(**settings), X, targets, method=Stability(y_max=1))

    loss_max, risk = (1 + 20**-0.5) ** 2, ((certificate.model.predict(X) - targets) ** 2).mean()
    beta = 4 * loss_max / 8000
    assert certificate.risk_bound == pytest.approx(risk + beta + (800 * beta + loss_max) * np.sqrt(np.log(20) / 800))
    assert certificate.risk_bound < loss_max
    assert certify(Sloppy(**settings), X, targets, method=Stability(y_max=1)).risk_bound > certificate.risk_bound + 1e-4


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_ridge_stability_pays_for_unfinished_conjugate_gradients():
    X, y = blobs(3000)
    exact, rough = (
        certify(fastlt.KernelRidge(3000, kernel="laplacian", **options), X, 2 * y - 1, Stability(y_max=1))
        for options in ({"solver": "direct"}, {"solver": "cg", "max_iter": 1, "cache_size": 0.1})
    )
    farthest = abs(exact.model.predict(X) - rough.model.predict(X)).max()
    assert rough.steps[-1]["args"]["risk"] - rough.empirical_risk >= 8 * farthest > 1e-6


@pytest.mark.parametrize("method", ["pac-bayes", "margin", "stability", "compression", "posterior"])
@pytest.mark.parametrize("steps", [0, 1, 2], ids=["gamma_alone", "pipeline", "nested_and_cached"])
def test_preprocessing_and_gamma_never_see_the_bounds_rows(method, steps, tmp_path):
    estimator = penalised(gamma="scale")
    if method == "posterior":
        estimator, method = GaussianPosterior(estimator, std=1.0), "pac-bayes"
    for step in [StandardScaler(), PCA(2)][:steps]:
        estimator = make_pipeline(step, "passthrough", estimator, memory=str(tmp_path) if steps == 2 else None)

    def features(model):
        if hasattr(model, "steps"):
            return model[0].transform(X).tobytes(), features(model[-1])
        return getattr(model, "model_", model)._gamma

    first = certify(estimator, X, y, method=method, random_state=0)
    other_X, other_y = X.copy(), y.copy()
    other_X[first.sample_rows], other_y[first.sample_rows] = 3 * X[:360], 1 - y[:360]
    second = certify(estimator, other_X, other_y, method=method, random_state=0)

    assert first.n == 360
    assert features(first.model) == features(second.model)
    if first.predictor == "model":
        shipped, rows = pickle.loads(pickle.dumps(first)).model, first.sample_rows
        assert 1 - shipped.score(X[rows], y[rows]) == pytest.approx(first.empirical_risk)


def test_frozen_parts_cost_no_rows():
    scaler, model = StandardScaler().fit(X[:100]), SVC().fit(X[:100], y[:100])
    for estimator in (make_pipeline(FrozenEstimator(scaler), SVC(gamma=0.5)), FrozenEstimator(model)):
        certificate = certify(estimator, X[100:], y[100:], method="pac-bayes")
        assert certificate.n == 300
        assert "frozen" in str(certificate)
    assert certify(GaussianPosterior(FrozenEstimator(model), std=1.0), X[100:], y[100:]).n == 300


def test_posterior_follows_scikit_learn_conventions():
    check_estimator(GaussianPosterior(LogisticRegression(), std=1e-9), on_skip=None)


class SelfTuning(SVC):
    def fit(self, X, y):
        self.gamma = 1 / X.var()
        return super().fit(X, y)


class Coarse(LogisticRegression):
    """Its signs are right on the sample, but they would not be near the boundary."""

    def decision_function(self, X):
        return super().decision_function(X) * 1.5


class Contrary(LogisticRegression):
    def predict(self, X):
        return 1 - super().predict(X)


@pytest.mark.parametrize(
    "estimator, method, labels, message",
    [
        (GaussianNB(), "pac-bayes", y, "not a linear classifier.*holdout, compression"),
        (SVC(kernel="sigmoid"), "pac-bayes", y, "positive semi-definite"),
        (SVC(kernel=rbf_kernel), "margin", y, "positive semi-definite"),
        (SVC(kernel="precomputed"), "margin", y, "positive semi-definite"),
        (SVC(kernel="poly", coef0=-1), "pac-bayes", y, "coef0"),
        (SVC(), "pac-bayes", np.arange(400) % 3, "3 classes"),
        (FrozenEstimator(SVC().fit(X, y)), "margin", np.arange(400) % 3, "other than"),
        (SelfTuning(gamma=1), "pac-bayes", y, "SelfTuning is not"),
        (Contrary(), "pac-bayes", y, "predict disagrees"),
        (Coarse(), "pac-bayes", y, "predict disagrees"),
        (Coarse(), Margin(radius=9), y, "predict disagrees"),
        (LogisticRegression(), "margin", y, "radius"),
        (LogisticRegression(), Margin(radius=1), y, "radius is 1, but"),
        (SVC(), "stability", y, "penalised"),
        (fastlt.LinearSVC(loss="hinge"), Stability(radius=9), y, "penalised"),
        (SVC(), Compression(rule="support-vectors"), y, "penalised"),
        (penalised(class_weight="balanced"), Compression(rule="support-vectors"), y, "class weights"),
        (penalised(kernel="linear"), Compression(rule="support-vectors"), y, "radius"),
        (penalised(C=np.inf), "stability", y, "finite C"),
        (penalised(), "stability", np.arange(400) % 3, "3 classes"),
        (penalised(), Stability(y_max=1), y, "y_max is for"),
        (KernelRidge(kernel="rbf"), "stability", y, "y_max"),
        (KernelRidge(kernel="rbf"), Stability(y_max=0.5), y, "y_max is 0.5, but"),
        (fastlt.KernelRidge(kernel="rbf", n_centers=9), Stability(y_max=1), y, "n_centers"),
        (fastlt.KernelRidge(kernel="chi2"), Stability(y_max=1), y, "positive semi-definite"),
        (Ridge(), Stability(radius=9, y_max=1), y, "KernelRidge"),
        (GaussianPosterior(SVC(), std=0), "pac-bayes", y, "std"),
        (GaussianPosterior(GaussianNB(), std=1), "pac-bayes", y, "not a linear classifier"),
        (GaussianPosterior(SVC(), 1, prior=SVC().fit(X, y)), "pac-bayes", y, "FrozenEstimator"),
        (GaussianPosterior(SVC(gamma=1), 1, prior=FrozenEstimator(SVC().fit(X, y))), "pac-bayes", y, "kernel"),
        (GaussianPosterior(SVC(gamma=1), 1, FrozenEstimator(SVC(gamma=1).fit(X, y + 1))), "pac-bayes", y, "classes"),
    ],
)
def test_invalid_combinations_are_refused(estimator, method, labels, message):
    with pytest.raises(ValueError, match=message):
        certify(estimator, X, labels, method=method, random_state=0)
