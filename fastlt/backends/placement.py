"""Arrays on a GPU, on a cluster or on disk, as the rest of the package meets them. Only then is a back end imported."""

import mmap
import warnings
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Any, TypeVar

import numpy as np
from scipy import sparse

from fastlt.backends.blocks.rows import BlockRows, block_height, spans, stacked

Method = TypeVar("Method", bound=Callable[..., Any])


def is_on_gpu(X: Any) -> bool:
    if X is None or type(X) is np.ndarray:
        return False
    # A torch tensor that needs gradients raises when asked for the interface.
    return getattr(X, "is_cuda", False) is True or hasattr(X, "__cuda_array_interface__")


def gpu_arrays() -> Any:
    return import_module("fastlt.backends.cuda.foreign")


def unwrapped(values: Any) -> Any:
    """A CPU tensor of torch as a NumPy view. scikit-learn would widen float32, and fail on one that needs gradients."""
    if getattr(values, "is_cpu", False) is not True or not hasattr(values, "detach"):
        return values
    return (values.double() if str(values.dtype) == "torch.bfloat16" else values).detach().numpy()


def is_dask(X: Any) -> bool:
    return type(X) is not np.ndarray and type(X).__module__.partition(".")[0] == "dask"


def dask_arrays() -> Any:
    return import_module("fastlt.backends.dask.lazy")


def is_mapped(X: Any) -> bool:
    """Whether X is a dense or CSR matrix in a memory map, and larger than the block that may be copied at a time."""
    memory = X.data if sparse.issparse(X) and X.format == "csr" else X
    if not isinstance(memory, np.ndarray):
        return False
    while isinstance(memory, np.ndarray | memoryview):
        memory = memory.base if isinstance(memory, np.ndarray) else memory.obj
    return isinstance(memory, mmap.mmap) and X.ndim == 2 and X.shape[0] > 0 and len(row_spans(X)) > 1


def row_spans(X: Any) -> list[slice]:
    return list(spans(X.shape[0], block_height(X.size / X.shape[0])))


def is_indirect(X: Any) -> bool:
    """Whether X belongs to a back end, and gives others only its shape, dtype and variance, and copies of rows."""
    return isinstance(X, BlockRows) or is_on_gpu(X)


def to_host(values: Any) -> Any:
    """Labels, targets or weights as NumPy has them, if they were on a GPU, on a cluster or in a tensor."""
    if is_dask(values):
        return values.compute()
    return gpu_arrays().to_host(values) if is_on_gpu(values) else unwrapped(values)


def require_on_host(X: Any) -> None:
    """For certificates and randomised predictors, which index their rows and compare predictions in NumPy."""
    if is_on_gpu(X):
        raise ValueError("This takes no arrays on a GPU: copy X to the host, and give the estimator device='cuda'")


def answers_in_kind(method: Method) -> Method:
    """For a method of X: given an array on a GPU or a Dask array, it returns one of the same library.

    A memory map is answered a block at a time. A method with more parameters, such as a seed, always sees all rows.
    """
    row_by_row = method.__code__.co_argcount == 2

    @wraps(method)
    def answer(self: Any, X: Any, *args: Any, **kwargs: Any) -> Any:
        if row_by_row and is_dask(X):
            return dask_arrays().answers(self, method.__name__, X)
        if row_by_row and is_mapped(X):
            return stacked([method(self, X[span]) for span in row_spans(X)])
        if not is_on_gpu(X):
            return method(self, X, *args, **kwargs)
        return gpu_arrays().from_host(method(self, gpu_arrays().as_matrix(X, "X"), *args, **kwargs), X)

    return answer  # type: ignore[return-value]


def device_for_prediction(device: str | None) -> str | None:
    """A fitted model is only numbers, so one that came from a GPU still predicts on a machine that has none."""
    if device == "cuda":
        try:
            import_module("fastlt.backends.cuda.driver").get_device(0)
        except RuntimeError as error:
            warnings.warn(
                f"Predicting on the CPU, because {error}. set_params(device='cpu') silences this.", stacklevel=2
            )
            return "cpu"
    return device
