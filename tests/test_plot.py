import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fastlt
from fastlt import plot
from tests.models import ESTIMATORS, fitted
from tests.svm.checks import noisy_classes

figures = pytest.importorskip("matplotlib.figure")
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore::sklearn.exceptions.ConvergenceWarning")
X, y = noisy_classes(80, 2)


@pytest.fixture
def ax():
    axes = figures.Figure().subplots()
    yield axes
    axes.figure.draw_without_rendering()


def legend_of(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_regions_show_the_margins_and_support_vectors_in_the_inputs_plane(ax):
    rows, labels = pd.DataFrame(100 + X * [1, 50], columns=["$a^$", "b"]), np.array(["_low", "$5 to $^"])[y]
    model = make_pipeline(StandardScaler(), fastlt.SVC()).fit(rows, labels)
    plot.decision_regions(model, rows, labels, ax=ax, resolution=150)
    *_, contours, rings = ax.collections
    np.testing.assert_allclose(rings.get_offsets(), rows.to_numpy()[model[-1].support_])
    for level, line in zip([-1, 0, 1], contours.get_paths(), strict=True):
        on_line = pd.DataFrame(line.vertices, columns=rows.columns)
        np.testing.assert_allclose(model.decision_function(on_line), level, atol=0.02)
    assert legend_of(ax) == [r"\$5 to \$^", "_low", "support vector"]


@pytest.mark.parametrize("name", ["SVC", "OneClassSVM", "MLPClassifier"])
def test_each_point_lies_on_the_shade_of_its_prediction(ax, name):
    model = clone(ESTIMATORS[name]).fit(X, noisy_classes(80, 2, classes=3)[1])
    image = plot.decision_regions(model, X, ax=ax).images[0]
    corner, size = np.reshape(image.get_extent(), (2, 2))[:, 0], np.diff(image.get_extent())[::2]
    agree = []
    for points in ax.collections[: len(getattr(model, "classes_", [-1, 1]))]:
        columns, rows = ((np.asarray(points.get_offsets()) - corner) / size * 399).round().astype(int).T
        agree += list((image.get_array()[rows, columns] == points.get_facecolor()).all(axis=1))
    assert len(agree) == len(X) and np.mean(agree) > 0.8  # support vectors of a one-class model lie on the boundary


def test_loss_curves(ax):
    models = {name: fitted(ESTIMATORS[name]) for name in ("MLPClassifier", "StochasticMLPClassifier")}
    plot.loss_curves(models, ax=ax)
    assert [list(line.get_ydata()) for line in ax.lines] == [model.loss_curve_ for model in models.values()]
    right = ax.figure.axes[1]
    assert list(right.lines[0].get_ydata()) == models["MLPClassifier"].validation_scores_
    assert legend_of(ax) == list(models)


def test_heatmap_puts_each_score_under_its_parameters(ax):
    search = GridSearchCV(fastlt.SVC(), {"C": [0.1, 10], "gamma": [0.01, 1, "scale"], "tol": [1e-3]}, cv=2).fit(X, y)
    plot.cv_heatmap(search, ax=ax)
    np.testing.assert_array_equal(ax.images[0].get_array(), search.cv_results_["mean_test_score"].reshape(2, 3))
    assert (ax.get_ylabel(), [tick.get_text() for tick in ax.get_xticklabels()]) == ("C", ["0.01", "1", "scale"])


def test_bounds_and_test_errors_are_those_of_certify(ax):
    model, (fresh, labels) = fastlt.SVC().fit(X, y), noisy_classes(300, 2, seed=1)
    plot.bounds_against_n(FrozenEstimator(model), fresh, labels, X, y, sizes=[30, 300], delta=0.1, ax=ax)
    bounds, errors = (line.get_ydata() for line in ax.lines)
    assert bounds[-1] == fastlt.certify(FrozenEstimator(model), fresh, labels, delta=0.1).risk_bound
    np.testing.assert_allclose(errors, 1 - model.score(X, y))


REFUSALS = {
    "draws two features": lambda: plot.decision_regions(fitted(fastlt.SVC()), np.ones((3, 4))),
    "needs a classifier": lambda: plot.decision_regions(fastlt.SVR().fit(X, y), X),
    "no loss_curve_": lambda: plot.loss_curves(fastlt.MLPClassifier()),
    "no cv_results_": lambda: plot.cv_heatmap(fastlt.SVC()),
    "two parameters": lambda: plot.cv_heatmap(GridSearchCV(fastlt.SVC(), {"C": [1, 2]}, cv=2).fit(X, y)),
    "sizes must be": lambda: plot.bounds_against_n(fastlt.SVC(), X, y, X, y, sizes=[81]),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    with pytest.raises(ValueError, match=message):
        REFUSALS[message]()
