from functools import cache
from itertools import product

import pytest

from fastlt.backends.cuda.driver import get_device


@cache
def real_gpu():
    try:
        return get_device(0)
    except RuntimeError:
        return None


needs_gpu = pytest.mark.skipif(real_gpu() is None, reason="needs a GPU")


def cases(*axes, emulated):
    """Every combination on a GPU. The emulator is slow, so it takes those in `emulated`."""
    assert set(emulated) <= set(product(*axes))
    return list(product(*axes)) if real_gpu() else emulated
