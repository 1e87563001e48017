"""The `race` fixture, which times fastlt and its peers in turn, and the options that select, save and compare."""

import math
import time
from pathlib import Path

import numpy as np
import pytest

from benchmarks import results

_SECONDS_A_CONTENDER = 1.0  # after which it gets no more turns
_MOST_TURNS = 3
_SHORTEST_TURN = 0.02  # quicker calls are repeated within a turn
_SETTLE = 0.1  # BLAS and OpenMP threads spin for a while after a call, and would slow the next contender
_RUN = pytest.StashKey[results.Run]()
# Synthetic workloads, one or two of each kind, that together take a few minutes even from an empty compile cache.
QUICK = {
    "test_gram_rbf[54-float32]",
    "test_gram_rbf[784-float32]",
    "test_gram_every_kernel[poly-float64]",
    "test_gram_small[100]",
    "test_gram_sparse[rbf]",
    "test_kernel_matmul[16-1-float32]",
    "test_svc_fit_synthetic[20000x8]",
    "test_svc_fit_synthetic[10000x8_five_classes]",
    "test_svc_fit_small[200]",
    "test_svc_predict[10000x8_five_classes]",
    "test_svc_predict_one_row[20000x8]",
    "test_svr_fit[SVR-synthetic]",
    "test_svc_grid[peer-synthetic]",
    "test_linear_svc_fit[20000x8_five_classes-squared_hinge]",
    "test_linear_svc_fit[text_20000-hinge]",
    "test_ridge_fit[synthetic-2000-float64]",
    "test_kl_inversions",
    "test_mlp_fit[synthetic_small-adam]",
    "test_mlp_defaults[300-adam]",
    "test_mlp_predict[synthetic_wide-100000]",
    "test_stochastic_against_plain[synthetic_small]",
}


def pytest_addoption(parser):
    add = parser.getgroup("fastlt").addoption
    add("--data", type=Path, help="folder of real data sets, as described in docs/benchmarks.md")
    add("--quick", action="store_true", help="only a few synthetic workloads of each kind")
    add("--save", type=Path, help="add the results to this JSON file (default: one in .benchmarks, named by commit)")
    add("--compare", type=Path, help="earlier results; the run fails if a ratio has fallen clearly below theirs")


def pytest_configure(config):
    try:
        config.stash[_RUN] = results.Run(config.getoption("--save"), config.getoption("--compare"))
    except (OSError, ValueError) as error:
        raise pytest.UsageError(error) from error


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("--quick"):
        if missing := QUICK - {item.name for item in items}:
            raise pytest.UsageError(f"--quick names benchmarks that were not found: {', '.join(sorted(missing))}")
        config.hook.pytest_deselected(items=[item for item in items if item.name not in QUICK])
        items[:] = [item for item in items if item.name in QUICK]


@pytest.fixture(scope="session")
def data_set(request):
    """data_set(name) -> the arrays of <name>.npz in the --data folder. Skips the benchmark if there is none."""

    def load(name):
        folder = request.config.getoption("--data")
        if folder is None or not (folder / f"{name}.npz").exists():
            pytest.skip(f"needs {name}.npz in the folder given by --data")
        with np.load(folder / f"{name}.npz") as arrays:
            return dict(arrays)

    return load


class _Contender:
    def __init__(self, call):
        self.call, self.best, self.spent, self.result = call, math.inf, 0.0, None

    def once(self):
        self.result = None  # so that the call does not hold two results at a time
        start = time.perf_counter()
        self.result = self.call()
        elapsed = time.perf_counter() - start
        self.best, self.spent = min(self.best, elapsed), self.spent + elapsed

    def turn(self):
        time.sleep(_SETTLE)
        until = self.spent + _SHORTEST_TURN
        while self.spent < until:
            self.once()


@pytest.fixture
def race(benchmark, request):
    """race(ours, peers, ...) -> the last result of each call by name, ours as "fastlt", for checking equal work.

    `peers` maps names to calls. `work` is the amount done in `unit`s, for the throughput. `quality(result)` gives a
    figure to show for fastlt and the fastest peer. `limits` are calls that are timed and shown, but are not peers.
    """

    def run(ours, peers, *, work, unit, quality=None, limits=None):
        contenders = {name: _Contender(call) for name, call in {**peers, **(limits or {}), "fastlt": ours}.items()}
        *others, fastlt = contenders.values()

        def turns_of_the_others():
            for other in others:
                if other.spent < _SECONDS_A_CONTENDER:
                    other.turn()
            if fastlt.best < _SHORTEST_TURN:
                fastlt.turn()  # warm, as the peers' repeats are
            else:
                time.sleep(_SETTLE)

        fastlt.once()  # compiles, if it has to
        if fastlt.best > _SECONDS_A_CONTENDER:
            fastlt.once()
        rounds = max(1, min(_MOST_TURNS, int(2 * _SECONDS_A_CONTENDER / fastlt.best)))
        benchmark.pedantic(fastlt.once, setup=turns_of_the_others, rounds=rounds)
        best_peer = min(peers, key=lambda name: contenders[name].best)
        benchmark.extra_info.update(
            seconds={name: contender.best for name, contender in contenders.items()},
            best_peer=best_peer,
            ratio=contenders[best_peer].best / fastlt.best,
            throughput=f"{work / fastlt.best:.3g} {unit}/s",
            quality=[float(quality(contenders[name].result)) for name in ("fastlt", best_peer)] if quality else None,
        )
        request.node.user_properties.append(("race", dict(benchmark.extra_info)))
        return {name: contender.result for name, contender in contenders.items()}

    return run


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """A time counts only once its benchmark has checked that the work was equal."""
    report = yield
    if report.when == "call" and not report.skipped:
        measured = dict(item.user_properties).get("race") if report.passed else None
        item.config.stash[_RUN].record(item.path.stem, item.name, measured)
    return report


def pytest_sessionfinish(session):
    if session.config.stash[_RUN].regressions() and session.exitstatus == pytest.ExitCode.OK:
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    if (run := config.stash[_RUN]).measured:
        terminalreporter.section("fastlt against the fastest peer (best times, in seconds)")
        terminalreporter.line("\n".join(run.summary()))
