"""Input that is on the GPU already, and machines that have none."""

import pickle
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import fastlt
from fastlt import SVC, KernelOperator, gram, kernel_matmul
from fastlt.backends.cuda import arrays, driver, foreign
from tests.cuda.devices import needs_gpu, real_gpu
from tests.reference import kernel_matrix

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
X = np.random.default_rng(0).normal(size=(40, 8)).astype(np.float32)
Y = (X[:, 0] > 0).astype(np.int64) + (X[:, 1] > 0.5)


class Exposed:
    """The least that a library can offer: the CUDA array interface over the emulator's memory."""

    def __init__(self, array, shape, strides=None):
        self.array, self.shape, self.dtype, self.ndim = array, shape, array.dtype, len(shape)
        self.__cuda_array_interface__ = {"data": (array.address, False), "shape": shape, "typestr": array.dtype.str}
        self.__cuda_array_interface__["strides"] = strides

    def __len__(self):
        return self.shape[0]

    def reshape(self, *shape):
        return Exposed(self.array, shape)

    @property
    def T(self):
        return Exposed(self.array, self.shape[::-1], (self.dtype.itemsize, self.dtype.itemsize * self.shape[1]))


@pytest.fixture(params=["torch", "cupy", "numba.cuda"] if real_gpu() else ["emulated"])
def library(request, gpu, monkeypatch):
    if request.param == "emulated":

        def empty_like(model, shape, dtype):
            array = arrays.empty(gpu, shape, dtype)
            return arrays.Array(gpu, array.address, shape, dtype, Exposed(array, shape))

        monkeypatch.setattr(foreign, "empty_like", empty_like)
        return SimpleNamespace(
            put=lambda a: Exposed(arrays.upload(gpu, a), a.shape), get=lambda a: a.array.get().reshape(a.shape)
        )
    module = pytest.importorskip(request.param)
    put, get = {
        "torch": (lambda a: module.as_tensor(a).cuda(), lambda a: a.cpu().numpy()),
        "cupy": (lambda a: module.asarray(a), lambda a: a.get()),
        "numba.cuda": (lambda a: module.to_device(a), lambda a: a.copy_to_host()),
    }[request.param]
    return SimpleNamespace(put=put, get=get)


def test_products_answer_in_kind_and_copy_nothing(library):
    rows, K = library.put(X), kernel_matrix(X, X, "rbf", 1 / 8)
    assert foreign.as_matrix(rows, "X").address == rows.__cuda_array_interface__["data"][0]
    for result, expected in [
        (gram(rows, kernel="rbf"), K),
        (gram(rows, X[:9].astype(np.float64), "rbf"), K[:, :9]),
        (kernel_matmul(rows, rows, library.put(Y), "rbf"), K @ Y),
        (kernel_matmul(rows, X, X, "rbf"), K @ X),
    ]:
        assert type(result) is type(rows)
        np.testing.assert_allclose(library.get(result), expected.astype(np.float32), atol=1e-5, strict=True)
    np.testing.assert_allclose(KernelOperator(rows, kernel="rbf") @ Y, K @ Y, atol=1e-5)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, bool, np.float64])
def test_other_dtypes_and_orders(library, dtype):
    values = (np.arange(12).reshape(4, 3) * 23).astype(dtype)
    columns = library.put(values)
    if type(columns).__module__.startswith("numba"):  # which transposes by copying, and only some dtypes
        columns = SimpleNamespace(T=library.put(np.asfortranarray(values.T)))
    np.testing.assert_array_equal(
        library.get(gram(columns.T)), kernel_matrix(values.T, values.T, "linear"), strict=True
    )


ESTIMATORS = {
    "svc": SVC(tol=1e-5),
    "linear_svc": SVC(kernel="linear", tol=1e-5, C=0.1),
    "precomputed_svc": SVC(kernel="precomputed", tol=1e-5),
    "svc_cv": fastlt.SVCCV(Cs=[0.1, 1], cv=2, tol=1e-5),
    "nu_svc": fastlt.NuSVC(nu=0.3, tol=1e-6),
    "svr": fastlt.SVR(tol=1e-5),
    "nu_svr": fastlt.NuSVR(C=0.1, tol=1e-5),
    "one_class": fastlt.OneClassSVM(tol=1e-5),
    "ridge": fastlt.KernelRidge(kernel="rbf"),
    "linear_ridge": fastlt.KernelRidge(solver="cg", tol=1e-6),
    "ridge_on_centres": fastlt.KernelRidge(kernel="rbf", n_centers=9, tol=1e-6, random_state=0),
    "ridge_cv": fastlt.KernelRidgeCV(cv=2, tol=1e-6),
    "classifier": fastlt.MLPClassifier(5, max_iter=2, random_state=0, early_stopping=True),
    "regressor": fastlt.MLPRegressor(hidden_layer_sizes=5, max_iter=2, random_state=0),
}


