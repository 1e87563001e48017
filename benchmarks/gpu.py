"""Times the CUDA back end through its public calls, beside torch on the same GPU and beside our own CPU back end.

    python benchmarks/gpu.py [--data FOLDER] [--only gram matmul mlp svc]

It prints Markdown tables. A time is the median wall-clock time of a warm call, with the GPU drained before and after.
FOLDER may hold covtype_part.npz, mnist.npz and letter.npz, on which `SVC` is then timed too.
"""

import argparse
import os
import statistics
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import pairwise
from multiprocessing import get_context
from pathlib import Path

import numpy as np

import fastlt


def seconds(call, repeats=9):
    import torch

    call()
    times = []
    for _ in range(repeats):
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def table(title, *columns):
    print(f"\n### {title}\n\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")


def row(*cells):
    print("|", " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def normal(n, d, dtype, seed):
    import torch

    return torch.as_tensor(np.random.default_rng(seed).normal(size=(n, d)).astype(dtype)).cuda()


def rbf_in_passes(X, Z, gamma):
    """As most code has it: one product, then passes in place."""
    import torch

    K = torch.addmm(-gamma * Z.square().sum(1), X, Z.T, alpha=2 * gamma)
    return K.sub_(gamma * X.square().sum(1, keepdim=True)).clamp_(max=0).exp_()


def rbf_factors(X, Z, gamma):
    """The least that torch can do: with the norms as extra features, K = exp(left @ right.T) in one pass."""
    import torch

    def extended(A, *columns):
        return torch.nn.functional.pad(torch.column_stack([A, *columns]), (0, -(A.shape[1] + 2) % 4))

    x, z = (-gamma * A.square().sum(1) for A in (X, Z))
    return extended(2 * gamma * X, x, torch.ones_like(x)), extended(Z, torch.ones_like(z), z)


def rbf_in_one_pass(X, Z, gamma):
    left, right = rbf_factors(X, Z, gamma)
    return (left @ right.T).exp_()


def time_gram(n, d, dtype):
    import torch

    X, Z, gamma = normal(n, d, dtype, 0), normal(n, d, dtype, 1), 1 / d
    calls = [lambda f=f: f(X, Z, gamma) for f in (rbf_in_one_pass, rbf_in_passes)]
    calls.insert(0, lambda: fastlt.gram(X, Z, "rbf", gamma=gamma))
    exact = (-gamma * torch.cdist(X[:64].double(), Z.double(), compute_mode="donot_use_mm_for_euclid_dist") ** 2).exp()
    errors = [f"{(call()[:64] - exact).abs().max():.0e}" for call in calls[:2]]
    ours, *peers, product = (1e3 * seconds(call) for call in (*calls, lambda: X @ Z.T))
    torch.backends.cuda.matmul.allow_tf32 = True
    coarse = 1e3 * seconds(calls[1]) if dtype == "float32" else ""
    torch.backends.cuda.matmul.allow_tf32 = False
    row(n, d, dtype, ours, *peers, min(peers) / ours, product, product / ours, coarse, " / ".join(errors))


def gram(_):
    peers = "torch, one pass", "torch, usual passes", "speed-up", "cuBLAS product alone", "share of its rate"
    table("RBF `gram`, n x n, ms", "n", "d", "dtype", "fastlt", *peers, "torch with TF32", "error, fastlt / torch")
    for n, d in [*((32768, d) for d in (3, 16, 54, 128, 784)), (30001, 54), (8192, 54), (1024, 54)]:
        time_gram(n, d, "float32")
    for d in (16, 784):
        time_gram(16384, d, "float64")


def time_matmul(n, d, columns, dtype):
    import torch

    X, Z, V, gamma = normal(n, d, dtype, 0), normal(n, d, dtype, 1), normal(n, columns, dtype, 2), 1 / d

    def chunked(height):
        left, right = rbf_factors(X, Z, gamma)
        return torch.cat([(part @ right.T).exp_() @ V for part in left.split(height)])

    def fused():
        return fastlt.kernel_matmul(X, Z, V, "rbf", gamma=gamma)

    difference = float((fused() - chunked(4096)).abs().max() / fused().abs().max())
    ours, peer = seconds(fused), min(seconds(lambda size=size: chunked(size // n), 3) for size in (2**23, 2**28))
    row(n, d, columns, dtype, 1e3 * ours, 1e3 * peer, peer / ours, f"{difference:.0e}")


def matmul(_):
    table(
        "RBF `kernel_matmul`, n x n, ms",
        "n",
        "d",
        "columns",
        "dtype",
        "fastlt",
        "chunked torch",
        "speed-up",
        "difference",
    )
    for n, d, columns in [
        *((100_000, d, 1) for d in (3, 8, 16, 54)),
        (100_000, 16, 8),
        (100_000, 16, 32),
        (20_000, 16, 1),
    ]:
        time_matmul(n, d, columns, "float32")
    time_matmul(100_000, 16, 1, "float64")


def torch_epochs(X, y, sizes, batch_size):
    """Two functions that each train for an epoch: eagerly, and by replaying the graph of a step."""
    import torch

    layers = [part for fans in pairwise(sizes) for part in (torch.nn.Linear(*fans), torch.nn.ReLU())]
    model, rows = torch.nn.Sequential(*layers[:-1]).cuda(), torch.arange(batch_size, device="cuda")
    optimiser = torch.optim.Adam(model.parameters(), weight_decay=1e-4 / batch_size, fused=True, capturable=True)

    def step(rows):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(model(X[rows]), y[rows]).backward()
        optimiser.step()

    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        step(rows)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        step(rows)

    def replay(batch):
        rows.copy_(batch)
        graph.replay()

    def epoch(take):
        return lambda: [take(batch) for batch in torch.randperm(len(X), device="cuda").split(batch_size)]

    return epoch(step), epoch(replay)


def time_mlp(sizes, batch_size, steps, epochs=20):
    X = normal(steps * batch_size, sizes[0], "float32", 0)
    y = (X @ normal(sizes[0], sizes[-1], "float32", 1)).argmax(1)
    model = fastlt.MLPClassifier(sizes[1:-1], batch_size=batch_size, max_iter=epochs, n_iter_no_change=np.inf)
    ours = 1e6 * seconds(lambda: model.fit(X, y), 3) / (epochs * steps)
    eager, replayed = (1e6 * seconds(epoch, 3) / steps for epoch in torch_epochs(X, y, sizes, batch_size))
    row("-".join(map(str, sizes)), batch_size, ours, eager, replayed, eager / ours, replayed / ours, model.score(X, y))


def mlp(_):
    ratios = "over eager", "over graph", "our training accuracy"
    table(
        "`MLPClassifier.fit`, Adam, microseconds a step",
        "layers",
        "batch",
        "fastlt",
        "torch eager",
        "torch graph",
        *ratios,
    )
    time_mlp((16, 64, 64, 26), 32, 500)
    time_mlp((22, 100, 2), 200, 250)
    time_mlp((784, 256, 10), 128, 468)
    time_mlp((784, 600, 600, 600, 10), 250, 240)
    time_mlp((1024, 2048, 2048, 10), 4096, 20)


SVC_WORK = {  # file, whether to standardise, the target, C, gamma
    "covtype_part": ("covtype_part", True, lambda y: y == np.bincount(y).argmax(), 10, 0.2),
    "mnist, even against odd": ("mnist", False, lambda y: y % 2, 10, 0.02),
    "mnist, 10 classes": ("mnist", False, lambda y: y, 10, 0.02),
    "letter, 26 classes": ("letter", True, lambda y: y, 10, 0.2),
    "synthetic, 200,000 x 8": (None, True, lambda y: y, 1, 0.125),
}


def load(name, folder):
    file, standardise, target, _, _ = SVC_WORK[name]
    if file is None:
        rng = np.random.default_rng(0)
        X = rng.normal(size=(210_000, 8)).astype(np.float32)
        y = np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2] - X[:, 3] / 2 + 0.3 * rng.normal(size=len(X)) > 0
        return X[:200_000], y[:200_000], X[200_000:], y[200_000:]
    with np.load(Path(folder, f"{file}.npz")) as data:
        X, X_test = (data[key].astype(np.float32) for key in ("X_train", "X_test"))
        y = target(np.concatenate([data["y_train"], data["y_test"]]))
    shift, scale = (X.mean(axis=0), np.maximum(X.std(axis=0), 1e-9)) if standardise else (0, 255)
    return (X - shift) / scale, y[: len(X)], (X_test - shift) / scale, y[len(X) :]


def fit_svc(name, folder, **where):
    X, y, X_test, y_test = load(name, folder)
    model, times = fastlt.SVC(C=SVC_WORK[name][3], gamma=SVC_WORK[name][4], **where), []
    model.fit(X[:: len(X) // 5000], y[:: len(X) // 5000])
    for _ in range(4 if where["device"] == "cuda" else 1):
        start = time.perf_counter()
        model.fit(X, y)
        times.append(time.perf_counter() - start)
    return statistics.median_low(times), model.dual_objective_.sum(), model.score(X_test, y_test)


def svc(folder):
    names = [
        name for name, (file, *_) in SVC_WORK.items() if not file or (folder and Path(folder, f"{file}.npz").exists())
    ]
    with ProcessPoolExecutor(max(1, len(os.sched_getaffinity(0)) // 3), get_context("spawn")) as pool:
        on_cpu = list(pool.map(partial(fit_svc, folder=folder, device="cpu", n_jobs=2), names))
    columns = "GPU", "CPU, 2 threads", "speed-up", "objectives differ by", "test accuracy, GPU / CPU"
    table("`SVC.fit` from NumPy arrays, seconds", "data", *columns)
    for name, (peer, peer_objective, peer_accuracy) in zip(names, on_cpu, strict=True):
        ours, objective, accuracy = fit_svc(name, folder, device="cuda")
        row(
            name,
            ours,
            peer,
            peer / ours,
            f"{abs(objective / peer_objective - 1):.0e}",
            f"{accuracy:.4f} / {peer_accuracy:.4f}",
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (gram, matmul, mlp, svc)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", metavar="FOLDER")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "Maximum iterations")
    for part in arguments.only:
        parts[part](arguments.data)
