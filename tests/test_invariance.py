"""On random problems, a convex model is the same whatever the order of its rows, their origin, or their format."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn.base import clone, is_regressor

import fastlt
from tests.svm.checks import model_kernel, noisy_classes, noisy_curve

seeded = settings(max_examples=8, deadline=None, derandomize=True, database=None)
problems = given(n=st.integers(20, 400), d=st.integers(2, 9), log_gamma=st.floats(-1, 0.3))
TIGHT = {"kernel": "rbf", "tol": 1e-9}
MODELS = {
    "SVC": fastlt.SVC(intercept="penalised", decision_function_shape="ovo", **TIGHT),
    "NuSVC": fastlt.NuSVC(nu=0.5, decision_function_shape="ovo", **TIGHT),
    "SVR": fastlt.SVR(**TIGHT),
    "NuSVR": fastlt.NuSVR(**TIGHT),
    "OneClassSVM": fastlt.OneClassSVM(nu=0.3, **TIGHT),
    "KernelRidge": fastlt.KernelRidge(0.1, **TIGHT),
    "KernelRidge_cg": fastlt.KernelRidge(0.1, solver="cg", **TIGHT),
}


def scores(model, X):
    return model.predict(X) if is_regressor(model) else model.decision_function(X)


@pytest.mark.parametrize("name", MODELS)
@seeded
@problems
def test_row_order_origin_and_format(name, n, d, log_gamma):
    model = clone(MODELS[name]).set_params(gamma=10**log_gamma)
    X, y = noisy_curve(n, d, seed=n) if is_regressor(model) else noisy_classes(n, d, 3, seed=n)
    rng = np.random.default_rng(n)
    order, origin = rng.permutation(n), rng.normal(scale=1000, size=d)
    expected = scores(model.fit(X, y), X)
    for rows in (X + origin, sparse.csr_array(X)):
        np.testing.assert_allclose(scores(model.fit(rows[order], y[order]), rows), expected, atol=1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_whole_weights_are_repeats_and_zero_is_absence(name):
    model = clone(MODELS[name]).set_params(gamma=0.3)
    X, y = noisy_curve(60) if is_regressor(model) else noisy_classes(60, classes=3)
    weights = np.random.default_rng(0).integers(4, size=60)
    expected = scores(model.fit(X.repeat(weights, axis=0), y.repeat(weights)), X)
    np.testing.assert_allclose(scores(model.fit(X, y, weights), X), expected, atol=1e-5)


def coefficients_and_sums(model, X):
    beta = np.zeros(len(X))
    beta[model.support_] = model.dual_coef_[0]
    return beta, model_kernel(model, X, X) @ beta + model.intercept_


@seeded
@problems
def test_svr_meets_its_optimality_conditions(n, d, log_gamma):
    X, y = noisy_curve(n, d, seed=n)
    model = fastlt.SVR(C=3, gamma=10**log_gamma).fit(X, y)
    beta, predicted = coefficients_and_sums(model, X)
    residual, slack = y - predicted, model.tol
    assert abs(beta.sum()) < 1e-9 and abs(beta).max() <= model.C
    for side in (1, -1):
        assert (side * residual[side * beta < model.C] <= model.epsilon + slack).all()
        assert (side * residual[side * beta > 0] >= model.epsilon - slack).all()


@seeded
@problems
def test_one_class_meets_its_optimality_conditions(n, d, log_gamma):
    X = noisy_curve(n, d, seed=n)[0]
    model = fastlt.OneClassSVM(nu=0.3, gamma=10**log_gamma).fit(X)
    alpha, margins = coefficients_and_sums(model, X)
    assert alpha.sum() == pytest.approx(0.3 * n) and alpha.min() >= 0 and alpha.max() <= 1
    assert margins[alpha < 1].min() >= 0 and margins[alpha > 0].max() <= 1.2 * model.tol
