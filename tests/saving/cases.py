"""What is kept in tests/saving/files: one of each kind. `python -m tests.saving.cases` writes a new version's files."""

import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn import model_selection, preprocessing
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline

import fastlt
from fastlt.io.archive import FORMAT_VERSION
from tests.models import ESTIMATORS, answers, fitted, sample_for

FILES = Path(__file__).with_name("files")
X, y = sample_for(fastlt.SVC())
SCALERS = ("StandardScaler", "MinMaxScaler", "MaxAbsScaler", "RobustScaler", "Normalizer")


def frame(rows):
    return pd.DataFrame(rows, columns=["a", "b", "c", "d"])


def pipeline():
    steps = [getattr(preprocessing, name)() for name in SCALERS]
    model = make_pipeline(*steps, fastlt.SVC(random_state=np.random.RandomState(0))).set_output(transform="pandas")
    return model.fit(frame(X), pd.Series(["low", "mid", "high"], dtype=object)[y])


def sparse_svc():
    return fastlt.SVC(class_weight={0: 2.0}).fit(sparse.csr_array(X), y)


def splitters():
    names = ("KFold", "StratifiedKFold", "GroupKFold", "ShuffleSplit", "StratifiedShuffleSplit", "TimeSeriesSplit")
    ways = [*(getattr(model_selection, name)(3) for name in names), model_selection.LeaveOneOut()]
    return fastlt.MajorityVote([fastlt.SVCCV(cv=cv) for cv in ways], random_state=np.random.default_rng(0))


CASES = {name: partial(fitted, model) for name, model in ESTIMATORS.items()} | {
    "Pipeline": pipeline,
    "FrozenEstimator": lambda: FrozenEstimator(sparse_svc()),
    "unfitted_splitters": splitters,
    "Certificate": lambda: fastlt.certify(fastlt.SVC(), X, y, random_state=0),
}


def answers_of(content):
    """On rows that must never change, as the kept answers are for them."""
    model = content.model if isinstance(content, fastlt.Certificate) else content
    if not hasattr(model, "n_features_in_"):
        return {}
    rows = np.arange(24.0).reshape(6, 4) * 7 % 5.5
    results = answers(model, frame(rows) if hasattr(model, "feature_names_in_") else rows)
    if isinstance(content, fastlt.Certificate):
        results["risk_bound"] = np.array(content.risk_bound)
    return {method: values.astype(str) if values.dtype == object else values for method, values in results.items()}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    folder, expected = FILES / str(FORMAT_VERSION), {}
    folder.mkdir(parents=True)  # refuses to replace the files of a version
    for name, make in CASES.items():
        fastlt.save(content := make(), folder / f"{name}.npz")
        expected |= {f"{name}.{method}": values for method, values in answers_of(content).items()}
    np.savez(folder / "answers.npz", **expected)
