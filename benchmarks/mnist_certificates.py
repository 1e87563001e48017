"""Certify classifiers on MNIST, and print each bound beside the test error and the time.

    python benchmarks/mnist_certificates.py FOLDER [CASE ...]

FOLDER holds mnist.npz, with X_train, y_train, X_test and y_test, and pixels from 0 to 255.
"""

import argparse
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sklearn.exceptions import ConvergenceWarning

import fastlt

DELTA = 0.035


class Case(NamedTuple):
    estimator: Any
    method: Any
    seeds: Sequence[int] = (0,)
    digits: Sequence[int] = range(10)
    settings_tried: int = 1  # at most, on these rows, during development; they share DELTA
    published: float | None = None  # Pérez-Ortiz, Rivasplata, Shawe-Taylor and Szepesvári 2021, as others quote it


def four_against_nine(method: Any, intercept: str = "free") -> Case:
    return Case(fastlt.SVC(C=10, gamma=0.02, intercept=intercept), method, digits=(4, 9))


DATA_FREE = fastlt.StochasticMLPClassifier(
    100, prior="random", prior_std=0.05, kl_weight=0.2, learning_rate_init=0.003, batch_size=250, max_iter=20
)
PLAIN = fastlt.MLPClassifier(600, dropout=0.3, batch_size=128, max_iter=24, learning_rate="step", step_epochs=18)
LEARNT_PRIOR = fastlt.StochasticMLPClassifier(
    600,
    prior=PLAIN,
    prior_fraction=0.7,
    prior_std=0.005,
    learning_rate_init=1e-4,
    batch_size=250,
    max_iter=2,
)
CASES = {
    "compression": Case(fastlt.SVC(C=100, gamma=0.03), "compression", settings_tried=2),
    "auto": Case(fastlt.SVC(C=10, gamma=0.02), "auto", seeds=range(5)),
    "network-data-free": Case(DATA_FREE, "pac-bayes", settings_tried=100, published=0.3155),
    "network-learnt-prior": Case(LEARNT_PRIOR, "pac-bayes", settings_tried=100, published=0.0279),
    "network-holdout": Case(PLAIN, fastlt.Holdout(0.3), settings_tried=100),  # the learnt prior's recipe alone
    "4v9-auto": four_against_nine("auto"),
    "4v9-pick-to-learn": four_against_nine("compression"),
    "4v9-support-vectors": four_against_nine("compression", "penalised"),
    "4v9-pac-bayes": four_against_nine("pac-bayes"),
    "4v9-margin": four_against_nine("margin"),
    "4v9-stability": four_against_nine("stability", "penalised"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; all by default")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")
    warnings.simplefilter("ignore", ConvergenceWarning)  # the networks train for a set number of epochs
    with np.load(arguments.folder / "mnist.npz") as data:
        parts = [(data[f"X_{part}"].astype(np.float32) / 255, data[f"y_{part}"]) for part in ("train", "test")]

    print(f"{'case':<24}{'seed':>5}{'bound':>9}{'test error':>12}{'seconds':>9}")
    for name in arguments.cases or CASES:
        estimator, method, seeds, digits, settings_tried, published = CASES[name]
        (X, y), (X_test, y_test) = ((X[np.isin(y, digits)], y[np.isin(y, digits)]) for X, y in parts)
        fastlt.certify(estimator, X_test[:3000], y_test[:3000], method, random_state=0).model.predict(
            X_test
        )  # compiles
        found = []
        for seed in seeds:
            start = time.perf_counter()
            certificate = fastlt.certify(estimator, X, y, method, DELTA / settings_tried, random_state=seed)
            seconds = time.perf_counter() - start
            found.append(np.ceil(certificate.risk_bound * 1e4) / 1e4)
            error = 1 - certificate.model.score(X_test, y_test)
            print(f"{name:<24}{seed:>5}{found[-1]:>9.4f}{error:>12.4f}{seconds:>9.1f}")
        print(f"  Median bound {np.median(found):.4f}." if len(found) > 1 else f"  {certificate.evidence}")
        if settings_tried > 1:
            comparison = f" The published bound is {published}." if published else ""
            print(f"  Delta is split among {settings_tried} settings.{comparison}")


if __name__ == "__main__":
    main()
