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


class _Selection:
    """piece[rows], read only when asked for."""

    def __init__(self, piece: Any, rows: np.ndarray) -> None:
        self._piece, self._rows = piece, rows
        self.shape, self.size = (len(rows), piece.shape[1]), piece.size * len(rows) // piece.shape[0]

    def __getitem__(self, index: slice | np.ndarray) -> Any:
        return self._piece[self._rows[index]]


class Shard:
    """Runs of a matrix's rows, as they were given, and the threads that may work on them."""

    def __init__(self, firsts: Sequence[int], pieces: Sequence[Any], clean: Clean, n_jobs: int | None) -> None:
        self.firsts, self.pieces, self.clean, self.n_jobs = np.array(firsts), pieces, clean, n_jobs
        self.entries = sum(piece.size for piece in pieces)  # SciPy counts those that are stored

    def own_rows(self) -> np.ndarray:
        return np.concatenate(
            [first + np.arange(piece.shape[0]) for first, piece in zip(self.firsts, self.pieces, strict=True)]
        )

    def select(self, rows: np.ndarray, places: np.ndarray) -> "Shard":
        """The shard of a matrix whose rows `places` are these `rows`."""
        ends = [*rows.searchsorted(self.firsts), len(rows)]
        used = [k for k in range(len(self.pieces)) if ends[k] < ends[k + 1]]
        pieces = [_Selection(self.pieces[k], rows[ends[k] : ends[k + 1]] - self.firsts[k]) for k in used]
        return Shard([places[ends[k]] for k in used], pieces, self.clean, self.n_jobs)

    def take(self, rows: np.ndarray) -> Matrix:
        """`rows` increase, and are numbered as in the whole matrix."""
        parts = []
        for first, piece, own in zip(
            self.firsts, self.pieces, np.split(rows, rows.searchsorted(self.firsts[1:])), strict=True
        ):
            if len(own):
                unbroken = own[-1] - own[0] < len(own)
                parts.append(piece[own[0] - first : own[-1] + 1 - first] if unbroken else piece[own - first])
        return self.clean(stacked(parts))

    def blocks(self, rows: np.ndarray) -> Iterator[tuple[slice, Matrix]]:
        height = block_height(self.entries / sum(piece.shape[0] for piece in self.pieces))
        return ((span, self.take(rows[span])) for span in spans(len(rows), height))

    def map(self, function: BlockFunction, rows: np.ndarray | None = None) -> np.ndarray:
        rows = self.own_rows() if rows is None else rows
        for span, block in self.blocks(rows):
            result = function(block)
            if not span.start:
                out = np.empty((len(rows), *result.shape[1:]), result.dtype)
            out[span] = result
        return out


def _joined(*parts: Matrix, order: np.ndarray | None) -> Matrix:
    return stacked(parts) if order is None else stacked(parts)[order]


def _mapped(shard: Shard, *, prepare: Callable[[int | None], BlockFunction]) -> np.ndarray:
    return shard.map(prepare(shard.n_jobs))


def _checked_entries(shard: Shard) -> int:
    for _ in shard.blocks(shard.own_rows()):
        pass
    return shard.entries


def _row_moments(block: Matrix, origin: float) -> np.ndarray:
    values = block.astype(np.float64) - origin if origin else block.astype(np.float64)
    with np.errstate(over="ignore"):
        return np.column_stack([values.sum(axis=1), (values * values).sum(axis=1)])


class BlockRows:
    """A `Matrix` in shards. Rows firsts[k]:firsts[k + 1] belong to shard owners[k].

    This class runs tasks at once and in this process, so that a handle is the result itself.
    """

    device = "cpu"
    ndim = 2
    bytes_worth_a_wait = 0.0  # so many take as long to arrive as one more `gather` would

    def __init__(self, shape: tuple[int, int], dtype: Any, shards: list[Handle], firsts: Any, owners: Any) -> None:
        self.shape, self.dtype, self.shards = shape, np.dtype(dtype), shards
        self._firsts, self._owners = np.asarray(firsts), np.asarray(owners)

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
        owners = self._owners[self._firsts.searchsorted(rows, "right") - 1]
        ends = np.bincount(owners, minlength=len(self.shards)).cumsum()
        return np.split(np.argsort(owners.astype(np.min_scalar_type(len(ends))), kind="stable"), ends[:-1])

    def fetch(self, rows: np.ndarray) -> Handle:
        """Of the `Matrix` of these rows, which increase."""
        places = {k: own for k, own in enumerate(self.places(rows)) if len(own)}
        parts = [self.submit(k, Shard.take, self.shards[k], rows=rows[own]) for k, own in places.items()]
        if len(parts) == 1:
            return parts[0]
        order = np.argsort(np.concatenate(list(places.values())), kind="stable")
        return self.submit(next(iter(places)), _joined, *parts, order=None if (np.diff(order) > 0).all() else order)

    def select(self, rows: np.ndarray) -> Self:
        """These rows, in increasing order, without copying them. The result is for `map` and for reading."""
        part = copy.copy(self)
        part.shape, part._firsts = (len(rows), self.shape[1]), rows.searchsorted(self._firsts)
        part.shards = [
            self.submit(k, Shard.select, self.shards[k], rows=rows[own], places=own)
            for k, own in enumerate(self.places(rows))
        ]
        return part

    def __getitem__(self, index: slice | np.ndarray) -> Matrix:
        rows = np.arange(*index.indices(len(self))) if isinstance(index, slice) else np.asarray(index)
        if not len(rows):
            return self[:1][:0]
        rows, places = distinct(rows)
        return self.gather([self.fetch(rows)])[0][places]

    def assembled(self, results: list[Handle]) -> np.ndarray:
        """One array with an entry for each row, from those of the shards that hold any."""
        parts = self.gather(results)
        if len(parts) == 1:
            return parts[0]
        out = np.empty((len(self), *parts[0].shape[1:]), parts[0].dtype)
        for own, part in zip(filter(len, self.places(np.arange(len(self)))), parts, strict=True):
            out[own] = part
        return out

    def map(self, prepare: Callable[[int | None], BlockFunction]) -> np.ndarray:
        """A result for each row. A shard's function is prepare(its n_jobs)."""
        holders = np.unique(self._owners[np.diff(self._firsts, append=len(self)) > 0])
        return self.assembled([self.submit(k, _mapped, self.shards[k], prepare=prepare) for k in holders])

    def variance(self) -> float:
        """Of all entries together. They are measured from one of their own, so a constant matrix gives exactly 0."""
        first = self[:1]
        moments = partial(_row_moments, origin=0.0 if sparse.issparse(first) else float(first[0, 0]))
        mean, mean_square = (self.map(lambda _: moments).sum(axis=0) / (len(self) * self.shape[1])).tolist()
        return max(mean_square - mean * mean, 0.0)


def rows_of(X: Matrix, rows: np.ndarray) -> Matrix:
    """X[rows] for rows in increasing order. `BlockRows` are not copied."""
    return X.select(rows) if isinstance(X, BlockRows) else X[rows]


class MappedRows(BlockRows):
    """A memory map of any dtype, order and strides, or CSR on mapped buffers."""

    def __init__(self, source: Any, dtype: Any, clean: Clean, n_jobs: int | None) -> None:
        super().__init__(source.shape, dtype, [Shard([0], [source], clean, n_jobs)], [0], [0])
        self.source = source
