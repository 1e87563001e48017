"""Arrays of CuPy, torch and Numba, read without a copy through the CUDA array interface."""

import sys
from typing import Any

import numpy as np

from fastlt.backends.cuda import driver, matrices
from fastlt.backends.cuda.arrays import Array
from fastlt.backends.cuda.matrices import DeviceMatrix
from fastlt.backends.interface import KernelOverflowError


def _library(foreign: Any) -> str:
    """The library of an array, or of the class that its own derives from. Any other gets its results from Numba."""
    names = {kind.__module__.partition(".")[0] for kind in type(foreign).__mro__}
    return next((name for name in ("torch", "cupy") if name in names), "numba")


def view(foreign: Any) -> Array:
    if isinstance(foreign, Array):
        return foreign
    if _library(foreign) == "torch":
        foreign = foreign.detach().resolve_neg()
    interface = foreign.__cuda_array_interface__
    address, dtype, strides = interface["data"][0], np.dtype(interface["typestr"]), interface.get("strides")
    if interface.get("mask") is not None or not (dtype.kind in "biu" or dtype in (np.float32, np.float64)):
        kind = "masked arrays" if interface.get("mask") is not None else f"arrays of {foreign.dtype}"
        raise ValueError(f"fastlt does not take {kind} on a GPU: convert it to plain float32 or float64")
    if address % dtype.itemsize or any(stride % dtype.itemsize for stride in strides or ()):
        raise ValueError("fastlt does not take arrays with misaligned elements on a GPU: pass a copy")
    device = driver.get_device(driver.ordinal_holding(address) if address else 0)
    strides = strides and tuple(stride // dtype.itemsize for stride in strides)
    return Array(device, address, tuple(interface["shape"]), dtype, foreign, strides)


def empty_like(model: Any, shape: tuple[int, ...], dtype: Any) -> Array:
    """A new array, whose `owner` comes from the same library as the `DeviceMatrix` or foreign array `model`."""
    model, device = getattr(model, "original", model), view(model).device
    if _library(model) == "torch":
        result = model.new_empty(shape, dtype=getattr(sys.modules["torch"], np.dtype(dtype).name))
    elif _library(model) == "cupy":
        with model.device:
            result = sys.modules["cupy"].empty(shape, dtype)
    else:
        from numba import cuda

        with cuda.gpus[device.ordinal]:
            result = cuda.device_array(shape, dtype)
    return Array(device, result.__cuda_array_interface__["data"][0], shape, dtype, result)


def _as_columns(array: Array) -> Array:
    """A vector as a matrix of one column."""
    if array.ndim != 1:
        return array
    return Array(array.device, array.address, (len(array), 1), array.dtype, array.owner, (*array.strides, 1))


def as_matrix(foreign: Any, name: str, *, allow_vector: bool = False) -> DeviceMatrix:
    """Copied, on its GPU, only if it is not in C order or not of floats. Integers become float64."""
    if isinstance(foreign, DeviceMatrix):
        return foreign
    array = _as_columns(view(foreign)) if allow_vector else view(foreign)
    if array.ndim != 2 or not array.size:
        raise ValueError(
            f"{name} must be a 2D array with at least one sample and one feature, not of shape {array.shape}"
        )
    matrices.check_size(array.shape)
    array.device.synchronize()
    array = matrices.converted(array, np.float32 if array.dtype == np.float32 else np.float64)
    if not matrices.is_finite(array):
        raise ValueError(f"Input {name} contains NaN or infinity.")
    return DeviceMatrix(array, foreign)


def to_host(foreign: Any) -> np.ndarray:
    """A copy of a vector or a matrix."""
    array = view(foreign)
    if array.ndim not in (1, 2):
        raise ValueError(f"Expected an array of one or two dimensions, not of shape {array.shape}")
    array.device.synchronize()
    return matrices.converted(_as_columns(array), array.dtype).get().reshape(array.shape)


def from_host(values: np.ndarray, model: Any) -> Any:
    """Numbers in an array of the same library and GPU as `model`. Strings and objects stay where they are."""
    if isinstance(model, Array) or values.dtype.kind not in "biuf":
        return values
    result = empty_like(model, values.shape, values.dtype).set(values)
    result.device.synchronize()
    return result.owner


def delivered(result: Array, dtype: Any) -> Any:
    """The caller's own array behind a finished `empty_like`, narrowed to `dtype`."""
    if result.dtype != dtype:
        wide, result = result, empty_like(result.owner, result.shape, dtype)
        matrices.copy_into(wide, result)
        if not matrices.is_finite(result):
            raise KernelOverflowError
    return result.owner
