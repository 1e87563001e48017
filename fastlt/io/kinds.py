"""The closed list of classes that a file may hold, and what is stored of each.

The names here are the format's. Renaming an attribute changes only its side of a table; any other change to what is
stored needs a new `FORMAT_VERSION` and a migration (docs/saving.md).
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any

import numpy as np

from fastlt.io import checks

Values = dict[str, Any]
# Where one machine keeps its work in progress. A loaded model must not read or write a path that its file names.
_LOCAL_PARAMETERS = ("checkpoint", "memory")


@dataclass(frozen=True)
class Kind:
    """An estimator: the arguments of its constructor, and the attributes that fitting adds."""

    name: str
    home: str  # where the class lives in this release; never stored
    state: dict[str, str] = field(default_factory=dict)  # stored name: attribute. Those that are absent stay absent.
    check: Callable[[Any], None] | None = None  # of a fitted object that has been put together

    def take_apart(self, value: Any) -> tuple[Values, Values]:
        names = inspect.signature(type(value)).parameters
        parameters = {name: getattr(value, name) for name in names if name not in _LOCAL_PARAMETERS}
        return parameters, self._state_of(value)

    def put_together(self, parameters: Values, state: Values) -> Any:
        if any(name in parameters for name in _LOCAL_PARAMETERS):
            raise ValueError(f"a stored {self.name} may not name a folder")
        return self._with_state(resolve_name(self.home)(**parameters), state)

    def _state_of(self, value: Any) -> Values:
        return {name: vars(value)[attribute] for name, attribute in self.state.items() if attribute in vars(value)}

    def _with_state(self, value: Any, state: Values) -> Any:
        if unknown := state.keys() - self.state.keys():
            raise ValueError(f"{self.name} has no field {min(unknown)!r}")
        vars(value).update({self.state[name]: item for name, item in state.items()})
        if state and self.check:
            self.check(value)
        return value


@dataclass(frozen=True)
class Foreign(Kind):
    """A class of scikit-learn, by its public names. Its parameters vary between releases, so they are listed."""

    defaults: Values = field(default_factory=dict)

    def take_apart(self, value: Any) -> tuple[Values, Values]:
        parameters, state = super().take_apart(value)
        for name, parameter in inspect.signature(type(value)).parameters.items():
            if name in parameters and name not in self.defaults and parameters.pop(name) != parameter.default:
                raise ValueError(f"{self.name} cannot be saved with its parameter {name} set")
        # `set_output` has no public counterpart that reads the setting.
        if output := vars(value).get("_sklearn_output_config", {}).get("transform"):
            state["output"] = output
        return self.defaults | parameters, state

    def put_together(self, parameters: Values, state: Values) -> Any:
        accepted, output = inspect.signature(resolve_name(self.home)).parameters, state.pop("output", None)
        if unknown := parameters.keys() - self.defaults.keys():
            raise ValueError(f"{self.name} has no parameter {min(unknown)!r}")
        needed = {name: item for name, item in parameters.items() if name in accepted or item != self.defaults[name]}
        value = super().put_together(needed, state)
        return value if output is None else value.set_output(transform=output)


class KernelMachine(Kind):
    def put_together(self, parameters: Values, state: Values) -> Any:
        machine = super().put_together(parameters, state)
        if state:
            machine._fit_rows = None  # which only a callable kernel needs
        return machine


class Record(Kind):
    """Only state: nothing is recomputed or reworded on loading."""

    def take_apart(self, value: Any) -> tuple[Values, Values]:
        return {}, self._state_of(value)

    def put_together(self, parameters: Values, state: Values) -> Any:
        if parameters or self.state.keys() - state.keys():
            raise ValueError(f"a {self.name} needs exactly the fields {', '.join(self.state)}")
        return self._with_state(object.__new__(resolve_name(self.home)), state)


class KernelFunction(Kind):
    def take_apart(self, value: Any) -> tuple[Values, Values]:
        return value._asdict(), {}

    def put_together(self, parameters: Values, state: Values) -> Any:
        return resolve_name("fastlt.inputs:make_kernel")(**parameters)


class KernelExpansion(Kind):
    """x -> sum of coefficient * K(x, vector). `group_sizes` are the vectors of each class, if it is one-vs-one."""

    def take_apart(self, value: Any) -> tuple[Values, Values]:
        return {}, {
            "kernel": value._kernel,
            "vectors": value.vectors,
            "coefficients": value._coefficients,
            "group_sizes": None if value._groups is None else np.diff(value._groups.bounds),
            "precision": np.dtype(value._precision).name,
        }

    def put_together(self, parameters: Values, state: Values) -> Any:
        from fastlt.solvers.one_vs_one import coefficient_groups

        checks.expansion(**state)
        groups = None if state["group_sizes"] is None else coefficient_groups(state["group_sizes"])
        parts = state["kernel"], state["vectors"], state["coefficients"], groups, state["precision"]
        return resolve_name(self.home)(*parts)


def _fields(public: str, **private: str) -> dict[str, str]:
    return {name: name for name in public.split()} | private


def _ours(name: str, state: dict[str, str], check: Callable[[Any], None]) -> Kind:
    return Kind(name, f"fastlt:{name}", _INPUT | state, check)


def _svm(name: str, state: dict[str, str], check: Callable[[Any], None]) -> Kind:
    return KernelMachine(name, f"fastlt:{name}", _INPUT | state, check)


def _scaler(name: str, attributes: str, **defaults: Any) -> Foreign:
    return Foreign(name, f"sklearn.preprocessing:{name}", _INPUT | _fields(attributes), checks.scaler, defaults)


def _splitter(name: str, **defaults: Any) -> Foreign:
    return Foreign(name, f"sklearn.model_selection:{name}", defaults=defaults)


_INPUT = _fields("n_features_in_ feature_names_in_")
_SVM = _fields(
    "support_ support_vectors_ n_support_ dual_coef_ intercept_ shape_fit_ fit_status_ n_iter_ dual_objective_ "
    "duality_gap_ margin_ device_ resumed_",
    kernel="_kernel",
    gamma="_gamma",
    expansion="_evaluator",
)
_SVC = _SVM | _fields("classes_ class_weight_ probA_ probB_", weighted_classes="_weighted_classes")
_RIDGE = _fields("X_fit_ dual_coef_ solver_ n_iter_ device_ resumed_", gamma="_gamma", expansion="_evaluator")
_SEARCH = _fields("best_estimator_ best_params_ best_score_ best_index_ cv_results_ n_splits_ n_iter_ device_")
_LINEAR = _fields("coef_ intercept_ dual_objective_ duality_gap_ margin_ n_iter_ solver_ device_")
_MLP = _fields(
    "coefs_ intercepts_ n_layers_ n_outputs_ out_activation_ n_iter_ t_ loss_ loss_curve_ best_loss_ "
    "validation_scores_ best_validation_score_ device_",
    history="_history",
    optimiser="_momentum",
    validation_rows="_held_out",
)
_MLP_LABELS = _fields("classes_", multilabel="_is_multilabel", sparse_labels="_sparse_labels")
_STOCHASTIC_MLP = _fields(
    "classes_ coefs_ intercepts_ coef_stds_ intercept_stds_ prior_coefs_ prior_intercepts_ prior_rows_ kl_ "
    "loss_curve_ n_iter_ device_",
    prior_std="_prior_std",
    dropout="_dropout",
)
_CERTIFICATE = _fields(
    "risk_bound model predictor loss method theorem delta delta_parts n empirical_risk steps evidence assumptions "
    "training_rows sample_rows"
)
_FOLDS = {"n_splits": 5, "shuffle": False, "random_state": None}
_SHUFFLES = {"n_splits": 10, "test_size": None, "train_size": None, "random_state": None}

_KINDS = [
    _svm("SVC", _SVC, checks.kernel_classifier),
    _svm("NuSVC", _SVC, checks.kernel_classifier),
    _svm("SVR", _SVM, checks.kernel_machine),
    _svm("NuSVR", _SVM, checks.kernel_machine),
    _svm("OneClassSVM", _SVM | _fields("offset_"), checks.kernel_machine),
    _ours("SVCCV", _SEARCH | _fields("classes_"), checks.search),
    _ours("LinearSVC", _LINEAR | _fields("classes_"), checks.linear_classifier),
    _ours("LinearSVR", _LINEAR, checks.linear_regressor),
    _ours("KernelRidge", _RIDGE, checks.kernel_ridge),
    _ours("KernelRidgeCV", _SEARCH, checks.search),
    _ours("MLPClassifier", _MLP | _MLP_LABELS, checks.mlp),
    _ours("MLPRegressor", _MLP, checks.mlp),
    _ours("StochasticMLPClassifier", _STOCHASTIC_MLP, checks.stochastic_mlp),
    _ours("GaussianPosterior", _fields("model_ classes_ kl_ std_"), checks.gaussian_posterior),
    Kind("MajorityVote", "fastlt:MajorityVote", _fields("estimators_ weights_ classes_"), checks.vote),
    Record("Certificate", "fastlt:Certificate", _CERTIFICATE, checks.certificate),
    KernelFunction("Kernel", "fastlt.formulas.kernels:Kernel"),
    KernelExpansion("KernelExpansion", "fastlt.estimators.kernel_machine:Evaluator"),
    Foreign("Pipeline", "sklearn.pipeline:Pipeline", defaults={"steps": [], "transform_input": None, "verbose": False}),
    Foreign("FrozenEstimator", "sklearn.frozen:FrozenEstimator", defaults={"estimator": None}),
    _scaler("StandardScaler", "mean_ var_ scale_ n_samples_seen_", copy=True, with_mean=True, with_std=True),
    _scaler(
        "MinMaxScaler",
        "min_ scale_ data_min_ data_max_ data_range_ n_samples_seen_",
        feature_range=(0, 1),
        copy=True,
        clip=False,
    ),
    _scaler("MaxAbsScaler", "scale_ max_abs_ n_samples_seen_", copy=True, clip=False),
    _scaler(
        "RobustScaler",
        "center_ scale_",
        with_centering=True,
        with_scaling=True,
        quantile_range=(25.0, 75.0),
        copy=True,
        unit_variance=False,
    ),
    _scaler("Normalizer", "", norm="l2", copy=True),
    _splitter("KFold", **_FOLDS),
    _splitter("StratifiedKFold", **_FOLDS),
    _splitter("GroupKFold", **_FOLDS),
    _splitter("ShuffleSplit", **_SHUFFLES),
    _splitter("StratifiedShuffleSplit", **_SHUFFLES),
    _splitter("TimeSeriesSplit", n_splits=5, max_train_size=None, test_size=None, gap=0),
    _splitter("LeaveOneOut"),
]
KINDS = {kind.name: kind for kind in _KINDS}
FOREIGN = [kind.name for kind in _KINDS if isinstance(kind, Foreign)]
_BY_CLASS_NAME = {kind.home.partition(":")[2]: kind for kind in _KINDS}


def kind_of(value: Any) -> Kind | None:
    """A subclass has no kind: it would come back without its own code."""
    kind = _BY_CLASS_NAME.get(type(value).__name__)
    return kind if kind and type(value) is resolve_name(kind.home) else None


def kind_named(name: str) -> Kind:
    if name not in KINDS:
        raise ValueError(f"it holds a {name[:60]!r}, which is not one of the format's kinds")
    return KINDS[name]
