"""The GPU's `DualState`. A round is five launches, each for all problems at once, and the host waits for none."""

from typing import Any

import numpy as np

from fastlt.backends.cuda import arrays, kernel_tiles, look_ups, matrices, pair_steps, working_sets
from fastlt.backends.cuda.arrays import Array
from fastlt.backends.cuda.driver import Device
from fastlt.backends.cuda.kernel_tiles import Job
from fastlt.backends.cuda.language import WARP
from fastlt.backends.cuda.products import LONGEST_SUM, MAX_GRID_Y, Layout, raise_if_set
from fastlt.backends.cuda.tile import Shape
from fastlt.backends.cuda.working_sets import BOTTOM, MAX_STEPS, STATUS, STEPS, TARGET, TOP
from fastlt.backends.dual import GROUPS, Ascent, DualProblems
from fastlt.backends.interface import Matrix
from fastlt.formulas.kernels import Kernel

_CAPACITIES = (128, 256, 512, 1024)  # of a working set
_VARIABLES_A_THREAD = 8
_ROUNDS = 8  # in one call
_REDUCTION = 0.1  # of the violation within a working set
_BLOCK_SHAPES = {"float32": Shape(64, 64, 32, 32, 2), "float64": Shape(64, 64, 32, 32, 2)}
_BYTES_PER_VARIABLE = 64


