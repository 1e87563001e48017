"""The empirical risk of a randomised predictor."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from fastlt.certificates.stochastic_network import check_passes, monte_carlo_risk
from fastlt.estimators.gaussian_posterior import GaussianPosterior
from fastlt.estimators.sample import Sample, check_option, final_stage, thawed
from fastlt.estimators.stochastic_mlp import StochasticMLPClassifier
from fastlt.estimators.vote import MajorityVote, member_mistakes


@dataclass(frozen=True)
class GibbsRisk:
    """The mean 0-1 loss, on the rows given, of a fresh random predictor for each row.

    If `exact`, `upper` equals `risk`. Otherwise `risk` is a Monte-Carlo estimate, and the exact value is at most
    `upper` with probability 1 - delta. Neither is a bound on the risk on new data.
    """

    risk: float
    upper: float
    exact: bool


def gibbs_risk(
    model: Any, X: Any, y: Any, delta: float = 0.05, n_passes: int = 10, random_state: Any = None
) -> GibbsRisk:
    """Return the empirical Gibbs risk of a fitted vote, `GaussianPosterior` or stochastic network, or its pipeline.

    `delta`, `n_passes` and `random_state` govern the Monte-Carlo estimate of a network, which has no closed form.
    """
    check_option("delta", delta, below=1)
    check_passes(n_passes)
    model, sample = final_stage(model, Sample.checked(thawed(model), X, y))

    if isinstance(model, MajorityVote):
        check_is_fitted(model)
        return _exact(member_mistakes(model.estimators_, sample) @ model.weights_)
    if isinstance(model, GaussianPosterior):
        return _exact(model.error_probabilities(sample.X, sample.y))
    if isinstance(model, StochasticMLPClassifier):
        estimate = monte_carlo_risk(model, sample, delta, n_passes, random_state)
        return GibbsRisk(estimate["args"]["risk"], estimate["value"], exact=False)
    raise ValueError(f"{type(model).__name__} is not a distribution over predictors, so it has no Gibbs risk")


def _exact(error_probabilities: np.ndarray) -> GibbsRisk:
    risk = min(float(error_probabilities.mean()), 1.0)
    return GibbsRisk(risk, risk, exact=True)
