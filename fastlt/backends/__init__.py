"""Where the arithmetic runs. A back end owns the data and the state of a solver, and offers it coarse steps."""

from fastlt.backends.interface import Backend


def select_backend(device: str | None, n_jobs: int | None) -> Backend:
    """The back end that `device` names. Nothing falls back: one that cannot run raises."""
    if device is None or device == "cpu":
        from fastlt.backends.cpu.backend import CpuBackend

        return CpuBackend(n_jobs)
    if device == "cuda":
        raise RuntimeError("device='cuda' is not available: this build of fastlt has no CUDA back end")
    raise ValueError(f"device must be None, 'cpu' or 'cuda', not {device!r}")
