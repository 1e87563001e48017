"""The kernels that take the gradient of every layer's weights, and step them while it is in registers."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastlt.backends.cuda.compiling import kernel
from fastlt.backends.cuda.language import Code, Double, Doubles, Int, Long, Pointer, Real
from fastlt.backends.cuda.layers import (
    AVERAGE_SHARE,
    LAMBDA,
    RATE,
    ROW_SHARE,
    SCALE,
    VISIT,
    Batch,
    read_layer,
    row_pitch,
)
from fastlt.backends.cuda.staging import Operand
from fastlt.backends.cuda.tile import Shape, Tile
from fastlt.backends.tracing import F64, I32
from fastlt.formulas import optimisers
from fastlt.formulas.optimisers import MOMENTS, Optimiser
from fastlt.formulas.posteriors import Posterior, objective_terms, posterior_slots, update_posterior, weight_noise

# The entries of a posterior's `objective`: its slopes for this step, and the loss of the steps so far.
RISK_SLOPE, KL_SLOPE, LOSS_SO_FAR, OBJECTIVE = range(4)


class Settings(NamedTuple):
    """The numbers of an `Optimiser`."""

    momentum: Real
    gradient_share: Real
    square_share: Real
    epsilon: Real


class Bound(NamedTuple):
    """The numbers of a `Posterior`."""

    prior_std: Double
    keep: Double
    loss_ceiling: Double
    kl_weight: Double
    n: Double
    confidence_cost: Double


# (summed gradient, a parameter's slots, whether it is a bias, its number) -> (new slots, its term of the penalty)
Step = Callable[[Any, Sequence[Any], Any, Any], tuple[Sequence[Any], Any]]


def _step_tile(code: Code, shape: Shape, batch: Batch, slots: int, slot_size: Any, step: Step) -> Any:
    """Block (t, l) steps tile t of layer l's weights. Returns the sum of their terms of the penalty."""
    layer, penalty = read_layer(code, batch, code.block[1]), code.variable(0, code.real)
    pitch, across = row_pitch(code, layer.fan_out), (layer.fan_out + shape.columns - 1) // shape.columns
    top, left = code.block[0] // across * shape.rows, code.block[0] % across * shape.columns
    with code.when(top <= layer.fan_in):
        inputs = Operand(layer.inputs, row_pitch(code, layer.fan_in + 1), layer.fan_in + 1, transposed=True)
        tile = Tile(code, shape, inputs, Operand(layer.deltas, pitch, layer.fan_out, transposed=True), batch.rows)

        def place(row: Any, column: Any, slot: int) -> Pointer:
            return layer.weights.row(row, pitch) + column + slot_size * slot

        def state(row: Any, column: Any) -> list[list[Any]]:
            return [place(row, column, slot).load(0, tile.run) for slot in range(slots)]

        for row, first, sums, old in tile.finish_runs(top, left, left + 1, state):
            new = []
            for j, own in enumerate(zip(*old, strict=True)):
                inside, number = first + j < layer.fan_out, layer.first_parameter + row * layer.fan_out + first + j
                values, term = step(sums[j], own, row == layer.fan_in, number)
                new.append([None if value is None else np.where(inside, value, 0) for value in values])
                penalty.value = penalty.value + np.where(inside, term, 0)
            for slot, values in enumerate(zip(*new, strict=True)):
                if values[0] is not None:
                    place(row, first, slot).store(0, values)
    return code.block_fold(penalty.value.cast(F64), np.add)


def _own_entry(code: Code, sums: Pointer) -> Pointer:
    return sums + (code.block[1] * code.blocks[0] + code.block[0])


