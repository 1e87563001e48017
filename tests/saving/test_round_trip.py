"""Whatever is saved comes back whole: every attribute, not only those that the format lists."""

import ast
import inspect
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from scipy import sparse
from sklearn.base import BaseEstimator, clone
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fastlt
from fastlt import SVC, SVR, MLPClassifier, MLPRegressor
from fastlt.io.kinds import KINDS
from tests.models import ESTIMATORS, NETWORK, answers, fitted
from tests.saving.cases import CASES, X, answers_of, frame, y

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

K, SPARSE, TWO = X @ X.T, sparse.csr_matrix(X), y > 0
# name: model, rows, targets
VARIANTS = {
    "float32": (SVC(C=np.float32(0.3), gamma=np.float64(0.1)), X.astype(np.float32), TWO),
    "float64_tiles": (SVC(tol=1e-9), X, y),
    "linear_sparse": (SVC(kernel="linear"), SPARSE, y),
    "precomputed": (SVC(kernel="precomputed", C=0.01), K, y),
    "hard_margin": (SVC(C=np.inf, intercept="penalised"), X, np.array(["é", "b"])[1 * TWO]),
    "no_support_vectors": (SVR(epsilon=100), X, y),
    "feature_names": (SVR(kernel="poly"), frame(X), y),
    "no_intercept": (fastlt.LinearSVC(fit_intercept=False, multi_class="crammer_singer"), SPARSE, TWO),
    "weightless_class": (fastlt.LinearSVC(class_weight={0: 0}), X, y),
    "regression_without_intercept": (fastlt.LinearSVR(fit_intercept=False), X, y),
    "ridge_linear": (fastlt.KernelRidge([1, 2]), SPARSE, np.column_stack([y, y])),
    "ridge_centres": (fastlt.KernelRidge(kernel="rbf", n_centers=9, random_state=0), X.astype(np.float32), y),
    "ridge_precomputed": (fastlt.KernelRidge(kernel="precomputed"), K, y),
    "ridge_chi2": (fastlt.KernelRidge(kernel="chi2"), X, y),
    "lbfgs": (MLPRegressor(solver="lbfgs", **NETWORK), X.astype(np.float32), np.column_stack([y, y])),
    "multilabel": (MLPClassifier(average=True, n_iter_no_change=np.inf, **NETWORK), X, sparse.csr_array(X > 2)),
    "learnt_prior": (fastlt.StochasticMLPClassifier(prior=MLPClassifier(**NETWORK), **NETWORK), X, y),
    "frozen_members": (fastlt.MajorityVote([FrozenEstimator(SVC().fit(X, y))] * 2, np.array([1, 2])), X, y),
    "passthrough": (make_pipeline("passthrough", StandardScaler(with_mean=False), SVC()), SPARSE, y),
}
CERTIFIED = {
    "pick_to_learn": (SVC(), "compression"),
    "support_vectors": (SVC(intercept="penalised", gamma=0.1), "compression"),
    "margin": (make_pipeline(StandardScaler(), SVC()), "margin"),
    "stability": (SVC(intercept="penalised"), "stability"),
    "regression": (SVR(), fastlt.Holdout(loss_max=4)),
    **{name: (ESTIMATORS[name], "pac-bayes") for name in ("GaussianPosterior", "MajorityVote")},
    "network": (ESTIMATORS["StochasticMLPClassifier"], "pac-bayes"),
}


def assert_same(ours, theirs, where):
    assert type(ours) is type(theirs), where
    if isinstance(ours, np.random.RandomState):
        assert_same(ours.get_state(legacy=False), theirs.get_state(legacy=False), where)
    elif isinstance(ours, np.random.Generator):
        assert_same(ours.bit_generator.state, theirs.bit_generator.state, where)
    elif sparse.issparse(ours):
        assert_same(ours.toarray(), theirs.toarray(), where)
    elif isinstance(ours, np.ndarray):
        np.testing.assert_array_equal(ours, theirs, where, strict=True)
    elif isinstance(ours, dict):
        assert ours.keys() == theirs.keys(), f"{where}: list what it stores in fastlt/io/kinds.py"
        for key in ours:
            assert_same(ours[key], theirs[key], f"{where}.{key}")
    elif isinstance(ours, list | tuple):
        assert_same(dict(enumerate(ours)), dict(enumerate(theirs)), where)
    elif type(ours).__module__.startswith("sklearn"):
        public = ({k: v for k, v in vars(side).items() if k[0] != "_"} for side in (ours, theirs))
        assert_same(*public, where)
    elif hasattr(ours, "__dict__") and not isinstance(ours, type):
        assert_same(ours.__getstate__(), theirs.__getstate__(), where)
    else:
        assert ours == theirs or (ours != ours and theirs != theirs), where


