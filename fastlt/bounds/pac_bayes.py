"""Occam and PAC-Bayes bounds, for a loss in [0, 1].

`risk` is the mean loss on the `n` rows of the sample, and `kl` is KL(posterior || prior) in nats, for a prior that was
fixed without those rows. Each bound holds with probability at least 1 - delta, for all posteriors at once.
"""

import numpy as np
from scipy.special import erfc

from fastlt.bounds.arguments import (
    FINITE,
    NUMBER,
    PAD,
    POSITIVE,
    POSITIVE_COUNT,
    SIZE,
    Numbers,
    checked,
    require,
    round_up,
)
from fastlt.bounds.divergence import kl_inv_lower, kl_inv_upper


@checked()
def occam_bound(risk: Numbers, kl: Numbers, n: Numbers, delta: Numbers) -> Numbers:
    """Bound the risk of one of countably many models, whose fixed prior weight is exp(-kl)."""
    return kl_inv_upper(risk, (kl - np.log(delta)) / n)


@checked(n_hypotheses=POSITIVE_COUNT)
def finite_class_bound(risk: Numbers, n_hypotheses: Numbers, n: Numbers, delta: Numbers) -> Numbers:
    """Bound the risk of any one of `n_hypotheses` fixed models."""
    return occam_bound(risk, np.log(n_hypotheses), n, delta)


@checked(risk=SIZE, loss_max=POSITIVE)
def chernoff_upper(risk: Numbers, loss_max: Numbers, n: Numbers, delta: Numbers) -> Numbers:
    """Bound the risk of a fixed model from its mean loss on `n` rows it never saw, for a loss in [0, loss_max]."""
    require(risk <= loss_max, "risk must be at most loss_max")
    return loss_max * occam_bound(risk / loss_max, 0.0, n, delta)


@checked(n_draws=POSITIVE_COUNT)
def mc_risk_upper(risk: Numbers, n_draws: Numbers, delta: Numbers) -> Numbers:
    """Bound an empirical Gibbs risk from `risk`, the mean of `n_draws` independent Monte-Carlo losses."""
    return occam_bound(risk, 0.0, n_draws, delta)


@checked()
def pac_bayes_kl(risk: Numbers, kl: Numbers, n: Numbers, delta: Numbers) -> Numbers:
    """Bound the Gibbs risk by the largest p with kl(risk || p) <= B = (kl + ln(2 sqrt(n) / delta)) / n."""
    return kl_inv_upper(risk, _budget(kl, n, delta))


@checked(lam=POSITIVE)
def pac_bayes_linear(risk: Numbers, kl: Numbers, n: Numbers, delta: Numbers, lam: Numbers = None) -> Numbers:
    """Bound the Gibbs risk by risk + (kl + ln(1 / delta)) / lam + lam / 8n, for a fixed lam, by default sqrt(n)."""
    lam = np.sqrt(n) if lam is None else lam
    return round_up(risk + (kl - np.log(delta)) / lam + lam / (8 * n))


@checked()
def pac_bayes_mcallester(risk: Numbers, kl: Numbers, n: Numbers, delta: Numbers) -> Numbers:
    """Bound the Gibbs risk by risk + sqrt(B / 2), a relaxation of `pac_bayes_kl`."""
    return round_up(risk + np.sqrt(_budget(kl, n, delta) / 2))


@checked(lam=("strictly between 0 and 2", lambda x: (x > 0) & (x < 2)))
def pac_bayes_lambda(risk: Numbers, kl: Numbers, n: Numbers, delta: Numbers, lam: Numbers = None) -> Numbers:
    """Bound the Gibbs risk by (risk + B / lam) / (1 - lam / 2). lam may be tuned; the default is the best one."""
    budget = _budget(kl, n, delta)
    if lam is None:
        return round_up((np.sqrt(risk + budget / 2) + np.sqrt(budget / 2)) ** 2)
    return round_up((risk + budget / lam) / (1 - lam / 2))


@checked(c=POSITIVE)
def pac_bayes_catoni(risk: Numbers, kl: Numbers, n: Numbers, delta: Numbers, c: Numbers) -> Numbers:
    """Bound the Gibbs risk by (1 - exp(-c risk - (kl + ln(1 / delta)) / n)) / (1 - exp(-c)), for a fixed c."""
    return round_up(np.expm1(-c * risk - (kl - np.log(delta)) / n) / np.expm1(-c))


@checked(risk_plus=SIZE, risk_minus=SIZE, low=FINITE, mid=FINITE, high=FINITE)
def pac_bayes_split_kl(
    risk_plus: Numbers,
    risk_minus: Numbers,
    kl: Numbers,
    n: Numbers,
    delta: Numbers,
    low: Numbers = -1,
    mid: Numbers = 0,
    high: Numbers = 1,
) -> Numbers:
    """Bound the Gibbs mean of a loss Z in [low, high]. The result may be negative.

    `risk_plus` and `risk_minus` are the empirical Gibbs means of max(0, Z - mid) and max(0, mid - Z), for a fixed mid.
    """
    require((low < mid) & (mid < high), "mid must lie strictly between low and high")
    above, below = high - mid, mid - low
    require(risk_plus <= above, "risk_plus must be at most high - mid")
    require(risk_minus <= below, "risk_minus must be at most mid - low")
    budget = _budget(kl + np.log(2), n, delta)
    excess = above * kl_inv_upper(risk_plus / above, budget) - below * kl_inv_lower(risk_minus / below, budget)
    return np.minimum(mid + excess + PAD * (abs(mid) + abs(excess)), high)


@checked()
def majority_vote_bound(risk: Numbers) -> Numbers:
    """Bound the 0-1 risk of a vote by twice `risk`, an upper bound on its Gibbs risk."""
    return np.minimum(2 * risk, 1.0)


@checked()
def tandem_bound(risk: Numbers, kl: Numbers, n: Numbers, delta: Numbers) -> Numbers:
    """Bound the 0-1 risk of a vote. `risk` is the mean over rows of the squared weight that errs on the row."""
    return np.minimum(4 * pac_bayes_kl(risk, 2 * kl, n, delta), 1.0)


@checked(t=NUMBER)
def phi_bar(t: Numbers) -> Numbers:
    """Return Pr[N(0, 1) > t]."""
    return erfc(t / np.sqrt(2)) / 2


@checked(margins=NUMBER)
def gaussian_margin_bound(margins: Numbers, kl: Numbers, delta: Numbers) -> Numbers:
    """Bound the 0-1 risk of a binary linear or kernel classifier, the vote of a Gaussian of scale sigma around it.

    The last axis of `margins` holds y f(x) / (sigma ||phi(x)||) for each row of the sample.
    """
    require(margins.ndim > 0 and margins.shape[-1] > 0, "margins must hold one value for each of at least 1 row")
    return majority_vote_bound(pac_bayes_kl(phi_bar(margins).mean(axis=-1), kl, margins.shape[-1], delta))


def _budget(kl: np.ndarray, n: np.ndarray, delta: np.ndarray) -> np.ndarray:
    return (kl + np.log(2 * np.sqrt(n)) - np.log(delta)) / n
