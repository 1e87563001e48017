"""Small symmetric systems inside compiled code, where LAPACK's threads would make results depend on their number.

A matrix is the upper triangle of a C-ordered square, whose side is a multiple of `BLOCK`.
"""

from typing import Any

import numpy as np

from fastlt.backends.cpu.compiling import inner
from fastlt.backends.cpu.linear.reading import LANES
from fastlt.backends.cpu.microkernel import accumulate
from fastlt.backends.cpu.routines import Code, Doubles, Int, Pointer, call, routine

BLOCK = 2 * LANES


def subtract_tile(
    code: Code, out: Pointer, side: Any, top: Any, column: Any, left: Pointer, right: Pointer, depth: Any
) -> None:
    """out -= left^T right, where both have `depth` rows, on LANES rows from `top` and BLOCK columns from `column`."""
    corner, left, right = out + top * side + column, left + top, right + column
    tile = accumulate(
        code,
        code.range(0, depth * side, side),
        lambda k: [(left + k)[r] for r in range(LANES)],
        lambda k: [(right + k).load(v * LANES) for v in range(2)],
        [[0, 0]] * LANES,
    )
    for r, sums in enumerate(tile):
        for v, total in enumerate(sums):
            corner.store(r * side + v * LANES, corner.load(r * side + v * LANES) - total)


@routine
def eliminate(code: Code, matrix: Doubles, side: Int, top: Int) -> None:
    """Turn LANES more rows of a matrix >= I into those of its factor."""
    for column in code.range(top & -BLOCK, side, BLOCK):
        subtract_tile(code, matrix, side, top, column, matrix, matrix, top)
    for i in code.range(top, top + LANES):
        row = matrix + i * side
        for earlier in code.range(top * side, i * side, side):
            scale = matrix[earlier + i]
            for k in code.range(top, side, LANES):
                row.store(k, row.load(k) - scale * matrix.load(earlier + k))
        # Only rounding can bring a pivot far below 1. A huge one in its place leaves that unknown out of the solution.
        root = np.sqrt(np.where(row[i] > 0.5, row[i], 1e100))
        for k in code.range(top, side, LANES):
            row.store(k, row.load(k) * (1 / root))
        row[i] = root


@inner
def dot(a: np.ndarray, b: np.ndarray) -> float:
    """Of vectors whose length is a multiple of 4."""
    first = second = third = fourth = 0.0
    for quad in range(len(a) // 4):
        first += a[4 * quad] * b[4 * quad]
        second += a[4 * quad + 1] * b[4 * quad + 1]
        third += a[4 * quad + 2] * b[4 * quad + 2]
        fourth += a[4 * quad + 3] * b[4 * quad + 3]
    return (first + second) + (third + fourth)


@inner
def add_scaled(out: np.ndarray, scale: float, x: np.ndarray) -> None:
    for j in range(len(x)):
        out[j] += scale * x[j]


@inner
def solve_shifted(where: int, matrix: np.ndarray, scale: float, factor: np.ndarray, x: np.ndarray) -> None:
    """x = (I + scale * matrix)^-1 x. `where` is the address of `eliminate`, and `factor` is scratch."""
    side = len(x)
    for k in range(side * side):
        factor[k] = scale * matrix[k]
    for i in range(side):
        factor[i * side + i] += 1
    for top in range(0, side, LANES):
        call(where, factor, side, top)
    for i in range(side):
        x[i] /= factor[i * side + i]
        add_scaled(x[i + 1 :], -x[i], factor[i * side + i + 1 : (i + 1) * side])
    for i in range(side - 1, -1, -1):
        for j in range(i & -4, i):
            factor[i * side + j] = 0
        root, factor[i * side + i] = factor[i * side + i], 0.0
        x[i] = (x[i] - dot(x[i & -4 :], factor[i * side + (i & -4) :])) / root
