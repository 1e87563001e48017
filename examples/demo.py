"""Train an SVC and certify it: on scikit-learn's digits, or on a file, given as to `fastlt certify`."""

import contextlib
import sys
import tempfile
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from fastlt.cli import main

print("The first run on a machine compiles for a while. Later runs find the result on disk.", file=sys.stderr)
if len(sys.argv) > 1:
    sys.exit(main(["certify", "--scale", "maxabs", *sys.argv[1:]]))

X_train, X_test, y_train, y_test = train_test_split(*load_digits(return_X_y=True), test_size=0.2, random_state=0)
with tempfile.TemporaryDirectory() as folder:
    digits = Path(folder, "digits.npz")
    np.savez(digits, X_train=X_train, y_train=y_train, X_test=X_test, y_test=y_test)
    command = ["certify", str(digits), "C=10", "gamma=0.001"]
    with contextlib.redirect_stdout(None):  # keeps compilation out of the time that is shown
        main(command)
    sys.exit(main(command))
