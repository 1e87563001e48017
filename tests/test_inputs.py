"""Every public call gives the clean array's result for input as users have it, and leaves that input alone."""

import copy
import sys
from functools import cache, partial

import numpy as np
import pandas as pd
import pytest
from numba.core.dispatcher import Dispatcher
from scipy import sparse
from sklearn.base import clone
from sklearn.utils.validation import has_fit_parameter

import fastlt
from tests.models import ESTIMATORS, answers, sample_for

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def read_only(values):
    values = values.copy()
    values.flags.writeable = False
    return values


def unaligned(values):
    moved = np.empty(values.nbytes + 1, np.uint8)[1:].view(values.dtype).reshape(values.shape)
    moved[:] = values
    return moved


def tensor(values, **options):
    return pytest.importorskip("torch").tensor(values, **options)


def labelled(values, dtype=None):
    """With an index that is not the rows' positions."""
    index = np.arange(len(values))[::-1] * 2
    if values.ndim == 1:
        return pd.Series(values, index, dtype)
    return pd.DataFrame(values, index, [f"x{column}" for column in range(values.shape[1])], dtype)


def in_format(form):
    return lambda values: form(values) if values.ndim == 2 else values


def repeated_entries(values):
    half = sparse.coo_array(values / 2)
    return sparse.coo_array((np.tile(half.data, 2), np.tile(half.coords, 2)), values.shape)


def untidy_csr(values):
    """Columns in reverse order, 64-bit indices, and buffers that cannot be written."""
    matrix = sparse.csr_array(values[:, ::-1])
    parts = matrix.data, values.shape[1] - 1 - matrix.indices.astype(np.int64), matrix.indptr.astype(np.int64)
    return sparse.csr_array(tuple(map(read_only, parts)), values.shape)


# Each takes a matrix or a vector of zeros and ones, or of other small whole numbers.
FORMS = {
    "list": np.ndarray.tolist,
    "tuple_of_rows": tuple,
    "pandas": labelled,
    "pandas_nullable": partial(labelled, dtype="Int64"),
    **{name: partial(np.asarray, dtype=name) for name in ("int64", "uint8", "bool", ">f8")},
    "fortran": np.asfortranarray,
    "strided": lambda values: values.repeat(2, axis=-1)[..., ::2],
    "reversed": lambda values: values[::-1].copy()[::-1],
    "read_only": read_only,
    "unaligned": unaligned,
    "torch": tensor,
    "torch_with_gradients": lambda values: tensor(values, requires_grad=values.dtype.kind == "f"),
    **{name: in_format(getattr(sparse, f"{name}_array")) for name in ("csr", "csc", "coo", "bsr", "dia", "dok", "lil")},
    "csc_matrix": in_format(sparse.csc_matrix),
    "untidy_csr": in_format(untidy_csr),
    "coo_with_repeats": in_format(repeated_entries),
}
X = np.random.default_rng(0).integers(2, size=(48, 7)).astype(np.float64)
y = (X[:, :3].sum(axis=1) > 1).astype(np.int64)
WEIGHTS = 1.0 - (np.arange(48) % 7 == 0)
LAYERS = [np.full((7, 3), 0.25), np.eye(3, 2)], [np.zeros(3), np.zeros(2)]


def fit_and_answer(model, form):
    weighted = has_fit_parameter(model, "sample_weight")
    model = clone(model).fit(form(X), form(y), **({"sample_weight": form(WEIGHTS)} if weighted else {}))
    results = list(answers(model, form(X)).values())
    if hasattr(model, "score") and getattr(model, "predictor_kind", "") != "gibbs":
        results.append(model.score(form(X), form(y)))
    return results


def learn_in_steps(form):
    model = clone(ESTIMATORS["MLPClassifier"]).set_params(early_stopping=False)
    return [model.partial_fit(form(X), form(y), classes=[0, 1]).predict_proba(form(X)) for _ in range(2)]


def certified(model, method, form):
    certificate = fastlt.certify(model, form(X), form(y), method, random_state=0)
    return [certificate.risk_bound, certificate.empirical_risk, certificate.training_rows]


