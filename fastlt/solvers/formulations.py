"""Each SVM as data for the one dual solver. `limits` bound the rows' coefficients: C times weight, or just weight."""

from collections.abc import Sequence

import numpy as np

from fastlt.backends.dual import DualProblems

# Two arrays of row numbers: the class on the positive side of a machine, and the class on its negative side.
Sides = tuple[np.ndarray, np.ndarray]


def _signed_rows(pairs: Sequence[Sides]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows of all sides in turn, their signs, and the bounds between the sides."""
    sides = [side for pair in pairs for side in pair]
    sizes = [len(side) for side in sides]
    return np.concatenate(sides), np.array([1.0, -1.0] * len(pairs)).repeat(sizes), np.cumsum([0, *sizes])


def _one_group_each(bounds: np.ndarray) -> np.ndarray:
    merged = bounds.copy()
    merged[1::2] = bounds[2::2]
    return merged


def _box(signed_limits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.minimum(signed_limits, 0), np.maximum(signed_limits, 0)


def _fill(limits: np.ndarray, total: float) -> np.ndarray:
    """Coefficients that sum to `total`, as few as possible, taken from all over the rows: files are often sorted."""
    order = np.random.default_rng(0).permutation(len(limits))
    filled = np.empty(len(limits))
    filled[order] = np.clip(total - (limits[order].cumsum() - limits[order]), 0, limits[order])
    return limits.copy() if total >= limits.sum() else filled


def classification(pairs: Sequence[Sides], limits: np.ndarray, intercept_weight: float | None) -> DualProblems:
    """beta = y alpha. The decision function is K beta + offsets[0]."""
    rows, signs, bounds = _signed_rows(pairs)
    return DualProblems(
        _one_group_each(bounds), rows, signs, *_box(signs * limits[rows]), np.zeros(len(rows)), intercept_weight
    )


def largest_nu(pair: Sides, limits: np.ndarray) -> float:
    totals = [float(limits[side].sum()) for side in pair]
    return 2 * min(totals) / sum(totals)


def nu_classification(pairs: Sequence[Sides], limits: np.ndarray, nu: float) -> DualProblems:
    """A group for each class. K beta + mean(offsets) is the decision function times (offsets[1] - offsets[0]) / 2."""
    rows, signs, bounds = _signed_rows(pairs)
    shares = [min(nu, largest_nu(pair, limits)) * sum(limits[side].sum() for side in pair) / 2 for pair in pairs]
    start = np.concatenate(
        [_fill(limits[side], share) for pair, share in zip(pairs, shares, strict=True) for side in pair]
    )
    return DualProblems(bounds, rows, np.zeros(len(rows)), *_box(signs * limits[rows]), signs * start)


def regression(
    rows: np.ndarray, y: np.ndarray, limits: np.ndarray, epsilon: float, intercept_weight: float | None
) -> DualProblems:
    """Two variables a row, alpha and -alpha*, in two halves. The prediction is K beta + offsets[0]."""
    rows, signs, bounds = _signed_rows([(rows, rows)])
    box = _box(signs * limits[rows])
    return DualProblems(
        _one_group_each(bounds), rows, y[rows] - epsilon * signs, *box, np.zeros(len(rows)), intercept_weight
    )


def nu_regression(rows: np.ndarray, y: np.ndarray, limits: np.ndarray, nu: float) -> DualProblems:
    """As `regression`, with a group for each half. The prediction is K beta + mean(offsets)."""
    start = _fill(limits[rows], nu * limits[rows].sum() / 2)
    rows, signs, bounds = _signed_rows([(rows, rows)])
    return DualProblems(bounds, rows, y[rows], *_box(signs * limits[rows]), np.concatenate([start, -start]))


def one_class(rows: np.ndarray, limits: np.ndarray, nu: float) -> DualProblems:
    """The decision function is K beta + offsets[0]."""
    count, high = len(rows), limits[rows]
    return DualProblems(
        np.array([0, count, count]), rows, np.zeros(count), np.zeros(count), high, _fill(high, nu * high.sum())
    )


def tolerance_for_mass(problems: DualProblems, tol: float) -> np.ndarray:
    """Without a linear term, gradients are as small as the coefficients' sum, so a tiny nu needs a tiny tolerance."""
    return tol * np.minimum(1, problems.sums(abs(problems.start)))
