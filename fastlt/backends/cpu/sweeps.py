"""The loops around the tile routines. They handle addresses and bytes, so they compile once for every dtype."""

from typing import NamedTuple

import numpy as np

from fastlt.backends.cpu.compiling import compiled
from fastlt.backends.cpu.microkernel import TILE_ROWS
from fastlt.backends.cpu.routines import CACHE_LINE, address, call, keep_alive, scratch
from fastlt.backends.cpu.rows import Rows
from fastlt.backends.cpu.tasks import THREADS, tasks
from fastlt.backends.cpu.tile_products import POSTING_FIELDS
from fastlt.backends.cpu.tiles import Tiles

_TASK_WORK = 1e7  # long enough to forget a task's set-up


class Panels(NamedTuple):
    """Packed columns. The integers after `table_size` are addresses in `memory`."""

    memory: np.ndarray
    width: int
    padded_width: int
    table_size: int
    values: int
    terms: int
    sources: int  # the row behind each column
    buckets: int  # for each chunk, a hash table of places in the postings
    postings: int


class Sink(NamedTuple):
    """Where a sweep's kernel values go. `out` is an address, and `pitch` the elements between its rows.

    Without weights they are stored there; with `diagonal` >= 0, row i only needs columns from i - diagonal on.
    With the address of weights, the float64 `out` gains K @ weights.T. More than one row of weights needs the routine
    `weigh_many`, and `groups`: a row (first column, last column, targets...) each, in whole vectors and TILE_VECTORS.
    The target `pitch` discards a result.
    """

    out: int
    pitch: int
    diagonal: int
    weights: int
    weight_pitch: int
    weigh_many: int
    groups: np.ndarray


@tasks
def _pack_panel(number: int, tiles: Tiles, columns: Rows, values: int, terms: int, sources: int) -> None:
    first, size, height = number * tiles.panel, tiles.itemsize, tiles.panel + TILE_ROWS
    gathered = scratch(height * (tiles.stride + 1) * size, np.uint8)
    index, gathered_terms = sources + 8 * first, address(gathered, height * tiles.stride * size)
    call(
        tiles.gather_columns, columns.values, columns.starts, columns.head_ends, columns.norms, tiles.centre,
        tiles.depth, index, tiles.panel, gathered, tiles.stride, gathered_terms, tiles.scale, tiles.shift,
    )  # fmt: skip
    call(
        tiles.place, gathered, tiles.stride, columns.starts, columns.head_ends, columns.keys, index, tiles.depth,
        values + first * tiles.depth * size, gathered_terms, terms + first * size,
    )  # fmt: skip


