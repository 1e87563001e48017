"""Block dual coordinate ascent: the one solver of every kernel SVM, on any back end.

The problem is stated in `backends.dual`. Beyond `scratch_bytes` of kernel values, memory is O(n).
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from fastlt.backends.conditioning import fits_float32, sample_rows
from fastlt.backends.dual import GROUPS, Ascent, DualProblems, DualState
from fastlt.backends.interface import Backend, KernelOverflowError, Matrix
from fastlt.formulas.kernels import DOT, Kernel, profile
from fastlt.solvers.checkpoints import Stage
from fastlt.solvers.dual_records import Resumption

_AIM = 0.9  # of the tolerance; the rest is left for rounding errors
_FLOAT32_REFINEMENTS = 2
_AUDITS = 6
_EVERY_GRADIENT = 1e300  # as a depth; infinity would meet an infinite top and give NaN
_SMALL_PROBLEM = 256  # float64 costs nothing here, and spares the audit
_THINNEST_MARGIN = 1e-6  # of the data's radius; float64 gradients cannot resolve a thinner one
_EPS32, _EPS64 = float(np.finfo(np.float32).eps), float(np.finfo(np.float64).eps)


class NotSeparableError(ValueError):
    def __init__(self) -> None:
        super().__init__(
            "the data is not separable with this kernel, or only by a margin too thin to find, so there is no hard "
            "margin (C=np.inf). Use a finite C"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()  # so that it can come back from a worker process


class Options(NamedTuple):
    tol: float | np.ndarray  # the violation to reach, for all problems or for each
    max_steps: int | None = None  # None is `step_cap`
    shrinking: bool = True
    scratch_bytes: float = 200e6
    report: Callable[[float], None] | None = None  # is told the share of the work that seems done
    stage: Stage = Stage()  # of a checkpoint


class DualSolution(NamedTuple):
    """beta and the gradient have an entry for each variable, and the rest one for each problem."""

    beta: np.ndarray
    gradient: np.ndarray
    offsets: np.ndarray  # (problems, GROUPS): the multiplier of each group's constraint; for one group, the intercept
    steps: np.ndarray
    violation: np.ndarray
    objective: np.ndarray
    gap: np.ndarray  # to the primal objective
    norm_squared: np.ndarray  # of the weight vector, with a penalised intercept's share
    precision: Any  # enough for kernel values under these coefficients


def step_cap(sizes: np.ndarray) -> np.ndarray:
    return np.maximum(10_000_000, 1000 * sizes)


def largest_kernel_value(kernel: Kernel | None, X: Matrix) -> float:
    """An estimate from a sample of rows."""
    if kernel is None:
        return float(abs(X.diagonal()).max())
    if kernel.measure != DOT or kernel.name == "sigmoid":
        return 1.0
    rows = sample_rows(X, 256).astype(np.float64)
    with np.errstate(over="ignore"):
        squares = rows.multiply(rows) if sparse.issparse(rows) else rows * rows
        return float(profile(*kernel.form, kernel.scale * squares.sum(axis=1).max() + abs(kernel.shift)))


def _norm_squared(problems: DualProblems, beta: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    norm = problems.sums(beta * (problems.linear - gradient))
    return norm + problems.intercept_weight * problems.sums(beta) ** 2 if problems.intercept_weight else norm


class _Run:
    """One batch on its way to the tolerance."""

    def __init__(
        self, state: DualState, problems: DualProblems, options: Options, precision: Any, largest: float
    ) -> None:
        self.state, self.problems, self.options, self.precision, self.largest = (
            state,
            problems,
            options,
            precision,
            largest,
        )
        self.tol = np.full(problems.count, options.tol, np.float64)
        self.target = np.maximum(_AIM * self.tol, 8 * _EPS64 * abs(problems.linear).max())
        self.steps = np.zeros(problems.count, np.int64)
        self.cap = (
            step_cap(problems.sizes) if options.max_steps is None else np.full_like(self.steps, options.max_steps)
        )
        self.hard_margin = bool(np.isinf(problems.high[0] - problems.low[0]))
        self._first_violation: np.ndarray | None = None

    def converge(self, resumption: Resumption | None = None) -> Ascent:
        """Ascend until every problem, with all of its variables, has reached its target or its cap."""
        calls = 0
        if resumption:
            resumption.resume(self.state)
            self.steps, calls = resumption.steps, resumption.calls
        while True:
            if resumption and calls:
                resumption.offer(self.state, self.steps, calls)
            ascent = self.state.ascend(self.target, self.cap - self.steps)
            self.steps += ascent.steps
            calls += 1
            self._report(ascent)
            if not ascent.can_go_on(self.target, self.cap - self.steps):
                if not self.state.restore():
                    return ascent
            elif self.hard_margin and (calls < 8 or calls % 8 == 0):
                self._stretch()
            elif self.options.shrinking:
                self.state.shrink(ascent)

    def _report(self, ascent: Ascent) -> None:
        if self.options.report:
            distance = np.log(np.maximum(ascent.violation / self.target, 1))
            self._first_violation = distance + 1 if self._first_violation is None else self._first_violation
            self.options.report(float(np.mean(1 - distance / self._first_violation)))

    def _stretch(self) -> None:
        """Scale a hard-margin beta to its best length. Pair steps alone would grow it only linearly, whereas this lets
        |w| / sum(alpha), an upper bound on any margin, fall geometrically when there is none."""
        while self.state.restore():
            pass
        problems, (beta, gradient) = self.problems, self.state.point()
        mass, norm_squared = problems.sums(problems.linear * beta), _norm_squared(problems, beta, gradient)
        if ((mass > 0) & (norm_squared <= (_THINNEST_MARGIN * mass) ** 2 * self.largest)).any():
            raise NotSeparableError
        stretch = np.repeat(
            np.divide(mass, norm_squared, out=np.ones_like(mass), where=mass > 1.01 * norm_squared), problems.sizes
        )
        self.state.move_to(stretch * beta, problems.linear - stretch * (problems.linear - gradient))

    def _promote(self) -> None:
        self.precision = np.float64
        self.state.promote()

    def audit(self, ascent: Ascent) -> Ascent:
        """Make the violation hold in float64, not just for the gradient that rounded updates have built up.

        Only gradients near top or bottom can hide a violation, so only those are recomputed, to a depth of several
        times the largest error seen. Errors scale with the steps taken, so a second pass in float32 usually ends it.
        """
        noise = self.largest * np.sqrt(self.problems.sums(self.state.point()[0] ** 2))
        noise *= _EPS32 if self.precision == np.float32 else _EPS64 * np.sqrt(1 + self.steps / self.problems.sizes)
        if (100 * noise < (1 - _AIM) * self.tol).all():
            return ascent
        depth = np.maximum(0.05 * self.tol, 2 * noise)
        for attempt in range(_AUDITS):
            while (3 * (error := self.state.refresh(ascent, depth)) > depth).any():
                depth = np.maximum(depth, 5 * error)
                if (error > self.tol).any():  # too coarse to predict with, or to trust the other gradients
                    self._promote()
                    self.state.refresh(ascent, np.full_like(depth, _EVERY_GRADIENT))
                    ascent, depth = self.state.ascend(self.target, np.zeros_like(self.steps)), 0.05 * self.tol
                    break
            after = self.state.ascend(self.target, np.zeros_like(self.steps))
            # A gradient that was not recomputed may be off by `depth`, which at worst puts it at the old extreme.
            ascent = Ascent(np.maximum(ascent.top, after.top), np.minimum(ascent.bottom, after.bottom), after.steps)
            if ((ascent.violation <= self.tol) | (self.steps >= self.cap)).all() or attempt == _AUDITS - 1:
                break
            if attempt == _FLOAT32_REFINEMENTS:
                self._promote()
            if self.options.shrinking and not self.hard_margin:
                self.state.shrink(ascent)
            ascent = self.converge()
        return ascent


def _offsets(problems: DualProblems, beta: np.ndarray, gradient: np.ndarray, ascent: Ascent) -> np.ndarray:
    """The mean gradient of a group's free variables; without any, the middle of the interval that is optimal."""
    offsets = np.zeros(problems.count * GROUPS)
    if problems.intercept_weight is not None:
        offsets[::GROUPS] = problems.intercept_weight * problems.sums(beta)
        return offsets.reshape(-1, GROUPS)
    ends = np.array([ascent.top.ravel(), ascent.bottom.ravel()])
    known = np.isfinite(ends)
    offsets = np.where(known, ends, 0).sum(axis=0) / np.maximum(1, known.sum(axis=0))
    free = np.flatnonzero((problems.low < beta) & (beta < problems.high))
    groups = np.searchsorted(problems.bounds[1:], free, side="right")
    counts = np.bincount(groups, minlength=len(offsets))
    np.divide(np.bincount(groups, gradient[free], len(offsets)), counts, out=offsets, where=counts > 0)
    return offsets.reshape(-1, GROUPS)


