"""The products of a panel with very few columns, such as the one output of a regressor.

A tile would leave most lanes of every vector idle. These take the columns one by one, and run vectors along the other
operand's rows.
"""

from typing import Any

import numpy as np
from numba.core import cgutils

from fastlt.backends.cpu.routines import Code, Pointer, Variable

_STRETCH = 512  # of a column, copied to the stack at a time
_CHAINS = 4  # independent sums, which hide the latency of each other's additions


def is_narrow(code: Code, columns: Any, depth: Any) -> Any:
    return (3 * columns <= code.lanes) & (depth >= 2 * code.lanes)


def _stack_space(code: Code, count: int) -> Pointer:
    return Pointer(code, cgutils.alloca_once(code.builder, code.real, size=count), code.real)


def _start_rows(out: Pointer, out_pitch: Any, rows: Any, columns: Any, start: Pointer, start_pitch: Any) -> None:
    inside = out.code.lane_numbers() < columns
    for r in out.code.range(0, rows):
        out.store(r * out_pitch, start.load(r * start_pitch, inside))


def narrow_product(
    out: Pointer,
    out_pitch: Any,
    rows: Any,
    columns: Any,
    start: Pointer,
    right: Pointer,
    right_pitch: Any,
    left: Pointer,
    left_pitch: Any,
    depth: Any,
) -> None:
    """As `products.dense_product`."""
    code, column = out.code, _stack_space(out.code, _STRETCH)
    _start_rows(out, out_pitch, rows, columns, start, 0)

    def add_dots(c: Any, first: Any, length: Any, top: Any, height: int) -> None:
        sums = [Variable(code.full(0)) for _ in range(height)]
        for k, mask in code.vectors(length):
            weights = column.load(k, mask)
            for r, total in enumerate(sums):
                total.value = total.value + (left + (top + r) * left_pitch).load(first + k, mask) * weights
        for r, total in enumerate(sums):
            out[(top + r) * out_pitch + c] = out[(top + r) * out_pitch + c] + total.value.fold()

    for c in code.range(0, columns):
        for first in code.range(0, depth, _STRETCH):
            length, whole = np.minimum(_STRETCH, depth - first), rows & -_CHAINS
            for k in code.range(0, length):
                column[k] = right[(first + k) * right_pitch + c]
            for top in code.range(0, whole, _CHAINS):
                add_dots(c, first, length, top, _CHAINS)
            for top in code.range(whole, rows):
                add_dots(c, first, length, top, 1)


def narrow_gradient(
    out: Pointer,
    out_pitch: Any,
    rows: Any,
    columns: Any,
    start: Pointer,
    start_pitch: Any,
    right: Pointer,
    right_pitch: Any,
    left: Pointer,
    left_pitch: Any,
    depth: Any,
) -> None:
    """As `products.gradient_product`."""
    code, totals, whole = out.code, _stack_space(out.code, out.code.lanes), depth & -_CHAINS
    _start_rows(out, out_pitch, rows, columns, start, start_pitch)
    for c in code.range(0, columns):
        for top, mask in code.vectors(rows):
            sums = [Variable(code.full(0)) for _ in range(_CHAINS)]
            for begin, end, chains in ((0, whole, sums), (whole, depth, sums[:1])):
                for first in code.range(begin, end, len(chains)):
                    for turn, total in enumerate(chains):
                        k = first + turn
                        total.value = total.value + left.load(k * left_pitch + top, mask) * right[k * right_pitch + c]
            totals.store(0, sum(total.value for total in sums))
            for r in code.range(top, np.minimum(top + code.lanes, rows)):
                out[r * out_pitch + c] = out[r * out_pitch + c] + totals[r - top]
