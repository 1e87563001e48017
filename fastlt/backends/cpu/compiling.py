"""The one way in which this package calls Numba's compiler, and its cache on disk."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.runtime import rtsys

# Stated on every function, because one that leaves fastmath unset inherits it from whichever caller compiles first.
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": False, "no_cfunc_wrapper": True}


@cache
def _source_digest() -> str:
    """Numba watches only a function's own file, but its machine code also holds callees and formulas from others."""
    package = Path(__file__).parents[2]
    digest = hashlib.sha256(repr(numba.config.BOUNDSCHECK).encode())
    for pattern in ("backends/*.py", "backends/cpu/**/*.py", "formulas/*.py"):
        for path in sorted(package.glob(pattern)):
            digest.update(path.read_bytes())
    return digest.hexdigest()


class _Entries:
    """An index file for each signature: with a shared one, two processes can give their entries the same data file."""

    def __init__(self, folder: str, name: str) -> None:
        self.folder, self.name = folder, name

    def _file(self, key: Any) -> IndexDataCacheFile:
        tag = hashlib.sha256(repr(key).encode()).hexdigest()[:16]
        return IndexDataCacheFile(self.folder, f"{self.name}.{tag}", _source_digest())

    def load(self, key: Any) -> Any:
        return self._file(key).load(key)

    def save(self, key: Any, data: Any) -> None:
        with suppress(OSError):  # a full disk costs the next process a compilation, not this one its result
            self._file(key).save(key, data)


class _Cache(FunctionCache):
    def load_overload(self, signature: Any, context: Any) -> Any:
        """Numba would first import all that it can compile, for 0.25 s. Loading needs only its runtime."""
        rtsys.initialize(context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, context)
        return None


def compiled(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls. It releases the GIL and is cached on disk."""
    dispatcher = numba.njit(**_OPTIONS)(function)
    with suppress(RuntimeError):  # no folder is writable
        disk = _Cache(function)
        disk._cache_file = _Entries(disk.cache_path, f"{function.__module__.rpartition('.')[2]}.{function.__name__}")
        dispatcher._cache = disk
    return dispatcher


def inner(function: Callable[..., Any]) -> Any:
    """Compile a function that only compiled code calls, which spares the time to build its Python wrapper."""
    return numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function)


def as_input(array: Any, dtype: Any = None) -> np.ndarray:
    """The array in C order and read-only, without a copy if possible: each other layout would compile its own code."""
    array = np.asarray(array, dtype, order="C")  # np.require takes several times as long
    view = array.view() if array.flags.aligned else array.copy()
    view.flags.writeable = False
    return view
