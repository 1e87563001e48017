"""Sample compression: a model that few of the rows determine cannot have overfitted the others."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import is_classifier

from fastlt import bounds
from fastlt.certificates.certificate import Certificate, apply
from fastlt.certificates.features import FixedFeatures, fix_features
from fastlt.certificates.method import Method, predictor_kind
from fastlt.certificates.optimum import fit_near_optimum, svm_objection
from fastlt.certificates.pick_to_learn import Learner, RefittingLearner, pick_to_learn
from fastlt.certificates.warm_svc import WarmSVCLearner
from fastlt.estimators.sample import (
    Sample,
    check_option,
    is_frozen,
    last_step,
    mistakes,
    nested_estimators,
    predicts_at_random,
    takes_gram_matrix,
)

_RULES = ("pick-to-learn", "support-vectors")
_FARTHEST = 0.9  # the theorem allows any distance below 1, and the rest covers the rounding of `predict`


@dataclass(frozen=True)
class Compression(Method):
    """Certify a classifier by the number of rows that determine it, with no row held out.

    Parameters
    ----------
    rule : {"pick-to-learn", "support-vectors"}, optional
        Pick-to-Learn trains any classifier on its own worst mistakes until none is left; the model is the one fitted on
        those picks. The support-vector rule counts the rows on or inside the margin of an
        `SVC(intercept="penalised")`, fitted as usual. By default, the second where it is valid.
    growth : float
        Each round of Pick-to-Learn adds this share of the picks so far, and at least one row. Less is slower.
    radius : float, optional
        For the support-vector rule with a linear or polynomial kernel: a limit on sqrt(K(x, x)) for every possible x.
    reserve : float
        The share of rows that the support-vector rule sets aside to fit any preprocessing or gamma="scale".
    """

    rule: str | None = None
    growth: float = 0.02
    radius: float | None = None
    reserve: float = 0.1
    name = "compression"

    def __post_init__(self) -> None:
        if self.rule not in (None, *_RULES):
            raise ValueError(f"rule must be None or one of {_RULES}; got {self.rule!r}")
        check_option("growth", self.growth)
        check_option("reserve", self.reserve, below=1)
        if self.radius is not None:
            check_option("radius", self.radius)
            if self.rule == "pick-to-learn":
                raise ValueError("radius is for the support-vector rule")

    def objection(self, estimator: Any) -> str | None:
        if not is_classifier(estimator):
            return "it is for classifiers"
        if is_frozen(last_step(estimator)):
            return "it has to train the model itself"
        if self._counts_support_vectors(estimator):
            return svm_objection(last_step(estimator), self.radius)
        if takes_gram_matrix(estimator):
            return "it needs rows of features, not a precomputed matrix"
        if any(predicts_at_random(part) for part in nested_estimators(estimator)):
            return "it needs predictions that are not random"
        return None

    def certify(self, estimator: Any, sample: Sample, delta: float, rng: np.random.Generator) -> Certificate:
        if self._counts_support_vectors(estimator):
            return self._support_vectors(fix_features(estimator, sample, self.reserve, rng), delta)
        return self._pick_to_learn(estimator, sample, delta, rng)

    def _counts_support_vectors(self, estimator: Any) -> bool:
        if self.rule is not None:
            return self.rule == "support-vectors"
        return self.radius is not None or svm_objection(last_step(estimator), None) is None

    def _pick_to_learn(self, estimator: Any, sample: Sample, delta: float, rng: np.random.Generator) -> Certificate:
        n = len(sample)
        result = pick_to_learn(learner_for(estimator, sample), rng.permutation(n), self.growth, delta)
        # Counting the shipped model's own mistakes makes the bound hold for it, however the picks were scored.
        wrong = mistakes(result.model, sample)
        left = int(wrong.sum() - wrong[result.picks].sum())
        return Certificate(
            model=result.model,
            predictor=predictor_kind(result.model),
            method=self.name,
            theorem="the preferent compression bound for Pick-to-Learn",
            delta=delta,
            delta_parts={"running to the end": delta / 2, "all earlier stopping points together": delta / 2},
            n=n,
            empirical_risk=float(wrong.mean()),
            steps=(apply(bounds.compression_bound, k=len(result.picks) + left, n=n, delta=result.delta),),
            evidence=f"It is determined by {len(result.picks):,} picks among {n:,} rows, and misclassifies {left:,} of "
            "the others.",
            training_rows=result.training_rows,
            sample_rows=np.arange(n),
        )

    def _support_vectors(self, fixed: FixedFeatures, delta: float) -> Certificate:
        fit, n = fit_near_optimum(fixed.final, fixed.sample, self.radius), len(fixed.sample)
        distance = fit.distances.max()
        if distance < _FARTHEST:
            kept = (fit.margins <= 1 + fit.distances).any(axis=1)
            # The list of classes comes from the sample too, so a class with no row on the margin keeps one.
            k = int(np.maximum(np.bincount(fit.labels, kept), 1).sum())
            evidence = (
                f"It is within {distance:.2g} of the exact minimiser, which at most {k:,} of {n:,} rows determine."
            )
        else:
            k, evidence = n, "The solver did not come provably close to the exact minimiser, so every row counts."
        return fixed.certificate(
            evidence,
            method=self.name,
            theorem="the preferent compression bound for support vectors",
            delta=delta,
            delta_parts={"the sample": delta},
            empirical_risk=fit.error_rate,
            steps=(apply(bounds.compression_bound, k=k, n=n, delta=delta),),
            assumptions=fit.assumptions,
        )


def learner_for(estimator: Any, sample: Sample) -> Learner:
    """Choose the fastest way to run Pick-to-Learn around this estimator, from its settings."""
    return (WarmSVCLearner if WarmSVCLearner.suits(estimator) else RefittingLearner)(estimator, sample)
