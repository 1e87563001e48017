"""What a new process pays: the import, a first fit with an empty and with a filled compile cache, and a fit's memory.

python -m benchmarks.start_up [ESTIMATOR ...]
"""

import os
import subprocess
import sys
import tempfile

IMPORT = """
import time, numba, scipy.sparse, sklearn.base, sklearn.utils.class_weight, sklearn.utils.metaestimators
start = time.perf_counter()
from fastlt import {name}
print(time.perf_counter() - start)
"""
FIRST_FIT = """
import time, warnings
from benchmarks.workloads import synthetic_classification
from fastlt import {name}
X, y = synthetic_classification(3000, dtype="float64")[:2]
warnings.simplefilter("ignore")
start = time.perf_counter()
{name}(**{parameters}).fit(X, y).predict(X)
print(time.perf_counter() - start)
"""
# Linux counts in kilobytes. The first fit loads the compiled code, which a second does not pay for again.
MEMORY = """
import resource
from benchmarks.workloads import synthetic_classification
from fastlt import SVC
X, y = synthetic_classification({n}, {d}, classes={classes})[:2]
SVC().fit(X[:2000], y[:2000])
before = int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()
SVC().fit(X, y)
print(1e-6 * X.nbytes, 1e-6 * (1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before))
"""
PARAMETERS = {"SVC": {}, "LinearSVC": {}, "KernelRidge": {"kernel": "rbf"}, "MLPClassifier": {"max_iter": 2}}


def measured(program, cache):
    environment = os.environ | {"NUMBA_CACHE_DIR": cache}
    done = subprocess.run([sys.executable, "-c", program], env=environment, stdout=subprocess.PIPE, check=True)
    return [float(figure) for figure in done.stdout.split()]


def main(names):
    for name in names:
        with tempfile.TemporaryDirectory() as cache:
            first_fit = FIRST_FIT.format(name=name, parameters=PARAMETERS.get(name, {}))
            [cold], [warm], [imported] = (measured(p, cache) for p in (first_fit, first_fit, IMPORT.format(name=name)))
            print(f"{name}: import {imported:.2f} s; first fit {cold:.1f} s with an empty cache, then {warm:.2f} s")
            if name == "SVC" and sys.platform == "linux":
                for n, d, classes in (60_000, 8, 2), (15_000, 500, 2), (30_000, 8, 20):
                    size, extra = measured(MEMORY.format(n=n, d=d, classes=classes), cache)
                    print(f"    {n:,} x {d}, {classes} classes: X is {size:.0f} MB, and the fit adds {extra:.0f} MB")


if __name__ == "__main__":
    main(sys.argv[1:] or PARAMETERS)
