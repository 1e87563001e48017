"""The command line and saved files, against the few lines of Python that would do the same job."""

import importlib.util
import json
import subprocess
import sys
from functools import partial

import joblib
import numpy as np
import pytest
from sklearn.datasets import dump_svmlight_file

import fastlt
from benchmarks import workloads
from fastlt.files import atomic_write

SCRIPT = """
import json, pickle, sys
from sklearn.datasets import load_svmlight_files
from {}.svm import SVC
X, y, X_test, y_test = load_svmlight_files(sys.argv[1:3])
model = SVC(gamma=0.125).fit(X.toarray(), y)
with open(sys.argv[3], "wb") as file:
    pickle.dump(model, file)
print(json.dumps(dict(test_accuracy=model.score(X_test.toarray(), y_test))))
"""


def accuracy_from(*arguments):
    output = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, check=True).stdout
    return json.loads(output)["test_accuracy"]


@pytest.mark.parametrize("n", [1000, 50_000])
def test_command_line(race, tmp_path, n):
    """Whole processes: importing, reading LIBSVM text, fitting, saving and scoring."""
    X, y, X_test, y_test, _ = workloads.synthetic_classification(n)
    train, test, model = (str(tmp_path / name) for name in ("train", "test", "model"))
    dump_svmlight_file(X, y, train, zero_based=False)
    dump_svmlight_file(X_test, y_test, test, zero_based=False)
    packages = ["sklearnex"] if importlib.util.find_spec("sklearnex") else []
    packages += ["sklearn"] if n < 10_000 or not packages else []
    peers = {name: partial(accuracy_from, "-c", SCRIPT.format(name), train, test, model) for name in packages}
    ours = partial(accuracy_from, "-m", "fastlt", "train", train, "gamma=0.125", "--test", test, "-o", model, "--json")
    accuracies = race(ours, peers, work=n, unit="rows", quality=float)
    assert np.ptp(list(accuracies.values())) <= 0.001


def test_save_and_load(race, tmp_path):
    """40 MB of support vectors. Both replace the file safely, but only `save` and `load` check what they handle."""
    X, y, *_ = workloads.synthetic_classification(5000, 1000)
    model, path = fastlt.SVC().fit(X, y), tmp_path / "model"

    def with_joblib():
        with atomic_write(path) as file:
            joblib.dump(model, file)
        return joblib.load(path)

    peers, size = {"joblib": with_joblib}, model.support_vectors_.nbytes
    loaded = race(lambda: (fastlt.save(model, path), fastlt.load(path))[1], peers, work=size, unit="bytes")
    np.testing.assert_array_equal(loaded["fastlt"].decision_function(X[:9]), model.decision_function(X[:9]))
