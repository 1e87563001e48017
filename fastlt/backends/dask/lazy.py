"""Results with a row for each row of a Dask array. They are Dask arrays too, which any scheduler can compute."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.delayed import delayed

_GRAM_SIDE = 4096  # a chunk of a Gram matrix has at most this many entries, squared

# A function of chunks. Dask hands over the one chunk along an index that the result lacks as a list of one.
Function = Callable[..., np.ndarray]


def by_rows(X: Any, name: str) -> da.Array:
    """X as a matrix in chunks of whole rows, none of them empty."""
    if not isinstance(X, da.Array):
        raise TypeError(f"{name} is a Dask {type(X).__name__}: pass an array, such as {name}.to_dask_array()")
    if X.ndim != 2:
        raise ValueError(f"{name} must have two dimensions, but its shape is {X.shape}")
    if np.isnan(X.shape).any():
        X = X.copy().compute_chunk_sizes()
    if not X.size:
        raise ValueError(f"{name} is empty: its shape is {X.shape}")
    return X.rechunk((tuple(filter(None, X.chunks[0])), -1))


def _chunked(X: Any) -> da.Array:
    """An operand that is in memory becomes one chunk."""
    return X if isinstance(X, da.Array) else da.from_array(X, chunks=-1, name=False, asarray=False)


def _at_most(X: da.Array, height: int) -> da.Array:
    heights = (min(height, chunk - first) for chunk in X.chunks[0] for first in range(0, chunk, height))
    return X.rechunk((tuple(heights), -1))


def _gram_chunk(function: Function, X: list[Any], Z: list[Any]) -> np.ndarray:
    return function(X[0], Z[0])


def gram(function: Function, X: Any, Z: Any, dtype: Any) -> da.Array:
    rows = _at_most(_chunked(X), max(_GRAM_SIDE, _GRAM_SIDE**2 // Z.shape[0]))
    columns = rows if Z is X else _at_most(_chunked(Z), _GRAM_SIDE**2 // max(rows.chunks[0]))
    return da.blockwise(partial(_gram_chunk, function), "ij", rows, "ik", columns, "jk", meta=np.empty((0, 0), dtype))


def _product_chunk(function: Function, X: list[Any], Z: list[Any], V: np.ndarray) -> np.ndarray:
    return function(X[0], Z[0], V)[:, None]


def matmul(function: Function, X: Any, Z: Any, V: Any, dtype: Any) -> da.Array:
    """K(X, Z) @ V for a 2-D V, as a sum over the chunks of Z."""
    X, Z = _chunked(X), _chunked(Z)
    parts = da.blockwise(
        partial(_product_chunk, function), "ijc", X, "ik", Z, "jk", _chunked(V).rechunk((Z.chunks[0], -1)), "jc",
        adjust_chunks={"j": 1}, meta=np.empty((0, 0, 0), dtype),
    )  # fmt: skip
    return parts.sum(axis=1, dtype=np.float64).astype(dtype)


def _answer_chunk(method: str, X: list[Any], model: Any) -> Any:
    return getattr(model, method)(X[0])


def answers(model: Any, method: str, X: Any) -> da.Array:
    """model.method(X), from the model as it is now."""
    X, model = by_rows(X, "X"), copy.deepcopy(model)
    model.device, model.n_jobs = None, model.n_jobs or 1  # Dask runs a chunk on each of its threads
    trial = getattr(model, method)(np.zeros((1, X.shape[1]), X.dtype))  # also raises now what is wrong for any rows
    return da.blockwise(
        partial(_answer_chunk, method), "ic"[: trial.ndim], X, "ik", delayed(model, traverse=False), None,
        new_axes=dict(zip("c", trial.shape[1:], strict=False)), meta=trial[:0],
    )  # fmt: skip
