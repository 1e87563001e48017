"""Plots of models and certificates. Each draws on `ax`, or on a new figure, and returns the axes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import is_classifier, is_outlier_detector
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from fastlt.backends.placement import to_host
from fastlt.certificates.certify import certify
from fastlt.estimators.sample import Sample, generator, last_step, mistakes, predictions, thawed
from fastlt.inputs import as_matrix

__all__ = ["bounds_against_n", "cv_heatmap", "decision_regions", "loss_curves"]

_MOST_CELLS_WITH_TEXT = 120


def _axes(ax: Any) -> Any:
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("fastlt.plot needs matplotlib: install it, or fastlt's extra `plot`") from error
    return pyplot.subplots(layout="constrained")[1]


def _text(value: Any) -> str:
    """Between dollar signs, matplotlib would read a user's label as a formula."""
    return (f"{value:.4g}" if isinstance(value, float | np.floating) else str(value)).replace("$", r"\$")


def _legend(ax: Any, entries: Sequence[tuple[Any, str]], **options: Any) -> None:
    """The texts are set afterwards, as some releases of matplotlib drop a label that starts with an underscore."""
    legend = ax.legend([handle for handle, _ in entries], ["."] * len(entries), **options)
    for text, (_, label) in zip(legend.get_texts(), entries, strict=True):
        text.set_text(label)


def _colours(count: int) -> np.ndarray:
    from matplotlib import colormaps

    return colormaps["tab10"](np.arange(count)) if count <= 10 else colormaps["turbo"](np.linspace(0, 1, count))


