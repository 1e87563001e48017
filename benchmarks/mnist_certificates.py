"""Certify classifiers on MNIST, and print each bound beside the test error and the time.

    python benchmarks/mnist_certificates.py FOLDER [CASE ...]

FOLDER holds mnist.npz, with X_train, y_train, X_test and y_test, and pixels from 0 to 255.
"""

import argparse
import time
from pathlib import Path

import numpy as np

import fastlt

DELTA = 0.035
CASES = {  # estimator, method, seeds
    "compression": (fastlt.SVC(C=100, gamma=0.03), "compression", [0]),
    "auto": (fastlt.SVC(C=10, gamma=0.02), "auto", range(5)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; all by default")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")
    with np.load(arguments.folder / "mnist.npz") as data:
        X, X_test = (data[name].astype(np.float32) / 255 for name in ("X_train", "X_test"))
        y, y_test = data["y_train"], data["y_test"]

    print(f"{'case':<24}{'seed':>5}{'bound':>9}{'test error':>12}{'seconds':>9}")
    for name in arguments.cases or CASES:
        estimator, method, seeds = CASES[name]
        fastlt.certify(estimator, X[:1000], y[:1000], method, DELTA, random_state=0)  # compiles
        found = []
        for seed in seeds:
            start = time.perf_counter()
            certificate = fastlt.certify(estimator, X, y, method, DELTA, random_state=seed)
            seconds = time.perf_counter() - start
            found.append(np.ceil(certificate.risk_bound * 1e4) / 1e4)
            error = 1 - certificate.model.score(X_test, y_test)
            print(f"{name:<24}{seed:>5}{found[-1]:>9.4f}{error:>12.4f}{seconds:>9.1f}")
        print(f"  median bound {np.median(found):.4f}. Last run: {certificate.evidence}")


if __name__ == "__main__":
    main()
