"""What a certification method is."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Literal

import numpy as np

from fastlt.certificates.certificate import Certificate
from fastlt.estimators.sample import Sample, last_step, thawed


class Method(ABC):
    """One way to prove a bound, with its options."""

    name: ClassVar[str]

    @abstractmethod
    def objection(self, estimator: Any) -> str | None:
        """Say why the method is not valid for this estimator, from its settings alone, or return None."""

    @abstractmethod
    def certify(self, estimator: Any, sample: Sample, delta: float, rng: np.random.Generator) -> Certificate:
        """Fit `estimator`, a seeded clone to which there is no objection, and bound its risk."""


def predictor_kind(estimator: Any) -> Literal["model", "vote", "gibbs"]:
    """Say what `predict` does. An estimator that votes or draws at random declares it in `predictor_kind`."""
    return getattr(predicting_step(estimator), "predictor_kind", "model")


def predicting_step(estimator: Any) -> Any:
    """Return the last step, inside any pipelines and frozen wrappers."""
    final = last_step(thawed(estimator))
    return final if final is estimator else predicting_step(final)
