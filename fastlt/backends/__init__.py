"""Where the arithmetic runs. A back end owns the data and the state of a solver, and offers it coarse steps."""

from typing import Any

from fastlt.backends.blocks.rows import BlockRows
from fastlt.backends.interface import Backend
from fastlt.backends.placement import is_dask, is_on_gpu


def select_backend(device: str | None, n_jobs: int | None, *inputs: Any) -> Backend:
    """The back end that `device` names; None follows the `inputs`. Nothing falls back: one that cannot run raises."""
    on_gpu = [X for X in inputs if is_on_gpu(X)]
    places = {
        X.device if isinstance(X, BlockRows) else "dask" for X in inputs if isinstance(X, BlockRows) or is_dask(X)
    }
    if "dask" in places and (device is not None or on_gpu):
        raise ValueError("a Dask array runs on its cluster, with device=None and no array on a GPU: else compute() it")
    if places and device in (None, "cpu"):
        from fastlt.backends.blocks.backend import BlockBackend

        return BlockBackend("dask" if "dask" in places else "cpu", n_jobs)
    if device == "cuda" or (device is None and on_gpu):
        from fastlt.backends.cuda.backend import CudaBackend

        return CudaBackend(*on_gpu)
    if device == "cpu" and on_gpu:
        raise ValueError("device='cpu' was given an array on a GPU: copy it to the host, or leave device=None")
    if device is None or device == "cpu":
        from fastlt.backends.cpu.backend import CpuBackend

        return CpuBackend(n_jobs)
    raise ValueError(f"device must be None, 'cpu' or 'cuda', not {device!r}")
