"""Fast kernel machines and small neural networks, with certificates of their risk on new data."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Each public name and the module that defines it, imported on first use so that a program pays only for what it calls.
_HOMES = {
    "Certificate": "fastlt.certificates.certificate",
    "Compression": "fastlt.certificates.compression",
    "GaussianPosterior": "fastlt.estimators.gaussian_posterior",
    "GibbsRisk": "fastlt.certificates.gibbs",
    "Holdout": "fastlt.certificates.holdout",
    "KernelOperator": "fastlt.kernels",
    "KernelRidge": "fastlt.estimators.kernel_ridge",
    "KernelRidgeCV": "fastlt.estimators.kernel_ridge_cv",
    "LinearSVC": "fastlt.estimators.linear_svm",
    "LinearSVR": "fastlt.estimators.linear_svm",
    "MLPClassifier": "fastlt.estimators.mlp",
    "MLPRegressor": "fastlt.estimators.mlp",
    "MajorityVote": "fastlt.estimators.vote",
    "Margin": "fastlt.certificates.margin",
    "PacBayes": "fastlt.certificates.pac_bayes",
    "NuSVC": "fastlt.estimators.svc",
    "NuSVR": "fastlt.estimators.svr",
    "OneClassSVM": "fastlt.estimators.one_class",
    "SVR": "fastlt.estimators.svr",
    "SVC": "fastlt.estimators.svc",
    "SVCCV": "fastlt.estimators.svc_cv",
    "Stability": "fastlt.certificates.stability",
    "bounds": "fastlt.bounds",
    "certify": "fastlt.certificates.certify",
    "gibbs_risk": "fastlt.certificates.gibbs",
    "StochasticMLPClassifier": "fastlt.estimators.stochastic_mlp",
    "gram": "fastlt.kernels",
    "kernel_matmul": "fastlt.kernels",
    "load": "fastlt.io",
    "nn": "fastlt.nn",
    "plot": "fastlt.plot",
    "save": "fastlt.io",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fastlt' has no attribute {name!r}")
    module = import_module(_HOMES[name])
    globals()[name] = module if module.__name__ == f"fastlt.{name}" else getattr(module, name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
