"""One GPU, through the CUDA driver: memory, copies, launches and graphs.

All work goes to the default stream of the GPU's primary context, which CuPy, torch and Numba use too. Numba's own
launcher spends 30 to 60 microseconds typing its arguments, longer than most of our kernels run.
"""

import ctypes
import struct
import weakref
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from fastlt.backends.cuda.compiling import Kernel, build

OLDEST_CAPABILITY = (8, 0)
_KEPT_BYTES = 2**30  # of freed memory, which the next call then need not ask the system for
_STREAM = 0
_EXTRA = struct.Struct("6Q")  # the driver's list for passing all parameters in one buffer, then that buffer's size


class Launch(NamedTuple):
    """A kernel, its number of blocks along up to three axes, and its arguments: numbers, arrays, tuples of those."""

    kernel: Kernel
    grid: int | tuple[int, ...]
    arguments: Sequence[Any]

    @property
    def blocks(self) -> tuple[int, ...]:
        return (*self.grid, 1, 1)[:3] if isinstance(self.grid, tuple) else (self.grid, 1, 1)

    def packed(self) -> bytes:
        flat = (
            part for argument in self.arguments for part in (argument if isinstance(argument, tuple) else [argument])
        )
        return self.kernel.layout.pack(*[getattr(part, "address", part) for part in flat])


@cache
def _driver() -> Any:
    if find_spec("numba_cuda") is None:
        raise RuntimeError("device='cuda' needs the CUDA packages: pip install '.[cuda]' in fastlt's checkout")
    from cuda.bindings import driver

    try:
        (status,) = driver.cuInit(0)
    except Exception as error:  # its type varies with the version of the bindings
        raise RuntimeError("device='cuda' needs an NVIDIA GPU and its driver, and no driver was found") from error
    _check(status, "device='cuda' needs an NVIDIA GPU, and none is usable")
    return driver


def _check(status: Any, doing: str) -> None:
    if status:
        error = MemoryError if status.name == "CUDA_ERROR_OUT_OF_MEMORY" else RuntimeError
        forked = status.name == "CUDA_ERROR_NOT_INITIALIZED"
        raise error(f"{doing}: {status.name}" + " (CUDA does not survive a fork: spawn the process instead)" * forked)


def _call(name: str, *arguments: Any) -> Any:
    status, *results = getattr(_driver(), name)(*arguments)
    if status:
        _check(status, f"The GPU failed in {name}")
    return results[0] if len(results) == 1 else results


