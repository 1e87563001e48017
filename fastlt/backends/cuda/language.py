"""What a CUDA kernel is written with: traced numbers, pointers, control flow, and the steps that threads take together.

A kernel is a Python function that is run once, for one thread, to emit its instructions. Python loops and lists
therefore unroll into registers, and `code.range`, `code.repeat_while` and `code.when` are what happens at run time.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, Self

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from fastlt.backends.cpu import routines
from fastlt.backends.cpu.routines import Variable
from fastlt.backends.tracing import F32, F64, I32, I64, Value

WARP = 32
VECTOR_BYTES = 16  # the widest load or store
GLOBAL, SHARED = 1, 3  # address spaces
_REGISTERS = {I32: "r", I64: "l", F32: "f", F64: "d"}


def size_of(element: ir.Type) -> int:
    return 4 if element == F32 else 8 if element == F64 else element.width // 8


def element_of(dtype: str) -> ir.Type:
    return {"float32": F32, "float64": F64}.get(dtype) or ir.IntType(8 * np.dtype(dtype).itemsize)


class Scalar(Value):
    """A number held by each thread. Unlike a CPU vector it widens: int32 with int64 gives int64, and so for floats."""

    def _alike(self, *operands: Any) -> list[Self]:
        values: list[Any] = [operand for operand in operands if isinstance(operand, Value)]
        if not values:  # a choice between two literals
            values = [self.new((F32 if any(isinstance(operand, float) for operand in operands) else I32)(0))]
        model = max(values, key=lambda value: (value.is_float, size_of(value.element)))
        return [model.like(operand) for operand in operands]

    def cast(self, element: ir.Type) -> Self:
        if self.element == cgutils.bool_t != element:  # true is 1, where the signed conversion would give -1
            return self.new(self.builder.select(self.llvm, element(1), element(0)))
        return super().cast(element)

    def instruction(self, ptx: str, *others: Value) -> Any:
        """One PTX instruction on float32 operands."""
        operands = [value.llvm for value in (self, *others)]
        text = f"{ptx} {', '.join(f'${i}' for i in range(len(operands) + 1))};"
        signature = ir.FunctionType(F32, [F32] * len(operands))
        return self.new(self.builder.asm(signature, text, "=f" + ",f" * len(operands), operands, side_effect=False))

    def _library(self, name: str) -> Self:
        return self.call(f"__nv_{name}{'f' if self.element == F32 else ''}")

    def negative(self) -> Self:
        return self * -1  # NVVM has no fneg

    def maximum(self, other: Self) -> Self:
        return self.instruction("max.NaN.f32", other) if self.element == F32 else super().maximum(other)

    def minimum(self, other: Self) -> Self:
        return self.instruction("min.NaN.f32", other) if self.element == F32 else super().minimum(other)

    def absolute(self) -> Self:
        return self._library("fabs")

    def lowest_bit(self) -> Self:
        """The number of an int64's lowest set bit."""
        return self.call("__nv_ffsll", returns=I32) - 1

    # The approximate instructions are good to 2 units in the last place.
    def rough_quotient(self, divisor: Self) -> Self:
        """For a divisor between 2**-126 and 2**126."""
        return self.instruction("div.approx.ftz.f32", divisor) if self.element == F32 else self / divisor

    def sqrt(self) -> Self:
        return self.instruction("sqrt.approx.f32") if self.element == F32 else self._library("sqrt")

    def exp2(self) -> Self:
        return self.instruction("ex2.approx.ftz.f32") if self.element == F32 else self._library("exp2")

    def expm1(self) -> Self:
        return self._library("expm1")

    def log(self) -> Self:
        return self._library("log")


