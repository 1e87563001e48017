"""A fitted linear or kernel model as a vector in feature space, evaluated in float64 from its public coefficients."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils.extmath import row_norms
from sklearn.utils.validation import check_is_fitted

from fastlt.estimators.kernel_machine import Evaluator
from fastlt.estimators.sample import thawed
from fastlt.formulas.kernels import DOT, KERNEL_NAMES, Kernel
from fastlt.inputs import as_matrix, make_kernel

# The error of a float64 kernel sum, relative to the sum of the largest sizes that its terms can have.
ROUNDING = 2.0**-50
_BLOCK_VALUES = 2**23


@dataclass(frozen=True)
class WeightVector:
    """f(x) = sum_i coef[i] K(rows[i], x) + intercept. The intercept weighs one more feature, `intercept_scale`."""

    kernel: Kernel
    rows: Any
    coef: np.ndarray
    intercept: float = 0.0
    intercept_scale: float = 0.0
    n_jobs: int | None = None

    @classmethod
    def of_classifier(cls, model: Any) -> "WeightVector":
        """Read the decision function of a fitted binary classifier, which is positive for `classes_[1]`."""
        model = thawed(model)
        if objection := classifier_objection(model):
            raise ValueError(objection)
        check_is_fitted(model)
        require_two_classes(model.classes_)
        if is_a(model, "SVC", "NuSVC"):
            rows, coef = model.support_vectors_, dense(model.dual_coef_).ravel()
        else:
            rows, coef = dense(model.coef_).reshape(1, -1), np.ones(1)
        intercept, n_jobs = float(np.ravel(model.intercept_)[0]), getattr(model, "n_jobs", None)
        rows = as_matrix(rows) if len(coef) else rows
        return cls(kernel_of(model, model.n_features_in_), rows, coef, intercept, intercept_scale(model), n_jobs)

    def __call__(self, X: Any) -> np.ndarray:
        evaluate = Evaluator(self.kernel, self.rows.astype(np.float64), self.coef[None], None, np.float64)
        return np.concatenate([evaluate(block, None, self.n_jobs)[:, 0] for block in row_blocks(X)]) + self.intercept

    def feature_norms(self, X: Any) -> np.ndarray:
        """Return ||phi(x)|| for each row, the intercept's feature included."""
        return np.sqrt(diagonal(self.kernel, X) + self.intercept_scale**2)

    def squared_norm(self) -> float:
        """Return the squared length of the weight vector, rounded up."""
        largest = abs(self.coef) @ np.sqrt(diagonal(self.kernel, self.rows))
        of_kernel = max(self.coef @ replace(self, intercept=0.0)(self.rows), 0.0)
        of_intercept = (self.intercept / self.intercept_scale) ** 2 if self.intercept else 0.0
        return float(of_kernel + of_intercept + ROUNDING * largest**2)

    def __sub__(self, other: "WeightVector") -> "WeightVector":
        if self.kernel != other.kernel or self.rows.shape[1] != other.rows.shape[1]:
            raise ValueError(f"the two models need the same features and kernel; got {self.kernel} and {other.kernel}")
        if other.intercept and not self.intercept_scale:
            raise ValueError("the prior has an intercept and the model has none")
        parts = self.rows, other.rows
        rows = (
            sparse.vstack(list(map(sparse.csr_array, parts))) if any(map(sparse.issparse, parts)) else np.vstack(parts)
        )
        coef = np.concatenate([self.coef, -other.coef])
        return replace(self, rows=as_matrix(rows), coef=coef, intercept=self.intercept - other.intercept)


def is_a(model: Any, *names: str) -> bool:
    """Match a class by name, so that scikit-learn's models and ours, whose attributes agree, count alike."""
    return any(base.__name__ in names for base in type(model).__mro__)


def classifier_objection(model: Any) -> str | None:
    """Say why a classifier is not a vector in the feature space of a kernel, or return None."""
    # Not a subclass, which might choose its kernel from the rows.
    if type(model).__name__ in ("SVC", "NuSVC"):
        return kernel_objection(model)
    if is_a(model, "LinearClassifierMixin", "LinearSVC"):
        return None
    return f"{type(model).__name__} is not a linear classifier or a support vector classifier"


def kernel_objection(model: Any) -> str | None:
    """Say why the model's kernel is not known to be positive semi-definite, or return None."""
    name = _kernel_name(model)
    if name not in KERNEL_NAMES or name == "sigmoid":
        return f"the kernel {name!r} is not known to be positive semi-definite"
    if name == "poly" and not (model.coef0 >= 0 and model.degree == int(model.degree)):
        return "a polynomial kernel is positive semi-definite only with a whole degree and coef0 >= 0"
    return None


def is_bounded(model: Any) -> bool:
    """Whether the model's kernel has K(x, x) = 1 everywhere."""
    return Kernel(_kernel_name(model)).measure != DOT


def has_learnt_gamma(model: Any) -> bool:
    """Whether fitting would choose the kernel from the rows."""
    return _kernel_name(model) != "linear" and getattr(model, "gamma", None) == "scale"


def kernel_of(model: Any, n_features: int) -> Kernel:
    """Return the model's kernel. With gamma="scale" the model must be fitted."""
    name = _kernel_name(model)
    if name == "linear":
        return Kernel(name)
    gamma = model._gamma if has_learnt_gamma(model) else model.gamma
    gamma = float(gamma) if isinstance(gamma, Real) else 1 / n_features
    return make_kernel(name, gamma, *((model.degree, model.coef0) if name == "poly" else (3, 0)))


def intercept_scale(model: Any) -> float:
    """Return the size of the constant feature that carries the intercept. Any fixed size gives a valid bound."""
    if not getattr(model, "fit_intercept", True):
        return 0.0
    scale = float(getattr(model, "intercept_scaling", 1.0))
    return scale if scale > 0 or getattr(model, "intercept", None) == "penalised" else 1.0


def diagonal(kernel: Kernel, X: Any) -> np.ndarray:
    """Return K(x, x) for each row, in float64."""
    if kernel.measure != DOT:
        return np.ones(X.shape[0])
    squares = np.concatenate([row_norms(block.astype(np.float64), squared=True) for block in row_blocks(X)])
    return squares if kernel.name == "linear" else (kernel.gamma * squares + kernel.coef0) ** kernel.degree


def row_blocks(X: Any, outputs: int = 1) -> Iterator[Any]:
    """Yield runs of rows that stay small when widened to float64, or mapped to `outputs` values each."""
    count = X.shape[0]
    height = max(_BLOCK_VALUES // max(outputs, 1 if sparse.issparse(X) else X.shape[1]), 1)
    yield from [X] if count <= height else (X[first : first + height] for first in range(0, count, height))


def dense(values: Any) -> np.ndarray:
    return np.asarray(values.toarray() if sparse.issparse(values) else values, dtype=np.float64)


def require_two_classes(classes: np.ndarray) -> None:
    if len(classes) != 2:
        raise ValueError(
            f"Only binary classification is supported here; got {len(classes)} classes. "
            "The holdout and compression certificates take any number."
        )


def _kernel_name(model: Any) -> Any:
    name = getattr(model, "kernel", "linear")
    return "poly" if name == "polynomial" else name
