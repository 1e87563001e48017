"""Refusing at once a job that could only end by exhausting the machine's memory."""

import os


def require_memory(size: float, purpose: str, advice: str) -> None:
    """Raise unless `size` bytes fit in physical memory. Windows does not overcommit, so it refuses by itself."""
    if size < 1e8 or not hasattr(os, "sysconf"):
        return
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if size > installed:
        raise MemoryError(
            f"{purpose} needs {size / 1e9:,.1f} GB, but this machine has {installed / 1e9:,.1f} GB. {advice}"
        )
