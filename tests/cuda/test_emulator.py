"""The emulator must catch the mistakes that it is relied on for."""

import numpy as np
import pytest

from fastlt import gram
from fastlt.backends.cuda import arrays
from fastlt.backends.cuda.compiling import kernel
from fastlt.backends.cuda.language import Code, Reals
from tests.cuda import emulator as emulation
from tests.cuda.emulated_memory import KernelError


@kernel
def rotate(code: Code, x: Reals, *, mistake: str):
    """Moves each of 64 numbers two places, through shared memory."""
    slots, thread = code.shared(65), code.thread
    value = x.load(1, 4)[0] if mistake == "misaligned" else x[thread + (mistake == "out of bounds")]
    for turn in range(2):
        slots[0 if mistake == "two writes at once" else thread] = value
        with code.when(thread < (40 if mistake == "divergent barrier" else 64)):
            if mistake != "read after another's write":
                code.barrier()
        value = slots[(thread + 1) % (65 if mistake == "unwritten" else 64)]
        if mistake != "write after another's read" or turn:
            code.barrier()
    with code.when(thread < (40 if mistake == "divergent warp instruction" else 64)):
        x[thread] = code.shuffle(value, code.lane)


def test_a_sound_kernel_runs(gpu):
    x = arrays.upload(gpu, np.arange(64.0))
    gpu.launch(rotate(np.float64, threads=64, mistake=""), 1, x)
    np.testing.assert_array_equal(x.get(), np.roll(np.arange(64.0), -2))


@pytest.mark.parametrize(
    "mistake",
    [
        *("misaligned", "out of bounds", "unwritten", "divergent barrier", "divergent warp instruction"),
        *("two writes at once", "read after another's write", "write after another's read"),
    ],
)
def test_a_mistake_is_named(emulator, mistake):
    with pytest.raises(KernelError, match=mistake):
        emulator.launch(rotate(np.float64, threads=64, mistake=mistake), 1, arrays.upload(emulator, np.arange(64.0)))


@pytest.mark.parametrize("step", ["barrier", "await_copies"])
def test_the_tile_fails_without_one_of_its_waits(emulator, monkeypatch, step):
    monkeypatch.setattr(emulation, "_program", emulation._Program)
    monkeypatch.setattr(Code, step, lambda *_: None)
    with pytest.raises((KernelError, ValueError), match=r"race|not finite"):
        gram(np.ones((3, 40)), device="cuda")
