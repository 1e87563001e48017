"""Routines that fill a tile with s = scale * measure(x, z) + shift, for a strip of rows and a chunk of columns.

Rows are gathered, centred and converted as they are needed, so the data is never copied whole. Columns are packed into
panels of shape (depth, panel width). A strip is padded to a multiple of TILE_ROWS, and a chunk to whole panels, by
repeating its last row or column. In every case s = factor * (the accumulated sum) + row term + column term.
"""

import operator
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any

import numpy as np

from fastlt.backends.conditioning import cancellation_zone, safe_reach
from fastlt.backends.cpu.microkernel import TILE_ROWS, TILE_VECTORS, accumulate
from fastlt.backends.cpu.routines import Code, Double, Doubles, Int, Ints, Pointer, Real, Reals, Variable, routine
from fastlt.backends.tracing import F32, F64, I32, I64
from fastlt.formulas.kernels import DOT, Kernel, measure_term, overlap_term

SPARSE_VECTORS = 8  # one row at a time, so it takes this many sums to hide the latency of an addition
SLAB = 512  # features at a time, when a whole panel would not stay in L2
# A posting is one tail entry of a column. Those of a chunk whose keys hash alike lie together.
KEY, COLUMN, VALUE_BITS, POSTING_FIELDS = range(4)
_ROWS_AHEAD = 6


def typed_pointer(code: Code, where: Any, dtype: str) -> Pointer:
    element = F32 if np.dtype(dtype) == np.float32 else F64
    return Pointer(code, code.builder.inttoptr(where.llvm, element.as_pointer()), element)


def padded_height(count: Any) -> Any:
    return (count + (TILE_ROWS - 1)) // TILE_ROWS * TILE_ROWS


@routine
def gather(
    code: Code, values: Int, starts: Ints, head_ends: Ints, norms: Doubles, centre: Doubles, depth: Int,
    index: Ints, count: Int, out: Reals, stride: Int, terms: Reals, scale: Double, shift: Double,
    *, source: str, sparse: bool, expanded: bool,
) -> None:  # fmt: skip
    """out[r] = row index[r], centred, or the head of a sparse one; terms[r] = its share of s."""
    data = typed_pointer(code, values, source)
    for r in code.range(0, padded_height(count)):
        i, soon = index[np.minimum(r, count - 1)], index[np.minimum(r + _ROWS_AHEAD, count - 1)]
        row, target = data + (starts[i] if sparse else i * depth), out + r * stride
        ahead = data + (starts[soon] if sparse else soon * depth)
        squares = Variable(code.full(0))
        for k, mask in code.vectors(head_ends[i] - starts[i] if sparse else depth):
            x = code.full(row.load(k, mask) if sparse else row.load(k, mask).cast(F64) - centre.load(k, mask))
            target.store(k, x)
            ahead.prefetch(k)
            squares.value = squares.value + x * x
        terms[r] = scale * (norms[i] if sparse else squares.value.fold()) if expanded else shift * 0.5


@routine
def place(
    code: Code, gathered: Reals, stride: Int, starts: Ints, head_ends: Ints, keys: Ints, index: Ints, depth: Int,
    panel: Reals, gathered_terms: Reals, terms: Reals, *, sparse: bool,
) -> None:  # fmt: skip
    """Write one panel: the transpose of the gathered rows."""
    width = TILE_VECTORS * code.lanes
    for j in range(0, width, code.lanes):
        terms.store(j, gathered_terms.load(j))
    if sparse:
        for offset in code.range(0, depth * width, code.lanes):
            panel.store(offset, 0)
        for j in code.range(0, width):
            start = starts[index[j]]
            for k in code.range(0, head_ends[index[j]] - start):
                panel[keys[start + k] * width + j] = gathered[j * stride + k]
        return
    for k in code.range(0, depth, code.lanes):
        for j in code.range(0, width, code.lanes):
            for offset, vector in enumerate(
                transposed([gathered.load((j + r) * stride + k) for r in range(code.lanes)])
            ):
                with code.when(k + offset < depth):
                    panel.store((k + offset) * width + j, vector)


def transposed(vectors: list[Any]) -> list[Any]:
    """A square block, by as many perfect shuffles as its side has bits."""
    half = len(vectors) // 2
    low = [lane + offset for lane in range(half) for offset in (0, 2 * half)]
    high = [lane + half for lane in low]
    for _ in range(half.bit_length()):
        vectors = [vectors[i].shuffle(lanes, vectors[i + half]) for i in range(half) for lanes in (low, high)]
    return vectors


def _features_in_use(code: Code, strip: list[Pointer], depth: Any, listed: Pointer) -> Any:
    """Lists the features that are not zero in all of the strip's rows. Returns their number."""
    for k in code.range(0, depth, code.lanes):
        words = [row.load(k).view(listed.element) for row in strip]
        listed.store(k, reduce(operator.or_, words))
    count = Variable(code.integer(0))
    for k in code.range(0, depth):  # in place, since the list never overtakes the words; and without a branch
        in_use = listed[k] != 0
        listed[count.value] = k
        count.value = count.value - in_use.cast(I64)
    return count.value


