"""A GPU made of NumPy: it runs the instructions that a kernel's own source emits, for all threads in lockstep.

Threads that branch apart wait for one another at the earliest instruction that any of them has yet to run. It raises
on races in shared memory, reads of unwritten shared memory, accesses that are out of bounds or misaligned, and barriers
or warp instructions that some threads miss. Fresh memory holds NaNs. It misses races in global memory.
"""

import operator
import re
from functools import cache
from types import SimpleNamespace

import numpy as np
from llvmlite import ir

from fastlt.backends.cuda.driver import Launch
from fastlt.backends.cuda.language import SHARED, WARP
from tests.cuda.emulated_memory import GlobalMemory, KernelError, SharedMemory

_DTYPES = {"i1": bool, "float": np.float32, "double": np.float64, **{f"i{n}": f"int{n}" for n in (8, 16, 32, 64)}}
_COMPARISONS = {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater}
_COMPARISONS["ge"] = np.greater_equal
_THREADS_AT_ONCE = 2**15


def _shift_right(x, bits):
    unsigned = x.dtype.str.replace("i", "u")
    return (x.view(unsigned) >> bits.view(unsigned)).view(x.dtype)


_PURE = {
    **dict.fromkeys(("add", "fadd"), np.add),
    **dict.fromkeys(("sub", "fsub"), np.subtract),
    **dict.fromkeys(("mul", "fmul"), np.multiply),
    "fdiv": np.divide,
    "sdiv": lambda x, y: (x - np.fmod(x, y)) // y,
    "srem": np.fmod,
    "shl": np.left_shift,
    "lshr": _shift_right,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "select": np.where,
    "extractelement": operator.getitem,
    "insertelement": lambda vector, value, lane: (*vector[:lane], value, *vector[lane + 1 :]),
    "__nv_ffsll": lambda x: np.bitwise_count((x ^ (x - 1)).view(np.uint64)).astype(np.int32),
    ".pragma": lambda: None,
    "max.NaN.f32": np.maximum,
    "min.NaN.f32": np.minimum,
    "div.approx.ftz.f32": np.divide,
    "sqrt.approx.f32": np.sqrt,
    "ex2.approx.ftz.f32": np.exp2,
    **{f"__nv_{name}{f}": getattr(np, name) for name in ("fabs", "sqrt", "exp2", "expm1", "log") for f in ("", "f")},
}


def _dtype(kind):
    """Of a number, a vector's elements, or an address."""
    return np.dtype(np.int64 if isinstance(kind, ir.PointerType) else _DTYPES[str(getattr(kind, "element", kind))])


def _in_program_order(entry):
    """Reverse postorder, in which a loop's exit follows its body."""
    seen, order, stack = set(), [], [(entry, False)]
    while stack:
        block, finished = stack.pop()
        if finished:
            order.append(block)
        elif block not in seen:
            seen.add(block)
            stack += [(block, True), *((o, False) for o in block.terminator.operands if isinstance(o, ir.Block))]
    return order[::-1]


def trace(kernel, capability):
    function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), kernel.parameter_types), kernel.name)
    builder = ir.IRBuilder(function.append_basic_block())
    shared_bytes = kernel.trace(builder, function.args, capability)
    builder.ret_void()
    return function, shared_bytes


class _Program:
    """A traced kernel as lists of (function, slot of the result, slots of the operands, needs the threads)."""

    def __init__(self, kernel, capability):
        function, self.shared_bytes = trace(kernel, capability)
        self.initial, self._slots = [], {}
        self.parameters = [(self._slot(argument), _dtype(argument.type)) for argument in function.args]
        order = _in_program_order(function.entry_basic_block)
        self.blocks = []
        for block in order:
            *body, end = block.instructions
            targets = [order.index(o) for o in end.operands if isinstance(o, ir.Block)] or [len(order)]
            condition = self._slot(end.operands[0]) if len(targets) == 2 else None
            self.blocks.append(([self._translate(instruction) for instruction in body], condition, targets))

    def _slot(self, value):
        if id(value) not in self._slots:
            self._slots[id(value)], constant = len(self.initial), None
            if isinstance(value, ir.GlobalVariable):
                constant = np.int64(0)
            elif isinstance(value, ir.Constant) and isinstance(value.type, ir.VectorType):
                constant = (None,) * value.type.count
            elif isinstance(value, ir.Constant):
                constant = np.array(value.constant or 0).astype(_dtype(value.type))[()]
            self.initial.append(constant)
        return self._slots[id(value)]

    def _translate(self, instruction):
        name, operands, kind = instruction.opname, instruction.operands, instruction.type
        if name == "call":
            callee, *operands = operands
            name = callee.asm.rstrip(";") if isinstance(callee, ir.InlineAsm) else callee.name
        function, on_threads = _PURE.get(name.split()[0]), False
        if name in ("icmp", "fcmp"):
            function = _COMPARISONS[instruction.op[-2:]]
        elif name in ("sext", "trunc", "fpext", "fptrunc", "sitofp", "fptosi", "ptrtoint", "inttoptr"):
            function = operator.methodcaller("astype", _dtype(kind))
        elif name == "bitcast":
            function = operator.methodcaller("view", _dtype(kind))
        elif name == "extractvalue":
            function = operator.itemgetter(*instruction.indices)
        elif name == "getelementptr":
            operands, size = (operands[0], operands[-1]), np.int64(_dtype(kind.pointee).itemsize)
            function = lambda address, index: address + index * size  # noqa: E731
        elif name == "alloca":
            function = lambda: [_dtype(kind.pointee).type(0)]  # noqa: E731
        elif name == "load" and isinstance(operands[0], ir.AllocaInstr):
            function = operator.itemgetter(0)
        elif function is None:
            function, on_threads = _threaded(name, instruction, operands), True
        return function, self._slot(instruction), [self._slot(operand) for operand in operands], on_threads


