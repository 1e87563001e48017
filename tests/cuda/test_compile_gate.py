"""The kernels that the host code launches must assemble without local memory or stray float64. No GPU is needed."""

import inspect
import pkgutil
import re
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from itertools import product

import numpy as np
import pytest
from scipy import sparse

from fastlt.backends import cuda as package
from fastlt.backends.cuda import compiling, matrices, prediction, products
from fastlt.backends.cuda.dual_state import CudaDualState
from fastlt.backends.cuda.language import Code, Int, Reals
from fastlt.backends.cuda.training import CudaTraining
from fastlt.backends.dual import DualProblems
from fastlt.backends.network import Distribution, Examples, Network, Rule, Steps
from fastlt.backends.tracing import F64
from fastlt.formulas.kernels import KERNEL_NAMES, Kernel
from fastlt.formulas.layers import ACTIVATIONS, OUTPUTS
from fastlt.formulas.optimisers import MOMENTS, Optimiser
from fastlt.formulas.posteriors import Posterior
from tests.cuda.emulator import Emulator, trace

pytestmark = pytest.mark.skipif(find_spec("numba_cuda") is None, reason="the CUDA compiler is not installed")

# float32 kernels that keep some numbers in float64 on purpose, and how many instructions that may take.
FLOAT64_ALLOWED = {
    "pack": 9,
    "weigh": 4,
    "solve": 124,
    "propagate": 10,
    "update": 12,
    "update_distribution": 9,
    "moments": 20,
}


class Recorder(Emulator):
    """Notes each kernel, and runs none."""

    multiprocessors = 132

    def launch(self, kernel, grid, *arguments):
        self.kernels.add(kernel)

    def download(self, target, address):
        target[...] = 0


def rows(dtype, n=70, d=8):
    return np.random.default_rng(0).normal(size=(n, d)).astype(dtype)


def use_products(device, name, dtype, widths=(1,)):
    X, kernel = rows(dtype, d=20), Kernel(name, 0.05)
    products.gram(device, kernel, X, None if name in ("rbf", "poly") else X, dtype, on_gpu=False)
    for width in widths:
        products.CudaExpansion(device, kernel, X, rows(dtype, d=width), dtype, None)(X)


def use_dual(device, kernel, dtype, n, split):
    problems = DualProblems(np.array([0, split, n]), np.arange(n) % 70, *np.ones((4, n)))
    CudaDualState(device, kernel, rows(dtype, d=70), problems, dtype, 2e8).ascend(np.ones(1), np.ones(1))


def use_network(device, number, dtype):
    """Between them, the numbers take in every activation, loss and optimiser, and both shapes of tile."""
    loss, sizes = list(OUTPUTS)[number % len(OUTPUTS)], (8, 5, 3) if number else (300, 600, 600, 300, 3)
    network, X = Network(sizes, ACTIVATIONS[number], 0.1, loss), rows(dtype, 1000, sizes[0])
    rule = Rule(Optimiser(list(MOMENTS)[-1 - number]), average=number == 1, dropout=0.5 * (number == 2))
    training = CudaTraining(device, network, Examples(X, X[:, :3]), rule)
    training.run(Steps(np.arange(1000), 1000, np.ones(1), np.ones(1), 0))
    if number == 1:
        training.loss_and_gradient()
    for output in ("argmax", "softmax", "logistic") if number == 3 else ():
        prediction.predict(device, network, *network.split(np.zeros(network.n_parameters)), X, output)


def use_posterior(device, kind):
    network, X, dropout = Network((8, 5, 3), "relu", 0.0, "log_loss"), rows(np.float32), 0.5 * (kind == "dropout")
    rule = Rule(Optimiser("adam"), dropout=dropout, posterior=Posterior(kind, "quadratic", *np.ones(6)))
    CudaTraining(device, network, Examples(X, X[:, :1]), rule).run(Steps(np.arange(9), 9, np.ones(1), np.ones(1), 0))
    prediction.draw_classes(
        device, network, Distribution(*np.ones((2, network.n_parameters)), dropout), X, np.arange(2)
    )


def use_matrices(device):
    X = matrices.dense(device, sparse.csr_array(rows(np.float32)))
    X.variance(), X.diagonal(), X[np.arange(2)], matrices.is_finite(X)


