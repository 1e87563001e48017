"""The register-tiled loop at the heart of every matrix product here: Gram tiles and network layers alike."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from fastlt.backends.cpu.routines import Code, Variable
from fastlt.backends.cpu.vectors import AVX512

# The accumulators, one row of the right operand and one broadcast must fit 32 registers on AVX-512, and 16 elsewhere.
TILE_ROWS = 6
TILE_VECTORS = 4 if AVX512 else 2


def accumulate(
    code: Code,
    steps: Iterable[Any],
    left: Callable[[Any], Sequence[Any]],
    right: Callable[[Any], Sequence[Any]],
    start: Sequence[Sequence[Any]],
    term: Callable[[Any, Any], Any] = operator.mul,
    add_term: Callable[[Any, Any, Any], Any] | None = None,
) -> list[list[Any]]:
    """tile[r][v] = start[r][v] + sum over k in steps of term(left(k)[r], right(k)[v]), kept in registers throughout.

    `steps` is a traced loop such as `code.range(0, depth)`. `left(k)` loads a scalar (or a vector) for each row of the
    tile, and `right(k)` a vector for each of its columns. The caller applies its epilogue to the tile and stores it.
    `add_term(total, x, z)` replaces total + term(x, z) where one instruction does both, in the type of `start`.
    """
    sums = [[Variable(first if add_term else code.full(first)) for first in row] for row in start]
    for k in steps:
        columns = right(k)
        for row_sums, x in zip(sums, left(k), strict=True):
            for total, z in zip(row_sums, columns, strict=True):
                total.value = add_term(total.value, x, z) if add_term else total.value + term(x, z)
    return [[total.value for total in row_sums] for row_sums in sums]
