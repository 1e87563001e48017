"""Parallel loops inside compiled code, on the threads of a `Team`.

    @tasks
    def double_row(row, matrix):
        matrix[row] *= 2

    @compiled
    def double(board, matrix):
        double_row(board, len(matrix), matrix)   # runs rows 0 .. len - 1, and returns when all are done

The leader posts a loop on the team's board, in one contiguous share for each thread. A thread works through its own
share, so it meets the same data loop after loop, and then through the others'. Nobody waits for a thread that has not
claimed a task, so a late or absent helper costs nothing. A loop inside a task runs on that task's thread.
Results are the same for any number of threads as long as the cut into tasks does not depend on that number.
"""

import os
import platform
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fastlt.backends.cpu.compiling import compiled, inner
from fastlt.backends.cpu.routines import Code, Int, Ints, Pointer, Variable, address, call, routine
from fastlt.backends.tracing import I32, I64

# Slots of the board. Those that different threads write lie LINE apart, on cache lines of their own.
LINE = 16
THREADS, DISTRIBUTE, DISMISSED, CANCELLED, FAILED = range(5)
RUNNER, PAYLOAD, COUNT, BUSY = range(LINE, LINE + 4)
DONE = 2 * LINE
UNCLAIMED = 3 * LINE  # then one line a thread: how many tasks of its share are left

_X86 = platform.machine().lower() in ("x86_64", "amd64")
_FLUSH_DENORMALS = 0x8040
_SPINS_PER_YIELD = 64
_IDLE_SPINS = 1 << 16  # one or two milliseconds


def new_board(threads: int) -> np.ndarray:
    board = np.zeros(UNCLAIMED + threads * LINE, np.int64)
    board[THREADS], board[DISTRIBUTE] = threads, _distribute(np.float64)
    return board


def _external(builder: ir.IRBuilder, name: str, *arguments: ir.Value) -> None:
    signature = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _read(slot: Pointer) -> Any:
    return slot.code.integer(0).new(slot.code.builder.load_atomic(slot.llvm, "acquire", 8))


def _publish(slot: Pointer, value: Any) -> None:
    slot.code.builder.store_atomic(slot.code.integer(value).llvm, slot.llvm, "release", 8)


def _fetch_add(slot: Pointer, amount: Any) -> Any:
    amount = slot.code.integer(amount)
    return amount.new(slot.code.builder.atomic_rmw("add", slot.llvm, amount.llvm, "acq_rel"))


def _pause(code: Code, spins: Variable) -> None:
    """One turn of a busy wait. It offers the core now and then, in case the awaited thread has none."""
    spins.value = spins.value + 1
    if _X86:
        _external(code.builder, "llvm.x86.sse2.pause")
    with code.when(spins.value % _SPINS_PER_YIELD == 0):
        _external(code.builder, "SwitchToThread" if os.name == "nt" else "sched_yield")


def _run(code: Code, board: Pointer, runner: Any, payload: Any, task: Any) -> None:
    with code.when(_read(board + CANCELLED) == 0):
        function = code.builder.inttoptr(runner.llvm, ir.FunctionType(I64, [I64, I64]).as_pointer())
        with code.when(task.new(code.builder.call(function, [payload.llvm, task.llvm])) != 0):
            _publish(board + FAILED, 1)
            _publish(board + CANCELLED, 1)


