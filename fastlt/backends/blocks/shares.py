"""A shard's share of a dual solve: the gradients of the variables on its rows.

A share never changes. Each step returns a new one, so a cluster can replay the steps of a shard that it has lost.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse

from fastlt.backends.blocks.rows import BlockFunction, Shard, distinct
from fastlt.backends.cpu.backend import CpuBackend
from fastlt.backends.dual import GROUPS
from fastlt.backends.interface import Matrix
from fastlt.formulas.kernels import Kernel

RISES, FALLS = 1, 2  # bits of `moves`
IN_PLAY, AUDITED = -1, -2  # in `level`, where k >= 0 means set aside by the k-th shrinking


def moves_of(beta: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return ((beta < high) * RISES + (beta > low) * FALLS).astype(np.int8)


def near_extremes(gradient: np.ndarray, moves: np.ndarray, top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    """Whether each variable can rise with a gradient of at least `top`, or can fall with one of at most `bottom`."""
    return ((gradient >= top) & (moves & RISES > 0)) | ((gradient <= bottom) & (moves & FALLS > 0))


def scattered(variables: np.ndarray) -> np.ndarray:
    """A number in [-1/2, 1/2) that is each variable's own. It breaks ties evenly even if the rows are sorted."""
    return (variables * np.int64(0x61C8864680B583EB)) * 2.0**-64


def reluctance(variables: np.ndarray, urge: np.ndarray, blur: float) -> np.ndarray:
    """Least for the worst violator. `urge` is the gradient of variables that can rise, or minus it if they can fall."""
    return scattered(variables) * blur - urge


def least(values: np.ndarray, count: int) -> np.ndarray:
    """Where the `count` least finite values stand, with any that tie with the last."""
    limit = np.partition(values, count - 1)[count - 1] if count < len(values) else np.inf
    return np.flatnonzero(values <= min(limit, np.finfo(float).max))


def _times(X: Matrix, vector: np.ndarray) -> np.ndarray:
    """X @ vector as a column. With BLAS, a row's result would depend on the rows around it."""
    return (X @ vector if sparse.issparse(X) else np.einsum("ij,j->i", X.astype(np.float64), vector))[:, None]


class Update(NamedTuple):
    """Problem p loses K(its rows, Z[columns]) @ weights, over its own range bounds[p]:bounds[p + 1] of both."""

    kernel: Kernel
    precision: Any
    level: int  # of the variables that it is for
    bounds: np.ndarray
    columns: np.ndarray
    weights: np.ndarray


class Offer(NamedTuple):
    """Variables in play that may join the next working set, in order; and over all in play, each group's extremes."""

    variables: np.ndarray
    gradient: np.ndarray
    X: Matrix | None  # the row of each, if that was asked for
    top: np.ndarray
    bottom: np.ndarray


@dataclass(frozen=True)
class Share:
    bounds: np.ndarray  # as in `DualProblems`, but of these arrays
    variables: np.ndarray  # their numbers in the whole batch, which increase
    rows: np.ndarray
    linear: np.ndarray
    gradient: np.ndarray
    moves: np.ndarray
    level: np.ndarray

    def __sizeof__(self) -> int:
        return sum(array.nbytes for array in vars(self).values())

    def after(self, shard: Shard, Z: Matrix, *, steps: Sequence[Callable[[Self], Self]], update: Update | None) -> Self:
        for step in steps:
            self = step(self)
        if update is None:
            return self
        gradient, which = self.gradient.copy(), np.flatnonzero(self.level == update.level)
        ends, backend = which.searchsorted(self.bounds[::GROUPS]), CpuBackend(shard.n_jobs)
        for p in np.flatnonzero((np.diff(ends) > 0) & (np.diff(update.bounds) > 0)):
            own, span = which[ends[p] : ends[p + 1]], slice(*update.bounds[p : p + 2])
            rows, repeats = distinct(self.rows[own])
            columns, weights = Z[update.columns[span]], update.weights[span]
            if update.kernel.name == "linear":
                expansion: BlockFunction = partial(_times, vector=_times(columns.T, weights)[:, 0])
            else:
                expansion = backend.expansion(update.kernel, columns, weights[:, None], update.precision)
            gradient[own] -= shard.map(expansion, rows)[repeats, 0]
        return replace(self, gradient=gradient)

    def _find(self, variables: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which of `variables` are here, and where."""
        places = self.variables.searchsorted(variables)
        here = np.flatnonzero(places < len(self.variables))
        here = here[self.variables[places[here]] == variables[here]]
        return here, places[here]

    def _near(self, top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
        limits = (np.repeat(limit.ravel(), np.diff(self.bounds)) for limit in (top, bottom))
        return near_extremes(self.gradient, self.moves, *limits) & (self.level == IN_PLAY)

    def count_near(self, *, top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
        """In each problem."""
        return np.diff(np.flatnonzero(self._near(top, bottom)).searchsorted(self.bounds[::GROUPS]))

    def only_near(self, *, top: np.ndarray, bottom: np.ndarray, level: int) -> Self:
        leaving = (self.level == IN_PLAY) & ~self._near(top, bottom)
        return replace(self, level=np.where(leaving, np.int16(level), self.level))

    def auditing_near(self, *, top: np.ndarray, bottom: np.ndarray) -> Self:
        near = self._near(top, bottom)
        level, gradient = np.where(near, np.int16(AUDITED), self.level), np.where(near, self.linear, self.gradient)
        return replace(self, level=level, gradient=gradient)

    def all_in_play(self) -> Self:
        return replace(self, level=np.full_like(self.level, IN_PLAY))

    def with_moves(self, *, variables: np.ndarray, moves: np.ndarray) -> Self:
        (here, places), changed = self._find(variables), self.moves.copy()
        changed[places] = moves[here]
        return replace(self, moves=changed)

    def corrections(self, before: Self) -> np.ndarray:
        """Each problem's largest."""
        changes = np.split(abs(self.gradient - before.gradient), self.bounds[GROUPS:-1:GROUPS])
        return np.array([change.max(initial=0) for change in changes])

    def offer(
        self, shard: Shard, *, counts: np.ndarray, blur: np.ndarray, staying: np.ndarray, with_rows: bool
    ) -> Offer:
        """The `counts` worst on each side of each group of a problem, and any of `staying` that are here."""
        playing, groups = self.level == IN_PLAY, len(self.bounds) - 1
        offered = np.zeros_like(playing)
        offered[self._find(staying)[1]] = True
        top, bottom = np.full(groups, -np.inf), np.full(groups, np.inf)
        for g in np.flatnonzero(np.diff(self.bounds)):
            own, p = slice(*self.bounds[g : g + 2]), g // GROUPS
            for side, sign, extremes in (RISES, 1, top), (FALLS, -1, bottom):
                able = np.flatnonzero(playing[own] & (self.moves[own] & side > 0))
                urge = self.gradient[own].take(able)
                urge *= sign
                extremes[g] = sign * urge.max(initial=-np.inf)
                offered[own][able[least(reluctance(self.variables[own].take(able), urge, blur[p]), counts[p])]] = True
        kept = np.flatnonzero(offered & playing)
        rows, places = distinct(self.rows[kept])
        X = shard.take(rows)[places] if with_rows and len(rows) else None
        return Offer(self.variables[kept], self.gradient[kept], X, top, bottom)