class _Computed:
    """Kernel values from the rows of X, in one precision."""

    def __init__(self, device: Device, kernel: Kernel, X: Array, precision: Any) -> None:
        self._layout = Layout(device, kernel, X, precision)
        self.dtype, self._rows = self._layout.dtype, self._layout.pack(X)
        self._method = self._layout.method(self._rows, self._rows)

    def store_blocks(self, index: Array, sizes: Array, blocks: Array, overflowed: Array) -> None:
        shape, (count, capacity) = _BLOCK_SHAPES[self.dtype.name], index.shape
        store = kernel_tiles.store_blocks(self.dtype, method=self._method, **shape.options)
        arguments = self._rows, self._layout.numbers, index, sizes, capacity, blocks, overflowed
        index.device.launch(store, (count, *shape.grid(capacity, capacity)), *arguments)

    def weigh(self, jobs: Array, most_rows: int, rows: Array, columns: Array, weights: Array, out: Array) -> None:
        shape = self._layout.shape
        weigh = kernel_tiles.weigh(self.dtype, method=self._method, width=1, indexed=True, **shape.options)
        arguments = self._rows, rows, self._rows, columns, self._layout.numbers, jobs, weights, 0, 1, out, 0
        jobs.device.launch(weigh, (-(-most_rows // shape.rows), len(jobs)), *arguments)


class _LookedUp:
    """The same from a precomputed Gram matrix."""

    def __init__(self, gram: Array, precision: Any) -> None:
        self.dtype, self._gram, self._source = np.dtype(precision), (gram, len(gram)), gram.dtype.name

    def store_blocks(self, index: Array, sizes: Array, blocks: Array, overflowed: Array) -> None:
        store = look_ups.store_blocks(self.dtype, source=self._source)
        index.device.launch(store, index.shape, self._gram, index, sizes, index.shape[1], blocks)

    def weigh(self, jobs: Array, most_rows: int, rows: Array, columns: Array, weights: Array, out: Array) -> None:
        grid = matrices.blocks_for(jobs.device, WARP * most_rows), len(jobs)
        jobs.device.launch(
            look_ups.weigh(self.dtype, source=self._source), grid, self._gram, rows, columns, jobs, weights, out
        )


class CudaDualState:
    """Problems go through the rounds in waves, of as many as the scratch memory has Gram blocks for."""

    def __init__(
        self,
        device: Device,
        kernel: Kernel | None,
        X: Matrix,
        problems: DualProblems,
        precision: Any,
        scratch_bytes: float,
    ) -> None:
        self._device, self._kernel, self._problems, self._scratch_bytes = device, kernel, problems, scratch_bytes
        self._groups = problems.groups
        self._slack_weight = -1.0 if problems.intercept_weight is None else problems.intercept_weight
        self._largest, variables = int(problems.sizes.max()), len(problems.rows)
        matrices.check_size((variables, X.shape[1]))
        # X, its copies for the tiles in both precisions, the variables and the Gram blocks.
        entries = X.shape[0] * (0 if kernel is None else arrays.padded(X.shape[1], np.float32))
        needed = (
            matrices.dense_bytes(X) + entries * (8 if precision == np.float64 else 12) + variables * _BYTES_PER_VARIABLE
        )
        arrays.require_memory(
            device, needed + int(min(scratch_bytes, 8 * problems.count * _CAPACITIES[-1] ** 2)), "This fit"
        )
        self._X, self._values = matrices.dense(device, X), {}  # type: ignore[var-annotated]
        self._overflowed = arrays.zeros(device, 1, np.int32)
        floats = (
            arrays.upload(device, a, np.float64) for a in (problems.start, problems.linear, problems.low, problems.high)
        )
        self._variables: Any = working_sets.Variables._make(
            [arrays.upload(device, problems.rows, np.int32), *floats, arrays.empty(device, variables, np.int32)]
        )
        self._bounds, self._slack = (
            arrays.upload(device, problems.bounds, np.int32),
            arrays.empty(device, problems.count, np.float64),
        )
        self._set_slack(problems.start)
        self._plan(precision)
        if problems.start.any():
            self._subtract(self._tiles, np.arange(variables), problems.start, self._variables.gradient)

    def _values_in(self, precision: Any) -> Any:
        name = np.dtype(precision).name
        if name not in self._values:
            kernel, X = self._kernel, self._X
            self._values[name] = _LookedUp(X, name) if kernel is None else _Computed(self._device, kernel, X, name)
        return self._values[name]

    def _plan(self, precision: Any) -> None:
        """The largest working sets that are of use, and that leave room for a problem on every multiprocessor."""
        device, count, self._tiles = self._device, self._problems.count, self._values_in(precision)
        for capacity in _CAPACITIES:
            fitting = int(min(self._scratch_bytes / (capacity**2 * self._tiles.dtype.itemsize), count, MAX_GRID_Y))
            if capacity == _CAPACITIES[0] or fitting >= min(count, device.multiprocessors):
                self._capacity, wave = capacity, max(1, fitting)
            if capacity > self._largest:
                break
        capacity, dtype = self._capacity, self._tiles.dtype

        def integers(*shape: int) -> Array:
            return arrays.zeros(device, shape, np.int32)

        self._status = arrays.empty(device, (count, STATUS), np.float64)
        self._blocks = arrays.empty(device, (wave, capacity, capacity), dtype)
        shape = wave, GROUPS, 2, capacity
        self._buckets = arrays.empty(device, shape, np.float64), integers(*shape)
        weights = arrays.empty(device, (wave, capacity), dtype)
        self._moves = integers(wave, len(Job._fields)), integers(wave, capacity), weights
        members, newcomers = integers(count, capacity), integers(count, 2)
        self._last_sets = {"members": members, "newcomers": newcomers, "is_newcomer": self._variables.is_newcomer}
        self._variables.is_newcomer.clear()
        own = self._status, self._slack, members, integers(count, capacity), integers(count), newcomers
        self._waves: list[Any] = [
            working_sets.Problems(self._bounds[GROUPS * first :], *(a[first : first + wave] for a in own))
            for first in range(0, count, wave)
        ]

    def _set_slack(self, beta: np.ndarray) -> None:
        self._slack.set(-self._problems.sums(beta))

    def move_to(self, beta: np.ndarray, gradient: np.ndarray) -> None:
        self._variables.beta.set(beta)
        self._variables.gradient.set(gradient)
        self._set_slack(beta)

    def point(self) -> tuple[np.ndarray, np.ndarray]:
        return self._variables.beta.get(), self._variables.gradient.get()

    def snapshot(self) -> dict[str, np.ndarray]:
        held = {"beta": self._variables.beta, "gradient": self._variables.gradient, "slack": self._slack}
        return {name: array.get() for name, array in (held | self._last_sets).items()}

    def resume(self, snapshot: dict[str, np.ndarray]) -> None:
        self.move_to(snapshot["beta"], snapshot["gradient"])
        self._slack.set(snapshot["slack"])
        if snapshot["members"].shape[1] == self._capacity:  # another GPU may have had sets of another size
            for name, array in self._last_sets.items():
                array.set(snapshot[name])

    def promote(self) -> None:
        self._plan(np.float64)

    def shrink(self, ascent: Ascent) -> None:
        """Nothing is set aside: the pair steps take most of the time here, and shrinking would spare none of them."""

    def restore(self) -> bool:
        return False

    def ascend(self, target: np.ndarray, max_steps: np.ndarray) -> Ascent:
        status = np.zeros(self._status.shape)
        status[:, TOP:BOTTOM], status[:, BOTTOM:STEPS], status[:, TARGET], status[:, MAX_STEPS] = (
            -np.inf,
            np.inf,
            target,
            max_steps,
        )
        self._status.set(status)
        rounds = 0 if max_steps.max() <= 0 else 1 if self._largest < self._capacity else _ROUNDS
        for wave in self._waves:
            for _ in range(rounds):
                self._select(wave, measure_only=False)
                self._step(wave)
            self._select(wave, measure_only=True)
        self._status.get(status)
        raise_if_set(self._overflowed)
        return Ascent(status[:, TOP:BOTTOM], status[:, BOTTOM:STEPS], status[:, STEPS].astype(np.int64))

    def _select(self, wave: Any, measure_only: bool) -> None:
        capacity, count, state = self._capacity, len(wave.sizes), (self._variables, wave, self._buckets)
        scan = working_sets.scan(np.float64, threads=1024 if self._largest > 32 * capacity else 128, capacity=capacity)
        self._device.launch(scan, (count, capacity // WARP, self._groups), *state, self._overflowed)
        select = working_sets.select(np.float64, threads=capacity, groups=self._groups)
        self._device.launch(select, count, *state, self._slack_weight, measure_only)

    def _step(self, wave: Any) -> None:
        variables, count, (jobs, columns, weights) = self._variables, len(wave.sizes), self._moves
        self._tiles.store_blocks(wave.member_rows, wave.sizes, self._blocks, self._overflowed)
        capacity = self._capacity
        solve = pair_steps.solve(
            self._tiles.dtype,
            threads=max(WARP, capacity // _VARIABLES_A_THREAD),
            capacity=capacity,
            groups=self._groups,
        )
        self._device.launch(solve, count, variables, wave, self._blocks, self._moves, self._slack_weight, _REDUCTION)
        self._tiles.weigh(jobs[:count], self._largest, variables.rows, columns, weights, variables.gradient)

    def refresh(self, ascent: Ascent, depth: np.ndarray) -> np.ndarray:
        problems, (beta, gradient) = self._problems, self.point()
        sizes = np.diff(problems.bounds)
        top, bottom = (
            np.repeat(limit.ravel(), sizes) for limit in (ascent.top - depth[:, None], ascent.bottom + depth[:, None])
        )
        near = np.flatnonzero(
            ((gradient >= top) & (beta < problems.high)) | ((gradient <= bottom) & (beta > problems.low))
        )
        sums = arrays.upload(self._device, problems.linear[near], np.float64)
        self._subtract(self._values_in(np.float64), near, beta, sums)
        exact, corrections = sums.get(), np.zeros(problems.count)
        np.maximum.at(
            corrections,
            np.searchsorted(problems.bounds[GROUPS::GROUPS], near, side="right"),
            abs(exact - gradient[near]),
        )
        gradient[near] = exact
        self._variables.gradient.set(gradient)
        return corrections

    def _subtract(self, values: Any, which: np.ndarray, weights: np.ndarray, out: Array) -> None:
        """out -= (K @ weights)[which], problem by problem."""
        device, problems, support = self._device, self._problems, np.flatnonzero(weights)
        row_bounds, column_bounds = (np.searchsorted(v, problems.bounds[::GROUPS]) for v in (which, support))
        heights, widths = np.diff(row_bounds), np.diff(column_bounds)
        padded_widths = widths + -widths % _CAPACITIES[0]
        offsets = padded_widths.cumsum() - padded_widths
        padded = np.zeros(padded_widths.sum(), values.dtype)
        padded[np.arange(len(support)) + np.repeat(offsets - column_bounds[:-1], widths)] = -weights[support]
        rows, columns = (arrays.upload(device, problems.rows[v], np.int32) for v in (which, support))
        factors = arrays.upload(device, padded)
        for done in range(0, widths.max(), LONGEST_SUM):
            width = np.clip(widths - done, 0, LONGEST_SUM)
            job = Job(row_bounds[:-1], heights, column_bounds[:-1] + done, width, offsets + done, row_bounds[:-1])
            jobs = arrays.upload(device, np.column_stack(job), np.int32)
            for first in range(0, len(jobs), MAX_GRID_Y):
                values.weigh(jobs[first : first + MAX_GRID_Y], int(heights.max()), rows, columns, factors, out)