@compiled
def pack(board: np.ndarray, tiles: Tiles, columns: Rows, index: np.ndarray) -> Panels:
    padded = -(-len(index) // tiles.padding) * tiles.padding
    entries = call(tiles.count_tails, columns.starts, columns.head_ends, index, len(index)) if tiles.index_tails else 0
    chunks, table_size = -(-padded // tiles.chunk), 1
    while table_size * chunks < entries:
        table_size *= 2
    numbers = padded * (tiles.depth + 1) * tiles.itemsize // 8
    memory = scratch(numbers + padded + chunks * table_size + 1 + entries * POSTING_FIELDS, np.int64)
    for j in range(padded):
        memory[numbers + j] = index[min(j, len(index) - 1)]
    values, sources, buckets = address(memory, 0), address(memory, numbers), address(memory, numbers + padded)
    terms, postings = sources - padded * tiles.itemsize, buckets + 8 * (chunks * table_size + 1)
    if tiles.index_tails:
        call(
            tiles.index_tails, columns.values, columns.starts, columns.head_ends, columns.keys, index, len(index),
            tiles.chunk, buckets, table_size, postings,
        )  # fmt: skip
    _pack_panel(board, padded // tiles.panel, tiles, columns, values, terms, sources)
    keep_alive(index)
    return Panels(memory, len(index), padded, table_size, values, terms, sources, buckets, postings)


@tasks
def _sweep_rows(
    task: int, span: int, tiles: Tiles, rows: Rows, index: np.ndarray, columns: Rows, panels: Panels, sink: Sink,
    not_finite: np.ndarray,
) -> None:  # fmt: skip
    size, depth, stride = tiles.itemsize, tiles.depth, tiles.stride
    pitch = tiles.chunk + CACHE_LINE // size
    outputs = sink.pitch + 1 if sink.weigh_many else 1
    memory = scratch((tiles.strip * pitch + tiles.block * (stride + 1)) * size, np.uint8)
    tile, gathered = address(memory, 0), address(memory, tiles.strip * pitch * size)
    terms = gathered + tiles.block * stride * size
    sums = np.empty((tiles.block, outputs))
    for r in range(len(sums)):
        for c in range(outputs):
            sums[r, c] = 0.0
    stop = min(len(index), (task + 1) * span)
    for first in range(task * span, stop, tiles.block):
        height = min(tiles.block, stop - first)
        call(
            tiles.gather_rows, rows.values, rows.starts, rows.head_ends, rows.norms, tiles.centre, depth,
            address(index, first), height, gathered, stride, terms, tiles.scale, tiles.shift,
        )  # fmt: skip
        first_chunk = max(0, first - sink.diagonal) // tiles.chunk if sink.diagonal >= 0 else 0
        for chunk in range(first_chunk, -(-panels.width // tiles.chunk)):
            j = chunk * tiles.chunk
            width = min(tiles.chunk, panels.width - j)
            for r in range(0, height, tiles.strip):
                count, strip_index, strip_terms = (
                    min(tiles.strip, height - r),
                    address(index, first + r),
                    terms + r * size,
                )
                call(
                    tiles.product, gathered + r * stride * size, stride, count, strip_terms, rows.starts,
                    rows.head_ends, rows.keys, strip_index, panels.values + j * depth * size, depth, width,
                    panels.terms + j * size, tiles.factor, tiles.shift, tile, pitch,
                )  # fmt: skip
                if tiles.add_tails:
                    call(
                        tiles.add_tails, rows.values, rows.starts, rows.head_ends, rows.keys, strip_index, count,
                        panels.buckets + 8 * chunk * panels.table_size, panels.table_size - 1, panels.postings,
                        tiles.factor, tile, pitch,
                    )  # fmt: skip
                if tiles.repair:
                    call(
                        tiles.repair, rows.values, rows.starts, rows.keys, strip_index, count, strip_terms,
                        columns.values, columns.starts, columns.keys, panels.sources + 8 * j, width, depth,
                        tiles.scale, tile, pitch,
                    )  # fmt: skip
                if not sink.weights:
                    out = sink.out + ((first + r) * sink.pitch + j) * size
                    if call(tiles.store, tile, pitch, count, width, out, sink.pitch):
                        not_finite[0] = True
                elif not sink.weigh_many:
                    call(tiles.weigh_one, tile, pitch, count, width, sink.weights + j * size, address(sums, r))
                else:
                    call(tiles.store, tile, pitch, count, width, tile, pitch)
                    for group in range(len(sink.groups)):
                        left, right = max(j, sink.groups[group, 0]), min(j + width, sink.groups[group, 1])
                        if left < right:
                            call(
                                sink.weigh_many, tile + (left - j) * size, pitch, count, right - left,
                                sink.weights + left * size, sink.weight_pitch, sink.groups.shape[1] - 2,
                                address(sink.groups, group, 2), address(sums, r), outputs,
                            )  # fmt: skip
        if sink.weights:
            call(tiles.add_rows, sums, outputs, height, sink.out + first * sink.pitch * 8, sink.pitch)
    keep_alive(memory, sums)


@compiled
def sweep(
    board: np.ndarray, tiles: Tiles, rows: Rows, index: np.ndarray, columns: Rows, panels: Panels, sink: Sink
) -> bool:
    """Send K(rows[index], the packed columns) to the sink. Returns whether a stored value is not finite."""
    # A row's result does not depend on its task, so the cut may follow the number of threads.
    enough = max(tiles.block, int(_TASK_WORK / (tiles.pair_work * panels.width)))
    span = min(enough, max(4 * TILE_ROWS, len(index) // (2 * board[THREADS])))
    span = -(-span // TILE_ROWS) * TILE_ROWS
    not_finite = np.empty(1, np.bool_)
    not_finite[0] = False
    _sweep_rows(board, -(-len(index) // span), span, tiles, rows, index, columns, panels, sink, not_finite)
    return not_finite[0]