class Pointer:
    """An address in global or shared memory. Indexing moves one element; `load` and `store` move several at once."""

    def __init__(self, code: "Code", llvm: ir.Value, element: ir.Type) -> None:
        self.code, self.llvm, self.element = code, llvm, element

    def __add__(self, offset: Any) -> "Pointer":
        return Pointer(self.code, self.code.builder.gep(self.llvm, [self.code.integer(offset).llvm]), self.element)

    def row(self, index: Any, stride: Any) -> "Pointer":
        """self + index * stride without overflow, in one instruction. A row must be under 2 GiB."""
        builder, code = self.code.builder, self.code
        offset = code.integer(index).cast(I64) * code.integer(stride * size_of(self.element)).cast(I64)
        start = builder.bitcast(self.llvm, ir.IntType(8).as_pointer(self.llvm.type.addrspace))
        return Pointer(code, builder.bitcast(builder.gep(start, [offset.llvm]), self.llvm.type), self.element)

    def kept(self) -> "Pointer":
        """See `Code.kept`. Only for global memory."""
        address = Scalar(self.code.builder, self.code.builder.ptrtoint(self.llvm, I64))
        return pointer_to(self.code, self.code.kept(address), self.element)

    def __getitem__(self, index: Any) -> Any:
        return self.load(index, 1)[0]

    def __setitem__(self, index: Any, value: Any) -> None:
        self.store(index, [value])

    def _pieces(self, index: Any, count: int) -> Iterator[tuple[int, int, ir.Value]]:
        lanes, first = min(count, VECTOR_BYTES // size_of(self.element)), self + index
        vector = ir.VectorType(self.element, lanes).as_pointer(self.llvm.type.addrspace)
        for start in range(0, count, lanes):
            yield start, lanes, self.code.builder.bitcast((first + start).llvm, vector)

    def load(self, index: Any, count: int, when: Any = None) -> list[Any]:
        """`count` elements, a power of two, aligned to their size or to 16 bytes. Zeros unless `when` holds."""
        builder = self.code.builder
        if when is not None:
            slots = [self.code.variable(0, self.element) for _ in range(count)]
            with self.code.when(when):
                for slot, value in zip(slots, self.load(index, count), strict=True):
                    slot.value = value
            return [slot.value for slot in slots]
        values = []
        for _, lanes, place in self._pieces(index, count):
            vector = builder.load(place, align=lanes * size_of(self.element))
            values += [Scalar(builder, builder.extract_element(vector, I32(lane))) for lane in range(lanes)]
        return values

    def store(self, index: Any, values: Sequence[Any]) -> None:
        builder, model = self.code.builder, self.code.constant(0, self.element)
        for start, lanes, place in self._pieces(index, len(values)):
            vector = ir.VectorType(self.element, lanes)(ir.Undefined)
            for lane in range(lanes):
                vector = builder.insert_element(vector, model.like(values[start + lane]).llvm, I32(lane))
            builder.store(vector, place, align=lanes * size_of(self.element))

    def atomic(self, operation: str, index: Any, value: Any) -> Any:
        """Apply "add" or "max" to an integer, and return what it was. Float sums would depend on the order."""
        operand = self.code.constant(0, self.element).like(value)
        return operand.new(self.code.builder.atomic_rmw(operation, (self + index).llvm, operand.llvm, "monotonic"))


class Code(routines.Code):
    """The kernel being generated. Blocks are one-dimensional, and a whole number of warps."""

    def __init__(self, builder: ir.IRBuilder, dtype: str, threads: int, capability: tuple[int, int]) -> None:
        super().__init__(builder, dtype)
        self.capability = capability
        # Only on data-centre GPUs do three TF32 products take less time than one in float32.
        self.has_fast_tensor_cores = capability in ((8, 0), (9, 0), (10, 0))
        self.lanes = VECTOR_BYTES // size_of(self.real)
        self.threads, self.shared_bytes, self._shared_top = threads, 0, 0
        self.thread = self._register("tid.x") & ((1 << (threads - 1).bit_length()) - 1)  # tells the compiler its range
        self.lane, self.warp = self.thread & (WARP - 1), self.thread >> 5
        self.block = [self._register(f"ctaid.{axis}") for axis in "xyz"]
        self.blocks = [self._register(f"nctaid.{axis}") for axis in "xyz"]
        self._shared = ir.GlobalVariable(builder.module, ir.ArrayType(I32, 0), "fastlt_shared", SHARED)
        self._shared.align, self._shared.linkage = VECTOR_BYTES, "external"

    def _intrinsic(self, name: str, returns: ir.Type, *arguments: ir.Value) -> Any:
        signature = ir.FunctionType(returns, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, signature, f"llvm.nvvm.{name}")
        return Scalar(self.builder, self.builder.call(function, arguments))

    def _register(self, name: str) -> Any:
        return self._intrinsic(f"read.ptx.sreg.{name}", I32)

    def _assembly(self, ptx: str, results: Sequence[ir.Type], *operands: Any, memory: bool = False) -> list[Any]:
        """An instruction that stays where it is written. $0, $1, ... are its results and then its operands."""
        values = [self.integer(operand).llvm for operand in operands]
        letters = [f"={_REGISTERS[kind]}" for kind in results] + [_REGISTERS[value.type] for value in values]
        returns = ir.LiteralStructType(results) if len(results) > 1 else results[0] if results else ir.VoidType()
        signature = ir.FunctionType(returns, [value.type for value in values])
        assembly = ir.InlineAsm(signature, ptx, ",".join(letters + ["~{memory}"] * memory), side_effect=True)
        result = self.builder.call(assembly, values, attrs=("convergent",))
        parts = [self.builder.extract_value(result, i) for i in range(len(results))] if len(results) > 1 else [result]
        return [Scalar(self.builder, part) for part in parts]

    def _across_warp(self, ptx: str, *operands: Any) -> Any:
        return self._assembly(ptx, [I32], *operands)[0]

    def constant(self, number: float, element: ir.Type) -> Any:
        return Scalar(self.builder, element(number))

    def integer(self, value: Any) -> Any:
        return value if isinstance(value, Value) else self.constant(value, I32)

    def full(self, value: Any) -> Any:
        return self.constant(0, self.real).like(value)

    def variable(self, initial: Any, element: ir.Type | None = None) -> Variable:
        return Variable(initial if element is None else self.constant(0, element).like(initial))

    def range(self, start: Any, stop: Any, step: Any = 1) -> Iterator[Any]:
        index = self.variable(start, (self.integer(start) + self.integer(stop)).element)
        for _ in self.repeat_while(lambda: index.value < stop):
            yield index.value
            index.value = index.value + step

    def do_not_unroll(self) -> None:
        """At the top of a loop's body."""
        self._assembly(r".pragma \22nounroll\22;", [])  # LLVM's escape for a quotation mark

    def spread_over_grid(self, count: Any) -> Iterator[Any]:
        """A loop over `count` items, which all the threads along the grid's first axis share."""
        first = self.block[0].cast(count.element) * self.threads + self.thread
        return self.range(first, count, self.blocks[0] * self.threads)

    def shared(self, count: int, element: ir.Type | None = None) -> Pointer:
        """A new array in the block's shared memory."""
        element = element or self.real
        start = self.builder.gep(self._shared, [I32(0), I32(self._shared_top // 4)])
        self._shared_top += -(-count * size_of(element) // VECTOR_BYTES) * VECTOR_BYTES
        self.shared_bytes = max(self.shared_bytes, self._shared_top)
        return Pointer(self, self.builder.bitcast(start, element.as_pointer(SHARED)), element)

    @contextmanager
    def phase(self, condition: Any) -> Iterator[None]:
        """A branch that the whole block takes or skips. It ends in a barrier, and its shared memory is then free."""
        top = self._shared_top
        with self.when(condition):
            yield
            self.barrier()
        self._shared_top = top

    def barrier(self) -> None:
        self._intrinsic("barrier0", ir.VoidType())

    def start_copy(self, target: Pointer, source: Pointer, wanted: Any) -> None:
        """Begin to copy 16 bytes from global to shared memory, or to write zeros unless `wanted`."""
        into, out_of = (Scalar(self.builder, self.builder.ptrtoint(p.llvm, I64)) for p in (target, source))
        size = wanted.cast(I32) * VECTOR_BYTES
        self._assembly("cp.async.cg.shared.global [$0], [$1], 16, $2;", [], into.cast(I32), out_of, size, memory=True)

    def commit_copies(self) -> None:
        """Make the copies begun since the last call a group."""
        self._assembly("cp.async.commit_group;", [], memory=True)

    def await_copies(self, pending: int) -> None:
        """Wait for all but the last `pending` of this thread's groups."""
        self._assembly(f"cp.async.wait_group {pending};", [], memory=True)

    def count_in_block(self, condition: Any) -> Any:
        """A barrier that tells every thread for how many the condition holds."""
        return self._intrinsic("barrier0.popc", I32, condition.cast(I32).llvm)

    # Every lane of a warp must take part in the following.
    def warp_barrier(self) -> None:
        self._assembly("bar.warp.sync -1;", [], memory=True)

    def multiply_fragments(self, a: Sequence[Any], b: Sequence[Any], c: Sequence[Any]) -> list[Any]:
        """A (16 x 8) @ B (8 x 8) + C on the tensor cores, which read float32 operands as TF32.

        Lane 4 g + t holds A[g | g + 8, t], A[g | g + 8, t + 4]; B[t | t + 4, g]; C[g, 2 t | 2 t + 1], C[g + 8, ...].
        """
        if self.real == F64 and self.capability < (9, 0):
            ptx = "mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {$0, $1}, {$2}, {$3}, {$4, $5};"
            halves = [c[:2], c[2:]]
            for i in range(4):
                halves[i % 2] = self._assembly(ptx, [F64] * 2, a[i], b[i // 2], *halves[i % 2])
            return [*halves[0], *halves[1]]
        kinds, operands = "f64.f64.f64.f64", [*a, *b]
        if self.real == F32:
            kinds, operands = "f32.tf32.tf32.f32", [operand.view(I32) for operand in operands]
        registers = "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13}"
        return self._assembly(f"mma.sync.aligned.m16n8k8.row.col.{kinds} {registers};", [self.real] * 4, *operands, *c)

    def shuffle(self, value: Any, lane: Any, mode: str = "idx") -> Any:
        """`value` as another lane holds it: that numbered `lane`, or in mode "bfly" this lane's number ^ `lane`."""
        ptx = f"shfl.sync.{mode}.b32 $0, $1, $2, 31, -1;"
        if size_of(value.element) == 4:
            return self._across_warp(ptx, value.view(I32), lane).view(value.element)
        bits = value.view(I64)
        low, high = (self._across_warp(ptx, half.cast(I32), lane).cast(I64) for half in (bits, bits >> 32))
        return ((high << 32) | (low & 0xFFFFFFFF)).view(value.element)

    def uniform(self, value: Any) -> Any:
        """A value that all lanes have loaded alike. Knowing that, the compiler need not guard branches on it."""
        return self.shuffle(value, 0)

    def kept(self, value: Any) -> Any:
        """The same value, held in a register where the compiler would work it out again in each turn of a loop."""
        return self.shuffle(value, self.lane)

    def warp_integers(self, operation: str, value: Any) -> Any:
        """The "add", "min" or "max" of the warp's int32 values, in one instruction."""
        return self._across_warp(f"redux.sync.{operation}.s32 $0, $1, -1;", value)

    def in_any_lane(self, condition: Any) -> Any:
        return self.warp_integers("max", condition.cast(I32)) > 0

    def warp_maximum(self, value: Any) -> Any:
        """Of floats, through integers in the same order: a quarter of the time of `warp_fold`."""
        integer = I32 if value.element == F32 else I64

        def flipped(bits: Any) -> Any:
            return np.where(bits < 0, bits ^ (2 ** (integer.width - 1) - 1), bits)

        key = flipped(value.view(integer))
        if integer == I32:
            return flipped(self.warp_integers("max", key)).view(F32)
        high, lowest = (key >> 32).cast(I32), -(2**31)
        top = self.warp_integers("max", high)
        low = self.warp_integers("max", np.where(high == top, key.cast(I32) ^ lowest, lowest)) ^ lowest
        return flipped((top.cast(I64) << 32) | (low.cast(I64) & 0xFFFFFFFF)).view(F64)

    def warp_fold(self, value: Any, combine: Callable[[Any, Any], Any], lanes: int = WARP) -> Any:
        """`value` combined over each group of `lanes` neighbours, in a fixed order."""
        while lanes := lanes // 2:
            value = combine(value, self.shuffle(value, lanes, "bfly"))
        return value

    def block_fold(self, value: Any, combine: Callable[[Any, Any], Any]) -> Any:
        """`value` combined over the block, for every thread. A loop needs another barrier between two turns of it."""
        warps = self.threads // WARP
        partial = self.shared(warps, value.element)
        value = self.warp_fold(value, combine)
        with self.when(self.lane == 0):
            partial[self.warp] = value
        self.barrier()
        return self.warp_fold(partial[self.lane & (warps - 1)], combine, warps)

    def block_offsets(self, count: Any) -> tuple[Any, Any]:
        """The sum of `count` over the threads before this one, and over the whole block."""
        warps, running = self.threads // WARP, count
        for distance in (1, 2, 4, 8, 16):
            running = running + np.where(self.lane >= distance, self.shuffle(running, self.lane - distance), 0)
        totals = self.shared(warps, I32)
        with self.when(self.lane == WARP - 1):
            totals[self.warp] = running
        self.barrier()
        total = totals.load(self.lane, 1, when=self.lane < warps)[0]
        earlier = self.warp_integers("add", np.where(self.lane < self.warp, total, 0))
        return earlier + running - count, self.warp_integers("add", total)


# The kinds of a kernel's parameters. "Real" is the kernel's own precision.
# The plurals are a Pointer in the kernel, and an array or an address on the host.
Int = Annotated[Any, "value", I32]
Long = Annotated[Any, "value", I64]
Real = Annotated[Any, "value", None]
Double = Annotated[Any, "value", F64]
Reals = Annotated[Any, "pointer", None]
Doubles = Annotated[Any, "pointer", F64]
Ints = Annotated[Any, "pointer", I32]
Longs = Annotated[Any, "pointer", I64]
Address = Annotated[Any, "value", I64]  # of elements whose type is an option: see `pointer_to`


def pointer_to(code: Code, address: Any, element: ir.Type) -> Pointer:
    return Pointer(code, code.builder.inttoptr(address.llvm, element.as_pointer(GLOBAL)), element)
