"""What must hold of a loaded object. Compiled code trusts shapes and indices, and a file may have been edited."""

from typing import Any

import numpy as np
from scipy import sparse

from fastlt.formulas.kernels import Kernel


def _require(condition: Any, complaint: str) -> None:
    if not condition:
        raise ValueError(complaint)


def _is_array(value: Any, *shape: int | None) -> bool:
    """None stands for any length."""
    if not (isinstance(value, np.ndarray) or sparse.issparse(value)) or value.ndim != len(shape):
        return False
    return all(wanted in (None, length) for wanted, length in zip(shape, value.shape, strict=True))


def _floats(name: str, value: Any, *shape: int | None) -> None:
    is_float = _is_array(value, *shape) and value.dtype in (np.float32, np.float64)
    _require(is_float, f"{name} must be an array of floats of shape {shape}".replace("None", "any"))
    numbers = value.data if sparse.issparse(value) else value
    _require(np.isfinite([numbers.min(initial=0), numbers.max(initial=0)]).all(), f"{name} must be finite")


def _counts(name: str, value: Any, length: int | None, below: float = np.inf) -> None:
    _require(
        _is_array(value, length) and value.dtype.kind == "i", f"{name} must be a vector of integers of full length"
    )
    _require(not len(value) or (value.min() >= 0 and value.max() < below), f"{name} has an entry out of range")


def _classes(model: Any) -> int:
    _require(_is_array(model.classes_, None) and len(model.classes_), "classes_ must be a vector of labels")
    return len(model.classes_)


def expansion(kernel: Any, vectors: Any, coefficients: Any, group_sizes: Any, precision: Any) -> None:
    _require(kernel is None or isinstance(kernel, Kernel), "an expansion's kernel must be a kernel")
    _require(precision in ("float32", "float64"), "precision must be float32 or float64")
    if kernel is None:
        _counts("an expansion's columns", vectors, None)
    else:
        _floats("an expansion's vectors", vectors, None, None)
    _floats("an expansion's coefficients", coefficients, None, vectors.shape[0])
    _require(isinstance(coefficients, np.ndarray) and len(coefficients), "an expansion's coefficients must be dense")
    if group_sizes is not None:
        _counts("group_sizes", group_sizes, len(coefficients) + 1, below=vectors.shape[0] + 1)
        _require(group_sizes.sum() == vectors.shape[0], "group_sizes must add up to the number of vectors")


def _expansion_fits(model: Any, outputs: int) -> None:
    evaluator = model._evaluator
    if evaluator._kernel is None:
        _counts("an expansion's columns", evaluator.vectors, None, below=model.n_features_in_)
    else:
        _require(evaluator.vectors.shape[1] == model.n_features_in_, "the vectors must have n_features_in_ columns")
    groups = evaluator._groups
    made = len(evaluator._coefficients) if groups is None else groups.targets.max() + 1
    _require(made == outputs, f"the expansion has {made} outputs, not {outputs}")


def kernel_machine(model: Any, machines: int = 1) -> None:
    model._validate_params()
    _expansion_fits(model, machines)
    _require(model._kernel == model._evaluator._kernel, "the model has two kernels")
    count = model._evaluator.vectors.shape[0]
    _counts("support_", model.support_, count, below=model.shape_fit_[0])
    _floats("dual_coef_", model.dual_coef_, len(model._evaluator._coefficients), count)
    _floats("intercept_", model.intercept_, machines)
    _floats("support_vectors_", model.support_vectors_, *(model._evaluator.vectors.shape if model._kernel else (0, 0)))


def kernel_classifier(model: Any) -> None:
    classes = _classes(model)
    pairs = classes * (classes - 1) // 2
    kernel_machine(model, pairs)
    _counts("n_support_", model.n_support_, classes)
    for name in ("probA_", "probB_"):
        _floats(name, getattr(model, name), pairs if len(model.probA_) else 0)
    _require(_is_array(model._weighted_classes, classes), "weighted_classes must have an entry for each class")
    _require(model._weighted_classes.dtype == bool, "weighted_classes must be boolean")


