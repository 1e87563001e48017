"""Routines for kernels that need no tiles: a stored Gram matrix is looked up, and the linear kernel factorises."""

import numpy as np

from fastlt.backends.cpu.routines import Code, Doubles, Int, Ints, Reals, Variable, routine
from fastlt.backends.cpu.tile_products import typed_pointer
from fastlt.backends.tracing import F64

_ROWS_AHEAD = 8


@routine
def look_up_block(
    code: Code, values: Int, depth: Int, rows: Ints, columns: Ints, count: Int, out: Reals, *, source: str
) -> None:
    """out[j] = K[rows[0], columns[j]], from a stored Gram matrix."""
    row = typed_pointer(code, values, source) + rows[0] * depth
    for j in code.range(0, count):
        out[j] = row[columns[j]]


@routine
def look_up_products(
    code: Code, values: Int, starts: Ints, keys: Ints, depth: Int, rows: Ints, count: Int, columns: Ints,
    weights: Doubles, width: Int, out: Doubles, *, source: str,
) -> None:  # fmt: skip
    """out += K[rows, columns] @ weights, from a stored symmetric Gram matrix, read along four of its rows at a time."""
    gram = typed_pointer(code, values, source)
    for first, last, height in (0, width & -4, 4), (width & -4, width, 1):
        for j in code.range(first, last, height):
            terms = [(gram + columns[j + k] * depth, weights[j + k]) for k in range(height)]
            for r in code.range(0, count):
                out[r] = sum((weight * row[rows[r]] for row, weight in terms), out[r])


@routine
def combine_rows(
    code: Code, values: Int, starts: Ints, keys: Ints, depth: Int, rows: Ints, weights: Doubles, count: Int,
    out: Doubles, length: Int, *, source: str, sparse: bool,
) -> None:  # fmt: skip
    """out = weights @ X[rows], indexed by key if X is sparse."""
    data = typed_pointer(code, values, source)
    for k, mask in code.vectors(length):
        out.store(k, code.full(0), mask)
    for r in code.range(0, count):
        i, weight = rows[r], weights[r]
        if sparse:
            for entry in code.range(starts[i], starts[i + 1]):
                out[keys[entry]] = out[keys[entry]] + weight * data[entry]
        else:
            for k, mask in code.vectors(depth):
                out.store(k, out.load(k, mask) + weight * data.load(i * depth + k, mask).cast(F64), mask)


@routine
def project_rows(
    code: Code, values: Int, starts: Ints, keys: Ints, depth: Int, rows: Ints, count: Int, columns: Ints,
    combined: Doubles, width: Int, out: Doubles, *, source: str, sparse: bool,
) -> None:  # fmt: skip
    """out += X[rows] @ combined. It takes the arguments of `look_up_products`."""
    data = typed_pointer(code, values, source)
    for r in code.range(0, count):
        i, soon = rows[r], rows[np.minimum(r + _ROWS_AHEAD, count - 1)]
        total = Variable(code.constant(0, F64) if sparse else code.full(0))
        if sparse:
            for entry in code.range(starts[i], starts[i + 1]):
                total.value = total.value + combined[keys[entry]] * data[entry]
        else:
            for k, mask in code.vectors(depth):
                data.prefetch(soon * depth + k)
                total.value = total.value + combined.load(k, mask) * data.load(i * depth + k, mask).cast(F64)
        out[r] = out[r] + (total.value if sparse else total.value.fold())
