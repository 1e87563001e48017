import pytest


@pytest.fixture
def many_cores(monkeypatch):
    """Lets n_jobs exceed the cores of the machine that runs the tests."""
    monkeypatch.setattr("fastlt.backends.cpu.team.cpu_allowance", lambda: 8)
