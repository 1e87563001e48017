"""How a batch is cut into shards, chunks and tasks, and the buffers that this takes."""

from typing import NamedTuple

import numpy as np

from fastlt.backends.cpu.network.layout import Packing, aligned_zeros, records, round_up, row_pitch
from fastlt.backends.cpu.network.steps import LAYER, LOSS_BLOCK, PLAN, SUMS_PITCH
from fastlt.backends.cpu.routines import CACHE_LINE
from fastlt.backends.cpu.vectors import lanes_of
from fastlt.backends.network import Steps

_CHUNK = 384  # most rows in flight at once: deeper gradient products would leave the cache
_LONGEST_SPARSE_CHUNK = 4096
_MOST_SHARDS = 16
_LARGEST_SHARDED = 1 << 17  # parameters: each shard holds a whole gradient
_SHARD_ROWS = 64  # at least, or handing the gradient over costs more than a second thread saves
_SHARD_WORK = 6e5  # operations, at least
_ROWS_A_PARAMETER = 1 / 500  # in a shard, at least: a larger network has phases long enough to share
_UPDATE_COST = 60  # of a parameter, in operations at the micro-kernel's rate
_WORTH_THREADS = 6e6  # operations in a chunk, about 25 microseconds: below it, the phases' hand-overs cost more


class Cut(NamedTuple):
    shards: int
    chunk: int  # rows
    entries: int  # room for those of a chunk of CSR rows
    is_whole: bool  # whether one chunk is the whole batch
    chunk_work: float

    @property
    def wants_threads(self) -> bool:
        return self.shards > 1 or self.chunk_work >= _WORTH_THREADS


def choose_cut(packing: Packing, steps: Steps, row_lengths: np.ndarray | None) -> Cut:
    """It follows from the problem alone, never from the number of threads. `row_lengths` are those of CSR rows."""
    size, longest, entries = packing.size, _CHUNK, 0
    if row_lengths is not None:
        # Every chunk sweeps the first layer's whole gradient, so it should bring a few entries for each feature.
        longest = int(np.clip(4 * packing.network.sizes[0] / (row_lengths.mean() + 1), _CHUNK, _LONGEST_SPARSE_CHUNK))
    shard_rows = max(_SHARD_ROWS, _SHARD_WORK / (6 * size), size * _ROWS_A_PARAMETER)
    shards = 1 << (int(min(max(1, steps.batch_size / shard_rows), _MOST_SHARDS)).bit_length() - 1)
    shards = shards if size <= _LARGEST_SHARDED else 1
    rows = -(-steps.batch_size // shards)
    chunk = -(-rows // -(-rows // longest))
    if row_lengths is not None:
        before = np.concatenate([[0], np.cumsum(row_lengths[steps.order], dtype=np.int64)])
        fullest = (before[chunk:] - before[:-chunk]).max(initial=before[min(chunk, len(steps.order))])
        entries = 1 << int(fullest).bit_length()  # so that later epochs seldom need new buffers
    return Cut(shards, chunk, entries, chunk == steps.batch_size, size * (6.0 * chunk + _UPDATE_COST) + 2e4)


def _task_rows(depth: int) -> int:
    """Rows of a panel that make a task of at least a microsecond, in whole tiles."""
    return 24 * -(-256 // depth)


class Workspace:
    """The records and buffers of `take_steps`. `fields` are those of the plan that do not depend on the cut."""

    def __init__(
        self, packing: Packing, state: int, fields: dict[str, int], cut: Cut, keeps_slopes: bool, keeps_gradient: bool
    ) -> None:
        self.key = (cut, keeps_gradient)
        self._packing, self._state, self._fields, self._cut = packing, state, fields, cut
        self._keeps_slopes = keeps_slopes
        # A rehearsal finds how much room a shard needs, so that all buffers can share one allocation.
        self._end = 0
        _, layers = self._describe_shard()
        self._arena = aligned_zeros(self._end * cut.shards, np.uint8)
        self._end = self._arena.ctypes.data
        tasks = max(-(-cut.chunk // LOSS_BLOCK), *(layer["update_tasks"] for layer in layers)) + 1
        self.sums = aligned_zeros(cut.shards * tasks * SUMS_PITCH, np.float64).reshape(cut.shards, tasks, SUMS_PITCH)
        self.gradients = aligned_zeros(cut.shards * packing.size * keeps_gradient, packing.dtype).reshape(
            cut.shards, -1
        )
        shards = [self._describe_shard() for _ in range(cut.shards)]
        for (plan, _), sums, gradient in zip(shards, self.sums, self.gradients, strict=True):
            plan |= {"sums": sums.ctypes.data, "to_gradient": gradient.ctypes.data - state}
        self.plans = records(PLAN, *(plan for plan, _ in shards))
        self.layers = records(LAYER, *(layer for _, layers in shards for layer in layers)).reshape(cut.shards, -1)

    def _claim(self, count: int, itemsize: int = 0) -> int:
        start = self._end
        self._end += round_up(count * (itemsize or self._packing.dtype.itemsize), CACHE_LINE)
        return start

    def _describe_shard(self) -> tuple[dict[str, int], list[dict[str, int]]]:
        dtype, sizes, chunk, claim = self._packing.dtype, self._packing.network.sizes, self._cut.chunk, self._claim
        rows, is_sparse, panel = round_up(chunk, lanes_of(dtype)), "bounds" in self._fields, self._fields["panel"]
        pitch = row_pitch(sizes[0], dtype)
        inputs = 0 if is_sparse else claim(chunk * pitch)
        # Only two layers' deltas are needed at a time, and reusing their room keeps it in cache.
        deltas = [claim(rows * row_pitch(max(sizes[1 + parity :: 2], default=1), dtype)) for parity in range(2)]
        layers, transposed = [], 0
        for index, panels in enumerate(self._packing.layers):
            is_hidden = index + 2 < len(sizes)
            layer = panels.describe(self._state, dtype.itemsize) | {"inputs": inputs, "input_pitch": pitch}
            pitch = row_pitch(panels.fan_out, dtype)
            inputs = claim(chunk * pitch)
            update_block = max(_task_rows(chunk), round_up(panels.fan_in // 64, 24))
            layer |= {
                "index": index,
                "offset": panels.offset,
                "is_hidden": is_hidden,
                "is_sparse": is_sparse and not index,
                "panels": panels.strips,
                "outputs": inputs,
                "slopes": claim(chunk * pitch) if is_hidden and self._keeps_slopes else inputs,
                "deltas": deltas[index % 2],
                "pitch": pitch,
                "forward_block": _task_rows(panels.fan_in),
                "backward_block": _task_rows(sizes[index + 2]) if is_hidden else 0,
                "update_block": update_block,
                "update_tasks": panels.strips * -(-panels.fan_in // update_block),
            }
            layers.append(layer)
            transposed = max(transposed, round_up(panels.fan_in, panel) * pitch if index else 0)
        plan = self._fields | {
            "chunk": chunk,
            "gather_block": chunk if is_sparse else _task_rows(sizes[0]),
            "shard_step": self._packing.size,
            "zeros": claim(panel),
            "transposed": claim(transposed),
            "score_step": pitch * LOSS_BLOCK,
            "score_lines": claim(pitch * round_up(chunk, LOSS_BLOCK)),
        }
        if is_sparse:
            plan |= {
                "firsts": claim(chunk, 8),
                "stops": claim(chunk, 8),
                "column_values": claim(self._cut.entries),
                "column_rows": claim(self._cut.entries, 4),
                "column_bounds": claim(sizes[0] + 2, 8),
            }
        return plan, layers