@kernel
def update(
    code: Code, batch: Batch, settings: Settings, slot_size: Long, penalties: Doubles, alpha: Real,
    *, shape: Shape, optimiser: str | None, average: bool,
) -> None:  # fmt: skip
    """With no optimiser, it adds the gradient to the next slot."""
    rate, share, scale = (code.full(batch.record[entry]) for entry in (RATE, AVERAGE_SHARE, SCALE))
    before, penalty_share = (
        _own_entry(code, penalties)[0],
        batch.record[SCALE] * batch.record[ROW_SHARE] * (0.5 * alpha),
    )
    moments = MOMENTS[optimiser] if optimiser else 1

    def step(total: Any, own: Sequence[Any], is_bias: Any, _: Any) -> tuple[Sequence[Any], Any]:
        penalised = np.where(is_bias, 0, own[0])
        gradient = (total + alpha * penalised) * scale
        if not optimiser:
            return [None, own[1] + gradient], penalised * penalised
        weight, kept = optimisers.update(Optimiser(optimiser, *settings), own[0], gradient, own[1 : 1 + moments], rate)
        means = [optimisers.running_mean(mean, weight, share) for mean in own[1 + moments :]]
        return [weight, *kept, *means], penalised * penalised

    squares = _step_tile(code, shape, batch, 1 + moments + average, slot_size, step)
    with code.when(code.thread == 0):
        _own_entry(code, penalties)[0] = before + squares * penalty_share


@kernel
def weigh_objective(
    code: Code, record: Doubles, bound: Bound, losses: Doubles, loss_count: Int, kls: Doubles, kl_count: Int,
    objective: Doubles, *, name: str,
) -> None:  # fmt: skip
    """One block finds a posterior's slopes, from this batch's `losses`, which it clears, and the last step's `kls`."""
    loss, kl = code.variable(0, F64), code.variable(0, F64)
    for i in code.range(code.thread, loss_count, code.threads):
        loss.value, losses[i] = loss.value + losses[i], 0
    for i in code.range(code.thread, kl_count, code.threads):
        kl.value = kl.value + kls[i]
    shared_loss, total_kl = code.block_fold(loss.value, np.add), code.block_fold(kl.value, np.add)
    with code.when(code.thread == 0):
        risk = shared_loss / (record[ROW_SHARE] * bound.loss_ceiling)
        _, risk_slope, kl_slope = objective_terms(Posterior("", name, *bound), risk, total_kl, record[LAMBDA])
        objective[RISK_SLOPE], objective[KL_SLOPE] = record[SCALE] * risk_slope / bound.loss_ceiling, kl_slope
        objective[LOSS_SO_FAR] = objective[LOSS_SO_FAR] + shared_loss


@kernel
def update_distribution(
    code: Code, batch: Batch, settings: Settings, slot_size: Long, penalties: Doubles, bound: Bound, objective: Doubles,
    kls: Doubles, seed: Int, drop_threshold: Int, *, shape: Shape, optimiser: str, kind: str,
) -> None:  # fmt: skip
    """Steps a posterior, draws the next weights from it, and leaves each block's share of the KL in `kls`."""
    posterior, names = Posterior(kind, "", *map(code.full, bound)), posterior_slots(kind, optimiser)
    scale, kl_slope, rate = map(code.full, (objective[RISK_SLOPE], objective[KL_SLOPE], batch.record[RATE]))
    visit = batch.record[VISIT].cast(I32)

    def step(total: Any, own: Sequence[Any], _: Any, number: Any) -> tuple[Sequence[Any], Any]:
        draw = weight_noise(kind, seed, visit, number, drop_threshold, code.full(1))
        state, rule = dict(zip(names, own, strict=True)), Optimiser(optimiser, *settings)
        changed, kl = update_posterior(posterior, rule, state, total * scale, kl_slope, rate, draw)
        return [changed.get(name) for name in names], kl

    kl = _step_tile(code, shape, batch, len(names), slot_size, step)
    with code.when(code.thread == 0):
        own_penalty = _own_entry(code, penalties)
        _own_entry(code, kls)[0], own_penalty[0] = kl, own_penalty[0] + kl * batch.record[ROW_SHARE]
