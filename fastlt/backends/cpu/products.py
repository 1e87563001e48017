"""Gram matrices and K @ V on the CPU, a bounded block of rows and of packed columns at a time."""

from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import numpy as np

from fastlt.backends.cpu import tile_epilogues
from fastlt.backends.cpu.compiling import compiled
from fastlt.backends.cpu.grid import Grid
from fastlt.backends.cpu.microkernel import TILE_VECTORS
from fastlt.backends.cpu.routines import aligned_empty, call
from fastlt.backends.cpu.rows import Encoded, Layout
from fastlt.backends.cpu.sweeps import Panels, Sink, pack, sweep
from fastlt.backends.cpu.tasks import tasks
from fastlt.backends.cpu.team import Team
from fastlt.backends.cpu.tiles import Tiles, plan_tiles
from fastlt.backends.cpu.vectors import lanes_of
from fastlt.backends.interface import Groups, KernelOverflowError, Matrix
from fastlt.formulas.kernels import DOT, Kernel

_ROW_BLOCK_ENTRIES = 1 << 23  # of rows that must be converted before a sweep
_KEPT_PANEL_BYTES = 128 << 20
_MIRROR_ROWS = 128
_MIRROR_ABOVE = 200  # operations for a kernel value, from which copying it costs less than computing it
_NO_GROUPS = np.empty((0, 0), np.int64)


