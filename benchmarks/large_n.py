"""Large fits, which take too long for the suite. docs/large-n.md has the results.

python -m benchmarks.large_n curve [--rows N ...] [--chart FILE]   time and memory against n, on a memory map
python -m benchmarks.large_n cluster [--rows N] [--workers W]      one-thread Dask workers against as many threads
"""

import argparse
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np

import fastlt
from benchmarks.workloads import synthetic_regression

MODELS = {
    "SVC": lambda: fastlt.SVC(C=1, gamma=0.125),
    "Nyström ridge": lambda: fastlt.KernelRidge(1, kernel="rbf", gamma=0.125, n_centers=5000, random_state=0),
}
_WARM_UP_ROWS = 6000


def _targets(name, y):
    return y > 0 if name == "SVC" else y


def _quality(name, model, X_test, y_test):
    predictions = model.predict(X_test)
    if name == "SVC":
        return f"{len(model.support_):,} support vectors, test error {np.mean(predictions != (y_test > 0)):.4f}"
    return f"{model.n_iter_} iterations, test RMSE {np.sqrt(np.mean((predictions - y_test) ** 2)):.4f}"


def _timed(call, *arguments):
    start = time.perf_counter()
    return call(*arguments), time.perf_counter() - start


def _write(folder, n):
    for name, array in zip(("X", "y", "X_test", "y_test"), synthetic_regression(n, n_test=20_000), strict=False):
        np.save(folder / f"{name}.npy", array)


def _fit_on_map(name, folder):
    """Seconds, the whole process's peak of resident bytes less those of X, and the model's quality."""
    X = np.load(folder / "X.npy", mmap_mode="r")
    y, X_test, y_test = (np.load(folder / f"{part}.npy") for part in ("y", "X_test", "y_test"))
    model, seconds = _timed(MODELS[name]().fit, X, _targets(name, y))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return seconds, peak - X.nbytes, _quality(name, model, X_test, y_test)


def _in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as process:
        return process.submit(function, *arguments).result()


def _draw(sizes, results, path):
    from matplotlib.figure import Figure

    figure = Figure((7.5, 2.8), layout="constrained")
    times, memory = figure.subplots(1, 2)
    for name, measured in results.items():
        times.loglog(sizes, [seconds for seconds, _ in measured], "o-", label=name)
        memory.semilogx(sizes, [peak / 1e9 for _, peak in measured], "o-")
    for axes, label in ((times, "seconds to fit"), (memory, "peak GB beyond the data")):
        axes.set(xlabel="thousands of rows", ylabel=label)
        axes.set_xticks(sizes, [f"{n / 1000:g}" for n in sizes])
        axes.set_xticks([], minor=True)
        axes.grid(alpha=0.3)
    memory.set_ylim(0, max(2, memory.get_ylim()[1]))
    times.legend()
    figure.savefig(path, dpi=100)


def curve(rows, chart):
    """Each fit has a process of its own, so its time includes loading the compiled code."""
    results = {name: [] for name in MODELS}
    for turn, n in enumerate([_WARM_UP_ROWS, *rows]):
        with tempfile.TemporaryDirectory() as folder:
            _in_new_process(_write, Path(folder), n)
            for name in MODELS:
                seconds, peak, quality = _in_new_process(_fit_on_map, name, Path(folder))
                if turn:
                    results[name].append((seconds, peak))
                    print(f"{name:14} {n:>10,} rows {seconds:7.1f} s {peak / 1e9:5.2f} GB  {quality}", flush=True)
    if chart:
        _draw(rows, results, chart)


def _loopback_bytes():
    import psutil

    return sum(card.bytes_sent for name, card in psutil.net_io_counters(pernic=True).items() if name.startswith("lo"))


def cluster(rows, workers, models, repeats):
    import dask.array as da
    from distributed import Client, LocalCluster, wait

    from fastlt.backends.blocks.dual_state import BlockDualState

    X, y, X_test, y_test, _ = synthetic_regression(rows, n_test=20_000)
    solve, solves = BlockDualState._solve, []

    def timed_solve(*arguments):
        result, seconds = _timed(solve, *arguments)
        solves.append(seconds)
        return result

    loopback = {"host": "127.0.0.1", "scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"}}
    with (
        LocalCluster(n_workers=workers, threads_per_worker=1, dashboard_address=None, **loopback) as machines,
        Client(machines),
        mock.patch.object(BlockDualState, "_solve", timed_solve),
    ):
        wait(spread := da.from_array(X, chunks=(-(-rows // (4 * workers)), -1)).persist())
        for name in models:
            model, targets, best = MODELS[name]().set_params(n_jobs=workers), _targets(name, y), {}
            contenders = {"threads": (model, X), "workers": (MODELS[name](), spread)}
            for model, data in contenders.values():
                model.fit(data[:_WARM_UP_ROWS], targets[:_WARM_UP_ROWS])
            for _ in range(repeats if name == "SVC" else 1):
                for place, (model, data) in contenders.items():
                    solves.clear()
                    sent = _loopback_bytes()
                    seconds = _timed(model.fit, data, targets)[1]
                    best[place], sent = min(seconds, best.get(place, np.inf)), _loopback_bytes() - sent
            for place, (model, _) in contenders.items():
                print(f"{name} on {workers} {place}: {best[place]:.2f} s, {_quality(name, model, X_test, y_test)}")
            print(f"  {best['threads'] / best['workers']:.0%} of the local speed; {sent / 1e6:.1f} MB on the network")
            if solves:
                print(f"  {len(solves)} rounds, whose working sets took the client {sum(solves):.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    (command := commands.add_parser("curve")).set_defaults(run=curve)
    command.add_argument("--rows", type=int, nargs="+", default=[125_000, 250_000, 500_000, 1_000_000])
    command.add_argument("--chart", type=Path)
    (command := commands.add_parser("cluster")).set_defaults(run=cluster)
    command.add_argument("--rows", type=int, default=200_000)
    command.add_argument("--workers", type=int, default=2)
    command.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    command.add_argument("--repeats", type=int, default=3, help="of SVC")
    options = vars(parser.parse_args())
    options.pop("run")(**options)


if __name__ == "__main__":
    main()