def _summarise(run: _Run, ascent: Ascent) -> DualSolution:
    problems, (beta, gradient) = run.problems, run.state.point()
    offsets, norm_squared = _offsets(problems, beta, gradient, ascent), _norm_squared(problems, beta, gradient)
    objective = problems.sums(problems.linear * beta) - norm_squared / 2
    excess = gradient - np.repeat(offsets.ravel(), np.diff(problems.bounds))
    if run.hard_margin:  # the primal point is the model, stretched until its worst row has margin 1
        least_margin = 1 - np.maximum.reduceat(excess * problems.linear, problems.bounds[:-1:GROUPS])
        if ((least_margin <= 0) & (run.steps >= step_cap(problems.sizes))).any():
            raise NotSeparableError
        primal = np.divide(
            norm_squared / 2, least_margin**2, out=np.full(problems.count, np.inf), where=least_margin > 0
        )
        gap = primal - objective
    else:
        gap = problems.sums(excess * (np.where(excess > 0, problems.high, problems.low) - beta))
    return DualSolution(
        beta, gradient, offsets, run.steps, ascent.violation, objective, gap, norm_squared, run.precision
    )


def float32_suffices(kernel: Kernel | None, largest: float, box_width: float, tol: float, linear: Any = 1.0) -> bool:
    """Whether float32 kernel values are in range, and their rounding errors small beside `tol`."""
    in_range = kernel is not None and fits_float32(kernel) and 1e-10 < largest < 1e10 and box_width > 1e-10
    return in_range and bool(16 * _EPS32 * max(largest * box_width, 1e-3 * np.abs(linear).max()) < tol)


