"""The Monte-Carlo Gibbs risk of a stochastic network, and its PAC-Bayes certificate."""

from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from fastlt import bounds
from fastlt.certificates.certificate import Certificate, Step, apply
from fastlt.certificates.features import FixedFeatures, fix_features
from fastlt.estimators.sample import Sample, is_frozen, last_step, thawed

_MONTE_CARLO_SHARE = 0.2  # of delta


def check_passes(n_passes: Any) -> None:
    if not isinstance(n_passes, Integral) or n_passes < 1:
        raise ValueError(f"n_passes must be a whole number of at least 1; got {n_passes!r}")


def monte_carlo_risk(network: Any, sample: Sample, delta: float, n_passes: int, random_state: Any) -> Step:
    """Bound the empirical Gibbs risk from whole passes over the rows, with an independent draw for each visit."""
    errors = sum(
        int((network.classes_[drawn] != sample.y).sum()) for drawn in network.draws(sample.X, n_passes, random_state)
    )
    n_draws = int(n_passes) * len(sample)
    return apply(bounds.mc_risk_upper, risk=errors / n_draws, n_draws=n_draws, delta=delta)


def certify_network(
    estimator: Any, sample: Sample, delta: float, rng: np.random.Generator, reserve: float, n_passes: int
) -> Certificate:
    """Fit the network that ends `estimator`, and bound its risk. `reserve` applies unless it learns its prior."""
    final = last_step(estimator)
    learns_prior = not is_frozen(final) and final.learns_prior
    thawed(final)._validate_params()
    fixed = fix_features(estimator, sample, final.prior_fraction if learns_prior else reserve, rng, learns_prior)
    network, assumptions = thawed(fixed.final), ["the generator's numbers are as good as independent Gaussians"]
    if is_frozen(final):  # fixed before the sample, it is its own prior
        kl, training_rows, cost = 0.0, fixed.reserved_rows, "it was fixed before them"
    else:
        training_rows = np.concatenate([fixed.reserved_rows, fixed.sample_rows])
        rows = sample[training_rows].transformed(estimator) if fixed.reserved else fixed.sample
        network.fit_with_split(rows.X, rows.y, np.arange(len(fixed.reserved_rows)))
        fixed, naming_cost = _without_class_witnesses(fixed, rng)
        kl = np.nextafter(network.kl_ + naming_cost, np.inf)
        cost = f"it is {network.kl_:.5g} nats from its prior, and naming the classes costs {naming_cost:.3g} more"
        if isinstance(network.prior, tuple | list):
            assumptions.append("the prior's weights were not trained or tuned on these rows")

    n, mc_delta = len(fixed.sample), delta * _MONTE_CARLO_SHARE
    sample_delta = np.nextafter(delta - mc_delta, 0).item()
    estimate = monte_carlo_risk(network, fixed.sample, mc_delta, n_passes, rng)
    steps = [estimate, apply(bounds.pac_bayes_kl, risk=estimate["value"], kl=kl, n=n, delta=sample_delta)]
    risk = gibbs_risk = estimate["args"]["risk"]
    if votes := network.prediction == "vote":
        steps.append(apply(bounds.majority_vote_bound, risk=steps[-1]["value"]))
        risk = float((network.predict(fixed.sample.X, rng) != fixed.sample.y).mean())
    certificate = fixed.certificate(
        f"In {n_passes} passes over {n:,} rows, with a fresh draw of the weights each time, {gibbs_risk:.4g} of its "
        f"predictions were wrong; {cost}.",
        method="pac-bayes",
        theorem="twice the PAC-Bayes-kl bound on its draws" if votes else "the PAC-Bayes-kl bound",
        delta=delta,
        delta_parts={"the sample": sample_delta, "the Monte-Carlo estimate": mc_delta},
        empirical_risk=risk,
        steps=tuple(steps),
        assumptions=tuple(assumptions),
    )
    return replace(certificate, training_rows=training_rows)


def _without_class_witnesses(fixed: FixedFeatures, rng: np.random.Generator) -> tuple[FixedFeatures, float]:
    """Pay for the one thing that the prior took from the sample: its list of classes, which sets the outputs.

    In a random order, take the first row of each class that the reserved rows lack. For any fixed set of places, the
    prior built from those rows is independent of the others. A union bound over the sets, each named by its size and
    its gaps, costs the nats returned.
    """
    order = rng.permutation(len(fixed.sample))
    classes, firsts = np.unique(fixed.sample.y[order], return_index=True)
    places = np.sort(firsts if fixed.reserved is None else firsts[~np.isin(classes, fixed.reserved.y)])
    if len(places) == len(order):
        raise ValueError("every row is the first of its class, so none is left to measure the risk on")
    name = np.concatenate([[len(places) + 1], np.diff(places, prepend=-1)])
    cost = -float(np.log(2 * bounds.union_delta(0.5, name)).sum())
    if not len(places):
        return fixed, cost
    kept = np.sort(np.delete(order, places))
    return replace(fixed, sample=fixed.sample[kept], sample_rows=fixed.sample_rows[kept]), cost
