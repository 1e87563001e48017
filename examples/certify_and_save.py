"""Choose C and gamma, prove a bound on the chosen model's error, and keep both in one file."""

from sklearn.datasets import load_breast_cancer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fastlt

X, y = load_breast_cancer(return_X_y=True)

# Scaling and tuning go inside the estimator, so that they never see the rows that the bound is measured on.
estimator = make_pipeline(StandardScaler(), fastlt.SVCCV(Cs=[0.3, 3, 30], gammas=[0.003, 0.01, 0.03]))
certificate = fastlt.certify(estimator, X, y, delta=0.05, random_state=0)
fastlt.save(certificate, "certified.npz")

loaded = fastlt.load("certified.npz")
print(loaded)
print("Chosen:", loaded.model[-1].best_params_)
print("Predictions:", loaded.model.predict(X[:10]))
