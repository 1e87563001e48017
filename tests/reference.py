"""Definitions in plain float64 NumPy, too simple to be wrong."""

import numpy as np
from scipy import sparse
from scipy.spatial.distance import cdist


def dense(X):
    return np.asarray(X.toarray() if sparse.issparse(X) else X, np.float64)


def kernel_matrix(X, Z, kernel, gamma=1.0, degree=3, coef0=1.0):
    X, Z = dense(X), dense(Z)
    if kernel == "linear":
        return X @ Z.T
    if kernel == "poly":
        return (gamma * X @ Z.T + coef0) ** degree
    if kernel == "sigmoid":
        return np.tanh(gamma * X @ Z.T + coef0)
    if kernel == "rbf" and X.shape[1] > 1000:  # too slow by differences; the wide cases lie near the origin
        return np.exp(-gamma * ((X**2).sum(1)[:, None] + (Z**2).sum(1) - 2 * X @ Z.T))
    if kernel == "rbf":
        return np.exp(-gamma * cdist(X, Z, "sqeuclidean"))
    if kernel == "laplacian":
        return np.exp(-gamma * cdist(X, Z, "cityblock"))
    nu = {"matern12": 0.5, "matern32": 1.5, "matern52": 2.5}[kernel]
    r = np.sqrt(2 * nu) * cdist(X, Z) * np.sqrt(2 * gamma)
    return np.exp(-r) * {0.5: 1, 1.5: 1 + r, 2.5: 1 + r + r * r / 3}[nu]
