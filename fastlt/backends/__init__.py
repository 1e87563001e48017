"""Where the arithmetic runs. A back end owns the data and the state of a solver, and offers it coarse steps."""

from typing import Any

from fastlt.backends.interface import Backend
from fastlt.backends.placement import is_on_gpu


def select_backend(device: str | None, n_jobs: int | None, *inputs: Any) -> Backend:
    """The back end that `device` names; None follows the `inputs`. Nothing falls back: one that cannot run raises."""
    on_gpu = [X for X in inputs if is_on_gpu(X)]
    if device == "cuda" or (device is None and on_gpu):
        from fastlt.backends.cuda.backend import CudaBackend

        return CudaBackend(*on_gpu)
    if device == "cpu" and on_gpu:
        raise ValueError("device='cpu' was given an array on a GPU: copy it to the host, or leave device=None")
    if device is None or device == "cpu":
        from fastlt.backends.cpu.backend import CpuBackend

        return CpuBackend(n_jobs)
    raise ValueError(f"device must be None, 'cpu' or 'cuda', not {device!r}")
