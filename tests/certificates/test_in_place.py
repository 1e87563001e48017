"""Estimators that overwrite their input must not change the rows that a bound is then measured on."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.datasets import make_blobs
from sklearn.linear_model import RidgeClassifier
from sklearn.neighbors import NearestCentroid
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler

from fastlt import SVC, GaussianPosterior, MajorityVote, certify

X, y = make_blobs(200, centers=[[20, 20], [26, 20]], random_state=0)


def scaled(copy):
    return make_pipeline(MaxAbsScaler(copy=copy), NearestCentroid())


CASES = {
    "pick_to_learn": (scaled, "compression"),
    "vote": (lambda copy: MajorityVote([scaled(copy), SVC(), SVC(C=3)], "tandem"), "pac-bayes"),
    "gaussian_margin": (lambda copy: RidgeClassifier(copy_X=copy), "pac-bayes"),
    "gaussian_posterior": (lambda copy: GaussianPosterior(RidgeClassifier(copy_X=copy), 0.01), "pac-bayes"),
}


@pytest.mark.parametrize("container", [np.array, sparse.csr_array, lambda X: pd.DataFrame(X.copy())])
@pytest.mark.parametrize("make, method", CASES.values(), ids=list(CASES))
def test_working_in_place_changes_no_certificate(make, method, container):
    rows = container(X)
    careful, in_place = (certify(make(copy), rows, y, method, random_state=0) for copy in (True, False))

    assert in_place.risk_bound == pytest.approx(careful.risk_bound)
    np.testing.assert_array_equal(sparse.csr_array(rows).toarray(), X)
    if careful.predictor != "gibbs":
        np.testing.assert_array_equal(in_place.model.predict(container(X)), careful.model.predict(rows))
