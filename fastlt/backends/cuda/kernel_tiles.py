"""The kernels that compute kernel values tile by tile, and store them or weigh them."""

from collections.abc import Iterator
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from fastlt.backends.conditioning import cancellation_zone, safe_reach
from fastlt.backends.cuda.compiling import kernel
from fastlt.backends.cuda.language import (
    WARP,
    Address,
    Code,
    Double,
    Doubles,
    Int,
    Ints,
    Long,
    Pointer,
    Real,
    Reals,
    element_of,
    pointer_to,
)
from fastlt.backends.cuda.matrices import rows_by_warp
from fastlt.backends.cuda.staging import Operand
from fastlt.backends.cuda.tile import Shape, Tile, Weighing
from fastlt.backends.tracing import F32, F64, I32, I64
from fastlt.formulas.kernels import DOT, SQUARED, Kernel, measure_term, profile


class Rows(NamedTuple):
    """A matrix as the tiles read it."""

    values: Reals  # centred, and padded to the stride
    norms: Reals  # scale * |values|^2, if distances are expanded
    raw: Address  # as given, for the distances that cancel


class Numbers(NamedTuple):
    features: Int
    stride: Int
    scale: Real
    shift: Real


class Method(NamedTuple):
    """What compiled code is specialised on."""

    form: tuple[str, float]
    raw_types: tuple[str, str] | None  # of the rows and the columns, if distances are expanded


class Job(NamedTuple):
    """A row of a table of int32: out[first_out + r] gets the sum over c of K[r, c] * weights[first_weight + c]."""

    first_row: Any
    rows: Any
    first_column: Any
    columns: Any
    first_weight: Any  # a multiple of 4; zeros follow the last weight, up to a whole tile
    first_out: Any


@kernel
def pack(
    code: Code, x: Address, count: Int, features: Int, centre: Doubles, scale: Double, out: Rows, stride: Int,
    *, source: str, centred: bool,
) -> None:  # fmt: skip
    for i in rows_by_warp(code, count):
        row, norm = pointer_to(code, x, element_of(source)).row(i, features), code.variable(0, F64)
        for k in code.range(code.lane, stride, WARP):
            value = row.load(k, 1, when=k < features)[0]
            value = code.full(value - centre.load(k, 1, when=k < features)[0] if centred else value)
            out.values.row(i, stride)[k] = value
            norm.value = norm.value + value.cast(F64) * value
        total = code.warp_fold(norm.value, np.add)
        with code.when(code.lane == 0):
            out.norms[i] = total * scale