def gibbs_risk(name, form):
    model = clone(ESTIMATORS[name]).fit(form(X), form(y))
    return [fastlt.gibbs_risk(model, form(X), form(y), random_state=0).risk]


CALLS = {
    **{name: partial(fit_and_answer, model) for name, model in ESTIMATORS.items()},
    "partial_fit": learn_in_steps,
    "gram": lambda form: [fastlt.gram(form(X), form(X[:9]), "rbf")],
    "kernel_matmul": lambda form: [fastlt.kernel_matmul(form(X), form(X), form(V), "poly") for V in (X, WEIGHTS)],
    "KernelOperator": lambda form: [fastlt.KernelOperator(form(X), kernel="laplacian") @ WEIGHTS],
    "forward": lambda form: [fastlt.nn.forward(*LAYERS, form(X))],
    "loss_and_gradients": lambda form: (
        fastlt.nn.loss_and_gradients(*LAYERS, form(X), form(y), loss="log_loss", sample_weight=form(WEIGHTS)).coefs
    ),
    **{
        f"certify_{method}": partial(certified, fastlt.SVC(intercept="penalised", tol=1e-8), method)
        for method in ("holdout", "compression", "pac-bayes", "margin", "stability")
    },
    "certify_pick_to_learn": partial(certified, fastlt.SVC(C=10, tol=1e-8), "compression"),
    **{
        f"{verb}_{name}": call
        for name in ("MajorityVote", "GaussianPosterior", "StochasticMLPClassifier")
        for verb, call in {
            "certify": partial(certified, ESTIMATORS[name], "pac-bayes"),
            "gibbs_risk": partial(gibbs_risk, name),
        }.items()
    },
}


@cache
def clean_results(call):
    return CALLS[call](np.copy)


def compiled_signatures():
    modules = [module for name, module in sys.modules.items() if name.startswith("fastlt.backends.cpu")]
    found = (value for module in modules for value in vars(module).values() if isinstance(value, Dispatcher))
    return {(function, signature) for function in found for signature in function.signatures}


def test_layout_and_write_flag_compile_nothing_new():
    """Goes first, since the table below would compile them too."""
    for call in CALLS:
        clean_results(call)
    before = compiled_signatures()
    for call in ("gram", "kernel_matmul", "loss_and_gradients", *ESTIMATORS):
        for form in ("fortran", "strided", "read_only", "unaligned"):
            CALLS[call](FORMS[form])
    assert before and compiled_signatures() == before


def contents(given):
    if sparse.issparse(given):
        return given.nnz, given.toarray()
    return given.detach().numpy() if hasattr(given, "detach") else np.asarray(given)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("call", CALLS)
def test_same_result_and_input_unchanged(call, form):
    handed_over = []

    def convert(values):
        given = FORMS[form](values.copy())
        handed_over.append((given, copy.deepcopy(given)))
        return given

    for result, expected in zip(CALLS[call](convert), clean_results(call), strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-5)
    for given, before in handed_over:
        np.testing.assert_equal(contents(given), contents(before))


@pytest.mark.parametrize("form", ["list", "pandas", "bool", "strided", "read_only", "torch"])
def test_bounds_take_any_vector(form):
    bound = partial(fastlt.bounds.kl_inv_upper, budget=0.1)
    np.testing.assert_array_equal(bound(FORMS[form](WEIGHTS)), bound(WEIGHTS), strict=True)


@pytest.mark.parametrize("form", ["pandas", "fortran", "torch", "coo"])
def test_float32_stays_float32(form):
    rows = FORMS[form](X.astype(np.float32))
    assert fastlt.gram(rows).dtype == clone(ESTIMATORS["MLPRegressor"]).fit(rows, y).predict(rows).dtype == np.float32


@pytest.mark.parametrize("name", ESTIMATORS)
def test_feature_names_are_kept_and_enforced(name):
    rows, targets = map(labelled, sample_for(ESTIMATORS[name]))
    model = clone(ESTIMATORS[name]).fit(rows, targets)
    assert list(model.feature_names_in_) == list(rows.columns)
    with pytest.raises(ValueError, match="Feature names must be in the same order"):
        model.predict(rows[rows.columns[::-1]])
