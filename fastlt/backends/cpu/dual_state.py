"""The CPU's `DualState`: a stack of ever smaller sets of variables, of which the last is in play."""

import math
from typing import Any

import numpy as np

from fastlt.backends.cpu import pair_steps, working_set
from fastlt.backends.cpu.dual_rounds import Products, Rounds, Variables, add_products, ascend
from fastlt.backends.cpu.grid import Grid
from fastlt.backends.cpu.rows import Encoded, Layout
from fastlt.backends.cpu.stored_gram import Source, StoredGram
from fastlt.backends.cpu.team import Team
from fastlt.backends.cpu.tiles import plan_look_ups, plan_tiles, with_linear_products
from fastlt.backends.dual import GROUPS, Ascent, DualProblems
from fastlt.backends.interface import KernelOverflowError, Matrix
from fastlt.formulas.kernels import Kernel

_ROUNDS = 3  # a call; the solver may shrink between calls
_WHOLE_SIZE = 1280  # up to here, one Gram block of the whole problem costs less than rounds of smaller ones
_SIZE_RANGE = (128, 2048)
_BYTES_A_VARIABLE = 200  # of state, with the copies that shrinking makes
_SHRINK_TO = 0.8  # or less of the variables, else copying them does not pay


class CpuDualState:
    def __init__(
        self, kernel: Kernel | None, X: Matrix, problems: DualProblems, precision: Any, scratch_bytes: float, team: Team
    ) -> None:
        self._team, self._problems, self._scratch_bytes = team, problems, scratch_bytes
        self._kernel, self._X = kernel, X
        self._encoded: tuple[Layout | Grid, Encoded] | None = None
        self._compute_in(precision)
        self._spent = 0.0  # kernel values, roughly
        self._groups = problems.groups
        # Each entry is a set that was shrunk, as it stood then, and the positions in it that stayed in play.
        self._set_aside: list[tuple[Variables, np.ndarray]] = []
        self._chosen = np.zeros(len(problems.rows), np.int32)
        self._newcomers = np.empty((problems.count, _SIZE_RANGE[1] // 2 + 1), np.int64)
        self.move_to(problems.start, problems.linear)
        if problems.start.any():
            self._subtract(self._active, np.arange(len(problems.rows)), problems.start, self._active.gradient)

    def _compute_in(self, precision: Any) -> None:
        budget = 0.9 * self._scratch_bytes - _BYTES_A_VARIABLE * len(self._problems.rows)
        self._precision, self._gram = precision, StoredGram(self._source_in(precision), precision, budget, self._team)

    def _source_in(self, precision: Any) -> Source:
        kernel, X, team = self._kernel, self._X, self._team
        if kernel is None:
            return plan_look_ups(X, precision), Encoded(X, len(X), 0)
        if self._encoded is None or isinstance(self._encoded[0], Grid):  # a grid serves float32 alone
            uses = X.shape[0] if self._encoded is None else 0
            gridded = None if kernel.name == "linear" else Grid.fitted_to(kernel, X, precision, team)
            self._encoded = gridded or Layout.fitted_to(kernel, X, precision, team, uses)
        layout, encoded = self._encoded
        tiles = plan_tiles(layout, precision, encoded.dtype, encoded)
        if kernel.name == "linear" and isinstance(layout, Layout):
            tiles = with_linear_products(tiles, layout, encoded)
        return tiles, encoded

    def move_to(self, beta: np.ndarray, gradient: np.ndarray) -> None:
        problems = self._problems
        self._play(Variables(problems.bounds, problems.rows, beta.copy(), gradient.copy(), problems.low, problems.high))
        self._slack = -problems.sums(beta)

    def point(self) -> tuple[np.ndarray, np.ndarray]:
        return self._active.beta.copy(), self._active.gradient.copy()

    def snapshot(self) -> dict[str, np.ndarray]:
        snapshot, beta = {"slack": self._slack, "newcomers": self._newcomers}, self._active.beta
        snapshot |= {"active_beta": beta, "active_gradient": self._active.gradient}
        snapshot |= {"spent": np.array(self._spent), "stored": self._gram.rows}
        for level, (larger, kept) in reversed(list(enumerate(self._set_aside))):
            snapshot |= {f"beta{level}": larger.beta, f"gradient{level}": larger.gradient, f"kept{level}": kept}
            smaller, beta = beta, larger.beta.copy()
            beta[kept] = smaller
        return {name: array.copy() for name, array in (snapshot | {"beta": beta}).items()}

    def resume(self, snapshot: dict[str, np.ndarray]) -> None:
        while f"kept{(level := len(self._set_aside))}" in snapshot:
            self._active.beta[:], self._active.gradient[:] = snapshot[f"beta{level}"], snapshot[f"gradient{level}"]
            self._keep_only(snapshot[f"kept{level}"])
        self._active.beta[:], self._active.gradient[:] = snapshot["active_beta"], snapshot["active_gradient"]
        self._slack[:], self._newcomers[:] = snapshot["slack"], snapshot["newcomers"]
        self._spent = float(snapshot["spent"])
        if len(snapshot["stored"]):
            self._gram.store(snapshot["stored"])

    def promote(self) -> None:
        self._compute_in(np.float64)

    def _play(self, variables: Variables) -> None:
        self._active = variables
        self._newcomers[:, 0] = -1

    def ascend(self, target: np.ndarray, max_steps: np.ndarray) -> Ascent:
        count, weight = self._problems.count, self._problems.intercept_weight
        affordable = math.isqrt(int(min(self._scratch_bytes, 1e12)) // np.dtype(self._precision).itemsize)
        # A round costs size**2 for the block and size * n for the update, and larger sets need fewer rounds.
        wanted = min(affordable, int(6 * math.sqrt(len(self._problems.rows) / count)), _SIZE_RANGE[1])
        size = max(_SIZE_RANGE[0], wanted // 64 * 64)
        whole_size = max(size, min(affordable, max(_WHOLE_SIZE, size * 3 // 2)))
        ascent = Ascent(np.full((count, GROUPS), -np.inf), np.full((count, GROUPS), np.inf), np.zeros(count, np.int64))
        plan = Rounds(
            working_set.bucket_extremes(np.float64), working_set.pick(np.float64),
            pair_steps.solve_pairs(self._precision, groups=self._groups), _ROUNDS, size, whole_size,
            -1.0 if weight is None else weight, self._slack, target, max_steps, self._newcomers, *ascent,
        )  # fmt: skip
        active, sizes = self._active, np.diff(self._active.bounds[::GROUPS])
        if max_steps.any():
            blocks = float(np.square(sizes[sizes <= whole_size]).sum())
            self._gram.store_if_it_pays(active.rows, self._spent + blocks, 2 * float(sizes @ sizes))
        (tiles, data), rows = self._gram.source_for(active.rows)
        work = plan.rounds * len(rows) * min(size, len(rows)) * tiles.pair_work
        self._team.run(ascend, tiles, data.rows, active._replace(rows=rows), plan, self._chosen, work=work)
        self._spent += float(np.minimum(2 * ascent.steps, plan.rounds * size) @ sizes)
        if np.isnan(ascent.top).any():
            raise KernelOverflowError
        return ascent

    def _near_extremes(self, top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
        """Variables that can rise with a gradient of at least `top`, or can fall with one of at most `bottom`."""
        active = self._active
        sizes = np.diff(active.bounds)
        top, bottom = (np.repeat(limit.ravel(), sizes) for limit in (top, bottom))
        rising = (active.gradient >= top) & (active.beta < active.high)
        return np.flatnonzero(rising | ((active.gradient <= bottom) & (active.beta > active.low)))

    def shrink(self, ascent: Ascent) -> None:
        active = self._active
        if len(active.rows) <= 256 * self._problems.count:
            return
        kept = self._near_extremes(ascent.bottom, ascent.top)  # those that some pair step could move
        if len(kept) <= _SHRINK_TO * len(active.rows):
            self._keep_only(kept)

    def _keep_only(self, kept: np.ndarray) -> None:
        active = self._active
        self._set_aside.append((active, kept))
        self._play(Variables(np.searchsorted(kept, active.bounds), *(array[kept] for array in active[1:])))

    def restore(self) -> bool:
        if not self._set_aside:
            return False
        while self._set_aside:
            active, (larger, kept) = self._active, self._set_aside.pop()
            change = np.zeros(len(larger.rows))
            change[kept] = active.beta - larger.beta[kept]
            larger.beta[kept], larger.gradient[kept] = active.beta, active.gradient
            stale = np.delete(np.arange(len(larger.rows)), kept)
            gradient = larger.gradient[stale]
            self._subtract(larger, stale, change, gradient)
            larger.gradient[stale] = gradient
            self._play(larger)
        return True

    def refresh(self, ascent: Ascent, depth: np.ndarray) -> np.ndarray:
        active = self._active
        near = self._near_extremes(ascent.top - depth[:, None], ascent.bottom + depth[:, None])
        exact = self._problems.linear[near]
        self._subtract(active, near, active.beta, exact, self._source_in(np.float64))
        corrections = np.zeros(self._problems.count)
        owners = np.searchsorted(active.bounds[GROUPS::GROUPS], near, side="right")
        np.maximum.at(corrections, owners, abs(exact - active.gradient[near]))
        active.gradient[near] = exact
        return corrections

    def _subtract(
        self,
        variables: Variables,
        which: np.ndarray,
        weights: np.ndarray,
        out: np.ndarray,
        source: Source | None = None,
    ) -> None:
        """out -= (K @ weights)[which], problem by problem."""
        support, bounds = np.flatnonzero(weights != 0), variables.bounds[::GROUPS]
        row_bounds, column_bounds = np.searchsorted(which, bounds), np.searchsorted(support, bounds)
        source, rows = (source, variables.rows) if source else self._gram.source_for(variables.rows)
        job = Products(row_bounds, rows[which], column_bounds, rows[support], -weights[support], out)
        work = float(np.diff(row_bounds) @ np.diff(column_bounds)) * source[0].pair_work
        self._team.run(add_products, source[0], source[1].rows, job, work=work)
