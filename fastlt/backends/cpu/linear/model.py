"""The quadratic model of the loss on a working set of rows, kept up to date from the rows that change."""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from fastlt.backends.cpu.compiling import inner
from fastlt.backends.cpu.linear.losses import BETA, COUNTED, CURVATURE, FIELDS, SPARE, SUMS
from fastlt.backends.cpu.linear.passes import PACKED_ROWS, Rows, add_rows
from fastlt.backends.cpu.linear.plan import Plan
from fastlt.backends.cpu.routines import Code, Doubles, Int, Ints, Variable, call, routine, scratch
from fastlt.backends.tracing import type_suffix


class Model(NamedTuple):
    table: np.ndarray  # (FIELDS, rows): the working set, at the front
    members: np.ndarray  # its rows
    combination: np.ndarray  # sum_i beta_i x_i, over all rows
    hessian: np.ndarray  # sum_i COUNTED_i x_i x_i^T, if it is explicit
    picked: np.ndarray  # a list of rows,
    amounts: np.ndarray  # and a number for each
    sums: np.ndarray


@inner
def zeros(count: int) -> np.ndarray:
    out = scratch(count, np.float64)
    out.fill(0)
    return out


@inner
def new_model(rows: Rows, plan: Plan) -> Model:
    n, entries = rows.height, rows.side * (rows.side + 2 * PACKED_ROWS) if plan.implicit_passes < np.inf else 0
    table, members, picked = np.empty((FIELDS, n)), np.empty(n, np.int64), np.empty(n, np.int64)
    return Model(table, members, zeros(rows.side), zeros(entries), picked, np.empty(n), zeros(SUMS))


@routine
def changes(code: Code, members: Ints, count: Int, new: Doubles, old: Doubles, picked: Ints, amounts: Doubles) -> Any:
    """List where and by how much `new` differs from `old`, which then catches up. Returns the list's length."""
    found = Variable(code.integer(0))
    for k, mask in code.vectors(count):
        value = new.load(k, mask)
        change = value - old.load(k, mask)
        with code.when((change != 0).any()):
            old.store(k, value, mask)
            for out, values in ((picked, members.load(k, mask)), (amounts, change)):
                name = f"llvm.masked.compressstore.{type_suffix(values.llvm.type)}"
                values.call(name, (out + found.value).llvm, (change != 0).llvm, returns=ir.VoidType())
            ones: Any = np.where(change != 0, code.integer(1), 0)
            found.value = found.value + ones.fold()
    return found.value


@inner
def move(board: np.ndarray, rows: Rows, plan: Plan, model: Model, count: int, sigma: float, step: float) -> None:
    """Move the scores by `step` times SPARE, and let beta and the combination follow."""
    call(plan.move, model.table, rows.height, count, sigma, plan.cap, step, model.sums)
    found = call(plan.changes, model.members, count, model.table[SPARE], model.table[BETA], model.picked, model.amounts)
    add_rows(
        board, rows.combine, rows.header, rows.row_work, model.picked[:found], model.amounts, found, model.combination
    )


@inner
def list_curved(plan: Plan, model: Model, count: int) -> int:
    """List the rows that make up the Hessian, and return their number."""
    nothing = model.table[COUNTED, :count]
    nothing.fill(0)
    curved = call(plan.changes, model.members, count, model.table[CURVATURE], nothing, model.picked, model.amounts)
    nothing.fill(0)
    return curved


@inner
def update_hessian(board: np.ndarray, rows: Rows, plan: Plan, model: Model, count: int) -> None:
    curvature, counted, curved, changed = model.table[CURVATURE], model.table[COUNTED], 0, 0
    for k in range(count):
        curved += curvature[k] != 0
        changed += curvature[k] != counted[k]
    if changed >= curved:
        counted[:count].fill(0)
        model.hessian.fill(0)
    found = call(plan.changes, model.members, count, curvature, counted, model.picked, model.amounts)
    add_rows(
        board, rows.outer, rows.header, rows.outer_work, model.picked[:found], model.amounts, rows.side, model.hessian
    )
