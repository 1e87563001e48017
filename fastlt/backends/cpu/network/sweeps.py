"""Element-wise passes over a block that a product has just left in the first-level cache."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fastlt.backends.cpu.routines import Code, Double, Doubles, Int, Real, Reals, Variable, routine
from fastlt.backends.cpu.vectors import AVX512
from fastlt.backends.tracing import F64, I32
from fastlt.formulas.layers import activate
from fastlt.formulas.noise import dropout_factor
from fastlt.formulas.optimisers import MOMENTS, Optimiser, running_mean, update
from fastlt.formulas.posteriors import Posterior, objective_terms, posterior_slots, update_posterior, weight_noise

# Places in `settings`, the numbers that routines read at run time so that their code does not depend on them.
ACTIVATION_PARAMETER, SEED, DROP_THRESHOLD, DROP_BOOST, ALPHA, LOSS_CEILING, LAMBDA = range(7)
RATE, AVERAGE_SHARE, VISIT, GRADIENT_SCALE, BATCH_LOSS, LAST_PENALTY = range(7, 13)  # new at each step
OPTIMISER, POSTERIOR, N_SETTINGS = 13, 17, 23  # the numeric fields of those two records
# A posterior's step is a chain of hundreds of instructions, too long for the processor to overlap with the next one's.
# Several rows in one long vector come out interleaved. AVX-512's exponential needs vectors of its own length.
_ROWS_ABREAST = 1 if AVX512 else 4


def cells(code: Code, rows: Any, columns: Any, row_step: int = 1) -> Iterator[tuple[Any, Any]]:
    """The row and first column of each vector in a block."""
    for row in code.range(0, rows, row_step):
        for column in code.range(0, columns, code.lanes):
            yield row, column


def keeps_slopes(activation: str, dropout: bool) -> bool:
    return dropout or activation not in ("identity", "relu")


def read_word(settings: Doubles, place: int) -> Any:
    return settings.code.integer(settings[place]).cast(I32)


def read_optimiser(settings: Doubles, name: str, full: Callable[[Any], Any]) -> Optimiser:
    return Optimiser(name, *(full(settings[OPTIMISER + field]) for field in range(4)))


# The two activations work in place, yet take the address twice. If LLVM knows that they are one, it turns a ReLU into a
# masked store, which is six times slower on AMD's processors before AVX-512.


@routine
def activate_block(
    code: Code, values: Reals, scores: Reals, pitch: Int, rows: Int, columns: Int, parameter: Real, *, name: str
) -> None:
    for row, column in cells(code, rows, columns):
        place = row * pitch + column
        values.store(place, activate(name, parameter, scores.load(place))[0])


@routine
def activate_for_training(
    code: Code,
    values: Reals,
    scores: Reals,
    slopes: Reals,
    pitch: Int,
    rows: Int,
    columns: Int,
    settings: Doubles,
    layer: Int,
    first_visit: Int,
    first_unit: Int,
    *,
    name: str,
    dropout: bool,
) -> None:
    """Also keeps the derivative, if the backward pass cannot tell it from the value."""
    parameter, boost = code.full(settings[ACTIVATION_PARAMETER]), code.full(settings[DROP_BOOST])
    seed, threshold = read_word(settings, SEED), read_word(settings, DROP_THRESHOLD)
    for row, column in cells(code, rows, columns):
        place = row * pitch + column
        value, slope = activate(name, parameter, scores.load(place))
        if dropout:
            units = code.lane_numbers().cast(I32) + (first_unit + column)
            factor = dropout_factor(seed, layer.cast(I32), (first_visit + row).cast(I32), units, threshold, boost)
            value, slope = value * factor, slope * factor
        values.store(place, value)
        if keeps_slopes(name, dropout):
            slopes.store(place, slope)


@routine
def apply_slopes(code: Code, deltas: Reals, slopes: Reals, pitch: Int, rows: Int, columns: Int, *, name: str) -> None:
    """Multiply by the stored `slopes`; or, given the `name` of an activation that kept none, by those at its values."""
    for row, column in cells(code, rows, columns):
        place = row * pitch + column
        slope = activate(name, 0, slopes.load(place))[1] if name else slopes.load(place)
        deltas.store(place, deltas.load(place) * slope)


@routine
def add_up(code: Code, out: Reals, terms: Reals, term_step: Int, n_terms: Int, count: Int) -> None:
    """The sum of arrays that lie `term_step` apart, each of whole vectors."""
    for place in code.range(0, count, code.lanes):
        total = Variable(terms.load(place))
        for term in code.range(1, n_terms):
            total.value = total.value + terms.load(term * term_step + place)
        out.store(place, total.value)


@routine
def update_block(
    code: Code,
    weights: Reals,
    slot_step: Int,
    gradients: Reals,
    pitch: Int,
    rows: Int,
    columns: Int,
    settings: Doubles,
    penalised: Double,
    penalty: Doubles,
    first_parameter: Int,
    *,
    name: str,
    average: bool,
) -> None:
    """One step, from the gradient of the summed loss. Adds the block's L2 term before the step to `penalty`.

    The other slots follow the weights, `slot_step` apart. Padding has no gradient, so it stays zero.
    """
    optimiser, alpha = read_optimiser(settings, name, code.full), settings[ALPHA] * penalised
    rate, share, scale = (code.full(settings[place]) for place in (RATE, AVERAGE_SHARE, GRADIENT_SCALE))
    slots = [weights + slot * slot_step for slot in range(2 + MOMENTS[name])]
    squares = Variable(code.full(0))
    for row, column in cells(code, rows, columns):
        place = row * pitch + column
        weight, *moments = (slot.load(place) for slot in slots[:-1])
        squares.value = squares.value + weight * weight
        gradient = (gradients.load(place) + weight * alpha) * scale
        weight, moments = update(optimiser, weight, gradient, moments, rate)
        state = [weight, *moments, *([running_mean(slots[-1].load(place), weight, share)] if average else [])]
        for slot, value in zip(slots, state, strict=False):
            slot.store(place, value)
    penalty[0] = penalty[0] + squares.value.fold().cast(F64) * alpha * 0.5 * settings[GRADIENT_SCALE]


@routine
def update_posterior_block(
    code: Code,
    weights: Reals,
    slot_step: Int,
    gradients: Reals,
    pitch: Int,
    rows: Int,
    columns: Int,
    settings: Doubles,
    penalised: Double,
    penalty: Doubles,
    first_parameter: Int,
    *,
    name: str,
    kind: str,
    objective: str,
) -> None:
    """Stands in for `update_block`, and adds the block's new KL to `penalty`. Padding is left at zero."""
    lanes, numbers = code.lanes, [settings[place] for place in range(POSTERIOR, N_SETTINGS)]

    def full(value: Any) -> Any:
        return code.constant(0, code.real).like(value).spread(_ROWS_ABREAST * lanes)

    optimiser = read_optimiser(settings, name, full)
    exact, posterior = Posterior(kind, objective, *numbers), Posterior(kind, objective, *map(full, numbers))
    risk = settings[BATCH_LOSS] / exact.loss_ceiling
    _, risk_slope, kl_slope = objective_terms(exact, risk, settings[LAST_PENALTY], settings[LAMBDA])
    scale, kl_slope = full(settings[GRADIENT_SCALE] * risk_slope / exact.loss_ceiling), full(kl_slope)
    seed, visit, threshold = (read_word(settings, place) for place in (SEED, VISIT, DROP_THRESHOLD))
    slots = {slot: weights + index * slot_step for index, slot in enumerate(posterior_slots(kind, name))}
    rate, kl = full(settings[RATE]), Variable(full(0))
    for top, column in cells(code, rows, columns, _ROWS_ABREAST):
        # Past the last row it does that row again, which stores the same values twice.
        wanted = [top + r for r in range(_ROWS_ABREAST)]
        places = [np.minimum(row, rows - 1) * pitch + column for row in wanted]
        inside = _joined([code.lane_numbers()] * _ROWS_ABREAST) < columns - column
        parameters = _joined([code.lane_numbers().cast(I32) + (first_parameter + place) for place in places])
        draw = weight_noise(kind, seed, visit, parameters, threshold, full(1))
        state = {slot: _joined([values.load(place) for place in places]) for slot, values in slots.items()}
        gradient = _joined([gradients.load(place) for place in places]) * scale
        changed, share = update_posterior(posterior, optimiser, state, gradient, kl_slope, rate, draw)
        for slot, value in changed.items():
            padded: Any = np.where(inside, value, 0)
            for r, place in enumerate(places):
                slots[slot].store(place, padded.shuffle(list(range(r * lanes, (r + 1) * lanes))))
        counted = inside & (_joined([row.cast(I32).spread(lanes) for row in wanted]) < rows)
        kl.value = kl.value + np.where(counted, share, 0)
    penalty[0] = penalty[0] + kl.value.fold().cast(F64)


def _joined(vectors: list[Any]) -> Any:
    """One long vector, of a power of two of them."""
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [first.shuffle(list(range(2 * first.lanes)), second) for first, second in pairs]
    return vectors[0]
