"""Gram matrices, and products with them that never store them."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator

from fastlt.backends import select_backend
from fastlt.backends.blocks.rows import BlockRows
from fastlt.backends.conditioning import fits_float32
from fastlt.backends.interface import Backend, KernelOverflowError, Matrix
from fastlt.backends.placement import dask_arrays, gpu_arrays, is_dask, is_on_gpu, to_host, unwrapped
from fastlt.formulas.kernels import Kernel
from fastlt.inputs import as_matrix, by_blocks, float_type, make_kernel
from fastlt.limits import require_memory


def _prepare(
    X: Any, Z: Any, settings: tuple[Any, ...], read: Callable[[Any, str], Matrix]
) -> tuple[Kernel, Matrix, Matrix]:
    same = Z is None or Z is X
    X = read(X, "X")
    Z = X if same else read(Z, "Z")
    if X.shape[1] != Z.shape[1]:
        raise ValueError(f"X has {X.shape[1]} features, but Z has {Z.shape[1]}")
    name, gamma, degree, coef0 = settings
    return make_kernel(name, 1 / X.shape[1] if gamma is None else gamma, degree, coef0), X, Z


def _on_backend(
    X: Any, Z: Any, settings: tuple[Any, ...], device: str | None, n_jobs: int | None, V: Any = None
) -> tuple[Backend, Kernel, Matrix, Matrix]:
    backend = select_backend(device, n_jobs, X, Z, V)
    place = "cuda" if backend.name == "cuda" else device
    kernel, X, Z = _prepare(X, Z, settings, lambda A, name: as_matrix(by_blocks(A, place, n_jobs, name), name))
    if isinstance(X, BlockRows) or isinstance(Z, BlockRows):
        backend = select_backend(device, n_jobs, X, Z)
    return backend, kernel, X, Z


def _by_chunks(
    function: Callable[..., Any], X: Any, Z: Any, settings: tuple[Any, ...], device: str | None, n_jobs: int | None
) -> tuple[Callable[..., Any], Any, Any]:
    """`function` for the chunks of Dask arrays, and its operands."""
    select_backend(device, n_jobs, X, Z)

    def read(A: Any, name: str) -> Any:
        return dask_arrays().by_rows(A, name) if is_dask(A) else as_matrix(A, name)

    (name, gamma, degree, coef0), X, Z = _prepare(X, Z, settings, read)
    return partial(function, kernel=name, gamma=gamma, degree=degree, coef0=coef0, n_jobs=n_jobs or 1), X, Z


def _check_shape(V: Any, Z: Matrix) -> None:
    if V.ndim not in (1, 2) or len(V) != Z.shape[0]:
        raise ValueError(f"V must have one or two dimensions and Z's {Z.shape[0]} rows, but its shape is {V.shape}")


def _in_dtype_of(X: Matrix, Z: Matrix, kernel: Kernel, compute: Callable[[Any], np.ndarray]) -> np.ndarray:
    """compute(precision) as X's dtype. Only float32 inputs are computed in float32, and only if they stay in range."""
    with np.errstate(over="ignore"):
        if X.dtype == Z.dtype == np.float32 and fits_float32(kernel):
            with suppress(KernelOverflowError):
                return _narrowed(compute(np.float32), X.dtype)
        return _narrowed(compute(np.float64), X.dtype)


def _narrowed(result: np.ndarray, dtype: Any) -> np.ndarray:
    if is_on_gpu(result):
        return gpu_arrays().delivered(result, dtype)
    narrowed = result.astype(dtype, copy=False)
    if narrowed is not result and not np.isfinite(narrowed).all():
        raise KernelOverflowError
    return narrowed


def _matmul(backend: Backend, kernel: Kernel, X: Matrix, Z: Matrix, V: Any, on_gpu: bool = False) -> np.ndarray:
    V = V.toarray() if sparse.issparse(V) else V if is_on_gpu(V) else np.asarray(unwrapped(V))
    _check_shape(V, Z)
    if is_on_gpu(V):
        columns = gpu_arrays().as_matrix(V, "V", allow_vector=True)
    else:
        columns = as_matrix(V.reshape(len(V), -1), "V")

    if not on_gpu:
        require_memory(8.0 * X.shape[0] * columns.shape[1], "This product", "Multiply a block of rows at a time.")

    def product(precision: Any) -> Any:
        expansion: Any = backend.expansion(kernel, Z, columns, precision)
        return expansion.on_gpu(X) if on_gpu else expansion(X)

    return _in_dtype_of(X, Z, kernel, product).reshape(X.shape[0], *V.shape[1:])


