"""Matrices that are never in memory whole. Work on them is a pure function, sent to each shard of their rows."""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
from scipy import sparse

from fastlt.backends.interface import Matrix

BLOCK_ENTRIES = 1 << 21
_FEWEST_BLOCK_ROWS = 128

Handle = Any  # of a task's result, wherever that is; `gather` brings it here
Clean = Callable[[Any], Matrix]  # checks and converts a block
BlockFunction = Callable[[Matrix], np.ndarray]  # gives a result for each row
Term = Callable[[Matrix, np.ndarray, int | None], np.ndarray]  # of a block, its rows of V, and n_jobs


def spans(count: int, height: int) -> Iterator[slice]:
    """0:count in equal parts of at most `height`."""
    parts = -(-count // height)
    return (slice(count * part // parts, count * (part + 1) // parts) for part in range(parts))


def block_height(row_entries: float) -> int:
    return max(_FEWEST_BLOCK_ROWS, int(BLOCK_ENTRIES / max(1, row_entries)))


def distinct(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows in increasing order, once each, and where each of `rows` stands among them.

    They come in a few increasing runs, which a stable sort merges many times faster than `np.unique` sorts them.
    """
    order = np.argsort(rows, kind="stable")
    ordered, places = rows[order], np.empty(len(rows), np.int64)
    is_new = np.diff(ordered, prepend=-1) > 0
    places[order] = is_new.cumsum() - 1
    return ordered[is_new], places


def stacked(blocks: Sequence[Matrix]) -> Matrix:
    if len(blocks) == 1:
        return blocks[0]
    return sparse.vstack(blocks, "csr") if any(map(sparse.issparse, blocks)) else np.concatenate(blocks)


class Shard:
    """Some of a matrix's rows, and the threads that may work on them."""

    n_jobs: int | None
    row_entries: float  # that are stored, on average

    def own_rows(self) -> np.ndarray:
        """In increasing order, and numbered as in the whole matrix."""
        raise NotImplementedError

    def take(self, rows: np.ndarray) -> Matrix:
        """Some of its own rows, in increasing order."""
        raise NotImplementedError

    def blocks(self, rows: np.ndarray) -> Iterator[tuple[slice, Matrix]]:
        return ((span, self.take(rows[span])) for span in spans(len(rows), block_height(self.row_entries)))

    def map(self, function: BlockFunction, rows: np.ndarray | None = None) -> np.ndarray:
        rows = self.own_rows() if rows is None else rows
        for span, block in self.blocks(rows):
            result = function(block)
            if not span.start:
                out = np.empty((len(rows), *result.shape[1:]), result.dtype)
            out[span] = result
        return out


class Pieces(Shard):
    """Runs of rows as they were given, each with the number of its first."""

    def __init__(self, *pieces: Any, firsts: Sequence[int], clean: Clean, n_jobs: int | None) -> None:
        self.pieces, self._firsts, self._clean, self.n_jobs = pieces, firsts, clean, n_jobs
        self.row_entries = sum(piece.size for piece in pieces) / sum(piece.shape[0] for piece in pieces)

    def own_rows(self) -> np.ndarray:
        runs = zip(self._firsts, self.pieces, strict=True)
        return np.concatenate([first + np.arange(piece.shape[0]) for first, piece in runs])

    def take(self, rows: np.ndarray) -> Matrix:
        parts, by_piece = [], np.split(rows, rows.searchsorted(self._firsts[1:]))
        for first, piece, own in zip(self._firsts, self.pieces, by_piece, strict=True):
            if len(own):
                unbroken = own[-1] - own[0] < len(own)
                parts.append(piece[own[0] - first : own[-1] + 1 - first] if unbroken else piece[own - first])
        return self._clean(stacked(parts))


class Selection(Shard):
    """Row own[k] is row sources[k] of another shard."""

    def __init__(self, whole: Shard, *, own: np.ndarray, sources: np.ndarray) -> None:
        self.whole, self._own, self._sources = whole, own, sources
        self.n_jobs, self.row_entries = whole.n_jobs, whole.row_entries

    def own_rows(self) -> np.ndarray:
        return self._own

    def take(self, rows: np.ndarray) -> Matrix:
        sources, places = distinct(self._sources[self._own.searchsorted(rows)])
        return self.whole.take(sources)[places]


def _taken(shard: Shard, *, rows: np.ndarray) -> Matrix:
    return shard.take(rows)


def _totalled(shard: Shard, *, term: Term, V: np.ndarray) -> Any:
    return sum(term(block, V[span], shard.n_jobs) for span, block in shard.blocks(shard.own_rows()))


def _joined(*parts: Matrix, order: np.ndarray | None) -> Matrix:
    return stacked(parts) if order is None else stacked(parts)[order]


def _mapped(shard: Shard, *, prepare: Callable[[int | None], BlockFunction]) -> np.ndarray:
    return shard.map(prepare(shard.n_jobs))


def _checked_entries(shard: Shard) -> int:
    return sum(block.size for _, block in shard.blocks(shard.own_rows()))


def _row_moments(block: Matrix, origin: float) -> np.ndarray:
    values = block.astype(np.float64) - origin if origin else block.astype(np.float64)
    with np.errstate(over="ignore"):
        return np.column_stack([values.sum(axis=1), (values * values).sum(axis=1)])


class BlockRows:
    """A `Matrix` in shards. Row i belongs to shard owners[i], and shard k is kept at homes[k].

    This class runs tasks at once and in this process, so that a handle is the result itself.
    """

    device = "cpu"
    ndim = 2
    source: Any = None  # the memory map, if this is all of one
    bytes_worth_a_wait = 0.0  # so many take as long to arrive as one more `gather` would

    def __init__(self, width: int, dtype: Any, shards: list[Handle], homes: list[str], owners: np.ndarray) -> None:
        self.shape, self.dtype, self.shards, self._homes = (len(owners), width), np.dtype(dtype), shards, homes
        self._owners = owners.astype(np.min_scalar_type(len(shards)))  # short keys sort by radix

    def submit(self, shard: int, function: Callable[..., Any], *handles: Handle, **constants: Any) -> Handle:
        """Start function(*results, **constants) where that shard is. It must not change its arguments."""
        return function(*handles, **constants)

    def gather(self, handles: list[Handle]) -> list[Any]:
        return handles

    def check(self) -> None:
        """Read every block once, so that bad values are refused before any work."""
        counts = self.gather([self.submit(k, _checked_entries, shard) for k, shard in enumerate(self.shards)])
        self.row_entries = sum(counts) / len(self)

    @property
    def size(self) -> int:
        return round(self.row_entries * len(self))

    def __len__(self) -> int:
        return self.shape[0]

    def places(self, rows: np.ndarray) -> list[np.ndarray]:
        """For each shard, where its own rows stand in `rows`."""
        if len(self.shards) == 1:
            return [np.arange(len(rows))]
        owners = self._owners[rows]
        return np.split(
            np.argsort(owners, kind="stable"), np.bincount(owners, minlength=len(self.shards)).cumsum()[:-1]
        )

    def fetch(self, rows: np.ndarray) -> Handle:
        """Of the `Matrix` of these rows, which increase."""
        places = {k: own for k, own in enumerate(self.places(rows)) if len(own)}
        parts = [self.submit(k, _taken, self.shards[k], rows=rows[own]) for k, own in places.items()]
        if len(parts) == 1:
            return parts[0]
        order = np.argsort(np.concatenate(list(places.values())), kind="stable")
        return self.submit(next(iter(places)), _joined, *parts, order=None if (np.diff(order) > 0).all() else order)

    def select(self, rows: np.ndarray) -> Self:
        """self[rows] for at least one row, without copying any."""
        part, places = copy.copy(self), {k: own for k, own in enumerate(self.places(rows)) if len(own)}
        shards = [self.submit(k, Selection, self.shards[k], own=own, sources=rows[own]) for k, own in places.items()]
        owners = np.searchsorted(list(places), self._owners[rows])
        BlockRows.__init__(part, self.shape[1], self.dtype, shards, [self._homes[k] for k in places], owners)
        part.source = None
        return part

    def __getitem__(self, index: slice | np.ndarray) -> Matrix:
        rows = np.arange(*index.indices(len(self))) if isinstance(index, slice) else np.asarray(index)
        if not len(rows):
            return self[:1][:0]
        rows, places = distinct(rows)
        return self.gather([self.fetch(rows)])[0][places]

    def assembled(self, results: list[Handle]) -> np.ndarray:
        """One array with an entry for each row, from those of the shards."""
        parts = self.gather(results)
        if len(parts) == 1:
            return parts[0]
        out = np.empty((len(self), *parts[0].shape[1:]), parts[0].dtype)
        for own, part in zip(self.places(np.arange(len(self))), parts, strict=True):
            out[own] = part
        return out

    def map(self, prepare: Callable[[int | None], BlockFunction]) -> np.ndarray:
        """A result for each row. A shard's function is prepare(its n_jobs)."""
        return self.assembled([self.submit(k, _mapped, shard, prepare=prepare) for k, shard in enumerate(self.shards)])

    def total(self, term: Term, V: np.ndarray) -> np.ndarray:
        """The sum of `term` over all blocks. V has an entry for each row."""
        places = enumerate(self.places(np.arange(len(self))))
        return np.sum(
            self.gather([self.submit(k, _totalled, self.shards[k], term=term, V=V[own]) for k, own in places]), 0
        )

    def variance(self) -> float:
        """Of all entries together. They are measured from one of their own, so a constant matrix gives exactly 0."""
        first = self[:1]
        moments = partial(_row_moments, origin=0.0 if sparse.issparse(first) else float(first[0, 0]))
        mean, mean_square = (self.map(lambda _: moments).sum(axis=0) / (len(self) * self.shape[1])).tolist()
        return max(mean_square - mean * mean, 0.0)


def rows_of(X: Matrix, rows: np.ndarray) -> Matrix:
    """X[rows], except that `BlockRows` are not copied."""
    return X.select(rows) if isinstance(X, BlockRows) else X[rows]


def mapped_rows(source: Any, dtype: Any, clean: Clean, n_jobs: int | None) -> BlockRows:
    """Of a memory map of any dtype, order and strides, or of CSR on mapped buffers."""
    shard = Pieces(source, firsts=[0], clean=clean, n_jobs=n_jobs)
    rows = BlockRows(source.shape[1], dtype, [shard], [""], np.zeros(source.shape[0], np.uint8))
    rows.source = source
    return rows
