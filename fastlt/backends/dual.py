"""The quadratic programme behind every kernel SVM, and the steps that a back end offers its solver.

    maximise  linear . beta - beta' K beta / 2   over  low <= beta <= high,  keeping each group's sum of beta

The gradient is g = linear - K beta. A variable can rise if beta < high, and fall if beta > low. In each group, `top` is
the largest g among those that can rise and `bottom` the smallest among those that can fall; beta is optimal when
top <= bottom, and top - bottom is the violation. Progress is made by pair steps, which move weight within a group.

A penalised intercept adds s**2 to K and drops the constraint. That is the same as keeping the constraint and giving
group 0 one more variable, the slack: it has no bounds, no linear term, the value -sum(beta), and a row of K that is
zero except for s**2 on the diagonal. Its gradient is the intercept s**2 * sum(beta), and it counts in top and bottom.
"""

from typing import NamedTuple, Protocol

import numpy as np

GROUPS = 2


class DualProblems(NamedTuple):
    """A batch of independent problems over the rows of one matrix. The arrays hold one entry for each variable."""

    bounds: np.ndarray  # group g of problem p is bounds[2p + g]:bounds[2p + g + 1]; only the nu forms fill group 1
    rows: np.ndarray  # the row of X behind each variable
    linear: np.ndarray
    low: np.ndarray
    high: np.ndarray  # low < high; either may be infinite
    start: np.ndarray  # a feasible beta
    intercept_weight: float | None = None  # s**2 for a penalised intercept

    @property
    def count(self) -> int:  # type: ignore[override]
        return len(self.bounds) // GROUPS

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(self.bounds[::GROUPS])

    @property
    def groups(self) -> int:
        """How many are in use."""
        return 2 if (self.bounds[1::GROUPS] < self.bounds[2::GROUPS]).any() else 1

    def sums(self, values: np.ndarray) -> np.ndarray:
        """Over each problem's variables."""
        return np.add.reduceat(values, self.bounds[:-1:GROUPS])


class Ascent(NamedTuple):
    """Where the problems stand, over the variables that are not set aside."""

    top: np.ndarray  # (problems, GROUPS); -inf if nothing can rise
    bottom: np.ndarray  # likewise; inf if nothing can fall
    steps: np.ndarray  # pair steps that the call took in each problem

    @property
    def violation(self) -> np.ndarray:
        return (self.top - self.bottom).max(axis=1)

    def can_go_on(self, target: np.ndarray, steps_left: np.ndarray) -> bool:
        """Whether some problem is short of its target, has steps left, and is still moving."""
        return bool(((self.violation > target) & (steps_left > 0) & (self.steps > 0)).any())


class DualState(Protocol):
    """beta and the gradient, both in float64, wherever the back end keeps them."""

    def ascend(self, target: np.ndarray, max_steps: np.ndarray) -> Ascent:
        """Run a few rounds: select a working set, solve it by pair steps, update the gradient.

        A problem stops once its violation is at most `target`, or after `max_steps`. With max_steps = 0 this only
        measures. Raises KernelOverflowError if the gradient is no longer finite.
        """

    def shrink(self, ascent: Ascent) -> None:
        """Set aside variables that seem settled at a bound, if that pays on this back end."""

    def restore(self) -> bool:
        """Bring back variables that were set aside, with their gradients up to date. False once there are none."""

    def snapshot(self) -> dict[str, np.ndarray]:
        """Copies of all that later rounds depend on, with every variable's value under "beta". It changes nothing."""

    def resume(self, snapshot: dict[str, np.ndarray]) -> None:
        """Make a new state go on as the one that gave the snapshot did."""

    # The rest is called only while nothing is set aside.

    def refresh(self, ascent: Ascent, depth: np.ndarray) -> np.ndarray:
        """Recompute, from float64 kernel values, the gradient of each variable that can rise and is within `depth` of
        top, or can fall and is within `depth` of bottom. Returns each problem's largest correction."""

    def promote(self) -> None:
        """Compute kernel values in float64 from now on."""

    def point(self) -> tuple[np.ndarray, np.ndarray]:
        """Copies of beta and the gradient, on the host."""

    def move_to(self, beta: np.ndarray, gradient: np.ndarray) -> None:
        """Continue from this point."""
