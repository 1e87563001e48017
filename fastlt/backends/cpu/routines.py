"""Vector routines: Python functions that are traced into machine code, and that compiled loops call by address.

    @routine
    def scale(code: Code, x: Reals, count: Int, factor: Real, *, square: bool) -> None:
        for i, mask in code.vectors(count):
            value = x.load(i, mask) * factor
            x.store(i, value * value if square else value, mask)

    where = scale(np.float32, square=True)       # in Python: generate it, or load it from the cache
    call(where, address(x, 5), len(x) - 5, 2.0)  # in compiled code

Python loops unroll and keyword options fold away, so a routine is specialised without recompiling its callers. As a
function of its own, it also keeps its accumulators in registers, which an inlined micro-kernel does not.
Nothing checks a call against the routine's parameters: their order and kinds must match.
"""

import hashlib
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import cache, wraps
from typing import Annotated, Any, get_args

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fastlt.backends.cpu.compiling import compiled, inner
from fastlt.backends.cpu.vectors import Vector, lanes_of
from fastlt.backends.tracing import F32, F64, I32, I64, type_suffix

CACHE_LINE = 64


class Pointer:
    """An address in a routine. Indexing reads or writes a scalar; `load` and `store` move a vector."""

    def __init__(self, code: "Code", llvm: ir.Value, element: ir.Type) -> None:
        self.code, self.llvm, self.element = code, llvm, element

    def __add__(self, offset: Any) -> "Pointer":
        return Pointer(self.code, self.code.builder.gep(self.llvm, [self.code.integer(offset).llvm]), self.element)

    def __getitem__(self, index: Any) -> Any:
        return Vector(self.code.builder, self.code.builder.load((self + index).llvm))

    def __setitem__(self, index: Any, value: Any) -> None:
        self.code.builder.store(self.code.constant(0, self.element).like(value).llvm, (self + index).llvm)

    def _vector_at(self, index: Any) -> tuple[Any, Any]:
        zeros = self.code.constant(0, self.element).spread(self.code.lanes)
        return zeros, zeros.new(self.code.builder.bitcast((self + index).llvm, zeros.llvm.type.as_pointer()))

    def load(self, index: Any = 0, mask: Any = None) -> Any:
        """`code.lanes` elements. Lanes outside `mask` are not read, and give zero."""
        zeros, place = self._vector_at(index)
        if mask is None:
            return zeros.new(self.code.builder.load(place.llvm, align=1))
        name = f"llvm.masked.load.{type_suffix(zeros.llvm.type)}.p0"
        return place.call(name, I32(1), mask.llvm, zeros.llvm, returns=zeros.llvm.type)

    def store(self, index: Any, value: Any, mask: Any = None) -> None:
        zeros, place = self._vector_at(index)
        if mask is None:
            self.code.builder.store(zeros.like(value).llvm, place.llvm, align=1)
        else:
            name = f"llvm.masked.store.{type_suffix(zeros.llvm.type)}.p0"
            zeros.like(value).call(name, place.llvm, I32(1), mask.llvm, returns=ir.VoidType())

    def prefetch(self, index: Any) -> None:
        """Start bringing this element's cache line in. The address need not be valid."""
        place = Vector(self.code.builder, self.code.builder.bitcast((self + index).llvm, cgutils.voidptr_t))
        for_reading, into_every_level, data_cache = I32(0), I32(3), I32(1)
        place.call("llvm.prefetch.p0", for_reading, into_every_level, data_cache, returns=ir.VoidType())


class Variable:
    """A value that a traced loop or branch may change."""

    def __init__(self, initial: Vector) -> None:
        self._initial = initial
        self._slot = cgutils.alloca_once_value(initial.builder, initial.llvm)

    @property
    def value(self) -> Any:
        return self._initial.new(self._initial.builder.load(self._slot))

    @value.setter
    def value(self, value: Any) -> None:
        self._initial.builder.store(self._initial.like(value).llvm, self._slot)


class Code:
    """The routine being generated: its precision, constants and control flow."""

    def __init__(self, builder: ir.IRBuilder, dtype: str) -> None:
        self.builder = builder
        self.real = {"float32": F32, "float64": F64}[dtype]
        self.lanes = lanes_of(dtype)

    def constant(self, number: float, element: ir.Type) -> Any:
        return Vector(self.builder, element(number))

    def integer(self, value: Any) -> Any:
        return self.constant(0, I64).like(value)

    def full(self, value: Any) -> Any:
        """A vector of the routine's precision with `value` in every lane."""
        return self.constant(0, self.real).like(value).spread(self.lanes)

    def lane_numbers(self) -> Any:
        """0, 1, 2, ... as integers as wide as the routine's floats."""
        element = I32 if self.real == F32 else I64
        return Vector(self.builder, ir.VectorType(element, self.lanes)(list(range(self.lanes))))

    def range(self, start: Any, stop: Any, step: Any = 1) -> Iterator[Any]:
        """A loop at run time. Its Python body runs once, so it must not `break`."""
        bounds = [self.integer(bound).llvm for bound in (start, stop, step)]
        with cgutils.for_range_slice(self.builder, *bounds) as (index, _):
            yield Vector(self.builder, index)

    def repeat_while(self, condition: Callable[[], Any]) -> Iterator[None]:
        test, body, end = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().llvm, body, end)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(end)

    def when(self, condition: Any) -> AbstractContextManager[Any]:
        return self.builder.if_then(condition.llvm)

    def vectors(self, count: Any) -> Iterator[tuple[Any, Any]]:
        """(offset, mask) over `count` elements: a loop of whole vectors with no mask, then the ragged end."""
        whole = count & -self.lanes
        for offset in self.range(0, whole, self.lanes):
            yield offset, None
        with self.when(whole < count):
            yield whole, self.lane_numbers() < count - whole


