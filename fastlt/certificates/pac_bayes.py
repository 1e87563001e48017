"""PAC-Bayes certificates: one function for each kind of posterior."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import rel_entr

from fastlt import bounds
from fastlt.certificates.certificate import Certificate, apply
from fastlt.certificates.features import (
    ROUNDING_ALLOWANCE,
    TWO_LABELS,
    FixedFeatures,
    checked_mistakes,
    fit_binary,
    fix_features,
    rounding_assumption,
)
from fastlt.certificates.method import Method
from fastlt.certificates.stochastic_network import certify_network, check_passes
from fastlt.estimators.feature_space import classifier_objection
from fastlt.estimators.gaussian_posterior import GaussianPosterior
from fastlt.estimators.sample import Sample, check_option, is_frozen, last_step, mistakes, thawed
from fastlt.estimators.stochastic_mlp import StochasticMLPClassifier
from fastlt.estimators.vote import MajorityVote, member_mistakes


@dataclass(frozen=True)
class PacBayes(Method):
    """Certify a `MajorityVote`, `GaussianPosterior` or `StochasticMLPClassifier`, or a binary linear or kernel model.

    Parameters
    ----------
    reserve : float
        The share of rows set aside to fit preprocessing or gamma="scale", if there is any. A vote with members to fit
        uses its own `validation_fraction` instead, and its preprocessing shares their rows. So does a network
        that learns its prior, with its `prior_fraction`.
    n_passes : int
        For a stochastic network: the passes over the rows that estimate its empirical risk.
    """

    reserve: float = 0.1
    n_passes: int = 20
    name = "pac-bayes"

    def __post_init__(self) -> None:
        check_option("reserve", self.reserve, below=1)
        check_passes(self.n_passes)

    def objection(self, estimator: Any) -> str | None:
        final = thawed(last_step(estimator))
        if isinstance(final, (MajorityVote, GaussianPosterior, StochasticMLPClassifier)):
            return None
        return classifier_objection(final)

    def certify(self, estimator: Any, sample: Sample, delta: float, rng: np.random.Generator) -> Certificate:
        final = last_step(estimator)
        if isinstance(thawed(final), StochasticMLPClassifier):
            return certify_network(estimator, sample, delta, rng, self.reserve, self.n_passes)
        if isinstance(thawed(final), MajorityVote):
            final.prior_weights()
            trains = not is_frozen(final) and final.needs_training()
            reserve = 1 - final.validation_fraction if trains else self.reserve
            return _certify_vote(fix_features(estimator, sample, reserve, rng, always_reserve=trains), delta, rng)
        fixed = fix_features(estimator, sample, self.reserve, rng)
        if isinstance(thawed(final), GaussianPosterior):
            return _certify_gaussian(fixed, delta)
        return _certify_margin(fixed, delta)


def _certify_vote(fixed: FixedFeatures, delta: float, rng: np.random.Generator) -> Certificate:
    vote, sample, n = fixed.final, fixed.sample, len(fixed.sample)
    if is_frozen(vote):
        prior, learnt_for = vote.weights_, None
    else:
        prior, learnt_for = vote.prior_weights(), vote.weights if isinstance(vote.weights, str) else None
        vote.fit_parts(fixed.reserved or sample, sample, rng, delta)
    kl = max(rel_entr(vote.weights_, prior).sum(), 0.0)
    erring = np.minimum(member_mistakes(vote.estimators_, sample) @ vote.weights_, 1.0)

    # Learnt weights name their theorem in advance. Fixed weights take the better of the two, and pay for the choice.
    names = {"lambda": "twice the PAC-Bayes-kl bound on its members", "tandem": "the tandem bound"}
    parts = {"the sample": delta} if learnt_for else dict.fromkeys(names.values(), delta / 2)
    common = {"kl": kl, "n": n, "delta": delta / len(parts)}
    gibbs = apply(bounds.pac_bayes_kl, risk=erring.mean(), **common)
    proofs = {
        "lambda": (gibbs, apply(bounds.majority_vote_bound, risk=gibbs["value"])),
        "tandem": (apply(bounds.tandem_bound, risk=(erring**2).mean(), **common),),
    }
    chosen = learnt_for or min(proofs, key=lambda name: proofs[name][-1]["value"])
    certificate = fixed.certificate(
        f"On {n:,} rows that no member was fitted on, the weight that errs averages {erring.mean():.4g} and its square "
        f"{(erring**2).mean():.4g}; the weights are {kl:.4g} nats from their prior.",
        method=PacBayes.name,
        theorem=names[chosen],
        delta=delta,
        delta_parts=parts,
        empirical_risk=float(mistakes(vote, sample).mean()),
        steps=proofs[chosen],
    )
    return certificate if learnt_for else replace(certificate, training_rows=fixed.reserved_rows)


def _certify_gaussian(fixed: FixedFeatures, delta: float) -> Certificate:
    posterior, sample = fixed.final.fit(fixed.sample.X, fixed.sample.y), fixed.sample
    risk = min(float(posterior.error_probabilities(sample.X, sample.y).mean()), 1.0)
    return fixed.certificate(
        f"Its exact error rate on {len(sample):,} rows is {risk:.4g}, "
        f"and it is {posterior.kl_:.4g} nats from its prior.",
        method=PacBayes.name,
        theorem="the PAC-Bayes-kl bound",
        delta=delta,
        delta_parts={"the sample": delta},
        empirical_risk=risk,
        steps=(apply(bounds.pac_bayes_kl, risk=risk, kl=posterior.kl_, n=len(sample), delta=delta),),
        assumptions=(TWO_LABELS,),
    )


def _certify_margin(fixed: FixedFeatures, delta: float) -> Certificate:
    machine, X, margins = fit_binary(fixed.final, fixed.sample)
    feature_norms, norm = machine.feature_norms(X), np.sqrt(machine.squared_norm())
    sizes = feature_norms * norm
    cosines = np.divide(margins, sizes, out=np.zeros(len(sizes)), where=sizes > 0)

    # With a prior centred on 0, the length of the posterior's mean, sqrt(2 kl), is free to tune.
    def gibbs_arguments(log_kl: float) -> dict[str, float]:
        gibbs_risk = bounds.phi_bar(cosines * np.sqrt(2 * np.exp(log_kl)) - ROUNDING_ALLOWANCE).mean()
        return {"risk": gibbs_risk, "kl": np.exp(log_kl), "n": len(cosines), "delta": delta}

    limits = -5, np.log(len(cosines))
    best = minimize_scalar(
        lambda at: bounds.pac_bayes_kl(**gibbs_arguments(at)), bounds=limits, options={"xatol": 0.02}
    )
    gibbs = apply(bounds.pac_bayes_kl, **gibbs_arguments(best.x))
    rounding = ROUNDING_ALLOWANCE * norm / np.sqrt(2 * np.exp(best.x))
    return fixed.certificate(
        f"The model is the vote of a Gaussian around it, whose error rate on {len(cosines):,} rows is "
        f"{gibbs['args']['risk']:.4g} and which is {gibbs['args']['kl']:.4g} nats from its prior.",
        method=PacBayes.name,
        theorem="the Gaussian margin bound",
        delta=delta,
        delta_parts={"the sample": delta},
        empirical_risk=float(checked_mistakes(fixed.final, fixed.sample, margins, rounding * feature_norms).mean()),
        steps=(gibbs, apply(bounds.majority_vote_bound, risk=gibbs["value"])),
        assumptions=(TWO_LABELS, rounding_assumption(rounding, " times the length of the row's features")),
    )
