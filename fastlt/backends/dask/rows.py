"""A Dask array as `BlockRows`, with a shard on each worker.

Everything is an ordinary task, so Dask itself recomputes what a dead worker held.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import dask
import numpy as np
from dask.sizeof import sizeof
from scipy import sparse

from fastlt.backends.blocks.rows import BlockRows, Clean, Handle, Pieces, Selection

_FEWEST_SHARD_ROWS = 256
_SLACK = 1.05  # a worker keeps up to this times its due, rather than pass on a sliver

# Else the scheduler would think a shard free to move.
sizeof.register(Pieces, lambda shard: sum(map(sizeof, shard.pieces)))
sizeof.register(Selection, lambda shard: sizeof(shard.whole))


class _Run(NamedTuple):
    first: int
    last: int
    chunk: int


def _deal(runs: list[_Run], homes: list[str], threads: dict[str, int]) -> dict[str, list[_Run]]:
    """Rows for each worker in proportion to its threads. They move only from a worker that has too many."""
    rows = runs[-1].last
    by_holding = sorted(threads, key=lambda worker: worker not in homes)[: max(1, rows // _FEWEST_SHARD_ROWS)]
    total = sum(threads[worker] for worker in by_holding)
    room = {worker: -(-rows * threads[worker] // total) for worker in by_holding}
    slack = {worker: int((_SLACK - 1) * due) for worker, due in room.items()}
    dealt, spare = defaultdict(list), []

    def give(run: _Run, worker: str) -> None:
        fits = run.last - run.first <= room.get(worker, 0) + slack.get(worker, 0)
        cut = run.last if fits else run.first + max(0, room.get(worker, 0))
        if cut > run.first:
            dealt[worker].append(run._replace(last=cut))
            room[worker] -= cut - run.first
        if cut < run.last:
            spare.append(run._replace(first=cut))

    for run, home in zip(runs, homes, strict=True):
        give(run, home)
    while spare:
        give(spare.pop(), max(room, key=room.__getitem__))
    return {worker: sorted(own) for worker, own in sorted(dealt.items())}


def _piece(chunk: Any, *, shape: tuple[int, int], rows: slice) -> Any:
    if chunk.shape != shape:
        raise ValueError(f"a chunk of the Dask array has shape {chunk.shape}, but the array declares {shape}")
    return (sparse.csr_array(chunk) if sparse.issparse(chunk) else chunk)[rows]


def _client() -> Any:
    try:
        from distributed import get_client

        return get_client()
    except (ImportError, ValueError) as error:
        raise RuntimeError(
            "this needs a Dask cluster to hold the array: install the dask extra and start a dask.distributed.Client, "
            "or pass X.compute()"
        ) from error


class ClusterRows(BlockRows):
    device = "dask"
    bytes_worth_a_wait = 4e6

    def __init__(self, X: Any, dtype: Any, clean: Clean, n_jobs: int | None) -> None:
        """X has chunks of whole rows. `n_jobs` is for each worker; None is its own number of threads."""
        self._client = client = _client()
        from distributed import futures_of, wait

        X = client.persist(X)
        by_key = {future.key: future for future in futures_of(X)}
        chunks = [by_key[key] for (key,) in X.__dask_keys__()]
        wait(chunks)
        client.wait_for_workers(1)
        holders, threads = client.who_has(chunks), client.nthreads()
        starts = np.cumsum([0, *X.chunks[0]]).tolist()
        runs = [_Run(starts[k], starts[k + 1], k) for k in range(len(chunks))]
        homes = [min(holders[chunk.key], default="") for chunk in chunks]
        dealt = _deal(runs, homes, threads)

        def piece(run: _Run) -> Handle:
            first, last, chunk = runs[run.chunk]
            rows, shape = slice(run.first - first, run.last - first), (last - first, X.shape[1])
            return self._submit(homes[chunk], _piece, chunks[chunk], shape=shape, rows=rows)

        shards = [
            self._submit(
                worker, Pieces, *map(piece, own), firsts=[run.first for run in own], clean=clean,
                n_jobs=n_jobs or threads[worker],
            )
            for worker, own in dealt.items()
        ]  # fmt: skip
        owners = np.empty(len(X), np.int32)
        for k, own in enumerate(dealt.values()):
            for run in own:
                owners[run.first : run.last] = k
        super().__init__(X.shape[1], dtype, shards, list(dealt), owners)

    def _submit(self, worker: str, function: Callable[..., Any], *handles: Handle, **constants: Any) -> Handle:
        placement = {"workers": [worker], "allow_other_workers": True} if worker else {}
        # Constants go in the task, however large: unlike scattered data, that can be sent again after a failure.
        with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 TB"}):
            return self._client.submit(partial(function, **constants), *handles, pure=False, **placement)

    def submit(self, shard: int, function: Callable[..., Any], *handles: Handle, **constants: Any) -> Handle:
        return self._submit(self._homes[shard], function, *handles, **constants)

    def gather(self, handles: list[Handle]) -> list[Any]:
        return self._client.gather(handles)