def solve_dual(
    backend: Backend, kernel: Kernel | None, X: Matrix, problems: DualProblems, options: Options,
    gradient: np.ndarray | None = None,
) -> DualSolution:  # fmt: skip
    """Solve a batch of problems. Without a kernel, X is the Gram matrix. The caller checks `violation`.

    `gradient` is the one at `problems.start`, if it is known.
    """
    largest = largest_kernel_value(kernel, X)
    if not math.isfinite(largest):
        raise KernelOverflowError

    def solve(precision: Any) -> DualSolution:
        opening = problems if gradient is None else problems._replace(start=np.zeros_like(problems.start))
        resumption = Resumption(options.stage, opening, backend.name, precision)
        with backend.dual_state(kernel, X, resumption.problems, precision, options.scratch_bytes) as state:
            if gradient is not None and not options.stage.found:
                state.move_to(problems.start, gradient)
            run = _Run(state, problems, options, precision, largest)
            return _summarise(run, run.audit(run.converge(resumption)))

    widest = float(np.median(sample_rows(problems.high) - sample_rows(problems.low)))
    if len(problems.rows) > _SMALL_PROBLEM and float32_suffices(
        kernel, largest, widest, np.min(options.tol), problems.linear
    ):
        try:
            return solve(np.float32)
        except KernelOverflowError:
            pass  # a row outside the sample is too large for float32
    return solve(np.float64)
