"""One small, quick instance of every public estimator, for tests that must cover them all."""

import numpy as np
from sklearn.base import clone, is_regressor

import fastlt

NETWORK = {"hidden_layer_sizes": (6,), "max_iter": 4, "random_state": 0}
ESTIMATORS = {
    "SVC": fastlt.SVC(probability=True, random_state=0),
    "NuSVC": fastlt.NuSVC(nu=0.3),
    "SVR": fastlt.SVR(),
    "NuSVR": fastlt.NuSVR(),
    "OneClassSVM": fastlt.OneClassSVM(),
    "SVCCV": fastlt.SVCCV(Cs=range(1, 3), gammas=["scale", 0.1], cv=2),
    "LinearSVC": fastlt.LinearSVC(tol=1e-7, random_state=0),
    "LinearSVR": fastlt.LinearSVR(loss="squared_epsilon_insensitive", tol=1e-7, random_state=0),
    "KernelRidge": fastlt.KernelRidge(kernel="rbf"),
    "KernelRidgeCV": fastlt.KernelRidgeCV(alphas=[0.1, 1], gammas=[None, 0.1], cv=2),
    "MLPClassifier": fastlt.MLPClassifier(early_stopping=True, **NETWORK),
    "MLPRegressor": fastlt.MLPRegressor(**NETWORK),
    "StochasticMLPClassifier": fastlt.StochasticMLPClassifier(prior="random", **NETWORK),
    "GaussianPosterior": fastlt.GaussianPosterior(fastlt.SVC(), 0.5, random_state=0),
    "MajorityVote": fastlt.MajorityVote([fastlt.SVC(C=C) for C in (0.1, 1, 10)], "tandem", random_state=0),
}
METHODS = ("predict", "decision_function", "predict_proba", "predict_log_proba", "score_samples")


def sample_for(model, n=48, d=4):
    """Rows of whole numbers from 0 to 5, which every dtype holds exactly, and targets that suit the model."""
    X = np.random.RandomState(0).randint(6, size=(n, d)).astype(np.float64)
    quantity = X[:, 0] + X[:, 1] - X[:, 2]
    if is_regressor(model):
        return X, quantity
    return X, np.digitize(quantity, [2.5] if isinstance(model, fastlt.GaussianPosterior) else [1.5, 3.5])


def fitted(model):
    return clone(model).fit(*sample_for(model))


def answers(model, X):
    """The result of every method of prediction that the model has."""
    final = model[-1] if hasattr(model, "steps") else model
    seeded = {fastlt.StochasticMLPClassifier: METHODS, fastlt.GaussianPosterior: ["predict"]}.get(type(final), ())
    return {
        method: getattr(model, method)(X, **({"random_state": 0} if method in seeded else {}))
        for method in METHODS
        if hasattr(model, method)
    }
