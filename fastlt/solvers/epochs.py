"""Training a network epoch by epoch: the order of the rows, the learning rate, and when to stop."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fastlt.backends.network import Loss, Rule, Steps, Training
from fastlt.formulas.optimisers import corrected_rate

_EXPLOSION = 1e8  # a loss this many times the first epoch's is diverging, even if it takes long to overflow
_SMALLEST_ADAPTIVE_RATE = 1e-6


class DivergenceError(ValueError):
    def __init__(self, symptom: str) -> None:
        super().__init__(
            f"Training diverged: {symptom}. Scale the features (StandardScaler) and any regression target, "
            "or lower learning_rate_init."
        )
        self._symptom = symptom

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._symptom,)  # so that it can come back from a worker process


class Schedule(NamedTuple):
    """The learning rate from epoch to epoch."""

    name: str  # "constant", "invscaling", "step" or "adaptive"
    initial: float
    power: float = 0.5
    step_epochs: int = 10
    step_factor: float = 0.1


class Plan(NamedTuple):
    schedule: Schedule
    batch_size: int
    max_epochs: int
    sampling: str = "permutation"  # or "replacement", or "in order"
    tol: float = 0.0
    patience: float = math.inf  # epochs without a gain of `tol` that are put up with
    average_after: int = 0  # rows seen
    data_scale: float = 1.0  # of the loss's data term, as it is reported and compared with `tol`
    verbose: bool = False


@dataclass
class History:
    """What a warm start keeps. Like `Momentum`, it holds only plain data."""

    rows_seen: int = 0
    losses: list[float] = field(default_factory=list)
    best_loss: float = math.inf
    scores: list[float] = field(default_factory=list)
    best_score: float = -math.inf
    stalled: int = 0


@dataclass
class Momentum:
    """What `partial_fit` keeps as well: the optimiser's counters, and the slots of the training state."""

    rate: float
    epochs: int = 0
    steps: int = 0
    averaged_steps: int = 0
    slots: dict[str, np.ndarray] = field(default_factory=dict)


class Outcome(NamedTuple):
    weights: np.ndarray
    loss: float
    iterations: int
    complaint: str | None = None  # why it has not converged


@contextmanager
def progress_bar(total: int, unit: str, verbose: bool) -> Iterator[Callable[..., None]]:
    """Yields `advance(**figures)`."""
    if not verbose:
        yield lambda **_: None
        return
    from tqdm.auto import tqdm

    with tqdm(total=total, unit=unit) as bar:

        def advance(**figures: float) -> None:
            bar.set_postfix({name: f"{value:.6g}" for name, value in figures.items()}, refresh=False)
            bar.update()

        yield advance


def checked_loss(loss: Loss, data_scale: float, first: float, where: str) -> float:
    """The loss as it is reported, unless it shows divergence. `first` is the run's first loss, or infinity."""
    total = loss.data * data_scale + loss.penalty
    if not math.isfinite(total):
        raise DivergenceError(f"the loss became {total} in {where}")
    if total > _EXPLOSION * max(first, 1.0):
        raise DivergenceError(f"the loss grew from {first:.3g} to {total:.3g} by {where}")
    return total


def checked_weights(weights: np.ndarray) -> np.ndarray:
    if not np.isfinite(weights).all():
        raise DivergenceError("the last step left non-finite weights")
    return weights


def end_epoch(schedule: Schedule, momentum: Momentum, rows_seen: int) -> None:
    momentum.epochs += 1
    if schedule.name == "invscaling":
        momentum.rate = schedule.initial / (rows_seen + 1) ** schedule.power
    elif schedule.name == "step":
        momentum.rate = schedule.initial * schedule.step_factor ** (momentum.epochs // schedule.step_epochs)


def slow_down(schedule: Schedule, momentum: Momentum) -> bool:
    """Answer a stall with a lower rate, if the schedule has one to offer."""
    if schedule.name != "adaptive" or momentum.rate <= _SMALLEST_ADAPTIVE_RATE:
        return False
    momentum.rate /= 5
    return True


def _next_steps(order: np.ndarray, rule: Rule, plan: Plan, history: History, momentum: Momentum) -> Steps:
    """One epoch's steps, counted as taken."""
    numbers = np.arange(1.0, -(-len(order) // plan.batch_size) + 1)
    shares = np.ones(len(numbers))
    if rule.average:
        counts = history.rows_seen + np.minimum(numbers * plan.batch_size, len(order)) >= plan.average_after
        shares /= np.maximum(1, momentum.averaged_steps + np.cumsum(counts))
        momentum.averaged_steps += int(counts.sum())
    rates = corrected_rate(rule.optimiser, momentum.rate, momentum.steps + numbers)
    steps = Steps(order, plan.batch_size, rates, shares, history.rows_seen)
    momentum.steps += len(numbers)
    history.rows_seen += len(order)
    return steps


def epoch_orders(rows: np.ndarray, sampling: str, random: np.random.RandomState) -> Iterator[np.ndarray]:
    """Each epoch's rows. Permutations draw on `random` as scikit-learn does, so that a seed gives its batches."""
    order = rows.astype(np.int64)
    while True:
        if sampling == "permutation":
            random.shuffle(order)
        yield order[random.randint(len(order), size=len(order))] if sampling == "replacement" else order


def train_in_epochs(
    training: Training,
    rule: Rule,
    plan: Plan,
    rows: np.ndarray,
    random: np.random.RandomState,
    history: History,
    momentum: Momentum,
    score: Callable[[np.ndarray], float] | None = None,
) -> Outcome:
    """Train on `rows` from the state in `training`, and bring `history` and `momentum`'s counters up to date.

    With `score`, which rates flat weights on other rows, progress is judged by it and the best weights are returned.
    """
    result_slot = "average" if rule.average else "weights"
    best, first_loss, converged = None, math.inf, False
    if score is not None:
        # A warm start competes too, but on today's validation rows: its recorded score may be from others.
        best = training.read(result_slot)
        history.best_score = score(best) if history.scores else -math.inf
    orders = epoch_orders(rows, plan.sampling, random)
    with progress_bar(plan.max_epochs, "epoch", plan.verbose) as advance:
        for epoch in range(1, plan.max_epochs + 1):
            terms = training.run(_next_steps(next(orders), rule, plan, history, momentum))
            loss = checked_loss(terms, plan.data_scale, first_loss, f"epoch {epoch}")
            first_loss = loss if epoch == 1 else first_loss
            history.losses.append(loss)
            if score is None:
                gained = loss <= history.best_loss - plan.tol
                history.best_loss = min(history.best_loss, loss)
                advance(loss=loss)
            else:
                weights = checked_weights(training.read(result_slot))
                history.scores.append(score(weights))
                if not math.isfinite(history.scores[-1]):
                    raise DivergenceError(f"the validation score became {history.scores[-1]} in epoch {epoch}")
                gained = history.scores[-1] >= history.best_score + plan.tol
                if history.scores[-1] > history.best_score:
                    history.best_score, best = history.scores[-1], weights
                advance(loss=loss, validation=history.scores[-1])
            history.stalled = 0 if gained else history.stalled + 1
            end_epoch(plan.schedule, momentum, history.rows_seen)
            if history.stalled > plan.patience:
                if converged := not slow_down(plan.schedule, momentum):
                    break
                history.stalled = 0
    complaint = f"Maximum iterations ({plan.max_epochs}) reached and the optimization hasn't converged yet."
    weights = checked_weights(training.read(result_slot) if best is None else best)
    return Outcome(weights, loss, epoch, None if converged else complaint)
