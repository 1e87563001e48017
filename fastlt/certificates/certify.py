"""The entry point: check the request, choose a method, and hand it a clone of the estimator."""

from dataclasses import replace
from typing import Any

from sklearn.base import is_classifier, is_regressor
from sklearn.frozen import FrozenEstimator

from fastlt.certificates.certificate import Certificate
from fastlt.certificates.compression import Compression
from fastlt.certificates.holdout import Holdout, balanced_fraction
from fastlt.certificates.margin import Margin
from fastlt.certificates.method import Method
from fastlt.certificates.pac_bayes import PacBayes
from fastlt.certificates.stability import Stability
from fastlt.estimators.sample import Sample, check_option, generator, learns_from_rows, nested_estimators, seeded_clone

_METHODS: dict[str, Method] = {
    method.name: method for method in (Holdout(), Compression(), PacBayes(), Margin(), Stability())
}


def certify(
    estimator: Any, X: Any, y: Any, method: str | Method = "auto", delta: float = 0.05, random_state: Any = None
) -> Certificate:
    """Fit a clone of `estimator`, and prove a bound on its risk on new data.

    Parameters
    ----------
    estimator : classifier, regressor or Pipeline
        Put all preprocessing that learns from data inside it. Wrap a model that is already fitted in
        `sklearn.frozen.FrozenEstimator`, and pass rows that it never saw.
    X, y
        Independent rows from the distribution that the model will meet, in any form that `estimator` accepts.
    method : str or method object
        "holdout", "compression", "pac-bayes", "margin" or "stability". Each is short for an object with default
        options: `Holdout`, `Compression`, `PacBayes`, `Margin`, `Stability`. "auto" is a hold-out, which is nearly
        always the tightest, with a fraction chosen from the number of rows alone.
    delta : float
        The probability with which the bound may be wrong.
    random_state : int, Generator, RandomState or None
        Seeds the split, and every `random_state` of the estimator that is None.

    Returns
    -------
    Certificate
        Its `model` is the fitted predictor that `risk_bound` is about.
    """
    check_option("delta", delta, below=1)
    if not hasattr(estimator, "__sklearn_tags__") or not (is_classifier(estimator) or is_regressor(estimator)):
        raise ValueError(f"estimator must be a scikit-learn classifier or regressor; got {estimator!r}")
    sample = Sample.checked(estimator, X, y)
    chosen = _choose(method, estimator, len(sample))
    rng = generator(random_state)
    certificate = chosen.certify(seeded_clone(estimator, rng), sample, float(delta), rng)
    if any(isinstance(part, FrozenEstimator) for part in nested_estimators(estimator)):
        assumption = "nothing frozen was trained or tuned on these rows"
        certificate = replace(certificate, assumptions=(*certificate.assumptions, assumption))
    return certificate


def _choose(method: str | Method, estimator: Any, n: int) -> Method:
    if not isinstance(method, Method):
        if not isinstance(method, str) or method not in ("auto", *_METHODS):
            raise ValueError(f"method must be one of {['auto', *_METHODS]} or a method object; got {method!r}")
        method = _METHODS.get(method) or Holdout(balanced_fraction(n) if learns_from_rows(estimator) else None)
    if objection := method.objection(estimator):
        valid = [name for name, other in _METHODS.items() if other.objection(estimator) is None]
        advice = (
            f" Valid with their default options: {', '.join(valid)}."
            if valid
            else " Holdout(loss_max=...) certifies any regressor."
        )
        raise ValueError(f"The {method.name} method cannot certify this estimator: {objection}.{advice}")
    return method
