"""Data on a grid of at most 256 evenly spaced values, such as pixels, is multiplied as small integers.

The products are exact, and one instruction takes four of them in each lane (two, without VNNI). A 32-bit word of
features then stands where a float32 feature would, so panels and sweeps stay as they are.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from scipy import sparse

from fastlt.backends.conditioning import sample_rows
from fastlt.backends.cpu.compiling import as_input, compiled
from fastlt.backends.cpu.microkernel import TILE_ROWS
from fastlt.backends.cpu.routines import Code, Double, Doubles, Int, Ints, Pointer, Real, Reals, Variable, call, routine
from fastlt.backends.cpu.rows import Encoded, sparse_cost
from fastlt.backends.cpu.tasks import tasks
from fastlt.backends.cpu.team import Team
from fastlt.backends.cpu.tile_products import multiply_tiles, padded_height
from fastlt.backends.cpu.vectors import AVX512, FEATURES, REGISTER_BYTES
from fastlt.backends.interface import Matrix
from fastlt.backends.tracing import F32, F64, I32, I64
from fastlt.formulas.kernels import ABSOLUTE, DOT, Kernel

if ("avx512vnni" if AVX512 else "avxvnni") in FEATURES:
    _INSTRUCTION, PER_WORD = f"llvm.x86.avx512.vpdpbusd.{8 * REGISTER_BYTES}", 4
elif ("avx512bw" if AVX512 else "avx2") in FEATURES:
    _INSTRUCTION, PER_WORD = "llvm.x86.avx512.pmaddw.d.512" if AVX512 else "llvm.x86.avx2.pmadd.wd", 2
else:
    _INSTRUCTION, PER_WORD = "", 0
# VNNI multiplies unsigned bytes by signed ones, so columns are stored as z - 128, and rows make up for it.
_COLUMN_BIAS = 128 if PER_WORD == 4 else 0
_FEATURE_RANGE = range(32, 16385)  # fewer gain nothing, and more could overflow a 32-bit sum
_WORTH_SKIPPING = 0.75  # the share of words that some row of a strip uses
_ROWS_A_TASK = 256
_DENSIFIED_ENTRIES = 1 << 20


@routine
def _quantise(
    code: Code, source: Reals, first: Int, last: Int, features: Int, origin: Double, step: Double, tolerance: Double,
    words: Int, pitch: Int, sums: Ints, squares: Doubles,
) -> None:  # fmt: skip
    """A row that is off the grid gets squares = NaN."""
    small = ir.IntType(32 // PER_WORD)
    out = Pointer(code, code.builder.inttoptr(words.llvm, small.as_pointer()), small)
    for i in code.range(first, last):
        total, square, missed = (
            Variable(code.full(0).cast(F64)),
            Variable(code.full(0).cast(F64)),
            Variable(code.full(0) != 0),
        )
        for k, mask in code.vectors(features):
            x = source.load(i * features + k, mask).cast(F64) - origin
            x = x if mask is None else np.where(mask, x, 0)
            level = np.minimum(255, np.maximum(0, x * (1 / step) + 0.5)).cast(I32)
            out.store(i * pitch + k, level, mask)
            missed.value = missed.value | (abs(step * level - x) > tolerance)
            total.value, square.value = total.value + level, square.value + level * level
        sums[i], squares[i] = total.value.fold(), np.where(missed.value.any(), np.nan, square.value.fold())


@tasks
def _quantise_rows(
    task: int, where: int, source: int, grid: Any, words: np.ndarray, sums: np.ndarray, squares: np.ndarray
) -> None:
    first, last = task * _ROWS_A_TASK, min(len(words), (task + 1) * _ROWS_A_TASK)
    call(where, source, first, last, *grid, words, words.shape[1] * PER_WORD, sums, squares)


@compiled
def _quantise_all(
    board: np.ndarray, where: int, source: int, grid: Any, words: np.ndarray, sums: np.ndarray, squares: np.ndarray
) -> None:
    _quantise_rows(board, -(-len(words) // _ROWS_A_TASK), where, source, grid, words, sums, squares)


class Grid:
    """The layout of rows whose entries are all origin + step * (0 .. 255), as nearly as float32 can tell."""

    def __init__(self, kernel: Kernel, features: int, origin: float, step: float) -> None:
        self.kernel, self.features, self.origin, self.step = kernel, features, origin, step
        self.depth, self.skip_zeros = -(-features // PER_WORD), False

    @classmethod
    def fitted_to(cls, kernel: Kernel, Z: Matrix, precision: Any, team: Team) -> "tuple[Grid, Encoded] | None":
        """The grid that all of Z lies on and Z on it, if there is one and it beats the other layouts."""
        count, features = Z.shape
        if (
            not PER_WORD
            or precision != np.float32
            or kernel.measure == ABSOLUTE
            or count < 256
            or features not in _FEATURE_RANGE
        ):
            return None
        sample = sample_rows(Z)
        entries = (sample.toarray() if sparse.issparse(sample) else sample).ravel()
        if len(np.unique(entries[:1024])) > 256:
            return None
        levels, counts = np.unique(entries, return_counts=True)
        levels = levels.astype(np.float64)
        if not 1 < len(levels) <= 256 or (1 - counts.max() / len(entries)) * sparse_cost(features) < 1 / PER_WORD:
            return None
        origin = 0.0 if kernel.measure == DOT else levels[0]
        steps = round((levels[-1] - origin) / np.diff(levels).min())
        if not 0 < steps <= 255:
            return None
        grid = cls(kernel, features, origin, (levels[-1] - origin) / steps)
        if np.isnan(grid.encode(sample, team).norms).any():
            return None
        in_strips = np.logical_or.reduceat(entries.reshape(-1, features) != origin, range(sample.shape[0])[::TILE_ROWS])
        in_words = np.logical_or.reduceat(in_strips, range(0, features, PER_WORD), axis=1)
        grid.skip_zeros = bool(in_words.mean() < _WORTH_SKIPPING)
        encoded = grid.encode(Z, team)
        return None if np.isnan(encoded.norms).any() else (grid, encoded)

    def copied_entries(self, X: Matrix) -> int:
        return X.shape[0] * self.depth

    def encode(self, X: Matrix, team: Team) -> Encoded:
        """`starts` holds each row's sum of levels, and `norms` their sum of squares, or NaN if it is off the grid."""
        count = X.shape[0]
        words, sums, squares = np.zeros((count, self.depth), np.int32), np.empty(count, np.int64), np.empty(count)
        tolerance = min(3e-5 * self.step, 1e-6 / math.sqrt(abs(self.kernel.scale) or 1))
        grid = (self.features, float(self.origin), float(self.step), float(tolerance))
        height = max(1, _DENSIFIED_ENTRIES // self.features) if sparse.issparse(X) else count
        for first in range(0, count, height):
            part = slice(first, first + height)
            source = as_input(X[part].toarray() if sparse.issparse(X) else X)
            arguments = (_quantise(source.dtype), source.ctypes.data, grid, words[part], sums[part], squares[part])
            team.run(_quantise_all, *arguments, work=50.0 * source.size)
        return Encoded(words, count, self.depth, starts=sums, norms=squares)


@routine
def gather(
    code: Code, words: Reals, sums: Ints, head_ends: Ints, squares: Doubles, centre: Doubles, depth: Int, index: Ints,
    count: Int, out: Reals, stride: Int, terms: Reals, scale: Double, shift: Double, *, distance: bool, columns: bool,
) -> None:  # fmt: skip
    """As `tile_products.gather`, with the bits of integers in `out` and `terms`."""
    bias_bits = -0x7F7F7F80 if columns and _COLUMN_BIAS else 0  # the top bit of each byte
    for r in code.range(0, padded_height(count)):
        i = index[np.minimum(r, count - 1)]
        for k, mask in code.vectors(depth):
            words.prefetch(index[np.minimum(r + 4, count - 1)] * depth + k)
            out.store(r * stride + k, (words.load(i * depth + k, mask).view(I32) ^ bias_bits).view(F32))
        lost = sums[i] * (0 if columns else _COLUMN_BIAS)
        square = np.maximum(squares[i], 0).cast(I64)
        terms[r] = (square - 2 * lost if distance else lost).cast(I32).view(F32)


def _add_word_products(total: Any, x: Any, z: Any) -> Any:
    x, z = x.view(I32).spread(z.lanes), z.view(I32)
    if PER_WORD == 4:
        return total.call(_INSTRUCTION, x.llvm, z.llvm)
    x_halves, z_halves = (x.builder.bitcast(word.llvm, ir.VectorType(ir.IntType(16), 2 * z.lanes)) for word in (x, z))
    return total + x.new(x_halves).call(_INSTRUCTION, z_halves, returns=z.llvm.type)


@routine
def product(
    code: Code, rows: Reals, stride: Int, count: Int, row_terms: Reals, starts: Ints, head_ends: Ints, keys: Ints,
    index: Ints, panels: Reals, depth: Int, width: Int, column_terms: Reals, factor: Real, shift: Real, tile: Reals,
    pitch: Int, *, distance: bool, skip_zeros: bool,
) -> None:  # fmt: skip
    zero = code.full(0).view(I32)
    for r, j, total in multiply_tiles(
        code, rows, stride, count, panels, depth, width, (0, depth), zero, _add_word_products, skip_zeros
    ):
        exact = (-2 * total if distance else total) + row_terms[r].view(I32) + column_terms.load(j).view(I32)
        tile.store(r * pitch + j, factor * exact + shift)
