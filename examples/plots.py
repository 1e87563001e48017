"""Each of fastlt's plots, written to plots.png. Needs the `plot` extra."""

from pathlib import Path

from matplotlib import pyplot
from sklearn.datasets import load_digits, make_moons
from sklearn.model_selection import train_test_split

import fastlt

figure, ((regions, losses), (grid, bounds)) = pyplot.subplots(2, 2, figsize=(12, 8), layout="constrained")

points, sides = make_moons(200, noise=0.2, random_state=0)
fastlt.plot.decision_regions(fastlt.SVC(C=10).fit(points, sides), points, sides, ax=regions)

pixels, digits = load_digits(return_X_y=True)
X, X_test, y, y_test = train_test_split(pixels / 16, digits, random_state=0)
networks = {
    solver: fastlt.MLPClassifier(solver=solver, learning_rate_init=0.01, early_stopping=True, random_state=0).fit(X, y)
    for solver in ("adam", "sgd")
}
fastlt.plot.loss_curves(networks, ax=losses)

search = fastlt.SVCCV(Cs=[0.1, 1, 10, 100], gammas=[0.01, 0.03, 0.1, 0.3, 1], cv=3).fit(X, y)
fastlt.plot.cv_heatmap(search, ax=grid)

model, methods = fastlt.SVC(C=10, gamma=0.25), ["holdout", "compression"]
fastlt.plot.bounds_against_n(model, X, y, X_test, y_test, methods=methods, random_state=0, ax=bounds)

figure.savefig("plots.png")
print(f"Wrote plots.png, {Path('plots.png').stat().st_size // 1000} kB")
