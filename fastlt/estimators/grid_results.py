"""The grid, splits and attributes of `GridSearchCV`, for estimators that search a grid in their own way."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.stats import rankdata


def require_values(values: Any, name: str) -> None:
    if np.ndim(values) != 1 or not len(values):
        raise ValueError(f"{name} must be a non-empty sequence of values, not {values!r}")


def listed_splits(splitter: Any, y: np.ndarray, groups: Any) -> list[tuple[np.ndarray, np.ndarray]]:
    """The numbers of each split's training and test rows. The splitter is not shown X, which may be out of reach."""
    numbers = np.arange(len(y))
    return [(numbers[train], numbers[test]) for train, test in splitter.split(numbers[:, None], y, groups)]


def _column(values: list[Any]) -> np.ndarray:
    return np.array(values, object if any(isinstance(value, str) for value in values) else None)


def record_grid(estimator: Any, candidates: Sequence[dict[str, Any]], scores: np.ndarray) -> None:
    """Set `cv_results_`, `n_splits_` and the `best_` attributes from scores of shape (candidates, splits).

    List the candidates in `ParameterGrid`'s order, since the first of equal scores wins. Work is shared between
    candidates, so there are no times to report.
    """
    means = scores.mean(axis=1)
    ranks = rankdata(-np.nan_to_num(means, nan=-np.inf), method="min").astype(np.int32)
    estimator.cv_results_ = {
        **{f"param_{name}": _column([candidate[name] for candidate in candidates]) for name in candidates[0]},
        "params": list(candidates),
        **{f"split{split}_test_score": column for split, column in enumerate(scores.T)},
        "mean_test_score": means,
        "std_test_score": scores.std(axis=1),
        "rank_test_score": ranks,
    }
    estimator.n_splits_, estimator.best_index_ = scores.shape[1], int(ranks.argmin())
    estimator.best_params_, estimator.best_score_ = (
        candidates[estimator.best_index_],
        float(means[estimator.best_index_]),
    )
