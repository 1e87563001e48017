"""Turning what users pass into the `Matrix` and `Kernel` that back ends take."""

import math
from numbers import Real
from typing import Any

import numpy as np
from scipy import sparse

from fastlt.backends.interface import Matrix
from fastlt.backends.placement import gpu_arrays, is_on_gpu, unwrapped
from fastlt.formulas.kernels import KERNEL_NAMES, Kernel

_FLOATS = (np.float64, np.float32)


def is_clean(X: Any) -> bool:
    """Whether X is already a dense `Matrix`. scikit-learn's full check would outlast a small job."""
    if type(X) is not np.ndarray or X.ndim != 2 or X.dtype not in _FLOATS or not X.size or not X.flags.c_contiguous:
        return False
    return math.isfinite(np.einsum("i->", X.reshape(-1)))


def as_matrix(X: Any, name: str = "X") -> Matrix:
    """X as a `Matrix`, copied only if it has to be. float32 stays float32, and all else becomes float64."""
    if is_clean(X):
        return X
    if is_on_gpu(X):
        return gpu_arrays().as_matrix(X, name)
    from sklearn.utils import check_array

    return tidy(check_array(unwrapped(X), accept_sparse="csr", dtype=_FLOATS, order="C", input_name=name), name)


def tidy(X: Any, name: str = "X") -> Matrix:
    """The result of scikit-learn's validation as a `Matrix`. The caller's arrays are never changed."""
    if not sparse.issparse(X):
        return X
    # A new object, because SciPy trusts the flags of the old one, which its owner may have outdated.
    X = sparse.csr_array((X.data, X.indices, X.indptr), shape=X.shape)
    try:
        X.check_format()  # compiled code trusts every index
    except ValueError as error:
        raise ValueError(f"{name} is not a valid sparse matrix: {error}") from error
    if not X.has_canonical_format:
        X = X.copy()
        X.sum_duplicates()
    return X


def make_kernel(name: Any, gamma: Any, degree: Any, coef0: Any) -> Kernel:
    name = "poly" if name == "polynomial" else name
    if not isinstance(name, str) or name not in KERNEL_NAMES:
        raise ValueError(f"kernel must be one of {', '.join(KERNEL_NAMES)}, not {name!r}")
    for parameter, value, least in (("gamma", gamma, 0), ("degree", degree, 0), ("coef0", coef0, -math.inf)):
        if not isinstance(value, Real) or not math.isfinite(value) or value < least:
            raise ValueError(f"{parameter} must be a finite number{'' if least else ' >= 0'}, not {value!r}")
    return Kernel(name, float(gamma), float(degree), float(coef0))
