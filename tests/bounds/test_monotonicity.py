"""Worse evidence never gives a better bound."""

import inspect

import numpy as np
import pytest

from fastlt import bounds

SIZE = 400
RISING = {"risk", "errors", "k", "kl", "budget", "n_hypotheses", "complexity", "norm", "radius", "beta", "loss_max"}
RISING |= {"vc_dim", "y_max", "lipschitz", "step_sum", "weight_norm", "bias_norm", "dim"}
FALLING = {"n", "n_draws", "delta", "margin", "lam"}
BOUNDS = [
    *("chernoff_upper", "classical_compression_bound", "clopper_pearson_upper", "compression_bound"),
    *("finite_class_bound", "kl_inv_upper", "majority_vote_bound", "mc_risk_upper", "occam_bound", "pac_bayes_catoni"),
    *("pac_bayes_kl", "pac_bayes_lambda", "pac_bayes_linear", "pac_bayes_mcallester", "rademacher_bound"),
    *("rademacher_l1_network", "rademacher_margin_bound", "stability_bound", "stability_ridge"),
    *("stability_sgd_convex", "stability_svm", "tandem_bound", "vc_bound"),
]
# name: least and greatest value, and whether it is whole. Any other lies between 0.01 and 3.
RANGES = {
    "risk": (1e-6, 0.5, False),
    "delta": (1e-9, 0.5, False),
    "kl": (1e-3, 1e3, False),
    "beta": (1e-9, 1e-2, False),
    "loss_max": (1, 100, False),
    **dict.fromkeys(("errors", "k", "vc_dim", "n_hypotheses", "dim"), (1, 100, True)),
    **dict.fromkeys(("n", "n_draws"), (400, 1e5, True)),
    "depth": (1, 5, True),
}


def required(name):
    parameters = inspect.signature(getattr(bounds, name)).parameters.values()
    return [parameter.name for parameter in parameters if parameter.default is parameter.empty]


def drawn(argument, rng):
    low, high, whole = RANGES.get(argument, (0.01, 3, False))
    values = np.exp(rng.uniform(np.log(low), np.log(high), SIZE))
    return values.round() if whole else values


CASES = [(name, each) for name in BOUNDS for each in required(name) if each in RISING | FALLING]
CASES.remove(("stability_bound", "n"))  # it has a term in beta * sqrt(n), which falls only because beta does


@pytest.mark.parametrize(("name", "argument"), CASES)
def test_moves_the_right_way(name, argument):
    rng = np.random.default_rng(0)
    arguments = {each: drawn(each, rng) for each in required(name)}
    smaller, larger = np.sort([arguments[argument], drawn(argument, rng)], axis=0)
    first, second = (getattr(bounds, name)(**arguments | {argument: values}) for values in (smaller, larger))
    better, worse = (first, second) if argument in RISING else (second, first)
    assert (better <= worse * (1 + 1e-9)).all() and (better < worse).any()
