"""Training a distribution over a network's parameters on a PAC-Bayes bound."""

import math

import numpy as np

from fastlt.backends.network import Rule, Steps, Training
from fastlt.formulas.optimisers import corrected_rate
from fastlt.formulas.posteriors import Posterior, best_lambda, objective_terms
from fastlt.solvers.epochs import Plan, checked_loss, checked_weights, epoch_orders, progress_bar


def train_posterior(
    training: Training,
    rule: Rule,
    posterior: Posterior,
    plan: Plan,
    start: np.ndarray,
    prior_mean: np.ndarray,
    n_rows: int,
    random: np.random.RandomState,
) -> tuple[np.ndarray, np.ndarray, list[float]]:
    """The posterior's flat means and standard deviations, from means at `start`; and the objective in each epoch.

    The rate falls linearly to zero, because whatever jitter the last steps leave in the means is paid for in the KL.
    """
    for slot, values in (("weights", start), ("mean", start), ("prior_mean", prior_mean)):
        training.write(slot, values)
    std = np.full_like(start, posterior.prior_std)
    if posterior.kind == "gaussian":
        training.write("rho", np.full_like(start, posterior.prior_std + math.log(-math.expm1(-posterior.prior_std))))
    per_epoch, lam, curve = -(-n_rows // plan.batch_size), 1.0, []
    orders = epoch_orders(np.arange(n_rows), plan.sampling, random)
    with progress_bar(plan.max_epochs, "epoch", plan.verbose) as advance:
        for epoch in range(plan.max_epochs):
            taken = np.arange(epoch * per_epoch, (epoch + 1) * per_epoch, dtype=np.float64)
            rates = corrected_rate(rule.optimiser, plan.schedule.initial, taken + 1)
            rates *= 1 - taken / (plan.max_epochs * per_epoch)
            terms = training.run(Steps(next(orders), plan.batch_size, rates, np.ones(per_epoch), epoch * n_rows, lam))
            checked_loss(terms, 1.0, math.inf, f"epoch {epoch + 1}")
            risk, kl = terms.data / posterior.loss_ceiling, terms.penalty
            curve.append(float(objective_terms(posterior, risk, kl, lam)[0]))
            lam = float(best_lambda(posterior, risk, kl))
            advance(objective=curve[-1], kl=kl)
    if posterior.kind == "gaussian":
        std = np.logaddexp(0, checked_weights(training.read("rho")))
    return checked_weights(training.read("mean")), std, curve
