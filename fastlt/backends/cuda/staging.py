"""How the operands of a product travel from global memory, through a ring of shared buffers, into registers.

With L numbers to 16 bytes, the unit is a fragment of L lines by L terms, which is L vector reads whichever way round
the operand is stored. A band is 8 fragments high and a slab is 4 deep, as the tensor cores deal them to a warp.
"""

import operator
from typing import Any, NamedTuple

import numpy as np

from fastlt.backends.cuda.language import Code, Pointer

BAND, SLAB = 8, 4  # in fragments


class Operand(NamedTuple):
    """A matrix of `count` lines. Term k of line i is at i * stride + k, or if `transposed` at k * stride + i.

    The stride is a multiple of 16 bytes, and zeros pad a line's terms to that. With `picks`, which a transposed
    operand cannot have, line i is line picks[i] in memory.
    """

    data: Pointer
    stride: Any
    count: Any
    transposed: bool = False
    picks: Pointer | None = None

    def locate(self, line: Any) -> Any:
        """Where in memory a line is. Those past the end repeat the last."""
        line = np.minimum(line, self.count - 1)
        return line if self.picks is None else self.picks[line]


def first_line(fragment: Any, lanes: int) -> Any:
    """Where a band's fragment starts. This order makes the columns of four neighbouring threads contiguous."""
    return ((fragment >> 1) + (fragment & 1) * 4) * lanes


class Ring:
    """`stages` buffers, each of `lines` lines by `slabs` slabs. The layouts keep every read free of bank conflicts."""

    def __init__(self, code: Code, operand: Operand, lines: int, slabs: int, stages: int) -> None:
        self.code, self.operand, self.lines, self.slabs = code, operand, lines, slabs
        self.slab_size = SLAB * code.lanes * (lines + (code.lanes if operand.transposed else 1))
        self.buffers = code.shared(stages * slabs * self.slab_size)
        vectors = lines * slabs * SLAB
        assert vectors % code.threads == 0 and code.threads % (BAND * SLAB * slabs) == 0
        assert not operand.transposed or code.threads % lines == 0
        # A thread's vectors lie at constant distances from its first, which saves a register for each.
        first = self._plan(code.thread)
        self._copies = [tuple(map(operator.add, first, self._plan(v))) for v in range(0, vectors, code.threads)]

    def _plan(self, vector: Any) -> tuple[Any, Any, Any]:
        """The line and term at which a vector starts, and its place in a buffer."""
        lanes = self.code.lanes
        if self.operand.transposed:
            term, line = vector // (self.lines // lanes), vector % (self.lines // lanes) * lanes
            slab, quad = term // (SLAB * lanes), term // lanes % SLAB
            return line, term, slab * self.slab_size + self._row(quad, term % lanes) + line
        slot, slab, quad = vector // (SLAB * self.slabs), vector // SLAB % self.slabs, vector % SLAB
        band, within, fragment = slot // (BAND * lanes), slot // BAND % lanes, slot % BAND
        line = band * BAND * lanes + first_line(fragment, lanes) + within
        place = slab * self.slab_size + (slot * SLAB + (quad ^ (fragment >> 1))) * lanes
        return line, (slab * SLAB + quad) * lanes, place

    def _row(self, quad: Any, within: Any) -> Any:
        return (within * SLAB + quad) * (self.lines + self.code.lanes)

    def sources(self, first: Any) -> list[Any]:
        """The lines that this thread copies from, for the tile that starts at line `first`."""
        operand = self.operand
        if operand.transposed:
            return [np.minimum(first + line, (operand.count - 1) & -self.code.lanes) for line, _, _ in self._copies]
        return [operand.locate(first + line) for line, _, _ in self._copies]

    def fill(self, stage: Any, sources: list[Any], start: Any, stop: Any) -> None:
        """Start copying the terms from `start` on, with zeros from `stop` on."""
        operand, buffer = self.operand, self.buffers + stage * (self.slabs * self.slab_size)
        for line, (_, offset, place) in zip(sources, self._copies, strict=True):
            term = start + offset
            major, minor = (term, line) if operand.transposed else (line, term)
            self.code.start_copy(buffer + place, (operand.data + minor).row(major, operand.stride), term < stop)

    def read(self, stage: Any, slab: Any, band: Any, fragment: Any, quad: Any) -> list[list[Any]]:
        """values[line][term] of one fragment."""
        lanes = self.code.lanes
        start = self.buffers + (stage * self.slabs + slab) * self.slab_size
        if self.operand.transposed:
            start = start + (self._row(quad, 0) + first_line(fragment, lanes)) + band * BAND * lanes
            terms = [start.load(self._row(0, term), lanes) for term in range(lanes)]
            return [list(line) for line in zip(*terms, strict=True)]
        start = start + (fragment * SLAB + (quad ^ (fragment >> 1))) * lanes + band * BAND * lanes * SLAB * lanes
        return [start.load(line * BAND * SLAB * lanes, lanes) for line in range(lanes)]
