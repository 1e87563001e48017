"""The compiled entry points: each machine is a task, and one that runs alone shares its passes among the threads.

They take `held`, the arrays behind the header, so that a call that outlives an interrupt keeps them alive.
"""

from typing import Any

import numpy as np

from fastlt.backends.cpu.compiling import compiled, inner
from fastlt.backends.cpu.linear.ascent import ascend
from fastlt.backends.cpu.linear.lasso import lasso
from fastlt.backends.cpu.linear.losses import COST, CURVATURE, FIELDS, HIGH, LOW
from fastlt.backends.cpu.linear.newton import newton
from fastlt.backends.cpu.linear.passes import Rows
from fastlt.backends.cpu.linear.plan import DUALITY_GAP, ITERATIONS, OBJECTIVE, Plan, Problems
from fastlt.backends.cpu.routines import call
from fastlt.backends.cpu.tasks import tasks


@inner
def _table(problems: Problems, machine: int) -> np.ndarray:
    targets, positive = problems.targets, problems.positives[machine]
    table = np.zeros((FIELDS, len(targets)))
    for row in range(len(targets)):
        inside = targets[row] == positive
        cost = problems.costs[row] * problems.factors[machine, np.int64(inside)]
        low, high = 1.0 if inside else -np.inf, np.inf if inside else -1.0
        if positive < 0:
            low, high = targets[row] - problems.epsilon, targets[row] + problems.epsilon
        if cost == 0:  # no score is ever outside this interval
            low, high, cost = -np.inf, np.inf, 1.0
        table[LOW, row], table[HIGH, row], table[COST, row] = low, high, cost
    return table


@tasks
def _l2_machine(
    task: int, board: np.ndarray, first: int, rows: Rows, plan: Plan, problems: Problems, norms: np.ndarray,
    weights: np.ndarray, records: np.ndarray,
) -> None:  # fmt: skip
    table, w, record = _table(problems, first + task), weights[first + task], records[first + task]
    if plan.ascent_passes:
        for row in range(len(norms)):
            table[CURVATURE, row] = norms[row]
        ascend(board, rows.header, plan, table.reshape(-1), rows.height, w, record)
        if not record[DUALITY_GAP] > plan.precision * record[OBJECTIVE] or record[ITERATIONS] >= plan.max_iter:
            return
    newton(board, rows, plan, table, w, record)


@compiled
def fit_l2(
    board: np.ndarray, first: int, count: int, rows: Rows, plan: Plan, problems: Problems, norms: np.ndarray,
    weights: np.ndarray, records: np.ndarray, held: Any,
) -> None:  # fmt: skip
    _l2_machine(board, count, board, first, rows, plan, problems, norms, weights, records)


@tasks
def _l1_machine(
    task: int, board: np.ndarray, first: int, rows: Rows, plan: Plan, problems: Problems, weights: np.ndarray,
    records: np.ndarray,
) -> None:  # fmt: skip
    lasso(board, rows, plan, _table(problems, first + task), weights[first + task], records[first + task])


@compiled
def fit_l1(
    board: np.ndarray, first: int, count: int, rows: Rows, plan: Plan, problems: Problems, norms: np.ndarray,
    weights: np.ndarray, records: np.ndarray, held: Any,
) -> None:  # fmt: skip
    _l1_machine(board, count, board, first, rows, plan, problems, weights, records)


@compiled
def fit_jointly(
    board: np.ndarray, rows: Rows, plan: Plan, table: np.ndarray, w: np.ndarray, record: np.ndarray, held: Any
) -> None:
    ascend(board, rows.header, plan, table, rows.height, w, record)


@compiled
def fill_norms(where: int, rows: Rows, out: np.ndarray) -> None:
    call(where, rows.header, rows.height, out)