def _threaded(name, instruction, operands):
    """The function of (threads, *operands) for an instruction that is more than arithmetic."""
    if name == "store" and isinstance(operands[1], ir.AllocaInstr):
        return _Threads.assign
    if name == "load":
        space, dtype, count = operands[0].type.addrspace, _dtype(instruction.type), instruction.type.count
        return lambda threads, address: threads.load(space, address, dtype, count)
    if name == "store":
        return lambda threads, values, address: threads.store(operands[1].type.addrspace, address, values)
    if name == "atomicrmw":
        combine = {"add": operator.add, "max": max}[instruction.operation]
        return lambda threads, address, value: threads.atomic(operands[0].type.addrspace, address, value, combine)
    if name.startswith("llvm.nvvm.read.ptx.sreg."):
        return lambda threads: threads.registers[name.split("sreg.")[1]]
    if match := re.match(r"cp.async.wait_group (\d+)", name):
        return lambda threads: threads.await_copies(int(match[1]))
    if match := re.match(r"redux.sync.(\w+)", name):
        combine = {"add": np.add, "min": np.minimum, "max": np.maximum}[match[1]]
        return lambda threads, value: combine.reduce(threads.warps(value), axis=1, dtype=np.int32).repeat(WARP)
    methods = {
        "llvm.nvvm.barrier0.popc": _Threads.count_in_block,
        "llvm.nvvm.barrier0": _Threads.barrier,
        "bar.warp.sync": lambda threads: threads.shared.warp_barrier(threads._together(WARP, "warp barrier")),
        "cp.async.cg": _Threads.start_copy,
        "cp.async.commit_group": lambda threads: threads.copies.append([]),
        "shfl.sync.idx": _Threads.shuffle,
        "shfl.sync.bfly": lambda threads, value, flip: threads.shuffle(value, threads.ids % WARP ^ flip),
        "mma.sync.aligned.m16n8k8": lambda threads, *held: threads.multiply(held[:4], held[4:6], held[6:]),
        "mma.sync.aligned.m8n8k4": lambda threads, *held: threads.multiply(held[:1], held[1:2], held[2:]),
    }
    return next(method for prefix, method in methods.items() if name.startswith(prefix))