def multiply_tiles(
    code: Code, rows: Pointer, stride: Any, count: Any, panels: Pointer, depth: Any, width: Any,
    features: tuple[Any, Any], zero: Any, add_term: Callable[[Any, Any, Any], Any], skip_zeros: bool = False,
) -> Iterator[tuple[Any, Any, Any]]:  # fmt: skip
    """Runs the micro-kernel over a strip and a chunk. Yields each vector of sums, after its row and first column.

    `skip_zeros` is for 32-bit features, all at once, and a term that vanishes where the row does.
    """
    if skip_zeros:
        listed = Pointer(code, code.builder.alloca(I32, (depth + code.lanes).llvm), I32)
    offsets = range(0, TILE_VECTORS * code.lanes, code.lanes)
    for i in code.range(0, count, TILE_ROWS):
        strip = [rows + (i + r) * stride for r in range(TILE_ROWS)]
        in_use = _features_in_use(code, strip, depth, listed) if skip_zeros else None
        for j in code.range(0, width, offsets.stop):
            panel = panels + j * depth
            sums = accumulate(
                code,
                (listed[n].cast(I64) for n in code.range(0, in_use)) if skip_zeros else code.range(*features),
                lambda k: [row[k] for row in strip],
                lambda k: [panel.load(k * offsets.stop + v) for v in offsets],
                [[zero] * TILE_VECTORS] * TILE_ROWS,
                add_term=add_term,
            )
            for r, row_sums in enumerate(sums):
                for v, total in zip(offsets, row_sums, strict=True):
                    yield i + r, j + v, total


@routine
def dense_product(
    code: Code, rows: Reals, stride: Int, count: Int, row_terms: Reals, starts: Ints, head_ends: Ints, keys: Ints,
    index: Ints, panels: Reals, depth: Int, width: Int, column_terms: Reals, factor: Real, shift: Real, tile: Reals,
    pitch: Int, *, measure: str, slabs: bool,
) -> None:  # fmt: skip
    def add_term(total: Any, x: Any, z: Any) -> Any:
        return total + measure_term(measure, x, z)

    operands = (code, rows, stride, count, panels, depth, width)
    over = partial(multiply_tiles, *operands, zero=code.full(0), add_term=add_term)
    for r, j, total in over((0, SLAB if slabs else depth)):
        tile.store(r * pitch + j, factor * total + (row_terms[r] + column_terms.load(j)))
    for first in code.range(SLAB, depth, SLAB) if slabs else ():
        for r, j, total in over((first, np.minimum(first + SLAB, depth))):
            tile.store(r * pitch + j, factor * total + tile.load(r * pitch + j))


@routine
def sparse_product(
    code: Code, rows: Reals, stride: Int, count: Int, row_terms: Reals, starts: Ints, head_ends: Ints, keys: Ints,
    index: Ints, panels: Reals, depth: Int, width: Int, column_terms: Reals, factor: Real, shift: Real, tile: Reals,
    pitch: Int, *, measure: str,
) -> None:  # fmt: skip
    """Adds only the panel rows that a row's entries name."""
    panel_width = TILE_VECTORS * code.lanes
    offsets = range(0, SPARSE_VECTORS * code.lanes, code.lanes)
    for j in code.range(0, width, offsets.stop):
        columns = [panels + ((j + v - v % panel_width) * depth + v % panel_width) for v in offsets]
        for r in code.range(0, padded_height(count)):
            i = index[np.minimum(r, count - 1)]
            row, row_keys, row_term = rows + r * stride, keys + starts[i], row_terms[r]
            keys.prefetch(starts[index[np.minimum(r + 2, count - 1)]])
            [sums] = accumulate(
                code,
                code.range(0, head_ends[i] - starts[i]),
                lambda k: [row[k]],
                lambda k: [column.load(row_keys[k] * panel_width) for column in columns],
                [[0] * SPARSE_VECTORS],
                partial(overlap_term, measure),
            )
            for v, total in zip(offsets, sums, strict=True):
                tile.store(r * pitch + j + v, factor * total + (row_term + column_terms.load(j + v)))


@routine
def count_tails(code: Code, starts: Ints, head_ends: Ints, index: Ints, count: Int) -> Any:
    total = Variable(code.integer(0))
    for j in code.range(0, count):
        total.value = total.value + starts[index[j] + 1] - head_ends[index[j]]
    return total.value


