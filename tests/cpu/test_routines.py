import numpy as np
import pytest

from fastlt.backends.cpu.compiling import compiled
from fastlt.backends.cpu.routines import Code, Int, Reals, call, routine

FUNCTIONS = {
    "exp2": (np.exp2, np.linspace(-120, 120, 4001)),
    "exp": (np.exp, np.linspace(-2, 2, 1001)),
    "expm1": (np.expm1, np.r_[-np.logspace(-30, 1.5, 1001), np.logspace(-30, 0, 1001)]),
    "tanh": (np.tanh, np.r_[-np.logspace(-30, 30, 1001), np.logspace(-30, 30, 1001)]),
    "log": (np.log, np.r_[np.logspace(-37, 37, 1001), np.linspace(0.5, 2, 1001)]),
    "seventh": (lambda x: x**7, np.linspace(-3, 3, 101)),
    "fractional": (lambda x: x**1.5, np.linspace(0, 3, 101)),
}
EDGES = {
    "exp2": [-np.inf, -1e30, -5000, 0, 5000, np.inf, np.nan],
    "tanh": [-np.inf, 0, np.inf, np.nan],
    "log": [-1, 0, 1, np.inf, np.nan],
}


@routine
def apply(code: Code, x: Reals, count: Int, *, name):
    for i, mask in code.vectors(count):
        x.store(i, FUNCTIONS[name][0](x.load(i, mask)), mask)


@compiled
def run(where, x, count):
    call(where, x, count)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_traced_function_matches_numpy(name, dtype):
    function, points = FUNCTIONS[name]
    x = np.r_[points, EDGES.get(name, []), 42].astype(dtype)
    with np.errstate(all="ignore"):
        expected = function(x[:-1].astype(np.float64))

    run(apply(dtype, name=name), x, len(x) - 1)

    np.testing.assert_allclose(x[:-1], expected, rtol=4 * np.finfo(dtype).eps)
    assert x[-1] == 42  # the masked end wrote nothing past the count
