"""Single passes over a training matrix: its variance, and its repeated rows."""

from typing import Any

import numpy as np
from scipy import sparse

from fastlt.backends.cpu.compiling import as_input, compiled
from fastlt.backends.cpu.routines import Code, Double, Doubles, Int, Reals, Variable, address, call, routine
from fastlt.backends.cpu.tasks import tasks
from fastlt.backends.cpu.team import Team
from fastlt.backends.interface import Matrix
from fastlt.backends.tracing import F64

_SPAN = 1 << 16
_HASHED_ROWS = 512
_ODD = np.uint64(0x9E3779B97F4A7C15)


@routine
def _moments(code: Code, values: Reals, count: Int, origin: Double, out: Doubles) -> None:
    sums = [Variable(code.full(0).cast(F64)) for _ in range(2)]
    for k, mask in code.vectors(count):
        x = values.load(k, mask).cast(F64) - origin
        x = x if mask is None else np.where(mask, x, 0)
        sums[0].value, sums[1].value = sums[0].value + x, sums[1].value + x * x
    out[0], out[1] = (total.value.fold() for total in sums)


@tasks
def _span_moments(
    span: int, where: int, values: int, itemsize: int, count: int, origin: float, out: np.ndarray
) -> None:
    first = span * _SPAN
    call(where, values + first * itemsize, min(_SPAN, count - first), origin, address(out, span))


@compiled
def _all_moments(
    board: np.ndarray, where: int, values: int, itemsize: int, count: int, origin: float, out: np.ndarray
) -> None:
    _span_moments(board, len(out), where, values, itemsize, count, origin, out)


def variance(X: Matrix, n_jobs: int | None) -> float:
    """Of all entries together. They are measured from one of their own, so a constant matrix gives exactly 0."""
    values = as_input(X.data if sparse.issparse(X) else X).reshape(-1)
    count = X.shape[0] * X.shape[1]
    origin = float(values[0]) if len(values) == count else 0.0
    sums = np.empty((-(-len(values) // _SPAN), 2))
    with Team(n_jobs) as team:
        arguments = (_moments(values.dtype), values.ctypes.data, values.itemsize, len(values), origin, sums)
        team.run(_all_moments, *arguments, work=30.0 * len(values))
    mean, mean_square = (sums.sum(axis=0) / count).tolist()
    return max(0.0, mean_square - mean * mean)


@tasks
def _hash_rows(block: int, parts: Any, starts: np.ndarray, multipliers: np.ndarray, hashes: np.ndarray) -> None:
    for i in range(block * _HASHED_ROWS, min(len(hashes), (block + 1) * _HASHED_ROWS)):
        total = hashes[i] * _ODD
        for words, width in parts:
            row = words[starts[i] * width : starts[i + 1] * width]
            total ^= total >> np.uint64(29)
            for k in range(len(row)):  # floats often end in zero bits, so the high ones are folded down
                total += np.uint64(np.uint32(row[k] ^ (row[k] >> np.uint32(17)))) * np.uint64(multipliers[k])
        hashes[i] = (total ^ (total >> np.uint64(32))) * _ODD


@compiled
def _first_copies(
    board: np.ndarray, parts: Any, starts: np.ndarray, multipliers: np.ndarray, labels: np.ndarray, hashes: np.ndarray,
    table: np.ndarray, first: np.ndarray,
) -> None:  # fmt: skip
    _hash_rows(board, len(hashes) // _HASHED_ROWS + 1, parts, starts, multipliers, hashes)
    mask = len(table) - 1
    for i in range(len(hashes)):
        slot = np.int64(hashes[i] >> np.uint64(24)) & mask
        while table[slot] and hashes[table[slot] - 1] != hashes[i]:
            slot = (slot + 1) & mask
        if not table[slot]:
            table[slot] = i + 1
        j = table[slot] - 1
        # Rows that merely hash alike stay apart.
        same = j != i and labels[i] == labels[j] and starts[i + 1] - starts[i] == starts[j + 1] - starts[j]
        for words, width in parts:
            for k in range((starts[i + 1] - starts[i]) * width if same else 0):
                same &= words[starts[i] * width + k] == words[starts[j] * width + k]
        first[i] = j if same else i


def first_copies(X: Matrix, labels: np.ndarray, n_jobs: int | None) -> np.ndarray:
    """For each row, the first one with the same bits and the same label."""
    n = X.shape[0]
    if sparse.issparse(X):
        arrays, starts = (X.data, X.indices), as_input(X.indptr, np.int64)
    else:
        arrays, starts = (X, X[:0]), as_input(np.arange(n + 1) * X.shape[1])
    parts = tuple((as_input(a).reshape(-1).view(np.uint32), a.itemsize // 4 if a.size else 0) for a in arrays)
    longest = 2 * int(np.diff(starts).max())
    multipliers = np.random.default_rng(0).integers(2**32, size=longest, dtype=np.uint32)
    labels = as_input(labels, np.float64)
    hashes = labels.view(np.uint64) >> np.uint64(32) ^ labels.view(np.uint64)
    table, first = np.zeros(2 << n.bit_length(), np.int64), np.empty(n, np.int64)
    with Team(n_jobs) as team:
        team.run(_first_copies, parts, starts, multipliers, labels, hashes, table, first, work=50.0 * len(parts[0][0]))
    return first


@compiled
def fill_copies(totals: np.ndarray, full: np.ndarray, owners: np.ndarray, limits: np.ndarray, out: np.ndarray) -> None:
    """Deal totals[:, owner] out to its copies, filling each to its limit in turn. `totals` is used up."""
    for r in range(len(totals)):
        for k in range(len(owners)):
            left = totals[r, owners[k]]
            share = limits[k] if full[r, owners[k]] else min(abs(left), limits[k])
            out[r, k] = share if left >= 0 else -share
            if not full[r, owners[k]]:
                totals[r, owners[k]] -= out[r, k]
