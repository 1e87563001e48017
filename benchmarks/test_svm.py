"""The kernel SVMs against the faster of scikit-learn-intelex and scikit-learn, at equal test accuracy."""

import importlib.util
from functools import cache, partial

import numpy as np
import pytest
import sklearn.svm
from scipy import sparse
from sklearn.model_selection import GridSearchCV

import fastlt
from benchmarks import workloads

SYNTHETIC = {
    "20000x8": partial(workloads.synthetic_classification, 20_000),
    "8000x200": partial(workloads.synthetic_classification, 8000, 200),
    "10000x8_five_classes": partial(workloads.synthetic_classification, 10_000, classes=5),
    "text_4000": partial(workloads.synthetic_text, 4000),
}
# scikit-learn is left out where it takes many times as long as intelex.
TOO_SLOW_FOR_SCIKIT_LEARN = {"a9a", "covtype_part", "mnist", "mnist10", "8000x200", "regression"}
_fitted = {}  # workload -> peers, so that timing `predict` does not fit the slow ones again


def peers_for(workload, name, estimator="SVC"):
    """name -> (unfitted peer, a function that gives it rows in the form that suits it)."""
    X, parameters, peers = workload.X, workload.parameters, {}
    if importlib.util.find_spec("sklearnex"):
        import sklearnex.svm

        for megabytes in (200, 2000) if hasattr(sklearnex.svm, estimator) else ():
            peers[f"intelex-{megabytes}"] = (
                getattr(sklearnex.svm, estimator)(cache_size=megabytes, **parameters),
                lambda X: X,
            )
    if name not in TOO_SLOW_FOR_SCIKIT_LEARN or not peers:
        mostly_zero = not sparse.issparse(X) and np.count_nonzero(X) < 0.15 * X.size
        model = getattr(sklearn.svm, estimator)(cache_size=2000, **parameters)
        peers["scikit-learn"] = model, sparse.csr_matrix if mostly_zero else lambda X: X
    return peers


def load(data_set, name, dtype=np.float32):
    return SYNTHETIC[name](dtype=dtype) if name in SYNTHETIC else workloads.real_classification(data_set, name, dtype)


def race_fits(race, workload, name="", estimator="SVC"):
    X, y, X_test, y_test, parameters = workload
    peers = _fitted[estimator, name] = peers_for(workload, name, estimator)
    fits = {who: partial(model.fit, form(X), y) for who, (model, form) in peers.items()}
    ours = partial(getattr(fastlt, estimator)(**parameters).fit, X, y)

    @cache
    def score(model):
        return model.score(X_test, y_test) if hasattr(model, "score") else (model.predict(X_test) > 0).mean()

    models = race(ours, fits, work=len(y), unit="rows", quality=score)
    if estimator == "OneClassSVM":  # many rows lie on the boundary, where `tol` decides their side
        values = [models[who].decision_function(X_test[:2000]) for who in ("fastlt", "scikit-learn")]
        np.testing.assert_allclose(*values, atol=3 * models["fastlt"].tol)
        return
    assert min(abs(score(models["fastlt"]) - score(models[who])) for who in peers) <= 0.001


@pytest.mark.parametrize("name", workloads.BINARY)
def test_svc_fit(race, data_set, name):
    race_fits(race, load(data_set, name), name)


@pytest.mark.parametrize("name", workloads.MULTICLASS)
def test_svc_fit_multiclass(race, data_set, name):
    race_fits(race, load(data_set, name), name)


@pytest.mark.parametrize("name", SYNTHETIC)
def test_svc_fit_synthetic(race, name):
    race_fits(race, load(None, name), name)


@pytest.mark.parametrize("n", [100, 200, 1000, 3000])
def test_svc_fit_small(race, n):
    race_fits(race, workloads.synthetic_classification(n, dtype=np.float64))