def linear_regressor(model: Any, *machines: int) -> None:
    model._validate_params()
    _floats("coef_", model.coef_, *machines, model.n_features_in_)
    intercept = np.asarray(model.intercept_)  # a plain 0 if none was fitted
    _floats("intercept_", intercept, *((machines or (1,)) if intercept.ndim else ()))


def linear_classifier(model: Any) -> None:
    linear_regressor(model, _classes(model) if _classes(model) > 2 else 1)


def kernel_ridge(model: Any) -> None:
    model._validate_params()
    _floats("X_fit_", model.X_fit_, None, model.n_features_in_)
    targets = model.dual_coef_.shape[1:2]
    _floats("dual_coef_", model.dual_coef_, model.X_fit_.shape[0], *targets)
    if model._evaluator is not None:
        _expansion_fits(model, targets[0] if targets else 1)


def search(model: Any) -> None:
    _require(model.n_features_in_ == model.best_estimator_.n_features_in_, "best_estimator_ has other features")
    _require(0 <= model.best_index_ < len(model.cv_results_["params"]), "best_index_ is out of range")


def _network(model: Any, coefs: str, intercepts: str, outputs: int) -> list[int]:
    sizes = [model.n_features_in_]
    for coef, intercept in zip(getattr(model, coefs), getattr(model, intercepts), strict=True):
        _floats(coefs, coef, sizes[-1], None)
        _floats(intercepts, intercept, coef.shape[1])
        sizes.append(coef.shape[1])
    _require(len(sizes) > 1 and sizes[-1] == outputs and min(sizes) > 0, f"{coefs} must end in {outputs} outputs")
    return sizes


def mlp(model: Any) -> None:
    from fastlt.backends.network import Network
    from fastlt.formulas.layers import OUTPUTS

    model._validate_params()
    if hasattr(model, "_is_multilabel"):
        classes = _classes(model)
        _require(model.n_outputs_ == (classes if classes > 2 or model._is_multilabel else 1), "n_outputs_ is wrong")
    network = Network(tuple(_network(model, "coefs_", "intercepts_", model.n_outputs_)), "", 0.0, "")
    _require(model.out_activation_ in OUTPUTS.values(), "out_activation_ is not a known function")
    for name, values in model._momentum.get("slots", {}).items():
        _require(_is_array(values, network.n_parameters), f"the optimiser's {name} must have a value for each weight")
    if model._held_out is not None:
        _counts("the validation rows", model._held_out["rows"], len(model._held_out["fingerprints"]))


def stochastic_mlp(model: Any) -> None:
    model._validate_params()
    names = ("coefs_", "intercepts_"), ("coef_stds_", "intercept_stds_"), ("prior_coefs_", "prior_intercepts_")
    means, *others = (_network(model, *pair, _classes(model)) for pair in names)
    _require(others == [means] * 2, "the means, the standard deviations and the prior must have the same shapes")
    _require(0 <= model._dropout < 1, "dropout must be a probability")


def gaussian_posterior(model: Any) -> None:
    _require(np.array_equal(model.classes_, model.model_.classes_), "classes_ must be those of model_")
    _require(model.n_features_in_ == model.model_.n_features_in_, "n_features_in_ must be that of model_")
    _require(model.std_ > 0, "std_ must be positive")


def vote(model: Any) -> None:
    _floats("weights_", model.weights_, len(model.estimators_))
    for member in model.estimators_:
        _require(np.isin(member.classes_, model.classes_).all(), "a member has a class that the vote lacks")


def scaler(model: Any) -> None:
    for name, value in vars(model).items():
        if name.endswith("_") and isinstance(value, np.ndarray):
            _require(value.shape in ((), (model.n_features_in_,)), f"{name} must have an entry for each feature")


def certificate(record: Any) -> None:
    _require(record.risk_bound == record.steps[-1]["value"], "risk_bound is not the value of the proof's last step")
    _counts("training_rows", record.training_rows, None)
    _counts("sample_rows", record.sample_rows, None)
