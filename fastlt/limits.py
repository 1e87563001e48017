"""Refusing at once a job that could only end by exhausting the machine's memory."""

import os
from contextlib import suppress
from pathlib import Path

# Inside a container, the process is killed at this limit, however much the machine has. cgroups v2, then v1.
_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def _memory_allowance() -> int:
    allowed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # there is no such file, or it says "max"
            allowed = min(allowed, int(path.read_text()))
    return allowed


def require_memory(size: float, purpose: str, advice: str) -> None:
    """Raise unless `size` bytes fit in physical memory. Windows does not overcommit, so it refuses by itself."""
    if size < 1e8 or not hasattr(os, "sysconf"):
        return
    if size > (allowed := _memory_allowance()):
        raise MemoryError(
            f"{purpose} needs {size / 1e9:,.1f} GB, but this machine has {allowed / 1e9:,.1f} GB. {advice}".strip()
        )
