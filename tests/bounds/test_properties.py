"""The bounds against their definitions, on random arguments."""

import math
from decimal import Decimal, localcontext
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import LeaveOneOut, cross_val_predict

from fastlt import bounds

seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)
small = st.floats(-30, 0).map(lambda exponent: 10**exponent)
risks = st.floats(0, 1) | small | small.map(lambda x: 1 - x)
budgets = st.floats(-30, 3).map(lambda exponent: 10**exponent)
deltas = st.floats(-300, -0.01).map(lambda exponent: 10**exponent) | st.floats(0.001, 0.999)
counts = st.integers(1, 300).flatmap(lambda n: st.tuples(st.integers(0, n - 1), st.just(n)))


@pytest.fixture(autouse=True, scope="module")
def many_digits():
    with localcontext(prec=120):
        yield


def exact_kl(q, p):
    q, p = Decimal(q), Decimal(p)
    return sum(a * (a / b).ln() for a, b in [(q, p), (1 - q, 1 - p)] if a)


def exact_tail(k, n, p):
    p = Decimal(p)
    return sum(math.comb(n, j) * p**j * (1 - p) ** (n - j) for j in range(k + 1))


@seeded
@given(risks, budgets)
def test_kl_inverses_are_safe_and_tight(risk, budget):
    upper, lower = bounds.kl_inv_upper(risk, budget), bounds.kl_inv_lower(risk, budget)

    assert 0 <= lower <= risk <= upper <= 1
    assert upper == 1 or exact_kl(risk, upper) >= budget
    assert lower == 0 or exact_kl(risk, lower) >= budget
    assert exact_kl(risk, max(risk, upper * (1 - 1e-10))) <= budget
    assert lower == 0 or exact_kl(risk, min(risk, lower * (1 + 1e-10))) <= budget


def test_kl_inverses_of_many_blocks_match_single_calls():
    risk, budget = np.linspace(0, 1, 201)[:, None], np.r_[0, np.logspace(-12, 3, 98), np.inf]
    for invert in (bounds.kl_inv_upper, bounds.kl_inv_lower):
        expected = [[invert(q, b) for b in budget[::11]] for q in risk[::20, 0]]
        np.testing.assert_allclose(invert(risk, budget)[::20, ::11], expected, rtol=1e-12)


@seeded
@given(counts, deltas)
def test_clopper_pearson_is_safe_and_tight(count, delta):
    bound = bounds.clopper_pearson_upper(*count, delta)

    assert bound == 1 or exact_tail(*count, bound) <= delta
    assert exact_tail(*count, bound * (1 - 1e-9)) > delta


@seeded
@given(counts, deltas)
def test_compression_bound_is_the_root_of_its_sum(count, delta):
    k, n = count

    def left_side(p):
        terms = (math.comb(m, k) * (1 - Decimal(p)) ** (m - n) for m in range(k, n))
        return Decimal(delta) / n * sum(terms) / math.comb(n, k)

    bound = bounds.compression_bound(k, n, delta)

    assert bound == 1 or left_side(bound) >= 1
    assert left_side(bound * (1 - 1e-9)) < 1
    assert k / n < bound <= bounds.compression_bound(k + 1, n, delta)


def test_classical_compression_far_below_the_smallest_float():
    errors, k, n = 700, 900, 6000
    share = Decimal(bounds.union_delta(0.05, k + 1)) / math.comb(n, k)

    bound = bounds.classical_compression_bound(errors, k, n, 0.05)

    assert exact_tail(errors, n - k, bound) <= share < exact_tail(errors, n - k, bound * (1 - 1e-9))


@seeded
@given(st.floats(0, 1), st.floats(0, 1e4), st.integers(1, 10**7), deltas, st.floats(0.01, 1.99))
def test_relaxations_are_never_tighter(risk, kl, n, delta, lam):
    args = risk, kl, n, delta
    tight = bounds.pac_bayes_kl(*args) * (1 - 1e-11)

    assert risk * (1 - 1e-11) <= tight <= bounds.pac_bayes_mcallester(*args)
    assert tight <= bounds.pac_bayes_lambda(*args) <= bounds.pac_bayes_lambda(*args, lam) * (1 + 1e-11)


def test_chernoff_scales_with_the_loss():
    assert bounds.chernoff_upper(0, 4, 100, 0.05) == pytest.approx(4 * (1 - 0.05**0.01))


def test_hinge_and_ramp():
    margins = [-2, 0, 1, 2, 3]
    np.testing.assert_array_equal(bounds.hinge_loss(margins), [3, 1, 0, 0, 0])
    np.testing.assert_array_equal(bounds.ramp_loss(margins, margin=2), [1, 1, 0.5, 0, 0])


def test_leave_one_out_matches_refitting():
    rng = np.random.default_rng(0)
    gram, y, ridges = rbf_kernel(rng.normal(size=(12, 2))), rng.normal(size=12), [0.01, 1.0]
    refits = [
        cross_val_predict(KernelRidge(ridge, kernel="precomputed"), gram, y, cv=LeaveOneOut()) for ridge in ridges
    ]

    np.testing.assert_allclose(bounds.kernel_ridge_loo(gram, y, ridges), ((refits - y) ** 2).mean(axis=1))


@pytest.mark.parametrize(
    "activation, weight, bias", [("relu", 6, 2), ("logistic", 6, 5), ("swish", 6.6, 2), ("leaky_relu", 18, 2)]
)
def test_l1_norms_are_those_of_the_weights_into_a_unit(activation, weight, bias):
    layers = [np.array([[1.0, -4], [2, 1], [0, -1]]), np.array([[2.0], [-3]])]
    network = SimpleNamespace(coefs_=layers, intercepts_=[np.array([1.0, -2]), np.zeros(1)], activation=activation)
    network.leaky_slope = -3.0

    norms = bounds.l1_network_norms(network)

    assert norms == pytest.approx({"weight_norm": weight, "bias_norm": bias, "depth": 2, "dim": 3})
    network.coefs_ = layers[:1]
    with pytest.raises(ValueError, match="one output"):
        bounds.l1_network_norms(network)
