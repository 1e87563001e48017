"""The state of one fit: it allocates the buffers, picks the routines and describes both to the compiled loop."""

from typing import Any, Self

import numpy as np
from scipy import sparse

from fastlt.backends.cpu.compiling import as_input
from fastlt.backends.cpu.network import sweeps
from fastlt.backends.cpu.network.layout import Memory, Packing, aligned_zeros, round_up
from fastlt.backends.cpu.network.outputs import differentiate_loss
from fastlt.backends.cpu.network.products import gather_dense, gather_sparse, gradient_product
from fastlt.backends.cpu.network.steps import take_steps
from fastlt.backends.cpu.network.workspace import Workspace, choose_cut
from fastlt.backends.cpu.routines import CACHE_LINE
from fastlt.backends.cpu.tasks import new_board
from fastlt.backends.cpu.team import Team
from fastlt.backends.network import Examples, Loss, Network, Rule, Steps
from fastlt.formulas.noise import drop_threshold

_PAGE = 4096


class CpuTraining:
    """See `fastlt.backends.network.Training`."""

    def __init__(self, network: Network, examples: Examples, rule: Rule, n_jobs: int | None) -> None:
        X = examples.X
        self._network, self._rule, self._dtype, self._n_rows = network, rule, X.dtype, X.shape[0]
        self._row_lengths = np.diff(X.indptr) if sparse.issparse(X) else None
        self._packing = Packing(network, X.dtype)
        # Slots a whole number of pages apart would share cache sets, and their loads would wait on each other's stores.
        slot_step = round_up(self._packing.size, _PAGE // X.dtype.itemsize) + 7 * CACHE_LINE // X.dtype.itemsize
        self._state = aligned_zeros(len(rule.slots) * slot_step, X.dtype).reshape(-1, slot_step)
        self._drops_units = rule.dropout > 0 and rule.posterior is None
        self._keeps_slopes = sweeps.keeps_slopes(network.activation, self._drops_units)
        self._settings = self._initial_settings()
        self._memory = Memory()
        self._fields = (
            self._memory.describe_input(X)
            | self._routines(examples)
            | {"slots": len(rule.slots), "slot_step": slot_step}
        )
        self._fields |= {
            "targets": self._memory.keep(as_input(examples.targets, X.dtype)),
            "row_weights": 0 if examples.weights is None else self._memory.keep(as_input(examples.weights, X.dtype)),
            "settings": self._memory.keep(self._settings),
            "one": self._memory.keep(np.ones(1, X.dtype)),
        }
        self._team, self._alone = Team(n_jobs), Team(1)
        self._workspace: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._team.__exit__()

    def read(self, slot: str) -> np.ndarray:
        return self._packing.unpack(self._state[self._rule.slots.index(slot)])

    def write(self, slot: str, flat: np.ndarray) -> None:
        self._packing.pack(self._state[self._rule.slots.index(slot)], *self._network.split(flat))

    def run(self, steps: Steps) -> Loss:
        self._settings[sweeps.LAMBDA] = steps.lam
        return Loss(*self._take(steps, applies=True))

    def loss_and_gradient(self) -> tuple[Loss, np.ndarray]:
        data_term, _ = self._take(Steps(np.arange(self._n_rows), self._n_rows, np.zeros(1), np.zeros(1), 0), False)
        alpha, scale = self._rule.alpha, float(self._settings[sweeps.GRADIENT_SCALE])
        penalised = self._packing.without_biases(self._state[0])
        with np.errstate(over="ignore", invalid="ignore"):  # the solver reports divergence
            # Not a BLAS product: its threads would spin on the cores that ours need.
            penalty = 0.5 * alpha * scale * float(np.square(penalised).sum(dtype=np.float64))
            gradient = (self._workspace.gradients[0] + alpha * penalised) * scale
        return Loss(data_term, penalty), self._packing.unpack(gradient)

    def _initial_settings(self) -> np.ndarray:
        rule, settings = self._rule, np.zeros(sweeps.N_SETTINGS)
        settings[sweeps.ACTIVATION_PARAMETER], settings[sweeps.ALPHA] = self._network.parameter, rule.alpha
        settings[sweeps.SEED], settings[sweeps.DROP_THRESHOLD] = rule.seed, drop_threshold(rule.dropout)
        settings[sweeps.DROP_BOOST] = 1 / (1 - rule.dropout)
        settings[sweeps.OPTIMISER : sweeps.POSTERIOR] = rule.optimiser[1:]
        settings[sweeps.LOSS_CEILING] = np.inf if rule.posterior is None else rule.posterior.loss_ceiling
        if rule.posterior is not None:
            settings[sweeps.POSTERIOR :] = rule.posterior[2:]
        return settings

    def _routines(self, examples: Examples) -> dict[str, int]:
        network, rule, dtype = self._network, self._rule, self._dtype
        if rule.posterior is None:
            update = sweeps.update_block(dtype, name=rule.optimiser.name, average=rule.average)
        else:
            kind, objective = rule.posterior.kind, rule.posterior.objective
            update = sweeps.update_posterior_block(dtype, name=rule.optimiser.name, kind=kind, objective=objective)
        return {
            "gather": (gather_dense if self._row_lengths is None else gather_sparse)(dtype),
            "activate": sweeps.activate_for_training(dtype, name=network.activation, dropout=self._drops_units),
            "differentiate_loss": differentiate_loss(dtype, loss=network.loss, weighted=examples.weights is not None),
            "apply_slopes": sweeps.apply_slopes(dtype, name="" if self._keeps_slopes else network.activation),
            "gradient_product": gradient_product(dtype),
            "add_up": sweeps.add_up(dtype),
            "update": update,
        }

    def _take(self, steps: Steps, applies: bool) -> tuple[float, float]:
        if len(steps.rates) != -(-len(steps.order) // steps.batch_size) or len(steps.average_shares) != len(
            steps.rates
        ):
            raise ValueError("there must be one rate and one share of the average for each step")
        cut = choose_cut(self._packing, steps, self._row_lengths)
        key = (cut, not (cut.is_whole and applies))
        if self._workspace is None or self._workspace.key != key:
            state = self._state.ctypes.data
            self._workspace = Workspace(self._packing, state, self._fields, cut, self._keeps_slopes, key[1])
        team = self._team if cut.wants_threads else self._alone
        return team.run(self._run_compiled, steps, applies, work=cut.chunk_work * len(steps.order) / cut.chunk)

    def _run_compiled(self, board: np.ndarray, steps: Steps, applies: bool) -> Any:
        """A method, so that the thread that runs it keeps every buffer alive, even past an interrupt."""
        schedule = (as_input(steps.rates, np.float64), as_input(steps.average_shares, np.float64))
        space, order = self._workspace, as_input(steps.order, np.int64)
        arrays = (board, new_board(1), space.plans, space.layers, self._settings, space.sums, order)
        return take_steps(*arrays, int(steps.batch_size), *schedule, int(steps.visits), applies)
