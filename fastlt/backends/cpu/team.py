"""Threads. Numba's own pools die after a fork or abort when two Python threads use them, so this one is ours."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import cache
from numbers import Integral
from queue import SimpleQueue
from typing import Any, Self

import joblib

from fastlt.backends.cpu.tasks import CANCELLED, DISMISSED, FAILED, assistant, new_board

# Sizes of a call, in floating-point operations at the micro-kernel's rate.
_WORTH_SHARING = 2e7  # about 0.1 ms, twice the time to wake a thread
_NEEDS_WATCHING = 5e9  # might outlast a user's patience with Ctrl-C on a slow processor


@cache
def _cpu_quota(_affinity: int) -> int:
    """joblib reads the container's limits from files, so ask again only when the affinity has changed."""
    return joblib.cpu_count()


def cpu_allowance() -> int:
    return _cpu_quota(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0)


def thread_count(n_jobs: int | None) -> int:
    """Threads for `n_jobs`: None is every core allowed, -1 too, -2 all but one; never more than are allowed."""
    allowed = cpu_allowance()
    if n_jobs is None:  # joblib shares the cores among its worker processes through these variables
        limits = (os.environ.get(name, "") for name in ("OMP_NUM_THREADS", "NUMBA_NUM_THREADS"))
        return max(1, min([allowed, *(int(limit) for limit in limits if limit.isdigit())]))
    if not isinstance(n_jobs, Integral) or n_jobs == 0:
        raise ValueError(f"n_jobs must be None or a non-zero integer, not {n_jobs!r}")
    return int(min(n_jobs, allowed) if n_jobs > 0 else max(1, allowed + 1 + n_jobs))


class _Pool:
    """Starts every job at once, on an idle thread or a new one. Unlike an executor, it outlives the main thread."""

    def __init__(self) -> None:
        self.forget_threads()

    def forget_threads(self) -> None:
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[..., Any], tuple[Any, ...]]] = SimpleQueue()
        self._idle = threading.Semaphore(0)

    def start(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        future: Future[Any] = Future()
        if not self._idle.acquire(blocking=False):
            threading.Thread(target=self._work, name="fastlt", daemon=True).start()
        self._jobs.put((future, function, arguments))
        return future

    def _work(self) -> None:
        while True:
            self._finish(*self._jobs.get())

    def _finish(self, future: Future[Any], function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        try:
            result = function(*arguments)
        except BaseException as error:
            self._idle.release()
            future.set_exception(error)
        else:
            self._idle.release()
            future.set_result(result)


_pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.forget_threads)


class Team:
    """The threads of one fit or prediction, for use in a `with` block by the thread that made it."""

    def __init__(self, n_jobs: int | None = None) -> None:
        self.threads = thread_count(n_jobs)
        self._board = new_board(self.threads)
        self._helpers: dict[int, Future[Any]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._board[DISMISSED] = 1

    def run(self, function: Any, *arguments: Any, work: float) -> Any:
        """`function(board, *arguments)`, a compiled function of about `work` operations that may run `tasks` loops.

        Compiled code is deaf to Ctrl-C. So a long call runs on another thread while this one waits, and an interrupt
        cancels the tasks that have not begun. Keep every task well under a second.
        """
        if work >= _WORTH_SHARING:
            self._recruit()
        result = function(self._board, *arguments) if work < _NEEDS_WATCHING else self._watch(function, arguments)
        if self._board[FAILED]:
            raise MemoryError("compiled code failed, most likely because it could not allocate its scratch memory")
        return result

    def _recruit(self) -> None:
        for thread in range(1, self.threads):
            if thread not in self._helpers or self._helpers[thread].done():
                self._helpers[thread] = _pool.start(assistant(), self._board, thread)

    def _watch(self, function: Any, arguments: tuple[Any, ...]) -> Any:
        leader = _pool.start(function, self._board, *arguments)
        try:
            # Helpers leave when idle, as during a compilation or a long serial stretch; call them back.
            while not wait([leader], timeout=0.02).done:
                self._recruit()
        except BaseException:
            self._board[CANCELLED] = 1
            wait([leader], timeout=0.5)
            raise
        return leader.result()