# The kinds of a routine's parameters. "Real" is the routine's own precision.
Int = Annotated[Any, "value", I64]
Real = Annotated[Any, "value", None]
Double = Annotated[Any, "value", F64]
Reals = Annotated[Pointer, "pointer", None]
Doubles = Annotated[Pointer, "pointer", F64]
Ints = Annotated[Pointer, "pointer", I64]
Int32s = Annotated[Pointer, "pointer", I32]

_generators: dict[str, Callable[[ir.Module], ir.Function]] = {}


def _trace(body: Callable[..., Any], name: str, dtype: str, options: dict[str, Any], module: ir.Module) -> ir.Function:
    _, *parameters = (p for p in inspect.signature(body).parameters.values() if p.kind != p.KEYWORD_ONLY)
    kinds = [get_args(parameter.annotation)[1:] for parameter in parameters]
    passed_as = [F64 if form == "value" and element != I64 else I64 for form, element in kinds]
    function = ir.Function(module, ir.FunctionType(I64, passed_as), name)
    function.linkage = "internal"
    code = Code(ir.IRBuilder(function.append_basic_block()), dtype)
    arguments: list[Any] = []
    for raw, (form, element) in zip(function.args, kinds, strict=True):
        element = element or code.real
        if form == "pointer":
            arguments.append(Pointer(code, code.builder.inttoptr(raw, element.as_pointer()), element))
        else:
            arguments.append(Vector(code.builder, raw).cast(element))
    result = body(code, *arguments, **options)
    code.builder.ret(code.integer(0 if result is None else result).llvm)
    return function


@intrinsic(prefer_literal=True)
def _generate(_: Any, name: Any) -> Any:
    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return builder.ptrtoint(_generators[name.literal_value](builder.module), I64)

    return types.int64(name), codegen


@cache
def _locator(name: str) -> Any:
    """A compiled function that holds the routine and returns its address. `cache` keeps that code alive."""

    def locate() -> int:
        return _generate(name)

    locate.__name__ = locate.__qualname__ = f"locate_{name}"
    return compiled(locate)


def routine(body: Callable[..., Any]) -> Callable[..., int]:
    """Turn `body(code, *parameters, **options)` into `address_of(dtype, **options)`. It may return an integer.

    Options must be hashable, and their repr must identify them from one process to the next.
    """

    @cache
    @wraps(body)
    def address_of(dtype: Any, **options: Any) -> int:
        precision = np.dtype(dtype).name
        identity = repr((body.__module__, precision, sorted(options.items())))
        name = f"{body.__name__}_{hashlib.sha256(identity.encode()).hexdigest()[:12]}"
        _generators[name] = lambda module: _trace(body, name, precision, options, module)
        return _locator(name)()

    return address_of


@intrinsic
def call(_: Any, where: Any, *arguments: Any) -> Any:
    """Call the routine at `where`. An array stands for the address of its first element."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        passed = []
        for kind, value in zip(arguments, cgutils.unpack_tuple(builder, args[1]), strict=True):
            if isinstance(kind, types.Array):
                passed.append(builder.ptrtoint(context.make_array(kind)(context, builder, value).data, I64))
            else:
                wide = types.float64 if isinstance(kind, types.Float) else types.int64
                passed.append(context.cast(builder, value, kind, wide))
        function_type = ir.FunctionType(I64, [value.type for value in passed])
        return builder.call(builder.inttoptr(args[0], function_type.as_pointer()), passed)

    return types.int64(types.int64, types.StarArgTuple.from_types(arguments)), codegen


@intrinsic
def address(_: Any, array: Any, *indices: Any) -> Any:
    """Where `array[indices]` starts. Unlike a slice it counts no reference, so `array` must be used again later."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        fields = context.make_array(array)(context, builder, args[0])
        place = builder.ptrtoint(fields.data, I64)
        for axis, (kind, index) in enumerate(zip(indices, cgutils.unpack_tuple(builder, args[1]), strict=True)):
            step = builder.extract_value(fields.strides, axis)
            place = builder.add(place, builder.mul(context.cast(builder, index, kind, types.int64), step))
        return place

    return types.int64(array, types.StarArgTuple.from_types(indices)), codegen


@intrinsic
def keep_alive(_: Any, *arrays: Any) -> Any:
    """A last use: Numba frees an array right after its last mention, even if its `address` is still wanted."""
    return types.void(types.StarArgTuple.from_types(arrays)), lambda context, *_: context.get_dummy_value()


def aligned_empty(count: int, dtype: Any) -> np.ndarray:
    """An uninitialised array that starts on a cache line; a vector that straddles two loads at half the rate."""
    spare = np.empty(count + CACHE_LINE, dtype)
    first = (-spare.ctypes.data % CACHE_LINE) // spare.itemsize
    return spare[first : first + count]


@inner
def scratch(count: int, dtype: Any) -> np.ndarray:
    """`aligned_empty` for compiled code."""
    spare = np.empty(count + CACHE_LINE, dtype)
    first = (-address(spare, 0) % CACHE_LINE) // spare.itemsize
    return spare[first : first + count]
