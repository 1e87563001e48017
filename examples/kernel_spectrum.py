"""The top eigenvalues of a Gram matrix, and a ridge regression with it, though the matrix is never stored."""

import numpy as np
from scipy.sparse.linalg import eigsh

import fastlt

rng = np.random.default_rng(0)
X = rng.standard_normal((11_000, 4), dtype=np.float32)
y = np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2] + 0.1 * rng.standard_normal(len(X))
X, X_test, y, y_test = X[:10_000], X[10_000:], y[:10_000], y[10_000:]

operator = fastlt.KernelOperator(X, kernel="rbf", gamma=0.25)
print("Largest eigenvalues:", eigsh(operator, k=5, tol=1e-4, return_eigenvectors=False)[::-1].round())

model = fastlt.KernelRidge(alpha=0.1, kernel="rbf", gamma=0.25, n_centers=500, random_state=0).fit(X, y)
print(f"R squared on new rows: {model.score(X_test, y_test):.3f}")
