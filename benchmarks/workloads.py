"""Data for the SVM benchmarks: seeded synthetic sets, and the preparation of the real ones."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse


class Workload(NamedTuple):
    X: Any
    y: np.ndarray
    X_test: Any
    y_test: np.ndarray
    parameters: dict


def _largest_class(y, training_labels):
    return y == np.bincount(training_labels).argmax()


# name: file, scaling, target, C, gamma
BINARY = {
    "a9a": ("a9a", None, None, 1, 0.05),
    "ijcnn1": ("ijcnn1", None, None, 32, 2),
    "cod_rna": ("cod_rna", "standard", None, 10, 0.5),
    "w8a": ("w8a", None, None, 10, 0.05),
    "letter": ("letter", "standard", lambda y, _: y < 13, 10, 0.2),
    "skin": ("skin", "standard", None, 10, 1),
    "covtype_part": ("covtype_part", "standard", _largest_class, 10, 0.2),
    "mnist": ("mnist", "pixels", lambda y, _: y % 2, 10, 0.02),
}
MULTICLASS = {
    "letter26": ("letter", "standard", None, 10, 0.2),
    "mnist10": ("mnist", "pixels", None, 10, 0.02),
}


def standardised(training, test):
    mean, spread = training.mean(axis=0), training.std(axis=0)
    return ((values - mean) / np.where(spread > 0, spread, 1) for values in (training, test))


def _features(arrays, scaling, dtype):
    X, X_test = (arrays[name].astype(np.float64) for name in ("X_train", "X_test"))
    if scaling == "standard":
        X, X_test = standardised(X, X_test)
    elif scaling == "pixels":
        X, X_test = X / 255, X_test / 255
    return np.ascontiguousarray(X, dtype), np.ascontiguousarray(X_test, dtype)


def real_classification(data_set, name, dtype=np.float32):
    file, scaling, target, C, gamma = (BINARY | MULTICLASS)[name]
    arrays = data_set(file)
    X, X_test = _features(arrays, scaling, dtype)
    y, y_test = (
        arrays[key] if target is None else target(arrays[key], arrays["y_train"]) for key in ("y_train", "y_test")
    )
    return Workload(X, y.astype(int), X_test, y_test.astype(int), {"C": C, "gamma": gamma})


def real_regression(data_set, name, dtype=np.float32):
    arrays = data_set(name)
    X, X_test = _features(arrays, "standard", dtype)
    y, y_test = standardised(arrays["y_train"].astype(np.float64), arrays["y_test"].astype(np.float64))
    return Workload(X, y, X_test, y_test, {"gamma": 0.2})


def synthetic_regression(n, d=8, dtype=np.float32, n_test=5000):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n + n_test, d), np.float32).astype(dtype, copy=False)
    y = np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2] - X[:, 3] / 2 + 0.3 * rng.standard_normal(len(X))
    return Workload(X[:n], y[:n], X[n:], y[n:], {"gamma": 1 / d})


def synthetic_classification(n, d=8, dtype=np.float32, classes=2):
    X, y, X_test, y_test, parameters = synthetic_regression(n, d, dtype)
    cuts = [0] if classes == 2 else np.quantile(y, np.arange(1, classes) / classes)
    return Workload(X, np.digitize(y, cuts), X_test, np.digitize(y_test, cuts), parameters)


def synthetic_categories(n, columns=15, levels=400, dtype=np.float32):
    """One-hot rows, whose features are exactly collinear, and their noisy labels."""
    rng = np.random.default_rng(0)
    features = (levels ** rng.random((n, columns))).astype(int) + levels * np.arange(columns)
    X = sparse.csr_matrix((np.ones(n * columns, dtype), features.ravel(), np.arange(n + 1) * columns))
    return X, (X @ rng.normal(size=X.shape[1]) + 3 * rng.normal(size=n) > 0).astype(int)


def synthetic_text(n, d=50_000, words=80, dtype=np.float32, n_test=2000):
    """Rows of Zipf-distributed words, of about unit length, labelled by a random linear rule."""
    rng, count = np.random.default_rng(0), n + n_test
    features = (d ** rng.random(count * words)).astype(np.int32) - 1
    X = sparse.csr_matrix((np.ones(count * words), features, np.arange(count + 1) * words), (count, d))
    X.sum_duplicates()
    X.data = np.sqrt(X.data / words)
    scores = X @ rng.standard_normal(d)
    X, y = X.astype(dtype), (scores > np.median(scores)).astype(int)
    return Workload(X[:n], y[:n], X[n:], y[n:], {"gamma": 1.0})
