"""Training on the GPU. Data, order and optimiser state stay there, and stretches of steps replay as one graph."""

import math
from typing import Self

import numpy as np

from fastlt.backends.cuda import arrays, layers, matrices, updates
from fastlt.backends.cuda.arrays import Array, padded
from fastlt.backends.cuda.driver import Device, Graph, Launch
from fastlt.backends.cuda.layers import AVERAGE_SHARE, LAMBDA, RATE, RECORD, ROW_SHARE, SCALE, VISIT
from fastlt.backends.cuda.updates import LOSS_SO_FAR, OBJECTIVE
from fastlt.backends.cuda.workspace import SMALL, Packing, Workspace
from fastlt.backends.network import Examples, Loss, Network, Rule, Steps
from fastlt.formulas.noise import drop_threshold

_STEPS_IN_A_GRAPH = 32
_STAGED_BYTES = 2**24  # of a graph's batches, which then stay in the L2 cache
_GRADIENT_BLOCK_BYTES = 2**27
_UNWATCHED_WORK = 2e11  # multiplications that may be queued, so that Ctrl-C is soon answered
_STEP_WORK = 1e8  # what the launches of a step are worth


class _Stage:
    """The batches of a stretch of steps, gathered to fixed addresses, and a graph for each length of stretch."""

    def __init__(
        self,
        device: Device,
        packing: Packing,
        state: Array,
        target_width: int,
        batch_size: int,
        steps: int,
        stochastic: bool,
    ) -> None:
        self.batch_size, self.steps, dtype = batch_size, steps, packing.dtype
        self.workspace = Workspace(device, packing, state, batch_size, training=True)
        self.inputs = arrays.zeros(device, (steps * batch_size, padded(packing.network.sizes[0] + 1, dtype)), dtype)
        self.targets = arrays.empty(device, (steps * batch_size, target_width), dtype)
        self.records = arrays.empty(device, (steps, RECORD), np.float64)
        # A posterior's step is long, and a small tile has few of them.
        self.update_shape, self.update_grid = self.workspace.update_grid(small=stochastic)
        # Each block keeps a sum of its own, since atomic additions would round differently from run to run.
        self._loss_end = OBJECTIVE + -(-batch_size // SMALL.rows)
        self.sums = arrays.empty(device, self._loss_end + math.prod(self.update_grid), np.float64)
        self.objective, self.losses = self.sums[:OBJECTIVE], self.sums[OBJECTIVE : self._loss_end]
        self.penalties = self.sums[self._loss_end :]
        self.graphs: dict[tuple[int, bool], Graph] = {}

    def loss(self) -> Loss:
        sums = self.sums.get()
        with np.errstate(over="ignore", invalid="ignore"):
            return Loss(float(sums[LOSS_SO_FAR : self._loss_end].sum()), float(sums[self._loss_end :].sum()))


class CudaTraining:
    """See `fastlt.backends.network.Training`."""

    def __init__(self, device: Device, network: Network, examples: Examples, rule: Rule) -> None:
        X, self._row_weights = examples.X, examples.weights
        self._device, self._rule, self._packing, self._rows = device, rule, Packing(network, X.dtype), X.shape[0]
        weights = np.ones(X.shape[0], X.dtype) if examples.weights is None else examples.weights
        targets = np.concatenate([examples.targets, weights[:, None]], axis=1, dtype=X.dtype, casting="unsafe")
        shape = len(rule.slots) + 1, self._packing.size  # the last slot is for `loss_and_gradient`
        needed = matrices.stored_bytes(X) + targets.nbytes + 8 * X.shape[0] + shape[0] * shape[1] * X.dtype.itemsize
        arrays.require_memory(device, needed, "This fit")
        self._X, self._targets = matrices.store(device, X), matrices.store(device, targets)
        self._state = arrays.zeros(device, shape, X.dtype)
        self._stage: _Stage | None = None
        self._kls: Array | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stage = None

    def read(self, slot: str) -> np.ndarray:
        return self._packing.unpack(self._state[self._rule.slots.index(slot)].get())

    def write(self, slot: str, flat: np.ndarray) -> None:
        self._state[self._rule.slots.index(slot)].set(self._packing.pack(*self._packing.network.split(flat)))

    def run(self, steps: Steps) -> Loss:
        count, size = len(steps.order), min(steps.batch_size, len(steps.order))
        starts = np.arange(0, count, size)
        if not len(starts) == len(steps.rates) == len(steps.average_shares):
            raise ValueError("there must be one rate and one share of the average for each step")
        lengths, weights = np.minimum(size, count - starts), self._row_weights
        masses = lengths if weights is None else np.add.reduceat(weights[steps.order], starts, dtype=np.float64)
        records = np.zeros((len(starts), RECORD))
        records[:, RATE], records[:, AVERAGE_SHARE] = steps.rates, steps.average_shares
        np.divide(1, masses, out=records[:, SCALE], where=masses > 0)
        records[:, ROW_SHARE], records[:, LAMBDA] = lengths / count, steps.lam
        records[:, VISIT] = (steps.visits % 2**32 + starts).astype(np.int32)
        return self._take(steps.order, size, records, applies=True)

    def loss_and_gradient(self) -> tuple[Loss, np.ndarray]:
        mass = self._rows if self._row_weights is None else self._row_weights.sum(dtype=np.float64)
        size = min(self._rows, max(1, _GRADIENT_BLOCK_BYTES // self._packing.bytes_per_row))
        records, scale = np.zeros((-(-self._rows // size), RECORD)), float(1 / mass) if mass else 0.0
        records[:, SCALE], records[:, ROW_SHARE] = scale, 1
        total = self._state[-1].clear()
        data_term, _ = self._take(np.arange(self._rows), size, records, applies=False)
        weights = self.read("weights")
        for bias in self._packing.network.split(weights)[1]:
            bias[:] = 0
        with np.errstate(over="ignore", invalid="ignore"):  # the solver reports divergence
            factor = self._rule.alpha * scale
            penalty = 0.5 * factor * float(np.square(weights).sum(dtype=np.float64))
            return Loss(data_term, penalty), self._packing.unpack(total.get()) + factor * weights

    def _stage_for(self, batch_size: int, steps: int) -> _Stage:
        packing = self._packing
        batch_bytes = batch_size * (packing.shapes[0][0] + self._targets.width) * packing.dtype.itemsize
        steps = min(steps, _STEPS_IN_A_GRAPH, max(1, _STAGED_BYTES // batch_bytes))
        if self._stage is None or self._stage.batch_size != batch_size or self._stage.steps < steps:
            self._stage, needed = None, batch_size * packing.bytes_per_row + steps * batch_bytes
            arrays.require_memory(self._device, needed, f"A batch of {batch_size:,} rows")
            self._stage = _Stage(
                self._device, packing, self._state, self._targets.width, batch_size, steps, bool(self._rule.posterior)
            )
        return self._stage

    def _take(self, order: np.ndarray, batch_size: int, records: np.ndarray, applies: bool) -> Loss:
        device, stage = self._device, self._stage_for(batch_size, len(records))
        all_rows, all_records = arrays.upload(device, order, np.int64), arrays.upload(device, records)
        stage.sums.clear()
        queued = 0.0
        for step in range(0, len(records), stage.steps):
            rows, own = (
                all_rows[step * batch_size : (step + stage.steps) * batch_size],
                all_records[step : step + stage.steps],
            )
            matrices.gather(self._X, rows, stage.inputs[: len(rows)], ones=True)
            matrices.gather(self._targets, rows, stage.targets[: len(rows)])
            device.copy(stage.records.address, own.address, own.nbytes)
            if (key := (len(rows), applies)) not in stage.graphs:
                stage.graphs[key] = device.record(self._launches(stage, *key))
            stage.graphs[key].replay()
            queued += 3.0 * len(rows) * self._packing.size + _STEP_WORK * len(own)
            if queued > _UNWATCHED_WORK:
                queued = 0.0
                if not math.isfinite(sum(stage.loss())):
                    break
        return stage.loss()

    def _launches(self, stage: _Stage, rows: int, applies: bool) -> list[Launch]:
        rule, workspace, seed = self._rule, stage.workspace, int(np.uint32(self._rule.seed).view(np.int32))
        dropout, ceiling = (0.0, rule.posterior.loss_ceiling) if rule.posterior else (rule.dropout, np.inf)
        hidden = layers.Hidden(workspace.network.parameter, seed, drop_threshold(dropout), 1 / (1 - dropout))
        launches = []
        for step, first in enumerate(range(0, rows, stage.batch_size)):
            batch = workspace.batch(stage.inputs[first : min(rows, first + stage.batch_size)], stage.records[step])
            targets = layers.Targets(stage.targets[first:], self._targets.width - 1, ceiling, stage.losses)
            launches += workspace.differentiating(batch, hidden, targets)
            launches += self._updating(stage, batch, seed, applies)
        return launches

    def _updating(self, stage: _Stage, batch: layers.Batch, seed: int, applies: bool) -> list[Launch]:
        rule, dtype, options = self._rule, self._packing.dtype, stage.update_shape.options
        slot_size = self._packing.size * (1 if applies else len(rule.slots))
        common = batch, updates.Settings(*rule.optimiser[1:]), slot_size, stage.penalties
        if rule.posterior is None:
            optimiser, average = (rule.optimiser.name, rule.average) if applies else (None, False)
            update = updates.update(dtype, optimiser=optimiser, average=average, **options)
            return [Launch(update, stage.update_grid, (*common, rule.alpha * applies))]
        if self._kls is None:
            self._kls = arrays.zeros(self._device, len(stage.penalties), np.float64)
        bound, kls = updates.Bound(*rule.posterior[2:]), self._kls
        sums = batch.record, bound, stage.losses, len(stage.losses), kls, len(kls), stage.objective
        update = updates.update_distribution(dtype, optimiser=rule.optimiser.name, kind=rule.posterior.kind, **options)
        return [
            Launch(updates.weigh_objective(np.float64, name=rule.posterior.objective), 1, sums),
            Launch(
                update, stage.update_grid, (*common, bound, stage.objective, kls, seed, drop_threshold(rule.dropout))
            ),
        ]