def decision_regions(model: Any, X: Any, y: Any = None, *, ax: Any = None, resolution: int = 400) -> Any:
    """Shade the plane by what a fitted classifier or one-class model of two features predicts, and show X on it.

    A binary SVM also gets its boundary and margins, and a kernel SVM has its support vectors ringed.
    """
    check_is_fitted(model)
    if not (is_classifier(model) or is_outlier_detector(model)):
        raise ValueError("decision_regions needs a classifier or a one-class model")
    points = as_matrix(X)
    if points.shape[1] != 2:
        raise ValueError(f"decision_regions draws two features, but X has {points.shape[1]}")
    points, ax = points.toarray() if sparse.issparse(points) else points, _axes(ax)
    low, high = points.min(axis=0), points.max(axis=0)
    border = 0.08 * np.where(high > low, high - low, 1)
    across, up = np.meshgrid(*np.linspace(low - border, high + border, resolution).T)
    grid = np.column_stack([across.ravel(), up.ravel()])
    if hasattr(X, "columns"):
        ax.set(xlabel=_text(X.columns[0]), ylabel=_text(X.columns[1]))
        grid = type(X)(grid, columns=X.columns)

    labels = np.asarray(model.predict(X) if y is None else to_host(y)).ravel()
    if len(labels) != len(points):
        raise ValueError(f"X has {len(points)} rows, but y has {len(labels)}")
    classes = np.union1d(getattr(model, "classes_", [-1, 1]), labels)
    colours = _colours(len(classes))
    shades = colours[np.searchsorted(classes, model.predict(grid))].reshape(*across.shape, 4)
    extent = (across.min(), across.max(), up.min(), up.max())
    ax.imshow(shades, extent=extent, origin="lower", aspect="auto", alpha=0.2)
    entries = [
        (ax.scatter(*points[labels == label].T, s=16, color=colour, linewidths=0), _text(label))
        for label, colour in zip(classes, colours, strict=True)
    ]
    final = thawed(last_step(thawed(model)))
    if len(getattr(model, "classes_", [])) <= 2 and hasattr(model, "decision_function"):
        has_margins = is_classifier(model) and "SVC" in type(final).__name__
        levels, styles = ([-1, 0, 1], ["--", "-", "--"]) if has_margins else ([0], ["-"])
        scores = model.decision_function(grid).reshape(across.shape)
        ax.contour(across, up, scores, levels, colors="black", linestyles=styles, linewidths=1)
    if (vectors := _support_vectors(thawed(model))) is not None:
        entries.append((ax.scatter(*vectors.T, s=55, c="none", edgecolors="black", linewidths=0.6), "support vector"))
    ax.set(xlim=extent[:2], ylim=extent[2:])
    beside = {"loc": "upper left", "bbox_to_anchor": (1, 1), "ncols": 1 + len(entries) // 18}
    _legend(ax, entries, **(beside if len(entries) > 4 else {"loc": "upper right"}))
    return ax


def _support_vectors(model: Any) -> np.ndarray | None:
    """In the plane of the input, if a pipeline's steps can be undone: X need not be the training rows."""
    if not isinstance(model, Pipeline):
        vectors: Any = getattr(model, "support_vectors_", np.empty((0, 0)))
        return None if not vectors.size else vectors.toarray() if sparse.issparse(vectors) else vectors
    if (vectors := _support_vectors(thawed(model[-1]))) is None or len(model) == 1:
        return vectors
    return np.asarray(model[:-1].inverse_transform(vectors)) if hasattr(model[:-1], "inverse_transform") else None


def loss_curves(models: Any, *, ax: Any = None) -> Any:
    """The training loss in each epoch, of a fitted network or of a dict of them by name.

    Validation scores from early stopping are dashed, on an axis of their own.
    """
    named = models if isinstance(models, Mapping) else {"training loss": models}
    networks = {name: thawed(last_step(thawed(model))) for name, model in named.items()}
    for network in networks.values():
        if not hasattr(network, "loss_curve_"):
            raise ValueError(f"this {type(network).__name__} has no loss_curve_: it is unfitted, or has no epochs")
    ax, right, entries = _axes(ax), None, []
    for (name, network), colour in zip(networks.items(), _colours(len(networks)), strict=True):
        losses = network.loss_curve_
        entries.append((ax.plot(np.arange(1, len(losses) + 1), losses, color=colour)[0], _text(name)))
        if scores := getattr(network, "validation_scores_", None):
            right = right or ax.twinx()
            right.set_ylabel("validation score (dashed)")
            right.plot(np.arange(1, len(scores) + 1), scores, "--", color=colour, linewidth=1)
    is_positive = all(min(network.loss_curve_) > 0 for network in networks.values())
    ax.set(xlabel="epoch", ylabel="training loss", yscale="log" if is_positive else "linear")
    ax.xaxis.get_major_locator().set_params(integer=True)
    _legend(ax, entries, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4, frameon=False)
    return ax


def cv_heatmap(search: Any, *, ax: Any = None) -> Any:
    """The mean cross-validated score of a fitted `SVCCV`, `KernelRidgeCV` or `GridSearchCV` over two parameters."""
    search = thawed(last_step(thawed(search)))
    if not hasattr(search, "cv_results_"):
        raise ValueError(f"this {type(search).__name__} has no cv_results_: it is unfitted, or is not a search")
    candidates, scores = search.cv_results_["params"], search.cv_results_["mean_test_score"]
    values = {name: list(dict.fromkeys(repr(each.get(name)) for each in candidates)) for name in candidates[0]}
    varied = [name for name in values if len(values[name]) > 1]
    if len(varied) > 2 or len(values) < 2 or any(each.keys() != values.keys() for each in candidates):
        raise ValueError(f"cv_heatmap needs one grid over two parameters; this search has {', '.join(values)}")
    names = [*varied, *(name for name in values if name not in varied)][:2]
    places = np.array([[values[name].index(repr(each[name])) for name in names] for each in candidates])
    table = np.full(places.max(axis=0) + 1, np.nan)
    table[tuple(places.T)] = scores

    ax = _axes(ax)
    floor = np.nanquantile(table, 0.25)  # hopeless corners would take up the whole range of colours
    image = ax.imshow(table, origin="lower", aspect="auto", vmin=floor)
    ax.figure.colorbar(image, ax=ax, extend="min", label="mean cross-validated score")
    for axis, name, along in zip((ax.yaxis, ax.xaxis), names, places.T, strict=True):
        ticks, first = np.unique(along, return_index=True)
        axis.set_ticks(ticks, [_text(candidates[place][name]) for place in first])
        axis.set_label_text(_text(name))
    for (row, column), score in np.ndenumerate(table) if table.size <= _MOST_CELLS_WITH_TEXT else ():
        shade = "white" if image.norm(score) < 0.6 else "black"
        ax.text(column, row, f"{score:.3f}", ha="center", va="center", fontsize="small", color=shade)
    row, column = places[search.best_index_]
    ax.bar(column, 1, 1, row - 0.5, fill=False, edgecolor="red", linewidth=2)
    return ax


def bounds_against_n(
    estimator: Any,
    X: Any,
    y: Any,
    X_test: Any,
    y_test: Any,
    *,
    methods: Sequence[Any] = ("auto",),
    sizes: Sequence[int] | None = None,
    delta: float = 0.05,
    random_state: Any = None,
    ax: Any = None,
) -> Any:
    """Certify `estimator` on random subsets of growing size, and draw each bound beside its own model's test error.

    Each point holds with probability 1 - `delta` by itself. The lowest of several is not a certificate at that level.
    """
    sample, test = Sample.checked(estimator, X, y), Sample.checked(estimator, X_test, y_test)
    n, rng = len(sample), generator(random_state)
    counts = np.unique(np.geomspace(min(n, max(100, n // 32)), n, 6).round().astype(int) if sizes is None else sizes)
    if counts.dtype.kind not in "iu" or not 2 <= counts[0] <= counts[-1] <= n:
        raise ValueError(f"sizes must be whole numbers from 2 to the {n} rows of X, not {sizes}")
    order, ax, entries = rng.permutation(n), _axes(ax), []
    methods = [methods] if isinstance(methods, str) else methods
    for method, colour in zip(methods, _colours(len(methods)), strict=True):
        subsets = (sample[order[:count]] for count in counts)
        proofs = [certify(estimator, subset.X, subset.y, method, delta, rng) for subset in subsets]
        bounds, risks = [proof.risk_bound for proof in proofs], [_test_risk(proof, test) for proof in proofs]
        entries.append((ax.plot(counts, bounds, "o-", color=colour)[0], f"{proofs[0].method} bound"))
        entries.append((ax.plot(counts, risks, ".--", color=colour)[0], "its test error"))
        ax.set_ylabel("error rate" if proofs[0].loss == "0-1" else "capped mean squared error")
    ax.set(xlabel="rows", xscale="log", ylim=(0, None), title=f"Bounds at delta = {delta:g}")
    ax.set_xticks(counts, [f"{count:,}" for count in counts])
    ax.set_xticks([], minor=True)
    _legend(ax, entries)
    return ax


def _test_risk(certificate: Any, test: Sample) -> float:
    if certificate.loss == "0-1":
        return float(mistakes(certificate.model, test).mean())
    errors = predictions(certificate.model, test) - test.y.astype(float)
    return float(np.fmin(errors**2, certificate.steps[-1]["args"]["loss_max"]).mean())