class _Threads:
    """Some blocks of a launch. A value is an array with an entry for each thread, or a scalar that they share."""

    def __init__(self, memory, program, blocks, grid, size):
        self.program, self.size, self.count = program, size, len(blocks) * size
        self.ids = np.arange(self.count, dtype=np.int32)
        self.memory, self.shared = memory, SharedMemory(len(blocks), size, program.shared_bytes)
        self.registers = {"tid.x": self.ids % size}
        for axis, index, extent in zip("xyz", np.unravel_index(blocks, grid, order="F"), grid, strict=True):
            self.registers |= {f"ctaid.{axis}": index.astype(np.int32).repeat(size), f"nctaid.{axis}": np.int32(extent)}
        self.mask, self.active, self.copies = None, self.ids, [[]]

    def run(self, arguments):
        values, blocks = list(self.program.initial), self.program.blocks
        for (slot, dtype), argument in zip(self.program.parameters, arguments, strict=True):
            values[slot] = dtype.type(argument)
        next_block = np.zeros(self.count, np.int32)
        while (here := next_block.min()) < len(blocks):
            mask = next_block == here
            self.mask, self.active = (None, self.ids) if mask.all() else (mask, self.ids[mask])
            body, condition, targets = blocks[here]
            for function, result, operands, on_threads in body:
                held = [values[operand] for operand in operands]
                values[result] = function(self, *held) if on_threads else function(*held)
            target = targets[0] if condition is None else np.where(values[condition], *targets)
            next_block = np.where(mask, target, next_block)

    def _full(self, value):
        return value if value.ndim else np.full(self.count, value)

    def _of_active(self, value):
        return self._full(value) if self.mask is None else self._full(value)[self.mask]

    def _for_all(self, values):
        if self.mask is None:
            return values
        spread = np.zeros(self.count, values.dtype)
        spread[self.mask] = values
        return spread

    def _space(self, space):
        return self.shared if space == SHARED else self.memory

    def assign(self, value, variable):
        variable[0] = value if self.mask is None else np.where(self.mask, value, variable[0])

    def load(self, space, address, dtype, count):
        values = self._space(space).read(self.active, self._of_active(address), dtype, count)
        return tuple(self._for_all(lane) for lane in values.T)

    def store(self, space, address, values):
        lanes = np.stack([self._of_active(value) for value in values], axis=1)
        self._space(space).write(self.active, self._of_active(address), lanes)

    def atomic(self, space, address, value, combine):
        cells, places = self._space(space).cells(self.active, self._of_active(address), value.dtype)
        before = np.empty(len(places), value.dtype)
        # Backwards, so that a kernel which leans on the order of its atomics gives another result.
        for i, (place, operand) in reversed(list(enumerate(zip(places, self._of_active(value), strict=True)))):
            before[i], cells[place] = cells[place], combine(cells[place], operand)
        return self._for_all(before)

    def _together(self, size, what):
        """Whether each group of `size` threads is here."""
        if self.mask is None:
            return np.ones(self.count // size, bool)
        here = self.mask.reshape(-1, size).sum(axis=1)
        if (here % size).any():
            raise KernelError(f"divergent {what}: some threads have exited or are elsewhere")
        return here > 0

    def barrier(self):
        self.shared.barrier(self._together(self.size, "barrier"))

    def count_in_block(self, flags):
        self.barrier()
        return self._full(flags).reshape(-1, self.size).sum(axis=1, dtype=np.int32).repeat(self.size)

    def warps(self, value):
        self._together(WARP, "warp instruction")
        return self._full(value).reshape(-1, WARP)

    def shuffle(self, value, lane):
        return np.take_along_axis(self.warps(value), self.warps(lane) % WARP, axis=1).ravel()

    def multiply(self, a, b, c):
        """The fragments are laid out as the PTX manual says, in 8 x 4 parts of one register each."""

        def part(value):
            value = self.warps(value).reshape(-1, 8, 4)
            return (value & -0x2000).view(np.float32).astype(float) if value.dtype == np.int32 else value

        high = len(c) // 2
        left = np.block([[part(value) for value in a[row::high]] for row in range(high)])
        product = left @ np.concatenate([part(value) for value in b], axis=2).transpose(0, 2, 1)
        parts = [product[:, 8 * (i // 2) : 8 * (i // 2) + 8, i % 2 :: 2].ravel() for i in range(len(c))]
        return tuple((part + start).astype(start.dtype) for part, start in zip(parts, c, strict=True))

    def start_copy(self, target, source, size):
        target, source, wanted = self._of_active(target), self._of_active(source), self._of_active(size) > 0
        words = np.zeros((len(target), 4), np.int32)
        words[wanted] = self.memory.read(None, source[wanted], words.dtype, 4)
        self.shared.write(self.active, target, np.full_like(words, -1))
        self.copies[-1].append((self.active, target, words))

    def await_copies(self, pending):
        """Blocks may be at different turns of a loop, so only the groups of those that are here land."""
        for group in self.copies[: -1 - pending]:
            for index, (threads, target, words) in enumerate(group):
                here = np.ones(len(threads), bool) if self.mask is None else self.mask[threads]
                self.shared.write(threads[here], target[here], words[here])
                group[index] = threads[~here], target[~here], words[~here]
            group[:] = [copy for copy in group if len(copy[0])]


_program = cache(_Program)


class Emulator(GlobalMemory):
    """Stands in for `driver.Device`, and remembers which kernels it ran."""

    ordinal, model, multiprocessors = 0, "emulator", 2

    def __init__(self, capability=(9, 0)):
        super().__init__()
        self.capability, self.kernels = capability, set()

    def launch(self, kernel, grid, *arguments):
        launch = Launch(kernel, grid, arguments)
        if max(launch.blocks[1:]) > 65535:
            raise KernelError(f"invalid grid {grid}")
        self.kernels.add(kernel)
        program, blocks = _program(kernel, self.capability), np.arange(np.prod(launch.blocks))
        step = _THREADS_AT_ONCE // kernel.threads
        with self.lock, np.errstate(all="ignore"):
            for first in range(0, len(blocks), step):
                threads = _Threads(self, program, blocks[first : first + step], launch.blocks, kernel.threads)
                threads.run(kernel.layout.unpack(launch.packed()))

    def record(self, launches):
        return SimpleNamespace(replay=lambda: [self.launch(kernel, grid, *held) for kernel, grid, held in launches])

    def synchronize(self):
        pass
