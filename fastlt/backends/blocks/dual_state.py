"""The `DualState` of `BlockRows`. The gradient stays with the shards; beta and the working set are kept here.

A round passes over all rows in play and, on a cluster, waits for the scheduler. So the working set is many times
that of the CPU, whose own solver is run on it. No choice depends on how the rows are cut into shards.
"""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from fastlt.backends.blocks.rows import BlockRows, Handle, block_height, distinct, spans, stacked
from fastlt.backends.blocks.shares import (
    AUDITED,
    FALLS,
    IN_PLAY,
    RISES,
    Offer,
    Share,
    Update,
    least,
    moves_of,
    near_extremes,
    reluctance,
    scattered,
)
from fastlt.backends.dual import GROUPS, Ascent, DualProblems
from fastlt.backends.interface import Backend, KernelOverflowError, Matrix
from fastlt.formulas.kernels import Kernel

_SIZE = 48.0  # of a working set, times the root of its problem's
_SMALLEST_SIZE = 128
_REDUCTION = 0.3  # of the violation within a working set
_STEPS_A_VARIABLE = 50  # of a working set in one round, at most
_SHRINK_TO = 0.7  # or less of the variables in play; each shrinking costs a transfer of rows later
_BLUR = 0.01  # of the target


class BlockDualState:
    def __init__(
        self, kernel: Kernel, X: BlockRows, problems: DualProblems, precision: Any, scratch_bytes: float, local: Backend
    ) -> None:
        self._kernel, self._X, self._problems, self._precision = kernel, X, problems, precision
        self._scratch_bytes, self._local = scratch_bytes, local
        affordable = scratch_bytes / (X.row_entries * X.dtype.itemsize * problems.count)
        self._sizes = np.maximum(_SMALLEST_SIZE, np.minimum(_SIZE * np.sqrt(problems.sizes), affordable)).astype(int)
        self._places = X.places(problems.rows)
        self.move_to(problems.start, problems.linear)
        self._subtract(problems.start, IN_PLAY, precision)

    def _on_shares(self, function: Callable[..., Any], **constants: Any) -> list[Handle]:
        return [self._X.submit(k, function, share, **constants) for k, share in enumerate(self._shares)]

    def _collect(self, field: str) -> np.ndarray:
        parts = self._X.gather(self._on_shares(attrgetter(field)))
        whole = np.empty(len(self._beta), parts[0].dtype)
        for own, part in zip(self._places, parts, strict=True):
            whole[own] = part
        return whole

    def _place(self, beta: np.ndarray, gradient: np.ndarray, level: np.ndarray) -> None:
        problems, moves = self._problems, moves_of(beta, self._problems.low, self._problems.high)
        self._beta, self._shares = beta.copy(), []
        for k, own in enumerate(self._places):
            arrays = (array[own] for array in (problems.rows, problems.linear, gradient, moves, level))
            self._shares.append(self._X.submit(k, partial(Share, own.searchsorted(problems.bounds), own, *arrays)))
        self._offer: Offer | None = None

    def move_to(self, beta: np.ndarray, gradient: np.ndarray) -> None:
        self._place(beta, gradient, np.full(len(beta), IN_PLAY, np.int16))
        self._play_all()

    def _play_all(self) -> None:
        self._betas_at_shrinking: list[np.ndarray] = []
        self._in_play, self._staying, self._may_shrink = self._problems.sizes, np.empty(0, np.int64), False

    def point(self) -> tuple[np.ndarray, np.ndarray]:
        return self._beta.copy(), self._collect("gradient")

    def snapshot(self) -> dict[str, np.ndarray]:
        return {
            **dict(zip(("beta", "gradient"), self.point(), strict=True)),
            "level": self._collect("level"),
            "betas_at_shrinking": np.array(self._betas_at_shrinking),
            "in_play": self._in_play,
            "staying": self._staying,
            "may_shrink": np.array(self._may_shrink),
        }

    def resume(self, snapshot: dict[str, np.ndarray]) -> None:
        self._place(snapshot["beta"], snapshot["gradient"], snapshot["level"])
        self._betas_at_shrinking, self._may_shrink = list(snapshot["betas_at_shrinking"]), bool(snapshot["may_shrink"])
        self._in_play, self._staying = snapshot["in_play"], snapshot["staying"]

    def promote(self) -> None:
        self._precision = np.float64

    def _advance(self, *steps: Callable[[Share], Share], Z: Handle = None, update: Update | None = None) -> None:
        self._shares = [
            self._X.submit(k, Share.after, share, shard, Z, steps=steps, update=update)
            for k, (share, shard) in enumerate(zip(self._shares, self._X.shards, strict=True))
        ]
        self._offer = None

    def _update(
        self, rows: np.ndarray, variables: np.ndarray, weights: np.ndarray, level: int, precision: Any
    ) -> Update:
        """For a Z that holds `rows`."""
        bounds = variables.searchsorted(self._problems.bounds[::GROUPS])
        return Update(
            self._kernel, precision, level, bounds, rows.searchsorted(self._problems.rows[variables]), weights
        )

    def _subtract(self, weights: np.ndarray, level: int, precision: Any) -> None:
        """K @ weights from the gradients at this level. The rows behind the weights travel a block at a time."""
        support = np.flatnonzero(weights)
        behind = self._problems.rows[support]
        needed = distinct(behind)[0]
        for span in spans(len(needed), block_height(self._X.row_entries)):
            rows = needed[span]
            variables = support[(rows[0] <= behind) & (behind <= rows[-1])]
            self._advance(
                Z=self._X.fetch(rows), update=self._update(rows, variables, weights[variables], level, precision)
            )

    def _intercepts(self) -> np.ndarray:
        return (self._problems.intercept_weight or 0.0) * self._problems.sums(self._beta)

    def _offer_sizes(self) -> np.ndarray:
        """For each side. A problem that may soon be its own working set needs all of its variables."""
        return np.where(self._in_play > 2 * self._sizes, self._sizes * 3 // 8, self._sizes)

    def _ask(self, target: np.ndarray) -> Offer:
        X, counts = self._X, self._offer_sizes()
        row_bytes = 2 * len(X.shards) * counts.sum() * X.row_entries * X.dtype.itemsize
        request = {"counts": counts, "blur": _BLUR * target, "staying": self._staying}
        request["with_rows"] = row_bytes <= X.bytes_worth_a_wait
        pairs = enumerate(zip(self._shares, X.shards, strict=True))
        variables, gradient, rows, top, bottom = zip(
            *X.gather([X.submit(k, Share.offer, *pair, **request) for k, pair in pairs]), strict=True
        )
        order, blocks = (
            np.argsort(np.concatenate(variables), kind="stable"),
            [part for part in rows if part is not None],
        )
        return Offer(
            np.concatenate(variables)[order], np.concatenate(gradient)[order],
            stacked(blocks)[order] if blocks else None, np.max(top, axis=0), np.min(bottom, axis=0),
        )  # fmt: skip

    def _measure(self, target: np.ndarray) -> tuple[Offer, Ascent]:
        self._offer = self._offer or self._ask(target)
        top, bottom = (limit.reshape(-1, GROUPS).copy() for limit in (self._offer.top, self._offer.bottom))
        if np.isnan([top, bottom]).any() or not np.isfinite(self._offer.gradient).all():
            raise KernelOverflowError
        if self._problems.intercept_weight is not None:
            top[:, 0], bottom[:, 0] = np.maximum(top[:, 0], b := self._intercepts()), np.minimum(bottom[:, 0], b)
        return self._offer, Ascent(top, bottom, np.zeros(len(top), np.int64))

    def _choose(self, offer: Offer, before: Ascent, unsolved: np.ndarray, target: np.ndarray) -> np.ndarray:
        """Where the working sets stand in the offer: those who stay, then the worst of every side in turn."""
        problems, variables, gradient = self._problems, offer.variables, offer.gradient
        moves = moves_of(self._beta[variables], problems.low[variables], problems.high[variables])
        ends, ranks = variables.searchsorted(problems.bounds), np.full(len(variables), np.inf)
        counts = self._offer_sizes()
        for g in np.flatnonzero(np.diff(ends) * unsolved.repeat(GROUPS)):
            p = g // GROUPS
            for side, sign in (RISES, 1), (FALLS, -1):
                able = ends[g] + np.flatnonzero(moves[ends[g] : ends[g + 1]] & side)
                values = reluctance(variables[able], sign * gradient[able], _BLUR * target[p])
                best = least(values, counts[p])
                best = able[best[np.argsort(values[best])]]
                ranks[best] = np.minimum(ranks[best], np.arange(len(best)))
        ranks[np.isin(variables, self._staying)] = -1
        if self._may_shrink:
            limits = (np.repeat(limit.ravel(), np.diff(ends)) for limit in (before.bottom, before.top))
            ranks[~near_extremes(gradient, moves, *limits)] = np.inf
        chosen = []
        for p in np.flatnonzero(unsolved):
            first, last = ends[GROUPS * p], ends[GROUPS * (p + 1)]
            chosen.append(first + least(ranks[first:last], self._sizes[p]))
        return np.concatenate(chosen)

    def _solve(
        self, Z: Matrix, rows: np.ndarray, members: np.ndarray, gradient: np.ndarray, unsolved: np.ndarray,
        target: np.ndarray, max_steps: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:  # fmt: skip
        """The members' new beta, and the steps taken. Their change is a problem of the same kind, which starts at 0."""
        problems, beta = self._problems, self._beta[members]
        sizes = np.diff(members.searchsorted(problems.bounds)).reshape(-1, GROUPS)[unsolved]
        low, high = problems.low[members], problems.high[members]
        change = DualProblems(
            np.append(0, sizes.cumsum()), rows.searchsorted(problems.rows[members]),
            gradient - self._intercepts()[unsolved].repeat(sizes.sum(axis=1)), low - beta, high - beta,
            np.zeros(len(beta)), problems.intercept_weight,
        )  # fmt: skip
        steps, cap = np.zeros(change.count, np.int64), np.minimum(max_steps, _STEPS_A_VARIABLE * change.sizes + 1000)
        with self._local.dual_state(self._kernel, Z, change, self._precision, self._scratch_bytes) as state:
            while True:
                ascent = state.ascend(target, cap - steps)
                steps += ascent.steps
                if ascent.can_go_on(target, cap - steps):
                    state.shrink(ascent)
                elif not state.restore():
                    break
            moved = state.point()[0]
        inside = np.clip(beta + moved, low, high)
        return np.where(moved == change.low, low, np.where(moved == change.high, high, inside)), steps

    def _shrink_to(self, counts: np.ndarray, before: Ascent) -> list[Callable[[Share], Share]]:
        if counts.sum() > _SHRINK_TO * self._in_play.sum():
            return []
        level, self._in_play = len(self._betas_at_shrinking), counts
        self._betas_at_shrinking.append(self._beta.copy())
        return [partial(Share.only_near, top=before.bottom, bottom=before.top, level=level)]

    def ascend(self, target: np.ndarray, max_steps: np.ndarray) -> Ascent:
        problems, (offer, before) = self._problems, self._measure(target)
        unsolved = (before.violation > target) & (max_steps > 0)
        if not unsolved.any():
            return before
        chosen = self._choose(offer, before, unsolved, target)
        members = offer.variables[chosen]
        rows, places = distinct(problems.rows[members])
        Z = self._X.fetch(rows)
        counting = self._on_shares(Share.count_near, top=before.bottom, bottom=before.top) if self._may_shrink else []
        if offer.X is None:
            (block,) = self._X.gather([Z])
        else:
            sources = np.empty_like(rows)
            sources[places] = chosen
            block = offer.X[sources]

        whole = np.diff(members.searchsorted(problems.bounds[::GROUPS])) < self._sizes  # no candidate was left out
        goal = np.maximum(0.8 * target, np.where(whole, 0, _REDUCTION * before.violation))
        beta, taken = self._solve(
            block, rows, members, offer.gradient[chosen], unsolved, goal[unsolved], max_steps[unsolved]
        )
        steps = self._shrink_to(np.sum(self._X.gather(counting), axis=0), before) if counting else []
        moves, moved = moves_of(beta, problems.low[members], problems.high[members]), beta != self._beta[members]
        update = self._update(rows, members[moved], (beta - self._beta[members])[moved], IN_PLAY, self._precision)
        self._advance(
            *steps, partial(Share.with_moves, variables=members[moved], moves=moves[moved]), Z=Z, update=update
        )
        self._beta[members], self._may_shrink = beta, False
        self._staying = self._stayers(members, moves)
        after = self._measure(target)[1]
        after.steps[unsolved] = taken
        return after

    def _stayers(self, members: np.ndarray, moves: np.ndarray) -> np.ndarray:
        """Half of each working set, newcomers first. Without them, rounds of fresh violators undo each other."""
        priority = scattered(members) + 2 * np.isin(members, self._staying) + (moves != RISES | FALLS)
        ends = members.searchsorted(self._problems.bounds[::GROUPS])
        staying = (
            first + least(priority[first:last], size // 2)
            for first, last, size in zip(ends, ends[1:], self._sizes, strict=False)
        )
        return members[np.concatenate(list(staying))]

    def shrink(self, ascent: Ascent) -> None:
        """The next round does it, which saves a wait."""
        self._may_shrink = bool((self._in_play > self._sizes).any())

    def restore(self) -> bool:
        self._may_shrink = False
        if not self._betas_at_shrinking:
            return False
        for level, beta in enumerate(self._betas_at_shrinking):
            self._subtract(self._beta - beta, level, self._precision)
        self._advance(Share.all_in_play)
        self._play_all()
        return True

    def refresh(self, ascent: Ascent, depth: np.ndarray) -> np.ndarray:
        before = self._shares
        self._advance(
            partial(Share.auditing_near, top=ascent.top - depth[:, None], bottom=ascent.bottom + depth[:, None])
        )
        self._subtract(self._beta, AUDITED, np.float64)
        self._advance(Share.all_in_play)
        pairs = enumerate(zip(self._shares, before, strict=True))
        return np.max(self._X.gather([self._X.submit(k, Share.corrections, *pair) for k, pair in pairs]), axis=0)
