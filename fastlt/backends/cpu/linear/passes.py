"""Products with chosen rows of the data, shared among threads in pieces that do not depend on their number."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fastlt.backends.cpu.compiling import inner
from fastlt.backends.cpu.linear.cholesky import BLOCK, add_scaled, subtract_tile
from fastlt.backends.cpu.linear.reading import LANES, Form, Reader
from fastlt.backends.cpu.routines import Code, Doubles, Int, Ints, address, call, keep_alive, routine, scratch
from fastlt.backends.cpu.tasks import tasks

PACKED_ROWS = 64
_AHEAD = 4
_PIECE = 40_000  # entries: some ten microseconds
_MOST_SUMS = 16


class Rows(NamedTuple):
    """The data, and the routines that suit its form. One that the solver at hand does not call is 0."""

    header: int
    height: int
    side: int  # the length of a padded vector of weights
    row_work: float  # of a dot product, in entries
    outer_work: float
    multiply: int
    combine: int
    outer: int
    normal: int
    diagonal: int


def _listed(code: Code, reader: Reader, index: Any, count: Any) -> Iterator[tuple[Any, Any]]:
    """(place, row) over the list. The processor foresees consecutive rows only."""
    scattered = index[count - 1] - index[0] >= 3 * count
    for k in code.range(0, count):
        with code.when(scattered & (k + _AHEAD < count)):
            reader.prefetch(index[k + _AHEAD])
        yield k, index[k]


@routine
def multiply(code: Code, header: Ints, index: Ints, count: Int, w: Doubles, out: Doubles, *, form: Form) -> None:
    reader = Reader(code, header, form)
    for k, row in _listed(code, reader, index, count):
        out[k] = reader.dot(row, w)


@routine
def squared_norms(code: Code, header: Ints, count: Int, out: Doubles, *, form: Form) -> None:
    reader = Reader(code, header, form)
    for row in code.range(0, count):
        out[row] = reader.dot(row, None)


@routine
def combine(
    code: Code, header: Ints, index: Ints, count: Int, amounts: Doubles, w: Doubles, out: Doubles, *, form: Form,
    power: int = 1, times_score: bool = False,
) -> None:  # fmt: skip
    """out += sum_k amounts[k] x_k ** power, each term multiplied by w . x_k if `times_score`."""
    reader = Reader(code, header, form)
    for k, row in _listed(code, reader, index, count):
        reader.add(row, amounts[k] * reader.dot(row, w) if times_score else amounts[k], out, power)


@routine
def outer_by_tiles(
    code: Code, header: Ints, index: Ints, count: Int, amounts: Doubles, side: Int, out: Doubles, *, form: Form
) -> None:
    """out += sum_k amounts[k] x_k x_k^T. The matrix is followed by room for twice PACKED_ROWS rows."""
    reader = Reader(code, header, form)
    left, right = out + side * side, out + side * (side + PACKED_ROWS)
    for first in code.range(0, count, PACKED_ROWS):
        depth = np.minimum(count - first, PACKED_ROWS)
        for k in code.range(0, depth * side, LANES):
            left.store(k, 0)
            right.store(k, 0)
        for k, row in _listed(code, reader, index + first, depth):
            reader.add(row, -amounts[first + k], left + k * side)
            reader.add(row, 1, right + k * side)
        for column in code.range(0, side, BLOCK):
            for top in code.range(0, np.minimum(reader.width + 1, column + BLOCK), LANES):
                subtract_tile(code, out, side, top, column, left, right, depth)


@routine
def outer_by_entries(
    code: Code, header: Ints, index: Ints, count: Int, amounts: Doubles, side: Int, out: Doubles, *, form: Form
) -> None:
    """The same sum, for sparse rows with few entries."""
    reader = Reader(code, header, form)
    width, bias = reader.width, reader.bias
    for k, row in _listed(code, reader, index, count):
        (start, stop), amount = reader.span(row), amounts[k]
        for first in code.range(start, stop):
            i, x = reader.entry(first, start)
            reader.scatter(first, stop, amount * x, out + i * side)
        out[width * side + width] = out[width * side + width] + amount * bias * bias


@tasks
def _score_piece(piece: int, pieces: int, where: int, header: int, index: int, count: int, w: int, out: int) -> None:
    first, last = count * piece // pieces, count * (piece + 1) // pieces
    if first < last:
        call(where, header, index + 8 * first, last - first, w, out + 8 * first)


@inner
def scores(board: np.ndarray, rows: Rows, index: np.ndarray, w: np.ndarray, out: np.ndarray) -> None:
    pieces = 1 + int(len(index) * rows.row_work / _PIECE)
    _score_piece(
        board, pieces, pieces, rows.multiply, rows.header, address(index, 0), len(index), address(w, 0), address(out, 0)
    )


@tasks
def _sum_piece(
    piece: int, pieces: int, where: int, header: int, index: int, count: int, amounts: int, operand: int,
    out: np.ndarray, others: np.ndarray,
) -> None:  # fmt: skip
    first, last = count * piece // pieces, count * (piece + 1) // pieces
    if piece:
        out = others[(piece - 1) * len(out) : piece * len(out)]
        out.fill(0)
    if first < last:
        call(where, header, index + 8 * first, last - first, amounts + 8 * first, operand, out)


@inner
def add_rows(
    board: np.ndarray, where: int, header: int, row_work: float, index: np.ndarray, amounts: np.ndarray, operand: int,
    out: np.ndarray,
) -> None:  # fmt: skip
    """Run `combine` or an `outer`, whose `operand` is the address of w, or the side."""
    pieces = 1
    while pieces < _MOST_SUMS and len(index) * row_work > pieces * (2 * _PIECE + 16 * len(out)):
        pieces *= 2
    others = scratch((pieces - 1) * len(out), np.float64)
    _sum_piece(
        board, pieces, pieces, where, header, address(index, 0), len(index), address(amounts, 0), operand, out, others
    )
    for piece in range(pieces - 1):
        add_scaled(out, 1.0, others[piece * len(out) : (piece + 1) * len(out)])
    keep_alive(index, amounts)