@pytest.mark.parametrize("name", ESTIMATORS)
def test_estimators_follow_their_input(library, name):
    data = kernel_matrix(X, X, "rbf", 0.1) if name == "precomputed_svc" else X
    rows, weights = library.put(data), 1.0 + Y
    model, expected = (pickle.loads(pickle.dumps(ESTIMATORS[name])) for _ in range(2))
    model.fit(rows, library.put(Y), library.put(weights)), expected.fit(data, Y, weights)
    assert model.device_ == "cuda"
    method = next(name for name in ("decision_function", "predict_proba", "predict") if hasattr(model, name))
    result = getattr(model, method)(rows)
    assert type(result) is type(model.predict(rows)) is type(rows)
    np.testing.assert_allclose(library.get(result), getattr(expected, method)(data), atol=1e-4)
    if hasattr(model, "score"):
        assert model.score(rows, library.put(Y)) == pytest.approx(expected.score(data, Y), abs=1e-4)
    on_cpu = pickle.loads(pickle.dumps(model))
    np.testing.assert_allclose(getattr(on_cpu, method)(data), library.get(result), atol=1e-5)


BAD_CALLS = {
    "X contains NaN or infinity": lambda put: gram(put(X * np.float32("inf"))),
    "2D array": lambda put: gram(put(X[0])),
    "float32 or float64": lambda put: gram(put(X.astype(np.float16))),
    "copy it to the host": lambda put: gram(put(X), device="cpu"),
    "give the estimator device='cuda'": lambda put: fastlt.certify(SVC(), put(X), Y),
    "takes no arrays on a GPU": lambda put: fastlt.MajorityVote([SVC()]).fit(X, Y).predict(put(X)),
    "inconsistent numbers of samples": lambda put: SVC().fit(put(X), Y[1:]),
    "expecting 8 features": lambda put: SVC().fit(X, Y).predict(put(X[:, :3].copy())),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input_names_its_cause(library, message):
    with pytest.raises(ValueError, match=message):
        BAD_CALLS[message](library.put)


def test_partial_fit_takes_its_classes_from_a_gpu(library):
    model = fastlt.MLPClassifier(5).partial_fit(library.put(X), library.put(Y), classes=library.put(np.arange(4)))
    assert (model.device_, model.classes_.tolist()) == ("cuda", [0, 1, 2, 3])


def test_no_address_is_pickled(library):
    with pytest.raises(TypeError, match="array on a GPU"):
        pickle.dumps(foreign.as_matrix(library.put(X), "X"))


@needs_gpu
def test_an_operator_on_numpy_arrays_pickles():
    operator = KernelOperator(X, kernel="rbf", device="cuda")
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(operator)) @ Y, operator @ Y)


@needs_gpu
def test_a_tensor_with_gradients_still_being_computed_on_another_stream():
    torch = pytest.importorskip("torch")
    rows = torch.zeros(40, 8, device="cuda")
    gram(rows)
    with torch.cuda.stream(torch.cuda.Stream()):
        source = torch.as_tensor(X).cuda().requires_grad_()
        torch.cuda._sleep(100_000_000)
        result = gram(rows + source)
    np.testing.assert_allclose(result.cpu().numpy(), X @ X.T, atol=1e-5)


@pytest.mark.parametrize("name", ["svc", "regressor"])
def test_a_model_from_a_gpu_predicts_without_one(gpu, monkeypatch, name):
    model = pickle.loads(pickle.dumps(ESTIMATORS[name])).set_params(device="cuda").fit(X, Y)
    expected, stored = model.predict(X), pickle.dumps(model)

    def no_gpu(ordinal):
        raise RuntimeError("there is no GPU")

    monkeypatch.setattr(driver, "get_device", no_gpu)
    with pytest.warns(match="Predicting on the CPU"):
        np.testing.assert_allclose(pickle.loads(stored).predict(X), expected, atol=1e-5)
    with pytest.raises(RuntimeError, match="no GPU"):
        pickle.loads(stored).fit(X, Y)


def test_asking_for_a_gpu_that_is_not_there_says_what_is_missing(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    program = """
import sys, fastlt
fastlt.gram([[1.0]])
assert not [name for name in sys.modules if name.startswith(("fastlt.backends.cuda", "cuda"))]
for hidden in ("numba_cuda", "nothing"):
    sys.modules[hidden] = None
    try:
        fastlt.gram([[1.0]], device="cuda")
    except RuntimeError as error:
        print(error)
    del sys.modules[hidden]
"""
    without_packages, without_gpu = subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()
    assert "pip install '.[cuda]'" in without_packages
    assert ("needs an NVIDIA GPU" if driver.find_spec("numba_cuda") else "pip install") in without_gpu