@pytest.mark.parametrize("name", [*workloads.BINARY, *SYNTHETIC])
def test_svc_float64_against_float32(race, data_set, name):
    double, single = (load(data_set, name, dtype) for dtype in (np.float64, np.float32))
    model = fastlt.SVC(**single.parameters)
    race(partial(model.fit, *double[:2]), {"float32": partial(model.fit, *single[:2])}, work=len(single.y), unit="rows")


def race_predictions(race, workload, name, rows):
    X, y, X_test, _, parameters = workload
    if ("SVC", name) not in _fitted:
        _fitted["SVC", name] = {
            who: (model.fit(form(X), y), form) for who, (model, form) in peers_for(workload, name).items()
        }
    X_test = X_test[:rows]
    calls = {who: partial(model.predict, form(X_test)) for who, (model, form) in _fitted["SVC", name].items()}
    ours = partial(fastlt.SVC(**parameters).fit(X, y).predict, X_test)
    labels = race(ours, calls, work=X_test.shape[0], unit="rows")
    assert all((theirs == labels["fastlt"]).mean() > 0.99 for theirs in labels.values())


@pytest.mark.parametrize("name", [*workloads.BINARY, *workloads.MULTICLASS, *SYNTHETIC])
def test_svc_predict(race, data_set, name):
    race_predictions(race, load(data_set, name), name, 10_000)


@pytest.mark.parametrize("name", SYNTHETIC)
def test_svc_predict_one_row(race, name):
    race_predictions(race, load(None, name), name, 1)


@pytest.mark.parametrize("name", ["synthetic", "letter", "ijcnn1"])
def test_svc_fit_linear_kernel(race, data_set, name):
    workload = workloads.synthetic_classification(10_000) if name == "synthetic" else load(data_set, name)
    race_fits(race, workload._replace(parameters={"kernel": "linear"}), "linear")


@pytest.mark.parametrize("name", ["synthetic", "california_housing", "protein_casp", "kin40k"])
@pytest.mark.parametrize(("estimator", "parameters"), [("SVR", {}), ("NuSVR", {"nu": 0.3})], ids=["SVR", "NuSVR"])
def test_svr_fit(race, data_set, estimator, parameters, name):
    workload = (
        workloads.synthetic_regression(8000) if name == "synthetic" else workloads.real_regression(data_set, name)
    )
    race_fits(race, workload._replace(parameters=workload.parameters | parameters), "regression", estimator)


@pytest.mark.parametrize("name", ["20000x8", "cod_rna", "letter"])
@pytest.mark.parametrize(("estimator", "nu"), [("NuSVC", 0.2), ("OneClassSVM", 0.1)], ids=["NuSVC", "OneClassSVM"])
def test_nu_fit(race, data_set, estimator, nu, name):
    workload = load(data_set, name)
    nu *= 2 if name in SYNTHETIC else 1  # above that set's noise
    race_fits(race, workload._replace(parameters={"gamma": workload.parameters["gamma"], "nu": nu}), name, estimator)


@pytest.mark.parametrize("name", ["synthetic", "letter"])
@pytest.mark.parametrize("around", ["fastlt", "peer"])
def test_svc_grid(race, data_set, around, name):
    X, y = (workloads.synthetic_classification(2000) if name == "synthetic" else load(data_set, name))[:2]
    X, y, Cs, gammas = X[:8000], y[:8000], [0.3, 1, 3, 10, 30], [0.01, 0.03, 0.1, 0.3, 1]
    peers = peers_for(workloads.Workload(X, y, None, None, {}), name)
    model = fastlt.SVC() if around == "fastlt" else peers.get("intelex-200", peers["scikit-learn"])[0]
    theirs = {"GridSearchCV": partial(GridSearchCV(model, {"C": Cs, "gamma": gammas}).fit, X, y)}
    ours = partial(fastlt.SVCCV(Cs=Cs, gammas=gammas).fit, X, y)
    searches = race(ours, theirs, work=125, unit="fits", quality=lambda search: search.best_score_)
    np.testing.assert_allclose(*(search.cv_results_["mean_test_score"] for search in searches.values()), atol=0.002)
