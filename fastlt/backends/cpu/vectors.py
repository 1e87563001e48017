"""The target processor's vector registers, and elementary functions that stay in them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core.codegen import get_host_cpu_features
from numba.core.config import CPU_FEATURES

from fastlt.backends.tracing import F32, I32, I64, LOG2_E, Value, type_suffix

# Numba's target, which NUMBA_CPU_FEATURES may narrow, decides what is generated; the host does not.
_flags = get_host_cpu_features() if CPU_FEATURES is None else CPU_FEATURES
FEATURES = frozenset(flag[1:] for flag in _flags.split(",") if flag.startswith("+"))
AVX512 = {"avx512f", "avx512dq"} <= FEATURES
REGISTER_BYTES = 64 if AVX512 else 32 if "avx2" in FEATURES else 16

# (2**f - 1) / f on [-1/2, 1/2], highest power first: Chebyshev fits, good to 8e-9 and 2e-17.
_EXP2_FLOAT32 = (
    *(1.545316294512069e-4, 1.3390863364671234e-3, 9.618082557277852e-3),
    *(5.550357114219078e-2, 0.24022650760568126, 0.6931471880262288),
)
_EXP2_FLOAT64 = (
    *(4.4549605981865186e-10, 7.072585949269223e-9, 1.0178062445845774e-7, 1.321544258792169e-6),
    *(1.525273382983612e-5, 1.540353044173605e-4, 1.3333558146416936e-3, 9.618129107606888e-3),
    *(5.55041086648216e-2, 0.24022650695910097, 0.6931471805599453),
)


def lanes_of(dtype: Any) -> int:
    return REGISTER_BYTES // np.dtype(dtype).itemsize


def _polynomial(x: Any, coefficients: Sequence[float]) -> Any:
    total = coefficients[0]
    for coefficient in coefficients[1:]:
        total = total * x + coefficient
    return total


class Vector(Value):
    """A traced CPU value. The C library's exp and log take one number at a time, so these are polynomials."""

    def _format(self) -> tuple[ir.Type, int, int]:
        """The integer type of the same width, the bits of the mantissa, and the bias of the exponent."""
        return (I32, 23, 127) if self.element == F32 else (I64, 52, 1023)

    def _avx512(self, instruction: str, operand: ir.Value) -> Any:
        name = f"llvm.x86.avx512.mask.{instruction}.{'ps' if self.element == F32 else 'pd'}.512"
        every_lane, current_rounding = ir.IntType(self.lanes)(-1), I32(4)
        return self.call(name, operand, self.llvm, every_lane, current_rounding)

    def _split_exp2(self) -> tuple[Any, Any, Any]:
        """(f, q, scale) such that 2**self = scale(1 + f * q)."""
        x: Any = self
        integer, mantissa_bits, bias = self._format()
        if AVX512 and self.lanes * (4 if self.element == F32 else 8) == 64:
            fraction = self._avx512("reduce", I32(8))  # x minus the nearest integer; 0 for an infinite x
            whole = x - fraction

            def scale(value: Any) -> Any:
                return value._avx512("scalef", whole.llvm)
        else:
            x = np.minimum(bias + 1, np.maximum(-bias, x))  # the ends give the bit patterns of 0 and infinity
            shifter = 1.5 * 2.0**mantissa_bits + bias  # adding it rounds x, and leaves the exponent in the low bits
            shifted = x + shifter
            fraction = x - (shifted - shifter)

            def scale(value: Any) -> Any:
                return value * (shifted.view(integer) << mantissa_bits).view(self.element)

        return fraction, _polynomial(fraction, _EXP2_FLOAT32 if self.element == F32 else _EXP2_FLOAT64), scale

    def exp2(self) -> Any:
        fraction, quotient, scale = self._split_exp2()
        return scale(fraction * quotient + 1)

    def expm1(self) -> Any:
        fraction, quotient, scale = (self * LOG2_E)._split_exp2()
        power = scale(self.like(1))
        return power * (fraction * quotient) + (power - 1)

    def log(self) -> Any:
        x: Any = self
        integer, mantissa_bits, _ = self._format()
        offset = self.like(math.sqrt(0.5)).view(integer)
        moved = self.view(integer) - offset
        low_bits = moved & ((1 << mantissa_bits) - 1)
        exponent = (moved - low_bits).cast(self.element) * 2.0**-mantissa_bits
        mantissa = (low_bits + offset).view(self.element)  # in [sqrt(1/2), sqrt(2))
        s = (mantissa - 1) / (mantissa + 1)
        terms = 5 if self.element == F32 else 10
        logarithm = exponent * math.log(2) + s * _polynomial(s * s, [2 / (2 * k + 1) for k in reversed(range(terms))])
        at_the_edges = np.where(x == 0, x.like(-math.inf), np.where(x > 0, x, math.nan))
        return np.where((x > 0) & (x < math.inf), logarithm, at_the_edges)

    def shuffle(self, lanes: Sequence[int], other: Value | None = None) -> Any:
        """The chosen lanes; numbers past the last lane continue into `other`."""
        second = self if other is None else other
        return self.new(self.builder.shuffle_vector(self.llvm, second.llvm, ir.VectorType(I32, len(lanes))(lanes)))

    def lane(self, index: int) -> Any:
        return self.new(self.builder.extract_element(self.llvm, I32(index)))

    def fold(self, combine: Any = np.add) -> Any:
        """All lanes combined into a scalar, by halving."""
        vector = self
        while vector.lanes > 1:
            half = vector.lanes // 2
            vector = combine(vector.shuffle(list(range(half))), vector.shuffle(list(range(half, 2 * half))))
        return vector.lane(0)

    def any(self) -> Any:
        """Whether a mask has any lane set."""
        return self.call(f"llvm.vector.reduce.or.{type_suffix(self.llvm.type)}", returns=self.element)
