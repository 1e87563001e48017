"""Turns the NumPy expressions of `fastlt.formulas` into LLVM instructions, for any back end."""

import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numpy.lib.mixins import NDArrayOperatorsMixin

I32, I64, F32, F64 = ir.IntType(32), ir.IntType(64), ir.FloatType(), ir.DoubleType()
LOG2_E = 1 / math.log(2)

_where: Any = np.where  # NumPy's stubs do not know that it accepts Values
_FUSE = ("contract",)  # the only liberty taken with IEEE arithmetic: a * b + c may round once
_ARITHMETIC = {  # ufunc: the instruction for floats, and for integers or masks
    "add": ("fadd", "add"),
    "subtract": ("fsub", "sub"),
    "multiply": ("fmul", "mul"),
    "divide": ("fdiv", ""),
    "floor_divide": ("", "sdiv"),  # truncates, so both operands must be non-negative
    "remainder": ("", "srem"),
    "left_shift": ("", "shl"),
    "right_shift": ("", "lshr"),  # shifts zeros in
    "bitwise_and": ("", "and_"),
    "bitwise_or": ("", "or_"),
    "bitwise_xor": ("", "xor"),
}
_COMPARISONS = {
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
    "equal": "==",
    "not_equal": "!=",
}


def type_suffix(llvm_type: ir.Type) -> str:
    """How the name of an LLVM intrinsic spells this type: f32, v16f32, ..."""
    if isinstance(llvm_type, ir.VectorType):
        return f"v{llvm_type.count}{llvm_type.element.intrinsic_name}"
    return llvm_type.intrinsic_name


class Value(NDArrayOperatorsMixin):
    """A number, or a vector of numbers, in the function being generated. Operating on it emits instructions.

    A ufunc is served by the method of the same name. A back end's subclass supplies `exp2`, `expm1` and `log`.
    """

    def __init__(self, builder: ir.IRBuilder, llvm: ir.Value) -> None:
        self.builder, self.llvm = builder, llvm

    @property
    def lanes(self) -> int:
        """The length of a vector; 0 for a scalar."""
        return getattr(self.llvm.type, "count", 0)

    @property
    def element(self) -> ir.Type:
        return self.llvm.type.element if self.lanes else self.llvm.type

    @property
    def is_float(self) -> bool:
        return self.element in (F32, F64)

    def new(self, llvm: ir.Value) -> Self:
        return type(self)(self.builder, llvm)

    def like(self, other: Any) -> Self:
        """`other`, a Python number or a Value, with this value's precision and at least its number of lanes."""
        if not isinstance(other, Value):
            other = self.new(self.element(float(other) if self.is_float else int(other)))
        return other.cast(self.element).spread(self.lanes)

    def spread(self, lanes: int) -> Self:
        """A scalar repeated in every lane; a vector as it is."""
        if self.lanes or not lanes:
            return self
        first = self.builder.insert_element(ir.VectorType(self.element, lanes)(None), self.llvm, I32(0))
        return self.new(self.builder.shuffle_vector(first, first, ir.VectorType(I32, lanes)(None)))

    def cast(self, element: ir.Type) -> Self:
        """The same number in another type. Integers are signed, and a float is truncated."""
        if element == self.element:
            return self
        if self.is_float:
            instruction = "fpext" if element == F64 else "fptrunc" if element == F32 else "fptosi"
        elif element in (F32, F64):
            instruction = "sitofp"
        else:
            instruction = "sext" if element.width > self.element.width else "trunc"
        return self.new(getattr(self.builder, instruction)(self.llvm, self._shaped(element)))

    def view(self, element: ir.Type) -> Self:
        """The same bits, read as another type of the same width."""
        return self.new(self.builder.bitcast(self.llvm, self._shaped(element)))

    def call(self, name: str, *others: ir.Value, returns: ir.Type | None = None) -> Self:
        """The external function or LLVM intrinsic `name`, applied to this value and `others`."""
        arguments = [self.llvm, *others]
        signature = ir.FunctionType(returns or self.llvm.type, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return self.new(self.builder.call(function, arguments))

    def _shaped(self, element: ir.Type) -> ir.Type:
        return ir.VectorType(element, self.lanes) if self.lanes else element

    def _alike(self, *operands: Any) -> list[Self]:
        """The operands in one type: that of the first Value among them, floats before integers."""
        values: list[Any] = [operand for operand in operands if isinstance(operand, Value)]
        if not values:
            raise TypeError("np.where needs a traced value in one of its branches, to know their precision")
        lanes = max(self.lanes, *(value.lanes for value in values))
        model = max(values, key=lambda value: value.is_float).spread(lanes)
        return [model.like(operand) for operand in operands]

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **_: Any) -> Any:
        name, builder = ufunc.__name__, self.builder
        if name == "power":
            return inputs[0].power(inputs[1])
        first, *others = self._alike(*inputs)
        operands = [value.llvm for value in (first, *others)]
        if name in _COMPARISONS:
            compare = builder.fcmp_unordered if name == "not_equal" else builder.fcmp_ordered
            return self.new((compare if first.is_float else builder.icmp_signed)(_COMPARISONS[name], *operands))
        if name in _ARITHMETIC:
            on_floats, on_integers = _ARITHMETIC[name]
            if first.is_float:
                return self.new(getattr(builder, on_floats)(*operands, flags=_FUSE))
            return self.new(getattr(builder, on_integers)(*operands))
        return getattr(first, name)(*others)

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Any:
        if function is not np.where:
            return NotImplemented
        condition, chosen, otherwise = args
        chosen, otherwise = condition._alike(chosen, otherwise)
        return self.new(self.builder.select(condition.llvm, chosen.llvm, otherwise.llvm))

    def __bool__(self) -> bool:
        raise TypeError("Python cannot branch on a traced value: use np.where")

    # These two return their second operand when either is NaN, as x86 does in one instruction.
    def maximum(self, other: Self) -> Self:
        return _where(self > other, self, other)

    def minimum(self, other: Self) -> Self:
        return _where(self < other, self, other)

    def negative(self) -> Self:
        return self.new(self.builder.fneg(self.llvm) if self.is_float else self.builder.neg(self.llvm))

    def invert(self) -> Self:
        return self ^ -1

    def absolute(self) -> Self:
        return self.call(f"llvm.fabs.{type_suffix(self.llvm.type)}")

    def sqrt(self) -> Self:
        return self.call(f"llvm.sqrt.{type_suffix(self.llvm.type)}")

    def exp2(self) -> Self:
        raise NotImplementedError

    def expm1(self) -> Self:
        raise NotImplementedError

    def log(self) -> Self:
        raise NotImplementedError

    def exp(self) -> Self:
        return (self * LOG2_E).exp2()

    def tanh(self) -> Self:
        below_zero = (-2 * abs(self)).expm1()
        negated = below_zero / (below_zero + 2)
        return _where(self < 0, negated, -negated)

    def power(self, exponent: float) -> Self:
        """This value to a constant power >= 0."""
        if exponent != int(exponent):
            return _where(self == 0, 0, (self.log() * exponent).exp())
        if exponent <= 1:
            return self if exponent else self.like(1)
        root = self.power(exponent // 2)
        return root * root * self if exponent % 2 else root * root
