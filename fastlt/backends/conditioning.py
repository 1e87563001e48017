"""When a distance may be expanded as |x|^2 + |z|^2 - 2 x.z, which is fast but cancels between close, distant rows.

In the kernel's own units, a row's reach is t = |scale| * measure(x - centre, 0), and expanding errs by about eps * t.
That is harmless for a row whose reach is within `safe_reach`, and for a pair whose scaled distance is at least
`cancellation_zone(t)`. Any other pair must be computed from its differences.
"""

from typing import Any

import numpy as np

from fastlt.backends.placement import is_indirect
from fastlt.formulas.kernels import Kernel

_SAMPLE_ROWS = 63


def sample_rows(X: Any, count: int = _SAMPLE_ROWS) -> Any:
    """Up to `count` rows spread over X, on the host. They steer only the speed and the rounding of a result."""
    n = X.shape[0]
    if n <= count:
        return X[np.arange(n)] if is_indirect(X) else X
    return X[np.arange(count) * (n - 1) // (count - 1)]


def column_medians(sample: np.ndarray) -> np.ndarray:
    """A centre that outliers do not move, and that turns a column's usual value into zero if it has one."""
    return np.sort(sample, axis=0)[(len(sample) - 1) // 2].astype(np.float64)


def safe_reach(name: str, precision: Any) -> float:
    if name == "matern12":  # the square root magnifies any error near zero
        return 0.0
    return 32.0 if np.dtype(precision) == np.float32 else 128.0


def cancellation_zone(name: str, precision: Any, reach: Any) -> Any:
    vanishes_beyond = 2500 if name.startswith("matern") else 70
    return np.minimum(reach * 0.125, vanishes_beyond + reach * (64 * float(np.finfo(precision).eps)))


def cancels_often(kernel: Kernel, centred_sample: np.ndarray, precision: Any) -> bool:
    """Whether so many squared distances would need recomputing that all are better taken from differences."""
    with np.errstate(over="ignore", invalid="ignore"):
        reach = abs(kernel.scale) * np.einsum("ij,ij->i", centred_sample, centred_sample)
        far = reach > safe_reach(kernel.name, precision)
        if not far.any():
            return False
        products = np.einsum("ik,jk->ij", centred_sample[far], centred_sample)  # BLAS would leave threads spinning
        distances = reach[far, None] + reach - 2 * abs(kernel.scale) * products
        sound = distances >= cancellation_zone(kernel.name, precision, reach[far, None])
    return bool((~sound).sum() - far.sum() > 0.005 * len(reach) ** 2)


def fits_float32(kernel: Kernel) -> bool:
    """Whether the kernel's scale leaves room in float32 for the squares of data that it suits."""
    return kernel.scale == 0 or 1e-20 < abs(kernel.scale) < 1e20
