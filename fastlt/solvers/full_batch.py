"""Training a network on the gradient of all rows at once."""

import math
from typing import Any

import numpy as np

from fastlt.backends.network import Loss, Training
from fastlt.formulas.optimisers import MOMENTS, Optimiser, update
from fastlt.solvers.epochs import (
    History,
    Momentum,
    Outcome,
    Plan,
    checked_loss,
    checked_weights,
    end_epoch,
    progress_bar,
    slow_down,
)


def descend(training: Training, optimiser: Optimiser, plan: Plan, history: History) -> Outcome:
    """Gradient descent, until the gradient's Euclidean norm is at most `plan.tol`. A batch is every row."""
    weights, momentum, first_loss = training.read("weights"), Momentum(plan.schedule.initial), math.inf
    moments = [np.zeros_like(weights)] * MOMENTS[optimiser.name]
    with progress_bar(plan.max_epochs, "step", plan.verbose) as advance, np.errstate(over="ignore", invalid="ignore"):
        for step in range(plan.max_epochs + 1):
            terms, gradient = training.loss_and_gradient()
            loss = checked_loss(terms, plan.data_scale, first_loss, f"step {step}")
            first_loss = first_loss if step else loss
            norm = math.sqrt(np.square(gradient).sum(dtype=np.float64))
            if norm <= plan.tol or step == plan.max_epochs:
                break
            weights, moments = update(optimiser, weights, gradient, moments, momentum.rate)
            training.write("weights", weights)
            history.losses.append(loss)
            history.rows_seen += plan.batch_size
            history.stalled = 0 if loss < history.best_loss else history.stalled + 1
            history.best_loss = min(history.best_loss, loss)
            end_epoch(plan.schedule, momentum, history.rows_seen)
            if history.stalled > plan.patience and slow_down(plan.schedule, momentum):
                history.stalled = 0
            advance(loss=loss, gradient=norm)
    complaint = f"Maximum iterations ({step}) reached with a gradient of norm {norm:.3g}, above tol={plan.tol:g}."
    return Outcome(checked_weights(weights), loss, step, None if norm <= plan.tol else complaint)


def minimise_lbfgs(training: Training, plan: Plan, max_evaluations: int) -> Outcome:
    """SciPy's L-BFGS, until no component of the gradient exceeds `plan.tol` or the loss stops falling."""
    from scipy.optimize import minimize

    start = training.read("weights")
    latest: tuple[Loss, np.ndarray] | None = None

    def evaluate(weights: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal latest
        training.write("weights", weights)
        terms, gradient = training.loss_and_gradient()
        if latest is not None and not (math.isfinite(sum(terms)) and np.isfinite(gradient).all()):
            # A trial step overshot. Given infinity the line search would give up; given a high loss it backs off.
            return 10 * sum(latest[0]) + 1, latest[1]
        latest = terms, gradient.astype(np.float64)
        return checked_loss(terms, 1.0, math.inf, "the first evaluation"), latest[1]

    with progress_bar(plan.max_epochs, "step", plan.verbose) as advance, np.errstate(over="ignore"):

        def report(intermediate_result: Any) -> None:
            advance(loss=intermediate_result.fun)

        options = {"maxfun": max_evaluations, "maxiter": plan.max_epochs, "gtol": plan.tol}
        result = minimize(evaluate, start, method="L-BFGS-B", jac=True, options=options, callback=report)
        weights = checked_weights(result.x.astype(start.dtype))
    training.write("weights", weights)
    loss = checked_loss(training.loss_and_gradient()[0], plan.data_scale, math.inf, "the last step")
    complaint = (
        f"lbfgs failed to converge after {result.nit} iterations ({result.message}). Raise max_iter or scale the data."
    )
    return Outcome(weights, loss, min(result.nit, plan.max_epochs), complaint if result.status else None)
