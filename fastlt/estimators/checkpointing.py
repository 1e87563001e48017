"""The `checkpoint` and `checkpoint_every` parameters."""

import inspect
import os
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Real
from typing import Any

from sklearn.utils._param_validation import Interval

from fastlt.solvers.checkpoints import NO_CHECKPOINT, checkpoint_in, digest

CHECKPOINT_CONSTRAINTS: dict[str, list[Any]] = {
    "checkpoint": [str, os.PathLike, None],
    "checkpoint_every": [Interval(Real, 0, None, closed="left")],
}
_NOT_OF_THE_PROBLEM = {"checkpoint", "checkpoint_every", "device", "n_jobs", "verbose"}


def _settings(estimator: Any) -> dict[str, Any]:
    """Defaults are left out, so that a later release with one more parameter still finds the file."""
    defaults = {name: each.default for name, each in inspect.signature(type(estimator)).parameters.items()}
    return {
        name: "callable" if callable(value) else value  # the data is then the Gram matrix
        for name, value in estimator.get_params(deep=False).items()
        if name not in _NOT_OF_THE_PROBLEM and digest(value) != digest(defaults[name])
    }


class Checkpointed:
    _checkpoint = NO_CHECKPOINT

    @contextmanager
    def _checkpointing(self: Any, *data: Any) -> Iterator[None]:
        """Within this block, `_checkpoint` is that of a fit to `data`."""
        vars(self).pop("resumed_", None)
        if getattr(self, "checkpoint", None) is None:
            yield
            return
        fit = (type(self).__name__, _settings(self), data)
        with checkpoint_in(self.checkpoint, self.checkpoint_every, fit) as self._checkpoint:
            self.resumed_ = self._checkpoint.resumed
            yield
        del self._checkpoint