def gram(
    X: Any,
    Z: Any = None,
    kernel: str = "linear",
    *,
    gamma: float | None = None,
    degree: float = 3,
    coef0: float = 1,
    device: str | None = None,
    n_jobs: int | None = None,
) -> np.ndarray:
    """Return K[i, j] = kernel(X[i], Z[j]), in O(n m d) time.

    Parameters
    ----------
    X, Z : array-like or sparse matrix of shape (n, d) and (m, d)
        Z is X if it is None.
    kernel : {"linear", "poly", "rbf", "sigmoid", "laplacian", "matern12", "matern32", "matern52"}
        As in `sklearn.metrics.pairwise_kernels`. The Matérn kernels have length scale 1 / sqrt(2 gamma).
    gamma : float, default 1 / d
    degree, coef0 : float
        Of (gamma x.z + coef0) ** degree and tanh(gamma x.z + coef0).
    device : {"cpu", "cuda"} or None
        None follows the input. For an X of CuPy, torch or Numba on a GPU, the result is such an array too.
        If X or Z is a Dask array, so is the result.
    n_jobs : int or None
        Threads; None is every core allowed. The result does not depend on it.

    Returns
    -------
    K : ndarray of shape (n, m), float32 if X is and otherwise float64
    """
    settings = kernel, gamma, degree, coef0
    if is_dask(X) or is_dask(Z):
        on_chunks, X, Z = _by_chunks(gram, X, Z, settings, device, n_jobs)
        return dask_arrays().gram(on_chunks, X, Z, float_type(X))
    backend, function, X, Z = _on_backend(X, Z, settings, device, n_jobs)
    if not is_on_gpu(X):
        size = X.shape[0] * Z.shape[0] * X.dtype.itemsize
        require_memory(size, "This Gram matrix", "kernel_matmul and KernelOperator never store it.")
    return _in_dtype_of(X, Z, function, lambda precision: backend.gram(function, X, None if Z is X else Z, precision))


def kernel_matmul(
    X: Any,
    Z: Any,
    V: Any,
    kernel: str = "linear",
    *,
    gamma: float | None = None,
    degree: float = 3,
    coef0: float = 1,
    device: str | None = None,
    n_jobs: int | None = None,
) -> np.ndarray:
    """Return gram(X, Z, ...) @ V for V of shape (m,) or (m, k), in O(n + m) memory and the dtype of `gram`."""
    settings = kernel, gamma, degree, coef0
    if is_dask(X) or is_dask(Z):
        on_chunks, X, Z = _by_chunks(kernel_matmul, X, Z, settings, device, n_jobs)
        V = V if is_dask(V) else V.toarray() if sparse.issparse(V) else np.asarray(to_host(V))
        _check_shape(V, Z)
        product = dask_arrays().matmul(on_chunks, X, Z, V.reshape(len(V), -1), float_type(X))
        return product[:, 0] if V.ndim == 1 else product
    V = to_host(V) if is_dask(V) else V
    return _matmul(*_on_backend(X, Z, settings, device, n_jobs, V), V, is_on_gpu(X))


class KernelOperator(LinearOperator):
    """gram(X, Z, ...) as a SciPy LinearOperator that is never stored. It refers to X and Z and does not copy them."""

    def __init__(
        self,
        X: Any,
        Z: Any = None,
        kernel: str = "linear",
        *,
        gamma: float | None = None,
        degree: float = 3,
        coef0: float = 1,
        device: str | None = None,
        n_jobs: int | None = None,
    ) -> None:
        settings = kernel, gamma, degree, coef0
        self._backend, self._kernel, self._X, self._Z = _on_backend(X, Z, settings, device, n_jobs)
        super().__init__(self._X.dtype, (self._X.shape[0], self._Z.shape[0]))

    def _matmat(self, V: np.ndarray) -> np.ndarray:
        return _matmul(self._backend, self._kernel, self._X, self._Z, V)

    def _rmatmat(self, V: np.ndarray) -> np.ndarray:
        return _matmul(self._backend, self._kernel, self._Z, self._X, V)

    _matvec, _rmatvec = _matmat, _rmatmat
