"""Routines that apply the kernel's profile to a tile while it is in L1, and store or weigh the result."""

from typing import Any

import numpy as np

from fastlt.backends.cpu.microkernel import TILE_ROWS, TILE_VECTORS, accumulate
from fastlt.backends.cpu.routines import Code, Doubles, Int, Ints, Reals, Variable, routine
from fastlt.backends.cpu.tile_products import transposed
from fastlt.backends.tracing import F64, I64
from fastlt.formulas.kernels import profile


@routine
def store(
    code: Code, tile: Reals, pitch: Int, count: Int, width: Int, out: Reals, out_pitch: Int, *, form: tuple[str, float]
) -> Any:
    """out = profile(tile), which may be the tile itself. Returns whether any value is not finite."""
    poisoned = Variable(code.full(0) != 0)
    for r in code.range(0, count):
        for j, mask in code.vectors(width):
            value = profile(*form, tile.load(r * pitch + j))
            out.store(r * out_pitch + j, value, mask)
            out.prefetch((r + count) * out_pitch + j)  # arrives while the next strip is multiplied
            poisoned.value = poisoned.value | (value - value != 0)
    return poisoned.value.any().cast(I64)


@routine
def weigh_one(
    code: Code,
    tile: Reals,
    pitch: Int,
    count: Int,
    width: Int,
    weights: Reals,
    sums: Doubles,
    *,
    form: tuple[str, float],
) -> None:
    """sums += profile(tile) @ weights, for whole strips and whole vectors."""
    for i in code.range(0, count, TILE_ROWS):
        strip = [tile + (i + r) * pitch for r in range(TILE_ROWS)]
        totals = accumulate(
            code,
            code.range(0, width, code.lanes),
            lambda j: [profile(*form, row.load(j)) for row in strip],
            lambda j: [weights.load(j)],
            [[0]] * TILE_ROWS,
        )
        for r, [total] in enumerate(totals):
            sums[i + r] = sums[i + r] + total.fold()


def _fold_each(vectors: list[Any]) -> Any:
    """One float64 vector whose lane i is the sum over vectors[i]; their number is a power of two."""
    lanes = vectors[0].lanes
    evens, odds = list(range(0, 2 * lanes, 2)), list(range(1, 2 * lanes, 2))
    wanted = len(vectors)
    while len(vectors) > 1:
        vectors = [a.shuffle(evens, b) + a.shuffle(odds, b) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
    [merged] = vectors
    while merged.lanes > wanted:
        merged = merged.shuffle(evens[: merged.lanes // 2]) + merged.shuffle(odds[: merged.lanes // 2])
    return merged.cast(F64)


@routine
def weigh_many(
    code: Code, tile: Reals, pitch: Int, count: Int, width: Int, weights: Reals, weight_pitch: Int, columns: Int,
    targets: Ints, sums: Doubles, outputs: Int,
) -> None:  # fmt: skip
    """sums[:, targets[c]] += tile @ weights[c], for whole strips and vectors, and columns in whole TILE_VECTORS."""
    for i in code.range(0, count, TILE_ROWS):
        strip = [tile + (i + r) * pitch for r in range(TILE_ROWS)]
        for c in code.range(0, columns, TILE_VECTORS):
            totals = accumulate(
                code,
                code.range(0, width, code.lanes),
                lambda j: [row.load(j) for row in strip],
                lambda j: [weights.load((c + v) * weight_pitch + j) for v in range(TILE_VECTORS)],
                [[0] * TILE_VECTORS] * TILE_ROWS,
            )
            places = [targets[c + v] for v in range(TILE_VECTORS)]
            for r, row_totals in enumerate(totals):
                folded, out = _fold_each(row_totals), sums + (i + r) * outputs
                for v, target in enumerate(places):
                    out[target] = out[target] + folded.lane(v)


@routine
def add_rows(code: Code, sums: Doubles, pitch: Int, count: Int, out: Doubles, width: Int) -> None:
    """Adds the first `width` columns of `sums` to `out`, and clears them."""
    for r in code.range(0, count):
        for j in code.range(0, width):
            out[r * width + j] = out[r * width + j] + sums[r * pitch + j]
            sums[r * pitch + j] = 0


@routine
def convert(code: Code, source: Doubles, count: Int, out: Reals, padded_count: Int) -> None:
    """Weights in the tile's precision, then zeros."""
    for j in code.range(0, count):
        out[j] = source[j]
    for j in code.range(count, padded_count):
        out[j] = 0


@routine
def mirror(code: Code, matrix: Reals, size: Int, first: Int, last: Int) -> None:
    """Fills rows first:last, left of the diagonal, from the upper triangle. `first` is a multiple of the lanes."""
    lanes = code.lanes
    whole = last & -lanes
    for j in code.range(0, first, lanes):
        for i in code.range(first, whole, lanes):
            for r, vector in enumerate(transposed([matrix.load((j + r) * size + i) for r in range(lanes)])):
                matrix.store((i + r) * size + j, vector)
    for i in code.range(first, last):
        for j in code.range(np.where(i < whole, first, 0), i):
            matrix[i * size + j] = matrix[j * size + i]
