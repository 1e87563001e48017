"""The shared-memory, register-tiled product behind every Gram tile and network layer on the GPU."""

import operator
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from fastlt.backends.cuda.language import WARP, Code, Pointer
from fastlt.backends.cuda.staging import BAND, SLAB, Operand, Ring, first_line
from fastlt.backends.tracing import F32, F64, I32

Term = Callable[[Any, Any], Any]
_CORNERS = ((0, 0), (0, 1), (1, 0), (1, 1))


class Shape(NamedTuple):
    """A block computes `rows` x `columns` sums, and each of its warps `warp_rows` x `warp_columns` of them.

    With `groups` > 1, that many warps share the terms of the same sums: a small product is bound by the length of its
    chain of steps, and not by arithmetic. `resident` blocks fit a multiprocessor.
    """

    rows: int
    columns: int
    warp_rows: int
    warp_columns: int
    resident: int
    groups: int = 1
    stages: int = 3

    @property
    def options(self) -> dict[str, Any]:
        """For a kernel that has a `shape`."""
        warps = self.rows // self.warp_rows * (self.columns // self.warp_columns) * self.groups
        return {"shape": self, "threads": warps * WARP, "resident": self.resident}

    def grid(self, rows: int, columns: int) -> tuple[int, int]:
        return -(-rows // self.rows), -(-columns // self.columns)


def _split(line: list[Any]) -> list[tuple[Any, ...]]:
    """Each float32 as the sum of two numbers with the 11 significant bits that a tensor core reads."""
    if line[0].element == F64:
        return [(x,) for x in line]
    highs = [((x.view(I32) + 0x1000) & -0x2000).view(F32) for x in line]
    return [(high, x - high) for x, high in zip(line, highs, strict=True)]


def _add_products(code: Code, xs: list[Any], zs: list[Any], corners: list[list[Any]]) -> None:
    """Add to the variables corners[j] the warp's products of two split lines `xs` with zs[j], on the tensor cores.

    float64 is native there. float32 takes three products of halves, which is as accurate as one of whole numbers. But
    a tensor core truncates its float32 sums, so it adds only these few terms, the smallest first.
    """
    single = code.real == F32
    totals = [[code.full(0) if single else total.value for total in four] for four in corners]
    for p, q in [(1, 0), (0, 1), (0, 0)] if single else [(0, 0)]:
        for k in range(0, code.lanes, 2):
            left = [x[k + s][p] for s in range(2) for x in xs]
            totals = [code.multiply_fragments(left, [z[k][q], z[k + 1][q]], t) for z, t in zip(zs, totals, strict=True)]
    for four, values in zip(corners, totals, strict=True):
        for total, value in zip(four, values, strict=True):
            total.value = total.value + value if single else value


class Tile:
    """sum over k < depth of term(left[i][k], right[j][k]), where term(0, 0) is 0; without a `term`, of the products.

    This thread gets the sums for its `rows` and `columns` of a tile. The columns come in aligned runs of `run`.
    """

    def __init__(
        self, code: Code, shape: Shape, left: Operand, right: Operand, depth: Any, term: Term | None = None
    ) -> None:
        self.code, self.shape, self.depth, self._term = code, shape, depth, term or operator.mul
        self._tensor = term is None and code.has_fast_tensor_cores
        self._left = Ring(code, left, shape.rows, shape.groups, shape.stages)
        self._right = Ring(code, right, shape.columns, shape.groups, shape.stages)
        lanes, lane, band = code.lanes, code.lane, BAND * code.lanes
        high, wide = shape.rows // shape.warp_rows, shape.columns // shape.warp_columns
        self._group, down, across = code.warp // (high * wide), code.warp // wide % high, code.warp % wide
        self._row_bands = [down * (shape.warp_rows // band) + b for b in range(shape.warp_rows // band)]
        self._column_bands = [across * (shape.warp_columns // band) + b for b in range(shape.warp_columns // band)]
        self._y, self._x, self._across, self._wide = lane >> 2, lane & 3, across, wide
        self.rows = [self.position(r, 0)[0] for r in range(shape.warp_rows // BAND)]
        self.columns, self.run = [self.position(0, c)[1] for c in range(shape.warp_columns // 4)], lanes
        self._patch = self.rows, self.columns
        if shape.groups > 1:
            self._partial = code.shared(shape.groups * shape.rows * (shape.columns + lanes))
            self.run = min(lanes, shape.rows * shape.columns // code.threads)
            sharers = shape.columns // self.run
            self.rows = [code.thread // sharers + r for r in range(0, shape.rows, code.threads // sharers)]
            self.columns = [code.thread % sharers * self.run + j for j in range(self.run)]

    def position(self, r: Any, c: Any) -> tuple[Any, Any]:
        """(rows[r], columns[c]) of a shape with one group, also for traced r and c."""
        lanes = self.code.lanes
        row = self._row_bands[0] * BAND * lanes + first_line(self._y, lanes)
        column = self._column_bands[0] * BAND * lanes + self._x * lanes
        return row + (r // lanes * BAND * lanes + r % lanes), column + (c // lanes * 4 * lanes + c % lanes)

    def each_in_order(self, values: list[list[Any]]) -> Iterator[tuple[Any, Any, Any]]:
        """A loop over (row, column, value) in which a warp's threads have neighbouring columns; for ragged stores."""
        code, width, pitch = self.code, self.shape.warp_columns, self.shape.warp_columns + self.code.lanes
        passed = code.shared(code.threads // WARP * BAND * pitch) + code.warp * BAND * pitch
        left = self._across * width
        for row, row_values in zip(self.rows, values, strict=True):
            code.warp_barrier()
            for column, run in self.runs():
                passed.store(self._y * pitch + column - left, row_values[run])
            code.warp_barrier()
            for place in code.range(code.lane, BAND * width, WARP):
                y, column = place // width, place % width
                yield code.shuffle(row, 4 * y), left + column, passed[y * pitch + column]

    @property
    def dealt_columns(self) -> list[Any]:
        """The warp's columns, dealt out to its threads. Something that each column needs takes few registers so."""
        return [
            self._across * self.shape.warp_columns + c + self.code.lane for c in range(0, self.shape.warp_columns, WARP)
        ]

    def collect(self, dealt: list[Any]) -> list[Any]:
        """From a value for each of `dealt_columns`, one for each of `columns`."""
        each = WARP // 4
        return [self.code.shuffle(dealt[c // each], column % WARP) for c, column in enumerate(self.columns)]

    def runs(self) -> Iterator[tuple[Any, slice]]:
        """The first column of each run, and where the run is in `columns`."""
        for first in range(0, len(self.columns), self.run):
            yield self.columns[first], slice(first, first + self.run)

    def sweep(
        self, first_row: Any, first_column: Any, last_column: Any, before: Callable[[Any], None] = lambda column: None
    ) -> Iterator[tuple[Any, list[list[Any]]]]:
        """A loop over a row of tiles, giving (first column, sums). Copies run ahead into the next tile."""
        code, shape = self.code, self.shape
        step, left_sources = shape.groups * SLAB * code.lanes, self._left.sources(first_row)
        ahead_column, ahead_term = code.variable(first_column, I32), code.variable(0, I32)

        def copy_next(stage: Any) -> None:
            column, start = ahead_column.value, ahead_term.value
            with code.when(column < last_column):
                self._left.fill(stage, left_sources, start, self.depth)
                self._right.fill(stage, self._right.sources(column), start, self.depth)
            code.commit_copies()
            wraps = start + step >= self.depth
            ahead_column.value = np.where(wraps, column + shape.columns, column)
            ahead_term.value = np.where(wraps, 0, start + step)

        for first in range(shape.stages - 1):
            copy_next(first)
        stage = code.variable(0, I32)
        for column in code.range(first_column, last_column, shape.columns):
            before(column)
            sums = [[code.variable(0, code.real) for _ in self._patch[1]] for _ in self._patch[0]]
            for start in code.range(0, self.depth, step):
                now = stage.value
                code.await_copies(shape.stages - 2)
                code.barrier()
                copy_next(np.where(now == 0, shape.stages - 1, now - 1))
                if self._tensor:
                    self._add_on_tensor_cores(sums, now)
                else:
                    self._add_terms(sums, now, self.depth - start - self._group * SLAB * code.lanes)
                stage.value = np.where(now == shape.stages - 1, 0, now + 1)
            values = [[total.value for total in row] for row in sums]
            yield column, values if shape.groups == 1 else self._add_groups(values)

    def finish_runs(
        self, top: Any, first_column: Any, last_column: Any, fetch: Callable[[Any, Any], Any]
    ) -> Iterator[tuple[Any, Any, list[Any], Any]]:
        """A sweep that gives (row, first column, sums, fetch(row, first column)) for each run that starts inside.

        A small tile has the registers to fetch before it multiplies, which hides the wait for memory.
        """
        rows, columns, early = self._left.operand.count, self._right.operand.count, []

        def places(left: Any) -> list[tuple[Any, Any]]:
            return [(top + r, left + c) for r in self.rows for c, _ in self.runs()]

        def fetch_early(left: Any) -> None:
            for row, column in places(left) if self.shape.groups > 1 else ():
                early.append(fetch(np.minimum(row, rows - 1), np.minimum(column, (columns - 1) & -self.run)))

        for left, sums in self.sweep(top, first_column, last_column, fetch_early):
            runs = [row[run] for row in sums for _, run in self.runs()]
            for number, ((row, column), values) in enumerate(zip(places(left), runs, strict=True)):
                with self.code.when((row < rows) & (column < columns)):
                    yield row, column, values, early[number] if early else fetch(row, column)

    def _add_terms(self, sums: list[list[Any]], stage: Any, remaining: Any) -> None:
        lanes = self.code.lanes
        for quad in self.code.range(0, np.minimum(SLAB, (remaining + lanes - 1) // lanes)):
            xs = [x for band in self._row_bands for x in self._left.read(stage, self._group, band, self._y, quad)]
            fragments = [(band, 2 * self._x + h) for band in self._column_bands for h in range(2)]
            zs = [z for band, at in fragments for z in self._right.read(stage, self._group, band, at, quad)]
            for j, z in enumerate(zs):
                for row, x in zip(sums, xs, strict=True):
                    row[j].value = reduce(operator.add, map(self._term, x, z), row[j].value)

    def _add_on_tensor_cores(self, sums: list[list[Any]], stage: Any) -> None:
        lanes = self.code.lanes

        def lines(ring: Ring, band: Any) -> list[list[Any]]:
            return [_split(line) for line in ring.read(stage, self._group, band, self._y, self._x)]

        xs = [x for band in self._row_bands for x in lines(self._left, band)]
        for b, band in enumerate(self._column_bands):
            zs = lines(self._right, band)
            for i in range(0, len(xs), 2):
                corners = [[sums[i + r][(2 * b + h) * lanes + j] for r, h in _CORNERS] for j in range(lanes)]
                _add_products(self.code, xs[i : i + 2], zs, corners)

    def _add_groups(self, values: list[list[Any]]) -> list[list[Any]]:
        code, lanes, (rows, columns) = self.code, self.code.lanes, self._patch
        pitch = self.shape.columns + lanes
        size = self.shape.rows * pitch
        for row, sums in zip(rows, values, strict=True):
            for j in range(0, len(columns), lanes):
                self._partial.store(self._group * size + row * pitch + columns[j], sums[j : j + lanes])
        code.barrier()
        totals = []
        for row in self.rows:
            first = self._partial + (row * pitch + self.columns[0])
            parts = [first.load(group * size, self.run) for group in range(self.shape.groups)]
            totals.append([reduce(operator.add, column) for column in zip(*parts, strict=True)])
        return totals


class Weighing:
    """Running sums of tile @ weights over a sweep, for `width` columns of weights: one, or a multiple of 8.

    A tile's values lie in the registers just as the tensor cores want a left operand, so they never leave them.
    """

    def __init__(self, tile: Tile, width: int) -> None:
        self.tile, self.width, code = tile, width, tile.code
        self._columns = [0] if width == 1 else [n + 2 * tile._x + h for n in range(0, width, 8) for h in range(2)]
        self._sums = [[code.variable(0, code.real) for _ in self._columns] for _ in tile.rows]

    def add(self, values: list[list[Any]], weights: Pointer, stride: Any) -> None:
        """Column c of the weights starts at c * stride, and covers the whole tile."""
        tile = self.tile
        if self.width == 1:
            factors = [factor for first, _ in tile.runs() for factor in weights.load(first, tile.run)]
            for [total], row in zip(self._sums, values, strict=True):
                total.value = total.value + reduce(operator.add, map(operator.mul, row, factors))
            return
        for first, run in tile.runs():
            zs = [_split(weights.row(n + tile._y, stride).load(first, tile.run)) for n in range(0, self.width, 8)]
            for i in range(0, len(values), 2):
                corners = [[self._sums[i + r][2 * n + h] for r, h in _CORNERS] for n in range(len(zs))]
                _add_products(tile.code, [_split(row[run]) for row in values[i : i + 2]], zs, corners)

    def results(self) -> Iterator[tuple[Any, Any, Any]]:
        """A loop that hands some thread each (row, column, sum in float64)."""
        tile, code, rows = self.tile, self.tile.code, self.tile.shape.rows
        parts, part = (4 * tile._wide, 4 * tile._across + tile._x) if self.width == 1 else (tile._wide, tile._across)
        shares = code.shared(parts * self.width * rows)
        for row, sums in zip(tile.rows, self._sums, strict=True):
            for column, total in zip(self._columns, sums, strict=True):
                shares[(part * self.width + column) * rows + row] = total.value
        code.barrier()
        for place in code.range(code.thread, self.width * rows, code.threads):
            terms = [shares[place + p * self.width * rows].cast(F64) for p in range(parts)]
            yield place % rows, place // rows, reduce(operator.add, terms)