@pytest.fixture
def reloaded(tmp_path):
    def save_and_load(content):
        fastlt.save(content, tmp_path / "model.npz")
        loaded = fastlt.load(tmp_path / "model.npz")
        assert_same(content, loaded, type(content).__name__)
        return loaded

    return save_and_load


def test_every_public_estimator_has_a_kind_and_a_case():
    public = [getattr(fastlt, name) for name in fastlt.__all__]
    names = {found.__name__ for found in public if inspect.isclass(found) and issubclass(found, BaseEstimator)}
    assert names == ESTIMATORS.keys() and names <= KINDS.keys()


def test_every_public_attribute_in_the_source_is_stored():
    """Even one that only rare settings bring about."""
    sources = (path.read_text("utf-8") for path in Path(fastlt.__file__).parent.glob("estimators/*.py"))
    nodes = (node for source in sources for node in ast.walk(ast.parse(source)))
    assigned = {node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}
    stored = {attribute for kind in KINDS.values() for attribute in kind.state.values()}
    assert not {name for name in assigned - stored if name.endswith("_") and not name.startswith("_")}


@pytest.mark.parametrize("name", CASES)
def test_each_kind_answers_bit_for_bit(reloaded, name):
    content = CASES[name]()
    assert_same(answers_of(reloaded(content)), answers_of(content), name)


@pytest.mark.parametrize("name", VARIANTS)
def test_each_variant_answers_bit_for_bit(reloaded, name):
    model, rows, targets = VARIANTS[name]
    model = clone(model).fit(rows, targets)
    assert_same(answers(reloaded(model), rows), answers(model, rows), name)


@pytest.mark.parametrize("name", CERTIFIED)
def test_certificate_says_the_same(reloaded, name):
    model, method = CERTIFIED[name]
    certificate = fastlt.certify(model, X, 1 * TWO, method, random_state=0)
    loaded = reloaded(certificate)
    assert (str(loaded), loaded.to_dict()) == (str(certificate), certificate.to_dict())
    assert_same(answers(loaded.model, X), answers(certificate.model, X), name)


@pytest.mark.parametrize("name", ESTIMATORS)
def test_unfitted_estimator_fits_alike(reloaded, name):
    assert_same(answers(fitted(reloaded(ESTIMATORS[name])), X), answers(fitted(ESTIMATORS[name]), X), name)


@pytest.mark.parametrize(
    ("options", "step"),
    [({"average": True}, "partial_fit"), ({"warm_start": True, "early_stopping": True}, "fit")],
    ids=["partial_fit", "warm_start"],
)
def test_training_goes_on_as_if_never_saved(reloaded, options, step):
    model = MLPRegressor(**NETWORK | options | {"random_state": np.random.RandomState(1)})
    train = partial(getattr(MLPRegressor, step), X=X, y=y)
    assert_same(train(reloaded(train(model))), train(model), step)


def test_sparsified_coefficients(reloaded):
    model = fitted(ESTIMATORS["LinearSVC"]).sparsify()
    assert_same(answers(reloaded(model), X), answers(model, X), "sparsified")


def test_an_array_used_twice_is_stored_once_and_a_save_repeats_exactly(tmp_path):
    rows = np.random.default_rng(0).standard_normal((300, 200))
    model = SVC().fit(rows, np.arange(300) % 2)
    for name in "ab":
        fastlt.save(fastlt.MajorityVote([FrozenEstimator(model)] * 3), tmp_path / name)
    assert (tmp_path / "a").stat().st_size < 1.1 * model.support_vectors_.nbytes
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    with np.load(tmp_path / "a", allow_pickle=False) as arrays:
        assert any(np.array_equal(arrays[name], model.support_vectors_) for name in arrays)
