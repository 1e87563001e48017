"""Distributions over a network's parameters, and their training on a PAC-Bayes bound.

Each parameter is independent. It is N(mean, softplus(rho)^2) under a "gaussian" posterior. Under a "dropout" one it is
0 with probability `rate`, and otherwise N(mean, prior_std^2). The prior is of the same kind, around its own mean.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fastlt.formulas.layers import logistic, softplus
from fastlt.formulas.noise import is_kept, normal, threefry
from fastlt.formulas.optimisers import MOMENTS, Optimiser, update

OBJECTIVES = ("linear", "classic", "lambda", "quadratic")


class Posterior(NamedTuple):
    """Compiled code is specialised on the two names, and passes the other fields as traced values."""

    kind: str
    objective: str
    prior_std: Any
    keep: Any  # 1 - rate
    loss_ceiling: Any  # ln(1 / p_min): a row's cross-entropy is cut off here, and divided by it
    kl_weight: Any
    n: Any  # rows in the bound's sample
    confidence_cost: Any  # ln(2 sqrt(n) / delta)


def posterior_slots(kind: str, optimiser: str) -> tuple[str, ...]:
    """The state of a parameter. "weights" is the draw that the next step is taken at."""
    trained = ("mean", "rho") if kind == "gaussian" else ("mean",)
    moments = [f"{name}_moment_{index}" for name in trained for index in range(MOMENTS[optimiser])]
    return ("weights", "prior_mean", *trained, *moments)


def objective_terms(posterior: Posterior, risk: Any, kl: Any, lam: Any) -> tuple[Any, Any, Any]:
    """The objective, and its derivatives by `risk` and by `kl`. Only the "lambda" objective reads `lam`."""
    n, weighted_kl = posterior.n, np.maximum(kl, 0) * posterior.kl_weight
    if posterior.objective == "linear":
        return risk + weighted_kl / np.sqrt(n), 1, posterior.kl_weight / np.sqrt(n)
    half_budget, half_slope = (weighted_kl + posterior.confidence_cost) / (2 * n), posterior.kl_weight / (2 * n)
    if posterior.objective == "lambda":
        gain = 1 / (1 - lam / 2)
        return (risk + 2 * half_budget / lam) * gain, gain, 2 * half_slope / lam * gain
    root = np.sqrt(half_budget)
    if posterior.objective == "classic":
        return risk + root, 1, half_slope / (2 * root)
    outer = np.sqrt(risk + half_budget)
    total = outer + root
    return total * total, total / outer, half_slope * total * (1 / outer + 1 / root)


def best_lambda(posterior: Posterior, risk: float, kl: float) -> float:
    budget = (max(kl, 0) * posterior.kl_weight + posterior.confidence_cost) / posterior.n
    return 2 / (1 + np.sqrt(1 + 2 * risk / budget))


def cut_off(loss: Any, weight: Any, ceiling: Any) -> tuple[Any, Any]:
    """A row's bounded loss, and the weight of its derivatives: none where the loss is cut off."""
    return np.minimum(ceiling, loss), np.where(loss > ceiling, 0, weight)


def update_posterior(
    posterior: Posterior,
    optimiser: Optimiser,
    state: Mapping[str, Any],
    gradient: Any,
    kl_slope: Any,
    rate: Any,
    draw: tuple[Any, Any],
) -> tuple[dict[str, Any], Any]:
    """One step of a parameter, and its next draw. Returns the slots that changed, and its new share of the KL.

    `gradient` is that of the objective's risk term by state["weights"]. `draw` comes from `weight_noise`.
    """
    changed: dict[str, Any] = {}

    def step(name: str, by_name: Any) -> Any:
        slots = [f"{name}_moment_{index}" for index in range(MOMENTS[optimiser.name])]
        changed[name], moments = update(optimiser, state[name], by_name, [state[slot] for slot in slots], rate)
        changed.update(zip(slots, moments, strict=True))
        return changed[name]

    unit, (noise, kept) = 1 / posterior.prior_std, draw
    pull = (state["mean"] - state["prior_mean"]) * (kl_slope * unit * unit)
    if posterior.kind == "dropout":
        mean = step("mean", np.where(state["weights"] == 0, 0, gradient) + pull * posterior.keep)
        changed["weights"] = np.where(kept, mean + noise * posterior.prior_std, 0)
        distance = (mean - state["prior_mean"]) * unit
        return changed, 0.5 * posterior.keep * distance * distance
    std = softplus(state["rho"])
    by_log_std = gradient * (state["weights"] - state["mean"]) + ((std * unit) ** 2 - 1) * kl_slope
    mean, std = step("mean", gradient + pull), softplus(step("rho", by_log_std * logistic(state["rho"]) / std))
    changed["weights"] = mean + noise * std
    distance, ratio = (mean - state["prior_mean"]) * unit, std * unit
    return changed, 0.5 * (distance * distance + (ratio * ratio - 1)) - np.log(ratio)


def weight_noise(kind: str, seed: Any, visit: Any, parameter: Any, threshold: Any, one: Any) -> tuple[Any, Any]:
    """A standard normal number, and whether the parameter is kept. `visit` is that of the batch's first row."""
    kept = is_kept(threefry((seed, seed & 0 | 1), (parameter, visit))[0], threshold) if kind == "dropout" else True
    return normal(threefry((seed, seed & 0), (parameter, visit)), one), kept


# To predict, each row gets a network of its own. Its counter is the row's number with the place of a parameter in the
# flat vector, so no number is used twice under one key.


def is_parameter_kept(key: tuple[Any, Any], row: Any, parameter: Any, threshold: Any) -> Any:
    return is_kept(threefry(key, (parameter, row))[0], threshold)


def draw_unit(key: tuple[Any, Any], row: Any, bias: Any, mean: Any, variance: Any, one: Any) -> Any:
    """A unit's pre-activation, given its inputs and which parameters are kept. `bias` is its bias's place."""
    return mean + np.sqrt(variance) * normal(threefry(key, (~bias, row)), one)
