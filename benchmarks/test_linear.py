"""LinearSVC and LinearSVR against scikit-learn's LIBLINEAR, at an objective no worse than its own."""

from functools import partial

import numpy as np
import pytest
import sklearn.svm
from scipy import sparse
from sklearn.feature_extraction.text import TfidfTransformer

import fastlt
from benchmarks import workloads
from tests.linear.objectives import objective

pytestmark = pytest.mark.filterwarnings("ignore:Liblinear failed to converge")

SYNTHETIC = {
    "100x8": partial(workloads.synthetic_classification, 100),
    "1000x8": partial(workloads.synthetic_classification, 1000),
    "20000x8_five_classes": partial(workloads.synthetic_classification, 20_000, classes=5),
    "8000x200": partial(workloads.synthetic_classification, 8000, 200),
    "500x5000": partial(workloads.synthetic_classification, 500, 5000),
    "text_20000": partial(workloads.synthetic_text, 20_000),
    "one_hot_40000": partial(workloads.synthetic_categories, 40_000),
    "text_100000": partial(workloads.synthetic_text, 100_000),
}
REAL = ["newsgroups20", "a9a", "a9a_csr", "w8a_csr", "ijcnn1", "letter26", "covtype7"]
SYNTHETIC_REGRESSION = {"200x8": (200, 8), "20000x8": (20_000, 8), "5000x300": (5000, 300)}
REAL_REGRESSION = ["california_housing", "protein_casp", "kin40k"]
MACHINES = {
    "squared_hinge": {},
    "hinge": {"loss": "hinge"},
    "l1": {"penalty": "l1"},
    "crammer_singer": {"multi_class": "crammer_singer"},
}
TOO_SLOW_FOR_LIBLINEAR = {("covtype7", "l1"), ("covtype7", "crammer_singer"), ("8000x200", "crammer_singer")}


def classification(data_set, name):
    if name in SYNTHETIC:
        return SYNTHETIC[name](dtype=np.float64)[:2]
    if name == "newsgroups20":
        arrays = data_set(name)
        *parts, shape = (arrays[f"X_train_{part}"] for part in ("data", "indices", "indptr", "shape"))
        return TfidfTransformer().fit_transform(sparse.csr_matrix(tuple(parts), tuple(shape))), arrays["y_train"]
    if name == "covtype7":
        X = workloads.real_classification(data_set, "covtype_part", np.float64).X
        return X, data_set("covtype_part")["y_train"]
    X, y = workloads.real_classification(data_set, name.removesuffix("_csr"), np.float64)[:2]
    return sparse.csr_matrix(X) if name.endswith("_csr") else X, y


def regression(data_set, name):
    if name in SYNTHETIC_REGRESSION:
        return workloads.synthetic_regression(*SYNTHETIC_REGRESSION[name], np.float64)[:2]
    return workloads.real_regression(data_set, name, np.float64)[:2]


def race_fits(race, estimator, X, y, **parameters):
    ours, theirs = (getattr(module, estimator)(random_state=0, **parameters) for module in (fastlt, sklearn.svm))
    quality = partial(objective, X=X, y=y)
    race(partial(ours.fit, X, y), {"liblinear": partial(theirs.fit, X, y)}, work=len(y), unit="rows", quality=quality)
    assert quality(ours) <= quality(theirs) * (1 + 1e-6)


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("name", [*REAL, *SYNTHETIC])
def test_linear_svc_fit(race, data_set, name, machine):
    if (name, machine) in TOO_SLOW_FOR_LIBLINEAR:
        pytest.skip("LIBLINEAR takes many minutes")
    race_fits(race, "LinearSVC", *classification(data_set, name), **MACHINES[machine])


@pytest.mark.parametrize("loss", ["epsilon_insensitive", "squared_epsilon_insensitive"])
@pytest.mark.parametrize("name", [*REAL_REGRESSION, *SYNTHETIC_REGRESSION])
def test_linear_svr_fit(race, data_set, name, loss):
    race_fits(race, "LinearSVR", *regression(data_set, name), loss=loss, epsilon=0.1)
