"""The `race` fixture, which times fastlt and its peers in turn, and the table of ratios that ends a run."""

import math
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

_SECONDS_A_CONTENDER = 1.0  # after which it gets no more turns
_MOST_TURNS = 3
_SHORTEST_TURN = 0.02  # quicker calls are repeated within a turn
_SETTLE = 0.1  # BLAS and OpenMP threads spin for a while after a call, and would slow the next contender
_results = []


def pytest_addoption(parser):
    parser.addoption("--data", type=Path, help="folder of real data sets, as described in docs/benchmarks.md")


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
        _results.append((request.node.originalname, request.node.name, benchmark.extra_info))
        return {name: contender.result for name, contender in contenders.items()}

    return run


def pytest_terminal_summary(terminalreporter):
    if not _results:
        return
    terminalreporter.section("fastlt against the fastest peer (best times, in seconds)")
    ratios = defaultdict(list)
    for family, name, info in _results:
        ratios[family].append(info["ratio"])
        times = ", ".join(f"{who} {seconds:.3g}" for who, seconds in reversed(info["seconds"].items()))
        quality = " | quality {:.4f} vs {:.4f}".format(*info["quality"]) if info["quality"] else ""
        terminalreporter.line(
            f"{name.removeprefix('test_'):44} {info['ratio']:6.2f}x | {info['throughput']} | {times}{quality}"
        )
    for family, values in ratios.items():
        mean = math.exp(np.log(values).mean())
        terminalreporter.line(f"{family.removeprefix('test_')}: geometric mean {mean:.1f}x, worst {min(values):.1f}x")
