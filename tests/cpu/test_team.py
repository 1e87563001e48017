import numpy as np
import pytest

from fastlt.backends.cpu.compiling import compiled
from fastlt.backends.cpu.tasks import tasks
from fastlt.backends.cpu.team import Team, thread_count


@tasks
def count_cell(column, counts, row):
    if counts[row, column] < 0:
        raise MemoryError
    counts[row, column] += 1


@tasks
def count_row(row, board, counts):
    count_cell(board, counts.shape[1], counts, row)


@compiled
def count_all(board, counts, repeats):
    for _ in range(repeats):
        count_row(board, len(counts), board, counts)


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("shape", [(0, 3), (1, 37), (3, 2), (101, 7)])
def test_every_task_runs_exactly_once(many_cores, threads, shape):
    counts = np.zeros(shape, np.int64)
    with Team(threads) as team:
        team.run(count_all, counts, 3000, work=1e8)
        team.run(count_all, counts, 3000, work=1e12)
    np.testing.assert_array_equal(counts, 6000)


def test_failure_in_a_task_reaches_the_caller():
    counts = np.zeros((50, 2), np.int64)
    counts[40, 1] = -1
    with Team(2) as team, pytest.raises(MemoryError):
        team.run(count_all, counts, 1, work=1e8)


def test_thread_count_obeys_n_jobs_the_allowance_and_joblib(many_cores, monkeypatch):
    monkeypatch.delenv("NUMBA_NUM_THREADS", raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert [thread_count(n) for n in (None, 1, 5, 100, -1, -2, -100)] == [3, 1, 5, 8, 8, 7, 1]
    with pytest.raises(ValueError, match="n_jobs"):
        thread_count(0)
