"""Arrays in a GPU's memory."""

import math
from contextlib import suppress
from typing import Any, NoReturn

import numpy as np

from fastlt.backends.cuda.driver import Device


class _Allocation:
    def __init__(self, device: Device, size: int) -> None:
        self.device, self.address = device, 0
        try:
            self.address = device.allocate(max(size, 1))
        except MemoryError:
            raise too_large(device, size, "An array") from None

    def __del__(self) -> None:
        with suppress(Exception):  # at exit, or after a fault of the GPU, the driver frees everything itself
            if self.address:
                self.device.free(self.address)


def too_large(device: Device, size: int, what: str) -> MemoryError:
    free = device.free_bytes()
    return MemoryError(f"{what} needs {size / 2**20:,.0f} MiB on the GPU, and {free / 2**20:,.0f} MiB are free")


def require_memory(device: Device, size: int, what: str) -> None:
    """Refuse a job before it starts. Asking costs as much as a small job takes, so those just try."""
    if size > 2**24 and size > device.free_bytes():
        raise too_large(device, size, what)


class Array:
    """Elements at `address`, kept alive by `owner`. `strides` counts elements; ours are all in C order."""

    is_cuda = True

    def __init__(
        self, device: Device, address: int, shape: tuple[int, ...], dtype: Any, owner: Any, strides: Any = None
    ) -> None:
        self.device, self.address, self.shape, self.dtype, self.owner = device, address, shape, np.dtype(dtype), owner
        self.size, self.ndim = math.prod(shape), len(shape)
        self.nbytes = self.size * self.dtype.itemsize
        self.strides = strides or tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "This refers to an array on a GPU, so it cannot be pickled or copied: build it from NumPy arrays"
        )

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: int | slice) -> "Array":
        """A view of one row, or of consecutive rows."""
        if isinstance(rows, slice):
            first, stop, _ = rows.indices(len(self))
            shape, strides = (max(0, stop - first), *self.shape[1:]), self.strides
        else:
            first, shape, strides = range(len(self))[rows], self.shape[1:], self.strides[1:]
        address = self.address + first * self.strides[0] * self.dtype.itemsize
        return Array(self.device, address, shape, self.dtype, self.owner, strides)

    def at(self, offset: int) -> int:
        """The address `offset` elements in."""
        return self.address + offset * self.dtype.itemsize

    def clear(self) -> "Array":
        if self.size:
            self.device.clear(self.address, self.nbytes)
        return self

    def set(self, values: Any) -> "Array":
        if self.size:
            self.device.upload(self.address, np.ascontiguousarray(values, self.dtype).reshape(self.shape))
        return self

    def get(self, out: np.ndarray | None = None) -> np.ndarray:
        out = np.empty(self.shape, self.dtype) if out is None else out
        if self.size:
            self.device.download(out, self.address)
        return out


def empty(device: Device, shape: int | tuple[int, ...], dtype: Any) -> Array:
    shape = shape if isinstance(shape, tuple) else (shape,)
    allocation = _Allocation(device, math.prod(shape) * np.dtype(dtype).itemsize)
    return Array(device, allocation.address, shape, dtype, allocation)


def zeros(device: Device, shape: int | tuple[int, ...], dtype: Any) -> Array:
    return empty(device, shape, dtype).clear()


def upload(device: Device, values: Any, dtype: Any = None) -> Array:
    return empty(device, np.shape(values), dtype or values.dtype).set(values)


def padded(count: int, dtype: Any) -> int:
    """The stride of rows of `count` elements that each start on 16 bytes."""
    return count + -count % (16 // np.dtype(dtype).itemsize)