class KernelTile:
    """K[rows, columns], where each is (Rows, their number, an index or None)."""

    def __init__(
        self, code: Code, shape: Shape, method: Method, numbers: Numbers, *sides: tuple[Rows, Any, Any]
    ) -> None:
        self.code, self.method, self.numbers = code, method, numbers
        self.x, self.z = (rows for rows, _, _ in sides)
        self.left, self.right = (Operand(rows.values, numbers.stride, count, picks=at) for rows, count, at in sides)
        measure = Kernel(method.form[0]).measure
        term = None if measure == DOT or method.raw_types else partial(measure_term, measure)
        self.tile = Tile(code, shape, self.left, self.right, numbers.features, term)

    def sweep(self, first_row: Any, first_column: Any, last_column: Any) -> Iterator[tuple[Any, list[list[Any]]]]:
        numbers, tile = self.numbers, self.tile
        fetched: list[Any] = []
        xs = [self.x.norms[self.left.locate(first_row + r)] for r in tile.rows if self.method.raw_types]

        def fetch_norms(column: Any) -> None:
            fetched.extend(self.z.norms[self.right.locate(column + c)] for c in tile.dealt_columns if xs)

        for column, sums in tile.sweep(first_row, first_column, last_column, fetch_norms):
            if xs:
                zs = tile.collect(fetched)
                factor = -2 * numbers.scale
                scaled = [
                    [t * factor + (x + z) for t, z in zip(row, zs, strict=True)]
                    for row, x in zip(sums, xs, strict=True)
                ]
                scaled = self._repaired(scaled, [abs(x) for x in xs], first_row, column)
            else:
                scaled = [[total * numbers.scale + numbers.shift for total in row] for row in sums]
            yield column, [[profile(*self.method.form, s) for s in row] for row in scaled]

    def _repaired(
        self, scaled: list[list[Any]], reaches: list[Any], first_row: Any, first_column: Any
    ) -> list[list[Any]]:
        """The same, but with every distance that may have cancelled taken from its differences."""
        code, tile, name = self.code, self.tile, self.method.form[0]
        precision = np.float32 if code.real == F32 else np.float64
        sign, wide = float(np.sign(Kernel(name).scale)), len(tile.columns)
        far = [reach > safe_reach(name, precision) / 2 for reach in reaches]  # tensor cores round a little worse
        values = [code.variable(s) for row in scaled for s in row]
        assert len(values) <= 64
        with code.when(code.in_any_lane(reduce(np.bitwise_or, far))):
            doubtful = code.variable(0, I64)
            for r, (row, reach) in enumerate(zip(scaled, reaches, strict=True)):
                zone = cancellation_zone(name, precision, reach)
                bits = sum(np.where(s * sign >= zone, 0, 1 << c) for c, s in enumerate(row))
                doubtful.value = doubtful.value | (code.integer(np.where(far[r], bits, 0)).cast(I64) << r * wide)
            for _ in code.repeat_while(lambda: code.in_any_lane(doubtful.value != 0)):
                which = doubtful.value.lowest_bit()  # -1 in a lane that has finished
                doubtful.value = doubtful.value & (doubtful.value - 1)
                row, column = tile.position(np.maximum(which, 0) // wide, which & (wide - 1))
                exact = self._distance(self.left.locate(first_row + row), self.right.locate(first_column + column))
                for place, value in enumerate(values):
                    value.value = np.where(which == place, exact, value.value)
        return [[value.value for value in values[first : first + wide]] for first in range(0, len(values), wide)]

    def _distance(self, i: Any, j: Any) -> Any:
        code, features = self.code, self.numbers.features
        x, z = (
            pointer_to(code, rows.raw, element_of(dtype)).row(line, features)
            for rows, dtype, line in zip((self.x, self.z), self.method.raw_types or (), (i, j), strict=True)
        )
        total = code.variable(0, code.real)
        for first in code.range(0, features, 4):
            code.do_not_unroll()  # the tile's values leave few registers
            for k in (first + offset for offset in range(4)):
                term = measure_term(SQUARED, *(row[np.minimum(k, features - 1)] for row in (x, z)))
                total.value = total.value + np.where(k < features, term, 0)
        return total.value * self.numbers.scale


def _note_overflow(code: Code, values: list[list[Any]], overflowed: Pointer) -> None:
    with code.when(sum((value * 0 for row in values for value in row), code.full(0)) != 0):
        overflowed[0] = 1


@kernel
def store_gram(
    code: Code, x: Rows, n: Int, z: Rows, m: Int, numbers: Numbers, span: Int, out: Reals, pitch: Int, aligned: Int,
    overflowed: Ints, *, shape: Shape, method: Method, symmetric: bool,
) -> None:  # fmt: skip
    """out = K(x, z). Block (i, j) takes row tile i and columns from j * span. A symmetric K is computed once a pair."""
    products = KernelTile(code, shape, method, numbers, (x, n, None), (z, m, None))
    tile, top, start = products.tile, code.block[0] * shape.rows, code.block[1] * span
    unit_diagonal = symmetric and Kernel(method.form[0]).measure != DOT
    for left, values in products.sweep(
        top, np.maximum(start, top) if symmetric else start, np.minimum(start + span, m)
    ):
        _note_overflow(code, values, overflowed)
        whole = (aligned != 0) & (top + shape.rows <= n) & (left + shape.columns <= m)
        if symmetric:
            whole = whole & (left >= top + shape.rows)
        with code.when(whole):
            for r, row in zip(tile.rows, values, strict=True):
                for c, run in tile.runs():
                    (out.row(top + r, pitch) + left).store(c, row[run])
            for c, column in zip(tile.columns, zip(*values, strict=True), strict=True) if symmetric else ():
                for r in range(0, len(tile.rows), tile.run):
                    (out.row(left + c, pitch) + top).store(tile.rows[r], column[r : r + tile.run])
        with code.when(~whole):
            for i, j, value in tile.each_in_order(values):
                row, column = top + i, left + j
                value = np.where(row == column, 1, value) if unit_diagonal else value
                with code.when((column < m) & (row <= column if symmetric else row < n)):
                    out.row(row, pitch)[column] = value
                    if symmetric:
                        out.row(column, pitch)[row] = value


@kernel
def store_blocks(
    code: Code, x: Rows, numbers: Numbers, index: Ints, sizes: Ints, capacity: Int, blocks: Reals, overflowed: Ints,
    *, shape: Shape, method: Method,
) -> None:  # fmt: skip
    """blocks[p] = K[index[p, :size], index[p, :size]], and more up to whole tiles. Block (p, i, j) takes one tile."""
    problem, top, start = code.block[0], code.block[1] * shape.rows, code.block[2] * shape.columns
    size = code.uniform(sizes[problem])
    with code.when((top < size) & (start < size)):
        side = x, size, index.row(problem, capacity)
        products = KernelTile(code, shape, method, numbers, side, side)
        for left, values in products.sweep(top, start, start + 1):
            _note_overflow(code, values, overflowed)
            for r, row in zip(products.tile.rows, values, strict=True):
                for c, run in products.tile.runs():
                    (blocks.row(problem * capacity + top + r, capacity) + left).store(c, row[run])


def read_job(code: Code, jobs: Pointer) -> Job:
    return Job(*(code.uniform(jobs[code.block[1] * len(Job._fields) + field]) for field in range(len(Job._fields))))


@kernel
def weigh(
    code: Code, x: Rows, row_index: Ints, z: Rows, column_index: Ints, numbers: Numbers, jobs: Ints, weights: Reals,
    weight_stride: Int, outputs: Int, out: Doubles, out_stride: Long, *, shape: Shape, method: Method, width: int,
    indexed: bool,
) -> None:  # fmt: skip
    """Block (i, j, k) takes row tile i of job j, and `width` of the `outputs` from k * width on.

    With indices, a job numbers their entries and its sums are added to `out`. Otherwise they are stored.
    """
    job, top, first_output = read_job(code, jobs), code.block[0] * shape.rows, code.block[2] * width
    with code.when((top < job.rows) & (job.columns > 0)):
        rows = x, job.first_row + job.rows, row_index if indexed else None
        columns = z, job.first_column + job.columns, column_index if indexed else None
        products = KernelTile(code, shape, method, numbers, rows, columns)
        weighing = Weighing(products.tile, width)
        own = weights.row(first_output, weight_stride) + (job.first_weight - job.first_column)
        for left, values in products.sweep(job.first_row + top, job.first_column, columns[1]):
            weighing.add(values, own + left, weight_stride)
        for row, column, total in weighing.results():
            with code.when((top + row < job.rows) & (first_output + column < outputs)):
                place = (first_output + column) * out_stride + (job.first_out + top + row)
                out[place] = out[place] + total if indexed else total


@kernel
def add_parts(
    code: Code, parts: Doubles, count: Int, starts: Ints, terms: Ints, outputs: Int, out: Reals, overflowed: Ints
) -> None:
    """out[i, o] = the sum of parts[t, i] over t in terms[starts[o] : starts[o + 1]]."""
    for place in code.spread_over_grid(count.cast(I64) * outputs):
        i, output, total = (place % count).cast(I32), (place // count).cast(I32), code.variable(0, F64)
        for term in code.range(starts[output], starts[output + 1]):
            total.value = total.value + parts.row(terms[term], count)[i]
        out.row(i, outputs)[output] = code.full(total.value)
        _note_overflow(code, [[code.full(total.value)]], overflowed)
