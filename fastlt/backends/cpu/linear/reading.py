"""How a routine reads one row, dense or sparse, in float32 or float64. All arithmetic is in float64."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from fastlt.backends.cpu.routines import CACHE_LINE, Code, Pointer, Variable
from fastlt.backends.cpu.vectors import lanes_of
from fastlt.backends.tracing import F32, F64, I32, I64

LANES = lanes_of(np.float64)
# A matrix is described by a header of integers: three addresses, a count, and the bits of a float.
VALUES, FEATURES, STARTS, WIDTH, BIAS = range(5)
_PREFETCHED_LINES = 32  # of a longer row; the processor then sees the stream by itself


class Form(NamedTuple):
    sparse: bool
    single: bool


def _sum(code: Code, start: Any, stop: Any, step: int, term: Callable[[Any], Any], first: Any) -> Any:
    """first + the terms, in four chains so that no addition waits for the one before."""
    totals = [Variable(first), *(Variable(first.like(0)) for _ in range(3))]
    whole = start + ((stop - start) & (-4 * step))
    for k in code.range(start, whole, 4 * step):
        for chain, total in enumerate(totals):
            total.value = total.value + term(k + chain * step)
    for k in code.range(whole, stop, step):
        totals[0].value = totals[0].value + term(k)
    return (totals[1].value + totals[2].value) + totals[3].value + totals[0].value


class Reader:
    """Every row ends with one more feature, of value `bias`. Weights are padded with zeros to whole vectors."""

    def __init__(self, code: Code, header: Pointer, form: Form) -> None:
        def pointer(slot: int, element: Any) -> Pointer:
            return Pointer(code, code.builder.inttoptr(header[slot].llvm, element.as_pointer()), element)

        self.code, self.form = code, form
        self.values = pointer(VALUES, F32 if form.single else F64)
        self.features, self.starts = pointer(FEATURES, I32), pointer(STARTS, I64)
        self.width, self.bias = header[WIDTH], header[BIAS].view(F64)
        self._whole = self.width & -LANES

    def span(self, row: Any) -> tuple[Any, Any]:
        if self.form.sparse:
            return self.starts[row], self.starts[row + 1]
        return row * self.width, (row + 1) * self.width

    def entry(self, k: Any, start: Any) -> tuple[Any, Any]:
        return self.features[k].cast(I64) if self.form.sparse else k - start, self.values[k].cast(F64)

    def entries(self, row: Any) -> Iterator[tuple[Any, Any]]:
        """(feature, value), one at a time."""
        start, stop = self.span(row)
        for k in self.code.range(start, stop):
            yield self.entry(k, start)
        yield self.width, self.bias

    def total(self, row: Any, term: Callable[[Any, Any], Any]) -> Any:
        """The sum of term(feature, value) over the entries."""
        start, stop = self.span(row)
        return _sum(self.code, start, stop, 1, lambda k: term(*self.entry(k, start)), term(self.width, self.bias))

    def _vector(self, row: Any, offset: Any) -> Any:
        return self.values.load(row * self.width + offset).cast(F64)

    def _last_vector(self, row: Any) -> Any:
        lanes, left = self.code.lane_numbers(), self.width - self._whole
        values = self.values.load(row * self.width + self._whole, lanes < left).cast(F64)
        return np.where(lanes == left, self.bias, values)

    def dot(self, row: Any, weights: Pointer | None) -> Any:
        """With the row itself if `weights` is None."""
        if self.form.sparse:
            return self.total(row, lambda feature, x: x * (weights[feature] if weights else x))

        def term(offset: Any, x: Any) -> Any:
            return x * (weights.load(offset) if weights else x)

        last = term(self._whole, self._last_vector(row))
        return _sum(self.code, 0, self._whole, LANES, lambda k: term(k, self._vector(row, k)), last).fold()

    def scatter(self, start: Any, stop: Any, scale: Any, out: Pointer, power: int = 1) -> None:
        """`add` for the end of a sparse row. Its features differ, so four loads can go before their stores."""
        whole = start + ((stop - start) & -4)
        for first, last, size in ((start, whole, 4), (whole, stop, 1)):
            for k in self.code.range(first, last, size):
                entries = [self.entry(k + step, start) for step in range(size)]
                for feature, total in [(feature, out[feature] + scale * x**power) for feature, x in entries]:
                    out[feature] = total
        out[self.width] = out[self.width] + scale * self.bias**power

    def add(self, row: Any, scale: Any, out: Pointer, power: int = 1) -> None:
        """out += scale * row ** power."""
        if self.form.sparse:
            self.scatter(*self.span(row), scale, out, power)
            return
        for k in self.code.range(0, self._whole, LANES):
            out.store(k, out.load(k) + scale * self._vector(row, k) ** power)
        out.store(self._whole, out.load(self._whole) + scale * self._last_vector(row) ** power)

    def prefetch(self, row: Any) -> None:
        start, stop = self.span(row)
        line = CACHE_LINE // (4 if self.form.single else 8)
        length = np.minimum(stop - start + line - 1, _PREFETCHED_LINES * line)
        if not self.form.sparse:
            for k in self.code.range(start, start + length, line):
                self.values.prefetch(k)
            return
        for k in self.code.range(start, start + length, 32):  # one turn for any short row, which is predictable
            for offset in range(0, 32, line):
                self.values.prefetch(k + offset)
            for offset in range(0, 32, CACHE_LINE // 4):
                self.features.prefetch(k + offset)
