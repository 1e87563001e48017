"""The CPU's `DualState`: a stack of ever smaller sets of variables, of which the last is in play."""

import math
from typing import Any

import numpy as np

from fastlt.backends.cpu import pair_steps
from fastlt.backends.cpu.dual_rounds import Products, Rounds, Variables, add_products, ascend
from fastlt.backends.cpu.rows import Layout, Rows, as_bytes
from fastlt.backends.cpu.team import Team
from fastlt.backends.cpu.tiles import Tiles, plan_look_ups, plan_tiles
from fastlt.backends.dual import GROUPS, Ascent, DualProblems
from fastlt.backends.interface import KernelOverflowError, Matrix
from fastlt.formulas.kernels import Kernel

T: Any = {"size": 512, "whole": 1024, "rounds": 4, "reduction": 0.1, "keep": 0.7, "slack": 0.0}


class CpuDualState:
    def __init__(
        self, kernel: Kernel | None, X: Matrix, problems: DualProblems, precision: Any, scratch_bytes: float, team: Team
    ) -> None:
        self._team, self._problems, self._scratch_bytes = team, problems, scratch_bytes
        if kernel is None:
            self._data = Rows(as_bytes(X))
            self._plan_tiles = lambda precision: plan_look_ups(X, precision)
        else:
            layout = Layout(kernel, X, precision, repays_encoding=X.shape[0] >= 256)
            encoded = layout.encode(X, team)
            self._data = encoded.rows
            self._plan_tiles = lambda precision: plan_tiles(layout, precision, encoded.dtype, encoded)
        self._precision, self._tiles = precision, self._plan_tiles(precision)
        self._groups = 2 if (problems.bounds[1::GROUPS] < problems.bounds[2::GROUPS]).any() else 1
        # Each entry is a set that was shrunk, as it stood then, and the positions in it that stayed in play.
        self._set_aside: list[tuple[Variables, np.ndarray]] = []
        self._chosen = np.zeros(len(problems.rows), bool)
        self._newcomers = np.empty((problems.count, T["size"] * 2 + 1), np.int64)
        self.move_to(problems.start, problems.linear)
        if problems.start.any():
            self._subtract(
                self._tiles, self._active, np.arange(len(problems.rows)), problems.start, self._active.gradient
            )

    def move_to(self, beta: np.ndarray, gradient: np.ndarray) -> None:
        problems = self._problems
        self._play(Variables(problems.bounds, problems.rows, beta.copy(), gradient.copy(), problems.low, problems.high))
        self._slack = -np.add.reduceat(beta, problems.bounds[:-1:GROUPS])

    def point(self) -> tuple[np.ndarray, np.ndarray]:
        return self._active.beta.copy(), self._active.gradient.copy()

    def promote(self) -> None:
        self._precision, self._tiles = np.float64, self._plan_tiles(np.float64)

    def _play(self, variables: Variables) -> None:
        self._active = variables
        self._newcomers[:, 0] = -1

    def ascend(self, target: np.ndarray, max_steps: np.ndarray) -> Ascent:
        count, weight = self._problems.count, self._problems.intercept_weight
        affordable = max(128, math.isqrt(int(min(self._scratch_bytes, 1e12)) // self._tiles.itemsize) // 64 * 64)
        size, whole_size = min(T["size"], affordable), min(T["whole"], affordable)
        ascent = Ascent(np.full((count, GROUPS), -np.inf), np.full((count, GROUPS), np.inf), np.zeros(count, np.int64))
        plan = Rounds(
            pair_steps.bucket_extremes(np.float64), pair_steps.solve_pairs(self._precision, groups=self._groups),
            T["rounds"], size, whole_size, T["reduction"], -1.0 if weight is None else weight, self._slack, target,
            max_steps, self._newcomers, *ascent,
        )  # fmt: skip
        variables = len(self._active.rows)
        work = plan.rounds * variables * min(size, variables) * self._tiles.pair_work
        self._team.run(ascend, self._tiles, self._data, self._active, plan, self._chosen, work=work)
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
        margin = T["slack"] * np.clip(ascent.top - ascent.bottom, 0, 1e300)
        kept = self._near_extremes(ascent.bottom - margin, ascent.top + margin)
        if len(kept) <= T["keep"] * len(active.rows):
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
            self._subtract(self._tiles, larger, stale, change, gradient)
            larger.gradient[stale] = gradient
            self._play(larger)
        return True

    def refresh(self, ascent: Ascent, depth: np.ndarray) -> np.ndarray:
        active = self._active
        near = self._near_extremes(ascent.top - depth[:, None], ascent.bottom + depth[:, None])
        exact = self._problems.linear[near]
        self._subtract(self._plan_tiles(np.float64), active, near, active.beta, exact)
        corrections = np.zeros(self._problems.count)
        owners = np.searchsorted(active.bounds[GROUPS::GROUPS], near, side="right")
        np.maximum.at(corrections, owners, abs(exact - active.gradient[near]))
        active.gradient[near] = exact
        return corrections

    def _subtract(
        self, tiles: Tiles, variables: Variables, which: np.ndarray, weights: np.ndarray, out: np.ndarray
    ) -> None:
        """out -= (K @ weights)[which], problem by problem."""
        support, bounds = np.flatnonzero(weights != 0), variables.bounds[::GROUPS]
        row_bounds, column_bounds = np.searchsorted(which, bounds), np.searchsorted(support, bounds)
        job = Products(
            row_bounds, variables.rows[which], column_bounds, variables.rows[support], -weights[support], out
        )
        work = float(np.diff(row_bounds) @ np.diff(column_bounds)) * tiles.pair_work
        self._team.run(add_products, tiles, self._data, job, work=work)
