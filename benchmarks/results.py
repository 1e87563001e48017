"""Files of results: each ratio with its commit, under the machine that measured it. Runs in pieces add up."""

import json
import platform
import re
import subprocess
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from statistics import geometric_mean

from fastlt.cli.info import machine
from fastlt.files import atomic_write

ROOT = Path(__file__).parents[1]
FORMAT = 1
KEPT_SHARE = 0.7  # of an earlier ratio, below which it has regressed. Shared machines vary by about a quarter.
_PACKAGES = ("numba", "numpy", "scipy", "scikit-learn", "scikit-learn-intelex", "torch", "jax")


def _git(*arguments):
    with suppress(OSError, subprocess.CalledProcessError):
        return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, text=True, check=True).stdout.strip()


def commit():
    is_modified = _git("status", "--porcelain", "--", "fastlt", "benchmarks/*.py")
    return (_git("rev-parse", "--short", "HEAD") or "unknown") + ("-modified" if is_modified else "")


def this_machine():
    facts, name, versions = machine(), platform.processor(), {"python": platform.python_version()}
    with suppress(OSError, TypeError):
        name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "cpu": f"{name} ({facts['cpu']})".strip(),
        **{key: facts[key] for key in ("vector_bits", "threads")},
        "versions": versions,
    }


def read(*paths):
    """Several files as one. Where two have the same benchmark, the later file counts."""
    merged = None
    for path in paths:
        try:
            found = json.loads(Path(path).read_bytes())
        except ValueError:
            found = None
        if not isinstance(found, dict) or found.get("format") != FORMAT:
            raise ValueError(f"{path} is not a file of results from scripts/bench")
        merged = merged or found
        if found["machine"] != merged["machine"]:
            raise ValueError(f"{path} and {paths[0]} are from different machines or versions")
        merged["results"] |= found["results"]
    return merged


def families(results):
    """Test function -> its results by name."""
    grouped = {}
    for name, result in results.items():
        grouped.setdefault(name.partition("[")[0], {})[name] = result
    return grouped


def regressions(earlier, later):
    return [name for name in later if name in earlier and later[name]["ratio"] < KEPT_SHARE * earlier[name]["ratio"]]


def comparison(earlier, later):
    """Lines of text, worst change first, for two whole files."""
    old, new = earlier["results"], later["results"]
    changes = {name: new[name]["ratio"] / old[name]["ratio"] for name in new if name in old}
    flagged = regressions(old, new)
    lines = [
        f"{name:50} {old[name]['ratio']:7.2f}x -> {new[name]['ratio']:7.2f}x {changes[name] - 1:+5.0%}"
        + "  REGRESSION" * (name in flagged)
        for name in sorted(changes, key=changes.get)
    ]
    if earlier["machine"] != later["machine"]:
        lines.append("The machine or the versions differ, which moves ratios too.")
    return [
        *lines,
        f"{len(flagged)} of {len(changes)} ratios regressed; {len(new) - len(changes)} had no earlier result.",
    ]


class Run:
    """Saves after each benchmark, so that a run cut short keeps what it measured."""

    def __init__(self, path, earlier_path):
        self.commit, self.measured = commit(), {}
        self.earlier = earlier_path and read(earlier_path)
        self.header = {"format": FORMAT, "machine": this_machine()}
        self.path = path or ROOT / ".benchmarks" / f"{self.commit}.json"
        if path and path.exists() and read(path)["machine"] != self.header["machine"]:
            raise ValueError(f"{path} holds results from another machine or other versions: name a new file")
        while self.path.exists() and read(self.path)["machine"] != self.header["machine"]:
            self.path = self.path.with_stem(f"{self.path.stem}+")

    def record(self, module, test, measured):
        """None is a benchmark that failed or timed nothing: any earlier figure for it no longer stands."""
        name, saved = test.removeprefix("test_"), read(self.path)["results"] if self.path.exists() else {}
        if measured:
            stamp = {"commit": self.commit, "date": f"{datetime.now(UTC):%Y-%m-%d}"}
            saved[name] = self.measured[name] = {"topic": module.removeprefix("test_"), **measured, **stamp}
        elif not saved.pop(name, None):
            return
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(self.path) as file:
            file.write(json.dumps(self.header | {"results": saved}, indent=1).encode() + b"\n")

    def regressions(self):
        return regressions(self.earlier["results"], self.measured) if self.earlier else []

    def summary(self):
        for name, result in self.measured.items():
            times = ", ".join(f"{who} {seconds:.3g}" for who, seconds in reversed(result["seconds"].items()))
            quality = " | quality {:.4f} vs {:.4f}".format(*result["quality"]) if result["quality"] else ""
            yield f"{name:44} {result['ratio']:6.2f}x | {result['throughput']} | {times}{quality}"
        for family, members in families(self.measured).items():
            ratios = [result["ratio"] for result in members.values()]
            yield f"{family}: geometric mean {geometric_mean(ratios):.1f}x, worst {min(ratios):.1f}x"
        if self.earlier:
            yield from ("", *comparison(self.earlier, self.header | {"results": self.measured}))
        yield f"Saved in {self.path}"
