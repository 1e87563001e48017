"""What the compiled solvers are told, and what they answer."""

from typing import NamedTuple

import numpy as np


class Problems(NamedTuple):
    """On the same rows, machine m parts the label `positives[m]` from the rest, or regresses if it is -1."""

    targets: np.ndarray
    costs: np.ndarray  # of each row
    positives: np.ndarray
    factors: np.ndarray  # (machines, 2): of the cost, for negative and for positive rows
    epsilon: float


class Plan(NamedTuple):
    cap: float  # see `losses`
    precision: float  # the duality gap to reach, as a share of the objective
    max_iter: int
    ascent_passes: float  # after which Newton's method takes over
    implicit_passes: float  # spent on products with the Hessian, after which it is formed
    seed: int
    # Addresses of routines.
    epoch: int
    assess: int
    trial: int
    move: int
    changes: int
    eliminate: int
    transpose: int


# The record of a machine, which another thread may read while it is being solved.
OBJECTIVE, DUALITY_GAP, ITERATIONS, NEWTON_STEPS, PRODUCT_PASSES = range(5)
RECORD = 16  # two cache lines, so that threads do not share one
