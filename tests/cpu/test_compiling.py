"""The faults of Numba's defaults that `compiled` and `inner` are there to prevent."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
from numba.core.caching import CacheImpl

import fastlt
from fastlt.backends.cpu.compiling import compiled, inner

CALLER = """
from fastlt.backends.cpu.compiling import compiled, inner
from fastlt.formulas.probe import answer

callee = inner(answer)

@compiled
def caller():
    return callee()

print(caller(), len(caller.stats.cache_hits))
"""


def test_the_cache_notices_a_change_to_a_callee_in_another_file(tmp_path):
    package = shutil.copytree(
        Path(fastlt.__file__).parent, tmp_path / "fastlt", ignore=shutil.ignore_patterns("__pycache__")
    )
    (tmp_path / "caller.py").write_text(CALLER)
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}

    def answer_and_cache_hits(value):
        (package / "formulas" / "probe.py").write_text(f"def answer():\n    return {value}\n")
        return subprocess.check_output([sys.executable, "-B", "caller.py"], cwd=tmp_path, env=environment).split()

    assert [answer_and_cache_hits(value) for value in (1, 1, 2)] == [[b"1", b"0"], [b"1", b"1"], [b"2", b"0"]]


def quotient(a, b):
    return a / b


def test_compiles_where_no_folder_can_hold_a_cache_and_divides_as_numpy_does(monkeypatch):
    monkeypatch.setattr(CacheImpl, "_locator_classes", [])
    divide = compiled(quotient)
    assert divide(1.0, 0.0) == np.inf and divide.stats.cache_path is None


def test_a_callers_fastmath_does_not_leak_in():
    def is_nan(x):
        return x != x

    callee = inner(is_nan)
    assert numba.njit(fastmath=True)(lambda x: callee(x))(np.nan)
