"""The Rademacher margin bound, for binary linear and kernel classifiers."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fastlt import bounds
from fastlt.certificates.certificate import Certificate, apply
from fastlt.certificates.features import (
    ROUNDING_ALLOWANCE,
    TWO_LABELS,
    checked_mistakes,
    checked_radius,
    fit_binary,
    fix_features,
    radius_objection,
    rounding_assumption,
)
from fastlt.certificates.method import Method
from fastlt.estimators.feature_space import classifier_objection
from fastlt.estimators.sample import Sample, check_option, last_step, thawed

_GRID_SIZE = 32


@dataclass(frozen=True)
class Margin(Method):
    """Certify a binary linear or kernel classifier, however it was trained, from its ramp loss and its norm.

    Parameters
    ----------
    radius : float, optional
        A limit on sqrt(K(x, x)), after preprocessing, for every x that can occur: ||x|| for a linear model. Linear and
        polynomial kernels need it. The largest value in the sample will not do.
    reserve : float
        The share of rows set aside to fit preprocessing or gamma="scale", if there is any.
    """

    radius: float | None = None
    reserve: float = 0.1
    name = "margin"

    def __post_init__(self) -> None:
        check_option("reserve", self.reserve, below=1)
        if self.radius is not None:
            check_option("radius", self.radius)

    def objection(self, estimator: Any) -> str | None:
        final = thawed(last_step(estimator))
        return classifier_objection(final) or radius_objection(final, self.radius)

    def certify(self, estimator: Any, sample: Sample, delta: float, rng: np.random.Generator) -> Certificate:
        fixed = fix_features(estimator, sample, self.reserve, rng)
        machine, X, margins = fit_binary(fixed.final, fixed.sample)
        radius, assumptions = checked_radius(machine.kernel, X, self.radius)
        radius, n = np.hypot(radius, machine.intercept_scale), len(margins)
        norm = np.sqrt(machine.squared_norm()) or 1.0

        # The grid depends on n and the radius alone. Below it the bound is vacuous, and above it no row can lie.
        grid = np.geomspace(2 * radius / np.sqrt(n), radius, _GRID_SIZE)
        ramps = np.array([bounds.ramp_loss(margins / (norm * margin) - ROUNDING_ALLOWANCE).mean() for margin in grid])
        common = {"norm": 1.0, "radius": radius, "n": n, "delta": delta / _GRID_SIZE}
        best = np.argmin(bounds.rademacher_margin_bound(risk=ramps, margin=grid, **common))
        rounding = ROUNDING_ALLOWANCE * norm * grid[best]
        return fixed.certificate(
            f"Scaled to norm 1, its mean ramp loss on {n:,} rows is {ramps[best]:.4g} at margin {grid[best]:.4g}.",
            method=self.name,
            theorem="the Rademacher margin bound",
            delta=delta,
            delta_parts={f"a fixed grid of {_GRID_SIZE} margins, in equal shares": delta},
            empirical_risk=float(checked_mistakes(fixed.final, fixed.sample, margins, rounding).mean()),
            steps=(apply(bounds.rademacher_margin_bound, risk=ramps[best], margin=grid[best], **common),),
            assumptions=(TWO_LABELS, rounding_assumption(rounding), *assumptions),
        )
