"""Preconditioned conjugate gradients, with float32 products for as long as float64 residuals bear them out."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastlt.backends.interface import KernelOverflowError
from fastlt.solvers.checkpoints import NO_CHECKPOINT, Checkpoint

Product = Callable[[np.ndarray, Any], np.ndarray]  # (V, precision) -> A @ V

_CHECK_AFTER_FALL = 300.0
_CHECK_AFTER_STEPS = 60
_FLOAT32_ERROR = 1e-3  # of the first step, as a share of the right-hand side
_RECORDED = ("X", "residual", "direction", "energy", "checked", "checked_at", "iteration", "rough")


class Solution(NamedTuple):
    values: np.ndarray
    iterations: int
    residual: float  # the largest |b - A x| / |b| among the columns, from a float64 product


def _dots(A: np.ndarray, B: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->j", A, B)


def _largest_norm(A: np.ndarray) -> float:
    return float(np.sqrt(_dots(A, A).max()))


def _ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return np.divide(above, below, out=np.zeros(len(above)), where=below > 0)


def _float32_suffices(product: Product, direction: np.ndarray, image: np.ndarray, step: np.ndarray) -> bool:
    try:
        with np.errstate(over="ignore", invalid="ignore"):
            return _largest_norm((product(direction, np.float32) - image) * step) < _FLOAT32_ERROR
    except KernelOverflowError:
        return False


def conjugate_gradients(
    product: Product,
    precondition: Callable[[np.ndarray], np.ndarray],
    B: np.ndarray,
    tol: float,
    max_iter: int,
    report: Callable[[float], None],
    try_float32: bool,
    checkpoint: Checkpoint = NO_CHECKPOINT,
) -> Solution:
    """Solve A x = b for each column b of B, where A is positive definite, until |b - A x| <= tol |b|.

    It also ends at `max_iter`, and when float64 can get no closer.
    """
    sizes = np.hypot.reduce(B, axis=0, initial=0.0)
    B = B / np.where(sizes > 0, sizes, 1)
    X, residual, direction, energy = np.zeros_like(B), B.copy(), np.zeros_like(B), np.zeros(len(sizes))
    checked, checked_at, iteration, rough = _largest_norm(B), 0, 0, False
    stage = checkpoint.stage(B, tol, max_iter)
    if stage.found:
        X, residual, direction, energy = (stage.found[name] for name in _RECORDED[:4])
        checked, checked_at, iteration, rough = (stage.found[name].item() for name in _RECORDED[4:])

    def record() -> dict[str, Any]:
        state = X.copy(), residual.copy(), direction, energy, checked, checked_at, iteration, rough
        return dict(zip(_RECORDED, state, strict=True))

    while checked > tol and iteration < max_iter and not stage.found.get("ended"):
        preconditioned = precondition(residual)
        previous, energy = energy, _dots(residual, preconditioned)
        direction = preconditioned + _ratio(energy, previous) * direction
        image = product(direction, np.float32 if rough else np.float64)
        step = _ratio(energy, _dots(direction, image))
        X += step * direction
        residual -= step * image
        iteration, size = iteration + 1, _largest_norm(residual)
        if iteration == 1 and try_float32 and size > 0.01:
            rough = _float32_suffices(product, direction, image, step)
        report(float(np.log(np.clip(size, tol, 1)) / np.log(tol)))

        overdue = rough and (size * _CHECK_AFTER_FALL < checked or iteration - checked_at >= _CHECK_AFTER_STEPS)
        if size <= tol or overdue or iteration == max_iter or not step.any():
            recurred, residual = residual, B - product(X, np.float64)
            before, checked, checked_at = checked, _largest_norm(residual), iteration
            if _largest_norm(residual - recurred) > 0.3 * size or not step.any():  # rounding has taken over
                if not rough and checked > before / 2:
                    break
                rough, energy = False, np.zeros(len(sizes))
            # A column far ahead of the others may be lost in rounding before them, and then starts afresh by itself.
            energy = np.where(
                _dots(residual - recurred, residual - recurred) > 0.1 * _dots(recurred, recurred), 0, energy
            )
        stage.offer(record)
    stage.keep(lambda: {**record(), "ended": True})
    return Solution(X * sizes, iteration, checked)
