"""Starting a C-SVM from its solution at a smaller C, without computing any kernel value."""

import numpy as np

from fastlt.backends.dual import DualProblems
from fastlt.solvers.dual import DualSolution

_MOSTLY_BOUNDED = 0.4  # of the support vectors


def start_from(
    problems: DualProblems, earlier: DualProblems, found: DualSolution, ratio: float
) -> tuple[DualProblems, np.ndarray]:
    """`problems` are `earlier` with a box `ratio` times as large. Returns them with a start, and its gradient.

    Variables at a bound tend to stay there, and free ones to stay as they are. Only scaling all of a problem's
    variables alike keeps its constraint and its gradient known, so each problem follows its larger part.
    """
    beta = found.beta
    at_bound = (beta != 0) & ((beta == earlier.low) | (beta == earlier.high))
    scaled = np.repeat(problems.sums(at_bound * 1) > _MOSTLY_BOUNDED * problems.sums((beta != 0) * 1), problems.sizes)
    factor = np.where(scaled, ratio, 1.0)
    start = np.where(at_bound & scaled, np.copysign(np.inf, beta), factor * beta).clip(problems.low, problems.high)
    return problems._replace(start=start), problems.linear - factor * (problems.linear - found.gradient)
