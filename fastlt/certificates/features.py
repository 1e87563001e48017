"""Fix the feature space on rows set aside, for the bounds that need it to be independent of their sample."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.pipeline import Pipeline

from fastlt.certificates.certificate import Certificate
from fastlt.certificates.method import predictor_kind
from fastlt.estimators.feature_space import (
    WeightVector,
    diagonal,
    has_learnt_gamma,
    is_bounded,
    require_two_classes,
)
from fastlt.estimators.gaussian_posterior import GaussianPosterior
from fastlt.estimators.sample import Sample, is_frozen, last_step, mistakes
from fastlt.estimators.svc import SVC
from fastlt.formulas.kernels import Kernel
from fastlt.inputs import as_matrix

TWO_LABELS = "no third label occurs"
# The theorems are about exact arithmetic, and `predict` may work in float32. So each bound takes this much off every
# margin, in the units of its own loss. That loss then covers `predict` even if all of the data lies on the boundary.
ROUNDING_ALLOWANCE = 0.005


@dataclass(frozen=True)
class FixedFeatures:
    """An estimator whose preprocessing and kernel are settled, and whose last step is still to be fitted.

    `reserved` holds the rows that settled them, and `sample` the others; both are as the last step receives them.
    """

    model: Any
    reserved: Sample | None
    sample: Sample
    reserved_rows: np.ndarray
    sample_rows: np.ndarray

    @property
    def final(self) -> Any:
        return last_step(self.model)

    def certificate(self, evidence: str, **fields: Any) -> Certificate:
        """Complete a certificate for `model`, whose last step has now been fitted."""
        if len(self.reserved_rows):
            evidence += f" Another {len(self.reserved_rows):,} rows were set aside for training, and do not count."
        trained_on = np.arange(0) if is_frozen(self.final) else self.sample_rows
        return Certificate(
            model=self.model,
            predictor=predictor_kind(self.model),
            n=len(self.sample),
            evidence=evidence,
            training_rows=np.concatenate([self.reserved_rows, trained_on]),
            sample_rows=self.sample_rows,
            **fields,
        )


def fix_features(
    estimator: Any, sample: Sample, fraction: float, rng: np.random.Generator, always_reserve: bool = False
) -> FixedFeatures:
    """Fit a pipeline's earlier steps, and turn gamma="scale" into a number, on a random `fraction` of the rows.

    No row is set aside if there is nothing to fit, unless the caller needs such rows too.
    """
    final = last_step(estimator)
    kernel_owner = final.model if isinstance(final, GaussianPosterior) else final
    learns_gamma = not is_frozen(kernel_owner) and has_learnt_gamma(kernel_owner)
    if not (always_reserve or learns_gamma or _learns_preprocessing(estimator)):
        return FixedFeatures(estimator, None, sample.transformed(estimator), np.arange(0), np.arange(len(sample)))

    sample_rows, reserved_rows = sample.split(fraction, rng)
    reserved = _fit_preprocessing(estimator, sample[reserved_rows])
    if learns_gamma:
        kernel_owner.set_params(
            gamma=SVC(n_jobs=getattr(kernel_owner, "n_jobs", None))._numeric_gamma(as_matrix(reserved.X))
        )
    return FixedFeatures(estimator, reserved, sample[sample_rows].transformed(estimator), reserved_rows, sample_rows)


def fit_binary(final: Any, sample: Sample) -> tuple[WeightVector, Any, np.ndarray]:
    """Fit a binary linear or kernel classifier. Return it, the rows, and their margins y f(x)."""
    require_two_classes(np.unique(sample.y) if not is_frozen(final) else final.classes_)
    machine = WeightVector.of_classifier(final.fit(sample.X, sample.y))
    X = as_matrix(sample.X)
    positive = sample.y == final.classes_[1]
    if not (positive | (sample.y == final.classes_[0])).all():
        raise ValueError(f"y has labels other than the model's {final.classes_}; the holdout method allows that")
    margins = np.where(positive, 1, -1) * machine(X)
    return machine, X, margins


def checked_mistakes(
    model: Any, sample: Sample, margins: np.ndarray, rounding: Any, rescaled: bool = False
) -> np.ndarray:
    """Return where `predict` errs. Refuse a model that is not, to within `rounding`, the function behind `margins`.

    Only signs can be compared if the margins are `rescaled`, or there are several machines.
    """
    wrong = mistakes(model, sample)
    disagrees = wrong & (margins > rounding)
    if len(model.classes_) == 2 and not rescaled:
        signs = np.where(sample.y == model.classes_[1], 1, -1)
        disagrees |= abs(signs * np.ravel(model.decision_function(sample.X)) - margins) > rounding
    if disagrees.any():
        raise ValueError(
            "predict disagrees with the model's own coefficients evaluated in float64, so the bound would not be about "
            "it. Centre the features, pass them as float64, or use the holdout method."
        )
    return wrong


def rounding_assumption(limit: float, unit: str = "") -> str:
    return f"rounding moves the decision function by at most {limit:.3g}{unit} on new rows, as it does on these"


def radius_objection(model: Any, radius: float | None) -> str | None:
    """Say why sqrt(K(x, x)) has no known limit, or return None."""
    if radius is None and not is_bounded(model):
        return "a linear or polynomial kernel needs radius=, a limit on sqrt(K(x, x)) for every x that can occur"
    return None


def checked_radius(kernel: Kernel, X: Any, radius: float | None) -> tuple[float, tuple[str, ...]]:
    """Return the limit on sqrt(K(x, x)) and what it assumes. The sample can refute a limit, but never supply one."""
    if radius is None:
        return 1.0, ()
    largest = np.sqrt(diagonal(kernel, X).max())
    # Rows scaled to a given length exceed it by their own rounding.
    allowed = radius * (1 + 2.0**-20)
    if largest > allowed:
        raise ValueError(f"radius is {radius}, but a row has sqrt(K(x, x)) = {largest:.6g}")
    return allowed, (f"sqrt(K(x, x)) is at most {radius:g} for every row that can occur",)


def _learns_preprocessing(estimator: Any) -> bool:
    if not isinstance(estimator, Pipeline):
        return False
    return not is_frozen(estimator[:-1]) or _learns_preprocessing(estimator[-1])


def _fit_preprocessing(estimator: Any, reserved: Sample) -> Sample:
    if not isinstance(estimator, Pipeline):
        return reserved
    if len(estimator) > 1:
        head = estimator[:-1]
        reserved = Sample(head.fit_transform(reserved.X, reserved.y), reserved.y)
        # A pipeline with a cache fits clones of its steps.
        estimator.steps = [*head.steps, estimator.steps[-1]]
    return _fit_preprocessing(estimator[-1], reserved)
