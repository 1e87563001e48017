"""Stability certificates, for the SVM and for kernel ridge regression."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from sklearn.base import is_regressor

from fastlt import bounds
from fastlt.certificates.certificate import Certificate, apply
from fastlt.certificates.features import (
    ROUNDING_ALLOWANCE,
    TWO_LABELS,
    FixedFeatures,
    checked_radius,
    fix_features,
    radius_objection,
)
from fastlt.certificates.method import Method
from fastlt.certificates.optimum import fit_near_optimum, svm_objection
from fastlt.estimators.feature_space import (
    ROUNDING,
    WeightVector,
    is_a,
    kernel_objection,
    kernel_of,
    require_two_classes,
)
from fastlt.estimators.sample import Sample, check_option, last_step, predictions
from fastlt.inputs import as_matrix


@dataclass(frozen=True)
class Stability(Method):
    """Certify a binary `SVC(intercept="penalised")` or a `KernelRidge`. Only heavy regularisation makes this useful.

    Parameters
    ----------
    radius : float, optional
        A limit on sqrt(K(x, x)), after preprocessing, for every x that can occur. Linear and polynomial kernels
        need it.
    y_max : float, optional
        A limit on |y| for every y that can occur. Ridge regression needs it.
    reserve : float
        The share of rows set aside to fit preprocessing or gamma="scale", if there is any.
    """

    radius: float | None = None
    y_max: float | None = None
    reserve: float = 0.1
    name = "stability"

    def __post_init__(self) -> None:
        check_option("reserve", self.reserve, below=1)
        for name in ("radius", "y_max"):
            if getattr(self, name) is not None:
                check_option(name, getattr(self, name))

    def objection(self, estimator: Any) -> str | None:
        final = last_step(estimator)
        if is_regressor(final):
            if not is_a(final, "KernelRidge") or not (isinstance(final.alpha, Real) and float(final.alpha) > 0):
                return "among regressors it needs a KernelRidge with one positive alpha that is not frozen"
            if getattr(final, "n_centers", None) is not None:
                return "it is about exact kernel ridge regression, which n_centers only approximates"
            if self.y_max is None:
                return "ridge regression needs Stability(y_max=...), a limit on |y| for every y that can occur"
            return kernel_objection(final) or radius_objection(final, self.radius)
        if objection := svm_objection(final, self.radius):
            return objection
        if np.inf == final.C or final.class_weight is not None:
            return "it needs a finite C and no class weights"
        return None if self.y_max is None else "y_max is for ridge regression"

    def certify(self, estimator: Any, sample: Sample, delta: float, rng: np.random.Generator) -> Certificate:
        fixed = fix_features(estimator, sample, self.reserve, rng)
        fields = self._svm(fixed, delta) if self.y_max is None else self._ridge(fixed, self.y_max, delta)
        return fixed.certificate(
            method=self.name, theorem="uniform stability", delta=delta, delta_parts={"the sample": delta}, **fields
        )

    # The theorem is about the exact minimiser. A model whose loss is everywhere within s of that one's pays 2 s: once
    # on the sample, and once on new data.

    def _svm(self, fixed: FixedFeatures, delta: float) -> dict[str, Any]:
        require_two_classes(np.unique(fixed.sample.y))
        fit, n = fit_near_optimum(fixed.final, fixed.sample, self.radius), len(fixed.sample)
        ramp, slack = bounds.ramp_loss(fit.margins - ROUNDING_ALLOWANCE).mean(), 2 * fit.distances.max()
        beta = apply(bounds.stability_svm, lam=1 / (2 * fixed.final.C * n), radius=fit.radius, n=n)
        risk = min(ramp + slack, 1.0)
        return {
            "evidence": f"Its mean ramp loss on {n:,} rows is {ramp:.4g}, inexact solving adds {slack:.2g}, and "
            f"replacing a row moves the loss by at most {beta['value']:.4g}.",
            "empirical_risk": fit.error_rate,
            "steps": (
                beta,
                apply(bounds.stability_bound, risk=risk, beta=beta["value"], loss_max=1.0, n=n, delta=delta),
            ),
            "assumptions": (TWO_LABELS, *fit.assumptions),
        }

    def _ridge(self, fixed: FixedFeatures, y_max: float, delta: float) -> dict[str, Any]:
        model, sample, n = fixed.final, fixed.sample, len(fixed.sample)
        X, y = as_matrix(sample.X), sample.y.astype(np.float64)
        if abs(y).max() > y_max:
            raise ValueError(f"y_max is {y_max}, but a row has |y| = {abs(y).max():.6g}")
        kernel, alpha = kernel_of(model, X.shape[1]), float(model.alpha)
        radius, assumptions = checked_radius(kernel, X, self.radius)
        coef = np.asarray(model.fit(sample.X, y).dual_coef_, dtype=np.float64)
        if coef.shape != (n,):
            raise ValueError("stability needs exact kernel ridge regression, with one coefficient for each row")

        # The objective's gradient is twice the machine whose coefficients are the linear system's residuals.
        fitted = WeightVector(kernel, X, coef)(X)
        gradient_norm = np.sqrt(WeightVector(kernel, X, fitted + alpha * coef - y).squared_norm())
        distance = radius * (gradient_norm + n * radius**3 * ROUNDING * abs(coef).sum()) / alpha
        predicted = predictions(model, sample).astype(np.float64)
        distance += abs(predicted - fitted).max()

        lam = alpha / n
        loss_max = (y_max * (1 + radius / np.sqrt(lam))) ** 2
        mean_loss, slack = np.fmin((predicted - y) ** 2, loss_max).mean(), 4 * np.sqrt(loss_max) * distance
        beta = apply(bounds.stability_ridge, lam=lam, radius=radius, y_max=y_max, n=n)
        risk = min(mean_loss + slack, loss_max)
        bound = apply(bounds.stability_bound, risk=risk, beta=beta["value"], loss_max=loss_max, n=n, delta=delta)
        return {
            "evidence": f"The exact solution cannot reach that cap. The mean on {n:,} rows is {mean_loss:.4g}, inexact "
            f"solving adds {slack:.2g}, and replacing a row moves the loss by at most {beta['value']:.4g}.",
            "loss": "squared",
            "empirical_risk": float(mean_loss),
            "steps": (beta, bound),
            "assumptions": (
                f"|y| is at most {y_max:g} for every row that can occur",
                "predict rounds no worse on new rows than on these",
                *assumptions,
            ),
        }
