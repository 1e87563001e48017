"""Fast kernel machines and small neural networks, with certificates of their risk on new data."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # for editors, which cannot follow `__getattr__`
    from fastlt import bounds as bounds
    from fastlt import nn as nn
    from fastlt import plot as plot
    from fastlt.certificates.certificate import Certificate as Certificate
    from fastlt.certificates.certify import certify as certify
    from fastlt.certificates.compression import Compression as Compression
    from fastlt.certificates.gibbs import GibbsRisk as GibbsRisk
    from fastlt.certificates.gibbs import gibbs_risk as gibbs_risk
    from fastlt.certificates.holdout import Holdout as Holdout
    from fastlt.certificates.margin import Margin as Margin
    from fastlt.certificates.pac_bayes import PacBayes as PacBayes
    from fastlt.certificates.stability import Stability as Stability
    from fastlt.estimators.gaussian_posterior import GaussianPosterior as GaussianPosterior
    from fastlt.estimators.kernel_ridge import KernelRidge as KernelRidge
    from fastlt.estimators.kernel_ridge_cv import KernelRidgeCV as KernelRidgeCV
    from fastlt.estimators.linear_svm import LinearSVC as LinearSVC
    from fastlt.estimators.linear_svm import LinearSVR as LinearSVR
    from fastlt.estimators.mlp import MLPClassifier as MLPClassifier
    from fastlt.estimators.mlp import MLPRegressor as MLPRegressor
    from fastlt.estimators.one_class import OneClassSVM as OneClassSVM
    from fastlt.estimators.stochastic_mlp import StochasticMLPClassifier as StochasticMLPClassifier
    from fastlt.estimators.svc import SVC as SVC
    from fastlt.estimators.svc import NuSVC as NuSVC
    from fastlt.estimators.svc_cv import SVCCV as SVCCV
    from fastlt.estimators.svr import SVR as SVR
    from fastlt.estimators.svr import NuSVR as NuSVR
    from fastlt.estimators.vote import MajorityVote as MajorityVote
    from fastlt.io import load as load
    from fastlt.io import save as save
    from fastlt.kernels import KernelOperator as KernelOperator
    from fastlt.kernels import gram as gram
    from fastlt.kernels import kernel_matmul as kernel_matmul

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
