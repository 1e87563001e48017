"""Every bound against values computed at 50 digits."""

import json
from pathlib import Path

import numpy as np
import pytest

from fastlt import bounds

CASES = json.loads((Path(__file__).parent / "reference.json").read_text())
SUMMING = {"gaussian_kl", "dropout_kl", "gaussian_margin_bound", "kernel_ridge_loo"}
ONE_CASE_EACH = {case["function"]: case["args"] for case in reversed(CASES)}


@pytest.mark.parametrize("case", CASES, ids=[case["function"] for case in CASES])
def test_matches_reference_from_the_safe_side(case):
    result = getattr(bounds, case["function"])(**case["args"])

    assert type(result) is float
    assert result == pytest.approx(case["value"], rel=case["rtol"], abs=0)
    if case["function"] in ("kl_inv_lower", "union_delta"):
        assert result <= case["value"]
    elif case["function"] not in ("phi_bar", "kernel_ridge_loo"):
        assert result >= case["value"]


@pytest.mark.parametrize("name", sorted(set(ONE_CASE_EACH) - SUMMING))
def test_broadcasts(name):
    cases = [case for case in CASES if case["function"] == name and case["args"].keys() == ONE_CASE_EACH[name].keys()]
    stacked = {key: np.array([case["args"][key] for case in cases]) for key in ONE_CASE_EACH[name]}
    first = next(iter(stacked))
    stacked[first] = np.tile(stacked[first], (3, 1))

    result = getattr(bounds, name)(**stacked)

    np.testing.assert_allclose(result, np.tile([case["value"] for case in cases], (3, 1)), rtol=1e-6)
    assert getattr(bounds, name)(**{key: [] for key in stacked}).shape == (0,)


@pytest.mark.parametrize("name, key", [(name, key) for name, args in ONE_CASE_EACH.items() for key in args])
def test_nan_is_refused_by_name(name, key):
    args = ONE_CASE_EACH[name]
    with pytest.raises(ValueError, match=f"^{key} must be"):
        getattr(bounds, name)(**args | {key: np.full(np.shape(args[key]), np.nan)})


@pytest.mark.parametrize("name", [name for name, args in ONE_CASE_EACH.items() if "kl" in args])
def test_infinite_kl_gives_the_trivial_bound(name):
    assert getattr(bounds, name)(**ONE_CASE_EACH[name] | {"kl": np.inf}) == 1


@pytest.mark.parametrize(
    "name, change, message",
    [
        ("pac_bayes_kl", {"delta": 0}, "delta"),
        ("pac_bayes_kl", {"delta": 1}, "delta"),
        ("pac_bayes_kl", {"n": 0}, "n must"),
        ("pac_bayes_kl", {"kl": -1e-9}, "kl"),
        ("pac_bayes_kl", {"kl": None}, "kl"),
        ("pac_bayes_kl", {"risk": [0.5, 1.1]}, "risk.*1.1"),
        ("pac_bayes_kl", {"risk": "low"}, "risk"),
        ("pac_bayes_lambda", {"lam": 2}, "lam"),
        ("pac_bayes_split_kl", {"mid": 1}, "mid"),
        ("pac_bayes_split_kl", {"risk_plus": 2}, "risk_plus"),
        ("clopper_pearson_upper", {"errors": 2}, "at most n"),
        ("clopper_pearson_upper", {"errors": 0.5}, "whole number"),
        ("compression_bound", {"k": 10**6}, "at most n"),
        ("classical_compression_bound", {"errors": 10_500}, "at most n"),
        ("finite_class_bound", {"n_hypotheses": 2**2000}, "n_hypotheses"),
        ("gaussian_margin_bound", {"margins": []}, "margins"),
        ("stability_bound", {"risk": 2}, "loss_max"),
        ("stability_sgd_nonconvex", {"n": 1}, "at least 2"),
        ("kernel_ridge_loo", {"y": [1.0]}, "shape"),
        ("kernel_ridge_loo", {"gram": np.ones((4, 4)), "ridge": 0}, "positive definite"),
    ],
)
def test_out_of_range_is_refused(name, change, message):
    with pytest.raises(ValueError, match=message):
        getattr(bounds, name)(**ONE_CASE_EACH[name] | change)
