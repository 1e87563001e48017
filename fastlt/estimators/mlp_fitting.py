"""How `MLPClassifier` and `MLPRegressor` turn their parameters into a solver's call, and its outcome into a model."""

import copy
import warnings
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state
from sklearn.utils._param_validation import Interval, Options, StrOptions

from fastlt.backends import select_backend
from fastlt.backends.interface import Matrix
from fastlt.backends.network import Examples, Network, Rule
from fastlt.estimators.conventions import all_or_nothing
from fastlt.estimators.network_base import (
    BELOW_ONE,
    COUNT,
    NON_NEGATIVE,
    STOCHASTIC_SOLVERS,
    NetworkEstimator,
    in_precision,
    make_optimiser,
)
from fastlt.estimators.validation_rows import split_rows
from fastlt.formulas.layers import OUTPUTS
from fastlt.solvers.epochs import History, Momentum, Outcome, Plan, Schedule, train_in_epochs
from fastlt.solvers.full_batch import descend, minimise_lbfgs


def _require_weight(weights: np.ndarray | None, rows: Any, role: str) -> None:
    if weights is not None and not weights[rows].any():
        raise ValueError(f"every {role} row has a sample_weight or class_weight of zero")


class MLP(NetworkEstimator):
    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **NetworkEstimator._parameter_constraints,
        "solver": [StrOptions({*STOCHASTIC_SOLVERS, "gd", "lbfgs"})],
        "alpha": NON_NEGATIVE,
        "learning_rate": [StrOptions({"constant", "invscaling", "step", "adaptive"})],
        "power_t": NON_NEGATIVE,
        "step_epochs": COUNT,
        "step_factor": [Interval(Real, 0, 1, closed="right")],
        "shuffle": ["boolean"],
        "sampling": [StrOptions({"permutation", "replacement"})],
        "average": ["boolean", Interval(Integral, 0, None, closed="left")],
        "tol": NON_NEGATIVE,
        "warm_start": ["boolean"],
        "early_stopping": ["boolean"],
        "validation_fraction": BELOW_ONE,
        "n_iter_no_change": [*COUNT, Options(Real, {np.inf})],
        "max_fun": COUNT,
    }

    def _examples(self, X: Any, y: Any, sample_weight: Any, *, reset: bool) -> Examples:
        """The checked data. With `reset` it also sets `n_outputs_` and whatever else describes the targets."""
        raise NotImplementedError

    def _check_warm_start(self, examples: Examples) -> None:
        pass

    def _loss_name(self) -> str:
        raise NotImplementedError

    def _validation_score(self, predict: Callable[[str], np.ndarray], validation: Examples) -> float:
        """`predict(output)` gives the predictions for the validation rows."""
        raise NotImplementedError

    @all_or_nothing
    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
    ) -> Self:
        """Train on X of shape (n, d). `X_val` and `y_val` replace the rows that `early_stopping` would set aside."""
        has_own_validation = any(part is not None for part in (X_val, y_val, sample_weight_val))
        if has_own_validation and (X_val is None or y_val is None):
            raise ValueError("a validation set needs both X_val and y_val")
        if has_own_validation and not (self.early_stopping and self.solver in STOCHASTIC_SOLVERS):
            raise ValueError(f"X_val is used only with early_stopping=True and a solver among {STOCHASTIC_SOLVERS}")
        resumes = self.warm_start and self.__sklearn_is_fitted__()
        examples = self._examples(X, y, sample_weight, reset=not resumes)
        if resumes:
            self._check_warm_start(examples)
        validation = self._examples(X_val, y_val, sample_weight_val, reset=False) if has_own_validation else None
        return self._train(examples, validation, resumes, incremental=False)

    def _is_incremental(self) -> bool:
        if self.solver not in STOCHASTIC_SOLVERS:
            raise AttributeError(f"partial_fit is only available for stochastic optimizers. {self.solver} is not one.")
        return True

    def _partial_fit(self, examples: Examples) -> Self:
        if self.early_stopping:
            raise ValueError("partial_fit does not support early_stopping=True")
        return self._train(examples, None, self.__sklearn_is_fitted__(), incremental=True)

    def _check_combination(self, network: Network) -> None:
        if self.solver not in STOCHASTIC_SOLVERS:
            for name, default in (("dropout", 0), ("average", False), ("sampling", "permutation")):
                if getattr(self, name) != default:
                    raise ValueError(f"{name} needs a solver among {STOCHASTIC_SOLVERS}, not {self.solver!r}")
        if self.dropout and len(network.sizes) == 2:
            raise ValueError("dropout acts on hidden units, and hidden_layer_sizes has none")
        if self.sampling == "replacement" and not self.shuffle:
            raise ValueError("sampling='replacement' draws rows at random, so it needs shuffle=True")
        # scikit-learn accepts these and ignores them. Grids over several solvers rely on that, so they only warn.
        if self.early_stopping and self.solver not in STOCHASTIC_SOLVERS:
            warnings.warn(f"early_stopping has no effect with solver={self.solver!r}", stacklevel=5)
        if self._schedule().name != self.learning_rate:
            warnings.warn(
                f"learning_rate={self.learning_rate!r} has no effect with solver={self.solver!r}", stacklevel=5
            )

    def _schedule(self) -> Schedule:
        is_ignored = self.solver == "lbfgs" or (self.solver == "adam" and self.learning_rate != "step")
        name = "constant" if is_ignored else self.learning_rate
        return Schedule(name, float(self.learning_rate_init), self.power_t, self.step_epochs, self.step_factor)

    def _plan(self, network: Network, n_rows: int, max_epochs: int) -> Plan:
        return Plan(
            self._schedule(),
            self._batch_rows(n_rows) if self.solver in STOCHASTIC_SOLVERS else n_rows,
            max_epochs,
            sampling=self.sampling if self.shuffle else "in order",
            tol=self.tol,
            patience=self.n_iter_no_change,
            average_after=int(self.average),
            data_scale=1 / network.sizes[-1] if network.loss == "squared_error" else 1.0,  # as scikit-learn reports it
            verbose=bool(self.verbose),
        )

    def _train(self, examples: Examples, validation: Examples | None, resumes: bool, incremental: bool) -> Self:
        self.device_ = select_backend(self.device, self.n_jobs, examples.X).name
        network = self._network(self._wanted_sizes(examples.X.shape[1], self.n_outputs_), self._loss_name())
        self._check_combination(network)
        _require_weight(examples.weights, slice(None), "training")
        random = check_random_state(self.random_state)
        if not resumes:
            self._history: dict[str, Any] = {}
            self._momentum: dict[str, Any] = {}
            self._held_out: dict[str, np.ndarray] | None = None
        start = self._fitted_weights(network) if resumes else self._initial_weights(network, random, examples.X.dtype)
        examples = examples._replace(X=in_precision(examples.X, start.dtype))
        history = History(**{name: copy.copy(value) for name, value in self._history.items()})
        if self.solver in STOCHASTIC_SOLVERS:
            outcome = self._train_in_epochs(network, examples, validation, start, random, history, incremental)
        else:
            outcome = self._train_on_all_rows(network, examples, start, history)
        if outcome.complaint and not incremental:
            warnings.warn(outcome.complaint, ConvergenceWarning, stacklevel=4)

        self.coefs_, self.intercepts_ = network.split(outcome.weights)
        self.n_layers_, self.out_activation_ = len(network.sizes), OUTPUTS[network.loss]
        self.loss_, self.n_iter_, self.t_ = outcome.loss, outcome.iterations, history.rows_seen
        self._history = vars(history)
        if self.solver != "lbfgs":
            validates = self.early_stopping and self.solver in STOCHASTIC_SOLVERS
            self.loss_curve_, self.best_loss_ = history.losses, None if validates else history.best_loss
            self.validation_scores_ = history.scores if validates else None
            self.best_validation_score_ = history.best_score if validates else None
        else:
            for name in ("loss_curve_", "best_loss_", "validation_scores_", "best_validation_score_"):
                self.__dict__.pop(name, None)  # of an earlier fit by another solver
        return self

    def _train_on_all_rows(self, network: Network, examples: Examples, start: np.ndarray, history: History) -> Outcome:
        optimiser, plan = make_optimiser(self.solver, self), self._plan(network, len(examples.targets), self.max_iter)
        self._momentum = {}
        with self._backend(examples.X).start_training(
            network, examples, Rule(optimiser._replace(name="sgd"), self.alpha)
        ) as state:
            state.write("weights", start)
            return (
                descend(state, optimiser, plan, history)
                if self.solver == "gd"
                else minimise_lbfgs(state, plan, self.max_fun)
            )

    def _train_in_epochs(
        self,
        network: Network,
        examples: Examples,
        validation: Examples | None,
        start: np.ndarray,
        random: np.random.RandomState,
        history: History,
        incremental: bool,
    ) -> Outcome:
        rows = np.arange(len(examples.targets))
        if self.early_stopping and validation is None:
            strata = examples.targets[:, 0] if network.loss == "binary_log_loss" and self.n_outputs_ == 1 else None
            rows, held, self._held_out = split_rows(
                examples.X, self.validation_fraction, strata, random, self._held_out
            )
            validation = Examples(*(None if part is None else part[held] for part in examples))  # type: ignore[arg-type]
            _require_weight(examples.weights, rows, "training")
        score = None if validation is None else self._scorer(network, validation, start.dtype)
        seed = int(random.randint(2**31)) if self.dropout else 0
        rule = Rule(make_optimiser(self.solver, self), float(self.alpha), bool(self.average), float(self.dropout), seed)
        plan = self._plan(network, len(rows), 1 if incremental else self.max_iter)
        momentum = self._starting_momentum(rule, incremental)
        result_slot = "average" if rule.average else "weights"
        with self._backend(examples.X).start_training(network, examples, rule) as state:
            for slot, values in ({"weights": start} | momentum.slots | {result_slot: start}).items():
                state.write(slot, values)
            outcome = train_in_epochs(state, rule, plan, rows, random, history, momentum, score)
            momentum.slots = {slot: state.read(slot) for slot in rule.slots if slot != result_slot}
        self._momentum = vars(momentum) | {"optimiser": rule.optimiser.name, "initial_rate": plan.schedule.initial}
        return outcome

    def _starting_momentum(self, rule: Rule, incremental: bool) -> Momentum:
        """`partial_fit` goes on from the last call, as far as the parameters that were changed since then allow."""
        saved = dict(self._momentum)
        if not incremental or saved.pop("optimiser", None) != rule.optimiser.name:
            return Momentum(float(self.learning_rate_init))
        if saved.pop("initial_rate") != self.learning_rate_init:
            saved["rate"] = float(self.learning_rate_init)
        if not rule.average:
            saved["averaged_steps"] = 0
        return Momentum(**saved)

    def _scorer(self, network: Network, validation: Examples, dtype: Any) -> Callable[[np.ndarray], float]:
        _require_weight(validation.weights, slice(None), "validation")
        backend = select_backend(self.device_, self.n_jobs, validation.X).networks()
        rows: Matrix = backend.hold(in_precision(validation.X, dtype))

        def score(weights: np.ndarray) -> float:
            return self._validation_score(
                lambda output: backend.predict(network, *network.split(weights), rows, output), validation
            )

        return score

    def _outputs(self, X: Any, output: str) -> np.ndarray:
        X, sizes = self._rows_and_sizes(X)
        return self._backend(X, predicting=True).predict(
            self._network(sizes, ""), self.coefs_, self.intercepts_, X, output
        )
