"""Matrix products on one panel: a strip of at most TILE_VECTORS vectors of columns.

Pitches and steps count elements. Rows are padded to whole vectors, so these routines read and write past `columns`.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fastlt.backends.cpu.microkernel import TILE_ROWS, TILE_VECTORS, accumulate
from fastlt.backends.cpu.network.narrow import is_narrow, narrow_gradient, narrow_product
from fastlt.backends.cpu.routines import Code, Int, Int32s, Ints, Pointer, Reals, Variable, routine


def _widths(code: Code, columns: Any, ragged: bool) -> Iterator[list[tuple[int, Any]]]:
    """A branch for each width of panel. Yields the offset of each vector, and its mask if rows are not padded."""
    for width in range(1, TILE_VECTORS + 1):
        last = (width - 1) * code.lanes
        with code.when((columns > last) & (columns <= last + code.lanes)):
            mask = code.lane_numbers() < columns - last if ragged else None
            yield [*((offset, None) for offset in range(0, last, code.lanes)), (last, mask)]


def _load_row(row: Pointer, vectors: list[tuple[int, Any]]) -> list[Any]:
    return [row.load(offset, mask) for offset, mask in vectors]


def _store_tile(out: Pointer, pitch: Any, tile: list[list[Any]]) -> None:
    for r, values in enumerate(tile):
        for index, value in enumerate(values):
            (out + r * pitch).store(index * out.code.lanes, value)


def _tiles(code: Code, rows: Any, columns: Any, ragged: bool) -> Iterator[tuple[Any, int, list[tuple[int, Any]]]]:
    """The top row, height and vectors of each tile of a panel."""
    for vectors in _widths(code, columns, ragged):
        done = code.integer(0)
        # Two pipes of four cycles' latency need eight independent sums, so the narrowest tile is taller.
        for height in (8 if len(vectors) == 1 else TILE_ROWS, 2, 1):
            stop = rows - (rows - done) % height
            for top in code.range(done, stop, height):
                yield top, height, vectors
            done = stop


@routine
def dense_product(
    code: Code,
    out: Reals,
    out_pitch: Int,
    rows: Int,
    columns: Int,
    start: Reals,
    right: Reals,
    right_pitch: Int,
    left: Reals,
    left_pitch: Int,
    depth: Int,
    *,
    ragged: bool,
) -> None:
    """out[r] = start + sum over k < depth of left[r, k] * right[k]. If `ragged`, `start` and `right` are unpadded."""

    def tile(top: Any, height: int, vectors: list[tuple[int, Any]]) -> list[list[Any]]:
        lefts = [left + (top + r) * left_pitch for r in range(height)]

        def left_column(k: Any) -> list[Any]:
            if len(vectors) > 1 and not ragged:
                left.prefetch((top + height) * left_pitch + k * height)  # the next tile's rows
            return [row[k] for row in lefts]

        return accumulate(
            code,
            code.range(0, depth),
            left_column,
            lambda k: _load_row(right + k * right_pitch, vectors),
            [_load_row(start, vectors)] * height,
        )

    with code.when(narrow := is_narrow(code, columns, depth)):
        narrow_product(out, out_pitch, rows, columns, start, right, right_pitch, left, left_pitch, depth)
    with code.when(~narrow):
        for top, height, vectors in _tiles(code, rows, columns, ragged):
            _store_tile(out + top * out_pitch, out_pitch, tile(top, height, vectors))


@routine
def gradient_product(
    code: Code,
    out: Reals,
    out_pitch: Int,
    rows: Int,
    columns: Int,
    start: Reals,
    start_pitch: Int,
    right: Reals,
    right_pitch: Int,
    left: Reals,
    left_pitch: Int,
    depth: Int,
    state: Reals,
    slot_step: Int,
    slots: Int,
) -> None:
    """out[r] = start[r] + sum over k < depth of left[k, r] * right[k].

    While the arithmetic hides the wait, tile t fetches slot t of `state`, the block that is about to be updated.
    """
    stride = np.minimum(code.lanes, rows * out_pitch // depth + 1)

    def tile(top: Any, height: int, vectors: list[tuple[int, Any]]) -> list[list[Any]]:
        wanted = state + np.minimum(top // height, slots - 1) * slot_step

        def left_column(k: Any) -> list[Any]:
            row = left + top + k * left_pitch
            if len(vectors) > 1:  # the narrowest tile has no load to spare
                wanted.prefetch(k * stride)
            return [row[r] for r in range(height)]

        return accumulate(
            code,
            code.range(0, depth),
            left_column,
            lambda k: _load_row(right + k * right_pitch, vectors),
            [_load_row(start + (top + r) * start_pitch, vectors) for r in range(height)],
        )

    with code.when(narrow := is_narrow(code, columns, depth)):
        narrow_gradient(out, out_pitch, rows, columns, start, start_pitch, right, right_pitch, left, left_pitch, depth)
    with code.when(~narrow):
        for top, height, vectors in _tiles(code, rows, columns, False):
            _store_tile(out + top * out_pitch, out_pitch, tile(top, height, vectors))


@routine
def sparse_product(
    code: Code,
    out: Reals,
    out_pitch: Int,
    rows: Int,
    columns: Int,
    start: Reals,
    start_pitch: Int,
    right: Reals,
    right_pitch: Int,
    values: Reals,
    indices: Int32s,
    firsts: Ints,
    stops: Ints,
    *,
    ragged: bool,
) -> None:
    """out[r] = start[r] + sum over firsts[r] <= k < stops[r] of values[k] * right[indices[k]]."""

    def row(r: Any, vectors: list[tuple[int, Any]]) -> None:
        sums = accumulate(
            code,
            code.range(firsts[r], stops[r]),
            lambda k: [values[k]],
            lambda k: _load_row(right + right_pitch * indices[k], vectors),
            [_load_row(start + r * start_pitch, vectors)],
        )
        _store_tile(out + r * out_pitch, out_pitch, sums)

    for vectors in _widths(code, columns, ragged):
        for r in code.range(0, rows):
            row(r, vectors)


@routine
def transpose(code: Code, out: Reals, out_pitch: Int, source: Reals, pitch: Int, rows: Int, columns: Int) -> None:
    """out[c, r] = source[r, c] in whole squares of vectors, with zeros for r >= rows."""
    lanes = code.lanes
    for top in code.range(0, rows, lanes):
        inside = code.lane_numbers() < rows - top
        for first in code.range(0, columns, lanes):
            square = [(source + np.minimum(top + r, rows - 1) * pitch).load(first) for r in range(lanes)]
            for r in range(lanes):  # the processor does not foresee these walks down columns
                (source + (top + lanes + r) * pitch).prefetch(first)
                (out + (first + r) * out_pitch).prefetch(top + lanes)
            bit = 1
            while bit < lanes:  # exchange this bit between the numbers of the vector and of the lane
                low = [lanes + (lane ^ bit) if lane & bit else lane for lane in range(lanes)]
                high = [lanes + lane if lane & bit else lane ^ bit for lane in range(lanes)]
                square = [square[r & ~bit].shuffle(high if r & bit else low, square[r | bit]) for r in range(lanes)]
                bit *= 2
            for c, vector in enumerate(square):
                (out + (first + c) * out_pitch).store(top, np.where(inside, vector, 0))


@routine
def gather_dense(
    code: Code, out: Reals, out_pitch: Int, X: Reals, features: Int, order: Ints, rows: Int, known: Int
) -> None:
    """out[r] = X[order[r]]. `order` has `known` >= rows elements, and later rows are fetched ahead of their turn."""
    lead = np.maximum(2, 32 * code.lanes // features)
    for r in code.range(0, rows):
        row, upcoming = X + order[r] * features, X + order[np.minimum(r + lead, known - 1)] * features
        upcoming.prefetch(features - 1)
        for offset, mask in code.vectors(features):
            upcoming.prefetch(offset)
            (out + r * out_pitch).store(offset, row.load(offset, mask))


@routine
def gather_sparse(
    code: Code,
    firsts: Ints,
    stops: Ints,
    column_values: Reals,
    column_rows: Int32s,
    column_bounds: Ints,
    values: Reals,
    indices: Int32s,
    bounds: Ints,
    features: Int,
    order: Ints,
    rows: Int,
) -> None:
    """Note where the chosen CSR rows lie, and copy them in CSC form. `column_bounds` needs features + 2 elements."""
    for feature in code.range(0, features + 2):
        column_bounds[feature] = 0
    counts, cursors = column_bounds + 2, column_bounds + 1
    for r in code.range(0, rows):
        firsts[r], stops[r] = bounds[order[r]], bounds[order[r] + 1]
        for k in code.range(firsts[r], stops[r]):
            counts[indices[k]] = counts[indices[k]] + 1
    total = Variable(code.integer(0))
    for feature in code.range(0, features):
        total.value = total.value + counts[feature]
        counts[feature] = total.value
    for r in code.range(0, rows):
        for k in code.range(firsts[r], stops[r]):
            place = cursors[indices[k]]
            cursors[indices[k]] = place + 1
            column_values[place], column_rows[place] = values[k], r
