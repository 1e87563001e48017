"""Linear SVMs: choosing between dual coordinate ascent and Newton's method, and running the machines in parallel."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from fastlt.backends.cpu.compiling import as_input
from fastlt.backends.cpu.linear import cholesky, epochs, fitting, lasso, losses, model
from fastlt.backends.cpu.linear.data import Data
from fastlt.backends.cpu.linear.plan import DUALITY_GAP, ITERATIONS, NEWTON_STEPS, OBJECTIVE, RECORD, Plan, Problems
from fastlt.backends.cpu.linear.reading import LANES, Form
from fastlt.backends.cpu.routines import aligned_empty
from fastlt.backends.cpu.team import Team
from fastlt.backends.interface import Matrix
from fastlt.limits import require_memory

_LARGEST_HESSIAN = 2048  # features
_JOINT_PASSES = 10  # for each of max_iter, which scikit-learn ignores for this solver
_FINEST_GAP = 1e-14
_OPERATIONS_AN_ENTRY = 60  # that the micro-kernel would do in the same time


class Options(NamedTuple):
    bias: float  # the value of the constant feature; 0 for none
    tol: float
    max_iter: int
    seed: int
    n_jobs: int | None
    report: Callable[[float], None] | None


class LinearSolution(NamedTuple):
    weights: np.ndarray  # (outputs, features + 1): the last is that of the constant feature
    objective: np.ndarray  # of each problem
    gap: np.ndarray
    iterations: np.ndarray
    converged: np.ndarray
    solver: str


def _plan(options: Options, cap: float, power: float) -> Plan:
    precision = max(min(options.tol, 1.0) ** power, _FINEST_GAP)
    return Plan(cap, precision, min(options.max_iter, 2**31), np.inf, np.inf, options.seed, 0, 0, 0, 0, 0, 0, 0)


def _zeros(height: int, width: int, purpose: str) -> np.ndarray:
    require_memory(8.0 * height * width, purpose, "Are the labels really classes?")
    out = aligned_empty(height * width, np.float64).reshape(height, width)
    out.fill(0)
    return out


@contextmanager
def _reporting(options: Options, plan: Plan, records: np.ndarray) -> Iterator[None]:
    """Compiled code keeps the records up to date, and a thread reads the progress from them."""
    if (report := options.report) is None:
        yield
        return
    finished = threading.Event()

    def follow() -> None:
        while not finished.wait(0.1):
            with np.errstate(all="ignore"):
                closed = np.log(records[:, DUALITY_GAP] / records[:, OBJECTIVE]) / np.log(plan.precision)
                report(float(np.fmax(closed, records[:, ITERATIONS] / max(1, plan.max_iter)).clip(0, 1).mean()))

    (follower := threading.Thread(target=follow, daemon=True)).start()
    try:
        yield
    finally:
        finished.set()
        follower.join()


def _solution(weights: np.ndarray, records: np.ndarray, plan: Plan, options: Options) -> LinearSolution:
    objective, gap, iterations = records[:, OBJECTIVE], np.maximum(records[:, DUALITY_GAP], 0), records[:, ITERATIONS]
    if not (np.isfinite(weights).all() and np.isfinite(objective + gap).all()):
        raise ValueError("The objective is not finite: X, y or C is too large. Scale the data, or lower C")
    # A solver that ends early has met the limit of float64, which is no failure while the gap is within tol.
    allowed = np.where(iterations < plan.max_iter, max(options.tol, 1e-7), plan.precision)
    steps = records[:, NEWTON_STEPS]
    solver = "+".join(name for name, ran in (("dual", iterations > steps), ("newton", steps > 0)) if ran.any())
    return LinearSolution(weights, objective.copy(), gap, iterations.astype(int), gap <= allowed * objective, solver)


def _strategy(data: Data, squared: bool, l1: bool, dual: bool | None) -> tuple[float, float]:
    """The passes to spend on coordinate ascent, and then on products with the Hessian, before it is formed."""
    factorising = (10 if squared else 40) * data.side**3 / (6 * LANES)
    forming = (data.height * data.outer_work + factorising) / (data.height * data.row_work)
    tall = data.height > 4 * data.side
    if data.side > _LARGEST_HESSIAN or forming > (500 if squared else 3000):
        return 0.0 if l1 or dual is False else 60.0 if squared or tall else np.inf, np.inf
    if l1:
        return 0.0, 0.0
    if dual is None:
        dual = forming > 100 and not (squared and tall)
    products_first = squared and tall and not data.form.sparse and forming > 30
    return min(max(forming / 10, 4.0), 50.0) if dual else 0.0, forming if products_first else 0.0


def solve_apart(
    X: Matrix, problems: Problems, squared: bool, l1: bool, dual: bool | None, options: Options
) -> LinearSolution:
    """A machine for each problem. `dual` says whether to begin with coordinate ascent; None decides by the cost."""
    machines, real = len(problems.positives), np.float64
    problems = Problems._make([*(as_input(array, real) for array in problems[:-1]), float(problems.epsilon)])
    with Team(options.n_jobs) as team:
        data = Data(X, options.bias, team)
        passes, implicit_passes = _strategy(data, squared, l1, dual)
        explicit = implicit_passes < np.inf
        plan = _plan(options, np.inf if squared else 1.0, 1 if l1 else 2 if squared else 1.5)._replace(
            ascent_passes=float(passes),
            implicit_passes=float(implicit_passes),
            epoch=epochs.interval_epoch(real, form=data.form) if passes else 0,
            assess=losses.assess(real),
            trial=losses.smoothed(real, moving=False),
            move=losses.smoothed(real, moving=True),
            changes=model.changes(real),
            eliminate=cholesky.eliminate(real) if explicit else 0,
        )
        if l1 and not explicit:
            epoch = epochs.interval_epoch(real, form=Form(sparse=True, single=False), lasso=True)
            plan = plan._replace(epoch=epoch, transpose=lasso.transpose(real, form=data.form))
        weights = _zeros(machines, data.side, f"A weight for each of {machines:,} classes and {data.width:,} features")
        records, norms = np.zeros((machines, RECORD)), data.squared_norms() if passes else np.empty(0)
        arguments = data.rows(explicit, implicit_passes > 0), plan, problems, norms, weights, records, data.held

        one_pass = data.height * data.row_work * _OPERATIONS_AN_ENTRY
        batch = 1 if machines < team.threads and not passes and one_pass > 1e8 else machines
        with _reporting(options, plan, records):
            for first in range(0, machines, batch):
                work = batch * one_pass * min(plan.max_iter, 100 if explicit else np.inf)
                team.run(fitting.fit_l1 if l1 else fitting.fit_l2, first, batch, *arguments, work=work)
    return _solution(weights[:, : data.width + 1], records, plan, options)


def solve_jointly(X: Matrix, labels: np.ndarray, classes: int, costs: np.ndarray, options: Options) -> LinearSolution:
    """Crammer and Singer's one problem for all classes. Every cost is positive."""
    n, blocks, purpose = len(labels), -(-classes // LANES), f"multi_class='crammer_singer' with {classes:,} classes"
    with Team(options.n_jobs) as team:
        data = Data(X, options.bias, team)
        plan = _plan(options, float(classes), 1.5)._replace(epoch=epochs.simplex_epoch(np.float64, form=data.form))
        plan = plan._replace(max_iter=_JOINT_PASSES * plan.max_iter)
        table = _zeros(n + 1, losses.FIELDS + blocks * LANES, purpose).reshape(-1)
        fields = table[: losses.FIELDS * n].reshape(-1, n)
        fields[losses.LOW], fields[losses.COST], fields[losses.CURVATURE] = labels, costs, data.squared_norms()
        table[losses.FIELDS * n + np.arange(1, n + 1) * blocks * LANES + labels] = costs
        w, records = _zeros(blocks * data.side, LANES, purpose).reshape(-1), np.zeros((1, RECORD))
        work = n * data.row_work * blocks * _OPERATIONS_AN_ENTRY * plan.max_iter
        with _reporting(options, plan, records):
            team.run(fitting.fit_jointly, data.rows(), plan, table, w, records[0], data.held, work=work)
    weights = w[: blocks * (data.width + 1) * LANES].reshape(blocks, -1, LANES).transpose(0, 2, 1)
    return _solution(weights.reshape(blocks * LANES, -1)[:classes], records, plan, options)