@routine
def index_tails(
    code: Code, values: Int, starts: Ints, head_ends: Ints, keys: Ints, index: Ints, count: Int, chunk: Int,
    buckets: Ints, table_size: Int, postings: Ints, *, source: str,
) -> None:  # fmt: skip
    """Sorts the columns' postings by chunk and hash. Those of a slot are buckets[slot]:buckets[slot + 1]."""

    def entries() -> Iterator[tuple[Any, Any, Any]]:
        for j in code.range(0, count):
            table, column = j // chunk * table_size, j % chunk
            for entry in code.range(head_ends[index[j]], starts[index[j] + 1]):
                yield column, entry, table + (keys[entry] & table_size - 1)

    data, slots = typed_pointer(code, values, source), (count + chunk - 1) // chunk * table_size + 1
    for slot in code.range(0, slots):
        buckets[slot] = 0
    for _, _, slot in entries():
        buckets[slot] = buckets[slot] + 1
    for slot in code.range(1, slots):
        buckets[slot] = buckets[slot] + buckets[slot - 1]
    for column, entry, slot in entries():
        buckets[slot] = buckets[slot] - 1
        posting = postings + buckets[slot] * POSTING_FIELDS
        posting[KEY], posting[COLUMN], posting[VALUE_BITS] = keys[entry], column, data[entry].cast(F64).view(I64)


@routine
def add_tails(
    code: Code, values: Int, starts: Ints, head_ends: Ints, keys: Ints, index: Ints, count: Int, buckets: Ints,
    bucket_mask: Int, postings: Ints, factor: Real, tile: Reals, pitch: Int, *, measure: str, source: str,
) -> None:  # fmt: skip
    """Adds the rare features that a row shares with a column."""
    data = typed_pointer(code, values, source)
    for r in code.range(0, count):
        out, first, last = tile + r * pitch, head_ends[index[r]], starts[index[r] + 1]
        for entry in code.range(first, last):  # so that the misses overlap, which the loop below cannot guess past
            postings.prefetch(buckets[keys[entry] & bucket_mask] * POSTING_FIELDS)
        for entry in code.range(first, last):
            key, x = keys[entry], factor.like(data[entry])
            for number in code.range(buckets[key & bucket_mask], buckets[(key & bucket_mask) + 1]):
                posting = postings + number * POSTING_FIELDS
                z = np.where(posting[KEY] == key, factor.like(posting[VALUE_BITS].view(F64)), 0)
                out[posting[COLUMN]] = out[posting[COLUMN]] + factor * overlap_term(measure, x, z)


def _dense_distance(code: Code, measure: str, x: Pointer, z: Pointer, depth: Any) -> Any:
    total = Variable(code.full(0).cast(F64))
    for k, mask in code.vectors(depth):
        total.value = total.value + measure_term(measure, x.load(k, mask).cast(F64), z.load(k, mask).cast(F64))
    return total.value.fold()


def _sparse_distance(code: Code, measure: str, *rows: tuple[Pointer, Pointer, Pointer]) -> Any:
    """Merges two rows, each given as (values, keys, its entry in `starts`)."""
    total, cursors = Variable(code.constant(0, F64)), [Variable(starts[0]) for _, _, starts in rows]
    for _ in code.repeat_while(lambda: (cursors[0].value < rows[0][2][1]) | (cursors[1].value < rows[1][2][1])):
        next_keys = [Variable(code.integer(2**63 - 1)) for _ in rows]
        for (_, keys, starts), cursor, key in zip(rows, cursors, next_keys, strict=True):
            with code.when(cursor.value < starts[1]):
                key.value = keys[cursor.value]
        entries = [Variable(code.constant(0, F64)) for _ in rows]
        for (values, _, _), cursor, key, entry in zip(rows, cursors, next_keys, entries, strict=True):
            with code.when(key.value == np.minimum(next_keys[0].value, next_keys[1].value)):
                entry.value = values[cursor.value]
                cursor.value = cursor.value + 1
        total.value = total.value + measure_term(measure, entries[0].value, entries[1].value)
    return total.value


@routine
def repair(
    code: Code, row_values: Int, row_starts: Ints, row_keys: Ints, row_index: Ints, count: Int, row_terms: Reals,
    column_values: Int, column_starts: Ints, column_keys: Ints, column_index: Ints, width: Int, depth: Int,
    scale: Double, tile: Reals, pitch: Int, *, name: str, sparse: bool, sources: tuple[str, str],
) -> None:  # fmt: skip
    """Recomputes from differences the few distances whose expansion has cancelled."""
    measure, precision = Kernel(name).measure, np.float32 if code.real == F32 else np.float64
    assert measure != DOT
    x, z = typed_pointer(code, row_values, sources[0]), typed_pointer(code, column_values, sources[1])

    def distance(i: Any, j: Any) -> Any:
        if sparse:
            return _sparse_distance(code, measure, (x, row_keys, row_starts + i), (z, column_keys, column_starts + j))
        return _dense_distance(code, measure, x + i * depth, z + j * depth, depth)

    for r in code.range(0, count):
        reach, out = abs(row_terms[r]), tile + r * pitch
        with code.when(reach > safe_reach(name, precision)):
            zone = cancellation_zone(name, precision, reach)
            for first in code.range(0, width, code.lanes):
                with code.when((abs(out.load(first)) < zone).any()):
                    for j in code.range(first, first + code.lanes):
                        with code.when(abs(out[j]) < zone):
                            out[j] = scale * distance(row_index[r], column_index[j])
