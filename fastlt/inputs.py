"""Turning what users pass into the `Matrix` and `Kernel` that back ends take."""

import math
import tempfile
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
from scipy import sparse

from fastlt.backends.blocks.rows import BlockRows, mapped_rows
from fastlt.backends.interface import Matrix
from fastlt.backends.placement import dask_arrays, gpu_arrays, is_dask, is_mapped, is_on_gpu, row_spans, unwrapped
from fastlt.formulas.kernels import KERNEL_NAMES, Kernel

_FLOATS = (np.float64, np.float32)


def is_clean(X: Any) -> bool:
    """Whether X is already a dense `Matrix`. scikit-learn's full check would outlast a small job."""
    if type(X) is not np.ndarray or X.ndim != 2 or X.dtype not in _FLOATS or not X.size or not X.flags.c_contiguous:
        return False
    return math.isfinite(np.einsum("i->", X.reshape(-1)))


def as_matrix(X: Any, name: str = "X") -> Matrix:
    """X as a `Matrix`, copied only if it has to be. float32 stays float32, and all else becomes float64."""
    if is_clean(X) or isinstance(X, BlockRows):
        return X
    if is_on_gpu(X):
        return gpu_arrays().as_matrix(X, name)
    from sklearn.utils import check_array

    return tidy(
        check_array(within_reach(X, name), accept_sparse="csr", dtype=_FLOATS, order="C", input_name=name), name
    )


def float_type(X: Any) -> Any:
    return np.float32 if X.dtype == np.float32 else np.float64


def refuse_dask(X: Any, name: str = "X") -> None:
    if is_dask(X):
        raise TypeError(
            f"{name} is a Dask array, and only the built-in kernels run on a cluster. Pass {name}.compute()"
        )


def within_reach(X: Any, name: str = "X") -> Any:
    """X for code that reads it at random, such that scikit-learn's validation will not bring all of it into memory."""
    refuse_dask(X, name)
    return mapped_as(X, float_type(X)) if is_mapped(X) and not sparse.issparse(X) else unwrapped(X)


def mapped_as(X: np.ndarray, dtype: Any) -> np.ndarray:
    """A dense memory map in this dtype and in C order: as it lies, or else converted into a nameless temporary file."""
    if X.dtype == dtype and X.flags.c_contiguous and X.flags.aligned:
        return X
    with tempfile.TemporaryFile() as file:
        for span in row_spans(X):
            file.write(as_matrix(X[span]).astype(dtype, copy=False).data)
        file.flush()
        return np.asarray(np.memmap(file, dtype, "r", shape=X.shape))


def by_blocks(X: Any, device: str | None, n_jobs: int | None, name: str = "X") -> Any:
    """A Dask array, or a memory map that is not bound for a GPU, as checked `BlockRows`. Anything else as it is."""
    rows: BlockRows
    if is_dask(X):
        X = dask_arrays().by_rows(X, name)
        from fastlt.backends.dask.rows import ClusterRows

        rows = ClusterRows(X, float_type(X), partial(_clean_block, float_type(X), name), n_jobs)
    elif device != "cuda" and is_mapped(X):
        source = _checked_csr(X, name) if sparse.issparse(X) else np.asarray(X)
        rows = mapped_rows(source, float_type(X), partial(_clean_block, float_type(X), name), n_jobs)
    else:
        return X
    rows.check()
    return rows


def _clean_block(dtype: Any, name: str, block: Any) -> Matrix:
    return as_matrix(block, name).astype(dtype, copy=False)


def tidy(X: Any, name: str = "X") -> Matrix:
    """The result of scikit-learn's validation as a `Matrix`. The caller's arrays are never changed."""
    if not sparse.issparse(X):
        return X
    X = _checked_csr(X, name)
    if not X.has_canonical_format:
        X = X.copy()
        X.sum_duplicates()
    return X


def _checked_csr(X: Any, name: str) -> Any:
    # A new object, because SciPy trusts the flags of the old one, which its owner may have outdated.
    X = sparse.csr_array((X.data, X.indices, X.indptr), shape=X.shape)
    try:
        X.check_format()  # compiled code trusts every index
    except ValueError as error:
        raise ValueError(f"{name} is not a valid sparse matrix: {error}") from error
    return X


def make_kernel(name: Any, gamma: Any, degree: Any, coef0: Any) -> Kernel:
    name = "poly" if name == "polynomial" else name
    if not isinstance(name, str) or name not in KERNEL_NAMES:
        raise ValueError(f"kernel must be one of {', '.join(KERNEL_NAMES)}, not {name!r}")
    for parameter, value, least in (("gamma", gamma, 0), ("degree", degree, 0), ("coef0", coef0, -math.inf)):
        if not isinstance(value, Real) or not math.isfinite(value) or value < least:
            raise ValueError(f"{parameter} must be a finite number{'' if least else ' >= 0'}, not {value!r}")
    return Kernel(name, float(gamma), float(degree), float(coef0))