def _drain(code: Code, board: Pointer, thread: Any) -> None:
    """Claim and run tasks until none is left."""
    threads, finished = board[THREADS], Variable(code.integer(0))
    for turn in code.range(0, threads):
        share = (thread + turn) % threads
        unclaimed = board + UNCLAIMED + share * LINE
        for _ in code.repeat_while(lambda: _read(unclaimed) > 0):
            left = _fetch_add(unclaimed, -1)
            # The loop's description is read only after a claim: from then on the leader cannot replace it.
            with code.when(left > 0):
                _run(code, board, board[RUNNER], board[PAYLOAD], board[COUNT] * (share + 1) // threads - left)
                finished.value = finished.value + 1
    _fetch_add(board + DONE, finished.value)


@routine
def _distribute(code: Code, board: Ints, runner: Int, payload: Int, count: Int) -> Any:
    threads = board[THREADS]
    alone = (count == 1) | (threads == 1) | (board[BUSY] != 0)
    with code.when(alone):
        for task in code.range(0, count):
            _run(code, board, runner, payload, task)
    with code.when(~alone):
        board[RUNNER], board[PAYLOAD], board[COUNT], board[BUSY], board[DONE] = runner, payload, count, 1, 0
        for share in code.range(0, threads):
            _publish(board + UNCLAIMED + share * LINE, count * (share + 1) // threads - count * share // threads)
        _drain(code, board, 0)
        spins = Variable(code.integer(0))
        for _ in code.repeat_while(lambda: _read(board + DONE) < count):
            _pause(code, spins)
        board[BUSY] = 0


@routine
def _assist(code: Code, board: Ints, thread: Int) -> None:
    spins = Variable(code.integer(0))
    for _ in code.repeat_while(lambda: (_read(board + DISMISSED) == 0) & (spins.value < _IDLE_SPINS)):
        with code.when(_read(board + UNCLAIMED + thread * LINE) > 0):
            _drain(code, board, thread)
            spins.value = 0
        _pause(code, spins)


@compiled
def _call_on_board(where: int, board: np.ndarray, thread: int) -> None:
    call(where, address(board, 0), thread)


def assistant() -> Callable[[np.ndarray, int], None]:
    """`assist(board, thread)`, which runs posted tasks until it is dismissed or has been idle for a while."""
    where = _assist(np.float64)
    if not _call_on_board.signatures:  # here, so that no helper is ever inside the compiler at a fork or at exit
        _call_on_board.compile((types.int64, types.int64[::1], types.int64))
    return lambda board, thread: _call_on_board(where, board, thread)


def _runner(context: Any, module: ir.Module, body: Any, payload_type: Any) -> ir.Function:
    """`runner(payload, task)`: unpacks the arguments, calls the body, and returns whether it raised."""
    kinds = (types.int64, *payload_type)
    body.compile(kinds)
    result = body.overloads[kinds]
    context.add_linking_libs([result.library])
    function = ir.Function(module, ir.FunctionType(I64, [I64, I64]), module.get_unique_name("runner"))
    function.linkage = "internal"
    builder = ir.IRBuilder(function.append_basic_block())
    payload = builder.load(builder.inttoptr(function.args[0], context.get_value_type(payload_type).as_pointer()))
    if _X86:  # kernel values and optimiser moments underflow all the time, and denormals cost a hundred cycles each
        saved, flushing = cgutils.alloca_once(builder, I32), cgutils.alloca_once(builder, I32)
        _external(builder, "llvm.x86.sse.stmxcsr", saved)
        builder.store(builder.or_(builder.load(saved), I32(_FLUSH_DENORMALS)), flushing)
        _external(builder, "llvm.x86.sse.ldmxcsr", flushing)
    arguments = [function.args[1], *cgutils.unpack_tuple(builder, payload)]
    status, _ = context.call_internal_no_propagate(builder, result.fndesc, result.signature, arguments)
    if _X86:
        _external(builder, "llvm.x86.sse.ldmxcsr", saved)
    builder.ret(builder.zext(status.is_error, I64))
    return function


def tasks(function: Callable[..., None]) -> Any:
    """Turn `function(task, *arguments)` into `loop(board, count, *arguments)`, for compiled code to call.

    After a cancellation or a task's exception, loops return without running: `Team.run` then raises.
    """
    body = inner(function)

    @intrinsic
    def loop(_: Any, board: Any, count: Any, *arguments: Any) -> Any:
        payload_type = types.StarArgTuple.from_types([types.unliteral(kind) for kind in arguments])

        def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
            slots = context.make_array(board)(context, builder, args[0]).data
            runner = _runner(context, builder.module, body, payload_type)
            payload = cgutils.alloca_once_value(builder, args[2])
            where = builder.load(builder.gep(slots, [I64(DISTRIBUTE)]))
            distribute = builder.inttoptr(where, ir.FunctionType(I64, [I64] * 4).as_pointer())
            builder.call(distribute, [*(builder.ptrtoint(p, I64) for p in (slots, runner, payload)), args[1]])
            return context.get_dummy_value()

        return types.void(board, types.int64, payload_type), codegen

    return loop