class Device:
    """Nothing waits for the GPU but `download`, `synchronize`, and `upload` of a large array."""

    def __init__(self, ordinal: int) -> None:
        driver, count = _driver(), _call("cuDeviceGetCount")
        if not 0 <= ordinal < count:
            raise RuntimeError(f"There is no GPU cuda:{ordinal}: this process sees {count}")
        self.ordinal, self._handle = ordinal, _call("cuDeviceGet", ordinal)
        self.model = _call("cuDeviceGetName", 128, self._handle).partition(b"\0")[0].decode()
        self.capability = self._attribute("COMPUTE_CAPABILITY_MAJOR"), self._attribute("COMPUTE_CAPABILITY_MINOR")
        if self.capability < OLDEST_CAPABILITY:
            raise RuntimeError(f"fastlt needs a GPU of compute capability 8.0 or later, which the {self.model} is not")
        self.multiprocessors = self._attribute("MULTIPROCESSOR_COUNT")
        self._context = _call("cuDevicePrimaryCtxRetain", self._handle)
        self._functions: dict[Kernel, tuple[Any, int]] = {}
        properties = driver.CUmemPoolProps()
        properties.allocType = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = ordinal
        self._pool = self._call("cuMemPoolCreate", properties)
        threshold = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        self._call("cuMemPoolSetAttribute", self._pool, threshold, driver.cuuint64_t(_KEPT_BYTES))

    def __reduce__(self) -> tuple[Any, ...]:
        return get_device, (self.ordinal,)  # the driver's handles mean nothing in another process

    def _attribute(self, name: str) -> int:
        attribute = getattr(_driver().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return _call("cuDeviceGetAttribute", attribute, self._handle)

    def _call(self, name: str, *arguments: Any) -> Any:
        """A call in this GPU's context, which leaves the thread's current GPU as the user set it."""
        _call("cuCtxPushCurrent", self._context)
        try:
            return _call(name, *arguments)
        finally:
            _driver().cuCtxPopCurrent()

    def free_bytes(self) -> int:
        kinds = _driver().CUmemPool_attribute
        reserved, used = (
            int(self._call("cuMemPoolGetAttribute", self._pool, kind))
            for kind in (kinds.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, kinds.CU_MEMPOOL_ATTR_USED_MEM_CURRENT)
        )
        return self._call("cuMemGetInfo")[0] + reserved - used

    def allocate(self, size: int) -> int:
        return int(self._call("cuMemAllocFromPoolAsync", size, self._pool, _STREAM))

    def free(self, address: int) -> None:
        self._call("cuMemFreeAsync", address, _STREAM)

    def clear(self, address: int, size: int) -> None:
        self._call("cuMemsetD8Async", address, 0, size, _STREAM)

    def copy(self, target: int, source: int, size: int) -> None:
        self._call("cuMemcpyDtoDAsync", target, source, size, _STREAM)

    def upload(self, address: int, source: np.ndarray) -> None:
        self._call("cuMemcpyHtoD", address, source.ctypes.data, source.nbytes)

    def download(self, target: np.ndarray, address: int) -> None:
        self._call("cuMemcpyDtoH", target.ctypes.data, address, target.nbytes)

    def synchronize(self) -> None:
        """Wait for every stream, since an array's producer need not say which one it used."""
        self._call("cuCtxSynchronize")

    def _function(self, kernel: Kernel) -> tuple[Any, int]:
        if kernel not in self._functions:
            cubin, entry, shared_bytes = build(kernel, self.capability)
            function = self._call("cuModuleGetFunction", self._call("cuModuleLoadData", cubin), entry)
            limit = _driver().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            self._call("cuFuncSetAttribute", function, limit, shared_bytes)
            self._functions[kernel] = function, shared_bytes
        return self._functions[kernel]

    @staticmethod
    def _parameters(launch: Launch) -> Any:
        values = launch.packed()
        buffer = ctypes.create_string_buffer(_EXTRA.size + len(values))
        start, buffer_follows, size_follows, end = ctypes.addressof(buffer), 1, 2, 0
        size_at, values_at = start + _EXTRA.size - 8, start + _EXTRA.size
        buffer.raw = _EXTRA.pack(buffer_follows, values_at, size_follows, size_at, end, len(values)) + values
        return buffer

    def launch(self, kernel: Kernel, grid: int | tuple[int, ...], *arguments: Any) -> None:
        launch = Launch(kernel, grid, arguments)
        if all(blocks := launch.blocks):
            (function, shared_bytes), buffer = self._function(kernel), self._parameters(launch)
            shape = (*blocks, kernel.threads, 1, 1, shared_bytes)
            self._call("cuLaunchKernel", function, *shape, _STREAM, 0, ctypes.addressof(buffer))

    def record(self, launches: Sequence[Launch]) -> "Graph":
        """The launches as a CUDA graph, to be run in order with one call."""
        graph = self._call("cuGraphCreate", 0)
        previous: list[Any] = []
        try:
            for launch in launches:
                node, buffer = _driver().CUDA_KERNEL_NODE_PARAMS(), self._parameters(launch)
                node.func, node.sharedMemBytes = self._function(launch.kernel)
                node.gridDimX, node.gridDimY, node.gridDimZ = launch.blocks
                node.blockDimX, node.blockDimY, node.blockDimZ = launch.kernel.threads, 1, 1
                node.extra = ctypes.addressof(buffer)
                previous = [self._call("cuGraphAddKernelNode", graph, previous or None, len(previous), node)]
            return Graph(self, self._call("cuGraphInstantiate", graph, 0), launches)
        finally:
            self._call("cuGraphDestroy", graph)


class Graph:
    def __init__(self, device: Device, executable: Any, launches: Sequence[Launch]) -> None:
        self._device, self._executable = device, executable
        self._launches = launches  # keeps their arrays alive
        weakref.finalize(self, device._call, "cuGraphExecDestroy", executable).atexit = False

    def replay(self) -> None:
        self._device._call("cuGraphLaunch", self._executable, _STREAM)


@cache
def get_device(ordinal: int) -> Device:
    return Device(ordinal)


def ordinal_holding(address: int) -> int:
    """The GPU in whose memory an address lies."""
    return _call("cuPointerGetAttribute", _driver().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address)
