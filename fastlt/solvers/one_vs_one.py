"""A machine for each pair of classes: training them in batches, and scikit-learn's layout of their coefficients.

Pair (i, j), i < j, is positive for class i. The coefficient of a row of class c, in its machine against class o, is in
row o - (o > c) of the coefficient matrix.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from fastlt.backends.dual import DualProblems
from fastlt.backends.interface import Groups
from fastlt.solvers.copies import Merged
from fastlt.solvers.formulations import Sides

_BATCH_VARIABLES = 600_000  # about 100 MB of solver state


class Machines(NamedTuple):
    """What a fit says of each machine."""

    intercept: np.ndarray
    steps: np.ndarray
    excess: np.ndarray  # the violation as a multiple of the tolerance
    objective: np.ndarray
    gap: np.ndarray
    norm_squared: np.ndarray


class Model(NamedTuple):
    support: np.ndarray  # by class, then by row
    coefficients: np.ndarray
    machines: Machines
    precision: Any


# Solves some pairs, given the rows' limits and the stretch of the whole job that they are: (first, last) in [0, 1].
PairSolver = Callable[
    [Sequence[Sides], np.ndarray, tuple[float, float]], tuple[DualProblems, np.ndarray, Machines, Any]
]


@lru_cache(maxsize=8)
def class_pairs(classes: int) -> tuple[np.ndarray, np.ndarray]:
    first, second = np.triu_indices(classes, 1)
    return first, second


def class_members(labels: np.ndarray, rows: np.ndarray, classes: int) -> list[np.ndarray]:
    of_rows = labels[rows]
    ordered = rows[np.argsort(of_rows.astype(np.min_scalar_type(classes)), kind="stable")]  # short keys sort by radix
    ends = np.bincount(of_rows, minlength=classes).cumsum().tolist()
    return [ordered[start:end] for start, end in zip([0, *ends], ends, strict=False)]


def train(labels: np.ndarray, classes: int, merged: Merged, solve: PairSolver) -> Model:
    """A class without weight gets no machines: its pairs are constants that vote for the other class."""
    members = class_members(labels, np.flatnonzero(merged.limits > 0), classes)
    sizes, (first, second) = np.array([len(rows) for rows in members]), class_pairs(classes)
    machines = Machines(
        np.where(sizes[second] > 0, -1.0, 1.0), np.zeros(len(first), np.int64), *np.zeros((4, len(first)))
    )
    contested = np.flatnonzero((sizes[first] > 0) & (sizes[second] > 0))
    ends = (sizes[first] + sizes[second])[contested].cumsum()
    coefficients, start = np.zeros((classes - 1, len(labels))), 0
    precision: Any = np.float32
    while start < len(contested):
        done = ends[start - 1] if start else 0
        stop = max(start + 1, int(np.searchsorted(ends, done + _BATCH_VARIABLES)))
        batch = contested[start:stop]
        pairs = [(members[i], members[j]) for i, j in zip(first[batch].tolist(), second[batch].tolist(), strict=True)]
        problems, beta, solved, needed = solve(pairs, merged.limits, (done / ends[-1], ends[stop - 1] / ends[-1]))
        for whole, part in zip(machines, solved, strict=True):
            whole[batch] = part
        variables = np.flatnonzero(beta != 0)
        pair, rows = batch[np.searchsorted(problems.bounds[2::2], variables, side="right")], problems.rows[variables]
        coefficients[np.where(labels[rows] == first[pair], second[pair] - 1, first[pair]), rows] = beta[variables]
        precision, start = np.float64 if needed == np.float64 else precision, stop
    support = np.flatnonzero(coefficients.any(axis=0))
    support, coefficients = merged.share_out(support, coefficients[:, support])
    order = np.argsort(labels[support], kind="stable")
    return Model(support[order], np.ascontiguousarray(coefficients[:, order]), machines, precision)


def coefficient_groups(support_counts: np.ndarray) -> Groups | None:
    """Which pair each row of the coefficient matrix serves, for the support vectors of each class."""
    classes = len(support_counts)
    if classes == 2:
        return None
    first, second = class_pairs(classes)
    targets = np.empty((classes, classes - 1), np.int64)
    targets[first, second - 1] = targets[second, first] = np.arange(len(first))
    return Groups(np.cumsum([0, *support_counts]), targets)


def own_pairs(n_classes: int) -> tuple[np.ndarray, np.ndarray]:
    """For each class and each other class, return the index of their machine, and +1 if it favours the first."""
    groups = coefficient_groups(np.zeros(n_classes, int))
    signs = np.where(np.arange(n_classes - 1) >= np.arange(n_classes)[:, None], 1.0, -1.0)
    return np.zeros((2, 1), int) if groups is None else groups.targets, signs


def pair_weights(coefficients: np.ndarray, groups: Groups) -> sparse.csr_array:
    """The coefficients as a matrix of shape (support vectors, pairs)."""
    width, count = coefficients.shape
    columns = np.repeat(groups.targets, np.diff(groups.bounds), axis=0).ravel()
    return sparse.csr_array(
        (coefficients.T.ravel(), columns, np.arange(count + 1) * width), (count, groups.targets.max() + 1)
    )


def tally(for_first: np.ndarray, for_second: np.ndarray, classes: int) -> np.ndarray:
    """Sums what each pair gives its two classes: shape (rows, pairs) to (rows, classes)."""
    totals = np.zeros((len(for_first), classes), np.int32 if for_first.dtype == bool else np.float64)
    start = 0
    for i in range(classes - 1):
        pairs = slice(start, start + classes - 1 - i)
        totals[:, i] += np.einsum("ij->i", for_first[:, pairs], dtype=totals.dtype)
        totals[:, i + 1 :] += for_second[:, pairs]
        start = pairs.stop
    return totals
