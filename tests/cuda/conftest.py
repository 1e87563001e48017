"""These tests run on a GPU if there is one, and otherwise on the emulator, through the same host code."""

import pytest

from fastlt.backends.cuda import driver
from fastlt.backends.cuda.backend import CudaBackend
from tests.cuda.devices import real_gpu
from tests.cuda.emulator import Emulator


@pytest.fixture
def emulator(monkeypatch):
    """For tests that need a GPU of another kind or size than the one at hand."""
    device = Emulator()
    monkeypatch.setattr(driver, "get_device", lambda ordinal: device)
    monkeypatch.setattr(driver, "ordinal_holding", lambda address: 0)
    return device


@pytest.fixture
def gpu(request):
    return real_gpu() or request.getfixturevalue("emulator")


@pytest.fixture
def gpu_by_default(gpu, monkeypatch):
    """Lets the CPU's tests, which name no device, run here as they stand."""
    monkeypatch.setattr("fastlt.backends.cpu.backend.CpuBackend", lambda n_jobs: CudaBackend())
    return gpu
