"""The test-set bound: fit on some rows, and measure on the others."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import is_classifier, is_regressor
from sklearn.utils import check_array

from fastlt import bounds
from fastlt.certificates.certificate import Certificate, Step, apply
from fastlt.certificates.method import Method, predicting_step, predictor_kind
from fastlt.estimators.sample import (
    Sample,
    check_option,
    final_stage,
    is_frozen,
    learns_from_rows,
    mistakes,
    predictions,
    predicts_at_random,
    takes_gram_matrix,
)


@dataclass(frozen=True)
class Holdout(Method):
    """Certify any estimator on rows that it was not fitted on.

    Parameters
    ----------
    fraction : float, optional
        The share of rows held out, 0.2 by default. A frozen model is measured on every row, and takes no fraction.
    loss_max : float, optional
        For regressors, which need it: a squared error above this counts as this.
    """

    fraction: float | None = None
    loss_max: float | None = None
    name = "holdout"

    def __post_init__(self) -> None:
        if self.fraction is not None:
            check_option("fraction", self.fraction, below=1)
        if self.loss_max is not None:
            check_option("loss_max", self.loss_max)

    def objection(self, estimator: Any) -> str | None:
        if is_regressor(estimator) and self.loss_max is None:
            return "a squared error needs a stated range, as in Holdout(loss_max=...)"
        if is_classifier(estimator) and self.loss_max is not None:
            return "loss_max is for regressors"
        if not learns_from_rows(estimator) and self.fraction is not None:
            return "a frozen model is measured on every row, so it takes no fraction"
        return None

    def certify(self, estimator: Any, sample: Sample, delta: float, rng: np.random.Generator) -> Certificate:
        assumptions: tuple[str, ...] = ()
        if not learns_from_rows(estimator):
            training_rows, held_out_rows, held_out = np.arange(0), np.arange(len(sample)), sample
            if not is_frozen(estimator):
                estimator.fit(sample.X, sample.y)
        else:
            training_rows, held_out_rows = sample.split(self.fraction or 0.2, rng)
            training, held_out = sample[training_rows], sample[held_out_rows]
            if takes_gram_matrix(estimator):
                training, held_out = (_keep_columns(part, training_rows, len(sample)) for part in (training, held_out))
                assumptions = ("each entry of the precomputed matrix depends on its own two rows alone",)
            estimator.fit(training.X, training.y)

        n = len(held_out)
        step: Step
        if self.loss_max is None:
            errors = int(_seeded_mistakes(estimator, held_out, rng).sum())
            risk, step = errors / n, apply(bounds.clopper_pearson_upper, errors=errors, n=n, delta=delta)
            theorem = "the Clopper-Pearson bound"
            evidence = f"It misclassified {errors:,} of {n:,} rows that it was not fitted on ({risk:.4g})."
        else:
            # fmin counts a prediction of NaN as the largest loss.
            losses = np.fmin((predictions(estimator, held_out) - held_out.y.astype(float)) ** 2, self.loss_max)
            risk = min(float(losses.mean()), self.loss_max)
            step = apply(bounds.chernoff_upper, risk=risk, loss_max=self.loss_max, n=n, delta=delta)
            theorem = "the Chernoff-Hoeffding bound"
            evidence = f"The mean on {n:,} rows that it was not fitted on is {risk:.4g}."
        return Certificate(
            model=estimator,
            predictor=predictor_kind(estimator),
            loss="0-1" if self.loss_max is None else "squared",
            method=self.name,
            theorem=theorem,
            delta=delta,
            delta_parts={"the sample": delta},
            n=n,
            empirical_risk=risk,
            steps=(step,),
            evidence=evidence,
            assumptions=assumptions,
            training_rows=training_rows,
            sample_rows=held_out_rows,
        )


def balanced_fraction(n: int) -> float:
    """Return the share to hold out at which the rows lost to training cost about what they save in the bound.

    It balances a risk near 0.03 that falls as (training rows)^-0.4 against a deviation of sqrt(risk / held-out rows).
    """
    return min(0.5, 6.5 / (6.5 + n ** (1 / 3)))


def _seeded_mistakes(model: Any, sample: Sample, rng: np.random.Generator) -> np.ndarray:
    """So that one `random_state` gives one certificate, even for a predictor that draws at random."""
    if not predicts_at_random(predicting_step(model)):
        return mistakes(model, sample)
    final, sample = final_stage(model, sample)
    return np.asarray(final.predict(sample.X, rng) != sample.y)


def _keep_columns(part: Sample, training_rows: np.ndarray, n: int) -> Sample:
    matrix = check_array(part.X, accept_sparse="csr")
    if matrix.shape[1] != n:
        raise ValueError(f"a precomputed matrix must be square; got shape ({n}, {matrix.shape[1]})")
    return Sample(matrix[:, training_rows], part.y)