JOBS = {
    **{name: lambda device, name=name: use_products(device, name, np.float32, ()) for name in KERNEL_NAMES},
    "differences": lambda device: use_products(device, "laplacian", np.float32),
    "weighed": lambda device: use_products(device, "rbf", np.float32, (1, 8, 40)),
    "float64_products": lambda device: use_products(device, "rbf", np.float64, (1, 8, 40)),
    "dual": lambda device: use_dual(device, Kernel("rbf", 0.01), np.float32, 40000, 40000),
    "float64_dual": lambda device: use_dual(device, Kernel("rbf", 0.01), np.float64, 2000, 900),
    "nu_dual": lambda device: use_dual(device, Kernel("rbf", 0.01), np.float32, 2000, 900),
    "precomputed_dual": lambda device: use_dual(device, None, np.float64, 70, 70),
    **{name: lambda device, k=k: use_network(device, k, np.float32) for k, name in enumerate(ACTIVATIONS)},
    "float64_network": lambda device: use_network(device, 0, np.float64),
    **{kind: lambda device, kind=kind: use_posterior(device, kind) for kind in ("gaussian", "dropout")},
    "matrices": use_matrices,
}


@cache
def kernels_of(job):
    device = Recorder()
    JOBS[job](device)
    return sorted(device.kernels, key=lambda kernel: kernel.identity)


@cache
def faults_of(kernel, capability):
    (_, _, shared_bytes), faults = compiling.compile_for(kernel, capability)
    if kernel.dtype == "float32" and capability != (8, 0):  # which is given the same instructions as sm_90
        function, _ = trace(kernel, capability)
        doubles = len(re.findall(r"= (?:fadd|fsub|fmul|fdiv|fcmp|call) [^%]*\bdouble\b", str(function)))
        if doubles > FLOAT64_ALLOWED.get(kernel.name.removeprefix("fastlt_"), 0):
            faults.append(f"{doubles} float64 instructions")
    if shared_bytes > 99 * 1024:
        faults.append(f"{shared_bytes} bytes of shared memory, more than a consumer GPU gives a block")
    return faults


def faults_in(job, *capabilities):
    builds = list(product(kernels_of(job), capabilities))
    with ThreadPoolExecutor(2) as pool:  # one assembles while the other traces
        found = pool.map(lambda build: faults_of(*build), builds)
    return [(kernel.identity, sm, faults) for (kernel, sm), faults in zip(builds, found, strict=True) if faults]


@pytest.mark.parametrize("job", JOBS)
def test_kernels_pass_for_sm_80_and_sm_90(job):
    assert not faults_in(job, (8, 0), (9, 0))


@pytest.mark.parametrize("job", ["rbf", "tanh"])
def test_kernels_pass_without_tensor_cores(job):
    assert not faults_in(job, (8, 9))


def test_the_jobs_reach_every_kernel():
    modules = [import_module(f"{package.__name__}.{module.name}") for module in pkgutil.iter_modules(package.__path__)]
    wrapped = {
        inspect.unwrap(value) for module in modules for value in vars(module).values() if hasattr(value, "__wrapped__")
    }
    defined = {function for function in wrapped if getattr(function, "__annotations__", {}).get("code") is Code}
    assert defined == {kernel.body for job in JOBS for kernel in kernels_of(job)}


@compiling.kernel
def flawed(code: Code, x: Reals, count: Int, *, flaw: str):
    if flaw == "float64":
        x[0] = x[1].cast(F64) * 0.1
    else:
        held = [x[k] for k in range(100)]
        code.barrier()
        x.store(count, held)


@pytest.mark.parametrize("flaw", ["float64", "spill"])
def test_the_gate_catches(flaw):
    assert flaw in " ".join(faults_of(flawed(np.float32, threads=1024, flaw=flaw), (9, 0)))


def test_a_second_process_need_not_compile(tmp_path, monkeypatch):
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    kernel = flawed(np.float32, flaw="float64")
    binary = compiling.build(kernel, (9, 0))
    (stored,) = tmp_path.glob("*/*")
    stored.write_bytes(stored.read_bytes()[:-9])
    assert compiling.build(kernel, (9, 0)).cubin[:4] == b"\x7fELF"
    monkeypatch.delattr(compiling, "compile_for")
    assert len(compiling.build(kernel, (9, 0)).cubin) == len(binary.cubin)
    monkeypatch.setattr(compiling, "_source_digest", lambda: "edited")
    with pytest.raises(NameError, match="compile_for"):
        compiling.build(kernel, (9, 0))