def _row_blocks(layout: Layout | Grid, X: Matrix, team: Team) -> Iterator[tuple[int, Encoded]]:
    count = X.shape[0]
    height = -(-count // (1 + layout.copied_entries(X) // _ROW_BLOCK_ENTRIES))
    for first in range(0, count, height):
        yield first, layout.encode(X if height == count else X[first : first + height], team)


def _packed(tiles: Tiles, columns: Encoded, index: np.ndarray, team: Team) -> Iterator[tuple[int, Panels]]:
    for first in range(0, len(index), tiles.packed):
        part = index[first : first + tiles.packed]
        yield first, team.run(pack, tiles, columns.rows, part, work=40 * tiles.pair_work * len(part))


def _sweep(
    team: Team, tiles: Tiles, rows: Encoded, index: np.ndarray, columns: Encoded, panels: Panels, sink: Sink
) -> bool:
    work = len(index) * panels.width * (tiles.pair_work + 2 * sink.groups.shape[1])
    return team.run(sweep, tiles, rows.rows, index, columns.rows, panels, sink, work=work)


@tasks
def _mirror_rows(task: int, where: int, matrix: int, size: int) -> None:
    call(where, matrix, size, task * _MIRROR_ROWS, min(size, (task + 1) * _MIRROR_ROWS))


@compiled
def _mirror(board: np.ndarray, where: int, matrix: int, size: int) -> None:
    _mirror_rows(board, -(-size // _MIRROR_ROWS), where, matrix, size)


def _fill(out: np.ndarray, tiles: Tiles, rows: Encoded, columns: Encoded, index: np.ndarray, team: Team) -> None:
    """out = K(rows, columns[index]), or K(columns[index], columns[index]) if the rows are the columns."""
    m, symmetric = len(index), rows is columns
    mirrored = symmetric and tiles.pair_work > _MIRROR_ABOVE * out.itemsize / 4 and m > 2 * tiles.chunk
    row_index = index if symmetric else np.arange(rows.count)
    for j, panels in _packed(tiles, columns, index, team):
        sink = Sink(out[:, j:].ctypes.data, m, j if mirrored else -1, 0, 0, 0, _NO_GROUPS)
        if _sweep(team, tiles, rows, row_index[: j + panels.width if mirrored else None], columns, panels, sink):
            raise KernelOverflowError
    if mirrored:
        team.run(_mirror, tile_epilogues.mirror(out.dtype), out.ctypes.data, m, work=100.0 * out.size)


def gram_of_rows(tiles: Tiles, data: Encoded, index: np.ndarray, precision: Any, team: Team) -> np.ndarray:
    out = np.empty((len(index), len(index)), precision)
    _fill(out, tiles, data, data, index, team)
    return out


def gram(kernel: Kernel, X: Matrix, Z: Matrix | None, precision: Any, team: Team) -> np.ndarray:
    symmetric, Z = Z is None, X if Z is None else Z
    n, m = X.shape[0], Z.shape[0]
    out = np.empty((n, m), precision)
    layout, columns = Layout.fitted_to(kernel, Z, precision, team, min(n, m))
    for i, rows in [(0, columns)] if symmetric else _row_blocks(layout, X, team):
        _fill(out[i:], plan_tiles(layout, precision, rows.dtype, columns), rows, columns, np.arange(m), team)
    if symmetric and kernel.measure != DOT:
        np.fill_diagonal(out, 1)
    return out


class CpuExpansion:
    """X -> K(X, Z) @ V. From its second call on it keeps Z's panels, so that a single row is cheap to predict."""

    def __init__(
        self,
        kernel: Kernel,
        Z: Matrix,
        V: np.ndarray,
        precision: Any,
        groups: Groups | None,
        n_jobs: int | None,
        *,
        try_grid: bool = True,
    ) -> None:
        self._precision, self._n_jobs = precision, n_jobs
        self._layout: Layout | Grid
        with Team(n_jobs) as team:
            gridded = Grid.fitted_to(kernel, Z, precision, team) if try_grid else None
            self._layout, self._columns = gridded or Layout.fitted_to(kernel, Z, precision, team, Z.shape[0])
        self._off_grid = cache(partial(CpuExpansion, kernel, Z, V, precision, groups, n_jobs, try_grid=False))
        self._tiles_for = cache(partial(plan_tiles, self._layout, precision, columns=self._columns))
        self._panels: list[tuple[int, Panels]] = []
        self._called = False

        bounds, targets = groups or Groups(np.array([0, len(V)]), np.arange(V.shape[1])[None])
        self._outputs = int(targets.max()) + 1
        self._many = targets.size > 1
        lanes, sizes = lanes_of(precision), np.diff(bounds)
        padded_sizes = -(-sizes // lanes) * lanes
        ends = padded_sizes.cumsum()
        places = np.arange(len(V)) + np.repeat(ends - padded_sizes - bounds[:-1], sizes)
        self._index = np.zeros(ends[-1], np.int64)  # padding repeats column 0, with no weight
        self._index[places] = np.arange(len(V))
        weight_rows = -(-V.shape[1] // TILE_VECTORS) * TILE_VECTORS if self._many else 1
        pitch = ends[-1] | lanes  # an odd number of vectors spreads the rows over the cache's sets
        self._weights = aligned_empty(weight_rows * pitch, precision).reshape(weight_rows, pitch)
        self._weights.fill(0)
        self._weights[: V.shape[1], places] = V.T
        self._groups = np.full((len(sizes), 2 + weight_rows), self._outputs, np.int64)
        self._groups[:, 0], self._groups[:, 1], self._groups[:, 2 : 2 + V.shape[1]] = ends - padded_sizes, ends, targets

    def __call__(self, X: Matrix) -> np.ndarray:
        out = np.zeros((X.shape[0], self._outputs))
        weigh_many = tile_epilogues.weigh_many(self._precision) if self._many else 0
        with Team(self._n_jobs) as team:
            for i, rows in _row_blocks(self._layout, X, team):
                tiles = self._tiles_for(rows.dtype)
                small = len(self._index) * tiles.depth * tiles.itemsize <= _KEPT_PANEL_BYTES
                if self._called and small and not self._panels:
                    self._panels = list(_packed(tiles, self._columns, self._index, team))
                self._called = True
                for j, panels in self._panels or _packed(tiles, self._columns, self._index, team):
                    groups = self._groups.copy()
                    groups[:, :2] -= j
                    weights = self._weights.ctypes.data + j * tiles.itemsize
                    sink = Sink(
                        out[i:].ctypes.data, self._outputs, -1, weights, self._weights.shape[1], weigh_many, groups
                    )
                    _sweep(team, tiles, rows, np.arange(rows.count), self._columns, panels, sink)
                if isinstance(self._layout, Grid) and len(missed := i + np.flatnonzero(np.isnan(rows.norms))):
                    out[missed] = self._off_grid()(X[missed])
        if not np.isfinite(out).all():
            raise KernelOverflowError
        return out
