"""Reading data files so that training and test rows agree on what each column is."""

import hashlib
from argparse import Namespace
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import is_classifier, is_regressor
from sklearn.utils import get_tags

from fastlt.estimators.sample import last_step
from fastlt.io.data import Data, read_data
from fastlt.limits import require_memory


def _part(parts: dict[str, Data], wanted: str, path: str) -> Data:
    if (data := parts.get(wanted) or parts.get("")) is None:
        raise ValueError(f"{path} has no X or X_{wanted}")
    return data


def training_rows(arguments: Namespace, model: Any) -> tuple[Data, Data | None, int | None]:
    """The training rows, any test rows, and the index base if they are text. Only the training rows decide it."""
    parts = read_data(arguments.data)
    data, base = _part(parts, "train", arguments.data), None
    if data.y is None and get_tags(last_step(model)).target_tags.required:
        raise ValueError(f"{arguments.data} has no targets y")
    if is_classifier(model) and data.y is not None and data.y.dtype.kind == "f" and (data.y % 1 > 0).any():
        raise ValueError(f"{arguments.data} has targets that are not whole numbers: use a regressor, such as -m SVR")
    width = data.X.shape[1]
    if data.is_text:
        base = int(not data.uses_index_zero) if arguments.index_base is None else arguments.index_base
        width -= base
    width = width if arguments.features is None else arguments.features
    if width < 1:
        raise ValueError(
            f"{arguments.data} has no features" if arguments.features is None else "--features must be > 0"
        )
    data = _for_model(data.with_columns(base or 0, width, arguments.drop_unseen_features), model)
    return data, _test_rows(arguments, parts, model, width, base), base


def _digest(data: Data) -> str:
    total = hashlib.sha256()
    for part in (data.X.data, data.X.indices.astype(np.int64)) if sparse.issparse(data.X) else (data.X,):
        total.update(np.ascontiguousarray(part).data)
    return total.hexdigest()


def notes_on(data: Data, base: int | None) -> dict[str, Any]:
    """What a saved file remembers of its training rows."""
    return {"index_base": base, "training_digest": _digest(data)}


def require_unseen(data: Data, notes: dict[str, Any]) -> None:
    if notes.get("training_digest") == _digest(data):
        raise ValueError(
            f"the model was trained on {data.source}, so a bound from it would be false. Pass rows that the model "
            "never saw, or leave out --fitted to train and certify in one step"
        )


def rows_for_fitted(arguments: Namespace, model: Any, notes: dict[str, Any]) -> Data:
    """The rows of the command's data file, in the columns of a saved model."""
    data = _part(read_data(arguments.data), "test", arguments.data)
    return _aligned(data, arguments, model, _width_of(model), notes.get("index_base"))


def _test_rows(arguments: Namespace, parts: dict[str, Data], model: Any, width: int, base: int | None) -> Data | None:
    data = parts.get("test") if arguments.test is None else _part(read_data(arguments.test), "test", arguments.test)
    return data and _aligned(data, arguments, model, width, base)


def _aligned(data: Data, arguments: Namespace, model: Any, width: int, base: int | None) -> Data:
    base = base if arguments.index_base is None else arguments.index_base
    if base is None and data.is_text:  # the model was not trained on text
        if not data.uses_index_zero and data.X.shape[1] != width + 1:
            raise ValueError(
                f"{data.source} does not show whether its indices start at 0 or at 1: pass --index-base 1 if LIBSVM's "
                "tools wrote it, or --index-base 0 if scikit-learn's dump_svmlight_file did"
            )
        base = int(not data.uses_index_zero)
    return _for_model(data.with_columns(base or 0, width, arguments.drop_unseen_features), model)


def _for_model(data: Data, model: Any) -> Data:
    """Dense if the model needs that, or if it is no larger."""
    X = data.X
    if not sparse.issparse(X) or (get_tags(model).input_tags.sparse and 2 * X.nnz < X.shape[0] * X.shape[1]):
        return data
    purpose = f"Making {data.source} dense for scaling"
    require_memory(2.0 * X.shape[0] * X.shape[1] * X.dtype.itemsize, purpose, "--scale maxabs keeps the rows sparse.")
    return replace(data, X=X.toarray())


def _width_of(model: Any) -> int:
    if not hasattr(model, "n_features_in_"):
        raise ValueError("the saved model has not been fitted")
    return model.n_features_in_


def scores(model: Any, data: Data, predicted: np.ndarray) -> dict[str, float]:
    """How good the predictions are, as far as the rows' targets tell."""
    if not (is_classifier(model) or is_regressor(model)):
        return {"outlier_share": float(np.mean(predicted < 0))}
    if data.y is None:
        return {}
    if data.y.shape != predicted.shape:
        raise ValueError(f"{data.source} has targets of shape {data.y.shape}, but the model predicts {predicted.shape}")
    if is_classifier(model):
        if (data.y.dtype.kind in "biuf") != (np.asarray(predicted[:1].tolist()).dtype.kind in "biuf"):
            return {}  # LIBSVM text cannot spell a model's text labels, so its own are placeholders
        return {"accuracy": float((predicted == data.y).reshape(len(predicted), -1).all(axis=1).mean())}
    return {"mean_squared_error": float(np.mean(np.square(np.subtract(predicted, data.y, dtype=np.float64))))}
